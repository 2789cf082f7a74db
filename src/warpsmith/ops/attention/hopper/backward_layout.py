"""Lays out the launches of attention's two backward passes on Hopper."""

from typing import Any, NamedTuple

from warpsmith.ops._layout.rounding import ceil_div, power_of_two
from warpsmith.ops._layout.specialised import add_specialised
from warpsmith.ops._layout.tiled import add_launch
from warpsmith.ops.attention.hopper import backward, separate
from warpsmith.ops.attention.hopper.arguments import (
    BARRIER_BYTES,
    HopperKernel,
    add_masks,
    add_scoring,
    bias_itemsize,
    parts_of,
)
from warpsmith.ops.attention.hopper.boxes import tma_takes
from warpsmith.ops.attention.hopper.parts import WIDEST_PART, widths_of
from warpsmith.ops.attention.hopper.recompute import SIDE
from warpsmith.ops.attention.order import Order, make_order
from warpsmith.ops.attention.problem import Workload
from warpsmith.ops.attention.scoring import Scoring
from warpsmith.ops.attention.shares_layout import add_last_launches, allocate_shares, share_count
from warpsmith.ops.attention.statistics import Statistics
from warpsmith.ops.attention.summary_layout import Tiling
from warpsmith.primitives.division import divisor
from warpsmith.runtime.arguments import WIDE, Const, Pointer, Tiled
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Problem

_SIDE = SIDE.value
_TILE = 2 * _SIDE
_MOST_ACCUMULATED = 320  # channels of gradients that a warpgroup has the registers for

# A tile that takes turns runs a step or two behind its predecessor. If the tiles of several heads start in between, it
# begins about that late anyway.
_HEADS_IN_TURN = 32


class BackwardConfig(NamedTuple):
    stages: int = 2
    shares: int = 1  # that each group of heads is cut into


class SeparateConfig(NamedTuple):
    streamed: int = 64  # tokens in a step
    shares: int = 1


class _Gradients(HopperKernel):
    def refusal(self, problem: Problem, device: Device) -> str | None:
        work = Workload(problem)
        if work.heads * work.lines()[0] >= WIDE:
            return f"TMA's coordinates limit it to fewer than {WIDE} queries over all heads"
        return super().refusal(problem, device)

    def workload(self, plan: Plan, problem: Problem) -> Workload:
        work = Workload(problem)
        if not tma_takes(work.given["grad"]):
            work.copy(plan, "grad", "to give TMA dense rows")
        return work


class Backward(_Gradients):
    summary = "Gluon for sm_90: all five matmuls in one kernel, with atomics for dQ"
    config_type = BackwardConfig

    def refusal(self, problem: Problem, device: Device) -> str | None:
        work = Workload(problem)
        if max(work.d, work.dv) > 128:
            return "the gradients of heads wider than 128 do not fit its registers"
        if problem.deterministic and "mask" in work.given:
            return "under a mask it adds to dQ in no fixed order, and PyTorch was asked for deterministic algorithms"
        return super().refusal(problem, device)

    def has_room(self, work: Workload, device: Device) -> bool:
        return _fused_bytes(work, 2) <= device.shared_bytes

    def is_mostly_padding(self, problem: Problem) -> bool:
        """Whether its float32 accumulator for dQ has more elements than the three gradients."""
        work = Workload(problem)
        return work.is_mostly_padding(_fused_width(work))

    def variations(self, config: BackwardConfig) -> list[Settings]:
        return [{"stages": 2}, {"stages": 3}, {"shares": 1}, {"shares": 2 * config.shares}]

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> BackwardConfig:
        work, device = self.workload(plan, problem), plan.device
        config = BackwardConfig(settings.get("stages", 2), share_count(work, device, settings))
        if config.stages not in (2, 3) or _fused_bytes(work, config.stages) > device.shared_bytes:
            raise ValueError(f"stages must be 2, or 3 if shared memory has the room, got {config.stages}")
        width, members = _fused_width(work), work.group // config.shares
        rows = _TILE * _SIDE // width
        scoring = add_scoring(plan, work)
        (masks,) = add_masks(plan, work, [Tiling(_SIDE, rows, 2, True, members)])
        statistics, dq_acc = work.add_statistics(plan, True, width, problem.deterministic)

        k_grad, v_grad = allocate_shares(plan, work, config.shares)
        boxes = {"q": rows, "k": _SIDE, "v": _SIDE, "grad": rows, k_grad: _SIDE, v_grad: _SIDE}
        widths = widths_of(max(work.d, work.dv, _SIDE))
        q, k, v, do, dk, dv = (parts_of(work, name, n, widths) for name, n in boxes.items())
        tensors = backward.Tensors(q, k, v, do, _described(work, _numbers(statistics, scoring), rows), dk, dv)
        order = work.key_order(device, _TILE, config.shares, _HEADS_IN_TURN if problem.deterministic else 1)
        arguments = (tensors, statistics, dq_acc, work.batch(), order, divisor(members), scoring, masks)
        grid = (order.count, 1, 1)
        add_specialised(plan, backward.attention_hopper_backward, 2, grid, (*arguments, Const(config.stages)))

        order = make_order(work.sequences, work.heads, work.group, ceil_div(work.queries, _SIDE))
        q_grad = work.heads_of(plan, "q_grad")._replace(PADDED=Const(width))
        unpacking = (dq_acc, q_grad, statistics, work.batch(), order, scoring.scale)
        add_launch(plan, backward.attention_unpack, 8, (order.count, 1, 1), unpacking)
        add_last_launches(plan, work, statistics, scoring, config.shares)
        return config


