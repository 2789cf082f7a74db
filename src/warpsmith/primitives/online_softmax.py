"""Online softmax, whose rows arrive a block of columns at a time, for Triton and Gluon.

Each row carries its maximum so far, `row_max`, and `row_sum`, the sum of p = exp(score - row_max). When a block raises
the maximum, `row_sum` and the caller's accumulator are rescaled (https://arxiv.org/abs/1805.02867). The scores may
still lack a positive `scale`, which then joins the change of base in front of exp2. `row_max` starts at LOWEST and not
at -inf, so a fully masked row makes no NaN.

An exponent takes one FMA, `score * factor - offset`, where the offset is `row_max * factor`. That product is rounded,
so the largest score's p is not quite 1, and the less so the larger the scores. Every p of the row is off by the same
ratio, which `settle` divides out at the end.

From an offset of 2^28 on, that ratio would leave float16's range. But there the next float below the maximum has at
most 2^-16 of its weight. Such a row is huge, and gives all its weight to the maximum and its ties.
"""

import triton
import triton.language as tl

from warpsmith.primitives.activations import LOG2_E

HUGE = tl.constexpr(2.0**28)


@triton.jit
def shifted_exp(scores: tl.tensor, row_max: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """exp((scores - row_max) * scale), with the maximum subtracted first. For a value or two of each row."""
    return tl.exp2((scores - row_max) * (scale * LOG2_E))


@triton.jit
def rounded_product(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """A plain product might be fused into a later sum, and so be rounded only sometimes."""
    return tl.fma(x, y, 0.0)


@triton.jit
def is_huge(row_max: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.abs(rounded_product(row_max, scale * LOG2_E)) >= HUGE


@triton.jit
def factor_of(row_max: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """scale * log2(e). A huge row gets the power of two that takes its maximum to about 2^36, with no rounding."""
    EXPONENT: tl.constexpr = 0x7F800000
    power = ((127 + 127 + 36) << 23) - (row_max.to(tl.uint32, bitcast=True) & EXPONENT)
    return tl.where(is_huge(row_max, scale), power.to(tl.float32, bitcast=True), scale * LOG2_E)


# --8<-- [start:absorb]
@triton.jit
def softmax_step(scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """Returns the block's unnormalised P, the factor that rescales the accumulator, and the new row_max and row_sum."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    factor = factor_of(new_max, scale)  # scale * log2(e)
    minus_offset = rounded_product(new_max, factor * -1.0)
    p = tl.exp2(tl.fma(scores, factor[:, None], minus_offset[:, None]))
    old_offset = rounded_product(row_max, factor)
    is_no_longer_huge = (old_offset <= -HUGE) & ~is_huge(new_max, scale)
    rescale = tl.where(is_no_longer_huge, 0.0, tl.exp2(old_offset + minus_offset))
    new_sum = row_sum * rescale + tl.sum(p, 1)
    return p, rescale, new_max, new_sum
    # --8<-- [end:absorb]


@triton.jit
def settle(row_max: tl.tensor, row_sum: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """After the last step: returns the accumulator's rescale and the row_sum that give the largest score a p of 1.

    The accumulator has seen that p rounded to DTYPE. So a query that attends to one key gets exactly its value, which
    the backward pass needs: its dP - D must cancel, or large keys would multiply what is left.
    """
    factor = factor_of(row_max, scale)
    peak = tl.exp2(tl.fma(row_max, factor, -rounded_product(row_max, factor)))
    return 1.0 / peak.to(DTYPE).to(tl.float32), row_sum / peak


@triton.jit
def normalise(acc: tl.tensor, row_sum: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """acc * factor / row_sum. A fully masked row gives zeros."""
    return tl.where(row_sum == 0, 0.0, acc * (factor / row_sum))
