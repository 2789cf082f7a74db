"""PEFT's LoRA layer, with each adapter's scaling and sum in the epilogue of its second product.

PEFT makes four passes over the layer's output for those, and more to convert if the adapter is in float32.
"""

from typing import Any

import torch
from torch import Tensor

from warpsmith.nn.findings import Finding, Rule, Setting, if_measured
from warpsmith.nn.patches import ClassPatch, Mixin, is_bare_product
from warpsmith.ops.gemm.api import gemm, linear


class Lora(Mixin):
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = [name for name in self.active_adapters if name in self.lora_A]
        if args or kwargs or self.disable_adapters or self.merged or not all(_is_plain(self, one) for one in names):
            return super().forward(x, *args, **kwargs)  # type: ignore[misc]
        result = self.base_layer(x)
        for name in names:  # as under autocast, an adapter multiplies in the dtype of the layer's result
            a, b = (one[name].weight.to(result.dtype) for one in (self.lora_A, self.lora_B))
            narrow = linear(self.lora_dropout[name](x).to(result.dtype), a)
            result = gemm(narrow, b.T, alpha=float(self.scaling[name]), beta=1.0, c=result)
        return result


def _is_plain(layer: Any, name: str) -> bool:
    return (
        name not in layer.lora_variant and is_bare_product(layer.lora_A[name]) and is_bare_product(layer.lora_B[name])
    )


def _find(layer: torch.nn.Module, setting: Setting) -> Finding:
    reason = "the adapter's scaling and sum join its product"
    return if_measured(setting, Finding("lora", reason, ClassPatch(layer, Lora), pays=True))


_READS = """_check_forward_args pop VARIANT_KWARG_KEYS disable_adapters merged unmerge base_layer _mixed_batch_forward
    dtype lora_A keys active_adapters lora_B lora_dropout scaling _cast_input_dtype weight lora_variant forward to"""

RULES = {"peft.tuners.lora.layer.Linear": Rule(_find, _READS.split())}
