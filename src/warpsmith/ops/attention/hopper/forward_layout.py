"""Lays out the launches of attention's forward pass on Hopper."""

import itertools
from typing import NamedTuple

import torch

from warpsmith.ops._layout.mapping import add_map
from warpsmith.ops._layout.specialised import add_specialised
from warpsmith.ops._layout.walk import ABSENT, constant, scratch
from warpsmith.ops.attention.hopper import forward
from warpsmith.ops.attention.hopper.arguments import (
    BARRIER_BYTES,
    HopperKernel,
    add_masks,
    add_scoring,
    bias_itemsize,
    parts_of,
)
from warpsmith.ops.attention.hopper.parts import WIDEST_PART, widths_of
from warpsmith.ops.attention.problem import Workload
from warpsmith.ops.attention.sharing import sharing
from warpsmith.ops.attention.summary_layout import Tiling
from warpsmith.primitives.mapping import copy
from warpsmith.runtime.arguments import Const
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Problem

_ROWS = forward.ROWS.value


class ForwardConfig(NamedTuple):
    consumers: int = 2  # warpgroups, of 64 queries each
    keys: int = 128  # in a block
    stages: int = 2
    q_stages: int = 2
    turns: str = "yes"


class _Buffers(NamedTuple):
    """What gives way when a config leaves little shared memory."""

    v_stages: int
    subtile: int  # channels of the output that are stored at a time


class Forward(HopperKernel):
    summary = "Gluon for sm_90: TMA, wgmma, warp specialisation, a persistent grid"
    config_type = ForwardConfig

    def has_room(self, work: Workload, device: Device) -> bool:
        return _buffers(work, device, ForwardConfig(2, 32, 2, 1)) is not None

    def variations(self, config: ForwardConfig) -> list[Settings]:
        choices = {
            "consumers": (2, 3),
            "keys": (64, 128),
            "stages": (2, 3, 4),
            "q_stages": (1, 2),
            "turns": ("yes", "no"),
        }
        return [{key: value} for key, values in choices.items() for value in values]

    def plan(self, problem: Problem, config: ForwardConfig, device: Device) -> Plan:
        return sharing(super().plan(problem, config, device))

    def lay_out(self, plan: Plan, problem: Problem, settings: Settings) -> ForwardConfig:
        work, device = Workload(problem), plan.device
        config, buffers = _configure(work, device, settings)
        scoring = add_scoring(plan, work)
        (masks,) = add_masks(plan, work, [Tiling(_ROWS, config.keys, config.consumers)])
        d, dv = widths_of(work.d), widths_of(work.dv)
        q, k, v = (
            parts_of(work, "q", _ROWS, d),
            parts_of(work, "k", config.keys, d),
            parts_of(work, "v", config.keys, dv),
        )
        out, softmax = parts_of(work, "out", _ROWS, dv, buffers.subtile), work.softmax(plan)
        order = work.query_order(device, config.consumers * _ROWS)
        constants = (config.consumers, config.q_stages, config.stages, buffers.v_stages, config.turns == "yes")

        # The accumulator of wider values would not fit the registers, so each of their parts gets a launch.
        for chosen in [slice(None)] if work.dv <= WIDEST_PART else [slice(0, 1), slice(1, 2)]:
            counter = ABSENT
            if work.is_uneven and order.count > device.sms:
                add_map(plan, copy, [constant(0)], [zero := scratch(plan, torch.int32, (1,))])
                counter = zero.pointer  # type: ignore[assignment]
            tensors = forward.Tensors(q, k, v[chosen], out[chosen], softmax)
            arguments = (tensors, work.batch(), order, scoring, masks, counter, *map(Const, constants))
            grid = (min(order.count, device.sms), 1, 1)
            add_specialised(plan, forward.attention_hopper, config.consumers, grid, arguments)
        work.add_leftovers(plan)
        return config


def _buffers(work: Workload, device: Device, config: ForwardConfig) -> _Buffers | None:
    """The roomiest that fit, or None."""
    consumers, keys, stages, q_stages, _ = config
    d, values = sum(widths_of(work.d)), widths_of(min(work.dv, WIDEST_PART))
    fixed = 2 * d * (consumers * _ROWS * q_stages + stages * keys)
    fixed += consumers * _ROWS * stages * keys * bias_itemsize(work)
    for v_stages, subtile in [(stages, 128), (stages, 64), *([(1, 64)] if keys == 32 else [])]:
        staging = consumers * _ROWS * sum(min(width, subtile) for width in values)
        if fixed + 2 * (v_stages * keys * sum(values) + staging) + BARRIER_BYTES <= device.shared_bytes:
            return _Buffers(v_stages, subtile)
    return None


def _configure(work: Workload, device: Device, settings: Settings) -> tuple[ForwardConfig, _Buffers]:
    """The first that fits an SM: large blocks of keys matter most, then a second stage of Q, then a third of K."""
    dv, is_narrow = sum(widths_of(min(work.dv, WIDEST_PART))), max(work.d, work.dv) <= 64
    is_plain = "seed" not in work.given and not bias_itemsize(work)
    consumers = settings.get("consumers", 3 if is_narrow and is_plain and work.queries >= 2048 else 2)
    # Two consumers on narrow heads take no turns, since their softmaxes need to overlap.
    turns = settings.get("turns", "no" if consumers == 2 and is_narrow else "yes")
    choices = {"keys": (128, 64, 32), "q_stages": (2, 1), "stages": (3, 2)}
    for keys, q_stages, stages in itertools.product(*([settings[x]] if x in settings else choices[x] for x in choices)):
        config = ForwardConfig(consumers, keys, stages, q_stages, turns)
        if consumers not in (2, 3) or keys not in choices["keys"] or stages < 2 or turns not in ("yes", "no"):
            raise ValueError(
                f"consumers must be 2 or 3, keys 32, 64 or 128, stages at least 2, and turns yes or no: {config}"
            )
        registers = (3 * keys + 2 * dv) // 4  # of S, P and O
        buffers = _buffers(work, device, config)
        if buffers and registers <= (128 if consumers == 3 else 176):
            return config, buffers
    raise ValueError(f"with heads of {work.d} and {work.dv}, an SM has no room for {config}")
