"""Runs a user's Python with no GPU: its Triton kernels are interpreted, and its CUDA extensions are emulated."""

import contextlib
import ctypes
import functools
import operator
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from warpsmith.runtime.arguments import Const, Pointer, split
from warpsmith.runtime.binary import Binary, CompileError
from warpsmith.runtime.cuda.geometry import MOST_BLOCKS, MOST_THREADS
from warpsmith.runtime.device import SMALL_H100, Device, package_refusal
from warpsmith.runtime.emulator import hosted
from warpsmith.runtime.memory import span
from warpsmith.runtime.program import KernelFault, Launch, shared_bytes
from warpsmith.runtime.remarks import remark
from warpsmith.runtime.user import extension, pretence

_NOT_INTERPRETED = re.compile(r"libdevice|inline_asm|extra\.cuda")
_RACE_WITHIN_A_BLOCK = re.compile(r"races on global memory: .*, which thread \([\d, ]+\) (reads|writes) at")

# The bytes at each end of a storage that the judge added to it, and that no kernel may touch.
guard_bytes: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

_recording: ContextVar[list[Launch | Binary] | None] = ContextVar("recording", default=None)
_compiled: dict[Any, Binary | CompileError] = {}
_beyond_the_interpreter: set[Any] = set()


@contextlib.contextmanager
def recording() -> Iterator[list[Launch | Binary]]:
    """In this block nothing is launched. Gives a list of the Triton launches, and the kernels of extensions."""
    found: list[Launch | Binary] = []
    token = _recording.set(found)
    try:
        yield found
    finally:
        _recording.reset(token)


@contextlib.contextmanager
def emulated(path: Path, device: Device) -> Iterator[extension.Use]:
    """For the code of the file at `path`. It counts the launches of both kinds."""
    recorded = _recording.get()
    use = extension.Use(skips_launches=recorded is not None)
    if package_refusal():
        yield use
        return
    from torch.utils import cpp_extension
    from triton import testing
    from triton.runtime import driver

    from warpsmith.runtime.triton import launches

    addressed: list[torch.Tensor] = []  # a kernel may find these in a table of pointers

    def handle(launch: Launch, values: Sequence[Any]) -> None:
        use.launches += 1
        if any(pretence.is_on_host(x) for x in values if isinstance(x, torch.Tensor)):
            raise KernelFault("gave a Triton kernel a tensor that is on the CPU, which a GPU cannot reach")
        if recorded is None:
            with use.noting():
                _run_triton(launch, [*values, *addressed], device)
        else:
            recorded.append(launch)

    def on_address(tensor: torch.Tensor) -> None:
        addressed.append(tensor)
        if hosted.is_loaded():
            hosted.share(tensor)

    on_move = functools.partial(remark, "copies a tensor to the CPU, so some of its work may be done there")
    builders = {name: functools.partial(_build, getattr(extension, name), path) for name in ("load_inline", "load")}
    with contextlib.ExitStack() as stack:
        stack.callback(extension.use.reset, extension.use.set(use))
        stack.enter_context(pretence.pretended_gpu(device.place, on_address, on_move))
        stack.enter_context(pretence.shown(cpp_extension, builders))
        stack.enter_context(pretence.shown(driver, {"active": pretence.TRITON_DRIVER}))
        stack.enter_context(pretence.shown(testing, {"perf_report": _without_benchmark}))
        stack.enter_context(launches.intercepted(handle))
        stack.enter_context(launches.pinned(0))
        yield use
    use.raise_finding()
    if recorded is not None:
        recorded += use.binaries


def _without_benchmark(benchmarks: Any) -> Callable[[Any], SimpleNamespace]:
    """As `triton.testing.perf_report`. Triton's tutorials, and the files made from them, run theirs on loading."""

    def run(*_: Any, **__: Any) -> None:
        remark("has a benchmark of its own, which was not run")

    return lambda function: SimpleNamespace(fn=function, benchmarks=benchmarks, run=run)


def _build(builder: Callable[..., Any], path: Path, /, *args: Any, **options: Any) -> Any:
    with extension.use.get().noting():
        return builder(path, *args, **options)


def _run_triton(launch: Launch, values: Sequence[Any], device: Device) -> None:
    function = launch.program.function  # type: ignore[attr-defined]
    _check_launch(function, launch)
    if not (device.interpreted and _interpreted(function, launch, values)):
        _emulate(function, launch, values, SMALL_H100 if device.interpreted else device)


