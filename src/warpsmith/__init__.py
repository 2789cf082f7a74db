"""GPU kernels for deep learning, with no build step."""

from warpsmith import distributed, lab, nn
from warpsmith import lessons as lessons  # which adds them to the registry
from warpsmith._version import __version__
from warpsmith.lab.explain import explain
from warpsmith.lab.timing.measure import measure
from warpsmith.nn.accelerating import accelerate
from warpsmith.ops.attention.api import attention, attention_decode, attention_varlen
from warpsmith.ops.conv.api import conv2d
from warpsmith.ops.elementwise.api import add, gelu, relu, sigmoid, silu, swiglu, transpose
from warpsmith.ops.fused import api as _fused  # noqa: F401 (it adds its ops to the registry)
from warpsmith.ops.gemm.api import gemm, linear
from warpsmith.ops.grouped.api import grouped_gemm
from warpsmith.ops.loss.api import cross_entropy, linear_cross_entropy
from warpsmith.ops.moe.api import moe, route
from warpsmith.ops.quantized.api import quantize
from warpsmith.ops.quantized.tensor import Quantized
from warpsmith.ops.rope.api import rope
from warpsmith.ops.rows.api import add_rms_norm, layer_norm, log_softmax, rms_norm, softmax
from warpsmith.ops.sparse.api import Sparse, sparsify
from warpsmith.ops.topk.api import topk
from warpsmith.runtime.dispatch import FallbackWarning, emulate

__all__ = [
    "FallbackWarning",
    "Quantized",
    "Sparse",
    "__version__",
    "accelerate",
    "add",
    "add_rms_norm",
    "attention",
    "attention_decode",
    "attention_varlen",
    "conv2d",
    "cross_entropy",
    "distributed",
    "emulate",
    "explain",
    "gelu",
    "gemm",
    "grouped_gemm",
    "lab",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "measure",
    "moe",
    "nn",
    "quantize",
    "relu",
    "rms_norm",
    "rope",
    "route",
    "sigmoid",
    "silu",
    "softmax",
    "sparsify",
    "swiglu",
    "topk",
    "transpose",
]
