"""Looks over this machine: what is there, what is missing, and how to get it."""

import platform
import shutil
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from warpsmith._version import __version__
from warpsmith.lab import logs
from warpsmith.lab.correctness import sanitizer
from warpsmith.lab.correctness.checker import check
from warpsmith.lab.profiling import ncu
from warpsmith.lab.results.records import package_version
from warpsmith.lessons import cutlass_kernel
from warpsmith.runtime import cache, registry, tuning
from warpsmith.runtime.cuda import nvcc, nvrtc
from warpsmith.runtime.device import KNOWN_GPUS, default_device, device_at, gpu_refusal
from warpsmith.runtime.emulator import toolchain

# Each package's oldest supported release.
_PACKAGES = {"triton": (3, 6), "cuda-bindings": (12, 9)}


class Finding(NamedTuple):
    topic: str
    found: str
    advice: str = ""  # empty if all is well
    failed: bool = False  # a kernel that should work here does not


def examine() -> Iterator[Finding]:
    yield Finding("warpsmith", __version__)
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    yield Finding("system", system, "" if sys.platform == "linux" else "the kernels need Linux or WSL2")
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    yield Finding("torch", f"{torch.__version__}, built {build}")
    for name, oldest in _PACKAGES.items():
        version = package_version(name)
        fine = version is not None and tuple(map(int, version.split(".")[:2])) >= oldest
        advice = f"pip install '{name}>={oldest[0]}.{oldest[1]}'" if sys.platform == "linux" else "needs Linux"
        yield Finding(name, version or "missing", "" if fine else advice)
    yield from _gpus()
    reason = nvrtc.refusal(default_device())
    yield Finding("NVRTC", nvrtc.version(default_device()) or "missing", f"for the lessons, {reason}" if reason else "")
    yield Finding("emulator", "missing" if toolchain.refusal() else "g++", toolchain.refusal() or "")
    advice = "" if cache.is_writable() else "set WARPSMITH_CACHE_DIR to a folder that can be written"
    yield Finding("cache", str(cache.directory()), advice)
    yield Finding(
        "nvcc",
        nvcc.version() or "missing",
        f"for `run` and kernels with host code, {reason}" if (reason := nvcc.refusal(default_device())) else "",
    )
    for tool, found, use in (
        ("ncu", ncu.find(), "profile"),
        ("compute-sanitizer", sanitizer.find(), "check --sanitize"),
    ):
        yield Finding(tool, found or "missing", "" if found else f"for `{use}` on a GPU, install the CUDA toolkit")
    headers, reason = cutlass_kernel.include_folder(), cutlass_kernel.refusal()
    yield Finding("CUTLASS", str(headers or "missing"), f"for the cutlass kernels, {reason}" if reason else "")
    yield Finding("logs", str(logs.directory()))
    try:
        yield Finding("tuning", f"{len(tuning.read())} configs in {tuning.path()}")
    except ValueError as error:
        yield Finding("tuning", "unreadable", str(error))
    yield from _self_test()


def _gpus() -> Iterator[Finding]:
    if not torch.cuda.is_available():
        if not shutil.which("nvidia-smi"):
            advice = "ops run on the CPU; the kernels need an NVIDIA GPU (sm_75 or later) and its driver"
        elif not torch.version.cuda:
            advice = "there is an NVIDIA driver, so install a CUDA build of PyTorch: see pytorch.org/get-started"
        else:
            advice = f"check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows CUDA {torch.version.cuda} or later"
        yield Finding("GPU", "none", advice)
        return
    for index in range(torch.cuda.device_count()):
        if reason := gpu_refusal(index):
            yield Finding(f"GPU {index}", torch.cuda.get_device_name(index), reason)
            continue
        gpu = device_at(index)
        found = f"{gpu.name}: sm_{gpu.arch}, {gpu.sms} SMs, driver for CUDA {gpu.cuda_major}"
        yield Finding(f"GPU {index}", found, "" if gpu.arch in KNOWN_GPUS else "an untested architecture")


def _self_test() -> Iterator[Finding]:
    device, spec = default_device(), registry.find_spec("gemm")
    for kernel in registry.library_names("gemm"):
        topic = f"gemm {kernel}"
        try:
            dtype = next(filter(registry.find_kernel("gemm", kernel).suits, ("fp16", "fp32", "split")))
            fault = check(spec, spec.make(spec.case((144,), dtype), device.place).using(kernel)).fault
        except NotImplementedError as refusal:
            yield Finding(topic, f"not run: {str(refusal).partition(': ')[2]}")
            continue
        except RuntimeError as error:
            fault = str(error)
        yield Finding(topic, f"{'FAILED' if fault else 'passed'} on {device.name}", fault or "", failed=bool(fault))
