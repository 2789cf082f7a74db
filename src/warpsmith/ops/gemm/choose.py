"""Picks the kernel for a GEMM. Pure: it runs, times and compiles nothing."""

from collections.abc import Callable

import torch

from warpsmith.ops.gemm.problem import GemmProblem, Matrix
from warpsmith.runtime import registry
from warpsmith.runtime.device import Device
from warpsmith.runtime.op import Preference


def choose(problem: GemmProblem, device: Device) -> Preference:
    if problem.split and (name := _split(problem, device)):
        return name, "precision='split' allows the tensor cores"
    if device.interpreted:
        return "portable", "it is the kernel that emulation chooses"
    if problem.a.dtype == torch.float32 and not (problem.tf32 and device.arch >= 80):
        name, against = "simt", _against_simt(problem)
        reason = "it is the fastest kernel for IEEE float32" + ", and splitting would not pay here" * problem.split
    elif device.arch == 90:
        name, against = "hopper", _against_hopper(problem)
        reason = f"{device.name} has TMA and wgmma, and this tile has the lowest estimated time"
    elif device.has_only_mma_sync and problem.a.dtype.itemsize == 2:
        name, against = "mma", _against_copy(problem, lambda operand: operand.has_whole_vectors, "mma")
        reason = f"{device.name} has mma.sync, and this tile has the lowest estimated time"
    else:
        return "portable", f"it is the one kernel for this dtype on sm_{device.arch}"
    if refusal := registry.find_kernel("gemm", name).refusal(problem, device):
        against = f"{name} refuses: {refusal}"
    return ("portable", against) if against else (name, reason)


def _split(problem: GemmProblem, device: Device) -> str | None:
    """None where IEEE float32 is as fast. Plain emulation always splits, since it is there to run the kernels."""
    batch, m, n, k = problem[:4]
    if device.interpreted or (min(m, n) >= 128 and k >= 128 and batch * m * n * k >= 500_000_000):
        for name in ("hopper_split", "split"):
            if registry.find_kernel("gemm", name).refusal(problem, device) is None:
                return name
    return None


def _against_simt(problem: GemmProblem) -> str:
    """Why the portable kernel would be faster, if it would."""
    return "the result would fill little of the smallest tile" if max(problem.m, problem.n) <= 32 else ""


def _against_hopper(problem: GemmProblem) -> str:
    batch, m, n, k = problem[:4]
    if k <= 32 or (k <= 128 and (batch * m * n <= 3_000_000 or min(m, n) <= 32)):
        return "K is too short to repay the microsecond that setting up TMA and its ring takes"
    return _against_copy(problem, lambda operand: operand.tma_reads(problem.tf32), "TMA")


def _against_copy(problem: GemmProblem, reads: Callable[[Matrix], bool], reader: str) -> str:
    """A copy of A is used by every column, and one of B by every row."""
    batch, m, n, k = problem[:4]
    for name, operand, uses in (("a", problem.a, n), ("b", problem.b.transposed(), m)):
        if not reads(operand) and (uses <= 32 or batch * m * n * k <= 40_000_000):
            return f"{reader} cannot read {name} as it lies, and it is used too little to repay a copy"
    return ""
