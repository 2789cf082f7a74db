"""Turns the `kernel[grid](...)` calls of a user's Triton code into Launches, to interpret or compile with no GPU.

It also takes the choice of a config from `triton.autotune`, so that each can be checked.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from triton.backends.nvidia.compiler import CUDAOptions
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction, KernelParam, TensorWrapper

from warpsmith.runtime.arguments import ALIGNMENT, Const, Int, Pointer, Scalar
from warpsmith.runtime.program import Launch
from warpsmith.runtime.triton.compiler import TRUTHS, TYPES, language_lock
from warpsmith.runtime.triton.program import TritonProgram

Handler = Callable[[Launch, Sequence[Any]], None]

_OPTIONS = {field.name for field in dataclasses.fields(CUDAOptions)}
_DTYPES = {triton_type: dtype for dtype, triton_type in TYPES.items()}

_state = threading.local()


class _Compiled:
    """Stands for the compiled kernel that a launch returns."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NotImplementedError(f"it asks a compiled Triton kernel for its `{name}`, which needs a GPU")


@contextlib.contextmanager
def intercepted(handle: Handler) -> Iterator[None]:
    """In this block, each launch goes to `handle`, or to the handler of an enclosing block."""

    def run(function: Any, *args: Any, grid: Any, warmup: bool, **named: Any) -> _Compiled:
        if warmup:
            raise NotImplementedError("it asks Triton for a compiled kernel, by `warmup`, which needs a GPU")
        given = {name: value for name, value in named.items() if name in function.arg_names}
        if unknown := [name for name in named if name not in given and name not in _OPTIONS]:
            raise TypeError(f"{unknown[0]} is neither a parameter of {function.__name__} nor an option of Triton")
        bound = function.signature.bind(*args, **given)
        bound.apply_defaults()
        values: list[Any] = []
        arguments = tuple(_argument(bound.arguments[one.name], one, values) for one in function.params)
        sizes = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)
        program = TritonProgram(function, named.get("num_warps", 4), named.get("num_stages", 3))
        handle(Launch(program, (sizes[0], sizes[1], sizes[2]), arguments), values)
        return _Compiled()

    if getattr(_state, "active", False):
        yield
        return
    with language_lock:
        original, JITFunction.run, _state.active = JITFunction.run, run, True
        try:
            yield
        finally:
            JITFunction.run, _state.active = original, False


@contextlib.contextmanager
def pinned(index: int | None) -> Iterator[list[int]]:
    """In this block each autotuned kernel runs its config of this number, and times nothing. With None, it chooses.

    Number 0 is the first that fits the GPU. Gives a list of how many configs each had. An enclosing block has the say.
    """
    counts: list[int] = []
    original = Autotuner.run

    def run(tuner: Any, *args: Any, **named: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        every, configs = tuner.configs, tuner.prune_configs(named) if tuner.configs[1:] else tuner.configs
        counts.append(len(configs))
        if index is None:
            return original(tuner, *args, **named)
        try:
            for config in [configs[index % len(configs)]] if index else configs:
                tuner.configs = [config]
                try:
                    return original(tuner, *args, **named)
                except OutOfResources as error:  # the tuner passes over such a config too
                    if index:
                        raise NotImplementedError(f"a config needs more {error.name} than this GPU has") from None
                    if config is configs[-1]:
                        raise
        finally:
            tuner.configs = every

    if getattr(_state, "is_pinned", False):
        yield counts
        return
    Autotuner.run, _state.is_pinned = run, True
    try:
        yield counts
    finally:
        Autotuner.run, _state.is_pinned = original, False


def _argument(value: Any, parameter: KernelParam, values: list[Any]) -> Any:
    """Appends to `values` what is passed at run time. Triton specialises on what is 1, or a multiple of 16."""
    if parameter.is_constexpr:
        return Const(value)
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [_argument(member, parameter, values) for member in value])
    if type(value).__name__ == "TensorDescriptor":
        raise NotImplementedError("it passes a TensorDescriptor, which needs a GPU")
    if isinstance(value, TensorWrapper):  # from `triton.reinterpret`
        values.append(value.base)
        return Pointer(len(values) - 1, _DTYPES.get(value.dtype, value.dtype), value.data_ptr() % ALIGNMENT == 0)
    if isinstance(value, torch.Tensor):
        values.append(value)
        dtype = TRUTHS if value.dtype == torch.bool else value.dtype
        return Pointer(len(values) - 1, dtype, value.data_ptr() % ALIGNMENT == 0)
    if isinstance(value, float):
        values.append(value)
        return Scalar(len(values) - 1)
    if type(value) is int and (value != 1 or parameter.do_not_specialize or parameter.annotation_type):
        return Int(value, 1 if value % 16 else 16, wide=parameter.annotation_type in ("i64", "u64"))
    return Const(value)
