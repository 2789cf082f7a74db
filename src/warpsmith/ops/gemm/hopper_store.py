"""The Hopper GEMM's epilogue, which takes a tile from registers to memory in strips.

Staging a whole tile would take the shared memory of a pipeline stage or more. A strip takes a quarter
of that, and TMA stores one while the next is converted, and the last while the next tile is multiplied.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from warpsmith.ops.gemm.epilogue import Epilogue, add_c, for_backward, load_bias
from warpsmith.ops.gemm.schedule import Work
from warpsmith.primitives.activations import activate
from warpsmith.primitives.strided import Strided, addresses
from warpsmith.primitives.tiles import Tiles, allocate_tiles, as_matrix, store_tile
from warpsmith.primitives.wgmma import indices
from warpsmith.runtime.gluon_compat import barrier


class Sink(NamedTuple):
    """A kernel argument. The outputs are Tiles, or Strided if BUFFERS is 0 because TMA cannot reach them."""

    out: Any
    saved: Any
    STRIP: Any  # how many of an accumulator's columns are stored at a time
    BUFFERS: Any
    ROW_MAJOR: Any


@gluon.jit
def allocate_staging(sink: Sink) -> gl.shared_memory_descriptor:
    """One consumer's buffers, or 0 if it needs none."""
    return allocate_tiles(sink.out, sink.BUFFERS) if sink.BUFFERS > 0 else 0


@gluon.jit
def bias_for(total: gl.tensor, epilogue: Epilogue, col: gl.tensor, SWAP: gl.constexpr) -> gl.tensor:
    """The bias from column `col` on, shaped and laid out to be added to the accumulator `total`."""
    if epilogue.bias is None:
        return gl.to_tensor(0.0)  # free: it turns the multiplication by alpha into a multiply-add
    else:
        rows, cols = indices(total, col, col)
        return load_bias(epilogue, rows if SWAP else cols)


@gluon.jit
def stage(strip: gl.tensor, buffer: gl.shared_memory_descriptor, BUFFERS: gl.constexpr) -> None:
    """Makes a strip ready for a TMA store, in one of BUFFERS that take turns."""
    strip = strip.to(buffer.dtype)
    tma.store_wait(BUFFERS - 1)  # the last store from this buffer has read it,
    barrier()  # which only the thread that issued it knows
    buffer.store(strip)
    hopper.fence_async_shared()  # TMA reads through another proxy than these writes
    barrier()  # and must see those of every warp


@gluon.jit
def by_tma(
    strip: gl.tensor,
    out: Tiles,
    slab: gl.tensor,
    row: gl.tensor,
    col: gl.tensor,
    staging: gl.shared_memory_descriptor,
    turn: gl.tensor,
) -> None:
    BUFFERS: gl.constexpr = staging.shape[0]
    buffer = staging.index(turn % BUFFERS)
    stage(strip, as_matrix(out, buffer, False), BUFFERS)
    store_tile(out, slab, row, col, buffer)


@gluon.constexpr_function
def coalesced(shape: gl.constexpr, row_major: gl.constexpr) -> gl.BlockedLayout:
    """Unaligned rows allow no vector stores, so a warp's lanes take neighbouring elements instead."""
    if row_major:
        lanes = min(32, shape[1])
        return gl.BlockedLayout([1, 1], [32 // lanes, lanes], [4, 1], [1, 0])
    lanes = min(32, shape[0])
    return gl.BlockedLayout([1, 1], [lanes, 32 // lanes], [1, 4], [0, 1])


@gluon.jit
def by_pointers(
    strip: gl.tensor,
    out: Strided,
    slab: gl.tensor,
    row: gl.tensor,
    col: gl.tensor,
    epilogue: Epilogue,
    ROW_MAJOR: gl.constexpr,
) -> None:
    strip = gl.convert_layout(strip.to(out.base.dtype.element_ty), coalesced(strip.shape, ROW_MAJOR))
    rows, cols = indices(strip, row, col)
    gl.store(addresses(out, slab, rows, cols), strip, mask=(rows < epilogue.m) & (cols < epilogue.n))


@gluon.jit
def store(
    strips: gl.tuple,
    sink: Sink,
    epilogue: Epilogue,
    work: Work,
    top: gl.tensor,
    left: gl.tensor,
    staging: gl.shared_memory_descriptor,
    tiles_done: gl.tensor,
    SWAP: gl.constexpr,
) -> None:
    """The strips already hold alpha and the bias. `top` and `left` are as wgmma sees the tile."""
    OUTPUTS: gl.constexpr = 1 if sink.saved is None else 2
    for i in gl.static_range(len(strips)):
        if SWAP:
            strip, row, col = gl.permute(strips[i], (1, 0)), left + i * sink.STRIP, top
        else:
            strip, row, col = strips[i], top, left + i * sink.STRIP
        rows, cols = indices(strip, row, col)
        strip = add_c(epilogue, strip, work.batch, rows, cols)
        for j in gl.static_range(OUTPUTS):
            value = activate(strip, epilogue.ACTIVATION) if j == 0 else for_backward(strip)
            if sink.BUFFERS > 0:
                by_tma(value, sink[j], work.slab, row, col, staging, (tiles_done * len(strips) + i) * OUTPUTS + j)
            else:
                by_pointers(value, sink[j], work.slab, row, col, epilogue, sink.ROW_MAJOR)
