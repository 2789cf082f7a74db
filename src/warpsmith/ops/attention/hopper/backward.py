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
from warpsmith.ops.attention.hopper.boxes import Tokens, allocate, store_box
from warpsmith.ops.attention.hopper.masks import Corner, Masks, allocate_bias, bias_bytes, drop, load_bias
from warpsmith.ops.attention.hopper.parts import (
    accumulators,
    allocate_parts,
    bytes_of,
    finish,
    issue_over_channels,
    issue_over_tokens,
    load_parts,
    matrices,
)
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
    """A kernel argument. All are tuples of `parts.Part` but `numbers`."""

    q: Any
    k: Any
    v: Any
    do: Any
    numbers: Any  # a tuple of TMA descriptors: those of each query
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
    ROWS: gl.constexpr = pipeline.q_tiles[0].shape[-2]
    STAGES: gl.constexpr = pipeline.q_tiles[0].shape[0]
    work, seq, ring = tile.work, tile.seq, pipeline.ring
    kv_tokens = Tokens(work.batch, work.kv_head, seq.k_start, seq.keys)
    kv_full = pipeline.kv_full.index(0)
    mbarrier.expect(kv_full, 4 * bytes_of(tensors.k))
    for i in gl.static_range(2):
        load_parts(tensors.k, kv_tokens, tile.start + i * SIDE, kv_full, pipeline.k_tiles, i)
        load_parts(tensors.v, kv_tokens, tile.start + i * SIDE, kv_full, pipeline.v_tiles, i)
    for step in range(tile.steps):
        at = step_at(tile, masks, statistics, step, 0, ROWS, True)
        batch, head, top, left = at.corner
        slot = claim(ring, step, 2 * (bytes_of(tensors.q) + bias_bytes(masks.bias)) + len(tensors.numbers) * ROWS * 4)
        q_tokens = Tokens(batch, head, seq.q_start, seq.queries)
        full = ring.full.index(slot)
        load_parts(tensors.q, q_tokens, top, full, pipeline.q_tiles, slot)
        load_parts(tensors.do, q_tokens, top, full, pipeline.do_tiles, slot)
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
    """Starts this warpgroup's share of dS K: its part or half of the channels, or of only 64, half of the queries."""
    PARTS: gl.constexpr = len(pipeline.k_tiles)
    dq = zeros(SIDE, pipeline.k_tiles[RANK].shape[-1] if PARTS == 2 else SIDE)
    for i in gl.static_range(2):
        ds = pipeline.ds_tiles.index(2 * (step & 1) + i).permute((1, 0))
        k = matrices(pipeline.k_tiles, unhoisted(i, step))[RANK % PARTS]
        if k.shape[1] > SIDE:
            k = k.slice(RANK * SIDE, SIDE, dim=1)
        elif PARTS == 1:
            ds = ds.slice(RANK * SIDE, SIDE)
        dq = hopper.warpgroup_mma(ds, k, dq, use_acc=i > 0, is_async=True)
    return dq


