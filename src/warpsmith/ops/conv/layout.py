"""What every convolution kernel's plan shares: its phases, and copies into the layout that it wants."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from warpsmith.ops._layout.mapping import add_dense_copy, add_map, made_dense
from warpsmith.ops._layout.walk import constant, scratch
from warpsmith.ops.conv.problem import Convolution, convolutions, is_channels_last
from warpsmith.primitives.mapping import copy
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Kernel, NoConfig
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem


class ConvKernel(Kernel[Problem, Any]):
    """Solves `conv2d` and `conv2d_backward`, one Convolution at a time."""

    config_type: type[Any] = NoConfig

    @abstractmethod
    def add(self, plan: Plan, conv: Convolution, config: Any) -> None: ...

    def conv_refusal(self, conv: Convolution, device: Device) -> str | None:
        return None

    def prepared(self, plan: Plan, conv: Convolution) -> Operand:
        """The input, as all the phases read it."""
        return channels_last(plan, conv.x, "the input")

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return next(
            filter(None, (self.conv_refusal(conv, device) for conv in convolutions(problem) if conv.taps)), None
        )

    def plan(self, problem: Problem, config: Any, device: Device) -> Plan:
        plan, phases = Plan(device, problem.slots), convolutions(problem)
        x = self.prepared(plan, phases[0])
        for conv in phases:
            if conv.taps:
                self.add(plan, conv._replace(x=x), config)
            else:
                add_map(plan, copy, [constant(0)], [conv.out])
        plan.copies = list(dict.fromkeys(plan.copies))
        return plan


def channels_last(plan: Plan, image: Operand, name: str) -> Operand:
    """A matrix product runs along the channels, so its loads coalesce only if those are neighbours."""
    if is_channels_last(image) or image.shape[3:] == (1, 1):
        return image
    return add_dense_copy(plan, image, f"{name}, to make it channels-last")


def dense_image(plan: Plan, image: Operand, name: str) -> Operand:
    return made_dense(plan, image, f"{name}, to make it dense and channels-last")


def dense_weight(plan: Plan, weight: Operand, order: Sequence[int] = range(5)) -> Operand:
    """Dense with its dimensions in this order."""
    return made_dense(plan, weight.permute(*order), "the weight, to reorder its dimensions")


@contextlib.contextmanager
def written(plan: Plan, out: Operand, directly: bool) -> Iterator[Operand]:
    """`out`; or else a dense channels-last tensor, which is then copied to it."""
    yield (target := out if directly else scratch(plan, out.dtype, out.shape))
    if not directly:
        plan.copies.append("the result, from channels-last")
        add_map(plan, copy, [target], [out])
