"""Attention's backward pass on Hopper with a launch for each gradient, for heads whose dK and dV fill the registers.

Each launch is shaped like the forward pass: a block keeps 128 tokens of one side, and streams the other side past them.
The two directions are mirror images, so one kernel serves both. X is what makes the scores, and Y what makes dP:

                 kept X, Y    streamed X, Y    S^T or S       dP^T or dP      X's gradient    Y's gradient
    BY_KEYS      K, V         Q, dO            K Q^T          V dO^T          dK += dS^T Q    dV += P^T dO
    otherwise    Q, dO        K, V             Q K^T          dO V^T          dQ += dS K

That is seven matmuls where `backward.py` has five, or eight if dK and dV need a launch each. In return there are no
atomics and no float32 copy of dQ, and a head costs its own width. A warpgroup waits for each matmul in turn, while the
other warpgroup keeps the tensor cores busy.

Heads wider than 256 leave room to keep only 64 tokens. Both warpgroups then compute the same S and dP, and each
accumulates half of the gradient's channels.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from warpsmith.ops.attention.dropout import kept_scale
from warpsmith.ops.attention.hopper.boxes import Tokens, allocate, store_box
from warpsmith.ops.attention.hopper.masks import Corner, Masks, allocate_bias, bias_bytes, drop, load_bias
from warpsmith.ops.attention.hopper.parts import (
    accumulators,
    allocate_parts,
    bytes_of,
    finish,
    issue_over_channels,
    issue_over_tokens,
    load_parts,
    matrices,
    operands,
    wait_for_all,
)
from warpsmith.ops.attention.hopper.recompute import (
    DELTA,
    OFFSETS,
    SIDE,
    WORDS,
    Step,
    Tile,
    any_shift,
    as_row,
    load_numbers,
    plan_tile,
    shifted_scores,
    step_at,
    unhoisted,
)
from warpsmith.ops.attention.order import Order
from warpsmith.ops.attention.scoring import Scoring, recompute_p
from warpsmith.ops.attention.statistics import Statistics
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.division import Divisor
from warpsmith.primitives.masking import Batch
from warpsmith.primitives.ring import barriers, claim, make_ring, receive, release, wait_until_free
from warpsmith.primitives.wgmma import indices


class Tensors(NamedTuple):
    """A kernel argument. All but `numbers` are tuples of `parts.Part`, empty if this launch has no use for them."""

    kept_x: Any
    kept_y: Any
    x: Any
    y: Any
    x_grad: Any
    y_grad: Any
    numbers: Any  # of each query: TMA descriptors if queries are streamed, and pointers if they are kept


class Pipeline(NamedTuple):
    kept_x: Any  # these two have a buffer for each SIDE tokens, through which the gradients also go out
    kept_y: Any
    kept_full: Any
    x: Any
    bias: Any  # these two come with X
    numbers: Any
    x_ring: Any
    y: Any
    y_ring: Any


@gluon.jit
def tokens_of(tile: Tile, head: gl.tensor, OF_KEYS: gl.constexpr) -> Tokens:
    if OF_KEYS:
        return Tokens(tile.work.batch, head, tile.seq.k_start, tile.seq.keys)
    else:
        return Tokens(tile.work.batch, head, tile.seq.q_start, tile.seq.queries)


@gluon.jit
def load(
    tensors: Tensors, pipeline: Pipeline, tile: Tile, statistics: Statistics, masks: Masks, BY_KEYS: gl.constexpr
) -> None:
    """The producer."""
    COLS: gl.constexpr = pipeline.x[0].shape[-2]
    SIDES: gl.constexpr = pipeline.kept_x[0].shape[0]
    NUMBER_BYTES: gl.constexpr = len(pipeline.numbers) * COLS * 4
    kept = tokens_of(tile, tile.work.kv_head if BY_KEYS else tile.work.head, BY_KEYS)
    kept_full = pipeline.kept_full.index(0)
    mbarrier.expect(kept_full, SIDES * (bytes_of(tensors.kept_x) + bytes_of(tensors.kept_y)))
    for i in gl.static_range(SIDES):
        load_parts(tensors.kept_x, kept, tile.start + i * SIDE, kept_full, pipeline.kept_x, i)
        load_parts(tensors.kept_y, kept, tile.start + i * SIDE, kept_full, pipeline.kept_y, i)

    for step in range(tile.steps):
        at = step_at(tile, masks, statistics, step, 0, COLS, BY_KEYS)
        batch, head, query, key = at.corner
        streamed = tokens_of(tile, head if BY_KEYS else tile.work.kv_head, not BY_KEYS)
        row = query if BY_KEYS else key
        slot = claim(pipeline.x_ring, step, bytes_of(tensors.x) + SIDES * bias_bytes(masks.bias) + NUMBER_BYTES)
        full = pipeline.x_ring.full.index(slot)
        load_parts(tensors.x, streamed, row, full, pipeline.x, slot)
        for i in gl.static_range(SIDES):
            top, left = (query, key + i * SIDE) if BY_KEYS else (query + i * SIDE, key)
            load_bias(masks, Corner(batch, head, top, left), full, pipeline.bias, SIDES * slot + i)
        if BY_KEYS:
            load_numbers(tensors.numbers, at.line, full, pipeline.numbers, slot)
        slot = claim(pipeline.y_ring, step, bytes_of(tensors.y))
        load_parts(tensors.y, streamed, row, pipeline.y_ring.full.index(slot), pipeline.y, slot)


@gluon.jit
def number_of(
    tensors: Tensors, pipeline: Pipeline, WHICH: gl.constexpr, at: Step, slot: gl.tensor, like: gl.tensor
) -> gl.tensor:
    """One of each query's numbers, as a row if queries are streamed, and as a column if they are kept."""
    if len(pipeline.numbers) > 0:
        return as_row(pipeline.numbers, WHICH, slot, like)
    else:
        return gl.load(tensors.numbers[WHICH] + at.line + indices(like, 0, 0)[0])


