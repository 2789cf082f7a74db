"""Lays out the launches of the convolutions for every GPU: implicit GEMMs, and direct loops where it is depthwise."""

import math
from typing import NamedTuple

import torch

from warpsmith.ops.common.problem import Operand, Problem
from warpsmith.ops.common.reducing import add_sum
from warpsmith.ops.common.rounding import ceil_div, power_of_two
from warpsmith.ops.common.tiled import add_launch
from warpsmith.ops.common.walk import scratch
from warpsmith.ops.conv.direct_kernel import conv_direct, conv_direct_weight
from warpsmith.ops.conv.geometry import Convolution, convolutions, described
from warpsmith.ops.conv.images import array, hinted, shape_of
from warpsmith.ops.conv.implicit_kernel import Depth, conv_implicit, conv_implicit_weight
from warpsmith.ops.conv.layout import ConvKernel, channels_last, dense_weight, is_channels_last
from warpsmith.primitives.division import divisor
from warpsmith.runtime.arguments import Const
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Kernel, Settings
from warpsmith.runtime.plan import Plan

_FEW_CHANNELS = 12  # below this, padding each tap's channels to 16 would waste more than vector loads gain
_LEAST_SLICE_STEPS = 8


class ConvConfig(NamedTuple):
    tile_m: int  # pixels
    tile_n: int  # filters
    tile_k: int  # of the pairs (tap, channel)
    stages: int
    warps: int

    def but(self, settings: Settings) -> "ConvConfig":
        config = self._replace(**settings)
        if any(side not in (16, 32, 64, 128, 256) for side in config[:3]) or config.warps not in (2, 4, 8):
            raise ValueError(
                f"each side of a tile must be a power of two from 16 to 256, and warps 2, 4 or 8: {config}"
            )
        if config.stages > 8:
            raise ValueError(f"stages must be at most 8, got {config.stages}")
        return config

    def variations(self) -> list[Settings]:
        sizes: list[Settings] = [
            {key: new} for key, old in self._asdict().items() for new in (old // 2, 2 * old) if new
        ]
        return [*sizes, {"stages": self.stages + 1}]


class Implicit(ConvKernel):
    name = "implicit"
    summary = "Triton for sm_75 to sm_120, and for the CPU's interpreter: implicit GEMM, for any convolution"
    config_type = ConvConfig

    def configure(self, problem: Problem, device: Device, settings: Settings) -> ConvConfig:
        return self._first_choice(convolutions(problem)[0], device).but(settings)

    def variations(self, config: ConvConfig) -> list[Settings]:
        return config.variations()

    def add(self, plan: Plan, conv: Convolution, config: ConvConfig) -> None:
        depth = _depth(conv, config.tile_k)
        # CUDA cores read shared memory along the filters. Tensor cores read tf32 only along the channels.
        if conv.is_ieee or depth.FLAT.value:
            weight = dense_weight(plan, conv.weight, (0, 2, 3, 4, 1)).view(conv.groups, -1, conv.filters)
        else:
            weight = dense_weight(plan, conv.weight).view(conv.groups, conv.filters, -1).transposed()
        across = ceil_div(conv.filters, config.tile_n)
        arguments = (
            *map(array, (conv.x, weight, conv.bias, conv.out)),
            *(shape_of(conv), depth, (divisor(across), divisor(conv.groups))),
            *map(Const, (*config[:2], conv.activation, _precision(conv, plan.device), is_channels_last(conv.out))),
        )
        grid = (ceil_div(conv.pixels, config.tile_m) * conv.groups * across, 1, 1)
        add_launch(plan, conv_implicit, config.warps, grid, arguments, stages=config.stages)

    def _first_choice(self, conv: Convolution, device: Device) -> ConvConfig:
        tile_n = min(max(power_of_two(conv.filters), 16), 128)
        if conv.is_ieee or device.arch < 80:
            return ConvConfig(128, min(tile_n, 64), 16, 2, 8 if tile_n >= 64 else 4)
        if conv.channels < _FEW_CHANNELS or conv.channels % 8:  # single loads, which cannot be asynchronous
            return ConvConfig(128, min(tile_n, 64), 32, 1, 4)
        tile_m = 128 if ceil_div(conv.pixels, 128) * ceil_div(conv.filters, tile_n) * conv.groups >= device.sms else 64
        run = _run(conv, 128 // conv.x.dtype.itemsize)
        return ConvConfig(tile_m, tile_n, run, 3, 8 if tile_m * tile_n > 128 * 64 else 4)


class Portable(Implicit):
    name = "portable"
    summary = "the implicit GEMM, or direct loops on the CUDA cores where the convolution is depthwise"

    def prepared(self, plan: Plan, x: Operand) -> Operand:
        return x

    def plan(self, problem: Problem, config: ConvConfig, device: Device) -> Plan:
        if not described(problem).is_depthwise:
            return Implicit().plan(problem, config, device)
        return super().plan(problem, config, device)

    def add(self, plan: Plan, conv: Convolution, config: ConvConfig) -> None:
        count = conv.groups * conv.filters
        weight = dense_weight(plan, conv.weight, (2, 3, 4, 0, 1)).view(-1, count)
        across = ceil_div(count, config.tile_n)
        arguments = (
            *map(array, (conv.x, weight, conv.bias, conv.out)),
            *(shape_of(conv), divisor(across), hinted(count, conv.x)),
            *map(Const, (*config[:2], conv.filters, conv.activation, is_channels_last(conv.out))),
        )
        add_launch(plan, conv_direct, config.warps, (ceil_div(conv.pixels, config.tile_m) * across, 1, 1), arguments)

    def _first_choice(self, conv: Convolution, device: Device) -> ConvConfig:
        return _direct_tile(conv.out) if conv.is_depthwise else super()._first_choice(conv, device)


class WeightGradient(Kernel[Problem, ConvConfig]):
    name = "portable"
    summary = (
        "Triton for every GPU and the CPU: implicit GEMM or direct loops over slices of the pixels, added in order"
    )
    config_type = ConvConfig

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return None

    def configure(self, problem: Problem, device: Device, settings: Settings) -> ConvConfig:
        conv = described(problem)
        if conv.is_depthwise:
            return _direct_tile(conv.x).but(settings)
        tile_n = min(max(power_of_two(conv.filters), 16), 128)
        if conv.x.dtype == torch.float32 or device.arch < 80 or conv.channels % 8 or conv.channels < _FEW_CHANNELS:
            return ConvConfig(32, min(tile_n, 64), _run(conv, 64), 2, 4).but(settings)
        run = _run(conv, 128)
        return ConvConfig(64, tile_n, run, 3, 8 if tile_n * run > 128 * 64 else 4).but(settings)

    def variations(self, config: ConvConfig) -> list[Settings]:
        return config.variations()

    def plan(self, problem: Problem, config: ConvConfig, device: Device) -> Plan:
        plan, conv = Plan(device, problem.slots), described(problem)
        x, grad, count, columns = conv.x, conv.out, conv.groups * conv.filters, conv.taps * conv.channels
        if conv.is_depthwise:
            tiles = [columns, ceil_div(count, config.tile_n)]
        else:
            x, grad, depth = (
                channels_last(plan, x, "the input"),
                channels_last(plan, grad, "grad"),
                _depth(conv, config.tile_k),
            )
            tiles = [ceil_div(conv.filters, config.tile_n), depth.runs, conv.groups]

        blocks, steps = math.prod(tiles), ceil_div(conv.pixels, config.tile_m)
        slice_steps = max(
            _LEAST_SLICE_STEPS, ceil_div(steps, max(1, (8 if conv.is_depthwise else 4) * device.sms // blocks))
        )
        slices = max(1, ceil_div(steps, slice_steps))
        parts = scratch(plan, torch.float32, (slices, *conv.weight.shape))
        grid, divisors = (blocks * slices, 1, 1), tuple(map(divisor, tiles))
        if conv.is_depthwise:
            arguments = (*map(array, (x, grad, parts.view(slices, count, columns))), shape_of(conv), divisors)
            constants = map(Const, (*config[:2], conv.filters, is_channels_last(x)))
            add_launch(
                plan, conv_direct_weight, config.warps, grid, (*arguments, hinted(count, x), slice_steps, *constants)
            )
        else:
            arrays = map(array, (x, grad, parts.view(slices, conv.groups, conv.filters, columns)))
            constants = map(Const, (*config[:2], _precision(conv, device)))
            arguments = (*arrays, shape_of(conv), depth, divisors, slice_steps, *constants)
            add_launch(plan, conv_implicit_weight, config.warps, grid, arguments, stages=config.stages)
        add_sum(plan, parts, conv.weight)
        return plan


def _direct_tile(image: Operand) -> ConvConfig:
    return ConvConfig(32, 64, 16, 1, 4) if is_channels_last(image) else ConvConfig(128, 16, 16, 1, 4)


def _run(conv: Convolution, longest: int) -> int:
    """The longest that pads a tap's channels by little."""
    if conv.channels < _FEW_CHANNELS:
        return min(longest, 32)
    runs = [run for run in (128, 64, 32) if run <= longest and -conv.channels % run <= conv.channels // 4]
    return runs[0] if runs else 16


def _depth(conv: Convolution, run: int) -> Depth:
    if conv.channels < _FEW_CHANNELS:
        return Depth(ceil_div(conv.taps * conv.channels, run), divisor(conv.channels), Const(run), Const(True))
    of_tap = ceil_div(conv.channels, run)
    return Depth(conv.taps * of_tap, divisor(of_tap), Const(run), Const(False))


def _precision(conv: Convolution, device: Device) -> str:
    return "tf32" if conv.tf32 and device.arch >= 80 else "ieee"
