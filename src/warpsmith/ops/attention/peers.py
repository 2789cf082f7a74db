"""The attention that ours is measured against."""

import contextlib
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from warpsmith.ops.common.peers import Torch
from warpsmith.ops.common.problem import Problem
from warpsmith.runtime.device import Device


class Flash2(Torch):
    name = "flash2"
    summary = "FlashAttention-2, as PyTorch's backend of that name"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if device.place.type != "cuda" or device.arch < 80:
            return "it needs a GPU of sm_80 or later"
        q = problem.first
        if q.dtype == torch.float32 or len(q.shape) != 4 or q.shape[-1] > 256 or dict(problem.tensors)["mask"]:
            return "it takes 16-bit tensors of four dimensions, a head size up to 256, and no mask"
        return None

    def settings(self) -> contextlib.AbstractContextManager[Any]:
        return sdpa_kernel(SDPBackend.FLASH_ATTENTION)
