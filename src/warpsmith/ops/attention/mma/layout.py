"""Chooses the tiles of attention on mma.sync, and lays out its launches. `arguments.cuh` has the structs."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from warpsmith.ops._layout.mma import mma_refusal, resident_blocks
from warpsmith.ops._layout.rounding import ceil_div, power_of_two
from warpsmith.ops._layout.tiled import TiledKernel, add_launch
from warpsmith.ops._layout.walk import ABSENT
from warpsmith.ops.attention.lines import PADDING
from warpsmith.ops.attention.mma import unpack
from warpsmith.ops.attention.order import Order, make_order
from warpsmith.ops.attention.problem import Workload
from warpsmith.ops.attention.scoring import Scoring
from warpsmith.ops.attention.shares_layout import add_last_launches, allocate_shares, share_count
from warpsmith.ops.attention.summary_layout import Tiling, add_summary
from warpsmith.runtime.arguments import NULL, WIDE, Const, Int, Scalar, Struct
from warpsmith.runtime.cuda.program import specialised
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem
from warpsmith.runtime.program import Launch

_CHUNK = 8  # channels in 16 bytes
_MOST_COPIES = 4  # of dQ's accumulator
_LONGEST_PITCH = WIDE // PADDING  # offsets within a tile are 32 bits wide


class ForwardConfig(NamedTuple):
    warps: int = 4
    strips: int = 2  # of 16 queries, for each warp
    streamed: int = 64  # keys in a step

    @property
    def kept(self) -> int:
        return 16 * self.strips * self.warps


class BackwardConfig(NamedTuple):
    warps: int = 8
    strips: int = 1  # of 16 keys, for each warp
    streamed: int = 64  # queries in a step
    at_once: int = 32  # those of them whose scores a warp holds at a time
    shares: int = 1  # that each group of heads is cut into

    @property
    def kept(self) -> int:
        return 16 * self.strips * self.warps


class _Mma(TiledKernel):
    name = "mma"
    widest: int

    def suits(self, dtype: str) -> bool:
        return dtype in ("bf16", "fp16")

    def refusal(self, problem: Problem, device: Device) -> str | None:
        work = Workload(problem)
        if any(width % _CHUNK or not 0 < width <= self.widest for width in (work.d, work.dv)):
            return f"it takes heads of up to {self.widest} channels, in multiples of {_CHUNK}"
        if work.heads * max(work.d, work.dv) > _LONGEST_PITCH:
            return f"a token's heads must have at most {_LONGEST_PITCH} channels in all"
        return mma_refusal(work.dtype, device)


class Forward(_Mma):
    summary = "CUDA C++ for sm_75 to sm_120: FlashAttention-2 on mma.sync"
    config_type = ForwardConfig
    widest = 256

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> ForwardConfig:
        work, device = _workload(plan, problem), plan.device
        config = _forward_config(work, device)._replace(**settings)
        _check(config, _forward_bytes(work, config), device)
        order = work.query_order(device, config.kept)
        scoring = work.add_scoring(plan)
        summary = add_summary(plan, work, Tiling(config.kept, config.streamed), with_bits=True)
        tensors = [_heads(work.given.get(name)) for name in ("q", "k", "v", "out", "lse", "peak_and_total")]
        sinks = work.given.get("sinks")
        tensors.append(_heads(sinks and sinks.unsqueeze(0).unsqueeze(2)))
        arguments = (*tensors, _batch(work), _order(order), *_scoring(work, scoring), _summary(summary))
        _add(plan, "forward.cuh", "attention_mma", work, config, order, arguments, _forward_bytes(work, config))
        work.add_leftovers(plan)
        return config


class Backward(_Mma):
    summary = "CUDA C++ for sm_75 to sm_120: all five matmuls in one kernel on mma.sync, with atomics for dQ"
    config_type = BackwardConfig
    widest = 128

    def drawback(self, problem: Problem, device: Device) -> str | None:
        """Why an ordinary call should not take it, though it could."""
        work = Workload(problem)
        if work.is_mostly_padding(power_of_two(work.d)):
            return "mma's padded float32 dQ would outweigh the gradients"
        if device.arch >= 80 and problem.deterministic and work.sequences * work.heads * _MOST_COPIES < device.sms:
            return "it must be deterministic, and with so few heads mma would leave SMs idle"
        return None

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> BackwardConfig:
        work, device = _workload(plan, problem), plan.device
        config = _backward_config(work, device)._replace(**settings)
        config = config._replace(shares=share_count(work, device, settings))
        shared_bytes = _backward_bytes(work, config, device)
        _check(config, shared_bytes, device)
        if config.at_once not in (16, 32, 64) or config.at_once > config.streamed:
            raise ValueError(f"at_once must be 16, 32 or 64, and at most streamed: {config}")
        members, width = work.group // config.shares, max(16, power_of_two(work.d))
        scoring = work.add_scoring(plan)
        summary = add_summary(plan, work, Tiling(config.kept, config.streamed, 1, True, members), with_bits=True)
        order, copies = work.key_order(device, config.kept, config.shares), 1
        if problem.deterministic:
            heads = work.kv_heads * config.shares
            copies = min(power_of_two(ceil_div(2 * device.sms, max(1, work.sequences * heads))), _MOST_COPIES)
            order = make_order(work.sequences, heads, config.shares, min(copies, order.tiles), order.section.value)
        statistics, dq_acc = work.add_statistics(plan, dq_width=copies * width)

        names = ("q", "k", "v", "grad", *allocate_shares(plan, work, config.shares))
        tensors = (*(_heads(work.given[name]) for name in names), *statistics[:3], dq_acc)
        arguments = (*tensors, _batch(work), _order(order), members, *_scoring(work, scoring), _summary(summary))
        constants = {"AT_ONCE": config.at_once, "DQ_WIDTH": width, "DQ_PITCH": copies * width}
        constants["DETERMINISTIC"] = problem.deterministic
        _add(plan, "backward.cuh", "attention_mma_backward", work, config, order, arguments, shared_bytes, **constants)

        order = make_order(work.sequences, work.heads, work.group, ceil_div(work.queries, unpack.ROWS.value))
        unpacking = (dq_acc, work.heads_of(plan, "q_grad"), statistics, work.batch(), order, scoring.scale)
        add_launch(plan, unpack.attention_mma_unpack, 4, (order.count, 1, 1), (*unpacking, Const(copies)))
        add_last_launches(plan, work, statistics, scoring, config.shares)
        return config


def _forward_config(work: Workload, device: Device) -> ForwardConfig:
    """Two strips halve what a warp reads of K and V, if its registers hold their O beside the scores."""
    strips = 2 if work.dv <= 128 and work.queries > 64 else 1
    ladder = [ForwardConfig(4, strips, 64)] if strips * work.dv <= 128 else []
    ladder += [ForwardConfig(4, strips, 32), ForwardConfig(8, 1, 64), ForwardConfig(8, 1, 32)]
    if device.arch < 80 and max(work.d, work.dv) > 128:  # the copies would take too many registers
        ladder = []
    filling = (one for one in ladder if _fills_an_sm(one.warps, _forward_bytes(work, one), device))
    return next(filling, ForwardConfig(4, 1, 32))


def _backward_config(work: Workload, device: Device) -> BackwardConfig:
    """A warp's dK and dV take up to 128 registers a lane, and its scores what is left."""
    ladder = [BackwardConfig(8, 1, 64, 32)]
    if max(work.d, work.dv) <= 64:
        ladder = [BackwardConfig(4, 2, 64, 16), BackwardConfig(4, 2, 32, 16), BackwardConfig(8, 1, 64, 64)]
    filling = (one for one in ladder if _fills_an_sm(one.warps, _backward_bytes(work, one, device), device))
    return next(filling, BackwardConfig(8, 1, 32, 32 if device.arch >= 80 else 16))


