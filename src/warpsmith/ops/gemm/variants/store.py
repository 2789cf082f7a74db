"""The variants' epilogue, which takes a tile from registers to memory a subtile at a time.

Staging a whole tile would take the shared memory of a pipeline stage or more. A subtile takes a quarter of that, and
TMA stores one while the next is converted, and the last while the next tile is multiplied.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from warpsmith.ops.gemm.shared.epilogue import Epilogue, add_c, for_backward, load_bias
from warpsmith.ops.gemm.shared.schedule import Work
from warpsmith.primitives.activations import activate
from warpsmith.primitives.strided import Strided, addresses
from warpsmith.primitives.tiles import Tiles, allocate_tiles, as_matrix, store_tile
from warpsmith.primitives.wgmma import indices
from warpsmith.runtime.triton.gluon_compat import barrier


class Sink(NamedTuple):
    """A kernel argument. The outputs are Tiles, or Strided if BUFFERS is 0 because TMA cannot reach them."""

    out: Any
    saved: Any
    SUBTILE: Any  # how many of an accumulator's columns are stored at a time
    BUFFERS: Any
    ROW_MAJOR: Any


@gluon.jit
def allocate_staging(sink: Sink) -> gl.shared_memory_descriptor:
    """One consumer's buffers, or 0 if it needs none."""
    return allocate_tiles(sink.out, sink.BUFFERS) if sink.BUFFERS > 0 else 0


@gluon.jit
def bias_for(acc: gl.tensor, epilogue: Epilogue, col: gl.tensor, SWAP: gl.constexpr) -> gl.tensor:
    """The bias from column `col` on, shaped and laid out to be added to the accumulator `acc`."""
    if epilogue.bias is None:
        return gl.to_tensor(0.0)  # free: it turns the multiplication by alpha into a multiply-add
    else:
        rows, cols = indices(acc, col, col)
        return load_bias(epilogue, rows if SWAP else cols)


@gluon.jit
def stage(subtile: gl.tensor, buffer: gl.shared_memory_descriptor, BUFFERS: gl.constexpr) -> None:
    """Makes a subtile ready for a TMA store, in one of BUFFERS that take turns."""
    subtile = subtile.to(buffer.dtype)
    tma.store_wait(BUFFERS - 1)  # the last store from this buffer has read it,
    barrier()  # which only the thread that issued it knows
    buffer.store(subtile)
    hopper.fence_async_shared()  # TMA reads through another proxy than these writes
    barrier()  # and must see those of every warp


@gluon.jit
def store_by_tma(
    subtile: gl.tensor,
    out: Tiles,
    slab: gl.tensor,
    row: gl.tensor,
    col: gl.tensor,
    staging: gl.shared_memory_descriptor,
    turn: gl.tensor,
) -> None:
    BUFFERS: gl.constexpr = staging.shape[0]
    buffer = staging.index(turn % BUFFERS)
    stage(subtile, as_matrix(out, buffer, False), BUFFERS)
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
def store_by_pointers(
    subtile: gl.tensor,
    out: Strided,
    slab: gl.tensor,
    row: gl.tensor,
    col: gl.tensor,
    epilogue: Epilogue,
    ROW_MAJOR: gl.constexpr,
) -> None:
    subtile = gl.convert_layout(subtile.to(out.base.dtype.element_ty), coalesced(subtile.shape, ROW_MAJOR))
    rows, cols = indices(subtile, row, col)
    gl.store(addresses(out, slab, rows, cols), subtile, mask=(rows < epilogue.m) & (cols < epilogue.n))


@gluon.jit
def store(
    subtiles: gl.tuple,
    sink: Sink,
    epilogue: Epilogue,
    work: Work,
    top: gl.tensor,
    left: gl.tensor,
    staging: gl.shared_memory_descriptor,
    tiles_done: gl.tensor,
    SWAP: gl.constexpr,
) -> None:
    """The subtiles already hold alpha and the bias. `top` and `left` are as wgmma sees the tile."""
    OUTPUTS: gl.constexpr = 1 if sink.saved is None else 2
    for i in gl.static_range(len(subtiles)):
        if SWAP:
            subtile = gl.permute(subtiles[i], (1, 0))
            row, col = left + i * sink.SUBTILE, top
        else:
            subtile = subtiles[i]
            row, col = top, left + i * sink.SUBTILE
        rows, cols = indices(subtile, row, col)
        subtile = add_c(epilogue, subtile, work.batch, rows, cols)
        for j in gl.static_range(OUTPUTS):
            value = activate(subtile, epilogue.ACTIVATION) if j == 0 else for_backward(subtile)
            if sink.BUFFERS > 0:
                turn = (tiles_done * len(subtiles) + i) * OUTPUTS + j
                store_by_tma(value, sink[j], work.slab, row, col, staging, turn)
            else:
                store_by_pointers(value, sink[j], work.slab, row, col, epilogue, sink.ROW_MAJOR)
