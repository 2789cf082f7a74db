"""Benchmarks: check each kernel, time it in turns with its peer, and check it again."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.lab import timer
from warpsmith.lab.check import check
from warpsmith.lab.results import Record
from warpsmith.runtime import registry
from warpsmith.runtime.device import H100, NOWHERE, Device
from warpsmith.runtime.dispatch import strict
from warpsmith.runtime.spec import Call, Spec

_MEMORY_FACTOR = 8  # the checker copies the operands, and holds one in float64 beside its square


@dataclass(frozen=True)
class Job:
    """One problem, and the kernels to run on it. None among them is whatever an ordinary call runs."""

    spec: Spec[Any]
    cases: Sequence[Any]  # several only if `timing` is "new-shape"
    kernels: Sequence[str | None]
    peer: str
    suite: str | None = None
    timing: str = "device"

    @property
    def label(self) -> str:
        return str(self.cases[0]) + (f" to {self.cases[-1]}" if self.cases[1:] else "")

    def record(self, kernel: str) -> Record:
        return Record(
            self.suite, self.spec.name, dataclasses.asdict(self.cases[0]), self.label, kernel, self.peer
        )


def own_kernels(op: str) -> list[str]:
    return [name for name in registry.kernel_names(op) if not registry.is_peer(op, name)]


def suite_jobs(spec: Spec[Any], name: str, kernels: Sequence[str] = ()) -> list[Job]:
    suite = spec.suites[name]
    groups = [suite.cases] if suite.timing == "new-shape" else [[case] for case in suite.cases]
    return [Job(spec, cases, kernels or [suite.kernel], suite.peer, name, suite.timing) for cases in groups]


def check_memory(job: Job, device: Device) -> None:
    """Raises ValueError if the job cannot fit, before anything is allocated."""
    if device.emulated:
        return
    needed = _MEMORY_FACTOR * job.spec.cost(job.spec.make(job.cases[0], NOWHERE)).bytes
    if needed > (total := torch.cuda.get_device_properties(device.place).total_memory):
        raise ValueError(
            f"{job.label} needs {needed / 1e9:.1f} GB to check, and {device.name} has {total / 1e9:.1f}"
        )


def run(job: Job, device: Device, warmup: int = timer.WARMUP, runs: int = timer.RUNS) -> list[Record]:
    with strict():
        if device.emulated:
            return _without_gpu(job, device)
        return _on_gpu(job, device, warmup, runs)


def _on_gpu(job: Job, device: Device, warmup: int, runs: int) -> list[Record]:
    spec = job.spec
    calls = [spec.make(case, device.place) for case in job.cases]
    kernels = list(dict.fromkeys([*job.kernels, job.peer] if job.timing == "device" else job.kernels))
    records = {kernel: _checked(job, calls[0], kernel) for kernel in kernels}
    # A peer is timed even if it is less accurate than we allow ourselves to be.
    timed = [
        kernel
        for kernel, record in records.items()
        if record.passed or (kernel == job.peer and record.passed is False)
    ]

    work = {kernel: [call.using(kernel).bound() for call in calls] for kernel in timed}
    if job.timing != "device":
        work[job.peer] = [spec.native(call) for call in calls]
    first = {name: queue[0] for name, queue in work.items()}
    if job.timing == "device":
        timings = timer.time_on_gpu(first, device.place, warmup, runs)
    elif job.timing == "call":
        timings = timer.time_on_host(first, warmup, runs)
    else:
        timings = timer.time_first_calls(work)

    cost = spec.cost(calls[0])
    for kernel in timed:
        records[kernel] = record = _checked(job, calls[-1], kernel)
        if record.passed or kernel == job.peer:
            seconds, noise, record.runs = timings[kernel]
            record.median_us, record.noise = round(seconds * 1e6, 3), round(noise, 4)
            record.peer_us = round(timings[job.peer].seconds * 1e6, 3) if job.peer in timings else None
            if job.timing == "device":
                record.tflops, record.gbps = (
                    round(cost.flops / seconds / 1e12, 3),
                    round(cost.bytes / seconds / 1e9, 1),
                )
    return list(records.values())


def _without_gpu(job: Job, device: Device) -> list[Record]:
    """Checks a small version of the problem on the CPU, and compiles the real one for an H100."""
    spec, case = job.spec, job.cases[0]
    small = spec.shrink(case)
    kernels = [name for kernel in job.kernels for name in ([kernel] if kernel else own_kernels(spec.name))]
    records = []
    for kernel in dict.fromkeys([*kernels, spec.peer(small, device)]):
        record = _checked(job, spec.make(small, device.place), kernel)
        record.note = record.note or f"checked at {small}"
        _add_code(record, spec, spec.make(case, NOWHERE).using(kernel))
        records.append(record)
    return records


def _checked(job: Job, call: Call, kernel: str | None) -> Record:
    record = job.record(kernel.partition(":")[0] if kernel else "default")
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
    kernel, config, _ = route.choice
    binaries = kernel.plan(route.problem, config, H100).binaries()
    if binaries:
        main = max(binaries, key=lambda binary: (binary.matrix_instruction is not None, binary.shared_bytes))
        record.config = config._asdict()
        record.code = {
            "registers": main.registers,
            "shared_bytes": main.shared_bytes,
            "spilled_bytes": main.spilled_bytes,
            "instruction": main.matrix_instruction,
        }
