"""What the kernels that multiply quantized operands need to know of a problem."""

from typing import Any, NamedTuple

import torch

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops.compressed.plan import EXTRA, as_gemm
from warpsmith.ops.gemm.problem import GemmProblem
from warpsmith.ops.gemm.shared.config import VariantConfig, raster, slices_to_fill
from warpsmith.ops.quantized.formats import STEP
from warpsmith.ops.quantized.operators import LONGEST_EXACT
from warpsmith.ops.quantized.scales import is_stepped, make_scales
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Settings
from warpsmith.runtime.problem import Operand, Problem

SCALES = ("a_scale", "b_scale")  # in the slots from EXTRA on


class QuantizedGemm(NamedTuple):
    gemm: GemmProblem
    a_scale: Operand | None
    b_scale: Operand | None

    @classmethod
    def of(cls, problem: Problem) -> "QuantizedGemm":
        scales = [x if x and 0 not in x.shape else None for x in map(problem.operand, SCALES)]  # K may be 0
        return cls(as_gemm(problem), *scales)

    @property
    def is_weight_only(self) -> bool:
        return self.gemm.a.dtype.itemsize > 1

    @property
    def is_stepped(self) -> bool:
        """Whether either operand's scales change along K."""
        return is_stepped(self.a_scale) or is_stepped(self.b_scale)

    @property
    def is_exact(self) -> bool:
        """Whether all of K can be summed in integers."""
        return self.gemm.a.dtype == torch.int8 and not self.is_stepped

    def scales(self) -> tuple[Any, Any]:
        return make_scales(self.a_scale, self.gemm.m, EXTRA), make_scales(self.b_scale, self.gemm.n, EXTRA + 1)

    def scheduled(self, config: VariantConfig, device: Device, settings: Settings) -> VariantConfig:
        """With its order and its slices of K. Those are summed in float32, so integers get no more than they need."""
        if self.is_exact:
            slices = max(settings.get("split_k", 1), ceil_div(self.gemm.k, LONGEST_EXACT))
            if slices > 1 and self.gemm.out.dtype == torch.int32:
                raise ValueError("split_k must be 1 for a result in int32")
        else:
            slices = settings.get("split_k") or slices_to_fill(self.gemm, config, device, ceil_div(self.gemm.k, STEP))
        return config._replace(split_k=slices, **raster(self.gemm, config.tile_m, config.tile_n, settings))
