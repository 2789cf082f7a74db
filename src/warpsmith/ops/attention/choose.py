"""Picks the kernel for attention. Pure: it runs, times and compiles nothing."""

import math

from warpsmith.ops.common.problem import Problem
from warpsmith.runtime import registry
from warpsmith.runtime.device import Device

_FEW_QUERIES = 16


def prefer(problem: Problem, device: Device) -> tuple[str, str] | None:
    """A kernel to run instead of the portable one, and why."""
    if problem.op.name == "attention" and problem.first.shape[2] <= _FEW_QUERIES:
        return "split", "the queries are few, so the keys are cut among blocks"
    if device.arch != 90:
        return None
    if reason := registry.find_kernel(problem.op.name, "hopper").refusal(problem, device):
        return "portable", f"hopper does not take this call: {reason}"
    if problem.op.name.endswith("backward") and _is_mostly_padding(problem):
        return "portable", "the sequences are so short that hopper's padded sums would outweigh the gradients"
    return "hopper", "it is the fastest on sm_90"


def _is_mostly_padding(problem: Problem) -> bool:
    from warpsmith.ops.attention.hopper import sums_elements  # late, since it needs Triton

    return sums_elements(problem) > sum(math.prod(one.shape) for one in problem.operands("q k v"))
