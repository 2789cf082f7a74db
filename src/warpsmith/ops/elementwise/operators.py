"""The elementwise ops and their backward passes, as PyTorch operators."""

import numbers
from typing import Any

import torch
from torch.nn import functional

from warpsmith.ops.common.library import define, gradients
from warpsmith.ops.common.recording import Kept
from warpsmith.ops.common.replay import Replay
from warpsmith.ops.common.request import Op, Request, Results, alike, floats_only

aten: Any = torch.ops.aten


def _add(x: torch.Tensor, y: torch.Tensor | None, number: Any, alpha: Any, scaled: bool) -> torch.Tensor:
    return torch.add(x, number if y is None else y, alpha=alpha)


def _allocate_sum(request: Request, place: torch.device) -> Results:
    x, y = request.tensors.values()
    if y is None:
        return (torch.empty_like(x, device=place),)
    shape, dtype = torch.broadcast_tensors(x, y)[0].shape, torch.result_type(x, y)
    for model in (x, y):
        if model.shape == shape:
            return (torch.empty_like(model, dtype=dtype, device=place),)
    return (x.new_empty(shape, dtype=dtype, device=place),)


def _add_fault(request: Request) -> str | None:
    is_real = all(isinstance(value, numbers.Real) for value in request.scalars.values())
    return floats_only(request) if is_real else "the kernels take no complex numbers"


def _add_backward(kept: Kept, grad: torch.Tensor) -> Results:
    def undo(name: str, alpha: float, scaled: bool) -> torch.Tensor | None:
        if name not in kept.shapes:
            return None
        if grad.shape == kept.shapes[name] and grad.dtype == kept.dtypes[name] and not scaled:
            return grad
        return gradients(ADD_BACKWARD, grad, alpha, kept.shapes[name], kept.dtypes[name])

    return undo("x", 1.0, False), undo("y", kept.alpha, kept.scaled)


def _sum_to(grad: torch.Tensor, alpha: float, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return (grad if alpha == 1 else grad * alpha).sum_to_size(shape).to(dtype)


def _allocate_shape(request: Request, place: torch.device) -> Results:
    return (request.first.new_empty(request.modes["shape"], dtype=request.modes["dtype"], device=place),)


def _allocate_or_reuse(request: Request, place: torch.device) -> Results:
    return (request.first,) if request.modes["inplace"] else alike("x")(request, place)


def _allocate_transposed(request: Request, place: torch.device) -> Results:
    return (request.first.new_empty(request.first.mT.shape, device=place),)


def _silu_backward(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    if not torch.is_grad_enabled() or not (grad.requires_grad or x.requires_grad):
        return aten.silu_backward(grad, x)
    share = x.sigmoid()  # PyTorch's fused form has no derivative of its own
    return grad * share * (1 + x * (1 - share))


def _swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return functional.silu(gate) * up


ADD = define(
    "add",
    _add,
    _allocate_sum,
    "Tensor x, Tensor? y, float number, float alpha, bool scaled",
    fault=_add_fault,
    backward=_add_backward,
)
ADD_BACKWARD = define(
    "add_backward", _sum_to, _allocate_shape, "Tensor grad, float alpha, SymInt[] shape, ScalarType dtype"
)

RELU = define(
    "relu",
    lambda x, inplace: functional.relu(x, inplace),
    _allocate_or_reuse,
    "Tensor x, bool inplace",
    keeps=("out",),
    backward=lambda kept, grad: (gradients(RELU_BACKWARD, grad, kept.out),),
)
RELU_BACKWARD: Op = define(
    "relu_backward", lambda grad, y: aten.threshold_backward(grad, y, 0), alike("y"), "Tensor grad, Tensor y"
)

SIGMOID = define(
    "sigmoid",
    lambda x: x.sigmoid(),
    alike("x"),
    "Tensor x",
    keeps=("out",),
    backward=lambda kept, grad: (gradients(SIGMOID_BACKWARD, grad, kept.out),),
)
SIGMOID_BACKWARD: Op = define(
    "sigmoid_backward", lambda grad, y: aten.sigmoid_backward(grad, y), alike("y"), "Tensor grad, Tensor y"
)

GELU = define(
    "gelu",
    lambda x, approximate: functional.gelu(x, approximate=approximate),
    alike("x"),
    "Tensor x, str approximate",
    keeps=("x",),
    backward=lambda kept, grad: (gradients(GELU_BACKWARD, grad, kept.x, kept.approximate),),
)
GELU_BACKWARD: Op = define(
    "gelu_backward",
    lambda grad, x, approximate: aten.gelu_backward(grad, x, approximate=approximate),
    alike("x"),
    "Tensor grad, Tensor x, str approximate",
)

SILU = define(
    "silu",
    lambda x, inplace: functional.silu(x, inplace),
    _allocate_or_reuse,
    "Tensor x, bool inplace",
    keeps=("x",),
    backward=lambda kept, grad: (gradients(SILU_BACKWARD, grad, kept.x),),
)
SILU_BACKWARD: Op = define("silu_backward", _silu_backward, alike("x"), "Tensor grad, Tensor x")

SWIGLU = define(
    "swiglu",
    _swiglu,
    alike("gate"),
    "Tensor gate, Tensor up",
    keeps=("gate", "up"),
    backward=lambda kept, grad: gradients(SWIGLU_BACKWARD, grad, kept.gate, kept.up),
)
SWIGLU_BACKWARD: Op = define(
    "swiglu_backward",
    Replay(_swiglu, ("gate", "up")),
    alike("gate", "up"),
    "Tensor grad, Tensor gate, Tensor up",
    outputs=("out", "up_grad"),
)
SWIGLU_AGAIN_BACKWARD = define(
    "swiglu_again_backward",
    lambda grad, gate, up: (*SWIGLU_BACKWARD.in_pytorch(grad=grad, gate=gate, up=up), _swiglu(gate, up)),
    alike("gate", "up", "gate"),
    SWIGLU_BACKWARD.signature,
    outputs=("out", "up_grad", "again"),
)

TRANSPOSE: Op = define(
    "transpose",
    lambda x: x.mT.clone(memory_format=torch.contiguous_format),
    _allocate_transposed,
    "Tensor x",
    backward=lambda kept, grad: (gradients(TRANSPOSE, grad),),
)
