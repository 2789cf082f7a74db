"""Where tensors lie in memory."""

from collections.abc import Sequence

import torch


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for i in range(len(shape) - 1, 0, -1):
        strides[i - 1] = strides[i] * max(1, shape[i])
    return tuple(strides)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum([(size - 1) * step for size, step in zip(shape, strides, strict=True)])


def span(tensor: torch.Tensor) -> range:
    """The addresses from a tensor's first byte to its last."""
    start = tensor.data_ptr()
    return range(start, start + extent(tensor.shape, tensor.stride()) * tensor.itemsize)


def may_overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """True also of tensors that only interleave, such as two column slices of one matrix."""
    first, second = span(one), span(other)
    return max(first.start, second.start) < min(first.stop, second.stop)


def is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    facts = ("data_ptr", "size", "stride", "element_size")
    return all(getattr(one, fact)() == getattr(other, fact)() for fact in facts)


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """False when each stride steps over all that the smaller ones reach."""
    reach = 0
    for step, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and step <= reach:
            return 0 not in shape
        reach += (size - 1) * step
    return False
