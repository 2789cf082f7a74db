"""Where a call may run: on a GPU, in the emulator, or in PyTorch with a warning."""

import contextlib
import itertools
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from warpsmith.runtime.device import CPU, EMULATED_GPUS, Device, gpu_refusal, host
from warpsmith.runtime.torch_state import PLAIN_TYPES, is_transforming, is_unknown_subclass, run_while_tracing


class FallbackWarning(UserWarning):
    """A valid call went to PyTorch because no Warpsmith kernel takes it, or to a slower kernel because one failed."""


class _Mode(threading.local):
    def __init__(self) -> None:
        self.emulating = False
        self.strict = False  # no call may go to PyTorch
        self.rehearsing: Device | None = None  # calls on meta tensors only start to compile their kernels for it


mode = _Mode()
_warned: set[str] = set()


@contextlib.contextmanager
def emulate(gpu: str | None = None) -> Iterator[None]:
    """In this block and this thread, CPU tensors go through the GPU kernels' own source.

    It is for testing and learning, and thousands of times slower than a GPU. A call that no kernel
    takes raises NotImplementedError here, where it would otherwise go to PyTorch.

    Args:
        gpu: An architecture, such as "sm_90". Calls then take the kernels that such a GPU would be given, and their
            PTX runs in the [emulator](emulator.md), with its checks. By default Triton kernels are interpreted,
            which needs no compile.
    """
    if gpu is not None and gpu not in EMULATED_GPUS:
        raise ValueError(f"gpu must be None or one of {', '.join(EMULATED_GPUS)}, not {gpu!r}")
    with emulating(EMULATED_GPUS[gpu] if gpu else CPU):
        yield


@contextlib.contextmanager
def emulating(device: Device) -> Iterator[None]:
    before = mode.emulating, host.device
    mode.emulating, host.device = True, device
    try:
        with strict():
            yield
    finally:
        mode.emulating, host.device = before


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """For tests and benchmarks, which must never take PyTorch's work for ours."""
    before, mode.strict = mode.strict, True
    try:
        yield
    finally:
        mode.strict = before


@run_while_tracing
def _refusal_of_gpu(index: int) -> str | None:
    return gpu_refusal(index)


def operand_refusal(operands: Sequence[torch.Tensor | None]) -> str | None:
    """Why no kernel of any op can take these tensors, or None. The first one decides the device."""
    first: Any = operands[0]
    place = first.device
    for tensor in operands:
        if tensor is None:
            continue
        if tensor.layout != torch.strided or tensor.is_nested:
            return "the kernels take dense tensors, not sparse or nested ones"
        if type(tensor) not in PLAIN_TYPES and is_unknown_subclass(tensor):
            return f"the kernels do not know the tensor subclass {type(tensor).__name__}"
        if tensor.device != place:
            return "its tensors are on different devices"
    if not (first.is_cuda or first.is_cpu):
        return f"the kernels do not run on {place.type} tensors"
    if is_transforming():
        return "the kernels do not run under torch.func transforms or forward-mode differentiation"
    return _refusal_of_gpu(place.index) if first.is_cuda else None


@run_while_tracing
def announce_fallback(op: str, reason: str, forbidden: bool) -> None:
    """Warns, once for each reason, that a call goes to PyTorch; or raises if it must not."""
    if forbidden:
        raise NotImplementedError(f"no {op} kernel takes this call: {reason}")
    warn_once(f"warpsmith.{op} runs PyTorch's op instead: {reason}")


def warn_once(message: str) -> None:
    """It blames the first caller outside this package."""
    if message not in _warned:
        package = str(Path(__file__).parents[1])
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        ours = sum(1 for _ in itertools.takewhile(lambda file: file.startswith(package), files))
        warnings.warn(message, FallbackWarning, stacklevel=ours + 1)
        _warned.add(message)
