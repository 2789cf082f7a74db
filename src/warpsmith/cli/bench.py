"""`warpsmith bench`."""

from typing import Annotated

import typer

from warpsmith.cli import options, tables
from warpsmith.lab import logs, outputs
from warpsmith.lab.results import reporting
from warpsmith.lab.results.records import Record
from warpsmith.lab.timing import benchmark, timer
from warpsmith.runtime.device import default_device


def bench(
    op: options.Op = None,
    kernels: options.Kernels = None,
    dtypes: options.Dtypes = None,
    shapes: options.Shapes = None,
    sizes: options.Sizes = None,
    shapes_file: options.ShapesFile = None,
    suites: options.Suites = None,
    warmup: Annotated[int | None, typer.Option(min=0, help=f"Untimed runs. By default up to {timer.WARMUP}.")] = None,
    runs: Annotated[
        int | None, typer.Option(min=1, help=f"Timed runs. By default {timer.RUNS}, or fewer if slow.")
    ] = None,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Run each kernel for about this long.")
    ] = None,
    warm_cache: Annotated[bool, typer.Option("--warm-cache", help="Do not empty L2 between runs.")] = False,
    json_file: options.JsonFile = None,
    csv_file: options.CsvFile = None,
    html_file: options.HtmlFile = None,
) -> None:
    """Check and time an op's lessons and the library, or your kernels, beside their peer. With no GPU, emulate them."""
    device = default_device()
    records: list[Record] = []
    with options.user_errors():
        reads = [shapes_file, *outputs.named(op, kernels)]
        outputs.check(records=json_file, csv=csv_file, html=html_file, reads=reads)
        if html_file:
            reporting.require_plotly()
        jobs = benchmark.select_work(op, kernels, shapes, dtypes, suites, sizes, shapes_file, device)
        try:
            with options.progress() as progress:
                for record in benchmark.run_jobs(
                    jobs, device, timer.Method(warmup, runs, budget, warm_cache), progress
                ):
                    records.append(record)
        finally:  # whatever stops the run, what was measured is shown and kept
            if records:
                tables.print_results(options.console(), records, device, by_line=bool(kernels))
                if log := logs.keep("bench", records, device):
                    options.console().print(f"Logged in {log}")
                options.save_records(records, device, json_file, csv_file, html_file, draws=bool(kernels))

        ours = [record for record in records if not record.is_peer]
        asked = [record for record in records if record.kernel != record.peer] or records
        if kernels and all(record.passed is None and record.code is None for record in ours or asked):
            raise ValueError(f"{' and '.join(kernels)} can run none of these problems here")
    if any(record.passed is False or record.suspect for record in ours):
        raise typer.Exit(1)
