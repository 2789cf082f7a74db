"""What the plans of the kernels on mma.sync share."""

import torch

from warpsmith.runtime.cuda.kernel import compiler_refusal
from warpsmith.runtime.device import Device

_WARPS_AN_SM = 8  # that its 64K registers hold, at 255 a thread


def mma_refusal(dtype: torch.dtype, device: Device) -> str | None:
    if dtype not in (torch.float16, torch.bfloat16):
        return f"it takes float16 and bfloat16, not {dtype}"
    if dtype == torch.bfloat16 and device.arch < 80:
        return f"the tensor cores of sm_{device.arch} take no bfloat16: use float16"
    return compiler_refusal(device)


def resident_blocks(warps: int, shared_bytes: int, device: Device) -> int:
    """How many blocks an SM is sure to hold at once, whatever registers they take."""
    reserved = 1024 if device.arch >= 80 else 0  # by the driver, for each block
    return max(1, min(_WARPS_AN_SM // warps, (device.shared_bytes + reserved) // (shared_bytes + reserved)))
