"""A user's own op, from a `.py` file that gives its inputs and its reference. docs/own-kernels.md has the form."""

import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from warpsmith.ops._spec.base import capped, without_kernel
from warpsmith.ops._spec.bounds import FLOAT32, rounded
from warpsmith.runtime import files, registry
from warpsmith.runtime.call import solve
from warpsmith.runtime.device import NOWHERE, Device
from warpsmith.runtime.form import Form
from warpsmith.runtime.library import Operator
from warpsmith.runtime.op import Request, Results
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Problem
from warpsmith.runtime.spec import Call, Cost, Expected, Normal, Reference, Spec, Stresses, bytes_once
from warpsmith.runtime.user.module import UserModule

_SMALL = 64  # each size of a case that a CPU emulates
_LONG, _LONG_ROUND = 4099, 2048  # more than a block of 1024 threads holds, with four elements each or with one
_VERY_LONG = 70_001  # more than 256 blocks of 256, for an op whose own size says that it is linear
_ELEMENTS = 2**17  # about as many as a long case has


class _FileOp(Operator):
    def blanks(self, request: Request) -> Results:
        """Only the reference tells the result's shape, and it may need the inputs' values."""
        return self.allocate(NOWHERE, **request.arguments)


def read(name: str) -> Spec[Any]:
    return _SpecFile(name).spec()


