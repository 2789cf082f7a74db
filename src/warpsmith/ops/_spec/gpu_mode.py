"""A GPU MODE task, as a Spec: a folder with `task.yml`, and a `reference.py` that makes inputs and checks results."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml

from warpsmith.ops._spec import nests
from warpsmith.ops._spec.nests import Nest, tensors_in
from warpsmith.ops._spec.users import Lazy, UsersOp, case_type, guarded, on_meta, widened, within_own_error
from warpsmith.runtime import files, registry
from warpsmith.runtime.device import NOWHERE, default_device
from warpsmith.runtime.op import Request
from warpsmith.runtime.problem import Problem
from warpsmith.runtime.spec import DTYPES, Call, Cost, Harness, Normal, Reference, Spec
from warpsmith.runtime.user.module import UserModule
from warpsmith.runtime.user.pretence import pretended_gpu

Shape = tuple[int, ...]

_MOST_LOAD = 4  # of a test that is emulated. A task's sizes are never changed
_MOST_DISAGREEMENT = 1e-3  # between float32 and float64, as a share of the result's size


def read(name: str) -> Spec[Any]:
    return _Task(name).spec()


class _Task:
    def __init__(self, name: str) -> None:
        folder = registry.task_folder(name)
        assert folder
        tests, benchmarks, places = _read_yaml(folder / "task.yml")
        self.path, self._entries, self._test_count = folder / "reference.py", [*tests, *benchmarks], len(tests)
        with pretended_gpu(default_device().place):
            self._module = guarded(
                self.path, "loading it", UserModule, self.path.resolve(), files.read_text(self.path), places
            )
        if missing := [one for one in ("generate_input", "check_implementation") if one not in self._module.names]:
            raise ValueError(f"{self.path} has no {missing[0]}")
        self._sizes = [
            key
            for key in self._entries[0]
            if key not in ("seed", "dtype", "test")
            and all(type(one.get(key)) is int and one[key] > 0 for one in self._entries)
        ]
        self._cost = functools.cache(self._measure)
        self._case_type = case_type(
            name, self._sizes, self._label, ("test", int | None, dataclasses.field(default=None))
        )
        self._op = UsersOp(name=name, in_pytorch=self._in_pytorch, allocate=nests.placeholder)

    def spec(self) -> Spec[Any]:
        shapes = list(map(self._shape_of, self._entries))
        small = Lazy(self._small_shapes)
        return Spec(
            op=self._op,
            summary="a GPU MODE task",
            functions=(self._op.solve,),
            request=self._op.request_of,
            sizes="x".join(map(str.upper, self._sizes)),
            new_case=lambda *fields: self.siblings(self._case_type(*fields))[0],
            dtypes={self._dtype: DTYPES[self._dtype]},
            default_shapes=list(dict.fromkeys(shapes[self._test_count :] or shapes)),
            default_dtypes=[self._dtype],
            small_shapes=small,
            large_shapes=Lazy(lambda: [shape for shape in dict.fromkeys(shapes) if shape not in small]),
            shrink=lambda case: self._shrink(case, small),
            inputs=self.inputs,
            reference=self.reference,
            compared=self.compared,
            may_round_again=lambda call: False,
            flops=lambda request: self._cost(request.modes["_case"]).flops,
            bytes=lambda request: self._cost(request.modes["_case"]).bytes,
            harness=Harness(
                "custom_kernel", self.bind, self._module.running, objection=self.objection, siblings=self.siblings
            ),
        )

    def siblings(self, case: Any) -> list[Any]:
        """A case's `test` is the number of the entry that gives it all but its sizes."""
        numbers: dict[str, int] = {}
        for number, entry in enumerate(self._entries, 1):
            if self._shape_of(entry) == self._shape_of(vars(case)):
                numbers.setdefault(repr({**entry, "seed": 0}), number)
        return [dataclasses.replace(case, test=number) for number in numbers.values() or [1]]

    def inputs(self, case: Any, normal: Normal) -> Call:
        if normal.place == NOWHERE:
            return Call(self._op.solve, (), on_meta(self._without_values(case)))
        return Call(self._op.solve, (), self._draw(case, normal.place, normal.seed))

    def bind(self, solution: Any, problem: Problem) -> Callable[[Sequence[Any]], Any]:
        nest = problem._nest
        return lambda operands: solution(nest.filled(dict(zip(nest.names, operands, strict=False))))

    def objection(self, call: Call, result: Any) -> str | None:
        arguments = widened(self._op.request_of(call).arguments, None)
        data = arguments["_nest"].filled(arguments)
        try:
            answer = self._call("check_implementation", next(tensors_in(arguments)).device, data, result)
        except ValueError as error:  # as on a result that is no tensor
            return str(error)
        is_right, words = answer if isinstance(answer, tuple) else (not answer, answer)  # older tasks give only words
        return None if is_right else " ".join(str(words).split())[:300]

    def compared(self, call: Call, request: Request, result: Any) -> Any:
        own = self._in_pytorch(**widened(request.arguments, None))
        return nests.results_like(result, list(tensors_in(own)))

    def reference(self, request: Request) -> Reference:
        own = list(tensors_in(self._in_pytorch(**widened(request.arguments, None))))
        single, exact = (
            tensors_in(self._in_pytorch(**widened(request.arguments, one))) for one in (torch.float32, torch.float64)
        )
        for output, (value, ordinary) in enumerate(zip(exact, single, strict=True)):
            if not _agree(value, ordinary):
                raise ValueError(f"{self.path}: ref_kernel gives another result in float64, so only the task can judge")
            yield from within_own_error(value, ordinary, own[output].dtype, output)

    def _in_pytorch(self, /, _case: Any, _nest: Nest, **tensors: Any) -> Any:
        if "ref_kernel" not in self._module.names:
            raise ValueError(f"{self.path} has no ref_kernel")
        return (self._call("ref_kernel", next(iter(tensors.values())).device, _nest.filled(tensors)),)

    def _draw(self, case: Any, place: torch.device, seed: int) -> dict[str, Any]:
        arguments = self._entries[case.test - 1] | {size: getattr(case, size) for size in self._sizes}
        if "seed" in arguments:
            arguments["seed"] += seed
        with torch.random.fork_rng([place] if place.type == "cuda" else []):
            torch.manual_seed(seed)
            nest = Nest(self._call("generate_input", place, **arguments))
        if not (tensors := nest.release()):
            raise ValueError(f"{self.path}: generate_input returns no tensor")
        return {**{name: x.to(place) for name, x in tensors.items()}, "_case": case, "_nest": nest}

    def _without_values(self, case: Any) -> dict[str, Any]:
        with contextlib.suppress(ValueError):  # it may need some, as `item` does
            return self._draw(case, NOWHERE, 0)
        return self._draw(case, default_device().place, 0)

    def _measure(self, case: Any) -> Cost:
        arguments = on_meta(self._without_values(case))
        with contextlib.suppress(ValueError):
            return nests.cost_of(lambda: self._in_pytorch(**arguments), arguments)
        return nests.cost_of(lambda: None, arguments)

    @functools.cached_property
    def _dtype(self) -> str:
        """Of its first floating-point input, as far as a case can name that."""
        first = min(range(len(self._entries)), key=lambda i: math.prod(self._shape_of(self._entries[i])))
        case = self._case_type(*self._shape_of(self._entries[first]), "fp32", first + 1)
        dtypes = [x.dtype for x in tensors_in(self._without_values(case))]
        return next((name for dtype in dtypes for name, one in DTYPES.items() if one == dtype), "fp32")

    def _small_shapes(self) -> list[Shape]:
        small = []
        for shape in sorted(
            {*map(self._shape_of, self._entries[: self._test_count])}, key=lambda one: (math.prod(one), one)
        ):
            if nests.load_of(self._cost(self.siblings(self._case_type(*shape, self._dtype))[0])) > _MOST_LOAD:
                break
            small.append(shape)
        return small

    def _shrink(self, case: Any, small: Sequence[Shape]) -> Any:
        if not small or self._shape_of(vars(case)) in small:
            return case
        return self.siblings(self._case_type(*small[0], case.dtype))[0]

    def _shape_of(self, entry: dict[str, Any]) -> Shape:
        return tuple(entry[size] for size in self._sizes)

    def _label(self, case: Any) -> str:
        entry = self._entries[(case.test or 1) - 1] | {size: getattr(case, size) for size in self._sizes}
        return " ".join(f"{key}={value}" for key, value in entry.items() if key != "seed")

    def _call(self, name: str, place: torch.device, /, *args: Any, **kwargs: Any) -> Any:
        with self._module.running(), pretended_gpu(place):
            return guarded(self.path, name, self._module.names[name], *args, **kwargs)


