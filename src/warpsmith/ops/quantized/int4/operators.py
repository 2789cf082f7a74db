"""`quantize_int4`, `dequantize_int4`, and the product by a 4-bit weight."""

from typing import Any

import torch
from torch import Tensor

from warpsmith.ops.compressed import call as packed_call
from warpsmith.ops.quantized.int4.choose import choose
from warpsmith.ops.quantized.int4.fitting import fit
from warpsmith.ops.quantized.int4.packing import STRIP, check_data, in_groups, pack, packed_shape, values_of
from warpsmith.ops.quantized.operators import needs_float
from warpsmith.runtime.autograd import Saved
from warpsmith.runtime.library import op
from warpsmith.runtime.op import FLOATS, Request, Results

_AT_ONCE = 2**20  # elements that PyTorch quantizes together, so that its temporaries stay in the cache


def product_request(a: Tensor, b: Tensor, bias: Any, c: Any, tripwire: Any, *modes: Any) -> Request:
    """`b` is the packed data. The modes are the result's dtype, N, K, alpha, beta and the activation."""
    dtype, n, k, *epilogue = modes
    a, c = packed_call.checked(a, (n, k), bias, c, b)
    check_data(b, n, k)
    if not a.is_floating_point() or a.itemsize == 1:
        raise TypeError(f"an int4 weight takes floats of 16 bits or more, got a tensor of {a.dtype}")
    if not dtype.is_floating_point:
        raise TypeError(f"out_dtype must be a floating-point dtype, got {dtype}")
    return gemm_int4.request(a, b, bias, c, tripwire, *epilogue, dtype, n, k)


def dequantize_request(data: Tensor, source: Tensor | None, dtype: torch.dtype, n: int, k: int) -> Request:
    check_data(data, n, k)
    return dequantize_int4.request(data, source, dtype, n, k)


def _product_refusal(request: Request) -> str | None:
    a, _, bias, c, _ = request.tensors.values()
    if a.itemsize > 2:
        return f"the kernels multiply an int4 weight by float16 or bfloat16, not {a.dtype}"
    if any(x is not None and x.dtype not in FLOATS for x in (bias, c)):
        return "the kernels add only float32, float16 and bfloat16"
    return needs_float(request.modes["dtype"])


@op(
    kernels={"portable": ".convert:Quantize"},
    allocate=lambda x: x.new_empty(packed_shape(*x.shape), dtype=torch.uint8),
    outputs=("data",),
    refusal=lambda request: needs_float(request.first.dtype),
)
def quantize_int4(x: Tensor) -> Tensor:
    if x.numel() == 0 or x.is_meta:
        return x.new_empty(packed_shape(*x.shape), dtype=torch.uint8)
    rows = max(1, _AT_ONCE // (STRIP * x.shape[1])) * STRIP
    return torch.cat([pack(fit(in_groups(part))) for part in x.split(rows)], 1)


@op(
    kernels={"portable": ".convert:Dequantize"},
    allocate=lambda data, dtype, n, k, **_: data.new_empty((n, k), dtype=dtype),
    refusal=lambda request: needs_float(request.modes["dtype"]),
)
def dequantize_int4(data: Tensor, source: Tensor | None, dtype: torch.dtype, n: int, k: int) -> Tensor:
    values = values_of(data, n, k, dtype)
    return values if source is None else (values + source).to(dtype)


@dequantize_int4.backward
def _(saved: Saved, grad: Tensor) -> Results:
    return None, grad.to(saved.dtypes["source"])


@op(
    kernels={"portable": ".layout:Portable", "hopper": ".layout:Hopper", "dequantized": ".layout:Dequantized"},
    peers={"cublas": ".peers:Cublas"},
    choose=choose,
    allocate=lambda a, n, dtype, **_: a.new_empty((*a.shape[:-1], n), dtype=dtype),
    refusal=_product_refusal,
    saves=("b",),
    flops=lambda a, n, **_: 2 * a.numel() * n,
)
def gemm_int4(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    tripwire: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | None,
    dtype: torch.dtype,
    n: int,
    k: int,
) -> Tensor:
    working = torch.promote_types(a.dtype, torch.float32)
    weight = values_of(b, n, k, a.dtype).to(working)
    return packed_call.in_pytorch(a.to(working), weight, bias, c, tripwire, alpha, beta, activation).to(dtype)


@gemm_int4.backward
def _(saved: Saved, grad: Tensor) -> Results:
    """The input's gradient is that of its product with the dequantized weight."""
    found = None
    if "a" in saved.needs:
        weight = dequantize_int4(saved.b, None, saved.dtypes["a"], saved.n, saved.k)
        found = packed_call.input_gradient(saved, "a", grad, weight)
    return found, None, *packed_call.other_gradients(saved, grad)
