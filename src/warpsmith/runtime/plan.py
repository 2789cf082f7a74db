"""A Plan is compiled code with its launches laid out. Calling one only fills in addresses and scalars."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from warpsmith.runtime import ahead
from warpsmith.runtime.arguments import split, with_slots
from warpsmith.runtime.binary import Binary
from warpsmith.runtime.device import Device
from warpsmith.runtime.program import Launch, Runner, check_fit


class Plan:
    """A kernel adds launches and scratch buffers; `load` then turns them into something to call.

    A plan holds only the sizes of its buffers. Each call allocates its own on its own stream, so
    threads, streams and CUDA graphs can share the plan.
    """

    def __init__(self, device: Device, operands: int) -> None:
        self.device = device
        self.operands = operands
        self.launches: list[Launch] = []
        self.scratch: list[int] = []
        self.copies: list[str] = []  # each operand that it copies, in words for `explain`

    def allocate(self, size: int) -> int:
        """The slot of a new buffer of `size` bytes."""
        self.scratch.append(size)
        return self.operands + len(self.scratch) - 1

    def include(self, other: "Plan", operands: Sequence[int | None]) -> None:
        """Adds the launches of `other`, given the slot here of each of its operands. A scalar with none is 1."""
        slots = [*operands, *map(self.allocate, other.scratch)]
        self.launches += [step._replace(arguments=with_slots(step.arguments, slots)) for step in other.launches]
        self.copies += other.copies

    def binaries(self) -> list[Binary]:
        """Compiles every launch, which needs no GPU."""
        return [step.program.compile(split(step.arguments, []), self.device) for step in self.launches]

    def compiled(self) -> list[tuple[Launch | None, Binary]]:
        """Each binary with its launch, if that is ours. Raises ValueError if one does not fit the device."""
        steps = list(itertools.zip_longest(self.launches, self.binaries()))
        for launch, binary in steps:
            check_fit(launch, binary, self.device)
        return steps

    def load(self) -> Runner:
        if self.device.emulated:
            return self._emulate
        from warpsmith.runtime.launch.launcher import make_runner  # late, since it needs cuda-bindings

        ahead.start(self.launches, self.device)
        return make_runner(self.launches, self.scratch, self.device)

    def _emulate(self, operands: Sequence[Any]) -> None:
        values = [*operands, *(torch.empty(size, dtype=torch.uint8, device="cpu") for size in self.scratch)]
        for step in self.launches:
            step.program.emulate(step, values, self.device)


class LibraryPlan(Plan):
    """A peer's plan, which calls another library and compiles nothing of ours."""

    def __init__(self, device: Device, runner: Runner) -> None:
        super().__init__(device, 0)
        self._runner = runner

    def load(self) -> Runner:
        return self._runner
