"""One model of a suite: check our step against float32, time it in turns with its peers, and check it again."""

import dataclasses
import functools
import gc
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith.lab.results.records import Record
from warpsmith.lab.timing import timer, turns
from warpsmith.lab.timing.contest import add_timing
from warpsmith.lab.timing.models import contenders, steps
from warpsmith.lab.timing.models.building import make_batch, make_model
from warpsmith.lab.timing.models.cases import SUITES, ModelCase
from warpsmith.lab.timing.models.steps import Batch, Step
from warpsmith.runtime.device import Device
from warpsmith.runtime.dispatch import emulate, strict

OP = "model"

_ROUNDING = 2.0**-9  # of bf16: for the loss, a single number, the peer's own error may be nothing by luck
_RUNS = 18  # of a step that is timed by the wall clock


class ModelJob(NamedTuple):
    suite: str
    case: ModelCase
    ours: str
    peers: tuple[str, ...]

    @property
    def label(self) -> str:
        return str(self.case)

    def record(self, kernel: str, peer: str) -> Record:
        return Record(self.suite, OP, dataclasses.asdict(self.case), self.label, kernel, peer)


@dataclasses.dataclass
class _Contender:
    step: Step
    first_step_s: float | None = None
    graph_breaks: int | None = None
    peak_bytes: int | None = None


def model_jobs(name: str) -> list[ModelJob]:
    suite = SUITES[name]
    return [ModelJob(name, case, suite.ours, suite.peers) for case in suite.cases]


def run_model_job(job: ModelJob, device: Device, method: timer.Method) -> list[Record]:
    """With no GPU, it checks a small model with every kernel of ours emulated."""
    torch.compiler.reset()  # or the sizes of an earlier model would make Dynamo compile this one for dynamic shapes
    with emulate() if device.emulated else strict():
        return [_without_gpu(job, device)] if device.emulated else _on_gpu(job, device, method)


def _without_gpu(job: ModelJob, device: Device) -> Record:
    case = job.case.shrunk()
    batch = make_batch(case, device.place)
    stock = make_model(case, device.place)
    truth = steps.in_float32(case, batch, device.place)
    ours = steps.errors(case, batch, contenders.step_of(job.ours, case, stock, batch, force=True)(), truth)
    eager = steps.errors(case, batch, contenders.step_of("torch", case, stock, batch)(), truth)
    record = job.record(job.ours, "torch")
    _judge(record, ours, eager)
    return dataclasses.replace(record, note=record.note or f"checked at {case}")


def _on_gpu(job: ModelJob, device: Device, method: timer.Method) -> list[Record]:
    case, place = job.case, device.place
    batch = make_batch(case, place)
    stock = make_model(case, place)
    ready = {job.ours: _prepare(job.ours, case, stock, batch)}
    absent = []
    for peer in sorted(job.peers, key=contenders.COMPILED.__contains__):  # the eager ones, while the GPU is quiet
        try:
            if contenders.can_run(peer, stock):
                ready[peer] = _prepare(peer, case, stock, batch)
        except Exception as error:
            if peer != "liger":
                raise
            absent.append(dataclasses.replace(job.record(peer, peer), note=f"{type(error).__name__}: {error}"))

    with turns.share(1):
        if case.job != "decode":
            for contender in ready.values():
                contender.peak_bytes = _peak_bytes(contender.step)
        # Recomputing each layer gives eager PyTorch's own result in less memory.
        eager = ready["torch"].step if "torch" in ready else contenders.step_of("recomputing", case, stock, batch)
        results = eager()
        truth = steps.in_float32(case, batch, place)
        allowed = steps.errors(case, batch, results, truth)
        del results
        first = steps.errors(case, batch, ready[job.ours].step(), truth)
        with turns.alone():
            timings = _time(case, {name: one.step for name, one in ready.items()}, place, method)
        last = steps.errors(case, batch, ready[job.ours].step(), truth)
        del truth

    records: list[Record] = []
    for peer in filter(ready.__contains__, job.peers):
        ours, theirs = job.record(job.ours, peer), job.record(peer, peer)
        _judge(ours, torch.maximum(first, last), allowed)
        for record in (ours, theirs) if ours.passed else (theirs,):
            contender = ready[record.kernel]
            add_timing(record, timings[record.kernel], None, device, timings[peer])
            record.peak_bytes = contender.peak_bytes
            record.first_step_s = contender.first_step_s
            record.graph_breaks = contender.graph_breaks
        records += ours, theirs
    return records + absent


def _prepare(name: str, case: ModelCase, stock: Any, batch: Batch) -> _Contender:
    """Takes the contender through its first step, with as little of the GPU as that can be done with."""
    part = 1 / 2 if case.trains else 1 / 4
    if name in contenders.COMPILED:
        return _compile(contenders.step_of(name, case, stock, batch), part)
    if case.job == "decode" or name == "torch":  # a decoding step has run by the time that it is captured
        with turns.share(1):
            return _Contender(contenders.step_of(name, case, stock, batch))
    # Kernels compile in mid-step, with its activations held. A shallow model holds few, so many can compile at once.
    with turns.share(1 / 8):
        shallow = make_model(case.shallow(), stock.device)
        seconds = _seconds(contenders.step_of(name, case.shallow(), shallow, batch))
        del shallow
    step = contenders.step_of(name, case, stock, batch)
    with turns.share(part):
        seconds += _seconds(step)
    return _Contender(step, first_step_s=round(seconds, 1))


def _compile(step: Step, part: float) -> _Contender:
    from torch._dynamo.utils import counters

    before = counters["graph_break"].total()
    with turns.share_between_compiles(part):
        step()
    return _Contender(step, graph_breaks=counters["graph_break"].total() - before)


def _seconds(step: Step) -> float:
    start = turns.clock()
    _finish(step)
    return turns.clock() - start


def _finish(step: Step) -> None:
    step()
    torch.cuda.synchronize()


def _peak_bytes(step: Step) -> int:
    """Of all that the process holds, the weights included. So it comes before the float32 model is made."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


def _time(case: ModelCase, work: dict[str, Step], place: torch.device, method: timer.Method) -> dict[str, Any]:
    """By the wall clock, so that the host's share counts. A decoding step is a CUDA graph, and has none."""
    if case.job == "decode":
        return timer.time_on_gpu(work, place, method)
    method = method if method.runs or method.budget else method._replace(runs=_RUNS)
    return timer.time_on_host({name: functools.partial(_finish, step) for name, step in work.items()}, method, calls=1)


def _judge(record: Record, errors: Tensor, peers: Tensor) -> None:
    """Each tensor may be twice as far from float32's as that of the model in eager PyTorch."""
    shares = (errors / (2 * peers + _ROUNDING)).nan_to_num(nan=1e9, posinf=1e9)
    record.error = round(shares.max().item(), 3)
    record.passed = record.error <= 1
    if not record.passed:
        record.note = f"is off by {record.error} times what is allowed, in result {shares.argmax()} of {len(shares)}"
