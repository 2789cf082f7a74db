"""PEFT's LoRA layer. The update of one adapter is a further step along K of its layer's product.

Where that cannot be, each adapter's scaling and sum are in the epilogue of its second product. PEFT makes four passes
over the layer's output for those.
"""

from typing import Any

import torch
from torch import Tensor

from warpsmith.nn import fusion
from warpsmith.nn.calls import as_at_first, code_refusal, declines, takes, tensor_refusal
from warpsmith.nn.findings import Finding, Setting, if_measured
from warpsmith.nn.patches import ClassPatch, Mixin, StandIn, is_bare_product, is_plain_linear, is_unwatched
from warpsmith.ops.fused.api import Layer, linears
from warpsmith.ops.gemm.api import gemm, linear


class Lora(Mixin, fusion.Fusing):
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not (args or kwargs) and as_at_first(self._tally, _joins(self, x)):
            takes(self._tally, None)
            layer, scale = as_layer(self)
            return linears(x, [layer], scale)[0]
        names = _active(self)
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


def _active(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _joins(layer: Any, x: Tensor) -> bool:
    return not (fusion.input_refusal(layer, x) or joining_refusal(layer, x))


def as_layer(layer: Any) -> tuple[Layer, float]:
    """With its scale, of one that `joining_refusal` accepts."""
    name, base = _active(layer)[0], layer.base_layer
    return Layer(base.weight, layer.lora_A[name].weight, layer.lora_B[name].weight, base.bias), float(
        layer.scaling[name]
    )


def joining_refusal(layer: Any, x: Tensor) -> str | None:
    """Why the layer and its update are not one product."""
    names = _active(layer)
    if reason := _layer_refusal(layer, names, x):
        return reason
    if len(names) > 1:
        return "several adapters are active"
    dropout = layer.lora_dropout[names[0]]
    is_idle = type(dropout) is torch.nn.Identity or (
        type(dropout) is torch.nn.Dropout and not (dropout.training and dropout.p)
    )
    if not (is_idle and is_unwatched(dropout)):
        return "an adapter has dropout"
    return fusion.parameters_refusal(x, as_layer(layer)[0]) if is_plain_linear(layer.base_layer) else fusion.NOT_PLAIN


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
    patch = ClassPatch(layer, Lora, _fuses_always=setting.force)
    return if_measured(setting, Finding("lora", "the adapter's update joins its layer's product", patch, pays=True))
