"""`quantize`."""

import math
import numbers
from typing import Any, Literal

import torch

from warpsmith.ops.arguments import check_devices
from warpsmith.ops.quantized import operators
from warpsmith.ops.quantized.formats import LEAST_SCALE, format_of, scale_shape
from warpsmith.ops.quantized.int4.operators import quantize_int4
from warpsmith.ops.quantized.tensor import Int4, Quantized
from warpsmith.runtime.call import solve
from warpsmith.runtime.interop import Array, to_tensors
from warpsmith.runtime.op import Request

Granularity = Literal["tensor", "row", "group", "block"]


def quantize(
    x: Array,
    dtype: torch.dtype | str,
    granularity: Granularity = "row",
    *,
    scale: Array | float | None = None,
    kernel: str | None = None,
) -> Quantized:
    """Divides `x` by its scales, and rounds to 8 or 4 bits: to nearest, ties to even, and saturating.

    Args:
        x: In float32, float16 or bfloat16, with any strides.
        dtype: `torch.int8`, `torch.float8_e4m3fn` or `torch.float8_e5m2`; or "int8", "e4m3" or "e5m2". Or
            "int4", for a weight of shape (N, K) and the granularity "group", which also has zero points.
        granularity: What shares a scale: the "tensor", a "row", a "group" of 128 along a row, or a "block" of
            128 x 128 in the last two dimensions.
        scale: A positive number, or a tensor that broadcasts to the scales. By default, each takes its
            largest element to the format's largest value. For "int4" they are always searched for.
        kernel: As for `gemm`.

    Returns:
        An operand of `gemm` and `linear`, with the shape of `x` and its last dimension along K.
    """
    (x,) = to_tensors(("x",), (x,), required=1)
    if is_int4(dtype):
        _check_int4(x, granularity, scale)
        data = solve(quantize_int4.request, kernel, (x.detach() if x.requires_grad else x,))
        return Int4(data, (x.shape[0], x.shape[1]), x.dtype)._made_from(x)
    given = _given(x, scale, granularity)
    data, found = solve(_request, kernel, (x.detach() if x.requires_grad else x, given), (dtype, granularity))
    return Quantized(data, found if given is None else given, granularity, x.dtype)._made_from(x)


def quantize_request(x: Any, dtype: Any, granularity: str, scale: Any) -> Request:
    (x,) = to_tensors(("x",), (x,), required=1)
    if is_int4(dtype):
        _check_int4(x, granularity, scale)
        return quantize_int4.request(x.detach())
    return _request(x.detach(), _given(x, scale, granularity), dtype, granularity)


def is_int4(dtype: Any) -> bool:
    return isinstance(dtype, str) and dtype == "int4"


def _check_floats(x: torch.Tensor) -> None:
    if not x.is_floating_point() or x.itemsize == 1:
        raise TypeError(f"x must hold floating-point numbers of 16 bits or more, got {x.dtype}")


def _check_int4(x: torch.Tensor, granularity: str, scale: Any) -> None:
    _check_floats(x)
    if granularity != "group":
        raise ValueError(f"int4 has a scale for each group: pass the granularity 'group', not {granularity!r}")
    if x.dim() != 2:
        raise ValueError(f"int4 is for a weight of shape (N, K), got shape {tuple(x.shape)}")
    if scale is not None:
        raise ValueError("int4 chooses its own scales and zero points, so it takes no scale")


def _request(x: torch.Tensor, given: torch.Tensor | None, dtype: Any, granularity: str) -> Request:
    _check_floats(x)
    scale_shape(x.shape, granularity)
    return operators.quantize.request(x, given, format_of(dtype), granularity)


def _given(x: torch.Tensor, scale: Any, granularity: str) -> torch.Tensor | None:
    """A copy of the user's scales, in full."""
    if scale is None:
        return None
    shape = scale_shape(x.shape, granularity)
    if isinstance(scale, numbers.Real):
        if not LEAST_SCALE <= float(scale) <= math.ldexp(1, 126):
            raise ValueError(f"scale must be positive, from 2^-126 to 2^126; got {scale}")
        return x.new_full(shape, float(scale), dtype=torch.float32)
    _, scale = to_tensors(("x", "scale"), (x, scale))
    check_devices({"x": x, "scale": scale})
    if scale.requires_grad and torch.is_grad_enabled():
        raise ValueError("scale requires a gradient, and quantize gives none: pass scale.detach()")
    if granularity == "row" and scale.shape == x.shape[:-1]:
        scale = scale.unsqueeze(-1)
    elif scale.numel() == 1:
        scale = scale.reshape(())
    if scale.dim() > len(shape) or any(
        size not in (1, goal) for size, goal in zip(scale.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"scale has shape {tuple(scale.shape)}, and granularity {granularity!r} needs {shape}")
    return scale.detach().expand(shape).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
