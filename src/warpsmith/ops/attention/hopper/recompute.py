"""What the Hopper backward kernels share: a block's tile, its steps, and its masked scores.

A block keeps a tile of keys and streams queries (BY_KEYS), or keeps queries and streams keys. Each of its two consumer
warpgroups has SIDE of what it keeps, and those are the rows of its S, P, dP and dS.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warpsmith.ops.attention.hopper.masks import Corner, Masks, add_bias, hide, load_bits
from warpsmith.ops.attention.order import Order, locate
from warpsmith.ops.attention.scoring import Scoring, scores_of
from warpsmith.ops.attention.statistics import ROWS as FLAGGED_ROWS
from warpsmith.ops.attention.statistics import Statistics, line_of
from warpsmith.ops.attention.summary import visit, visits_of
from warpsmith.primitives.division import Divisor, divide
from warpsmith.primitives.masking import Batch, sequence_at
from warpsmith.primitives.wgmma import indices
from warpsmith.runtime.triton.gluon_compat import tma_load

SIDE = gl.constexpr(64)

# Of the numbers that each query has. The last is there only with dropout.
OFFSETS, DELTA, WORDS = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


class Tile(NamedTuple):
    work: Any
    seq: Any
    start: Any  # the first of what it keeps
    visits: Any
    members: Any  # a Divisor: the heads of queries that it takes at each block
    steps: Any


class Step(NamedTuple):
    corner: Any  # of one warpgroup's block
    is_partial: Any
    line: Any  # the index of its first query in the statistics


@gluon.jit
def plan_tile(
    order: Order,
    batch: Batch,
    masks: Masks,
    members: Divisor,
    TILE: gl.constexpr,
    COLS: gl.constexpr,
    BY_KEYS: gl.constexpr,
) -> Tile:
    """Under a causal mask the first keys and the last queries have the most work, so they are scheduled first."""
    work = locate(order, gl.program_id(0))
    seq = sequence_at(batch, work.batch)
    start = (work.rank if BY_KEYS else order.tiles - 1 - work.rank) * TILE
    visits = visits_of(masks.summary, work.batch, work.head, seq, start, TILE, COLS, BY_KEYS)
    steps = visits.count * members.value
    if not BY_KEYS:
        steps = gl.where(start < seq.queries, steps, 0)
    return Tile(work, seq, start, visits, members, steps)


@gluon.jit
def step_at(
    tile: Tile,
    masks: Masks,
    statistics: Statistics,
    step: gl.tensor,
    RANK: gl.constexpr,
    COLS: gl.constexpr,
    BY_KEYS: gl.constexpr,
) -> Step:
    work, kept = tile.work, tile.start + unhoisted(RANK, step) * SIDE  # or the band's edges would hold registers
    if statistics.turns is not False:  # see `backward.wait_for_turn`
        step = tile.steps - 1 - step
    if BY_KEYS:
        number, member = divide(step, tile.members)
        streamed, flags = visit(masks.summary, tile.visits, number, COLS)
        corner = Corner(work.batch, work.head * tile.members.value + member, streamed, kept)
    else:
        streamed, flags = visit(masks.summary, tile.visits, step, COLS)
        corner = Corner(work.batch, work.head, kept, streamed)
    line = line_of(statistics, work.batch, corner.head, tile.seq.q_start).to(gl.int32) + corner.query
    return Step(corner, flags >> RANK & 1 != 0, line)


@gluon.jit
def unhoisted(INDEX: gl.constexpr, step: gl.tensor) -> gl.tensor:
    """INDEX, in a form that seems to depend on the step, although `step >> 30` is 0.

    The compiler would otherwise hoist dozens of wgmma's descriptors out of the loop, and keep them in registers.
    """
    return INDEX + (step >> 30)


@gluon.jit
def load_numbers(
    numbers: gl.tuple, line: gl.tensor, landed: gl.shared_memory_descriptor, buffers: gl.tuple, slot: gl.tensor
) -> None:
    for i in gl.static_range(len(numbers)):
        tma_load(numbers[i], [line], landed, buffers[i].index(slot))


@gluon.jit
def as_row(buffers: gl.tuple, WHICH: gl.constexpr, slot: gl.tensor, like: gl.tensor) -> gl.tensor:
    return buffers[WHICH].index(slot).load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def any_shift(tile: Tile, statistics: Statistics, BY_KEYS: gl.constexpr) -> gl.tensor:
    """Whether any query that the tile may meet has a shift. Nearly always none has, which saves an instruction a score.

    It is asked once a tile. In the main loop, a load would wait behind the previous step's atomics.
    """
    CHUNK: gl.constexpr = 128
    IN_EVERY_WARP: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
    work, seq = tile.work, tile.seq
    first = 0 if BY_KEYS else tile.start // FLAGGED_ROWS
    end = gl.cdiv(seq.queries if BY_KEYS else gl.minimum(seq.queries, tile.start + 2 * SIDE), FLAGGED_ROWS)
    found = gl.zeros([CHUNK], gl.int32, IN_EVERY_WARP)
    for member in range(tile.members.value):
        line = line_of(statistics, work.batch, work.head * tile.members.value + member, seq.q_start)
        for done in range(first, end, CHUNK):
            places = done + gl.arange(0, CHUNK, IN_EVERY_WARP)
            found |= gl.load(statistics.flags + line // FLAGGED_ROWS + places, mask=places < end, other=0)
    return gl.max(found, 0) != 0


@gluon.jit
def shifted_scores(
    qk: gl.tensor,
    tile: Tile,
    at: Step,
    is_shifted: gl.tensor,
    statistics: Statistics,
    scoring: Scoring,
    masks: Masks,
    bias: gl.base_value,
    bias_slot: gl.tensor,
    BY_KEYS: gl.constexpr,
) -> gl.tuple:
    """Returns the masked S less each query's shift, and the softcap's derivative."""
    words = load_bits(masks, at.corner, at.is_partial, qk, BY_KEYS)
    scores, dcap = scores_of(qk, scoring, False)
    scores = add_bias(scores, masks, at.corner, bias, bias_slot, BY_KEYS)
    scores = hide(scores, tile.seq, at.corner, at.is_partial, words, BY_KEYS)
    if is_shifted:
        scores -= gl.load(statistics.shifts + at.line + indices(scores, 0, 0)[1 if BY_KEYS else 0])
    return scores, dcap
