"""Lets a user's code that was written for a GPU run on CPU tensors.

To that code alone, every tensor is on "cuda:0", and `torch.cuda` describes the emulator. PyTorch, Triton and Warpsmith
are still told the truth, so whoever asks is known by the module of the calling frame.

The exception is what that code sends to the CPU itself, and what it computes from such tensors alone. A tensor that is
made with no device may be a weight that the judge is yet to move, so it counts as being on the GPU.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from warpsmith.runtime.device import SMALL_H100
from warpsmith.runtime.remarks import remark
from warpsmith.runtime.user import module

_GPU = torch.device("cuda", 0)
_TOLD_THE_TRUTH = ("torch", "triton", "warpsmith")
_NO_DRIVER = (
    *("not compiled with CUDA", "no NVIDIA driver", "No CUDA GPUs", "CUDA driver", "active drivers"),
    *("dummy base class", "Cannot access accelerator"),
)
_ATTRIBUTES = {"is_cuda": True, "is_cpu": False, "device": _GPU}
_ANSWERS = {
    **{getattr(torch.Tensor, name).__get__: answer for name, answer in _ATTRIBUTES.items()},
    torch.Tensor.get_device: _GPU.index,
}

_MOVES = ("cpu", "cuda", "pin_memory", "to", "type_as")

_lock = threading.RLock()
_on_host: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether it would surely be on the CPU beside a real GPU. That is known until the next `pretended_gpu` begins."""
    return bool(_on_host) and _storage(tensor) in _on_host


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    with contextlib.suppress(RuntimeError):  # a sparse tensor has none
        return tensor.untyped_storage()
    return None


@contextlib.contextmanager
def pretended_gpu(
    place: torch.device,
    on_address: Callable[[torch.Tensor], None] | None = None,
    on_move: Callable[[], None] | None = None,
) -> Iterator[None]:
    """Tensors that are asked for on a GPU are made on `place`.

    `on_address` is given those whose address is taken, and `on_move` is called when one is moved to the CPU.
    """
    if place.type == "cuda":
        yield
        return
    with (
        _lock,
        shown(torch, _TORCH),
        shown(torch.cuda, _CUDA),
        shown(torch.accelerator, _ACCELERATOR),
        _Tensors(place, on_address, on_move),
    ):
        _on_host.clear()
        try:
            yield
        except (AssertionError, RuntimeError, TypeError) as error:
            if any(words in str(error) for words in _NO_DRIVER):
                raise NotImplementedError(f"it needs a real GPU: {str(error).splitlines()[0]}") from None
            raise


@contextlib.contextmanager
def shown(owner: Any, stand_ins: Mapping[str, Any]) -> Iterator[None]:
    """In this block, users' code gets these in place of the attributes of a module or an object."""
    kind = type(owner)

    def attribute(name: str) -> property:
        def get(self: Any) -> Any:
            if _is_users(sys._getframe(1)):
                return stand_ins[name]
            return vars(self)[name] if name in vars(self) else getattr(super(facade, self), name)

        return property(get, lambda self, value: vars(self).update({name: value}))

    facade: Any = type(kind.__name__, (kind,), {name: attribute(name) for name in stand_ins})
    owner.__class__ = facade
    try:
        yield
    finally:
        owner.__class__ = kind


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _TOLD_THE_TRUTH


def _was_loaded_here(frame: FrameType) -> bool:
    """Any other module saw no GPU when it was imported, so its "cpu" may be a fallback for "cuda"."""
    return bool(frame.f_globals.get("__name__", "").startswith(module.PREFIX))


