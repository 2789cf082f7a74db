"""Changes one module in place, and changes it back.

A patch gives the module a subclass of its own class. The object stays the one that its parent, its optimiser and its
hooks know; `isinstance` still holds; and it copies, pickles and compiles as any module does.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch.nn.modules import module as every_module

from warpsmith.nn.modules import Linear

Module = torch.nn.Module


class Patch(ABC):
    is_applied = False

    def switch(self, on: bool) -> None:
        if on != self.is_applied:
            self.apply() if on else self.undo()
            self.is_applied = on

    @abstractmethod
    def apply(self) -> None: ...

    @abstractmethod
    def undo(self) -> None: ...

    def obstacle(self) -> str | None:
        """Why it can no longer be undone, or None."""
        return None


def switch_all(patches: Iterable[Patch], on: bool) -> None:
    """Off in the reverse order, since one patch may build on another."""
    for patch in list(patches)[:: 1 if on else -1]:
        patch.switch(on)


class ClassPatch(Patch):
    """`attributes` are set on the module beside its new class."""

    def __init__(self, module: Module, replacement: Any, **attributes: Any) -> None:
        self.module, self.attributes = module, attributes
        self.original = base = cast(Any, type(module))
        self.replacement = blend(replacement, base) if Mixin in replacement.__mro__ else replacement
        self.overwritten = {name: vars(module)[name] for name in attributes.keys() & vars(module).keys()}

    def apply(self) -> None:
        self.module.__class__ = self.replacement
        vars(self.module).update(self.attributes)

    def undo(self) -> None:
        self.module.__class__ = self.original
        for name in self.attributes:
            del vars(self.module)[name]
        vars(self.module).update(self.overwritten)

    def obstacle(self) -> str | None:
        if type(self.module) is not self.replacement:
            return f"something has since made it a {type(self.module).__name__}, which would be lost"
        if "forward" in vars(self.module) and not getattr(self.replacement, "_steps_aside", False):
            return "something has since wrapped its forward, and would go on calling ours"
        return None


class Mixin:
    """What a patch adds to a class of another library, which we cannot subclass before we have met it."""

    _blended: tuple[type["Mixin"], type]

    @staticmethod
    def members(base: Any) -> dict[str, Any]:
        """Those that depend on the class."""
        return {}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, self._blended, self.__getstate__()  # by name, pickle would find the original class


@functools.cache
def blend(mixin: type[Mixin], base: type) -> type:
    """It keeps the name of `base`, by which Transformers saves a model and finds its layers."""
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base.__name__, (mixin, base), names | mixin.members(base) | {"_blended": (mixin, base)})


def _blank(mixin: Any, base: Any) -> Any:
    return object.__new__(blend(mixin, base))


def is_unwatched(module: Module) -> bool:
    """Whether a parent may do this module's work without calling it. Hooks come and go, so ask at each call."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_bare_product(layer: Any) -> bool:
    """Whether calling it is `x @ layer.weight.T` and nothing else."""
    is_plain = type(layer) is torch.nn.Linear or (type(layer) is Linear and layer.precision is None)
    return is_plain and layer.bias is None and is_unwatched(layer)
