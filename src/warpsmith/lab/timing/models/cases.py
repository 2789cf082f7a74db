"""The models that are timed, and the suites that they make up."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

_TITLES = {
    "llama": "Llama",
    "llama_untied": "Llama 8B",
    "gemma3": "Gemma 3",
    "qwen3": "Qwen3",
    "gpt_oss": "gpt-oss",
    "deepseek_v3": "DeepSeek-V3",
    "modernbert": "ModernBERT",
    "vit": "ViT",
    "gpt2": "GPT-2",
    "whisper": "Whisper encoder",
    "dit": "diffusion transformer",
}
_JOBS = {"train": "training", "packed": "packed training", "lora": "LoRA", "infer": "inference"}
_JOBS |= {"greedy": "greedy", "sample": "sampled"}


@dataclass(frozen=True)
class ModelCase:
    """By default the shape of Llama 3.2 1B."""

    job: str  # "train", "packed", "lora", "infer", "decode", "greedy" or "sample"
    batch: int
    length: int  # tokens of the longest sequence, patches of an image, or what the cache holds
    layers: int = 16
    hidden: int = 2048
    inner: int = 8192
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256  # or classes
    dtype: str = "bf16"  # or "autocast", to bf16 from float32 weights
    model: str = "llama"

    def __str__(self) -> str:
        size = f"{self.layers} x {self.hidden} {_TITLES[self.model]}"
        if self.job == "decode":
            return f"{size}, one token for {self.batch} after {self.length}"
        if self.generates:
            return f"{size}, {self.new_tokens} {_JOBS[self.job]} tokens for {self.batch} after {self.length}"
        return f"{size}, {_JOBS[self.job]} on {self.batch} x {self.length}"

    @property
    def trains(self) -> bool:
        return self.job in ("train", "packed", "lora")

    @property
    def generates(self) -> bool:
        return self.job in ("greedy", "sample")

    @property
    def new_tokens(self) -> int:
        return self.length // 2

    def shrunk(self) -> "ModelCase":
        """Small enough to emulate."""
        sizes = {"layers": 1, "hidden": 64, "inner": 128, "heads": 4, "kv_heads": 2, "vocabulary": 256}
        return dataclasses.replace(self, batch=min(self.batch, 2), length=16, **sizes)  # type: ignore[arg-type]

    def shallow(self) -> "ModelCase":
        """With one layer of each kind, so that it needs all the kernels of the whole and little of its memory."""
        return dataclasses.replace(self, layers=min(self.layers, 2))


class ModelSuite(NamedTuple):
    cases: list[ModelCase]
    ours: str  # "accelerate", or "backend" for `torch.compile` with ours
    peers: tuple[str, ...]  # the main one first. Liger is left out unless it is installed and has the model


_THE_1B = ModelCase("train", 4, 2048)

# The sizes are the layers, hidden, inner, heads, KV heads and vocabulary.
SUITES = {
    "model-train": ModelSuite([_THE_1B], "accelerate", ("torch", "compiled", "liger")),
    "model-train-large": ModelSuite(
        [
            ModelCase("train", 4, 4096),
            ModelCase("train", 2, 4096, 4, 4096, 14336, 32, 8, 16032, model="llama_untied"),
        ],
        "accelerate",
        ("compiled", "liger"),
    ),
    "model-lora": ModelSuite([ModelCase("lora", 8, 2048)], "accelerate", ("compiled", "torch")),
    "model-decode": ModelSuite([ModelCase("decode", batch, 1024) for batch in (1, 16)], "accelerate", ("torch",)),
    "model-generate": ModelSuite(
        [ModelCase("greedy", 1, 512), ModelCase("sample", 8, 512)], "accelerate", ("compiled",)
    ),
    "model-families": ModelSuite(
        [
            ModelCase("train", 4, 2048, 26, 1152, 6912, 4, 1, 262144, model="gemma3"),
            ModelCase("train", 4, 2048, 28, 1024, 3072, 16, 8, 151936, model="qwen3"),
            ModelCase("train", 4, 2048, 4, 2880, 2880, 64, 8, 201088, model="gpt_oss"),
            ModelCase("train", 4, 2048, 2, 7168, 18432, 128, 128, 16160, model="deepseek_v3"),
            ModelCase("packed", 2, 4096),
            ModelCase("infer", 32, 1024, 22, 768, 1152, 12, 12, 50368, model="modernbert"),
        ],
        "accelerate",
        ("compiled", "liger"),
    ),
    "model-backend": ModelSuite(
        [
            ModelCase("train", 64, 196, 24, 1024, 4096, 16, 16, 1000, "autocast", model="vit"),
            ModelCase("train", 16, 1024, 12, 768, 3072, 12, 12, 50257, model="gpt2"),
            _THE_1B,
            ModelCase("infer", 16, 1500, 32, 1280, 5120, 20, 20, 0, model="whisper"),
            ModelCase("infer", 1, 4608, 8, 3072, 12288, 24, 24, 0, model="dit"),
        ],
        "backend",
        ("compiled",),
    ),
}
