"""What a benchmark runs: problems, each with its kernels and its peer."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.lab import folders, selection
from warpsmith.lab.cases import cases_of
from warpsmith.lab.results.records import Record
from warpsmith.lab.timing.models.cases import SUITES
from warpsmith.runtime import files, registry
from warpsmith.runtime.device import NOWHERE, Device, current_target, default_device, posing
from warpsmith.runtime.spec import Spec

COPY = "copy"  # a peer that solves nothing: a device copy of as many bytes, the limit of a memory-bound op

_MEMORY_FACTOR = 8  # the checker copies the operands, and holds one in float64 beside its square
_HARNESS_MEMORY_FACTOR = 5  # for a large problem of another judge's, the reference is in the problem's own dtype


@dataclass(frozen=True)
class Job:
    """One problem, and the kernels to run on it. None among them is whatever an ordinary call runs."""

    spec: Spec[Any]
    cases: Sequence[Any]  # several only if `timing` is "new-shape"
    kernels: Sequence[str | None]
    peer: str
    suite: str | None = None
    timing: str = "device"
    autocast: bool = False  # of a job whose `timing` is "training"
    target: str | None = None  # the architecture that the GPU poses as
    peer_settings: Sequence[str] = ()

    @property
    def label(self) -> str:
        return (
            str(self.cases[0])
            + (f" to {self.cases[-1]}" if self.cases[1:] else "")
            + (" under autocast" if self.autocast else "")
            + (f" as {self.target}" if self.target else "")
        )

    @property
    def peer_candidates(self) -> list[str]:
        return [f"{self.peer}:{settings}" for settings in self.peer_settings] or [self.peer]

    @contextlib.contextmanager
    def posed(self) -> Iterator[Device]:
        """The device to time it on."""
        with posing(self.target or current_target(), with_all_sms=True):
            yield default_device()

    def named_kernels(self) -> list[str]:
        """With each library kernel that suits the dtype in place of None."""
        library = suited_library(self.spec.name, self.cases[0].dtype)
        return [name for kernel in self.kernels for name in ([kernel] if kernel else library)]

    def record(self, kernel: str | None) -> Record:
        name, settings = files.split_selector(kernel or "default")
        problem = dataclasses.asdict(self.cases[0]) | ({"autocast": True} if self.autocast else {})
        problem |= {"target": self.target} if self.target else {}
        peer = files.split_selector(self.peer)[0]
        return Record(self.suite, self.spec.name, problem, self.label, name, peer, settings=settings or None)


def suited(op: str, names: Sequence[str], dtype: str) -> list[str]:
    """Those of the kernels that are meant for `dtype`. One that cannot load stays, so that its row says why."""

    def suits(name: str) -> bool:
        try:
            return registry.kernel_of(op, name).suits(dtype)
        except NotImplementedError:
            return True

    return [name for name in names if suits(name)]


def suited_library(op: str, dtype: str) -> list[str]:
    return suited(op, registry.library_names(op), dtype)


def ladder(op: str, dtype: str, courses: Collection[str] | None = None) -> list[str | None]:
    """The lessons in order, and then the library's choice."""
    library = [None] if suited_library(op, dtype) else []
    return [*suited(op, registry.lesson_names(op, courses), dtype), *library]


def shape_job(spec: Spec[Any], case: Any, kernels: Sequence[str | None], device: Device) -> Job:
    if not (chosen := kernels or ladder(spec.name, case.dtype)):
        raise ValueError(
            f"{spec.name} has no kernel for {case.dtype}: see `warpsmith list`, or give yours as --kernel FILE"
        )
    return Job(spec, [case], chosen, spec.peer(case, device))


