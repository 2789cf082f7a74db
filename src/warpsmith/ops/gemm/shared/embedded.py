"""Puts a GEMM, by whichever kernel an ordinary call would run, into the plan of another op."""

from warpsmith.ops.gemm.operators import gemm
from warpsmith.ops.gemm.problem import Matrix, describe, make_matrix
from warpsmith.runtime.call import choose
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand


def matrix_of(x: Operand) -> Matrix:
    """Its last two dimensions, with any before them as the batch."""
    return make_matrix(x, list(x.shape[:-2]), x.shape[-2], x.shape[-1], list(x.strides))


def add_gemm(
    plan: Plan,
    a: Operand,
    b: Operand,
    out: Operand,
    bias: Operand | None = None,
    c: Operand | None = None,
    activation: str | None = None,
    tf32: bool = False,
    alpha: int | None = None,
) -> None:
    """No operand may have an offset. `alpha` is the slot of a scalar, or else is 1, as `beta` is."""
    problem = describe(a, b, out, bias, c, activation, "tf32" if tf32 else "ieee")
    slots = [a.slot, b.slot, bias and bias.slot, c and c.slot, alpha, None, out.slot, None]
    plan.include(choose(gemm, problem, plan.device).plan(problem, plan.device), slots)
