"""Deterministic split-K: each slice of K writes float32 partial sums, and a second kernel adds them in order.

Atomics would add in a different order on every run. A counter that elects the last block to finish would
need zeroed memory, which is a launch too; and this one overlaps the first kernel's end where the GPU can.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops._layout.tiled import add_launch
from warpsmith.ops.gemm.problem import ALPHA, OUT, SAVED, GemmProblem
from warpsmith.ops.gemm.shared.config import Config
from warpsmith.ops.gemm.shared.epilogue import Epilogue, make_epilogue, store_tile
from warpsmith.ops.gemm.shared.operands import padded, strided
from warpsmith.ops.gemm.shared.schedule import Schedule, make_schedule
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.strided import Strided
from warpsmith.runtime.arguments import Const, Int, Pointer, Scalar
from warpsmith.runtime.plan import Plan


@triton.jit
def gemm_sum_slices(
    partials: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    slices: tl.tensor,
    first_row: tl.tensor,
    out: Strided,
    saved: Strided,
    epilogue: Epilogue,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    AT_ONCE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    height = epilogue.m - first_row
    index, tiles_m, tiles_n = tl.program_id(0), tl.cdiv(height, TILE_M), tl.cdiv(epilogue.n, TILE_N)
    batch = index // tiles_n // tiles_m
    rows = index // tiles_n % tiles_m * TILE_M + tl.arange(0, TILE_M)[:, None]
    cols = index % tiles_n * TILE_N + tl.arange(0, TILE_N)[None, :]
    inside = (rows < height) & (cols < width)
    slab = height * pitch
    partials += batch * slices * slab + rows * pitch + cols
    wait_for_previous_kernel(PDL)

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for first in range(0, slices, AT_ONCE):
        for i in tl.static_range(AT_ONCE):  # unrolled, so that these loads are in flight together
            total += tl.load(partials + (first + i) * slab, mask=inside & (first + i < slices), other=0.0)
    store_tile(total, out, saved, epilogue, batch, first_row + rows, cols)


class Units(NamedTuple):
    """The work of a kernel that multiplies, and what it writes: the result, or partial sums."""

    schedule: Schedule
    product: GemmProblem
    slot: int

    def through_pointers(self) -> tuple[Any, ...]:
        """The arguments `out`, `saved`, `alpha`, `epilogue` and `schedule` of a kernel that ends in `store_tile`."""
        out = self.product.out
        saved = strided(out, SAVED) if self.product.saves else None
        return strided(out, self.slot), saved, Scalar(ALPHA), make_epilogue(self.product, out), self.schedule


@contextlib.contextmanager
def in_units(plan: Plan, problem: GemmProblem, config: Config) -> Iterator[Units]:
    """The launches that multiply go in this block. If K is split, the sum over its slices follows them."""
    schedule, slices = make_schedule(problem, config)
    if slices == 1:
        yield Units(schedule, problem, OUT)
    else:
        product, slot = partial_sums(plan, problem, slices)
        yield Units(schedule, product, slot)
        sum_slices(plan, problem, slices, slot, product.out.row)


def partial_sums(plan: Plan, problem: GemmProblem, slices: int) -> tuple[GemmProblem, int]:
    """The problem that the first kernel solves, which has no epilogue, and the slot that it writes."""
    sums = padded(torch.float32, problem.batch * slices, problem.m, problem.n)
    sums = sums._replace(cols=sums.row)  # the padding is ours to write, so whole vectors can be stored
    slot = plan.allocate(sums.nbytes)
    return problem._replace(n=sums.cols, out=sums, bias=None, c=None, activation=None, saves=False), slot


def sum_slices(plan: Plan, problem: GemmProblem, slices: int, slot: int, pitch: int, first_row: int = 0) -> None:
    """Adds the launch that sums what `partial_sums` laid out, and applies the epilogue, from `first_row` on."""
    tile_m, tile_n = (32, 16) if problem.n <= 32 else (1, 512) if problem.m < 4 else (4, 128)
    arguments = (
        Pointer(slot, torch.float32, aligned=True),
        Int(problem.n + -problem.n % 4, multiple_of=4),  # whole vectors, all of which were written
        Int(pitch, multiple_of=4, wide=True),
        slices,
        first_row,
        strided(problem.out, OUT),
        strided(problem.out, SAVED) if problem.saves else None,
        make_epilogue(problem, problem.out),
        Const(tile_m),
        Const(tile_n),
        Const(8 if slices <= 8 else 32),
    )
    blocks = problem.batch * ceil_div(problem.m - first_row, tile_m) * ceil_div(problem.n, tile_n)
    add_launch(plan, gemm_sum_slices, 4, (blocks, 1, 1), arguments)
