"""The experts of a model that uses Transformers' interface for them.

That interface says where the weights are and how they lie. What it leaves to each model is the gate, which is traced.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from warpsmith.nn.behaviour import Question, first_input
from warpsmith.nn.calls import COMPILING, Stock, code_refusal, settle, stock_of, tensor_refusal
from warpsmith.nn.gated import apply_gate
from warpsmith.nn.graphs.formulas import match_gating
from warpsmith.nn.patches import Mixin
from warpsmith.ops.elementwise.gates import Gate
from warpsmith.ops.grouped.api import grouped_gemm
from warpsmith.ops.moe.api import moe
from warpsmith.ops.moe.operators import moe_combine, moe_combine_backward
from warpsmith.runtime.call import solve
from warpsmith.runtime.preparation import autocast
from warpsmith.runtime.torch_state import needs_gradient

_PLAIN = ("grouped_mm", "batched_mm")
_OWN_LOOP = (None, "auto", "eager")
_FUSED_IN_MOE = Gate("silu", "gate_first")


def _match(result: Any) -> Gate | None:
    gating = match_gating(result)
    is_of_input = gating is not None and gating.up is None and gating.gate is first_input(result)
    return gating.formula if gating and is_of_input else None


_GATE = Question(_match)


def uses_the_interface(kind: Any) -> bool:
    return hasattr(kind, "_apply_gate") and getattr(kind.forward, "__globals__", {}).get("__name__") == _INTERFACE


_INTERFACE = "transformers.integrations.moe"


def recognise_gate(experts: Any, kind: Any, dtype: torch.dtype, place: Any) -> Gate | str:
    if not experts.has_gate or getattr(experts, "has_post_expert_norm", False) or "_apply_gate" in vars(experts):
        return "its experts are not plain gated MLPs"
    width = experts.gate_up_proj.shape[-1 if experts.is_transposed else -2]
    return _GATE.ask(kind._apply_gate, experts, (_example(width, dtype, place),), {})


_examples: dict[Any, Tensor] = {}


def _example(width: int, dtype: torch.dtype, place: Any) -> Tensor:
    """Rows for the gate, of which only the form is read."""
    if (width, dtype, place) not in _examples:
        _examples[width, dtype, place] = torch.empty((), dtype=dtype, device=place).expand(2, width)
    return _examples[width, dtype, place]


class Experts(Mixin):
    _functions_stock: Stock

    @staticmethod
    def members(base: Any) -> dict[str, Any]:
        from transformers.integrations import moe as interface

        functions = stock_of(interface, *(f"{name}_experts_forward" for name in _PLAIN))
        return {"_stock": ((base, "forward", base.forward),), "_functions_stock": functions}

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        gate = settle(self._tally, self._recognise(args, kwargs))
        if gate is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        x, chosen, weights = args
        first, second = self.gate_up_proj, self.down_proj
        if self.is_transposed:
            first, second = first.mT, second.mT
        if self.has_bias or gate != _FUSED_IN_MOE or needs_gradient((x, weights, first, second)):
            biases = (self.gate_up_proj_bias, self.down_proj_bias) if self.has_bias else (None, None)
            result = _mixture(gate, chosen, weights, *autocast((x, first, second, *biases)))
        else:
            result = moe(x, weights, chosen, first, second)
        return result.to(x.dtype)  # which differs only under autocast

    def _recognise(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Gate | str:
        if torch.compiler.is_compiling():
            return COMPILING
        if kwargs or len(args) != 3 or args[0].dim() != 2 or not args[1].numel():
            return "it was not given tokens, their experts and their weights"
        x, _, weights = args
        biases = (self.gate_up_proj_bias, self.down_proj_bias) if self.has_bias else ()
        reason = code_refusal(self._stock) or self._implementation_refusal()
        if reason := reason or tensor_refusal(x, weights, self.gate_up_proj, self.down_proj, *biases):
            return reason
        if x.dtype != self.down_proj.dtype and not torch.is_autocast_enabled(x.device.type):
            return "its tokens are not in its weights' dtype"
        return recognise_gate(self, self._blended[1], x.dtype, x.device)

    def _implementation_refusal(self: Any) -> str | None:
        """A model's own loop cannot be traced, since it reads the routing. Those of Transformers keep its interface."""
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

        name = self.config._experts_implementation
        if name in _OWN_LOOP:
            home = inspect.unwrap(self._blended[1].forward).__globals__["__name__"]
            return None if home.startswith("transformers.models.") else "it runs a loop of its own"
        if name in _PLAIN and ALL_EXPERTS_FUNCTIONS[name] is self._functions_stock[_PLAIN.index(name)][2]:
            return None
        return "its experts_implementation is not one that we know"


def _mixture(
    gate: Gate, chosen: Tensor, weights: Tensor, x: Tensor, first: Tensor, second: Tensor, *biases: Any
) -> Tensor:
    """As `warpsmith.moe`, with any gate and with biases. It keeps the first product for the backward pass.

    Sorted by expert, each of a token's choices has a slot. Those of no expert come last, where the products give zeros.
    """
    experts = torch.arange(len(first), device=x.device)
    owners, order = chosen.flatten().sort(stable=True)
    offsets = torch.searchsorted(owners, experts, right=True, out_int32=True)
    slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device)).view(chosen.shape)

    # A product with one-hot rows picks each bias, and its gradient then needs no atomics.
    first_bias, second_bias = biases
    projected = grouped_gemm(_Spread.apply(x, slots), first.mT, offsets)
    if first_bias is not None:
        projected = projected.addmm_((owners[:, None] == experts).to(x.dtype), first_bias)
    outputs = grouped_gemm(apply_gate(gate, projected, None), second.mT, offsets)
    result = solve(moe_combine.request, None, (outputs, slots, weights))
    if second_bias is None:
        return result
    shares = ((chosen[..., None] == experts) * weights[..., None]).sum(1)
    return result.addmm_(shares.to(x.dtype), second_bias)


class _Spread(torch.autograd.Function):
    """Copies each token to its slots. That and the sum over a token's slots are each other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(slots)
        return solve(moe_combine_backward.request, None, (x, None, slots, None))[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (slots,) = ctx.saved_tensors
        return solve(moe_combine.request, None, (grad, slots, None)), None
