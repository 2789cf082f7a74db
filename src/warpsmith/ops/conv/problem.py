"""A convolution as kernels see it. The input's gradient is a few convolutions too, so it needs no kernel of its own."""

import itertools
import math
from typing import NamedTuple

import torch

from warpsmith.runtime.problem import Operand, Problem


class Window(NamedTuple):
    """Along rows or along columns: tap t of output i reads input `i * stride + t * step + start`, or 0 outside."""

    stride: int
    step: int
    start: int


class Convolution(NamedTuple):
    x: Operand  # N, H, W, groups, C: the channels of one group
    weight: Operand  # groups, K, R, S, C
    out: Operand  # N, P, Q, groups, K
    windows: tuple[Window, ...]
    tf32: bool
    bias: Operand | None = None
    activation: str | None = None

    @property
    def pixels(self) -> int:
        return math.prod(self.out.shape[:3])

    @property
    def groups(self) -> int:
        return self.weight.shape[0]

    @property
    def filters(self) -> int:
        """Of a group."""
        return self.weight.shape[1]

    @property
    def taps(self) -> int:
        return self.weight.shape[2] * self.weight.shape[3]

    @property
    def channels(self) -> int:
        """Of a group."""
        return self.weight.shape[4]

    @property
    def is_ieee(self) -> bool:
        return self.x.dtype == torch.float32 and not self.tf32

    @property
    def is_depthwise(self) -> bool:
        """Whether each group is too small to be worth a matrix product."""
        return self.groups > 1 and self.channels * self.filters <= 8


def described(problem: Problem) -> Convolution:
    """The forward convolution that the problem is, or is a gradient of."""
    names = {"conv2d": "x weight out", "conv2d_backward": "out weight grad", "conv2d_weight_backward": "x out grad"}
    (x, weight, out), modes = problem.operands(names[problem.op.name]), dict(problem.modes)
    groups, (stride, padding, dilation) = problem.groups, (problem.stride, problem.padding, problem.dilation)
    return Convolution(
        x.unflatten(1, groups).permute(0, 3, 4, 1, 2),
        weight.unflatten(0, groups).permute(0, 1, 3, 4, 2),
        out.unflatten(1, groups).permute(0, 3, 4, 1, 2),
        tuple([Window(stride[i], dilation[i], -padding[i]) for i in (0, 1)]),
        problem.tf32,
        dict(problem.tensors).get("bias"),
        modes.get("activation"),  # type: ignore[arg-type]
    )


def convolutions(problem: Problem) -> list[Convolution]:
    """Those that together write the result of `conv2d` or of `conv2d_backward`. One with no taps writes zeros."""
    forward = described(problem)
    if problem.op.name == "conv2d":
        return [forward]
    phases = (
        range(min(window.stride, size)) for window, size in zip(forward.windows, forward.x.shape[1:], strict=False)
    )
    return [_phase(forward, phase) for phase in itertools.product(*phases)]


def largest_convolution(problem: Problem) -> Convolution:
    """The one with the most taps, down and across, for which a config that they all share is chosen."""
    return max(convolutions(problem), key=lambda conv: conv.taps)


def _phase(forward: Convolution, phase: tuple[int, ...]) -> Convolution:
    """The gradient of the inputs whose row and column are `phase`, modulo the stride.

    Only some taps ever read those. With these taps reversed, and filters for channels, it is a convolution of stride 1
    over the output's gradient. Spreading that gradient out with zeros would waste all but 1 / stride² of the work.
    """
    result, weight, windows = forward.x, forward.weight.permute(0, 4, 2, 3, 1), []
    for axis, (first, (stride, step, start)) in enumerate(zip(phase, forward.windows, strict=True)):
        result = result.take(1 + axis, range(first, result.shape[1 + axis], stride))
        taps = [tap for tap in range(weight.shape[2 + axis]) if (first - start - tap * step) % stride == 0]
        last, gap = taps[-1] if taps else 0, stride // math.gcd(stride, step)
        weight = weight.take(2 + axis, range(last, last - gap * len(taps), -gap))
        windows.append(Window(1, gap * step // stride, (first - start - last * step) // stride))
    return Convolution(forward.out, weight, result, tuple(windows), forward.tf32)


def is_channels_last(image: Operand) -> bool:
    return next((step for step in image.strides[:2:-1] if step), 1) == 1 and image.strides[3:] != (0, 0)
