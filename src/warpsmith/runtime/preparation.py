"""What happens to a public function's arguments before a plan sees them: casts, copies and views.

Each goes through `derive`, which logs it. From that log `explain` lists the copies, and a shortcut learns the steps
that it must repeat on the next call's arguments. A derivative's steps are logged in the same way.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from warpsmith.runtime.torch_state import PLAIN_TYPES, has_autocast_rule, is_intercepted, is_view, version


class Step(NamedTuple):
    source: Any  # an array; or where the step is an op, a tuple of its tensors
    result: Any
    function: Callable[[Any], Any]
    copy: str | None  # why it copies, or None for a view


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.log: list[Step] | None = None
        self.region: Callable[[], Any] = lambda: None  # see `_casts_of_region`


_thread = _PerThread()
_epoch = object()  # see `expire_casts`. Autograd has threads of its own, so all threads share it.


def derive(source: Any, function: Callable[[Any], Tensor], copy: str | None = None) -> Tensor:
    """`function(source)`, which may depend on the sizes of the call's tensors but not on their values.

    `copy` says why the function copies, if it may.
    """
    result = function(source)
    if result is not source:
        log_step(source, result, function, copy)
    return result


def log_step(source: Any, result: Any, function: Callable[[Any], Any], copy: str | None = None) -> None:
    if not is_dynamo_compiling() and _thread.log is not None:
        _thread.log.append(Step(source, result, function, copy))


@contextlib.contextmanager
def logged() -> Iterator[list[Step]]:
    before, _thread.log = _thread.log, []
    try:
        yield _thread.log
    finally:
        _thread.log = before


def trace_back(tensor: Any, log: Sequence[Step]) -> tuple[Any, list[Step]]:
    """What a tensor was derived from, and the steps from there in order."""
    steps: list[Step] = []
    for step in reversed(log):
        if step.result is tensor:
            steps.insert(0, step)
            tensor = step.source
    return tensor, steps


def copies_in(log: Sequence[Step], arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """In words, by the names of the function's arguments."""
    copies = []
    for step in log:
        if step.copy and not _shares_memory(step.source, step.result):
            origin, _ = trace_back(step.source, log)
            name = next((name for name, given in arguments.items() if _holds(given, origin)), "an operand")
            copies.append(f"{name}, {step.copy}")
    return tuple(copies)


def _holds(argument: Any, array: Any) -> bool:
    """A quantized or sparse operand holds its buffers."""
    return argument is array or (isinstance(argument, torch.nn.Module) and any(x is array for x in argument.buffers()))


def _shares_memory(source: Any, result: Tensor) -> bool:
    if isinstance(source, Tensor):
        return source.untyped_storage() is result.untyped_storage()
    return source.ctypes.data == result.data_ptr()  # a NumPy array


def contiguous(x: Tensor, why: str) -> Tensor:
    return derive(x, Tensor.contiguous, why)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast makes of a matrix product's operands on this tensor's device, or None if it is off there."""
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def autocast(operands: Sequence[Any]) -> Sequence[Any]:
    """The operands as autocast hands them to a matrix product. The first one decides the device."""
    dtype = autocast_dtype(operands[0])
    if dtype is None:
        return operands
    cast = functools.partial(_cast, dtype=dtype)
    return [derive(x, cast, f"to {dtype} for autocast") if _is_eligible(x) else x for x in operands]


def autocast_result(x: Tensor, name: str) -> torch.dtype | None:
    """float32 if autocast is on and has PyTorch's op of this name give that."""
    applies = autocast_dtype(x) is not None and x.dtype in (torch.float16, torch.bfloat16)
    return torch.float32 if applies and has_autocast_rule("cuda" if x.is_cuda else "cpu", name) else None


def _is_eligible(x: Tensor | None) -> bool:
    return x is not None and x.is_floating_point() and x.dtype != torch.float64


def is_autocast(step: Step) -> bool:
    return getattr(step.function, "func", None) is _cast


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    def cast(x: Tensor) -> Tensor:
        return x.to(dtype=dtype)  # by position, PyTorch would first try it as a device, which is slow

    return cast(x) if is_intercepted() else cast_once(x, dtype, cast)


def cast_once(x: Tensor, dtype: torch.dtype, cast: Callable[[Tensor], Tensor]) -> Tensor:
    """`cast(x)`. As in PyTorch, a float32 weight is cast once in each autocast region, however often it is used."""
    if not _is_cacheable(x):
        return cast(x)
    casts = _casts_of_region(x)
    key = (id(x), dtype)
    stamp = _stamp(x)
    entry = casts.get(key)
    if entry is None or entry[0] != stamp or (torch.is_grad_enabled() and not entry[1].requires_grad):
        entry = casts[key] = (stamp, cast(x), x)  # x stays alive, so its id is not given to another
    return entry[1]


def cast_together(xs: Sequence[Tensor], dtype: torch.dtype, cast: Callable[[Sequence[Tensor]], Any]) -> Any:
    """`cast(xs)`, filed as `cast_once` would file each; or None if this region has already cast one of them."""
    weights = [(place, x, (id(x), dtype), _stamp(x)) for place, x in enumerate(xs) if _is_cacheable(x)]
    casts = _casts_of_region(xs[0]) if weights else {}
    if casts and any(key in casts and casts[key][0] == stamp for _, _, key, stamp in weights):
        return None
    results = cast(xs)
    for place, x, key, stamp in weights:
        casts[key] = (stamp, results[place], x)
    return results


def _stamp(x: Tensor) -> tuple[Any, ...]:
    return version(x), x.data_ptr(), _epoch


def expire_casts() -> None:
    """For a backward pass. An optimizer's step may follow, and a fused one changes weights but not their versions."""
    global _epoch
    if not is_dynamo_compiling():
        _epoch = object()


def _is_cacheable(x: Tensor) -> bool:
    if not (type(x) in PLAIN_TYPES and x.dtype == torch.float32 and x.requires_grad and x.is_leaf):
        return False
    if x.layout != torch.strided or is_view(x) or x.is_inference() or torch.is_inference_mode_enabled():
        return False
    # A CUDA graph must hold its own cast: it outlives the region, and is replayed after the weight has changed.
    return torch.is_autocast_cache_enabled() and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _casts_of_region(x: Tensor) -> dict[Any, Any]:
    """A dict that lives exactly as long as the entries of PyTorch's own cache of casts, which Python cannot reach.

    It hangs on an empty weight that PyTorch has cast. Only the graph of that cached cast keeps the weight alive.
    """
    anchor = _thread.region()
    if anchor is None:
        dtype = autocast_dtype(x) if x.is_cuda or x.is_cpu else None  # so that PyTorch casts only the anchor
        wide, narrow = _empty_matrices(x.device, dtype or torch.float32)
        anchor = wide.detach().requires_grad_()
        anchor.casts = {}  # type: ignore[attr-defined]
        _thread.region = weakref.ref(anchor)
        with torch.enable_grad():
            torch.addmm(anchor, narrow, narrow)  # it saves no tensor, which activation checkpointing would count
    return anchor.casts


@functools.cache
def _empty_matrices(place: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return torch.empty((0, 0), dtype=torch.float32, device=place), torch.empty((0, 0), dtype=dtype, device=place)
