"""The sparse product of `portable.cu`, and its choice of tile."""

from warpsmith.ops.gemm.problem import GemmProblem
from warpsmith.ops.sparse.layout import SparseConfig, SparseKernel, tile_m_for
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Settings


class Portable(SparseKernel):
    name = "portable"
    summary = "CUDA C++ from sm_80, and for the emulator: mma.sp, cp.async, split-K"

    def _first_choice(self, gemm: GemmProblem, device: Device, settings: Settings) -> SparseConfig:
        return SparseConfig(tile_m_for(gemm), 128, 3)
