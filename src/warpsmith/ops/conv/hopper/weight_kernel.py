"""The weight's gradient on Hopper, in Gluon. It loads the boxes of `kernel.cuh`, and sums over their pixels.

A block takes a slice of the patches. Each of its two warpgroups takes one tap of 64 channels, and they share the
output's gradient. A patch's pixels are the rows of both operands, which wgmma transposes as it reads them.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from warpsmith.ops.conv.images import Array, at
from warpsmith.ops.gemm.variants.kernel import CONSUMER_REGISTERS, PRODUCER_REGISTERS
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.division import divide
from warpsmith.primitives.ring import claim, make_ring, receive, release_previous
from warpsmith.primitives.wgmma import indices, zeros
from warpsmith.runtime.triton.gluon_compat import barrier, tma_load

PATCH = gl.constexpr(64)  # pixels
RUN = gl.constexpr(64)  # channels: 128 bytes


class Job(NamedTuple):
    """A kernel argument."""

    x: Any  # descriptors: origins x N x H x W x C, and 1 x N x P x Q x filters
    out: Any
    count: Any  # of the patches
    across: Any  # Divisors: the tiles along the filters, and the patches along a row and down an image
    line: Any
    column: Any
    taps: Any  # down and across
    windows: Any
    runs: Any  # of the channels
    filters: Any


@gluon.jit
def corner_of(job: Job, patch: gl.tensor) -> gl.tuple:
    """Its first image, row and column."""
    rest, col = divide(patch, job.line)
    image, row = divide(rest, job.column)
    return image * job.x.block_shape[1], row * job.x.block_shape[2], col * job.x.block_shape[3]


@gluon.jit
def move_of(job: Job, tap_row: gl.tensor, tap_col: gl.tensor) -> gl.tuple:
    """The origin of the phase that a tap reads, and the rows and columns by which it moves a box there."""
    down, across = job.windows
    below = tap_row * down[1] + down[2]
    beside = tap_col * across[1] + across[2]
    halves = down[0] - 1  # the stride is 1 or 2, in both directions
    return (below & halves) * 2 * job.x.shape[3] + (beside & halves), below >> halves, beside >> halves


@gluon.jit
def slice_of(job: Job, slice_steps: gl.tensor) -> gl.tuple:
    """This block's first patch, how many it has, and its first filter."""
    first = gl.program_id(1) * slice_steps
    steps = gl.minimum(slice_steps, job.count - first)
    gl.assume(steps > 0)  # a path around the loop would make ptxas serialise every wgmma in it
    return first, steps, divide(gl.program_id(0), job.across)[1] * job.out.block_shape[4]


@gluon.jit
def run_of(job: Job, RANK: gl.constexpr) -> gl.tuple:
    """A warpgroup's tap and first channel. The last one's may be a tap too many."""
    run = 2 * divide(gl.program_id(0), job.across)[0] + RANK
    return run // job.runs, run % job.runs * RUN


@gluon.jit
def load(job: Job, pipeline: gl.tuple, slice_steps: gl.tensor) -> None:
    patches, grads, ring = pipeline
    first, steps, left = slice_of(job, slice_steps)
    moves = ()
    for i in gl.static_range(2):
        tap, channel = run_of(job, i)
        moves += (move_of(job, tap // job.taps[1], tap % job.taps[1]) + (channel,),)
    for step in range(steps):
        image, row, col = corner_of(job, first + step)
        slot = claim(ring, step, PATCH * (2 * RUN + job.out.block_shape[4]) * 2)
        for i in gl.static_range(2):
            origin, below, beside, channel = moves[i]
            corner = (origin, image, row + below, col + beside, channel)
            tma_load(job.x, corner, ring.full.index(slot), patches.index(2 * slot + i))
        tma_load(job.out, (0, image, row, col, left), ring.full.index(slot), grads.index(slot))


@gluon.jit
def clear_overhang(job: Job, patch: gl.tensor, pixels: gl.shared_memory_descriptor) -> None:
    """Beyond the output's edge the gradient arrives as zeros, but a tap may still meet the input there.

    Zeros would not stop an Inf or a NaN of the input's, so those pixels are cleared too.
    """
    ROWS: gl.constexpr = job.x.block_shape[2]
    COLS: gl.constexpr = job.x.block_shape[3]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    _, row, col = corner_of(job, patch)
    rows_left, cols_left = job.out.shape[2] - row, job.out.shape[3] - col
    if (rows_left < ROWS) | (cols_left < COLS):
        numbers = gl.arange(0, PATCH, gl.SliceLayout(1, LAYOUT))[:, None]
        exists = (numbers // COLS % ROWS < rows_left) & (numbers % COLS < cols_left)
        values = pixels.load(LAYOUT)
        pixels.store(gl.where(exists, values, gl.zeros_like(values)))
        hopper.fence_async_shared()  # wgmma reads through another proxy than these writes
        barrier()  # and must see those of every warp


@gluon.jit
def multiply(
    job: Job, pipeline: gl.tuple, slice_steps: gl.tensor, parts: Array, OVERHANGS: gl.constexpr, RANK: gl.constexpr
) -> None:
    patches, grads, ring = pipeline
    TILE_N: gl.constexpr = job.out.block_shape[4]
    first, steps, left = slice_of(job, slice_steps)

    # Main loop, over the patches.
    acc = zeros(RUN, TILE_N)
    for step in range(steps):
        slot = receive(ring, step)
        pixels = patches.index(2 * slot + RANK).reshape([PATCH, RUN])
        if OVERHANGS:
            clear_overhang(job, first + step, pixels)
        m_tile = pixels.permute((1, 0))
        n_tile = grads.index(slot).reshape([PATCH, TILE_N])
        issued = hopper.warpgroup_mma(m_tile, n_tile, acc, is_async=True)
        acc = hopper.warpgroup_mma_wait(1, deps=[issued])
        release_previous(ring, step, step > 0)
    acc = hopper.warpgroup_mma_wait(0, deps=[acc])

    # Epilogue.
    tap, channel = run_of(job, RANK)
    channels, filters = indices(acc, channel, left)
    inside = (channels < job.x.shape[4]) & (filters < job.filters) & (tap < job.taps[0] * job.taps[1])
    gl.store(at(parts, (gl.program_id(1), filters, tap, channels)), acc, mask=inside)


@gluon.jit
def conv_hopper_weight(
    job: Job, slice_steps: gl.tensor, parts: Array, OVERHANGS: gl.constexpr, STAGES: gl.constexpr
) -> None:
    """`job.out` is the output's gradient. `parts` is slices x filters x taps x channels."""
    patches = gl.allocate_shared_memory(job.x.dtype, [2 * STAGES] + job.x.block_shape, job.x.layout)
    grads = gl.allocate_shared_memory(job.x.dtype, [STAGES] + job.out.block_shape, job.out.layout)
    pipeline = (patches, grads, make_ring(STAGES, 2))
    wait_for_previous_kernel(True)
    gl.warp_specialize(
        [
            (multiply, (job, pipeline, slice_steps, parts, OVERHANGS, 0)),
            (multiply, (job, pipeline, slice_steps, parts, OVERHANGS, 1)),
            (load, (job, pipeline, slice_steps)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
