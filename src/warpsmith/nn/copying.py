"""The copies with which latent attention splits its heads' channels and joins them again, and which fill a cache.

PyTorch moves such strided rows an element at a time. Its backward pass copies a split's gradient twice, and clones a
whole tensor for each slice that was written to. Here each element moves once, 16 bytes at a time. The results have
PyTorch's values and strides.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith.nn.calls import mode_refusal, tensor_refusal
from warpsmith.nn.patches import around
from warpsmith.ops._layout.mapping import add_map
from warpsmith.primitives.mapping import copy
from warpsmith.runtime import recovery
from warpsmith.runtime.binary import CompileError
from warpsmith.runtime.device import device_at
from warpsmith.runtime.dispatch import mode
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.plan_cache import PlanCache
from warpsmith.runtime.problem import describe_tensor
from warpsmith.runtime.program import Runner
from warpsmith.runtime.shortcut import call_key
from warpsmith.runtime.torch_state import bare_apply, is_eager, view_base

_LEAST_INPUT = 2**23  # elements. With fewer, the copies take less time than the host spends on intercepting every op

_copiers: PlanCache[Runner] = PlanCache()


def may_split_heads(forward: Any) -> bool:
    return {"split", "cat"} <= set(inspect.unwrap(forward).__code__.co_names)


def with_our_copies(forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(module: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _pays(module, args, kwargs):
            return forward(module, *args, **kwargs)
        with _Copies():
            return forward(module, *args, **kwargs)

    return run


def with_our_cache_copies(forward: Callable[..., Any], kind: type) -> Callable[..., Any]:
    """For a cache of this kind. The mode slows every op under it, so it is on only during the cache's `update`."""

    def run(module: Any, *args: Any, **kwargs: Any) -> Any:
        caches = [] if torch.compiler.is_compiling() else [x for x in kwargs.values() if type(x) is kind]
        if not caches or not _pays(module, args, kwargs):
            return forward(module, *args, **kwargs)
        with around(caches[0], "update", _Copies()):
            return forward(module, *args, **kwargs)

    return run


