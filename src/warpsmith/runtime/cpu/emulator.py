"""Runs a CUDA C++ kernel on CPU tensors. `include/emulator.h` says how, and docs/emulator.md what it finds."""

import ctypes
import functools
import re
import threading
from collections.abc import Sequence
from ctypes import POINTER, c_char, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

import numpy as np

from warpsmith.runtime import cache
from warpsmith.runtime.arguments import Int, Pointer, Scalar
from warpsmith.runtime.cpu import toolchain, traffic
from warpsmith.runtime.cuda.program import CudaProgram
from warpsmith.runtime.memory import span
from warpsmith.runtime.program import KernelFault, Launch

_GLOBAL, _CONSTANT_GLOBAL, _SHARED, _UNTRACED = range(4)
_STATIC_SHARED_BYTES = 48 * 1024
_GAP = 2**20  # bytes around each buffer, so that an overrun cannot land in the next


class _Region(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("start", c_uint64), ("size", c_uint64), ("space", c_int))


class _Tally(ctypes.Structure):
    _fields_ = (("position", c_uint64), ("kind", c_int), ("counts", c_uint64 * 3))


class _Job(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("cluster", c_int),
        ("arguments", POINTER(c_void_p)),
        ("regions", POINTER(_Region)),
        ("region_count", c_int),
        ("counting", c_int),
        ("fault", c_char * 512),
        ("positions", c_uint64 * 3),
        ("tallies", POINTER(_Tally)),
        ("tally_count", c_int),
    )


class _Module:
    """A kernel, built and loaded. Its shared memory is static, so it runs one launch at a time."""

    def __init__(self, program: CudaProgram) -> None:
        self.path = cache.as_file(toolchain.build(program.text, program.path, program.entry), "kernel.so")
        self.lock = threading.Lock()
        self.run = ctypes.CDLL(str(self.path)).emulator_run
        self.run.restype = ctypes.c_bool

        symbols = {symbol.name: symbol for symbol in toolchain.symbols(self.path)}
        self.base = (ctypes.cast(self.run, c_void_p).value or 0) - symbols["emulator_run"].offset
        self.dynamic_shared = self.base + symbols["emulator_dynamic_shared"].offset
        self.variables = [
            _Region(name.rpartition("::")[2].encode(), self.base + offset, size, _space(offset))
            for name, offset, size, writable in symbols.values()
            if writable and not name.startswith(("emulator", "completed."))
        ]
        if (static := sum(one.size for one in self.variables if one.space == _SHARED)) > _STATIC_SHARED_BYTES:
            raise KernelFault(f"has {static} bytes of static shared memory, and the limit is {_STATIC_SHARED_BYTES}")
        # Constants have no symbols, and lie with the code before the first variable.
        constants = min(symbol.offset for symbol in symbols.values() if symbol.writable)
        self.variables.append(_Region(b"", self.base, constants, _UNTRACED))

    def lines(self, positions: Sequence[int]) -> list[str]:
        found = toolchain.source_lines(self.path, {one - self.base for one in positions if one})
        return [found[one - self.base] if one else "" for one in positions]


def _space(offset: int) -> int:
    return _SHARED if offset % toolchain.SHARED_ALIGNMENT == 0 else _UNTRACED


_load = functools.cache(_Module)


def emulate(program: CudaProgram, launch: Launch, values: Sequence[Any]) -> None:
    """Raises KernelFault, with the file and line, at the first thing that the kernel does wrong."""
    if not program.cluster:
        raise NotImplementedError("the emulator takes only clusters along x, of a size that the file defines")
    if launch.grid[0] % program.cluster:
        raise KernelFault(
            f"has a grid of {launch.grid[0]} blocks, which is no multiple of its cluster's {program.cluster}"
        )
    module = _load(program)
    memory = _IsolatedMemory()
    cells: list[Any] = []
    for parameter, argument in zip(program.parameters, launch.arguments, strict=True):
        if isinstance(argument, Pointer):
            cells.append(c_uint64(memory.add(parameter.name, span(values[argument.slot]), parameter.read_only)))
        elif isinstance(argument, Scalar):
            cells.append(ctypes.c_float(1 if argument.slot is None else values[argument.slot]))
        elif isinstance(argument, Int):
            cells.append((ctypes.c_int64 if argument.wide else c_int)(argument.value))
        else:
            raise NotImplementedError(f"{parameter.name} is a tensor map, and the emulator has no TMA")

    dynamic = _Region(b"dynamic shared memory", module.dynamic_shared, launch.shared_bytes, _SHARED)
    regions = [dynamic, *memory.regions, *module.variables]
    arguments = (c_void_p * len(cells))(*map(ctypes.addressof, cells))
    job = _Job(launch.grid, launch.block, program.cluster, arguments, (_Region * len(regions))(*regions), len(regions))
    job.counting = traffic.is_wanted()
    with module.lock:
        if not module.run(ctypes.byref(job)):
            raise MemoryError(f"there is no memory for the stacks of {launch.block} threads")
        tallies = [_Tally.from_buffer_copy(one) for one in job.tallies[: job.tally_count]]
    if job.fault:
        lines = module.lines(job.positions)
        fault = re.sub(r"\{([012])\}", lambda found: lines[int(found[1])], job.fault.decode(errors="replace"))
        raise KernelFault(f"faulted at {fault}")
    memory.write_back()
    if traffic.is_wanted():
        found = zip(module.lines([one.position for one in tallies]), tallies, strict=True)
        traffic.report([traffic.Traffic(line, traffic.KINDS[one.kind], *one.counts) for line, one in found])


class _IsolatedMemory:
    """Copies of the kernel's tensors, far from one another and aligned as a GPU's allocations are."""

    def __init__(self) -> None:
        self.regions: list[_Region] = []
        self._blocks: list[np.ndarray] = []
        self._originals: list[range] = []

    def add(self, name: str, original: range, read_only: bool) -> int:
        self._blocks.append(block := np.empty(len(original) + 2 * _GAP, dtype=np.uint8))
        start = (block.ctypes.data + _GAP) // 256 * 256 + original.start % 64  # PyTorch aligns to 64 on a CPU
        ctypes.memmove(start, original.start, len(original))
        self.regions.append(_Region(name.encode(), start, len(original), _CONSTANT_GLOBAL if read_only else _GLOBAL))
        self._originals.append(original)
        return start

    def write_back(self) -> None:
        for region, original in zip(self.regions, self._originals, strict=True):
            if region.space == _GLOBAL:
                ctypes.memmove(original.start, region.start, len(original))
