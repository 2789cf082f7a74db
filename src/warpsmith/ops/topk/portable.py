"""Lays out the launches of top-k: one for each level of the pyramid, and one to come down it."""

from typing import NamedTuple

import torch

from warpsmith.ops.common.mapping import add_map, map_tile
from warpsmith.ops.common.problem import Operand, Problem
from warpsmith.ops.common.rounding import ceil_div, power_of_two
from warpsmith.ops.common.tiled import TileConfig, TiledKernel, add_launch, warps_for
from warpsmith.ops.common.walk import ABSENT, Walk, constant, scratch
from warpsmith.ops.topk.narrowing_kernel import narrow
from warpsmith.ops.topk.portable_kernel import climb, descend, scatter
from warpsmith.primitives.mapping import copy
from warpsmith.primitives.walk import View
from warpsmith.runtime.arguments import Const, Int, Pointer
from warpsmith.runtime.kernel import Settings
from warpsmith.runtime.plan import Plan

_MOST_SORTED_K = 128
_SORTED, _NARROWED, _MOST_CANDIDATES = 256, 8192, 16384  # of a row on one level
_LEAST_FAN, _MOST_FAN = 8, 32
_SCATTERED = 128  # by a block, one for each thread


class TopkConfig(NamedTuple):
    fan: int = 2  # the nodes under each node of the pyramid
    tile_rows: int = 1  # these two are for the launch that sorts
    warps: int = 1


class Level(NamedTuple):
    walk: Walk
    nodes: Operand


class Portable(TiledKernel):
    summary = "Triton for sm_75 to sm_120, and for the CPU's interpreter: a pyramid of maxima, and bitonic sorts"
    config_type = TopkConfig

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> TopkConfig:
        dim, k, largest = problem.mode("dim"), int(problem.mode("k")), Const(problem.mode("largest"))
        x, values, indices = (_with_columns(one, dim) for one in problem.operands("x out indices"))
        walk = Walk(x.shape, [x, values, indices], [dim])
        kept, sorts = max(2, power_of_two(k)), k <= _MOST_SORTED_K
        fan = settings.get("fan", min(max(_LEAST_FAN, _SORTED // kept) if sorts else _NARROWED // kept, _MOST_FAN))
        if fan < 2 or fan & (fan - 1) or kept * fan > _MOST_CANDIDATES:
            raise ValueError(f"for k = {k}, fan must be a power of two from 2 to {_MOST_CANDIDATES // kept}, got {fan}")

        sizes = [walk.cols]
        while sizes[-1] > kept * fan:
            sizes.append(ceil_div(sizes[-1], fan))
        levels = _add_pyramid(plan, Level(walk, x), sizes[1:], fan, largest)
        candidates, pyramid, winners = kept * fan if sizes[1:] else max(kept, power_of_two(walk.cols)), None, None
        if not sorts and candidates > kept:
            candidates, winners = kept, _add_narrowing(plan, levels, k, fan, largest)
        elif sizes[1:]:
            top = levels[-1].nodes
            pyramid = View(top.pointer, ABSENT, (), Int(_pitch(sizes[1:]), wide=True), ABSENT)

        # A sort is a long chain of steps. Where the rows are too few to hide that, more threads shorten it.
        a_thread = 2 if walk.bands(1) < 2 * plan.device.sms else 4 if sizes[1:] else 8
        tile_rows = max(1, 32 * a_thread // candidates)
        warps = min(warps_for(tile_rows * candidates, a_thread), 16)
        tile_rows, _, warps = TileConfig(tile_rows, candidates, warps).but(settings)
        of_x, *outputs = walk.views([x, values, indices])
        arguments = (of_x, pyramid, winners, *outputs, walk.cols, len(sizes) - 1, k)
        constants = (walk.tiling(tile_rows, candidates, 1), Const(kept), Const(fan.bit_length() - 1), largest)
        add_launch(plan, descend, warps, walk.grid(tile_rows, 1), (*arguments, *constants))
        return TopkConfig(fan, tile_rows, warps)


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


def _pitch(sizes: list[int]) -> int:
    return 8 * ceil_div(sum(sizes), 8)


def _add_pyramid(plan: Plan, bottom: Level, sizes: list[int], fan: int, largest: Const) -> list[Level]:
    """All the levels, from the input up."""
    levels, start, pitch = [bottom], sum(sizes), _pitch(sizes)
    pyramid = scratch(plan, torch.int32, (bottom.walk.bands(1), pitch)) if sizes else bottom.nodes
    for size in sizes:
        (walk, below), start = levels[-1], start - size
        tile_rows, tile_cols, warps = map_tile(walk)
        if not walk.is_transposed and walk.cols >= 4 * tile_cols:  # it only reads, so it needs more in flight
            tile_cols *= 4
        tile_rows, tile_cols = max(1, tile_rows * tile_cols // max(tile_cols, fan)), max(tile_cols, fan)
        across = ceil_div(walk.cols, tile_cols)
        level = View(pyramid.pointer, start, (), Int(pitch, wide=True), ABSENT)
        arguments = (*walk.views([below]), level, size, walk.tiling(tile_rows, tile_cols, across), Const(fan), largest)
        add_launch(plan, climb, warps, walk.grid(tile_rows, across), arguments)
        nodes = pyramid.narrow(1, start, size)
        levels.append(Level(Walk(nodes.shape, [nodes], [1]), nodes))
    return levels


def _add_narrowing(plan: Plan, levels: list[Level], k: int, fan: int, largest: Const) -> Pointer | None:
    """Where the launches leave the best k of each row of the input."""
    winners = None
    for walk, nodes in reversed(levels):
        above, winners = winners, Pointer(plan.allocate(4 * walk.bands(1) * k), torch.int32, True)
        candidates = power_of_two(k * fan if above else walk.cols)
        arguments = (*walk.views([nodes]), above, winners, walk.cols, k, walk.tiling(1, candidates, 1))
        add_launch(plan, narrow, warps_for(candidates, 16), walk.grid(1, 1), (*arguments, Const(fan), largest))
    return winners
