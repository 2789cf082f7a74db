"""Benchmarks: check each kernel, time it in turns with its peer, and check it again."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from warpsmith.lab import timer
from warpsmith.lab.check import check
from warpsmith.lab.jobs import COPY, Job, suited
from warpsmith.lab.results import Record
from warpsmith.runtime import registry
from warpsmith.runtime.cpu import traffic
from warpsmith.runtime.device import H100, NOWHERE, Device
from warpsmith.runtime.dispatch import strict
from warpsmith.runtime.program import check_fit, shared_bytes
from warpsmith.runtime.spec import Call, Spec


def run(job: Job, device: Device, warmup: int | None = None, runs: int | None = None) -> list[Record]:
    """Without a count of runs, the timer gives slow kernels fewer."""
    with strict():
        if device.emulated:
            return _without_gpu(job, device)
        return _on_gpu(job, device, warmup, runs)


def _on_gpu(job: Job, device: Device, warmup: int | None, runs: int | None) -> list[Record]:
    spec = job.spec
    calls = [spec.make(case, device.place) for case in job.cases]
    cost = spec.cost(calls[0])
    peer_is_kernel = job.timing == "device" and job.peer != COPY
    kernels = list(dict.fromkeys([*job.kernels, job.peer] if peer_is_kernel else job.kernels))
    _compile_together(spec, calls[0], kernels, device)
    records = {kernel: _checked(job, calls[0], kernel) for kernel in kernels}
    # A peer is timed even if it is less accurate than we allow ourselves to be.
    timed = [
        kernel for kernel, record in records.items() if record.passed or (kernel == job.peer and record.passed is False)
    ]

    work = {kernel: [call.using(kernel).bound() for call in calls] for kernel in timed}
    if job.peer == COPY:
        work[COPY], records[COPY] = [_copy_of(cost.bytes, device)], job.record(COPY)
    elif job.timing != "device":
        work[job.peer] = [spec.native(call) for call in calls]
    first = {name: queue[0] for name, queue in work.items()}
    if job.timing == "device":
        timings = timer.time_on_gpu(first, device.place, warmup, runs)
    elif job.timing == "call":
        timings = timer.time_on_host(first, warmup, runs)
    else:
        timings = timer.time_first_calls(work)

    records |= {kernel: _checked(job, calls[-1], kernel) for kernel in timed}
    for kernel, record in records.items():
        if kernel in timings and (record.passed or kernel == job.peer):
            seconds, noise, record.runs = timings[kernel]
            record.median_us, record.noise = round(seconds * 1e6, 3), round(noise, 4)
            record.peer_us = round(timings[job.peer].seconds * 1e6, 3) if job.peer in timings else None
            if job.timing == "device":
                record.tflops = round(cost.flops / seconds / 1e12, 3) if kernel != COPY else 0.0
                record.gbps = round(cost.bytes / seconds / 1e9, 1)
    return list(records.values())


def _copy_of(moved_bytes: int, device: Device) -> Callable[[], Any]:
    source = torch.randint(256, (moved_bytes // 2,), dtype=torch.uint8, device=device.place)
    return functools.partial(torch.empty_like(source).copy_, source)


def _without_gpu(job: Job, device: Device) -> list[Record]:
    """Checks a small version of the problem on the CPU, and compiles the real one for an H100."""
    spec, case = job.spec, job.cases[0]
    small, unplaced = spec.shrink(case), spec.make(case, NOWHERE)
    library = suited(spec.name, registry.library_names(spec.name), case.dtype)
    kernels = [name for kernel in job.kernels for name in ([kernel] if kernel else library)]
    _compile_together(spec, unplaced, kernels, H100)
    records = []
    for kernel in dict.fromkeys([*kernels, spec.peer(small, device)]):
        with traffic.counting() as counted:
            record = _checked(job, spec.make(small, device.place), kernel)
        record.traffic = [one._asdict() for one in counted] or None
        record.note = record.note or f"checked at {small}"
        _add_code(record, spec, unplaced.using(kernel))
        records.append(record)
    return records


def _compile_together(spec: Spec[Any], call: Call, kernels: Sequence[str | None], device: Device) -> None:
    """Fills the cache on every core. What goes wrong here goes wrong again when that kernel's turn comes."""

    def compile_one(kernel: str | None) -> None:
        with contextlib.suppress(RuntimeError, ValueError):
            if (route := spec.route(call.using(kernel), device)).choice is not None:
                route.choice.plan(route.problem, device).binaries()

    lessons = [kernel for kernel in kernels if kernel in registry.lesson_names(spec.name)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, lessons))


def _checked(job: Job, call: Call, kernel: str | None) -> Record:
    name, _, settings = (kernel or "default").partition(":")
    record = job.record(name.strip())
    record.settings = settings.strip() or None
    try:
        route = job.spec.route(call.using(kernel))
        if route.choice is not None:
            record.kernel, record.config = route.choice.kernel.name, route.choice.config._asdict()
        error, fault = check(job.spec, call.using(kernel))
    except NotImplementedError as refusal:
        record.note = str(refusal).rpartition("does not take this call: ")[2]
        return record
    record.passed, record.note = fault is None, fault
    record.error = round(error, 3) if math.isfinite(error) else None
    return record


def _add_code(record: Record, spec: Spec[Any], call: Call) -> None:
    try:
        route = spec.route(call, H100)
    except NotImplementedError:
        return
    assert route.choice is not None
    plan = route.choice.plan(route.problem, H100)
    if steps := list(zip(plan.launches, plan.binaries(), strict=True)):
        for step in steps:
            check_fit(*step, H100)
        launch, main = max(steps, key=lambda step: (step[1].matrix_instruction is not None, shared_bytes(*step)))
        record.config = route.choice.config._asdict()
        record.code = {
            "registers": main.registers,
            "shared_bytes": shared_bytes(launch, main),
            "spilled_bytes": main.spilled_bytes,
            "instruction": main.matrix_instruction,
        }
