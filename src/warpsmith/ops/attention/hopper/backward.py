"""Attention's backward pass on Hopper, in Gluon: all five matmuls in one kernel (https://arxiv.org/abs/2407.08608).

    S  = scale * Q K^T         recomputed, and from it P = exp(S - LSE)
    dV = P^T dO
    dP = dO V^T                and from it dS = P * (dP - D), where D = rowsum(dO * O)
    dQ = scale * dS K
    dK = scale * dS^T Q

`statistics.py` has prepared the LSE and D, which the code calls `delta`. A block owns 128 keys, 64 for each of two
consumer warpgroups, and their dK and dV stay in registers while the queries stream by. The kernel computes S^T and
dP^T, so that P^T and dS^T enter those two matmuls straight from registers. dQ needs the dS of all 128 keys, so the
warpgroups exchange theirs through shared memory, and each computes half. That is only this block's part of dQ: it is
added by atomics to the float32 `dq_acc`, which `attention_unpack` then scales and rounds. Blocks add in no fixed order,
unless `statistics.turns` makes them wait for each other.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from warpsmith.ops.attention.dropout import kept_scale
from warpsmith.ops.attention.heads import Heads, store_rows
from warpsmith.ops.attention.hopper.boxes import Tokens, allocate, load_box, matrix, store_box
from warpsmith.ops.attention.hopper.masks import Corner, Masks, allocate_bias, bias_bytes, drop, load_bias
from warpsmith.ops.attention.hopper.recompute import (
    DELTA,
    OFFSETS,
    SIDE,
    WORDS,
    Step,
    Tile,
    any_shift,
    as_row,
    load_numbers,
    plan_tile,
    shifted_scores,
    step_at,
    unhoisted,
)
from warpsmith.ops.attention.order import Order, locate
from warpsmith.ops.attention.scoring import Scoring, recompute_p
from warpsmith.ops.attention.statistics import ROWS as FLAGGED_ROWS
from warpsmith.ops.attention.statistics import Statistics, line_of
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.division import Divisor
from warpsmith.primitives.masking import Batch, query_blocks, sequence_at
from warpsmith.primitives.ring import Ring, barriers, claim, receive, release, wait_until_free
from warpsmith.primitives.wgmma import as_operand, round_pairs, zeros


class Tensors(NamedTuple):
    """A kernel argument. All are TMA descriptors."""

    q: Any
    k: Any
    v: Any
    do: Any
    numbers: Any  # a tuple: those of each query
    k_grad: Any
    v_grad: Any


class Pipeline(NamedTuple):
    k_tiles: Any  # these two have a buffer for each warpgroup
    v_tiles: Any
    kv_full: Any  # completes when they have landed
    q_tiles: Any  # these four have one for each stage of the ring
    do_tiles: Any
    numbers: Any
    bias: Any  # for each warpgroup
    ring: Any
    ds_tiles: Any  # two for each warpgroup, which it fills in turn
    exchanged: Any  # completes when both have stored their dS


@gluon.jit
def wait_for_turn(tile: Tile, statistics: Statistics, at: Step, ROWS: gl.constexpr) -> None:
    """For the same bits on every run, the tiles of keys add to a block of dQ in their own order.

    A tile waits only for the one before it, which the GPU started earlier, so none waits for a block that has no SM.
    All go from the last query to the first. So once a tile is a step behind its predecessor, it waits no more.
    """
    first, blocks = query_blocks(tile.seq, tile.start - 2 * SIDE, tile.start, ROWS)
    is_waiting = (at.corner.query >= first) & (at.corner.query < first + blocks * ROWS)
    while is_waiting:
        is_waiting = gl.atomic_add(statistics.turns + at.line // FLAGGED_ROWS, 0, sem="acquire") < tile.work.rank


@gluon.jit
def pass_turn(tile: Tile, statistics: Statistics, masks: Masks, step: gl.tensor, ROWS: gl.constexpr) -> None:
    """After both consumers have released the step's stage, and so have added their dQ.

    Invalid offsets can give two sequences the same word. It only ever rises, so even then no block waits for ever.
    """
    if step >= 0:
        line = step_at(tile, masks, statistics, step, 0, ROWS, True).line
        gl.atomic_max(statistics.turns + line // FLAGGED_ROWS, tile.work.rank + 1, sem="release")


@gluon.jit
def load(tensors: Tensors, pipeline: Pipeline, tile: Tile, statistics: Statistics, masks: Masks) -> None:
    """The producer. It loads K and V once, and then streams Q, dO and their statistics through the ring."""
    ROWS: gl.constexpr = pipeline.q_tiles.shape[-2]
    STAGES: gl.constexpr = pipeline.q_tiles.shape[0]
    work, seq, ring = tile.work, tile.seq, pipeline.ring
    kv_tokens = Tokens(work.batch, work.kv_head, seq.k_start, seq.keys)
    kv_full = pipeline.kv_full.index(0)
    mbarrier.expect(kv_full, 4 * tensors.k.block_type.nbytes)
    for i in gl.static_range(2):
        load_box(tensors.k, kv_tokens, tile.start + i * SIDE, 0, kv_full, pipeline.k_tiles.index(i))
        load_box(tensors.v, kv_tokens, tile.start + i * SIDE, 0, kv_full, pipeline.v_tiles.index(i))
    for step in range(tile.steps):
        at = step_at(tile, masks, statistics, step, 0, ROWS, True)
        batch, head, top, left = at.corner
        slot = claim(
            ring, step, 2 * (tensors.q.block_type.nbytes + bias_bytes(masks.bias)) + len(tensors.numbers) * ROWS * 4
        )
        q_tokens = Tokens(batch, head, seq.q_start, seq.queries)
        full = ring.full.index(slot)
        load_box(tensors.q, q_tokens, top, 0, full, pipeline.q_tiles.index(slot))
        load_box(tensors.do, q_tokens, top, 0, full, pipeline.do_tiles.index(slot))
        load_numbers(tensors.numbers, at.line, full, pipeline.numbers, slot)
        for i in gl.static_range(2):
            load_bias(masks, Corner(batch, head, top, left + i * SIDE), full, pipeline.bias, 2 * slot + i)
        if statistics.turns is not False:
            pass_turn(tile, statistics, masks, step - STAGES, ROWS)
            wait_for_turn(tile, statistics, at, ROWS)
            mbarrier.arrive(full)
    if statistics.turns is not False:
        for step in range(tile.steps, tile.steps + STAGES):
            wait_until_free(ring, step)
            pass_turn(tile, statistics, masks, step - STAGES, ROWS)


@gluon.jit
def sync_consumers(pipeline: Pipeline, step: gl.tensor) -> None:
    mbarrier.arrive(pipeline.exchanged.index(0))
    mbarrier.wait(pipeline.exchanged.index(0), step & 1)


@gluon.jit
def issue_dq(pipeline: Pipeline, step: gl.tensor, RANK: gl.constexpr) -> gl.base_value:
    """Starts this warpgroup's half of dS K: half of the channels, or if there are only 64, half of the queries."""
    dq = zeros(SIDE, SIDE)
    for i in gl.static_range(2):
        ds = pipeline.ds_tiles.index(2 * (step & 1) + i).permute((1, 0))
        k = matrix(pipeline.k_tiles.index(unhoisted(i, step)))
        if k.shape[1] > SIDE:
            k = k.slice(RANK * SIDE, SIDE, dim=1)
        else:
            ds = ds.slice(RANK * SIDE, SIDE)
        dq = hopper.warpgroup_mma(ds, k, dq, use_acc=i > 0, is_async=True)
    return dq


