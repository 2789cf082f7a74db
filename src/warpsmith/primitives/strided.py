"""Batches of matrices with any strides, for Triton and Gluon."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Strided(NamedTuple):
    """A kernel argument. Strides count elements and are 64 bits wide."""

    base: Any
    axes: Any  # a (period, size, stride) for each batch axis; see `position`
    row: Any
    col: Any


@triton.jit
def position(axis: tl.tuple, batch: tl.tensor) -> tl.tensor:
    """Where matrix number `batch` lies on an axis that advances once every `period` matrices."""
    return batch // axis[0] % axis[1]


@triton.jit
def addresses(matrix: Strided, batch: tl.tensor, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """`rows` is a column vector of indices, and `cols` a row vector."""
    base = matrix.base
    for i in tl.static_range(len(matrix.axes)):
        base += position(matrix.axes[i], batch) * matrix.axes[i][2]
    return base + rows * matrix.row + cols * matrix.col
