"""`op`: from a function to an Op, its entry in the registry, and its PyTorch operator.

The operator is for `torch.compile` and whatever else traces a call. An eager call goes round it.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith.runtime import autograd, call, recovery, registry
from warpsmith.runtime.binary import CompileError
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Route
from warpsmith.runtime.op import Op, Request, Results, as_results
from warpsmith.runtime.peers import IN_PYTORCH
from warpsmith.runtime.program import Runner
from warpsmith.runtime.shortcut import Shortcut, call_key, shortcuts
from warpsmith.runtime.torch_state import allocator, autograd_restored, no_dispatch

_TAGS = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)

_library = torch.library.Library("warpsmith", "FRAGMENT")


class Operator(Op):
    def __call__(self, *arguments: Any) -> Any:
        """Runs it on arguments that are known to be valid, as a backward pass does."""
        return call.invoke(self, arguments)

    def route(self, request: Request, kernel: str | None, device: Device | None = None) -> Route:
        return call.route(request, kernel, device)

    def backward(self, derivative: Callable[..., Results]) -> Callable[..., Results]:
        """A decorator for the op's derivative."""
        self.derivative = derivative
        setup = functools.partial(_save, self)
        torch.library.register_autograd(self.operator, autograd.backward, setup_context=setup, lib=_library)
        return derivative


def op(**fields: Any) -> Callable[[Callable[..., Any]], Operator]:
    """Makes an Op with these fields. The function's signature is its schema, and the body its `in_pytorch`."""

    def define(function: Callable[..., Any]) -> Operator:
        parameters = list(inspect.signature(function).parameters.values())
        kinds = [_kind_of(one.annotation) for one in parameters]
        if kinds != sorted(kinds, reverse=True):
            raise TypeError(f"the parameters of {function.__name__} must be tensors, then floats, then the others")
        known: dict[str, Any] = {
            kind: tuple(one.name for one, own in zip(parameters, kinds, strict=True) if own == kind)
            for kind in ("tensors", "scalars", "modes")
        }
        known |= {"package": sys.modules[function.__module__].__package__, "peers": IN_PYTORCH}
        made = Operator(name=function.__name__, in_pytorch=function, **known | fields)
        _library.define(made.name + _schema(parameters, len(made.outputs + made.hidden)), tags=_TAGS)
        made.operator = getattr(torch.ops.warpsmith, made.name).default
        _library.impl(made.name, functools.partial(_run, made), "CompositeExplicitAutograd")
        torch.library.register_fake(made.operator, functools.partial(_fake, made), lib=_library)
        registry.add(made)
        return made

    return define


def _kind_of(annotation: Any) -> str:
    return "tensors" if annotation in (Tensor, Tensor | None) else "scalars" if annotation is float else "modes"


def _schema(parameters: list[inspect.Parameter], results: int) -> str:
    """The operator also takes the kernel's name, and returns the hidden results."""

    def prototype() -> None: ...

    kernel = inspect.Parameter("kernel", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=str | None)
    returned = tuple[(Tensor,) * results] if results > 1 else Tensor  # type: ignore[misc]
    prototype.__signature__ = inspect.Signature([*parameters, kernel], return_annotation=returned)  # type: ignore[attr-defined]
    return torch.library.infer_schema(prototype, mutates_args=())


def _returned(request: Request, results: Results) -> Any:
    """An operator cannot return None."""
    tensors = [request.first.new_empty(0) if x is None else x for x in results]
    return tuple(tensors) if len(tensors) > 1 else tensors[0]


def _fake(op: Op, *arguments: Any) -> Any:
    request = op.request(*arguments[:-1])
    return _returned(request, request.allocate())


def _run(op: Op, *arguments: Any) -> Any:
    first_scalar, first_mode = len(op.tensors), len(op.tensors) + len(op.scalars)
    tensors, kernel = arguments[:first_scalar], arguments[-1]
    modes = tuple([tuple(x) if type(x) is list else x for x in arguments[first_mode:-1]])
    key = call_key(op.operator, tensors, modes) if kernel is None else None
    if shortcut := shortcuts.get(key):
        return shortcut(tensors, arguments[first_scalar:first_mode])
    request = op.request(*arguments[:-1])
    try:
        results = call.run(request, kernel)
    except CompileError as error:
        if any(blank is not None for blank in request.blanks[len(op.outputs) :]):
            raise  # the graph goes on to read hidden results, which PyTorch's op does not give
        recovery.give_up(op.name, error, kernel)
        with autograd_restored(), torch.no_grad():  # PyTorch's form of a backward op may use autograd
            return _laid_out(request, as_results(request.run_pytorch()))
    returned = _returned(request, results) if op.is_own(kernel) else _laid_out(request, results)
    if key is not None and results[0] is not request.first:
        shortcuts.keep(key, _repeating(call.load(request, None)[0], as_results(returned), results))
    return returned


def _repeating(runner: Runner, returned: Any, results: Results) -> Shortcut:
    """A compiled graph calls its operators with the same layouts at each step."""
    allocate = allocator(returned[0].device, [(tuple(x.shape), x.stride(), x.dtype) for x in returned])
    are_present = [x is not None for x in results]

    def run(tensors: Sequence[Any], scalars: Sequence[float]) -> Any:
        made = allocate()
        runner(
            (*tensors, *scalars, *[x if is_present else None for x, is_present in zip(made, are_present, strict=True)])
        )
        return tuple(made) if made[1:] else made[0]

    return run


def _laid_out(request: Request, outputs: Results) -> Any:
    """Another library's outputs, with the strides that the fake op promised."""
    results = request.allocate()
    for result, output in zip(results, outputs, strict=False):
        if result is not None and output is not None:
            result.copy_(output)
    return _returned(request, results)


def _present(request: Request, results: Results) -> Results:
    """An operator gives an empty tensor for an absent result, and an eager call None.

    Checkpointing may recompute either by the other, so both must save the same. A traced graph has no such twin.
    """
    if not any(type(x) is torch.Tensor and x.shape == (0,) for x in results):
        return results
    with no_dispatch():  # a dispatch mode should not meet tensors with no memory
        blanks = request.blanks
    return tuple(None if blank is None else x for x, blank in zip(results, blanks, strict=True))


def _save(op: Op, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    request, results = op.request(*inputs[:-1]), as_results(output)
    recorder = autograd.Recorder(request)
    recorder.save(ctx, tuple(request.tensors.values()), tuple(request.scalars.values()), _present(request, results))
    count = recorder.differentiable
    ctx.mark_non_differentiable(*(x for i, x in enumerate(results) if i >= count or not x.is_floating_point()))  # type: ignore[union-attr]
