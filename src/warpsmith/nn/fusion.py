"""When a module may compute its linear layers with our fused products, in place of calling them.

That is a patch of its own, of the kind "linear", since it alone takes products away from cuBLAS.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith.nn.calls import Tally, tensor_refusal
from warpsmith.nn.findings import ALREADY, Finding, Setting, computes_in_16_bits, if_measured
from warpsmith.nn.patches import Patch
from warpsmith.ops.fused.operators import LEAST_ROWS
from warpsmith.runtime.op import FLOATS
from warpsmith.runtime.preparation import autocast_dtype
from warpsmith.runtime.torch_state import PLAIN_TYPES, is_jit_tracing

NOT_PLAIN = "a linear layer has a hook, or is of a kind that we cannot fuse"


class Fusing:
    """The attributes of a module that may fuse."""

    _fusion: Tally | None = None  # it does while it has this
    _fuses_always = False  # and not only where that is faster


class _FusionPatch(Patch):
    def __init__(self, module: torch.nn.Module, always: bool) -> None:
        super().__init__()
        self.module = module
        self.attributes = {"_fusion": self.tally, "_fuses_always": always}

    def apply(self) -> None:
        vars(self.module).update(self.attributes)

    def undo(self) -> None:
        for name in self.attributes:
            del vars(self.module)[name]


def find(module: torch.nn.Module, setting: Setting, reason: str) -> list[Finding]:
    if setting.weights is not None:
        return []
    if "_fusion" in vars(module):
        return [Finding("linear", ALREADY)]
    return [if_measured(setting, Finding("linear", reason, _FusionPatch(module, setting.force), pays=True))]


def input_refusal(module: Fusing, x: Any) -> str | None:
    """Why the products of this input are not to be fused."""
    if torch.compiler.is_compiling() or is_jit_tracing():
        return "it is being compiled or traced"
    if not isinstance(x, Tensor) or not x.dim():
        return "its input is no matrix"
    if (reason := tensor_refusal(x)) or module._fuses_always:
        return reason
    if not computes_in_16_bits(x):
        return "products are fused only in 16 bits"
    return "with so few rows, fusing saves nothing" if math.prod(x.shape[:-1]) < LEAST_ROWS else None


def parameters_refusal(x: Tensor, parameters: Sequence[Tensor | None]) -> str | None:
    """For an input that `tensor_refusal` has passed. Where they do not fit it, the layer's own code should say so."""
    dtype, place = x.dtype, x.device
    for one in parameters:
        if one is None:
            continue
        is_like = type(one) in PLAIN_TYPES and one.layout is torch.strided and one.device == place
        if one.dtype != dtype and not autocast_dtype(x):
            return "its weights are not in its input's dtype"
        if not (is_like and one.dtype in FLOATS) and (reason := tensor_refusal(x, one)):
            return reason
    return None
