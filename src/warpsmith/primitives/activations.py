"""Activations on float32 tiles, for Triton and Gluon. They keep NaN and make none from finite values."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def gated(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """x / (1 + 2^exponent). A squared rsqrt is one special-function call with no range checks around it."""
    root = tl.rsqrt(1.0 + tl.exp2(exponent))
    return x * root * root


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACTIVATION == "silu":
        x = gated(x, x * -LOG2_E)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
        SCALE: tl.constexpr = -2 * 0.7978845608028654 * LOG2_E
        x = gated(x, x * (SCALE + SCALE * 0.044715 * (x * x)))
    return x
