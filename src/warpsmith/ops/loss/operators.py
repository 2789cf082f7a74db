"""The losses and their backward passes, as PyTorch operators.

A forward pass leaves `saved`, a few float32 for each row of logits, and for a mean the `count` that it divided by.
Where only x needs a gradient, `linear_cross_entropy` also leaves `x_slopes`: that of each token's own loss.
"""

from typing import Any

import torch
from torch.nn import functional

from warpsmith.ops.common.library import Kept, define, gradients
from warpsmith.ops.common.replay import Replay
from warpsmith.ops.common.request import Request, Results, alike, floats_only
from warpsmith.runtime.arguments import WIDE

Tensor = torch.Tensor

SAVED = ("loss", "largest", "pull", "own")  # see `formulas.finish_row`
_OPTIONS = "float smoothing, bool smooths, int ignore_index, str reduction"


def class_dim(logits: Any) -> int:
    return min(1, len(logits.shape) - 1)


def _cross_entropy(x: Tensor, target: Tensor, weight: Any, smoothing: float, **modes: Any) -> Tensor:
    x = x.to(modes.get("dtype") or x.dtype)
    options = {"ignore_index": modes["ignore_index"], "reduction": modes["reduction"], "label_smoothing": smoothing}
    return functional.cross_entropy(x, target, None if weight is None else weight.to(x.dtype), **options)


def _linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor, **others: Any) -> Tensor:
    logits = functional.linear(x, weight).reshape(-1, weight.shape[0])
    loss = _cross_entropy(logits, target.reshape(-1), None, **others)
    return loss.reshape(target.shape) if others["reduction"] == "none" else loss


def _allocate(request: Request, place: torch.device) -> Results:
    x, labels, reduction = request.first, request.tensors["target"].shape, request.modes["reduction"]
    return (
        x.new_empty(labels if reduction == "none" else (), dtype=request.modes["dtype"], device=place),
        x.new_empty((*labels, len(SAVED)), dtype=torch.float32, device=place),
        x.new_empty((), dtype=torch.float32, device=place) if reduction == "mean" else None,
    )


def _allocate_with_slopes(request: Request, place: torch.device) -> Results:
    x = request.first
    slopes = x.new_empty(x.shape, dtype=torch.float32, device=place) if request.modes["frozen"] else None
    return *_allocate(request, place), slopes


def _allocate_wanted(request: Request, place: torch.device) -> Results:
    names = [name for name in ("x", "weight") if request.modes[f"wants_{name}"]]
    made = dict(zip(names, alike(*names, dense=True)(request, place), strict=True))
    return made.get("x"), made.get("weight")


def _fault(request: Request) -> str | None:
    tensors = dict(request.tensors)
    if (dtype := tensors.pop("target").dtype) != torch.int64:
        return f"the kernels take labels in torch.int64, and target is {dtype}"
    return floats_only(Request(request.op, tensors, request.scalars, request.modes))


def _cross_entropy_fault(request: Request) -> str | None:
    x, weight = request.tensors["x"], request.tensors["weight"]
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        return "the kernels give no gradient for the classes' weights"
    return _fault(request) if 0 < x.shape[class_dim(x)] < WIDE else "the kernels take from 1 to 2^30 - 1 classes"


def _known(kept: Kept) -> tuple[Any, ...]:
    count = kept.count if kept.reduction == "mean" else None
    return kept.saved, count, kept.smoothing, kept.smooths, kept.ignore_index, kept.reduction


def _cross_entropy_backward(kept: Kept, grad: Tensor) -> Results:
    return (gradients(CROSS_ENTROPY_BACKWARD, grad, kept.x, kept.target, kept.weight, *_known(kept)),)


def _linear_backward(kept: Kept, grad: Tensor) -> Results:
    if kept.frozen and not torch.is_grad_enabled():  # a second derivative must see how the slopes came about
        scale = grad.float() / kept.count if kept.reduction == "mean" else grad
        scale = torch.where(kept.target != kept.ignore_index, scale, 0)
        return ((kept.x_slopes * scale[..., None]).to(kept.x.dtype),)
    wants = ("x" in kept.shapes, "weight" in kept.shapes)
    return gradients(LINEAR_CROSS_ENTROPY_BACKWARD, grad, kept.x, kept.weight, kept.target, *_known(kept), *wants)


CROSS_ENTROPY = define(
    "cross_entropy",
    _cross_entropy,
    _allocate,
    f"Tensor x, Tensor target, Tensor? weight, {_OPTIONS}, ScalarType? dtype",
    hidden=("saved", "count"),
    fault=_cross_entropy_fault,
    keeps=("x", "target", "weight", "saved", "count"),
    backward=_cross_entropy_backward,
)
CROSS_ENTROPY_BACKWARD = define(
    "cross_entropy_backward",
    Replay(_cross_entropy, ("x",)),
    alike("x"),
    f"Tensor grad, Tensor x, Tensor target, Tensor? weight, Tensor saved, Tensor? count, {_OPTIONS}",
    fault=_cross_entropy_fault,
)

LINEAR_CROSS_ENTROPY = define(
    "linear_cross_entropy",
    _linear_cross_entropy,
    _allocate_with_slopes,
    f"Tensor x, Tensor weight, Tensor target, {_OPTIONS}, ScalarType? dtype, bool frozen",
    hidden=("saved", "count", "x_slopes"),
    fault=_fault,
    keeps=("x", "weight", "target", "saved", "count", "x_slopes"),
    backward=_linear_backward,
)
LINEAR_CROSS_ENTROPY_BACKWARD = define(
    "linear_cross_entropy_backward",
    Replay(_linear_cross_entropy, ("x", "weight")),
    _allocate_wanted,
    f"Tensor grad, Tensor x, Tensor weight, Tensor target, Tensor saved, Tensor? count, {_OPTIONS}, "
    "bool wants_x, bool wants_weight",
    outputs=("out", "weight_grad"),
    fault=_fault,
)