class Separate(_Gradients):
    name = "hopper_separate"
    summary = "Gluon for sm_90: a launch for each gradient, with no atomics, for heads of any width"
    config_type = SeparateConfig

    def has_room(self, work: Workload, device: Device) -> bool:
        return _stages(work, device, 32) is not None

    def variations(self, config: SeparateConfig) -> list[Settings]:
        return [*({"streamed": size} for size in (32, 64, 128)), {"shares": 1}, {"shares": 2 * config.shares}]

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> SeparateConfig:
        work, device = self.workload(plan, problem), plan.device
        streamed = settings.get("streamed", 64 if _stages(work, device, 64) else 32)
        config = SeparateConfig(streamed, share_count(work, device, settings))
        stages = _stages(work, device, streamed)
        if streamed not in (32, 64, 128) or stages is None:
            raise ValueError(f"streamed must be 32, 64 or 128, and leave room in an SM for heads of {work.d}: {config}")
        (sides, d, dv), members = _shape_of(work), work.group // config.shares
        scoring = add_scoring(plan, work)
        tilings = [Tiling(_SIDE, streamed, sides), Tiling(_SIDE, streamed, sides, True, members)]
        by_queries, by_keys = add_masks(plan, work, tilings)
        statistics, _ = work.add_statistics(plan, True)
        numbers = _numbers(statistics, scoring)

        def pair(x: str, y: str, rows: int) -> tuple[Any, Any]:
            return parts_of(work, x, rows, d), parts_of(work, y, rows, dv)

        def add(tensors: separate.Tensors, order: Order, members: int, masks: Any, of_keys: bool) -> None:
            accumulated = sum(part.descriptor.block[-1] for part in tensors.x_grad + tensors.y_grad) * sides // 2
            constants = map(Const, (sides, *stages, 240 if accumulated > WIDEST_PART else 232, of_keys))
            arguments = (tensors, statistics, work.batch(), order, divisor(members), scoring, masks, *constants)
            add_specialised(plan, separate.attention_hopper_separate, 2, (order.count, 1, 1), arguments)

        grads = pair(*allocate_shares(plan, work, config.shares), _SIDE)
        described = _described(work, numbers, streamed)
        both = separate.Tensors(*pair("k", "v", _SIDE), *pair("q", "grad", streamed), *grads, described)
        passes = [both]
        if sum(d + dv) * sides // 2 > _MOST_ACCUMULATED:
            passes = [both._replace(y_grad=()), both._replace(kept_y=(), x_grad=())]
        for tensors in passes:
            add(tensors, work.key_order(device, sides * _SIDE, config.shares), members, by_keys, True)

        q_grad = parts_of(work, "q_grad", _SIDE, d)
        tensors = separate.Tensors(*pair("q", "grad", _SIDE), *pair("k", "v", streamed), q_grad, (), numbers)
        add(tensors, work.query_order(device, sides * _SIDE), 1, by_queries, False)
        add_last_launches(plan, work, statistics, scoring, config.shares)
        return config


def _shape_of(work: Workload) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """For `separate`: how many times SIDE tokens a block keeps, and the widths of the parts of X and of Y."""
    if max(work.d, work.dv) <= WIDEST_PART:
        return 2, widths_of(work.d), widths_of(work.dv)
    d, dv = (max(32, power_of_two(width) // 2) for width in (work.d, work.dv))
    return 1, (d, d), (dv, dv)


def _stages(work: Workload, device: Device, streamed: int) -> tuple[int, int] | None:
    """Of X and of Y in `separate`, or None if there is no room. Y is held for less time, so it gives way first."""
    sides, *widths = _shape_of(work)
    d, dv = map(sum, widths)
    if streamed == 128 and d + dv > 128:  # S and dP would not fit the registers
        return None
    kept_bytes, y_bytes = 2 * sides * _SIDE * (d + dv), 2 * streamed * dv
    x_bytes = streamed * (2 * d + sides * _SIDE * bias_itemsize(work) + 12)
    for x_stages, y_stages in ((3, 3), (3, 2), (2, 2), (2, 1)):
        if kept_bytes + x_stages * x_bytes + y_stages * y_bytes + BARRIER_BYTES // 2 <= device.shared_bytes:
            return x_stages, y_stages
    return None


def _fused_width(work: Workload) -> int:
    return max(64, power_of_two(max(work.d, work.dv)))


def _fused_bytes(work: Workload, stages: int) -> int:
    width = _fused_width(work)
    rows = _TILE * _SIDE // width
    a_stage = rows * (4 * width + _TILE * bias_itemsize(work) + 8 + 4 * ("seed" in work.given))
    return 4 * _TILE * (width + rows) + stages * a_stage + BARRIER_BYTES // 4


def _numbers(statistics: Statistics, scoring: Scoring) -> tuple[Pointer, ...]:
    words = () if isinstance(scoring.dropout, Const) else (scoring.dropout.words,)
    return statistics.offsets, statistics.delta, *words


def _described(work: Workload, numbers: tuple[Pointer, ...], queries: int) -> tuple[Tiled, ...]:
    return tuple(Tiled(one.slot, one.dtype, (work.heads * work.lines()[0],), (1,), (queries,)) for one in numbers)
