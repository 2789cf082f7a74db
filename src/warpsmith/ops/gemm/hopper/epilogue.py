"""The host's side of `epilogue.cuh`: an epilogue's C++ type, and the members of its struct."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

from warpsmith.ops._layout.rounding import power_of_two
from warpsmith.ops.gemm.hopper.config import HopperConfig
from warpsmith.ops.gemm.hopper.source import C_TYPES
from warpsmith.ops.gemm.problem import BETA, BIAS, SAVED, C, GemmProblem, Matrix
from warpsmith.runtime.arguments import ALIGNMENT, Int, Pointer, Scalar, TensorMap

AXES = 3  # of a batch, which with a matrix's two are all that TMA has
ABSENT = (0,)
NULL = Int(0, wide=True)  # a pointer
_AXIS = struct.Struct("<2iq")
_NO_AXIS = _AXIS.pack(1, 1, 0)
DIRECT_SIDE = 64  # of the subtiles that `Direct` stores


class Epilogue(NamedTuple):
    type: str
    members: tuple[Any, ...]
    width: int
    header: str | Path = "epilogue.cuh"  # which defines the type: one in this folder, or the Path of another op's
    partner: int = 0  # for a paired epilogue, how many columns of the tile lie between the two of a pair
    can_wait: bool = False  # whether it only leaves subtiles to TMA, so that they can wait in registers


def width_of(out: Matrix) -> int:
    """16 bytes of the result, if it can be stored so."""
    return ALIGNMENT // out.dtype.itemsize if out.row_major and out.has_whole_vectors else 1


def axes_of(matrix: Matrix) -> bytes:
    """An array of `Axis`."""
    if not matrix.axes:
        return _NO_AXIS * AXES
    return b"".join([_AXIS.pack(*axis) for axis in matrix.axes]) + _NO_AXIS * (AXES - len(matrix.axes))


def matrix_argument(matrix: Matrix, slot: int) -> tuple[Any, ...]:
    """A lone row, such as a bias, serves for every row, whatever stride it was described with."""
    row = matrix.row if matrix.rows > 1 else 0
    return Pointer(slot, matrix.dtype), struct.pack("<2q", row, matrix.col) + axes_of(matrix)


def matrix_type(matrix: Matrix | None) -> str:
    if matrix is None:
        return "Absent"
    return f"Matrix<{C_TYPES[matrix.dtype]}, {str(matrix.row_major and matrix.aligned).lower()}>"


def linear_epilogue(problem: GemmProblem, slot: int) -> Epilogue:
    """That of `gemm` itself, for any config. Its result goes to `slot`."""
    out, bias, c = problem.out, problem.bias, problem.c
    if not (bias or c or problem.activation):
        return Epilogue(f"Plain<{C_TYPES[out.dtype]}>", (matrix_argument(out, slot),), width_of(out))
    types = [C_TYPES[out.dtype], matrix_type(bias), matrix_type(c), f"Activation::{problem.activation or 'none'}"]
    members = (
        matrix_argument(out, slot),
        matrix_argument(out, SAVED if problem.saves else slot),
        matrix_argument(bias, BIAS) if bias else ABSENT,
        matrix_argument(c, C) if c else ABSENT,
        Scalar(BETA if c else None),
    )
    return Epilogue(f"Linear<{', '.join(types)}, {str(problem.saves).lower()}>", members, width_of(out))


def suits_direct(problem: GemmProblem) -> bool:
    """Whether the epilogue of `direct.cuh` can finish the product, given a config that suits it too."""
    out, bias = problem.out, problem.bias
    is_simple = problem.batch == 1 and not problem.c and (bias is None or (bias.row_major and bias.aligned))
    return is_simple and out.dtype.itemsize == 2 and out.tma_writes()


def fastest_epilogue(problem: GemmProblem, config: HopperConfig, slot: int) -> Epilogue:
    is_whole = config.split_k == 1 and config.join != "stream"
    if not (is_whole and config.mma_n >= DIRECT_SIDE and suits_direct(problem)):
        return linear_epilogue(problem, slot)
    out, bias = problem.out, problem.bias
    shape, strides = (out.rows, out.cols), (out.row or out.cols, 1)
    last_side = max(16, power_of_two(config.mma_n % DIRECT_SIDE or DIRECT_SIDE))
    sides = dict.fromkeys([DIRECT_SIDE, last_side])
    boxes = [(side, DIRECT_SIDE) if config.swapped else (DIRECT_SIDE, side) for side in sides]
    slots = [slot, SAVED] if problem.saves else [slot]
    maps = [TensorMap(one, out.dtype, shape, strides, box) for one in slots for box in boxes]
    members = (*maps, Pointer(BIAS, bias.dtype) if bias else NULL, out.cols)
    types = [
        C_TYPES[out.dtype],
        C_TYPES[bias.dtype] if bias else "Absent",
        f"Activation::{problem.activation or 'none'}",
    ]
    kind = f"Direct<{', '.join(types)}, {str(problem.saves).lower()}>"
    return Epilogue(kind, members, width_of(out), "direct.cuh", can_wait=not problem.saves)
