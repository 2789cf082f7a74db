"""Lays out and launches the kernels of `experts_kernel.py`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith.ops._layout.rounding import ceil_div, power_of_two
from warpsmith.ops._layout.tiled import ProductConfig, add_launch
from warpsmith.ops.decoding.experts_kernel import Weights, choose_experts, mix_experts, multiply_by_experts
from warpsmith.ops.decoding.launching import is_aligned, launch
from warpsmith.ops.elementwise.gates import Gate
from warpsmith.runtime.arguments import ALIGNMENT, WIDE, Const, Int, Pointer, Scalar
from warpsmith.runtime.device import KIB, Device
from warpsmith.runtime.plan import Plan

MOST_EXPERTS = 1024
MOST_CHOICES = 16  # of each token

_MIXED_COLUMNS = 256
_X, _CHOSEN, _SHARES, _RESIDUAL, _OUT, _SLOPE, _LIMIT, _SHIFT, _STACKS = range(9)  # slots. Each stack has two


class Stack(NamedTuple):
    """One linear layer of every expert."""

    weight: Tensor  # (experts, outputs, inputs), with any strides
    bias: Tensor | None = None  # (experts, outputs), contiguous

    def fits(self, dtype: torch.dtype) -> bool:
        """Whether `mix` can multiply rows of that dtype by it."""
        reach = sum(size * stride for size, stride in zip(self.weight.shape[1:], self.weight.stride()[1:], strict=True))
        has_plain_bias = self.bias is None or (self.bias.is_contiguous() and self.bias.shape == self.weight.shape[:2])
        return self.weight.dtype == dtype and self.weight.numel() > 0 and reach < WIDE and has_plain_bias


def route(logits: Tensor, top: int, renormalizes: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The softmax at each token's `top` experts, in `dtype`, and those experts, the best first.

    If it `renormalizes`, the softmax is over those alone.
    """
    tokens, experts = logits.shape
    shares, chosen = logits.new_empty(tokens, top, dtype=dtype), logits.new_empty(tokens, top, dtype=torch.int64)
    problem = (logits.dtype, dtype, tokens, experts, top, renormalizes)
    launch(plan_routing, problem, (logits.contiguous(), shares, chosen))
    return shares, chosen


def plan_routing(
    device: Device, given: torch.dtype, wanted: torch.dtype, tokens: int, experts: int, top: int, renormalizes: bool
) -> Plan:
    plan = Plan(device, 3)
    constants = map(Const, (experts, top, renormalizes, power_of_two(experts), power_of_two(top)))
    pointers = Pointer(0, given), Pointer(1, wanted), Pointer(2, torch.int64)
    add_launch(plan, choose_experts, 1, (tokens, 1, 1), (*pointers, *constants))
    return plan


def mix(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    gate_up: Stack,
    down: Stack,
    gate: Gate,
    residual: Tensor | None = None,
    configs: tuple[ProductConfig, ProductConfig] | None = None,
) -> Tensor:
    """For each row of `x`, the residual and the weighted sum of its experts' gated MLPs.

    `chosen` and `shares` have the shape (tokens, choices). An expert that does not exist adds nothing.
    """
    x = x if x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0 else x.clone(memory_format=torch.contiguous_format)
    out = x.new_empty(x.shape)
    inputs = x, chosen.contiguous(), shares.contiguous(), None if residual is None else residual.contiguous()
    scalars = gate.slope, math.inf if gate.limit is None else gate.limit, gate.shift
    tokens, top = chosen.shape
    experts, hidden, inner = down.weight.shape
    problem = _Problem(
        (x.dtype, chosen.dtype, shares.dtype),
        tokens,
        top,
        experts,
        hidden,
        inner,
        (_weights(gate_up, _STACKS), _weights(down, _STACKS + 2)),
        gate,
        residual is not None,
    )
    launch(plan_mixture, (problem, configs), (*inputs, out, *scalars, *gate_up, *down))
    return out


class _Problem(NamedTuple):
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]  # of the rows, the choices and the shares
    tokens: int
    top: int
    experts: int
    hidden: int
    inner: int
    weights: tuple[Weights, Weights]
    gate: Gate
    has_residual: bool


def _size(value: int) -> Int:
    return Int(value, 1 if value % 8 else 8)


def _weights(stack: Stack, slot: int) -> Weights:
    weight, bias = stack
    pointer = Pointer(slot, weight.dtype, is_aligned(weight) or is_aligned(weight.mT))
    across, down, along = (Const(1) if stride == 1 else _size(stride) for stride in weight.stride())
    return Weights(pointer, across, down, along, None if bias is None else Pointer(slot + 1, bias.dtype))


def configure(problem: _Problem, columns: int, device: Device) -> ProductConfig:
    """For a weight with so many columns. Two programs fit an SM, so that one loads while the other starts or ends."""
    assignments, itemsize = problem.tokens * problem.top, problem.dtypes[0].itemsize
    tile_m = 16 if min(2 * assignments // problem.experts, problem.tokens) <= 16 else 32
    busy = min(assignments, problem.experts)
    tile_n = 64 if busy * ceil_div(columns, 64) >= device.sms else 32
    tile_k = 256 // itemsize
    stages = (device.shared_bytes // 2 - KIB) // ((tile_m + tile_n) * tile_k * itemsize)
    return ProductConfig(tile_m, tile_n, tile_k, min(max(stages, 2), 4), 4)


def plan_mixture(device: Device, problem: _Problem, configs: tuple[ProductConfig, ProductConfig] | None = None) -> Plan:
    dtype, chosen_dtype, shares_dtype = problem.dtypes
    assignments, experts, hidden, inner = problem.tokens * problem.top, problem.experts, problem.hidden, problem.inner
    plan = Plan(device, _STACKS + 4)
    chosen = Pointer(_CHOSEN, chosen_dtype)
    middle = Pointer(plan.allocate(assignments * inner * dtype.itemsize), dtype, True)
    outputs = Pointer(plan.allocate(assignments * hidden * 4), torch.float32, True)

    scalars = Scalar(_SLOPE), Scalar(_LIMIT), Scalar(_SHIFT)

    def add_product(index: int, x: Pointer, a_row: int, gate: Gate | None, out: Pointer, n: int, k: int) -> None:
        columns = n if gate is None else 2 * n
        config = configs[index] if configs else configure(problem, columns, device)
        grid = (ceil_div(columns, config.tile_n), min(assignments, experts), 1)
        arguments = (x, chosen, problem.weights[index], scalars, out, assignments, experts, _size(n), _size(k))
        formula = (None, None) if gate is None else (gate.layout, gate.activation)
        tiles = max(power_of_two(assignments), 32), config.tile_m, config.tile_n, config.tile_k
        constants = map(Const, (*formula, a_row, assignments < experts, *tiles))
        add_launch(plan, multiply_by_experts, config.warps, grid, (*arguments, *constants), stages=config.stages)

    add_product(0, Pointer(_X, dtype, True), problem.top, problem.gate, middle, inner, hidden)
    add_product(1, middle, 1, None, outputs, hidden, inner)
    residual = Pointer(_RESIDUAL, dtype) if problem.has_residual else None
    pointers = outputs, chosen, Pointer(_SHARES, shares_dtype), residual, Pointer(_OUT, dtype, True)
    sizes = experts, _size(hidden), Const(problem.top), Const(power_of_two(problem.top)), Const(_MIXED_COLUMNS)
    add_launch(plan, mix_experts, 2, (ceil_div(hidden, _MIXED_COLUMNS), problem.tokens, 1), (*pointers, *sizes))
    return plan