@gluon.jit
def atomic_add_dq(dq_acc: gl.tensor, dq: gl.tensor) -> None:
    """Adds in register order, so that a warp's atomic covers whole cache lines. `attention_unpack` undoes that."""
    LINES: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    flat = gl.reshape(gl.permute(gl.reshape(dq, [4, 2, 8, 8, 4, 2]), (3, 0, 2, 4, 1, 5)), [SIDE * SIDE])
    flat = gl.convert_layout(flat, LINES, assert_trivial=True)
    gl.atomic_add(dq_acc + gl.arange(0, SIDE * SIDE, LINES), flat, sem="relaxed")


@gluon.jit
def compute_grads(
    tensors: Tensors,
    pipeline: Pipeline,
    tile: Tile,
    statistics: Statistics,
    dq_acc: gl.tensor,
    scoring: Scoring,
    masks: Masks,
    RANK: gl.constexpr,
) -> None:
    """A consumer. S, P, dP and dS have a row for each key. A name in `_async` is a wgmma that is still in flight."""
    # Prologue.
    ROWS: gl.constexpr = pipeline.q_tiles.shape[-2]
    WIDTH: gl.constexpr = pipeline.q_tiles.shape[-1]
    dk = zeros(SIDE, WIDTH)
    dv = zeros(SIDE, WIDTH)
    like_scores = zeros(SIDE, ROWS)  # gives only the shape and the layout
    is_shifted = any_shift(tile, statistics, True)
    mbarrier.wait(pipeline.kv_full.index(0), 0)

    # Main loop.
    for step in range(tile.steps):
        # This comes before the wgmmas, where Triton 3.9 has the registers for it.
        at = step_at(tile, masks, statistics, step, RANK, ROWS, True)

        # S^T = K Q^T and dP^T = V dO^T.
        slot = receive(pipeline.ring, step)
        k = matrix(pipeline.k_tiles.index(unhoisted(RANK, step)))
        v = matrix(pipeline.v_tiles.index(unhoisted(RANK, step)))
        q = matrix(pipeline.q_tiles.index(slot))
        do = matrix(pipeline.do_tiles.index(slot))
        qk_async = hopper.warpgroup_mma(k, q.permute((1, 0)), like_scores, use_acc=False, is_async=True)
        dp_async = hopper.warpgroup_mma(v, do.permute((1, 0)), like_scores, use_acc=False, is_async=True)

        # P = exp(S - LSE) while dP is in flight, and then dS = P * (dP - D).
        qk = hopper.warpgroup_mma_wait(1, deps=[qk_async])
        scores, dcap = shifted_scores(
            qk, tile, at, is_shifted, statistics, scoring, masks, pipeline.bias, 2 * slot + RANK, True
        )
        p = recompute_p(scores, as_row(pipeline.numbers, OFFSETS, slot, qk), scoring)
        dp = hopper.warpgroup_mma_wait(0, deps=[dp_async])
        kept = p
        if scoring.dropout is not False:
            words = as_row(pipeline.numbers, WORDS, slot, qk)
            kept = round_pairs(drop(p, scoring.dropout, words, at.corner.key, True), q.dtype)
            dp = drop(dp, scoring.dropout, words, at.corner.key, True) * kept_scale(scoring.dropout)
        ds = (p * (dp - as_row(pipeline.numbers, DELTA, slot, qk)) * dcap).to(q.dtype)

        # dV += P^T dO, dQ += dS K and dK += dS^T Q. dK comes last, so that it runs under dQ's atomics.
        p_operand = as_operand(kept, dv, q.dtype)
        ds_operand = as_operand(ds, dk, q.dtype)
        pipeline.ds_tiles.index(2 * (step & 1) + RANK).store(ds)
        dv_async = hopper.warpgroup_mma(p_operand, do, dv, is_async=True)
        hopper.fence_async_shared()  # wgmma reads dS, and TMA refills the statistics, through the async proxy
        sync_consumers(pipeline, step)  # which also says that the other is done with the previous step's dS
        dq_async = issue_dq(pipeline, step, RANK)
        dk_async = hopper.warpgroup_mma(ds_operand, q, dk, is_async=True)
        dq, dv, p_operand = hopper.warpgroup_mma_wait(1, deps=[dq_async, dv_async, p_operand])
        atomic_add_dq(dq_acc + at.line.to(gl.int64) * WIDTH + RANK * SIDE * SIDE, dq)
        dk, ds_operand = hopper.warpgroup_mma_wait(0, deps=[dk_async, ds_operand])
        release(pipeline.ring, step)

    # Epilogue: dV and dK go out through the buffers that held V and K.
    kv_tokens = Tokens(tile.work.batch, tile.work.head, tile.seq.k_start, tile.seq.keys)
    left = tile.start + RANK * SIDE
    store_box(tensors.v_grad, kv_tokens, left, 0, dv * kept_scale(scoring.dropout), pipeline.v_tiles.index(RANK))
    sync_consumers(pipeline, tile.steps)  # the other has stopped reading our keys
    store_box(tensors.k_grad, kv_tokens, left, 0, dk * scoring.scale, pipeline.k_tiles.index(RANK))
    tma.store_wait(0)  # shared memory must outlive the stores that read it


