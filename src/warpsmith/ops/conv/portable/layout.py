"""Lays out the launches of the convolutions for every GPU: implicit GEMMs, and direct loops where it is depthwise.

A tile is `tile_m` pixels, or strips of them, by `tile_n` filters, and takes `tile_k` channels a step.
"""

import math

import torch

from warpsmith.ops._layout.reducing import add_sum
from warpsmith.ops._layout.rounding import ceil_div, power_of_two
from warpsmith.ops._layout.tiled import ProductConfig, add_launch
from warpsmith.ops._layout.walk import scratch
from warpsmith.ops.conv.images import Shape, array, hinted, shape_of
from warpsmith.ops.conv.layout import ConvKernel, channels_last, dense_weight
from warpsmith.ops.conv.portable import runs
from warpsmith.ops.conv.portable.direct_kernel import Strips, conv_direct, conv_direct_weight
from warpsmith.ops.conv.portable.implicit_kernel import Depth, conv_implicit, conv_implicit_weight
from warpsmith.ops.conv.problem import Convolution, convolutions, described, is_channels_last
from warpsmith.primitives.division import divisor
from warpsmith.runtime.arguments import Const
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Kernel, Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem

_LEAST_SLICE_STEPS, _BLOCKS_AN_SM = 8, 4
_MOST_STRIP_ROWS, _MOST_OUTPUTS_A_THREAD = 8, 64
_MOST_TAP_ROWS = 11  # that are unrolled
_MOST_TAPS_A_BLOCK = 9  # each is a sum in registers


