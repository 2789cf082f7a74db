"""Lays out the launches of the Hopper GEMM: any copies, the product, and the sum over slices of K."""

import torch

from warpsmith.ops.gemm import split_k
from warpsmith.ops.gemm.config import BARRIER_BYTES, HopperConfig, raster, schedule_variations
from warpsmith.ops.gemm.epilogue import make_epilogue
from warpsmith.ops.gemm.hopper_choice import candidates, choose_config, workload_of
from warpsmith.ops.gemm.hopper_kernel import gemm_hopper
from warpsmith.ops.gemm.hopper_store import Sink
from warpsmith.ops.gemm.operands import strided
from warpsmith.ops.gemm.pack import pack
from warpsmith.ops.gemm.problem import ALPHA, OUT, SAVED, SLOTS, A, B, GemmProblem, Matrix
from warpsmith.ops.gemm.request import FP8
from warpsmith.ops.gemm.schedule import make_schedule
from warpsmith.primitives.tiles import Tiles
from warpsmith.runtime.arguments import ALIGNMENT, WIDE, Const, Scalar, Tiled
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Kernel, Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.program import Launch, TritonProgram


class Hopper(Kernel[GemmProblem, HopperConfig]):
    name = "hopper"
    summary = "Gluon for sm_90: TMA, wgmma, warp specialisation, a persistent grid, split-K"
    config_type = HopperConfig

    def suits(self, dtype: str) -> bool:
        return dtype in ("bf16", "fp16", "tf32")

    def refusal(self, problem: GemmProblem, device: Device) -> str | None:
        if device.emulated:
            return "it is written in Gluon, which runs only on a GPU"
        if device.arch != 90:
            return f"it needs sm_90, and {device.name} is sm_{device.arch}"
        if problem.a.dtype == torch.float32 and not problem.tf32:
            return "tensor cores cannot multiply IEEE float32; precision='tf32' allows them"
        if problem.a.dtype == FP8:
            return "it takes no fp8"
        if problem.k == 0:
            return "K is 0, and TMA cannot describe an empty matrix"
        if max(problem.m, problem.n, problem.k, problem.batch) >= WIDE:
            return f"TMA's coordinates limit each size to below {WIDE}"
        if max(len(problem.a.axes), len(problem.b.axes)) > 3:
            return "TMA has three batch dimensions, and this broadcast needs more"
        return None

    def configure(self, problem: GemmProblem, device: Device, settings: Settings) -> HopperConfig:
        return choose_config(problem, device, settings)

    def configs(self, problem: GemmProblem, device: Device) -> list[HopperConfig]:
        found = candidates(workload_of(problem), device, {})
        return [config._replace(**raster(problem, config.tile_m, config.tile_n, {})) for config in found]

    def variations(self, config: HopperConfig) -> list[Settings]:
        return [*schedule_variations(config), *({"stages": config.stages - fewer} for fewer in (1, 2))]

    def plan(self, problem: GemmProblem, config: HopperConfig, device: Device) -> Plan:
        plan = Plan(device, SLOTS)
        a = _readable(plan, problem.a, A, problem.tf32)
        b = _readable(plan, problem.b.transposed(), B, problem.tf32)
        tall, wide = (b, a) if config.swapped else (a, b)
        schedule, count, slices = make_schedule(problem, config, _last_corner(problem, a[0], config))
        product, slot = split_k.partial_sums(plan, problem, slices) if slices > 1 else (problem, OUT)
        arguments = (
            _tiles(*tall, (config.tall, config.tile_k), problem.tf32),
            tuple([_tiles(*wide, (part, config.tile_k), problem.tf32) for part in config.parts]),
            _sink(product, slot, config, device),
            Scalar(ALPHA),
            make_epilogue(product, None),
            schedule,
            Const(config.stages),
            Const(config.swapped),
            Const(config.consumers),
        )
        # Registers at launch are the average over the consumers' warpgroups and the loader's.
        registers = 168 if config.warpgroups == 2 else 136
        program = TritonProgram(gemm_hopper, registers=registers)
        plan.launches.append(Launch(program, (min(count, device.sms), 1, 1), arguments, starts_early=True))
        if slices > 1:
            split_k.sum_slices(plan, problem, slices, slot, product.out.row)
        return plan


def _last_corner(problem: GemmProblem, a: Matrix, config: HopperConfig) -> tuple[int, int]:
    """TMA fills rows beyond a matrix more slowly than it loads real ones, and one slow tile holds up all.

    So the last tiles move back to end at the edge. They overlap their neighbours, and write the same bits.
    """
    m, n = problem.m, problem.n
    if problem.c:  # it may be `out`, and would then be added twice
        return m, n
    # TMA can start only on 16 bytes along a contiguous dimension.
    return (
        max(0, m - config.tile_m) if a.row_major or m % 8 == 0 else m,
        max(0, n - config.tile_n) if n % 8 == 0 else n,
    )


def _readable(plan: Plan, matrix: Matrix, slot: int, tf32: bool) -> tuple[Matrix, int]:
    if not matrix.tma_reads(tf32):
        name = "ab"[slot]
        if matrix.row == 1 and not matrix.row_major and not tf32:  # keep it column-major, so reads coalesce
            copy, slot = pack(plan, matrix.transposed(), slot, f"{name}, to align its columns to 16 bytes")
            matrix = copy.transposed()
        else:
            matrix, slot = pack(plan, matrix, slot, f"{name}, to make it contiguous along K and aligned to 16 bytes")
    return matrix, slot


def _tiles(matrix: Matrix, slot: int, block: tuple[int, ...], tf32: bool = False) -> Tiles:
    transposed, rows = not matrix.row_major, block[0]
    if transposed:
        matrix, block = matrix.transposed(), block[::-1]
    shape: tuple[int, ...] = (matrix.rows, matrix.cols)
    strides: tuple[int, ...] = (matrix.row or matrix.cols + -matrix.cols % ALIGNMENT, 1)
    for _, size, stride in matrix.axes:
        shape, strides, block = (size, *shape), (stride, *strides), (1, *block)
    descriptor = Tiled(slot, matrix.dtype, shape, strides, block, tf32)
    return Tiles(descriptor, tuple([axis[:2] for axis in matrix.axes]), Const(transposed), Const(rows))


def _sink(problem: GemmProblem, slot: int, config: HopperConfig, device: Device) -> Sink:
    out = problem.out
    strip = config.strip(out.dtype.itemsize)
    if not out.tma_writes():
        pointers = strided(out, slot), strided(out, SAVED) if problem.saves else None
        return Sink(*pointers, Const(strip), Const(0), Const(out.row != 1))
    spare = device.shared_bytes - BARRIER_BYTES - config.ring_bytes(problem.a.dtype.itemsize)
    fit = spare // (config.warpgroups * config.rows * strip * out.dtype.itemsize)
    block = (strip, config.rows) if config.swapped else (config.rows, strip)
    saved = _tiles(out, SAVED, block) if problem.saves else None
    buffers = 4 if fit >= 4 else 2 if fit >= 2 else 1
    return Sink(_tiles(out, slot, block), saved, Const(strip), Const(buffers), Const(True))
