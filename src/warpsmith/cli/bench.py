"""`warpsmith bench`."""

from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from warpsmith.cli import options, tables
from warpsmith.lab import bench as lab
from warpsmith.lab import results, timer
from warpsmith.lab.jobs import Job, check_memory, shape_job, suite_jobs, suited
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
    warmup: Annotated[
        int | None, typer.Option(min=0, help=f"Untimed runs of each kernel. By default up to {timer.WARMUP}.")
    ] = None,
    runs: Annotated[
        int | None,
        typer.Option(min=1, help=f"Timed runs of each kernel. By default {timer.RUNS}, or fewer if slow."),
    ] = None,
    json_file: options.JsonFile = None,
) -> None:
    """Check and time an op's lessons and the library beside their peer. With no GPU, emulate and compile them."""
    device = default_device()
    records: list[results.Record] = []
    with options.user_errors():
        if json_file:
            options.check_writable(json_file)
        if suites and (shapes or dtypes):
            raise ValueError("a suite has its own shapes and dtypes: leave out --shape and --dtype, or --suite")
        if suites:
            jobs = [job for name in suites for job in _suite_jobs(op, name, kernels or [])]
        else:
            jobs = _shape_jobs(op or "gemm", kernels or [], shapes or [], dtypes or [], device)
        for job in jobs:
            _check_kernels(job)
            check_memory(job, device)

        try:
            with _progress() as progress:
                task = progress.add_task("", total=len(jobs))
                for job in jobs:
                    progress.update(task, description=job.label, refresh=True)
                    records += lab.run(job, device, warmup, runs)
                    progress.advance(task)
        except torch.OutOfMemoryError:
            raise ValueError(f"{job.label} does not fit in the memory that is free on {device.name}") from None
        finally:  # whatever stops the run, what was measured is shown and kept
            if records:
                tables.print_results(options.console(), records, device, by_line=bool(kernels))
            if records and json_file:
                results.save(json_file, records, device)

        ours = [one for one in records if one.kernel != one.peer and not registry.is_peer(one.op, one.kernel)]
        asked = [record for record in records if record.kernel != record.peer] or records
        if kernels and all(record.passed is None and record.code is None for record in ours or asked):
            raise ValueError(f"{' and '.join(kernels)} can run none of these problems here")
    if any(record.passed is False for record in ours):
        raise typer.Exit(1)


def _suite_jobs(op: str | None, name: str, kernels: list[str]) -> list[Job]:
    specs = [registry.find_spec(one) for one in ([op] if op else registry.op_names())]
    if jobs := [job for spec in specs if name in spec.suites for job in suite_jobs(spec, name, kernels)]:
        return jobs
    known = ", ".join(dict.fromkeys(suite for spec in specs for suite in spec.suites))
    raise ValueError(f"there is no suite {name!r}; the suites are {known or 'none'}")


def _shape_jobs(op: str, kernels: list[str], shapes: list[str], dtypes: list[str], device: Device) -> list[Job]:
    spec = registry.find_spec(op)
    if not dtypes and kernels:  # for each kernel, the first of the usual dtypes that it is meant for
        names = [kernel.partition(":")[0].strip() for kernel in kernels]
        dtypes = [next((one for one in spec.default_dtypes if suited(op, [name], one)), "") for name in names]
    cases = [
        spec.case(shape, dtype)
        for dtype in [options.parse_dtype(one) for one in dtypes if one] or spec.default_dtypes
        for shape in [*map(options.parse_shape, shapes)] or spec.default_shapes
    ]
    return [shape_job(spec, case, kernels, device) for case in dict.fromkeys(cases)]


def _check_kernels(job: Job) -> None:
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
    return Progress(*columns, console=stderr, transient=True, auto_refresh=False, disable=not stderr.is_terminal)
