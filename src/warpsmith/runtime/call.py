"""The way of every call: from a public function's arguments to a Request, a Problem, a Plan and a launch."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from warpsmith.runtime import ahead, files, interop, recovery, registry
from warpsmith.runtime.autograd import Recorder
from warpsmith.runtime.binary import CompileError
from warpsmith.runtime.device import Device, device_at
from warpsmith.runtime.dispatch import announce_fallback, mode, operand_refusal, strict
from warpsmith.runtime.kernel import Choice, Route
from warpsmith.runtime.op import Op, Request, Results, as_results, on_meta
from warpsmith.runtime.plan_cache import PlanCache
from warpsmith.runtime.preparation import Step, log_step, logged
from warpsmith.runtime.problem import Problem
from warpsmith.runtime.program import Runner
from warpsmith.runtime.shortcut import Key, call_key, make_shortcut, shortcuts
from warpsmith.runtime.torch_state import flop_registries, is_eager, needs_gradient

_PORTABLE = "portable", "it takes any strides, on any GPU"

_runners: PlanCache[Runner] = PlanCache()


class _Origin(NamedTuple):
    """What a request was made from, if the next call like it may take a shortcut."""

    key: Key
    arrays: Sequence[Any]
    log: Sequence[Step]


def solve(
    prepare: Callable[..., Request],
    kernel: str | None,
    arrays: tuple[Any, ...],
    modes: tuple[Any, ...] = (),
    scalars: tuple[Any, ...] = (),
) -> Any:
    """The outputs of the request `prepare(*arrays, *modes, *scalars)`, as arrays of the same kind as those given.

    `scalars` are no part of a shortcut's key. Pass there only all of the op's own, and only if `prepare` hands on any
    float unchanged and unread. A float that it checks or compares goes among the `modes`.
    """
    for value in scalars:
        if type(value) is not float:  # such as None for a default, which `prepare` must see
            modes, scalars = modes + scalars, ()
            break
    key = call_key(prepare, arrays, modes) if kernel is None and arrays else None
    if key is None:
        request, origin = prepare(*arrays, *modes, *scalars), None
    elif (shortcut := shortcuts.get(key)) is not None:
        return shortcut(arrays, scalars)
    else:
        with logged() as log:
            request, origin = prepare(*arrays, *modes, *scalars), _Origin(key, arrays, log)

    if _runs_on_cpu_op(request.tensors.values(), kernel):
        outputs = request.run_pytorch()
    else:
        outputs = _call(request, kernel, origin)

    if not arrays or isinstance(arrays[0], torch.Tensor):
        return outputs
    given = [array for array in arrays if hasattr(array, "__dlpack__") or isinstance(array, np.generic)]
    if isinstance(outputs, tuple):
        return tuple(one if one is None else interop.answer_like(one, given, None) for one in outputs)
    return interop.answer_like(outputs, given, arrays[0] if request.modes.get("inplace") else None)


def invoke(op: Op, arguments: tuple[Any, ...]) -> Any:
    """For a backward pass, whose arguments need no checks. Its forward pass ran a kernel, so CPU tensors do too."""
    first_scalar = len(op.tensors)
    first_mode = first_scalar + len(op.scalars)
    tensors, scalars = arguments[:first_scalar], arguments[first_scalar:first_mode]
    key = call_key(op, tensors, arguments[first_mode:])
    if key is None:
        return _call(op.request(*arguments), None, None)
    shortcut = shortcuts.get(key)
    outputs = shortcut(tensors, scalars) if shortcut else _call(op.request(*arguments), None, _Origin(key, tensors, ()))
    if shortcut := shortcut or shortcuts.get(key):
        log_step(tensors, outputs, lambda others: shortcut(others, scalars))
    return outputs


def allow_fallback(op: str, tensors: Sequence[Any], kernel: str | None, reason: str) -> None:
    """For a public function that goes to PyTorch by itself. It warns or raises as `solve` would."""
    if not _runs_on_cpu_op(tensors, kernel):
        announce_fallback(op, reason, forbidden=mode.strict or kernel is not None)


def run(request: Request, kernel: str | None = None) -> Results:
    """The outputs and the hidden results of a request on plain tensors, unseen by autograd."""
    return _launch(request, *load(request, kernel))


def route(request: Request, kernel: str | None, device: Device | None = None) -> Route:
    """Where the request goes, or would go if its tensors were on `device`. It runs, times and compiles nothing."""
    if device is not None:
        reason = None if kernel else _op_refusal(request)
    elif _runs_on_cpu_op(request.tensors.values(), kernel):
        reason = "CPU tensors run PyTorch's CPU op, except with kernel= or under emulate()"
    else:
        reason = _refusal(request, kernel)
    if reason:
        if kernel is not None:
            announce_fallback(request.op.name, reason, forbidden=True)
        return Route(reason)
    problem = describe(request)
    device = device or device_at(request.first.get_device())
    choice = choose(request.op, problem, device, kernel)
    return Route(choice.reason, choice, problem, device)


def describe(request: Request) -> Any:
    """The request's problem, as the op's kernels take it."""
    return request.op.view(Problem.of(request.op.settle(request), request.blanks))


def choose(op: Op, problem: Any, device: Device, selector: str | None = None) -> Choice:
    """The kernel and its config: as asked for, else as tuned, else by the op's rules."""
    if selector is not None:
        return registry.select(op.name, selector, problem, device)
    if choice := registry.tuned(op.name, problem, device):
        return choice
    name, reason = (op.choose and op.choose(problem, device)) or _PORTABLE
    kernel = registry.find_kernel(op.name, name)
    return Choice(kernel, kernel.configure(problem, device, {}), reason)


