"""A softmax whose rows come a block at a time, for Triton and Gluon.

Weights are taken against the row's `peak` so far, and what was summed before shrinks when that rises. With FOLDS, the
scores still lack a positive `scale`: it joins the change of base, so that a weight costs one multiply-add and one exp2.
Peaks are then in powers of two. A peak starts at LOWEST and not at -inf, so a row that sees nothing makes no NaN.
"""

import triton
import triton.language as tl

from warpsmith.primitives.activations import LOG2_E
from warpsmith.primitives.softmax import exp


@triton.jit
def weights_of(scores: tl.tensor, peak: tl.tensor, scale: tl.tensor, FOLDS: tl.constexpr) -> tl.tensor:
    return tl.exp2(scores * (scale * LOG2_E) - peak) if FOLDS else exp(scores - peak)


@triton.jit
def shrinkage(peak: tl.tensor, higher: tl.tensor, FOLDS: tl.constexpr) -> tl.tensor:
    return tl.exp2(peak - higher) if FOLDS else exp(peak - higher)


# --8<-- [start:absorb]
@triton.jit
def absorb(scores: tl.tensor, peak: tl.tensor, total: tl.tensor, scale: tl.tensor, FOLDS: tl.constexpr) -> tl.tuple:
    """The block's weights, what earlier sums shrink by, and the new peak and total."""
    largest = tl.max(scores, 1)
    higher = tl.maximum(peak, largest * (scale * LOG2_E) if FOLDS else largest)
    weights, shrink = weights_of(scores, higher[:, None], scale, FOLDS), shrinkage(peak, higher, FOLDS)
    return weights, shrink, higher, total * shrink + tl.sum(weights, 1)
    # --8<-- [end:absorb]


@triton.jit
def normalise(sums: tl.tensor, total: tl.tensor) -> tl.tensor:
    """A row that saw nothing gives zeros."""
    return tl.where(total == 0, 0.0, sums * (1.0 / total))


@triton.jit
def log_sum_exp(peak: tl.tensor, total: tl.tensor, FOLDS: tl.constexpr) -> tl.tensor:
    return (peak * (1 / LOG2_E) if FOLDS else peak) + tl.log(total)


@triton.jit
def peak_of(lse: tl.tensor, FOLDS: tl.constexpr) -> tl.tensor:
    """The peak against which a row's weights sum to one; or to zero, if it saw nothing."""
    return tl.where(lse == float("-inf"), float("inf"), lse * LOG2_E if FOLDS else lse)
