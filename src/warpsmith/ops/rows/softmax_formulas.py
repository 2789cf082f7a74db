"""Softmax and log-softmax, forward and backward, for the row kernels."""

import triton
import triton.language as tl

from warpsmith.ops.common.reducing import formula
from warpsmith.primitives.rows import add_parts, row_sum
from warpsmith.primitives.softmax import denominator, exp, merge_denominators


@triton.jit
def as_input(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """PyTorch casts to `dtype` before it computes."""
    return x.to(DTYPE).to(tl.float32)


@triton.jit
def summarise(inside: tl.tensor, x: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return denominator(inside, as_input(x, DTYPE))


@triton.jit
def softmax(statistics: tl.tuple, x: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    largest, total = statistics
    return (exp(as_input(x, DTYPE) - largest) * (1.0 / total),)


@triton.jit
def log_softmax(statistics: tl.tuple, x: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    largest, total = statistics
    return (as_input(x, DTYPE) - largest - tl.log(total),)


@triton.jit
def sum_products(inside: tl.tensor, y: tl.tensor, grad: tl.tensor) -> tl.tuple:
    return (row_sum(inside, grad * y),)


@triton.jit
def softmax_backward(statistics: tl.tuple, y: tl.tensor, grad: tl.tensor) -> tl.tuple:
    return (y * (grad - statistics[0]),)


@triton.jit
def sum_grads(inside: tl.tensor, y: tl.tensor, grad: tl.tensor) -> tl.tuple:
    return (row_sum(inside, grad),)


@triton.jit
def log_softmax_backward(statistics: tl.tuple, y: tl.tensor, grad: tl.tensor) -> tl.tuple:
    return (grad - exp(y) * statistics[0],)


FORMULAS = {
    "softmax": formula(summarise, merge_denominators, softmax, statistics=2, widest=32768, a_thread=32),
    "log_softmax": formula(summarise, merge_denominators, log_softmax, statistics=2, widest=32768, a_thread=32),
    "softmax_backward": formula(sum_products, add_parts, softmax_backward, statistics=1, widest=16384, a_thread=16),
    "log_softmax_backward": formula(
        sum_grads, add_parts, log_softmax_backward, statistics=1, widest=16384, a_thread=16
    ),
}
