"""What a benchmark runs: problems, each with its kernels and its peer."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.lab.results import Record
from warpsmith.runtime import registry
from warpsmith.runtime.device import NOWHERE, Device
from warpsmith.runtime.spec import Spec

COPY = "copy"  # a peer that solves nothing: a device copy of as many bytes, the limit of a memory-bound op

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
        return Record(self.suite, self.spec.name, dataclasses.asdict(self.cases[0]), self.label, kernel, self.peer)


def suited(op: str, names: Sequence[str], dtype: str) -> list[str]:
    """Those of the kernels that are meant for `dtype`. One that cannot load stays, so that its row says why."""

    def suits(name: str) -> bool:
        try:
            return registry.find_kernel(op, name).suits(dtype)
        except NotImplementedError:
            return True

    return [name for name in names if suits(name)]


def ladder(op: str, dtype: str, courses: Collection[str] | None = None) -> list[str | None]:
    """The lessons in order, and then the library's choice."""
    library = [None] if suited(op, registry.library_names(op), dtype) else []
    return [*suited(op, registry.lesson_names(op, courses), dtype), *library]


def shape_job(spec: Spec[Any], case: Any, kernels: Sequence[str], device: Device) -> Job:
    if not (chosen := kernels or ladder(spec.name, case.dtype)):
        raise ValueError(f"{spec.name} has no kernel for {case.dtype}; `warpsmith list {spec.name}` shows its kernels")
    return Job(spec, [case], chosen, spec.peer(case, device))


def suite_jobs(spec: Spec[Any], name: str, kernels: Sequence[str] = ()) -> list[Job]:
    suite = spec.suites[name]

    def own(dtype: str) -> Sequence[str | None]:
        return ladder(spec.name, dtype, suite.courses) if suite.courses else [suite.kernel]

    groups = [suite.cases] if suite.timing == "new-shape" else [[case] for case in suite.cases]
    return [Job(spec, cases, kernels or own(cases[0].dtype), suite.peer, name, suite.timing) for cases in groups]


def check_memory(job: Job, device: Device) -> None:
    """Raises ValueError if the job cannot fit, before anything is allocated."""
    try:
        needed = _MEMORY_FACTOR * job.spec.cost(job.spec.make(job.cases[0], NOWHERE)).bytes
    except RuntimeError:  # PyTorch cannot even count its bytes
        raise ValueError(f"{job.label} is larger than any memory") from None
    if not device.emulated and needed > (total := torch.cuda.get_device_properties(device.place).total_memory):
        raise ValueError(f"{job.label} needs {needed / 1e9:.1f} GB to check, and {device.name} has {total / 1e9:.1f}")
