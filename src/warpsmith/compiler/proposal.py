"""What a pattern's finder gives, and the facts that every finder asks about."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from warpsmith.runtime import calibration
from warpsmith.runtime.device import Device, device_at
from warpsmith.runtime.dispatch import operand_refusal
from warpsmith.runtime.op import FLOATS
from warpsmith.runtime.torch_state import example_size

# Our ops are called through Python, and keep the host busier than Inductor's kernels do. An H100 takes about as long
# for this much arithmetic as the host takes for one such call, so a model that waits for its host is left as it is.
LEAST_FLOPS = 2**35
_LEAST_SPEED = 0.95  # beside PyTorch. The passes over memory that a fusion saves repay a small loss


class Proposal(NamedTuple):
    """To compute the node `end` of a shadow as `function(*arguments)`. The arguments may hold nodes of that shadow."""

    what: str
    end: Node
    inside: frozenset[Node]  # the nodes between the arguments and the end
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    refusal: str | None  # why our op cannot do it
    slower: str | None  # why it would not gain
    is_deferred: bool = False  # it runs after the compiled graph, on that graph's outputs
    other_ends: tuple[Node, ...] = ()  # later nodes that the same call computes. It then returns a tuple

    @property
    def ends(self) -> tuple[Node, ...]:
        return self.end, *self.other_ends

    @property
    def operands(self) -> list[Node]:
        found: list[Node] = []
        map_arg(self.arguments, found.append)
        return found


def refusal_of(x: Tensor, dtype: torch.dtype) -> str | None:
    """Why no kernel takes this tensor in this dtype."""
    return operand_refusal([x]) if dtype in FLOATS else f"the kernels do not take {dtype}"


def _gpu_of(x: Tensor) -> Device | None:
    return device_at(x.device.index) if x.is_cuda else None


def unproven(
    x: Tensor, dtype: torch.dtype, *ops: str, least: float = _LEAST_SPEED, off_hopper: str | None = None
) -> str | None:
    """Why we do not know that these ops reach `least` of PyTorch's speed on this tensor's GPU, in this dtype.

    `off_hopper` is a reason that holds on any other GPU, whatever was measured there.
    """
    gpu = _gpu_of(x)
    if off_hopper and gpu and gpu.arch != calibration.MEASURED_ARCH:
        return off_hopper
    if reason := calibration.unproven(gpu, *ops, least=least):
        return reason
    if gpu and gpu.arch < 80 and dtype == torch.bfloat16:
        return f"the tensor cores of {gpu.name} take no bfloat16"
    return "our kernels win only in 16 bits" if dtype == torch.float32 else None


def typical(sizes: Iterable[Any]) -> int:
    """Their product in the call that was traced. Asking adds no guard. A size that depends on data counts as 0."""
    return math.prod(example_size(size) or 0 for size in sizes)


def spell(sizes: Iterable[Any]) -> str:
    return "x".join(str(example_size(size) or "?") for size in sizes)


def without_autocast(x: Tensor) -> torch.autocast:
    """For a replacement, which is given the dtypes that the program arrived at."""
    return torch.autocast(x.device.type, enabled=False)
