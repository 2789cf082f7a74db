"""Results files. docs/benchmarks.md describes the format, which every later release must read."""

import contextlib
import dataclasses
import datetime
import importlib.metadata
import json
import platform
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from warpsmith._version import __version__
from warpsmith.lab.timing.roofline import peak_bandwidth
from warpsmith.runtime import files, registry
from warpsmith.runtime.cache import write_atomically
from warpsmith.runtime.device import Device

FORMAT = 1

_FLOPS_A_BYTE = 100
_RECORD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("op", "label", "kernel", "peer"), str),
    **dict.fromkeys(("suite", "note", "settings", "suspect", "tuning"), str | None),
    **dict.fromkeys(("problem", "config"), dict),
    **dict.fromkeys(("passed", "warm_cache"), bool | None),
}
_FIGURES = ("median_us", "peer_us", "noise", "tflops", "gbps")


class OtherJsonError(ValueError):
    """The file is sound JSON of some other kind."""


@dataclass
class Record:
    """One kernel on one problem."""

    suite: str | None
    op: str
    problem: dict[str, Any]
    label: str  # the problem in words
    kernel: str
    peer: str
    config: dict[str, int | str] = field(default_factory=dict)
    passed: bool | None = None  # None if it did not run
    error: float | None = None  # as a share of the bound
    note: str | None = None  # why it failed or did not run
    median_us: float | None = None
    peer_us: float | None = None
    noise: float | None = None
    runs: int | None = None
    tflops: float | None = None
    gbps: float | None = None
    code: dict[str, Any] | None = None  # with no GPU, what it compiles to for an H100
    settings: str | None = None  # those that were asked for, after the kernel's name and a colon
    traffic: list[dict[str, Any]] | None = None  # with no GPU, the emulator's counts for each line
    warm_cache: bool = False
    suspect: str | None = None  # why its time is too good to be true
    tuning: str | None = None  # from `tune`: "trial", "heuristic" or "winner"
    peak_bytes: int | None = None  # the most on the GPU in a model's step; in a loss's, beyond inputs and gradients
    first_step_s: float | None = None  # of an eager model, with the compiling of its kernels
    graph_breaks: int | None = None  # of a compiled model

    @property
    def name(self) -> str:
        return f"{self.kernel}:{self.settings}" if self.settings and not self.tuning else self.kernel

    @property
    def is_peer(self) -> bool:
        return self.kernel == self.peer or registry.is_peer(self.op, self.kernel)

    @property
    def is_memory_bound(self) -> bool:
        """Whether GB/s, and not TFLOPS, is the rate to look at."""
        return (self.tflops or 0) * 1e3 < _FLOPS_A_BYTE * (self.gbps or 0)

    @property
    def ratio(self) -> float | None:
        """The peer's time over this kernel's: above 1 is faster."""
        return self.peer_us / self.median_us if self.peer_us and self.median_us else None


def gains(records: Sequence[Record]) -> list[float | None]:
    """For the records of one problem, each lesson's speed over that of the last lesson that was timed."""
    found: list[float | None] = []
    last = None
    for record in records:
        time = record.median_us if record.kernel.startswith("lesson/") else None
        found.append(last / time if last and time else None)
        last = time or last
    return found


def package_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def environment(device: Device) -> dict[str, Any]:
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "gpu": None if device.emulated else device.name,
        "warpsmith": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": package_version("triton"),
        "cuda": torch.version.cuda,
    } | ({} if device.emulated else _gpu_state(device))


def _gpu_state(device: Device) -> dict[str, Any]:
    facts: Any = torch.cuda.get_device_properties(device.place)
    state = {"sm_mhz": facts.clock_rate // 1000, "memory_mhz": facts.memory_clock_rate // 1000 or None}
    bandwidth = peak_bandwidth(device)
    state["peak_gbps"] = bandwidth and round(bandwidth / 1e9)
    queries = {
        "driver": "driver_version",
        "sm_mhz_now": "clocks.sm",
        "power_limit_w": "power.limit",
        "celsius": "temperature.gpu",
    }
    command = [
        "nvidia-smi",
        f"--id=GPU-{facts.uuid}",
        f"--query-gpu={','.join(queries.values())}",
        "--format=csv,noheader,nounits",
    ]
    try:
        run = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10, env=files.c_locale())
        return state | dict(zip(queries, run.stdout.strip().split(", "), strict=True))
    except (OSError, subprocess.SubprocessError, ValueError):  # these are only for the reader
        return state


def save(path: Path, records: Sequence[Record], device: Device) -> None:
    """One record a line, so that runs compare well as text."""
    lines = ",\n".join(json.dumps(dataclasses.asdict(record), allow_nan=False) for record in records)
    head = f'{{"format": {FORMAT},\n"environment": {json.dumps(environment(device))},\n'
    write_atomically(path, f'{head}"records": [\n{lines}\n]}}\n'.encode())


def load(path: Path) -> tuple[dict[str, Any], list[Record]]:
    """The environment and the records. Raises ValueError if it is not a results file that this release reads."""
    refusal = f"{path} is not a results file; `warpsmith bench --json FILE` writes one"
    try:
        content = files.read_json(path, files.DATA_LIMIT)
    except ValueError as error:
        raise ValueError(f"{error}, so it is not a results file" if path.is_file() else str(error)) from None
    if not isinstance(content, dict) or "format" not in content:
        raise OtherJsonError(refusal)
    if content["format"] != FORMAT:
        raise ValueError(f"{path} has results format {content['format']!r}, and this release reads {FORMAT}")
    if not {"environment", "records"} <= content.keys():
        raise OtherJsonError(refusal)
    known = {one.name for one in dataclasses.fields(Record)}
    with contextlib.suppress(AttributeError, TypeError):
        records = [Record(**{name: one[name] for name in known & one.keys()}) for one in content["records"]]
        if all(map(_is_sound, records)):
            return {**content["environment"]}, records
    raise ValueError(refusal)


def _is_sound(record: Record) -> bool:
    figures = [getattr(record, name) for name in _FIGURES]
    return (
        all(isinstance(getattr(record, name), kind) for name, kind in _RECORD_TYPES.items())
        and all(figure is None or 0 <= figure <= sys.float_info.max for figure in figures)
        and not any(isinstance(value, dict | list) for value in record.config.values())
    )
