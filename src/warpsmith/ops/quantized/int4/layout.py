"""Lays out the products by a 4-bit weight: fused, by `portable.cu` or `hopper.cu`, or through the dense GEMM."""

import contextlib
import itertools
from abc import abstractmethod
from typing import NamedTuple

from warpsmith.ops._layout.mma import mma_refusal
from warpsmith.ops._layout.rounding import ceil_div, power_of_two
from warpsmith.ops.compressed.plan import EXTRA, as_gemm, in_slots_of
from warpsmith.ops.gemm import operators as dense
from warpsmith.ops.gemm.problem import ALPHA, BIAS, OUT, A, B, GemmProblem
from warpsmith.ops.gemm.shared import split_k
from warpsmith.ops.gemm.shared.config import count_tiles, slices_to_fill
from warpsmith.ops.gemm.shared.operands import padded
from warpsmith.ops.gemm.shared.pack import pack
from warpsmith.ops.quantized.formats import STEP
from warpsmith.ops.quantized.int4 import convert
from warpsmith.ops.quantized.int4.packing import STRIP, TILE_BYTES
from warpsmith.runtime.arguments import WIDE
from warpsmith.runtime.call import choose
from warpsmith.runtime.cuda.binding import ACTIVATIONS
from warpsmith.runtime.device import KIB, Device
from warpsmith.runtime.form import Buffer, Form
from warpsmith.runtime.kernel import Kernel, NoConfig, Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Problem

_IN_FLIGHT = 72 * KIB  # of the weight, for each SM


class Int4Config(NamedTuple):
    tile_m: int
    tile_n: int
    teams: int  # sets of a block's warps that take turns along K
    stages: int = 2
    split_k: int = 1


