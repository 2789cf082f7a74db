"""The implicit GEMM on Hopper, in Gluon: the dense GEMM's pipeline, with TMA doing the gather.

The output is cut into patches of 64 pixels, each a box of images x rows x columns. At stride 1, what a patch reads
through one tap is the same box of the input, moved. TMA copies that box as the 64 rows of a wgmma operand, and fills
what lies outside the image with zeros, which is the padding. No thread computes an address or a mask.

At stride 2, a tap reads every other pixel: a box of one of the image's four phases. They differ only in where they
start, so each descriptor has a leading dimension that moves its origin by whole pixels.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from warpsmith.ops.conv.images import Array, finish
from warpsmith.ops.gemm.variants.kernel import CONSUMER_REGISTERS, PRODUCER_REGISTERS, wait_wgmma
from warpsmith.ops.gemm.variants.store import stage
from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.division import divide
from warpsmith.primitives.ring import claim, make_ring, receive, release_previous
from warpsmith.primitives.wgmma import indices, subtiles_of, zeros
from warpsmith.runtime.triton.gluon_compat import tma_load, tma_store

PATCH = gl.constexpr(64)  # pixels
RUN = gl.constexpr(64)  # channels or filters: 128 bytes


class Job(NamedTuple):
    """A kernel argument."""

    x: Any  # descriptors: origins x N x H x W x C, taps x filters x C, and origins x N x P x Q x filters
    weight: Any
    out: Any
    origin: Any  # of the output
    count: Any  # of the tiles; or for the weight's gradient, which has no `weight`, of the patches
    across: Any  # Divisors: the tiles along the filters, and the patches along a row and down an image
    line: Any
    column: Any
    taps: Any  # down and across
    windows: Any
    runs: Any  # of the channels
    filters: Any
    PATCHES: Any  # of a tile: one or two for each warpgroup


@gluon.jit
def corner_of(job: Job, patch: gl.tensor) -> gl.tuple:
    """Its first image, row and column. A patch beyond the last lies beyond the batch, where TMA moves nothing."""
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
def load(job: Job, pipeline: gl.tuple) -> None:
    patches, weights, ring = pipeline
    TILE_N: gl.constexpr = job.weight.block_shape[1]
    step = 0
    for tile in range(gl.program_id(0), job.count, gl.num_programs(0)):
        first, part = divide(tile, job.across)
        corners = ()
        for i in gl.static_range(job.PATCHES):
            corners += (corner_of(job, first * job.PATCHES + i),)
        for tap_row in range(job.taps[0]):
            for tap_col in range(job.taps[1]):
                origin, below, beside = move_of(job, tap_row, tap_col)
                for channel in range(0, job.runs * RUN, RUN):
                    slot = claim(ring, step, (job.PATCHES * PATCH + TILE_N) * RUN * 2)
                    landed = ring.full.index(slot)
                    tap = tap_row * job.taps[1] + tap_col
                    for i in gl.static_range(job.PATCHES):
                        image, row, col = corners[i]
                        to = patches.index(slot * job.PATCHES + i)
                        tma_load(job.x, (origin, image, row + below, col + beside, channel), landed, to)
                    tma_load(job.weight, (tap, part * TILE_N, channel), landed, weights.index(slot))
                    step += 1


@gluon.jit
def multiply(job: Job, pipeline: gl.tuple, bias: Array, ACTIVATION: gl.constexpr, RANK: gl.constexpr) -> None:
    patches, weights, ring = pipeline
    TILE_N: gl.constexpr = job.weight.block_shape[1]
    OWN: gl.constexpr = job.PATCHES // 2
    staging = gl.allocate_shared_memory(job.out.dtype, [2] + job.out.block_shape, job.out.layout)
    steps = job.taps[0] * job.taps[1] * job.runs
    gl.assume(steps > 0)  # a path around the loop would make ptxas serialise every wgmma in it
    step = 0
    turn = 0  # of the two staging buffers
    for tile in range(gl.program_id(0), job.count, gl.num_programs(0)):
        # Main loop, over the taps and the runs of channels.
        accs = (zeros(PATCH, TILE_N),) * OWN
        for k in range(steps):
            slot = receive(ring, step)
            n_tile = weights.index(slot).reshape([TILE_N, RUN]).permute((1, 0))
            issued = ()
            for i in gl.static_range(OWN):
                m_tile = patches.index(slot * job.PATCHES + RANK * OWN + i).reshape([PATCH, RUN])
                issued += (hopper.warpgroup_mma(m_tile, n_tile, accs[i], is_async=True),)
            accs = wait_wgmma(issued, 1)
            release_previous(ring, step, k > 0)
            step += 1
        accs = wait_wgmma(accs, 0)
        release_previous(ring, step, True)

        # Epilogue.
        first, part = divide(tile, job.across)
        for i in gl.static_range(OWN):
            image, row, col = corner_of(job, first * job.PATCHES + RANK * OWN + i)
            _, filters = indices(accs[i], 0, part * TILE_N)
            subtiles = subtiles_of(finish(accs[i], bias, filters, filters < job.filters, ACTIVATION), RUN)
            for j in gl.static_range(len(subtiles)):
                buffer = staging.index(turn % 2)
                stage(subtiles[j], buffer.reshape([PATCH, RUN]), 2)
                tma_store(job.out, (job.origin, image, row, col, part * TILE_N + j * RUN), buffer)
                turn += 1
    tma.store_wait(0)  # shared memory must outlive the stores that read it


@gluon.jit
def conv_hopper(job: Job, bias: Array, ACTIVATION: gl.constexpr, STAGES: gl.constexpr) -> None:
    patches = gl.allocate_shared_memory(job.x.dtype, [STAGES * job.PATCHES] + job.x.block_shape, job.x.layout)
    weights = gl.allocate_shared_memory(job.x.dtype, [STAGES] + job.weight.block_shape, job.weight.layout)
    pipeline = (patches, weights, make_ring(STAGES, 2))
    wait_for_previous_kernel(True)
    gl.warp_specialize(
        [
            (multiply, (job, pipeline, bias, ACTIVATION, 0)),
            (multiply, (job, pipeline, bias, ACTIVATION, 1)),
            (load, (job, pipeline)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
