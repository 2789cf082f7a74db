"""Lays out the launches of the depthwise convolution of channels-last images, and of its weight's gradient."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import torch

from warpsmith.ops._layout.mapping import made_dense
from warpsmith.ops._layout.reducing import add_sum
from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops._layout.walk import scratch
from warpsmith.ops.conv.layout import ConvKernel, dense_image, dense_weight, written
from warpsmith.ops.conv.problem import Convolution, described, largest_convolution
from warpsmith.runtime.arguments import WIDE
from warpsmith.runtime.cuda.binding import ACTIVATIONS, add_launch
from warpsmith.runtime.cuda.kernel import compiler_refusal
from warpsmith.runtime.cuda.source import Source
from warpsmith.runtime.device import Device
from warpsmith.runtime.form import Buffer, Form
from warpsmith.runtime.kernel import Kernel, Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem

_MOST_TAPS, _MOST_STRIDE = 7, 2  # a thread keeps every tap of its channels in registers
_HALO = 64  # a patch reaches fewer pixels than this beyond the padding
_SUMMING_THREADS, _MOST_BREADTH = 256, 64


class DepthwiseConfig(NamedTuple):
    vector: int  # channels of a thread
    rows: int  # of its patch of outputs
    cols: int
    ahead: int  # lines of the input that are in flight
    blocks: int  # on each SM


class Depthwise(ConvKernel):
    name = "depthwise"
    summary = "CUDA C++ for any GPU: a filter for each channel of a channels-last image, with its weights in registers"
    config_type = DepthwiseConfig

    def conv_refusal(self, conv: Convolution, device: Device) -> str | None:
        return _refusal(conv, device)

    def prepared(self, plan: Plan, conv: Convolution) -> Operand:
        return dense_image(plan, conv.x, "the input")

    def configure(self, problem: Problem, device: Device, settings: Settings) -> DepthwiseConfig:
        conv = largest_convolution(problem)
        return _configured(conv, _source("depthwise.cu"), _first_choice(conv), settings)

    def variations(self, config: DepthwiseConfig) -> list[Settings]:
        return _variations(_source("depthwise.cu"))

    def add(self, plan: Plan, conv: Convolution, config: DepthwiseConfig) -> None:
        bias = conv.bias and made_dense(plan, conv.bias, "the bias, to make it dense")
        weight = dense_weight(plan, conv.weight)
        with written(plan, conv.out, conv.out.aligned and conv.out.strides[3] == 1) as out:
            integers = {"out_offset": out.offset, "activation": ACTIVATIONS.index(conv.activation)}
            _add(plan, "depthwise.cu", conv._replace(out=out), config, integers, weight=weight, bias=bias)


class WeightGradient(Kernel[Problem, DepthwiseConfig]):
    name = "depthwise"
    summary = "CUDA C++ for any GPU: the same patches, with each tap's sum in a register, and slices added in order"
    config_type = DepthwiseConfig

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return _refusal(described(problem), device)

    def configure(self, problem: Problem, device: Device, settings: Settings) -> DepthwiseConfig:
        conv = described(problem)
        return _configured(conv, _source("weight.cu"), _first_choice_for_weight(conv), settings)

    def variations(self, config: DepthwiseConfig) -> list[Settings]:
        return _variations(_source("weight.cu"))

    def plan(self, problem: Problem, config: DepthwiseConfig, device: Device) -> Plan:
        plan, conv = Plan(device, problem.slots), described(problem)
        conv = conv._replace(x=dense_image(plan, conv.x, "the input"), out=dense_image(plan, conv.out, "grad"))
        vectors = conv.groups // config.vector
        across = ceil_div(vectors, _MOST_BREADTH)
        breadth = ceil_div(vectors, across)

        # One wave of blocks, each of which takes as many turns as the others.
        turns = ceil_div(_patches(conv, config), _SUMMING_THREADS // breadth)
        slices = ceil_div(turns, ceil_div(turns, max(1, config.blocks * device.sms // across)))
        parts = scratch(plan, torch.float32, (slices, *conv.weight.shape))
        _add(plan, "weight.cu", conv, config, {"breadth": breadth, "slices": slices}, parts=parts)
        add_sum(plan, parts, conv.weight)
        return plan


@functools.cache
def _source(name: str) -> Source:
    return Source.read(Path(__file__).with_name(name))


def _refusal(conv: Convolution, device: Device) -> str | None:
    down, across = conv.windows
    if conv.groups == 1 or conv.channels * conv.filters > 1:
        return "it takes one filter for each channel, and several channels"
    if conv.groups * conv.x.dtype.itemsize % 4 or 0 in conv.x.shape:
        return "it takes a batch that is not empty, and in 16-bit dtypes an even number of channels"
    if max(conv.weight.shape[2:4]) > _MOST_TAPS or max(down.step, across.step) > 1:
        return f"it takes an undilated filter of up to {_MOST_TAPS} x {_MOST_TAPS}"
    if down.stride != across.stride or down.stride > _MOST_STRIDE:
        return f"it takes one stride for both directions, of at most {_MOST_STRIDE}"
    # As a phase of the input's gradient, the output is spread over an image that is the stride squared as large.
    sides = [max(conv.x.shape[i], _MOST_STRIDE * conv.out.shape[i]) + _HALO for i in (1, 2)]
    if math.prod(sides) * conv.groups >= WIDE or conv.pixels * conv.groups >= 2 * WIDE:
        return "it addresses the elements of an image, and numbers its threads, in 32 bits"
    return compiler_refusal(device)


def _first_choice(conv: Convolution) -> DepthwiseConfig:
    """The patch that the registers hold beside the weights. A stride doubles the inputs of each output."""
    side, wide = max(conv.weight.shape[2:4]), 8 // conv.x.dtype.itemsize
    if conv.windows[0].stride > 1:
        return DepthwiseConfig(wide, 4, 1, 4, 4) if side <= 3 else DepthwiseConfig(wide // 2, 4, 2, 2, 3)
    if side <= 3:
        return DepthwiseConfig(wide, _rows(conv), 2, 2, 4)
    return DepthwiseConfig(wide // 2, _rows(conv), 2, *((2, 4) if side <= 5 else (1, 3)))


def _first_choice_for_weight(conv: Convolution) -> DepthwiseConfig:
    """The output's gradient takes registers too."""
    side, wide = max(conv.weight.shape[2:4]), 8 // conv.x.dtype.itemsize
    rows = 4 if conv.windows[0].stride > 1 else _rows(conv)
    if side <= 3:
        return DepthwiseConfig(wide, rows, 1, 3, 2)
    return DepthwiseConfig(wide // 2, rows, 4 if side <= 5 and rows > 4 else 2, 2, 1)


def _rows(conv: Convolution) -> int:
    """Of 7 and 8, the one that overhangs the image less."""
    return min(7, 8, key=lambda rows: -conv.out.shape[1] % rows)


def _configured(conv: Convolution, source: Source, first: DepthwiseConfig, settings: Settings) -> DepthwiseConfig:
    for key, value in settings.items():
        source.tunables[key.upper()].check("depthwise", key, value)
    config = first._replace(vector=math.gcd(first.vector, conv.groups))._replace(**settings)
    if conv.groups % config.vector or not 4 <= config.vector * conv.x.dtype.itemsize <= 16:
        raise ValueError(f"vector={config.vector} must divide the {conv.groups} channels, and be of 4 to 16 bytes")
    return config


def _variations(source: Source) -> list[Settings]:
    return [{key.lower(): value} for key, one in source.tunables.items() for value in one.values]


def _patches(conv: Convolution, config: DepthwiseConfig) -> int:
    batch, rows, cols = conv.out.shape[:3]
    return batch * ceil_div(rows, config.rows) * ceil_div(cols, config.cols)


def _add(
    plan: Plan,
    file: str,
    conv: Convolution,
    config: DepthwiseConfig,
    integers: dict[str, int],
    **others: Operand | None,
) -> None:
    (batch, height, width), (_, rows, cols), (down, across) = conv.x.shape[:3], conv.out.shape[:3], conv.windows
    integers = {
        **{"batch": batch, "height": height, "width": width, "rows": rows, "cols": cols, "channels": conv.groups},
        **{"tap_rows": conv.weight.shape[2], "tap_cols": conv.weight.shape[3], "stride": down.stride},
        **{"first_row": down.start, "first_col": across.start},
        **dict(zip(("x_image", "x_row", "x_col"), conv.x.strides[:3], strict=True)),
        **dict(zip(("out_image", "out_row", "out_col"), conv.out.strides[:3], strict=True)),
        **integers,
    }
    operands = {"x": conv.x, "out": conv.out, **others}
    buffers = {name: one and Buffer(one.slot, one.dtype, ()) for name, one in operands.items()}
    constants = {key.upper(): value for key, value in config._asdict().items()}
    add_launch(plan, _source(file), constants, Form(integers, buffers))
    plan.launches[-1] = plan.launches[-1]._replace(is_dependent=plan.device.has_dependent_launch)
