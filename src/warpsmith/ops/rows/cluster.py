"""Lays out the launches of the cluster kernel: the rows, and then any sums of the parameters' gradients."""

import contextlib
import math
from pathlib import Path
from typing import NamedTuple

import torch

from warpsmith.ops._layout.mapping import NO_SETTINGS
from warpsmith.ops._layout.reducing import add_sum
from warpsmith.ops._layout.rounding import ceil_div, power_of_two
from warpsmith.ops._layout.walk import scratch
from warpsmith.ops.rows.choose import row_width
from warpsmith.runtime.arguments import ALIGNMENT, WIDE
from warpsmith.runtime.cuda.binding import add_launch
from warpsmith.runtime.cuda.kernel import compiler_refusal
from warpsmith.runtime.cuda.source import Source
from warpsmith.runtime.device import Device
from warpsmith.runtime.form import Buffer, Form
from warpsmith.runtime.kernel import Kernel, Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem

_OPS = ("softmax", "log_softmax", "layer_norm", "rms_norm")  # in the order of `Op` in cluster.cu
_CONSTANTS = ("CLUSTER", "THREADS", "STAGES", "BLOCKS")  # those of the config that are compiled in
_MOST_BLOCKS = 8  # in a cluster, on every whole GPU that has clusters
_MOST_SUMS = 32  # columns whose gradients a thread can sum in its registers
_MAILBOX_BYTES = 5120  # two of the largest, and the alignment of what follows them


class ClusterConfig(NamedTuple):
    cluster: int = 1
    threads: int = 256
    stages: int = 1
    blocks: int = 1  # for each SM
    groups: int = 1  # clusters in the grid


