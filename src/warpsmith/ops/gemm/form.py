"""The GEMM as a hand-written CUDA kernel takes it: c = alpha * a @ b + beta * c, all dense and row-major."""

from collections.abc import Collection

from warpsmith.ops.gemm.problem import ALPHA, BETA, FP8, OUT, SLOTS, A, B, C, GemmProblem, Matrix
from warpsmith.ops.gemm.shared.pack import copy_into, pack
from warpsmith.runtime.arguments import Pointer
from warpsmith.runtime.device import Device
from warpsmith.runtime.form import Buffer, Form
from warpsmith.runtime.plan import Plan


def form(problem: GemmProblem, device: Device, wanted: Collection[str]) -> tuple[Plan, Form]:
    if problem.batch > 1:
        raise NotImplementedError(f"it multiplies one pair of matrices, not a batch of {problem.batch}")
    if problem.bias or problem.activation:
        raise NotImplementedError("it fuses no bias or activation")
    if problem.c and "beta" not in wanted:
        raise NotImplementedError("it has no beta")
    if not problem.out.is_dense:
        raise NotImplementedError("out must be contiguous, and start on 16 bytes")
    if problem.c and problem.c.dtype != problem.out.dtype:
        raise NotImplementedError(f"c must have the result's dtype, {problem.out.dtype}, not {problem.c.dtype}")

    plan, out = Plan(device, SLOTS), problem.out
    buffers = {"a": _dense(plan, "a", problem.a, A)}
    by_columns = "b_by_columns" in wanted and not problem.b.is_dense and problem.b.transposed().is_dense
    if "b_transposed" in wanted or by_columns:
        buffers["b" if by_columns else "b_transposed"] = _dense(plan, "b.T", problem.b.transposed(), B)
    else:
        buffers["b"] = _dense(plan, "b", problem.b, B)
    buffers["c"] = Buffer(OUT, out.dtype, (out.rows, out.cols))
    if problem.c:
        copy_into(plan, problem.c, C, Pointer(OUT, out.dtype, True), out.cols)
        plan.copies.append("c, to the result, which the kernel updates in place")
    integers = {"m": problem.m, "n": problem.n, "k": problem.k, "b_by_columns": by_columns}
    return plan, Form(integers, buffers, {"alpha": ALPHA, "beta": BETA})


def _dense(plan: Plan, name: str, matrix: Matrix, slot: int) -> Buffer:
    if not matrix.is_dense:
        if matrix.dtype == FP8:
            raise NotImplementedError(f"in fp8, {name} must be contiguous and start on 16 bytes")
        _, slot = pack(plan, matrix, slot, f"{name}, to make it contiguous", dense=True)
    return Buffer(slot, matrix.dtype, (matrix.rows, matrix.cols))
