"""The part of a Spec that follows from an op's Request."""

import dataclasses
import functools
import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from warpsmith.ops.common import solve
from warpsmith.ops.common.request import Problem, Request
from warpsmith.runtime.device import Device
from warpsmith.runtime.spec import Call, Cost, Expected, Names, Route, Spec, Suite

Case = TypeVar("Case")

FLOAT32 = 2.0**-24  # half the spacing of float32 at 1
CHUNK_ELEMENTS = 2**24  # of a reference, at a time


def rounded(where: tuple[Any, ...], value: torch.Tensor, bound: torch.Tensor, dtype: torch.dtype) -> Expected:
    """Widens `bound` by one rounding to `dtype`. A GPU's special functions flush float32's subnormals."""
    result = torch.finfo(dtype)
    floor = max(result.tiny * result.eps, torch.finfo(torch.float32).tiny)
    return Expected(where, value, bound + result.eps / 2 * (value.abs() + bound) + floor)


class RequestSpec(Spec[Case]):
    dtypes: Mapping[str, torch.dtype] = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
    make_request: Callable[..., Request]  # takes the public function's arguments, apart from `kernel`

    @abstractmethod
    def flops(self, request: Request) -> int: ...

    def request(self, call: Call) -> Request:
        return type(self).make_request(**_arguments(call)[0])

    def native(self, call: Call) -> Callable[[], Any]:
        return self.request(call).run_pytorch

    def cost(self, call: Call) -> Cost:
        request = self.request(call)
        read = sum(x.numel() * x.itemsize for x in request.tensors.values() if x is not None)
        return Cost(self.flops(request), read + math.prod(request.shape) * request.result_dtype.itemsize)

    def route(self, call: Call, device: Device | None = None) -> Route:
        return solve.route(self.request(call), _arguments(call)[1], device)

    def tuning_key(self, problem: Problem) -> dict[str, Any]:
        tensors = {name: x and [*x.shape, str(x.dtype).removeprefix("torch.")] for name, x in problem.tensors}
        return tensors | {name: str(value) for name, value in problem.modes}

    def names(self, problem: Problem) -> Names:
        slots = {name: slot for slot, (name, _) in enumerate(problem.tensors)} | problem.scalar_slots()
        slots = {name.lower(): slot for name, slot in slots.items()} | {"out": problem.slots - 1}
        needed = [name.lower() for name, operand in problem.tensors if operand]
        return Names(slots, {name.lower(): value for name, value in problem.modes}, needed)

    def check_dtype(self, dtype: str) -> str:
        if dtype not in self.dtypes:
            raise ValueError(f"{self.name} takes the dtypes {', '.join(self.dtypes)}, not {dtype!r}")
        return dtype

    def normal(self, dtype: str, place: torch.device, seed: int) -> Callable[..., torch.Tensor]:
        generator = None if place.type == "meta" else torch.Generator(place).manual_seed(seed)
        return functools.partial(torch.randn, dtype=self.dtypes[dtype], device=place, generator=generator)


def _arguments(call: Call) -> tuple[dict[str, Any], Any]:
    bound = inspect.signature(call.function).bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    return bound.arguments, bound.arguments.pop("kernel")


@dataclass(frozen=True)
class MatrixCase:
    rows: int
    cols: int
    dtype: str = "fp32"

    def __str__(self) -> str:
        return f"{self.rows}x{self.cols} {self.dtype}"


LESSONS_MEMORY = {"lessons-memory": Suite([MatrixCase(16384, 4096)], "copy", courses=("memory", "reductions"))}


class MatrixSpec(RequestSpec[MatrixCase]):
    """An op that is benchmarked on one matrix, and whose limit is the speed of a copy."""

    suites: Mapping[str, Suite[MatrixCase]] = LESSONS_MEMORY
    default_shapes = ((16384, 4096),)
    default_dtypes = ("fp32",)
    flops_an_element = 1

    def case(self, shape: tuple[int, ...], dtype: str) -> MatrixCase:
        if len(shape) > 2:
            raise ValueError(f"a shape for {self.name} is ROWSxCOLS, or one size for both; got {len(shape)} sizes")
        return MatrixCase(shape[0], shape[-1], self.check_dtype(dtype))

    def hard_shapes(self, emulated: bool) -> list[tuple[int, ...]]:
        shapes = [(128, 128), (64, 1024), (37, 264), (35, 79), (1, 1), (1, 4099), (515, 3), (3, 8192)]
        return [*shapes, *[(1001, 3001), (16384, 4096), (7, 50260)] * (not emulated)]

    def stresses(self, call: Call) -> Iterator[tuple[str | None, str, Call]]:
        yield "strides", "with its input stored transposed", call.but(call.args[0].T.contiguous().T)

    def shrink(self, case: MatrixCase) -> MatrixCase:
        rows, cols = min(case.rows, 128 + case.rows % 32), min(case.cols, 1024 + case.cols % 32)
        return dataclasses.replace(case, rows=rows, cols=cols)

    def make(self, case: MatrixCase, place: torch.device, seed: int = 0) -> Call:
        return Call(self.functions[0], (self.normal(case.dtype, place, seed)(case.rows, case.cols),), {})

    def peer(self, case: MatrixCase, device: Device) -> str:
        return "torch" if device.emulated else "copy"

    def flops(self, request: Request) -> int:
        return self.flops_an_element * math.prod(request.shape)


def pieces(shape: tuple[int, ...], whole_dims: range = range(0)) -> Iterator[tuple[Any, ...]]:
    """Indexes that cut a tensor along its longest dimension outside `whole_dims`, into parts of modest size."""
    free = [dim for dim in range(len(shape)) if dim not in whole_dims]
    if not free:
        yield (...,)
        return
    dim = max(free, key=shape.__getitem__)
    step = max(1, CHUNK_ELEMENTS * shape[dim] // max(1, math.prod(shape)))
    for start in range(0, shape[dim], step):
        yield (*[slice(None)] * dim, slice(start, start + step))
