"""Lays out the launch of the Hopper convolution, with any changes of layout."""

import functools
from pathlib import Path

import torch

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops.conv.hopper.boxes import LINE, box_refusal, input_view, output_origin, output_view
from warpsmith.ops.conv.hopper.choice import MOST_STAGES, HopperConfig, fixed_bytes, ranked_configs, tiling
from warpsmith.ops.conv.layout import ConvKernel, dense_image, dense_weight, written
from warpsmith.ops.conv.problem import Convolution, largest_convolution
from warpsmith.ops.gemm.hopper.source import wgmma_source
from warpsmith.runtime.arguments import Int, Struct, TensorMap
from warpsmith.runtime.cuda.binding import ACTIVATIONS
from warpsmith.runtime.cuda.kernel import compiler_refusal
from warpsmith.runtime.cuda.program import CudaProgram, specialised
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem
from warpsmith.runtime.program import Launch

_THREADS = 384
_PROMISING = 8  # configs


class Hopper(ConvKernel):
    name = "hopper"
    summary = "CUDA C++ for sm_90: implicit GEMM at stride 1 or 2, whose gather and padding are done by TMA"
    config_type = HopperConfig

    def suits(self, dtype: str) -> bool:
        return dtype in ("bf16", "fp16", "tf32")

    def conv_refusal(self, conv: Convolution, device: Device) -> str | None:
        return box_refusal(conv, device) or compiler_refusal(device)

    def prepared(self, plan: Plan, conv: Convolution) -> Operand:
        return dense_image(plan, conv.x, "the input")

    def configure(self, problem: Problem, device: Device, settings: Settings) -> HopperConfig:
        return ranked_configs(largest_convolution(problem), device, settings)[0]

    def configs(self, problem: Problem, device: Device) -> list[HopperConfig]:
        return ranked_configs(largest_convolution(problem), device, {})[:_PROMISING]

    def variations(self, config: HopperConfig) -> list[Settings]:
        return [{"stages": config.stages + change} for change in (-2, -1, 1)]

    def add(self, plan: Plan, conv: Convolution, config: HopperConfig) -> None:
        weight = dense_weight(plan, conv.weight)
        with written(plan, conv.out, conv.out.aligned and conv.out.strides[4] == 1) as out:
            plan.launches.append(_launch(conv._replace(weight=weight, out=out), config, plan.device))


def _launch(conv: Convolution, config: HopperConfig, device: Device) -> Launch:
    dtype, bias, tiled = conv.x.dtype, conv.bias, tiling(conv, config)
    run, weight_bytes = LINE // dtype.itemsize, config.tile_n * LINE
    taken = fixed_bytes(config) + config.stages * weight_bytes
    input_stages = min((device.shared_bytes - taken) // tiled.input_pitch, MOST_STAGES)
    shape, strides = (conv.taps, conv.filters, conv.channels), (conv.channels, conv.taps * conv.channels, 1)
    windows = zip(conv.weight.shape[2:4], conv.windows, strict=True)
    arguments = (
        TensorMap(*input_view(conv), (1, *tiled.box, run), conv.tf32),
        TensorMap(conv.weight.slot, dtype, shape, strides, (1, config.tile_n, run), conv.tf32),
        TensorMap(*output_view(conv), (1, *tiled.patch, run)),
        bias.pointer if bias else Int(0, wide=True),
        Int(bias.strides[0] if bias else 0, wide=True),
        (input_stages, tiled.input_pitch, tiled.input_bytes),
        (config.stages, weight_bytes, weight_bytes),
        *((taps, window.step, window.start) for taps, window in windows),
        *(conv.windows[0].stride - 1, conv.x.shape[2], output_origin(conv)),
        *(*tiled.patch, tiled.box[2] * LINE),
        *(tiled.tiles, tiled.filter_tiles, tiled.counts[2], tiled.counts[1]),
        *(ceil_div(conv.channels, run), conv.filters),
    )
    return Launch(
        _program(dtype, config._replace(stages=0), conv.activation),
        (min(tiled.tiles, device.sms), 1, 1),
        Struct(arguments),
        is_dependent=True,
        block=(_THREADS, 1, 1),
        shared_bytes=taken + input_stages * tiled.input_pitch,
    )


@functools.cache
def _program(dtype: torch.dtype, config: HopperConfig, activation: str | None) -> CudaProgram:
    return specialised(
        Path(__file__).with_name("kernel.cuh"),
        "conv_hopper",
        wgmma_source(dtype, dtype, config.tile_m, m_along_k=True, n_along_k=True),
        Element=dtype,
        PIXELS=config.tile_m,
        FILTERS=config.tile_n,
        COOPERATIVE=config.consumers == "cooperative",
        HALO=config.box == "halo",
        ACTIVATION_INDEX=ACTIVATIONS.index(activation),
    )
