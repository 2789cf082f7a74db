"""Results files. docs/benchmarks.md describes the format, which every later release must read."""

import dataclasses
import datetime
import importlib.metadata
import json
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from warpsmith._version import __version__
from warpsmith.runtime.cache import write_atomically
from warpsmith.runtime.device import Device

FORMAT = 1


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
    }


def save(path: Path, records: Sequence[Record], device: Device) -> None:
    """One record a line, so that runs compare well as text."""
    lines = ",\n".join(json.dumps(dataclasses.asdict(record), allow_nan=False) for record in records)
    head = f'{{"format": {FORMAT},\n"environment": {json.dumps(environment(device))},\n'
    write_atomically(path, f'{head}"records": [\n{lines}\n]}}\n'.encode())


def load(path: Path) -> tuple[dict[str, Any], list[Record]]:
    """The environment and the records."""
    content = json.loads(path.read_text(encoding="utf-8"))
    if content.get("format") != FORMAT:
        raise ValueError(f"{path} has results format {content.get('format')!r}, and this release reads {FORMAT}")
    return content["environment"], [Record(**record) for record in content["records"]]
