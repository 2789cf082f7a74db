"""Makes an Op a PyTorch operator, for autograd, `torch.compile` and whatever else traces a call."""

import functools
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

import torch

from warpsmith.ops.common import eager
from warpsmith.ops.common.request import Op, Request, Results
from warpsmith.runtime.dispatch import announce_fallback, is_direct, mode, needs_gradient, operand_fault

NO_KERNEL = "this op has no kernel of ours: name one with kernel="

_OURS = ("portable", "cluster", "hopper", "split", "implicit", "winograd", "gemm")

_library = torch.library.Library("warpsmith", "FRAGMENT")


class Kept(SimpleNamespace):
    """What a backward pass knows. The op's `keeps`, its scalars and its modes are attributes."""

    shapes: dict[str, torch.Size]  # of the tensors that need a gradient
    dtypes: dict[str, torch.dtype]


def define(*fields: Any, **named: Any) -> Op:
    """An Op with these fields, and its operator `torch.ops.warpsmith.NAME`."""
    op = Op(*fields, **named)
    returns = ", ".join(["Tensor"] * len(op.outputs + op.hidden))
    tags = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)
    _library.define(f"{op.name}({op.signature}, str? kernel) -> ({returns})", tags=tags)
    _library.impl(op.name, functools.partial(_run, op), "CompositeExplicitAutograd")
    torch.library.register_fake(f"warpsmith::{op.name}", functools.partial(_fake, op), lib=_library)
    if op.backward:
        backward, remember = functools.partial(_backward, op), functools.partial(_remember, op)
        torch.library.register_autograd(f"warpsmith::{op.name}", backward, setup_context=remember, lib=_library)
    return op


def fault(request: Request, kernel: str | None) -> str | None:
    """Why no kernel takes this request, or None."""
    op, tensors = request.op, list(request.tensors.values())
    if reason := operand_fault(tensors):
        return reason
    if any(x is not None and x.device != tensors[0].device for x in tensors):
        return "its tensors are on different devices"
    if kernel is not None and kernel.split(":")[0] not in _OURS:
        return None if is_direct(tensors) else "that kernel runs eagerly on plain tensors, and has no backward pass"
    if not op.signature:
        return NO_KERNEL
    if op.backward is None and needs_gradient(tensors):
        return "its kernels have no derivative"
    return op.fault(request)


def call(request: Request, kernel: str | None, key: Hashable = None) -> Any:
    """Runs a request that a kernel takes, through the operator only if something needs to see it."""
    op, tensors, scalars, modes = request
    if is_direct(list(tensors.values())):
        return op.shown(eager.run(request, kernel, key))
    operator = getattr(torch.ops.warpsmith, op.name).default
    results = operator(*tensors.values(), *[float(x) for x in scalars.values()], *modes.values(), kernel)
    return op.shown(results if isinstance(results, tuple) else (results,))


def gradients(op: Op, *arguments: Any) -> Any:
    """Runs a backward op. If it is to be differentiated in turn, PyTorch does, since our kernels cannot be."""
    request = op.request(*arguments)
    if (reason := fault(request, None)) is None:
        return call(request, None)
    announce_fallback(op.name, reason, forbidden=mode.strict)
    return request.run_pytorch()


def _returned(request: Request, results: Results) -> Any:
    """An operator cannot return None."""
    tensors = [request.first.new_empty(0) if x is None else x for x in results]
    return tuple(tensors) if tensors[1:] else tensors[0]


def _run(op: Op, *arguments: Any) -> Any:
    request = op.request(*arguments[:-1])
    return _returned(request, eager.run(request, arguments[-1]))


def _fake(op: Op, *arguments: Any) -> Any:
    request = op.request(*arguments[:-1])
    return _returned(request, op.allocate(request, request.first.device))


def _remember(op: Op, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, tensors, scalars, modes = op.request(*inputs[:-1])
    results = dict(zip(op.outputs + op.hidden, output if isinstance(output, tuple) else (output,), strict=True))
    wanting = {name: x for name, x in tensors.items() if x is not None and x.requires_grad}
    ctx.known = {**scalars, **modes}
    ctx.known["shapes"] = {name: x.shape for name, x in wanting.items()}
    ctx.known["dtypes"] = {name: x.dtype for name, x in wanting.items()}
    ctx.names = list(tensors)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(x for name, x in results.items() if name in op.hidden or not x.is_floating_point()))
    ctx.save_for_backward(*({**tensors, **results}[name] for name in op.keeps))


def _backward(op: Op, ctx: Any, *grads: torch.Tensor | None) -> Results:
    assert op.backward is not None
    found: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
    if any(grad is not None for grad in grads):
        kept = Kept(**dict(zip(op.keeps, ctx.saved_tensors, strict=True)), **ctx.known)
        for i, grad in enumerate(op.backward(kept, *grads[: len(op.outputs)])):
            found[i] = grad if ctx.names[i] in kept.shapes else None
    return tuple(found)
