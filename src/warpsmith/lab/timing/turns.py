"""How jobs that run side by side share one GPU.

A job holds a `share` of the GPU while it runs anything large, which bounds the memory in use, and none while it only
compiles. Work that compiles in mid-step takes a `seat`. A job is timed `alone`, with every other job's process stopped.
In a job that runs by itself these do nothing.
"""

import collections
import contextlib
import gc
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from warpsmith.lab import worker
from warpsmith.lab.worker import Worker

T = TypeVar("T")
Turn = contextlib.AbstractContextManager[None]

_SEATS = 8
_MORE_ROOM = 1.25  # times the memory that was too little: with less, another try would likely waste the GPU's time

_share = [0.0]  # in a worker: the part of the GPU that its job holds


@contextlib.contextmanager
def share(part: float) -> Iterator[None]:
    """Waits until this part of the GPU is free, and holds it."""
    _hold(part)
    try:
        yield
    finally:
        _hold(0)


@contextlib.contextmanager
def seat() -> Iterator[None]:
    """For a small step that compiles as it goes, which may take minutes. Only a few run at once, to bound their memory.

    It is no share, since every job behind one that waits for the whole GPU would then wait for that compile.
    """
    worker.ask_parent(("sit", True))
    try:
        yield
    finally:
        _release_memory()
        worker.ask_parent(("sit", False))


@contextlib.contextmanager
def share_between_compiles(part: float) -> Iterator[None]:
    """For the first call of a compiled function: it takes its share each time that Dynamo is done with a frame.

    The backward pass is compiled with the forward pass, so that no activations are held meanwhile.
    """
    from torch._dynamo.callback import CallbackArgs, CallbackTrigger, callback_handler
    from torch._functorch import config

    def on_start(event: CallbackArgs) -> None:
        if event.callback_trigger == CallbackTrigger.DYNAMO:
            _hold(0)

    def on_end(event: CallbackArgs) -> None:
        if event.callback_trigger == CallbackTrigger.DYNAMO:
            _hold(part)

    callback_handler.register_start_callback(on_start)
    callback_handler.register_end_callback(on_end)
    try:
        with config.patch(force_non_lazy_backward_lowering=True):
            yield
    finally:
        callback_handler.remove_start_callback(on_start)
        callback_handler.remove_end_callback(on_end)
        _hold(0)


def with_room(work: Callable[[], T], first: Turn | None = None, then: Callable[[], Turn] = lambda: share(1)) -> T:
    """Does the work in the turn `first`, if one is given. If memory runs out there, and in `then`, it waits for more.

    The other jobs keep their weights on the GPU until they end. Starting this one anew would lose what it has compiled.
    """
    if not worker.has_listener():
        with first or contextlib.nullcontext():
            return work()
    if first is not None:
        with _unless_out_of_memory(), first:
            return work()
        _release_memory()  # only now that the error is gone, whose traceback held the tensors
    too_little, is_last = 0, False
    while True:
        with then(), _unless_out_of_memory():
            room = _room()
            if room >= too_little * _MORE_ROOM or (is_last and room > too_little):
                too_little = room
                return work()
        if is_last:
            raise ValueError(worker.OUT_OF_MEMORY)
        is_last = not worker.ask_parent(("outlast", None))


@contextlib.contextmanager
def _unless_out_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not worker.is_out_of_memory(error):
            raise


def _room() -> int:
    """The bytes that are free on the GPU."""
    return torch.cuda.mem_get_info()[0]


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """It waits for the whole GPU. The other jobs stand still, so that they take neither that nor the host's cores."""
    before = _hold(1)
    worker.ask_parent(("pause", True))
    try:
        yield
    finally:
        worker.ask_parent(("pause", False))
        _hold(before)


def clock() -> float:
    """Seconds, without those in which another job was timed."""
    return worker.ask_parent(("clock", None)) or time.monotonic()


def _release_memory() -> None:
    if worker.has_listener() and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def _hold(part: float) -> float:
    """Changes this job's share, and returns the one before. While it waits, the others may use what it has cached."""
    before = _share[0]
    if part != before:
        if before:
            _release_memory()
        worker.ask_parent(("hold", part))
        _share[0] = part
    return before


class Rota:
    """The parent's side. Shares are given in the order in which they were asked for."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers
        self._changed = threading.Condition()
        self._held: dict[Worker, float] = {}
        self._waiting: collections.deque[Worker] = collections.deque()
        self._seated: set[Worker] = set()
        self._running: set[Worker] = set()
        self._crowded: set[Worker] = set()  # they wait for another job to end
        self._timed: Worker | None = None
        self._paused_at = 0.0
        self._paused_seconds = 0.0

    def answer(self, asker: Worker, question: tuple[str, Any]) -> float | None:
        kind, value = question
        with self._changed:
            if kind == "hold":
                self._hold(asker, value)
            elif kind == "pause":
                self._pause(asker, value)
            elif kind == "sit":
                self._sit(asker, value)
            elif kind == "outlast":
                return self._outlast(asker)
            else:
                self._changed.wait_for(lambda: self._timed in (None, asker))
                return time.monotonic() - self._paused_seconds
        return None

    def leave(self, asker: Worker) -> None:
        """Takes back what it held, however its job ended."""
        with self._changed:
            if self._timed is asker:
                self._pause(asker, False)
            self._sit(asker, False)
            self._running.discard(asker)
            self._crowded.clear()
            self._hold(asker, 0)

    def start(self, worker: Worker) -> None:
        """Starts its process, but not while a job is timed."""
        with self._changed:
            self._changed.wait_for(lambda: self._timed is None)
            self._running.add(worker)
            worker.start()

    def _sit(self, asker: Worker, sits: bool) -> None:
        self._seated.discard(asker)
        self._changed.notify_all()
        if sits:
            self._changed.wait_for(lambda: len(self._seated) < _SEATS)
            self._seated.add(asker)

    def _outlast(self, asker: Worker) -> bool:
        """Waits until another job ends. False if none would, since all the others wait for the same."""
        if self._running - self._crowded <= {asker}:
            return False
        self._crowded.add(asker)
        self._changed.wait_for(lambda: asker not in self._crowded)
        return True

    def _hold(self, asker: Worker, part: float) -> None:
        self._held.pop(asker, None)
        self._changed.notify_all()
        if part:
            self._waiting.append(asker)
            self._changed.wait_for(lambda: self._waiting[0] is asker and sum(self._held.values()) + part <= 1)
            self._held[self._waiting.popleft()] = part
            self._changed.notify_all()

    def _pause(self, asker: Worker, pauses: bool) -> None:
        for other in self._workers:
            if other is not asker:
                other.pause(pauses)
        if pauses:
            self._paused_at = time.monotonic()
        else:
            self._paused_seconds += time.monotonic() - self._paused_at
        self._timed = asker if pauses else None
        self._changed.notify_all()
