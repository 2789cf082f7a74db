"""One new token of each sequence against its cache, in Triton, with all that comes between that and the projections.

A program has the queries that share one head of keys, and one part of the cached tokens. It normalises and rotates the
queries itself, which is cheaper than a launch. The first part also attends to the new token, and puts it in the cache.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warpsmith.primitives.activations import tanh
from warpsmith.primitives.dependent_launch import let_next_kernel_start, wait_for_previous_kernel

LEAST = tl.constexpr(-3.4028234e38)  # a largest score that is finite, so that no difference of two is NaN


class Heads(NamedTuple):
    """The new token's queries, keys or values, and what is still to be done to each head."""

    pointer: Any
    batch_stride: Any
    head_stride: Any
    gain: Any  # of an RMSNorm, or None
    eps: Any
    OFFSET: Any  # added to the gain
    cos: Any  # or None
    sin: Any
    table_stride: Any
    ROTARY: Any  # how many channels turn
    NEIGHBOURS: Any  # whether channel 2i pairs with 2i + 1, and not i with i + ROTARY / 2


@triton.jit
def prepared(x: Heads, batch: tl.tensor, heads: tl.tensor, inside: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """`heads` is a column. The result has a row for each, rounded as the model would have stored it."""
    d = tl.arange(0, inside.shape[1])[None, :]
    rows = x.pointer + batch * x.batch_stride + heads * x.head_stride
    own = tl.load(rows + d, inside, 0).to(tl.float32)
    if x.gain is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / D + x.eps)
        own *= factor * (tl.load(x.gain + d, d < D, 0).to(tl.float32) + x.OFFSET)
    if x.cos is not None:
        turns = d < x.ROTARY
        partner = d ^ 1 if x.NEIGHBOURS else (d + x.ROTARY // 2) % x.ROTARY
        other = tl.load(rows + partner, inside & turns, 0).to(tl.float32)
        if x.gain is not None:
            other *= factor * (tl.load(x.gain + partner, turns, 0).to(tl.float32) + x.OFFSET)
        cos = tl.load(x.cos + batch * x.table_stride + d, turns, 1).to(tl.float32)
        sin = tl.load(x.sin + batch * x.table_stride + d, turns, 0).to(tl.float32)
        own = own * cos + tl.where(d < partner, -other, other) * sin
    return own.to(x.pointer.dtype.element_ty)


@triton.jit
def mask_at(mask: tl.tensor, tokens: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Floats to add to the scores, or integers that are 0 where a key is hidden."""
    return inside if mask is None else tl.load(mask + tokens, inside, 0)


@triton.jit
def scores_of(
    products: tl.tensor, scale: tl.tensor, softcap: tl.tensor, mask_tile: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    scores = products * scale
    if softcap is not None:
        scores = softcap * tanh(scores / softcap)[0]
    if mask_tile.dtype.is_floating():
        scores += mask_tile.to(tl.float32)
    else:
        inside = mask_tile != 0
    return tl.where(inside, scores, -float("inf"))


@triton.jit
def attend_part(
    q: Heads,
    k: Heads,
    v: Heads,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    mask: tl.tensor,
    mask_stride: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    TILE_GROUP: tl.constexpr,
    TILE_D: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With several parts, `out` is in float32 and has a row for each, and `lse` their log-sum-exp."""
    let_next_kernel_start(PDL)
    part, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    parts = tl.num_programs(0)
    d = tl.arange(0, TILE_D)[None, :]
    slot = batch * tl.num_programs(1) + head
    keys += slot.to(tl.int64) * capacity * D
    values += slot.to(tl.int64) * capacity * D

    # Prologue: earlier steps wrote the cache and its length, so the first tile need not wait.
    length = tl.load(lengths + batch).to(tl.int32)
    oldest = tl.maximum(length - window + 1, 0)
    share = tl.cdiv(length - oldest, parts * 16) * 16
    start = oldest + part * share
    end = tl.minimum(start + share, length)
    along = tl.arange(0, TILE_KEYS)
    tile = along[:, None] * D + d
    inside = (start + along[:, None] < end) & (d < D)
    key_tile, value_tile = tl.load(keys + start * D + tile, inside, 0), tl.load(values + start * D + tile, inside, 0)
    wait_for_previous_kernel(PDL)

    if mask is not None:
        mask += batch * mask_stride
    own_mask, mask_tile = mask_at(mask, length, part == 0), mask_at(mask, start + along, start + along < end)
    member = tl.arange(0, TILE_GROUP)[:, None]
    is_query = (member < GROUP) & (d < D)
    queries = prepared(q, batch, head * GROUP + member, is_query, D)
    new_key, new_value = prepared(k, batch, head, d < D, D), prepared(v, batch, head, d < D, D)

    # The online softmax starts from the new token, and the sink.
    own = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1, keep_dims=True)
    own = scores_of(own, scale, softcap, own_mask, part == 0)
    sink = tl.full((TILE_GROUP, 1), -float("inf"), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head * GROUP + member, (member < GROUP) & (part == 0), -float("inf")).to(tl.float32)
    running_max = tl.maximum(tl.maximum(own, sink), LEAST)
    total = tl.exp(own - running_max) + tl.exp(sink - running_max)
    acc = tl.exp(own - running_max) * new_value.to(tl.float32)

    # Main loop. The next tile and its mask are on their way while this one is used.
    for first in range(start, end, TILE_KEYS):
        tokens = first + along
        products = tl.dot(queries, key_tile.T, input_precision="ieee")
        next_mask = mask_at(mask, tokens + TILE_KEYS, tokens + TILE_KEYS < end)
        inside = (first + TILE_KEYS + along[:, None] < end) & (d < D)
        key_tile = tl.load(keys + (first + TILE_KEYS) * D + tile, inside, 0)
        next_values = tl.load(values + (first + TILE_KEYS) * D + tile, inside, 0)
        scores = scores_of(products, scale, softcap, mask_tile[None, :], tokens[None, :] < end)
        new_max = tl.maximum(running_max, tl.max(scores, 1, keep_dims=True))
        p, rescale = tl.exp(scores - new_max), tl.exp(running_max - new_max)
        total = total * rescale + tl.sum(p, 1, keep_dims=True)
        acc = tl.dot(p.to(value_tile.dtype), value_tile, acc * rescale, input_precision="ieee")
        running_max, value_tile, mask_tile = new_max, next_values, next_mask

    # Epilogue. A query that sees no key gets zeros.
    rows = (slot * GROUP + member) * parts + part
    tl.store(out + rows * D + d, acc / tl.where(total == 0, 1, total), is_query)
    if lse is not None:
        tl.store(lse + rows, running_max + tl.log(total), member < GROUP)
    tl.store(keys + length * D + d, new_key, (d < D) & (part == 0))
    tl.store(values + length * D + d, new_value, (d < D) & (part == 0))


@triton.jit
def join_parts(
    partial: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    D: tl.constexpr,
    TILE_PARTS: tl.constexpr,
    TILE_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has one head of one sequence, and a thread one channel. All its loads are in flight together."""
    let_next_kernel_start(PDL)
    wait_for_previous_kernel(PDL)
    first, d = tl.program_id(0) * parts, tl.arange(0, TILE_D)
    loaded, largest = (), LEAST
    for part in tl.static_range(TILE_PARTS):
        result = tl.load(partial + (first + part) * D + d, (part < parts) & (d < D), 0)
        loaded += ((tl.load(lse + first + part, part < parts, -float("inf")), result),)  # type: ignore[assignment]
    for part in tl.static_range(TILE_PARTS):
        largest = tl.maximum(largest, loaded[part][0])
    joined, total = tl.zeros((TILE_D,), tl.float32), 0.0
    for part in tl.static_range(TILE_PARTS):
        weight = tl.exp(loaded[part][0] - largest)
        joined += weight * loaded[part][1]
        total += weight
    tl.store(out + tl.program_id(0) * D + d, joined / tl.where(total == 0, 1, total), d < D)
