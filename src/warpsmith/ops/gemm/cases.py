"""The GEMMs that are benchmarked."""

import random
from dataclasses import dataclass, field

from warpsmith.ops.elementwise.activations import ACTIVATIONS
from warpsmith.runtime.spec import Suite


@dataclass(frozen=True)
class GemmCase:
    m: int
    n: int
    k: int
    dtype: str = "bf16"  # "tf32" and "split" are float32 with that precision
    # Whether A and B are stored transposed: "nt" is A @ B.T, as in a linear layer.
    layout: str = field(default="nt", metadata={"choices": ("nn", "nt", "tn", "tt")})
    bias: bool = False
    activation: str | None = field(default=None, metadata={"choices": tuple(ACTIVATIONS)})
    scaled: bool = False  # with alpha, beta and c

    def __str__(self) -> str:
        product = " @ ".join(name + ".T" * (flag == "t") for name, flag in zip("AB", self.layout, strict=True))
        extras = " + bias" * self.bias + (f", {self.activation}" if self.activation else "")
        extras += ", with alpha and beta" * self.scaled
        return f"{self.m}x{self.n}x{self.k} {self.dtype} {product}{extras}"


def _cubes(*sizes: int, dtype: str = "bf16", layout: str = "nt") -> list[GemmCase]:
    return [GemmCase(size, size, size, dtype, layout) for size in sizes]


def _random_shapes(multiple: int) -> list[GemmCase]:
    """Sides from 1 to 16384, drawn uniformly for half the shapes and log-uniformly for the rest."""
    draw = random.Random(0).random
    sides = [[1 + int(16384 * draw()) if i < 20 else round(16384 ** draw()) for _ in "mnk"] for i in range(40)]
    return [
        GemmCase(m, n + -n % multiple, k + -k % multiple, layout=("nt", "nn")[i % 2])
        for i, (m, n, k) in enumerate(sides)
    ]


SUITES: dict[str, Suite[GemmCase]] = {
    "gemm-square": Suite(
        [
            case
            for dtype in ("bf16", "fp16")
            for layout in ("nn", "nt")
            for case in _cubes(512, 1024, 2048, 4096, 8192, dtype=dtype, layout=layout)
        ],
        "cublas",
    ),
    "gemm-llm": Suite(
        [
            GemmCase(8192, 6144, 4096),
            GemmCase(8192, 4096, 14336),
            GemmCase(256, 4096, 4096),
            GemmCase(4096, 14336, 8192, layout="tn"),
        ],
        "cublas",
    ),
    "gemm-thin": Suite(
        [
            GemmCase(1, 4096, 4096),
            GemmCase(16, 4096, 4096),
            GemmCase(16, 28672, 4096),
            GemmCase(64, 4096, 14336),
            GemmCase(256, 256, 65536),
        ],
        "cublas",
    ),
    "gemm-ragged": Suite([GemmCase(4095, 4097, 4093), GemmCase(8192, 50257, 768)], "cublas"),
    "gemm-fused": Suite(
        [
            GemmCase(8192, 3072, 768, bias=True, activation="gelu_tanh"),
            GemmCase(8192, 16384, 4096, bias=True, activation="gelu_tanh"),
        ],
        "cublaslt",
    ),
    "gemm-fp32": Suite(_cubes(2048, 4096, dtype="fp32", layout="nn"), "cublas"),
    "gemm-fp32-shapes": Suite(
        [
            *(GemmCase(4096, 4096, 4096, "fp32", layout) for layout in ("nt", "tn")),
            *_cubes(512, 1024, 3000, dtype="fp32", layout="nn"),
            GemmCase(4095, 4097, 4093, "fp32"),
            GemmCase(8192, 3072, 768, "fp32", bias=True),
            GemmCase(256, 4096, 4096, "fp32"),
            GemmCase(16, 4096, 4096, "fp32"),
        ],
        "cublas",
    ),
    "gemm-split": Suite(_cubes(4096, 8192, dtype="split", layout="nn"), "cublas"),
    "gemm-tf32": Suite(_cubes(4096, 8192, dtype="tf32"), "cublas"),
    "gemm-portable": Suite(_cubes(2048, 4096), "cublas", kernel="portable"),
    "gemm-random": Suite(_random_shapes(1), "cublas"),
    "gemm-random-aligned": Suite(_random_shapes(16), "cublas"),
    "gemm-pitch": Suite([GemmCase(4096, 4096, k) for k in (4104, 4112)], "cublas"),
    "gemm-call": Suite(_cubes(128, layout="nn"), "torch", timing="call"),
    "call-training": Suite([GemmCase(128, 256, 256, layout="nt", bias=True)], "torch", timing="training"),
    "gemm-new-shape": Suite(
        [GemmCase(m, 256, 256, layout="nn") for m in range(129, 1129)], "torch", timing="new-shape"
    ),
    "lessons-fp32": Suite(_cubes(4096, dtype="fp32", layout="nn"), "cublas", courses=("gemm_cuda_cores",)),
    "lessons-mma": Suite(_cubes(4096, dtype="fp16", layout="nn"), "cublas", courses=("gemm_tensor_cores",)),
    "lessons-hopper": Suite(_cubes(4096, 8192, dtype="fp16", layout="nn"), "cublas", courses=("gemm_hopper",)),
    # Where ping-pong and stream-K are meant to gain: a short K, and a few more tiles than an H100 has SMs.
    "lessons-hopper-shapes": Suite(
        [GemmCase(8192, 8192, 512, "fp16", "nn"), GemmCase(2304, 2048, 8192, "fp16", "nn")],
        "cublas",
        courses=("gemm_hopper",),
    ),
    "lessons-fp8": Suite(_cubes(4096, 8192, dtype="fp8"), "cublaslt", courses=("gemm_hopper",)),
    "cutlass": Suite(_cubes(4096, 8192, layout="nn"), "cublas", courses=("cutlass",)),
    "ampere": Suite(
        [GemmCase(4096, 4096, 4096, dtype, "nn") for dtype in ("fp32", "fp16")],
        "cublas",
        courses=("gemm_cuda_cores", "gemm_tensor_cores"),
    ),
}
