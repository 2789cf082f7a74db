"""Lays out the launches of attention's Triton kernels."""

from typing import Any, NamedTuple

import torch

from warpsmith.ops._layout.rounding import ceil_div, power_of_two
from warpsmith.ops._layout.tiled import TiledKernel, add_launch
from warpsmith.ops._layout.walk import ABSENT
from warpsmith.ops.attention.choose import is_short
from warpsmith.ops.attention.order import make_order
from warpsmith.ops.attention.portable import backward, forward
from warpsmith.ops.attention.problem import Workload
from warpsmith.ops.attention.scoring import Scoring
from warpsmith.ops.attention.sharing import sharing
from warpsmith.ops.attention.statistics import PADDING, Statistics
from warpsmith.ops.attention.summary_layout import Tiling, add_summary
from warpsmith.primitives.division import Divisor, divisor
from warpsmith.runtime.arguments import Const, Int, Pointer
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Problem

_ANYWHERE = "Triton for sm_75 to sm_120, and for the CPU's interpreter"
_MOST_PARTS = 128


class TileConfig(NamedTuple):
    """A block keeps `kept` queries, or in a backward pass also keys, and takes `streamed` of the others at a time."""

    kept: int = 64
    streamed: int = 64
    warps: int = 4
    stages: int = 2


class SplitConfig(NamedTuple):
    kept: int = 16
    streamed: int = 64
    warps: int = 4
    stages: int = 2
    parts: int = 1


