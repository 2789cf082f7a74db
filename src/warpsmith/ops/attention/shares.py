"""Sums dK or dV over the blocks that shared a group's heads.

A block that takes all the heads of a group is that many times longer, and there are that many times fewer. With few
heads of keys, most of the GPU would wait for the last ones. So a group may be cut into shares, each with its own
dK and dV.
"""

import triton
import triton.language as tl

from warpsmith.ops.attention.heads import Heads, load_rows, store_rows
from warpsmith.ops.attention.order import Order, locate
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.masking import Batch, sequence_at

ROWS = tl.constexpr(16)


@triton.jit
def attention_sum_shares(
    shares: tl.tuple, grads: tl.tuple, batch: Batch, order: Order, count: tl.tensor, PDL: tl.constexpr
) -> None:
    work = locate(order, tl.program_id(0))
    wait_for_previous_kernel(PDL)
    seq = sequence_at(batch, work.batch)
    keys = work.rank * ROWS + tl.arange(0, ROWS)[:, None]
    for i in tl.static_range(2):
        sum_rows(shares[i], grads[i], work.batch, work.head, seq.k_start + keys, keys < seq.keys, count)


@triton.jit
def sum_rows(
    shares: Heads, grad: Heads, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, inside: tl.tensor, count: tl.tensor
) -> None:
    total = tl.zeros((ROWS, grad.PADDED), tl.float32)
    for share in range(count):
        total += load_rows(shares, batch, head * count + share, rows, inside)
    store_rows(grad, batch, head, rows, inside, total)
