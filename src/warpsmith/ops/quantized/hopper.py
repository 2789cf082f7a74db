"""Lays out the launches of the Hopper product of quantized operands: any copies, the product, the sum over slices."""

import contextlib
from typing import Any

import torch

from warpsmith.ops._layout.rounding import ceil_div, power_of_two
from warpsmith.ops.compressed.plan import EXTRA, as_matrix, in_slots_of
from warpsmith.ops.gemm.hopper.config import HopperConfig
from warpsmith.ops.gemm.hopper.layout import Scaling, add_linear
from warpsmith.ops.gemm.problem import A, B, GemmProblem, Matrix
from warpsmith.ops.gemm.shared.config import VariantConfig, count_tiles, schedule_variations
from warpsmith.ops.gemm.shared.split_k import in_units
from warpsmith.ops.gemm.shared.tma import readable, tma_refusal
from warpsmith.ops.gemm.variants.layout import Arrangement, add_variant
from warpsmith.ops.quantized.hopper_kernel import mainloop_widened
from warpsmith.ops.quantized.problem import SCALES, QuantizedGemm
from warpsmith.ops.quantized.scales import is_shared, is_stepped
from warpsmith.runtime.arguments import NULL, Int, Pointer
from warpsmith.runtime.cuda.kernel import compiler_refusal
from warpsmith.runtime.device import KIB, Device
from warpsmith.runtime.kernel import Kernel, Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem

_TILES = ((128, 256), (256, 128), (128, 128), (128, 64), (64, 128), (64, 64), (32, 128), (32, 64), (16, 128), (16, 64))
_IN_FLIGHT = (128 * KIB, 96 * KIB)  # for each SM, and when weights are widened. With more, a thin product is slower