def _fills_an_sm(warps: int, shared_bytes: int, device: Device) -> bool:
    """With two warps for each scheduler, so that one multiplies while the other does its softmax."""
    return shared_bytes <= device.shared_bytes and warps * resident_blocks(warps, shared_bytes, device) == 8


def _row_bytes(width: int) -> int:
    return 2 * 32 * ceil_div(width, 32)


def _forward_bytes(work: Workload, config: ForwardConfig) -> int:
    return config.kept * _row_bytes(max(work.d, work.dv)) + config.streamed * (_row_bytes(work.d) + _row_bytes(work.dv))


def _backward_bytes(work: Workload, config: BackwardConfig, device: Device) -> int:
    """Each row of its tiles has 16 bytes of padding, and each query 16 bytes of statistics."""
    queries = config.streamed * (_row_bytes(work.d) + _row_bytes(work.dv) + 48)
    ds = config.kept * (2 * config.streamed + 16)
    return config.kept * (_row_bytes(max(work.d, work.dv)) + 16) + (2 if device.arch >= 80 else 1) * (queries + ds)


def _check(config: ForwardConfig | BackwardConfig, shared_bytes: int, device: Device) -> None:
    if config.warps not in (4, 8) or config.strips not in (1, 2) or config.kept > PADDING:
        raise ValueError(f"warps must be 4 with 1 or 2 strips, or 8 with 1: {config}")
    if config.streamed not in (32, 64, 128):
        raise ValueError(f"streamed must be 32, 64 or 128: {config}")
    if shared_bytes > device.shared_bytes:
        raise ValueError(f"{config} needs {shared_bytes} bytes of shared memory, and there are {device.shared_bytes}")


