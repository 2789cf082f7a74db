"""`linear_cross_entropy` on the Hopper GEMM, whose epilogue does what would take passes over the logits."""

from pathlib import Path
from typing import Any

import torch

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops._layout.specialised import hopper_refusal
from warpsmith.ops._layout.tiled import add_launch
from warpsmith.ops.gemm.hopper.choice import choose_config
from warpsmith.ops.gemm.hopper.config import HopperConfig
from warpsmith.ops.gemm.hopper.epilogue import Epilogue, matrix_argument, matrix_type
from warpsmith.ops.gemm.hopper.layout import add_hopper
from warpsmith.ops.gemm.hopper.source import C_TYPES
from warpsmith.ops.gemm.problem import GemmProblem, describe
from warpsmith.ops.gemm.shared.embedded import matrix_of
from warpsmith.ops.gemm.shared.operands import strided
from warpsmith.ops.gemm.shared.tma import readable
from warpsmith.ops.loss import hopper_kernel
from warpsmith.ops.loss.chunked import Forward, Part, flat_x, tokens_at_a_time
from warpsmith.ops.loss.operators import VECTOR, dlogits_pitch, dlogits_unit
from warpsmith.ops.loss.portable import options_of
from warpsmith.runtime.arguments import WIDE, Const, Int, Pointer, Scalar
from warpsmith.runtime.cuda.kernel import compiler_refusal
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Kernel, Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem

_HEADER = Path(__file__).with_name("exponentials.cuh")
# Exponentials take an eighth as long as a main loop over 1024 channels, and only pingpong hides them.
_TILE: Settings = {"tile_m": 128, "tile_n": 176, "tile_k": 64, "consumers": "pingpong", "split_k": 1, "join": "kernel"}
_OTHER_TILES: list[Settings] = [{"tile_n": 160}, {"tile_n": 192}, {"tile_n": 256, "consumers": "cooperative"}]


class Hopper(Kernel[Problem, HopperConfig]):
    name = "hopper"
    summary = "the Hopper GEMM, with the exponentials and their sums in its epilogue"
    config_type = HopperConfig

    def suits(self, dtype: str) -> bool:
        return dtype in ("bf16", "fp16")

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if reason := hopper_refusal(device):
            return reason
        if problem.x.dtype == torch.float32:
            return "it takes float16 and bfloat16"
        if problem.smooths:
            return "it takes no label smoothing"
        if not all(0 < size < WIDE for size in (*problem.x.shape, *problem.weight.shape)):
            return f"TMA takes sizes from 1 to below {WIDE}"
        return compiler_refusal(device)

    def configure(self, problem: Problem, device: Device, settings: Settings) -> HopperConfig:
        x = flat_x(problem)
        product = _product(x.narrow(0, 0, tokens_at_a_time(problem)), problem.weight)
        config = choose_config(
            product, device, {**_TILE, "cluster_m": 2 if product.m > 128 else 1, "cluster_n": 1, **settings}
        )
        if config.swapped or config.split_k > 1 or config.join == "stream":
            raise ValueError(f"the tokens must lie along wgmma's M, and K cannot be split: {config}")
        return config

    def configs(self, problem: Problem, device: Device) -> list[HopperConfig]:
        return [self.configure(problem, device, settings) for settings in ({}, *_OTHER_TILES)]

    def variations(self, config: HopperConfig) -> list[Settings]:
        return [{"cluster_m": m, "cluster_n": n} for m in (1, 2) for n in (1, 2)]

    def plan(self, problem: Problem, config: HopperConfig, device: Device) -> Plan:
        return Forward(problem, device, lambda plan, part: _add_part(plan, problem, part, config))


def _product(x: Operand, weight: Operand) -> GemmProblem:
    classes = weight.shape[0]
    logits = Operand.of(0, x.dtype, (x.shape[0], classes + -classes % VECTOR), (dlogits_pitch(classes), 1))
    return describe(x, weight.transposed(), logits)


def _add_part(plan: Plan, problem: Problem, part: Part, config: HopperConfig) -> None:
    (rows, hidden), weight, options = part.x.shape, problem.weight, options_of(problem, problem.weight.shape[0])
    tiles = ceil_div(options.classes, config.tile_n)
    labels = Pointer(plan.allocate(8 * rows), torch.int32, True)
    label_logits = Pointer(plan.allocate(4 * rows), torch.float32, True)
    partials = Pointer(plan.allocate(8 * rows * tiles), torch.float32, True)

    product = _product(part.x, weight)
    a = readable(plan, product.a, part.x.slot, "x", False)
    b = readable(plan, product.b.transposed(), weight.slot, "weight", False)
    bias = problem.bias and matrix_of(problem.bias.unsqueeze(0))
    factors = [(one.base, one.row, one.col) for one in (strided(*a), strided(*b))]
    arguments: tuple[Any, ...] = (
        *(*factors, bias and (problem.bias.pointer, Int(bias.col, wide=True))),
        *(part.target.pointer, labels, Int(hidden, 1 if hidden % 8 else 8), options),
    )
    add_launch(plan, hopper_kernel.guess_shifts, 4, (rows, 1, 1), arguments)

    flags = ", ".join(str(flag).lower() for flag in (problem.caps, part.dlogits is not None))
    out = part.dlogits or part.x  # which is then never written
    members = (
        matrix_argument(matrix_of(out), out.slot),
        matrix_argument(bias, problem.bias.slot) if bias else (0,),
        *(labels, label_logits, partials, rows, options.classes, problem.scale, problem.softcap),
    )
    epilogue = Epilogue(
        f"Exponentials<{C_TYPES[weight.dtype]}, {matrix_type(bias)}, {flags}>", members, VECTOR, _HEADER
    )
    add_hopper(plan, product, config, a, b, epilogue, Scalar(None))

    arguments = (
        hopper_kernel.Partials(partials, rows, tiles, config.tile_n),
        *(label_logits, part.target.pointer, part.losses and part.losses.pointer, part.saved.pointer),
        part.dlogits and hopper_kernel.Rows(part.dlogits.pointer, Int(dlogits_pitch(options.classes), VECTOR, True)),
        part.row_factors and part.row_factors.pointer,
        options,
        Const(dlogits_unit(weight.dtype)),
    )
    add_launch(plan, hopper_kernel.finish_rows, 8, (ceil_div(rows, hopper_kernel.ROWS.value), 1, 1), arguments)
