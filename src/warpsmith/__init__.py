"""GPU kernels for deep learning, with no build step."""

from warpsmith._version import __version__
from warpsmith.lab.explain import explain
from warpsmith.lab.measure import measure
from warpsmith.ops.gemm.api import gemm, linear
from warpsmith.runtime.dispatch import FallbackWarning, emulate

__all__ = ["FallbackWarning", "__version__", "emulate", "explain", "gemm", "linear", "measure"]
