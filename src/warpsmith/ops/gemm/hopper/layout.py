"""Lays out the launches of the Hopper GEMM: any copies, the matmul, and any sum over slices of K."""

import functools
import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import torch

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops.gemm.hopper.choice import choose_config, promising_configs
from warpsmith.ops.gemm.hopper.config import SUBTILE_BYTES, HopperConfig
from warpsmith.ops.gemm.hopper.cost import MOST_STREAM_SLICES, resident_clusters
from warpsmith.ops.gemm.hopper.epilogue import ABSENT, AXES, NULL, Epilogue, fastest_epilogue, linear_epilogue
from warpsmith.ops.gemm.hopper.operand import Pieces, pieces_of
from warpsmith.ops.gemm.hopper.source import Constants, program
from warpsmith.ops.gemm.problem import ALPHA, FP8, OUT, SLOTS, A, B, GemmProblem, Matrix
from warpsmith.ops.gemm.shared import split_k
from warpsmith.ops.gemm.shared.config import schedule_variations
from warpsmith.ops.gemm.shared.tma import readable, tma_refusal
from warpsmith.primitives.division import divisor
from warpsmith.primitives.tile_order import make_tile_order
from warpsmith.runtime.arguments import Pointer, Scalar, Struct
from warpsmith.runtime.cuda.binding import add_clear
from warpsmith.runtime.cuda.kernel import compiler_refusal
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Kernel, Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.program import Launch

_DIVISOR = "i4xq"
_SCHEDULE = struct.Struct(f"<{4 * _DIVISOR}8i{_DIVISOR}3i4x")  # as in schedule.cuh


class Hopper(Kernel[GemmProblem, HopperConfig]):
    name = "hopper"
    summary = "CUDA C++ for sm_90: TMA with multicast, wgmma, warp specialisation, a persistent grid, split-K, stream-K"
    config_type = HopperConfig

    def suits(self, dtype: str) -> bool:
        return dtype in ("bf16", "fp16", "tf32")

    def refusal(self, problem: GemmProblem, device: Device) -> str | None:
        if reason := tma_refusal(problem, device):
            return reason
        if problem.a.dtype == torch.float32 and not problem.tf32:
            return "tensor cores cannot multiply IEEE float32; precision='tf32' allows them"
        if any(x and len(x.axes) > AXES for x in (problem.out, problem.c)):
            return f"it has {AXES} batch dimensions, and the result needs more"
        return "it takes no fp8" if problem.a.dtype == FP8 else compiler_refusal(device)

    def configure(self, problem: GemmProblem, device: Device, settings: Settings) -> HopperConfig:
        return choose_config(problem, device, settings)

    def configs(self, problem: GemmProblem, device: Device) -> list[HopperConfig]:
        return promising_configs(problem, device)

    def variations(self, config: HopperConfig) -> list[Settings]:
        clusters: list[Settings] = [{"cluster_m": m, "cluster_n": n} for m in (1, 2, 4) for n in (1, 2, 4)]
        return [*schedule_variations(config), *clusters, *({"stages": config.stages - fewer} for fewer in (1, 2))]

    def plan(self, problem: GemmProblem, config: HopperConfig, device: Device) -> Plan:
        plan = Plan(device, SLOTS)
        a = readable(plan, problem.a, A, "a", problem.tf32)
        b = readable(plan, problem.b.transposed(), B, "b", problem.tf32)
        add_linear(plan, problem, config, a, b)
        return plan


class Scaling(NamedTuple):
    """The scales of 8-bit operands, as scales.cuh takes them."""

    is_exact: bool  # whether all of K is summed in integers
    is_staged: bool  # whether they travel through the ring
    types: tuple[str, str]  # for A and for B
    members: tuple[Any, Any]


class GroupedSchedule(NamedTuple):
    """One that takes the place of `Schedule`. Its struct has the dense one first, and then these members."""

    type: str
    header: Path
    members: tuple[Any, ...]


