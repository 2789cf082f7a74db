"""Our side of Transformers' attention interface. Importing this registers it, and a patched config names it."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from warpsmith.nn.findings import computes_in_16_bits
from warpsmith.nn.hf.masks import Band, make_mask
from warpsmith.nn.patches import Patch
from warpsmith.ops.attention.api import attention
from warpsmith.ops.attention.operators import WIDEST_HEAD
from warpsmith.runtime.dispatch import needs_gradient

WHERE_FASTER, ALWAYS = "warpsmith", "warpsmith_forced"
_WIDEST_TRAINED = 128  # the backward pass of a wider head runs the portable kernel, which loses


def attend(
    always: bool,
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Band | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if kwargs.get("output_attentions"):
        raise ValueError(
            "fused attention has no weights to return: load the model with attn_implementation='eager', "
            "and accelerate it with skip='attention'"
        )
    if attention_mask is None:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        band = Band(is_causal=bool(is_causal and q.shape[2] > 1))
    else:
        band = attention_mask if isinstance(attention_mask, Band) else Band(mask=attention_mask)
    is_faster = computes_in_16_bits(q) and not dropout and not isinstance(attention_mask, Tensor)
    if always or (is_faster and q.shape[-1] <= (_WIDEST_TRAINED if needs_gradient((q, k, v)) else WIDEST_HEAD)):
        out = attention(q, k, v, dropout_p=dropout, scale=scaling, enable_gqa=True, **band.options())
        return out.transpose(1, 2), None
    mask = band.dense(q.shape[2], k.shape[2], q.device)
    return sdpa_attention_forward(module, q, k, v, mask, dropout, scaling, band.is_causal, **kwargs)


for _name in (WHERE_FASTER, ALWAYS):
    AttentionInterface.register(_name, functools.partial(attend, _name == ALWAYS))
    AttentionMaskInterface.register(_name, make_mask)


class AttentionPatch(Patch):
    """Two models can share a config, so this one gets a copy of its own."""

    def __init__(self, backbone: Any, model: torch.nn.Module, implementation: str) -> None:
        self.backbone, self.model, self.implementation = backbone, model, implementation

    def apply(self) -> None:
        self.original, self.own = self.backbone.config, copy.copy(self.backbone.config)
        self.own._attn_implementation = self.implementation
        self.at_first = dict(vars(self.own))
        self._hand_over(self.original, self.own)
        self.backbone._warpsmith_attention = attend  # so that unpickling the model imports this module

    def undo(self) -> None:
        later = {name: x for name, x in vars(self.own).items() if self.at_first.get(name, self) is not x}
        vars(self.original).update(later)
        self._hand_over(self.own, self.original)
        del self.backbone._warpsmith_attention

    def _hand_over(self, old: Any, new: Any) -> None:
        holders = [one for one in self.model.modules() if vars(one).get("config") is old]
        own = set(self.backbone.modules())
        for module in holders:  # `generate` makes masks too, so the backbone's ancestors must know
            if module in own or self.backbone in module.modules():
                vars(module)["config"] = new
