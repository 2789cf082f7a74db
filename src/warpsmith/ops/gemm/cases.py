"""The GEMMs that are benchmarked."""

import random
from dataclasses import dataclass

from warpsmith.runtime.spec import Suite


@dataclass(frozen=True)
class GemmCase:
    m: int
    n: int
    k: int
    dtype: str = "bf16"  # "tf32" is float32 with precision="tf32"
    layout: str = "nt"  # whether A and B are stored transposed: "nt" is A @ B.T, as in a linear layer
    bias: bool = False
    activation: str | None = None

    def __str__(self) -> str:
        product = " @ ".join(
            name + ".T" * (flag == "t") for name, flag in zip("AB", self.layout, strict=True)
        )
        extras = " + bias" * self.bias + (f", {self.activation}" if self.activation else "")
        return f"{self.m}x{self.n}x{self.k} {self.dtype} {product}{extras}"


def _cubes(*sizes: int, dtype: str = "bf16", layout: str = "nt") -> list[GemmCase]:
    return [GemmCase(size, size, size, dtype, layout) for size in sizes]


def _random_shapes(multiple: int) -> list[GemmCase]:
    """Sides from 1 to 16384, drawn uniformly for half the shapes and log-uniformly for the rest."""
    draw = random.Random(0).random
    sides = [
        [1 + int(16384 * draw()) if i < 20 else round(16384 ** draw()) for _ in "mnk"] for i in range(40)
    ]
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
    "gemm-tf32": Suite(_cubes(4096, 8192, dtype="tf32"), "cublas"),
    "gemm-portable": Suite(_cubes(2048, 4096), "cublas", kernel="portable"),
    "gemm-random": Suite(_random_shapes(1), "cublas"),
    "gemm-random-aligned": Suite(_random_shapes(16), "cublas"),
    "gemm-pitch": Suite([GemmCase(4096, 4096, k) for k in (4104, 4112)], "cublas"),
    "gemm-call": Suite(_cubes(128, layout="nn"), "torch", timing="call"),
    "gemm-new-shape": Suite(
        [GemmCase(m, 256, 256, layout="nn") for m in range(129, 1129)], "torch", timing="new-shape"
    ),
}
