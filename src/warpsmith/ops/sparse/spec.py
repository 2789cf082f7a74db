"""The spec of the product by a 2:4 sparse weight."""

from dataclasses import dataclass

import torch

from warpsmith.ops.compressed.spec import PackedSpec
from warpsmith.ops.gemm.api import linear
from warpsmith.ops.gemm.cases import product_sizes
from warpsmith.ops.gemm.reference import Rounding
from warpsmith.ops.sparse.api import sparsify
from warpsmith.ops.sparse.packing import unpack
from warpsmith.runtime.device import Device
from warpsmith.runtime.op import Request
from warpsmith.runtime.spec import Call, Suite


@dataclass(frozen=True)
class SparseCase:
    m: int
    n: int
    k: int
    dtype: str = "bf16"

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.dtype} 2:4"


class GemmSparseSpec(PackedSpec[SparseCase]):
    name = "gemm_sparse"
    summary = "linear with a 2:4 Sparse weight; its FLOPs are those of the dense product"
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16}  # noqa: RUF012
    default_dtypes = ("bf16",)
    is_sparse = True
    suites = {  # noqa: RUF012
        "gemm-sparse": Suite([SparseCase(size, size, size) for size in (4096, 8192)], "cusparselt"),
        "gemm-sparse-others": Suite(
            [SparseCase(*shape) for shape in ((4096,) * 3, (1024,) * 3, (256, 4096, 4096), (16, 28672, 4096))], "cublas"
        ),
    }

    def case(self, shape: tuple[int, ...], dtype: str) -> SparseCase:
        return SparseCase(*product_sizes(shape), self.check_dtype(dtype))

    def make(self, case: SparseCase, place: torch.device, seed: int = 0) -> Call:
        normal = self.normal(case.dtype, place, seed)
        return Call(linear, (normal(case.m, case.k), sparsify(normal(case.n, case.k), prune=True)), {})

    def peer(self, case: SparseCase, device: Device) -> str:
        return "cublas" if device.emulated else "cusparselt"

    def operands(self, request: Request) -> tuple[torch.Tensor, torch.Tensor]:
        given = request.arguments
        return request.first.double(), unpack(given["b"], given["metadata"], given["n"], given["k"]).double()

    def rounding(self, request: Request) -> Rounding:
        return "truncated"
