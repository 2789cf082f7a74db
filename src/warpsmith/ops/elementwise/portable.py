"""Lays out the launch of each elementwise op."""

from warpsmith.ops._layout.mapping import add_map
from warpsmith.ops._layout.reducing import add_sum
from warpsmith.ops._layout.tiled import TileConfig, TiledKernel
from warpsmith.ops.elementwise import formulas
from warpsmith.ops.elementwise.gates import Gate
from warpsmith.primitives.mapping import copy
from warpsmith.runtime.arguments import Const
from warpsmith.runtime.kernel import Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem


class Portable(TiledKernel):
    summary = "Triton for sm_75 to sm_120, and for the CPU's interpreter: any strides, in one pass"

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> TileConfig:
        name, outputs = problem.op.name, [result for _, result in problem.results]
        inputs = [operand for _, operand in problem.tensors if operand]
        scalars = [problem.scalar(one) for one in problem.scalars]
        if name == "transpose":
            return add_map(plan, copy, [problem.first.transposed()], outputs, settings=settings)
        if name == "add_backward":
            return add_sum(plan, problem.first, problem.out, scalars[0], settings)
        if name == "add" and problem.y:  # or else the number takes its place
            scalars = [problem.alpha]
        if dict(problem.modes).get("approximate") == "tanh":
            name = name.replace("gelu", "gelu_tanh")
        return add_map(plan, getattr(formulas, name), inputs, outputs, scalars, settings)


class Gated(TiledKernel):
    summary = Portable.summary

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> TileConfig:
        scalars = [problem.slope, problem.limit, problem.shift, Const(problem.activation)]
        factors = _factors(problem, problem.gate, problem.up)
        if problem.op.name == "glu":
            return add_map(plan, formulas.glu, factors, [problem.out], scalars, settings)
        outputs = [*_factors(problem, problem.out, problem.up_grad), problem.result]
        return add_map(plan, formulas.glu_backward, [problem.grad, *factors], outputs, scalars, settings)


def _factors(problem: Problem, gate: Operand, up: Operand | None) -> list[Operand]:
    if up is not None:
        return [gate, up]
    width = gate.shape[-1]
    return [gate.take(-1, range(width)[part]) for part in Gate(problem.activation, problem.layout).parts(width)]
