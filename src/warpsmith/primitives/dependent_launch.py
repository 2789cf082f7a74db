"""Programmatic dependent launch (PDL): from sm_90, a kernel may start while the one before it in its stream is ending.

Its prologue then overlaps that kernel's tail. Only the kernels of a decoding step let their successor start before
they exit, since it has weights to load meanwhile. Other blocks that start so early crowd onto the few idle SMs, and
then run slower than if they had waited.

https://docs.nvidia.com/cuda/parallel-thread-execution/#parallel-synchronization-and-communication-instructions-griddepcontrol
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr) -> None:
    """In a kernel that is launched with PDL, this must come before any access to global memory."""
    if PDL:
        gdc_wait()


@triton.jit
def let_next_kernel_start(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()
