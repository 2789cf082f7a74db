"""What each op does to float32 tiles. None makes NaN of finite values."""

import triton
import triton.language as tl

from warpsmith.primitives import activations
from warpsmith.primitives.activations import LOG2_E, activate, normal_cdf

TANH_SCALE = tl.constexpr(2 * 0.7978845608028654)  # (1 + tanh(u)) / 2 is sigmoid(2u)
TANH_CUBIC = tl.constexpr(0.044715)


@triton.jit
def add(x: tl.tensor, y: tl.tensor, alpha: tl.tensor) -> tl.tuple:
    return (x + alpha * y,)


@triton.jit
def relu(x: tl.tensor) -> tl.tuple:
    return (activate(x, "relu"),)


@triton.jit
def relu_backward(dy: tl.tensor, y: tl.tensor) -> tl.tuple:
    return (tl.where(y <= 0, 0.0, dy),)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tuple:
    return (activations.sigmoid(x)[0],)


@triton.jit
def sigmoid_backward(dy: tl.tensor, y: tl.tensor) -> tl.tuple:
    return (dy * (y * (1.0 - y)),)


@triton.jit
def gelu(x: tl.tensor) -> tl.tuple:
    return (x * normal_cdf(x),)


@triton.jit
def gelu_backward(dy: tl.tensor, x: tl.tensor) -> tl.tuple:
    density = 0.3989422804014327 * tl.exp2(x * x * (-0.5 * LOG2_E))
    return (dy * (normal_cdf(x) + x * density),)


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tuple:
    return (activate(x, "gelu_tanh"),)


@triton.jit
def gelu_tanh_backward(dy: tl.tensor, x: tl.tensor) -> tl.tuple:
    square = tl.minimum(x * x, 1e4)  # long before this the derivative is 0, and 0 times infinity would be NaN
    sig, dsig = activations.sigmoid(x * (TANH_SCALE + TANH_SCALE * TANH_CUBIC * square))
    return (dy * (sig + x * dsig * (TANH_SCALE + 3 * TANH_SCALE * TANH_CUBIC * square)),)


@triton.jit
def silu(x: tl.tensor) -> tl.tuple:
    return (activate(x, "silu"),)


@triton.jit
def silu_backward(dy: tl.tensor, x: tl.tensor) -> tl.tuple:
    sig, dsig = activations.sigmoid(x)
    return (dy * (sig + x * dsig),)


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    return (activate(gate, "silu") * up,)


@triton.jit
def swiglu_backward(dy: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    sig, dsig = activations.sigmoid(gate)
    return dy * (sig + gate * dsig) * up, dy * (gate * sig)


@triton.jit
def swiglu_again_backward(dy: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    return swiglu_backward(dy, gate, up) + swiglu(gate, up)


@triton.jit
def bounded(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tl.tuple:
    """By comparisons, which keep NaN."""
    return tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))


@triton.jit
def with_derivative(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    if ACTIVATION == "silu":
        both = silu(x) + silu_backward(1.0, x)
    elif ACTIVATION == "gelu":
        both = gelu(x) + gelu_backward(1.0, x)
    elif ACTIVATION == "gelu_tanh":
        both = gelu_tanh(x) + gelu_tanh_backward(1.0, x)
    elif ACTIVATION == "relu":
        both = relu(x) + relu_backward(1.0, x)
    else:
        both = activations.sigmoid(x)
    return both


@triton.jit
def glu(
    gate: tl.tensor, up: tl.tensor, slope: tl.tensor, limit: tl.tensor, shift: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tuple:
    gate, up = bounded(gate, up, limit)
    return (with_derivative(slope * gate, ACTIVATION)[0] * (1.0 / slope) * (up + shift),)


@triton.jit
def glu_backward(
    dy: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    slope: tl.tensor,
    limit: tl.tensor,
    shift: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tuple:
    """Both gradients, and the forward result again."""
    bounded_gate, bounded_up = bounded(gate, up, limit)
    activated, derivative = with_derivative(slope * bounded_gate, ACTIVATION)
    activated *= 1.0 / slope
    factor = bounded_up + shift
    dgate = tl.where(gate > limit, 0.0, dy * derivative * factor)
    dup = tl.where(tl.abs(up) > limit, 0.0, dy * activated)
    return dgate, dup, activated * factor
