"""Lays out the launches of cross-entropy: each row's loss and their total, or the gradient."""

import math
from typing import NamedTuple

import torch

from warpsmith.ops._layout.mapping import NO_SETTINGS, add_map
from warpsmith.ops._layout.reducing import RowJob, add_rows
from warpsmith.ops._layout.tiled import TileConfig, TiledKernel, add_launch
from warpsmith.ops._layout.walk import ABSENT, Walk, constant, positions, scratch
from warpsmith.ops.loss import formulas
from warpsmith.ops.loss.operators import SAVED, class_dim, dlogits_unit
from warpsmith.runtime.arguments import Const, Int
from warpsmith.runtime.kernel import Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem

_SUMMARY = "Triton for sm_75 to sm_120, and for the CPU's interpreter: it reads the logits once"


class Logits(NamedTuple):
    """All of them or a part, with what belongs to their rows."""

    x: Operand
    target: Operand
    saved: Operand
    classes: int  # in all
    first_class: int = 0
    weight: Operand | None = None

    def by_row(self, operand: Operand) -> Operand:
        return operand.unsqueeze(class_dim(self.x)) if operand.shape else operand

    def statistics(self) -> list[Operand]:
        return [self.by_row(self.saved.select(i)) for i in range(len(SAVED))]

    def weights(self) -> Operand:
        weight = self.weight or constant(1)
        while self.weight and len(weight.shape) < len(self.x.shape) - class_dim(self.x):
            weight = weight.unsqueeze(1)
        return weight


def options_of(problem: Problem, classes: int) -> formulas.Options:
    smoothing = problem.smoothing if problem.smooths else ABSENT
    is_linear = "scale" in problem.scalars
    scale = problem.scale if is_linear else ABSENT
    softcap = problem.softcap if is_linear and problem.caps else ABSENT
    return formulas.Options(smoothing, Int(problem.ignore_index, wide=True), classes, scale, softcap)


class Portable(TiledKernel):
    summary = _SUMMARY

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> TileConfig:
        losses = problem.out if problem.reduction == "none" else None
        config = add_losses(plan, problem, _whole(problem), losses, settings)
        add_total(plan, problem)
        return config


class Backward(TiledKernel):
    summary = _SUMMARY

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> TileConfig:
        return add_dlogits(plan, problem, _whole(problem), problem.grad, problem.out, settings)


def add_losses(
    plan: Plan, problem: Problem, logits: Logits, losses: Operand | None, settings: Settings = NO_SETTINGS
) -> TileConfig:
    x, along, options = logits.x, [class_dim(logits.x)], options_of(problem, logits.classes)
    inputs = [x, logits.weights()]
    outputs = [losses and logits.by_row(losses), *logits.statistics()]
    if logits.target.dtype.is_floating_point:
        job = RowJob(formulas.SOFT_ROW_LOSSES, along, [*inputs, logits.target], outputs, (options,))
        return add_rows(plan, job, settings)
    target = logits.by_row(logits.target)
    picked = [logits.by_row(scratch(plan, torch.float32, logits.target.shape)) for _ in inputs]
    walk = Walk(x.shape, [*inputs, target, *picked], along)
    arguments = (walk.views(inputs), *walk.views([target]), walk.views(picked), options, walk.tiling(32, 1, 1))
    add_launch(plan, formulas.pick, 1, walk.grid(32, 1), arguments)
    return add_rows(plan, RowJob(formulas.ROW_LOSSES, along, [*inputs, target, *picked], outputs, (options,)), settings)


def add_total(plan: Plan, problem: Problem) -> None:
    if (reduction := problem.reduction) != "none":
        saved = flat_saved(problem)
        inputs = [saved.select(SAVED.index(name)) for name in ("loss", "own")]
        add_rows(
            plan, RowJob(formulas.TOTAL_LOSS, [0], inputs, problem.operands("out count"), (Const(reduction == "mean"),))
        )


def add_dlogits(
    plan: Plan, problem: Problem, logits: Logits, grad: Operand | None, out: Operand, settings: Settings = NO_SETTINGS
) -> TileConfig:
    """With no `grad`, the gradient of each row's own loss, times `dlogits_unit` and without the logits' scale."""
    x, dim = logits.x, class_dim(logits.x)
    _, largest, pull, own = logits.statistics()
    if logits.target.dtype.is_floating_point:
        function, inputs = formulas.soft_logits_grad, [x, logits.target, logits.weights(), largest, pull]
    else:
        function, classes = formulas.logits_grad, positions(x.shape, dim, logits.first_class)
        inputs = [x, classes, logits.by_row(logits.target), logits.weights(), largest, pull, own]
    if grad:
        inputs += [logits.by_row(grad), problem.operand("count") or constant(1)]
    else:
        inputs += [constant(dlogits_unit(out.dtype)), constant(1)]
    scalars = [options_of(problem, logits.classes)] + [Const(grad is not None)] * (function is formulas.logits_grad)
    return add_map(plan, function, inputs, [out], scalars, settings, dim)


def flat_saved(problem: Problem) -> Operand:
    """The forward pass made it, so it is dense."""
    saved = problem.saved
    return Operand.of(saved.slot, saved.dtype, (math.prod(saved.shape[:-1]), len(SAVED)))


def _whole(problem: Problem) -> Logits:
    x, target, saved, weight = problem.operands("x target saved weight")
    return Logits(x, target, saved, x.shape[class_dim(x)], weight=weight)
