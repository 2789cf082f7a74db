"""A warpgroup's registers, as wgmma lays them out."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def zeros(ROWS: gl.constexpr, COLS: gl.constexpr) -> gl.tensor:
    """An accumulator for products of 16-bit operands."""
    return gl.zeros([ROWS, COLS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], instr_shape=[16, COLS, 16]))


@gluon.jit
def as_operand(result: gl.tensor, total: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """One product's result as the left factor of another. The layouts agree, so it stays in its registers."""
    return gl.convert_layout(result.to(DTYPE), gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)


@gluon.jit
def strips_of(tile: gl.tensor, STRIP: gl.constexpr) -> gl.tuple:
    """A thread holds the same places in every strip of a wgmma result, so this only renames registers."""
    if tile.shape[1] == STRIP:
        return (tile,)
    else:
        halves = gl.permute(gl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), (0, 2, 1))
        left, right = gl.split(halves)
        return strips_of(left, STRIP) + strips_of(right, STRIP)


@gluon.jit
def indices(strip: gl.tensor, row: gl.tensor, col: gl.tensor) -> gl.tuple:
    LAYOUT: gl.constexpr = strip.type.layout
    rows = row + gl.arange(0, strip.shape[0], gl.SliceLayout(1, LAYOUT))
    cols = col + gl.arange(0, strip.shape[1], gl.SliceLayout(0, LAYOUT))
    return rows[:, None], cols[None, :]
