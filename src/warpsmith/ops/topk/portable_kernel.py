"""Top-k by a pyramid of maxima.

Cut a row into groups. Its k largest elements all lie in the k groups with the largest maxima: any other group is
beaten by k elements. Finding those groups is the same problem again, on a row that is FAN times shorter. So `climb`
builds ever shorter levels, at the speed of memory, and `descend` comes back down, sorting just K * FAN candidates
on each. That needs no atomics and no histogram.
"""

import triton
import triton.language as tl

from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.walk import Tile, Tiling, View, locate, reach, read, with_cols, write

LAST = tl.constexpr(-(2**31))  # the key of what lies beyond a row
LOW_BITS = tl.constexpr(2**31 - 1)


@triton.jit
def read_keys(view: View, tile: Tile, LARGEST: tl.constexpr) -> tl.tensor:
    """Integers that rank as the floats do, the wanted ones highest. As in a sort, NaN is above infinity."""
    keys = read(view, tile)
    if keys.dtype.is_floating():
        bits = keys.to(tl.int32, bitcast=True)
        size = bits & LOW_BITS
        keys = tl.where(keys != keys, LOW_BITS, tl.where(bits < 0, -size, size))
        if not LARGEST:
            keys = -keys
    return tl.where(tile.col_inside & tile.row_inside, keys, LAST)


@triton.jit
def climb(
    below: View,
    level: View,
    size: tl.tensor,
    tiling: Tiling,
    FAN: tl.constexpr,
    LARGEST: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """Writes the level of `size` nodes above `below`, which is the input or another level."""
    GROUPS: tl.constexpr = tiling.COLS // FAN
    tile = locate(tiling, tl.program_id(0))
    wait_for_previous_kernel(STARTS_EARLY)
    maxima = tl.max(tl.reshape(read_keys(below, tile, LARGEST), (tiling.ROWS, GROUPS, FAN)), 2)
    nodes = tile.part * GROUPS + tl.arange(0, GROUPS)[None, :]
    addresses = level.base + level.offset + tile.lines * level.row + nodes
    tl.store(addresses, maxima, mask=tile.row_inside & (nodes < size))


@triton.jit
def best(keys: tl.tensor, nodes: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The K nodes with the highest keys, in order. A key carries its node, so the first of equal keys wins."""
    ranked = tl.topk((keys.to(tl.int64) << 32) | (nodes ^ LOW_BITS).to(tl.int64), K)
    return ranked.to(tl.int32) ^ LOW_BITS


@triton.jit
def descend(
    x: View,
    pyramid: View,
    winners: tl.tensor,
    values: View,
    indices: View,
    width: tl.tensor,
    levels: tl.tensor,
    k: tl.tensor,
    tiling: Tiling,
    K: tl.constexpr,
    LOG_FAN: tl.constexpr,
    LARGEST: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """A line of `pyramid` holds a row's levels, the highest first. That one has at most K * FAN nodes.

    If `narrow` has come down it already, only its `winners` are left to sort.
    """
    ROWS: tl.constexpr = tiling.ROWS
    FAN: tl.constexpr = 1 << LOG_FAN
    tile = locate(tiling, tl.program_id(0))
    ranks = tl.arange(0, K)[None, :]
    wait_for_previous_kernel(STARTS_EARLY)

    if winners is not None:
        nodes = tl.load(winners + tile.lines * k + ranks, mask=tile.row_inside & (ranks < k), other=0)
        kept = best(read_keys(x, with_cols(tile, nodes, ranks < k), LARGEST), nodes, K)
    elif pyramid is None:
        kept = best(read_keys(x, tile, LARGEST), tile.cols, K)
    else:
        kept = tl.broadcast_to(ranks, (ROWS, K))
        start = pyramid.base + tile.lines * pyramid.row
        for step in range(levels + 1):
            level = levels - step
            size = ((width - 1) >> level * LOG_FAN) + 1
            nodes = tl.reshape(kept[:, :, None] * FAN + tl.arange(0, FAN)[None, None, :], (ROWS, K * FAN))
            if level > 0:
                keys = tl.load(start + nodes, mask=tile.row_inside & (nodes < size), other=LAST)
            else:
                keys = read_keys(x, with_cols(tile, nodes, nodes < size), LARGEST)
            kept = best(keys, nodes, K)
            start += size

    wanted = with_cols(tile, ranks, ranks < k)
    addresses, inside = reach(x, with_cols(tile, kept, ranks < k))
    write(values, wanted, tl.load(addresses, mask=inside))
    write(indices, wanted, kept)


@triton.jit
def scatter(grad: View, indices: View, out: View, width: tl.tensor, tiling: Tiling, STARTS_EARLY: tl.constexpr) -> None:
    tile = locate(tiling, tl.program_id(0))
    wait_for_previous_kernel(STARTS_EARLY)
    places = read(indices, tile)
    write(out, with_cols(tile, places, tile.col_inside & (places >= 0) & (places < width)), read(grad, tile))