class _Sizes(NamedTuple):
    rows: int
    cols: int
    vector: int
    backward: bool
    parameters: int  # that a norm's formula reads

    @classmethod
    def of(cls, problem: Problem) -> "_Sizes":
        cols, shape, name = row_width(problem), problem.shape, problem.op.name
        vector, backward = ALIGNMENT // problem.first.dtype.itemsize, name.endswith("backward")
        parameters = ("norm" in name) + (name == "layer_norm")
        return cls(math.prod(shape) // max(1, cols), cols, vector, backward, parameters)

    @property
    def sums(self) -> bool:
        """Whether it is a norm's backward pass."""
        return self.backward and self.parameters > 0

    def vectors(self, config: ClusterConfig) -> int:
        """For each thread."""
        count = ceil_div(self.cols, self.vector * config.cluster * config.threads)
        return max(1, count if count <= 8 else count + count % 2)

    def refusal(self, config: ClusterConfig, device: Device) -> str | None:
        vectors = self.vectors(config)
        needed = (
            self.parameters + config.stages * (1 + self.backward)
        ) * vectors * config.threads * ALIGNMENT + _MAILBOX_BYTES
        if vectors > (_MOST_SUMS // self.vector if self.sums else 16) or needed > device.shared_bytes:
            return f"a row of {self.cols} is too wide for {config.cluster} blocks of {config.threads} threads"
        return None


class Cluster(Kernel[Problem, ClusterConfig]):
    name = "cluster"
    summary = "CUDA C++ from sm_90: a wide row in the shared memory of a cluster, so that it is read once"
    config_type = ClusterConfig

    def __init__(self) -> None:
        self._source = Source.read(Path(__file__).with_name("cluster.cu"))

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if device.for_cuda.arch < 90:
            return f"clusters need sm_90, and {device.name} is sm_{device.arch}"
        present, sizes = [one for _, one in problem.tensors + problem.results if one], _Sizes.of(problem)
        if len({one.dtype for one in present}) > 1 or not all(one.is_dense for one in present):
            return "it takes contiguous tensors of one dtype that start on 16 bytes"
        if "softmax" in problem.op.name and math.prod(problem.shape[problem.dim + 1 :]) != 1:
            return "it works along the last dimension"
        if sizes.cols % sizes.vector or sizes.rows >= WIDE // _MOST_BLOCKS:
            return f"it takes rows of a multiple of {ALIGNMENT} bytes, and fewer than {WIDE // _MOST_BLOCKS} of them"
        return sizes.refusal(_heuristic(sizes, device), device) or compiler_refusal(device)

    def configure(self, problem: Problem, device: Device, settings: Settings) -> ClusterConfig:
        sizes = _Sizes.of(problem)
        config = _heuristic(sizes, device, settings)
        for key, value in zip(_CONSTANTS, config, strict=False):
            self._source.tunables[key].check(self.name, key.lower(), value)
        if reason := sizes.refusal(config, device):
            raise ValueError(f"kernel 'cluster' cannot use {dict(settings)}: {reason}")
        return config._replace(groups=max(1, min(config.groups, sizes.rows)))

    def configs(self, problem: Problem, device: Device) -> list[ClusterConfig]:
        found = [self.configure(problem, device, {})]
        for cluster, threads, stages in ((c, t, s) for c in (1, 2, 4, 8) for t in (128, 256, 512) for s in (1, 2)):
            with contextlib.suppress(ValueError):
                found.append(
                    self.configure(problem, device, {"cluster": cluster, "threads": threads, "stages": stages})
                )
        return list(dict.fromkeys(found))

    def variations(self, config: ClusterConfig) -> list[Settings]:
        return [{"groups": config.groups * eighths // 8} for eighths in (4, 7, 9, 16) if config.groups > 1]

    def plan(self, problem: Problem, config: ClusterConfig, device: Device) -> Plan:
        plan, sizes = Plan(device, problem.slots), _Sizes.of(problem)
        operands = dict(problem.tensors + problem.results)
        operands["x"] = operands.get("y") or operands["x"]
        if sizes.backward:  # which is given the bias only to make its gradient like it
            operands["bias"] = None
        totals = {name: operands.get(f"{name}_grad") for name in ("weight", "bias")}
        for name, total in totals.items():
            operands[f"{name}_totals"] = total and scratch(plan, torch.float32, (config.groups, sizes.cols))

        buffers = {one.name: operands.get(one.name) for one in self._source.parameters if one.kind == "pointer"}
        integers = {"rows": sizes.rows, "cols": sizes.cols, "groups": config.groups, "backward": sizes.backward}
        integers |= {"parameters": sizes.parameters, "carries": operands.get("carried") is not None}
        integers["plus_one"] = ("plus_one", True) in problem.modes and operands["weight"] is not None
        form = Form(
            integers | {"op": _OPS.index(problem.op.name.removesuffix("_backward"))},
            {name: one and Buffer(one.slot, one.dtype, ()) for name, one in buffers.items()},
            {"eps": problem.scalar_slots().get("eps")},
        )
        constants = dict(zip(_CONSTANTS, config, strict=False))
        add_launch(plan, self._source, constants | {"VECTORS": sizes.vectors(config)}, form)
        for name, total in totals.items():
            if total and (parts := operands[f"{name}_totals"]):
                add_sum(plan, parts, Operand.of(total.slot, total.dtype, (1, sizes.cols)))
        return plan


def _heuristic(sizes: _Sizes, device: Device, settings: Settings = NO_SETTINGS) -> ClusterConfig:
    """Blocks take a row each and are small, so that an SM has several, of which some load while others compute.

    Those that sum gradients must be few, so they stay, and fetch a row ahead instead.
    """
    threads_a_row = power_of_two(ceil_div(sizes.cols, sizes.vector * (4 if sizes.backward else 8)))
    if sizes.sums:  # two SMs always lie together, so pairs leave none idle
        cluster = max(threads_a_row // 512, min(threads_a_row // 256, 2), 1)
    else:
        cluster = max(
            threads_a_row // 256, min(threads_a_row // 64, power_of_two(device.sms // max(1, sizes.rows)) // 2), 1
        )
    cluster = settings.get("cluster", min(cluster, _MOST_BLOCKS))
    threads = settings.get("threads", min(max(threads_a_row // cluster, 64), 512))
    stages = settings.get("stages", 1 + sizes.sums)
    blocks = settings.get(
        "blocks", max(1, 512 // threads * 3 // 4 if threads < 256 else 512 // threads) if sizes.sums else 1
    )
    # A larger cluster must lie within one GPC, which leaves about an eighth of the SMs' room unused.
    resident = device.sms * blocks * (7 if cluster > 2 else 8) // 8 // cluster
    if sizes.sums:
        groups = resident
    else:  # a weight and a bias are twice the size of a row, so a few rows share them
        groups = ceil_div(sizes.rows, 4 if sizes.parameters == 2 and cluster > 1 and sizes.rows > 16 * resident else 1)
    return ClusterConfig(cluster, threads, stages, blocks, settings.get("groups", groups))