@gluon.jit
def atomic_add_dq(dq_acc: gl.tensor, dq: gl.tensor) -> None:
    """Adds in register order, so that a warp's atomic covers whole cache lines. `attention_unpack` undoes that."""
    LINES: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    COLS: gl.constexpr = dq.shape[1]
    flat = gl.reshape(gl.permute(gl.reshape(dq, [4, 2, 8, COLS // 8, 4, 2]), (3, 0, 2, 4, 1, 5)), [SIDE * COLS])
    flat = gl.convert_layout(flat, LINES, assert_trivial=True)
    gl.atomic_add(dq_acc + gl.arange(0, SIDE * COLS, LINES), flat, sem="relaxed")


@gluon.jit
def store_parts(
    parts: gl.tuple,
    tokens: Tokens,
    row: gl.tensor,
    accs: gl.tuple,
    factor: gl.tensor,
    buffers: gl.tuple,
    RANK: gl.constexpr,
) -> None:
    for i in gl.static_range(len(parts)):
        store_box(parts[i].descriptor, tokens, row, parts[i].channel, accs[i] * factor, buffers[i].index(RANK))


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
    ROWS: gl.constexpr = pipeline.q_tiles[0].shape[-2]
    DTYPE: gl.constexpr = pipeline.q_tiles[0].dtype
    PARTS: gl.constexpr = len(pipeline.q_tiles)
    DQ_WIDTH: gl.constexpr = 2 * SIDE * SIDE // ROWS  # of `dq_acc`
    dk = accumulators(pipeline.k_tiles, SIDE)
    dv = accumulators(pipeline.v_tiles, SIDE)
    is_shifted = any_shift(tile, statistics, True)
    mbarrier.wait(pipeline.kv_full.index(0), 0)

    # Main loop.
    for step in range(tile.steps):
        # This comes before the wgmmas, where Triton 3.9 has the registers for it.
        at = step_at(tile, masks, statistics, step, RANK, ROWS, True)

        # S^T = K Q^T and dP^T = V dO^T.
        slot = receive(pipeline.ring, step)
        k = matrices(pipeline.k_tiles, unhoisted(RANK, step))
        v = matrices(pipeline.v_tiles, unhoisted(RANK, step))
        q = matrices(pipeline.q_tiles, slot)
        do = matrices(pipeline.do_tiles, slot)
        qk_async = issue_over_channels(k, q)
        dp_async = issue_over_channels(v, do)

        # P = exp(S - LSE) while dP is in flight, and then dS = P * (dP - D).
        qk = hopper.warpgroup_mma_wait(PARTS, deps=[qk_async])
        scores, dcap = shifted_scores(
            qk, tile, at, is_shifted, statistics, scoring, masks, pipeline.bias, 2 * slot + RANK, True
        )
        p = recompute_p(scores, as_row(pipeline.numbers, OFFSETS, slot, qk), scoring)
        dp = hopper.warpgroup_mma_wait(0, deps=[dp_async])
        kept = p
        if scoring.dropout is not False:
            words = as_row(pipeline.numbers, WORDS, slot, qk)
            kept = round_pairs(drop(p, scoring.dropout, words, at.corner.key, True), DTYPE)
            dp = drop(dp, scoring.dropout, words, at.corner.key, True) * kept_scale(scoring.dropout)
        ds = (p * (dp - as_row(pipeline.numbers, DELTA, slot, qk)) * dcap).to(DTYPE)

        # dV += P^T dO, dQ += dS K and dK += dS^T Q. dK comes last, so that it runs under dQ's atomics.
        p_operands = [as_operand(kept, acc, DTYPE) for acc in dv]
        ds_operands = [as_operand(ds, acc, DTYPE) for acc in dk]
        pipeline.ds_tiles.index(2 * (step & 1) + RANK).store(ds)
        dv_async = issue_over_tokens(p_operands, do, dv)
        hopper.fence_async_shared()  # wgmma reads dS, and TMA refills the statistics, through the async proxy
        sync_consumers(pipeline, step)  # which also says that the other is done with the previous step's dS
        dq_async = issue_dq(pipeline, step, RANK)
        dk_async = issue_over_tokens(ds_operands, q, dk)
        done = hopper.warpgroup_mma_wait(PARTS, deps=dv_async + (dq_async, p_operands[0]))
        dv = done[:PARTS]
        atomic_add_dq(dq_acc + at.line.to(gl.int64) * DQ_WIDTH + RANK * SIDE * SIDE, done[PARTS])
        dk = finish(dk_async, ds_operands)
        release(pipeline.ring, step)

    # Epilogue: dV and dK go out through the buffers that held V and K.
    kv_tokens = Tokens(tile.work.batch, tile.work.head, tile.seq.k_start, tile.seq.keys)
    left = tile.start + RANK * SIDE
    store_parts(tensors.v_grad, kv_tokens, left, dv, kept_scale(scoring.dropout), pipeline.v_tiles, RANK)
    sync_consumers(pipeline, tile.steps)  # the other has stopped reading our keys
    store_parts(tensors.k_grad, kv_tokens, left, dk, scoring.scale, pipeline.k_tiles, RANK)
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
    ROWS: gl.constexpr = tensors.q[0].descriptor.block_shape[-2]
    DTYPE: gl.constexpr = tensors.q[0].descriptor.dtype
    DS_LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([SIDE, ROWS], DTYPE)
    pipeline = Pipeline(
        allocate_parts(tensors.k, 2),
        allocate_parts(tensors.v, 2),
        barriers(1, 1),
        allocate_parts(tensors.q, STAGES),
        allocate_parts(tensors.do, STAGES),
        [allocate(one, STAGES) for one in tensors.numbers],
        allocate_bias(masks, 2 * STAGES),
        Ring(barriers(STAGES, 1 if statistics.turns is False else 2), barriers(STAGES, 2)),
        gl.allocate_shared_memory(DTYPE, [4, SIDE, ROWS], DS_LAYOUT),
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
