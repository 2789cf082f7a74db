"""`quantize`, `dequantize` and the product by a quantized weight, as PyTorch operators."""

from typing import Any

import torch

from warpsmith.ops.common.library import define, gradients
from warpsmith.ops.common.recording import Kept
from warpsmith.ops.common.request import FLOATS, Request, Results
from warpsmith.ops.common.solve import prefer_hopper
from warpsmith.ops.gemm import packed_call
from warpsmith.ops.gemm.packed import Finish
from warpsmith.ops.quantized.formats import LEAST_SCALE, NAMES, largest_sizes, limits, scale_shape, spread

Tensor = torch.Tensor

LONGEST_EXACT = 2**17 - 128  # a K at which no sum of int8 products can overflow int32, in whole steps


def _quantize(x: Tensor, given: Tensor | None, target: torch.dtype, granularity: str) -> tuple[Tensor, Any]:
    x, (least, most) = x.float(), limits(target)
    if (scale := given) is None:
        largest = largest_sizes(x, granularity)
        scale = largest / largest.new_full((), most)  # a GPU would multiply by a Python number's reciprocal
        scale = torch.where(largest.isfinite(), scale.clamp(min=LEAST_SCALE), torch.nan)
    scaled = (x / spread(scale, x.shape)).clamp(least, most)
    data = (scaled.round().nan_to_num(0) if target == torch.int8 else scaled).to(target).contiguous()
    return data, scale if given is None else None


def _allocate(request: Request, place: torch.device) -> Results:
    x, given = request.tensors.values()
    data = torch.empty(x.shape, dtype=request.modes["target"], device=place)
    shape = scale_shape(x.shape, request.modes["granularity"])
    return data, torch.empty(shape, dtype=torch.float32, device=place) if given is None else None


def _dequantize(data: Tensor, scale: Tensor, source: Tensor | None, dtype: torch.dtype) -> Tensor:
    values = data.to(torch.promote_types(dtype, torch.float32)) * spread(scale, data.shape)
    return (values if source is None else values + source).to(dtype).contiguous()


def _needs_float(dtype: torch.dtype) -> str | None:
    return None if dtype in FLOATS else f"the kernels convert float32, float16 and bfloat16, not {dtype}"


def product_request(
    a: Tensor, b: Tensor, bias: Any, c: Any, tripwire: Any, a_scale: Any, b_scale: Any, source: Any, *modes: Any
) -> Request:
    """`a` has no scale unless it is quantized. `b` is N x K. The modes are those of a Finish."""
    finish = Finish(*modes)
    a, c = packed_call.checked(a, b.shape, bias, c, b)
    if a_scale is None and (not a.is_floating_point() or a.itemsize == 1):
        raise TypeError(
            f"a quantized weight takes floats of 16 bits or more, or a Quantized; got a tensor of {a.dtype}"
        )
    if a_scale is not None and a.is_floating_point() != b.is_floating_point():
        raise TypeError(
            f"two quantized factors must both be int8 or both fp8, got {NAMES[a.dtype]} and {NAMES[b.dtype]}"
        )
    if finish.dtype == torch.int32:
        _check_exact(a, (a_scale, b_scale), bias is None and c is None and finish.alpha == 1 and not finish.activation)
        tripwire = a_scale = b_scale = source = None
    elif not (finish.dtype and finish.dtype.is_floating_point):
        raise TypeError(f"out_dtype must be a floating-point dtype, or int32 for int8 by int8; got {finish.dtype}")
    if a_scale is not None and a_scale.dim() > 2:  # its rows become those of one matrix
        a_scale = spread(a_scale, a.shape, (-2,)).expand(*a.shape[:-1], -1).contiguous()
    return GEMM_QUANTIZED.request(a, b, bias, c, tripwire, a_scale, b_scale, source, *modes)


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


def _product(
    a: Tensor, b: Tensor, bias: Any, c: Any, tripwire: Any, a_scale: Any, b_scale: Any, source: Any, **modes: Any
) -> Tensor:
    working = torch.float64 if a.dtype in (torch.int8, torch.float64) else torch.float32  # integers sum exactly in it
    values = values_of(a, a_scale, working)
    values = values if source is None else values + source
    return packed_call.in_pytorch(values, values_of(b, b_scale, working), bias, c, tripwire, Finish(**modes))


def _product_fault(request: Request) -> str | None:
    a, _, bias, c = list(request.tensors.values())[:4]
    if a.itemsize > 2:
        return f"the kernels multiply a quantized weight by float16, bfloat16 or a Quantized, not {a.dtype}"
    if any(x is not None and x.dtype not in FLOATS for x in (bias, c, request.tensors["source"])):
        return "the kernels add only float32, float16 and bfloat16"
    if (dtype := request.modes["dtype"]) not in (*FLOATS, torch.int32):
        return f"the kernels give float32, float16 and bfloat16, not {dtype}"
    return None


def _product_backward(kept: Kept, grad: Tensor) -> Results:
    """The input's gradient is that of its product with the dequantized weight."""
    found = dict.fromkeys(("a", "source"))
    for name in found.keys() & kept.shapes:
        weight = gradients(DEQUANTIZE, kept.b, kept.b_scale, None, kept.dtypes[name])
        found[name] = packed_call.input_gradient(kept, name, grad, weight)
    return found["a"], None, *packed_call.other_gradients(kept, grad), None, None, found["source"]


QUANTIZE = define(
    "quantize",
    _quantize,
    _allocate,
    "Tensor x, Tensor? given, ScalarType target, str granularity",
    outputs=("data", "scale"),
    fault=lambda request: _needs_float(request.first.dtype),
)
DEQUANTIZE = define(
    "dequantize",
    _dequantize,
    lambda request, place: (torch.empty(request.first.shape, dtype=request.modes["dtype"], device=place),),
    "Tensor data, Tensor scale, Tensor? source, ScalarType dtype",
    fault=lambda request: _needs_float(request.modes["dtype"]),
    backward=lambda kept, grad: (None, None, grad.to(kept.dtypes["source"])),
)
GEMM_QUANTIZED = define(
    "gemm_quantized",
    _product,
    lambda request, place: packed_call.allocate(request, place, request.tensors["b"].shape[0]),
    f"{packed_call.FIRST}, Tensor? a_scale, Tensor? b_scale, Tensor? source, {packed_call.FINISH}",
    fault=_product_fault,
    keeps=("b", "b_scale"),
    backward=_product_backward,
    prefer=prefer_hopper,
)
