"""The losses and their backward passes.

A forward pass leaves `saved`, a few float32 for each row of logits, and for a mean the `count` that it divided by.
`linear_cross_entropy` may also leave `kept_grad`, the gradient of each token's own loss, so that the backward pass
need not compute the logits again. `kept_grad_of` says which: that of "x" is small, and serves if the weight is frozen.
That of the "logits" serves always, and is as large as they are.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops.gemm.operators import gradient_product
from warpsmith.ops.rows.operators import log_softmax
from warpsmith.runtime.arguments import WIDE
from warpsmith.runtime.autograd import Saved
from warpsmith.runtime.library import op
from warpsmith.runtime.op import Request, Results, floats_only, like
from warpsmith.runtime.replay import gradients_of

VECTOR = 8  # elements, to which rows of logits are padded for the GEMMs
SAVED = ("loss", "largest", "pull", "own")  # see `formulas.finish_row`


def class_dim(logits: Any) -> int:
    return min(1, len(logits.shape) - 1)


def rows_shape(logits: Tensor) -> tuple[int, ...]:
    dim = class_dim(logits)
    return (*logits.shape[:dim], *logits.shape[dim + 1 :])


def kept_grad_scale(dtype: torch.dtype) -> int:
    """What `kept_grad` is multiplied by. It lies within 1 of zero, and float16 would lose every probability below
    3e-8, before the backward pass brings the factor by which its user scales the loss for that very reason.
    """
    return 2**15 if dtype == torch.float16 else 1


def _loss(x: Tensor, target: Tensor, weight: Any, smoothing: float, ignore_index: int, reduction: str) -> Tensor:
    weight = None if weight is None else weight.to(x.dtype)
    return functional.cross_entropy(
        x, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing
    )


def _allocate(x: Tensor, target: Tensor, reduction: str, dtype: torch.dtype | None, **_: Any) -> Results:
    rows = rows_shape(x) if target.is_floating_point() else target.shape
    return (
        x.new_empty(rows if reduction == "none" else (), dtype=dtype),
        x.new_empty((*rows, len(SAVED)), dtype=torch.float32),
        x.new_empty((), dtype=torch.float32) if reduction == "mean" else None,
    )


def _allocate_with_kept_grad(
    x: Tensor, weight: Tensor, target: Tensor, kept_grad_of: str | None, **modes: Any
) -> Results:
    kept_grad = None
    if kept_grad_of == "x":
        kept_grad = x.new_empty(x.shape, dtype=torch.float32)
    elif kept_grad_of == "logits":
        kept_grad = x.new_empty((target.numel(), VECTOR * ceil_div(weight.shape[0], VECTOR)))
    return *_allocate(x, target, **modes), kept_grad


def _allocate_wanted(x: Tensor, weight: Tensor, wants_x: bool, wants_weight: bool, **_: Any) -> Results:
    return x.new_empty(x.shape) if wants_x else None, weight.new_empty(weight.shape) if wants_weight else None


def _refusal(request: Request) -> str | None:
    tensors = dict(request.tensors)
    if not tensors["target"].is_floating_point():
        dtype = tensors.pop("target").dtype
        if dtype != torch.int64:
            return f"the kernels take labels in torch.int64, and target is {dtype}"
    return floats_only(Request(request.op, tensors, request.scalars, request.modes))


def _cross_entropy_refusal(request: Request) -> str | None:
    x, weight = request.tensors["x"], request.tensors["weight"]
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        return "the kernels give no gradient for the classes' weights"
    return _refusal(request) if 0 < x.shape[class_dim(x)] < WIDE else "the kernels take from 1 to 2^30 - 1 classes"


def _known(saved: Saved) -> tuple[Any, ...]:
    count = saved.count if saved.reduction == "mean" else None
    return saved.saved, count, saved.smoothing, saved.smooths, saved.ignore_index, saved.reduction


def _probabilities_gradient(saved: Saved, grad: Tensor) -> Tensor:
    """The loss is linear in them. The log-softmax is our kernel, and the scaling PyTorch's."""
    dim = class_dim(saved.x)
    scale = (saved.smoothing - 1) * _row_scale(saved, grad)
    scale = scale.unsqueeze(dim) if scale.dim() else scale
    if saved.weight is not None:
        scale = scale * saved.weight.float().reshape(-1, *[1] * (saved.x.dim() - dim - 1))
    return (log_softmax(saved.x, dim, torch.float32) * scale).to(saved.target.dtype)


def _row_scale(saved: Saved, grad: Tensor) -> Tensor:
    """The gradient of each row's own loss."""
    return grad.float() / saved.count if saved.reduction == "mean" else grad.float()


