"""A function that turns out to be RoPE, wherever a module calls it."""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpsmith.nn.behaviour import Question, argument
from warpsmith.nn.calls import Tally, settle, tensor_refusal
from warpsmith.nn.graphs.rotation import Rotation, match_rotation
from warpsmith.nn.patches import is_unwatched
from warpsmith.ops.rope.api import rope
from warpsmith.runtime.torch_state import is_any_autocast_enabled, needs_gradient

caller: contextvars.ContextVar[Tally] = contextvars.ContextVar("caller")  # of the module whose `forward` is running


def _match(result: Any) -> Rotation | list[Rotation] | None:
    if type(result) is not tuple:
        return match_rotation(result)
    found: list[Any] = [match_rotation(one) for one in result]
    return found if all(found) else None


_ROTATION = Question(_match)


def recognised(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, by our kernel in each call in which it is RoPE of one tensor or of several."""

    def rotate(*args: Any, **kwargs: Any) -> Any:
        found = settle(caller.get(), _recognise(function, args, kwargs))
        if found is None:
            return function(*args, **kwargs)
        tables: dict[Any, list[Tensor]] = {}
        if isinstance(found, Rotation):
            return _rotate(found, args, kwargs, tables)
        return tuple([_rotate(one, args, kwargs, tables) for one in found])

    return rotate


def _recognise(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Rotation | list[Rotation] | str:
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.is_floating_point()]
    if reason := tensor_refusal(*tensors) if tensors else "it was given no tables":
        return reason
    found = _ROTATION.ask(_as_written(function), None, args, kwargs)
    if isinstance(found, str):
        return found
    for one in [found] if isinstance(found, Rotation) else found:
        if needs_gradient([argument(name, None, args, kwargs) for name in (one.cos, one.sin)]):
            return "its tables need a gradient"
    return found


def _as_written(function: Any) -> Any:
    """The package `kernels` wraps a function in a module, which calls it unless `kernelize` has chosen another."""
    if not isinstance(function, torch.nn.Module):
        return function
    forward: Any = type(function).forward
    active = forward.__globals__.get("_ACTIVE_KERNEL_FUNCS")
    if active is None or forward.__code__.co_freevars[:1] != ("func",):
        return function
    chosen, *_ = (active.get() or {}).get(id(function), (function,))
    is_plain = type(chosen) is type(function) and is_unwatched(function) and is_unwatched(chosen)
    return forward.__closure__[0].cell_contents if is_plain else function


def _rotate(rotation: Rotation, args: Any, kwargs: Any, tables: dict[Any, list[Tensor]]) -> Tensor:
    """Queries and keys share their `tables`."""
    key = (rotation.cos, rotation.sin, rotation.tables, rotation.pairing)
    if key not in tables:
        tables[key] = [rotation.widen(argument(name, None, args, kwargs)) for name in key[:2]]
    x = argument(rotation.x, None, args, kwargs)
    if x.dtype != rotation.dtype and not is_any_autocast_enabled():  # under it, attention would round them again
        x = x.to(rotation.dtype)
    return rotation.apply(_rope, x, *tables[key])


def _rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return rope(x, cos, sin, interleaved=interleaved)
