"""The inputs of another judge's problem: any nest of tuples, lists and dicts, with tensors among other things."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from warpsmith.runtime.program import KernelFault
from warpsmith.runtime.spec import Cost

# What the emulator gets through in a few seconds.
EMULATED = Cost(flops=2**25, bytes=2**21)


class _Hole(NamedTuple):
    name: str


class Nest:
    """A nest without its tensors. It is a mode of the call, whose operands they are."""

    def __init__(self, value: Any, names: Sequence[str] = ()) -> None:
        """`names` are for the items of the outermost tuple or list."""
        self.names: list[str] = []
        self._tensors: list[torch.Tensor] = []
        self._skeleton = _mapped(value, self._take, "input", names)

    def _take(self, leaf: Any, name: str) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        self.names.append(f"{name}_" if name in ("kernel", "out") else name)
        self._tensors.append(leaf.detach())
        return _Hole(self.names[-1])

    def release(self) -> dict[str, torch.Tensor]:
        """The tensors, once. A plan keeps its nest, and must not keep them."""
        tensors, self._tensors = self._tensors, []
        return dict(zip(self.names, tensors, strict=True))

    def filled(self, tensors: Mapping[str, Any]) -> Any:
        def fill(leaf: Any, _: str) -> Any:
            if isinstance(leaf, _Hole):
                return tensors[leaf.name]
            return copy.deepcopy(leaf) if isinstance(leaf, torch.nn.Module) else leaf  # such as a cache, with state

        return _mapped(self._skeleton, fill, "")

    def __str__(self) -> str:
        return repr(self._skeleton)


def _mapped(value: Any, change: Callable[[Any, str], Any], name: str, names: Sequence[str] = ()) -> Any:
    if type(value) in (tuple, list):
        named = [names[i] if i < len(names) else f"{name}[{i}]" for i in range(len(value))]
        return type(value)(_mapped(one, change, own) for one, own in zip(value, named, strict=True))
    if type(value) is dict:
        return {key: _mapped(one, change, f"{name}[{key!r}]") for key, one in value.items()}
    return change(value, name)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for one in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(one)


def results_like(result: Any, likes: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Raises KernelFault unless it holds tensors of these shapes and dtypes."""
    tensors = tuple(tensors_in(result))
    if (got := [tuple(x.shape) for x in tensors]) != (wanted := [tuple(x.shape) for x in likes]):
        what = " and ".join(map(str, got)) or type(result).__name__
        raise KernelFault(f"returned {what}, and should return {' and '.join(map(str, wanted))}")
    for x, like in zip(tensors, likes, strict=True):
        if x.dtype != like.dtype:
            raise KernelFault(f"returned {x.dtype}, and should return {like.dtype}")
    return tensors


def cost_of(function: Callable[[], Any], operands: Any) -> Cost:
    """The FLOPs of its products and convolutions, or else one for each element; and each tensor's bytes once."""
    with FlopCounterMode(display=False) as counter:
        result = function()
    tensors = {id(x): x for x in tensors_in([operands, result])}.values()
    return Cost(counter.get_total_flops() or max(x.numel() for x in tensors), sum(x.nbytes for x in tensors))


def load_of(cost: Cost) -> float:
    """As a multiple of what the emulator gets through in a few seconds."""
    return max(cost.flops / EMULATED.flops, cost.bytes / EMULATED.bytes)


def placeholder(place: torch.device | None = None, /, **inputs: Any) -> tuple[torch.Tensor]:
    """The `allocate` of an op whose kernels all return their own results."""
    return (torch.empty(1, device=place or next(tensors_in(inputs)).device),)
