"""Records an op for autograd, whether it was called eagerly or as an operator, and calls its derivative."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from warpsmith.runtime.op import Request, Results
from warpsmith.runtime.preparation import expire_casts
from warpsmith.runtime.torch_state import bare_apply

Solver = Callable[[Sequence[Any], Sequence[float]], Sequence[Any]]  # from tensors and scalars to results


class Saved(SimpleNamespace):
    """What a backward pass knows. The op's `saves`, its scalars and its modes are attributes."""

    needs: frozenset[str]  # the tensors that need a gradient
    shapes: dict[str, torch.Size]  # these three are of each tensor that was given, saved or not
    strides: dict[str, tuple[int, ...]]
    dtypes: dict[str, torch.dtype]


class Recorder:
    """All that is recorded but the tensors and the scalars, so calls with one key share it."""

    def __init__(self, request: Request) -> None:
        self.op = op = request.op
        given = {name: x for name, x in request.tensors.items() if x is not None}
        self.facts: dict[str, Any] = {
            **request.modes,
            "needs": frozenset(name for name, x in given.items() if x.requires_grad),
            "shapes": {name: x.shape for name, x in given.items()},
            "strides": {name: x.stride() for name, x in given.items()},
            "dtypes": {name: x.dtype for name, x in given.items()},
        }
        self.names = op.saves(request) if callable(op.saves) else op.saves
        self.places = [(op.tensors + op.outputs + op.hidden).index(name) for name in self.names]
        self.differentiable = len(op.outputs + op.hidden if op.hidden_has_gradient else op.outputs)  # the first results

    def record(self, solver: Solver, tensors: Sequence[Any], scalars: Sequence[float]) -> Any:
        """The outputs of an eager call. It costs the host far less than an operator with a derivative does."""
        return self.op.shown(_apply(*tensors, (self, solver, scalars)))

    def forward(self, ctx: Any, tensors: Sequence[Any], solver: Solver, scalars: Sequence[float]) -> Results:
        results = solver(tensors, scalars)
        self.save(ctx, tensors, scalars, results)
        return tuple(results[: self.differentiable])

    def backward(self, ctx: Any, grads: Results, scalars: Sequence[float]) -> Results:
        """The tensors' gradients, or nothing if no result has one."""
        grads = grads[: self.differentiable]
        if grads[0] is None and all(grad is None for grad in grads):
            return ()
        return self.differentiate(grads + ctx.saved_tensors, scalars)

    def save(self, ctx: Any, tensors: Sequence[Any], scalars: Sequence[float], results: Sequence[Any]) -> None:
        ctx.call = self, scalars
        everything = (*tensors, *results)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[everything[place] for place in self.places])

    def differentiate(self, tensors: Sequence[Any], scalars: Sequence[float]) -> Results:
        """From the differentiable results' gradients and then the saved tensors, to each tensor's gradient."""
        op, count = self.op, self.differentiable
        saved = Saved(**self.facts)
        vars(saved).update(zip(self.names, tensors[count:], strict=True))
        vars(saved).update(zip(op.scalars, scalars, strict=True))
        found = dict(zip(op.tensors, op.derivative(saved, *tensors[:count]), strict=False))  # type: ignore[misc]
        return tuple([found.get(name) if name in saved.needs else None for name in op.tensors])


def backward(ctx: Any, *grads: torch.Tensor | None) -> Results:
    """The request's tensors are the first inputs, and its differentiable results the first outputs."""
    expire_casts()
    recorder, scalars = ctx.call
    found = recorder.backward(ctx, grads, scalars)
    return found + (None,) * (len(ctx.needs_input_grad) - len(found))


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Results:
        recorder, solver, scalars = inputs[-1]
        return recorder.forward(ctx, inputs[:-1], solver, scalars)

    backward = staticmethod(backward)


_apply = bare_apply(_Recorded)
