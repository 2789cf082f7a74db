"""`softmax`, `log_softmax`, `layer_norm`, `rms_norm` and `add_rms_norm`."""

from collections.abc import Sequence
from typing import Any

import torch

from warpsmith.ops.arguments import check_devices, check_dim, check_real
from warpsmith.ops.rows import operators
from warpsmith.runtime.call import solve
from warpsmith.runtime.interop import Array, DType, to_dtype, to_tensors
from warpsmith.runtime.op import Op, Request
from warpsmith.runtime.preparation import autocast_result


def softmax(input: Array, dim: int, dtype: DType | None = None, *, kernel: str | None = None) -> Array:
    """Returns `exp(input)`, scaled to sum to 1 along `dim`, as `torch.softmax` does: in `dtype`, if that is given."""
    return solve(softmax_request, kernel, (input,), (dim, dtype))


def log_softmax(input: Array, dim: int, dtype: DType | None = None, *, kernel: str | None = None) -> Array:
    """Returns the logarithm of `softmax`, as `torch.log_softmax` does: in `dtype`, if that is given."""
    return solve(log_softmax_request, kernel, (input,), (dim, dtype))


def layer_norm(
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    kernel: str | None = None,
) -> Array:
    """Returns `(input - mean) / sqrt(variance + eps) * weight + bias`, as `torch.nn.functional.layer_norm` does.

    The weight and the bias may have another dtype than the input.
    """
    return solve(layer_norm_request, kernel, (input, weight, bias), (_as_tuple(normalized_shape),), (eps,))


def rms_norm(
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    eps: float | None = None,
    *,
    kernel: str | None = None,
) -> Array:
    """Returns `input / sqrt(mean(input * input) + eps) * weight`, as `torch.nn.functional.rms_norm` does.

    The weight may have another dtype than the input. By default `eps` is float32's epsilon, or for float64 its own.
    """
    return solve(rms_norm_request, kernel, (input, weight), (_as_tuple(normalized_shape),), (eps,))


def add_rms_norm(
    x: Array, residual: Array, weight: Array | None, eps: float | None = None, *, kernel: str | None = None
) -> tuple[Array, Array]:
    """Adds a residual and takes `rms_norm` of the sum along its last dimension, in one pass.

    Args:
        x: Shape (..., N).
        residual: Of the same shape. If it has another dtype, both results have the dtype of the sum.
        weight: Shape (N,), or None.
        eps: As for `rms_norm`.
        kernel: As for `gemm`.

    Returns:
        `rms_norm(x + residual)` and `x + residual`, both of the shape of `x`.
    """
    return solve(add_rms_norm_request, kernel, (x, residual, weight), (), (eps,))


def softmax_request(input: Any, dim: int, dtype: Any) -> Request:
    return _softmax(operators.softmax, input, dim, dtype)


def log_softmax_request(input: Any, dim: int, dtype: Any) -> Request:
    return _softmax(operators.log_softmax, input, dim, dtype)


def layer_norm_request(input: Any, weight: Any, bias: Any, normalized_shape: Any, eps: float) -> Request:
    x, weight, bias = to_tensors(("input", "weight", "bias"), (input, weight, bias), required=1)
    dims = _check_row(_as_tuple(normalized_shape), x, weight=weight, bias=bias)
    return operators.layer_norm.request(x, weight, bias, check_real("eps", eps), dims, autocast_result(x, "layer_norm"))


def rms_norm_request(input: Any, weight: Any, normalized_shape: Any, eps: float | None) -> Request:
    x, weight = to_tensors(("input", "weight"), (input, weight), required=1)
    dims = _check_row(_as_tuple(normalized_shape), x, weight=weight)
    return operators.rms_norm.request(x, weight, _rms_eps(eps, x), dims, autocast_result(x, "rms_norm"), False)


def add_rms_norm_request(x: Any, residual: Any, weight: Any, eps: float | None) -> Request:
    x, residual, weight = to_tensors(("x", "residual", "weight"), (x, residual, weight))
    check_devices({"x": x, "residual": residual})
    if x.shape != residual.shape or x.dim() == 0:
        raise ValueError(
            f"x and residual must have one shape (..., N), got {tuple(x.shape)} and {tuple(residual.shape)}"
        )
    _check_row(x.shape[-1:], x, weight=weight)
    return operators.add_rms_norm.request(
        x, residual, weight, _rms_eps(eps, x), 1, autocast_result(x, "rms_norm"), False
    )


def _softmax(op: Op, input: Any, dim: int, dtype: Any) -> Request:
    (x,) = to_tensors(("input",), (input,))
    return op.request(x, check_dim(dim, x), autocast_result(x, f"{op.name}.int") if dtype is None else to_dtype(dtype))


def _as_tuple(shape: Any) -> tuple[Any, ...]:
    return tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)


def _rms_eps(eps: float | None, x: torch.Tensor) -> float:
    """By default PyTorch takes that of the dtype that it computes in."""
    if eps is None:
        return torch.finfo(torch.float64 if x.dtype == torch.float64 else torch.float32).eps
    return check_real("eps", eps)


def _check_row(row: Sequence[int], x: torch.Tensor, **parameters: torch.Tensor | None) -> int:
    """How many dimensions a row has."""
    check_devices({"input": x, **parameters})
    if not (x.is_floating_point() or x.is_complex()):
        raise TypeError(f"a norm needs floating-point numbers, got {x.dtype}")
    if not row or tuple(x.shape[-len(row) :]) != tuple(row):
        raise ValueError(f"normalized_shape must be the end of the input's shape {tuple(x.shape)}, got {tuple(row)}")
    for name, parameter in parameters.items():
        if parameter is not None and tuple(parameter.shape) != tuple(row):
            raise ValueError(f"{name} must have shape {tuple(row)}, got {tuple(parameter.shape)}")
    return len(row)
