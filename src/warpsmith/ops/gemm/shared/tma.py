"""What TMA asks of a GEMM's operands."""

from warpsmith.ops._layout.specialised import hopper_refusal
from warpsmith.ops.gemm.problem import GemmProblem, Matrix
from warpsmith.ops.gemm.shared.pack import pack
from warpsmith.runtime.arguments import WIDE
from warpsmith.runtime.device import Device
from warpsmith.runtime.plan import Plan


def tma_refusal(problem: GemmProblem, device: Device) -> str | None:
    if reason := hopper_refusal(device):
        return reason
    if problem.k == 0:
        return "K is 0, and TMA cannot describe an empty matrix"
    if max(problem.m, problem.n, problem.k, problem.batch) >= WIDE:
        return f"TMA's coordinates limit each size to below {WIDE}"
    if max(len(problem.a.axes), len(problem.b.axes)) > 3:
        return "TMA has three batch dimensions, and this broadcast needs more"
    return None


def readable(plan: Plan, matrix: Matrix, slot: int, name: str, along_k: bool) -> tuple[Matrix, int]:
    """The operand, with K along its columns, or a copy that TMA can read. `along_k` is as for `Matrix.tma_reads`."""
    if not matrix.tma_reads(along_k):
        if matrix.row == 1 and not matrix.row_major and not along_k:  # keep it column-major, so reads coalesce
            copy, slot = pack(plan, matrix.transposed(), slot, f"{name}, to align its columns to 16 bytes")
            matrix = copy.transposed()
        else:
            matrix, slot = pack(plan, matrix, slot, f"{name}, to make it contiguous along K and aligned to 16 bytes")
    return matrix, slot
