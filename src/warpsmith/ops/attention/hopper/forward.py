"""Attention's forward pass on Hopper, in Gluon: persistent and warp-specialised.

    S = scale * Q K^T        P = softmax(S)        O = P V

The producer warp, `load`, picks the block's tiles and keeps rings of Q, K and V full by TMA. Two or three consumer
warpgroups, `attend`, own 64 queries of a tile each. A softmax takes about as long as its two matmuls, on other units,
so the aim is to overlap them, in the two ways of FlashAttention-3 (https://arxiv.org/abs/2407.08608):

- Within a warpgroup, the next block's Q K^T is issued together with this block's P V, which may run under the softmax.
  ptxas waits for it first, and holding that wait back is no faster.
- With TURNS the warpgroups play ping-pong: while one does its softmax, another has the tensor cores.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from warpsmith.ops.attention.dropout import kept_scale
from warpsmith.ops.attention.hopper.boxes import Tokens, store_box
from warpsmith.ops.attention.hopper.masks import (
    Corner,
    Masks,
    add_bias,
    allocate_bias,
    bias_bytes,
    drop,
    hide,
    load_bias,
    load_bits,
)
from warpsmith.ops.attention.hopper.parts import (
    Part,
    accumulators,
    allocate_parts,
    bytes_of,
    finish,
    issue_over_channels,
    issue_over_tokens,
    load_parts,
    matrices,
    operands,
)
from warpsmith.ops.attention.order import Order, locate
from warpsmith.ops.attention.scoring import Scoring, pending_scale, scores_of
from warpsmith.ops.attention.statistics import join_sink, line_of, store_softmax
from warpsmith.ops.attention.summary import visit, visits_of
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.masking import Batch, sequence_at
from warpsmith.primitives.online_softmax import normalise, settle, softmax_step
from warpsmith.primitives.ring import barriers, claim, make_ring, receive, release, wait_until_free
from warpsmith.primitives.softmax import LOWEST
from warpsmith.primitives.wgmma import indices, subtiles_of, zeros
from warpsmith.runtime.triton.gluon_compat import barrier

ROWS = gl.constexpr(64)  # queries of a warpgroup: the M of one wgmma


class Tensors(NamedTuple):
    """A kernel argument. All are tuples of `parts.Part` but `softmax`, which is a `statistics.Softmax`."""

    q: Any
    k: Any
    v: Any
    out: Any
    softmax: Any


class Pipeline(NamedTuple):
    q_tiles: Any  # each stage has a buffer for each warpgroup
    indices: Any  # for each stage of Q, the index of the tile that it belongs to
    q_ring: Any
    k_tiles: Any
    bias: Any  # it comes with the keys, and each stage has a buffer for each warpgroup
    k_ring: Any
    v_tiles: Any
    v_ring: Any
    turns: Any  # with TURNS, barrier i completes when warpgroup i may start its next matmuls


class Tile(NamedTuple):
    work: Any
    seq: Any
    top: Any  # its first query
    visits: Any
    blocks: Any  # at least one: a tile that sees no key gets its zeros from a masked block


@gluon.constexpr_function
def scalar_layout(warps: gl.constexpr) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def plan_tile(
    order: Order, batch: Batch, masks: Masks, index: gl.tensor, TILE: gl.constexpr, COLS: gl.constexpr
) -> Tile:
    work = locate(order, index)
    seq = sequence_at(batch, work.batch)
    top = (order.tiles - 1 - work.rank) * TILE  # the last queries see the most keys, so they are scheduled first
    visits = visits_of(masks.summary, work.batch, work.head, seq, top, TILE, COLS, False)
    return Tile(work, seq, top, visits, gl.maximum(visits.count, 1))


@gluon.jit
def announce(pipeline: Pipeline, tiles_done: gl.tensor, index: gl.tensor) -> gl.tensor:
    """Claims a stage of Q, and writes the tile's index into it for the consumers."""
    slot = wait_until_free(pipeline.q_ring, tiles_done)
    pipeline.indices.index(slot).store(gl.full([1], index, gl.int32, scalar_layout(1)))
    barrier()  # every lane has stored it, and only one will arrive
    return slot