def _workload(plan: Plan, problem: Problem) -> Workload:
    """With copies of those inputs whose rows cannot be read 16 bytes at a time."""
    work = Workload(problem)
    for name in ("q", "k", "v", "grad"):
        if (x := work.given.get(name)) and 0 not in x.shape:
            *outer, channel = x.strides
            if not x.aligned or channel != 1 or any(step % _CHUNK for step in outer) or outer[2] > _LONGEST_PITCH:
                work.copy(plan, name, "to align its rows to 16 bytes")
    return work


def _add(
    plan: Plan,
    header: str,
    entry: str,
    work: Workload,
    config: ForwardConfig | BackwardConfig,
    order: Order,
    arguments: tuple[Any, ...],
    shared_bytes: int,
    **constants: int,
) -> None:
    mask, sinks = work.given.get("mask"), work.given.get("sinks")
    adds = mask is not None and mask.dtype != torch.bool
    has_scores = 0 not in (work.queries, work.keys)  # or else the mask has no summary
    program = specialised(
        Path(__file__).with_name(header),
        entry,
        Element=work.dtype,
        Bias=mask.dtype if mask and adds else work.dtype,
        Sink=sinks.dtype if sinks else torch.float32,
        D=work.d,
        DV=work.dv,
        WARPS=config.warps,
        STRIPS=config.strips,
        STREAMED=config.streamed,
        SHARED_BYTES=shared_bytes,
        LINE_PADDING=PADDING,
        FOLDS=work.problem.folds,
        CAPS=work.problem.caps,
        HIDES=mask is not None and not adds and has_scores,
        ADDS=adds and has_scores,
        DROPS="seed" in work.given,
        **constants,
    )
    if order.count:
        grid, block = (order.count, 1, 1), (32 * config.warps, 1, 1)
        plan.launches.append(Launch(program, grid, Struct(arguments), block=block, shared_bytes=shared_bytes))


def _wide(*values: int) -> tuple[Int, ...]:
    return tuple(Int(value, wide=True) for value in values)


def _heads(x: Operand | None) -> tuple[Any, ...]:
    return (x.pointer, *_wide(*x.strides[:2]), x.strides[2]) if x else (NULL, *_wide(0, 0), 0)


def _order(order: Order) -> tuple[int, ...]:
    all_heads = order.count // max(1, order.tiles)
    return order.tiles, order.section.value, all_heads, order.heads.value, order.group.value


def _batch(work: Workload) -> tuple[Any, ...]:
    def pairs(given: Any) -> tuple[Any, ...]:
        return (NULL, *_wide(0, 0), 0) if given is ABSENT else (*given, int(given.base.dtype == torch.int64))

    batch = work.batch()
    tensors = map(pairs, (batch.q_offsets, batch.k_offsets, batch.key_range))
    return batch.queries, batch.keys, *tensors, batch.left, batch.right


def _scoring(work: Workload, scoring: Scoring) -> tuple[Any, ...]:
    """`Scoring` and `Lines`."""
    mask, dropout = work.given.get("mask"), scoring.dropout
    softcap = Scalar(None) if scoring.softcap is ABSENT else scoring.softcap
    bias = (mask.pointer, _wide(*mask.strides)) if mask else (NULL, _wide(0, 0, 0, 0))
    share, *words = (Scalar(None), NULL, *_wide(0)) if dropout is ABSENT else dropout[:3]
    return (scoring.scale, softcap, share, *bias, *words), _wide(*work.lines())


def _summary(summary: Any) -> tuple[Any, ...]:
    if summary is ABSENT:
        return NULL, NULL, NULL, _wide(0, 0, 0, 0), _wide(0, 0, 0, 0), 0
    bits = NULL if summary.bits is ABSENT else summary.bits
    return summary.entries, summary.ranks, bits, summary.list_strides, summary.block_strides, int(summary.REPEATS.value)
