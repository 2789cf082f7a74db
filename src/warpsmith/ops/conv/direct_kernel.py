"""Depthwise convolution on the CUDA cores, in Triton. A filter reads so few channels that there is no product to tile.

A tile's last axis is the one along which the images are contiguous: the filters of all the groups, or the pixels.
"""

import triton
import triton.language as tl

from warpsmith.ops.conv.images import Array, Shape, at, finish, gather, locate
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.division import Divisor, divide


@triton.jit
def span(first: tl.tensor, COUNT: tl.constexpr, IS_LAST: tl.constexpr) -> tl.tensor:
    return first + tl.expand_dims(tl.arange(0, COUNT), 0 if IS_LAST else 1)


@triton.jit
def conv_direct(
    x: Array,
    weight: Array,
    bias: Array,
    out: Array,
    shape: Shape,
    tiles: Divisor,
    count: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    FILTERS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """There are `count` filters in all, and FILTERS in a group. `weight` is (tap, channel) x all the filters."""
    down, across = divide(tl.program_id(0), tiles)
    pixels = locate(shape, span(down * TILE_M, TILE_M, not CHANNELS_LAST))
    filters = span(across * TILE_N, TILE_N, CHANNELS_LAST)
    groups, exist = filters // FILTERS, filters < count
    wait_for_previous_kernel(STARTS_EARLY)

    total = tl.zeros((TILE_M, TILE_N) if CHANNELS_LAST else (TILE_N, TILE_M), tl.float32)
    for channel in range(shape.channels):
        for tap in tl.range(shape.taps, loop_unroll_factor=3):
            weights = tl.load(at(weight, (tap * shape.channels + channel, filters)), exist, 0.0)
            total += gather(x, shape, pixels, tap, groups, channel, exist).to(tl.float32) * weights.to(tl.float32)
    addresses = at(out, (pixels.batch, pixels.row, pixels.col, groups, filters % FILTERS))
    tl.store(addresses, finish(total, bias, filters, exist, ACTIVATION), pixels.inside & exist)


@triton.jit
def conv_direct_weight(
    x: Array,
    grad: Array,
    parts: Array,
    shape: Shape,
    tiles: tl.tuple,
    count: tl.tensor,
    slice_steps: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    FILTERS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """A block sums one (tap, channel) of TILE_N filters over a slice of the pixels, into slices x filters x those."""
    rest, column = divide(tl.program_id(0), tiles[0])
    part, across = divide(rest, tiles[1])
    tap, channel = column // shape.channels, column % shape.channels
    filters = span(across * TILE_N, TILE_N, CHANNELS_LAST)
    groups, exist = filters // FILTERS, filters < count
    wait_for_previous_kernel(STARTS_EARLY)

    total = tl.zeros((TILE_M, TILE_N) if CHANNELS_LAST else (TILE_N, TILE_M), tl.float32)
    for step in range(part * slice_steps, tl.minimum((part + 1) * slice_steps, tl.cdiv(shape.pixels, TILE_M))):
        pixels = locate(shape, span(step * TILE_M, TILE_M, not CHANNELS_LAST))
        addresses = at(grad, (pixels.batch, pixels.row, pixels.col, groups, filters % FILTERS))
        grads = tl.load(addresses, pixels.inside & exist, 0.0).to(tl.float32)
        total += grads * gather(x, shape, pixels, tap, groups, channel, exist).to(tl.float32)
    tl.store(at(parts, (part, filters, column)), tl.sum(total, 0 if CHANNELS_LAST else 1, keep_dims=True), exist)
