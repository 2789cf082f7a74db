"""The product by a 2:4 sparse weight, as a PyTorch operator."""

from typing import Any

import torch

from warpsmith.ops.common.library import define
from warpsmith.ops.common.recording import Kept
from warpsmith.ops.common.request import FLOATS, Request, Results
from warpsmith.ops.common.solve import prefer_hopper
from warpsmith.ops.gemm import packed_call
from warpsmith.ops.gemm.packed import Finish
from warpsmith.ops.sparse.packing import packed_shapes, unpack

Tensor = torch.Tensor


def product_request(a: Tensor, b: Tensor, bias: Any, c: Any, tripwire: Any, metadata: Tensor, *modes: Any) -> Request:
    """`b` is the packed values. The modes are alpha, beta, the activation, N and K."""
    a, c = packed_call.checked(a, modes[3:], bias, c, b)
    if a.dtype != b.dtype:
        raise TypeError(f"x and weight must have one dtype, got {a.dtype} and {b.dtype}")
    if metadata.dtype != torch.int32 or (b.shape, metadata.shape) != packed_shapes(*modes[3:]):
        raise ValueError(f"the buffers of this Sparse are no longer those of a weight of shape {modes[3:]}")
    return GEMM_SPARSE.request(a, b, bias, c, tripwire, metadata, *modes[:3], a.dtype, *modes[3:])


def _in_pytorch(a: Tensor, b: Tensor, bias: Any, c: Any, tripwire: Any, metadata: Tensor, **modes: Any) -> Tensor:
    weight, working = unpack(b, metadata, modes.pop("n"), modes.pop("k")), torch.promote_types(a.dtype, torch.float32)
    return packed_call.in_pytorch(a.to(working), weight.to(working), bias, c, tripwire, Finish(**modes))


def _fault(request: Request) -> str | None:
    a, _, bias, c = list(request.tensors.values())[:4]
    if a.itemsize != 2:
        return f"the sparse kernels take float16 and bfloat16, not {a.dtype}"
    if any(x is not None and x.dtype not in FLOATS for x in (bias, c)):
        return "the kernels add only float32, float16 and bfloat16"
    if a.is_cuda and torch.cuda.get_device_capability(a.device) < (8, 0):
        return "sparse tensor cores need sm_80"
    return None


def _backward(kept: Kept, grad: Tensor) -> Results:
    """The transpose of the weight is not 2:4, so the input's gradient is a dense product."""
    found = None
    if "a" in kept.shapes:
        found = packed_call.input_gradient(kept, "a", grad, unpack(kept.b, kept.metadata, kept.n, kept.k))
    return found, None, *packed_call.other_gradients(kept, grad)


GEMM_SPARSE = define(
    "gemm_sparse",
    _in_pytorch,
    lambda request, place: packed_call.allocate(request, place, request.modes["n"]),
    f"{packed_call.FIRST}, Tensor metadata, {packed_call.FINISH}, SymInt n, SymInt k",
    fault=_fault,
    keeps=("b", "metadata"),
    backward=_backward,
    prefer=prefer_hopper,
)
