"""The first launch of any backward pass. It finds the two numbers that each query needs."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warpsmith.ops.attention.heads import Heads, address, load_rows
from warpsmith.ops.attention.order import Order, locate
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.masking import Batch, Sequence, sequence_at
from warpsmith.primitives.online_softmax import peak_of

PADDING = tl.constexpr(128)  # the most queries in a tile of any backward kernel
ROWS = tl.constexpr(64)


class Statistics(NamedTuple):
    """A kernel argument. Each sequence is padded to whole tiles, with queries whose weights come out as zeros."""

    peaks: Any
    means: Any  # see `scoring.slopes_of`
    head: Any  # strides
    batch: Any


@triton.jit
def line_of(statistics: Statistics, batch: tl.tensor, head: tl.tensor, seq: Sequence) -> tl.tensor:
    """Where a head's first query is."""
    return head * statistics.head + batch * statistics.batch + (seq.q_start & -PADDING)


@triton.jit
def attention_statistics(
    grad: Heads,
    out: Heads,
    lse: Heads,
    lse_grad: Heads,
    statistics: Statistics,
    sums: tl.tensor,
    batch: Batch,
    order: Order,
    SUMS_WIDTH: tl.constexpr,
    FOLDS: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    """It also clears any `sums`, which have a row for each query."""
    work = locate(order, tl.program_id(0))
    wait_for_previous_kernel(STARTS_EARLY)
    seq, top = sequence_at(batch, work.batch), work.rank * ROWS
    if (top & -PADDING) < seq.queries:
        queries = top + tl.arange(0, ROWS)[:, None]
        place, inside = (work.batch, work.head, seq.q_start + queries), queries < seq.queries
        products = load_rows(grad, *place, inside).to(tl.float32) * load_rows(out, *place, inside).to(tl.float32)
        means = tl.sum(products, 1, keep_dims=True)
        if lse_grad is not False:  # the slope of the log-sum-exp in a score is that score's weight
            means -= tl.load(address(lse_grad, *place), mask=inside, other=0.0)
        peaks = peak_of(tl.load(address(lse, *place), mask=inside, other=float("-inf")), FOLDS)

        lines = line_of(statistics, work.batch, work.head, seq) + queries
        tl.store(statistics.peaks + lines, peaks)
        tl.store(statistics.means + lines, tl.where(peaks == float("inf"), 0.0, means))
        if sums is not False:
            tl.store(sums + lines * SUMS_WIDTH + tl.arange(0, SUMS_WIDTH)[None, :], 0.0)
