"""A mask's summary: which of its blocks a kernel must visit, and which of those it must mask.

Two small launches make it on the device, in every call, so the host never reads the mask and no write to it is missed.
Only `sharing.py` spares them.
`attention_classify` reads the mask once, and finds each block empty, full or partial. `attention_list` then writes, for
each tile of the main kernel, a list of the blocks that are not empty. A tile visits the stretch of its list that lies
in the band of `primitives/masking.py`. Along a dimension that the mask is broadcast in, one block stands for all.

Rows are what the main kernel keeps, and columns are what it streams. With BY_KEYS the rows are keys, and the summary is
that of the transposed mask.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warpsmith.ops.attention.order import Order, locate
from warpsmith.ops.attention.scoring import Block, Mask, mask_addresses
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.division import Divisor, divide
from warpsmith.primitives.masking import Sequence, key_blocks, query_blocks

# A list's entry is a block's number, and below that a bit for each block of rows in the tile: whether it is partial.
_FLAG_BITS, _FLAGS = tl.constexpr(3), tl.constexpr(0b111)
WORD = tl.constexpr(32)

_SHOWS, _HIDES = tl.constexpr(1), tl.constexpr(2)  # a partial block does both
_CHUNK = tl.constexpr(64)


class Strides(NamedTuple):
    """A kernel argument: those of an array with an element for each block. They are 0 where the mask is broadcast."""

    batch: Any
    head: Any
    down: Any
    across: Any


class Summary(NamedTuple):
    """A kernel argument."""

    entries: Any  # a list for each tile
    ranks: Any  # laid out as the lists are: for each block, and for the end, how many entries come before it
    list_strides: Any
    REPEATS: Any  # whether the mask is broadcast along the columns, so that a list has one block at most
    bits: Any  # False, or a boolean mask at one bit an element: each block is [COLS / 32, ROWS] words
    block_strides: Any


class Visits(NamedTuple):
    """The blocks that a tile visits."""

    first: Any  # the first column of the band's first block
    count: Any
    entry: Any  # with a summary, the index of the first one's entry


@triton.jit
def index_of(strides: Strides, batch: tl.tensor, head: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tensor:
    return batch * strides.batch + head * strides.head + down * strides.down + across * strides.across


@triton.jit
def band_blocks(
    seq: Sequence, start: tl.tensor, TILE: tl.constexpr, COLS: tl.constexpr, BY_KEYS: tl.constexpr
) -> tl.tuple:
    if BY_KEYS:
        return query_blocks(seq, start, start + TILE, COLS)
    else:
        return key_blocks(seq, start, start + TILE, COLS)


@triton.jit
def visits_of(
    summary: Summary,
    batch: tl.tensor,
    head: tl.tensor,
    seq: Sequence,
    start: tl.tensor,
    TILE: tl.constexpr,
    COLS: tl.constexpr,
    BY_KEYS: tl.constexpr,
) -> Visits:
    """Of the tile whose first row is `start`."""
    first, count = band_blocks(seq, start, TILE, COLS, BY_KEYS)
    first = tl.where(count > 0, first // COLS, 0)
    entry = 0
    if summary is not False:
        entry = index_of(summary.list_strides, batch, head, start // TILE, 0)
        if summary.REPEATS:
            count *= tl.load(summary.ranks + entry + 1)
        else:
            before = tl.load(summary.ranks + entry + first)
            count = tl.load(summary.ranks + entry + first + count) - before
            entry += before
    return Visits(first * COLS, count, entry)


@triton.jit
def visit(summary: Summary, visits: Visits, i: tl.tensor, COLS: tl.constexpr) -> tl.tuple:
    """The first column of the i-th block, and its flags. With no visits, block 0 is one that exists and is hidden."""
    if summary is False:
        return visits.first + i * COLS, 0
    elif summary.REPEATS:
        return visits.first + i * COLS, tl.load(summary.entries + visits.entry, mask=i < visits.count, other=_FLAGS)
    else:
        entry = tl.load(summary.entries + visits.entry + i, mask=i < visits.count, other=_FLAGS)
        return (entry >> _FLAG_BITS) * COLS, entry & _FLAGS


@triton.jit
def attention_classify(
    mask: Mask,
    kinds: tl.tensor,
    bits: tl.tensor,
    order: Order,
    across: Divisor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    BY_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one block. What lies past the mask's end counts as hidden."""
    index = tl.program_id(0)
    work = locate(order, index)
    down, along = divide(work.rank, across)
    rows = down * ROWS + tl.arange(0, ROWS)[:, None]
    cols = along * COLS + tl.arange(0, COLS)[None, :]
    if BY_KEYS:
        addresses, inside = mask_addresses(mask, Block(work.batch, work.head, 0, cols, rows))
    else:
        addresses, inside = mask_addresses(mask, Block(work.batch, work.head, 0, rows, cols))
    HIDDEN: tl.constexpr = float("-inf") if mask.base.dtype.element_ty.is_floating() else 0
    wait_for_previous_kernel(PDL)
    is_shown = tl.load(addresses, mask=inside, other=HIDDEN) != HIDDEN

    if bits is False:
        kind = tl.max(is_shown.to(tl.int32)) * _SHOWS
    else:
        weighted = tl.where(is_shown, 1 << (tl.arange(0, COLS)[None, :] % WORD), 0)
        words = tl.sum(tl.reshape(weighted, (ROWS, COLS // WORD, WORD)), 2)
        places = tl.arange(0, COLS // WORD)[None, :] * ROWS + tl.arange(0, ROWS)[:, None]
        tl.store(bits + index.to(tl.int64) * (ROWS * COLS // WORD) + places, words)
        kind = tl.max(tl.where(words != 0, _SHOWS, 0)) | tl.max(tl.where(words != -1, _HIDES, 0))
    tl.store(kinds + index, kind.to(tl.int8))


@triton.jit
def attention_list(
    kinds: tl.tensor,
    summary: Summary,
    order: Order,
    blocks: tl.tensor,
    members: tl.tensor,
    STACKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program lists the blocks of one tile, which is STACKED blocks high, and serves `members` heads of the mask."""
    work = locate(order, tl.program_id(0))
    start = index_of(summary.list_strides, work.batch, work.head, work.rank, 0)
    wait_for_previous_kernel(PDL)
    count = 0
    for done in range(0, blocks + 1, _CHUNK):
        across = done + tl.arange(0, _CHUNK)
        shows = tl.zeros((_CHUNK,), tl.int32)
        flags = tl.zeros((_CHUNK,), tl.int32)
        for member in range(members):
            head = work.head * members + member
            for i in tl.static_range(STACKED):
                index = index_of(summary.block_strides, work.batch, head, work.rank * STACKED + i, across)
                kind = tl.load(kinds + index, mask=across < blocks, other=0).to(tl.int32)
                shows |= kind & _SHOWS
                flags |= kind // _HIDES << i
        ranks = count + tl.cumsum(shows) - shows
        tl.store(summary.ranks + start + across, ranks, mask=across <= blocks)
        tl.store(summary.entries + start + ranks, across << _FLAG_BITS | flags, mask=shows != 0)
        count += tl.sum(shows)