@gluon.jit
def fetch_keys(
    tensors: Tensors, pipeline: Pipeline, masks: Masks, tile: Tile, left: gl.tensor, step: gl.tensor
) -> None:
    CONSUMERS: gl.constexpr = pipeline.q_tiles[0].shape[0] // pipeline.q_ring.full.shape[0]
    work, seq = tile.work, tile.seq
    slot = claim(pipeline.k_ring, step, bytes_of(tensors.k) + CONSUMERS * bias_bytes(masks.bias))
    full = pipeline.k_ring.full.index(slot)
    load_parts(tensors.k, Tokens(work.batch, work.kv_head, seq.k_start, seq.keys), left, full, pipeline.k_tiles, slot)
    for i in gl.static_range(CONSUMERS):
        corner = Corner(work.batch, work.head, tile.top + i * ROWS, left)
        load_bias(masks, corner, full, pipeline.bias, slot * CONSUMERS + i)


@gluon.jit
def fetch_values(tensors: Tensors, pipeline: Pipeline, tile: Tile, left: gl.tensor, step: gl.tensor) -> None:
    slot = claim(pipeline.v_ring, step, bytes_of(tensors.v))
    tokens = Tokens(tile.work.batch, tile.work.kv_head, tile.seq.k_start, tile.seq.keys)
    load_parts(tensors.v, tokens, left, pipeline.v_ring.full.index(slot), pipeline.v_tiles, slot)


@gluon.jit
def load(tensors: Tensors, pipeline: Pipeline, order: Order, batch: Batch, masks: Masks, counter: gl.tensor) -> None:
    """The producer, which is also the tile scheduler."""
    q_ring = pipeline.q_ring
    CONSUMERS: gl.constexpr = pipeline.q_tiles[0].shape[0] // q_ring.full.shape[0]
    COLS: gl.constexpr = pipeline.k_tiles[0].shape[-2]
    index = gl.program_id(0)
    step = 0  # key blocks that have gone through the rings
    tiles_done = 0
    while index < order.count:
        tile = plan_tile(order, batch, masks, index, CONSUMERS * ROWS, COLS)
        if tile.top < tile.seq.queries:
            left = visit(masks.summary, tile.visits, 0, COLS)[0]
            fetch_keys(tensors, pipeline, masks, tile, left, step)
            slot = announce(pipeline, tiles_done, index)
            full = q_ring.full.index(slot)
            mbarrier.expect(full, CONSUMERS * bytes_of(tensors.q))
            q_tokens = Tokens(tile.work.batch, tile.work.head, tile.seq.q_start, tile.seq.queries)
            for i in gl.static_range(CONSUMERS):
                load_parts(tensors.q, q_tokens, tile.top + i * ROWS, full, pipeline.q_tiles, slot * CONSUMERS + i)
            for i in range(1, tile.blocks):  # the keys are used a step ahead of the values
                following = visit(masks.summary, tile.visits, i, COLS)[0]
                fetch_keys(tensors, pipeline, masks, tile, following, step + 1)
                fetch_values(tensors, pipeline, tile, left, step)
                left = following
                step += 1
            fetch_values(tensors, pipeline, tile, left, step)
            step += 1
            tiles_done += 1
        if counter is False:
            index += gl.num_programs(0)
        else:  # tiles differ in cost, so whoever is free takes the next
            index = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
    slot = announce(pipeline, tiles_done, index)  # an index past the last tile tells the consumers to stop
    mbarrier.arrive(q_ring.full.index(slot))


@gluon.jit
def next_index(pipeline: Pipeline, tiles_done: gl.tensor) -> gl.tensor:
    slot = receive(pipeline.q_ring, tiles_done)
    return gl.max(pipeline.indices.index(slot).load(scalar_layout(4)), 0)


@gluon.jit
def issue_qk(
    q: gl.tuple, pipeline: Pipeline, step: gl.tensor, RANK: gl.constexpr, TURNS: gl.constexpr
) -> gl.base_value:
    """Waits for a block of K and for this warpgroup's turn, and starts Q K^T."""
    k = matrices(pipeline.k_tiles, receive(pipeline.k_ring, step))
    if TURNS:
        mbarrier.wait(pipeline.turns.index(RANK), (step + (RANK == 0)) & 1)
    return issue_over_channels(q, k)


@gluon.jit
def pass_turn(pipeline: Pipeline, RANK: gl.constexpr, TURNS: gl.constexpr) -> None:
    if TURNS:
        mbarrier.arrive(pipeline.turns.index((RANK + 1) % pipeline.turns.shape[0]))


