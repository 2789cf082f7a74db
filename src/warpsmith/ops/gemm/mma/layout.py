"""Chooses the tile of the GEMM on mma.sync, and lays out any copies, the matmul, and any sum of slices."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from warpsmith.ops._layout.mma import mma_refusal, resident_blocks
from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops.gemm.problem import ALPHA, BETA, BIAS, OUT, SAVED, SLOTS, A, B, C, GemmProblem, Matrix
from warpsmith.ops.gemm.shared import split_k
from warpsmith.ops.gemm.shared.config import count_tiles, raster, schedule_variations
from warpsmith.ops.gemm.shared.pack import with_whole_vectors
from warpsmith.runtime.arguments import ALIGNMENT, NULL, WIDE, Int, Pointer, Scalar, Struct
from warpsmith.runtime.cuda.binding import ACTIVATIONS
from warpsmith.runtime.cuda.program import specialised
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Kernel, Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand
from warpsmith.runtime.program import Launch

_HEADER = Path(__file__).with_name("kernel.cuh")

# Each tile, and the part of it that one warp takes. The larger that is, the less the warps read from shared memory.
_WARP_TILES = {
    (128, 256): (64, 64),
    (256, 128): (64, 64),
    (128, 128): (64, 64),
    (128, 64): (64, 32),
    (64, 128): (32, 64),
    (64, 64): (32, 32),
    (32, 128): (32, 32),
    (32, 64): (16, 32),
    (16, 128): (16, 32),
    (16, 64): (16, 16),
    (128, 16): (32, 16),
}
_LONGEST_PITCH = WIDE // 256  # offsets within a tile are 32 bits wide
_MOST_STAGES, _MOST_SLICES = 5, 32
_LEAST_SLICE = 256
_OVERHEAD = 128  # filling the pipeline and storing a tile take about as long as this much of K


class MmaConfig(NamedTuple):
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    split_k: int = 1
    order: str = "m"
    band: int = 8

    @property
    def warp_tile(self) -> tuple[int, int]:
        return _WARP_TILES[self.tile_m, self.tile_n]

    @property
    def warps(self) -> int:
        warp_m, warp_n = self.warp_tile
        return self.tile_m // warp_m * (self.tile_n // warp_n)

    @property
    def stage_bytes(self) -> int:
        return 2 * (self.tile_m + self.tile_n) * self.tile_k

    @property
    def shared_bytes(self) -> int:
        """The epilogue's strips take the place of the stages."""
        return max(self.stages * self.stage_bytes, self.warps * 16 * (self.warp_tile[1] + 8) * 4)

    def refusal(self, device: Device) -> str | None:
        if self.tile_k not in (32, 64, 128):
            return "tile_k must be 32, 64 or 128"
        if self.stages < 2 or (device.arch < 80 and self.stages > 2):
            return "stages must be at least 2, and on sm_75 no more"
        if self.shared_bytes > device.shared_bytes:
            return f"the stages do not fit in the {device.shared_bytes} bytes of shared memory"
        return None


class Mma(Kernel[GemmProblem, MmaConfig]):
    name = "mma"
    summary = "CUDA C++ for sm_75 to sm_120: mma.sync, ldmatrix, a pipeline of cp.async, split-K"
    config_type = MmaConfig

    def suits(self, dtype: str) -> bool:
        return dtype in ("bf16", "fp16")

    def refusal(self, problem: GemmProblem, device: Device) -> str | None:
        tiles = problem.batch * ceil_div(problem.m, 16) * ceil_div(problem.n, 64)
        if max(problem.m, problem.n, problem.k) > _LONGEST_PITCH or tiles * _MOST_SLICES >= WIDE:
            return f"each size must be at most {_LONGEST_PITCH}, and the tiles fewer than {WIDE // _MOST_SLICES}"
        return mma_refusal(problem.a.dtype, device)

    def configure(self, problem: GemmProblem, device: Device, settings: Settings) -> MmaConfig:
        configs = _candidates(problem, device, settings)
        return min(configs, key=lambda config: _estimated_time(problem, config, device))

    def configs(self, problem: GemmProblem, device: Device) -> list[MmaConfig]:
        return sorted(_candidates(problem, device, {}), key=lambda one: _estimated_time(problem, one, device))[:5]

    def variations(self, config: MmaConfig) -> list[Settings]:
        depths: list[Settings] = [{"tile_k": depth, "stages": stages} for depth in (32, 64) for stages in (2, 3, 4)]
        return [*schedule_variations(config), *depths]

    def plan(self, problem: GemmProblem, config: MmaConfig, device: Device) -> Plan:
        plan = Plan(device, SLOTS)
        add_mma(plan, problem, config)
        return plan


