"""Lays out the launches of the Hopper grouped GEMM, and of its weights' gradient: any copies, and the product."""

from typing import NamedTuple

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops._layout.specialised import add_specialised, hopper_refusal
from warpsmith.ops.gemm.shared.embedded import matrix_of
from warpsmith.ops.gemm.shared.operands import extent, strided
from warpsmith.ops.gemm.shared.tma import readable
from warpsmith.ops.gemm.variants.layout import tiles
from warpsmith.ops.grouped.groups import make_groups, order_of_weights
from warpsmith.ops.grouped.hopper_kernel import STEP, Job, gemm_grouped_hopper, gemm_grouped_weights_hopper
from warpsmith.ops.grouped.problem import Grouped
from warpsmith.primitives.tiles import Tiles
from warpsmith.runtime.arguments import WIDE, Const, Tiled
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Kernel, Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem

_TILE_M = 128
_MOST_STAGES = {256: 4, 128: 6}  # by tile_n


class HopperConfig(NamedTuple):
    tile_n: int  # of `b`, so that with a SwiGLU it is half gates and half values
    stages: int


class Hopper(Kernel[Problem, HopperConfig]):
    name = "hopper"
    summary = "Gluon for sm_90: TMA, wgmma, warp specialisation, a persistent grid that walks the offsets"
    config_type = HopperConfig

    def suits(self, dtype: str) -> bool:
        return dtype in ("bf16", "fp16")

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return refusal(Grouped.of(problem), device)

    def configure(self, problem: Problem, device: Device, settings: Settings) -> HopperConfig:
        return choose_config(Grouped.of(problem), settings)

    def configs(self, problem: Problem, device: Device) -> list[HopperConfig]:
        return [self.configure(problem, device, {"tile_n": tile_n}) for tile_n in _MOST_STAGES]

    def plan(self, problem: Problem, config: HopperConfig, device: Device) -> Plan:
        add_hopper(plan := Plan(device, problem.slots), Grouped.of(problem), config)
        return plan


class Backward(Hopper):
    def plan(self, problem: Problem, config: HopperConfig, device: Device) -> Plan:
        plan, job = Plan(device, problem.slots), Grouped.of(problem)
        m_operand, n_operand = _windows(plan, job.a, "a", _TILE_M), _windows(plan, job.out, "grad", config.tile_n)
        groups, _ = make_groups(job.offsets, job.rows, ceil_div(job.n, config.tile_n), STEP.value)
        out, (order, units) = matrix_of(job.b), order_of_weights(groups, ceil_div(job.k, _TILE_M))
        work = Job(m_operand, (n_operand,), strided(out, job.b.slot), groups, extent(job.n, out), job.k)
        grid = (min(units, device.sms), 1, 1)
        add_specialised(plan, gemm_grouped_weights_hopper, 2, grid, (work, order, units, Const(config.stages)))
        return plan


def refusal(job: Grouped, device: Device) -> str | None:
    if job.a.dtype.itemsize != 2 or job.n % 8:
        return "it takes float16 and bfloat16, and an N that is a multiple of 8"
    if not all(0 < size < WIDE for size in (job.rows, *job.b.shape)):
        return f"TMA needs each size to be from 1 to {WIDE - 1}"
    return hopper_refusal(device)


def choose_config(job: Grouped, settings: Settings) -> HopperConfig:
    width = job.b.shape[2]
    tile_n = settings.get("tile_n", 256 if -width % 256 < max(128, width // 8) else 128)
    if (
        tile_n not in _MOST_STAGES
        or not 2 <= (stages := settings.get("stages", _MOST_STAGES[tile_n])) <= _MOST_STAGES[tile_n]
    ):
        raise ValueError(
            f"kernel 'hopper' takes a tile_n of 256 with 2 to 4 stages, or of 128 with up to 6: {dict(settings)}"
        )
    return HopperConfig(tile_n, stages)


def add_hopper(plan: Plan, job: Grouped, config: HopperConfig) -> None:
    """The job has no `sources`, since TMA cannot gather."""
    a = readable(plan, matrix_of(job.a), job.a.slot, "a", along_k=True)  # a group may start at any row
    b = readable(plan, matrix_of(job.b).transposed(), job.b.slot, "b", along_k=False)
    parts = 2 if job.gated else 1
    groups, most = make_groups(job.offsets, job.rows, ceil_div(job.n, config.tile_n // parts), _TILE_M)
    m_operand, n_operand = tiles(*a, (_TILE_M, STEP.value)), tiles(*b, (config.tile_n // parts, STEP.value))
    out = matrix_of(job.out)
    arguments = Job(m_operand, (n_operand,) * parts, strided(out, job.out.slot), groups, extent(job.n, out), job.k)
    add_specialised(plan, gemm_grouped_hopper, 2, (min(most, plan.device.sms), 1, 1), (arguments, Const(config.stages)))


def _windows(plan: Plan, operand: Operand, name: str, cols: int) -> Tiles:
    """See `load_rows`. The last windows reach beyond the tensor, and are read only as far as a group goes."""
    matrix, slot = readable(plan, matrix_of(operand), operand.slot, name, along_k=True)
    pitch, step = tiles(matrix, slot, (1, 1)).descriptor.strides[0], STEP.value
    descriptor = Tiled(slot, matrix.dtype, (matrix.rows, step, matrix.cols), (pitch, pitch, 1), (1, step, cols))
    return Tiles(descriptor, ((1, 1),), Const(True), Const(cols))
