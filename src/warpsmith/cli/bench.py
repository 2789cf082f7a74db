"""`warpsmith bench`."""

from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from warpsmith.cli import options, tables
from warpsmith.lab import bench as lab
from warpsmith.lab import results, timer
from warpsmith.runtime import registry
from warpsmith.runtime.device import Device, default_device
from warpsmith.runtime.kernel import parse_settings


def bench(
    op: options.Op = None,
    kernels: options.Kernels = None,
    dtypes: options.Dtypes = None,
    shapes: options.Shapes = None,
    suites: Annotated[
        list[str] | None,
        typer.Option("--suite", metavar="NAME", help="A set of problems; `list` shows them. Repeatable."),
    ] = None,
    warmup: Annotated[int, typer.Option(min=0, help="Untimed runs of each kernel.")] = timer.WARMUP,
    runs: Annotated[int, typer.Option(min=1, help="Timed runs of each kernel.")] = timer.RUNS,
    json_file: options.JsonFile = None,
) -> None:
    """Check kernels, then time them beside their peer. With no GPU, check and compile them."""
    device = default_device()
    records: list[results.Record] = []
    with options.user_errors():
        if json_file:
            options.check_writable(json_file)
        if suites and (shapes or dtypes):
            raise ValueError(
                "a suite has its own shapes and dtypes: leave out --shape and --dtype, or --suite"
            )
        if suites:
            jobs = [job for name in suites for job in _suite_jobs(op, name, kernels or [])]
        else:
            jobs = _shape_jobs(op or "gemm", kernels or [], shapes or [], dtypes or [], device)
        for job in jobs:
            _check_kernels(job)
            lab.check_memory(job, device)

        try:
            with _progress() as progress:
                task = progress.add_task("", total=len(jobs))
                for job in jobs:
                    progress.update(task, description=job.label, refresh=True)
                    records += lab.run(job, device, warmup, runs)
                    progress.advance(task)
        except torch.OutOfMemoryError:
            raise ValueError(
                f"{job.label} does not fit in the memory that is free on {device.name}"
            ) from None
        finally:  # whatever stops the run, what was measured is shown and kept
            if records:
                tables.print_results(options.console(), records, device)
            if records and json_file:
                results.save(json_file, records, device)

        ours = [record for record in records if not registry.is_peer(record.op, record.kernel)]
        asked = [record for record in records if record.kernel != record.peer] or records
        if kernels and all(record.passed is None and record.code is None for record in ours or asked):
            raise ValueError(f"{' and '.join(kernels)} can run none of these problems here")
    if any(record.passed is False for record in ours):
        raise typer.Exit(1)


def _suite_jobs(op: str | None, name: str, kernels: list[str]) -> list[lab.Job]:
    specs = [registry.find_spec(one) for one in ([op] if op else registry.op_names())]
    for spec in specs:
        if name in spec.suites:
            return lab.suite_jobs(spec, name, kernels)
    known = ", ".join(suite for spec in specs for suite in spec.suites)
    raise ValueError(f"there is no suite {name!r}; the suites are {known}")


def _shape_jobs(
    op: str, kernels: list[str], shapes: list[str], dtypes: list[str], device: Device
) -> list[lab.Job]:
    spec = registry.find_spec(op)
    cases = [
        spec.case(shape, dtype)
        for dtype in [*map(options.parse_dtype, dtypes)] or spec.default_dtypes
        for shape in [*map(options.parse_shape, shapes)] or spec.default_shapes
    ]
    names = kernels or lab.own_kernels(op)
    return [lab.Job(spec, [case], names, spec.peer(case, device)) for case in dict.fromkeys(cases)]


def _check_kernels(job: lab.Job) -> None:
    """A misspelt kernel or setting is reported before any work is done."""
    for name, _, settings in (kernel.partition(":") for kernel in job.kernels if kernel is not None):
        try:
            parse_settings(registry.find_kernel(job.spec.name, name.strip()), settings)
        except NotImplementedError:  # it exists but cannot load here, which its row will say
            continue


def _progress() -> Progress:
    stderr = Console(stderr=True)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # A refresh thread would take the interpreter's lock in the middle of timed calls.
    return Progress(
        *columns, console=stderr, transient=True, auto_refresh=False, disable=not stderr.is_terminal
    )
