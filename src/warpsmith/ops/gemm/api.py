"""`gemm` and `linear`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.ops.arguments import check_devices, check_real
from warpsmith.ops.compressed.call import multiply
from warpsmith.ops.compressed.operand import Packed
from warpsmith.ops.elementwise.activations import ACTIVATIONS, ActivationName, activate_in_pytorch, check_activation
from warpsmith.ops.gemm import operators
from warpsmith.ops.gemm.checks import (
    Precision,
    check_addends,
    check_out_fits,
    check_out_is_free,
    check_precision,
    check_scalars,
)
from warpsmith.ops.gemm.problem import FP8
from warpsmith.runtime import interop
from warpsmith.runtime.call import allow_fallback, solve
from warpsmith.runtime.dispatch import operand_refusal
from warpsmith.runtime.interop import Array, DType
from warpsmith.runtime.op import Request
from warpsmith.runtime.preparation import autocast, derive
from warpsmith.runtime.torch_state import PLAIN_TYPES, is_unknown_subclass, needs_gradient


def gemm(
    a: Array | Packed,
    b: Array | Packed,
    *,
    bias: Array | None = None,
    activation: ActivationName | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: Array | None = None,
    out: Array | None = None,
    out_dtype: DType | None = None,
    precision: Precision | None = None,
    kernel: str | None = None,
) -> Array:
    """Computes `activation(alpha * a @ b + beta * c + bias)`, summing in float32 and rounding once.

    Arrays may be tensors, NumPy arrays or DLPack arrays, and the result is of the same kind.

    Args:
        a: Shape (..., M, K) or (K,), in float16, bfloat16 or float32, with any strides. It may be a
            `Quantized` if `b` is.
        b: Shape (..., K, N) or (K,), in the dtype of `a`; or the `.T` of a `Quantized` weight. Batches broadcast as
            in `torch.matmul`.
        bias: Shape (N,).
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        alpha: Scales the product.
        beta: Scales `c`. When it is 0, `c` is not read.
        c: Broadcasts to the result's shape.
        out: Receives the result, if no operand needs a gradient. It may be `c`, and may overlap no other operand.
        out_dtype: The result's dtype. By default that of `out`, or else of `a`: of a `Quantized`, its
            `source_dtype`.
        precision: For float32, "ieee", "split" or "tf32". By default, PyTorch's setting for matrix products.
        kernel: A kernel's name, such as "portable", or a name and settings: "hopper:tile_m=128".

    Returns:
        `out` if it is given, or else a new array of shape (..., M, N). A vector operand leaves out its M or N.
    """
    if isinstance(a, Packed) or isinstance(b, Packed):
        options = {"bias": bias, "alpha": alpha, "beta": beta, "c": c, "out": out, "out_dtype": out_dtype}
        product = multiply(a, b, is_linear=False, activation=activation, precision=precision, kernel=kernel, **options)
        return _into(out, product)
    if out is None and type(beta) is float and (beta == 0 if c is None else beta != 0):
        return solve(_product_request, kernel, (a, b, bias, c), (activation, out_dtype, precision), (alpha, beta))
    request = gemm_request(a, b, bias, activation, alpha, beta, c, out, out_dtype, precision)
    return interop.answer_like(solve(lambda: request, kernel, ()), [a, b, bias, c], out)


def linear(
    x: Array | Packed,
    weight: Array | Packed,
    bias: Array | None = None,
    *,
    activation: ActivationName | None = None,
    precision: Precision | None = None,
    kernel: str | None = None,
) -> Array:
    """Computes `activation(x @ weight.T + bias)`: `torch.nn.functional.linear` with a fused activation.

    Args:
        x: Shape (..., K). It may be a `Quantized` if the weight is.
        weight: Shape (N, K) or (K,); or a `Quantized` or `Sparse` matrix.
        bias: Shape (N,), or any that broadcasts to the result's.
        activation: As for `gemm`.
        precision: As for `gemm`.
        kernel: As for `gemm`.

    Returns:
        Shape (..., N), or (...) if the weight is a vector. It has the dtype of `x`, or its `source_dtype`.
    """
    if type(x) not in PLAIN_TYPES or type(weight) not in PLAIN_TYPES:
        if isinstance(x, Packed) or isinstance(weight, Packed):
            return multiply(
                x, weight, is_linear=True, bias=bias, activation=activation, precision=precision, kernel=kernel
            )
        if is_unknown_subclass(x) or is_unknown_subclass(weight):
            return _linear_of_subclass(x, weight, bias, activation, kernel)
    return solve(_linear_request, kernel, (x, weight, bias, None), (activation, precision))


def gemm_request(
    a: Any, b: Any, bias: Any, activation: Any, alpha: Any, beta: Any, c: Any, out: Any, out_dtype: Any, precision: Any
) -> Request:
    alpha, beta, c = check_scalars(alpha, beta, c)
    return _product_request(a, b, bias, c, activation, out_dtype, precision, alpha, beta, out)


def linear_request(x: Any, weight: Any, bias: Any, activation: Any, precision: Any) -> Request:
    x, weight, bias = autocast(interop.to_tensors(("x", "weight", "bias"), (x, weight, bias)))
    if not x.is_nested and (weight.dim() not in (1, 2) or x.dim() == 0 or x.shape[-1] != weight.shape[-1]):
        shapes = f"{tuple(x.shape)} and {tuple(weight.shape)}"
        raise ValueError(f"x of shape (..., K) needs a weight of shape (N, K), got {shapes}")
    if x.dtype != weight.dtype:
        raise TypeError(f"x and weight must have one dtype, got {x.dtype} and {weight.dtype}")
    check_devices({"x": x, "weight": weight, "bias": bias})
    bias, c = (None, bias) if bias is not None and bias.dim() > 1 else (bias, None)
    operands = {"a": x, "b": derive(weight, Tensor.t), "bias": bias, "c": c}
    return _checked_request(operands, 1.0, float(c is not None), activation, x.dtype, precision)


def _linear_request(x: Any, weight: Any, bias: Any, _c: None, activation: Any, precision: Any) -> Request:
    """With an array in the place of each of the op's tensors, as a shortcut needs."""
    return linear_request(x, weight, bias, activation, precision)