def _runs_on_cpu_op(tensors: Any, kernel: str | None) -> bool:
    return kernel is None and not mode.emulating and all(x is None or x.is_cpu for x in tensors)


def _refusal(request: Request, kernel: str | None) -> str | None:
    """Why no kernel takes this request, or None."""
    if not (kernel is None or isinstance(kernel, str)):
        raise TypeError(f"kernel must be a name such as 'portable', got {kernel!r}")
    op, tensors = request.op, [*request.tensors.values(), request.out]
    is_ours = op.is_own(kernel)
    if reason := (is_ours and _op_refusal(request)) or operand_refusal(tensors):
        return reason
    if op.operator is None and not is_eager(tensors):
        return "it runs eagerly on plain tensors"
    if needs_gradient(tensors):
        if op.derivative is None:
            return "its kernels have no derivative"
        if not is_ours and any(blank is not None for blank in request.blanks[len(op.outputs) :]):
            return "that kernel does not keep what the backward pass needs"
    return None


def _op_refusal(request: Request) -> str | None:
    return request.op.refusal(request) if request.op.kernels else "this op has no kernel of ours: name one with kernel="


def _call(request: Request, kernel: str | None, origin: _Origin | None) -> Any:
    """Runs a kernel if one takes the request, through the operator only if a tracer needs to see it."""
    op, tensors = request.op, tuple(request.tensors.values())
    if mode.rehearsing:
        return op.shown(_start_compiling(request, mode.rehearsing))
    if reason := _refusal(request, kernel):
        announce_fallback(op.name, reason, forbidden=mode.strict or kernel is not None)
        return request.run_pytorch()
    if not is_eager((*tensors, request.out)):
        outputs = _call_operator(request, kernel)
        return outputs if request.out is None else request.out.copy_(outputs)
    try:
        known = ahead.count()
        runner, results = load(request, kernel)
        if ahead.count() > known and kernel is None and needs_gradient(tensors):
            _anticipate_backward(request, results)
        if origin and (shortcut := make_shortcut(*origin, request, runner, results)):
            del results  # the first call takes the shortcut too, so that it leaves the same graph as later ones
            return shortcuts.keep(origin.key, shortcut)(origin.arrays, ())
        if needs_gradient(tensors):
            return Recorder(request).record(lambda *_: _launch(request, runner, results), tensors, _scalars(request))
        return op.shown(_launch(request, runner, results))
    except CompileError as error:
        recovery.give_up(op.name, error, kernel)
        return request.run_pytorch()


def _anticipate_backward(request: Request, results: Results) -> None:
    """Where a forward pass has new code, so has its backward pass. That compiles while the rest of the model does.

    Its derivative runs on meta tensors, with a gradient for each output of the first one's rank. A wrong guess at
    those, or at their strides, only wastes a compile.
    """
    op, recorder, first = request.op, Recorder(request), results[0]
    if first is None or op.name.endswith("_backward"):  # a second derivative is PyTorch's
        return
    outputs = enumerate(results[: recorder.differentiable])
    grads = [x if i < len(op.outputs) and x is not None and x.dim() == first.dim() else None for i, x in outputs]
    saved = [(*request.tensors.values(), *results)[place] for place in recorder.places]
    tensors, device = tuple(map(on_meta, (*grads, *saved))), device_at(request.first.get_device())
    # None of the caller's modes reach another thread. It imports kernels, which two threads at once can deadlock on.
    ahead.wait_for(ahead.in_background(_rehearse, recorder, tensors, _scalars(request), device))


def _rehearse(recorder: Recorder, tensors: Results, scalars: Sequence[float], device: Device) -> None:
    """On a thread of its own. It loads nothing, so it never calls the driver, which a graph capture would forbid."""
    importlib.import_module("warpsmith.runtime.triton.compiler")  # now, while the caller waits
    mode.rehearsing = device
    with torch.no_grad(), strict():  # a fallback ends it, where it would warn of a call that nobody made
        recorder.differentiate(tensors, scalars)


def _start_compiling(request: Request, device: Device) -> Results:
    if _op_refusal(request) is None:
        problem = describe(request)
        ahead.start(choose(request.op, problem, device).plan(problem, device).launches, device)
    return request.allocate()


def _call_operator(request: Request, kernel: str | None) -> Any:
    op = request.op
    if not is_dynamo_compiling() and (flops := op.flops):
        for formulas in flop_registries():
            formulas[op.operator.overloadpacket] = lambda *given, **_: flops(**op.request(*given[:-1]).arguments)
    return op.shown(
        as_results(op.operator(*request.tensors.values(), *_scalars(request), *request.modes.values(), kernel))
    )


def _scalars(request: Request) -> list[float]:
    return [float(x) for x in request.scalars.values()]


def load(request: Request, kernel: str | None) -> tuple[Runner, Results]:
    """The request's plan, and memory for its results."""
    op, results = request.op, request.allocate()
    problem, device = Problem.of(op.settle(request), results), device_at(request.first.get_device())
    filed = (problem, device, kernel, kernel and files.stamp(kernel))
    runner = _runners.get(filed)
    if runner is None:
        viewed = op.view(problem)
        runner = _runners.keep(
            filed, recovery.load(op.name, choose(op, viewed, device, kernel), viewed, device, kernel)
        )
    return runner, results


def _launch(request: Request, runner: Runner, results: Results) -> Results:
    """A peer or a user's function may return outputs of its own."""
    own = runner((*request.tensors.values(), *_scalars(request), *results))
    if own is not None and request.out is None:
        return (*as_results(own), *results[len(as_results(own)) :])
    if own is not None:
        return (request.out.copy_(own),)  # type: ignore[union-attr]
    if results[0] is request.first or request.out is not None:
        torch.autograd.graph.increment_version(results[0])  # type: ignore[arg-type]
    return results