def _agree(exact: torch.Tensor, ordinary: torch.Tensor) -> bool:
    """Results such as eigenvectors need not, and a bound from their difference would then pass anything."""
    if not (exact.is_floating_point() and exact.numel()):
        return True
    size = exact.double().nan_to_num(0, 0, 0).square().mean().sqrt()
    return bool((ordinary.double() - exact.double()).nan_to_num(0, 0, 0).abs().max() <= _MOST_DISAGREEMENT * size)


def _read_yaml(path: Path) -> tuple[list[dict[str, Any]], list[dict[str, Any]], list[Path]]:
    """The tests, the benchmarks, and the folders of the task's modules."""
    try:
        task = yaml.safe_load(files.read_text(path))
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    lists = [task.get(key) or [] if isinstance(task, dict) else None for key in ("tests", "benchmarks", "files")]
    if not (lists[0] and all(isinstance(one, list) and all(isinstance(item, dict) for item in one) for one in lists)):
        raise ValueError(f"{path} must list its tests, each as the arguments of generate_input")
    tests, benchmarks, sources = (one or [] for one in lists)
    if task.get("multi_gpu"):
        raise ValueError(f"{path} is a task for several GPUs, which the judge does not run")
    return (
        tests,
        benchmarks,
        [(path.parent / str(one.get("source", ""))).resolve().parent for one in sources if "source" in one],
    )