@gluon.jit
def attention_hopper_backward(
    tensors: Tensors,
    statistics: Statistics,
    dq_acc: gl.tensor,
    batch: Batch,
    order: Order,
    members: Divisor,
    scoring: Scoring,
    masks: Masks,
    STAGES: gl.constexpr,
) -> None:
    """`order` is over the heads of dK and dV, each of which sums over `members` heads of the queries."""
    ROWS: gl.constexpr = tensors.q.block_shape[-2]
    DS_LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([SIDE, ROWS], tensors.q.dtype)
    pipeline = Pipeline(
        allocate(tensors.k, 2),
        allocate(tensors.v, 2),
        barriers(1, 1),
        allocate(tensors.q, STAGES),
        allocate(tensors.do, STAGES),
        [allocate(one, STAGES) for one in tensors.numbers],
        allocate_bias(masks, 2 * STAGES),
        Ring(barriers(STAGES, 1 if statistics.turns is False else 2), barriers(STAGES, 2)),
        gl.allocate_shared_memory(tensors.q.dtype, [4, SIDE, ROWS], DS_LAYOUT),
        barriers(1, 2),
    )
    wait_for_previous_kernel(True)
    tile = plan_tile(order, batch, masks, members, 2 * SIDE, ROWS, True)
    gl.warp_specialize(
        [
            (compute_grads, (tensors, pipeline, tile, statistics, dq_acc, scoring, masks, 0)),
            (compute_grads, (tensors, pipeline, tile, statistics, dq_acc, scoring, masks, 1)),
            (load, (tensors, pipeline, tile, statistics, masks)),
        ],
        [4, 1],
        [240, 24],
    )


@triton.jit
def attention_unpack(
    dq_acc: tl.tensor,
    q_grad: Heads,
    statistics: Statistics,
    batch: Batch,
    order: Order,
    scale: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """Scales and rounds the dQ of SIDE queries. It goes backwards, so that it begins with what is still in L2."""
    work = locate(order, order.count - 1 - tl.program_id(0))
    wait_for_previous_kernel(PDL)
    seq = sequence_at(batch, work.batch)
    top = work.rank * SIDE
    if top < seq.queries:
        line = line_of(statistics, work.batch, work.head, seq.q_start) + top
        flat = tl.load(dq_acc + line * q_grad.PADDED + tl.arange(0, SIDE * q_grad.PADDED)) * scale
        fragments = tl.reshape(flat.to(q_grad.base.dtype.element_ty), (q_grad.PADDED // 8, 4, 8, 4, 2, 2))
        dq = tl.reshape(tl.permute(fragments, (1, 4, 2, 0, 3, 5)), (SIDE, q_grad.PADDED))
        rows = top + tl.arange(0, SIDE)[:, None]
        store_rows(q_grad, work.batch, work.head, seq.q_start + rows, rows < seq.queries, dq)
