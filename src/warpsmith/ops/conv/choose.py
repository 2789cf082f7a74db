"""Picks the kernel for a convolution or a gradient of it. Pure: it runs, times and compiles nothing."""

from warpsmith.ops.common.problem import Problem
from warpsmith.ops.conv.geometry import described
from warpsmith.runtime import registry
from warpsmith.runtime.device import Device

_MOST_WINOGRAD_BYTES = 2**31


def prefer(problem: Problem, device: Device) -> tuple[str, str] | None:
    conv = described(problem)
    narrowest, products = min(conv.channels, conv.filters), conv.pixels * conv.channels * conv.filters
    # Its scratch memory is 2.25 times the input and the output, and small images waste much of their 4 x 4 tiles.
    repays_transforms = narrowest >= 32 and products >= 2**25 and min(conv.out.shape[1:3]) >= 7
    is_modest = 9 * conv.pixels * (conv.channels + conv.filters) <= _MOST_WINOGRAD_BYTES
    for name, suits, reason in (
        ("gemm", True, "with a 1 x 1 filter it is a matrix product"),
        ("hopper", narrowest >= 32, f"{device.name} has TMA and wgmma"),
        ("winograd", conv.is_ieee and repays_transforms and is_modest, "it needs a quarter of the multiplications"),
    ):
        exists = name in registry.library_names(problem.op.name)
        if suits and exists and registry.find_kernel(problem.op.name, name).refusal(problem, device) is None:
            return name, reason
    return None
