"""A float32 GEMM as three float16 matmuls, in Triton, with a verdict on each tile's accuracy.

    a * b = high_a * high_b + (high_a * low_b + low_a * high_b) * 2^-11, to about 2^-22

Tensor cores truncate as they add, so they accumulate the large term over one step only, and CUDA cores add the steps.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warpsmith.ops.gemm.fp32_split.halves import LOW, RUN
from warpsmith.ops.gemm.shared.epilogue import Epilogue, store_tile
from warpsmith.ops.gemm.shared.schedule import Schedule, locate
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.strided import Strided, addresses

BAND = tl.constexpr(64)  # rows of a tile that share a verdict


class Survey(NamedTuple):
    """A kernel argument: what `halves.py` found in the rows of one operand."""

    roots: Any
    floors: Any
    rows: Any


@triton.jit
def load_survey(survey: Survey, batch: tl.tensor, lines: tl.tensor) -> tl.tuple:
    """The roots and the floors of these rows."""
    inside = lines < survey.rows
    floors = tl.load(addresses(survey.floors, batch, lines, 0), mask=inside)
    roots = tl.load(addresses(survey.roots, batch, lines, 0), mask=inside)
    return roots, tl.where(inside, floors, -float("inf"))


@triton.jit
def unscale_and_check(
    acc: tl.tensor, small: tl.tensor, a: Survey, b: Survey, batch: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tuple:
    """Returns `acc` with the operands' scaling undone, and for each element, 1 if it is accurate and 0 if not.

    An element is accurate if the sum of its products' magnitudes reaches the floor: see `halves.py`. That sum is at
    least |acc|, and at least half of |small|, the accumulator of the cross terms. Among millions of elements, one of
    these two now and then cancels to nearly nothing, but hardly both.
    """
    a_roots, a_floors = load_survey(a, batch, rows)
    b_roots, b_floors = load_survey(b, batch, cols)
    is_accurate = (tl.abs(acc) / 2 + tl.abs(small) / 4 >= a_floors + b_floors).to(tl.int32)
    roots = a_roots * b_roots
    return acc * roots * roots, is_accurate


@triton.jit
def verdict_index(
    a: Survey, b: Survey, slab: tl.tensor, top: tl.tensor, left: tl.tensor, TILE_N: tl.constexpr
) -> tl.tensor:
    """The verdicts lie row by row, as the kernel that recomputes the inaccurate bands reads them."""
    down, across = (a.rows + BAND - 1) // BAND, (b.rows + TILE_N - 1) // TILE_N
    return (slab * down + top // BAND) * across + left // TILE_N


@triton.jit
def gemm_split(
    a: Strided,
    b: Strided,
    a_survey: Survey,
    b_survey: Survey,
    verdicts: tl.tensor,
    out: Strided,
    saved: Strided,
    alpha: tl.tensor,
    epilogue: Epilogue,
    schedule: Schedule,
    PDL: tl.constexpr,
) -> None:
    """`a` and `b` are halves, both with K along their columns."""
    work = locate(schedule, tl.program_id(0))
    rows = work.row + tl.arange(0, BAND)[:, None]
    cols = work.col + tl.arange(0, schedule.TILE_N)[None, :]
    depths = work.first_step * 2 * RUN + tl.arange(0, RUN)
    a_next = addresses(a, work.batch, rows, depths[None, :])
    b_next = addresses(b, work.batch, cols, depths[:, None])
    wait_for_previous_kernel(PDL)

    # Main loop.
    acc = tl.zeros((BAND, schedule.TILE_N), tl.float32)
    small = acc
    for _ in range(work.steps):
        a_high = tl.load(a_next, rows < a_survey.rows, 0.0)
        a_low = tl.load(a_next + RUN, rows < a_survey.rows, 0.0)
        b_high = tl.load(b_next, cols < b_survey.rows, 0.0)
        b_low = tl.load(b_next + RUN, cols < b_survey.rows, 0.0)
        small = tl.dot(a_high, b_low, small)
        small = tl.dot(a_low, b_high, small)
        acc = tl.fma(tl.dot(a_high, b_high), 1.0, acc)  # Triton would move a plain addition into the tensor cores
        a_next += 2 * RUN
        b_next += 2 * RUN

    # Epilogue.
    acc, is_accurate = unscale_and_check(acc + LOW * small, small, a_survey, b_survey, work.batch, rows, cols)
    is_accurate = tl.min(is_accurate)  # at once: one axis after the other crashes Triton 3.6 and 3.7 for sm_100
    tl.store(verdicts + verdict_index(a_survey, b_survey, work.slab, work.row, work.col, schedule.TILE_N), is_accurate)
    if is_accurate != 0:  # `c` may be `out`, and the recomputation must find it unchanged
        store_tile(alpha * acc, out, saved, epilogue, work.slab, rows, cols)
