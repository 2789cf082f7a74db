"""The limits of a GPU: those that it can never pass, and those that it is measured to reach."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from warpsmith.lab.timing import timer
from warpsmith.runtime import registry
from warpsmith.runtime.device import Device
from warpsmith.runtime.spec import Cost

# Dense 16-bit operations an SM can do in a cycle, from NVIDIA's architecture papers. 8 bits or sparsity double them.
_TENSOR_RATES = {75: 1024, 80: 2048, 86: 1024, 89: 1024, 90: 4096, 100: 8192, 120: 1024}
_DOUBLED = ("fp8", "e4m3", "e5m2", "int8", "2:4")
_COPY_BYTES = 2**29


class Roofs(NamedTuple):
    gbps: float  # of a copy
    tflops: float  # of cuBLAS, in the dtype


def impossibility(cost: Cost, seconds: float, dtype: str, device: Device) -> str | None:
    """Why no kernel that does the work can be this fast, if that is so. L2 is taken to hold all that it can."""
    device = device.real
    rate = _TENSOR_RATES.get(device.arch, max(_TENSOR_RATES.values())) * (2 if dtype in _DOUBLED else 1)
    peak, bandwidth = rate * device.sms * device.clock, peak_bandwidth(device)
    if peak and cost.flops > seconds * peak:
        return f"{cost.flops / seconds / 1e12:,.0f} TFLOPS is beyond this GPU's peak of {peak / 1e12:,.0f}"
    if bandwidth and cost.bytes - device.l2_bytes > seconds * bandwidth:
        return f"{cost.bytes / seconds / 1e9:,.0f} GB/s is beyond this GPU's peak of {bandwidth / 1e9:,.0f}"
    return None


def peak_bandwidth(device: Device) -> float | None:
    """None if it is not known: a GPU that shares the CPU's memory reports no clock for it, or one that is not its."""
    is_integrated = device.place.type == "cuda" and torch.cuda.get_device_properties(device.place).is_integrated
    return None if is_integrated or not device.bandwidth else device.bandwidth


def copy_of(moved_bytes: int, device: Device) -> Callable[[], Any]:
    source = torch.randint(256, (moved_bytes // 2,), dtype=torch.uint8, device=device.place)
    return functools.partial(torch.empty_like(source).copy_, source)


def measure_roofs(dtype: str, device: Device) -> Roofs:
    gemm = registry.find_spec("gemm")
    call = gemm.make(case := gemm.case((4096,), dtype), device.place).using(gemm.peer(case, device))
    work = {"copy": copy_of(_COPY_BYTES, device), "gemm": call.bound()}
    timings = timer.time_on_gpu(work, device.place, timer.Method(runs=6))
    return Roofs(_COPY_BYTES / timings["copy"].seconds / 1e9, gemm.cost(call).flops / timings["gemm"].seconds / 1e12)
