"""Softmax, the norms and their backward passes.

A norm's `dims` counts the last dimensions, which make a row. `dtype` is the result's, if not that of the input.
With `plus_one`, an RMSNorm multiplies by one plus its weight, as Gemma's does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.ops.rows.choose import choose
from warpsmith.runtime.autograd import Saved
from warpsmith.runtime.library import Operator, op
from warpsmith.runtime.op import Results, like
from warpsmith.runtime.replay import gradients_of

aten: Any = torch.ops.aten


def _row_op(portable: str, **fields: Any) -> Callable[[Callable[..., Any]], Operator]:
    return op(kernels={"cluster": ".cluster:Cluster", "portable": f".portable:{portable}"}, choose=choose, **fields)


@_row_op("Softmax", allocate=like("x", dense=True), saves=("out",))
def softmax(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    return torch.softmax(x, dim, dtype)


@softmax.backward
def _(saved: Saved, grad: Tensor) -> Results:
    return (softmax_backward(grad, saved.out, saved.dim, saved.dtypes["x"]),)


@_row_op("Softmax", allocate=like("y", dense=True))
def softmax_backward(grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return aten._softmax_backward_data(grad, y, dim, y.dtype).to(dtype)


@_row_op("Softmax", allocate=like("x", dense=True), saves=("out",))
def log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    return torch.log_softmax(x, dim, dtype)


@log_softmax.backward
def _(saved: Saved, grad: Tensor) -> Results:
    return (log_softmax_backward(grad, saved.out, saved.dim, saved.dtypes["x"]),)


@_row_op("Softmax", allocate=like("y", dense=True))
def log_softmax_backward(grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return aten._log_softmax_backward_data(grad, y, dim, y.dtype).to(dtype)


def _norm(function: Any, x: Tensor, parameters: list[Any], eps: float, dims: int, dtype: Any = None) -> Tensor:
    """PyTorch's norms want one dtype throughout."""
    wide = x.dtype
    for parameter in parameters:
        wide = wide if parameter is None else torch.promote_types(wide, parameter.dtype)
    wide = dtype or wide
    cast = [None if parameter is None else parameter.to(wide) for parameter in parameters]
    return function(x.to(wide), x.shape[-dims:], *cast, eps).to(dtype or x.dtype)


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float, dims: int, dtype: Any, plus_one: bool) -> Tensor:
    if not plus_one or weight is None:
        return _norm(functional.rms_norm, x, [weight], eps, dims, dtype)
    factor = (
        weight.to(torch.promote_types(weight.dtype, torch.float32)) + 1
    )  # 16 bits would lose most of a small weight
    return _norm(functional.rms_norm, x, [factor], eps, dims, torch.promote_types(x.dtype, factor.dtype)).to(
        dtype or x.dtype
    )


def _allocate_gradients(x: Tensor, parameters: bool, **others: Any) -> Results:
    """Those of the weight and the bias only if the mode `parameters` asks for them."""
    models = [x, *(others[name] if parameters else None for name in ("weight", "bias") if name in others)]
    return tuple(None if model is None else model.new_empty(model.shape) for model in models)


@_row_op("Norm", allocate=like("x", dense=True), saves=("x", "weight", "bias"))
def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dims: int, dtype: torch.dtype | None
) -> Tensor:
    return _norm(functional.layer_norm, x, [weight, bias], eps, dims, dtype)


@layer_norm.backward
def _(saved: Saved, grad: Tensor) -> Results:
    parameters = "weight" in saved.needs or "bias" in saved.needs
    return layer_norm_backward(grad, saved.x, saved.weight, saved.bias, saved.eps, saved.dims, parameters)


@_row_op("NormBackward", allocate=_allocate_gradients, outputs=("out", "weight_grad", "bias_grad"))
@gradients_of("x", "weight", "bias")
def layer_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dims: int, parameters: bool
) -> Tensor:
    return _norm(functional.layer_norm, x, [weight, bias], eps, dims)


@_row_op("Norm", allocate=like("x", dense=True), saves=("x", "weight"), untuned=("plus_one",))
def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, dims: int, dtype: torch.dtype | None, plus_one: bool
) -> Tensor:
    return _rms_norm(x, weight, eps, dims, dtype, plus_one)


@rms_norm.backward
def _(saved: Saved, grad: Tensor) -> Results:
    options = (saved.eps, saved.dims, "weight" in saved.needs, saved.plus_one)
    return rms_norm_backward(grad, None, saved.x, saved.weight, *options)


def _allocate_pair(x: Tensor, residual: Tensor, dtype: torch.dtype | None, **_: Any) -> Results:
    of_sum = torch.promote_types(x.dtype, residual.dtype)
    return x.new_empty(x.shape, dtype=dtype or of_sum), x.new_empty(x.shape, dtype=of_sum)


@op(
    kernels={"portable": ".portable:Norm"},
    allocate=_allocate_pair,
    outputs=("out", "total"),
    saves=("total", "weight"),
    untuned=("plus_one",),
)
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, dims: int, dtype: torch.dtype | None, plus_one: bool
) -> Results:
    total = x + residual
    return _rms_norm(total, weight, eps, dims, dtype, plus_one), total


@add_rms_norm.backward
def _(saved: Saved, grad: Tensor | None, carried: Tensor | None) -> Results:
    if grad is None:
        return carried, carried, None
    options = (saved.eps, saved.dims, "weight" in saved.needs, saved.plus_one)
    shared, weight_grad = rms_norm_backward(grad, carried, saved.total, saved.weight, *options)
    return shared, shared, weight_grad


@_row_op("NormBackward", allocate=_allocate_gradients, outputs=("out", "weight_grad"), untuned=("plus_one",))
@gradients_of("x", "weight", grads=("grad", "carried"))
def rms_norm_backward(
    grad: Tensor,
    carried: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    dims: int,
    parameters: bool,
    plus_one: bool,
) -> Results:
    """`carried` is a gradient that reaches x along the residual stream."""
    return _rms_norm(x, weight, eps, dims, None, plus_one), x.view_as(x)
