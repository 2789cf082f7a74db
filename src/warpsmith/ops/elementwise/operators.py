"""The elementwise ops and their backward passes."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.ops.arguments import broadcast
from warpsmith.ops.elementwise.gates import Gate
from warpsmith.runtime.autograd import Saved
from warpsmith.runtime.library import op
from warpsmith.runtime.op import Request, Results, floats_only, like
from warpsmith.runtime.replay import gradients_of

aten: Any = torch.ops.aten

_elementwise = functools.partial(op, kernels={"portable": ".portable:Portable"})


def _allocate_sum(x: Tensor, y: Tensor | None, **_: Any) -> Tensor:
    if y is None:
        return torch.empty_like(x)
    shape: Any = broadcast(x.shape, y.shape)
    dtype = torch.result_type(x, y)
    for model in (x, y):
        if model.shape == shape:
            return torch.empty_like(model, dtype=dtype)
    return x.new_empty(shape, dtype=dtype)


def _add_refusal(request: Request) -> str | None:
    is_real = all(isinstance(value, numbers.Real) for value in request.scalars.values())
    return floats_only(request) if is_real else "the kernels take no complex numbers"


@_elementwise(allocate=_allocate_sum, refusal=_add_refusal)
def add(x: Tensor, y: Tensor | None, number: float, alpha: float, scaled: bool) -> Tensor:
    return torch.add(x, number if y is None else y, alpha=alpha)


@add.backward
def _(saved: Saved, grad: Tensor) -> Results:
    def undo(name: str, alpha: float, scaled: bool) -> Tensor | None:
        if name not in saved.needs:
            return None
        if grad.shape == saved.shapes[name] and grad.dtype == saved.dtypes[name] and not scaled:
            return grad
        return add_backward(grad, alpha, saved.shapes[name], saved.dtypes[name])

    return undo("x", 1.0, False), undo("y", saved.alpha, saved.scaled)


@_elementwise(allocate=lambda grad, shape, dtype, **_: grad.new_empty(shape, dtype=dtype))
def add_backward(grad: Tensor, alpha: float, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return (grad if alpha == 1 else grad * alpha).sum_to_size(tuple(shape)).to(dtype)


def _allocate_or_reuse(x: Tensor, inplace: bool) -> Tensor:
    return x if inplace else torch.empty_like(x)


@_elementwise(allocate=_allocate_or_reuse, saves=("out",))
def relu(x: Tensor, inplace: bool) -> Tensor:
    return functional.relu(x, inplace)


@relu.backward
def _(saved: Saved, grad: Tensor) -> Results:
    return (relu_backward(grad, saved.out),)


@_elementwise(allocate=like("y"))
def relu_backward(grad: Tensor, y: Tensor) -> Tensor:
    return aten.threshold_backward(grad, y, 0)


@_elementwise(allocate=like("x"), saves=("out",))
def sigmoid(x: Tensor) -> Tensor:
    return torch.sigmoid(x)


@sigmoid.backward
def _(saved: Saved, grad: Tensor) -> Results:
    return (sigmoid_backward(grad, saved.out),)


@_elementwise(allocate=like("y"))
def sigmoid_backward(grad: Tensor, y: Tensor) -> Tensor:
    return aten.sigmoid_backward(grad, y)


@_elementwise(allocate=like("x"), saves=("x",))
def gelu(x: Tensor, approximate: str) -> Tensor:
    return functional.gelu(x, approximate=approximate)


@gelu.backward
def _(saved: Saved, grad: Tensor) -> Results:
    return (gelu_backward(grad, saved.x, saved.approximate),)


@_elementwise(allocate=like("x"))
def gelu_backward(grad: Tensor, x: Tensor, approximate: str) -> Tensor:
    return aten.gelu_backward(grad, x, approximate=approximate)


@_elementwise(allocate=_allocate_or_reuse, saves=("x",))
def silu(x: Tensor, inplace: bool) -> Tensor:
    return functional.silu(x, inplace)


@silu.backward
def _(saved: Saved, grad: Tensor) -> Results:
    return (silu_backward(grad, saved.x),)


@_elementwise(allocate=like("x"))
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled() or not (grad.requires_grad or x.requires_grad):
        return aten.silu_backward(grad, x)
    gate = x.sigmoid()  # PyTorch's fused form has no derivative of its own
    return grad * gate * (1 + x * (1 - gate))


@_elementwise(allocate=like("gate"), saves=("gate", "up"))
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


@swiglu.backward
def _(saved: Saved, grad: Tensor) -> Results:
    return swiglu_backward(grad, saved.gate, saved.up)


@_elementwise(allocate=like("gate", "up"), outputs=("out", "up_grad"))
@gradients_of("gate", "up")
def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return swiglu.in_pytorch(gate, up)


@_elementwise(allocate=like("gate", "up", "gate"), outputs=("out", "up_grad", "again"))
def swiglu_again_backward(grad: Tensor, gate: Tensor, up: Tensor) -> Results:
    """Both gradients, and the forward result again."""
    return (*swiglu_backward.in_pytorch(grad=grad, gate=gate, up=up), swiglu.in_pytorch(gate, up))


def _allocate_gated(gate: Tensor, up: Tensor | None, **_: Any) -> Tensor:
    return gate.new_empty(*gate.shape[:-1], gate.shape[-1] // 2) if up is None else torch.empty_like(gate)


@op(kernels={"portable": ".portable:Gated"}, allocate=_allocate_gated, saves=("gate", "up"))
def glu(
    gate: Tensor, up: Tensor | None, slope: float, limit: float, shift: float, activation: str, layout: str
) -> Tensor:
    """Any `Gate`. An infinite limit is none."""
    return Gate(activation, layout, slope, None if limit == math.inf else limit, shift).in_pytorch(gate, up)  # type: ignore[arg-type]


@glu.backward
def _(saved: Saved, grad: Tensor) -> Results:
    options = (saved.slope, saved.limit, saved.shift, saved.activation, saved.layout)
    return glu_backward(grad, saved.gate, saved.up, *options, False)[:2]


def _allocate_gate_gradients(gate: Tensor, up: Tensor | None, again: bool, **_: Any) -> Results:
    up_grad = None if up is None else torch.empty_like(up)
    return torch.empty_like(gate), up_grad, _allocate_gated(gate, up) if again else None


@gradients_of("gate", "up")
def _gate_gradients(grad: Tensor, gate: Tensor, up: Tensor | None, options: tuple[Any, ...]) -> Tensor:
    return glu.in_pytorch(gate, up, *options)


@op(kernels={"portable": ".portable:Gated"}, allocate=_allocate_gate_gradients, outputs=("out", "up_grad", "result"))
def glu_backward(
    grad: Tensor,
    gate: Tensor,
    up: Tensor | None,
    slope: float,
    limit: float,
    shift: float,
    activation: str,
    layout: str,
    again: bool,
) -> Results:
    """The gradients, laid out as the factors are; and with `again`, the forward result."""
    options = (slope, limit, shift, activation, layout)
    result = glu.in_pytorch(gate, up, *options) if again else None
    return *_gate_gradients(grad=grad, gate=gate, up=up, options=options), result


@_elementwise(allocate=lambda x: x.new_empty(x.mT.shape))
def transpose(x: Tensor) -> Tensor:
    return x.mT.clone(memory_format=torch.contiguous_format)


@transpose.backward
def _(saved: Saved, grad: Tensor) -> Results:
    return (transpose(grad),)
