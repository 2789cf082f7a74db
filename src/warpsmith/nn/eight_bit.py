"""A linear layer that multiplies by a quantized copy of its weight, in 8 bits or in 4. Pickles know it by these names.

The parameter stays, for `state_dict` and for undoing, so the copy must follow it. A write that the parameter sees
refreshes the copy at once and in place, where compiled code and CUDA graphs read it. An eager call also checks for the
writes that it cannot have seen. An offloaded layer keeps the parameter on the CPU, and refuses writes instead.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from warpsmith.nn.calls import code_refusal, takes, tensor_refusal
from warpsmith.nn.patches import ClassPatch, Mixin
from warpsmith.nn.watched import READ_ONLY, Watched, can_follow, follow, has_aliases, unfollow
from warpsmith.ops.gemm.api import linear
from warpsmith.ops.quantized.api import Granularity, quantize
from warpsmith.ops.quantized.tensor import Quantized
from warpsmith.runtime.op import FLOATS
from warpsmith.runtime.torch_state import no_subclass_functions, version

Format = torch.dtype | str
WEIGHTS: dict[str, Format] = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "int4": "int4"}


class EightBit(Mixin, torch.nn.Module):
    _is_read_only = False

    weight: Any
    _format: Format
    _is_transposed: bool
    bias: Tensor
    _copy: tuple[Quantized, ...]  # in a tuple, so that it is no submodule; empty if the weight is not one that we take
    _copied: tuple[int, ...] | None  # the weight's stamp at the time

    def forward(self, input: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            self._catch_up()
        reason = None if self._copy else "its weight is no longer a plain parameter"
        if not takes(self._tally, reason or code_refusal(self._stock) or tensor_refusal(input, self.bias)):
            return super().forward(input)
        (copy,) = self._copy
        if torch.is_grad_enabled() and self.weight.requires_grad:
            # Asking for that gradient is then an error, and not a silent None.
            copy = copy._alias()._made_from(self.weight)
        return linear(input, copy, self.bias)

    def _catch_up(self) -> None:
        weight = self.weight
        if type(weight) is not Watched or self._copied != _stamp(weight):
            self._refresh()
        elif weight._watch.is_exposed:
            weight._watch.tell()
            weight._watch.is_exposed = has_aliases(weight)

    def _refresh(self) -> None:
        weight: Any = getattr(self, "weight", None)  # pruning takes it away for a while
        with no_subclass_functions(), torch.inference_mode(False), torch.no_grad():
            if not can_follow(weight) or weight.is_meta or weight.dtype not in FLOATS:
                self._copy = ()
                self._copied = None
                return
            follow(weight, self)
            fresh = self._quantize(weight.detach())
            if self._copy and _form(self._copy[0]) == _form(fresh):
                # Autograd must not count this write: most refreshes change nothing, and a backward pass may be due.
                for kept, new in zip(self._copy[0].buffers(), fresh.buffers(), strict=True):
                    kept.data.copy_(new)
            else:
                self._copy = (fresh,)
        self._copied = _stamp(weight)

    def _quantize(self, weight: Tensor) -> Quantized:
        granularity: Granularity = "group" if self._format == "int4" else "row"
        return quantize(weight.T if self._is_transposed else weight, self._format, granularity)

    def _start(self) -> None:
        self._refresh()
        if self._copy:
            self.weight._watch.is_exposed = has_aliases(self.weight)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if name == "weight":
            unfollow(self._parameters.get(name), self)
        super().register_parameter(name, param)
        if name == "weight":
            self._refresh()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        unfollow(self.weight, self)
        try:
            return super()._apply(fn, recurse)
        finally:
            self._start()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._copied is None:
            self._refresh()
        else:  # the weight's values may not have been read yet
            follow(self.weight, self)


class Offloaded(EightBit):
    """The copy is wherever the model is, and the parameter stays on the CPU."""

    _is_read_only = True
    _stand_in: Tensor  # has no elements, and the device and dtype that the parameter would have

    def _catch_up(self) -> None:
        """Only for a write that was counted. To allow for the others, each call would have to upload the weight."""
        if type(self.weight) is not Watched or self._copied != _stamp(self.weight):
            self._refresh()

    def _quantize(self, weight: Tensor) -> Quantized:
        """On a GPU if there is one, which gives the same bits far sooner. The parameter then leaves for the CPU."""
        place = self._stand_in.device
        worker = place if place.type == "cuda" else "cuda" if torch.cuda.is_available() else "cpu"
        copy = super()._quantize(weight.to(worker)).to(place)
        self.weight.data = weight.cpu()
        return copy

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if name != "weight":
            super().register_parameter(name, param)
        elif param is not self._parameters.get(name):
            raise RuntimeError(READ_ONLY)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The copy takes the new device, and the parameter the new dtype."""
        weight = self._parameters["weight"]
        assert weight is not None
        self._parameters["weight"] = None  # which hides it, and keeps its place in the order
        try:
            super(EightBit, self)._apply(fn, recurse)
        finally:
            self._parameters["weight"] = weight
        self._stand_in = fn(self._stand_in)
        self._copy = tuple(copy._apply(fn) for copy in self._copy)
        if self._stand_in.dtype != weight.dtype:
            with no_subclass_functions():
                weight.data = weight.data.to(self._stand_in.dtype)
            self._refresh()
        return self


def _stamp(weight: Tensor) -> tuple[int, ...]:
    with no_subclass_functions():
        return id(weight), weight.data_ptr(), 0 if weight.is_inference() else version(weight)


def _form(copy: Quantized) -> tuple[Any, ...]:
    return copy.shape, copy.device, copy.source_dtype


def _refuse_loading(model: torch.nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before anything is written. The layer's own refusal would come once the modules before it had been loaded."""
    for name, layer in model.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        if isinstance(layer, Offloaded) and f"{name}.weight".removeprefix(".") in state:
            raise RuntimeError(READ_ONLY)


def _guard_loading(model: torch.nn.Module) -> None:
    """Gives the model that hook if it has an offloaded layer, and takes it away if it has none."""
    hooks = model._load_state_dict_pre_hooks
    ours = [key for key, one in hooks.items() if getattr(one, "hook", None) is _refuse_loading]
    if not any(isinstance(one, Offloaded) for one in model.modules()):
        for key in ours:
            del hooks[key]
    elif not ours:
        model.register_load_state_dict_pre_hook(_refuse_loading)


class EightBitPatch(ClassPatch):
    module: EightBit

    def __init__(self, layer: Any, dtype: Format, transposed: bool, offload: bool, model: torch.nn.Module) -> None:
        mixin = Offloaded if offload else EightBit
        super().__init__(layer, mixin, _format=dtype, _is_transposed=transposed, _copy=(), _copied=None)
        self.model = model
        if offload:
            self.attributes["_stand_in"] = torch.empty(0, dtype=layer.weight.dtype, device=layer.weight.device)

    def apply(self) -> None:
        super().apply()
        try:
            self.module._start()
        except BaseException:
            self.undo()
            raise
        self._guard()

    def undo(self) -> None:
        unfollow(self.module.weight, self.module)
        if isinstance(self.module, Offloaded):  # the parameter rejoins the rest of the model
            place = self.module._stand_in.device
            torch.nn.Module._apply(self.module, lambda x: x.to(place), recurse=False)
        super().undo()
        self._guard()

    def _guard(self) -> None:
        if issubclass(self.replacement, Offloaded):
            _guard_loading(self.model)