def _from_kept_grad(saved: Saved, grad: Tensor) -> Results:
    """Each token's scale goes on x or its gradient, which are far smaller than the logits' gradient."""
    x, (classes, hidden) = saved.x, saved.weight.shape
    scale = torch.where(saved.target != saved.ignore_index, _row_scale(saved, grad) / kept_grad_scale(x.dtype), 0)[
        ..., None
    ]
    scale = scale * saved.scale
    if saved.kept_grad_of == "x":
        return ((saved.kept_grad * scale).to(x.dtype),)
    kept_grad, x_grad = saved.kept_grad[:, :classes], None
    if "x" in saved.needs:
        x_grad = gradient_product(kept_grad, saved.weight, 1.0, torch.float32).view(x.shape).mul_(scale).to(x.dtype)
    if x.dtype != torch.float16 or not len(kept_grad):
        return x_grad, gradient_product(
            kept_grad.T, (x * scale).to(x.dtype).reshape(len(kept_grad), hidden), 1.0, x.dtype
        )
    largest = scale.abs().amax().clamp(min=torch.finfo(torch.float32).tiny)  # which would take x out of float16's range
    scaled = (x * (scale / largest)).to(x.dtype).reshape(len(kept_grad), hidden)
    return x_grad, gradient_product(kept_grad.T, scaled, 1.0, torch.float32).mul_(largest).to(x.dtype)


@op(
    kernels={"portable": ".portable:Portable"},
    allocate=_allocate,
    hidden=("saved", "count"),
    refusal=_cross_entropy_refusal,
    saves=("x", "target", "weight", "saved", "count"),
)
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    smoothing: float,
    smooths: bool,
    ignore_index: int,
    reduction: str,
    dtype: torch.dtype | None,
) -> Tensor:
    return _loss(x.to(dtype or x.dtype), target, weight, smoothing, ignore_index, reduction)


@cross_entropy.backward
def _(saved: Saved, grad: Tensor) -> Results:
    x_grad = target_grad = None
    if "x" in saved.needs:
        x_grad = cross_entropy_backward(grad, saved.x, saved.target, saved.weight, *_known(saved))
    if "target" in saved.needs:
        target_grad = _probabilities_gradient(saved, grad)
    return x_grad, target_grad


@op(kernels={"portable": ".portable:Backward"}, allocate=like("x"), refusal=_cross_entropy_refusal)
@gradients_of("x")
def cross_entropy_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    saved: Tensor,
    count: Tensor | None,
    smoothing: float,
    smooths: bool,
    ignore_index: int,
    reduction: str,
) -> Tensor:
    return _loss(x, target, weight, smoothing, ignore_index, reduction)


@op(
    kernels={"portable": ".chunked:Chunked"},
    allocate=_allocate_with_kept_grad,
    hidden=("saved", "count", "kept_grad"),
    untuned=("kept_grad_of", "caps"),  # the best chunk is the same with or without gradients and a soft cap
    refusal=_refusal,
    saves=("x", "weight", "target", "saved", "count", "kept_grad"),
    flops=lambda target, weight, kept_grad_of, **_: (4 if kept_grad_of == "x" else 2) * target.numel() * weight.numel(),
)
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    smoothing: float,
    scale: float,
    softcap: float,
    smooths: bool,
    caps: bool,
    ignore_index: int,
    reduction: str,
    dtype: torch.dtype | None,
    kept_grad_of: str | None,
) -> Tensor:
    logits = functional.linear(x, weight).reshape(-1, weight.shape[0])
    logits = logits.to(dtype or logits.dtype)
    if caps:
        logits = softcap * torch.tanh(logits * (scale / softcap))
    elif scale != 1:
        logits = logits * scale
    loss = _loss(logits, target.reshape(-1), None, smoothing, ignore_index, reduction)
    return loss.reshape(target.shape) if reduction == "none" else loss


@linear_cross_entropy.backward
def _(saved: Saved, grad: Tensor) -> Results:
    if saved.kept_grad_of and not torch.is_grad_enabled():  # a second derivative must see how that gradient came about
        return _from_kept_grad(saved, grad)
    wants = ("x" in saved.needs, "weight" in saved.needs)
    left, count, smoothing, smooths, *rest = _known(saved)
    options = (smoothing, saved.scale, saved.softcap, smooths, saved.caps, *rest)
    return linear_cross_entropy_backward(grad, saved.x, saved.weight, saved.target, left, count, *options, *wants)


@op(
    kernels={"portable": ".chunked:Chunked"},
    allocate=_allocate_wanted,
    outputs=("out", "weight_grad"),
    untuned=("caps",),
    refusal=_refusal,
    flops=lambda target, weight, wants_x, wants_weight, **_: (
        2 * (wants_x + wants_weight) * target.numel() * weight.numel()
    ),
)
@gradients_of("x", "weight")
def linear_cross_entropy_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    saved: Tensor,
    count: Tensor | None,
    smoothing: float,
    scale: float,
    softcap: float,
    smooths: bool,
    caps: bool,
    ignore_index: int,
    reduction: str,
    wants_x: bool,
    wants_weight: bool,
) -> Tensor:
    options = (smoothing, scale, softcap, smooths, caps, ignore_index, reduction)
    return linear_cross_entropy.in_pytorch(x, weight, target, *options, None, None)
