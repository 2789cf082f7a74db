"""Lays out the launches of top-k: one for each level of the pyramid, and one to come down it."""

from typing import NamedTuple

import torch

from warpsmith.ops.common.mapping import add_map, map_tile
from warpsmith.ops.common.problem import Operand, Problem
from warpsmith.ops.common.rounding import ceil_div, power_of_two
from warpsmith.ops.common.tiled import TileConfig, TiledKernel, add_launch, warps_for
from warpsmith.ops.common.walk import ABSENT, Walk, constant, scratch
from warpsmith.ops.topk.portable_kernel import climb, descend, pick, scatter
from warpsmith.ops.topk.selecting import best, best_in_turn
from warpsmith.primitives.mapping import copy
from warpsmith.primitives.walk import View
from warpsmith.runtime.arguments import Const, Int, Pointer
from warpsmith.runtime.kernel import Settings
from warpsmith.runtime.plan import Plan

_MOST_TURNS, _MOST_TURN_KEYS = 16, 4096  # for `best_in_turn`: k, and k times the length of a row
_SORTED, _NARROWED, _MOST_CANDIDATES = 256, 8192, 16384  # of a row on one level
_LEAST_FAN, _MOST_FAN = 8, 128
_SCATTERED = 128  # by a block, one for each thread


class TopkConfig(NamedTuple):
    fan: int = 2  # the nodes under each node of the pyramid
    tile_rows: int = 1  # of a launch that needs no pyramid
    warps: int = 1  # of the last launch


class Portable(TiledKernel):
    summary = "Triton for sm_75 to sm_120, and for the CPU's interpreter: a pyramid of maxima, bisection, and a sort"
    config_type = TopkConfig

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> TopkConfig:
        dim, k, largest = problem.mode("dim"), int(problem.mode("k")), Const(problem.mode("largest"))
        x, values, indices = (_with_columns(one, dim) for one in problem.operands("x out indices"))
        walk = Walk(x.shape, [x, values, indices], [dim])
        kept, cols = max(2, power_of_two(k)), power_of_two(walk.cols)
        fan = settings.get("fan", _fan(kept, cols))
        if fan < 2 or fan & (fan - 1) or kept * fan > _MOST_CANDIDATES:
            raise ValueError(f"for k = {k}, fan must be a power of two from 2 to {_MOST_CANDIDATES // kept}, got {fan}")
        of_x, *outputs = walk.views([x, values, indices])
        # Either kernel is a long chain of steps. Where the rows are too few to hide that, more threads shorten it.
        is_few = walk.bands(1) < 2 * plan.device.sms

        in_turn = kept <= _MOST_TURNS and kept * cols <= _MOST_TURN_KEYS
        if in_turn or cols <= max(_SORTED, kept):
            cols, a_thread = max(cols, kept), 2 if is_few else 8
            warps = 1 if in_turn else min(warps_for(cols, a_thread), 16)
            rows = max(1, 32 * a_thread // cols)
            rows, _, warps = TileConfig(rows, cols, warps).but(settings)
            constants = (Const(kept), Const(best_in_turn if in_turn else best), largest)
            arguments = (of_x, (*outputs,), k, walk.tiling(rows, cols, 1), *constants)
            add_launch(plan, pick, warps, walk.grid(rows, 1), arguments)
            return TopkConfig(fan, rows, warps)

        sizes = [walk.cols]
        while sizes[-1] > kept * fan:
            sizes.append(ceil_div(sizes[-1], fan))
        pyramid = _add_pyramid(plan, walk, x, sizes[1:], fan, largest) if sizes[1:] else None
        candidates = min(kept * fan, cols)
        warps = (
            TileConfig(1, candidates, warps_for(candidates, 8 if kept > 1024 else 16 if is_few else 32))
            .but(settings)
            .warps
        )
        winners = Pointer(plan.allocate(4 * walk.bands(1) * len(sizes) * k), torch.int32, True)
        arguments = (of_x, (*outputs,), k, walk.tiling(1, candidates, 1), pyramid, winners, walk.cols, len(sizes) - 1)
        constants = (Const(kept), Const(fan.bit_length() - 1), Const(min(32 * warps, candidates)), largest)
        add_launch(plan, descend, warps, walk.grid(1, 1), (*arguments, *constants))
        return TopkConfig(fan, 1, warps)


class Backward(TiledKernel):
    summary = "Triton for sm_75 to sm_120, and for the CPU's interpreter: zeros, and then a scatter"

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> TileConfig:
        dim = problem.mode("dim")
        grad, indices, out = (_with_columns(one, dim) for one in problem.operands("grad indices out"))
        config = add_map(plan, copy, [constant(0)], [out], settings=settings)
        walk = Walk(grad.shape, [indices, grad, out], [dim])
        tile_cols = min(power_of_two(walk.cols), _SCATTERED)
        tile_rows, warps, across = _SCATTERED // tile_cols, _SCATTERED // 32, ceil_div(walk.cols, tile_cols)
        arguments = (*walk.views([grad, indices, out]), out.shape[dim], walk.tiling(tile_rows, tile_cols, across or 1))
        add_launch(plan, scatter, warps, walk.grid(tile_rows, across), arguments)
        return config


def _with_columns(operand: Operand, dim: int) -> Operand:
    """So that neither a single column nor a tensor of no dimensions is taken for a broadcast."""
    operand = operand if operand.shape else operand.unsqueeze(0)
    strides = [1 if i == dim and operand.shape[i] == 1 else step for i, step in enumerate(operand.strides)]
    return operand._replace(strides=tuple(strides))


def _fan(kept: int, cols: int) -> int:
    """The least with which one level is enough: it has cols / fan nodes, and the row then has kept * fan candidates."""
    return min(max(1 << (cols // kept).bit_length() // 2, _LEAST_FAN), _MOST_FAN, _NARROWED // kept)


def _add_pyramid(plan: Plan, walk: Walk, below: Operand, sizes: list[int], fan: int, largest: Const) -> View:
    """The levels of these sizes, from the input up."""
    start, pitch = sum(sizes), 8 * ceil_div(sum(sizes), 8)
    pyramid = scratch(plan, torch.int32, (walk.bands(1), pitch))
    whole = View(pyramid.pointer, ABSENT, (), Int(pitch, wide=True), ABSENT)
    for size in sizes:
        start -= size
        tile_rows, tile_cols, warps = map_tile(walk)
        if not walk.is_transposed and walk.cols >= 4 * tile_cols:  # it only reads, so it needs more in flight
            tile_cols *= 4
        tile_rows, tile_cols = max(1, tile_rows * tile_cols // max(tile_cols, fan)), max(tile_cols, fan)
        across = ceil_div(walk.cols, tile_cols)
        arguments = (
            *walk.views([below]),
            whole._replace(offset=start),
            size,
            walk.tiling(tile_rows, tile_cols, across),
        )
        add_launch(plan, climb, warps, walk.grid(tile_rows, across), (*arguments, Const(fan), largest))
        below = pyramid.narrow(1, start, size)
        walk = Walk(below.shape, [below], [1])
    return whole
