"""The specs of softmax and the norms."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch

from warpsmith.ops.common.request import Problem
from warpsmith.ops.common.spec import FLOAT32, LESSONS_MEMORY, MatrixCase, MatrixSpec, pieces, rounded
from warpsmith.ops.rows import api
from warpsmith.runtime.device import Device
from warpsmith.runtime.form import Form
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.spec import Call, Expected, Suite


def _sum_error(length: int) -> float:
    """Of a sum of terms of one sign, in any order, as a share of it; with room for a few more roundings."""
    return FLOAT32 * (16 + 2 * math.sqrt(length))


def _form(problem: Problem, device: Device, cols: int, wanted: Collection[str]) -> tuple[Plan, Form]:
    buffers = problem.buffers()
    if left_out := [name for name, buffer in buffers.items() if buffer and name not in wanted]:
        raise NotImplementedError(f"it takes no {left_out[0]}")
    sizes = {"rows": math.prod(problem.shape) // max(1, cols), "cols": cols}
    return Plan(device, problem.slots), Form(sizes, buffers, problem.scalar_slots())


class SoftmaxSpec(MatrixSpec):
    name = "softmax"
    summary = "exp(x), scaled to sum to 1 along a dimension"
    functions = (api.softmax,)
    make_request = api.softmax_request
    suites = LESSONS_MEMORY | {"lessons-wide-rows": Suite([MatrixCase(512, 131072)], "copy", courses=("reductions",))}
    flops_an_element = 5

    def make(self, case: MatrixCase, place: torch.device, seed: int = 0) -> Call:
        return Call(api.softmax, (*super().make(case, place, seed).args, -1), {})

    def stresses(self, call: Call) -> Iterator[tuple[str | None, str, Call]]:
        yield from super().stresses(call)
        yield None, "with values near 100, where exp overflows", call.but(call.args[0] + 100)
        yield "dim", "along the first dimension", call.but(call.args[0], 0)

    def expected(self, call: Call) -> Iterator[Expected]:
        request = self.request(call)
        modes: Any = request.modes
        dim, dtype = modes["dim"], modes["dtype"] or request.first.dtype
        for where in pieces(request.shape, range(dim, dim + 1)):
            x = request.first.detach()[where].to(dtype).double()
            value = x.softmax(dim)
            below = (x.amax(dim, keepdim=True) - x).clamp(max=128)  # exp magnifies the rounding of its argument
            length = request.shape[dim] if request.shape else 1
            yield rounded(where, value, (_sum_error(length) + 8 * FLOAT32 * (2 + below)) * value, dtype)

    def form(self, problem: Problem, device: Device, wanted: Collection[str]) -> tuple[Plan, Form]:
        dim = problem.mode("dim")
        if math.prod(problem.shape[dim + 1 :]) != 1:
            raise NotImplementedError(f"it works along the last dimension, not {dim} of {problem.shape}")
        if problem.mode("dtype") not in (None, problem.first.dtype):
            raise NotImplementedError("it does not change the dtype")
        return _form(problem, device, math.prod(problem.shape[dim:]), wanted)


class _NormSpec(MatrixSpec):
    centred: bool

    def make(self, case: MatrixCase, place: torch.device, seed: int = 0) -> Call:
        normal = self.normal(case.dtype, place, seed)
        parameters = [normal(case.cols) for _ in range(1 + self.centred)]
        return Call(self.functions[0], (normal(case.rows, case.cols) + 1, (case.cols,), *parameters), {})

    def stresses(self, call: Call) -> Iterator[tuple[str | None, str, Call]]:
        yield from super().stresses(call)
        yield None, "with a mean far above the spread", call.but(call.args[0] + 1000)
        yield "eps", "with another eps", call.but(eps=0.5)

    def expected(self, call: Call) -> Iterator[Expected]:
        request = self.request(call)
        row: Any = request.modes["row"]
        dims = range(len(request.shape) - len(row), len(request.shape))
        weight, bias = (request.tensors.get(name) for name in ("weight", "bias"))
        for where in pieces(request.shape, dims):
            x = request.first.detach()[where].double()
            mean = x.mean(tuple(dims), keepdim=True) if self.centred else 0
            scale = ((x - mean).square().mean(tuple(dims), keepdim=True) + request.scalars["eps"]).rsqrt()
            value = (x - mean) * scale
            # The mean is only as exact as a sum of x can be, however small the spread.
            slack = self.centred * scale * x.abs().mean(tuple(dims), keepdim=True)
            bound = _sum_error(math.prod(row)) * (value.abs() + slack)
            if weight is not None:
                value, bound = value * weight.detach(), bound * weight.detach().abs()
            if bias is not None:
                value = value + bias.detach()
            yield rounded(where, value, bound, request.first.dtype)

    def form(self, problem: Problem, device: Device, wanted: Collection[str]) -> tuple[Plan, Form]:
        return _form(problem, device, math.prod(problem.mode("row")), wanted)


class LayerNormSpec(_NormSpec):
    name = "layer_norm"
    summary = "(x - mean) / sqrt(variance + eps) * weight + bias"
    functions = (api.layer_norm,)
    make_request = api.layer_norm_request
    centred = True
    flops_an_element = 7


class RmsNormSpec(_NormSpec):
    name = "rms_norm"
    summary = "x / sqrt(mean(x * x) + eps) * weight"
    functions = (api.rms_norm,)
    make_request = api.rms_norm_request
    centred = False
    flops_an_element = 4
