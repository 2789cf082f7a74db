"""The scales of an operand whose rows run along K, as the kernels that multiply read them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from warpsmith.ops._layout.walk import ABSENT
from warpsmith.ops.compressed.plan import as_matrix
from warpsmith.ops.quantized import formats
from warpsmith.runtime.arguments import Const, Int, Pointer
from warpsmith.runtime.problem import Operand

STEP = tl.constexpr(formats.STEP)


class Scales(NamedTuple):
    """A kernel argument. An operand with no scales has False in its place."""

    base: Any
    row: Any  # strides
    step: Any
    rows: Any  # of the operand
    SHARED: Any  # whether STEP rows have one row of scales between them
    STEPPED: Any  # whether they change along K


def is_stepped(scale: Operand | None) -> bool:
    return scale is not None and as_matrix(scale).shape[1] != 1


def is_shared(scale: Operand | None, rows: int) -> bool:
    return scale is not None and as_matrix(scale).shape[0] != rows


def make_scales(scale: Operand | None, rows: int, slot: int) -> Scales | Const:
    if scale is None:
        return ABSENT
    row, step = as_matrix(scale).strides
    shared, stepped = is_shared(scale, rows), is_stepped(scale)
    is_vector = row == 1 and not (shared or stepped) and rows % 2 == 0  # then a thread loads its two columns at once
    return Scales(
        Pointer(slot, torch.float32, scale.aligned),
        Const(1) if is_vector else row,
        step,
        Int(rows, 2 if is_vector else 1),
        Const(shared),
        Const(stepped),
    )


@triton.jit
def load_scales(scales: Scales, first: tl.tensor, lines: tl.tensor, step: tl.tensor) -> tl.tensor:
    """For the rows `lines`, which begin at `first` and cross no multiple of STEP. It is one number if they share it."""
    base = scales.base + tl.cast(step, tl.int64) * scales.step
    if scales.SHARED:
        return tl.load(base + (first // STEP).to(tl.int64) * scales.row, mask=first < scales.rows)
    else:
        return tl.load(base + lines.to(tl.int64) * scales.row, mask=lines < scales.rows)


@triton.jit
def of_step(scales: Scales, first: tl.tensor, lines: tl.tensor, step: tl.tensor) -> tl.tensor:
    """What one step's products must be multiplied by. A 1 compiles to nothing."""
    if scales is False or not scales.STEPPED:
        return tl.cast(1.0, tl.float32)
    else:
        return load_scales(scales, first, lines, step)


@triton.jit
def of_sum(scales: Scales, first: tl.tensor, lines: tl.tensor) -> tl.tensor:
    """What the sum over all of K must be multiplied by."""
    if scales is False or scales.STEPPED:
        return tl.cast(1.0, tl.float32)
    else:
        return load_scales(scales, first, lines, 0)
