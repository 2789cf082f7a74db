"""What the modules of Transformers become."""

import types
from typing import Any

import torch
from torch import Tensor

from warpsmith.nn.gated import gate_and_project
from warpsmith.nn.patches import Mixin, is_unwatched
from warpsmith.ops.common.request import Request
from warpsmith.ops.common.solve import solve
from warpsmith.ops.elementwise.api import gelu, silu
from warpsmith.ops.gemm.api import linear
from warpsmith.ops.moe.api import moe
from warpsmith.ops.rope.api import rope
from warpsmith.ops.rows.api import add_rms_norm_request, rms_norm_request


class Conv1D(Mixin):
    """GPT-2's linear layer, whose weight is (in, out)."""

    precision = None

    def forward(self: Any, x: Tensor) -> Tensor:
        return linear(x, self.weight.T, self.bias, precision=self.precision)


class Gelu(Mixin):
    def forward(self, input: Tensor) -> Tensor:
        return gelu(input)


class GeluTanh(Mixin):
    def forward(self, input: Tensor) -> Tensor:
        return gelu(input, approximate="tanh")


class Silu(Mixin):
    def forward(self, input: Tensor) -> Tensor:
        return silu(input)


class RmsNorm(Mixin):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        return solve(_norm_request, None, (hidden_states, self.weight), self.variance_epsilon)


def _norm_request(x: Tensor, weight: Tensor, eps: float) -> Request:
    return _promoted(rms_norm_request(x, weight, weight.shape, eps))


def _sum_and_norm_request(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Request:
    return _promoted(add_rms_norm_request(x, residual, weight, eps))


def _promoted(request: Request) -> Request:
    """Their norm ends in a product with its weight, so its dtype is the widest, whatever autocast says."""
    dtype = request.first.dtype
    for x in request.tensors.values():
        dtype = torch.promote_types(dtype, x.dtype)
    return request.but(dtype=dtype)


class GatedMlp(Mixin):
    def forward(self: Any, x: Tensor) -> Tensor:
        if not is_unwatched(self.act_fn):
            return super().forward(x)  # type: ignore[misc]
        return gate_and_project(self.gate_proj(x), self.up_proj(x), self.down_proj)


class Experts(Mixin):
    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not is_unwatched(self.act_fn):
            return super().forward(hidden_states, top_k_index, top_k_weights)  # type: ignore[misc]
        result = moe(hidden_states, top_k_weights, top_k_index, self.gate_up_proj, self.down_proj)
        return result.to(hidden_states.dtype)  # which differs only under autocast


class DecoderLayer(Mixin):
    """The norm after attention also adds the residual."""

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        norm: Any = self.post_attention_layernorm
        if args or not (isinstance(norm, RmsNorm) and is_unwatched(self.post_attention_layernorm)):
            return super().forward(hidden_states, *args, **kwargs)  # type: ignore[misc]
        kwargs.setdefault("attention_mask", None)
        attended, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
        normed, total = solve(
            _sum_and_norm_request, None, (attended, hidden_states, norm.weight), norm.variance_epsilon
        )
        return total + self.mlp(normed)


class Rotating(Mixin):
    """An attention module that runs its own `forward`, in which one global name now means our RoPE."""

    @staticmethod
    def members(base: Any) -> dict[str, Any]:
        return {"forward": _rebound(base.forward, apply_rotary_pos_emb=_rotate)}


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return rope(q, cos, sin), rope(k, cos, sin)


def _rebound(function: Any, **names: Any) -> Any:
    """A copy of a function, with its decorators, that finds these names before those of its module."""
    scope, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        cells = tuple(types.CellType(_rebound(inner, **names)) if x.cell_contents is inner else x for x in cells)
    else:  # torch.compile would look the globals up in the module that __name__ names
        scope = {name: value for name, value in scope.items() if name != "__name__"} | names
    copy = types.FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
