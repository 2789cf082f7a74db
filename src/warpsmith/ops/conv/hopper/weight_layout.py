"""Lays out the launches of the weight's gradient on Hopper, with any changes of layout."""

import math

import torch

from warpsmith.ops._layout.reducing import add_sum
from warpsmith.ops._layout.rounding import ceil_div, power_of_two
from warpsmith.ops._layout.specialised import add_specialised
from warpsmith.ops._layout.walk import scratch
from warpsmith.ops.conv.hopper.boxes import LINE, best_box, box_refusal, count_patches, input_view, output_view
from warpsmith.ops.conv.hopper.weight_kernel import RUN, Job, conv_hopper_weight
from warpsmith.ops.conv.images import array, hinted
from warpsmith.ops.conv.layout import dense_image
from warpsmith.ops.conv.problem import Convolution, described
from warpsmith.ops.gemm.shared.config import BARRIER_BYTES
from warpsmith.primitives.division import divisor
from warpsmith.runtime.arguments import Const, Tiled
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Kernel, NoConfig
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Problem

# Squares share the most input among their taps. Each box is a kernel to compile, so there are few.
_BOXES = ((1, 8, 8), (4, 4, 4), (16, 2, 2), (64, 1, 1), (1, 1, 64))
_MOST_STAGES = 8
_LEAST_SLICE_STEPS = 8


class WeightGradient(Kernel[Problem, NoConfig]):
    name = "hopper"
    summary = "Gluon for sm_90: the same boxes by TMA, summed over slices of the pixels that are added in order"
    config_type = NoConfig

    def suits(self, dtype: str) -> bool:
        return dtype in ("bf16", "fp16")

    def refusal(self, problem: Problem, device: Device) -> str | None:
        conv = described(problem)
        if conv.x.dtype.itemsize != 2:
            return "it takes float16 and bfloat16, since wgmma transposes no other operands"
        return box_refusal(conv, device)

    def plan(self, problem: Problem, config: NoConfig, device: Device) -> Plan:
        plan, conv = Plan(device, problem.slots), described(problem)
        conv = conv._replace(x=dense_image(plan, conv.x, "the input"), out=dense_image(plan, conv.out, "grad"))
        tile_n = min(max(power_of_two(conv.filters), 64), 256)
        job = _job(conv, tile_n)
        tiles = ceil_div(conv.taps * job.runs, 2) * job.across.value
        slice_steps = max(ceil_div(job.count, max(1, device.sms // tiles)), _LEAST_SLICE_STEPS)
        parts = scratch(plan, torch.float32, (slices := ceil_div(job.count, slice_steps), *conv.weight.shape))
        stages = min((device.shared_bytes - BARRIER_BYTES) // ((2 * RUN.value + tile_n) * LINE), _MOST_STAGES)
        overhangs = any(size % side for size, side in zip(job.out.shape[2:4], job.out.block[2:4], strict=True))
        sums = array(parts.view(slices, conv.filters, -1, conv.channels))
        arguments = (job, slice_steps, sums, Const(overhangs), Const(stages))
        add_specialised(plan, conv_hopper_weight, 2, (tiles, slices, 1), arguments)
        add_sum(plan, parts, conv.weight)
        return plan


def _job(conv: Convolution, tile_n: int) -> Job:
    box = best_box(conv, _BOXES)
    counts = count_patches(conv, box)
    return Job(
        x=Tiled(*input_view(conv), (1, *box, RUN.value)),
        out=Tiled(*output_view(conv), (1, *box, tile_n)),
        count=math.prod(counts),
        across=divisor(ceil_div(conv.filters, tile_n)),
        line=divisor(counts[2]),
        column=divisor(counts[1]),
        taps=conv.weight.shape[2:4],
        windows=tuple(map(tuple, conv.windows)),
        runs=ceil_div(conv.channels, RUN.value),
        filters=hinted(conv.filters, conv.out),
    )