def _pays(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    size = next((x.numel() for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), 0)
    return (size >= _LEAST_INPUT or module._attends_always) and not mode_refusal()


class _Copies(torch.overrides.TorchFunctionMode):
    """None of these saves a tensor, so a recomputed pass need not agree with the first."""

    is_transparent = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        ours = _OURS.get(func)
        result = None if ours is None else ours(*args, **kwargs)
        return func(*args, **kwargs) if result is None else result


def _are_heads(*tensors: Any) -> bool:
    """Of shape (B, H, S, D), with their channels side by side. With other strides, `cat` may give channels last."""
    if not all(type(x) is Tensor and x.dim() == 4 and x.numel() and x.shape[3] > 1 == x.stride(3) for x in tensors):
        return False
    is_alike = len({(x.dtype, x.device, x.shape[:3]) for x in tensors}) == 1
    return is_alike and is_eager(tensors) and not tensor_refusal(*tensors)


# Each takes the arguments of PyTorch's function, and returns None to leave the call to that.


def _cat(tensors: Any = (), dim: Any = 0, **others: Any) -> Tensor | None:
    if others:
        return None
    if dim in (-2, 2) and len(tensors) == 2 and _is_empty_cache(*tensors):
        return _gather(tensors[1])
    return _Join.apply(*tensors) if dim in (-1, 3) and _are_heads(*tensors) else None


def _is_empty_cache(cached: Any, x: Any) -> bool:
    if type(cached) is not Tensor or cached.shape != (0,) or cached.requires_grad or not _are_heads(x):
        return False
    return (cached.dtype, cached.device) == (x.dtype, x.device) and not x.is_contiguous()


def _split(x: Any, sizes: Any = None, dim: Any = 0, **others: Any) -> Any:
    sizes = others.pop("split_size_or_sections", sizes)
    is_whole = dim in (-1, 3) and isinstance(sizes, list | tuple) and not others and _are_heads(x)
    return _Split.apply(x, sizes) if is_whole and x.requires_grad and torch.is_grad_enabled() else None


def _contiguous(x: Any, **others: Any) -> Tensor | None:
    return None if others or not _are_heads(x) or x.is_contiguous() else _Join.apply(x)


def _copy_into(target: Any, source: Any = None, *more: Any, **others: Any) -> Tensor | None:
    """For some channels of a fresh tensor, which no other write has reached."""
    if more or others or not torch.is_grad_enabled() or not _are_heads(target, source) or target.shape != source.shape:
        return None
    whole = view_base(target)
    if whole is None or not _are_heads(whole, target) or whole.stride() != target.stride():
        return None
    start = target.storage_offset() - whole.storage_offset()
    channels = range(start, start + target.shape[3])
    written = getattr(whole.grad_fn, "written", None) if whole.requires_grad else frozenset()
    if written is None or written & set(channels) or start < 0 or channels.stop > whole.shape[3]:
        return None
    if not whole.is_contiguous() or source.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr():
        return None
    _Fill.apply(whole, source, channels, written)
    return target


_OURS: dict[Any, Callable[..., Any]] = {
    torch.cat: _cat,
    torch.split: _split,
    Tensor.split: _split,
    Tensor.contiguous: _contiguous,
    Tensor.copy_: _copy_into,
}


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.sizes = [x.shape[3] for x in parts]
        return _joined(parts[0].new_empty(*parts[0].shape[:3], sum(ctx.sizes)), parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad.split(ctx.sizes, 3)


class _Gather(torch.autograd.Function):
    """Makes heads contiguous. Their gradient is laid out as they were, so their projection needs no copy of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.allocate = _allocator(x)
        _move(x, whole := x.new_empty(x.shape))
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        if torch.is_grad_enabled() or not _are_heads(grad):
            return grad
        _move(grad, moved := ctx.allocate())
        return moved


_gather = bare_apply(_Gather)


class _Split(torch.autograd.Function):
    """Its gradient is laid out as its input was, so the projection that made that needs no copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
        ctx.allocate = _allocator(x)
        return x.split(list(sizes), 3)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled() or not _are_heads(*grads):
            return torch.cat(grads, 3), None
        return _joined(ctx.allocate(), grads), None


class _Fill(torch.autograd.Function):
    """The earlier writes read only their own channels of the gradient, so these need not be cleared for them."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, source: Tensor, channels: range, written: frozenset[int]) -> Tensor:
        ctx.channels = slice(channels.start, channels.stop)
        ctx.written = written.union(channels)
        ctx.mark_dirty(whole)
        _move(source, whole[..., ctx.channels])
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, grad[..., ctx.channels], None, None


def _allocator(x: Tensor) -> Callable[[], Tensor]:
    """Of tensors that are laid out as x is. It does not keep x alive."""
    return functools.partial(torch.empty_strided, x.shape, torch.empty_like(x).stride(), dtype=x.dtype, device=x.device)


def _joined(whole: Tensor, parts: Sequence[Tensor]) -> Tensor:
    ends = itertools.accumulate(x.shape[3] for x in parts)
    for part, end in zip(parts, ends, strict=True):
        _move(part, whole[..., end - part.shape[3] : end])
    return whole


def _move(source: Tensor, target: Tensor) -> None:
    key = call_key(_move, (source, target), ()) if source.is_cuda or mode.emulating else None
    copier = _copy_in_pytorch if key is None else _copiers.get(key) or _copiers.keep(key, _load(source, target))
    copier((source, target))


def _load(source: Tensor, target: Tensor) -> Runner:
    plan = Plan(device_at(source.get_device()), 2)
    add_map(plan, copy, [describe_tensor(0, source)], [describe_tensor(1, target)])
    try:
        return plan.load()
    except CompileError as error:
        recovery.give_up("copy", error, None)
        return _copy_in_pytorch


def _copy_in_pytorch(tensors: Sequence[Tensor]) -> None:
    source, target = tensors
    target.copy_(source)
