"""A convolution with a 1 x 1 filter, as the matrix product that it is."""

from typing import Any

from warpsmith.ops._layout.mapping import add_dense_copy
from warpsmith.ops.conv.layout import ConvKernel, written
from warpsmith.ops.conv.problem import Convolution, is_channels_last
from warpsmith.ops.gemm.shared.embedded import add_gemm
from warpsmith.runtime.device import Device
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand


class Pointwise(ConvKernel):
    name = "gemm"
    summary = "the library's GEMM, for a 1 x 1 filter"

    def conv_refusal(self, conv: Convolution, device: Device) -> str | None:
        sides = zip(conv.windows, conv.x.shape[1:], conv.out.shape[1:], strict=False)
        is_inside = all(start == 0 and (count - 1) * stride < size for (stride, _, start), size, count in sides)
        is_plain = conv.taps == 1 and conv.groups == 1 and not conv.weight.offset and is_inside
        return None if is_plain else "it takes a 1 x 1 filter, with one group and no padding"

    def prepared(self, plan: Plan, conv: Convolution) -> Operand:
        return conv.x

    def add(self, plan: Plan, conv: Convolution, config: Any) -> None:
        x, weight, bias = conv.x, conv.weight.permute(1, 4), conv.bias
        for axis, (window, count) in enumerate(zip(conv.windows, conv.out.shape[1:], strict=False), 1):
            x = x.take(axis, range(0, count * window.stride, window.stride))
        if not _is_flat(x):
            x = add_dense_copy(plan, x, "the input, to bring the pixels that are read together")
        with written(plan, conv.out, _is_flat(conv.out)) as out:
            x, result = _by_image(x), _by_image(out)
            if is_channels_last(out):
                add_gemm(plan, x, weight.transposed(), result, bias, None, conv.activation, conv.tf32)
            else:  # the product is transposed, so the bias is one for each row
                c = bias and bias.unsqueeze(1)
                add_gemm(plan, weight, x.transposed(), result.transposed(), None, c, conv.activation, conv.tf32)


def _is_flat(image: Operand) -> bool:
    """Whether the pixels of an image are evenly spaced, row after row."""
    _, rows, cols = image.shape[:3]
    return not image.offset and (1 in (rows, cols) or image.strides[1] == cols * image.strides[2])


def _by_image(image: Operand) -> Operand:
    """Batch x pixels x channels."""
    (batch, rows, cols, _, channels), strides = image.shape, image.strides
    return image._replace(
        shape=(batch, rows * cols, channels), strides=(strides[0], strides[2 if cols > 1 else 1], strides[4])
    )