class Forward(TiledKernel):
    summary = f"{_ANYWHERE}: a tile of queries against each block of keys in turn"
    config_type = TileConfig

    def plan(self, problem: Problem, config: TileConfig, device: Device) -> Plan:
        return sharing(super().plan(problem, config, device))

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> TileConfig:
        work = Workload(problem)
        width = _width(work)
        kept = 128 if width <= 128 and work.queries > 64 and not is_short(problem) else 64
        streamed = 128 if width == kept == 128 and plan.device.arch == 90 and problem.folds else 64
        saves_an_eighth = 8 * (-work.keys % 64 - -work.keys % 32) >= work.keys  # of padded keys, with blocks of 32
        if is_short(problem) and (width <= 32 or saves_an_eighth):
            streamed = 32
        has_extras = bool(work.given.keys() & {"mask", "seed"})  # which take registers for each score
        start = TileConfig(kept, min(64, streamed) if has_extras else streamed, kept // 16 if width <= 256 else 8, 3)
        config = _fitted(start, work, plan.device, settings, kept_tensors=1)
        order = work.query_order(plan.device, config.kept)
        scoring, summary = work.add_scoring(plan), add_summary(plan, work, Tiling(config.kept, config.streamed))
        tensors = (work.heads_of(plan, "q"), _cache(plan, work), work.heads_of(plan, "out"), work.softmax(plan))
        _add(plan, forward.attention_portable, config, order.count, (*tensors, work.batch(), order, scoring, summary))
        work.add_leftovers(plan)
        return config


class Split(TiledKernel):
    name = "split"
    summary = f"{_ANYWHERE}: for few queries, with the keys cut among blocks"
    config_type = SplitConfig

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> SplitConfig:
        work, device = Workload(problem), plan.device
        rows = work.queries * work.group
        kept = min(max(16, power_of_two(rows)), 64)
        # An SM holds one block of the wider kind or three of the other. Either should keep the last round full.
        is_wide = kept == 16 and device.arch == 90 and not 1 < work.sequences * work.kv_heads / device.sms <= 3
        config = _fitted(TileConfig(kept, *((128, 8) if is_wide else (64, 4)), 3), work, device, settings, 1)
        tiles = ceil_div(rows, config.kept)
        wanted = _parts(work.sequences * work.kv_heads * tiles, ceil_div(work.keys, config.streamed), device)
        if (count := settings.get("parts", wanted)) > _MOST_PARTS:
            raise ValueError(f"parts must be at most {_MOST_PARTS}, got {count}")

        out, softmax = work.heads_of(plan, "out"), work.softmax(plan)
        lines = make_order(work.sequences, work.heads, work.group, work.queries)
        buffers = [
            Pointer(plan.allocate(4 * lines.count * count * width), torch.float32, True) if count > 1 else ABSENT
            for width in (out.PADDED.value, 1, 1)
        ]
        parts = forward.Parts(*buffers, divisor(count))  # type: ignore[call-arg]
        order = make_order(work.sequences, work.kv_heads, 1, tiles * count)
        tensors = (work.heads_of(plan, "q"), _cache(plan, work), out, softmax, parts)
        arguments = (*tensors, work.batch(), order, divisor(work.group), work.add_scoring(plan))
        _add(plan, forward.attention_split, config, order.count, arguments)
        if count > 1:
            merging = (parts, out, softmax, lines, work.pending_scale(), Const(max(8, power_of_two(count))))
            add_launch(plan, forward.attention_merge, 4, (lines.count, 1, 1), merging)
        return SplitConfig(*config, count)


class Decode(Split):
    name = "portable"


class Backward(TiledKernel):
    summary = f"{_ANYWHERE}: a kernel for each gradient, and no atomics"
    config_type = TileConfig

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> TileConfig:
        work, device = Workload(problem), plan.device
        start = TileConfig(64, 64 if _width(work) <= 64 else 32, 4 if _width(work) <= 128 else 8, 3)
        if _width(work) <= 32 and is_short(problem):
            start = start._replace(streamed=32)
        elif _width(work) > 256:
            start = start._replace(kept=16, streamed=16)
        elif _width(work) > 128 and device.arch == 90 and not work.given.keys() & {"mask", "seed"}:
            start = start._replace(streamed=64)  # two warpgroups share each tile, and wait for each other at every step
        config = _fitted(start, work, device, settings, kept_tensors=2)
        statistics, _ = work.add_statistics(plan)
        inputs, scoring = _inputs(plan, work, statistics), work.add_scoring(plan)
        q_grad, k_grad, v_grad = (work.heads_of(plan, name) for name in ("q_grad", "k_grad", "v_grad"))
        order = work.query_order(device, config.kept)
        summary = add_summary(plan, work, Tiling(config.kept, config.streamed))
        arguments: tuple[Any, ...] = (inputs, q_grad, work.batch(), order, scoring, summary)
        _add(plan, backward.attention_query_grad, config, order.count, arguments)
        order = work.key_order(device, config.kept)
        summary = add_summary(plan, work, Tiling(config.kept, config.streamed, 1, True, work.group))
        arguments = (inputs, k_grad, v_grad, work.batch(), order, scoring, summary)
        _add(plan, backward.attention_key_grad, config, order.count, arguments)
        add_mask_grad(plan, work, statistics, scoring)
        work.add_leftovers(plan)
        return config


def _inputs(plan: Plan, work: Workload, statistics: Statistics) -> backward.Inputs:
    q, k, v, grad = (work.heads_of(plan, name) for name in ("q", "k", "v", "grad"))
    return backward.Inputs(q, k, v, grad, statistics, _count(work.group))


def _count(value: int) -> Divisor:
    """Of a loop's steps. If it is zero, nothing is divided."""
    return divisor(max(1, value))._replace(value=value)


def _width(work: Workload) -> int:
    return power_of_two(max(work.d, work.dv, 16))


def _fitted(start: TileConfig, work: Workload, device: Device, settings: Settings, kept_tensors: int) -> TileConfig:
    """Gives up stages and then tiles until shared memory holds them. Bad settings raise ValueError."""
    if work.dtype == torch.float32 or device.arch < 80:  # without tensor cores, the operands fill the registers
        start = TileConfig(min(start.kept, 32), 32 if _width(work) <= 64 else 16, 4 if _width(work) <= 64 else 8, 1)
    mask_bytes = work.given["mask"].dtype.itemsize if "mask" in work.given else 0
    is_direct = device.arch == 90 and work.dtype != torch.float32  # the weights need not pass through shared memory
    itemsize = work.dtype.itemsize if device.arch >= 80 else 4
    score_bytes = 0 if is_direct else max(4, kept_tensors * itemsize)  # backward, both P and dS pass

    def fits(config: TileConfig) -> bool:
        kept, streamed, _, stages = config
        rows = kept * kept_tensors + 2 * streamed * stages
        passing = kept * streamed * (mask_bytes * stages + score_bytes)
        return rows * _width(work) * itemsize + passing <= device.shared_bytes

    while not fits(start) and start.kept > 8:
        if start.stages > 2:
            start = start._replace(stages=2)
        elif start.kept > start.streamed or start.streamed == 16:
            start = start._replace(kept=start.kept // 2, warps=4 if start.kept > 64 else start.warps)
        else:
            start = start._replace(streamed=start.streamed // 2)
    config = start._replace(**{key: settings[key] for key in start._fields if key in settings})
    sizes = (config.kept, config.streamed)
    if any(size & (size - 1) for size in (*sizes, config.warps)) or config.streamed < 16 or max(sizes) > PADDING.value:
        raise ValueError(
            f"kept, streamed and warps must be powers of two up to 128, and streamed at least 16: {config}"
        )
    if config.warps > 16 or config.stages > 6:
        raise ValueError(f"warps must be at most 16, and stages at most 6: {config}")
    return config


def _parts(tiles: int, blocks: int, device: Device) -> int:
    """Enough to give each SM a block, and no more than leaves each two steps."""
    return max(1, min(device.sms // tiles, blocks // 2, _MOST_PARTS))


def _cache(plan: Plan, work: Workload) -> forward.Cache:
    k, v = work.heads_of(plan, "k"), work.heads_of(plan, "v")
    if (table := work.given.get("page_table")) is None:
        return forward.Cache(k, v, ABSENT, ABSENT, ABSENT, ABSENT)
    pages, _, page, _ = work.given["k"].shape
    strides = tuple(Int(stride, wide=True) for stride in table.strides)
    return forward.Cache(k, v, Pointer(table.slot, table.dtype), strides, pages, Const(max(1, page)))


def _add(plan: Plan, kernel: Any, config: TileConfig, blocks: int, arguments: tuple[Any, ...]) -> None:
    arguments = (*arguments, Const(config.kept), Const(config.streamed))
    add_launch(plan, kernel, config.warps, (blocks, 1, 1), arguments, stages=config.stages)


def add_mask_grad(plan: Plan, work: Workload, statistics: Statistics, scoring: Scoring) -> None:
    """If it is wanted. The Hopper kernels use this launch too: it sums in a fixed order, and needs no float32 copy."""
    if "mask_grad" not in work.given:
        return
    config = _fitted(TileConfig(64, 64, 4, 1), work, plan.device, {}, kept_tensors=2)
    tile, inputs = min(config.kept, config.streamed), _inputs(plan, work, statistics)
    sequences, heads, queries, keys = shape = work.given["mask_grad"].shape
    whole = (work.sequences, work.heads, ceil_div(work.queries, tile), ceil_div(work.keys, tile))
    counts = [count if size == 1 else 1 for size, count in zip(shape, whole, strict=True)]
    repeats = tuple(map(_count, counts))
    across = ceil_div(keys, tile)
    order = make_order(sequences, heads, 1, ceil_div(queries, tile) * across)
    arguments = (inputs, work.mask("mask_grad"), work.batch(), order, divisor(max(1, across)), repeats, scoring)
    add_launch(plan, backward.attention_mask_grad, config.warps, (order.count, 1, 1), (*arguments, Const(tile)))
