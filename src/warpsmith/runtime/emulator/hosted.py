"""Runs a kernel's host code in this process, on CPU tensors. It is linked to our CUDA runtime library, in `cudart/`."""

import contextlib
import ctypes
import functools
import re
import subprocess
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from ctypes import c_bool, c_char_p, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import torch

from warpsmith.runtime import cache
from warpsmith.runtime.binary import CompileError
from warpsmith.runtime.cuda import nvcc
from warpsmith.runtime.device import Device
from warpsmith.runtime.emulator import programs, toolchain, traffic
from warpsmith.runtime.memory import span
from warpsmith.runtime.program import KernelFault

_lock = threading.RLock()  # the library has one device
_lent: set[int] = set()


def refusal(device: Device) -> str | None:
    return nvcc.refusal(device) or toolchain.refusal()


def build(text: str, path: Path, flags: Sequence[str], device: Device, beside: str = "") -> nvcc.Built:
    """As `nvcc.build`, but for the emulator. Raises NotImplementedError if the code needs what that lacks."""
    if reason := refusal(device):
        raise NotImplementedError(reason)
    own = [flag for flag in flags if not re.fullmatch(r"-l(cuda|cudart|cublas|cublasLt)", flag)]
    try:
        return nvcc.build(text, path, [f"-I{programs.INCLUDE}", *own], device, beside, _runtime_file())
    except CompileError as error:
        programs.check_cublas(str(error))
        if header := re.search(r"error: (cu(?:dnn|rand|fft|sparse|solver)\w*\.h): No such file", str(error)):
            raise NotImplementedError(f"the emulator lacks the library of {header[1]}") from None
        raise


def library_file(content: bytes, name: str) -> Path:
    """Load it within a `session`, since loading hands over its PTX."""
    path = cache.as_file(content, name)
    undefined = subprocess.run(["nm", "-Du", path], capture_output=True, text=True, errors="replace").stdout
    if missing := re.findall(r" U (_*cu(?:da|blas|dnn|rand|[A-Z])\w+)$", undefined, re.MULTILINE):
        raise NotImplementedError(f"the emulator's CUDA runtime lacks {', '.join(missing)}")
    return path


@contextlib.contextmanager
def session(device: Device, skips_launches: bool = False) -> Iterator[list[programs.Launched]]:
    """Raises what went wrong in the host code that this block runs, or in its kernels. Gives its launches."""
    launches: list[programs.Launched] = []
    runtime = _runtime()
    facts = (device.arch, device.sms, device.shared_bytes, device.l2_bytes)
    with _lock:
        runtime.hosted_begin(device.name.encode(), *facts, c_bool(traffic.is_wanted()), c_bool(skips_launches))
        try:
            yield launches
        finally:  # a fault comes before any error that it led to
            is_missing = c_bool()
            if fault := runtime.hosted_fault(ctypes.byref(is_missing)):
                words = fault.decode(errors="replace")
                raise NotImplementedError(words) if is_missing else KernelFault(_as_deed(words)) from None
            if refused := runtime.hosted_refusal():
                raise KernelFault(f"failed: {refused.decode(errors='replace')}") from None
        outcome = programs.read_report(0, runtime.hosted_report().decode(errors="replace"))
    launches += outcome.launches
    traffic.report(outcome.counts)


def _as_deed(words: str) -> str:
    kernel, faulted, rest = words.partition(" faulted at ")
    return f"faulted in {kernel}, at {rest}" if faulted else f"failed: {words}"


def call(function: Any, arguments: Any) -> bytes | None:
    """Of a C function from `void**` to text. Host code that follows a pointer from `hidden` is stopped."""
    return _runtime().hosted_call(ctypes.cast(function, c_void_p), arguments)


@contextlib.contextmanager
def hidden(tensors: Mapping[str, torch.Tensor]) -> Iterator[dict[str, int]]:
    """Gives the device's address of each tensor. Those that overlap make one array, so that races show."""
    groups: list[tuple[range, list[str]]] = []
    for name, tensor in sorted(tensors.items(), key=lambda named: named[1].data_ptr()):
        used = span(tensor)
        if groups and used.start < groups[-1][0].stop:
            whole, names = groups.pop()
            groups.append((range(whole.start, max(whole.stop, used.stop)), [*names, name]))
        else:
            groups.append((used, [name]))
    addresses: dict[str, int] = {}
    with contextlib.ExitStack() as undo:
        for whole, names in groups:
            address = _runtime().hosted_lend(names[0].encode(), whole.start, len(whole), True)
            undo.callback(_runtime().hosted_take_back, address)
            addresses |= {name: address + tensors[name].data_ptr() - whole.start for name in names}
        yield addresses


def share(tensor: torch.Tensor) -> None:
    """For as long as its memory lives, kernels reach it at the address that the host has."""
    storage = tensor.untyped_storage()
    if storage.nbytes() and (address := storage.data_ptr()) not in _lent:
        _runtime().hosted_lend(f"a tensor of shape {list(tensor.shape)}".encode(), address, storage.nbytes(), False)
        _lent.add(address)
        weakref.finalize(storage, _take_back, address).atexit = False


def is_loaded() -> bool:
    return _runtime.cache_info().currsize > 0


def _take_back(address: int) -> None:
    _lent.discard(address)
    _runtime().hosted_take_back(address)


@functools.cache
def _runtime_file() -> Path:
    return cache.as_file(programs.runtime_library(), toolchain.LIBRARY_NAME)


@functools.cache
def _runtime() -> ctypes.CDLL:
    runtime = ctypes.CDLL(str(_runtime_file()))
    runtime.hosted_lend.argtypes, runtime.hosted_lend.restype = (c_char_p, c_void_p, c_uint64, c_bool), c_uint64
    runtime.hosted_take_back.argtypes = (c_uint64,)
    for function in (runtime.hosted_call, runtime.hosted_report, runtime.hosted_fault, runtime.hosted_refusal):
        function.restype = c_char_p
    return runtime
