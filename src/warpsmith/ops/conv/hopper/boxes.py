"""How TMA sees the images of a convolution: as boxes of pixels, in dense channels-last tensors."""

import math
from collections.abc import Iterable

import torch

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops._layout.specialised import hopper_refusal
from warpsmith.ops.conv.problem import Convolution
from warpsmith.runtime.device import Device
from warpsmith.runtime.problem import Operand

LINE = 128  # bytes: the channels or filters of one pixel that are moved at a time

Box = tuple[int, ...]  # images, rows and columns
View = tuple[int, torch.dtype, tuple[int, ...], tuple[int, ...]]  # the slot, dtype, shape and strides of a descriptor


def box_refusal(conv: Convolution, device: Device) -> str | None:
    if conv.is_ieee or conv.groups > 1:
        return "it takes float16, bfloat16 and tf32, with one group"
    strides = {window.stride for window in conv.windows}
    if strides != {1} and (strides != {2} or any(size % 2 for size in conv.x.shape[1:3])):
        return "it takes a stride of 1, or of 2 over an image whose sides are even"
    if conv.channels % 8 or conv.filters % 8 or 0 in conv.x.shape:
        return "TMA needs channels and filters in multiples of 8, and a batch that is not empty"
    return hopper_refusal(device)


def count_patches(conv: Convolution, box: Box) -> tuple[int, ...]:
    """Along each dimension of the output."""
    return tuple(map(ceil_div, conv.out.shape[:3], box))


def best_box(conv: Convolution, boxes: Iterable[Box]) -> Box:
    """The first of those that cover the output in the fewest patches."""
    return min(boxes, key=lambda box: math.prod(count_patches(conv, box)))


def input_view(conv: Convolution) -> View:
    """At stride 2, the image's four phases. They start within its first row and two pixels more."""
    x = conv.x
    if conv.windows[0].stride == 1:
        return _view(x, 1)
    return _view(x.take(1, range(0, x.shape[1], 2)).take(2, range(0, x.shape[2], 2)), x.shape[2] + 2)


def output_origin(conv: Convolution) -> int:
    """The pixel at which the output starts, if it is a phase of the input's gradient."""
    return conv.out.offset // conv.filters


def output_view(conv: Convolution) -> View:
    return _view(conv.out, output_origin(conv) + 1)


def _view(image: Operand, origins: int) -> View:
    """Its first dimension moves its origin by whole pixels."""
    pixel = image.shape[4]
    strides = (pixel, *(step or pixel for step in image.strides[:3]), 1)
    return image.slot, image.dtype, (origins, *image.shape[:3], pixel), strides
