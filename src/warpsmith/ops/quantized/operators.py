"""`quantize`, `dequantize` and the product by a quantized weight."""

import math
from typing import Any

import torch
from torch import Tensor

from warpsmith.ops.choosing import prefer_hopper
from warpsmith.ops.compressed import call as packed_call
from warpsmith.ops.quantized.formats import LEAST_SCALE, NAMES, largest_sizes, limits, scale_shape, spread
from warpsmith.runtime import registry
from warpsmith.runtime.autograd import Saved
from warpsmith.runtime.device import Device
from warpsmith.runtime.library import op
from warpsmith.runtime.op import FLOATS, Preference, Request, Results
from warpsmith.runtime.preparation import derive
from warpsmith.runtime.problem import Problem

_FEW_ROWS = 16  # one tile of the portable kernel, which reads the weight once
LONGEST_EXACT = 2**17 - 128  # a K at which no sum of int8 products can overflow int32, in whole steps


def needs_float(dtype: torch.dtype) -> str | None:
    return None if dtype in FLOATS else f"the kernels convert float32, float16 and bfloat16, not {dtype}"


def product_request(
    a: Tensor,
    b: Tensor,
    bias: Any,
    c: Any,
    tripwire: Any,
    a_scale: Any,
    b_scale: Any,
    source: Any,
    dtype: torch.dtype,
    alpha: float,
    beta: float,
    activation: str | None,
) -> Request:
    """`a` has no scale unless it is quantized. `b` is N x K."""
    a, c = packed_call.checked(a, b.shape, bias, c, b)
    if a_scale is None and (not a.is_floating_point() or a.itemsize == 1):
        raise TypeError(
            f"a quantized weight takes floats of 16 bits or more, or a Quantized; got a tensor of {a.dtype}"
        )
    if a_scale is not None and a.is_floating_point() != b.is_floating_point():
        raise TypeError(
            f"two quantized operands must both be int8 or both fp8, got {NAMES[a.dtype]} and {NAMES[b.dtype]}"
        )
    if dtype == torch.int32:
        _check_exact(a, (a_scale, b_scale), bias is None and c is None and alpha == 1 and not activation)
        tripwire = a_scale = b_scale = source = None
    elif not dtype.is_floating_point:
        raise TypeError(f"out_dtype must be a floating-point dtype, or int32 for int8 by int8; got {dtype}")
    if a_scale is not None and a_scale.dim() > 2:  # its rows become those of one matrix
        shape = a.shape
        by_row = "to give its scales a row for each of its own"
        a_scale = derive(a_scale, lambda x: spread(x, shape, (-2,)).expand(*shape[:-1], -1).contiguous(), by_row)
    return gemm_quantized.request(a, b, bias, c, tripwire, a_scale, b_scale, source, alpha, beta, activation, dtype)


def _check_exact(a: Tensor, scales: tuple[Any, Any], is_plain: bool) -> None:
    if a.dtype != torch.int8 or not is_plain or any(x.dim() and x.shape[-1] > 1 for x in scales):
        raise ValueError(
            "out_dtype=torch.int32 gives the bare sums of int8 by int8: it takes no float input, alpha, "
            "bias, c or activation, and no scales that change along K"
        )
    if a.shape[-1] > LONGEST_EXACT:
        raise ValueError(
            f"K is {a.shape[-1]}, and sums of more than {LONGEST_EXACT} could overflow int32: ask for floats"
        )


