"""Prints benchmark records."""

import itertools
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from warpsmith.lab.results.records import Record, gains
from warpsmith.runtime.device import Device
from warpsmith.runtime.emulator.traffic import KEY, Traffic, figures

_LEFT = ("problem", "kernel", "peer", "instruction", "check", "line", "access")
_KEY = {
    "gain": "speed over the lesson above",
    **KEY,
    "requests": "a warp's accesses to global memory",
    "error": "the worst element's distance from float64, as a share of what is allowed",
}
_MODEL_KEY = {
    "memory": "the most that PyTorch had allocated, weights included",
    "error": "the worst result's distance from float32, as a share of what is allowed",
}

Row = dict[str, str | Text]


def new_table(*columns: str, right: Sequence[str] = ()) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in columns:
        table.add_column(name, justify="right" if name in right else "left", overflow="fold")
    return table


def print_results(console: Console, records: Sequence[Record], device: Device, by_line: bool = False) -> None:
    """One table; or, for ladders and for several ops, one for each problem."""
    groups = [list(group) for _, group in itertools.groupby(records, key=lambda one: (one.op, one.label))]
    has_several_peers = len({record.peer for record in records}) > 1
    tables = [_rows(group, device, has_several_peers and not device.emulated) for group in groups]
    if any(one.kernel.startswith("lesson/") or one.op != records[0].op for one in records):
        for group, rows in zip(groups, tables, strict=True):
            console.print(f"{group[0].op} {group[0].label}\n", _table(rows), *_notes(group), "", sep="\n")
    else:
        labelled = [
            {"problem": "" if i else group[0].label} | row
            for group, rows in zip(groups, tables, strict=True)
            for i, row in enumerate(rows)
        ]
        console.print(_table(labelled), *_notes(records), "", sep="\n")
    for record in records:
        if by_line and record.traffic and record.passed:
            lines = [Traffic.from_json(line) for line in record.traffic]
            console.print(f"{record.name}, {record.note}\n", _table(_lines(lines)), "", sep="\n")

    shown = {column for rows in tables for row in rows for column, cell in row.items() if cell}
    is_model = all(record.op == "model" for record in records)
    key = _KEY | _MODEL_KEY if is_model else _KEY
    console.print(*(f"{column}: {meaning}." for column, meaning in key.items() if column in shown), sep="\n")
    if device.emulated and is_model:
        console.print("No GPU was timed. A small model was checked, with every kernel emulated.")
    elif device.emulated:
        sizes = {one.note for one in records if one.passed and one.note}
        small = f"Each was {sizes.pop()}" if len(sizes) == 1 else "Checks and counts are of a small size"
        console.print(f"No GPU was timed. {small}; the code is compiled for an H100.")
        if not by_line:
            console.print("`--kernel NAME` shows a lesson's counts by line.")
        console.print("`warpsmith doctor` says what a GPU run needs.")
    else:
        peers = " or ".join(dict.fromkeys(record.peer for record in records))
        console.print(f"ratio: the time of {peers} over the kernel's on {device.name}, so above 1 is faster.")


def print_counts(console: Console, traffic: Sequence[Traffic]) -> None:
    key = [f"{column}: {_KEY[column]}." for column in ("sectors", "used", "conflicts")]
    console.print("", _table(_lines(traffic)), "", *key, sep="\n")


def _table(rows: Sequence[Row]) -> Table:
    """Without the columns that are empty."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    table = new_table(*columns, right=[name for name in columns if name not in _LEFT])
    for row in rows:
        table.add_row(*(row[name] for name in columns))
    return table


def _rows(records: Sequence[Record], device: Device, names_peer: bool) -> list[Row]:
    return [
        {"kernel": record.name, "peer": record.peer if names_peer else ""}
        | (_emulated(record) if device.emulated else _timed(record, gain))
        | {"error": _figure(record.error, "{:.2f}"), "check": _check(record)}
        for record, gain in zip(records, gains(records), strict=True)
    ]


def _notes(records: Sequence[Record]) -> list[str]:
    """Why kernels failed or did not run, with each reason given once."""
    kernels: dict[str, dict[str, None]] = {}
    for record in records:
        if record.note and not record.passed:
            what = f"failed on {record.label}: it" if record.passed is False else "did not run:"
            kernels.setdefault(f"{what} {record.note}", {})[record.name] = None
        elif record.note and record.median_us:
            kernels.setdefault(record.note, {})[record.name] = None
        if record.suspect:
            kernels.setdefault(f"cannot be doing all the work while it is timed: {record.suspect}", {})[record.name] = (
                None
            )
    return [f"{', '.join(names)} {note}" for note, names in kernels.items()]


def _timed(record: Record, gain: float | None) -> Row:
    if record.tflops is None or record.gbps is None:
        rate = "host time" if record.median_us and record.op != "model" else ""
    elif record.is_memory_bound:
        rate = f"{record.gbps:.0f} GB/s"
    else:
        rate = f"{record.tflops:.1f} TFLOPS"
    return {
        "time": _figure(record.median_us, "{:.1f} us"),
        "rate": rate,
        "memory": _figure(record.peak_bytes and record.peak_bytes / 2**30, "{:.2f} GiB"),
        "gain": _figure(gain, "{:.2f}x"),
        "ratio": _figure(record.ratio, "{:.2f}"),
        "noise": _figure(record.noise, "{:.1%}"),
    }


def _emulated(record: Record) -> Row:
    code, lines = record.code or {}, [Traffic.from_json(line) for line in record.traffic or ()]
    return {
        **figures(lines),
        "registers": _figure(code.get("registers"), "{}"),
        "shared": f"{code['shared_bytes'] / 1024:.0f} KiB" if code.get("shared_bytes") else "",
        "instruction": (code.get("instruction") or "").partition(".")[0],
    }


def _lines(traffic: Sequence[Traffic]) -> list[Row]:
    return [
        {"line": one.line, "access": one.kind, **figures([one]), "requests": f"{one.requests:,}"} for one in traffic
    ]


def _figure(value: float | None, pattern: str) -> str:
    return "" if value is None else pattern.format(value)


def _check(record: Record) -> Text:
    if record.suspect:
        return Text("TOO FAST", style="bold red")
    return Text("") if record.passed is None and record.median_us else verdict(record.passed)


def verdict(passed: bool | None) -> Text:
    if passed is None:
        return Text("not run", style="dim")
    return Text("passed", style="green") if passed else Text("FAILED", style="bold red")
