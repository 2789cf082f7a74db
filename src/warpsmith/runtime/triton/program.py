"""A Triton or Gluon kernel as a Program. Its compiler and its emulators are imported when they are first needed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from warpsmith.runtime.arguments import Signature
from warpsmith.runtime.binary import Binary
from warpsmith.runtime.device import Device
from warpsmith.runtime.program import Launch


class TritonProgram(NamedTuple):
    """A Triton or Gluon kernel with its compiler options."""

    function: Any
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # a thread's limit at launch

    @property
    def hidden_pointers(self) -> int:
        return 2  # scratch for the kernel and for Triton's profiler

    def compile(self, signature: Signature, device: Device) -> Binary:
        from warpsmith.runtime.triton.compiler import compile_triton

        options = {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}
        return compile_triton(self.function, signature, options, device)

    def emulate(self, launch: Launch, values: Sequence[Any], device: Device) -> None:
        from warpsmith.runtime.emulator.interpreter import interpret
        from warpsmith.runtime.emulator.launch import Role, emulate

        if device.interpreted:
            interpret(self.function, launch.grid, launch.arguments, values)
        else:
            emulate(launch, values, device, [Role(name) for name in self.function.arg_names])