class _SpecFile:
    def __init__(self, name: str) -> None:
        self.name = name
        text = files.read_text(Path(name))
        self._module = self._guarded("loading it", UserModule, Path(name).resolve(), text)
        self._file = self._module.names
        if missing := [one for one in ("SHAPE", "inputs", "reference") if one not in self._file]:
            raise ValueError(
                f"the spec {name} has no {missing[0]}; `warpsmith new spec FILE.py` writes one to start from"
            )
        shape = self._file["SHAPE"]
        if not (isinstance(shape, dict) and shape and all(type(size) is int and size > 0 for size in shape.values())):
            raise ValueError(f"{name}: SHAPE must map the name of each size to its default, such as {{'rows': 4096}}")
        self._op = _FileOp(name=name, in_pytorch=self._in_pytorch, allocate=self._allocate)
        self._results: dict[Any, tuple[tuple[int, ...], torch.dtype]] = {}

    def spec(self) -> Spec[Any]:
        name, sizes = self.name, self._file["SHAPE"]
        members = {"__str__": _label, "__reduce__": lambda case: (_rebuild, (name, dataclasses.astuple(case)))}
        fields = [*((size, int) for size in sizes), ("dtype", str)]
        default = tuple(sizes.values())
        small = list(dict.fromkeys([*_short_shapes(len(default)), *_long_shapes(default)]))
        spec: Spec[Any] = Spec(
            op=self._op,
            summary=(self._file.get("__doc__") or "").partition("\n")[0],
            functions=(self._solve,),
            request=self.request,
            sizes="x".join(sizes).upper(),
            new_case=dataclasses.make_dataclass("Case", fields, namespace=members, frozen=True),
            default_shapes=[default],
            default_dtypes=list(self._file.get("DTYPES", ["fp32"])),
            small_shapes=small,
            large_shapes=[] if default in small else [default],
            shrink=capped(16, **dict.fromkeys(sizes, _SMALL)),
            inputs=self.inputs,
            stresses=self.stresses,
            reference=self.reference,
            special_reference=self.far_reference,
            flops=lambda request: self.cost(request).flops,
            bytes=lambda request: self.cost(request).bytes,
            form=_form,
        )
        for dtype in spec.default_dtypes:
            spec.case(default, dtype)  # raises for a dtype that is unknown
        return spec

    def stresses(self, call: Call) -> Stresses:
        """An input that looks like `randn` may hold any number, as one of indices or probabilities may not."""
        for name, x in call.kwargs.items():
            if torch.is_tensor(x) and x.is_floating_point() and x.numel() and x.min() < -1.5 and x.max() > 1.5:
                far = Call(self._solve_far, (), {**call.kwargs, name: 64 * x})
                if bool(self._call("reference", _widened(far.kwargs, None)).isfinite().all()):
                    yield None, f"with {name} 64 times as large", far

    def inputs(self, case: Any, normal: Normal) -> Call:
        place = normal.place
        sizes = dataclasses.asdict(case) | {"dtype": normal.dtype, "device": place}
        with torch.random.fork_rng([place] if place.type == "cuda" else []):
            torch.manual_seed(normal.seed)
            inputs = self._call("inputs", sizes)
        kinds = (torch.Tensor, numbers.Real)
        if not (isinstance(inputs, dict) and all(isinstance(value, kinds) for value in inputs.values())):
            raise ValueError(f"{self.name}: inputs must return a dict of tensors and numbers")
        if not any(isinstance(value, torch.Tensor) for value in inputs.values()) or {"out", "kernel"} & set(inputs):
            raise ValueError(f"{self.name}: inputs must return a tensor, and nothing named out or kernel")
        return Call(self._solve, (), {name: value for name, value in sizes.items() if type(value) is int} | inputs)

    def request(self, call: Call) -> Request:
        given = without_kernel(call.kwargs)
        tensors = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
        scalars = {name: x for name, x in given.items() if isinstance(x, float)}
        integers = {name: x for name, x in given.items() if name not in tensors | scalars}
        return Request(self._op, tensors, scalars, integers)

    def far_reference(self, call: Call, request: Request) -> Reference | None:
        """The spec's bound is not meant for inputs larger than its own: only overflow counts."""
        if call.function != self._solve_far:
            return None
        value = self._call("reference", _widened(request.arguments, torch.float64)).double()
        return iter([Expected((...,), value, torch.full_like(value, torch.finfo(torch.float64).max))])

    def reference(self, request: Request) -> Reference:
        widened = functools.partial(_widened, request.arguments)
        value, dtype = self._call("reference", widened(torch.float64)).double(), request.blanks[0].dtype
        if "bound" in self._file:
            bound = torch.as_tensor(self._call("bound", widened(torch.float64) | {"value": value})).to(value)
        elif dtype.is_floating_point and value.numel():  # from the data's size, and from PyTorch's own error
            finite = value.nan_to_num(0, 0, 0)
            own = (self._call("reference", widened(torch.float32)) - value).nan_to_num(0, 0, 0).abs().max()
            bound = 256 * FLOAT32 * (finite.abs() + finite.square().mean().sqrt()) + 8 * own
        else:
            bound = value.new_zeros(())
        exact = ((...,), value, bound.expand_as(value))
        yield rounded(*exact, dtype) if dtype.is_floating_point else Expected(*exact)

    def cost(self, request: Request) -> Cost:
        if "cost" not in self._file:
            return Cost(math.prod(request.shape), bytes_once(request))
        try:
            return Cost(*map(int, self._call("cost", request.arguments)))
        except TypeError:
            raise ValueError(f"{self.name}: cost must return two numbers, FLOPs and bytes") from None

    def _solve(self, kernel: str | None = None, **inputs: Any) -> torch.Tensor:
        request = self.request(Call(self._solve, (), inputs))
        return solve(lambda: request, kernel, ())

    def _solve_far(self, kernel: str | None = None, **inputs: Any) -> torch.Tensor:
        """Marks a call whose inputs are larger than the spec's own."""
        return self._solve(kernel, **inputs)

    def _allocate(self, place: torch.device | None = None, /, **inputs: Any) -> Results:
        request = self.request(Call(self._solve, (), inputs))
        key = (*((x.shape, x.dtype) for x in request.tensors.values()), *request.modes.values())
        if key not in self._results:
            if not isinstance(result := self._call("reference", request.arguments), torch.Tensor):
                raise ValueError(f"{self.name}: reference must return one tensor, not {type(result).__name__}")
            self._results[key] = tuple(result.shape), result.dtype
        shape, dtype = self._results[key]
        return (torch.empty(shape, dtype=dtype, device=place or request.first.device),)

    def _in_pytorch(self, **inputs: Any) -> torch.Tensor:
        return self._call("peer" if "peer" in self._file else "reference", inputs)

    def _call(self, name: str, offered: dict[str, Any]) -> Any:
        """Each of the file's functions takes, by name, just what it needs."""
        wanted = inspect.signature(self._file[name]).parameters
        with self._module.running():
            return self._guarded(name, self._file[name], **{key: offered[key] for key in wanted if key in offered})

    def _guarded(self, what: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise ValueError(f"in the spec, {what} failed: {files.describe(error, Path(self.name))}") from error


def _form(problem: Problem, device: Device, wanted: Collection[str]) -> tuple[Plan, Form]:
    def lower(named: Any) -> dict[str, Any]:
        return {name.lower(): value for name, value in dict(named).items()}

    form = Form(lower(problem.modes), lower(problem.buffers()), lower(problem.scalar_slots()))
    return Plan(device, problem.slots), form


def _widened(inputs: Mapping[str, Any], dtype: torch.dtype | None) -> dict[str, Any]:
    """The inputs, with copies of the floating-point ones in `dtype`, or with None in their own."""
    return {
        name: x.to(dtype or x.dtype, copy=True) if torch.is_tensor(x) and x.is_floating_point() else x
        for name, x in inputs.items()
    }


def _short_shapes(rank: int) -> list[tuple[int, ...]]:
    rows = [(64,), (32, 128, 64), (72, 40, 24), (35, 79, 19), (1,), (1, 131, 3), (131, 1, 2)]
    return [tuple(row[i % len(row)] for i in range(rank)) for row in rows]


def _long_shapes(default: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Beyond one block's worth: each size in turn, round and odd, and then all of them together.

    Only the largest grows past its default, since the others may be small by nature, as a filter's taps are.
    """
    for axis, usual in enumerate(default):
        lengths = [_LONG_ROUND, _LONG, _VERY_LONG] if usual >= 2**20 else [_LONG_ROUND, _LONG]
        for length in lengths:
            share = (_ELEMENTS // length).bit_length() - 1
            others = 2 ** (share // max(1, len(default) - 1)) if length == _LONG_ROUND else 3
            long = length if usual == max(default) else min(length, usual)
            yield tuple(long if i == axis else min(size, others) for i, size in enumerate(default))
    together = [min(size, _LONG_ROUND) for size in default]
    while math.prod(together) > _ELEMENTS * min(4 ** (len(default) - 1), 32):
        together[together.index(max(together))] //= 2
    yield tuple(together)


def _label(case: Any) -> str:
    *sizes, dtype = dataclasses.astuple(case)
    return f"{'x'.join(map(str, sizes))} {dtype}"


def _rebuild(op: str, values: tuple[Any, ...]) -> Any:
    return registry.find_spec(op).case(values[:-1], values[-1])
