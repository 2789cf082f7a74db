"""The specs of the elementwise ops and of their backward passes."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.nn import functional

from warpsmith.ops._spec.base import (
    LESSONS_MEMORY,
    ROWS_CALL,
    MatrixCase,
    against_a_copy,
    dense_form,
    gradients,
    in_bf16,
    matrix_spec,
    per_element,
    private,
    public,
    transposed_input,
)
from warpsmith.ops.elementwise import api, operators, reference
from warpsmith.runtime.cuda.binding import ACTIVATIONS
from warpsmith.runtime.form import Names
from warpsmith.runtime.op import Op, Request
from warpsmith.runtime.problem import Problem
from warpsmith.runtime.spec import Call, Normal, Spec, Stresses, Suite

_FAR = "with values in the hundreds, where exp overflows"
_FORWARD = {"elementwise": against_a_copy(in_bf16((16384, 4096)))}
_BACKWARD = {"elementwise-backward": _FORWARD["elementwise"]}


def _tensors(count: int, case: MatrixCase, normal: Normal) -> tuple[torch.Tensor, ...]:
    return tuple(3 * normal(case.rows, case.cols) for _ in range(count))  # which reaches both tails


def _stresses(call: Call) -> Stresses:
    yield from transposed_input(call)
    yield None, _FAR, call.but(32 * call.args[0])
    if call.function is api.add:
        yield "alpha", "with alpha", call.but(alpha=-2)
    if call.function is api.gelu:
        yield "approximate", "by tanh", call.but(approximate="tanh")


def _backward_stresses(call: Call) -> Stresses:
    for name in call.kwargs.keys() & {"x", "gate"}:  # the others keep the activation's result, not its input
        yield None, _FAR, call.but(**{name: 32 * call.kwargs[name]})
    if "approximate" in call.kwargs:
        yield "approximate", "by tanh", call.but(approximate="tanh")


def _integers(problem: Problem, wanted: Collection[str]) -> dict[str, int]:
    modes, found = dict(problem.modes), {"count": math.prod(problem.shape)}
    if modes.get("inplace"):
        raise NotImplementedError("it does not work in place")
    tanh = modes.get("approximate") == "tanh"
    if tanh and "activation" not in wanted:
        raise NotImplementedError("it has no template parameter ACTIVATION, so it is the exact GELU")
    name = "gelu_tanh" if tanh else problem.op.name.removesuffix("_backward")
    return found | {"activation": ACTIVATIONS.index(name)} if name in ACTIVATIONS else found


def _add_integers(problem: Problem, wanted: Collection[str]) -> dict[str, int]:
    if any(one is None or one.shape != problem.shape for _, one in problem.tensors):
        raise NotImplementedError("it adds two tensors of one shape, and broadcasts nothing")
    if problem.scaled and "alpha" not in wanted:
        raise NotImplementedError("it has no alpha")
    return _integers(problem, wanted)


def _transpose_integers(problem: Problem, wanted: Collection[str]) -> dict[str, int]:
    *batch, rows, cols = problem.first.shape
    if math.prod(batch) != 1:
        raise NotImplementedError(f"it transposes one matrix, not a batch of {math.prod(batch)}")
    return {"rows": rows, "cols": cols}


def _add_names(problem: Problem) -> Names:
    needed = {"alpha": problem.scaled, "number": problem.y is None}
    return problem.names(*(name for name in needed if needed[name]))


def _forward(
    name: str, prepare: Callable[..., Request], summary: str, flops: int = 1, tensors: int = 1, **fields: Any
) -> Spec[MatrixCase]:
    function = getattr(api, name)
    shared = public(function, prepare) | {
        "inputs": lambda case, normal: Call(function, _tensors(tensors, case, normal), {}),
        "stresses": _stresses,
        "reference": reference.elementwise,
        "suites": _FORWARD,
        "form": dense_form(_integers),
    }
    return matrix_spec(op=getattr(operators, name), summary=summary, flops=per_element(flops), **shared | fields)


def _backward(op: Op, arguments: Callable[..., Any] = lambda *tensors: tensors, **fields: Any) -> Spec[MatrixCase]:
    """`arguments` makes the operator's from random tensors, one for each of its own."""
    shared = gradients(op, lambda case, normal: arguments(*_tensors(len(op.tensors), case, normal)), _backward_stresses)
    shared |= {"reference": reference.elementwise, "suites": _BACKWARD, "form": dense_form(_integers)}
    return matrix_spec(flops=per_element(8), **shared | fields)


