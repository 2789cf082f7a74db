"""Lets the kernels for Packed operands use the GEMM's schedule, epilogue and split of K."""

import math

from warpsmith.ops.gemm.problem import SLOTS, GemmProblem, describe
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem

EXTRA = SLOTS  # the first slot of the tensors that only this op has


def in_slots_of(problem: Problem, plan: Plan, *extras: str) -> Plan:
    """The op's own plan, from one whose slots are the GEMM's and then those of the tensors named in `extras`."""
    names = [*(name for name, _ in problem.tensors), *problem.scalars, "out"]
    order = ("a", "b", "bias", "c", "alpha", "beta", "out", "out", *extras)  # nothing is SAVED
    own = Plan(plan.device, problem.slots)
    own.include(plan, [names.index(name) for name in order])
    return own


def as_matrix(operand: Operand) -> Operand:
    """With all its dimensions but the last as rows. If there are several, it is contiguous."""
    if len(operand.shape) == 2:
        return operand
    *lead, cols = operand.shape or (1,)
    strides = () if lead else (0, *(operand.strides or (0,)))
    return Operand.of(operand.slot, operand.dtype, (math.prod(lead), cols), strides)._replace(aligned=operand.aligned)


def as_gemm(problem: Problem) -> GemmProblem:
    """`b` is the K x N transpose of the weight, in the strides of the op's `b`."""
    a, b, bias, c, out = problem.operands("a b bias c out")
    a, c, out = as_matrix(a), c and as_matrix(c), as_matrix(out)
    b = b.transposed()._replace(shape=(a.shape[1], out.shape[1]))
    return describe(a, b, out, bias, c, problem.activation)