class Fused(Kernel[Problem, Int4Config]):
    """The weight is decoded in registers, on its way to the tensor cores."""

    config_type = Int4Config

    @abstractmethod
    def _tile(self, gemm: GemmProblem, device: Device, settings: Settings) -> Int4Config: ...

    @abstractmethod
    def _stages(self, gemm: GemmProblem, config: Int4Config, device: Device) -> int: ...

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if reason := mma_refusal(problem.a.dtype, device):
            return reason
        if as_gemm(problem).m >= WIDE:
            return f"M must be below {WIDE}"
        return convert.weight_refusal(problem.n, problem.k, device)

    def configure(self, problem: Problem, device: Device, settings: Settings) -> Int4Config:
        tunables = convert.source_of(self.name).tunables
        for key in tunables.keys() & map(str.upper, settings):
            tunables[key].check(self.name, key.lower(), settings[key.lower()])
        gemm = as_gemm(problem)
        config = self._tile(gemm, device, settings)._replace(**settings)
        slices = settings.get("split_k") or slices_to_fill(gemm, config, device, gemm.k // (STEP * config.teams))
        config = config._replace(split_k=slices)
        return config._replace(stages=settings.get("stages") or self._stages(gemm, config, device))

    def configs(self, problem: Problem, device: Device) -> list[Int4Config]:
        tunables = convert.source_of(self.name).tunables
        keys = [key for key in ("TILE_N", "TEAMS") if key in tunables]
        found = []
        for values in itertools.product(*(tunables[key].values for key in keys)):
            with contextlib.suppress(ValueError, NotImplementedError):
                config = self.configure(problem, device, dict(zip(map(str.lower, keys), values, strict=True)))
                self.plan(problem, config, device)
                found.append(config)
        return found

    def variations(self, config: Int4Config) -> list[Settings]:
        stages = [{"stages": count} for count in convert.source_of(self.name).tunables["STAGES"].values]
        return [*stages, *({"split_k": count} for count in (1, config.split_k + 1, 2 * config.split_k))]

    def plan(self, problem: Problem, config: Int4Config, device: Device) -> Plan:
        plan, gemm = Plan(device, EXTRA), as_gemm(problem)
        x, x_slot, depth = gemm.a, A, gemm.k
        if not (x.is_dense and gemm.k % 8 == 0):
            x, x_slot = pack(plan, x, A, "x, to make it contiguous and aligned to 16 bytes")
            depth = x.row
        tiles = convert.tiles_of(problem.b)
        groups = max(1, tiles["groups"])
        slice_groups = ceil_div(groups, config.split_k * config.teams) * config.teams
        slices = ceil_div(groups, slice_groups)
        is_direct = slices == 1 and _stores_directly(gemm)
        product, slot = (gemm, OUT) if is_direct else split_k.partial_sums(plan, gemm, slices)

        integers = {"m": gemm.m, "n": gemm.n + -gemm.n % 4, "depth": depth, "pitch": product.n, **tiles}
        integers |= {"slices": slices, "slice_groups": slice_groups}
        integers |= {"activation": ACTIVATIONS.index(product.activation)}
        buffers = {
            "x": Buffer(x_slot, x.dtype, self._shape(gemm.m, depth)),
            "weight": convert.readable(plan, problem.b._replace(slot=B)),
            "bias": product.bias and Buffer(BIAS, x.dtype, ()),
            "out": Buffer(slot, product.out.dtype, ()),
        }
        constants = {key: getattr(config, key.lower()) for key in convert.source_of(self.name).tunables}
        convert.add_dependent_launch(plan, self.name, constants, Form(integers, buffers, {"alpha": ALPHA}))
        if not is_direct:
            split_k.sum_slices(plan, gemm, slices, slot, product.out.row)
        return in_slots_of(problem, plan)

    def _shape(self, rows: int, cols: int) -> tuple[int, ...]:
        """Only a tensor map needs one."""
        return ()


def _stores_directly(gemm: GemmProblem) -> bool:
    """Any other epilogue is left to the kernel that sums slices."""
    bias = gemm.bias
    return gemm.n % 4 == 0 and not gemm.c and (not bias or (bias.is_dense and bias.dtype == gemm.a.dtype))


def _tile_m(gemm: GemmProblem, most: int, settings: Settings) -> int:
    return settings.get("tile_m", min(max(power_of_two(gemm.m), 8), most))


def _weight_bytes(config: Int4Config) -> int:
    """For one group."""
    return config.tile_n // STRIP * TILE_BYTES


def _widest_that_fills(gemm: GemmProblem, tile_m: int, widths: list[int], device: Device) -> int:
    """The widest tile that gives most SMs a block, or else the narrowest."""
    filling = [width for width in widths if count_tiles(gemm, Int4Config(tile_m, width, 1)) >= 0.7 * device.sms]
    return max(filling, default=min(widths))


class Portable(Fused):
    name = "portable"
    summary = "CUDA C++ from sm_75, and for the emulator: weights decoded in registers, mma.sync, cp.async"

    def _tile(self, gemm: GemmProblem, device: Device, settings: Settings) -> Int4Config:
        tile_m = _tile_m(gemm, 64, settings)
        widths = [width for width in (16, 32, 64, 128) if width >= 2 * tile_m]
        tile_n = settings.get("tile_n") or _widest_that_fills(gemm, tile_m, widths, device)
        teams = min(8, 256 // tile_n)
        while teams > 1 and 3 * teams * (tile_m * 2 * STEP + tile_n // STRIP * TILE_BYTES) > device.shared_bytes:
            teams //= 2
        return Int4Config(tile_m, tile_n, teams)

    def _stages(self, gemm: GemmProblem, config: Int4Config, device: Device) -> int:
        blocks = 2 if count_tiles(gemm, config) * config.split_k > device.sms else 1
        stage = config.teams * (config.tile_m * 2 * STEP + _weight_bytes(config)) + 16 * config.tile_m
        fit = (device.shared_bytes // blocks - KIB) // stage
        wanted = 1 + ceil_div(_IN_FLIGHT, blocks * config.teams * _weight_bytes(config))
        return max([2, *(x for x in convert.source_of(self.name).tunables["STAGES"].values if x <= min(fit, wanted))])


class Hopper(Fused):
    name = "hopper"
    summary = "CUDA C++ for sm_90: weights decoded in registers, wgmma, TMA, warp specialisation"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if device.arch != 90:
            return f"it needs sm_90, not sm_{device.arch}"
        return super().refusal(problem, device) if problem.k else "K is 0, which TMA cannot describe"

    def _tile(self, gemm: GemmProblem, device: Device, settings: Settings) -> Int4Config:
        tile_m = _tile_m(gemm, 128, settings)
        widths = [width for width in (64, 128, 256) if width >= min(2 * tile_m, 128)]
        tile_n = settings.get("tile_n") or _widest_that_fills(gemm, tile_m, widths, device)
        if settings.get("teams", teams := 256 // tile_n) != teams:
            raise ValueError(f"kernel 'hopper' has {teams} teams when tile_n is {tile_n}, not {settings['teams']}")
        return Int4Config(tile_m, tile_n, teams)

    def _stages(self, gemm: GemmProblem, config: Int4Config, device: Device) -> int:
        stage = config.tile_m * 2 * STEP + ceil_div(_weight_bytes(config), KIB) * KIB
        most = min((device.shared_bytes - KIB) // stage, config.teams + ceil_div(_IN_FLIGHT, _weight_bytes(config)))
        values = convert.source_of(self.name).tunables["STAGES"].values
        return max(x for x in values if x <= most and x % config.teams == 0)

    def _shape(self, rows: int, cols: int) -> tuple[int, ...]:
        return rows, cols


class Dequantized(Kernel[Problem, NoConfig]):
    name = "dequantized"
    summary = "for many rows, and bfloat16 on sm_75: writes the weight out in 16 bits, and runs the dense GEMM"
    config_type = NoConfig

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return convert.weight_refusal(problem.n, problem.k, device)

    def plan(self, problem: Problem, config: NoConfig, device: Device) -> Plan:
        plan, gemm = Plan(device, EXTRA), as_gemm(problem)
        weight = padded(gemm.a.dtype, 1, gemm.n, gemm.k)
        slot = plan.allocate(gemm.n * weight.row * weight.dtype.itemsize)
        plan.copies.append("the weight, to dequantize it")
        if gemm.k:
            workspace = Buffer(slot, weight.dtype, ())
            convert.add_dequantize(plan, problem.b._replace(slot=B), workspace, gemm.n, weight.row)
        gemm = gemm._replace(b=weight.transposed())
        product = choose(dense.gemm, gemm, device).plan(gemm, device)
        plan.include(product, [slot if own == B else own for own in range(EXTRA)])
        return in_slots_of(problem, plan)
