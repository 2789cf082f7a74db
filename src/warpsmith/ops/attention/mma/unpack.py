"""The last step for dQ: its float32 accumulator is scaled, rounded and put in order.

The accumulator holds each 16 queries as a warp's registers do, so that every atomic of the main kernel fills whole
sectors: [8 channels, which 8 queries, which of two neighbouring channels, query, pair of channels]. Several
copies of those 16 queries may follow each other, and are added in order.
"""

import triton
import triton.language as tl

from warpsmith.ops.attention.heads import Heads, store_rows
from warpsmith.ops.attention.order import Order, locate
from warpsmith.ops.attention.statistics import Statistics, line_of
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.masking import Batch, sequence_at

ROWS = tl.constexpr(32)


@triton.jit
def attention_mma_unpack(
    dq_acc: tl.tensor,
    q_grad: Heads,
    statistics: Statistics,
    batch: Batch,
    order: Order,
    scale: tl.tensor,
    COPIES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = q_grad.PADDED
    work = locate(order, tl.program_id(0))
    wait_for_previous_kernel(PDL)
    seq = sequence_at(batch, work.batch)
    top = work.rank * ROWS
    if top < seq.queries:
        first_line = line_of(statistics, work.batch, work.head, seq.q_start) + top
        strips = dq_acc + (first_line + 16 * tl.arange(0, ROWS // 16)[:, None]) * (COPIES * WIDTH)
        places = strips + tl.arange(0, 16 * WIDTH)[None, :]
        held = tl.load(places)
        for copy in tl.static_range(1, COPIES):
            held += tl.load(places + copy * 16 * WIDTH)
        held = tl.reshape(held, (ROWS // 16, WIDTH // 8, 2, 2, 8, 4))
        dq = tl.reshape(tl.permute(held, (0, 2, 4, 1, 5, 3)), (ROWS, WIDTH))
        queries = top + tl.arange(0, ROWS)[:, None]
        store_rows(q_grad, work.batch, work.head, seq.q_start + queries, queries < seq.queries, dq * scale)
