"""Lets a repeated call go straight to its plan.

A small kernel runs in less time than Python takes to check its arguments. So an op checks a call once, files what
it did under a key of all that decided it, and does nothing else for the next call that has the same key.
Its backward pass is filed likewise, as the ops that its derivative called.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from warpsmith.runtime import recovery, registry
from warpsmith.runtime.arguments import ALIGNMENT
from warpsmith.runtime.autograd import Recorder, Solver
from warpsmith.runtime.binary import CompileError
from warpsmith.runtime.device import device_at, host
from warpsmith.runtime.dispatch import mode
from warpsmith.runtime.op import FLOATS, Op, Request, Results, as_results
from warpsmith.runtime.plan_cache import PlanCache
from warpsmith.runtime.preparation import (
    Step,
    autocast_dtype,
    cast_once,
    cast_together,
    is_autocast,
    log_step,
    logged,
    trace_back,
)
from warpsmith.runtime.problem import describe_tensor
from warpsmith.runtime.program import Runner
from warpsmith.runtime.torch_state import (
    PLAIN_TYPES,
    allocator,
    convolution_precision,
    float32_precision,
    is_any_autocast_enabled,
    is_intercepted,
    needs_gradient,
    version,
    view_base,
)

Key = tuple[Any, ...]
Shortcut = Callable[[Sequence[Any], Sequence[float]], Any]  # from a call's arrays and scalars to its outputs
Caster = Callable[[Sequence[Tensor]], tuple[Tensor, ...]]

_VALUE_TYPES = (type(None), bool, int, float, str, torch.dtype)

shortcuts: PlanCache[Shortcut] = PlanCache()
_casters: PlanCache[Caster] = PlanCache()


def call_key(function: Any, arrays: Sequence[Any], modes: tuple[Any, ...]) -> Key | None:
    """All that decides what `function` does with these arguments; or None if more than they decides it."""
    if is_intercepted():
        return None
    key = [function, modes, mode.emulating and host.device]
    for value in modes:  # 1, 1.0 and True are equal, and need not all be valid
        key.append(type(value))
        if type(value) is tuple:
            key += map(type, value)
        elif type(value) is float:  # and so are 0.0 and -0.0
            key.append(math.copysign(1, value))
    records = is_grad_enabled()
    try:
        for x in arrays:
            if x is None:
                key.append(None)
            elif type(x) not in PLAIN_TYPES or x.is_neg():
                return None
            elif address := x.data_ptr():
                key += (x.shape, x.stride(), x.dtype, x.is_cuda, x.get_device(), address % ALIGNMENT)
                if records and x.requires_grad:
                    key.append("grad")
            else:  # it is empty, or it is one of autograd's zeros, which have no memory
                return None
        first = arrays[0]
        if first.dtype is torch.float32:
            key.append(float32_precision())
            if first.dim() == 4:
                key.append(convolution_precision())
        if is_any_autocast_enabled():
            key.append(autocast_dtype(first))
        hash(modes)
    except (AttributeError, RuntimeError, TypeError):  # a missing, sparse or batched tensor, or an unhashable mode
        return None
    return tuple(key)


def make_shortcut(
    key: Key, arrays: Sequence[Any], log: Sequence[Step], request: Request, runner: Runner, results: Results
) -> Shortcut | None:
    """None unless each of the request's tensors came from the array in its place by the logged steps."""
    tensors = tuple(request.tensors.values())
    if len(tensors) != len(arrays) or not _is_value(key[1]) or request.out is not None or results[0] is tensors[0]:
        return None
    is_recorded = needs_gradient(tensors)
    steps, casts = [], {}
    for place, (array, tensor) in enumerate(zip(arrays, tensors, strict=True)):
        origin, chain = trace_back(tensor, log)
        if origin is not array:
            return None
        if is_recorded and (cast := _Cast.of(chain)):
            casts[place] = cast
        # A plan reads only the address of an operand, so a view matters only to autograd.
        elif is_recorded or any(step.copy or step.result.data_ptr() != array.data_ptr() for step in chain):
            steps += [(place, step.function) for step in chain]

    own_scalars = tuple(map(float, request.scalars.values()))
    layouts = [None if x is None else (tuple(x.shape), x.stride(), x.dtype) for x in results]
    allocate = allocator(request.first.device, layouts)
    if is_recorded:
        recorder = (
            _CastingRecorder(request, own_scalars, casts, arrays) if casts else _TracingRecorder(request, own_scalars)
        )
        shortcut = _recording(recorder, runner, allocate)
    else:
        shortcut = _plain(request.op, runner, allocate, own_scalars)
    return _after(steps, shortcut) if steps else shortcut


def _is_value(x: Any) -> bool:
    """Whether it cannot change behind its hash, as a tensor can, and can be found again, as NaN cannot."""
    return all(map(_is_value, x)) if isinstance(x, tuple) else type(x) in _VALUE_TYPES and x == x


