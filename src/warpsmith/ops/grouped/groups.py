"""How a block finds its work among groups whose sizes only the device knows. `groups.cuh` is its twin.

Units of work are numbered group after group, and a block takes every `num_programs`th. So it only ever moves forward,
and reads each offset once. The rows after the last offset are one more group, whose result is zero.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.primitives.tile_order import TileOrder, make_tile_order
from warpsmith.runtime.arguments import Const, Pointer
from warpsmith.runtime.problem import Operand

BAND = tl.constexpr(16)  # tile rows that are swept together, as in `primitives/tile_order.py`


class Groups(NamedTuple):
    """A kernel argument."""

    offsets: Any
    stride: Any
    number: Any
    rows: Any
    across: Any  # tiles along N
    TILE_M: Any


class Cursor(NamedTuple):
    group: Any
    start: Any
    end: Any
    first_unit: Any


def make_groups(offsets: Operand, rows: int, across: int, tile_m: int) -> tuple[Groups, int]:
    """Also the most units of work that there can be."""
    groups = Groups(
        Pointer(offsets.slot, offsets.dtype), offsets.strides[0], offsets.shape[0], rows, across, Const(tile_m)
    )
    return groups, min(ceil_div(rows, tile_m) + offsets.shape[0], rows) * across


def order_of_weights(groups: Groups, down: int) -> tuple[TileOrder, int]:
    """For the weights' gradient, whose units the host knows: `down` by `across` tiles for each group. And how many."""
    return make_tile_order(down, groups.across, BAND.value, True), groups.number * down * groups.across


@triton.jit
def end_of(groups: Groups, group: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Whatever the offsets hold, no group reaches outside the rows or into another."""
    offset = tl.load(groups.offsets + group * groups.stride, mask=group < groups.number, other=groups.rows)
    return tl.minimum(tl.maximum(offset, start), groups.rows).to(tl.int32)


@triton.jit
def first_group(groups: Groups) -> Cursor:
    zero = tl.cast(0, tl.int32)
    return Cursor(zero, zero, end_of(groups, zero, zero), zero)


@triton.jit
def seek(groups: Groups, cursor: Cursor, unit: tl.tensor) -> Cursor:
    """Moves on to the group of `unit`. If there is no such unit, the group's number is above `groups.number`."""
    group, start, end, first_unit = cursor
    units = tl.cdiv(end - start, groups.TILE_M) * groups.across
    while (unit >= first_unit + units) & (group <= groups.number):
        group, start, first_unit = group + 1, end, first_unit + units
        end = end_of(groups, group, start)
        units = tl.cdiv(end - start, groups.TILE_M) * groups.across
    return Cursor(group, start, end, first_unit)


@triton.jit
def tile_of(groups: Groups, cursor: Cursor, unit: tl.tensor) -> tl.tuple:
    """Its first row, and which tile along N it is."""
    index, band_tiles = unit - cursor.first_unit, BAND * groups.across
    top, within = index // band_tiles * BAND, index % band_tiles
    height = tl.minimum(tl.cdiv(cursor.end - cursor.start, groups.TILE_M) - top, BAND)
    return cursor.start + (top + within % height) * groups.TILE_M, within // height


@triton.jit
def reach(groups: Groups, cursor: Cursor, group: tl.tensor) -> Cursor:
    """Moves on to a group by its number."""
    current, start, end, first_unit = cursor
    while current < group:
        current, start = current + 1, end
        end = end_of(groups, current, start)
    return Cursor(current, start, end, first_unit)
