"""Rows of a tensor of shape [batch, head, token, channel], by pointers. Its channels are contiguous."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Heads(NamedTuple):
    """A kernel argument."""

    base: Any
    batch: Any  # strides
    head: Any
    row: Any
    WIDTH: Any
    PADDED: Any  # a power of two


@triton.jit
def address(x: Heads, batch: tl.tensor, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return x.base + batch * x.batch + head * x.head + rows * x.row


@triton.jit
def load_rows(x: Heads, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """`rows` and `inside` are columns. What lies outside arrives as zeros."""
    channels = tl.arange(0, x.PADDED)[None, :]
    return tl.load(address(x, batch, head, rows) + channels, mask=inside & (channels < x.WIDTH), other=0.0)


@triton.jit
def store_rows(x: Heads, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, inside: tl.tensor, new: tl.tensor) -> None:
    channels = tl.arange(0, x.PADDED)[None, :]
    addresses = address(x, batch, head, rows) + channels
    tl.store(addresses, new.to(x.base.dtype.element_ty), mask=inside & (channels < x.WIDTH))
