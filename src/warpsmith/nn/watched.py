"""A parameter that tells of each write to its memory, so that what was derived from it can follow.

A tensor's version is not enough, since neither `.data` nor a fused optimiser counts its writes. So the parameter
becomes a subclass that sees every function that is called on it, and so does each alias that is made of it. If the
parameter is offloaded to the CPU, the subclass refuses the writes, and uploads it for any other use on a GPU.
"""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from warpsmith.runtime.torch_state import (
    is_alias_of,
    no_subclass_functions,
    storage_use_count,
    tree_leaves,
    tree_map_only,
)

_WRITES = frozenset(("__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__ipow__", "__imod__"))
_READS = frozenset(
    ("__get__", "size", "dim", "numel", "stride", "is_floating_point", "new_zeros", "linear", "embedding")
)
_KEEPS_VALUES = frozenset(("requires_grad_", "share_memory_", "detach_"))

READ_ONLY = (
    "this weight was offloaded by accelerate(offload=True), and cannot be written: "
    "call undo() on the report, write it, and accelerate the model again"
)


class Watch:
    """What a parameter shares with its aliases.

    Attributes:
        followers: Each has a method `_refresh`, which is called after a write, and says if it `_is_read_only`.
        is_exposed: Whether the memory may have been written unseen, as through a pointer or a NumPy array.
    """

    def __init__(self) -> None:
        self.followers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_exposed = True

    @property
    def is_read_only(self) -> bool:
        return any(follower._is_read_only for follower in self.followers)

    def tell(self) -> None:
        for follower in self.followers:
            follower._refresh()


class Watched(Tensor):
    """The parameter and its aliases are of one class, since `Parameter(x)` wants `x.detach()` to be of its class."""

    is_transparent = True  # our kernels may read it
    _watch: Watch

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with no_subclass_functions():
            if not torch.compiler.is_compiling() and func.__name__ != "__get__":
                args, kwargs = _past_offloading(func, args, kwargs)
            result = func(*args, **kwargs)
            if not torch.compiler.is_compiling() and (isinstance(result, Tensor) or func.__name__ != "__get__"):
                _observe(func, args, kwargs, result)
        return result

    def as_subclass(self, cls: Any) -> Any:
        self._watch.is_exposed = True  # this alias is made without a call of `__torch_function__`
        return super().as_subclass(cls)

    def _plain(self) -> Tensor:
        with no_subclass_functions():
            plain = Parameter(self.detach(), self.requires_grad) if isinstance(self, Parameter) else self.detach()
        vars(plain).update({name: value for name, value in vars(self).items() if name not in ("_watch", "_is_param")})
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())


def _name_of(func: Any) -> str:
    return func.__name__.partition(".")[0]  # an operator's name may end in its overload


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> set[Watch]:
    name = _name_of(func)
    if name in _KEEPS_VALUES or (name == "__set__" and func.__self__.__name__ not in ("data", "real")):
        return set()
    is_in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
    targets = (args[:1] or kwargs) if is_in_place else kwargs.get("out")
    return {x._watch for x in _watched(targets)}


def _past_offloading(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments, with any offloaded weight brought to the device of the others, as a parent that reads it needs."""
    if not any(x._watch.is_read_only for x in _watched((args, kwargs))):
        return args, kwargs
    if any(watch.is_read_only for watch in _written(func, args, kwargs)):
        raise RuntimeError(READ_ONLY)
    others = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and not x.is_cpu]
    return tree_map_only(Watched, lambda x: x.to(others[0].device), (args, kwargs)) if others else (args, kwargs)


def _observe(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    name, written = _name_of(func), _written(func, args, kwargs)
    for x in _watched((args, kwargs)):
        aliases = [one for one in tree_leaves(result) if _is_alias(one, x)]
        for alias in aliases:
            if type(alias) is Tensor:
                alias.__class__ = Watched
                vars(alias)["_watch"] = x._watch
        if not (aliases or x._watch in written or name in _READS or name == "__set__"):
            x._watch.is_exposed = True
    for watch in written:
        watch.tell()


def _watched(tree: Any) -> list[Watched]:
    return [x for x in tree_leaves(tree) if isinstance(x, Watched)]


def _is_alias(one: Any, x: Tensor) -> bool:
    return isinstance(one, Tensor) and is_alias_of(one, x)


def can_follow(x: Any) -> bool:
    return type(x) in (Parameter, Watched) and isinstance(x, Parameter)


def follow(parameter: Any, follower: Any) -> None:
    """From now on the follower hears of writes. The parameter stays the same object."""
    if type(parameter) is not Watched:
        parameter.__class__ = Watched
        parameter._is_param = True  # by which it is still an instance of Parameter
        parameter._watch = Watch()
    parameter._watch.followers.add(follower)


def unfollow(parameter: Any, follower: Any) -> None:
    if type(parameter) is Watched and can_follow(parameter):
        parameter._watch.followers.discard(follower)
        if not parameter._watch.followers:
            parameter.__class__ = Parameter  # type: ignore[assignment]
            del parameter._watch, parameter._is_param


def has_aliases(parameter: Tensor) -> bool:
    """Whether anything holds its memory but itself and the storage object that we ask."""
    with no_subclass_functions():
        return storage_use_count(parameter) > 2
