"""Depthwise convolution on the CUDA cores, in Triton. A filter reads so few channels that there is no product to tile.

A tile is pixels by the filters of all the groups. Its lanes run the way that the images are contiguous.
"""

import triton
import triton.language as tl

from warpsmith.ops.conv.images import Array, Shape, along_pixels, at, finish, gather, locate
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.division import Divisor, divide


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
    pixels = locate(shape, down * TILE_M + tl.arange(0, TILE_M)[:, None])
    filters = across * TILE_N + tl.arange(0, TILE_N)[None, :]
    groups, exist = filters // FILTERS, filters < count
    wait_for_previous_kernel(STARTS_EARLY)

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for channel in range(shape.channels):
        for tap in tl.range(shape.taps, loop_unroll_factor=3):
            weights = tl.load(at(weight, (tap * shape.channels + channel, filters)), exist, 0.0)
            total += gather(x, shape, pixels, tap, groups, channel, exist, CHANNELS_LAST).to(tl.float32) * weights.to(
                tl.float32
            )
    addresses = at(out, (pixels.batch, pixels.row, pixels.col, groups, filters % FILTERS))
    addresses = addresses if CHANNELS_LAST else along_pixels(addresses)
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
    filters = across * TILE_N + tl.arange(0, TILE_N)[None, :]
    groups, exist = filters // FILTERS, filters < count
    wait_for_previous_kernel(STARTS_EARLY)

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(part * slice_steps, tl.minimum((part + 1) * slice_steps, tl.cdiv(shape.pixels, TILE_M))):
        pixels = locate(shape, step * TILE_M + tl.arange(0, TILE_M)[:, None])
        addresses = at(grad, (pixels.batch, pixels.row, pixels.col, groups, filters % FILTERS))
        addresses = addresses if CHANNELS_LAST else along_pixels(addresses)
        grads = tl.load(addresses, pixels.inside & exist, 0.0).to(tl.float32)
        total += grads * gather(x, shape, pixels, tap, groups, channel, exist, CHANNELS_LAST).to(tl.float32)
    tl.store(at(parts, (part, filters, column)), tl.sum(total, 0, keep_dims=True), exist)
