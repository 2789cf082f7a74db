"""The grouped GEMM and its weights' gradient on Hopper, in Gluon: the dense GEMM's pipeline, on work that it finds."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warpsmith.ops.gemm.variants.kernel import (
    CONSUMER_REGISTERS,
    PRODUCER_REGISTERS,
    ROWS,
    Feed,
    Pipeline,
    mainloop_dense,
    make_pipeline,
)
from warpsmith.ops.grouped.groups import first_group, reach, seek, tile_of
from warpsmith.primitives.activations import activate
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.ring import claim, receive, release
from warpsmith.primitives.strided import Strided, addresses
from warpsmith.primitives.tile_order import TileOrder, tile_at
from warpsmith.primitives.tiles import load_tile
from warpsmith.primitives.wgmma import indices, subtiles_of
from warpsmith.runtime.triton.gluon_compat import barrier, tma_load

STEP = gl.constexpr(64)  # along the dimension that is summed: 128 bytes
SUBTILE = gl.constexpr(64)


class Job(NamedTuple):
    """A kernel argument."""

    m_operand: Any  # Tiles
    n_operand: Any  # a tuple of Tiles. If there are two, they are the gates and the values of a SwiGLU
    out: Any  # Strided
    groups: Any
    n: Any
    k: Any


@gluon.jit
def store(acc: gl.tensor, out: Strided, slab: gl.tensor, corner: gl.tuple, limits: gl.tuple) -> None:
    """Through pointers, since TMA cannot stop at the end of a group. Each row of a subtile is a whole 128-byte line."""
    subtiles = subtiles_of(acc.to(out.base.dtype.element_ty), SUBTILE)
    for i in gl.static_range(len(subtiles)):
        subtile = gl.convert_layout(subtiles[i], gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
        rows, cols = indices(subtile, corner[0], corner[1] + i * SUBTILE)
        gl.store(addresses(out, slab, rows, cols), subtile, mask=(rows < limits[0]) & (cols < limits[1]))


@gluon.jit
def steps_of(job: Job, group: gl.tensor) -> gl.tensor:
    """The rows after the last group take one step, whose result is thrown away."""
    steps = gl.where(group < job.groups.number, gl.cdiv(job.k, STEP), 1)
    gl.assume(steps > 0)  # a path around the loop would make ptxas serialise every wgmma in it
    return steps


@gluon.jit
def load(job: Job, pipeline: Pipeline) -> None:
    """A tile's last rows may be those of the next group. They are multiplied too, and not stored."""
    m_stages, n_stages, ring = pipeline
    TILE_N: gl.constexpr = job.n_operand[0].ROWS
    step = 0
    unit = gl.program_id(0)
    cursor = seek(job.groups, first_group(job.groups), unit)
    while cursor.group <= job.groups.number:
        top, part = tile_of(job.groups, cursor, unit)
        for k in range(steps_of(job, cursor.group)):
            slot = claim(ring, step, (job.m_operand.ROWS + len(job.n_operand) * TILE_N) * STEP * 2)
            landed = ring.full.index(slot)
            load_tile(job.m_operand, 0, top, k * STEP, landed, m_stages.index(slot))
            for i in gl.static_range(len(job.n_operand)):
                left = i * job.n + part * TILE_N
                load_tile(job.n_operand[i], cursor.group, left, k * STEP, landed, n_stages[i].index(slot))
            step += 1
        unit += gl.num_programs(0)
        cursor = seek(job.groups, cursor, unit)


