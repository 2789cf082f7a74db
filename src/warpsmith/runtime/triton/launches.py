"""Turns the `kernel[grid](...)` calls of a user's Triton code into Launches, to interpret or compile with no GPU.

It also takes the choice of a config from `triton.autotune`, so that each can be checked.
"""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction, KernelParam, TensorWrapper

from warpsmith.runtime.arguments import ALIGNMENT, Const, Int, Pointer, Scalar
from warpsmith.runtime.binary import CompileError
from warpsmith.runtime.program import Launch
from warpsmith.runtime.remarks import remark
from warpsmith.runtime.triton.compiler import TRUTHS, TYPES, language_lock
from warpsmith.runtime.triton.program import TritonProgram

Handler = Callable[[Launch, Sequence[Any]], None]

_OPTIONS = {field.name for field in dataclasses.fields(CUDAOptions)}
_DTYPES = {triton_type: dtype for dtype, triton_type in TYPES.items()}

_state = threading.local()
_rehearsed: weakref.WeakKeyDictionary[Any, set[tuple[Any, ...]]] = weakref.WeakKeyDictionary()  # the keys of each tuner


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
def pinned(index: int | None, rehearses: bool = False) -> Iterator[list[int]]:
    """In this block each autotuned kernel runs its config of this number, and times nothing. With None, it chooses.

    Number 0 is the first that fits the GPU. Gives a list of how many configs each had. An enclosing block has the say.
    With `rehearses`, a kernel is launched once more wherever a GPU would tune it.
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
                    if rehearses and every[1:]:
                        return _after_rehearsal(original, tuner, args, named)
                    return original(tuner, *args, **named)
                except Exception as error:
                    misfit = _misfit(error)
                    if misfit and index:
                        raise NotImplementedError(f"a config {misfit}") from None
                    if not misfit or config is configs[-1]:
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


def _misfit(error: Exception) -> str | None:
    """Why the tuner passes over a config that raises this, if it does."""
    if isinstance(error, OutOfResources):
        return f"needs more {error.name} than this GPU has"
    cause = error.__cause__ if isinstance(error, CompileError) else error
    return "fails a static_assert" if isinstance(cause, CompileTimeAssertionFailure) else None


def _after_rehearsal(run: Callable[..., Any], tuner: Any, args: Sequence[Any], named: dict[str, Any]) -> Any:
    """For each new key, tuning launches the kernel on the caller's own tensors, and undoes only what it is told to."""
    (config,) = tuner.configs
    given = {**tuner.nargs, **named, **config.all_kwargs()}
    tensors = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
    key = (*(repr(given.get(name)) for name in tuner.keys if name not in tensors), *(x.dtype for x in tensors.values()))
    if key in _rehearsed.setdefault(tuner, set()):
        return run(tuner, *args, **named)

    def contents() -> dict[str, torch.Tensor]:
        return {
            name: x.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
            for name, x in tensors.items()
        }

    before = contents()
    tuner.pre_hook(given)
    run(tuner, *args, **named)
    tuner.post_hook(given, exception=None)
    tuner.pre_hook(given, reset_only=True)
    _rehearsed[tuner].add(key)
    between = contents()
    result = run(tuner, *args, **named)
    for name, after in contents().items():
        if not torch.equal(before[name], between[name]) and not torch.equal(between[name], after):
            remark(
                f"updates {name} in {tuner.base_fn.__name__}, which autotuning launches many times: "
                "name that in `reset_to_zero` or `restore_value`"
            )
    return result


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
