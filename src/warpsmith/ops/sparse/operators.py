"""The product by a 2:4 sparse weight."""

from typing import Any

import torch
from torch import Tensor

from warpsmith.ops.choosing import prefer_hopper
from warpsmith.ops.compressed import call as packed_call
from warpsmith.ops.sparse.packing import packed_shapes, unpack
from warpsmith.runtime.autograd import Saved
from warpsmith.runtime.device import device_at
from warpsmith.runtime.library import op
from warpsmith.runtime.op import FLOATS, Request, Results
from warpsmith.runtime.torch_state import run_while_tracing


def product_request(
    a: Tensor, b: Tensor, bias: Any, c: Any, tripwire: Any, metadata: Tensor, n: int, k: int, *epilogue: Any
) -> Request:
    """`b` is the packed values. The epilogue is alpha, beta and the activation."""
    a, c = packed_call.checked(a, (n, k), bias, c, b)
    if a.dtype != b.dtype:
        raise TypeError(f"x and weight must have one dtype, got {a.dtype} and {b.dtype}")
    if metadata.dtype != torch.int32 or (b.shape, metadata.shape) != packed_shapes(n, k):
        raise ValueError(f"the buffers of this Sparse are no longer those of a weight of shape {(n, k)}")
    return gemm_sparse.request(a, b, bias, c, tripwire, metadata, *epilogue, a.dtype, n, k)


@run_while_tracing
def _arch_of(index: int) -> int:
    return device_at(index).arch


def _refusal(request: Request) -> str | None:
    a, _, bias, c = list(request.tensors.values())[:4]
    if a.itemsize != 2:
        return f"the sparse kernels take float16 and bfloat16, not {a.dtype}"
    if any(x is not None and x.dtype not in FLOATS for x in (bias, c)):
        return "the kernels add only float32, float16 and bfloat16"
    if _arch_of(a.device.index if a.is_cuda else -1) < 80:
        return "sparse tensor cores need sm_80"
    return None


@op(
    kernels={"portable": ".layout:Portable", "hopper": ".layout:Hopper"},
    peers={"cusparselt": ".peers:Cusparselt", "cublas": ".peers:Cublas"},
    choose=prefer_hopper,
    allocate=lambda a, n, dtype, **_: a.new_empty((*a.shape[:-1], n), dtype=dtype),
    refusal=_refusal,
    saves=("b", "metadata"),
    flops=lambda a, n, **_: 2 * a.numel() * n,
)
def gemm_sparse(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    tripwire: Tensor | None,
    metadata: Tensor,
    alpha: float,
    beta: float,
    activation: str | None,
    dtype: torch.dtype,
    n: int,
    k: int,
) -> Tensor:
    working = torch.promote_types(a.dtype, torch.float32)
    weight = unpack(b, metadata, n, k).to(working)
    return packed_call.in_pytorch(a.to(working), weight, bias, c, tripwire, alpha, beta, activation).to(dtype)


@gemm_sparse.backward
def _(saved: Saved, grad: Tensor) -> Results:
    """The transpose of the weight is not 2:4, so the input's gradient is a dense product."""
    found = None
    if "a" in saved.needs:
        found = packed_call.input_gradient(saved, "a", grad, unpack(saved.b, saved.metadata, saved.n, saved.k))
    return found, None, *packed_call.other_gradients(saved, grad)
