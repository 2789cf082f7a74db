"""Lays out the launches of the portable product of quantized operands."""

import torch

from warpsmith.ops._layout.tiled import add_launch
from warpsmith.ops.compressed.plan import EXTRA, in_slots_of
from warpsmith.ops.gemm.problem import A, B
from warpsmith.ops.gemm.shared.config import VariantConfig, count_tiles, schedule_variations
from warpsmith.ops.gemm.shared.operands import extent, strided
from warpsmith.ops.gemm.shared.split_k import in_units
from warpsmith.ops.quantized.formats import NAMES, STEP
from warpsmith.ops.quantized.portable_kernel import gemm_quantized
from warpsmith.ops.quantized.problem import SCALES, QuantizedGemm
from warpsmith.runtime.arguments import Const
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Kernel, Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Problem

_SIDES = (16, 32, 64, 128)


class Portable(Kernel[Problem, VariantConfig]):
    name = "portable"
    summary = "Triton for sm_75 to sm_120, and the CPU: int8 tensor cores from sm_80, and fp8 ones from sm_89"
    config_type = VariantConfig

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return None

    def configure(self, problem: Problem, device: Device, settings: Settings) -> VariantConfig:
        quantized = QuantizedGemm.of(problem)
        gemm = quantized.gemm
        if gemm.m <= 16 or device.arch < 80:
            config = VariantConfig(16, 64, 3 if device.arch >= 80 else 1)
        else:
            config = VariantConfig(128, 128, 3)
            is_plain = not _widens(quantized, device) and gemm.a.has_whole_vectors and gemm.b.has_whole_vectors
            if not is_plain or count_tiles(gemm, config) < device.sms:
                config = VariantConfig(64, 64, 3)
        config = config._replace(**settings)
        if config.tile_m not in _SIDES or config.tile_n not in _SIDES or config.stages > 8:
            raise ValueError(f"kernel 'portable' takes sides from {list(_SIDES)}, and up to 8 stages: {dict(settings)}")
        return quantized.scheduled(config, device, settings)

    def variations(self, config: VariantConfig) -> list[Settings]:
        sides: list[Settings] = [{key: side} for key in ("tile_m", "tile_n") for side in _SIDES]
        return [*schedule_variations(config), *sides, {"stages": config.stages - 1}, {"stages": config.stages + 1}]

    def plan(self, problem: Problem, config: VariantConfig, device: Device) -> Plan:
        plan, quantized = Plan(device, EXTRA + len(SCALES)), QuantizedGemm.of(problem)
        gemm = quantized.gemm
        a, b = (x._replace(dtype=_held_as(x.dtype, device)) for x in (gemm.a, gemm.b))
        sizes = extent(gemm.m, a.transposed()), extent(gemm.n, b), extent(gemm.k, a, b.transposed())
        constants = NAMES.get(gemm.a.dtype), NAMES[gemm.b.dtype], _widens(quantized, device), quantized.is_exact
        with in_units(plan, gemm, config) as units:
            arguments = (strided(a, A), strided(b, B), *quantized.scales(), sizes, *units.through_pointers())
            warps, grid = 8 if config.tile_m * config.tile_n > 64 * STEP else 4, (units.schedule.count, 1, 1)
            add_launch(plan, gemm_quantized, warps, grid, (*arguments, *map(Const, constants)), stages=config.stages)
        return in_slots_of(problem, plan, *SCALES)


def _widens(quantized: QuantizedGemm, device: Device) -> bool:
    """Whether this GPU's tensor cores cannot take the operands as they are."""
    return quantized.is_weight_only or device.arch < (80 if quantized.gemm.a.dtype == torch.int8 else 89)


def _held_as(dtype: torch.dtype, device: Device) -> torch.dtype:
    """See `primitives/eight_bit.py`."""
    return dtype if device.arch >= 89 or dtype.itemsize > 1 else torch.int8
