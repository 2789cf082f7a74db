"""Lays out the launches of the Winograd convolution: two transforms, a batch of 36 GEMMs, and the transform back."""

from typing import Any

import torch

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops._layout.tiled import add_launch
from warpsmith.ops._layout.walk import scratch
from warpsmith.ops.conv.images import array, shape_of
from warpsmith.ops.conv.layout import ConvKernel, written
from warpsmith.ops.conv.problem import Convolution, is_channels_last
from warpsmith.ops.conv.winograd.kernel import conv_winograd_input, conv_winograd_output, conv_winograd_weight
from warpsmith.ops.gemm.shared.embedded import add_gemm
from warpsmith.primitives.division import divisor
from warpsmith.runtime.arguments import Const
from warpsmith.runtime.device import Device
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Problem

_ROWS, _COLS = 4, 64  # two elements a thread, since it holds 36 values of each


class Winograd(ConvKernel):
    name = "winograd"
    summary = "Triton transforms around the library's GEMM: F(4 x 4, 3 x 3) in IEEE float32"

    def suits(self, dtype: str) -> bool:
        return dtype == "fp32"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return super().refusal(problem, device) if problem.stride == (1, 1) else "it takes a stride of 1"

    def conv_refusal(self, conv: Convolution, device: Device) -> str | None:
        if conv.x.dtype != torch.float32:
            return "its transforms would magnify the rounding of 16-bit values, so it takes float32"
        is_plain = conv.weight.shape[2:4] == (3, 3) and conv.groups == 1 and all(one.step == 1 for one in conv.windows)
        return None if is_plain else "it takes a 3 x 3 filter, with one group and no dilation"

    def add(self, plan: Plan, conv: Convolution, config: Any) -> None:
        batch, height, width = conv.out.shape[:3]
        tiled = conv._replace(out=conv.out._replace(shape=(batch, ceil_div(height, 4), ceil_div(width, 4))))
        tiles, channels, filters = tiled.pixels, conv.channels, conv.filters

        def add_transform(kernel: Any, rows: int, cols: int, *arguments: Any) -> None:
            across = ceil_div(cols, _COLS)
            arguments += (shape_of(tiled), divisor(across), Const(_ROWS), Const(_COLS))
            add_launch(plan, kernel, 4, (ceil_div(rows, _ROWS) * across, 1, 1), arguments)

        sizes = ((tiles, channels), (channels, filters), (tiles, filters))
        inputs, weights, products = (scratch(plan, torch.float32, (36, *size)) for size in sizes)
        add_transform(conv_winograd_weight, channels, filters, array(conv.weight), array(weights))
        add_transform(conv_winograd_input, tiles, channels, array(conv.x), array(inputs))
        add_gemm(plan, inputs, weights, products)
        with written(plan, conv.out, is_channels_last(conv.out)) as out:
            arguments = (
                *map(array, (products, conv.x, conv.weight, conv.bias, out)),
                (height, width),
                Const(conv.activation),
            )
            add_transform(conv_winograd_output, tiles, filters, *arguments)
