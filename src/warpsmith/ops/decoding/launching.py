"""Runs a plan of this package. Its callers have checked their tensors, once for all the steps."""

import functools
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warpsmith.runtime.arguments import ALIGNMENT
from warpsmith.runtime.cuda.program import CudaProgram
from warpsmith.runtime.device import device_at
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.plan_cache import PlanCache
from warpsmith.runtime.program import Runner

TYPES = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat16"}

_runners: PlanCache[Runner] = PlanCache()


@functools.cache
def cuda_program(name: str, template_arguments: str) -> CudaProgram:
    """The kernel in the file of that name, which takes one struct."""
    path = Path(__file__).with_name(f"{name}.cu")
    return CudaProgram(path.read_text(encoding="utf-8"), path, f"{name}<{template_arguments}>", ())


def launch(make_plan: Callable[..., Plan], problem: tuple[Hashable, ...], operands: Sequence[Any]) -> None:
    """The plan is `make_plan(device, *problem)`, for the device of the first operand."""
    device = device_at(operands[0].get_device())
    key = (make_plan, device, problem)
    runner = _runners.get(key) or _runners.keep(key, make_plan(device, *problem).load())
    runner(operands)


def is_aligned(x: Tensor) -> bool:
    """Whether each row can be read 16 bytes at a time."""
    offsets = (x.data_ptr(), *(stride * x.itemsize for stride in x.stride()[:-1]))
    return x.stride(-1) == 1 and not any(offset % ALIGNMENT for offset in offsets)
