"""The norms, forward and backward, for the row kernels.

    x_hat = (x - mean(x)) * rstd        y  = x_hat * weight + bias
    wdy   = weight * dy                 dx = (wdy - mean(wdy) - x_hat * mean(wdy * x_hat)) * rstd

RMSNorm has no bias, and subtracts neither mean(x) nor mean(wdy). A backward pass also returns each row's terms of the
weight's and the bias's gradients, `dy * x_hat` and `dy`. It recomputes the mean and rstd: it has the row in registers
anyway, so that moves no bytes.
"""

import triton
import triton.language as tl
from triton.language import tensor as Tensor

from warpsmith.ops._layout.reducing import formula
from warpsmith.primitives.rows import add_parts, row_sum, row_sums


@triton.jit
def rms_rstd(squares: Tensor, eps: Tensor, width: Tensor) -> Tensor:
    return tl.rsqrt(squares / width + eps)


@triton.jit
def factor(weight: Tensor, PLUS_ONE: tl.constexpr) -> Tensor:
    if PLUS_ONE:
        weight += 1.0
    return weight


@triton.jit
def sum_squares(
    inside: Tensor, x: Tensor, weight: Tensor, eps: Tensor, width: Tensor, PLUS_ONE: tl.constexpr
) -> tl.tuple:
    return (row_sum(inside, x * x),)


@triton.jit
def rms_norm(
    statistics: tl.tuple, x: Tensor, weight: Tensor, eps: Tensor, width: Tensor, PLUS_ONE: tl.constexpr
) -> tl.tuple:
    return (x * rms_rstd(statistics[0], eps, width) * factor(weight, PLUS_ONE),)


@triton.jit
def joined(x: Tensor, residual: Tensor, DTYPE: tl.constexpr) -> Tensor:
    """The sum as it is stored, so that the norm is that of what the caller gets."""
    return (x + residual).to(DTYPE).to(tl.float32)


@triton.jit
def sum_joined_squares(
    inside: Tensor,
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: Tensor,
    width: Tensor,
    PLUS_ONE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    return sum_squares(inside, joined(x, residual, DTYPE), weight, eps, width, PLUS_ONE)


@triton.jit
def add_rms_norm(
    statistics: tl.tuple,
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: Tensor,
    width: Tensor,
    PLUS_ONE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    hidden = joined(x, residual, DTYPE)
    return rms_norm(statistics, hidden, weight, eps, width, PLUS_ONE) + (hidden,)


@triton.jit
def sum_rms_gradient(
    inside: Tensor,
    x: Tensor,
    dy: Tensor,
    dresidual: Tensor,
    weight: Tensor,
    eps: Tensor,
    width: Tensor,
    PLUS_ONE: tl.constexpr,
) -> tl.tuple:
    return row_sums(inside, x * x, dy * factor(weight, PLUS_ONE) * x)


@triton.jit
def rms_norm_backward(
    statistics: tl.tuple,
    x: Tensor,
    dy: Tensor,
    dresidual: Tensor,
    weight: Tensor,
    eps: Tensor,
    width: Tensor,
    PLUS_ONE: tl.constexpr,
) -> tl.tuple:
    """`dresidual` is the gradient that reaches x along the residual stream."""
    squares, sum_wdy_x = statistics
    rstd = rms_rstd(squares, eps, width)
    x_hat = x * rstd
    dx = (dy * factor(weight, PLUS_ONE) - x_hat * (sum_wdy_x * rstd / width)) * rstd + dresidual
    return dx, dy * x_hat, dy


@triton.jit
def moments(inside: Tensor, x: Tensor) -> tl.tuple:
    """The count, an anchor near the mean, and the sums of the distances from that and of their squares.

    About zero, the squares would cancel when the mean is far above the spread. And the first sum gives the mean more
    bits than a float32 has, so that a constant row centres to zeros.
    """
    count, sum_x = row_sums(inside, 1.0, x)
    anchor = sum_x / count
    return (count, anchor) + row_sums(inside, x - anchor, (x - anchor) * (x - anchor))


@triton.jit
def merge_moments(inside: Tensor, counts: Tensor, anchors: Tensor, firsts: Tensor, seconds: Tensor) -> tl.tuple:
    count, sum_x = row_sums(inside, counts, counts * anchors)
    anchor = sum_x / count
    shifts = anchors - anchor
    moved = firsts + counts * shifts
    return (count, anchor) + row_sums(inside, moved, seconds + shifts * (firsts + moved))


@triton.jit
def standardise(statistics: tl.tuple, x: Tensor, eps: Tensor) -> tl.tuple:
    """The normalised x, the mean's distance from the anchor, and rstd, which is one over the standard deviation."""
    count, anchor, first, second = statistics[0], statistics[1], statistics[2], statistics[3]
    drift = tl.div_rn(first, count)
    rstd = tl.rsqrt(tl.maximum(second / count - drift * drift, 0.0, propagate_nan=tl.PropagateNan.ALL) + eps)
    return (x - anchor - drift) * rstd, drift, rstd


@triton.jit
def sum_moments(inside: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: Tensor) -> tl.tuple:
    return moments(inside, x)


@triton.jit
def layer_norm(statistics: tl.tuple, x: Tensor, weight: Tensor, bias: Tensor, eps: Tensor) -> tl.tuple:
    return (standardise(statistics, x, eps)[0] * weight + bias,)


@triton.jit
def sum_layer_gradient(inside: Tensor, x: Tensor, dy: Tensor, weight: Tensor, eps: Tensor) -> tl.tuple:
    found = moments(inside, x)
    return found + row_sums(inside, dy * weight, dy * weight * (x - found[1]))


@triton.jit
def merge_layer_gradient(
    inside: Tensor, counts: Tensor, anchors: Tensor, firsts: Tensor, seconds: Tensor, sum_wdy: Tensor, sum_wdy_x: Tensor
) -> tl.tuple:
    found = merge_moments(inside, counts, anchors, firsts, seconds)
    return found + row_sums(inside, sum_wdy, sum_wdy_x + (anchors - found[1]) * sum_wdy)


@triton.jit
def layer_norm_backward(statistics: tl.tuple, x: Tensor, dy: Tensor, weight: Tensor, eps: Tensor) -> tl.tuple:
    count, sum_wdy, sum_wdy_x = statistics[0], statistics[4], statistics[5]
    x_hat, drift, rstd = standardise(statistics, x, eps)
    mean_wdy_x_hat = (sum_wdy_x - drift * sum_wdy) * rstd / count
    dx = (dy * weight - sum_wdy / count - x_hat * mean_wdy_x_hat) * rstd
    return dx, dy * x_hat, dy


FORMULAS = {
    "rms_norm": formula(sum_squares, add_parts, rms_norm, statistics=1, widest=32768, a_thread=32),
    "add_rms_norm": formula(sum_joined_squares, add_parts, add_rms_norm, statistics=1, widest=16384, a_thread=16),
    "rms_norm_backward": formula(
        sum_rms_gradient, row_sums, rms_norm_backward, statistics=2, widest=16384, a_thread=16
    ),
    "layer_norm": formula(sum_moments, merge_moments, layer_norm, statistics=4, widest=16384, a_thread=32),
    "layer_norm_backward": formula(
        sum_layer_gradient, merge_layer_gradient, layer_norm_backward, statistics=6, widest=16384, a_thread=16
    ),
}