def _product_request(
    a: Any,
    b: Any,
    bias: Any,
    c: Any,
    activation: Any,
    out_dtype: Any,
    precision: Any,
    alpha: Any,
    beta: float,
    out: Any = None,
) -> Request:
    """`c` is None if `beta` is 0."""
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is a read-only array")
    *tensors, out = interop.to_tensors(("a", "b", "bias", "c", "out"), (a, b, bias, c, out))
    a, b, bias, c = autocast(tensors) if out is None else tensors  # as in PyTorch, autocast leaves `out=` alone
    operands = {"a": a, "b": b, "bias": bias, "c": c}
    check_devices(operands | {"out": out})
    if a.dtype != b.dtype:
        raise TypeError(f"a and b must have one dtype, got {a.dtype} and {b.dtype}")
    dtype = (a if out is None else out).dtype if out_dtype is None else interop.to_dtype(out_dtype)
    request = _checked_request(operands, check_real("alpha", alpha), beta, activation, dtype, precision)
    if out is not None:
        check_out_fits(out, operators.product_shape(a.shape, b.shape), dtype)
        check_out_is_free(out, operands)
    return request.into(out)


def _checked_request(
    operands: dict[str, Any], alpha: float, beta: float, activation: Any, dtype: torch.dtype, precision: Any
) -> Request:
    check_activation(activation)
    check_precision(precision)
    a, b, bias, c = operands.values()
    if not a.is_nested:  # which has no shape to check
        check_addends(bias, c, operators.product_shape(a.shape, b.shape), b.shape[-1] if b.dim() > 1 else 1)
    trains = needs_gradient((a, b, bias, c))
    if trains and a.dtype == FP8:
        raise NotImplementedError("no gemm kernel takes this call: fp8 operands have no backward pass")
    saves = trains and activation is not None and not ACTIVATIONS[activation].reads_output
    return operators.gemm.request(a, b, bias, c, alpha, beta, activation, dtype, precision, saves)


def _linear_of_subclass(x: Any, weight: Any, bias: Any, activation: Any, kernel: str | None) -> Any:
    """Such a class may define `functional.linear` and nothing else, not even the weight's transpose."""
    check_activation(activation)
    tensors = interop.to_tensors(("x", "weight", "bias"), (x, weight, bias))
    allow_fallback("gemm", tensors, kernel, str(operand_refusal(tensors)))
    return activate_in_pytorch(functional.linear(*tensors), activation)


def _into(out: Any, result: Tensor) -> Any:
    if out is None:
        return result
    check_out_fits(out, tuple(result.shape), result.dtype)
    check_devices({"the result": result, "out": out})
    return out.copy_(result)
