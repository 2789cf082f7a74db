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
        low, median, high = (
            statistics.quantiles(samples, method="inclusive") if samples[1:] else [samples[0]] * 3
        )
        return cls(median, (high - low) / 2 / median if median else 0.0, len(samples))


def time_on_gpu(
    contenders: Mapping[Name, Work], place: torch.device, warmup: int = WARMUP, runs: int = RUNS
) -> dict[Name, Timing]:
    """The GPU's time for each contender from a cold L2, with no host time in it."""
    with torch.cuda.device(place):
        ballast = torch.zeros(device_at(torch.cuda.current_device()).l2_bytes, device=place)  # 4 x L2
        host_seconds = {name: _warm_up(work, warmup) for name, work in contenders.items()}
        samples: dict[Name, list[float]] = {name: [] for name in contenders}
        for name, count in _turns(list(contenders), runs):
            events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
            # The GPU spins while the host queues the whole turn, so it never waits for a launch.
            head_start = count * (_HOST_SECONDS_A_RUN + min(2 * host_seconds[name], 0.01))
            torch.cuda._sleep(int(head_start * _CYCLES_A_SECOND))
            for start, stop in events:
                ballast.sum()  # a read: a write would leave dirty lines for the timed kernel to evict
                start.record()
                contenders[name]()
                stop.record()
            torch.cuda.synchronize()
            samples[name] += [start.elapsed_time(stop) / 1e3 for start, stop in events]
    return {name: Timing.of(times) for name, times in samples.items()}


def time_on_host(
    contenders: Mapping[Name, Work], warmup: int = WARMUP, runs: int = RUNS, calls: int = _CALLS_A_RUN
) -> dict[Name, Timing]:
    """The host's time for one call, which for work on a GPU is the time to queue it."""
    for work in contenders.values():
        _warm_up(work, warmup)
    samples: dict[Name, list[float]] = {name: [] for name in contenders}
    for name, count in _turns(list(contenders), runs):
        samples[name] += [_host_seconds(contenders[name], calls) for _ in range(count)]
    return {name: Timing.of(times) for name, times in samples.items()}


def time_first_calls(contenders: Mapping[Name, Sequence[Work]]) -> dict[Name, Timing]:
    """The host's time for calls that are each made once, so that no cache of shapes can help."""
    queues = {name: iter(calls) for name, calls in contenders.items()}
    samples: dict[Name, list[float]] = {name: [] for name in contenders}
    for name, count in _turns(list(contenders), min(map(len, contenders.values())), _CALLS_A_RUN):
        samples[name] += [_host_seconds(next(queues[name]), 1, idle=i == 0) for i in range(count)]
    return {name: Timing.of(times) for name, times in samples.items()}


def _turns(names: list[Name], runs: int, length: int = _RUNS_A_TURN) -> Iterator[tuple[Name, int]]:
    """Rounds in alternate order, since a large GEMM is limited by power and who runs second runs hotter."""
    for done in range(0, runs, length):
        for name in names[:: -1 if done // length % 2 else 1]:
            yield name, min(length, runs - done)


def _warm_up(work: Work, count: int) -> float:
    """Returns the host's time for a warm call. The first call, which may compile, is not among `count`."""
    work()
    return min([_host_seconds(work, 1) for _ in range(count)], default=1e-3)


def _host_seconds(work: Work, calls: int, idle: bool = True) -> float:
    if idle and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls
