"""Attention's forward pass for every GPU, in plain Triton.

    S = scale * Q K^T        P = softmax(S)        O = P V

It is FlashAttention-2 (https://arxiv.org/abs/2307.08691): `attention_portable` gives a block a tile of one head's
queries, and streams the keys and values past it. With few queries that would leave most of the GPU idle, and read
shared keys once for each head. So `attention_split` (split-KV, or Flash-Decoding) gives a block all the heads of a
group and a part of the keys, and `attention_merge` joins the parts.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warpsmith.ops.attention.heads import Heads, load_rows, store_rows
from warpsmith.ops.attention.order import Order, Work, locate
from warpsmith.ops.attention.portable.weights import drop
from warpsmith.ops.attention.scoring import Block, Scoring, pending_scale, scores_of
from warpsmith.ops.attention.statistics import Softmax, join_sink, store_softmax
from warpsmith.ops.attention.summary import Summary, Visits, visit, visits_of
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.division import Divisor, divide
from warpsmith.primitives.masking import Batch, Sequence, is_on_edge, key_blocks, mask_keys, read_pair, sequence_at
from warpsmith.primitives.online_softmax import normalise, settle, shifted_exp, softmax_step
from warpsmith.primitives.softmax import LOWEST, nan


class Cache(NamedTuple):
    """A kernel argument. With a `table`, the batch of `k` and `v` counts pages; otherwise the table is False."""

    k: Any
    v: Any
    table: Any
    table_strides: Any
    pages: Any
    PAGE: Any  # keys in a page


class Parts(NamedTuple):
    """A kernel argument: each part's accumulator and softmax statistics, as [query of any head, part]."""

    acc: Any
    row_max: Any
    row_sum: Any
    count: Any  # a Divisor


@triton.jit
def attend(
    q: tl.tensor,
    cache: Cache,
    work: Work,
    seq: Sequence,
    scoring: Scoring,
    heads: tl.tensor,
    queries: tl.tensor,
    extent: tl.tuple,
    summary: Summary,
    visits: Visits,
    COLS: tl.constexpr,
) -> tl.tuple:
    """The main loop. Returns the unnormalised O, row_max and row_sum.

    `extent` holds the tile's first query and the end of its queries.
    """
    top, bottom = extent
    acc = tl.zeros((q.shape[0], cache.v.PADDED), tl.float32)
    row_max = tl.full((q.shape[0],), LOWEST, tl.float32)
    row_sum = tl.zeros((q.shape[0],), tl.float32)
    for step in range(visits.count):
        left = visit(summary, visits, step, COLS)[0]
        keys = left + tl.arange(0, COLS)
        inside = ((keys >= seq.first_key) & (keys < seq.end_key))[:, None]
        page = work.batch  # an unpaged cache has one page for each sequence
        rows = seq.k_start + keys[:, None]
        if cache.table is not False:
            entries = cache.table + work.batch * cache.table_strides[0] + rows // cache.PAGE * cache.table_strides[1]
            page = tl.load(entries, mask=inside, other=0)
            rows = rows % cache.PAGE
            is_bad_page = (page < 0) | (page >= cache.pages)
            inside &= ~is_bad_page
            row_sum += tl.sum(tl.where(is_bad_page, nan(), 0.0))  # it is not read, and must not pass unnoticed
        k = load_rows(cache.k, page, work.kv_head, rows, inside)
        v = load_rows(cache.v, page, work.kv_head, rows, inside)

        block = Block(work.batch, heads, seq.q_start, queries, keys[None, :])
        scores = scores_of(tl.dot(q, k.T, input_precision="ieee"), scoring, block)[0]
        if is_on_edge(seq, top, bottom, left, left + COLS):
            scores = mask_keys(scores, seq, queries, left, tl.arange(0, COLS)[None, :])
        p, rescale, row_max, row_sum = softmax_step(scores, row_max, row_sum, pending_scale(scoring))
        p = drop(p, scoring, block).to(v.dtype)
        acc = tl.dot(p, v, acc * rescale[:, None], input_precision="ieee")
    rescale, row_sum = settle(row_max, row_sum, pending_scale(scoring), q.dtype)
    return acc * rescale[:, None], row_max[:, None], row_sum[:, None]


@triton.jit
def epilogue(
    partial: tl.tuple, out: Heads, softmax: Softmax, place: tl.tuple, inside: tl.tensor, scale: tl.tensor
) -> None:
    acc, row_max, row_sum = partial
    rescale, row_max, row_sum = join_sink(softmax, place[1], row_max, row_sum, scale)
    store_rows(out, *place, inside, normalise(acc, row_sum, rescale))
    store_softmax(softmax, place, inside, row_max, row_sum, scale)


