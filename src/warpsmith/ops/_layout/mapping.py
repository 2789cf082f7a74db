"""Lays out a launch of the elementwise kernel."""

import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

from warpsmith.ops._layout.rounding import ceil_div, power_of_two
from warpsmith.ops._layout.tiled import TileConfig, add_launch, warps_for
from warpsmith.ops._layout.walk import Walk, scratch
from warpsmith.primitives.mapping import copy, copy_arrays, map_elements
from warpsmith.runtime.arguments import ALIGNMENT, Const, Int
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand
from warpsmith.runtime.program import Runner

NO_SETTINGS: Settings = MappingProxyType({})

_THREADS = 128
_FLAT_TILE = 8 * _THREADS
_TRANSPOSED_RUN, _TRANSPOSED_COLS = 256, 64  # the bytes that it reads of a column, and the elements it writes of a row


def add_map(
    plan: Plan,
    function: Any,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand | None],
    scalars: Sequence[Any] = (),
    settings: Settings = NO_SETTINGS,
    along: int | None = None,
) -> TileConfig:
    """`outputs = function(*inputs, *scalars)`, with the inputs broadcast. A tile's columns run `along` a dimension."""
    shape = next(one.shape for one in outputs if one)
    walk = Walk(shape, [*outputs, *inputs], None if along is None else [along])
    tile_rows, tile_cols, warps = config = map_tile(walk).but(settings)
    across = ceil_div(walk.cols, tile_cols)
    tiling = walk.tiling(tile_rows, tile_cols, max(1, across))
    arguments = (walk.views(inputs), tuple(scalars), walk.views(outputs), tiling, Const(function))
    add_launch(plan, map_elements, warps, walk.grid(tile_rows, across), (*arguments, Const(walk.is_ragged)))
    return config


def add_dense_copy(plan: Plan, operand: Operand, note: str) -> Operand:
    plan.copies.append(note)
    add_map(plan, copy, [operand], [dense := scratch(plan, operand.dtype, operand.shape)])
    return dense


def load_copies(device: Device, pairs: Sequence[tuple[Operand, Operand]]) -> Runner:
    """From each source to its target, which has no gaps. Those whose two are laid out alike share one launch."""
    plan = Plan(device, 2 * len(pairs))
    flat = [(x.pointer, y.pointer, Int(math.prod(x.shape), wide=True)) for x, y in pairs if x.strides == y.strides]
    if flat:
        grid = (sum(ceil_div(count.value, _FLAT_TILE) for _, _, count in flat), 1, 1)
        add_launch(plan, copy_arrays, _THREADS // 32, grid, (*zip(*flat, strict=True), Const(_FLAT_TILE)))
    for source, target in pairs:
        if source.strides != target.strides:
            add_map(plan, copy, [source], [target])
    return plan.load()


def made_dense(plan: Plan, operand: Operand, note: str) -> Operand:
    """The operand if it is dense from the start of its tensor, or else a copy that is."""
    return operand if operand.is_dense and not operand.offset else add_dense_copy(plan, operand, note)


def map_tile(walk: Walk) -> TileConfig:
    a_thread = ALIGNMENT // walk.itemsize  # one vector of each input: an SM's 2048 threads keep 32 KB in flight
    elements, rows, cols = _THREADS * a_thread, power_of_two(walk.rows), power_of_two(walk.cols)
    if walk.is_transposed:
        side = _TRANSPOSED_RUN // walk.itemsize
        elements, a_thread = side * _TRANSPOSED_COLS, 2 * a_thread
        tile_cols = min(cols, elements // min(rows, side))
    elif walk.rows == 1:  # any length gets the same code
        tile_cols = elements
    else:
        tile_cols = min(cols, elements)
    tile_rows = min(rows, elements // tile_cols)
    return TileConfig(tile_rows, tile_cols, warps_for(tile_rows * tile_cols, a_thread))
