"""GPU kernels for deep learning, with no build step."""

from warpsmith import lab
from warpsmith._version import __version__
from warpsmith.lab.explain import explain
from warpsmith.lab.measure import measure
from warpsmith.ops.attention.api import attention
from warpsmith.ops.elementwise.api import add, gelu, relu, sigmoid, transpose
from warpsmith.ops.gemm.api import gemm, linear
from warpsmith.ops.rows.api import layer_norm, rms_norm, softmax
from warpsmith.runtime.dispatch import FallbackWarning, emulate

__all__ = [
    "FallbackWarning",
    "__version__",
    "add",
    "attention",
    "emulate",
    "explain",
    "gelu",
    "gemm",
    "lab",
    "layer_norm",
    "linear",
    "measure",
    "relu",
    "rms_norm",
    "sigmoid",
    "softmax",
    "transpose",
]