def add_mma(
    plan: Plan, problem: GemmProblem, config: MmaConfig, b_slot: int = B, scales: Operand | None = None
) -> None:
    """`scales` is a column of float32 that multiplies the product: one for each column of B, or one for all."""
    a = with_whole_vectors(plan, problem.a, A, "a", _LONGEST_PITCH)
    b = with_whole_vectors(plan, problem.b.transposed(), b_slot, "b", _LONGEST_PITCH)
    depth = _slice_depth(problem, config)
    slices = ceil_div(problem.k or 1, depth)
    product, slot = (problem, OUT) if slices == 1 else split_k.partial_sums(plan, problem, slices)

    bias, c, out = product.bias, product.c, product.out
    has_vectors = all(x.row_major and x.has_whole_vectors for x in (bias, c, out) if x)
    axes = max(len(x.axes) for x in (a[0], b[0], c, out) if x)
    program = specialised(
        _HEADER,
        "gemm_mma",
        Element=problem.a.dtype,
        Bias=(bias or out).dtype,
        Addend=(c or out).dtype,
        Result=out.dtype,
        TILE_M=config.tile_m,
        TILE_N=config.tile_n,
        TILE_K=config.tile_k,
        STAGES=config.stages,
        WARP_M=config.warp_tile[0],
        WARP_N=config.warp_tile[1],
        SHARED_BYTES=config.shared_bytes,
        A_ALONG_K=a[0].row_major,
        B_ALONG_K=b[0].row_major,
        AXES=axes,
        WIDTH=ALIGNMENT // out.dtype.itemsize if has_vectors else 1,
        HAS_SCALES=scales is not None,
        HAS_BIAS=bias is not None,
        HAS_C=c is not None,
        SAVES=product.saves,
        ACTIVATION=ACTIVATIONS.index(product.activation),
    )
    matrices = [_matrices(*one, axes) for one in (a, b, (bias, BIAS), (c, C), (out, slot))]
    saved = Pointer(SAVED, out.dtype) if product.saves else NULL
    sizes = (problem.m, problem.n, problem.k, slices, depth, min(config.band, 64), int(config.order == "m"))
    scaling = (scales.pointer if scales else NULL, Int(scales.strides[0] if scales else 0, wide=True), problem.n)
    arguments = Struct((*matrices, saved, scaling, Scalar(ALPHA), Scalar(BETA if c else None), *sizes))
    grid, block = (count_tiles(problem, config) * slices, 1, 1), (32 * config.warps, 1, 1)
    plan.launches.append(Launch(program, grid, arguments, block=block, shared_bytes=config.shared_bytes))
    if slices > 1:
        split_k.sum_slices(plan, problem, slices, slot, out.row)


def _matrices(matrix: Matrix | None, slot: int, axes: int) -> tuple[Any, ...]:
    """As `Matrices` has it."""
    walk = [*(matrix.axes if matrix else ()), *[(1, 1, 0)] * (axes + 1)][: max(axes, 1)]
    strides = (matrix.row, matrix.col) if matrix else (0, 0)
    return (
        Pointer(slot, matrix.dtype) if matrix else NULL,
        *(Int(stride, wide=True) for stride in strides),
        *((period, size, Int(stride, wide=True)) for period, size, stride in walk),
    )


def _slice_depth(problem: GemmProblem, config: MmaConfig) -> int:
    return ceil_div(problem.k or 1, config.split_k * config.tile_k) * config.tile_k


def _candidates(problem: GemmProblem, device: Device, settings: Settings) -> list[MmaConfig]:
    """A config for each tile that the settings allow. Raises ValueError if there is none."""
    configs = []
    reason = f"its tiles are {', '.join(f'{m}x{n}' for m, n in _WARP_TILES)}"
    for tile_m, tile_n in _WARP_TILES:
        if (settings.get("tile_m", tile_m), settings.get("tile_n", tile_n)) != (tile_m, tile_n):
            continue
        config = _with_pipeline(tile_m, tile_n, device, settings)
        if refusal := config.refusal(device):
            reason = refusal
            continue
        most = max(1, min(_slots(config, device) // max(1, count_tiles(problem, config)), problem.k // _LEAST_SLICE))
        order = raster(problem, tile_m, tile_n, settings)["order"]
        side = math.sqrt(
            _slots(config, device) * tile_m * tile_n
        )  # the blocks that run together read least in a square
        config = config._replace(
            order=order, band=settings.get("band", max(1, round(side / (tile_m if order == "m" else tile_n))))
        )
        for slices in dict.fromkeys([settings["split_k"]] if "split_k" in settings else [1, most]):
            configs.append(config._replace(split_k=min(slices, _MOST_SLICES)))
    if not configs:
        raise ValueError(f"kernel 'mma' cannot use {dict(settings)}: {reason}")
    return configs


def _with_pipeline(tile_m: int, tile_n: int, device: Device, settings: Settings) -> MmaConfig:
    """Two warps for each of an SM's four schedulers share its memory. Deep stages need fewer barriers, if three fit."""
    config = MmaConfig(tile_m, tile_n, 64, 2)
    room = device.shared_bytes if config.warps == 8 else device.shared_bytes // 2 - 512
    if device.arch < 80:  # a stage in flight takes registers
        config = config._replace(tile_k=settings.get("tile_k", 64 if tile_m * tile_n <= 64 * 64 else 32))
        return config._replace(stages=settings.get("stages", 2))
    config = config._replace(tile_k=settings.get("tile_k", 64 if 3 * config.stage_bytes <= room else 32))
    return config._replace(stages=settings.get("stages", max(2, min(room // config.stage_bytes, _MOST_STAGES))))


def _slots(config: MmaConfig, device: Device) -> int:
    """How many blocks the GPU runs at once."""
    return device.sms * resident_blocks(config.warps, config.shared_bytes, device)


def _estimated_time(problem: GemmProblem, config: MmaConfig, device: Device) -> float:
    """In the time that an SM takes for one multiply-add. It rests on ratios of sizes, and on no GPU's timings."""
    warp_m, warp_n = config.warp_tile
    blocks = ceil_div(count_tiles(problem, config) * config.split_k, device.sms)  # on the busiest SM
    loads = 16 / warp_m + 16 / warp_n + 32 / config.tile_m + 32 / config.tile_n  # from shared memory, and from L2
    is_alone = min(blocks, _slots(config, device) // device.sms) * config.warps < 8  # and nothing hides its waits
    work = blocks * config.tile_m * config.tile_n * (_slice_depth(problem, config) + _OVERHEAD)
    summing = (config.split_k > 1) * (config.split_k * problem.batch * problem.m * problem.n * 512 / device.sms + 2**21)
    return work * (1 + loads / 2) * (1.25 if is_alone else 1) + summing
