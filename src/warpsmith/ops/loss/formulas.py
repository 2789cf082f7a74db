"""Cross-entropy for the row kernels, and its gradient for the elementwise one.

With smoothing s over C classes of weights w, and the label t, a row's loss is

    (1 - s) * w[t] * (lse - x[t])  +  s / C * sum(w * (lse - x)),  where lse = log(sum(exp(x))).

If the target is a row of probabilities p, it is `sum(w * ((1 - s) * p + s / C) * (lse - x))`.

A label is an address only in `pick`, and only if it is in range.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import tensor as Tensor

from warpsmith.ops._layout.reducing import formula
from warpsmith.primitives.activations import tanh
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.rows import row_sums
from warpsmith.primitives.softmax import exp, max_and_sum, merge_max_and_sum, nan
from warpsmith.primitives.walk import Tiling, View, locate, read, with_cols, write


class Options(NamedTuple):
    """A kernel argument."""

    smoothing: Any  # False if there is none
    ignore_index: Any
    classes: Any
    scale: Any  # of the logits, or False
    softcap: Any  # or False


@triton.jit
def capped(x: Tensor, options: Options) -> tl.tuple:
    """The logits after their scale and their soft cap, and the cap's derivative."""
    derivative = 1.0
    if options.scale is not False:
        x *= options.scale
    if options.softcap is not False:
        x, derivative = tanh(x * (1.0 / options.softcap))
        x *= options.softcap
    return x, derivative


@triton.jit
def is_class(target: Tensor, options: Options) -> Tensor:
    return (target >= 0) & (target < options.classes)


@triton.jit
def pick(
    inputs: tl.tuple, target: View, outputs: tl.tuple, options: Options, tiling: Tiling, PDL: tl.constexpr
) -> None:
    """Finds x[t] and w[t]. For the row kernels to watch for t would take more instructions than their exp does."""
    tile = locate(tiling, tl.program_id(0))
    wait_for_previous_kernel(PDL)
    labels = read(target, tile)
    for i in tl.static_range(2):
        write(outputs[i], tile, read(inputs[i], with_cols(tile, labels, is_class(labels, options))))


@triton.jit
def summarise_row(
    inside: Tensor, x: Tensor, weight: Tensor, target: Tensor, target_x: Tensor, target_w: Tensor, options: Options
) -> tl.tuple:
    """The softmax's two statistics, and for smoothing `mass` = sum(w) and `spread` = sum(w * (row_max - x))."""
    x = capped(x, options)[0]
    row_max, sum_exp = max_and_sum(inside, x)
    if options.smoothing is False:
        mass, spread = tl.zeros_like(sum_exp), tl.zeros_like(sum_exp)
    else:
        mass, spread = row_sums(inside, weight.to(tl.float32), weight * (row_max - x))
    return row_max, sum_exp, mass, spread


@triton.jit
def merge_row(inside: Tensor, part_max: Tensor, part_sum: Tensor, masses: Tensor, spreads: Tensor) -> tl.tuple:
    row_max, sum_exp = merge_max_and_sum(inside, part_max, part_sum)
    return (row_max, sum_exp) + row_sums(inside, masses, spreads + masses * (row_max - part_max))


@triton.jit
def finish_row(
    statistics: tl.tuple,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    target_x: Tensor,
    target_w: Tensor,
    options: Options,
) -> tl.tuple:
    """The loss twice, and what the backward pass needs: row_max, the scale of exp(x - row_max), and w[t]."""
    row_max, sum_exp, mass, spread = statistics
    is_counted = target != options.ignore_index
    sum_exp = tl.where(is_class(target, options), sum_exp, nan())
    loss = target_w * (row_max - capped(target_x, options)[0] + tl.log(sum_exp))
    p_scale = target_w
    if options.smoothing is not False:
        each = options.smoothing / options.classes
        loss = (1.0 - options.smoothing) * loss + each * (spread + mass * tl.log(sum_exp))
        p_scale = (1.0 - options.smoothing) * target_w + each * mass
    loss = tl.where(is_counted, loss, 0.0)
    return loss, loss, row_max, tl.where(is_counted, p_scale / sum_exp, 0.0), tl.where(is_counted, target_w, 0.0)