ADD = _forward(
    "add",
    api.add_request,
    "input + alpha * other",
    tensors=2,
    suites=_FORWARD | LESSONS_MEMORY,
    names=_add_names,
    form=dense_form(_add_integers),
)
RELU = _forward("relu", api.relu_request, "max(x, 0)")
SIGMOID = _forward("sigmoid", api.sigmoid_request, "1 / (1 + exp(-x))", flops=4)
GELU = _forward(
    "gelu",
    api.gelu_request,
    "x times the normal distribution's share below x, exactly or by tanh",
    flops=8,
    namesake=functional.gelu,
    suspects=lambda call: iter(
        [("it is the tanh approximation, and the exact GELU was asked for", call.but(approximate="tanh"))]
    ),
    suites=_FORWARD | LESSONS_MEMORY | ROWS_CALL,
)
SILU = _forward("silu", api.silu_request, "x * sigmoid(x)", flops=5)
SWIGLU = _forward("swiglu", api.swiglu_request, "silu(gate) * up", flops=6, tensors=2)
TRANSPOSE = matrix_spec(
    op=operators.transpose,
    summary="the last two dimensions swapped, in a contiguous copy",
    **public(api.transpose, api.transpose_request),
    inputs=lambda case, normal: Call(api.transpose, (normal(case.rows, case.cols),), {}),
    reference=reference.transpose,
    flops=per_element(0),
    suites=_FORWARD | LESSONS_MEMORY,
    form=dense_form(_transpose_integers),
)

RELU_BACKWARD = _backward(operators.relu_backward, lambda grad, x: (grad, x.relu()))
SIGMOID_BACKWARD = _backward(operators.sigmoid_backward, lambda grad, x: (grad, x.sigmoid()))
GELU_BACKWARD = _backward(operators.gelu_backward, lambda grad, x: (grad, x, "none"))
SILU_BACKWARD = _backward(operators.silu_backward)
SWIGLU_BACKWARD = _backward(operators.swiglu_backward)
SWIGLU_AGAIN_BACKWARD = _backward(
    operators.swiglu_again_backward,
    summary="the gradients of swiglu, and its result again, for a layer that did not keep it",
    suites={name: Suite(one.cases, "copy") for name, one in _BACKWARD.items()},
)


def _gate_stresses(call: Call) -> Stresses:
    both = torch.cat((call.kwargs["gate"], call.kwargs["up"]), -1)
    yield None, _FAR, call.but(gate=32 * call.kwargs["gate"])
    for name in ("gelu", "relu", "sigmoid"):
        yield "activation", f"with {name}", call.but(activation=name)
    yield "layout", "with both factors in one tensor", call.but(gate=both, up=None, layout="up_first")
    clamped = {"activation": "silu", "slope": 1.702, "limit": 4.0, "shift": 1.0}
    yield "limit", "clamped and interleaved", call.but(gate=both, up=None, layout="interleaved", **clamped)


_GEGLU = (1.0, math.inf, 0.0, "gelu_tanh", "apart")
GLU = matrix_spec(
    **private(operators.glu, lambda case, normal: (*_tensors(2, case, normal), *_GEGLU)),
    summary="an activation of a gate, times another factor: GeGLU and its like",
    stresses=_gate_stresses,
    reference=reference.gated,
    flops=per_element(9),
)
GLU_BACKWARD = matrix_spec(
    **gradients(
        operators.glu_backward, lambda case, normal: (*_tensors(3, case, normal), *_GEGLU, True), _gate_stresses
    ),
    reference=reference.gated,
    flops=per_element(16),
)
ADD_BACKWARD = matrix_spec(  # its case is the gradient of a bias
    **gradients(
        operators.add_backward, lambda case, normal: (normal(case.rows, case.cols), 1.0, (case.cols,), normal.dtype)
    ),
    reference=reference.sum_to,
    suites=_BACKWARD,
)
