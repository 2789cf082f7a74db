"""A call as the user made it, and the Problem that kernels see of it."""

from collections.abc import Callable, Hashable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from warpsmith.runtime.arguments import ALIGNMENT
from warpsmith.runtime.form import Buffer


class Request(NamedTuple):
    """A plan's operands are the tensors, then the scalars, then the result."""

    op: str
    in_pytorch: Callable[..., torch.Tensor]  # takes the tensors, the scalars and the modes, by name
    tensors: Mapping[str, Any]  # the first decides the device; an optional one may be None
    shape: tuple[int, ...]  # of the result
    scalars: Mapping[str, float] = MappingProxyType({})
    modes: Mapping[str, Hashable] = MappingProxyType({})
    dtype: torch.dtype | None = None  # of the result, if not that of the first tensor

    @property
    def first(self) -> torch.Tensor:
        return next(iter(self.tensors.values()))

    @property
    def result_dtype(self) -> torch.dtype:
        return self.dtype or self.first.dtype

    def run_pytorch(self) -> torch.Tensor:
        return self.in_pytorch(**self.tensors, **self.scalars, **self.modes)


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    dense: bool  # contiguous, from a multiple of 16 bytes


class Problem(NamedTuple):
    in_pytorch: Callable[..., torch.Tensor]
    tensors: tuple[tuple[str, Operand | None], ...]
    shape: tuple[int, ...]
    scalars: tuple[str, ...]
    modes: tuple[tuple[str, Hashable], ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, request: Request) -> "Problem":
        tensors = tuple((name, None if x is None else _describe(x)) for name, x in request.tensors.items())
        scalars, modes = tuple(request.scalars), tuple(request.modes.items())
        return cls(request.in_pytorch, tensors, request.shape, scalars, modes, request.result_dtype)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def first(self) -> Operand:
        operand = self.tensors[0][1]
        assert operand is not None
        return operand

    @property
    def slots(self) -> int:
        return len(self.tensors) + len(self.scalars) + 1

    def mode(self, name: str) -> Any:
        return dict(self.modes)[name]

    def scalar_slots(self) -> dict[str, int]:
        return {name: len(self.tensors) + i for i, name in enumerate(self.scalars)}

    def buffers(self) -> dict[str, Buffer | None]:
        """The tensors, and the result as "out". Raises NotImplementedError unless they are dense."""
        found: dict[str, Buffer | None] = {}
        for slot, (name, operand) in enumerate(self.tensors):
            if operand and not operand.dense:
                raise NotImplementedError(f"{name} must be contiguous and start on 16 bytes, as a fresh copy does")
            found[name] = operand and Buffer(slot, operand.dtype, operand.shape)
        return found | {"out": Buffer(self.slots - 1, self.dtype, self.shape)}


def _describe(tensor: torch.Tensor) -> Operand:
    return Operand(tuple(tensor.shape), tensor.dtype, tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0)


def check_devices(tensors: Mapping[str, torch.Tensor | None]) -> None:
    (first, place), *others = ((name, x.device) for name, x in tensors.items() if x is not None)
    for name, other in others:
        if other != place:
            raise ValueError(f"{name} is on {other}, but {first} is on {place}")
