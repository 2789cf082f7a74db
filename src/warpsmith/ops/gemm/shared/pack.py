"""Copies an operand that a kernel cannot read as it lies into one that it can.

The copy moves each element once, where the product reads it once for every tile along the other operand.
So it costs a large product little, and buys it the full speed of TMA or of vector loads.
"""

import triton
import triton.language as tl

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops._layout.tiled import add_launch
from warpsmith.ops.gemm.problem import Matrix
from warpsmith.ops.gemm.shared.operands import extent, padded, strided
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.strided import Strided, addresses
from warpsmith.runtime.arguments import ALIGNMENT, Const, Int, Pointer
from warpsmith.runtime.plan import Plan


@triton.jit
def gemm_pack(
    source: Strided,
    target: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    index, tiles_down, tiles_across = tl.program_id(0), tl.cdiv(height, TILE_ROWS), tl.cdiv(width, TILE_COLS)
    batch = index // tiles_across // tiles_down
    rows = index // tiles_across % tiles_down * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    cols = index % tiles_across * TILE_COLS + tl.arange(0, TILE_COLS)[None, :]
    wait_for_previous_kernel(PDL)
    tile = tl.load(addresses(source, batch, rows, cols), mask=(rows < height) & (cols < width), other=0.0)
    # The mask ends at the pitch, a whole number of vectors, so the stores are 16 bytes wide.
    target += (batch.to(tl.int64) * height + rows) * pitch + cols
    tl.store(target, tile, mask=(rows < height) & (cols < pitch))


def pack(plan: Plan, matrix: Matrix, slot: int, note: str, dense: bool = False) -> tuple[Matrix, int]:
    """Adds the launch that makes a row-major copy of `matrix`. Returns the copy and its slot.

    Unless the copy is `dense`, its rows are aligned, and end in zeros up to its pitch.
    """
    copy = padded(matrix.dtype, matrix.distinct, matrix.rows, matrix.cols)
    copy = copy._replace(row=copy.cols) if dense else copy
    target = plan.allocate(matrix.distinct * copy.rows * copy.row * copy.dtype.itemsize)
    plan.copies.append(note)

    # Only distinct matrices are copied: the kernel counts through them with no broadcast between the axes.
    walk, axes, period = [], [], 1
    for original_period, size, stride in matrix.axes:
        walk.append((period, size, stride))
        axes.append((original_period, size, period * copy.rows * copy.row))
        period *= size
    copy_into(plan, matrix._replace(axes=tuple(walk)), slot, Pointer(target, matrix.dtype, True), copy.row)
    return copy._replace(axes=tuple(axes)), target


def copy_into(plan: Plan, matrix: Matrix, slot: int, target: Pointer, pitch: int) -> None:
    """Adds the launch that copies `matrix` to rows that are `pitch` apart."""
    if 0 in (matrix.rows, matrix.cols):
        return
    tile_cols = 16 if matrix.cols <= 32 else 256 if matrix.row_major and matrix.cols > 512 else 64
    tile_rows = 4096 // tile_cols
    vector = ALIGNMENT // target.dtype.itemsize
    arguments = (
        strided(matrix, slot),
        target,
        extent(matrix.rows, matrix.transposed()),
        extent(matrix.cols, matrix),
        Int(pitch, multiple_of=1 if pitch % vector else vector),
        Const(tile_rows),
        Const(tile_cols),
    )
    blocks = matrix.distinct * ceil_div(matrix.rows, tile_rows) * ceil_div(matrix.cols, tile_cols)
    add_launch(plan, gemm_pack, 4, (blocks, 1, 1), arguments)


def with_whole_vectors(plan: Plan, matrix: Matrix, slot: int, name: str, longest_pitch: int) -> tuple[Matrix, int]:
    """The operand, with K along its columns, or a copy of it whose rows or columns end in zeros."""
    if matrix.has_whole_vectors and max(matrix.row, matrix.col) <= longest_pitch:
        return matrix, slot
    note = f"{name}, to align it to 16 bytes"
    if matrix.row_major or matrix.row != 1:
        return pack(plan, matrix, slot, note)
    copy, slot = pack(plan, matrix.transposed(), slot, note)  # it stays column-major, so that reads coalesce
    return copy.transposed(), slot
