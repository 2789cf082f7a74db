"""One model of a suite: check our step against float32, time it in turns with its peers, and check it again."""

import contextlib
import dataclasses
import functools
import gc
import math
import traceback
from collections.abc import Iterator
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
from warpsmith.lab.worker import OUT_OF_MEMORY, is_out_of_memory
from warpsmith.runtime.device import Device
from warpsmith.runtime.dispatch import emulate, strict

OP = "model"

_ROUNDING = 2.0**-9  # of bf16: for the loss, a single number, the peer's own error may be nothing by luck
_TURN_SECONDS = 0.3  # of steps that are timed by the wall clock. Each contender has two turns
_FEWEST_STEPS, _MOST_STEPS = 2, 9  # in a turn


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
    name: str
    step: Step = list
    fault: str | None = None  # why it takes no further part
    compiling_s: float | None = None  # of an eager model's kernels
    first_step_s: float | None = None
    step_s: float = 0.0  # roughly
    graph_breaks: int | None = None
    peak_bytes: int | None = None

    @contextlib.contextmanager
    def on_its_own(self) -> Iterator[None]:
        """An error in here puts out this contender alone. A lack of memory is not its fault."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) or str(error) == OUT_OF_MEMORY:
                raise
            traceback.print_exc()
            self.fault = f"{type(error).__name__}: {error}"


class _Outcome(NamedTuple):
    timings: dict[str, timer.Timing]
    errors: Tensor | None  # ours, the worse of those before and after the timing
    allowed: Tensor  # those of eager PyTorch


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
    field = [_Contender(name) for name in (job.ours, *job.peers) if contenders.can_run(name, case)]
    for one in field:
        if one.name not in (*contenders.COMPILED, "torch"):
            _compile_kernels(one, case, batch, place)
    stock = turns.with_room(lambda: make_model(case, place), contextlib.nullcontext())
    for one in _sound(field):
        with one.on_its_own():
            _prepare(one, case, stock, batch)
    outcome = turns.with_room(lambda: _measure(field, case, stock, batch, place, method))
    return [record for peer in field[1:] for record in _records(job, field[0], peer, outcome, device)]


def _sound(field: list[_Contender]) -> list[_Contender]:
    return [one for one in field if one.fault is None]


def _compile_kernels(one: _Contender, case: ModelCase, batch: Batch, place: torch.device) -> None:
    """They compile in mid-step, with its activations held. A shallow model holds few, so many can compile at once."""

    def first_step() -> None:
        shallow = make_model(case.shallow(), place)
        start = turns.clock()
        try:
            with one.on_its_own():
                _finish(contenders.step_of(one.name, case.shallow(), shallow, batch))
        finally:
            one.compiling_s = (one.compiling_s or 0) + turns.clock() - start

    turns.with_room(first_step, then=turns.seat)


def _prepare(one: _Contender, case: ModelCase, stock: Any, batch: Batch) -> None:
    """Makes its step, and compiles that if it is to be compiled."""
    from torch._dynamo.utils import counters

    is_captured = case.job == "decode"  # and so it runs as it is made
    turn = turns.seat() if is_captured else contextlib.nullcontext()
    one.step = turns.with_room(lambda: contenders.step_of(one.name, case, stock, batch), turn)
    if one.name in contenders.COMPILED:
        before = counters["graph_break"].total()
        for _ in range(2 if case.generates else 1):  # a second `generate` compiles again
            turns.with_room(lambda: _finish(one.step), turns.share_between_compiles(1 / 2 if case.trains else 1 / 4))
        one.graph_breaks = counters["graph_break"].total() - before


def _measure(
    field: list[_Contender], case: ModelCase, stock: Any, batch: Batch, place: torch.device, method: timer.Method
) -> _Outcome:
    """All that needs the whole GPU. The first of the field is ours."""
    gc.collect()
    for one in _sound(field) if case.job != "decode" else ():
        with one.on_its_own():
            if one.compiling_s is not None and one.first_step_s is None:
                one.first_step_s = round(one.compiling_s + _seconds(one.step), 1)
            torch.cuda.reset_peak_memory_stats()
            one.step_s = _seconds(one.step)
            one.peak_bytes = torch.cuda.max_memory_allocated()  # with the weights, so before float32's are made
    # Recomputing each layer gives eager PyTorch's own result in less memory.
    eager = next((one.step for one in _sound(field) if one.name == "torch"), None)
    results = (eager or contenders.step_of("recomputing", case, stock, batch))()
    truth = steps.in_float32(case, batch, place)
    allowed = steps.errors(case, batch, results, truth)
    del results

    def check() -> Tensor | None:
        return None if field[0].fault else steps.errors(case, batch, field[0].step(), truth)

    first = check()
    timings = _time(case, _sound(field), place, method)
    last = check()
    return _Outcome(timings, None if first is None or last is None else torch.maximum(first, last), allowed)


def _records(job: ModelJob, ours: _Contender, peer: _Contender, outcome: _Outcome, device: Device) -> list[Record]:
    records = [job.record(one.name, peer.name) for one in (ours, peer)]
    if outcome.errors is None:
        records[0].passed = False
    else:
        _judge(records[0], outcome.errors, outcome.allowed)
    for record, one in zip(records, (ours, peer), strict=True):
        record.note = one.fault or record.note
        if not one.fault and record.passed is not False:
            add_timing(record, outcome.timings[one.name], None, device, outcome.timings.get(peer.name))
            record.peak_bytes = one.peak_bytes
            record.first_step_s = one.first_step_s
            record.graph_breaks = one.graph_breaks
    return records


def _seconds(step: Step) -> float:
    start = turns.clock()
    _finish(step)
    return turns.clock() - start


def _finish(step: Step) -> None:
    step()
    torch.cuda.synchronize()


def _time(case: ModelCase, field: list[_Contender], place: torch.device, method: timer.Method) -> dict[str, Any]:
    """By the wall clock, so that the host's share counts. A decoding step is a CUDA graph, and has none."""
    if case.job == "decode":
        with turns.alone():
            return timer.time_on_gpu({one.name: one.step for one in field}, place, method)
    finished = {one.name: functools.partial(_finish, one.step) for one in field}
    slowest = max((one.step_s for one in field), default=_TURN_SECONDS)
    turn = min(max(math.ceil(_TURN_SECONDS / slowest), _FEWEST_STEPS), _MOST_STEPS)
    if not method.runs and not method.budget:  # every step has run by now
        method = method._replace(runs=2 * turn, warmup=method.warmup or 0)
    torch.cuda.empty_cache()
    retries = _allocator_retries()
    with turns.alone():
        timings = timer.time_on_host(finished, method, calls=1, turn=turn)
    if _allocator_retries() > retries + 1:  # one may fall in the steps that warm up
        raise torch.OutOfMemoryError("CUDA ran out of memory in a timed step, and had to empty PyTorch's cache")
    return timings


def _allocator_retries() -> int:
    return torch.cuda.memory_stats()["num_alloc_retries"]


def _judge(record: Record, errors: Tensor, peers: Tensor) -> None:
    """Each tensor may be twice as far from float32's as that of the model in eager PyTorch."""
    shares = (errors / (2 * peers + _ROUNDING)).nan_to_num(nan=1e9, posinf=1e9)
    record.error = round(shares.max().item(), 3)
    record.passed = record.error <= 1
    if not record.passed:
        record.note = f"is off by {record.error} times what is allowed, in result {shares.argmax()} of {len(shares)}"
