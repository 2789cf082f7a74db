"""Lays out the launches of softmax and the norms."""

import math
from typing import Any

import torch

from warpsmith.ops._layout.mapping import add_dense_copy
from warpsmith.ops._layout.reducing import ColumnsConfig, RowJob, add_rows, add_rows_and_columns
from warpsmith.ops._layout.tiled import TileConfig, TiledKernel
from warpsmith.ops._layout.walk import constant, fold
from warpsmith.ops.rows import norm_formulas, softmax_formulas
from warpsmith.runtime.arguments import Const
from warpsmith.runtime.kernel import Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem
from warpsmith.runtime.triton.compiler import TYPES

_SUMMARY = "Triton for sm_75 to sm_120, and for the CPU's interpreter: a row in registers, or cut among blocks"

# Each formula's tensors, in its order, and what stands in for those that may be left out.
_INPUTS = {
    "layer_norm": "x weight bias",
    "rms_norm": "x weight",
    "add_rms_norm": "x residual weight",
    "layer_norm_backward": "x grad weight",
    "rms_norm_backward": "x grad carried weight",
}
_ABSENT = {"weight": constant(1), "bias": constant(0), "carried": constant(0)}


class Softmax(TiledKernel):
    summary = _SUMMARY

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> TileConfig:
        name, out = problem.op.name, problem.out
        if name.endswith("backward"):
            inputs, scalars = problem.operands("y grad"), []
        else:
            inputs, scalars = [problem.first], [TYPES[torch.float32 if out.dtype == problem.first.dtype else out.dtype]]
        along = [problem.dim] if out.shape else []
        job = RowJob(softmax_formulas.FORMULAS[name], along, inputs, [out], tuple(map(Const, scalars)))
        return add_rows(plan, job, settings)


class Norm(TiledKernel):
    summary = _SUMMARY

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> TileConfig:
        return add_rows(plan, _norm_job(plan, problem, problem.operands(" ".join(problem.op.outputs))), settings)


class NormBackward(TiledKernel):
    summary = _SUMMARY
    config_type = ColumnsConfig

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> ColumnsConfig:
        out, *totals = (result for _, result in problem.results)
        job = _norm_job(plan, problem, [out])
        if not any(totals):
            return ColumnsConfig(*add_rows(plan, job, settings))
        return add_rows_and_columns(plan, job, [*totals, None][:2], settings)


def _norm_job(plan: Plan, problem: Problem, outputs: list[Any]) -> RowJob:
    name, out = problem.op.name, outputs[0]
    along = range(len(out.shape) - problem.dims, len(out.shape))

    def with_flat_rows(name: str) -> Operand:
        if (operand := problem.operand(name)) is None:
            return _ABSENT[name]
        if 0 in operand.shape:
            return Operand.of(operand.slot, operand.dtype, operand.shape)
        if not fold(out.shape, [out, operand], along)[1:]:
            return operand
        return add_dense_copy(plan, operand, f"{name}, because its normalised dimensions do not flatten to one")

    scalars: list[Any] = [problem.eps]
    if "rms" in name:
        scalars += [math.prod(out.shape[along.start :]), Const(problem.plus_one and problem.weight is not None)]
    if name == "add_rms_norm":
        scalars.append(Const(TYPES[outputs[1].dtype]))
    inputs = [with_flat_rows(one) for one in _INPUTS[name].split()]
    return RowJob(norm_formulas.FORMULAS[name], along, inputs, outputs, tuple(scalars))
