"""Division by a number that is known when the plan is made.

A GPU has no integer divider, and its routine is a chain of some thirty dependent instructions. Three of
those stand between a block and its first load. A reciprocal from the host makes each a multiplication.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Divisor(NamedTuple):
    """A kernel argument."""

    value: Any
    reciprocal: Any  # 2^62 / value, a little high


def divisor(value: int) -> Divisor:
    """Exact for a value and dividends below 2^31: their product bounds the error, and is below 2^62."""
    return Divisor(value, (1 << 62) // value + 1)


@triton.jit
def divide(dividend: tl.tensor, by: Divisor) -> tl.tuple:
    """The quotient and the remainder."""
    quotient = tl.umulhi(tl.cast(dividend, tl.uint64) * 4, by.reciprocal.to(tl.uint64)).to(tl.int32)
    return quotient, dividend - quotient * by.value.to(tl.int32)
