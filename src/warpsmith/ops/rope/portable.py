"""Lays out the launches of RoPE: the rotation, and a copy of any channels beyond it."""

from warpsmith.ops._layout.mapping import NO_SETTINGS, add_map
from warpsmith.ops._layout.tiled import TileConfig, TiledKernel
from warpsmith.ops._layout.walk import positions
from warpsmith.ops.rope.formulas import rotate_halves, rotate_neighbours
from warpsmith.primitives.mapping import copy
from warpsmith.runtime.arguments import Const
from warpsmith.runtime.kernel import Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem

_CHANNELS = 3


class Portable(TiledKernel):
    summary = "Triton for sm_75 to sm_120, and for the CPU's interpreter: a tile's heads share one read of the tables"

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> TileConfig:
        x, out = problem.first, problem.out
        cos, sin = (table.unsqueeze(len(table.shape) - 2) for table in problem.operands("cos sin"))
        width, is_backward = cos.shape[-1], problem.op.name == "rope_backward"
        if rest := x.shape[-1] - width:
            add_map(plan, copy, [x.narrow(-1, width, rest)], [out.narrow(-1, width, rest)])
        if problem.interleaved and width:
            if settings.get("tile_cols") == 1:
                raise ValueError("tile_cols must be at least 2, so that a tile holds whole pairs")
            x, out = x.narrow(-1, 0, width), out.narrow(-1, 0, width)
            inputs = [positions(x.shape, _CHANNELS), x, cos, sin]
            return add_map(plan, rotate_neighbours, inputs, [out], [Const(is_backward)], settings, along=_CHANNELS)
        return add_rotation(plan, x, cos, sin, out, is_backward, settings)


def add_rotation(
    plan: Plan,
    x: Operand,
    cos: Operand,
    sin: Operand,
    out: Operand,
    is_backward: bool = False,
    settings: Settings = NO_SETTINGS,
) -> TileConfig:
    """Of halves. x has four dimensions, to which the tables broadcast, and may be `out`."""
    half = cos.shape[-1] // 2
    halves = [one.narrow(-1, start, half) for one in (x, cos, sin, out) for start in (0, half)]
    return add_map(plan, rotate_halves, halves[:6], halves[6:], [Const(is_backward)], settings, along=_CHANNELS)
