"""The functions and the data from which the ops' specs are made."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.runtime.call import solve
from warpsmith.runtime.device import Device
from warpsmith.runtime.form import Form
from warpsmith.runtime.op import Op, Request
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Problem
from warpsmith.runtime.spec import Call, Normal, Spec, Stresses, Suite


def without_kernel(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name != "kernel"}


def public(function: Callable[..., Any], prepare: Callable[..., Request]) -> dict[str, Any]:
    """A spec's `functions` and `request`. `prepare` takes the function's arguments, apart from `kernel`."""

    def request(call: Call) -> Request:
        request = prepare(**without_kernel(call.named()))
        return request.op.settle(request)

    return {"functions": (function,), "request": request}


@functools.cache
def _function_of(op: Op) -> Callable[..., Any]:
    def function(kernel: str | None = None, **arguments: Any) -> Any:
        count = len(op.tensors)
        values = tuple(arguments.values())
        return solve(op.request, kernel, values[:count], values[count:])

    return function


def operator_call(op: Op, *arguments: Any) -> Call:
    """A call of an op with no public function. It names the arguments of the operator."""
    return Call(_function_of(op), (), op.request(*arguments).arguments)


def private(op: Op, arguments: Callable[[Any, Normal], Sequence[Any]]) -> dict[str, Any]:
    """As `public`, with the `op` and the `inputs`. `arguments` makes the operator's for a case."""
    return {
        "op": op,
        "functions": (_function_of(op),),
        "request": lambda call: op.request(*without_kernel(call.kwargs).values()),
        "inputs": lambda case, normal: operator_call(op, *arguments(case, normal)),
    }


def gradients(
    op: Op,
    arguments: Callable[[Any, Normal], Sequence[Any]],
    stresses: Callable[[Call], Stresses] = lambda call: iter(()),
) -> dict[str, Any]:
    """The fields that the specs of all backward ops fill alike. `arguments` makes the operator's for a case."""

    def all_stresses(call: Call) -> Stresses:
        grad = call.kwargs["grad"]
        yield "strides", "with the gradient of a sum", call.but(grad=grad.new_ones(()).expand(grad.shape))
        yield from stresses(call)

    summary = f"the gradients of {op.name.removesuffix('_backward')}"
    return private(op, arguments) | {"summary": summary, "stresses": all_stresses}


def capped(modulo: int = 1, /, **limits: int) -> Callable[[Any], Any]:
    """A `shrink` to these limits. A size keeps its remainder by `modulo`, so that an odd one stays odd."""

    def shrink(case: Any) -> Any:
        sizes = {name: getattr(case, name) for name in limits}
        small = {name: min(size, limits[name] + size % modulo) for name, size in sizes.items()}
        return dataclasses.replace(case, **small)

    return shrink


def dense_form(integers: Callable[[Problem, Collection[str]], dict[str, int]]) -> Callable[..., tuple[Plan, Form]]:
    """A `form` with the operands as they are. `integers` gives the sizes, or raises NotImplementedError."""

    def form(problem: Problem, device: Device, wanted: Collection[str]) -> tuple[Plan, Form]:
        buffers = problem.buffers()
        if left_out := [name for name, buffer in buffers.items() if buffer and name not in wanted]:
            raise NotImplementedError(f"it takes no {left_out[0]}, and this op's tensors are {', '.join(buffers)}")
        return Plan(device, problem.slots), Form(integers(problem, wanted), buffers, problem.scalar_slots())

    return form


def per_element(flops: int) -> Callable[[Request], int]:
    """A spec's `flops`, from those for an element of the largest input."""
    return lambda request: flops * max(x.numel() for x in request.tensors.values() if x is not None)


def copy_peer(case: Any, device: Device) -> str:
    """The limit of an op that only moves bytes."""
    return "torch" if device.emulated else "copy"


def transposed_input(call: Call) -> Stresses:
    yield "strides", "with its input stored transposed", call.but(call.args[0].T.contiguous().T)


def far_logits(call: Call) -> Stresses:
    x = call.args[0]
    yield None, "with values near 100, where exp overflows", call.but(x + 100)
    yield None, "with values near -200, where exp underflows", call.but(x - 200)
    rising = x + torch.linspace(-200, 200, x.shape[-1], device=x.device).to(x.dtype)
    yield None, "with values that rise by hundreds along a row", call.but(rising)


@dataclass(frozen=True)
class MatrixCase:
    rows: int
    cols: int
    dtype: str = "fp32"

    def __str__(self) -> str:
        return f"{self.rows}x{self.cols} {self.dtype}"


def against_a_copy(cases: Sequence[Any]) -> Suite[Any]:
    return Suite(cases, "copy", beside=("torch", "compiled"))


def in_bf16(*shapes: tuple[int, int]) -> list[MatrixCase]:
    return [MatrixCase(*shape, "bf16") for shape in shapes]


LESSONS_MEMORY = {"lessons-memory": Suite([MatrixCase(16384, 4096)], "copy", courses=("memory", "reductions"))}
ROWS_CALL = {"rows-call": Suite(in_bf16((8, 1024)), "torch", timing="call")}

# Of an op that is benchmarked on one matrix, and whose limit is the speed of a copy.
matrix_spec: Callable[..., Spec[Any]] = functools.partial(
    Spec,
    sizes="ROWSxCOLS",
    new_case=MatrixCase,
    default_shapes=[(16384, 4096)],
    default_dtypes=["fp32"],
    small_shapes=[(128, 128), (64, 1024), (37, 264), (35, 79), (1, 1), (1, 4099), (515, 3), (3, 8192)],
    large_shapes=[(1001, 3001), (16384, 4096), (7, 50260)],
    shrink=capped(32, rows=128, cols=1024),
    stresses=transposed_input,
    flops=per_element(1),
    peer=copy_peer,
)