class Hopper(Kernel[Problem, VariantConfig]):
    name = "hopper"
    summary = "For sm_90: int8 and fp8 wgmma with float32 promotion, or weights widened in registers"
    config_type = VariantConfig

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return tma_refusal(QuantizedGemm.of(problem).gemm, device) or compiler_refusal(device)

    def configure(self, problem: Problem, device: Device, settings: Settings) -> VariantConfig:
        quantized = QuantizedGemm.of(problem)
        config = _first_choice(quantized, device)._replace(**settings)
        arrangement = _arrangement(quantized, config)
        stages = min(
            max(4, _IN_FLIGHT[quantized.is_weight_only] // arrangement.stage_bytes), arrangement.most_stages(device)
        )
        config = config._replace(stages=settings.get("stages", stages))
        if reason := arrangement.refusal(config.stages, _widest(quantized, arrangement.swapped), device):
            raise ValueError(f"kernel 'hopper' cannot use {dict(settings)}: {reason}")
        return quantized.scheduled(config, device, settings)

    def configs(self, problem: Problem, device: Device) -> list[VariantConfig]:
        found = []
        for tile_m, tile_n in _TILES:
            with contextlib.suppress(ValueError):
                found.append(self.configure(problem, device, {"tile_m": tile_m, "tile_n": tile_n}))
        return found

    def variations(self, config: VariantConfig) -> list[Settings]:
        return [*schedule_variations(config), {"stages": config.stages - 1}, {"stages": config.stages // 2}]

    def plan(self, problem: Problem, config: VariantConfig, device: Device) -> Plan:
        plan, quantized = Plan(device, EXTRA + len(SCALES)), QuantizedGemm.of(problem)
        a, b = _readable(plan, quantized.gemm.a, A), _readable(plan, quantized.gemm.b.transposed(), B)
        arrangement = _arrangement(quantized, config)
        if quantized.is_weight_only:
            with in_units(plan, quantized.gemm, config) as units:
                add_variant(plan, mainloop_widened, a, b, quantized.scales()[::-1], arrangement, units, config)
        else:
            gemm = quantized.gemm
            a_type, a_members = _scales(quantized.a_scale, gemm.m, EXTRA)
            b_type, b_members = _scales(quantized.b_scale, gemm.n, EXTRA + 1)
            full = _in_clusters(gemm, config, arrangement, device)
            is_small = full.tile_m + full.tile_n < 256
            is_staged = (is_small and quantized.is_stepped) or _has_column_groups(quantized, full.swapped)
            scaling = Scaling(quantized.is_exact, is_staged, (a_type, b_type), (a_members, b_members))
            add_linear(plan, gemm, full, a, b, scaling)
        return in_slots_of(problem, plan, *SCALES)


def _scales(scale: Operand | None, rows: int, slot: int) -> tuple[str, tuple[Any, ...]]:
    """Their C++ type, and its members."""
    if scale is None:
        return "Scales<Scale::none, false>", (NULL, NULL, NULL, rows)
    strides = as_matrix(scale).strides
    is_paired = strides[0] == 1 and rows % 2 == 0 and scale.aligned and not is_stepped(scale)
    kind = "by_block" if is_shared(scale, rows) else "by_pair" if is_paired else "by_row"
    members = (Pointer(slot, torch.float32), *(Int(stride, wide=True) for stride in strides), rows)
    return f"Scales<Scale::{kind}, {str(is_stepped(scale)).lower()}>", members


def _in_clusters(gemm: GemmProblem, config: VariantConfig, arrangement: Arrangement, device: Device) -> HopperConfig:
    """Pairs of blocks share the loads of B, or else of A, unless an odd tile would cost another wave."""
    rows, cols = ceil_div(gemm.m, config.tile_m), ceil_div(gemm.n, config.tile_n)

    def waves(rows: int, cols: int) -> int:
        return ceil_div(gemm.batch * config.split_k * rows * cols, device.sms)

    shares_b = rows > 1 and waves(rows + rows % 2, cols) == waves(rows, cols)
    shares_a = cols > 1 and waves(rows, cols + cols % 2) == waves(rows, cols) and not shares_b
    consumers = "single" if arrangement.warpgroups == 1 else "cooperative"
    found = HopperConfig(tile_k=config.tile_k, consumers=consumers, **config._asdict())
    return found._replace(cluster_m=1 + shares_b, cluster_n=1 + shares_a)


def _readable(plan: Plan, matrix: Matrix, slot: int) -> tuple[Matrix, int]:
    """A copy moves fp8 as bytes."""
    moved = matrix._replace(dtype=torch.int8) if matrix.dtype.itemsize == 1 else matrix
    moved, slot = readable(plan, moved, slot, "ab"[slot], along_k=True)
    return moved._replace(dtype=matrix.dtype), slot


def _arrangement(quantized: QuantizedGemm, config: VariantConfig) -> Arrangement:
    swapped = quantized.is_weight_only or config.tile_m not in (64, 128)
    return Arrangement.of(config, swapped, quantized.gemm.a.dtype.itemsize, 1)


def _has_column_groups(quantized: QuantizedGemm, swapped: bool) -> bool:
    """Whether each column of wgmma's result has its own scale in each step."""
    scale, rows = (quantized.a_scale, quantized.gemm.m) if swapped else (quantized.b_scale, quantized.gemm.n)
    return is_stepped(scale) and not is_shared(scale, rows)


def _widest(quantized: QuantizedGemm, swapped: bool) -> int:
    """What leaves registers to spare beside widened weights, or beside a scale for each column."""
    return 128 if quantized.is_weight_only or _has_column_groups(quantized, swapped) else 256


def _first_choice(quantized: QuantizedGemm, device: Device) -> VariantConfig:
    """The largest tile that gives most SMs a tile each."""
    gemm = quantized.gemm
    tile_m = min(max(power_of_two(gemm.m), 16), 128)
    configs = [VariantConfig(*tile, 2) for tile in _TILES if tile[0] == tile_m or tile[0] == 64 < tile_m]
    found = {config: _arrangement(quantized, config) for config in configs}
    configs = [config for config, one in found.items() if not one.refusal(2, _widest(quantized, one.swapped), device)]
    return next((config for config in configs if count_tiles(gemm, config) >= 0.75 * device.sms), configs[-1])
