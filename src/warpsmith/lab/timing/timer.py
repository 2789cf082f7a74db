"""The timer. docs/benchmarks.md gives the method and the reasons for it."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from warpsmith.runtime.device import device_at

Name = TypeVar("Name")
Work = Callable[[], Any]

WARMUP = 3
RUNS = 36
BUDGET_SECONDS = 0.5  # a contender that would take longer gets fewer runs
_FEWEST_RUNS, _MOST_RUNS = 3, 10_000

_RUNS_A_TURN = 6
_CALLS_A_RUN = 100  # for host time; too few to fill the driver's queue
_CYCLES_A_SECOND = 2e9
_HOST_SECONDS_A_RUN = 1.5e-4  # to flush L2 and record two events


class Timing(NamedTuple):
    seconds: float  # the median
    noise: float  # half the interquartile range, as a share of the median
    runs: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples, method="inclusive") if samples[1:] else [samples[0]] * 3
        return cls(median, (high - low) / 2 / median if median else 0.0, len(samples))


class Method(NamedTuple):
    warmup: int | None = None  # by default WARMUP, or fewer for a slow contender
    runs: int | None = None  # by default as many as fit in the budget
    budget: float | None = None  # seconds for each contender. By default BUDGET_SECONDS, and at most RUNS runs
    warm_cache: bool = False  # L2 is left as the last run left it

    def runs_of(self, seconds: float) -> int:
        affordable = int((self.budget or BUDGET_SECONDS) / max(seconds + _HOST_SECONDS_A_RUN, 1e-9))
        return self.runs or max(_FEWEST_RUNS, min(_MOST_RUNS if self.budget else RUNS, affordable))


USUAL = Method()


class _Trial(NamedTuple):
    """The seconds of one warm call: to queue it, and until it is done."""

    host: float
    whole: float


def time_on_gpu(contenders: Mapping[Name, Work], place: torch.device, method: Method = USUAL) -> dict[Name, Timing]:
    """The GPU's time for each contender from a cold L2, with no host time in it."""
    with torch.cuda.device(place):
        ballast = torch.zeros(device_at(torch.cuda.current_device()).l2_bytes, device=place)  # 4 x L2
        trials = {name: _warm_up(work, method) for name, work in contenders.items()}
        samples: dict[Name, list[float]] = {name: [] for name in contenders}
        for name, count in _turns({name: method.runs_of(one.whole) for name, one in trials.items()}):
            events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
            # The GPU spins while the host queues the whole turn, so it never waits for a launch.
            head_start = count * (_HOST_SECONDS_A_RUN + min(2 * trials[name].host, 0.01))
            torch.cuda._sleep(int(head_start * _CYCLES_A_SECOND))
            for start, stop in events:
                if not method.warm_cache:
                    ballast.sum()  # a read: a write would leave dirty lines for the timed kernel to evict
                start.record()
                contenders[name]()
                stop.record()
            torch.cuda.synchronize()
            samples[name] += [start.elapsed_time(stop) / 1e3 for start, stop in events]
    return {name: Timing.of(times) for name, times in samples.items()}


def time_on_host(
    contenders: Mapping[Name, Work], method: Method = USUAL, calls: int = _CALLS_A_RUN, turn: int = _RUNS_A_TURN
) -> dict[Name, Timing]:
    """The host's time for one call, which for work on a GPU is the time to queue it."""
    trials = {name: _warm_up(work, method) for name, work in contenders.items()}
    samples: dict[Name, list[float]] = {name: [] for name in contenders}
    for name, count in _turns({name: method.runs_of(calls * one.host) for name, one in trials.items()}, turn):
        samples[name] += [_host_seconds(contenders[name], calls) for _ in range(count)]
    return {name: Timing.of(times) for name, times in samples.items()}


def time_first_calls(contenders: Mapping[Name, Sequence[Work]]) -> dict[Name, Timing]:
    """The host's time for calls that are each made once, so that no cache of shapes can help."""
    queues = {name: iter(calls) for name, calls in contenders.items()}
    samples: dict[Name, list[float]] = {name: [] for name in contenders}
    for name, count in _turns({name: len(calls) for name, calls in contenders.items()}, _CALLS_A_RUN):
        samples[name] += [_host_seconds(next(queues[name]), 1, idle=i == 0) for i in range(count)]
    return {name: Timing.of(times) for name, times in samples.items()}


def _turns(runs: Mapping[Name, int], length: int = _RUNS_A_TURN) -> Iterator[tuple[Name, int]]:
    """Rounds in alternate order, since a large GEMM is limited by power and who runs second runs hotter."""
    for done in range(0, max(runs.values(), default=0), length):
        for name in list(runs)[:: -1 if done // length % 2 else 1]:
            if runs[name] > done:
                yield name, min(length, runs[name] - done)


def _warm_up(work: Work, method: Method) -> _Trial:
    """The first call, which may compile, is not counted."""
    work()
    trials = []
    for _ in range(WARMUP if method.warmup is None else method.warmup):
        _synchronize()
        start = time.perf_counter()
        host = _host_seconds(work, 1, idle=False)
        _synchronize()
        trials.append(_Trial(host, time.perf_counter() - start))
        if method.warmup is None and trials[-1].whole * RUNS > BUDGET_SECONDS:
            break
    return min(trials, default=_Trial(1e-3, 1e-3))


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _host_seconds(work: Work, calls: int, idle: bool = True) -> float:
    if idle:
        _synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls
