"""The specs of the elementwise ops and of transpose."""

import math
from collections.abc import Collection, Iterator, Mapping

import torch

from warpsmith.ops.common.request import Problem
from warpsmith.ops.common.spec import FLOAT32, MatrixCase, MatrixSpec, pieces, rounded
from warpsmith.ops.elementwise import api
from warpsmith.runtime.device import Device
from warpsmith.runtime.form import Form
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.spec import Call, Expected, Suite

_ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "sigmoid")  # in the order of `Activation` in activations.cuh


class AddSpec(MatrixSpec):
    name = "add"
    summary = "input + alpha * other"
    functions = (api.add,)
    make_request = api.add_request

    def make(self, case: MatrixCase, place: torch.device, seed: int = 0) -> Call:
        normal = self.normal(case.dtype, place, seed)
        return Call(api.add, (normal(case.rows, case.cols), normal(case.rows, case.cols)), {})

    def stresses(self, call: Call) -> Iterator[tuple[str | None, str, Call]]:
        yield from super().stresses(call)
        yield "alpha", "with alpha", call.but(alpha=-2)

    def expected(self, call: Call) -> Iterator[Expected]:
        request = self.request(call)
        for where in pieces(request.shape):
            wide = {name: x.detach().expand(request.shape)[where].double() for name, x in request.tensors.items()}
            value = request._replace(tensors=wide).run_pytorch()
            scaled = request.modes["alpha"] != 1
            yield rounded(where, value, scaled * FLOAT32 * (value - wide["x"]).abs(), request.first.dtype)

    def form(self, problem: Problem, device: Device, wanted: Collection[str]) -> tuple[Plan, Form]:
        buffers = problem.buffers()
        if "y" not in buffers or any(one and one.shape != problem.shape for one in buffers.values()):
            raise NotImplementedError("it adds two tensors of one shape, and broadcasts nothing")
        if problem.mode("alpha") != 1:
            raise NotImplementedError("it has no alpha")
        return Plan(device, problem.slots), Form({"count": math.prod(problem.shape)}, buffers)


class _ActivationSpec(MatrixSpec):
    suites: Mapping[str, Suite[MatrixCase]] = {}

    def make(self, case: MatrixCase, place: torch.device, seed: int = 0) -> Call:
        return Call(self.functions[0], (3 * super().make(case, place, seed).args[0],), {})  # reaches both tails

    def expected(self, call: Call) -> Iterator[Expected]:
        request = self.request(call)
        for where in pieces(request.shape):
            x = request.first.detach()[where].to(torch.float64, copy=True)
            value = request._replace(tensors={"x": x}).run_pytorch()
            yield rounded(where, value, self.error(x, value), request.first.dtype)

    def error(self, x: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Of a float32 result."""
        return torch.zeros_like(value)

    def form(self, problem: Problem, device: Device, wanted: Collection[str]) -> tuple[Plan, Form]:
        modes = dict(problem.modes)
        if modes.get("inplace"):
            raise NotImplementedError("it does not work in place")
        tanh = modes.get("approximate") == "tanh"
        if tanh and "activation" not in wanted:
            raise NotImplementedError("it has no template parameter ACTIVATION, so it is the exact GELU")
        integers = {"count": math.prod(problem.shape), "activation": _ACTIVATIONS.index(self.name) + tanh}
        return Plan(device, problem.slots), Form(integers, problem.buffers())


class GeluSpec(_ActivationSpec):
    name = "gelu"
    summary = "x times the normal distribution's share below x, exactly or by tanh"
    functions = (api.gelu,)
    make_request = api.gelu_request
    suites = MatrixSpec.suites
    flops_an_element = 8

    def stresses(self, call: Call) -> Iterator[tuple[str | None, str, Call]]:
        yield from super().stresses(call)
        yield "approximate", "by tanh", call.but(approximate="tanh")

    def error(self, x: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return 8 * FLOAT32 * x.abs()  # 1 + erf cancels, so far below zero the error stays that of x


class ReluSpec(_ActivationSpec):
    name = "relu"
    summary = "max(x, 0)"
    functions = (api.relu,)
    make_request = api.relu_request


class SigmoidSpec(_ActivationSpec):
    name = "sigmoid"
    summary = "1 / (1 + exp(-x))"
    functions = (api.sigmoid,)
    make_request = api.sigmoid_request
    flops_an_element = 4

    def error(self, x: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return FLOAT32 * (16 + 4 * x.abs().clamp(max=128)) * value  # exp magnifies the rounding of its argument


class TransposeSpec(MatrixSpec):
    name = "transpose"
    summary = "the last two dimensions swapped, in a contiguous copy"
    functions = (api.transpose,)
    make_request = api.transpose_request
    flops_an_element = 0

    def expected(self, call: Call) -> Iterator[Expected]:
        swapped = self.request(call).first.detach().mT
        for where in pieces(tuple(swapped.shape)):
            value = swapped[where].double()
            yield Expected(where, value, value.new_zeros(()).expand_as(value))

    def form(self, problem: Problem, device: Device, wanted: Collection[str]) -> tuple[Plan, Form]:
        *batch, rows, cols = problem.first.shape
        if math.prod(batch) != 1:
            raise NotImplementedError(f"it transposes one matrix, not a batch of {math.prod(batch)}")
        return Plan(device, problem.slots), Form({"rows": rows, "cols": cols}, problem.buffers())