def add_linear(
    plan: Plan,
    problem: GemmProblem,
    config: HopperConfig,
    a: tuple[Matrix, int],
    b: tuple[Matrix, int],
    scales: Scaling | None = None,
) -> None:
    """Adds the matmul with the problem's own epilogue, and any second kernel of split-K."""
    slices = _slices(problem, config)
    if slices == 1 or config.join == "cluster":
        add_hopper(plan, problem, config, a, b, fastest_epilogue(problem, config, OUT), Scalar(ALPHA), scales)
    else:
        product, slot = split_k.partial_sums(plan, problem, slices)
        add_hopper(plan, problem, config, a, b, linear_epilogue(product, slot), Scalar(ALPHA), scales)
        split_k.sum_slices(plan, problem, slices, slot, product.out.row)


def add_hopper(
    plan: Plan,
    problem: GemmProblem,
    config: HopperConfig,
    a: tuple[Matrix, int | Pieces],
    b: tuple[Matrix, int | Pieces],
    epilogue: Epilogue,
    alpha: Scalar,
    scales: Scaling | None = None,
    grouped: GroupedSchedule | None = None,
) -> None:
    """Adds the matmul. Each operand comes with its slot or its pieces, and has K along its columns. TMA can read it."""
    swap, mma_m, mma_n, slices = config.swapped, config.mma_m, config.mma_n, _slices(problem, config)
    m_operand, n_operand = (b, a) if swap else (a, b)
    cluster_m, cluster_n = (config.cluster_n, config.cluster_m) if swap else (config.cluster_m, config.cluster_n)
    join = config.join if slices > 1 or config.join == "stream" else "none"
    cluster = (cluster_m, cluster_n, slices if join == "cluster" else 1)
    m_size, m_last = _extent(m_operand[0], mma_m, epilogue.width if swap else 1)
    n_size, n_last = _extent(n_operand[0], mma_n, 1 if swap else epilogue.width * (2 if epilogue.partner else 1))
    scaling: tuple[str, tuple[Any, ...]] = "Unscaled", ABSENT
    is_promoted = scales is not None and not scales.is_exact
    if scales:
        m_last, n_last = m_size, n_size  # a tile must not move off its blocks of scales
        types, members = (pair[::-1] if swap else pair for pair in (scales.types, scales.members))
        scaling = f"{'Promoted' if is_promoted else 'Exact'}<{', '.join(types)}>", members

    # A cluster's tiles are a patch. Workers take a patch each, a wave at a time.
    patches = ceil_div(m_size, mma_m * cluster_m), ceil_div(n_size, mma_n * cluster_n)
    along_m = (config.order == "m") != swap
    order = make_tile_order(*patches, ceil_div(config.band, cluster_m if along_m else cluster_n), along_m)
    units = problem.batch * math.prod(patches) * (slices if join == "kernel" else 1)
    workers = _most_workers(math.prod(cluster), plan.device)
    steps = ceil_div(problem.k, config.tile_k)
    tail = units % workers if join == "stream" else 0
    share = ceil_div(tail * steps, workers)
    if 0 < 2 * tail <= workers:
        share = ceil_div(steps, min(workers // tail, MOST_STREAM_SLICES))
    if not tail:
        workers = units if join == "cluster" else min(units, workers)
        join = "none" if join == "stream" else join
    schedule = _SCHEDULE.pack(
        *(*order.matrix_tiles, *order.band_tiles, *order.width, *order.last_width, order.whole_bands, order.of_rows),
        *(m_size, n_size, m_last, n_last, units - tail, steps),
        *(*divisor(slices), ceil_div(steps, slices), tail * steps, share),
    )

    workspace = _add_workspace(plan, config, workers * math.prod(cluster)) if tail else (NULL, NULL)
    batched = problem.batch > 1 or grouped is not None
    m_pieces, n_pieces = pieces_of(*m_operand), pieces_of(*n_operand)
    can_trim = isinstance(a[1], int) and a[0].row_major and not grouped  # TMA is slow to make up zeros for missing rows
    loaded = min(config.tile_m, a[0].rows) if can_trim else config.tile_m, config.tile_n
    operands = [
        pieces.argument(rows, config.tile_k, batched, problem.tf32)
        for pieces, rows in zip((m_pieces, n_pieces), loaded[::-1] if swap else loaded, strict=True)
    ]
    stages_scales = scales is not None and scales.is_staged
    sliced = config if slices > 1 else config._replace(split_k=1)
    block = _block_of(sliced, problem.a.dtype.itemsize, stages_scales, plan.device)
    can_wait = epilogue.can_wait and units > workers and not is_promoted
    constants = Constants(
        m_dtype=m_operand[0].dtype,
        n_dtype=n_operand[0].dtype,
        consumers=config.consumers,
        join=join,
        epilogue=epilogue.type,
        schedule=grouped.type if grouped else "Schedule",
        headers=(epilogue.header, grouped.header) if grouped else (epilogue.header,),
        scaling=scaling[0],
        mma_m=mma_m,
        mma_n=mma_n,
        wgmma_n=min(mma_n, 128) if is_promoted else mma_n,
        tile_k=config.tile_k,
        parts=block.parts,
        stages=config.stages,
        buffers=block.buffers,
        kept_words=config.free_registers if can_wait else 0,
        threads=block.threads,
        width=epilogue.width,
        partner=epilogue.partner,
        segments=len(n_pieces.segments),
        m_sources=len(m_pieces.segments[0]),
        n_sources=len(n_pieces.segments[0]),
        n_stacked=n_pieces.is_stacked,
        swap=swap,
        m_along_k=m_operand[0].row_major,
        n_along_k=n_operand[0].row_major,
        staged_scales=stages_scales,
        batched=batched,
        grouped=grouped is not None,
    )
    launch = Launch(
        program(constants),
        (workers * cluster[0], *cluster[1:]),
        Struct(
            (
                *operands,
                (schedule, *grouped.members) if grouped else schedule,
                sum(loaded) * config.tile_k * problem.a.dtype.itemsize,
                alpha,
                workspace,
                scaling[1],
                epilogue.members,
            )
        ),
        is_dependent=True,
        block=(block.threads, 1, 1),
        shared_bytes=block.shared_bytes,
        # Blocks that are no cluster fill one GPC after another, and it then fetches their common operands only once.
        cluster=None if cluster == (1, 1, 1) else cluster,
    )
    plan.launches.append(launch)


class _Block(NamedTuple):
    """The first three are as in `Constants`."""

    threads: int
    parts: int
    buffers: int
    shared_bytes: int


@functools.cache
def _block_of(config: HopperConfig, itemsize: int, stages_scales: bool, device: Device) -> _Block:
    groups, stagers, spare = config.warpgroups, config.stagers, config.spare_bytes(itemsize, device)
    if stages_scales:
        spare -= ceil_div(4 * config.stages * (config.tile_m + config.tile_n), 1024) * 1024
    threads = 192 if groups == 1 else 128 * (groups + 1)  # only whole warpgroups give up registers
    buffers = min(2, spare // SUBTILE_BYTES // stagers)
    return _Block(threads, config.rows // 64, buffers, device.shared_bytes - spare + stagers * buffers * SUBTILE_BYTES)


@functools.cache
def _most_workers(blocks: int, device: Device) -> int:
    return int(resident_clusters(blocks, device))


def _slices(problem: GemmProblem, config: HopperConfig) -> int:
    """No slice is empty."""
    steps = ceil_div(problem.k, config.tile_k)
    return ceil_div(steps, ceil_div(steps, config.split_k))


def _extent(operand: Matrix, side: int, width: int) -> tuple[int, int]:
    """The rows that the epilogue takes, `width` at a time, and the last at which a tile may start."""
    unit = max(width, 1 if operand.row_major else 8)  # TMA can start only on 16 bytes along a contiguous dimension
    return operand.rows + -operand.rows % width, ceil_div(max(0, operand.rows - side), unit) * unit


def _add_workspace(plan: Plan, config: HopperConfig, blocks: int) -> tuple[Pointer, Pointer]:
    """Stream-K's partial sums, and a zeroed flag for each warp of each block."""
    warps = 4 * config.warpgroups * blocks
    flags = plan.allocate(4 * warps)
    add_clear(plan, flags, warps)
    partials = plan.allocate(4 * config.tile_m * config.tile_n * blocks)
    return Pointer(partials, torch.float32), Pointer(flags, torch.int32)