def _plain(op: Op, runner: Runner, allocate: Callable[[], list[Any]], own_scalars: tuple[float, ...]) -> Shortcut:
    count = len(op.outputs)

    def run(tensors: Sequence[Any], scalars: Sequence[float]) -> Any:
        results = allocate()
        runner((*tensors, *(scalars or own_scalars), *results))
        return results[0] if count == 1 else tuple(results[:count])

    return run


def _recording(recorder: "_TracingRecorder", runner: Runner, allocate: Callable[[], list[Any]]) -> Shortcut:
    def solve(tensors: Sequence[Any], scalars: Sequence[float]) -> list[Any]:
        results = allocate()
        runner((*tensors, *scalars, *results))
        return results

    return lambda tensors, scalars: recorder.record(solve, tensors, scalars or recorder.scalars)


def _after(steps: list[tuple[int, Callable[..., Any]]], shortcut: Shortcut) -> Shortcut:
    def run(arrays: Sequence[Any], scalars: Sequence[float]) -> Any:
        tensors = list(arrays)
        for place, function in steps:
            tensors[place] = function(tensors[place])
        return shortcut(tensors, scalars)

    return run


class _TracingRecorder(Recorder):
    """It runs the op's derivative once for each key, and from then on repeats the steps that this logged.

    A derivative may branch on the scalars, which are in no key. So it runs each time for any but the first call's.
    """

    def __init__(self, request: Request, scalars: tuple[float, ...]) -> None:
        super().__init__(request)
        self.scalars = scalars

    def differentiate(self, tensors: Sequence[Any], scalars: Sequence[float]) -> Results:
        is_traceable = scalars == self.scalars and not is_grad_enabled()  # a second derivative needs the real views
        key = call_key(self, tensors, (torch.are_deterministic_algorithms_enabled(),)) if is_traceable else None
        if shortcut := shortcuts.get(key):
            return shortcut(tensors, scalars)
        derivative = self.derivative
        if key is None or torch.is_inference_mode_enabled():  # where tensors have no versions and views no bases
            return derivative(tensors, scalars)

        inputs = [None if x is None else x.detach() for x in tensors]  # distinct objects, none of them a view
        versions = [version(x) for x in inputs if x is not None]
        with logged() as log:
            gradients = derivative(inputs, scalars)
        is_pure = versions == [version(x) for x in inputs if x is not None]
        shortcuts.keep(key, (is_pure and _repeating(inputs, log, gradients)) or derivative)
        return gradients

    def derivative(self, tensors: Sequence[Any], scalars: Sequence[float]) -> Results:
        """What is traced."""
        return super().differentiate(tensors, scalars)


class _Cast(NamedTuple):
    """Autocast's cast of one array, and any transpose that follows it, as `linear` has of its weight."""

    source: torch.dtype
    target: torch.dtype
    is_transposed: bool

    @classmethod
    def of(cls, chain: Sequence[Step]) -> "_Cast | None":
        """None if these steps do anything else."""
        others = [step.function for step in chain[1:]]
        if not (chain and is_autocast(chain[0]) and others in ([], [Tensor.t])):
            return None
        return cls(chain[0].source.dtype, chain[0].result.dtype, bool(others))


class _CastingRecorder(_TracingRecorder):
    """Its node takes the arrays as they were given, and casts them. That spares the host a node for each cast.

    A cast that is saved is also an output of the node. Nobody sees it, but a second derivative flows through it.
    """

    def __init__(
        self, request: Request, scalars: tuple[float, ...], casts: dict[int, _Cast], arrays: Sequence[Any]
    ) -> None:
        super().__init__(request, scalars)
        self.casts = casts  # by the tensor's place
        self.kept = [place for place in casts if place in self.places and self.op.tensors[place] in self.facts["needs"]]
        self.pick = _picking(list(casts))
        self.target = next(iter(casts.values())).target
        self.cast_all = _caster(self.pick(list(arrays)), (self.target,) * len(casts))

    def forward(self, ctx: Any, tensors: Sequence[Any], solver: Solver, scalars: Sequence[float]) -> Results:
        tensors = list(tensors)
        arrays = self.pick(tensors)
        narrow = cast_together(arrays, self.target, self.cast_all)
        if narrow is None:
            narrow = [cast_once(x, self.target, lambda x: _caster((x,), (self.target,))((x,))[0]) for x in arrays]
        for (place, cast), x in zip(self.casts.items(), narrow, strict=True):
            tensors[place] = (x.t() if cast.is_transposed else x).detach()  # its own, though calls may share its memory
        return (*super().forward(ctx, tensors, solver, scalars), *[tensors[place] for place in self.kept])

    def derivative(self, tensors: Sequence[Any], scalars: Sequence[float]) -> Results:
        found = list(super().derivative(tensors, scalars))
        for place, grad in self._widened({place: found[place] for place in self.casts}).items():
            found[place] = grad
        return tuple(found)

    def backward(self, ctx: Any, grads: Results, scalars: Sequence[float]) -> Results:
        found = super().backward(ctx, grads, scalars)
        of_casts = grads[self.differentiable :]
        if all(grad is None for grad in of_casts):
            return found
        sums = list(found) or [None] * len(self.op.tensors)
        for place, grad in self._widened(dict(zip(self.kept, of_casts, strict=True))).items():
            own = sums[place]
            sums[place] = grad if own is None else own + grad
        return tuple(sums)

    def _widened(self, grads: dict[int, Tensor | None]) -> dict[int, Tensor]:
        """From the casts' gradients to those of their arrays, by place."""
        given = {place: x.t() if self.casts[place].is_transposed else x for place, x in grads.items() if x is not None}
        narrow, dtypes = tuple(given.values()), tuple(self.casts[place].source for place in given)
        cast = _caster(narrow, dtypes) if narrow and not is_grad_enabled() else _in_pytorch(dtypes)
        return dict(zip(given, cast(narrow), strict=True))


