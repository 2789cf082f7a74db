"""A problem in the plain form that a hand-written CUDA kernel takes: dense arrays, integers and scalars."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch


class Buffer(NamedTuple):
    """Contiguous, and aligned to 16 bytes."""

    slot: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class Form(NamedTuple):
    """By the names that a kernel gives its parameters, in lower case."""

    integers: Mapping[str, int]
    buffers: Mapping[str, Buffer | None]  # None is a null pointer
    scalars: Mapping[str, int | None] = MappingProxyType({})  # their slots; None is a zero
