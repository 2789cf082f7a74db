"""Picks the kernel and config for a GEMM. Pure: it runs, times and compiles nothing."""

from warpsmith.ops.gemm.problem import GemmProblem
from warpsmith.runtime import registry
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Choice


def choose(problem: GemmProblem, device: Device, selector: str | None = None) -> Choice:
    if selector is not None:
        return registry.select("gemm", selector, problem, device)
    hopper = registry.find_kernel("gemm", "hopper") if device.arch == 90 else None
    if hopper is None:
        against = "it is the one kernel for " + ("the CPU" if device.emulated else f"sm_{device.arch}")
    elif refusal := hopper.refusal(problem, device):
        against = f"hopper refuses: {refusal}"
    else:
        against = _against_hopper(problem)
    if hopper is None or against:
        portable = registry.find_kernel("gemm", "portable")
        return Choice(portable, portable.configure(problem, device, {}), against)
    reason = f"{device.name} has TMA and wgmma, and this tile has the lowest estimated time"
    return Choice(hopper, hopper.configure(problem, device, {}), reason)


def _against_hopper(problem: GemmProblem) -> str:
    """Why the portable kernel would be faster, if it would."""
    batch, m, n, k = problem[:4]
    if k <= 32 or (k <= 128 and (batch * m * n <= 1_500_000 or min(m, n) <= 32)):
        return "K is too short to repay the microsecond that setting up TMA and its ring takes"
    # A copy of A is used by every column, and one of B by every row.
    for name, operand, uses in (("a", problem.a, n), ("b", problem.b.transposed(), m)):
        if not operand.tma_reads(problem.tf32) and (uses <= 32 or batch * m * n * k <= 40_000_000):
            return f"TMA cannot read {name} as it lies, and it is used too little to repay a copy"
    return ""
