"""An MLP's middle on float32 tiles, given the activation and its derivative as `elementwise/formulas.py` has them."""

import triton
import triton.language as tl


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATE: tl.constexpr) -> tl.tuple:
    return (ACTIVATE(gate)[0] * up,)


@triton.jit
def gated_backward(
    dy: tl.tensor, gate: tl.tensor, up: tl.tensor, ACTIVATE: tl.constexpr, BACKWARD: tl.constexpr
) -> tl.tuple:
    """Both gradients, and the forward result again."""
    activated = ACTIVATE(gate)[0]
    return BACKWARD(dy, gate)[0] * up, dy * activated, activated * up


@triton.jit
def ungated_backward(dy: tl.tensor, x: tl.tensor, ACTIVATE: tl.constexpr, BACKWARD: tl.constexpr) -> tl.tuple:
    return BACKWARD(dy, x) + ACTIVATE(x)
