"""Records an op for autograd: what its backward pass will know, and how that is called."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from warpsmith.ops.common.eager import Shortcut, Solver
from warpsmith.ops.common.request import Op, Request, Results


class Kept(SimpleNamespace):
    """What a backward pass knows. The op's `keeps`, its scalars and its modes are attributes."""

    shapes: dict[str, torch.Size]  # of the tensors that need a gradient
    dtypes: dict[str, torch.dtype]


class Notes(NamedTuple):
    """All of that but the tensors, so calls with one key can share it."""

    op: Op
    names: tuple[str, ...]  # of the request's tensors
    known: dict[str, Any]

    @classmethod
    def of(cls, request: Request) -> "Notes":
        op, tensors, scalars, modes = request
        wanting = {name: x for name, x in tensors.items() if x is not None and x.requires_grad}
        shapes, dtypes = ({name: getattr(x, fact) for name, x in wanting.items()} for fact in ("shape", "dtype"))
        return cls(op, tuple(tensors), {**scalars, **modes, "shapes": shapes, "dtypes": dtypes})

    def remember(self, ctx: Any, tensors: tuple[Any, ...], results: Results) -> None:
        op, ctx.notes = self.op, self
        named = dict(zip(self.names + op.outputs + op.hidden, tensors + results, strict=True))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[named[name] for name in op.keeps])

    def recorded(self, solver: Solver) -> Shortcut:
        """For eager calls. It costs the host far less than an operator with a derivative does."""
        return lambda tensors: _Recorded.apply(*tensors, self, solver)


def backward(ctx: Any, *grads: torch.Tensor | None) -> Results:
    """The request's tensors are the first inputs, and its outputs the first results."""
    op, names, known = ctx.notes
    found: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
    if any(grad is not None for grad in grads):
        kept = Kept(**dict(zip(op.keeps, ctx.saved_tensors, strict=True)), **known)
        for i, grad in enumerate(op.backward(kept, *grads[: len(op.outputs)])):
            found[i] = grad if names[i] in kept.shapes else None
    return tuple(found)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        tensors, (notes, solver) = inputs[:-2], inputs[-2:]
        notes.remember(ctx, tensors, results := solver(tensors))
        return notes.op.shown(results)

    backward = staticmethod(backward)
