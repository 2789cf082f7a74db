"""The elementwise ops in float64, and how far from them an honest result may be."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from warpsmith.ops._spec.bounds import FLOAT32, exact, exp_error, pieces, rounded, signed_sum_error, wide
from warpsmith.ops.elementwise.gates import Gate
from warpsmith.runtime.op import Request
from warpsmith.runtime.spec import Expected

Tensor = torch.Tensor

_TINY = torch.finfo(torch.float32).tiny


def _gated_error(value: Tensor, x: Tensor) -> Tensor:
    """Of x * sigmoid(x). A sigmoid below float32's normal range may be zero."""
    return exp_error(x) * value.abs() + _TINY * x.abs()


def _slope_error(x: Tensor) -> Tensor:
    """A slope is near 1 at most. 1 - sigmoid cancels, and the error of that is multiplied by up to x squared."""
    return FLOAT32 * (16 + 8 * x.square().clamp(max=64))


# From the result in float64, and the tensors by name, to the error of a float32 result: for each output, if several.
_ERRORS: dict[str, Callable[..., Any]] = {
    "add": lambda value, x, y: 2 * FLOAT32 * ((value - x).abs() + value.abs()),
    "relu": lambda value, x: torch.zeros_like(value),
    "sigmoid": lambda value, x: exp_error(x) * value,
    "gelu": lambda value, x: 8 * FLOAT32 * x.abs(),  # 1 + erf cancels, so far below zero the error stays that of x
    "silu": _gated_error,
    "swiglu": lambda value, gate, up: _gated_error(value, gate) + _TINY * (gate * up).abs(),
    "relu_backward": lambda value, grad, y: torch.zeros_like(value),
    "sigmoid_backward": lambda value, grad, y: 4 * FLOAT32 * value.abs(),
    "gelu_backward": lambda value, grad, x: _slope_error(x) * grad.abs(),
    "silu_backward": lambda value, grad, x: _slope_error(x) * grad.abs(),
    "swiglu_backward": lambda values, grad, gate, up: (
        _slope_error(gate) * (grad * up).abs(),
        _gated_error(values[1], gate) + _TINY * (gate * grad).abs(),
    ),
    "swiglu_again_backward": lambda values, grad, gate, up: (
        *_ERRORS["swiglu_backward"](values, grad, gate, up),
        _ERRORS["swiglu"](values[2], gate, up),
    ),
}


def _inputs(request: Request, where: tuple[Any, ...]) -> dict[str, Any]:
    return {name: x if x is None else wide(x.expand(request.shape), where) for name, x in request.tensors.items()}


def elementwise(request: Request) -> Iterator[Expected]:
    blanks, shape = request.blanks, request.shape
    for where in pieces(shape):
        with torch.no_grad():
            values = request._replace(tensors=_inputs(request, where)).run_pytorch()
        errors = _ERRORS[request.op.name](values, **_inputs(request, where))  # an op in place has overwritten the first
        for i, blank in enumerate(blanks):
            value, error = (values[i], errors[i]) if blanks[1:] else (values, errors)
            yield rounded(where, value, error, blank.dtype, i)


def gated(request: Request) -> Iterator[Expected]:
    """`glu` and its gradients. The errors are those of a slope, times the sizes of the factors."""
    shape, numbers = request.tensors["gate"].shape, request.scalars
    formula = Gate(request.modes["activation"], request.modes["layout"])
    parts = formula.parts(shape[-1])
    for where in pieces(shape, range(len(shape) - 1, len(shape))):
        inputs = {name: x if x is None else wide(x, where) for name, x in request.tensors.items()}
        with torch.no_grad():
            values = request._replace(tensors=inputs).run_pytorch()
        gate: Any = inputs["gate"]
        gate, up = (gate[..., part] for part in parts) if inputs["up"] is None else (gate, inputs["up"])
        error = 2 * _slope_error(numbers["slope"] * gate)
        gate_size, up_size = 1 + gate.abs(), up.abs() + abs(numbers["shift"])
        if request.op.name == "glu":
            yield rounded(where, values, error * gate_size * up_size, request.first.dtype)
            continue
        errors = [error * size * inputs["grad"].abs() for size in (up_size, gate_size)]  # type: ignore[union-attr]
        if inputs["up"] is None:
            joined = torch.empty_like(values[0])
            joined[..., parts[0]], joined[..., parts[1]] = errors
            errors[0] = joined
        for i, (value, bound) in enumerate(zip(values, (*errors, error * gate_size * up_size), strict=True)):
            if value is not None:
                yield rounded(where, value, bound, request.first.dtype, i)


def transpose(request: Request) -> Iterator[Expected]:
    swapped = request.first.detach().mT
    return (exact(where, swapped[where]) for where in pieces(tuple(swapped.shape)))


def sum_to(request: Request) -> Iterator[Expected]:
    terms, shape = request.scalars["alpha"] * wide(request.first), request.shape
    value, length = terms.sum_to_size(shape), terms.numel() // max(1, math.prod(shape))
    error = signed_sum_error(length, terms.square().sum_to_size(shape), value)
    yield rounded((...,), value, error, request.modes["dtype"])
