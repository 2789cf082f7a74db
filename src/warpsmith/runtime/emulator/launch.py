"""Runs the PTX of a launch on CPU tensors. `machine/machine.h` says how, and docs/emulator.md what it finds."""

import ctypes
import functools
import itertools
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from ctypes import POINTER, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

from warpsmith.runtime import cache
from warpsmith.runtime.arguments import (
    Leaf,
    Pointer,
    Signature,
    TensorMap,
    Tiled,
    field_offsets,
    parameter_codes,
    split,
)
from warpsmith.runtime.binary import Binary
from warpsmith.runtime.device import Device
from warpsmith.runtime.emulator import toolchain, traffic
from warpsmith.runtime.memory import span
from warpsmith.runtime.program import KernelFault, Launch, Program, check_fit

_FAULTED, _LACKING = 1, 2
_SPACING = 2**40  # between the addresses that a kernel is given, so that an overrun cannot land in another tensor

# The TensorMap of machine/launch.h.
_TENSOR_MAP = struct.Struct("<Q5Q5I5II3B")
_TENSOR_MAP_MAGIC, _TF32 = 0x50414D54, 11
_ELEMENTS = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9, torch.int32: 3, torch.int64: 5}

_Report = ctypes.CFUNCTYPE(None, c_char_p, c_int, POINTER(c_uint64))


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("address", c_uint64),
        ("size", c_uint64),
        ("bytes", c_void_p),
        ("is_read_only", c_int),
    )


class _Job(ctypes.Structure):
    _fields_ = (
        ("kernel", c_char_p),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("cluster", c_uint32 * 3),
        ("dynamic_shared_bytes", c_uint32),
        ("sms", c_uint32),
        ("arguments", POINTER(c_void_p)),
        ("argument_count", c_uint32),
        ("buffers", POINTER(_Buffer)),
        ("buffer_count", c_uint32),
        ("report", _Report),
        ("is_cancelled", c_int),
    )


class Role(NamedTuple):
    """What a kernel's source says of a parameter."""

    name: str
    read_only: bool = False


@functools.cache
def _machine() -> ctypes.CDLL:
    machine = ctypes.CDLL(str(cache.as_file(toolchain.library(), "machine.so")))
    machine.emulator_message.restype = c_char_p
    return machine


def _check(status: int) -> None:
    if status:
        message = _machine().emulator_message().decode(errors="replace")
        raise NotImplementedError(message) if status == _LACKING else KernelFault(f"faulted at {message}")


class _Module:
    """A program, compiled and read. It keeps its `__device__` variables, and so runs one launch at a time."""

    def __init__(self, program: Program, signature: Signature, device: Device) -> None:
        self.binary = program.compile(signature, device)
        self.lock = threading.Lock()
        self.handle = c_void_p()
        _check(_machine().emulator_load(_fenced(program, self.binary.ptx).encode(), ctypes.byref(self.handle)))
        weakref.finalize(self, _machine().emulator_unload, self.handle).atexit = False


def _fenced(program: Program, ptx: str) -> str:
    """Triton 3.6 puts no proxy fence between cp.async and wgmma, and a kernel's author has no way to add one."""
    function = getattr(program, "function", None)  # which only a Triton or Gluon program has
    if function is None or function.is_gluon() or not sys.modules["triton"].__version__.startswith("3.6."):
        return ptx
    return ptx.replace("wgmma.fence", "fence.proxy.async;\nwgmma.fence")


_load = functools.lru_cache(maxsize=256)(_Module)


def emulate(
    launch: Launch,
    values: Sequence[Any],
    device: Device,
    roles: Sequence[Role],
    reach: Callable[[torch.Tensor], range] = span,
) -> None:
    """Raises KernelFault, with the file and line, at the first thing that the kernel does wrong.

    `roles` has one for each of the launch's arguments. `reach` gives the addresses that it may use through a tensor.
    """
    leaves: list[Leaf] = []
    signature = split(launch.arguments, leaves)
    module = _load(launch.program, signature, device)
    binary = module.binary
    check_fit(launch, binary, device)

    memory = _Memory(launch, values, roles, reach)
    codes = parameter_codes(signature) + ["Q"] * launch.program.hidden_pointers
    fields = itertools.chain(_fields(leaves, values, memory, binary), [0] * launch.program.hidden_pointers)
    cells = [ctypes.create_string_buffer(_packed(code, fields)) for code in codes]
    counted: list[traffic.Traffic] = []

    def report(line: bytes, kind: int, tally: Any) -> None:
        counted.append(traffic.Traffic.from_tally(line.decode(errors="replace"), kind, tally[: traffic.TALLY_NUMBERS]))

    job = _Job(
        binary.name.encode(),
        launch.grid,
        launch.block or (binary.threads, 1, 1),
        launch.cluster or (0, 0, 0),
        launch.shared_bytes + binary.shared_bytes,
        device.sms,
        (c_void_p * len(cells))(*map(ctypes.addressof, cells)),
        len(cells),
        (_Buffer * len(memory.buffers))(*memory.buffers),
        len(memory.buffers),
        _Report(report) if traffic.is_wanted() else _Report(),
    )
    _run(module, job)
    traffic.report(counted)


