"""Which kernel multiplies by a 4-bit weight."""

import math

import torch

from warpsmith.ops.choosing import prefer_hopper
from warpsmith.runtime.device import Device
from warpsmith.runtime.op import Preference
from warpsmith.runtime.problem import Problem


def choose(problem: Problem, device: Device) -> Preference | None:
    rows = math.prod(problem.a.shape[:-1])
    if device.arch < 80 and problem.a.dtype == torch.bfloat16:
        return "dequantized", f"the tensor cores of {device.name} take no bfloat16"
    if device.arch != 90 and rows > 256:
        return "dequantized", "so many rows repay writing the weight out for the dense GEMM"
    return prefer_hopper(problem, device) if rows > 8 else None
