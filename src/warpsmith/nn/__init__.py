"""The modules of `torch.nn` on our kernels, and what `warpsmith.accelerate` returns."""

from warpsmith.nn.modules import GELU, Conv2d, LayerNorm, Linear, LogSoftmax, ReLU, RMSNorm, Sigmoid, SiLU, Softmax
from warpsmith.nn.report import Report

__all__ = [
    "GELU",
    "Conv2d",
    "LayerNorm",
    "Linear",
    "LogSoftmax",
    "RMSNorm",
    "ReLU",
    "Report",
    "SiLU",
    "Sigmoid",
    "Softmax",
]
