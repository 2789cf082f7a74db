"""Picks the kernel for softmax or a norm. Pure: it runs, times and compiles nothing."""

import math
from typing import Any

from warpsmith.ops.common.problem import Problem
from warpsmith.runtime import registry
from warpsmith.runtime.device import Device

_LEAST_WIDTH = 16384  # up to this, a row fits in the registers of a block of the portable kernel


def prefer(problem: Problem, device: Device) -> tuple[str, str] | None:
    """A kernel to run instead of the portable one, and why."""
    sums_columns = any(result for _, result in problem.results[1:])  # which takes half of those registers
    if device.arch != 90 or row_width(problem) <= _LEAST_WIDTH // (1 + sums_columns):
        return None
    if registry.find_kernel(problem.op.name, "cluster").refusal(problem, device):
        return None
    return "cluster", "the rows are wide, and a cluster of blocks reads each only once"


def row_width(problem: Problem) -> int:
    """For softmax, of the dimension and all those after it."""
    modes: dict[str, Any] = dict(problem.modes)
    return math.prod(problem.shape[modes["dim"] if "dim" in modes else -modes["dims"] :])
