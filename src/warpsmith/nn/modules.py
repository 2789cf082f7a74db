"""Subclasses of PyTorch's modules, with the same arguments, parameters and `state_dict`.

`accelerate` gives an existing module one of these classes without calling `__init__`, so none may need its own state.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.ops.conv.api import conv2d
from warpsmith.ops.elementwise.api import gelu, relu, sigmoid, silu
from warpsmith.ops.gemm.api import Precision, linear
from warpsmith.ops.gemm.request import validate_modes
from warpsmith.ops.rows.api import layer_norm, log_softmax, rms_norm, softmax


class Linear(torch.nn.Linear):
    """As `torch.nn.Linear`. `precision` is as for `warpsmith.gemm`."""

    precision: Precision | None = None

    def __init__(self, *args: Any, precision: Precision | None = None, **kwargs: Any) -> None:
        validate_modes(None, precision, None)
        super().__init__(*args, **kwargs)
        self.precision = precision

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, precision=self.precision)


class Conv2d(torch.nn.Conv2d):
    """As `torch.nn.Conv2d`."""

    def forward(self, input: Tensor) -> Tensor:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            input, padding = functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        return conv2d(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class LayerNorm(torch.nn.LayerNorm):
    """As `torch.nn.LayerNorm`."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """As `torch.nn.RMSNorm`."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class ReLU(torch.nn.ReLU):
    """As `torch.nn.ReLU`."""

    def forward(self, input: Tensor) -> Tensor:
        return relu(input, self.inplace)


class Sigmoid(torch.nn.Sigmoid):
    """As `torch.nn.Sigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return sigmoid(input)


class GELU(torch.nn.GELU):
    """As `torch.nn.GELU`."""

    def forward(self, input: Tensor) -> Tensor:
        return gelu(input, approximate=self.approximate)  # type: ignore[arg-type]


class SiLU(torch.nn.SiLU):
    """As `torch.nn.SiLU`."""

    def forward(self, input: Tensor) -> Tensor:
        return silu(input, self.inplace)


class Softmax(torch.nn.Softmax):
    """As `torch.nn.Softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, _dim(self.dim, input))


class LogSoftmax(torch.nn.LogSoftmax):
    """As `torch.nn.LogSoftmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, _dim(self.dim, input))


def _dim(dim: int | None, x: Tensor) -> int:
    """With none given, PyTorch's guess."""
    return int(x.dim() not in (0, 1, 3)) if dim is None else dim