@gluon.jit
def own_parts(parts: gl.tuple, RANK: gl.constexpr, SIDES: gl.constexpr) -> gl.tuple:
    """Those that this warpgroup accumulates a gradient for."""
    if SIDES == 2 or len(parts) == 0:
        return parts
    else:
        return (parts[RANK],)


@gluon.jit
def store_grad(
    grad: gl.tuple, tokens: Tokens, row: gl.tensor, accs: gl.tuple, buffers: gl.tuple, SLOT: gl.constexpr
) -> None:
    for i in gl.static_range(len(grad)):
        store_box(grad[i].descriptor, tokens, row, grad[i].channel, accs[i], buffers[i].index(SLOT))


@gluon.jit
def compute_grads(
    tensors: Tensors,
    pipeline: Pipeline,
    tile: Tile,
    statistics: Statistics,
    scoring: Scoring,
    masks: Masks,
    RANK: gl.constexpr,
    BY_KEYS: gl.constexpr,
) -> None:
    """A consumer."""
    # Prologue.
    COLS: gl.constexpr = pipeline.x[0].shape[-2]
    DTYPE: gl.constexpr = pipeline.x[0].dtype
    WANTS_X: gl.constexpr = len(tensors.x_grad) > 0
    WANTS_Y: gl.constexpr = len(tensors.y_grad) > 0
    SIDES: gl.constexpr = pipeline.kept_x[0].shape[0]
    OWN: gl.constexpr = RANK % SIDES
    dx = accumulators(own_parts(pipeline.x, RANK, SIDES), SIDE) if WANTS_X else ()
    dy = accumulators(own_parts(pipeline.y, RANK, SIDES), SIDE) if WANTS_Y else ()
    is_shifted = any_shift(tile, statistics, BY_KEYS)
    mbarrier.wait(pipeline.kept_full.index(0), 0)

    # Main loop.
    for step in range(tile.steps):
        at = step_at(tile, masks, statistics, step, OWN, COLS, BY_KEYS)

        # S, and from it P.
        slot = receive(pipeline.x_ring, step)
        x = matrices(pipeline.x, slot)
        qk_async = issue_over_channels(matrices(pipeline.kept_x, unhoisted(OWN, step)), x)
        qk = hopper.warpgroup_mma_wait(0, deps=[qk_async])
        scores, dcap = shifted_scores(
            qk, tile, at, is_shifted, statistics, scoring, masks, pipeline.bias, SIDES * slot + OWN, BY_KEYS
        )
        p = recompute_p(scores, number_of(tensors, pipeline, OFFSETS, at, slot, qk), scoring)
        if WANTS_Y:
            if scoring.dropout is False:
                p_operands = operands(p, dy, DTYPE)
            else:
                words = number_of(tensors, pipeline, WORDS, at, slot, qk)
                p_operands = operands(drop(p, scoring.dropout, words, at.corner.key, BY_KEYS), dy, DTYPE)
        if not WANTS_X:
            hopper.fence_async_shared()  # TMA will refill the numbers, through the async proxy
            release(pipeline.x_ring, step)

        # dV += P^T dO, and dP.
        y = matrices(pipeline.y, receive(pipeline.y_ring, step))
        in_flight = ()
        if WANTS_Y:
            in_flight += issue_over_tokens(p_operands, own_parts(y, RANK, SIDES), dy) + p_operands[:1]
        if WANTS_X:
            in_flight += (issue_over_channels(matrices(pipeline.kept_y, unhoisted(OWN, step)), y),)
        done = wait_for_all(in_flight)
        dy = done[: len(dy)]
        release(pipeline.y_ring, step)

        # dS = P * (dP - D), and then dK += dS^T Q or dQ += dS K.
        if WANTS_X:
            dp = done[len(done) - 1]
            if WANTS_Y and scoring.dropout is False:  # P was kept only in 16 bits, which frees registers
                p = gl.convert_layout(done[len(dy)], dp.type.layout, assert_trivial=True)
            if scoring.dropout is not False:
                words = number_of(tensors, pipeline, WORDS, at, slot, qk)
                dp = drop(dp, scoring.dropout, words, at.corner.key, BY_KEYS) * kept_scale(scoring.dropout)
            ds = p * (dp - number_of(tensors, pipeline, DELTA, at, slot, qk)) * dcap
            ds_operands = operands(ds, dx, DTYPE)
            if BY_KEYS:
                hopper.fence_async_shared()  # as above. Between a wgmma and its wait, it would crash ptxas 12
            dx = finish(issue_over_tokens(ds_operands, own_parts(x, RANK, SIDES), dx), ds_operands)
            release(pipeline.x_ring, step)

    # Epilogue.
    if SIDES == 1:  # the other warpgroup must be done with what we are about to overwrite
        wait_until_free(pipeline.x_ring, tile.steps - 1 + pipeline.x[0].shape[0])
    kept = tokens_of(tile, tile.work.head, BY_KEYS)
    row = tile.start + OWN * SIDE
    dx = [acc * scoring.scale for acc in dx]
    dy = [acc * kept_scale(scoring.dropout) for acc in dy]
    store_grad(own_parts(tensors.x_grad, RANK, SIDES), kept, row, dx, own_parts(pipeline.kept_x, RANK, SIDES), OWN)
    store_grad(own_parts(tensors.y_grad, RANK, SIDES), kept, row, dy, own_parts(pipeline.kept_y, RANK, SIDES), OWN)
    tma.store_wait(0)  # shared memory must outlive the stores that read it


