"""Lays out the launches of `quantize.cu` and `dequantize.cu`."""

import functools
from collections.abc import Mapping
from pathlib import Path

import torch

from warpsmith.ops._layout.mapping import add_dense_copy
from warpsmith.ops.quantized.int4.packing import TILE_BYTES
from warpsmith.runtime.arguments import WIDE
from warpsmith.runtime.cuda.binding import add_launch
from warpsmith.runtime.cuda.kernel import compiler_refusal
from warpsmith.runtime.cuda.source import Source
from warpsmith.runtime.device import Device
from warpsmith.runtime.form import Buffer, Form
from warpsmith.runtime.kernel import Kernel, NoConfig
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem

_LONGEST_SIDE = WIDE // 128  # offsets within a block's tile are 32 bits wide


@functools.cache
def source_of(name: str) -> Source:
    return Source.read(Path(__file__).with_name(f"{name}.cu"))


def add_dependent_launch(plan: Plan, name: str, constants: Mapping[str, int], form: Form) -> None:
    """Of a kernel that calls `wait_for_previous_kernel`."""
    add_launch(plan, source_of(name), constants, form)
    plan.launches[-1] = plan.launches[-1]._replace(is_dependent=plan.device.has_dependent_launch)


def weight_refusal(n: int, k: int, device: Device) -> str | None:
    if max(n, k) > _LONGEST_SIDE:
        return f"N and K must be at most {_LONGEST_SIDE}, and are {n} and {k}"
    return compiler_refusal(device)


def tiles_of(data: Operand) -> dict[str, int]:
    return {"groups": data.shape[0], "strips": data.shape[1] // TILE_BYTES}


def readable(plan: Plan, data: Operand) -> Buffer:
    """The packed weight, or a copy if something has moved it off 16 bytes."""
    if not (data.is_dense or 0 in data.shape):
        note = "the weight, to make it contiguous and aligned to 16 bytes"
        data = add_dense_copy(plan, data._replace(dtype=torch.int8), note)
    return Buffer(data.slot, torch.int32, ())


def add_dequantize(plan: Plan, data: Operand, out: Buffer, n: int, pitch: int) -> None:
    buffers = {"data": readable(plan, data), "out": out}
    add_dependent_launch(plan, "dequantize", {}, Form({"n": n, "pitch": pitch, **tiles_of(data)}, buffers))


class Quantize(Kernel[Problem, NoConfig]):
    name = "portable"
    summary = "CUDA C++ for sm_75 to sm_120, and for the emulator: a warp fits and packs a tile in registers"
    config_type = NoConfig

    def refusal(self, problem: Problem, device: Device) -> str | None:
        n, k = problem.x.shape
        return weight_refusal(n, k, device)

    def plan(self, problem: Problem, config: NoConfig, device: Device) -> Plan:
        plan = Plan(device, problem.slots)
        x, data = problem.operands("x data")
        n, k = x.shape
        integers = {"n": n, "k": k, "row_stride": x.strides[0], "col_stride": x.strides[1], **tiles_of(data)}
        buffers = {"x": Buffer(x.slot, x.dtype, ()), "data": Buffer(data.slot, torch.int32, ())}
        add_launch(plan, source_of("quantize"), {}, Form(integers, buffers))
        return plan


class Dequantize(Kernel[Problem, NoConfig]):
    name = "portable"
    summary = "CUDA C++ for sm_75 to sm_120, and for the emulator"
    config_type = NoConfig

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return weight_refusal(problem.n, problem.k, device)

    def plan(self, problem: Problem, config: NoConfig, device: Device) -> Plan:
        plan = Plan(device, problem.slots)
        add_dequantize(plan, problem.data, Buffer(problem.out.slot, problem.dtype, ()), problem.n, problem.k)
        return plan