@triton.jit
def attention_portable(
    q: Heads,
    cache: Cache,
    out: Heads,
    softmax: Softmax,
    batch: Batch,
    order: Order,
    scoring: Scoring,
    summary: Summary,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    work = locate(order, tl.program_id(0))
    wait_for_previous_kernel(PDL)
    seq = sequence_at(batch, work.batch)
    top = (order.tiles - 1 - work.rank) * ROWS  # the last queries see the most keys, so they are scheduled first
    if top < seq.queries:
        queries = top + tl.arange(0, ROWS)[:, None]
        place = (work.batch, work.head, seq.q_start + queries)
        inside = queries < seq.queries
        visits = visits_of(summary, work.batch, work.head, seq, top, ROWS, COLS, False)
        q_tile = load_rows(q, *place, inside)
        partial = attend(
            q_tile, cache, work, seq, scoring, work.head, queries, (top, top + ROWS), summary, visits, COLS
        )
        epilogue(partial, out, softmax, place, inside, pending_scale(scoring))


@triton.jit
def attention_split(
    q: Heads,
    cache: Cache,
    out: Heads,
    softmax: Softmax,
    parts: Parts,
    batch: Batch,
    order: Order,
    group: Divisor,
    scoring: Scoring,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`order` is over the heads of the keys. A tile's rows go through the group's heads, and then the queries."""
    work = locate(order, tl.program_id(0))
    wait_for_previous_kernel(PDL)
    seq = sequence_at(batch, work.batch)
    tile, part = divide(work.rank, parts.count)
    queries, members = divide(tile * ROWS + tl.arange(0, ROWS)[:, None], group)
    heads = work.head * group.value + members
    inside = queries < seq.queries
    top = tl.min(queries)
    bottom = tl.minimum(tl.max(queries) + 1, seq.queries)

    # The parts are cut here and not on the host, so that one CUDA graph suits every length.
    first, blocks = key_blocks(seq, top, bottom, COLS)
    part_blocks = divide(blocks + parts.count.value - 1, parts.count)[0]
    visits = Visits(first + part * part_blocks * COLS, tl.minimum(part_blocks, blocks - part * part_blocks), 0)
    place = (work.batch, heads, queries)
    q_tile = load_rows(q, *place, inside)
    acc, row_max, row_sum = attend(
        q_tile, cache, work, seq, scoring, heads, queries, (top, bottom), False, visits, COLS
    )
    if batch.lengths is not False:  # a length past the cache's end was clamped, which must not pass unnoticed
        row_sum = tl.where(read_pair(batch.lengths, work.batch)[0] == seq.keys, row_sum, nan())

    if parts.acc is False:
        epilogue((acc, row_max, row_sum), out, softmax, place, inside, pending_scale(scoring))
    else:
        lines = (work.batch * order.heads.value * group.value + heads).to(tl.int64) * seq.queries + queries
        slots = lines * parts.count.value + part
        tl.store(parts.acc + slots * out.PADDED + tl.arange(0, out.PADDED)[None, :], acc, mask=inside)
        tl.store(parts.row_max + slots, row_max, mask=inside)
        tl.store(parts.row_sum + slots, row_sum, mask=inside)


@triton.jit
def attention_merge(
    parts: Parts,
    out: Heads,
    softmax: Softmax,
    order: Order,
    scale: tl.tensor,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Joins the parts as the online softmax joins its blocks. There is a block for each query of each head."""
    work = locate(order, tl.program_id(0))
    numbers = tl.arange(0, PARTS)[:, None]
    slots = tl.program_id(0).to(tl.int64) * parts.count.value + numbers
    inside = numbers < parts.count.value
    wait_for_previous_kernel(PDL)
    part_acc = tl.load(parts.acc + slots * out.PADDED + tl.arange(0, out.PADDED)[None, :], mask=inside, other=0.0)
    part_max = tl.load(parts.row_max + slots, mask=inside, other=LOWEST)
    part_sum = tl.load(parts.row_sum + slots, mask=inside, other=0.0)
    row_max = tl.max(part_max, 0, keep_dims=True)
    rescale = shifted_exp(part_max, row_max, scale)
    acc = tl.sum(part_acc * rescale, 0, keep_dims=True)
    row_sum = tl.sum(part_sum * rescale)
    query = tl.full((1, 1), 0, tl.int32) + work.rank
    epilogue((acc, row_max, row_sum), out, softmax, (work.batch, work.head, query), query >= 0, scale)
