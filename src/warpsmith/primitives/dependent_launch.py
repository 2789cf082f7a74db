"""Programmatic dependent launch: from sm_90, a kernel may start while the one before it is ending.

No kernel here signals its successor before it exits. Blocks that start that early crowd onto the few
idle SMs, and then run slower than if they had waited.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait


@triton.jit
def wait_for_previous_kernel(STARTS_EARLY: tl.constexpr) -> None:
    """Must come before any access to global memory in a launch with `starts_early`."""
    if STARTS_EARLY:
        gdc_wait()