@gluon.jit
def multiply(job: Job, pipeline: Pipeline, FIRST_ROW: gl.constexpr) -> None:
    step = 0
    unit = gl.program_id(0)
    cursor = seek(job.groups, first_group(job.groups), unit)
    while cursor.group <= job.groups.number:
        top, part = tile_of(job.groups, cursor, unit)
        steps = steps_of(job, cursor.group)
        if top + FIRST_ROW < cursor.end:
            accs = mainloop_dense(Feed(job.m_operand, job.n_operand, pipeline, step, unit), steps, FIRST_ROW)
            acc = accs[0] if len(accs) == 1 else activate(accs[0], "silu") * accs[1]
            acc = gl.where(cursor.group < job.groups.number, acc, 0.0)
            store(acc, job.out, 0, (top + FIRST_ROW, part * job.n_operand[0].ROWS), (cursor.end, job.n))
        else:  # the group ends in the other warpgroup's rows, and that one has the tensor cores to itself
            for k in range(steps):
                receive(pipeline.ring, step + k)
                barrier()  # or a slow warp could miss a whole lap of the ring
                release(pipeline.ring, step + k)
        step += steps
        unit += gl.num_programs(0)
        cursor = seek(job.groups, cursor, unit)


@gluon.jit
def gemm_grouped_hopper(job: Job, STAGES: gl.constexpr) -> None:
    pipeline = make_pipeline(job.m_operand, job.n_operand, STAGES)
    wait_for_previous_kernel(True)
    gl.warp_specialize(
        [(multiply, (job, pipeline, 0)), (multiply, (job, pipeline, ROWS)), (load, (job, pipeline))],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


@gluon.jit
def locate(job: Job, order: TileOrder, unit: gl.tensor) -> gl.tuple:
    """For the weights' gradient: the group, and the corner of a tile of its K x N matrix."""
    group, row, col = tile_at(order, unit)
    return group, row * job.m_operand.ROWS, col * job.n_operand[0].ROWS


@gluon.jit
def load_rows(job: Job, pipeline: Pipeline, order: TileOrder, units: gl.tensor) -> None:
    """Here a group's rows are summed, so none of the next group's may come in, and TMA cannot stop at a group's end.

    So each descriptor has a window of STEP rows at every row. A box that begins before its window gets zeros for what
    lies outside, and then only as many rows as it still reaches. Both operands move alike, so the result is the same.
    """
    m_stages, n_stages, ring = pipeline
    step = 0
    cursor = first_group(job.groups)
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        group, top, left = locate(job, order, unit)
        cursor = reach(job.groups, cursor, group)
        for first in range(cursor.start, gl.maximum(cursor.end, cursor.start + 1), STEP):
            slot = claim(ring, step, (job.m_operand.ROWS + job.n_operand[0].ROWS) * STEP * 2)
            landed = ring.full.index(slot)
            before = gl.minimum(cursor.end - first - STEP, 0)
            tma_load(job.m_operand.descriptor, (first, before, top), landed, m_stages.index(slot))
            tma_load(job.n_operand[0].descriptor, (first, before, left), landed, n_stages[0].index(slot))
            step += 1


@gluon.jit
def multiply_rows(job: Job, pipeline: Pipeline, order: TileOrder, units: gl.tensor, FIRST_ROW: gl.constexpr) -> None:
    step = 0
    cursor = first_group(job.groups)
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        group, top, left = locate(job, order, unit)
        cursor = reach(job.groups, cursor, group)
        steps = gl.maximum(gl.cdiv(cursor.end - cursor.start, STEP), 1)  # an empty group is one step of zeros
        gl.assume(steps > 0)
        accs = mainloop_dense(Feed(job.m_operand, job.n_operand, pipeline, step, unit), steps, FIRST_ROW)
        store(accs[0], job.out, group, (top + FIRST_ROW, left), (job.k, job.n))
        step += steps


@gluon.jit
def gemm_grouped_weights_hopper(job: Job, order: TileOrder, units: gl.tensor, STAGES: gl.constexpr) -> None:
    """The M operand is `a`, and the N operand is the gradient, both transposed."""
    pipeline = make_pipeline(job.m_operand, job.n_operand, STAGES)
    wait_for_previous_kernel(True)
    gl.warp_specialize(
        [
            (multiply_rows, (job, pipeline, order, units, 0)),
            (multiply_rows, (job, pipeline, order, units, ROWS)),
            (load_rows, (job, pipeline, order, units)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
