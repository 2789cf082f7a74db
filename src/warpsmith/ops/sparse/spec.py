"""The spec of the product by a 2:4 sparse weight."""

from dataclasses import dataclass

import torch

from warpsmith.ops.compressed.spec import packed_spec
from warpsmith.ops.gemm.api import linear
from warpsmith.ops.sparse import operators
from warpsmith.ops.sparse.api import sparsify
from warpsmith.ops.sparse.packing import unpack
from warpsmith.runtime.op import Request
from warpsmith.runtime.spec import Call, Normal, Suite


@dataclass(frozen=True)
class SparseCase:
    m: int
    n: int
    k: int
    dtype: str = "bf16"

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.dtype} 2:4"


def _inputs(case: SparseCase, normal: Normal) -> Call:
    return Call(linear, (normal(case.m, case.k), sparsify(normal(case.n, case.k), prune=True)), {})


def _operands(request: Request) -> tuple[torch.Tensor, torch.Tensor]:
    given = request.arguments
    return request.first.double(), unpack(given["b"], given["metadata"], given["n"], given["k"]).double()


GEMM_SPARSE = packed_spec(
    op=operators.gemm_sparse,
    summary="linear with a 2:4 Sparse weight; its FLOPs are those of the dense product",
    new_case=SparseCase,
    dtypes={"bf16": torch.bfloat16, "fp16": torch.float16},
    default_dtypes=["bf16"],
    inputs=_inputs,
    operands=_operands,
    rounding=lambda request: "truncated",
    is_sparse=True,
    peer=lambda case, device: "cublas" if device.emulated else "cusparselt",
    suites={
        "gemm-sparse": Suite([SparseCase(size, size, size) for size in (4096, 8192)], "cusparselt"),
        "gemm-sparse-others": Suite(
            [SparseCase(*shape) for shape in ((4096,) * 3, (1024,) * 3, (256, 4096, 4096), (16, 28672, 4096))], "cublas"
        ),
    },
)
