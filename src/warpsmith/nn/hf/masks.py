"""The layers of a model share the summary of a mask that the model built, within one forward pass.

A tensor's version misses a write through `.data` or NumPy. So a summary is not shared where the user's code could reach
the mask between two layers: if it was an argument of the model, or if a layer has a hook.
"""

import contextvars
import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

from warpsmith.nn.patches import Mixin, is_unwatched
from warpsmith.ops.attention.api import attention
from warpsmith.ops.attention.sharing import Summaries, known_summaries
from warpsmith.runtime.torch_state import tree_leaves, version, view_base

_FEWEST_QUERIES = 17  # fewer need no summary


class _Pass:
    def __init__(self, backbone: Any, arguments: Any) -> None:
        self.backbone = backbone
        self.arguments = arguments
        self.masks = WeakIdKeyDictionary()  # each with its version and its summaries

    def summaries_of(self, mask: Tensor) -> Summaries | None:
        if mask.is_inference():  # it has no version
            return None
        seen_at, summaries = self.masks.get(mask, (None, None))
        if seen_at != version(mask):
            summaries = {} if self._is_private(mask) else None
            self.masks[mask] = version(mask), summaries
        return summaries

    def _is_private(self, mask: Tensor) -> bool:
        if mask.is_cuda and torch.cuda.is_current_stream_capturing():  # each layer may be a graph of its own
            return False
        given = (x for x in tree_leaves(self.arguments) if isinstance(x, Tensor))
        return self._has_no_hooks and not any(_owner(x) is _owner(mask) for x in given)

    @functools.cached_property
    def _has_no_hooks(self) -> bool:
        layers = [layer for one in self.backbone.children() if type(one) is torch.nn.ModuleList for layer in one]
        return all(is_unwatched(one) for layer in layers if layer is not None for one in (layer, *layer.children()))


def _owner(x: Tensor) -> Tensor:
    base = view_base(x)
    return x if base is None else base


_current: contextvars.ContextVar[_Pass | None] = contextvars.ContextVar("current", default=None)


class Backbone(Mixin):
    """The module that holds the layers."""

    _steps_aside = True  # `Trainer` wraps `forward`, and so holds on to ours after an undo

    @staticmethod
    def members(base: Any) -> dict[str, Any]:
        @functools.wraps(base.forward)  # `generate` and `Trainer` read its signature
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return base.forward(self, *args, **kwargs)
            token = _current.set(_Pass(self, (args, kwargs)))
            try:
                return base.forward(self, *args, **kwargs)
            finally:
                _current.reset(token)

        return {"forward": forward, "_stock": ((base, "forward", base.forward),)}


def attend(q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`attention`, for a layer."""
    current = None if attn_mask is None or is_compiling() else _current.get()
    if current is None or q.shape[-2] < _FEWEST_QUERIES:
        return attention(q, k, v, attn_mask, *args, **kwargs)
    token = known_summaries.set(current.summaries_of(attn_mask))
    try:
        return attention(q, k, v, attn_mask, *args, **kwargs)
    finally:
        known_summaries.reset(token)
