"""Lays out the launches of `precision="split"`: the halves of each operand, their matmul, and any recomputation."""

from typing import Any

import torch

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops._layout.tiled import add_launch
from warpsmith.ops.gemm.fp32_split.halves import RUN, Halves, add_halves
from warpsmith.ops.gemm.fp32_split.hopper_kernel import mainloop_halves
from warpsmith.ops.gemm.fp32_split.kernel import BAND, Survey, gemm_split
from warpsmith.ops.gemm.problem import SLOTS, A, B, GemmProblem
from warpsmith.ops.gemm.shared.config import VariantConfig, raster, schedule_variations, slices_to_fill
from warpsmith.ops.gemm.shared.operands import strided
from warpsmith.ops.gemm.shared.split_k import Units, in_units
from warpsmith.ops.gemm.shared.tma import tma_refusal
from warpsmith.ops.gemm.simt.choice import Cut, SimtConfig
from warpsmith.ops.gemm.simt.layout import add_simt, simt_refusal
from warpsmith.ops.gemm.variants.layout import Arrangement, add_variant
from warpsmith.runtime.arguments import WIDE, Pointer
from warpsmith.runtime.device import KIB, Device
from warpsmith.runtime.kernel import Kernel, Settings
from warpsmith.runtime.plan import Plan


class Split(Kernel[GemmProblem, VariantConfig]):
    name = "split"
    summary = "Triton from sm_80: float32 as three float16 products, and on CUDA cores where that would lose digits"
    config_type = VariantConfig

    def suits(self, dtype: str) -> bool:
        return dtype == "split"

    def refusal(self, problem: GemmProblem, device: Device) -> str | None:
        if not problem.split:
            return "it is for float32 with precision='split'"
        if device.arch < 80:
            return f"Triton uses no tensor cores on sm_{device.arch}"
        if not 1 < problem.k < WIDE // 4:
            return f"K must be from 2 to {WIDE // 4 - 1}"
        return simt_refusal(problem, device)

    def configure(self, problem: GemmProblem, device: Device, settings: Settings) -> VariantConfig:
        config = self._first_choice(device)._replace(**settings)
        if reason := self._config_refusal(config, device):
            raise ValueError(f"kernel {self.name!r} cannot use {dict(settings)}: {reason}")
        slices = settings.get("split_k") or slices_to_fill(problem, config, device, ceil_div(problem.k, RUN.value))
        return config._replace(split_k=slices, **raster(problem, config.tile_m, config.tile_n, settings))

    def variations(self, config: VariantConfig) -> list[Settings]:
        return [*schedule_variations(config), {"tile_n": 64}, {"tile_n": 128}]

    def plan(self, problem: GemmProblem, config: VariantConfig, device: Device) -> Plan:
        plan = Plan(device, SLOTS)
        a, b = add_halves(plan, problem.a, A), add_halves(plan, problem.b.transposed(), B)
        with in_units(plan, problem._replace(k=a.halves[0].cols), config) as units:
            slices = ceil_div(units.schedule.steps, units.schedule.slice_steps)
            bands = problem.batch * slices * ceil_div(problem.m, BAND.value) * ceil_div(problem.n, config.tile_n)
            verdicts = Pointer(plan.allocate(4 * bands), torch.int32)
            self._add_product(plan, a, b, (_survey(a), _survey(b), verdicts), units, config)

            # A block for each band recomputes it from the float32 operands, or most often ends at once.
            operands = (problem.a, A), (problem.b.transposed(), B)
            cut = Cut(0 if slices > 1 else problem.m, slices, units.schedule.slice_steps * RUN.value)
            tile = SimtConfig(slices, BAND.value, config.tile_n)
            add_simt(plan, problem, tile, *operands, cut, (units.product.out, units.slot), verdicts)
        return plan

    def _first_choice(self, device: Device) -> VariantConfig:
        return VariantConfig(BAND.value, 64, stages=3 if device.shared_bytes > 128 * KIB else 2)

    def _config_refusal(self, config: VariantConfig, device: Device) -> str | None:
        is_valid = config.tile_m == BAND.value and config.tile_n in (64, 128) and config.stages <= 4
        return None if is_valid else "tile_m must be 64, tile_n 64 or 128, and stages at most 4"

    def _add_product(
        self, plan: Plan, a: Halves, b: Halves, guard: tuple[Any, ...], units: Units, config: VariantConfig
    ) -> None:
        arguments = (strided(*a.halves), strided(*b.halves), *guard, *units.through_pointers())
        add_launch(plan, gemm_split, config.tile_n // 16, (units.schedule.count, 1, 1), arguments, stages=config.stages)


class HopperSplit(Split):
    name = "hopper_split"
    summary = "Gluon for sm_90: float32 as three float16 products on wgmma, with the same guard"

    def refusal(self, problem: GemmProblem, device: Device) -> str | None:
        return super().refusal(problem, device) or tma_refusal(problem, device)

    def _first_choice(self, device: Device) -> VariantConfig:
        return VariantConfig(128, 128, stages=3)

    def _config_refusal(self, config: VariantConfig, device: Device) -> str | None:
        if config.tile_n not in (64, 128):
            return "tile_n must be 64 or 128"
        return _arrangement(config).refusal(config.stages, 128, device)

    def _add_product(
        self, plan: Plan, a: Halves, b: Halves, guard: tuple[Any, ...], units: Units, config: VariantConfig
    ) -> None:
        add_variant(plan, mainloop_halves, a.halves, b.halves, guard, _arrangement(config), units, config)


def _arrangement(config: VariantConfig) -> Arrangement:
    return Arrangement.of(config, False, 2, 2)


def _survey(operand: Halves) -> Survey:
    return Survey(strided(*operand.roots), strided(*operand.floors), operand.roots[0].rows)
