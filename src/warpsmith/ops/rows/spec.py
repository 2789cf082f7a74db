"""The specs of softmax, the norms and their backward passes."""

import functools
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
    far_logits,
    gradients,
    in_bf16,
    matrix_spec,
    per_element,
    public,
    transposed_input,
)
from warpsmith.ops.rows import api, operators, reference
from warpsmith.runtime.problem import Problem
from warpsmith.runtime.spec import OPTIONAL, Call, Normal, Stresses, Suite

_FORWARD = {"rows-forward": against_a_copy(in_bf16((16384, 1024), (16384, 4096), (4096, 32768), (1024, 131072)))}
_BACKWARD = {"rows-backward": against_a_copy(in_bf16((16384, 4096), (4096, 32768)))}
_OTHERS = {"rows-others": _BACKWARD["rows-backward"]}
_WIDE_LESSONS = {"lessons-wide-rows": Suite([MatrixCase(512, 131072)], "copy", courses=("reductions",))}
_TRAINING = {"call-training": Suite(in_bf16((128, 1024)), "torch", timing="training")}
_SHIFTED = "with a mean far above the spread"


def _flattened(problem: Problem, cols: int) -> dict[str, int]:
    if dict(problem.modes).get("dtype") not in (None, problem.first.dtype):
        raise NotImplementedError("it does not change the dtype")
    return {"rows": math.prod(problem.first.shape) // max(1, cols), "cols": cols}


@dense_form
def _softmax_form(problem: Problem, wanted: Collection[str]) -> dict[str, int]:
    dim = problem.dim
    if math.prod(problem.shape[dim + 1 :]) != 1:
        raise NotImplementedError(f"it works along the last dimension, not {dim} of {problem.shape}")
    return _flattened(problem, math.prod(problem.shape[dim:]))


def _softmax_inputs(function: Callable[..., Any], case: MatrixCase, normal: Normal) -> Call:
    return Call(function, (normal(case.rows, case.cols), -1), {})


def _softmax_stresses(call: Call) -> Stresses:
    yield from transposed_input(call)
    yield from far_logits(call)
    hidden = call.args[0].clone()
    hidden[:, : hidden.shape[1] // 2] = -math.inf
    yield None, "with rows that begin with -inf, as under a mask", call.but(hidden)
    yield "dim", "along the first dimension", call.but(call.args[0], 0)


def _after_softmax(function: Callable[..., Any], case: MatrixCase, normal: Normal) -> tuple[Any, ...]:
    grad, x = normal(case.rows, case.cols), normal(case.rows, case.cols)
    return grad, function(x, 1), 1, x.dtype


_along_dim = functools.partial(matrix_spec, flops=per_element(5), form=_softmax_form)
_softmax_spec = functools.partial(_along_dim, stresses=_softmax_stresses, reference=reference.softmax)
SOFTMAX = _softmax_spec(
    op=operators.softmax,
    summary="exp(x), scaled to sum to 1 along a dimension",
    **public(api.softmax, api.softmax_request),
    inputs=functools.partial(_softmax_inputs, api.softmax),
    namesake=torch.softmax,
    suites=_FORWARD | ROWS_CALL | LESSONS_MEMORY | _WIDE_LESSONS,
)
LOG_SOFTMAX = _softmax_spec(
    op=operators.log_softmax,
    summary="x - log(sum(exp(x))) along a dimension",
    **public(api.log_softmax, api.log_softmax_request),
    inputs=functools.partial(_softmax_inputs, api.log_softmax),
    namesake=torch.log_softmax,
    suites=_OTHERS,
)
SOFTMAX_BACKWARD = _along_dim(
    **gradients(operators.softmax_backward, functools.partial(_after_softmax, torch.softmax)),
    reference=reference.softmax_backward,
    suites=_BACKWARD,
)
LOG_SOFTMAX_BACKWARD = _along_dim(
    **gradients(operators.log_softmax_backward, functools.partial(_after_softmax, torch.log_softmax)),
    reference=reference.softmax_backward,
    suites=_OTHERS,
)


@dense_form
def _norm_form(problem: Problem, wanted: Collection[str]) -> dict[str, int]:
    return _flattened(problem, math.prod(problem.shape[-problem.dims :]))


def _norm_tensors(case: MatrixCase, normal: Normal, matrices: int, parameters: int) -> tuple[torch.Tensor, ...]:
    others = [normal(case.rows, case.cols) for _ in range(matrices - 1)]
    return normal(case.rows, case.cols) + 1, *others, *(normal(case.cols) for _ in range(parameters))


def _norm_inputs(function: Callable[..., Any], parameters: int, case: MatrixCase, normal: Normal) -> Call:
    x, *others = _norm_tensors(case, normal, 1, parameters)
    return Call(function, (x, (case.cols,), *others), {})


def _norm_stresses(call: Call) -> Stresses:
    yield from transposed_input(call)
    yield None, _SHIFTED, call.but(call.args[0] + 1000)
    yield "eps", "with another eps", call.but(eps=0.5)
    if isinstance(call.args[1], tuple):  # the normalised shape, which the parameters follow
        yield OPTIONAL, "with no weight or bias", call._replace(args=call.args[:2])


def _after_layer_norm(case: MatrixCase, normal: Normal) -> tuple[Any, ...]:
    x, grad, weight, bias = _norm_tensors(case, normal, 2, 2)
    return grad, x, weight, bias, 1e-5, 1, True


def _after_rms_norm(case: MatrixCase, normal: Normal) -> tuple[Any, ...]:
    x, grad, weight = _norm_tensors(case, normal, 2, 1)
    return grad, None, x, weight, 1e-6, 1, True, False


def _norm_backward_stresses(call: Call) -> Stresses:
    yield None, _SHIFTED, call.but(x=call.kwargs["x"] + 1000)
    if "carried" in call.kwargs:  # with which it is the backward pass of `add_rms_norm`
        yield "carried", "with a gradient from the residual", call.but(carried=call.kwargs["grad"].flip(0))
        yield "plus_one", "with one added to the weight", call.but(plus_one=True)


_norm_spec = functools.partial(
    matrix_spec, stresses=_norm_stresses, reference=reference.norm, flops=per_element(4), form=_norm_form
)
LAYER_NORM = _norm_spec(
    op=operators.layer_norm,
    summary="(x - mean) / sqrt(variance + eps) * weight + bias",
    **public(api.layer_norm, api.layer_norm_request),
    inputs=functools.partial(_norm_inputs, api.layer_norm, 2),
    flops=per_element(7),
    suites=_FORWARD | LESSONS_MEMORY,
)
RMS_NORM = _norm_spec(
    op=operators.rms_norm,
    summary="x / sqrt(mean(x * x) + eps) * weight",
    **public(api.rms_norm, api.rms_norm_request),
    inputs=functools.partial(_norm_inputs, api.rms_norm, 1),
    namesake=functional.rms_norm,
    as_layer=lambda call: (call, functional.rms_norm),
    suites=_FORWARD | ROWS_CALL | LESSONS_MEMORY | _TRAINING,
)
ADD_RMS_NORM = _norm_spec(
    op=operators.add_rms_norm,
    summary="rms_norm(x + residual), and x + residual",
    **public(api.add_rms_norm, api.add_rms_norm_request),
    inputs=lambda case, normal: Call(api.add_rms_norm, _norm_tensors(case, normal, 2, 1), {}),
    suites=_OTHERS,
)
_norm_backward = functools.partial(
    _norm_spec, reference=reference.norm_backward, flops=per_element(14), suites=_BACKWARD
)
LAYER_NORM_BACKWARD = _norm_backward(
    **gradients(operators.layer_norm_backward, _after_layer_norm, _norm_backward_stresses)
)
RMS_NORM_BACKWARD = _norm_backward(**gradients(operators.rms_norm_backward, _after_rms_norm, _norm_backward_stresses))