def _reach(tensor: torch.Tensor) -> range:
    """A kernel is given only an address, so through a view it may use the whole storage."""
    if not tensor.numel():
        return span(tensor)
    storage = tensor.untyped_storage()
    guard = guard_bytes.get(storage, 0)
    return range(storage.data_ptr() + guard, storage.data_ptr() + storage.nbytes() - guard)


def _saved(values: Sequence[Any]) -> Callable[[], None]:
    """Returns a function that puts the tensors back as they are now."""
    spans = {_reach(x) for x in values if isinstance(x, torch.Tensor)}
    before = {memory: ctypes.string_at(memory.start, len(memory)) for memory in spans}

    def restore() -> None:
        for memory, content in before.items():
            ctypes.memmove(memory.start, content, len(content))

    return restore


def _emulate(function: Any, launch: Launch, values: Sequence[Any], device: Device) -> None:
    """Where a tile has fewer elements than there are threads, several load each element and one of them stores it.

    In place, that looks like a race although the spare loads go unused. With one warp, fewer threads are spare.
    """
    from warpsmith.runtime.emulator.launch import Role, emulate

    restore = _saved(values)
    try:
        emulate(launch, values, device, [Role(name) for name in function.arg_names], _reach)
    except KernelFault as fault:
        if not _RACE_WITHIN_A_BLOCK.search(str(fault)):
            raise
        program: Any = launch.program
        if program.warps == 1 or function.is_gluon():  # whose layouts fix the count of warps
            raise NotImplementedError(
                "it cannot be judged without a GPU, since a harmless update in place, of a tile with fewer elements "
                f"than threads, looks like a race to the emulator. It {fault}"
            ) from None
        restore()
        remark("was emulated with one warp, since an update in place by more warps can look like a race")
        _emulate(function, launch._replace(program=program._replace(warps=1)), values, device)


def _interpreted(function: Any, launch: Launch, values: Sequence[Any]) -> bool:
    """False, with the tensors as they were, if the interpreter cannot run this code that the compiler took."""
    from warpsmith.runtime.emulator.interpreter import interpret

    if function in _beyond_the_interpreter or not _is_interpretable(function):
        return False
    restore = _saved(values)
    try:
        interpret(function, launch.grid, launch.arguments, values, is_users=True, reach=_reach)
    except IndexError as error:
        raise KernelFault(f"faulted in {function.__name__}: {error}") from None
    except (KernelFault, AssertionError):
        raise
    except Exception:
        _beyond_the_interpreter.add(function)
        restore()
        return False
    return True


def _check_launch(function: Any, launch: Launch) -> None:
    """The interpreter takes code and launches that a GPU rejects, so each config is also compiled once."""
    from triton.runtime.errors import OutOfResources

    key = (launch.program, _config(function, launch))
    if key not in _compiled:
        try:
            _compiled[key] = launch.program.compile(split(launch.arguments, []), SMALL_H100)
        except CompileError as error:  # only the first has its cause, which tells the tuner of a static_assert
            _compiled[key] = error
    binary = _compiled[key]
    if isinstance(binary, CompileError):
        raise binary
    if shared_bytes(launch, binary) > SMALL_H100.shared_bytes:
        raise OutOfResources(shared_bytes(launch, binary), SMALL_H100.shared_bytes, "shared memory")
    if binary.threads > MOST_THREADS:
        raise OutOfResources(binary.threads, MOST_THREADS, "threads")
    if any(operator.index(size) > most for size, most in zip(launch.grid, MOST_BLOCKS, strict=True)):
        raise KernelFault(f"launched {function.__name__} on a grid of {launch.grid}, and CUDA allows {MOST_BLOCKS}")


@functools.cache
def _is_interpretable(function: Any) -> bool:
    """The interpreter lacks libdevice and inline PTX, which may also be imported by name, or lie in a helper."""
    from triton.runtime.jit import JITFunction

    names = function.fn.__code__.co_names
    used = [function.fn.__globals__.get(name) for name in names]
    used += [vars(one).get(name) for one in used if isinstance(one, ModuleType) for name in names]
    if _NOT_INTERPRETED.search(function.src):
        return False
    if any(_NOT_INTERPRETED.search(one.__module__) for one in used if isinstance(one, FunctionType)):
        return False
    return all(_is_interpretable(one) for one in used if isinstance(one, JITFunction) and one is not function)


def _config(function: Any, launch: Launch) -> str:
    named = zip(function.params, launch.arguments, strict=True)
    constants = [one.value for parameter, one in named if parameter.is_constexpr and isinstance(one, Const)]
    return repr([constants, [one.dtype for one in launch.arguments if isinstance(one, Pointer)]])
