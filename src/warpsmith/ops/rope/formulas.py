"""The rotation, for the elementwise kernel. The backward pass is its transpose, in which the sines change places."""

import triton
import triton.language as tl
from triton.language import tensor as Tensor


@triton.jit
def rotate_halves(
    x: Tensor, y: Tensor, x_cos: Tensor, y_cos: Tensor, x_sin: Tensor, y_sin: Tensor, BACKWARD: tl.constexpr
) -> tl.tuple:
    if BACKWARD:
        x_sin, y_sin = -y_sin, -x_sin
    return x * x_cos - y * x_sin, y * y_cos + x * y_sin


@triton.jit
def pairs(x: Tensor, like: Tensor) -> tl.tuple:
    """The even and the odd columns. A thread loads neighbours together, so this only renames its registers."""
    x = tl.broadcast_to(x, like.shape)
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def rotate_neighbours(channels: Tensor, x: Tensor, cos: Tensor, sin: Tensor, BACKWARD: tl.constexpr) -> tl.tuple:
    whole = channels + x + cos + sin  # only its shape matters: any of the others may be broadcast
    even, odd = rotate_halves(*(pairs(x, whole) + pairs(cos, whole) + pairs(sin, whole)), BACKWARD)
    return (tl.interleave(even, odd),)
