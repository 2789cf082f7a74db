"""Puts a GEMM, by whichever kernel an ordinary call would run, into the plan of another op."""

from typing import NamedTuple

from warpsmith.ops.common.problem import Operand
from warpsmith.ops.gemm.choose import choose
from warpsmith.ops.gemm.problem import GemmProblem, Matrix, TensorFacts, describe, make_matrix
from warpsmith.ops.gemm.request import Request
from warpsmith.runtime.device import NOWHERE
from warpsmith.runtime.plan import Plan


class Addends(NamedTuple):
    bias: Operand | None = None
    c: Operand | None = None
    activation: str | None = None


def _facts(x: Operand) -> TensorFacts:
    return TensorFacts(x.shape, x.strides, x.dtype, NOWHERE, not x.aligned)


def matrix_of(x: Operand) -> Matrix:
    """Its last two dimensions, with any before them as the batch."""
    return make_matrix(_facts(x), list(x.shape[:-2]), x.shape[-2], x.shape[-1], list(x.strides))


def problem_of(a: Operand, b: Operand, out: Operand, tf32: bool, addends: Addends) -> GemmProblem:
    """No operand may have an offset."""
    facts = (x and _facts(x) for x in (a, b, *addends[:2], out))
    modes = (addends.activation, None, "tf32" if tf32 else "ieee", None)
    return describe(Request._make((*facts, 1.0, 1.0, *modes)), out.shape)


def add_gemm(plan: Plan, a: Operand, b: Operand, out: Operand, tf32: bool, addends: Addends) -> None:
    problem = problem_of(a, b, out, tf32, addends)
    slots = [x and x.slot for x in (a, b, *addends[:2], out, None, None, None)]
    plan.include(choose(problem, plan.device).plan(problem, plan.device), slots)
