"""Moves tokens to their experts and back, in Triton. Nothing here uses an atomic, so every order is fixed."""

import triton
import triton.language as tl

from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.strided import Strided, addresses


@triton.jit
def chosen(experts: tl.tensor, assignments: tl.tensor, length: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Their experts: `count` for one that does not exist, and more than that beyond the last assignment."""
    found = tl.load(experts + assignments, mask=assignments < length)
    found = tl.where((found >= 0) & (found < count), found, count).to(tl.int32)
    return tl.where(assignments < length, found, count + 1)


@triton.jit
def moe_sort(
    experts: tl.tensor,
    offsets: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    length: tl.tensor,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A stable counting sort in one launch. Each block reads all the assignments from L2, and places one expert's."""
    expert, count = tl.program_id(0), tl.num_programs(0) - 1
    wait_for_previous_kernel(PDL)
    before = tl.zeros((CHUNK,), tl.int32)
    for first in range(0, length, CHUNK):
        before += (chosen(experts, first + tl.arange(0, CHUNK), length, count) < expert).to(tl.int32)
    end = tl.sum(before)
    for first in range(0, length, CHUNK):
        assignments = first + tl.arange(0, CHUNK)
        is_mine = chosen(experts, assignments, length, count) == expert
        places = end + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(slots + assignments, places, mask=is_mine)
        tl.store(tokens + places, assignments // K, mask=is_mine)
        end += tl.sum(is_mine.to(tl.int32))
    tl.store(offsets + expert, end, mask=expert < count)


@triton.jit
def moe_gather(
    x: Strided, tokens: tl.tensor, out: Strided, width: tl.tensor, COLS: tl.constexpr, PDL: tl.constexpr
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)
    wait_for_previous_kernel(PDL)
    row = tl.load(addresses(x, 0, tl.load(tokens + slot), cols), mask=cols < width)
    tl.store(addresses(out, 0, slot, cols), row, mask=cols < width)


@triton.jit
def weight_of(weights: tl.tensor, assignment: tl.tensor) -> tl.tensor:
    if weights is False:
        return 1.0
    else:
        return tl.load(weights + assignment).to(tl.float32)


@triton.jit
def moe_combine(
    outputs: Strided,
    weights: tl.tensor,
    slots: tl.tensor,
    out: Strided,
    width: tl.tensor,
    K: tl.constexpr,
    COLS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each token fetches its own rows, where rows that were scattered to it would add up in any order.

    The weights may be False, for ones.
    """
    token = tl.program_id(0)
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)
    wait_for_previous_kernel(PDL)
    acc = tl.zeros((COLS,), tl.float32)
    for i in tl.range(K, loop_unroll_factor=8):
        row = tl.load(addresses(outputs, 0, tl.load(slots + token * K + i), cols), mask=cols < width)
        acc += weight_of(weights, token * K + i) * row.to(tl.float32)
    tl.store(addresses(out, 0, token, cols), acc, mask=cols < width)


@triton.jit
def moe_spread(
    grad: Strided,
    outputs: Strided,
    weights: tl.tensor,
    slots: tl.tensor,
    out: Strided,
    dots: tl.tensor,
    width: tl.tensor,
    K: tl.constexpr,
    COLS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The gradients of `moe_combine`. A token's assignments are neighbours in the grid, so its row comes from L2.

    With `outputs` and `dots` False, it only sends each token to its slots.
    """
    assignment = tl.program_id(0)
    wait_for_previous_kernel(PDL)
    slot, weight = tl.load(slots + assignment), weight_of(weights, assignment)
    products = tl.zeros((COLS,), tl.float32)
    for first in range(0, width, COLS):
        cols = first + tl.arange(0, COLS)
        inside = cols < width
        row = tl.load(addresses(grad, 0, assignment // K, cols), mask=inside, other=0).to(tl.float32)
        if dots is not False:
            products += row * tl.load(addresses(outputs, 0, slot, cols), mask=inside, other=0).to(tl.float32)
        tl.store(addresses(out, 0, slot, cols), weight * row, mask=inside)
    if dots is not False:
        tl.store(dots + assignment, tl.sum(products))
