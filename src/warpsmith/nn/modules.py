"""Subclasses of PyTorch's modules, with the same arguments, parameters and `state_dict`.

`accelerate` gives an existing module one of these classes without calling `__init__`, so none may need its own state.
A call with a tensor subclass, such as a sharded or a quantized weight, goes to PyTorch's module.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.nn.calls import COMPILING, Stock, Tally, code_refusal, stock_of, subclass_refusal, takes, tensor_refusal
from warpsmith.ops.conv.api import conv2d
from warpsmith.ops.elementwise.api import gelu, relu, sigmoid, silu
from warpsmith.ops.gemm.api import linear
from warpsmith.ops.gemm.checks import Precision, check_precision
from warpsmith.ops.rows.api import layer_norm, log_softmax, rms_norm, softmax


class _Replacement:
    _stock: Stock
    _tally: Tally | None = None  # which `accelerate` gives it
    _is_product = False

    def __init_subclass__(cls, replaces: tuple[Any, str] | None = None) -> None:
        """`replaces` is the function that PyTorch's module calls: a namespace, and a name in it."""
        super().__init_subclass__()
        if replaces is not None:
            cls._stock = (*stock_of(cls.__bases__[-1], "forward"), (*replaces, getattr(*replaces)))

    def _takes(self, *tensors: Tensor | None) -> bool:
        if self._tally is None:  # then no report would tell of a fallback, so the op does
            return subclass_refusal(tensors) is None
        if not self._is_product and torch.compiler.is_compiling():
            return takes(self._tally, COMPILING)
        return takes(self._tally, code_refusal(self._stock) or tensor_refusal(*tensors))


class Linear(_Replacement, torch.nn.Linear, replaces=(functional, "linear")):
    """As `torch.nn.Linear`. `precision` is as for `warpsmith.gemm`."""

    precision: Precision | None = None
    _is_product = True

    def __init__(self, *args: Any, precision: Precision | None = None, **kwargs: Any) -> None:
        check_precision(precision)
        super().__init__(*args, **kwargs)
        self.precision = precision

    def forward(self, input: Tensor) -> Tensor:
        if not self._takes(input, self.weight, self.bias):
            return super().forward(input)
        return linear(input, self.weight, self.bias, precision=self.precision)


class Conv2d(_Replacement, torch.nn.Conv2d, replaces=(functional, "conv2d")):
    """As `torch.nn.Conv2d`."""

    _is_product = True

    def forward(self, input: Tensor) -> Tensor:
        if not self._takes(input, self.weight, self.bias):
            return super().forward(input)
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            input, padding = functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        return conv2d(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class LayerNorm(_Replacement, torch.nn.LayerNorm, replaces=(functional, "layer_norm")):
    """As `torch.nn.LayerNorm`."""

    def forward(self, input: Tensor) -> Tensor:
        if not self._takes(input, self.weight, self.bias):
            return super().forward(input)
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Replacement, torch.nn.RMSNorm, replaces=(functional, "rms_norm")):
    """As `torch.nn.RMSNorm`."""

    def forward(self, x: Tensor) -> Tensor:
        if not self._takes(x, self.weight):
            return super().forward(x)
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class ReLU(_Replacement, torch.nn.ReLU, replaces=(functional, "relu")):
    """As `torch.nn.ReLU`."""

    def forward(self, input: Tensor) -> Tensor:
        if not self._takes(input):
            return super().forward(input)
        return relu(input, self.inplace)


class Sigmoid(_Replacement, torch.nn.Sigmoid, replaces=(torch, "sigmoid")):
    """As `torch.nn.Sigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        if not self._takes(input):
            return super().forward(input)
        return sigmoid(input)


class GELU(_Replacement, torch.nn.GELU, replaces=(functional, "gelu")):
    """As `torch.nn.GELU`."""

    def forward(self, input: Tensor) -> Tensor:
        if not self._takes(input):
            return super().forward(input)
        return gelu(input, approximate=self.approximate)  # type: ignore[arg-type]


class SiLU(_Replacement, torch.nn.SiLU, replaces=(functional, "silu")):
    """As `torch.nn.SiLU`."""

    def forward(self, input: Tensor) -> Tensor:
        if not self._takes(input):
            return super().forward(input)
        return silu(input, self.inplace)


class Softmax(_Replacement, torch.nn.Softmax, replaces=(functional, "softmax")):
    """As `torch.nn.Softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        if not self._takes(input):
            return super().forward(input)
        return softmax(input, _dim(self.dim, input))


class LogSoftmax(_Replacement, torch.nn.LogSoftmax, replaces=(functional, "log_softmax")):
    """As `torch.nn.LogSoftmax`."""

    def forward(self, input: Tensor) -> Tensor:
        if not self._takes(input):
            return super().forward(input)
        return log_softmax(input, _dim(self.dim, input))


def _dim(dim: int | None, x: Tensor) -> int:
    """With none given, PyTorch's guess."""
    return int(x.dim() not in (0, 1, 3)) if dim is None else dim