class Implicit(ConvKernel):
    name = "implicit"
    summary = "Triton for sm_75 to sm_120, and for the CPU's interpreter: implicit GEMM, for any convolution"
    config_type = ProductConfig

    def configure(self, problem: Problem, device: Device, settings: Settings) -> ProductConfig:
        return self._first_choice(_product(convolutions(problem)[0]), device).but(settings)

    def variations(self, config: ProductConfig) -> list[Settings]:
        return config.variations()

    def prepared(self, plan: Plan, conv: Convolution) -> Operand:
        return conv.x if runs.has_runs(conv) else super().prepared(plan, conv)

    def add(self, plan: Plan, conv: Convolution, config: ProductConfig) -> None:
        conv = runs.add_runs(plan, conv) if runs.has_runs(conv) else conv
        depth = _depth(conv, config.tile_k)
        # CUDA cores read shared memory along the filters. Tensor cores read tf32 only along the channels.
        if conv.is_ieee:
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

    def _first_choice(self, conv: Convolution, device: Device) -> ProductConfig:
        tile_n = min(max(power_of_two(conv.filters), 16), 128)
        if conv.is_ieee or device.arch < 80:
            return ProductConfig(128, min(tile_n, 64), 16, 2, 4)
        if conv.channels % 4:  # single loads, which cannot be asynchronous
            return ProductConfig(64, min(tile_n, 64), 16, 1, 4)
        tile_m = 128 if ceil_div(conv.pixels, 128) * ceil_div(conv.filters, tile_n) * conv.groups >= device.sms else 64
        run = _run(conv, 128 // conv.x.dtype.itemsize)
        is_large = tile_m == 128 and tile_n * conv.x.dtype.itemsize > 128
        return ProductConfig(tile_m, tile_n, run, 3 if run * conv.x.dtype.itemsize > 64 else 2, 8 if is_large else 4)


class Portable(Implicit):
    name = "portable"
    summary = "the implicit GEMM, or direct loops on the CUDA cores where the convolution is depthwise"

    def prepared(self, plan: Plan, conv: Convolution) -> Operand:
        return conv.x

    def plan(self, problem: Problem, config: ProductConfig, device: Device) -> Plan:
        if not described(problem).is_depthwise:
            return Implicit().plan(problem, config, device)
        return super().plan(problem, config, device)

    def add(self, plan: Plan, conv: Convolution, config: ProductConfig) -> None:
        (shape, strips), count = _in_strips(conv, conv.out, config), conv.groups * conv.filters
        weight = dense_weight(plan, conv.weight, (2, 3, 4, 0, 1)).view(*conv.weight.shape[2:], count)
        across = ceil_div(count, config.tile_n)
        arguments = (
            *map(array, (conv.x, weight, conv.bias, conv.out)),
            *(shape, strips, divisor(across), *map(Const, (*config[:2], conv.activation))),
        )
        add_launch(plan, conv_direct, config.warps, (ceil_div(shape.pixels, config.tile_m) * across, 1, 1), arguments)

    def _first_choice(self, conv: Convolution, device: Device) -> ProductConfig:
        return _direct_tile(conv.out, 32) if conv.is_depthwise else super()._first_choice(conv, device)


class WeightGradient(Kernel[Problem, ProductConfig]):
    name = "portable"
    summary = (
        "Triton for every GPU and the CPU: implicit GEMM or direct loops over slices of the pixels, added in order"
    )
    config_type = ProductConfig

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return None

    def configure(self, problem: Problem, device: Device, settings: Settings) -> ProductConfig:
        conv = _product(described(problem))
        if conv.is_depthwise:
            return _direct_tile(conv.x, 16).but(settings)
        tile_n = min(max(power_of_two(conv.filters), 16), 128)
        if conv.x.dtype == torch.float32 or device.arch < 80 or conv.channels % 4:
            return ProductConfig(32, min(tile_n, 64), _run(conv, 64), 2, 4).but(settings)
        run = _run(conv, 128)
        return ProductConfig(64, tile_n, run, 3, 8 if tile_n * run > 128 * 64 else 4).but(settings)

    def variations(self, config: ProductConfig) -> list[Settings]:
        return config.variations()

    def plan(self, problem: Problem, config: ProductConfig, device: Device) -> Plan:
        plan, conv = Plan(device, problem.slots), described(problem)
        if conv.is_depthwise:
            parts = _add_direct_sums(plan, conv, config)
        elif runs.has_runs(conv):
            parts = _add_implicit_sums(plan, runs.add_runs(plan, conv, of_weight=False), config)
            parts = parts.view(-1, *conv.weight.shape[:4], runs.padded_channels(conv)).narrow(5, 0, conv.channels)
        else:
            parts = _add_implicit_sums(plan, conv._replace(x=channels_last(plan, conv.x, "the input")), config)
        add_sum(plan, parts, conv.weight)
        return plan


def _slices(plan: Plan, conv: Convolution, steps: int, blocks: int) -> tuple[Operand, int]:
    """Room for each slice's sums, and the steps of a slice. `blocks` work on one, and the SMs get a few each."""
    slice_steps = max(_LEAST_SLICE_STEPS, ceil_div(steps, max(1, _BLOCKS_AN_SM * plan.device.sms // blocks)))
    return scratch(plan, torch.float32, (max(1, ceil_div(steps, slice_steps)), *conv.weight.shape)), slice_steps


def _add_implicit_sums(plan: Plan, conv: Convolution, config: ProductConfig) -> Operand:
    grad, depth = channels_last(plan, conv.out, "grad"), _depth(conv, config.tile_k)
    tiles = (ceil_div(conv.filters, config.tile_n), depth.runs, conv.groups)
    parts, slice_steps = _slices(plan, conv, ceil_div(conv.pixels, config.tile_m), math.prod(tiles))
    arguments = (
        *map(array, (conv.x, grad, parts.view(*parts.shape[:3], -1))),
        *(shape_of(conv), depth, tuple(map(divisor, tiles)), slice_steps),
        *map(Const, (*config[:2], _precision(conv, plan.device))),
    )
    grid = (math.prod(tiles) * parts.shape[0], 1, 1)
    add_launch(plan, conv_implicit_weight, config.warps, grid, arguments, stages=config.stages)
    return parts


def _add_direct_sums(plan: Plan, conv: Convolution, config: ProductConfig) -> Operand:
    (shape, strips), count = _in_strips(conv, conv.x, config), conv.groups * conv.filters
    tap_cols = conv.weight.shape[3] if conv.taps <= _MOST_TAPS_A_BLOCK else 1
    tiles = (conv.taps // (tap_cols * _tap_rows(conv)) * conv.channels, ceil_div(count, config.tile_n))
    parts, slice_steps = _slices(plan, conv, ceil_div(shape.pixels, config.tile_m), math.prod(tiles))
    arguments = (
        *map(array, (conv.x, conv.out, parts.view(parts.shape[0], count, *conv.weight.shape[2:]))),
        *(shape, strips, tuple(map(divisor, tiles)), slice_steps, *map(Const, (*config[:2], tap_cols))),
    )
    add_launch(plan, conv_direct_weight, config.warps, (math.prod(tiles) * parts.shape[0], 1, 1), arguments)
    return parts


def _in_strips(conv: Convolution, image: Operand, config: ProductConfig) -> tuple[Shape, Strips]:
    """The longest that divide the output's height, so that none is cut short. Lanes follow the format of `image`."""
    (down, across), tap_rows = conv.windows, _tap_rows(conv)
    room = _MOST_OUTPUTS_A_THREAD * 32 * config.warps // (config.tile_m * config.tile_n)
    overlap = down.step == 1 and down.stride < tap_rows
    rows = _largest_divisor(conv.out.shape[1], min(_MOST_STRIP_ROWS // down.stride, room) if overlap else 1)
    of_strips = conv._replace(
        out=conv.out.narrow(1, 0, conv.out.shape[1] // rows), windows=(down._replace(stride=down.stride * rows), across)
    )
    constants = map(Const, (conv.filters, rows, down.stride if rows > 1 else 1, tap_rows))
    pieces = Const(1) if tap_rows == conv.weight.shape[2] else conv.weight.shape[2] // tap_rows
    strips = Strips._make(
        [hinted(conv.groups * conv.filters, conv.x), *constants, pieces, Const(is_channels_last(image))]
    )
    return shape_of(of_strips), strips


def _tap_rows(conv: Convolution) -> int:
    return _largest_divisor(conv.weight.shape[2], _MOST_TAP_ROWS)


def _largest_divisor(count: int, most: int) -> int:
    return max((one for one in range(1, most + 1) if count % one == 0), default=1)


def _direct_tile(image: Operand, strips: int) -> ProductConfig:
    """With so many strips, if its lanes run along the filters."""
    return ProductConfig(strips, 32, 16, 1, 4) if is_channels_last(image) else ProductConfig(32, 16, 16, 1, 4)


def _product(conv: Convolution) -> Convolution:
    """The sizes that the implicit GEMM sees."""
    return runs.in_runs(conv) if runs.has_runs(conv) else conv


def _run(conv: Convolution, longest: int) -> int:
    """The longest that pads a tap's channels by little."""
    fitting = [run for run in (128, 64, 32) if run <= longest and -conv.channels % run <= conv.channels // 3]
    return fitting[0] if fitting else 16


def _depth(conv: Convolution, run: int) -> Depth:
    of_tap = ceil_div(conv.channels, run)
    return Depth(conv.taps * of_tap, divisor(of_tap), Const(run))


def _precision(conv: Convolution, device: Device) -> str:
    return "tf32" if conv.tf32 and device.arch >= 80 else "ieee"
