"""Turns the `kernel[grid](...)` calls of a user's Triton code into Launches, to interpret or compile with no GPU.

It also takes the choice of a config from `triton.autotune`, so that each can be checked.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from warpsmith.runtime.arguments import ALIGNMENT, Const, Int, Pointer, Scalar
from warpsmith.runtime.program import Launch
from warpsmith.runtime.triton.compiler import language_lock
from warpsmith.runtime.triton.program import TritonProgram

Handler = Callable[[Launch, Sequence[Any]], None]

_state = threading.local()


@contextlib.contextmanager
def intercepted(handle: Handler) -> Iterator[None]:
    """In this block, each launch goes to `handle`, or to the handler of an enclosing block."""

    def run(function: Any, *args: Any, grid: Any, warmup: bool, **named: Any) -> None:
        if warmup:
            raise NotImplementedError("it asks Triton for a compiled kernel, by `warmup`, which needs a GPU")
        given = {name: value for name, value in named.items() if name in function.arg_names}
        bound = function.signature.bind(*args, **given)
        bound.apply_defaults()
        values = list(bound.arguments.values())
        arguments = tuple(_argument(i, value, function.params[i].is_constexpr) for i, value in enumerate(values))
        sizes = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)
        program = TritonProgram(function, named.get("num_warps", 4), named.get("num_stages", 3))
        handle(Launch(program, (sizes[0], sizes[1], sizes[2]), arguments), values)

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

    Gives a list of how many configs each had. An enclosing block has the say.
    """
    counts: list[int] = []
    original = Autotuner.run

    def run(tuner: Any, *args: Any, **named: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        every, configs = tuner.configs, tuner.prune_configs(named) if tuner.configs[1:] else tuner.configs
        counts.append(len(configs))
        if index is None:
            return original(tuner, *args, **named)
        tuner.configs = [configs[index % len(configs)]]
        try:
            return original(tuner, *args, **named)
        except OutOfResources as error:  # the tuner passes over such a config too
            raise NotImplementedError(f"a config needs more {error.name} than this GPU has") from None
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


def _argument(slot: int, value: Any, is_constant: bool) -> Any:
    """Triton specialises on what is 1, and on what is a multiple of 16."""
    if isinstance(value, torch.Tensor):
        return Pointer(slot, value.dtype, value.data_ptr() % ALIGNMENT == 0)
    if type(value).__name__ == "TensorDescriptor":
        raise NotImplementedError("it passes a TensorDescriptor, which needs a GPU")
    if isinstance(value, float) and not is_constant:
        return Scalar(slot)
    if type(value) is int and value != 1 and not is_constant:
        return Int(value, 1 if value % 16 else 16)
    return Const(value)