def _caster(xs: Sequence[Tensor], dtypes: tuple[torch.dtype, ...]) -> Caster:
    """`Tensor.to` for tensors that are laid out like these: as one launch of ours, which costs the host less."""
    is_ours = all(
        x.dtype in FLOATS and x.dtype != dtype and dtype in FLOATS for x, dtype in zip(xs, dtypes, strict=True)
    )
    key = call_key(dtypes, xs, ()) if is_ours else None
    if key is None:
        return _in_pytorch(dtypes)
    return _casters.get(key) or _casters.keep(key, _load_caster(xs, dtypes))


def _in_pytorch(dtypes: tuple[torch.dtype, ...]) -> Caster:
    return functools.partial(_cast_each, dtypes)


def _cast_each(dtypes: tuple[torch.dtype, ...], xs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple([x.to(dtype=dtype) for x, dtype in zip(xs, dtypes, strict=True)])


def _load_caster(xs: Sequence[Tensor], dtypes: tuple[torch.dtype, ...]) -> Caster:
    models = _cast_each(dtypes, [x.detach() for x in xs])  # a plan that reads a cast was made for PyTorch's strides
    pairs = [(describe_tensor(i, x), describe_tensor(len(xs) + i, models[i])) for i, x in enumerate(xs)]
    try:
        runner = registry.provider("copy")(device_at(xs[0].get_device()), pairs)
    except CompileError as error:
        recovery.give_up("autocast", error, None)
        return _in_pytorch(dtypes)
    allocate = allocator(xs[0].device, [(tuple(x.shape), x.stride(), x.dtype) for x in models])

    def cast(xs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        results = tuple(allocate())
        runner((*xs, *results))
        log_step(xs, results, cast)
        return results

    return cast


def _repeating(inputs: Sequence[Any], log: Sequence[Step], gradients: Results) -> Shortcut | None:
    """What repeats the log on other inputs; or None if logged steps and views do not lead to all the gradients."""
    values = [*inputs, None]  # each step appends its results
    steps: list[tuple[Callable[[Any], Any], Callable[[list[Any]], Any]]] = []  # a function, and what picks its source

    def place_of(x: Any, for_address: bool = False) -> int:
        places = {id(value): place for place, value in enumerate(values)}
        if id(x) in places:
            return places[id(x)]
        base = view_base(x)
        if base is None or (x.data_ptr(), x.dtype) != (base.data_ptr(), base.dtype):
            raise KeyError
        shape, strides = x.shape, x.stride()
        if for_address or (shape, strides) == (base.shape, base.stride()):
            return places[id(base)]
        steps.append((lambda y: y.as_strided(shape, strides), operator.itemgetter(places[id(base)])))
        values.append(x)
        return len(values) - 1

    try:
        for source, result, function, _ in log:
            if isinstance(source, tuple):
                if source[0].dtype != inputs[0].dtype:  # it may follow a setting for float32 that is not in the key
                    return None
                pick = _picking([place_of(x, for_address=True) for x in source])
            else:
                pick = operator.itemgetter(place_of(source))
            if any(x is not None and version(x) for x in as_results(result)):  # it was then changed in place
                return None
            steps.append((function, pick))
            values += as_results(result)
        pick_gradients = _picking([place_of(x) for x in gradients])
    except KeyError:
        return None

    def run(tensors: Sequence[Any], scalars: Sequence[float]) -> Results:
        made = [*tensors, None]
        for function, pick in steps:
            result = function(pick(made))
            made += result if type(result) is tuple else (result,)
        return pick_gradients(made)

    return run


def _picking(places: list[int]) -> Callable[[list[Any]], tuple[Any, ...]]:
    return operator.itemgetter(*places) if places[1:] else lambda values: (values[places[0]],)
