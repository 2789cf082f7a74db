"""The problems that attention is benchmarked on."""

import dataclasses
import random
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.runtime.spec import Suite


@dataclass(frozen=True)
class AttentionCase:
    batch: int
    heads: int
    length: int
    d: int
    dtype: str = "fp16"
    causal: bool = False
    kv_heads: int | None = None  # by default as many as `heads`
    window: int | None = None  # the keys that a query sees, its own included
    padded: bool = False  # the samples' lengths rise evenly to `length`
    keys: int | None = None  # by default `length`
    dv: int | None = None  # by default `d`
    mask: str | None = None  # a dense one: "bias", or a key of MASKS
    dropout: float = 0.0
    transposed: bool = False  # the tensors are views of [B, S, H, D]
    deterministic: bool = False

    def __str__(self) -> str:
        options = {
            f"on {self.kv_heads} heads": self.kv_heads,
            f"on {self.keys} keys": self.keys,
            f"values {self.dv}": self.dv,
            "causal": self.causal,
            f"window {self.window}": self.window,
            "uneven": self.padded,
            f"mask: {self.mask}": self.mask,
            f"dropout {self.dropout}": self.dropout,
            "deterministic": self.deterministic,
        }
        sizes = f"{self.batch}x{self.heads}x{self.length}x{self.d}"
        return " ".join([sizes, self.dtype, *(words for words, value in options.items() if value)])

    def but(self, **changes: Any) -> "AttentionCase":
        return dataclasses.replace(self, **changes)

    @property
    def lengths(self) -> list[int]:
        return [self.length * (i + 1) // self.batch if self.padded else self.length for i in range(self.batch)]


def _documents(sample: int, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
    """Causal, within documents of 100 to 1200 tokens."""
    sizes = random.Random(sample)
    ends = torch.tensor([sizes.randint(100, 1200) for _ in range(len(i) // 100 + 1)], device=i.device).cumsum(0)
    return (j <= i) & (torch.bucketize(i, ends, right=True) == torch.bucketize(j, ends, right=True))


# From a sample's number, a column of queries and a row of keys, to whether each query sees each key.
MASKS = {
    "documents": _documents,
    "causal window 512": lambda sample, i, j: (j <= i) & (j > i - 512),
    "left padding": lambda sample, i, j: (j <= i) & (j >= sample % 4 * len(i) * 3 // 10),
    "window 128 each way": lambda sample, i, j: (i - j).abs() <= 128,
}


def _training(*widths: int) -> list[AttentionCase]:
    return [
        AttentionCase(16384 // length, 2048 // d, length, d, "bf16", causal)
        for d in widths
        for length in (1024, 4096, 16384)
        for causal in (False, True)
    ]


_OTHERS = [
    *(AttentionCase(4, 16, 4096, d, "bf16", True) for d in (80, 96, 192)),
    AttentionCase(2, 32, 4096, 128, "fp16", True, kv_heads=8),
    AttentionCase(32, 12, 512, 64, "bf16"),
]
_CAUSAL = [AttentionCase(2, 2048 // d, 8192, d, "bf16", True) for d in (64, 128)]
_PADDED = {"attention-padded": Suite([AttentionCase(16, 32, 2048, 128, "bf16", True, 8, padded=True)], "torch")}
_LONG = {"attention-long": Suite([AttentionCase(1, 1, 131072, 128, "bf16", True)], "cudnn")}
_MODELS = [
    AttentionCase(32, 16, 257, 64),
    AttentionCase(128, 12, 160, 32),
    AttentionCase(8, 20, 1024, 64, keys=77),
    AttentionCase(2, 32, 5000, 128, causal=True, kv_heads=4),
    AttentionCase(4, 8, 3072, 256, causal=True, kv_heads=2),
    AttentionCase(2, 16, 3072, 192, causal=True, dv=128),
    AttentionCase(8, 16, 2048, 64, causal=True, dropout=0.1),
    AttentionCase(16, 16, 768, 64, mask="bias"),
]
_POSED = [AttentionCase(4, 16, 2048, d, causal=True) for d in (64, 128)]
_BOTH_WAYS = {
    "posed-attention": Suite(_POSED, "flash2", targets=("sm_80", "sm_89")),
    "posed-turing-attention": Suite(_POSED, "efficient", targets=("sm_75",)),
    "attention-masks": Suite([AttentionCase(2, 32, 4096, 128, "bf16", kv_heads=8, mask=one) for one in MASKS], "flex"),
    "attention-models": Suite([case.but(dtype="bf16", transposed=True) for case in _MODELS], "cudnn"),
    "attention-wide": Suite([AttentionCase(2, 8, 4096, 512, "bf16", True)], "torch"),
}

FORWARD_SUITES = (
    _BOTH_WAYS
    | _PADDED
    | _LONG
    | {
        "attention-forward": Suite(_training(64, 128, 256), "cudnn"),
        "attention-window": Suite([AttentionCase(2, 16, 8192, 128, "bf16", True, window=1024)], "flex"),
        "attention-portable": Suite(_CAUSAL, "flash2", kernel="portable"),
        "attention-others": Suite(_OTHERS, "cudnn"),
        "call-training": Suite([AttentionCase(2, 4, 128, 64, "bf16", True)], "torch", timing="training"),
        "lessons-attention": Suite([AttentionCase(4, 16, 4096, 128)], "flash2", courses=("attention",)),
    }
)
BACKWARD_SUITES = (
    _LONG
    | _BOTH_WAYS
    | {
        "attention-deterministic": Suite(
            [AttentionCase(4, 2048 // d, 4096, d, "bf16", True, deterministic=True) for d in (64, 128)], "cudnn"
        ),
        "attention-backward": Suite(_training(64, 128), "cudnn"),
        "attention-portable-backward": Suite(_CAUSAL, "flash2", kernel="portable"),
        "attention-others": Suite(_OTHERS, "flash2"),
    }
)
VARLEN_SUITES = _PADDED
DECODE_SUITES = {
    "attention-decode": Suite(
        [
            AttentionCase(batch, 32, length, 128, "bf16", kv_heads=8)
            for batch, length in ((1, 32768), (64, 4096), (8, 1024))
        ],
        "cudnn",
    )
}
