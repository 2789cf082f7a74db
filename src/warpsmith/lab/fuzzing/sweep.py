"""Compiles what one trial would launch, forward and backward, for a GPU that need not be here."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from warpsmith.lab.fuzzing.arrays import arrays_of, bind
from warpsmith.lab.fuzzing.calls import drawn
from warpsmith.lab.fuzzing.checks import Outcome, collected, differentiate, under_test
from warpsmith.lab.fuzzing.draws import Trial
from warpsmith.runtime import registry
from warpsmith.runtime.call import route
from warpsmith.runtime.device import CPU, KNOWN_GPUS, NOWHERE, Device
from warpsmith.runtime.dispatch import emulate
from warpsmith.runtime.kernel import Route
from warpsmith.runtime.spec import Call


class _Recorder(TorchDispatchMode):
    """Notes each call of an operator of ours."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "warpsmith":
            self.calls.append((func.overloadpacket.__name__, args))
        return func(*args, **kwargs or {})


def compile_trial(trial: Trial, arch: int) -> list[Outcome]:
    """One outcome for each operator that the passes call."""
    return collected(trial.op, _compile(trial, KNOWN_GPUS[arch]))


def _compile(trial: Trial, device: Device) -> Iterator[Outcome]:
    call = drawn(trial).call
    if any(array.written for array in arrays_of(call).values()):  # which an operator never sees
        call, _ = _without_values(call, NOWHERE)
        spec: Any = registry.spec_of(call)
        routes = [(spec.name, functools.partial(spec.route, call, device))]
    else:
        routes = [
            (op, functools.partial(_route, op, list(map(_on_meta, arguments)), device))
            for op, arguments in _operator_calls(trial)
        ]
    for op, find_route in routes:
        with under_test(op):
            found = find_route()
            if found.choice is None:
                raise NotImplementedError(found.reason)
            refusal = found.choice.kernel.refusal(found.problem, device)
            if refusal:
                raise NotImplementedError(refusal)
        with under_test(op, found.choice.kernel.name, may_refuse=bool(call.kwargs.get("kernel"))):
            found.choice.plan(found.problem, device).compiled()  # which also checks that shared memory fits
        yield Outcome("passed", op, found.choice.kernel.name)


def _without_values(call: Call, place: torch.device) -> tuple[Call, dict[str, Any]]:
    return bind(call, {name: array.buffer(place) for name, array in arrays_of(call).items()})


@functools.lru_cache(maxsize=1)
def _operator_calls(trial: Trial) -> list[tuple[str, Any]]:
    """Fake CPU tensors take the way of real ones under emulation, where meta tensors would go to PyTorch."""
    case = drawn(trial)
    with FakeTensorMode(), emulate():
        call, operands = _without_values(case.call, CPU.place)
        wanted = {name: operands[name] for name, array in arrays_of(case.call).items() if array.needs_gradient}
        with under_test(trial.op), _Recorder() as recorder:
            result = call.run()
            if wanted:
                outputs = tuple(result) if isinstance(result, tuple) else (result,)
                differentiate(outputs, [x.view(x.buffer(CPU.place)) for x in case.grads(outputs)], wanted)
    return recorder.calls


def _on_meta(x: Any) -> Any:
    """A tensor keeps its strides and its offset, from which its alignment follows."""
    if not isinstance(x, torch.Tensor):
        return x
    storage = torch.empty(x.untyped_storage().nbytes() // x.itemsize, dtype=x.dtype, device=NOWHERE)
    return storage.as_strided(x.shape, x.stride(), x.storage_offset())


def _route(op: str, arguments: list[Any], device: Device) -> Route:
    return route(registry.find_op(op).request(*arguments[:-1]), arguments[-1], device)
