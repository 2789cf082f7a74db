"""`add`, `gelu`, `relu`, `sigmoid` and `transpose`."""

import numbers
from typing import Any, Literal

import torch
from torch.nn import functional

from warpsmith.ops.common.request import Request, check_devices
from warpsmith.ops.common.solve import solve
from warpsmith.runtime.interop import to_tensors


def add(input: Any, other: Any, *, alpha: float = 1, kernel: str | None = None) -> Any:
    """`input + alpha * other`, as `torch.add`."""
    return solve(add_request(input, other, alpha), kernel, (input,))


def gelu(input: Any, approximate: Literal["none", "tanh"] = "none", *, kernel: str | None = None) -> Any:
    """As `torch.nn.functional.gelu`."""
    return solve(gelu_request(input, approximate), kernel, (input,))


def relu(input: Any, inplace: bool = False, *, kernel: str | None = None) -> Any:
    """As `torch.nn.functional.relu`."""
    return solve(relu_request(input, inplace), kernel, (input,))


def sigmoid(input: Any, *, kernel: str | None = None) -> Any:
    """As `torch.sigmoid`."""
    return solve(sigmoid_request(input), kernel, (input,))


def transpose(x: Any, *, kernel: str | None = None) -> Any:
    """A contiguous copy of `x` with its last two dimensions swapped."""
    return solve(transpose_request(x), kernel, (x,))


def add_request(input: Any, other: Any, alpha: float) -> Request:
    if not isinstance(alpha, numbers.Number):
        raise TypeError(f"alpha must be a number, got {type(alpha).__name__}")
    if isinstance(other, numbers.Number):
        (x,) = to_tensors(("input",), (input,))
        return Request("add", _add, {"x": x}, tuple(x.shape), modes={"y": other, "alpha": alpha})
    x, y = to_tensors(("input", "other"), (input, other))
    if x.dim() and y.dim():  # a tensor of no dimensions may be on the CPU
        check_devices({"input": x, "other": y})
    try:
        shape = torch.broadcast_shapes(x.shape, y.shape)
    except RuntimeError:
        raise ValueError(f"the shapes {tuple(x.shape)} and {tuple(y.shape)} do not broadcast") from None
    dtype = torch.promote_types(x.dtype, y.dtype) if bool(x.dim()) == bool(y.dim()) else None
    return Request("add", _add, {"x": x, "y": y}, tuple(shape), modes={"alpha": alpha}, dtype=dtype)


def gelu_request(input: Any, approximate: str) -> Request:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return _activation("gelu", _gelu, input, approximate=approximate)


def relu_request(input: Any, inplace: bool) -> Request:
    return _activation("relu", _relu, input, inplace=bool(inplace))


def sigmoid_request(input: Any) -> Request:
    return _activation("sigmoid", _sigmoid, input)


def transpose_request(x: Any) -> Request:
    (x,) = to_tensors(("x",), (x,))
    if x.dim() < 2:
        raise ValueError(f"x needs at least two dimensions, got shape {tuple(x.shape)}")
    return Request("transpose", _transpose, {"x": x}, (*x.shape[:-2], x.shape[-1], x.shape[-2]))


def _activation(op: str, in_pytorch: Any, input: Any, **modes: Any) -> Request:
    (x,) = to_tensors(("input",), (input,))
    return Request(op, in_pytorch, {"x": x}, tuple(x.shape), modes=modes)


def _add(x: torch.Tensor, y: Any, alpha: float) -> torch.Tensor:
    return torch.add(x, y, alpha=alpha)


def _gelu(x: torch.Tensor, approximate: str) -> torch.Tensor:
    return functional.gelu(x, approximate=approximate)


def _relu(x: torch.Tensor, inplace: bool) -> torch.Tensor:
    return functional.relu(x, inplace)


def _sigmoid(x: torch.Tensor) -> torch.Tensor:
    return x.sigmoid()


def _transpose(x: torch.Tensor) -> torch.Tensor:
    return x.mT.clone(memory_format=torch.contiguous_format)
