"""The rules for PyTorch's own modules."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from warpsmith.nn import modules
from warpsmith.nn.eight_bit import EightBitPatch
from warpsmith.nn.findings import ALREADY, FASTER, TIE, Finding, Kind, Setting, computes_in_16_bits, if_measured
from warpsmith.nn.patches import ClassPatch
from warpsmith.runtime import calibration

_CLEAR_GAIN = 1.05
_VECTOR = 8  # 16-bit elements in the 16 bytes that cuBLAS's fast kernels need each row aligned to


def find_linear(layer: Any, setting: Setting, replacement: type = modules.Linear, transposed: bool = False) -> Finding:
    """A `transposed` layer keeps its weight as (in, out)."""
    if setting.weights is not None and layer not in setting.kept_dense:
        offload = setting.offload and id(layer.weight) not in setting.tied
        patch = EightBitPatch(layer, setting.weights, transposed, offload, setting.model)
        reason = "quantized weights were asked for"
        if setting.offload:
            reason += "; the original is on the CPU" if offload else "; the original is tied, so it is not offloaded"
        return Finding("linear", reason, patch, pays=True, is_asked_for=True)
    if setting.precision is not None and layer.weight.dtype == torch.float32:
        asked = ClassPatch(layer, replacement, precision=setting.precision)
        return Finding("linear", f"precision={setting.precision!r} was asked for", asked, pays=True, is_asked_for=True)
    if type(layer) is replacement:
        return Finding("linear", ALREADY)
    plain = ClassPatch(layer, replacement)
    if not computes_in_16_bits(layer.weight):
        reason, pays = "in float32 cuBLAS is as fast; precision='split' is faster", False
    elif any(size % _VECTOR for size in layer.weight.shape) and min(layer.weight.shape) >= 256:
        reason, pays = "cuBLAS is several times slower where a width is no multiple of 8", True
    elif setting.gpu and (calibration.speedup(setting.gpu, "gemm") or 0) >= _CLEAR_GAIN:
        reason, pays = "`warpsmith calibrate` found it faster than cuBLAS here", True
    else:
        reason, pays = "cuBLAS is as fast", False
    return if_measured(setting, Finding("linear", reason, plain, pays))


def _find_conv(layer: Any, setting: Setting) -> Finding:
    patch = ClassPatch(layer, modules.Conv2d)
    if not computes_in_16_bits(layer.weight):
        reason, pays = "in tf32 cuDNN is faster", False
    elif layer.groups > 1 or layer.stride != (1, 1):
        reason, pays = "with groups or a stride cuDNN is faster", False
    elif layer.kernel_size == (3, 3) and layer.dilation == (1, 1) and not any(n % 64 for n in layer.weight.shape[:2]):
        reason, pays = "faster than cuDNN at 3 x 3", True
    else:
        reason, pays = "cuDNN is as fast, or we have not measured this shape", False
    return if_measured(setting, Finding("conv", reason, patch, pays))


def _simple(kind: Kind, replacement: type, reason: str) -> Callable[[Any, Setting], Finding]:
    """For a memory-bound module, whose verdict is the same on any GPU and for any weights."""
    return functools.partial(_find_simple, kind, replacement, reason)


def _find_simple(kind: Kind, replacement: type, reason: str, module: torch.nn.Module, setting: Setting) -> Finding:
    return Finding(kind, reason, ClassPatch(module, replacement), pays=reason != TIE)


RULES: dict[str, Any] = {
    f"{original.__module__}.{original.__qualname__}": rule
    for original, rule in {
        modules.Linear: find_linear,
        torch.nn.Linear: find_linear,
        torch.nn.Conv2d: _find_conv,
        torch.nn.LayerNorm: _simple("norm", modules.LayerNorm, FASTER),
        torch.nn.RMSNorm: _simple("norm", modules.RMSNorm, FASTER),
        torch.nn.GELU: _simple("activation", modules.GELU, FASTER),
        torch.nn.Softmax: _simple("activation", modules.Softmax, FASTER),
        torch.nn.LogSoftmax: _simple("activation", modules.LogSoftmax, FASTER),
        torch.nn.ReLU: _simple("activation", modules.ReLU, TIE),
        torch.nn.Sigmoid: _simple("activation", modules.Sigmoid, TIE),
        torch.nn.SiLU: _simple("activation", modules.SiLU, TIE),
    }.items()
}
