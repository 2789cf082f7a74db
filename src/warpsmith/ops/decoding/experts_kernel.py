"""A mixture of experts for a few tokens, in Triton.

An *assignment* is one token's choice of one expert, numbered token by token. There are so few that nothing is sorted:
each program reads them all, and picks out those of its expert. An expert that no token chose is never read.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warpsmith.ops.elementwise.formulas import glu
from warpsmith.primitives.dependent_launch import let_next_kernel_start, wait_for_previous_kernel


class Weights(NamedTuple):
    """Of shape (experts, columns, K)."""

    pointer: Any
    expert_stride: Any
    column_stride: Any
    k_stride: Any
    bias: Any  # contiguous, or None


@triton.jit
def choose_experts(
    logits: tl.tensor,
    shares: tl.tensor,
    chosen: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE_TOP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has one token. Of equal logits, the first wins. A NaN among them makes every share NaN."""
    let_next_kernel_start(PDL)
    wait_for_previous_kernel(PDL)
    token, experts, ranks = tl.program_id(0), tl.arange(0, TILE_EXPERTS), tl.arange(0, TILE_TOP)
    scores = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, -float("inf")).to(tl.float32)
    odds = tl.exp(scores - tl.max(scores))

    # As integers that sort alike, so that one instruction finds a warp's largest. The least marks those that are out.
    OUT: tl.constexpr = -(2**31)
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    keys = tl.where(experts < EXPERTS, tl.maximum(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), OUT + 1), OUT)
    found = tl.zeros((TILE_TOP,), tl.int32)
    for rank in tl.static_range(TOP):
        best = tl.min(tl.where(keys == tl.max(keys), experts, EXPERTS))
        keys = tl.where(experts == best, OUT, keys)
        found = tl.where(ranks == rank, best, found)

    kept = tl.where(ranks < TOP, tl.gather(odds, found, 0), 0)
    total = tl.sum(kept) + 0 * tl.sum(odds) if RENORMALIZES else tl.sum(odds)
    tl.store(shares + token * TOP + ranks, kept / total, ranks < TOP)
    tl.store(chosen + token * TOP + ranks, found, ranks < TOP)


@triton.jit
def columns_of(n: tl.tensor, LAYOUT: tl.constexpr, TILE_N: tl.constexpr) -> tl.tuple:
    """This program's columns of a weight, and which of them exist. With a gate, two make each of the `n` results."""
    along = tl.arange(0, TILE_N)
    if LAYOUT is None:
        columns = tl.program_id(0) * TILE_N + along
        inside = columns < n
    elif LAYOUT == "interleaved":
        columns = tl.program_id(0) * TILE_N + along
        inside = columns < 2 * n
    else:
        results = tl.program_id(0) * (TILE_N // 2) + along % (TILE_N // 2)
        columns, inside = results + along // (TILE_N // 2) * n, results < n
    return columns, inside


@triton.jit
def factors_of(both: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """The gate and the other factor, from the columns that `columns_of` gives."""
    ROWS: tl.constexpr = both.shape[0]
    HALF: tl.constexpr = both.shape[1] // 2
    if LAYOUT == "interleaved":
        first, second = both.reshape(ROWS, HALF, 2).split()
    else:
        first, second = both.reshape(ROWS, 2, HALF).permute(0, 2, 1).split()
    return (second, first) if LAYOUT == "up_first" else (first, second)


@triton.jit
def multiply_by_experts(
    x: tl.tensor,
    chosen: tl.tensor,
    weights: Weights,
    gate: tl.tuple,
    out: tl.tensor,
    assignments: tl.tensor,
    experts: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    LAYOUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    A_ROW: tl.constexpr,
    BY_ASSIGNMENT: tl.constexpr,
    TILE_ASSIGNMENTS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`out` has a row for each assignment, and each row of `x` serves A_ROW of them.

    A program has some columns of one expert. If there are fewer assignments than experts, the grid is BY_ASSIGNMENT,
    and the first that names an expert does the work of all that do. The first product has a LAYOUT, and ends in a gate
    with the slope, the limit and the shift that `gate` holds.
    """
    # The first product lets no kernel start until the choices are made. So the later ones read them before they wait.
    if LAYOUT is not None:
        wait_for_previous_kernel(PDL)
    let_next_kernel_start(PDL)
    numbers = tl.arange(0, TILE_ASSIGNMENTS)
    choices = tl.load(chosen + numbers, numbers < assignments, -1)
    expert = tl.load(chosen + tl.program_id(1)) if BY_ASSIGNMENT else tl.program_id(1)
    is_mine = (choices == expert) & (expert >= 0) & (expert < experts)
    count = tl.sum(is_mine.to(tl.int32))
    if BY_ASSIGNMENT:
        count = tl.where(tl.min(tl.where(is_mine, numbers, assignments)) == tl.program_id(1), count, 0)
    ranks = tl.where(is_mine, tl.cumsum(is_mine.to(tl.int32), 0) - 1, -1)

    columns, inside = columns_of(n, LAYOUT, TILE_N)
    along = tl.arange(0, TILE_K)
    own = weights.pointer + expert.to(tl.int64) * weights.expert_stride
    own += columns[None, :] * weights.column_stride + along[:, None] * weights.k_stride
    if LAYOUT is None:
        wait_for_previous_kernel(PDL)
    for first in range(0, count, TILE_M):
        wanted = first + tl.arange(0, TILE_M)[:, None]
        rows = tl.sum(tl.where(ranks[None, :] == wanted, numbers[None, :], 0), 1, keep_dims=True)
        acc = tl.zeros((TILE_M, TILE_N), tl.float32)
        for start in range(0, k, TILE_K):
            depth = start + along
            tokens = tl.load(x + rows // A_ROW * k + depth[None, :], (wanted < count) & (depth[None, :] < k), 0)
            tile = tl.load(own + start * weights.k_stride, inside[None, :] & (depth[:, None] < k), 0)
            acc = tl.dot(tokens, tile, acc, input_precision="ieee")

        if weights.bias is not None:
            width = n if LAYOUT is None else 2 * n
            acc += tl.load(weights.bias + expert * width + columns, inside, 0).to(tl.float32)[None, :]
        if LAYOUT is None:
            results = acc
        else:
            opening, up = factors_of(acc, LAYOUT)
            results = glu(opening, up, gate[0], gate[1], gate[2], ACTIVATION)[0]
        places = tl.program_id(0) * results.shape[1] + tl.arange(0, results.shape[1])[None, :]
        tl.store(out + rows * n + places, results, (wanted < count) & (places < n))


@triton.jit
def mix_experts(
    outputs: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    n: tl.tensor,
    TOP: tl.constexpr,
    TILE_TOP: tl.constexpr,
    TILE_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each token's weighted sum. An expert that does not exist has written nothing, and adds nothing."""
    let_next_kernel_start(PDL)
    token, columns = tl.program_id(1), tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)
    ranks = tl.arange(0, TILE_TOP)[:, None]
    assignments = token * TOP + ranks
    choices = tl.load(chosen + assignments, ranks < TOP, -1)
    exists = (choices >= 0) & (choices < experts)
    factors = tl.load(shares + assignments, exists, 0).to(tl.float32)
    wait_for_previous_kernel(PDL)
    rows = tl.load(outputs + assignments * n + columns[None, :], exists & (columns[None, :] < n), 0)
    total = tl.sum(factors * rows, 0)
    if residual is not None:
        total += tl.load(residual + token * n + columns, columns < n).to(tl.float32)
    tl.store(out + token * n + columns, total, columns < n)
