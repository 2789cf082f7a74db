"""Lays out the launches of the layer: sort, the first product with its SwiGLU, the second, and the weighted sum."""

import math
from abc import abstractmethod

from warpsmith.ops._layout.mapping import made_dense
from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops._layout.tiled import add_launch
from warpsmith.ops._layout.walk import ABSENT, scratch
from warpsmith.ops.gemm.shared.embedded import matrix_of
from warpsmith.ops.gemm.shared.operands import extent, strided
from warpsmith.ops.grouped.problem import Grouped
from warpsmith.ops.moe.routing_kernel import moe_combine, moe_gather, moe_sort, moe_spread
from warpsmith.runtime.arguments import Const, Int
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Kernel, NoConfig
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem

_COLS = 2048
_SHORT_CHUNK, _LONG_CHUNK = 512, 8192


class LayerKernel(Kernel[Problem, NoConfig]):
    config_type = NoConfig

    @abstractmethod
    def add_product(self, plan: Plan, job: Grouped) -> None: ...

    def plan(self, problem: Problem, config: NoConfig, device: Device) -> Plan:
        plan = Plan(device, problem.slots)
        offsets, tokens, slots, out = problem.operands("offsets tokens slots out")
        weights, experts = (_dense(plan, problem, name) for name in ("weights", "experts"))
        (total,), k = tokens.shape, Const(weights.shape[-1])
        chunk = _SHORT_CHUNK if total <= 4 * _SHORT_CHUNK else _LONG_CHUNK
        arguments = (
            *(one.pointer for one in (experts, offsets, tokens, slots)),
            Int(total, math.gcd(weights.shape[-1], 4)),
            k,
            Const(chunk),
        )
        add_launch(plan, moe_sort, 4 if chunk == _SHORT_CHUNK else 16, (offsets.shape[0] + 1, 1, 1), arguments)
        if total == 0:
            return plan

        first, second = products(plan, problem)
        self.add_product(plan, first)
        self.add_product(plan, second)
        _add_combine(plan, second.out, weights.pointer, slots, out.view(-1, second.n), k)
        return plan


def _add_combine(plan: Plan, outputs: Operand, weights: object, slots: Operand, out: Operand, k: Const) -> None:
    arguments = (_strided(outputs), weights, slots.pointer, _strided(out), _width(out), k, Const(_COLS))
    add_launch(plan, moe_combine, 8, (out.shape[0], ceil_div(out.shape[1], _COLS), 1), arguments)


class Combine(Kernel[Problem, NoConfig]):
    name = "portable"
    summary = "Triton for sm_75 to sm_120, and the CPU: each row crosses the memory bus once, with no atomics"
    config_type = NoConfig

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return None

    def plan(self, problem: Problem, config: NoConfig, device: Device) -> Plan:
        plan, out = Plan(device, problem.slots), problem.out
        slots = _dense(plan, problem, "places")
        weights = _dense(plan, problem, "weights").pointer if problem.weights else ABSENT
        k = Const(slots.shape[1])
        if problem.op.name == "moe_combine":
            _add_combine(plan, problem.outputs, weights, slots, out, k)
            return plan
        dots = problem.weights_grad
        outputs, dots = (_strided(problem.outputs), dots.pointer) if dots else (ABSENT, ABSENT)
        arguments = (_strided(problem.grad), outputs, weights, slots.pointer, _strided(out), dots, _width(out), k)
        add_launch(plan, moe_spread, 4, (out.shape[0], 1, 1), (*arguments, Const(_COLS // 2)))
        return plan


def products(plan: Plan, problem: Problem) -> tuple[Grouped, Grouped]:
    x, gate_up, down, offsets, tokens = problem.operands("x gate_up down offsets tokens")
    x = x if len(x.shape) == 2 else _dense(plan, problem, "x").view(-1, x.shape[-1])
    inner, outputs = (scratch(plan, x.dtype, (*tokens.shape, width)) for width in down.shape[:0:-1])
    first = Grouped(x, gate_up.transposed(), offsets, inner, gated=True, sources=tokens)
    return first, Grouped(inner, down.transposed(), offsets, outputs)


def gathered(plan: Plan, job: Grouped) -> Grouped:
    """The job with no `sources`, after a launch that copies those rows together."""
    assert job.sources is not None
    rows = scratch(plan, job.a.dtype, (job.rows, job.k))
    arguments = (_strided(job.a), job.sources.pointer, _strided(rows), _width(rows), Const(_COLS))
    add_launch(plan, moe_gather, 4, (job.rows, ceil_div(job.k, _COLS), 1), arguments)
    plan.copies.append("x, once for each of its experts")
    return job._replace(a=rows, sources=None)


def _dense(plan: Plan, problem: Problem, name: str) -> Operand:
    return made_dense(plan, problem.operand(name), f"{name}, to make it contiguous")


def _strided(operand: Operand) -> tuple[object, ...]:
    return strided(matrix_of(operand), operand.slot)


def _width(operand: Operand) -> Int:
    return extent(operand.shape[1], matrix_of(operand))
