"""The order in which blocks visit the tiles of a batch of matrices.

A matrix is cut into bands of a few tile rows, or columns, and each band is swept from end to end. Blocks
that run together then cover a squarish patch, and share its operands in L2.
"""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl

from warpsmith.primitives.division import Divisor, divide, divisor


class TileOrder(NamedTuple):
    """A kernel argument."""

    matrix_tiles: Any
    band_tiles: Any
    width: Any  # of a band, in tiles
    last_width: Any  # of the narrower band that follows the whole ones
    whole_bands: Any
    of_rows: Any


@functools.lru_cache(maxsize=1024)
def make_tile_order(rows: int, cols: int, band: int, of_rows: bool) -> TileOrder:
    across, along = (rows, cols) if of_rows else (cols, rows)
    width = min(band, across)
    matrix_tiles, band_tiles = divisor(rows * cols), divisor(width * along)
    last_width = divisor(across % width or width)
    return TileOrder(matrix_tiles, band_tiles, divisor(width), last_width, across // width, int(of_rows))


@triton.jit
def tile_at(order: TileOrder, index: tl.tensor) -> tl.tuple:
    """The matrix, the tile row and the tile column that come at `index`."""
    matrix, index = divide(index, order.matrix_tiles)
    band, index = divide(index, order.band_tiles)
    whole = band < order.whole_bands
    width = tl.where(whole, order.width.value, order.last_width.value)
    reciprocal = tl.where(whole, order.width.reciprocal, order.last_width.reciprocal)
    along, across = divide(index, Divisor(width, reciprocal))
    across += band * order.width.value
    return matrix, tl.where(order.of_rows != 0, across, along), tl.where(order.of_rows != 0, along, across)
