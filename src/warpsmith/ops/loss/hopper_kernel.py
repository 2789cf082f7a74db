"""The two small kernels around the product whose epilogue is `exponentials.cuh`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import tensor as Tensor

from warpsmith.ops.loss.formulas import Options, capped, is_class
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.softmax import LOWEST, exp, nan

ROWS = tl.constexpr(4)  # of a block of `finish_rows`: their partials fill a sector of 32 bytes
_TILES = tl.constexpr(512)  # whose partials it merges at a time
_VECTORS = tl.constexpr(256)  # of 8 elements, that it rescales at a time in each row
_CHANNELS = tl.constexpr(1024)


class Rows(NamedTuple):
    """A kernel argument: a matrix with contiguous rows."""

    base: Any
    pitch: Any


class Partials(NamedTuple):
    """A kernel argument: what the epilogue leaves."""

    base: Any
    rows: Any
    tiles: Any
    tile_classes: Any


@triton.jit
def guess_shifts(
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    target: Tensor,
    labels: Tensor,
    hidden: Tensor,
    options: Options,
    PDL: tl.constexpr,
) -> None:
    """Writes a row's `Label`. A row with none guesses the logit of class 0. An operand is a base and its strides."""
    row = tl.program_id(0).to(tl.int64)
    wait_for_previous_kernel(PDL)
    label = tl.load(target + row)
    label = tl.where(is_class(label, options), label, -1)
    products = tl.zeros((_CHANNELS,), tl.float32)
    for start in range(0, hidden, _CHANNELS):
        channels = start + tl.arange(0, _CHANNELS)
        own = tl.load(x[0] + row * x[1] + channels * x[2], mask=channels < hidden, other=0)
        theirs = tl.load(
            weight[0] + tl.maximum(label, 0) * weight[1] + channels * weight[2], mask=channels < hidden, other=0
        )
        products += own.to(tl.float32) * theirs.to(tl.float32)
    guess = tl.sum(products)
    if bias is not None:
        guess += tl.load(bias[0] + tl.maximum(label, 0) * bias[1]).to(tl.float32)
    tl.store(labels + 2 * row, label.to(tl.int32))
    tl.store(labels + 2 * row + 1, capped(guess, options)[0].to(tl.int32, bitcast=True))


@triton.jit
def merge_partials(partials: Partials, rows: Tensor) -> tl.tuple:
    """Each row's largest shift, its smallest, and its sum of E under the largest."""
    largest, smallest = tl.full((ROWS, 1), LOWEST, tl.float32), tl.full((ROWS, 1), -LOWEST, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, partials.tiles, _TILES):
        tiles = start + tl.arange(0, _TILES)[None, :]
        inside = tiles < partials.tiles
        pairs = partials.base + 2 * (tiles.to(tl.int64) * partials.rows + rows)
        shifts, sums = tl.load(pairs, mask=inside, other=LOWEST), tl.load(pairs + 1, mask=inside, other=0)
        before = largest
        largest = tl.maximum(largest, tl.max(shifts, 1, keep_dims=True))
        smallest = tl.minimum(smallest, tl.min(tl.where(inside, shifts, -LOWEST), 1, keep_dims=True))
        total = total * exp(before - largest) + tl.sum(sums * exp(shifts - largest), 1, keep_dims=True)
    return largest, smallest, total


@triton.jit
def rescale(
    dlogits: Rows, partials: Partials, rows: Tensor, inside: Tensor, shift: Tensor, scale: Tensor, classes: Tensor
) -> None:
    """Gives every tile of these rows one shift, and multiplies them by `scale`."""
    for start in range(0, classes, 8 * _VECTORS):
        cols = start + 8 * tl.arange(0, _VECTORS)[None, :]
        is_vector = inside & (cols < classes)
        tiles = (cols // partials.tile_classes).to(tl.int64)
        factors = (
            exp(tl.load(partials.base + 2 * (tiles * partials.rows + rows), mask=is_vector, other=0) - shift) * scale
        )
        changes = (is_vector & (factors != 1))[:, :, None]
        addresses = (dlogits.base + rows * dlogits.pitch + cols)[:, :, None] + tl.arange(0, 8)[None, None, :]
        values = tl.load(addresses, mask=changes, other=0).to(tl.float32) * factors[:, :, None]
        tl.store(addresses, values.to(dlogits.base.dtype.element_ty), mask=changes)


@triton.jit
def finish_rows(
    partials: Partials,
    label_logits: Tensor,
    target: Tensor,
    losses: Tensor,
    saved: Tensor,
    dlogits: Rows,
    row_factors: Tensor,
    options: Options,
    UNIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes what `formulas.finish_row` does, and turns E into `dlogits` by mending the label's element.

    Only a row whose tiles differ in their shifts is passed over. In float16, whose UNIT is not 1, that is every row.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = rows < partials.rows
    rows = tl.minimum(rows, partials.rows - 1).to(tl.int64)
    wait_for_previous_kernel(PDL)
    label = tl.load(target + rows)
    is_counted, has_logit = label != options.ignore_index, is_class(label, options)
    logit = tl.load(label_logits + rows, mask=has_logit, other=nan())
    shift, smallest, others = merge_partials(partials, rows)

    odds = tl.log(others) + (shift - logit)  # against the label, so the loss is their softplus
    loss = tl.where(is_counted, tl.maximum(odds, 0.0) + tl.log(1.0 + exp(-tl.abs(odds))), 0.0)
    pull = tl.where(is_counted, 1.0 / (others + exp(logit - shift)), 0.0)
    own = is_counted.to(tl.float32)
    statistics = (loss, shift, pull, own)
    for i in tl.static_range(4):
        tl.store(saved + 4 * rows + i, statistics[i], mask=inside)
    if losses is not None:
        tl.store(losses + rows, loss.to(losses.dtype.element_ty), mask=inside)

    if dlogits is not None:
        at_label = -others
        if UNIT == 1:
            tl.store(row_factors + rows, pull, mask=inside)
            if tl.max((smallest != shift).to(tl.int32)):
                rescale(dlogits, partials, rows, inside, shift, 1.0, options.classes)
        else:
            tl.store(row_factors + rows, own, mask=inside)
            rescale(dlogits, partials, rows, inside, shift, pull, options.classes)
            at_label = tl.where(is_counted, at_label * pull * UNIT, 0.0)
        if options.softcap is not False:
            share = logit * (1.0 / options.softcap)
            at_label *= tl.maximum(1.0 - share * share, 0.0)
        tl.debug_barrier()  # another thread may have rescaled that element
        addresses = dlogits.base + rows * dlogits.pitch + label
        tl.store(addresses, at_label.to(dlogits.base.dtype.element_ty), mask=inside & has_logit)
