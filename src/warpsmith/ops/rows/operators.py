"""Softmax, the norms and their backward passes, as PyTorch operators.

A norm's `dims` counts the last dimensions, which make a row. `dtype` is the result's, if not that of the input.
"""

from typing import Any

import torch
from torch.nn import functional

from warpsmith.ops.common.library import define, gradients
from warpsmith.ops.common.recording import Kept
from warpsmith.ops.common.replay import Replay
from warpsmith.ops.common.request import Op, Request, Results, alike
from warpsmith.ops.rows.choose import prefer

aten: Any = torch.ops.aten
Tensor = torch.Tensor


def _define_softmax(name: str, forward: Any, backward: Any) -> tuple[Op, Op]:
    backward_op = define(
        f"{name}_backward",
        lambda grad, y, dim, dtype: backward(grad, y, dim, y.dtype).to(dtype),
        alike("y", dense=True),
        "Tensor grad, Tensor y, int dim, ScalarType dtype",
        prefer=prefer,
    )
    op = define(
        name,
        lambda x, dim, dtype: forward(x, dim, dtype),
        alike("x", dense=True),
        "Tensor x, int dim, ScalarType? dtype",
        keeps=("out",),
        backward=lambda kept, grad: (gradients(backward_op, grad, kept.out, kept.dim, kept.dtypes["x"]),),
        prefer=prefer,
    )
    return op, backward_op


SOFTMAX, SOFTMAX_BACKWARD = _define_softmax("softmax", torch.softmax, aten._softmax_backward_data)
LOG_SOFTMAX, LOG_SOFTMAX_BACKWARD = _define_softmax("log_softmax", torch.log_softmax, aten._log_softmax_backward_data)


def _norm(function: Any, x: Tensor, parameters: list[Any], eps: float, dims: int, dtype: Any) -> Tensor:
    """PyTorch's norms want one dtype throughout."""
    wide = x.dtype
    for parameter in parameters:
        wide = wide if parameter is None else torch.promote_types(wide, parameter.dtype)
    wide = dtype or wide
    cast = [None if parameter is None else parameter.to(wide) for parameter in parameters]
    return function(x.to(wide), x.shape[-dims:], *cast, eps).to(dtype or x.dtype)


def _layer_norm(x: Tensor, weight: Any, bias: Any, eps: float, dims: int, dtype: Any = None, **_: Any) -> Tensor:
    return _norm(functional.layer_norm, x, [weight, bias], eps, dims, dtype)


def _rms_norm(x: Tensor, weight: Any, eps: float, dims: int, dtype: Any = None, **_: Any) -> Tensor:
    return _norm(functional.rms_norm, x, [weight], eps, dims, dtype)


def _add_rms_norm(x: Tensor, residual: Tensor, **others: Any) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_norm(total, **others), total


def _rms_norm_and_input(x: Tensor, **others: Any) -> tuple[Tensor, Tensor]:
    return _rms_norm(x, **others), x.view_as(x)


def _allocate_pair(request: Request, place: torch.device) -> Results:
    x, residual, _ = request.tensors.values()
    dtype = torch.promote_types(x.dtype, residual.dtype)
    return tuple(x.new_empty(x.shape, dtype=one, device=place) for one in (request.modes["dtype"] or dtype, dtype))


def _allocate_gradients(request: Request, place: torch.device) -> Results:
    """Those of the weight and the bias only if the mode `parameters` asks for them."""
    names = [name for name in ("weight", "bias") if name in request.tensors]
    others = alike(*names, dense=True)(request, place) if request.modes["parameters"] else [None] * len(names)
    return (*alike("x", dense=True)(request, place), *others)


def _layer_norm_backward(kept: Kept, grad: Tensor) -> Results:
    parameters = "weight" in kept.shapes or "bias" in kept.shapes
    return gradients(LAYER_NORM_BACKWARD, grad, kept.x, kept.weight, kept.bias, kept.eps, kept.dims, parameters)


def _rms_gradients(kept: Kept, grad: Tensor, carried: Tensor | None, x: Tensor) -> Results:
    return gradients(RMS_NORM_BACKWARD, grad, carried, x, kept.weight, kept.eps, kept.dims, "weight" in kept.shapes)


def _add_rms_norm_backward(kept: Kept, grad: Tensor | None, carried: Tensor | None) -> Results:
    shared, weight_grad = (carried, None) if grad is None else _rms_gradients(kept, grad, carried, kept.total)
    return shared, shared, weight_grad


LAYER_NORM = define(
    "layer_norm",
    _layer_norm,
    alike("x", dense=True),
    "Tensor x, Tensor? weight, Tensor? bias, float eps, int dims, ScalarType? dtype",
    keeps=("x", "weight", "bias"),
    backward=_layer_norm_backward,
    prefer=prefer,
)
LAYER_NORM_BACKWARD = define(
    "layer_norm_backward",
    Replay(_layer_norm, ("x", "weight", "bias")),
    _allocate_gradients,
    "Tensor grad, Tensor x, Tensor? weight, Tensor? bias, float eps, int dims, bool parameters",
    outputs=("out", "weight_grad", "bias_grad"),
    prefer=prefer,
)

RMS_NORM = define(
    "rms_norm",
    _rms_norm,
    alike("x", dense=True),
    "Tensor x, Tensor? weight, float eps, int dims, ScalarType? dtype",
    keeps=("x", "weight"),
    backward=lambda kept, grad: _rms_gradients(kept, grad, None, kept.x),
    prefer=prefer,
)
ADD_RMS_NORM = define(
    "add_rms_norm",
    _add_rms_norm,
    _allocate_pair,
    "Tensor x, Tensor residual, Tensor? weight, float eps, int dims, ScalarType? dtype",
    outputs=("out", "total"),
    keeps=("total", "weight"),
    backward=_add_rms_norm_backward,
)
RMS_NORM_BACKWARD = define(
    "rms_norm_backward",
    Replay(_rms_norm_and_input, ("x", "weight"), grads=("grad", "carried")),
    _allocate_gradients,
    "Tensor grad, Tensor? carried, Tensor x, Tensor? weight, float eps, int dims, bool parameters",
    outputs=("out", "weight_grad"),
    prefer=prefer,
)