@gluon.jit
def receive_scores(
    qk_async: gl.base_value,
    pipeline: Pipeline,
    masks: Masks,
    scoring: Scoring,
    tile: Tile,
    i: gl.tensor,
    step: gl.tensor,
    RANK: gl.constexpr,
    BEHIND: gl.constexpr,
) -> gl.tuple:
    """Returns the masked S of the tile's i-th block, and its first key. BEHIND groups of wgmmas were issued later."""
    CONSUMERS: gl.constexpr = pipeline.q_tiles[0].shape[0] // pipeline.q_ring.full.shape[0]
    COLS: gl.constexpr = pipeline.k_tiles[0].shape[-2]
    left, flags = visit(masks.summary, tile.visits, i, COLS)
    corner = Corner(tile.work.batch, tile.work.head, tile.top + RANK * ROWS, left)
    is_partial = flags >> RANK & 1 != 0
    words = load_bits(masks, corner, is_partial, zeros(ROWS, COLS), False)  # they arrive while Q K^T runs
    scores = scores_of(hopper.warpgroup_mma_wait(BEHIND, deps=[qk_async]), scoring, False)[0]
    scores = add_bias(
        scores, masks, corner, pipeline.bias, step % pipeline.k_ring.full.shape[0] * CONSUMERS + RANK, False
    )
    release(pipeline.k_ring, step)
    return hide(scores, tile.seq, corner, is_partial, words, False), left


@gluon.jit
def query_words(scoring: Scoring, tile: Tile, top: gl.tensor, COLS: gl.constexpr) -> gl.tensor:
    if scoring.dropout is False:
        return 0
    else:
        line = line_of(scoring.dropout, tile.work.batch, tile.work.head, tile.seq.q_start)
        queries = indices(zeros(ROWS, COLS), top, 0)[0]
        return gl.load(scoring.dropout.words + line + queries, mask=queries < tile.seq.queries, other=0)


