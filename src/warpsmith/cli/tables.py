"""Prints benchmark records."""

import itertools
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from warpsmith.lab.results import Record
from warpsmith.runtime.device import Device

_FLOPS_A_BYTE = 100  # below about this, memory limits a kernel, so GB/s is the rate to look at


def new_table(*columns: str, right: Sequence[str] = ()) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns:
        table.add_column(name, justify="right" if name in right else "left", overflow="fold")
    return table


def print_results(console: Console, records: Sequence[Record], device: Device) -> None:
    cells = _compiled if device.emulated else _timed
    columns = (
        ("registers", "shared", "instruction") if device.emulated else ("time", "rate", "ratio", "noise")
    )
    table = new_table("problem", "kernel", *columns, "error", "check", right=(*columns, "error"))
    notes: dict[str, None] = {}
    for label, group in itertools.groupby(records, key=lambda record: record.label):
        for i, record in enumerate(group):
            error = "" if record.error is None else f"{record.error:.2f}"
            table.add_row("" if i else label, record.kernel, *cells(record), error, _verdict(record))
            if record.note and not record.passed:
                what = f"failed on {label}" if record.passed is False else "did not run"
                notes[f"{record.kernel} {what}: {record.note}"] = None
    console.print(table, *notes, sep="\n")
    console.print("\nerror: the worst element's distance from float64, as a share of what is allowed.")
    if device.emulated:
        console.print(
            "No GPU was timed. The checks ran at a small size on the CPU; the code is compiled for an H100."
        )
        console.print("`warpsmith doctor` says what a GPU run needs.")
    else:
        peers = " or ".join(dict.fromkeys(record.peer for record in records))
        console.print(f"ratio: the time of {peers} over the kernel's on {device.name}, so above 1 is faster.")


def _timed(record: Record) -> tuple[str, ...]:
    if record.median_us is None:
        return ("",) * 4
    if record.tflops is None or record.gbps is None:
        rate = "host time"
    elif record.tflops * 1e3 < _FLOPS_A_BYTE * record.gbps:
        rate = f"{record.gbps:.0f} GB/s"
    else:
        rate = f"{record.tflops:.1f} TFLOPS"
    return (
        f"{record.median_us:.1f} us",
        rate,
        f"{record.ratio:.2f}" if record.ratio else "",
        f"{record.noise:.1%}",
    )


def _compiled(record: Record) -> tuple[str, ...]:
    if (code := record.code) is None:
        return ("",) * 3
    return str(code["registers"]), f"{code['shared_bytes'] / 1024:.0f} KiB", code["instruction"] or "none"


def _verdict(record: Record) -> Text:
    if record.passed is None:
        return Text("not run", style="dim")
    return Text("passed", style="green") if record.passed else Text("FAILED", style="bold red")
