"""Compiles many kernels at once, on every core, into the disk cache."""

import contextlib
import dataclasses
import os
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from warpsmith.lab.worker import Worker, WorkerLostError
from warpsmith.runtime.binary import CompileError
from warpsmith.runtime.device import NOWHERE, Device
from warpsmith.runtime.spec import Spec

_MOST_WORKERS = 16  # each holds its own PyTorch

Build = tuple[Spec[Any], Any, str | None]  # a spec, a case and a kernel


def compile_call(spec: Spec[Any], case: Any, kernel: str | None, device: Device) -> None:
    """Raises what keeps the call from running on `device`."""
    route = spec.route(spec.make(case, NOWHERE).using(kernel), device)
    if route.choice is not None:
        route.choice.plan(route.problem, device).compiled()


def _attempt(*build: Any) -> Exception | None:
    try:
        compile_call(*build)
    except (CompileError, NotImplementedError, ValueError) as error:
        return error
    return None


class Compilers:
    """Processes, since Triton's compiler holds Python's lock. They never open the GPU."""

    def __init__(self, device: Device) -> None:
        self._device = dataclasses.replace(device, place=NOWHERE)
        cores = len(os.sched_getaffinity(0))
        self._workers = [Worker({"CUDA_VISIBLE_DEVICES": ""}) for _ in range(min(cores, _MOST_WORKERS))]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(len(self._workers))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with ThreadPoolExecutor(len(self._workers)) as pool:
            list(pool.map(Worker.stop, self._workers))

    def compile(self, builds: Sequence[Build]) -> Iterator[Exception | None]:
        """Starts them all, and gives for each in turn what went wrong, or None."""
        return self._threads.map(self._one, builds)

    def _one(self, build: Build) -> Exception | None:
        with contextlib.ExitStack() as undo:
            undo.callback(self._idle.put, worker := self._idle.get())
            try:
                return worker.call(_attempt, *build, self._device)
            except (WorkerLostError, ValueError) as error:
                return error