@gluon.jit
def as_column(vector: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """A value for each row, as a column. A thread has the same rows of every wgmma result, so nothing moves."""
    return gl.convert_layout(vector, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def store_part(
    out: Part,
    tokens: Tokens,
    top: gl.tensor,
    acc: gl.tensor,
    row_sum: gl.tensor,
    factor: gl.tensor,
    staging: gl.shared_memory_descriptor,
) -> None:
    SUBTILE: gl.constexpr = staging.shape[-1]
    subtiles = subtiles_of(normalise(acc, as_column(row_sum, acc), as_column(factor, acc)), SUBTILE)
    for i in gl.static_range(len(subtiles)):
        tma.store_wait(0)  # the last store has read the buffer,
        barrier()  # which only the thread that issued it knows
        store_box(out.descriptor, tokens, top, out.channel + i * SUBTILE, subtiles[i], staging)


@gluon.jit
def attend(
    tensors: Tensors,
    pipeline: Pipeline,
    order: Order,
    batch: Batch,
    scoring: Scoring,
    masks: Masks,
    RANK: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    """A consumer. `qk_async` and `accs_async` are the results of wgmmas that are still in flight."""
    q_ring, v_ring = pipeline.q_ring, pipeline.v_ring
    CONSUMERS: gl.constexpr = pipeline.q_tiles[0].shape[0] // q_ring.full.shape[0]
    COLS: gl.constexpr = pipeline.k_tiles[0].shape[-2]
    DTYPE: gl.constexpr = pipeline.k_tiles[0].dtype
    scale = pending_scale(scoring)
    staging = allocate_parts(tensors.out, 1)
    step = 0
    tiles_done = 0
    index = next_index(pipeline, tiles_done)
    while index < order.count:
        # Prologue: S and P of the first block. The tile's coordinates are worked out while its Q K^T runs.
        q = matrices(pipeline.q_tiles, tiles_done % q_ring.full.shape[0] * CONSUMERS + RANK)
        qk_async = issue_qk(q, pipeline, step, RANK, TURNS)
        pass_turn(pipeline, RANK, TURNS)
        tile = plan_tile(order, batch, masks, index, CONSUMERS * ROWS, COLS)
        work, seq, top = tile.work, tile.seq, tile.top + RANK * ROWS
        words = query_words(scoring, tile, top, COLS)
        scores, left = receive_scores(qk_async, pipeline, masks, scoring, tile, 0, step, RANK, 0)
        row_max = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(1, scores.type.layout))
        p_fp32, rescale, row_max, row_sum = softmax_step(scores, row_max, gl.zeros_like(row_max), scale)
        if scoring.dropout is not False:
            p_fp32 = drop(p_fp32, scoring.dropout, words, left, False)
        accs = accumulators(pipeline.v_tiles, ROWS)
        p = operands(p_fp32, accs, DTYPE)

        # Main loop: S and P of block i, overlapped with P V of block i - 1.
        for i in range(1, tile.blocks):
            qk_async = issue_qk(q, pipeline, step + 1, RANK, TURNS)
            accs_async = issue_over_tokens(p, matrices(pipeline.v_tiles, receive(v_ring, step)), accs)
            pass_turn(pipeline, RANK, TURNS)
            scores, left = receive_scores(qk_async, pipeline, masks, scoring, tile, i, step + 1, RANK, len(accs))
            p_fp32, rescale, row_max, row_sum = softmax_step(scores, row_max, row_sum, scale)
            if scoring.dropout is not False:
                p_fp32 = drop(p_fp32, scoring.dropout, words, left, False)
            accs = finish(accs_async, p)
            release(v_ring, step)
            accs = [acc * as_column(rescale, acc) for acc in accs]
            p = operands(p_fp32, accs, DTYPE)
            step += 1

        # Epilogue: the statistics are stored while the last P V runs, and then O goes out a subtile at a time.
        last_async = issue_over_tokens(p, matrices(pipeline.v_tiles, receive(v_ring, step)), accs)
        release(q_ring, tiles_done)
        rows = top + gl.arange(0, ROWS, row_sum.type.layout)
        factor, row_sum = settle(row_max, row_sum, scale, DTYPE)
        to_sink, row_max, row_sum = join_sink(tensors.softmax, work.head, row_max, row_sum, scale)
        store_softmax(
            tensors.softmax, (work.batch, work.head, seq.q_start + rows), rows < seq.queries, row_max, row_sum, scale
        )
        factor *= to_sink * kept_scale(scoring.dropout)
        accs = finish(last_async, p)
        release(v_ring, step)

        q_tokens = Tokens(work.batch, work.head, seq.q_start, seq.queries)
        for j in gl.static_range(len(accs)):
            store_part(tensors.out[j], q_tokens, top, accs[j], row_sum, factor, staging[j].index(0))
        step += 1
        tiles_done += 1
        index = next_index(pipeline, tiles_done)
    tma.store_wait(0)  # shared memory must outlive the stores that read it


@gluon.jit
def attention_hopper(
    tensors: Tensors,
    batch: Batch,
    order: Order,
    scoring: Scoring,
    masks: Masks,
    counter: gl.tensor,
    CONSUMERS: gl.constexpr,
    Q_STAGES: gl.constexpr,
    K_STAGES: gl.constexpr,
    V_STAGES: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    pipeline = Pipeline(
        allocate_parts(tensors.q, Q_STAGES * CONSUMERS),
        gl.allocate_shared_memory(gl.int32, [Q_STAGES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        make_ring(Q_STAGES, CONSUMERS),
        allocate_parts(tensors.k, K_STAGES),
        allocate_bias(masks, K_STAGES * CONSUMERS),
        make_ring(K_STAGES, CONSUMERS),
        allocate_parts(tensors.v, V_STAGES),
        make_ring(V_STAGES, CONSUMERS),
        barriers(CONSUMERS, 1) if TURNS else 0,
    )
    wait_for_previous_kernel(True)
    # The two lists of numbers give the warps, and the registers of a thread, of each partition after the first.
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (attend, (tensors, pipeline, order, batch, scoring, masks, 0, TURNS)),
                (attend, (tensors, pipeline, order, batch, scoring, masks, 1, TURNS)),
                (load, (tensors, pipeline, order, batch, masks, counter)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (attend, (tensors, pipeline, order, batch, scoring, masks, 0, TURNS)),
                (attend, (tensors, pipeline, order, batch, scoring, masks, 1, TURNS)),
                (attend, (tensors, pipeline, order, batch, scoring, masks, 2, TURNS)),
                (load, (tensors, pipeline, order, batch, masks, counter)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
