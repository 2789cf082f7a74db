"""What the specs of the products by Packed operands share."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from warpsmith.ops._spec.base import RequestSpec, Stresses, without_kernel
from warpsmith.ops.compressed.call import arguments
from warpsmith.ops.gemm import api, reference
from warpsmith.runtime.op import Request
from warpsmith.runtime.spec import Call, Expected

Case = TypeVar("Case", bound=Any)

_EMULATED_SIZE = 272  # over two steps


class PackedSpec(RequestSpec[Case]):
    """Its calls are of `gemm` or `linear`, and its cases begin with M, N and K."""

    functions = ()
    default_shapes = ((4096, 4096, 4096),)

    @abstractmethod
    def operands(self, request: Request) -> tuple[torch.Tensor, torch.Tensor]:
        """What the input and the weight stand for, in float64."""

    @abstractmethod
    def rounding(self, request: Request) -> reference.Rounding: ...

    def shrink(self, case: Case) -> Case:
        m, n, k = (min(size, _EMULATED_SIZE + size % 16) for size in (case.m, case.n, case.k))
        return dataclasses.replace(case, m=m, n=n, k=k)

    def hard_shapes(self, emulated: bool) -> list[tuple[int, ...]]:
        shapes = [(128, 128, 128), (131, 264, 400), (35, 79, 19), (1, 1, 1), (1, 136, 1040), (137, 1, 33)]
        return [*shapes, *[(1000, 1001, 1003), (2304, 1280, 2048), (16, 4096, 4096)] * (not emulated)]

    def stresses(self, call: Call) -> Stresses:
        x, weight = call.args
        bias = torch.linspace(-1, 1, weight.shape[0], device=x.device).to(self.request(call).modes["dtype"])
        yield "bias", "with a bias and an activation", call.but(bias=bias, activation="silu")
        if isinstance(x, torch.Tensor):
            yield "strides", "with its input stored transposed", call.but(x.T.contiguous().T)

    def request(self, call: Call) -> Request:
        options = without_kernel(call.named())
        is_linear = call.function is api.linear
        a, b = map(options.pop, ("x", "weight") if is_linear else ("a", "b"))
        make_request, arrays, modes = arguments(a, b, is_linear=is_linear, **options)
        return make_request(*arrays, *modes)

    def flops(self, request: Request) -> int:
        return 2 * request.blanks[0].numel() * request.first.shape[-1]

    def expected(self, call: Call) -> Iterator[Expected]:
        request = self.request(call)
        a, weight = self.operands(request)
        dense: dict[str, Any] = request.arguments | {"a": a, "b": weight.T}
        return reference.expected(self.rounding(request), **dense)
