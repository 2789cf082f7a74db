"""PEFT's LoRA layer, with each adapter's scaling and sum in the epilogue of its second product.

PEFT makes four passes over the layer's output for those.
"""

from typing import Any

import torch
from torch import Tensor

from warpsmith.nn.calls import code_refusal, declines, takes, tensor_refusal
from warpsmith.nn.findings import Finding, Setting, if_measured
from warpsmith.nn.patches import ClassPatch, Mixin, StandIn, is_bare_product
from warpsmith.ops.gemm.api import gemm, linear


class Lora(Mixin):
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = [name for name in self.active_adapters if name in self.lora_A]
        reason = "it was given more arguments than its input" if args or kwargs else _layer_refusal(self, names, x)
        if declines(self._tally, reason):
            return super().forward(x, *args, **kwargs)  # type: ignore[misc]
        result = self.base_layer(x)
        dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
        reason = None if result.dtype == dtype else "its base layer changed the dtype"
        if not takes(self._tally, reason or tensor_refusal(result)):
            return self._blended[1].forward(StandIn(self, base_layer=lambda _: result), x)
        for name in names:
            narrow = linear(self.lora_dropout[name](x), self.lora_A[name].weight)
            result = gemm(narrow, self.lora_B[name].weight.T, alpha=float(self.scaling[name]), beta=1.0, c=result)
        return result


def _layer_refusal(layer: Any, names: list[str], x: Tensor) -> str | None:
    if layer.disable_adapters or layer.merged or not names:
        return "its adapters are disabled or merged"
    for name in names:
        if name in layer.lora_variant:
            return "an adapter is a variant of LoRA"
        if not (is_bare_product(layer.lora_A[name]) and is_bare_product(layer.lora_B[name])):
            return "an adapter has a bias, a hook or a weight that we do not know"
        if isinstance(layer.scaling[name], Tensor):  # so that a compiled model can swap adapters
            return "an adapter's scaling is a tensor"
    return code_refusal(layer._stock) or tensor_refusal(x) or _dtype_refusal(layer, names, x)


def _dtype_refusal(layer: Any, names: list[str], x: Tensor) -> str | None:
    """PEFT multiplies in the adapter's dtype, whose range and precision a narrower layer lacks."""
    if torch.is_autocast_enabled(x.device.type):
        return None
    if any(one[name].weight.dtype != x.dtype for name in names for one in (layer.lora_A, layer.lora_B)):
        return "an adapter is not in its layer's dtype, and autocast is off"
    return None


def find(layer: torch.nn.Module, setting: Setting) -> Finding:
    reason = "the adapter's scaling and sum join its product"
    return if_measured(setting, Finding("lora", reason, ClassPatch(layer, Lora), pays=True))
