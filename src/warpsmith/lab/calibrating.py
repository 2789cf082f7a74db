"""`calibrate`: checks every op on the user's own GPU, times it beside PyTorch, and stores what won."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import Any

import torch

from warpsmith.lab import selection
from warpsmith.lab.results.records import Record
from warpsmith.lab.timing.jobs import COPY, Job
from warpsmith.lab.timing.side_by_side import run_side_by_side
from warpsmith.runtime import calibration, registry, tuning
from warpsmith.runtime.device import NOWHERE, Device
from warpsmith.runtime.spec import Spec

SUITE = "calibration"

# The check needs float64, which most GPUs run 32 or 64 times slower than float32, and eight times the bytes.
_MOST_FLOPS, _MOST_BYTES = 4e10, 2**27
_BYTES_A_WORKER = 4 * 2**30  # of the GPU's memory and of the host's. Each holds a PyTorch and a CUDA context
_ROUND = 64  # a size that is halved stays a multiple of this, or the peer would be timed at its worst

# The ops that decide what `accelerate` does are timed at sizes that models have.
_Problems = Sequence[tuple[tuple[int, ...], dict[str, Any]]]  # shapes, each with changes to its case
_ATTENTION: _Problems = [((2, 16, 1024, 128), {"causal": True}), ((4, 12, 1024, 64), {})]
_CONVOLUTION: _Problems = [((32, 128, 28, 128, 3, 1), {})]
_GROUPED: _Problems = [((16, 8192, 1024, 1024), {})]
_TYPICAL: dict[str, _Problems] = {
    "gemm": [((2048, 4096, 2048), {"layout": "nt"}), ((1500, 1280, 5120), {}), ((2048, 768, 4096), {"layout": "tn"})],
    "attention": _ATTENTION,
    "attention_backward": _ATTENTION,
    "conv2d": _CONVOLUTION,
    "conv2d_backward": _CONVOLUTION,
    "conv2d_weight_backward": _CONVOLUTION,
    "grouped_gemm": _GROUPED,
    "grouped_gemm_backward": _GROUPED,
    "moe": [((2048, 16, 4, 1024, 512), {})],
}


def jobs_for(device: Device) -> list[Job]:
    """An ordinary call of each op that has a kernel for this GPU, in the 16-bit dtype that its tensor cores take."""
    return [
        Job(spec, [case], [None], _peer(spec, case, device), SUITE)
        for spec in map(registry.find_spec, registry.op_names())
        if spec.op.kernels
        for case in _cases(spec, "bf16" if device.arch >= 80 else "fp16")
        if _has_kernel(spec, case, device)
    ]


def _has_kernel(spec: Spec[Any], case: Any, device: Device) -> bool:
    route = spec.route(spec.make(case, NOWHERE), device)
    return route.choice is not None and route.choice.kernel.refusal(route.problem, device) is None


def _peer(spec: Spec[Any], case: Any, device: Device) -> str:
    """What the user would run instead, which a copy of as many bytes is not."""
    peer = spec.peer(case, device)
    return "torch" if peer == COPY else peer


def _cases(spec: Spec[Any], dtype: str) -> list[Any]:
    dtype = dtype if dtype in spec.dtypes else spec.default_dtypes[-1]
    if spec.name in _TYPICAL:
        return [dataclasses.replace(spec.case(shape, dtype), **options) for shape, options in _TYPICAL[spec.name]]
    shape = list(spec.default_shapes[0])
    while True:
        case = spec.case(tuple(shape), dtype)
        cost = spec.cost(spec.make(case, NOWHERE))
        if cost.flops <= _MOST_FLOPS and cost.bytes <= _MOST_BYTES:
            return [case]
        half = max(shape) // 2
        shape[shape.index(max(shape))] = half // _ROUND * _ROUND or half


def _workers(device: Device) -> int:
    of_host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    memory = min(of_host, torch.cuda.get_device_properties(device.place).total_memory)
    return min(len(os.sched_getaffinity(0)), max(2, memory // _BYTES_A_WORKER))


def calibrate(device: Device, progress: selection.Progress | None = None) -> Iterator[Record]:
    """Gives the records as they come. Only a run that ends is stored."""
    if device.emulated:
        raise ValueError("there is no GPU to calibrate: `warpsmith doctor` says what is missing")
    tuning.check_writable()
    calibration.read()
    jobs, records = jobs_for(device), []
    for done, (index, found) in enumerate(run_side_by_side(jobs, _workers(device)), 1):
        records += found
        yield from found
        if progress:
            progress(done, len(jobs), jobs[index].spec.name)
    calibration.keep(device, speedups(records))


def speedups(records: Sequence[Record]) -> calibration.Speedups:
    """Of each op whose problems were all timed beside their peer, or that gave a wrong result."""
    by_op: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if not record.is_peer:
            by_op[record.op].append(record)
    found = {}
    for op, own in by_op.items():
        ratios = [one.ratio for one in own if one.ratio and not one.suspect]
        if any(one.passed is False for one in own):
            found[op] = 0.0
        elif len(ratios) == len(own):
            found[op] = max(round(geometric_mean(ratios), 3), 0.001)
    return found