@triton.jit
def sum_losses(inside: Tensor, loss: Tensor, target_w: Tensor, MEAN: tl.constexpr) -> tl.tuple:
    return row_sums(inside, loss, target_w)


@triton.jit
def finish_losses(statistics: tl.tuple, loss: Tensor, target_w: Tensor, MEAN: tl.constexpr) -> tl.tuple:
    loss_sum, count = statistics
    return (loss_sum / count if MEAN else loss_sum), count


@triton.jit
def logits_grad(
    x: Tensor,
    position: Tensor,
    target: Tensor,
    weight: Tensor,
    row_max: Tensor,
    p_scale: Tensor,
    target_w: Tensor,
    grad: Tensor,
    count: Tensor,
    options: Options,
    SCALED: tl.constexpr,
) -> tl.tuple:
    """The logits' gradient: the softmax less the smoothed one-hot label, both weighted."""
    x, derivative = capped(x, options)
    if SCALED and options.scale is not False:
        derivative *= options.scale
    label = tl.where(position == target.to(tl.int32), target_w, 0.0)
    if options.smoothing is not False:
        label = (1.0 - options.smoothing) * label + options.smoothing / options.classes * weight
    is_counted = target != options.ignore_index
    dx = (exp(x - row_max) * p_scale - label) * (grad / count) * derivative
    return (tl.where(is_counted, dx, 0.0),)


@triton.jit
def scale_rows(x: Tensor, factor: Tensor) -> tl.tuple:
    return (x * factor,)


@triton.jit
def scale_kept(
    kept: Tensor, factor: Tensor, grad: Tensor, count: Tensor, scale: Tensor, UNIT: tl.constexpr
) -> tl.tuple:
    """An ignored token has no gradient, whatever comes in for it. Nor has a mean over no tokens."""
    return (tl.where((factor != 0) & (count != 0), kept * factor * (grad / count * (scale / UNIT)), 0.0),)


@triton.jit
def soft_label(weight: Tensor, probability: Tensor, options: Options) -> Tensor:
    if options.smoothing is not False:
        probability = (1.0 - options.smoothing) * probability + options.smoothing / options.classes
    return weight * probability


@triton.jit
def summarise_soft_row(inside: Tensor, x: Tensor, weight: Tensor, target: Tensor, options: Options) -> tl.tuple:
    row_max, sum_exp = max_and_sum(inside, x)
    label = soft_label(weight, target, options)
    return (row_max, sum_exp) + row_sums(inside, label, label * (row_max - x))


@triton.jit
def finish_soft_row(statistics: tl.tuple, x: Tensor, weight: Tensor, target: Tensor, options: Options) -> tl.tuple:
    """As `finish_row`. Every row counts as one in a mean, whatever the weights."""
    row_max, sum_exp, mass, spread = statistics
    loss = spread + mass * tl.log(sum_exp)
    return loss, loss, row_max, mass / sum_exp, tl.full(sum_exp.shape, 1.0, tl.float32)


@triton.jit
def soft_logits_grad(
    x: Tensor,
    target: Tensor,
    weight: Tensor,
    row_max: Tensor,
    p_scale: Tensor,
    grad: Tensor,
    count: Tensor,
    options: Options,
) -> tl.tuple:
    return ((exp(x - row_max) * p_scale - soft_label(weight, target, options)) * (grad / count),)


SOFT_ROW_LOSSES = formula(summarise_soft_row, merge_row, finish_soft_row, statistics=4, widest=8192, a_thread=16)
ROW_LOSSES = formula(summarise_row, merge_row, finish_row, statistics=4, widest=16384, a_thread=32)
TOTAL_LOSS = formula(sum_losses, row_sums, finish_losses, statistics=2, widest=16384, a_thread=16)
