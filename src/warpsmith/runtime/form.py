"""A problem as hand-written kernels take it: dense arrays, integers and scalars in CUDA, and names in Python."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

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


class Names(NamedTuple):
    """What a Python function may take, by name, in place of a plan's operands."""

    slots: Mapping[str, int]  # of the tensors, the scalars, and "out"
    modes: Mapping[str, Any]
    needed: Sequence[str]  # those that it cannot solve this problem without
    outputs: Sequence[str] = ("out",)
    initial: Mapping[str, str | None] = MappingProxyType({})  # outputs that begin as an input, or with None as zeros
    # Of a backward pass, which a differentiable forward pass solves too.
    incoming: Sequence[str] = ()  # the gradient of each of that one's results
    leaves: Sequence[str] = ()  # the inputs whose gradients the outputs are
