"""The host's side of `epilogue.cuh`: an epilogue's C++ type, and the members of its struct."""

from typing import Any, NamedTuple

from warpsmith.ops.gemm.hopper.source import C_TYPES
from warpsmith.ops.gemm.problem import BETA, BIAS, SAVED, Axis, C, GemmProblem, Matrix
from warpsmith.runtime.arguments import ALIGNMENT, Int, Pointer, Scalar

AXES = 3  # of a batch, which with a matrix's two are all that TMA has
ABSENT = (0,)


class Epilogue(NamedTuple):
    type: str
    members: tuple[Any, ...]
    width: int
    header: str = "epilogue.cuh"  # which defines the type
    partner: int = 0  # for a paired epilogue, how many columns of the tile lie between the two of a pair


def width_of(out: Matrix) -> int:
    """16 bytes of the result, if it can be stored so."""
    return ALIGNMENT // out.dtype.itemsize if out.row_major and out.has_whole_vectors else 1


def axes_of(matrix: Matrix) -> tuple[Any, ...]:
    axes: list[Axis] = [*matrix.axes, *[(1, 1, 0)] * (AXES - len(matrix.axes))]
    return tuple([(period, size, Int(stride, wide=True)) for period, size, stride in axes])


def matrix_argument(matrix: Matrix, slot: int) -> tuple[Any, ...]:
    return Pointer(slot, matrix.dtype), Int(matrix.row, wide=True), Int(matrix.col, wide=True), axes_of(matrix)


def matrix_type(matrix: Matrix | None) -> str:
    if matrix is None:
        return "Absent"
    return f"Matrix<{C_TYPES[matrix.dtype]}, {str(matrix.row_major and matrix.aligned).lower()}>"


def linear_epilogue(problem: GemmProblem, slot: int) -> Epilogue:
    """That of `gemm` itself, whose result goes to `slot`."""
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