def suite_jobs(spec: Spec[Any], name: str, kernels: Sequence[str] = (), others: bool = True) -> list[Job]:
    """`others` adds the peers beside the main one."""
    suite = spec.suites[name]

    def own(dtype: str) -> Sequence[str | None]:
        return ladder(spec.name, dtype, suite.courses) if suite.courses else [suite.kernel]

    groups = [suite.cases] if suite.timing == "new-shape" else [[case] for case in suite.cases]
    return [
        Job(
            spec,
            cases,
            kernels or own(cases[0].dtype),
            peer,
            name,
            suite.timing,
            autocast,
            target,
            suite.peer_settings if peer == suite.peer else (),
        )
        for target in suite.targets
        for cases in groups
        for autocast in ((False, True) if suite.timing == "training" else (False,))
        for peer in (suite.peer, *suite.beside * others)
    ]


def default_dtypes(spec: Spec[Any], kernels: Sequence[str]) -> list[str]:
    """The op's; or for each kernel, the first that it is meant for."""
    every = list(dict.fromkeys([*spec.default_dtypes, *spec.dtypes]))
    firsts = [next((one for one in every if suited(spec.name, [name], one)), every[0]) for name in kernels]
    return list(dict.fromkeys(firsts or spec.default_dtypes))


def one_case(spec: Spec[Any], kernel: str | None, shape: Any, dtype: str | None) -> Any:
    dtypes = selection.dtypes_of(dtype) or default_dtypes(spec, [kernel] if kernel else [])
    return cases_of(spec, dtypes[:1], None if shape is None else [shape])[0]


def select_jobs(
    op: selection.Name | None,
    kernels: selection.Names,
    shapes: selection.Shapes,
    dtypes: selection.Names,
    suites: selection.Names,
    sizes: str | None,
    shapes_file: selection.Name | None,
    device: Device,
) -> list[Job]:
    if op and folders.is_folder(op):
        solved = [pair for pair in folders.pairs(op, kernels).items() if pair[1]]
        return [
            job for pair in solved for job in select_jobs(*pair, shapes, dtypes, suites, sizes, shapes_file, device)
        ]
    if not suites:
        spec = registry.find_spec(str(op or "gemm"))
        chosen = selection.kernels_of(spec, kernels)
        names = selection.dtypes_of(dtypes) or default_dtypes(spec, chosen)
        return [shape_job(spec, case, chosen, device) for case in cases_of(spec, names, shapes, sizes, shapes_file)]
    if shapes or dtypes or sizes or shapes_file:
        raise ValueError("a suite has its own shapes and dtypes: leave out --suite, or the shapes and --dtype")
    specs = [registry.find_spec(one) for one in ([str(op)] if op else registry.op_names())]
    jobs = []
    for name in selection.listed(suites):
        if not (owners := [spec for spec in specs if name in spec.suites]):
            if name in SUITES:
                raise ValueError(f"{name} times a whole model, so only `bench` takes it")
            known = [
                *dict.fromkeys(suite for spec in specs for suite in spec.suites),
                *([] if op else SUITES),
            ]
            raise ValueError(f"there is no suite {name!r}; the suites are {', '.join(known) or 'none'}")
        for spec in owners:
            jobs += suite_jobs(spec, name, selection.kernels_of(spec, kernels), others=not device.emulated)
    return jobs


def _memory_needed(spec: Spec[Any], case: Any) -> int:
    try:
        return (_HARNESS_MEMORY_FACTOR if spec.harness else _MEMORY_FACTOR) * spec.cost(spec.make(case, NOWHERE)).bytes
    except RuntimeError:  # PyTorch cannot even count its bytes
        raise ValueError(f"{case} is larger than any memory") from None


def check_memory(spec: Spec[Any], case: Any, device: Device, shrunk: bool = False) -> None:
    """Raises ValueError if the case cannot be checked in this device's memory, before anything is allocated.

    `shrunk` says that only a small version will run.
    """
    needed = _memory_needed(spec, case)
    if shrunk:
        return
    if device.emulated:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else needed
    else:
        total = torch.cuda.get_device_properties(device.place).total_memory
    if needed > total:
        raise ValueError(f"{case} needs {needed / 1e9:,.1f} GB to check, and the {device.name} has {total / 1e9:,.1f}")
