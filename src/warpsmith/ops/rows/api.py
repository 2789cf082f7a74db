"""`softmax`, `layer_norm` and `rms_norm`."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from warpsmith.ops.common.request import Request, check_devices
from warpsmith.ops.common.solve import solve
from warpsmith.runtime.interop import to_dtype, to_tensors


def softmax(input: Any, dim: int, dtype: Any = None, *, kernel: str | None = None) -> Any:
    """As `torch.softmax`."""
    return solve(softmax_request(input, dim, dtype), kernel, (input,))


def layer_norm(
    input: Any,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    kernel: str | None = None,
) -> Any:
    """As `torch.nn.functional.layer_norm`."""
    return solve(layer_norm_request(input, normalized_shape, weight, bias, eps), kernel, (input, weight, bias))


def rms_norm(
    input: Any,
    normalized_shape: Sequence[int],
    weight: Any = None,
    eps: float | None = None,
    *,
    kernel: str | None = None,
) -> Any:
    """As `torch.nn.functional.rms_norm`."""
    return solve(rms_norm_request(input, normalized_shape, weight, eps), kernel, (input, weight))


def softmax_request(input: Any, dim: int, dtype: Any) -> Request:
    (x,) = to_tensors(("input",), (input,))
    rank = max(1, x.dim())
    if not isinstance(dim, numbers.Integral):
        raise TypeError(f"dim must be an integer, got {type(dim).__name__}")
    if not -rank <= dim < rank:
        raise ValueError(f"dim must be from {-rank} to {rank - 1} for shape {tuple(x.shape)}, got {dim}")
    dtype = None if dtype is None else to_dtype(dtype)
    return Request(
        "softmax", _softmax, {"x": x}, tuple(x.shape), modes={"dim": dim % rank, "dtype": dtype}, dtype=dtype
    )


def layer_norm_request(input: Any, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> Request:
    return _norm("layer_norm", _layer_norm, normalized_shape, eps, input=input, weight=weight, bias=bias)


def rms_norm_request(input: Any, normalized_shape: Any, weight: Any, eps: float | None) -> Request:
    if eps is None:  # PyTorch takes that of the dtype that it computes in
        (input,) = to_tensors(("input",), (input,))
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    return _norm("rms_norm", _rms_norm, normalized_shape, eps, input=input, weight=weight)


def _norm(op: str, in_pytorch: Any, normalized_shape: Any, eps: float, **arrays: Any) -> Request:
    tensors = dict(zip(arrays, to_tensors(list(arrays), list(arrays.values()), required=1), strict=True))
    check_devices(tensors)
    if not isinstance(eps, numbers.Real):
        raise TypeError(f"eps must be a real number, got {type(eps).__name__}")
    row = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    x = tensors.pop("input")
    if not row or tuple(x.shape[-len(row) :]) != row:
        raise ValueError(f"normalized_shape must be the end of the input's shape {tuple(x.shape)}, got {row}")
    for name, tensor in tensors.items():
        if tensor is not None and tuple(tensor.shape) != row:
            raise ValueError(f"{name} must have shape {row}, got {tuple(tensor.shape)}")
    return Request(op, in_pytorch, {"x": x, **tensors}, tuple(x.shape), {"eps": float(eps)}, {"row": row})


def _softmax(x: torch.Tensor, dim: int, dtype: torch.dtype | None) -> torch.Tensor:
    return torch.softmax(x, dim, dtype)


def _layer_norm(x: torch.Tensor, weight: Any, bias: Any, eps: float, row: tuple[int, ...]) -> torch.Tensor:
    return functional.layer_norm(x, row, weight, bias, eps)


def _rms_norm(x: torch.Tensor, weight: Any, eps: float, row: list[int]) -> torch.Tensor:
    return functional.rms_norm(x, row, weight, eps)
