"""The grouped GEMM and its weights' gradient, as PyTorch operators."""

import itertools
from collections.abc import Iterator

import torch

from warpsmith.ops.common.library import define, gradients
from warpsmith.ops.common.recording import Kept
from warpsmith.ops.common.request import FLOATS, Op, Request, Results
from warpsmith.ops.common.solve import prefer_hopper
from warpsmith.ops.grouped.choose import prefer
from warpsmith.runtime.arguments import WIDE

Tensor = torch.Tensor


def _ends(offsets: Tensor, rows: int) -> Tensor:
    return offsets.clamp(0, rows).cummax(0).values


def _spans(offsets: Tensor, rows: int) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise([0, *_ends(offsets, rows).tolist()]))


def _masks(offsets: Tensor, rows: int) -> Tensor:
    """Groups x rows x 1. It serves where the offsets cannot be read: in a trace, or with no memory."""
    groups = (torch.arange(rows, device=offsets.device)[:, None] >= _ends(offsets, rows)).sum(1)
    return (groups == torch.arange(len(offsets), device=offsets.device)[:, None])[..., None]


def product(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or a.is_meta:
        masks = _masks(offsets, len(a))
        return torch.where(masks, torch.where(masks, a, 0) @ b, 0).sum(0)
    parts = [a[span] @ matrix for span, matrix in zip(_spans(offsets, len(a)), b, strict=True)]
    return torch.cat([*parts, a.new_zeros(len(a) - sum(map(len, parts)), b.shape[2])])


def _weights_gradient(grad: Tensor, a: Tensor, offsets: Tensor) -> Tensor:
    parts = [(a[span].T @ grad[span])[None] for span in _spans(offsets, len(a))]
    return torch.cat([a.new_empty(0, a.shape[1], grad.shape[1]), *parts])


def _fault(request: Request) -> str | None:
    if request.first.dtype not in FLOATS:
        return f"the kernels take float32, float16 and bfloat16, not {request.first.dtype}"
    return None if request.first.shape[0] < WIDE else f"the kernels number rows in 32 bits, and take fewer than {WIDE}"


def _allocate(request: Request, place: torch.device) -> Results:
    first, second, offsets = request.tensors.values()
    shape = (
        (first.shape[0], second.shape[2]) if second.dim() == 3 else (offsets.shape[0], second.shape[1], first.shape[1])
    )
    return (torch.empty(shape, dtype=first.dtype, device=place),)


def weights_gradient(grad: Tensor, a: Tensor, offsets: Tensor, like: Tensor) -> Tensor:
    """Laid out `like` the weights, groups x K x N, so that autograd need not copy it."""
    if like.stride(1) == 1 and like.stride(2) != 1:
        return gradients(GROUPED_GEMM_BACKWARD, a, grad, offsets).mT
    return gradients(GROUPED_GEMM_BACKWARD, grad, a, offsets)


def _backward(kept: Kept, grad: Tensor) -> Results:
    return (
        gradients(GROUPED_GEMM, grad, kept.b.mT, kept.offsets) if "a" in kept.shapes else None,
        weights_gradient(grad, kept.a, kept.offsets, kept.b) if "b" in kept.shapes else None,
    )


GROUPED_GEMM: Op = define(
    "grouped_gemm",
    product,
    _allocate,
    "Tensor a, Tensor b, Tensor offsets",
    fault=_fault,
    keeps=("a", "b", "offsets"),
    backward=_backward,
    prefer=prefer,
)
GROUPED_GEMM_BACKWARD: Op = define(
    "grouped_gemm_backward",
    _weights_gradient,
    _allocate,
    "Tensor grad, Tensor a, Tensor offsets",
    fault=_fault,
    prefer=prefer_hopper,
)
