"""PyTorch's own op, as a peer."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from warpsmith.ops.common.request import Problem
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Kernel, NoConfig
from warpsmith.runtime.plan import LibraryPlan, Plan


class Torch(Kernel[Problem, NoConfig]):
    name = "torch"
    summary = "PyTorch's eager op"
    config_type = NoConfig

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return None

    def plan(self, problem: Problem, config: NoConfig, device: Device) -> Plan:
        names = [*(name for name, _ in problem.tensors), *problem.scalars]

        def run(operands: Sequence[Any]) -> torch.Tensor:
            with self.settings():
                return problem.in_pytorch(**dict(zip(names, operands[:-1], strict=True)), **dict(problem.modes))

        return LibraryPlan(device, run)

    def settings(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()
