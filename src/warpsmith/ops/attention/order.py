"""The order in which blocks take the tiles of all the heads.

A causal head's tiles differ in cost, and the GPU ends evenly only if the longest start first. Taken over all heads,
that order would fetch each head's keys from memory again for every tile. So it holds within a section of heads whose
keys fit in L2 together.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.primitives.division import Divisor, divide, divisor
from warpsmith.runtime.arguments import WIDE


class Order(NamedTuple):
    """A kernel argument."""

    count: Any  # of all tiles
    tiles: Any  # of a head
    full_sections: Any
    section_tiles: Any  # this and the rest are Divisors
    section: Any  # its heads
    last_section: Any
    heads: Any  # of a sequence
    group: Any  # the heads that share keys


class Work(NamedTuple):
    batch: Any
    head: Any
    kv_head: Any
    rank: Any  # of the tile in its head


def make_order(batch: int, heads: int, group: int, tiles: int, section: int = 1) -> Order:
    """`section` is the most heads in one. The sections are made as equal as they can be."""
    total = batch * heads
    if total * tiles >= WIDE:
        raise ValueError(f"{total:,} heads of {tiles:,} tiles are too many: if max_q or max_k is loose, tighten it")
    section = max(1, ceil_div(total, max(1, ceil_div(total, section))))
    divisors = (divisor(max(1, one)) for one in (section * tiles, section, total % section, heads, group))
    return Order(total * tiles, tiles, total // section, *divisors)


@triton.jit
def locate(order: Order, index: tl.tensor) -> Work:
    section, within = divide(index, order.section_tiles)
    is_full = section < order.full_sections
    value = tl.where(is_full, order.section.value, order.last_section.value)
    reciprocal = tl.where(is_full, order.section.reciprocal, order.last_section.reciprocal)
    rank, member = divide(within, Divisor(value, reciprocal))
    batch, head = divide(section * order.section.value + member, order.heads)
    return Work(batch, head, divide(head, order.group)[0], rank)
