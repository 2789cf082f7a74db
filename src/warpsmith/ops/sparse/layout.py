"""Lays out the launches of `portable.cu` and `hopper.cu`: any copy of the input, the matmul, any further epilogue."""

import contextlib
import itertools
from abc import abstractmethod
from pathlib import Path
from typing import NamedTuple

import torch

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops.compressed.plan import EXTRA, as_gemm, in_slots_of
from warpsmith.ops.gemm.problem import ALPHA, BIAS, OUT, A, B, GemmProblem
from warpsmith.ops.gemm.shared import split_k
from warpsmith.ops.gemm.shared.config import count_tiles, slices_to_fill
from warpsmith.ops.gemm.shared.pack import pack
from warpsmith.ops.sparse.packing import DEPTH
from warpsmith.runtime.arguments import WIDE
from warpsmith.runtime.cuda.binding import ACTIVATIONS, add_launch
from warpsmith.runtime.cuda.kernel import compiler_refusal
from warpsmith.runtime.cuda.source import Source
from warpsmith.runtime.device import Device
from warpsmith.runtime.form import Buffer, Form
from warpsmith.runtime.kernel import Kernel, Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Problem

_LONGEST_K = WIDE // 128  # offsets within a tile are 32 bits wide


class SparseConfig(NamedTuple):
    tile_m: int
    tile_n: int
    stages: int
    split_k: int = 1


class HopperConfig(NamedTuple):
    tile_m: int
    tile_n: int
    stages: int
    split_k: int = 1
    cluster_m: int = 1  # the blocks along M that share their loads of the weight


Config = SparseConfig | HopperConfig


