"""A step down the pyramid for a large k, where a sort would cost too much. It leaves the winners unordered."""

import triton
import triton.language as tl

from warpsmith.ops.topk.portable_kernel import LAST, read_keys
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.walk import Tiling, View, locate, with_cols


@triton.jit
def threshold_of(keys: tl.tensor, k: tl.tensor) -> tl.tensor:
    """A value that at least k keys reach, and at most k pass. Each bit, from the sign on, is flipped if k still do."""
    found, reaching, bit = tl.full((), LAST, tl.int32), tl.full((), keys.numel, tl.int32), tl.full((), 31, tl.int32)
    while (bit >= 0) & (reaching > k):
        trial = found ^ (tl.full((), 1, tl.int32) << bit)
        count = tl.sum(tl.where(keys >= trial, 1.0, 0.0)).to(tl.int32)  # an SM adds floats twice as fast
        found, reaching, bit = tl.where(count >= k, trial, found), tl.where(count >= k, count, reaching), bit - 1
    return found


@triton.jit
def narrow(
    level: View,
    above: tl.tensor,
    winners: tl.tensor,
    size: tl.tensor,
    k: tl.tensor,
    tiling: Tiling,
    FAN: tl.constexpr,
    LARGEST: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """Leaves a row's best k nodes in `winners`, from left to right. They lie under those `above`, if there are any."""
    tile = locate(tiling, tl.program_id(0))
    wait_for_previous_kernel(STARTS_EARLY)
    nodes = tl.arange(0, tiling.COLS)[None, :]
    if above is not None:
        parents = tl.load(above + tile.lines * k + nodes // FAN, mask=nodes < k * FAN, other=0)
        nodes = tl.where(nodes < k * FAN, parents * FAN + nodes % FAN, size)
    keys = read_keys(level, with_cols(tile, nodes, nodes < size), LARGEST)

    # Those on the threshold share what room is left, from left to right. One scan counts them and those above it.
    threshold = threshold_of(keys, k)
    room = k - tl.sum((keys > threshold).to(tl.int32))
    counts = tl.cumsum(tl.where(keys > threshold, 1 << 16, (keys == threshold).to(tl.int32)), 1)
    higher, ties = counts >> 16, counts & 0xFFFF
    wins = (keys > threshold) | ((keys == threshold) & (ties <= room))
    tl.store(winners + tile.lines * k + higher + tl.minimum(ties, room) - 1, nodes, mask=wins)
