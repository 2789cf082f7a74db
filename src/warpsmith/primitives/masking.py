"""Which keys a query sees, for Triton and Gluon.

Causality, a window, padding and a sequence's own end all come to one band of the matrix of scores, cut off at two
keys. A kernel visits only the blocks that touch the band, and masks only those on its edge.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Pairs(NamedTuple):
    """A kernel argument: two integers in memory for each sequence, `gap` apart."""

    base: Any
    stride: Any
    gap: Any


class Batch(NamedTuple):
    """A kernel argument. What it lacks is False."""

    queries: Any  # of each sequence, or of all together if they are packed
    keys: Any
    q_offsets: Any  # Pairs: where each packed sequence starts and ends
    k_offsets: Any
    lengths: Any  # Pairs: how much of a cache is filled
    key_range: Any  # Pairs: the keys that are not padding
    left: Any  # how far from its own position a query sees
    right: Any


class Sequence(NamedTuple):
    """Query i sees key j if first_key <= j < end_key and below <= j - i <= above."""

    q_start: Any
    queries: Any
    k_start: Any
    keys: Any
    first_key: Any
    end_key: Any
    below: Any
    above: Any


@triton.jit
def read_pair(pairs: Pairs, index: tl.tensor) -> tl.tuple:
    address = pairs.base + index * pairs.stride
    return tl.load(address), tl.load(address + pairs.gap)


@triton.jit
def read_range(pairs: Pairs, index: tl.tensor, limit: tl.tensor) -> tl.tuple:
    """Whatever memory holds, the range lies within the limit."""
    start, end = read_pair(pairs, index)
    start = tl.minimum(tl.maximum(start, 0), limit)
    return start.to(tl.int32), tl.minimum(tl.maximum(end, start), limit).to(tl.int32)


@triton.jit
def sequence_at(batch: Batch, index: tl.tensor) -> Sequence:
    """Where lengths differ by sequence, the last query lines up with the last key. Otherwise the first ones do."""
    zero = index * 0
    q_start, queries = zero, batch.queries
    k_start, keys = zero, batch.keys
    shift = zero  # the key that lines up with the first query
    if batch.q_offsets is not False:
        q_start, q_end = read_range(batch.q_offsets, index, queries)
        k_start, k_end = read_range(batch.k_offsets, index, keys)
        queries, keys = q_end - q_start, k_end - k_start
        shift = keys - queries
    if batch.lengths is not False:
        keys = read_range(batch.lengths, index, keys)[0]
        shift = keys - queries
    first_key, end_key = zero, keys
    if batch.key_range is not False:
        first_key, end_key = read_range(batch.key_range, index, keys)
    return Sequence(q_start, queries, k_start, keys, first_key, end_key, shift - batch.left, shift + batch.right)


@triton.jit
def whole_blocks(start: tl.tensor, stop: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Where the first block of a range starts, and how many it touches.

    Written as a product, the start is a multiple of SIZE that the compiler can see. A hint would be lost when it peels
    a loop's first step, after it had chosen vector copies of a mask that need the alignment.
    """
    first = start // SIZE * SIZE
    return first, tl.where(start < stop, (stop - first + SIZE - 1) // SIZE, 0)


@triton.jit
def key_blocks(seq: Sequence, top: tl.tensor, bottom: tl.tensor, COLS: tl.constexpr) -> tl.tuple:
    """The first key and the count of the key blocks that the queries in [top, bottom) see."""
    stop = tl.minimum(seq.end_key, tl.minimum(bottom, seq.queries) + seq.above)
    return whole_blocks(tl.maximum(seq.first_key, top + seq.below), stop, COLS)


@triton.jit
def query_blocks(seq: Sequence, left: tl.tensor, right: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """The first query and the count of the query blocks that see the keys in [left, right)."""
    left, right = tl.maximum(left, seq.first_key), tl.minimum(right, seq.end_key)
    stop = tl.where(left < right, tl.minimum(seq.queries, right - seq.below), 0)
    return whole_blocks(tl.maximum(left - seq.above, 0), stop, ROWS)


@triton.jit
def is_on_edge(seq: Sequence, top: tl.tensor, bottom: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Whether some query of the block does not see some key of it."""
    first = tl.maximum(seq.first_key, bottom - 1 + seq.below)
    end = tl.minimum(seq.end_key, top + 1 + seq.above)
    return (left < first) | (right > end)


@triton.jit
def bits_before(col: tl.tensor) -> tl.tensor:
    """A bit for each of the columns 0, 1, 8, 9, 16, 17, ... 121, which is set if it comes before `col`."""
    col = tl.minimum(tl.maximum(col, 0), 128)
    count = (col >> 3) * 2 + tl.minimum(col & 7, 2)
    return ((1 << count.to(tl.int64)) - 1).to(tl.int32)


@triton.jit
def keep_between(scores: tl.tensor, first: tl.tensor, end: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """`cols` counts the block's columns from 0. In a tensor core's result, its bits 1 and 2 are the same for all of a
    thread's elements, and the others are constants. So one word says which of its scores in a row are shown, and each
    tests a fixed bit, in half the instructions that it takes to compare with both ends.
    """
    tl.static_assert(scores.shape[1] <= 128)
    own, place = cols & 6, (cols >> 3) * 2 + (cols & 1)
    shown = bits_before(end - own) & ~bits_before(first - own)
    return tl.where(shown & (1 << place) != 0, scores, float("-inf"))


@triton.jit
def mask_keys(scores: tl.tensor, seq: Sequence, queries: tl.tensor, left: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """Masks a block of S, which has a row for each query and whose first key is `left`."""
    first = tl.maximum(seq.first_key, queries + seq.below)
    end = tl.minimum(seq.end_key, queries + 1 + seq.above)
    return keep_between(scores, first - left, end - left, cols)


@triton.jit
def mask_queries(scores: tl.tensor, seq: Sequence, keys: tl.tensor, top: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """Masks a block of S^T, which has a row for each key and whose first query is `top`."""
    end = tl.where((keys >= seq.first_key) & (keys < seq.end_key), keys + 1 - seq.below, 0)
    return keep_between(scores, keys - seq.above - top, end - top, cols)
