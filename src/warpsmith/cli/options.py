"""What the commands share: their options, their output, and how a user's mistake is reported."""

import contextlib
import dataclasses
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from warpsmith.lab import selection
from warpsmith.lab.results import records as results
from warpsmith.lab.results import reporting
from warpsmith.runtime.binary import CompileError
from warpsmith.runtime.cache import write_atomically
from warpsmith.runtime.device import Device
from warpsmith.runtime.program import KernelFault

_OP = "An op, such as gemm; a spec's or a KernelBench problem's .py file; a GPU MODE task; or a folder of those."
_KERNEL = "A kernel, or a .cu or .py file; NAME:key=value,... gives settings, and FILE::CALL the launch."
_DTYPE = "bf16, fp16 or fp32; for gemm also tf32, split or fp8; for gemm_quantized int8, e4m3 or e5m2."
_SHAPE = "MxNxK, ROWSxCOLS, or for attention BxHxLxD."


def _option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


Op = Annotated[str | None, typer.Argument(metavar="[OP]", help=_OP, show_default=False)]
Kernel = Annotated[str | None, _option("--kernel", "NAME", _KERNEL)]
Kernels = Annotated[list[str] | None, _option("--kernel", "NAME", f"{_KERNEL} Repeatable.")]
Dtype = Annotated[str | None, _option("--dtype", "DTYPE", _DTYPE)]
Dtypes = Annotated[list[str] | None, _option("--dtype", "DTYPE", f"{_DTYPE} Repeatable.")]
Shape = Annotated[str | None, _option("--shape", "SHAPE", _SHAPE)]
Shapes = Annotated[list[str] | None, _option("--shape", "SHAPE", f"{_SHAPE} Repeatable.")]
Sizes = Annotated[str | None, _option("--sizes", "SIZES", "A sweep of squares: 512,768 or 256:8192 or 256:4096:256.")]
ShapesFile = Annotated[
    Path | None, _option("--shapes", "FILE", "Problems from CSV, with columns such as m, n, k, dtype.")
]
Suites = Annotated[list[str] | None, _option("--suite", "NAME", "A set of problems; `list` shows them. Repeatable.")]
JsonFile = Annotated[Path | None, _option("--json", "FILE", "Also write the results here.")]
CsvFile = Annotated[Path | None, _option("--csv", "FILE", "Also write them as CSV.")]
HtmlFile = Annotated[Path | None, _option("--html", "FILE", "Also write them as a page with charts.")]
DrawingFile = Annotated[
    Path | None, _option("--html", "FILE", "Draw the source with its counts, and each access lane by lane.")
]
TimeLimit = Annotated[float, typer.Option(metavar="SECONDS", help="After this long on one problem, a kernel has hung.")]


def save_records(records: Sequence[results.Record], device: Device, *paths: Path | None, draws: bool = False) -> None:
    json_file, csv_file, html_file = paths
    if json_file:
        results.save(json_file, records, device)
    if csv_file:
        reporting.write_csv(csv_file, records)
    if html_file:
        drawn = records if draws else ()
        reporting.write_page(html_file, [("this run", results.environment(device), list(records))], drawn=drawn)


def save_json(path: Path | None, value: Any) -> None:
    def plain(part: Any) -> Any:
        if dataclasses.is_dataclass(part) or hasattr(part, "_asdict"):
            return plain(part._asdict() if isinstance(part, tuple) else vars(part))  # type: ignore[attr-defined]
        if isinstance(part, dict):
            return {key: plain(item) for key, item in part.items()}
        return [*map(plain, part)] if isinstance(part, list) else part

    if path:
        write_atomically(path, json.dumps(plain(value), indent=1, default=str).encode() + b"\n")


def console() -> Console:
    """Text is printed as it is, never as markup. Into a pipe or a file, tables are not folded."""
    return Console(
        markup=False, highlight=False, emoji=False, soft_wrap=True, width=None if sys.stdout.isatty() else 240
    )


@contextlib.contextmanager
def progress() -> Iterator[selection.Progress]:
    stderr = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    # A refresh thread would take the interpreter's lock in the middle of timed calls.
    with Progress(*columns, console=stderr, transient=True, auto_refresh=False, disable=not stderr.is_terminal) as bar:
        task = bar.add_task("")
        yield lambda done, count, what: bar.update(task, completed=done, total=count, description=what, refresh=True)


@contextlib.contextmanager
def user_errors() -> Iterator[None]:
    """Prints errors and warnings with no traceback, and exits: with 1 for a kernel's fault, 2 for the user's."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: typer.echo(f"warning: {message}", err=True)
            yield
    except (ValueError, OSError, CompileError, KernelFault) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1 if isinstance(error, RuntimeError) else 2) from None