class _Tensors(TorchFunctionMode):
    def __init__(
        self, place: torch.device, on_address: Callable[[torch.Tensor], None] | None, on_move: Callable[[], None] | None
    ) -> None:
        super().__init__()
        self._place, self._on_address, self._on_move = place, on_address, on_move

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        caller, kwargs = sys._getframe(1), dict(kwargs or {})
        is_users = _is_users(caller)
        if func in _ANSWERS and is_users and not is_on_host(args[0]):
            return _ANSWERS[func]
        if func is torch.Tensor.data_ptr and self._on_address and is_users:
            self._on_address(args[0])
        name = getattr(func, "__name__", "")
        device = _device_in(name, args, kwargs)
        is_sent = is_users and device == "cpu" and (name == "cpu" or _was_loaded_here(caller))
        if not (is_sent or _on_host):
            return self._call(func, args, kwargs)

        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        stays = bool(operands) and all(map(is_on_host, operands)) and device is None
        result = self._call(func, args, kwargs)
        if name in _MOVES and is_on_host(result) != (is_sent or stays):
            result = result.clone()  # as a move between devices copies
            if is_sent and self._on_move:
                self._on_move()
        if is_sent or stays:
            storages = {_storage(x) for x in tree_leaves(result) if isinstance(x, torch.Tensor)}
            _on_host.update(storages - {None, *map(_storage, operands)})  # type: ignore[arg-type]
        return result

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is torch.Tensor.cuda:
            return args[0].to(self._place)
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.record_stream:
            return None
        kwargs = {key: value for key, value in kwargs.items() if key != "pin_memory"}
        if (device := kwargs.get("device")) is not None:
            kwargs = kwargs | {"device": self._place if type(device) is int else self._placed(device)}
        if func is torch.Tensor.to or getattr(func, "__name__", "") == "_parse_to":
            args = [self._place if i < 2 and type(one) is int else self._placed(one) for i, one in enumerate(args)]
        return func(*args, **kwargs)

    def _placed(self, value: Any) -> Any:
        return self._place if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def _device_in(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Where a call asks for its result to be, if it does. Pinned memory, which a kernel can reach, is not "cpu"."""
    if name == "pin_memory" or kwargs.get("pin_memory"):
        return "pinned"
    if name in ("cpu", "cuda"):
        return name
    given = [kwargs.get("device"), *(args[1:2] if name == "to" else ())]
    return next((str(one) for one in given if isinstance(one, str | int | torch.device)), None)


class _Anything(contextlib.nullcontext[None], torch.Stream):  # type: ignore[misc]
    """A stream, an event or a change of device. Work is done as it is asked for, so none has anything to do."""

    cuda_stream = 0

    def __new__(cls, *_: Any, **__: Any) -> "_Anything":
        return torch.Stream.__new__(cls, device="cpu")

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    synchronize = record = wait = wait_stream = wait_event = record_event = lambda self, *_: self  # type: ignore[assignment]

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Any) -> float:
        raise NotImplementedError("it times its work with CUDA events, which needs a GPU")


class _Facts(SimpleNamespace):
    """Stands for an object of a GPU's driver, of which it has the part that kernels commonly use."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _UnknownFactError(f"it asks the GPU or its driver for `{name}`, which needs a real one")


class _UnknownFactError(NotImplementedError, AttributeError):
    """It is an AttributeError too, so that `getattr` with a default still works."""


class _Generator(torch.Generator):
    def __new__(cls, device: Any = None) -> "_Generator":
        return super().__new__(cls)


def _uncompiled(function: Any = None, **_: Any) -> Any:
    remark("ran eagerly where it asks for torch.compile, which has no GPU to compile for")
    return _uncompiled if function is None else function


@contextlib.contextmanager
def _untraced(*_: Any, **__: Any) -> Iterator[None]:
    yield


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


_PROPERTIES = _Facts(
    name=SMALL_H100.name,
    major=SMALL_H100.arch // 10,
    minor=SMALL_H100.arch % 10,
    multi_processor_count=SMALL_H100.sms,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=48 * 1024,
    shared_memory_per_block_optin=SMALL_H100.shared_bytes,
    shared_memory_per_multiprocessor=SMALL_H100.shared_bytes + 1024,  # which the system reserves for each block
    L2_cache_size=SMALL_H100.l2_bytes,
    total_memory=16 * 2**30,
    warp_size=32,
)
_TORCH = {"Generator": _Generator, "compile": _uncompiled}
_CUDA = {
    **dict.fromkeys(
        ("Stream", "Event", "stream", "device", "device_of", "current_stream", "default_stream"), _Anything
    ),
    **dict.fromkeys(("synchronize", "set_device", "empty_cache", "init"), _constant(None)),
    **dict.fromkeys(("is_available", "is_bf16_supported"), _constant(True)),
    "is_current_stream_capturing": _constant(False),
    "nvtx": _Facts(range=_untraced, **dict.fromkeys(("range_push", "range_pop", "mark"), _constant(None))),
    "device_count": _constant(1),
    "current_device": _constant(0),
    "get_device_name": _constant(_PROPERTIES.name),
    "get_device_capability": _constant((_PROPERTIES.major, _PROPERTIES.minor)),
    "get_device_properties": _constant(_PROPERTIES),
}
_ACCELERATOR = {
    **{name: _CUDA[name] for name in ("is_available", "device_count", "synchronize", "current_stream")},
    "current_accelerator": _constant(torch.device(_GPU.type)),
    "current_device_index": _constant(_GPU.index),
}
TRITON_DRIVER = _Facts(
    get_current_stream=_constant(0),
    get_active_torch_device=_constant(_GPU),
    get_current_device=_constant(0),
    get_current_target=_constant(SimpleNamespace(backend="cuda", arch=SMALL_H100.arch, warp_size=32)),
    utils=SimpleNamespace(
        get_device_properties=_constant(
            {
                "multiprocessor_count": SMALL_H100.sms,
                "max_shared_mem": SMALL_H100.shared_bytes,
                "max_num_regs": 65536,
                "warpSize": 32,
            }
        )
    ),
)