def _run(module: _Module, job: _Job) -> None:
    """On another thread, since Python handles Ctrl-C only while this one is outside the machine."""
    with module.lock, ThreadPoolExecutor(1) as pool:
        try:
            running = pool.submit(lambda: _check(_machine().emulator_run(module.handle, ctypes.byref(job))))
            while not running.done():  # a signal that another thread receives does not end a wait
                wait([running], timeout=0.1)
        finally:
            job.is_cancelled = True
    running.result()


def _packed(code: str, fields: Iterator[Any]) -> bytes:
    """One parameter, from as many of the fields as it holds."""
    return struct.pack(f"<{code}", *itertools.islice(fields, len(field_offsets(code))))


class _Memory:
    """The addresses at which a kernel finds its tensors. Those that overlap make one array, so that races show."""

    def __init__(
        self, launch: Launch, values: Sequence[Any], roles: Sequence[Role], reach: Callable[[torch.Tensor], range]
    ) -> None:
        uses = []
        for argument, role in zip(launch.arguments, roles, strict=True):
            leaves: list[Leaf] = []
            split((argument,), leaves)
            uses += [(leaf.slot, role) for leaf in leaves if isinstance(leaf, Pointer | Tiled | TensorMap)]

        self.buffers: list[_Buffer] = []
        self.addresses: dict[int, int] = {}
        end = 0
        for slot, role in sorted(uses, key=lambda use: reach(values[use[0]]).start):
            used = reach(values[slot])
            if used.start >= end:
                start = used.start
                address = (len(self.buffers) + 1) * _SPACING + start % 64  # PyTorch aligns to 64 on a CPU
                self.buffers.append(_Buffer(role.name.encode(), address, 0, start, True))
            end = max(end, used.stop)
            self.buffers[-1].size = end - start
            self.buffers[-1].is_read_only &= role.read_only
            self.addresses[slot] = address + values[slot].data_ptr() - start


def _fields(leaves: list[Leaf], values: Sequence[Any], memory: _Memory, binary: Binary) -> Iterator[Any]:
    """The value of each parameter of the entry point."""
    boxes = iter(binary.boxes)
    for leaf in leaves:
        if isinstance(leaf, (int, bytes)):
            yield leaf
        elif isinstance(leaf, Pointer):
            yield memory.addresses[leaf.slot]
        elif isinstance(leaf, Tiled):
            yield _tensor_map(leaf, memory.addresses[leaf.slot], *next(boxes))
            yield from (*leaf.shape, *leaf.strides)
        elif isinstance(leaf, TensorMap):
            yield _tensor_map(leaf, memory.addresses[leaf.slot], leaf.box, leaf.swizzle)
        else:  # a float that is too large for 32 bits becomes infinite, as it does on its way to a GPU
            yield 1 if leaf.slot is None else ctypes.c_float(values[leaf.slot]).value


def _tensor_map(tensor: Tiled | TensorMap, address: int, box: Sequence[int], swizzle: int) -> bytes:
    size = tensor.dtype.itemsize
    strides = [stride * size for stride in tensor.strides[:-1]]
    if any(value % 16 for value in (address, *strides)) or 0 in tensor.shape or max(box) > 256:
        raise KernelFault(f"cannot use TMA on {tensor} at {address:#x}, and a GPU's driver would refuse it too")

    def innermost_first(sides: Sequence[int]) -> list[int]:
        return [*sides[::-1], *[0] * (5 - len(sides))]

    element = _TF32 if tensor.round_to_tf32 else _ELEMENTS.get(tensor.dtype, 0)
    sides = [side for one in ([*strides, size], tensor.shape, box) for side in innermost_first(one)]
    return _TENSOR_MAP.pack(address, *sides, _TENSOR_MAP_MAGIC, len(box), element, swizzle)
