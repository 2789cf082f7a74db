"""The convolution and its two gradients.

The padding is top, left, bottom and right. `channels_last` is the result's format. Where `tf32` is None, PyTorch's
setting decides when the op runs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.ops.conv.choose import choose
from warpsmith.ops.elementwise.activations import activate_in_pytorch
from warpsmith.runtime.arguments import WIDE
from warpsmith.runtime.autograd import Saved
from warpsmith.runtime.library import op
from warpsmith.runtime.op import Request, Results, floats_only
from warpsmith.runtime.preparation import derive
from warpsmith.runtime.torch_state import convolution_precision

Sizes = Sequence[int]


def output_size(image: Sizes, filters: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> list[int]:
    return [
        (image[i] + padding[i] + padding[2 + i] - (filters[i] - 1) * dilation[i] - 1) // stride[i] + 1 for i in (0, 1)
    ]


def is_channels_last(x: Tensor) -> bool:
    """With one pixel both formats fit, and PyTorch takes it for contiguous."""
    return bool(x.stride(1) == 1) and bool(x.shape[2] * x.shape[3] > 1)


def _format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def _blank(like: Tensor, shape: Sizes, channels_last: bool) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=_format(channels_last))


def _evenly_padded(x: Tensor, padding: Sizes) -> tuple[Tensor, tuple[int, int]]:
    """PyTorch pads both sides alike."""
    top, left, bottom, right = padding
    return x if (top, left) == (bottom, right) else functional.pad(x, (0, right - left, 0, bottom - top)), (top, left)


def _gradient(which: int, grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Tensor:
    """Of the input or of the weight, which is given only for its shape and format."""
    stride, padding, dilation, groups = options
    x, padding = _evenly_padded(x, padding)
    wanted = [which == 0, which == 1, False]
    aten: Any = torch.ops.aten
    return aten.convolution_backward(grad, x, weight, None, stride, padding, dilation, False, [0], groups, wanted)[
        which
    ]


def _output_shape(x: Tensor, weight: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes, **_: Any) -> Sizes:
    return (x.shape[0], weight.shape[0], *output_size(x.shape[2:], weight.shape[2:], stride, padding, dilation))


def _input_shape(grad: Tensor, weight: Tensor, size: Sizes, groups: int, **_: Any) -> Sizes:
    return (grad.shape[0], weight.shape[1] * groups, *size)


def _weight_shape(grad: Tensor, x: Tensor, size: Sizes, groups: int, **_: Any) -> Sizes:
    return (grad.shape[1], x.shape[1] // groups, *size)


def _allocating(shape_of: Callable[..., Sizes], like: str) -> Callable[..., Tensor]:
    return lambda **arguments: _blank(arguments[like], shape_of(**arguments), arguments["channels_last"])


def _refusal(request: Request) -> str | None:
    first, second = list(request.tensors.values())[:2]
    if second.shape[1] == 0:
        return "the input has no channels"
    if request.op is conv2d_weight_backward:
        other = second.shape
    else:
        other = (_output_shape if request.op is conv2d else _input_shape)(**request.arguments)
    if any(image[0] * image[2] * image[3] >= WIDE for image in (first.shape, other)):
        return f"the kernels number the pixels of a batch in 32 bits, and take fewer than {WIDE}"
    return floats_only(request)


def _settle(request: Request) -> Request:
    if request.modes["tf32"] is not None:
        return request
    return request.but(tf32=request.first.dtype == torch.float32 and convolution_precision() == "tf32")


_convolution = functools.partial(
    op, peers={"torch": ".peers:Torch", "cudnn": ".peers:Cudnn"}, choose=choose, refusal=_refusal, settle=_settle
)
_KERNELS = {
    "portable": ".portable.layout:Portable",
    "implicit": ".portable.layout:Implicit",
    "gemm": ".pointwise:Pointwise",
    "winograd": ".winograd.layout:Winograd",
    "hopper": ".hopper.layout:Hopper",
    "depthwise": ".depthwise.layout:Depthwise",
}


@_convolution(
    kernels=_KERNELS | {"stem": ".stem.layout:Stem"},
    allocate=_allocating(_output_shape, "x"),
    saves=("x", "weight"),
    flops=lambda **given: 2 * math.prod(_output_shape(**given)) * math.prod(given["weight"].shape[1:]),
)
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    tf32: bool | None,
    channels_last: bool,
    activation: str | None,
) -> Tensor:
    x, even = _evenly_padded(x, padding)
    result = functional.conv2d(x, weight, bias, tuple(stride), even, tuple(dilation), groups)
    return activate_in_pytorch(result.contiguous(memory_format=_format(channels_last)), activation)


@conv2d.backward
def _(saved: Saved, grad: Tensor) -> Results:
    if saved.activation:
        raise NotImplementedError("the operator has no derivative with an activation: call warpsmith.conv2d")
    x, weight = saved.x, saved.weight
    x_grad = weight_grad = bias_grad = None
    modes = (saved.stride, saved.padding, saved.dilation, saved.groups, saved.tf32)
    if "x" in saved.needs:
        x_grad = conv2d_backward(grad, weight, x.shape[2:], *modes, saved.channels_last)
    if "weight" in saved.needs:
        weight_grad = conv2d_weight_backward(grad, x, weight.shape[2:], *modes, is_channels_last(weight))
    if "bias" in saved.needs:
        bias_grad = derive(grad, lambda x: x.sum((0, 2, 3), dtype=x.dtype))
    return x_grad, weight_grad, bias_grad


@_convolution(
    kernels=_KERNELS,
    allocate=_allocating(_input_shape, "grad"),
    flops=lambda grad, weight, **_: 2 * grad.numel() * math.prod(weight.shape[1:]),
)
def conv2d_backward(
    grad: Tensor,
    weight: Tensor,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    tf32: bool | None,
    channels_last: bool,
) -> Tensor:
    x = _blank(grad, _input_shape(grad, weight, size, groups), channels_last)
    padded = _gradient(0, grad, x, weight, stride, padding, dilation, groups)
    return padded[..., : size[0], : size[1]].contiguous(memory_format=_format(channels_last))


@_convolution(
    kernels={
        "portable": ".portable.layout:WeightGradient",
        "hopper": ".hopper.weight_layout:WeightGradient",
        "depthwise": ".depthwise.layout:WeightGradient",
    },
    allocate=_allocating(_weight_shape, "grad"),
    flops=lambda **given: 2 * given["grad"].numel() * math.prod(_weight_shape(**given)[1:]),
)
def conv2d_weight_backward(
    grad: Tensor,
    x: Tensor,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    tf32: bool | None,
    channels_last: bool,
) -> Tensor:
    weight = _blank(grad, _weight_shape(grad, x, size, groups), channels_last)
    found = _gradient(1, grad, x, weight, stride, padding, dilation, groups)
    return found.contiguous(memory_format=_format(channels_last))
