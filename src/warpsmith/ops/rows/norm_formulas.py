"""The norms, forward and backward, for the row kernels.

A backward pass finds the mean and the spread again. It has the row in registers anyway, so that moves no bytes.
"""

import triton
import triton.language as tl
from triton.language import tensor as Tensor

from warpsmith.ops.common.reducing import formula
from warpsmith.primitives.rows import add_parts, row_sum, row_sums


@triton.jit
def rms_scale(squares: Tensor, eps: Tensor, width: Tensor) -> Tensor:
    return tl.rsqrt(squares / width + eps)


@triton.jit
def sum_squares(inside: Tensor, x: Tensor, weight: Tensor, eps: Tensor, width: Tensor) -> tl.tuple:
    return (row_sum(inside, x * x),)


@triton.jit
def rms_norm(statistics: tl.tuple, x: Tensor, weight: Tensor, eps: Tensor, width: Tensor) -> tl.tuple:
    return (x * rms_scale(statistics[0], eps, width) * weight,)


@triton.jit
def joined(x: Tensor, residual: Tensor, DTYPE: tl.constexpr) -> Tensor:
    """The sum as it is stored, so that the norm is that of what the caller gets."""
    return (x + residual).to(DTYPE).to(tl.float32)


@triton.jit
def sum_joined_squares(
    inside: Tensor, x: Tensor, residual: Tensor, weight: Tensor, eps: Tensor, width: Tensor, DTYPE: tl.constexpr
) -> tl.tuple:
    return sum_squares(inside, joined(x, residual, DTYPE), weight, eps, width)


@triton.jit
def add_rms_norm(
    statistics: tl.tuple, x: Tensor, residual: Tensor, weight: Tensor, eps: Tensor, width: Tensor, DTYPE: tl.constexpr
) -> tl.tuple:
    total = joined(x, residual, DTYPE)
    return rms_norm(statistics, total, weight, eps, width) + (total,)


@triton.jit
def sum_rms_gradient(
    inside: Tensor, x: Tensor, grad: Tensor, carried: Tensor, weight: Tensor, eps: Tensor, width: Tensor
) -> tl.tuple:
    return row_sums(inside, x * x, grad * weight * x)


@triton.jit
def rms_norm_backward(
    statistics: tl.tuple, x: Tensor, grad: Tensor, carried: Tensor, weight: Tensor, eps: Tensor, width: Tensor
) -> tl.tuple:
    """`carried` is the gradient that reaches x by another way, as it does along a residual stream."""
    squares, products = statistics
    scale = rms_scale(squares, eps, width)
    normed = x * scale
    return (grad * weight - normed * (products * scale / width)) * scale + carried, grad * normed, grad


@triton.jit
def moments(inside: Tensor, x: Tensor) -> tl.tuple:
    """The count, an anchor near the mean, and the sums of the distances from that and of their squares.

    About zero, the squares would cancel when the mean is far above the spread. And the first sum gives the mean more
    bits than a float32 has, so that a constant row centres to zeros.
    """
    count, total = row_sums(inside, 1.0, x)
    anchor = total / count
    return (count, anchor) + row_sums(inside, x - anchor, (x - anchor) * (x - anchor))


@triton.jit
def merge_moments(inside: Tensor, counts: Tensor, anchors: Tensor, firsts: Tensor, seconds: Tensor) -> tl.tuple:
    count, total = row_sums(inside, counts, counts * anchors)
    anchor = total / count
    shifts = anchors - anchor
    moved = firsts + counts * shifts
    return (count, anchor) + row_sums(inside, moved, seconds + shifts * (firsts + moved))


@triton.jit
def standardise(statistics: tl.tuple, x: Tensor, eps: Tensor) -> tl.tuple:
    """The normalised x, the mean's distance from the anchor, and one over the spread."""
    count, anchor, first, second = statistics[0], statistics[1], statistics[2], statistics[3]
    drift = tl.div_rn(first, count)
    scale = tl.rsqrt(tl.maximum(second / count - drift * drift, 0.0, propagate_nan=tl.PropagateNan.ALL) + eps)
    return (x - anchor - drift) * scale, drift, scale


@triton.jit
def sum_moments(inside: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: Tensor) -> tl.tuple:
    return moments(inside, x)


@triton.jit
def layer_norm(statistics: tl.tuple, x: Tensor, weight: Tensor, bias: Tensor, eps: Tensor) -> tl.tuple:
    return (standardise(statistics, x, eps)[0] * weight + bias,)


@triton.jit
def sum_layer_gradient(inside: Tensor, x: Tensor, grad: Tensor, weight: Tensor, eps: Tensor) -> tl.tuple:
    found = moments(inside, x)
    return found + row_sums(inside, grad * weight, grad * weight * (x - found[1]))


@triton.jit
def merge_layer_gradient(
    inside: Tensor, counts: Tensor, anchors: Tensor, firsts: Tensor, seconds: Tensor, grads: Tensor, products: Tensor
) -> tl.tuple:
    found = merge_moments(inside, counts, anchors, firsts, seconds)
    return found + row_sums(inside, grads, products + (anchors - found[1]) * grads)


@triton.jit
def layer_norm_backward(statistics: tl.tuple, x: Tensor, grad: Tensor, weight: Tensor, eps: Tensor) -> tl.tuple:
    count, grads, products = statistics[0], statistics[4], statistics[5]
    normed, drift, scale = standardise(statistics, x, eps)
    along_x = (products - drift * grads) * scale / count
    return (grad * weight - grads / count - normed * along_x) * scale, grad * normed, grad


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
