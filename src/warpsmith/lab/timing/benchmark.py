"""`bench`: the problems in turn, with users' files judged first and kept to a child process."""

import dataclasses
import math
import random
from collections.abc import Iterator, Sequence

import torch

from warpsmith.lab import logs, selection
from warpsmith.lab.correctness.judge import TIME_LIMIT, Judge, Judgement, cases_for
from warpsmith.lab.results.records import Record
from warpsmith.lab.timing import timer
from warpsmith.lab.timing.contest import run_job
from warpsmith.lab.timing.jobs import Job, check_memory, select_jobs
from warpsmith.lab.timing.models.cases import SUITES
from warpsmith.lab.timing.models.contest import ModelJob, model_jobs, run_model_job
from warpsmith.lab.worker import Worker, WorkerLostError
from warpsmith.runtime import files
from warpsmith.runtime.device import Device, default_device


def bench(
    op: selection.Name | None = None,
    kernels: selection.Names = (),
    *,
    shapes: selection.Shapes = (),
    dtypes: selection.Names = (),
    suites: selection.Names = (),
    sizes: str | None = None,
    shapes_file: selection.Name | None = None,
    warmup: int | None = None,
    runs: int | None = None,
    budget: float | None = None,
    warm_cache: bool = False,
    progress: selection.Progress | None = None,
) -> list[Record]:
    """Checks kernels and times those that pass beside their peer. The results are also logged."""
    device = default_device()
    jobs = select_work(op, kernels, shapes, dtypes, suites, sizes, shapes_file, device)
    records = list(run_jobs(jobs, device, timer.Method(warmup, runs, budget, warm_cache), progress))
    logs.keep("bench", records, device)
    return records


def select_work(
    op: selection.Name | None,
    kernels: selection.Names,
    shapes: selection.Shapes,
    dtypes: selection.Names,
    suites: selection.Names,
    sizes: str | None,
    shapes_file: selection.Name | None,
    device: Device,
) -> list[Job | ModelJob]:
    """The ops' jobs, and after them those of the suites that time a whole model."""
    names = selection.listed(suites)
    models = [job for name in names if name in SUITES for job in model_jobs(name)]
    if models and (op or kernels or shapes or dtypes or sizes or shapes_file):
        raise ValueError(f"{models[0].suite} times a whole model, and takes no op, kernel, shape or dtype")
    others = [name for name in names if name not in SUITES]
    if models and not others:
        return [*models]
    return [*select_jobs(op, kernels, shapes, dtypes, others, sizes, shapes_file, device), *models]


def run_jobs(
    jobs: Sequence[Job | ModelJob], device: Device, method: timer.Method, progress: selection.Progress | None = None
) -> Iterator[Record]:
    if method.budget is not None and (method.runs or not 0 < method.budget < math.inf):
        raise ValueError(
            f"the budget is a positive number of seconds, in place of a count of runs; got {method.budget}"
        )
    for job in jobs:
        if isinstance(job, Job):
            check_memory(job.spec, job.cases[0], device, shrunk=device.emulated)
    judged: dict[tuple[str, str, str], Judgement] = {}
    with Worker() as worker:
        judge = Judge(worker, device, random.randrange(10**6), progress=progress)
        for i, job in enumerate(jobs):
            if progress:
                progress(i, len(jobs), job.label)
            try:
                if isinstance(job, ModelJob):
                    yield from run_model_job(job, device, method)
                    continue
                failed = []
                own = [one for one in job.kernels if one and files.is_file(files.split_selector(one)[0])]
                for kernel in own:
                    if (key := (job.spec.name, kernel, job.cases[0].dtype)) not in judged:
                        judged[key] = judge.examine(
                            job.spec, kernel, cases_for(job.spec, kernel, device, dtypes=key[2])
                        )
                    if (verdict := judged[key]).passed is False:
                        yield _failure(
                            job, kernel, f"fails its check: {verdict.fault}\nTo see it again: {verdict.replay}"
                        )
                        failed.append(kernel)
                job = dataclasses.replace(job, kernels=[kernel for kernel in job.kernels if kernel not in failed])
                if job.kernels:
                    yield from _isolated(worker, job, method) if own else run_job(job, device, method, progress)
            except torch.OutOfMemoryError:
                raise ValueError(f"{job.label} does not fit in the memory that is free on {device.name}") from None


def _isolated(worker: Worker, job: Job, method: timer.Method) -> list[Record]:
    """If the child is lost, each kernel goes again alone, so that only the one at fault fails."""
    try:
        return worker.call(
            _run_here, job, method, seconds=(2 * TIME_LIMIT + (method.budget or 0)) * (1 + len(job.kernels))
        )
    except WorkerLostError as loss:
        if not job.kernels[1:]:
            return [_failure(job, job.kernels[0], str(loss))]
    alone = [
        one for kernel in job.kernels for one in _isolated(worker, dataclasses.replace(job, kernels=[kernel]), method)
    ]
    return [one for one in alone if one.kernel != job.peer] + [one for one in alone if one.kernel == job.peer][:1]


def _run_here(job: Job, method: timer.Method) -> list[Record]:
    return run_job(job, default_device(), method)


def _failure(job: Job, kernel: str | None, note: str) -> Record:
    return dataclasses.replace(job.record(kernel), passed=False, note=note)
