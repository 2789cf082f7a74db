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


# The layers of real models on 1 to 16384 tokens: the forward product, the input's gradient and the weight's.
_MODELS = {
    "nt": """
        1x6144x4096 1x4096x14336 2x2048x3072 2x8192x2048 2x12288x4096 3x2560x9728 4x1024x3072 4x8960x1536 6x1152x6912
        7x2560x10240 9x15360x3840 11x2880x5120 12x768x3072 16x6144x1408 19x1280x3840 21x11008x2048 27x4096x6144
        36x14336x4096 38x3072x2048 56x8192x2048 59x12288x4096 81x9728x2560 86x1024x3072 116x8960x1536 133x6912x1152
        164x2560x10240 202x15360x3840 244x5120x2880 366x6144x1408 515x1280x3840 701x6144x4096 1050x3072x2048
        1216x2048x8192 1571x4096x12288 2144x2560x9728 2747x8960x1536 5091x15360x3840 15293x2048x11008
    """,
    "nn": "4066x10240x2560 6093x2880x5120 7311x3072x768 9750x1408x6144",
    "tn": "3072x768x328 11008x2048x562 4096x14336x905 1024x3072x2444 1152x6912x3693 1280x3840x11665",
}

_POSED = [GemmCase(*shape, "fp16") for shape in ((4096, 4096, 4096), (1500, 5120, 1280), (8192, 6144, 4096))]
_CUTLASS_CONFIGS = tuple(
    "tile_m={},tile_n={},tile_k={},stages={}".format(*config)
    for config in ((128, 128, 64, 3), (128, 256, 32, 4), (256, 128, 32, 4), (128, 256, 64, 3))
)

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
    "gemm-models": Suite(
        [
            GemmCase(int(m), int(n), int(k), layout=layout)
            for layout, shapes in _MODELS.items()
            for m, n, k in (shape.split("x") for shape in shapes.split())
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
    "posed-gemm": Suite(_POSED, "cutlass/ampere", targets=("sm_80", "sm_89"), peer_settings=_CUTLASS_CONFIGS),
    "posed-turing-gemm": Suite(_POSED[:2], "cublas", targets=("sm_75",)),
    "ampere": Suite(
        [GemmCase(4096, 4096, 4096, dtype, "nn") for dtype in ("fp32", "fp16")],
        "cublas",
        courses=("gemm_cuda_cores", "gemm_tensor_cores"),
    ),
}
