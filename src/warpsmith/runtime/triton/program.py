"""A Triton or Gluon kernel as a Program. Its compiler and its emulators are imported when they are first needed."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from warpsmith.runtime.arguments import Signature, split
from warpsmith.runtime.binary import Binary, CompileError
from warpsmith.runtime.device import Device
from warpsmith.runtime.program import Launch

_Job = tuple["TritonProgram", Signature, Device]

_met: set[_Job] = set()
_compiled_ahead: dict[_Job, Binary] = {}  # until `compile` is asked for it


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

        if binary := _compiled_ahead.pop((self, signature, device), None):
            return binary
        options = {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}
        return compile_triton(self.function, signature, options, device)

    def emulate(self, launch: Launch, values: Sequence[Any], device: Device) -> None:
        from warpsmith.runtime.emulator.interpreter import interpret
        from warpsmith.runtime.emulator.launch import Role, emulate

        if device.interpreted:
            interpret(self.function, launch.grid, launch.arguments, values)
        else:
            emulate(launch, values, device, [Role(name) for name in self.function.arg_names])


def compile_side_by_side(launches: Sequence[Launch], device: Device) -> None:
    """Compiles those of a plan's Triton kernels that are new to this process, each on a thread of its own."""
    jobs = {(one.program, split(one.arguments, []), device) for one in launches if type(one.program) is TritonProgram}
    fresh = jobs - _met
    _met.update(fresh)
    if len(fresh) < 2:
        return
    from warpsmith.runtime.triton.compiler import language_lock

    if not language_lock._is_owned():  # type: ignore[attr-defined]  # else the others would wait for this thread
        with ThreadPoolExecutor(len(fresh)) as pool:
            list(pool.map(_compile_ahead, fresh))


def _compile_ahead(job: _Job) -> None:
    program, signature, device = job
    with contextlib.suppress(CompileError):  # which is remembered, and raised again when the kernel is loaded
        _compiled_ahead[job] = program.compile(signature, device)
