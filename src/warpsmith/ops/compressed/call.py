"""What the ops that multiply by a Packed operand share: their checks, their epilogue in PyTorch, their gradients.

Each such op's tensors begin with a, b, bias, c and tripwire. `b` is the weight, with its rows along K. For the last,
see `Packed._tripwire`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith.ops.arguments import check_devices
from warpsmith.ops.compressed.operand import Packed
from warpsmith.ops.elementwise.activations import ACTIVATIONS, activate_in_pytorch, check_activation
from warpsmith.ops.gemm.checks import check_addends, check_precision, check_scalars
from warpsmith.ops.gemm.operators import addend_gradients, as_operand, gradient_product
from warpsmith.runtime.autograd import Saved
from warpsmith.runtime.call import solve
from warpsmith.runtime.interop import to_dtype
from warpsmith.runtime.op import Request, Results
from warpsmith.runtime.preparation import autocast, contiguous, derive
from warpsmith.runtime.torch_state import needs_gradient


def multiply(a: Any, b: Any, *, activation: Any, kernel: str | None, **options: Any) -> Any:
    """Where a gradient must pass the activation, that is an op of its own, which keeps its input."""
    make_request, arrays, modes = arguments(a, b, activation=activation, **options)
    if activation and needs_gradient(arrays):
        return ACTIVATIONS[activation].unfused(multiply(a, b, activation=None, kernel=kernel, **options))
    return solve(make_request, kernel, arrays, modes)


def arguments(
    a: Any,
    b: Any,
    *,
    is_linear: bool,
    bias: Any,
    activation: Any,
    precision: Any,
    alpha: Any = 1.0,
    beta: Any = 0.0,
    c: Any = None,
    out: Any = None,
    out_dtype: Any = None,
) -> tuple[Callable[..., Request], tuple[Any, ...], tuple[Any, ...]]:
    """From the arguments of `gemm` or `linear` to those of `solve`: what makes the request, its arrays and modes."""
    check_activation(activation)
    check_precision(precision)
    if not (out is None or isinstance(out, Tensor)):
        raise TypeError(f"with a quantized operand, out must be a tensor; got {type(out).__name__}")
    if is_linear and isinstance(bias, Tensor) and bias.dim() > 1:
        bias, beta, c = None, 1.0, bias
    alpha, beta, c = check_scalars(alpha, beta, c)
    dtype = to_dtype(out_dtype) if out_dtype is not None else None if out is None else out.dtype
    if not isinstance(b, Packed):
        raise TypeError(f"the input is {type(a).__name__} and the weight is not: quantize the weight too, or neither")
    if not isinstance(a, Tensor | Packed) or not all(x is None or isinstance(x, Tensor) for x in (bias, c)):
        raise TypeError(f"the operands of a {type(b).__name__} must be tensors")
    a = autocast([a])[0] if isinstance(a, Tensor) else a
    make_request, arrays, modes = b._product(a, bias, c, dtype, transposes=is_linear)
    return make_request, arrays, (*modes, alpha, beta, activation)


def checked(a: Tensor, weight: Sequence[int], bias: Any, c: Any, b: Tensor) -> tuple[Tensor, Any]:
    """`a` and `c`, with their rows evenly spaced so that a kernel sees matrices. `weight` is (N, K), held in `b`."""
    check_devices({"the input": a, "the weight": b, "bias": bias, "c": c})
    if a.dim() == 0 or a.shape[-1] != weight[1]:
        raise ValueError(f"a weight of {weight[0]} rows along K = {weight[1]} cannot take shape {tuple(a.shape)}")
    check_addends(bias, c, shape := (*a.shape[:-1], weight[0]), weight[0])
    if a.dim() <= 2:
        return a, c
    why = "to space its rows evenly"
    return contiguous(a, why), c if c is None or c.dim() < 2 else derive(c, lambda x: x.expand(shape).contiguous(), why)


def in_pytorch(
    a: Tensor, weight: Tensor, bias: Any, c: Any, tripwire: Any, alpha: float, beta: float, activation: str | None
) -> Tensor:
    """From dense operands, which are at least as wide as float32, and in their dtype."""
    with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False):
        result = alpha * (a @ weight.T)
    for addend, scale in ((c, beta), (bias, 1.0), (tripwire, 1.0)):
        if addend is not None:
            result = result + scale * addend.to(result.dtype)
    return activate_in_pytorch(result, activation)


def input_gradient(saved: Saved, name: str, grad: Tensor, weight: Tensor) -> Tensor:
    """Of the input `name`, by the dense GEMM. `weight` is dense, and in that input's dtype."""
    dtype = saved.dtypes[name]
    return gradient_product(as_operand(grad, dtype), weight, saved.alpha, dtype)


def other_gradients(saved: Saved, grad: Tensor) -> Results:
    """Returns the gradients of `bias`, `c` and `tripwire`."""
    tripwire = grad.new_zeros((), dtype=saved.dtypes["tripwire"]) if "tripwire" in saved.needs else None
    return *addend_gradients(saved, grad), tripwire