class SparseKernel(Kernel[Problem, Config]):
    def __init__(self) -> None:
        self._source = Source.read(Path(__file__).with_name(f"{self.name}.cu"))

    @abstractmethod
    def _first_choice(self, gemm: GemmProblem, device: Device, settings: Settings) -> Config: ...

    def refusal(self, problem: Problem, device: Device) -> str | None:
        gemm = as_gemm(problem)
        if device.arch < 80:
            return f"sparse tensor cores need sm_80, and {device.name} is sm_{device.arch}"
        if max(gemm.m, gemm.n) >= WIDE or gemm.k > _LONGEST_K:
            return f"M and N must be below {WIDE}, and K at most {_LONGEST_K}"
        if not all(one.is_dense or 0 in one.shape for one in problem.operands("b metadata")):
            return "the packed weight must be contiguous, and start on 16 bytes"
        return compiler_refusal(device)

    def configure(self, problem: Problem, device: Device, settings: Settings) -> Config:
        gemm = as_gemm(problem)
        config = self._first_choice(gemm, device, settings)._replace(**settings)
        for key, tunable in self._source.tunables.items():
            tunable.check(self.name, key.lower(), getattr(config, key.lower()))
        return config._replace(split_k=settings.get("split_k") or slices_to_fill(gemm, config, device, gemm.k // DEPTH))

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        found = []
        for sides in itertools.product(*(self._source.tunables[key].values for key in ("TILE_M", "TILE_N"))):
            with contextlib.suppress(ValueError):
                found.append(self.configure(problem, device, dict(zip(("tile_m", "tile_n"), sides, strict=True))))
        return found

    def variations(self, config: Config) -> list[Settings]:
        return [{key: value + change} for key, value in list(config._asdict().items())[2:] for change in (-1, 1)]

    def plan(self, problem: Problem, config: Config, device: Device) -> Plan:
        plan, gemm = Plan(device, EXTRA + 1), as_gemm(problem)
        height, half = problem.b.shape
        x, x_slot, pitch = gemm.a, A, gemm.k
        if not (x.is_dense and gemm.k % 8 == 0):
            x, x_slot = pack(plan, x, A, "x, to make it contiguous and aligned to 16 bytes")
            pitch = x.row
        slice_depth = ceil_div(2 * half or 1, config.split_k * DEPTH) * DEPTH
        slices = ceil_div(2 * half or 1, slice_depth)
        direct = slices == 1 and _stores_directly(gemm)
        product, slot = (gemm, OUT) if direct else split_k.partial_sums(plan, gemm, slices)

        integers = {"m": gemm.m, "n": product.n, "pitch": pitch, "height": height, "depth": 2 * half}
        integers |= {"slices": slices, "slice_depth": slice_depth, "activation": ACTIVATIONS.index(product.activation)}
        buffers = {
            "x": Buffer(x_slot, x.dtype, self._shape(gemm.m, pitch)),
            "values": Buffer(B, x.dtype, self._shape(height, half)),
            "metadata": Buffer(EXTRA, torch.int32, ()),
            "bias": product.bias and Buffer(BIAS, x.dtype, ()),
            "out": Buffer(slot, product.out.dtype, ()),
        }
        constants = {key: getattr(config, key.lower()) for key in self._source.tunables}
        add_launch(plan, self._source, constants, Form(integers, buffers, {"alpha": ALPHA}))
        if not direct:
            split_k.sum_slices(plan, gemm, slices, slot, product.out.row)
        return in_slots_of(problem, plan, "metadata")

    def _shape(self, rows: int, cols: int) -> tuple[int, ...]:
        """Only a tensor map needs one."""
        return ()


def tile_m_for(gemm: GemmProblem) -> int:
    return 16 if gemm.m <= 16 else 64 if gemm.m <= 64 else 128


def _stores_directly(gemm: GemmProblem) -> bool:
    """Any other epilogue is left to the kernel that sums slices."""
    bias = gemm.bias
    return gemm.n % 2 == 0 and not gemm.c and (not bias or (bias.is_dense and bias.dtype == gemm.a.dtype))


class Portable(SparseKernel):
    name = "portable"
    summary = "CUDA C++ from sm_80, and for the emulator: mma.sp, cp.async, split-K"
    config_type = SparseConfig

    def _first_choice(self, gemm: GemmProblem, device: Device, settings: Settings) -> SparseConfig:
        return SparseConfig(tile_m_for(gemm), 128, 3)


class Hopper(SparseKernel):
    name = "hopper"
    summary = "CUDA C++ for sm_90: wgmma.sp, TMA with multicast, warp specialisation, a persistent grid, split-K"
    config_type = HopperConfig

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if device.arch != 90:
            return f"it needs sm_90, not sm_{device.arch}"
        return super().refusal(problem, device) if problem.k else "K is 0, which TMA cannot describe"

    def _first_choice(self, gemm: GemmProblem, device: Device, settings: Settings) -> HopperConfig:
        tile_m = settings.get("tile_m", tile_m_for(gemm))
        fills = count_tiles(gemm, SparseConfig(tile_m, 256, 0)) >= 0.75 * device.sms
        tile_n = settings.get("tile_n", 256 if fills else 128)
        fit = (device.shared_bytes - 1024) // ((2 * tile_m + tile_n) * DEPTH + 16 * tile_n)
        if settings.get("stages", 2) > fit >= 2:
            raise ValueError(f"stages must be at most {fit}: no more tiles of {tile_m} x {tile_n} fit shared memory")
        stages = max([2, *(x for x in self._source.tunables["STAGES"].values if x <= fit)])
        # Of an odd number of rows of tiles, the last gets an idle partner, which must not cost another wave.
        tiles, pairs = (count_tiles(gemm, SparseConfig(rows, tile_n, 0)) for rows in (tile_m, 2 * tile_m))
        is_paired = fills and gemm.m > tile_m and ceil_div(2 * pairs, device.sms) == ceil_div(tiles, device.sms)
        return HopperConfig(tile_m, tile_n, stages, cluster_m=2 if is_paired else 1)

    def _shape(self, rows: int, cols: int) -> tuple[int, ...]:
        return rows, cols
