"""A tensor whose values are computed on their first real use. Casting it and detaching it are no such use."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from warpsmith.runtime.torch_state import make_wrapper_subclass, no_dispatch, no_torch_function, tree_map_only

aten = torch.ops.aten

Step = tuple[Any, ...]  # an elementwise op, and its arguments after the tensor


class Values:
    """What a lazy tensor shares with its aliases: how to make the values, and then the values."""

    def __init__(
        self, make: Callable[[], Tensor], origin: Any = None, steps: tuple[Step, ...] = (), base: "Values | None" = None
    ) -> None:
        self.make: Callable[[], Tensor] | None = make
        self.made: Any = None
        self.origin = origin  # which all that are derived from one tensor share
        self.steps = steps  # from that tensor to this one
        self.base = base  # of which these are a view

    def then(self, step: Step) -> "Values":
        """It makes its own values, so a later write to these does not reach it."""
        assert self.make is not None
        return Values(functools.partial(_after, self.make, step), self.origin, (*self.steps, step))

    def viewed(self, shape: tuple[int, ...], place: torch.device) -> "Values":
        """A view shares its values with these."""
        return Values(lambda: self.get(place).view(shape), self.origin, self.steps, self)

    @property
    def is_made(self) -> bool:
        """Once they are, they may have been written to."""
        return self.make is None or (self.base is not None and self.base.is_made)

    @property
    def can_derive(self) -> bool:
        return self.make is not None and self.base is None

    def get(self, place: torch.device) -> Tensor:
        if self.make is not None:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(place.type, enabled=False):
                self.made = self.make()
            self.make = None
        return self.made


def _after(make: Callable[[], Tensor], step: Step) -> Tensor:
    function, *arguments = step
    return function(make(), *arguments)


def _on_values(name: str) -> Callable[..., Any]:
    """A method that reads a tensor's memory, and so never reaches `__torch_dispatch__`."""

    def method(self: "Lazy", *args: Any, **kwargs: Any) -> Any:
        return getattr(self._computed().detach().requires_grad_(self.requires_grad), name)(*args, **kwargs)

    return method


class Lazy(Tensor):
    _shared: Values

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    def __new__(cls, values: Values, shape: Any, dtype: torch.dtype, device: torch.device) -> Self:
        lazy = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        lazy._shared = values
        return lazy

    def _computed(self) -> Tensor:
        return self._shared.get(self.device)

    def _reshape_in_place(self, values: Tensor) -> Tensor:
        self._shared = Values(lambda: values, self._shared.origin)
        self._computed()
        with no_dispatch():
            return self.as_strided_(values.shape, values.stride())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        x = args[0]
        if isinstance(x, Lazy):
            is_whole_view = func is aten.view.default and tuple(args[1]) == x.shape
            if func in (aten.detach.default, aten.alias.default) or is_whole_view:
                return cls(x._shared, x.shape, x.dtype, x.device)
            if func is aten._to_copy.default and x._shared.can_derive and _is_cast(x, **kwargs):
                return cls(x._shared.then((Tensor.to, kwargs["dtype"])), x.shape, kwargs["dtype"], x.device)
            if torch.Tag.inplace_view in func.tags:
                return x._reshape_in_place(func(x._computed().detach(), *args[1:], **kwargs))
        args, kwargs = tree_map_only(Lazy, Lazy._computed, (args, kwargs))
        return func(*args, **kwargs)

    data_ptr = _on_values("data_ptr")
    untyped_storage = _on_values("untyped_storage")
    numpy = _on_values("numpy")
    tolist = _on_values("tolist")
    __dlpack__ = _on_values("__dlpack__")
    __reduce_ex__ = _on_values("__reduce_ex__")
    __repr__ = _on_values("__repr__")  # type: ignore[assignment]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._computed().clone().requires_grad_(self.requires_grad)


def _is_cast(x: Tensor, dtype: Any = None, device: Any = None, memory_format: Any = None, **_: Any) -> bool:
    return dtype is not None and device in (None, x.device) and memory_format in (None, torch.preserve_format)
