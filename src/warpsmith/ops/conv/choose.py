"""Picks the kernel for a convolution or a gradient of it. Pure: it runs, times and compiles nothing."""

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops.conv.problem import Convolution, described, is_channels_last
from warpsmith.runtime import registry
from warpsmith.runtime.device import Device
from warpsmith.runtime.op import Preference
from warpsmith.runtime.problem import Problem

_MOST_WINOGRAD_BYTES = 2**31


def choose(problem: Problem, device: Device) -> Preference | None:
    conv = described(problem)
    narrowest = min(conv.channels, conv.filters)
    for name, suits, reason in (
        ("gemm", True, "with a 1 x 1 filter it is a matrix product"),
        ("stem", True, "it has too few channels for a gather to load vectors"),
        ("depthwise", is_channels_last(conv.x) and not device.interpreted, "each channel has a filter of its own"),
        ("hopper", narrowest >= 32, f"{device.name} has TMA and wgmma"),
        ("winograd", _repays_winograd(conv), "it needs a quarter of the multiplications"),
    ):
        exists = name in registry.library_names(problem.op.name)
        if suits and exists and registry.find_kernel(problem.op.name, name).refusal(problem, device) is None:
            return name, reason
    return None


def _repays_winograd(conv: Convolution) -> bool:
    """Small images waste much of their tiles, and few tiles do not repay transforming the weight."""
    (batch, height, width), channels, filters = conv.out.shape[:3], conv.channels, conv.filters
    tiles = batch * ceil_div(height, 4) * ceil_div(width, 4)
    scratch_bytes = 4 * 36 * (tiles * (channels + filters) + channels * filters)
    is_large = min(channels, filters) >= 32 and min(height, width) >= 7 and tiles >= 128
    return conv.is_ieee and is_large and tiles * channels * filters >= 2**21 and scratch_bytes <= _MOST_WINOGRAD_BYTES
