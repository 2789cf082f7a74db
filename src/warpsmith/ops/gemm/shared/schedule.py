"""Cuts a GEMM into units of work, each one output tile over one slice of K, and numbers them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops.gemm.problem import GemmProblem
from warpsmith.ops.gemm.shared.config import Config
from warpsmith.primitives.division import divide, divisor
from warpsmith.primitives.tile_order import make_tile_order, tile_at
from warpsmith.runtime.arguments import WIDE, Const


class Schedule(NamedTuple):
    """A kernel argument."""

    TILE_M: Any
    TILE_N: Any
    TILE_K: Any
    count: Any  # units of work
    order: Any
    steps: Any  # tiles along K
    slices: Any  # a Divisor, or None if K is whole
    slice_steps: Any
    WIDE: Any  # whether rows, columns and depths need 64 bits


class Work(NamedTuple):
    batch: Any
    slab: Any  # which matrix of the output it writes: `batch`, unless K is split
    row: Any
    col: Any
    first_step: Any
    steps: Any


def make_schedule(problem: GemmProblem, config: Config) -> tuple[Schedule, int]:
    """The schedule, and how many slices of K it has. No slice is empty."""
    tiles_m, tiles_n = ceil_div(problem.m, config.tile_m), ceil_div(problem.n, config.tile_n)
    steps = ceil_div(problem.k, config.tile_k) or 1  # an empty K is one step, all of it masked
    slice_steps = ceil_div(steps, config.split_k)
    slices = ceil_div(steps, slice_steps)
    count = problem.batch * slices * tiles_m * tiles_n
    schedule = Schedule(
        Const(config.tile_m),
        Const(config.tile_n),
        Const(config.tile_k),
        count,
        make_tile_order(tiles_m, tiles_n, config.band, config.order == "m"),
        steps,
        divisor(slices) if slices > 1 else None,
        slice_steps,
        Const(max(problem.m, problem.n, problem.k) >= WIDE),
    )
    return schedule, slices


@triton.jit
def locate(schedule: Schedule, index: tl.tensor) -> Work:
    slab, row, col = tile_at(schedule.order, index)
    batch, first_step, steps = slab, 0, schedule.steps
    if schedule.slices is not None:
        batch, which = divide(slab, schedule.slices)
        first_step = which * schedule.slice_steps
        steps = tl.minimum(schedule.slice_steps, steps - first_step)
    tl.assume(steps > 0)  # a path around the loop would make ptxas serialise every wgmma in it
    INDEX: tl.constexpr = tl.int64 if schedule.WIDE else tl.int32
    row, col = row.to(INDEX) * schedule.TILE_M, col.to(INDEX) * schedule.TILE_N
    return Work(batch, slab, row, col, tl.cast(first_step, INDEX), steps.to(INDEX))