@gluon.jit
def attention_hopper_separate(
    tensors: Tensors,
    statistics: Statistics,
    batch: Batch,
    order: Order,
    members: Divisor,
    scoring: Scoring,
    masks: Masks,
    SIDES: gl.constexpr,
    X_STAGES: gl.constexpr,
    Y_STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
    BY_KEYS: gl.constexpr,
) -> None:
    """REGISTERS are a consumer's. The three warpgroups have 504 for each thread among them."""
    pipeline = Pipeline(
        allocate_parts(tensors.kept_x, SIDES),
        allocate_parts(tensors.kept_y if len(tensors.kept_y) > 0 else tensors.y_grad, SIDES),
        barriers(1, 1),
        allocate_parts(tensors.x, X_STAGES),
        allocate_bias(masks, SIDES * X_STAGES),
        [allocate(one, X_STAGES) for one in tensors.numbers] if BY_KEYS else (),
        make_ring(X_STAGES, 2),
        allocate_parts(tensors.y, Y_STAGES),
        make_ring(Y_STAGES, 2),
    )
    wait_for_previous_kernel(True)
    tile = plan_tile(order, batch, masks, members, SIDES * SIDE, pipeline.x[0].shape[-2], BY_KEYS)
    gl.warp_specialize(
        [
            (compute_grads, (tensors, pipeline, tile, statistics, scoring, masks, 0, BY_KEYS)),
            (compute_grads, (tensors, pipeline, tile, statistics, scoring, masks, 1, BY_KEYS)),
            (load, (tensors, pipeline, tile, statistics, masks, BY_KEYS)),
        ],
        [4, 1],
        [REGISTERS, 504 - 2 * REGISTERS],
    )
