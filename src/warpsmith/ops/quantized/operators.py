"""`quantize` and `dequantize`, as PyTorch operators."""

from typing import Any

import torch

from warpsmith.ops.common.library import define
from warpsmith.ops.common.request import FLOATS, Request, Results
from warpsmith.ops.quantized.formats import LEAST_SCALE, largest_sizes, limits, scale_shape, spread

Tensor = torch.Tensor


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
