"""`gemm` and `linear`."""

from collections.abc import Hashable
from typing import Any, Literal

import torch

from warpsmith.ops.common.request import check_devices, check_real
from warpsmith.ops.gemm import library, packed_call
from warpsmith.ops.gemm.eager import plans
from warpsmith.ops.gemm.packed import Finish, Packed
from warpsmith.ops.gemm.packed_call import Operands
from warpsmith.ops.gemm.request import (
    FP8,
    OPERANDS,
    Request,
    check_out,
    check_out_fits,
    in_pytorch,
    unsupported,
    validate,
    validate_modes,
)
from warpsmith.runtime import interop
from warpsmith.runtime.dispatch import announce_fallback, autocast, mode
from warpsmith.runtime.plan_cache import call_key

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
Precision = Literal["ieee", "tf32", "split"]


def gemm(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: Activation | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: Precision | None = None,
    kernel: str | None = None,
) -> Any:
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
    key = None
    if out is None and kernel is None and type(alpha) is float and type(beta) is float:
        key = call_key((a, b, bias, c), ("gemm", activation, out_dtype, precision, beta == 0))
    if key is not None and (prepared := plans.get(key)) is not None:
        runner, shape, strides, dtype = prepared
        result = a.new_empty_strided(shape, strides) if dtype is None else prepared.allocate(a)
        runner((a, b, bias, c, result, None, alpha, beta))
        return result
    if isinstance(a, Packed) or isinstance(b, Packed):
        operands = packed_gemm(a, b, bias, activation, alpha, beta, c, out, out_dtype, precision)
        return _into(out, packed_call.multiply(*operands, kernel))
    request = make_request(a, b, bias, c, out, alpha, beta, activation, out_dtype, precision, kernel)
    result = _solve(request, key)
    if isinstance(a, torch.Tensor) and out is None:
        return result
    return interop.answer_like(result, [a, b, bias, c], out)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: Activation | None = None,
    precision: Precision | None = None,
    kernel: str | None = None,
) -> Any:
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
    key = call_key((x, weight, bias), ("linear", activation, precision)) if kernel is None else None
    if key is not None and (prepared := plans.get(key)) is not None:
        result = prepared.allocate(x)
        prepared.runner((x, weight, bias, None, result, None, 1.0, 0.0))  # it reads only their addresses
        return result
    if isinstance(x, Packed) or isinstance(weight, Packed):
        return packed_call.multiply(*packed_linear(x, weight, bias, activation, precision), kernel)
    request = linear_request(x, weight, bias, activation, precision, kernel)
    result = _solve(request, key if request.c is None else None)
    return result if isinstance(x, torch.Tensor) else interop.answer_like(result, [x, weight, bias], None)


def make_request(
    a: Any,
    b: Any,
    bias: Any,
    c: Any,
    out: Any,
    alpha: Any,
    beta: Any,
    activation: str | None,
    out_dtype: Any,
    precision: str | None,
    kernel: str | None,
) -> Request:
    """Makes tensors of the arrays and floats of the scalars, and applies autocast."""
    validate_modes(activation, precision, kernel)
    alpha, beta, c = _scalars(alpha, beta, c)
    operands = interop.to_tensors(OPERANDS, (a, b, bias, c, out))
    if out is None:  # as in PyTorch, autocast leaves a call with `out` alone
        operands = autocast(operands)
    if out_dtype is not None:
        out_dtype = interop.to_dtype(out_dtype)
    request = Request._make((*operands, alpha, beta, activation, out_dtype, precision, kernel))
    if out is not None:
        validate(request)
        check_out(request)
    return request


def linear_request(
    x: Any, weight: Any, bias: Any, activation: str | None, precision: str | None, kernel: str | None
) -> Request:
    validate_modes(activation, precision, kernel)
    x, weight, bias = autocast(interop.to_tensors(("x", "weight", "bias"), (x, weight, bias)))
    if not x.is_nested and (weight.dim() not in (1, 2) or x.dim() == 0 or x.shape[-1] != weight.shape[-1]):
        shapes = f"{tuple(x.shape)} and {tuple(weight.shape)}"
        raise ValueError(f"x of shape (..., K) needs a weight of shape (N, K), got {shapes}")
    if x.dtype != weight.dtype:
        raise TypeError(f"x and weight must have one dtype, got {x.dtype} and {weight.dtype}")
    for name, operand in (("weight", weight), ("bias", bias)):
        if operand is not None and operand.device != x.device:
            raise ValueError(f"{name} is on {operand.device}, but x is on {x.device}")
    if bias is not None and bias.dim() > 1:
        return Request(x, weight.t(), None, bias, None, 1.0, 1.0, activation, None, precision, kernel)
    return Request(x, weight.t(), bias, None, None, 1.0, 0.0, activation, None, precision, kernel)


def packed_gemm(
    a: Any, b: Any, bias: Any, activation: Any, alpha: Any, beta: Any, c: Any, out: Any, out_dtype: Any, precision: Any
) -> Operands:
    validate_modes(activation, precision, None)
    if not (out is None or isinstance(out, torch.Tensor)):
        raise TypeError(f"with a quantized factor, out must be a tensor; got {type(out).__name__}")
    alpha, beta, c = _scalars(alpha, beta, c)
    dtype = interop.to_dtype(out_dtype) if out_dtype is not None else None if out is None else out.dtype
    return Operands(a, b, bias, c, Finish(alpha, beta, activation, dtype), transposes=False)


def packed_linear(x: Any, weight: Any, bias: Any, activation: Any, precision: Any) -> Operands:
    validate_modes(activation, precision, None)
    if isinstance(bias, torch.Tensor) and bias.dim() > 1:
        return Operands(x, weight, None, bias, Finish(1.0, 1.0, activation, None), transposes=True)
    return Operands(x, weight, bias, None, Finish(1.0, 0.0, activation, None), transposes=True)


def runs_on_cpu_op(request: Request) -> bool:
    return bool(request.a.is_cpu) and request.kernel is None and not mode.emulating


def _solve(request: Request, shortcut: Hashable) -> torch.Tensor:
    if request.a.dtype == FP8 and request.kernel is None:
        raise NotImplementedError(
            "fp8 factors need their scales: make them by warpsmith.quantize, or wrap them in warpsmith.Quantized"
        )
    if not runs_on_cpu_op(request):
        if (reason := unsupported(request)) is None:
            return library.call(request, shortcut)
        announce_fallback("gemm", reason, forbidden=mode.strict or request.kernel is not None)
    if not request.a.is_nested:  # which has no shape to check
        validate(request)
    return in_pytorch(request)


def _scalars(alpha: Any, beta: Any, c: Any) -> tuple[float, float, Any]:
    """As floats, and `c` if it is read."""
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = check_real("alpha", alpha), check_real("beta", beta)
    if beta != 0 and c is None:
        raise ValueError(f"beta is {beta}, but there is no c for it to scale")
    return alpha, beta, None if beta == 0 else c


def _into(out: torch.Tensor | None, result: torch.Tensor) -> torch.Tensor:
    if out is None:
        return result
    check_out_fits(out, tuple(result.shape), result.dtype)
    check_devices({"the result": result, "out": out})
    return out.copy_(result)
