"""Facts about the device that a plan is made for: a GPU in this machine, one that is not, or the CPU."""

import contextlib
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from warpsmith.runtime.plan_cache import forget_plans

KIB = 1024
MIB = 1024 * KIB
OLDEST_ARCH = 75
TARGETS = {f"sm_{arch}": arch for arch in (75, 80, 86, 89)}  # whose PTX every later GPU runs, and so can pose as
NOWHERE = torch.device("meta")  # the place of a GPU to compile for, which runs nothing


@dataclass(frozen=True, eq=False)
class Device:
    """Each device is made once, so identity is equality and hashing one costs nothing."""

    name: str
    arch: int  # compute capability: 90 is sm_90
    sms: int
    shared_bytes: int  # the most that one block may ask for
    l2_bytes: int
    bandwidth: float  # of device memory, in bytes a second
    place: torch.device = NOWHERE
    cuda_major: int | None = None  # the newest CUDA that its driver loads
    clock: float = 0.0  # the SMs' highest, in hertz; known only of a GPU that is here
    interpreted: bool = False  # Triton runs in its interpreter here, and is not compiled
    posed_by: "Device | None" = None  # the later GPU that runs this one's PTX

    @property
    def real(self) -> "Device":
        """The GPU that does the work."""
        return self.posed_by or self

    @property
    def emulated(self) -> bool:
        return self.place.type == "cpu"

    @property
    def for_cuda(self) -> "Device":
        """The device that CUDA C++ is built and launched for."""
        return SMALL_H100 if self.interpreted else self

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel may start while the one before it in the stream is still ending."""
        return self.arch >= 90

    @property
    def has_only_mma_sync(self) -> bool:
        """Whether that is its fastest way to the tensor cores: it has neither Hopper's wgmma nor sm_100's tcgen05."""
        return not 90 <= self.arch < 120


# One GPU for each supported architecture, from NVIDIA's data sheets.
KNOWN_GPUS = {
    gpu.arch: gpu
    for gpu in (
        Device("T4", 75, 40, 64 * KIB, 4 * MIB, 320e9),
        Device("A100", 80, 108, 163 * KIB, 40 * MIB, 2039e9),
        Device("RTX 3090", 86, 82, 99 * KIB, 6 * MIB, 936e9),
        Device("RTX 4090", 89, 128, 99 * KIB, 72 * MIB, 1008e9),
        Device("H100", 90, 132, 227 * KIB, 50 * MIB, 3352e9),
        Device("B200", 100, 148, 227 * KIB, 126 * MIB, 8000e9),
        Device("RTX 5090", 120, 170, 99 * KIB, 96 * MIB, 1792e9),
    )
}
H100 = KNOWN_GPUS[90]

# Plain emulation has so few SMs that small problems take the paths of large ones. The library chooses its kernels as
# for an A100, and a `.cu` file is built and launched as for an H100.
CPU = Device("CPU", 80, 2, 163 * KIB, 40 * MIB, 2039e9, torch.device("cpu"), interpreted=True)
SMALL_H100 = replace(H100, name="the emulator", sms=2, place=CPU.place)
EMULATED_GPUS = {
    f"sm_{arch}": replace(gpu, name=f"the emulated {gpu.name}", place=CPU.place)
    for arch, gpu in KNOWN_GPUS.items()
    if arch != 100  # whose tensor cores the emulator lacks
}


class _Host(threading.local):
    device = CPU  # what CPU tensors are on, which `emulate(gpu=...)` changes


host = _Host()


class _Pose:
    """It holds for the whole process, since autograd has threads of its own."""

    target = os.environ.get("WARPSMITH_TARGET") or None
    with_all_sms = False


def device_at(index: int) -> Device:
    """The device that `Tensor.get_device()` calls `index`: a GPU, or the CPU for -1."""
    return host.device if index < 0 else _posed(index, _Pose.target, _Pose.with_all_sms)


def current_target() -> str | None:
    return _Pose.target


@contextlib.contextmanager
def posing(target: str | None, with_all_sms: bool = False) -> Iterator[None]:
    """In this block the GPUs pose as `target`, such as "sm_80", as they do under WARPSMITH_TARGET.

    A timing keeps all the SMs, since its peer uses them too.
    """

    def take(target: str | None, with_all_sms: bool) -> None:
        if target or _Pose.target:
            forget_plans()
        _Pose.target, _Pose.with_all_sms = target, with_all_sms

    before = _Pose.target, _Pose.with_all_sms
    take(target, with_all_sms)
    try:
        yield
    finally:
        take(*before)


@functools.cache
def _posed(index: int, target: str | None, with_all_sms: bool) -> Device:
    """Its name says so, and therefore no result or tuned config is ever taken for that of a real GPU."""
    real = _gpu_at(index)
    if target in (None, f"sm_{real.arch}"):
        return real
    if target not in TARGETS:
        raise ValueError(f"WARPSMITH_TARGET must be one of {', '.join(TARGETS)}, not {target!r}")
    model = KNOWN_GPUS[TARGETS[target]]
    if model.arch > real.arch or model.shared_bytes > real.shared_bytes:
        lack = "a later architecture" if model.arch > real.arch else "more shared memory"
        raise ValueError(f"{real.name} cannot pose as {target}, which has {lack}: see WARPSMITH_TARGET")
    sms = real.sms if with_all_sms else min(real.sms, model.sms)
    name = f"{real.name} posing as {target}"
    return replace(real, name=name, arch=model.arch, sms=sms, shared_bytes=model.shared_bytes, posed_by=real)


@functools.cache
def _gpu_at(index: int) -> Device:
    from warpsmith.runtime.launch import driver

    facts: Any = torch.cuda.get_device_properties(index)
    return Device(
        name=facts.name,
        arch=10 * facts.major + facts.minor,
        sms=facts.multi_processor_count,
        shared_bytes=facts.shared_memory_per_block_optin,
        l2_bytes=facts.L2_cache_size,
        bandwidth=2 * facts.memory_clock_rate * 1e3 * facts.memory_bus_width / 8,
        place=torch.device("cuda", index),
        cuda_major=driver.cuda_version()[0],
        clock=facts.clock_rate * 1e3,
    )


def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def package_refusal() -> str | None:
    """What keeps the kernels from being compiled and launched in this Python, or None."""
    needs = {"triton": "triton", "cuda.bindings": "cuda-bindings"}
    if not (missing := [package for module, package in needs.items() if not _installed(module)]):
        return None
    if sys.platform != "linux":
        return "the kernels need Linux or WSL2"
    return f"the kernels need packages that are missing: pip install {' '.join(missing)}"


@functools.cache
def gpu_refusal(index: int) -> str | None:
    """Why no kernel of ours can run on GPU `index`, or None."""
    if reason := package_refusal():
        return reason
    if torch.version.hip:
        return "the kernels need an NVIDIA GPU"
    if (gpu := _gpu_at(index)).arch < OLDEST_ARCH:
        return f"{gpu.name} is sm_{gpu.arch}, and the kernels need sm_{OLDEST_ARCH} or later"
    return None


def default_device() -> Device:
    """The current GPU if the kernels can run on it, else the CPU."""
    if torch.cuda.is_available() and gpu_refusal(torch.cuda.current_device()) is None:
        return device_at(torch.cuda.current_device())
    return CPU
