"""Top-k and its backward pass, as PyTorch operators."""

from typing import Any

import torch

from warpsmith.ops.common.library import define, gradients
from warpsmith.ops.common.recording import Kept
from warpsmith.ops.common.request import Request, Results, floats_only
from warpsmith.runtime.arguments import WIDE

MOST_K = 2048  # a block sorts them in its registers


def _allocate(request: Request, place: torch.device) -> Results:
    x = request.first
    shape = [request.modes["k"] if dim == request.modes["dim"] else size for dim, size in enumerate(x.shape)]
    return x.new_empty(shape, device=place), x.new_empty(shape, dtype=torch.int64, device=place)


def _fault(request: Request) -> str | None:
    x, k = request.first, request.modes["k"]
    if k > MOST_K:
        return f"the kernels take k up to {MOST_K}"
    if x.dim() and x.shape[request.modes["dim"]] >= WIDE:
        return "the kernels take rows of fewer than 2^30 elements"
    return floats_only(request)


def _backward(kept: Kept, grad: torch.Tensor, _: Any) -> Results:
    return (gradients(TOPK_BACKWARD, grad, kept.indices, kept.shapes["x"], kept.dim),)


TOPK = define(
    "topk",
    lambda x, k, dim, largest, sorted: tuple(torch.topk(x, k, dim, largest, sorted)),
    _allocate,
    "Tensor x, SymInt k, int dim, bool largest, bool sorted",
    outputs=("out", "indices"),
    fault=_fault,
    keeps=("indices",),
    backward=_backward,
)
TOPK_BACKWARD = define(
    "topk_backward",
    lambda grad, indices, shape, dim: grad.new_zeros(shape).scatter(dim, indices, grad),
    lambda request, place: (request.first.new_empty(request.modes["shape"], device=place),),
    "Tensor grad, Tensor indices, SymInt[] shape, int dim",
    fault=lambda request: None,
)
