"""What the tuner does with configs on the GPU. It runs in a worker."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from warpsmith.lab.correctness.checker import Verdict
from warpsmith.lab.correctness.trial import trial
from warpsmith.lab.results.records import Record
from warpsmith.lab.timing import timer
from warpsmith.lab.timing.contest import add_timing, checked
from warpsmith.lab.timing.jobs import Job
from warpsmith.runtime import files, registry
from warpsmith.runtime.device import Device, default_device
from warpsmith.runtime.dispatch import strict
from warpsmith.runtime.kernel import parse_settings
from warpsmith.runtime.spec import Call, Spec

_HOPELESS = 1.15  # a config this much slower than the best, after its first few runs, gets no more
_GLANCE, _TRIAL = timer.Method(warmup=1, runs=3), timer.Method(warmup=1, budget=0.05)


def blank(spec: Spec[Any], case: Any, kernel: str, device: Device) -> Record:
    """The record of a config that did not get as far as running."""
    record = _job(spec, case, device).record(kernel)
    name, text = files.split_selector(kernel)
    record.config, record.tuning = dict(parse_settings(registry.find_kernel(spec.name, name), text)), "trial"
    return record


def attempt(spec: Spec[Any], case: Any, kernel: str, best_us: float | None) -> Record:
    """Checks one config alone, on inputs of its own, and times it for as long as it has a chance."""
    device = default_device()
    call = spec.make(case, device.place)
    with strict():
        record = checked(_job(spec, case, device), call, kernel)
        record.tuning = "trial"
        if record.passed and registry.is_users(record.kernel):  # a user's config could be fast by skipping work
            verdict = trial(spec, case, kernel, 1, device.emulated, stressed=spec.shrink(case) == case)
            if isinstance(verdict, Verdict):
                record.passed, record.note = verdict.passed, verdict.fault
        if record.passed:
            timing = _time(call, [kernel], device, _GLANCE)[kernel]
            if timing.seconds * 1e6 < _HOPELESS * (best_us or math.inf):
                timing = _time(call, [kernel], device, _TRIAL)[kernel]
            add_timing(record, timing, spec.cost(call), device)
    return record


def race(spec: Spec[Any], case: Any, kernels: Sequence[str]) -> dict[str, Record]:
    """Times them in turns with the peer, and checks them again. Returns those that pass, and are plausible."""
    device = default_device()
    job, call = _job(spec, case, device), spec.make(case, device.place, seed=1)
    with strict():
        has_peer = job.peer in registry.kernel_names(spec.name) and checked(job, call, job.peer).passed is not None
        timings = _time(call, [*kernels, *[job.peer] * has_peer], device, timer.Method())
        records = {kernel: checked(job, call, kernel) for kernel in kernels}
    for kernel, record in records.items():
        add_timing(record, timings[kernel], spec.cost(call), device, timings.get(job.peer))
    return {kernel: record for kernel, record in records.items() if record.passed and not record.suspect}


def _job(spec: Spec[Any], case: Any, device: Device) -> Job:
    return Job(spec, [case], [], spec.peer(case, device))


def _time(call: Call, kernels: Sequence[str], device: Device, method: timer.Method) -> Mapping[str, timer.Timing]:
    work = {kernel: call.using(kernel).bound() for kernel in kernels}
    return (
        timer.time_on_host(work, method, calls=1) if device.emulated else timer.time_on_gpu(work, device.place, method)
    )
