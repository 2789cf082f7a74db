"""What `warpsmith calibrate` measured on the user's own GPUs, which decides where our matrix products are a default."""

import json
import math
import warnings
from collections.abc import Mapping
from pathlib import Path

from warpsmith.runtime import files, tuning
from warpsmith.runtime.cache import write_atomically
from warpsmith.runtime.device import Device

FORMAT = 1
MEASURED_ARCH = 90  # our benchmarks are from an H100. An H200 or an H800 has the same SMs

Speedups = dict[str, float]  # for each op, PyTorch's time over ours; 0 if ours gave a wrong result


def path() -> Path:
    return tuning.path().with_name("calibration.json")


def read() -> dict[str, Speedups]:
    """By the GPU's name. Raises ValueError if the file is damaged, or of a later release."""
    try:
        if not path().exists():
            return {}
    except OSError:  # a home that we may not look into holds nothing of ours
        return {}
    content = files.read_json(path(), files.DATA_LIMIT)
    try:
        if content["format"] == FORMAT:
            return {gpu: {op: float(x) for op, x in found.items()} for gpu, found in content["gpus"].items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise ValueError(f"{path()} is not a calibration in format {FORMAT}: repair it, or move it away")


def keep(device: Device, speedups: Mapping[str, float]) -> None:
    """Replaces what is known of this GPU, and of no other."""
    with tuning.exclusively():
        content = {"format": FORMAT, "gpus": read() | {device.name: dict(speedups)}}
        write_atomically(path(), json.dumps(content, indent=1).encode() + b"\n")


def _of(device: Device) -> Speedups:
    try:
        return read().get(device.name, {})
    except ValueError as error:
        warnings.warn(f"Warpsmith uses no calibration: {error}", RuntimeWarning, stacklevel=3)
        return {}


def speedup(device: Device, *ops: str) -> float | None:
    """That of the slowest of these ops, or None unless all were measured on this GPU."""
    found = _of(device)
    return min((found[op] for op in ops), default=math.inf) if found.keys() >= set(ops) else None


def distrust(device: Device) -> str | None:
    """Why no kernel should be a default on this GPU. They share their device code, so one wrong op is enough."""
    wrong = [op for op, measured in _of(device).items() if not measured]
    return f"`warpsmith calibrate` got a wrong result from {', '.join(wrong)} on this GPU" if wrong else None


def unproven(device: Device | None, *ops: str, least: float = 1.0) -> str | None:
    """Why we do not know that these ops reach `least` of PyTorch's speed on this GPU; or None if we do."""
    if device is None:
        return "we measured it only on Hopper, and there is no GPU"
    if reason := distrust(device):
        return reason
    measured = speedup(device, *ops)
    if measured is None:
        advice = f"we measured it only on Hopper, and this is {device.name}: run `warpsmith calibrate`"
        return None if device.arch == MEASURED_ARCH else advice
    return None if measured >= least else f"`warpsmith calibrate` found it {measured:.2f} times as fast as PyTorch here"
