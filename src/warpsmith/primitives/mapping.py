"""The one kernel of every op that works element by element. The op is its FUNCTION."""

import triton
import triton.language as tl

from warpsmith.primitives.dependent_launch import wait_for_previous_kernel
from warpsmith.primitives.walk import Tile, Tiling, locate, read_all, with_cols, write_all


@triton.jit
def map_tile(inputs: tl.tuple, scalars: tl.tuple, outputs: tl.tuple, tile: Tile, FUNCTION: tl.constexpr) -> None:
    write_all(outputs, tile, FUNCTION(*read_all(inputs, tile), *scalars))


@triton.jit
def map_elements(
    inputs: tl.tuple,
    scalars: tl.tuple,
    outputs: tl.tuple,
    tiling: Tiling,
    FUNCTION: tl.constexpr,
    RAGGED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tile = locate(tiling, tl.program_id(0))
    wait_for_previous_kernel(PDL)
    # A mask that may end within a vector splits every access into elements. So only the last tile gets one.
    if RAGGED and tile.part + 1 < tiling.across.value:
        map_tile(inputs, scalars, outputs, with_cols(tile, tile.cols, tl.full((1, 1), True, tl.int1)), FUNCTION)
    else:
        map_tile(inputs, scalars, outputs, tile, FUNCTION)


@triton.jit
def copy(x: tl.tensor) -> tl.tuple:
    return (x,)


@triton.jit
def copy_arrays(sources: tl.tuple, targets: tl.tuple, counts: tl.tuple, TILE: tl.constexpr, PDL: tl.constexpr) -> None:
    """Several flat copies in one launch. The programs of each follow those of the last."""
    index = tl.program_id(0)
    wait_for_previous_kernel(PDL)
    for i in tl.static_range(len(sources)):
        start = index.to(tl.int64) * TILE
        places = start + tl.arange(0, TILE)
        if (index >= 0) & (start + TILE <= counts[i]):
            tl.store(targets[i] + places, tl.load(sources[i] + places).to(tl.float32))
        elif (index >= 0) & (start < counts[i]):
            inside = places < counts[i]
            tl.store(targets[i] + places, tl.load(sources[i] + places, mask=inside).to(tl.float32), mask=inside)
        index -= tl.cdiv(counts[i], TILE).to(tl.int32)
