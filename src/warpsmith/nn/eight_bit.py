"""A linear layer that multiplies by an 8-bit copy of its weight.

The parameter stays, for `state_dict` and for undoing. So the copy must follow it, and PyTorch does not report a write
through `.data`, which is how adapters are merged. Whoever reaches for `layer.weight` is therefore taken to change it.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from warpsmith.nn.patches import ClassPatch, Mixin
from warpsmith.ops.gemm.api import linear
from warpsmith.ops.quantized.api import quantize
from warpsmith.ops.quantized.tensor import Quantized
from warpsmith.runtime.dispatch import needs_gradient

WEIGHTS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


class EightBit(Mixin, torch.nn.Module):
    _format: torch.dtype
    _is_transposed: bool
    _copy: tuple[Quantized]  # in a tuple, so that it is no submodule
    _copied: tuple[int, int] | None  # the weight's stamp at the time; None if it may have changed since

    @property
    def weight(self) -> Any:
        self._copied = None
        return self._parameters["weight"]

    def forward(self, input: Tensor) -> Tensor:
        if self._copied is None or not (torch.compiler.is_compiling() or self._copied == self._stamp()):
            torch.compiler.disable(self._refresh)()
        (copy,), weight = self._copy, self._parameters["weight"]
        if needs_gradient((weight,)):  # then asking for that gradient is an error, and not a silent None
            copy = Quantized(copy.data, copy.scale, copy.granularity, copy.source_dtype)._made_from(weight)
        return linear(input, copy, self.bias)

    def _stamp(self) -> tuple[int, int]:
        weight: Any = self._parameters["weight"]
        return weight.data_ptr(), 0 if weight.is_inference() else weight._version

    def _refresh(self) -> None:
        weight: Any = self._parameters["weight"]
        with torch.inference_mode(False), torch.no_grad():
            copy = quantize(weight.T if self._is_transposed else weight, self._format)
        self._copy, self._copied = (copy,), self._stamp()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._refresh()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._refresh()


class EightBitPatch(ClassPatch):
    def __init__(self, layer: torch.nn.Module, dtype: torch.dtype, transposed: bool) -> None:
        super().__init__(layer, EightBit, _format=dtype, _is_transposed=transposed, _copy=(), _copied=None)

    def apply(self) -> None:
        super().apply()
        try:
            self.module._refresh()  # type: ignore[operator]
        except BaseException:
            self.undo()
            raise