def values_of(data: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return data.to(dtype) if scale is None else data.to(dtype) * spread(scale, data.shape)


def _product_refusal(request: Request) -> str | None:
    a, _, bias, c = list(request.tensors.values())[:4]
    if a.itemsize > 2:
        return f"the kernels multiply a quantized weight by float16, bfloat16 or a Quantized, not {a.dtype}"
    if any(x is not None and x.dtype not in FLOATS for x in (bias, c, request.tensors["source"])):
        return "the kernels add only float32, float16 and bfloat16"
    if (dtype := request.modes["dtype"]) not in (*FLOATS, torch.int32):
        return f"the kernels give float32, float16 and bfloat16, not {dtype}"
    return None


def _allocate_quantized(x: Tensor, given: Tensor | None, target: torch.dtype, granularity: str) -> Results:
    scale = x.new_empty(scale_shape(x.shape, granularity), dtype=torch.float32) if given is None else None
    return x.new_empty(x.shape, dtype=target), scale


@op(
    kernels={"portable": ".convert:Quantize"},
    allocate=_allocate_quantized,
    outputs=("data", "scale"),
    refusal=lambda request: needs_float(request.first.dtype),
)
def quantize(x: Tensor, given: Tensor | None, target: torch.dtype, granularity: str) -> Results:
    x, (least, most) = x.float(), limits(target)
    scale = given
    if scale is None:
        largest = largest_sizes(x, granularity)
        scale = largest / largest.new_full((), most)  # a GPU would multiply by a Python number's reciprocal
        scale = torch.where(largest.isfinite(), scale.clamp(min=LEAST_SCALE), torch.nan)
    scaled = (x / spread(scale, x.shape)).clamp(least, most)
    data = (scaled.round().nan_to_num(0) if target == torch.int8 else scaled).to(target).contiguous()
    return data, scale if given is None else None


@op(
    kernels={"portable": ".convert:Dequantize"},
    allocate=lambda data, dtype, **_: data.new_empty(data.shape, dtype=dtype),
    refusal=lambda request: needs_float(request.modes["dtype"]),
)
def dequantize(data: Tensor, scale: Tensor, source: Tensor | None, dtype: torch.dtype) -> Tensor:
    values = data.to(torch.promote_types(dtype, torch.float32)) * spread(scale, data.shape)
    return (values if source is None else values + source).to(dtype).contiguous()


@dequantize.backward
def _(saved: Saved, grad: Tensor) -> Results:
    return None, None, grad.to(saved.dtypes["source"])


def _choose(problem: Problem, device: Device) -> Preference | None:
    has_many_rows = math.prod(problem.a.shape[:-1]) > _FEW_ROWS
    if (
        device.arch < 80
        and has_many_rows
        and not registry.find_kernel(problem.op.name, "widened").refusal(problem, device)
    ):
        return "widened", f"so many rows repay writing the weight out for the tensor cores of {device.name}"
    return prefer_hopper(problem, device)


@op(
    kernels={"portable": ".portable:Portable", "widened": ".widened:Widened", "hopper": ".hopper:Hopper"},
    peers={"torch": ".peers:Torch", "cublas": ".peers:Cublas"},
    choose=_choose,
    allocate=lambda a, b, dtype, **_: a.new_empty((*a.shape[:-1], b.shape[0]), dtype=dtype),
    refusal=_product_refusal,
    saves=("b", "b_scale"),
    flops=lambda a, b, **_: 2 * a.numel() * b.shape[0],
)
def gemm_quantized(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    tripwire: Tensor | None,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    source: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | None,
    dtype: torch.dtype,
) -> Tensor:
    working = torch.float64 if a.dtype in (torch.int8, torch.float64) else torch.float32  # integers sum exactly in it
    values = values_of(a, a_scale, working)
    values = values if source is None else values + source
    weight = values_of(b, b_scale, working)
    return packed_call.in_pytorch(values, weight, bias, c, tripwire, alpha, beta, activation).to(dtype)


@gemm_quantized.backward
def _(saved: Saved, grad: Tensor) -> Results:
    """The input's gradient is that of its product with the dequantized weight."""
    found = dict.fromkeys(("a", "source"))
    for name in found.keys() & saved.needs:
        weight = dequantize(saved.b, saved.b_scale, None, saved.dtypes[name])
        found[name] = packed_call.input_gradient(saved, name, grad, weight)
    return found["a"], None, *packed_call.other_gradients(saved, grad), None, None, found["source"]
