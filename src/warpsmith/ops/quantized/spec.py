"""The specs of `quantize`, of `dequantize`, and of the product of quantized operands."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch

from warpsmith.ops._spec.base import MatrixCase, matrix_spec, public, transposed_input
from warpsmith.ops._spec.bounds import FLOAT32, exact, rounded
from warpsmith.ops.compressed.spec import packed_spec
from warpsmith.ops.gemm.api import linear
from warpsmith.ops.gemm.reference import Rounding
from warpsmith.ops.gemm.spec import GEMM
from warpsmith.ops.quantized import api, operators
from warpsmith.ops.quantized.formats import FORMATS, GRANULARITIES, LEAST_SCALE, largest_sizes, limits, spread
from warpsmith.ops.quantized.operators import values_of
from warpsmith.ops.quantized.tensor import Int4, Quantized
from warpsmith.runtime.device import Device
from warpsmith.runtime.op import Request
from warpsmith.runtime.spec import Call, Normal, Reference, Stresses, Suite


def quantized_by_pytorch(x: torch.Tensor, name: str, granularity: str) -> Quantized:
    """For making inputs, so that a check of one kernel does not rest on another."""
    data, scale = operators.quantize.in_pytorch(x, None, FORMATS[name], granularity)
    return Quantized(data, scale, granularity, x.dtype)


def uneven(x: torch.Tensor) -> torch.Tensor:
    """With sizes that differ from row to row and from step to step, so that a kernel must read the right scale."""
    rows, cols = (torch.arange(size, device=x.device) for size in x.shape)
    return x * (1 + (rows[:, None] + 3 * (rows[:, None] // 128) + cols // 128) % 5 / 4).to(x.dtype)


@dataclass(frozen=True)
class QuantizeCase(MatrixCase):
    format: str = field(default="int8", metadata={"choices": tuple(FORMATS)})
    granularity: str = field(default="row", metadata={"choices": tuple(GRANULARITIES)})

    def __str__(self) -> str:
        return f"{super().__str__()}, {self.format} by {self.granularity}"


def _of_16384_tokens(formats: tuple[str, ...], granularities: tuple[str, ...]) -> list[Any]:
    return [QuantizeCase(16384, 4096, "bf16", name, one) for name in formats for one in granularities]


def _quantize_inputs(case: QuantizeCase, normal: Normal) -> Call:
    return Call(api.quantize, (uneven(normal(case.rows, case.cols)), FORMATS[case.format], case.granularity), {})


def _quantize_stresses(call: Call) -> Stresses:
    yield from transposed_input(call)
    yield "given", "with a scale that makes it saturate", call.but(scale=1.5 / limits(call.args[1])[1])


def _quantize_reference(request: Request) -> Reference:
    """Bit for bit. A quotient of float32s that is taken in float64 rounds to the float32 quotient."""
    x, scale, target = request.first.double(), request.tensors["given"], request.modes["target"]
    if scale is None:
        largest = largest_sizes(x, request.modes["granularity"])
        scale = largest / largest.new_full((), limits(target)[1])
        scale = torch.where(largest.isfinite(), scale.clamp(min=LEAST_SCALE), torch.nan).float()
    scaled = (x / spread(scale.double(), x.shape)).float().clamp(*limits(target))
    yield exact((...,), scaled.round().nan_to_num(0) if target == torch.int8 else scaled.to(target))
    yield exact((...,), scale, output=1)


def _dequantize_request(call: Call) -> Request:
    return call.args[0]._dequantize_request(call.args[1] if call.args[1:] else call.kwargs.get("dtype"))


def _dequantize_inputs(case: QuantizeCase, normal: Normal) -> Call:
    quantized = quantized_by_pytorch(uneven(normal(case.rows, case.cols)), case.format, case.granularity)
    return Call(Quantized.dequantize, (quantized,), {})


def _dequantize_stresses(call: Call) -> Stresses:
    one = call.args[0]
    stored = Quantized(one.data.T.contiguous().T, one.scale, one.granularity, one.source_dtype)
    yield "strides", "with its data stored transposed", call.but(stored)


def _dequantize_reference(request: Request) -> Reference:
    value = values_of(request.tensors["data"], request.tensors["scale"], torch.float64)
    yield rounded((...,), value, FLOAT32 * value.abs(), request.modes["dtype"])


_conversion_spec = functools.partial(
    matrix_spec,
    new_case=QuantizeCase,
    default_dtypes=["bf16"],
    options=[
        {"format": "e4m3", "granularity": "block"},
        {"format": "e5m2", "granularity": "group"},
        {"format": "e4m3", "granularity": "tensor"},
    ],
)
QUANTIZE = _conversion_spec(
    op=operators.quantize,
    summary="to int8, e4m3 or e5m2, with a scale for the tensor, or for each row, group or block",
    **public(api.quantize, api.quantize_request),
    handed_to=lambda call: "quantize_int4" if api.is_int4(call.named()["dtype"]) else None,
    inputs=_quantize_inputs,
    stresses=_quantize_stresses,
    reference=_quantize_reference,
    compared=lambda call, request, result: (result.data.float(), result.scale),
    suites={
        "quantize": Suite(_of_16384_tokens(("int8", "e4m3"), ("row", "block")), "copy"),
        "quantize-others": Suite(_of_16384_tokens(("e4m3",), ("tensor", "group")), "copy"),
    },
)
DEQUANTIZE = _conversion_spec(
    op=operators.dequantize,
    summary="the values that a Quantized stands for",
    functions=(Quantized.dequantize,),
    request=_dequantize_request,
    handed_to=lambda call: "dequantize_int4" if isinstance(call.args[0], Int4) else None,
    inputs=_dequantize_inputs,
    stresses=_dequantize_stresses,
    reference=_dequantize_reference,
    suites={"quantize-others": Suite(_of_16384_tokens(("int8", "e4m3"), ("row",)), "copy")},
)


@dataclass(frozen=True)
class QuantizedCase:
    m: int
    n: int
    k: int
    dtype: str = "e4m3"  # of the weight. The result is in bfloat16
    # Of both operands, except that a weight in blocks meets an input in groups.
    granularity: str = field(default="row", metadata={"choices": tuple(GRANULARITIES)})
    weight_only: bool = False  # the input is in bfloat16

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.dtype}{' weights' * self.weight_only} by {self.granularity}"


def _gemm_inputs(case: QuantizedCase, normal: Normal) -> Call:
    x, weight = (uneven(normal(rows, case.k, dtype=torch.bfloat16)) for rows in (case.m, case.n))
    of_input = "group" if case.granularity == "block" else case.granularity
    given = x if case.weight_only else quantized_by_pytorch(x, case.dtype, of_input)
    return Call(linear, (given, quantized_by_pytorch(weight, case.dtype, case.granularity)), {})


def _peer(case: QuantizedCase, device: Device) -> str:
    is_plain = case.m > 16 and case.n % 16 == case.k % 16 == 0 and case.dtype != "e5m2"
    return "torch" if is_plain and device.arch >= 89 and not case.weight_only else "cublas"


def _cublas_reference(call: Call, request: Request) -> Reference | None:
    """cuBLAS is given the operands rounded to 16 bits, and answers for those."""
    if call.kwargs.get("kernel") != "cublas":
        return None
    x, weight = (one.float().to(request.modes["dtype"]) for one in _operands(request))
    return GEMM.expected(Call(linear, (x, weight), {}))


def _scaled(call: Call, request: Request, result: Any) -> Any:
    """`torch._int_mm` leaves the scales to its caller."""
    if call.kwargs.get("kernel") != "torch" or result.dtype != torch.int32:
        return result
    return result * request.tensors["a_scale"] * request.tensors["b_scale"].t()


def _operands(request: Request) -> tuple[torch.Tensor, torch.Tensor]:
    a, b = (values_of(request.tensors[x], request.tensors[f"{x}_scale"], torch.float64) for x in "ab")
    return a, b


def _rounding(request: Request) -> Rounding:
    return "fp8" if request.first.itemsize == 1 and request.first.is_floating_point() else "truncated"


_CUBES = ((4096,) * 3, (8192,) * 3)
GEMM_QUANTIZED = packed_spec(
    op=operators.gemm_quantized,
    summary="gemm and linear with a Quantized weight, and a Quantized or 16-bit input",
    new_case=QuantizedCase,
    dtypes=FORMATS,
    default_dtypes=["e4m3", "int8"],
    options=[
        {"granularity": "block", "weight_only": False},
        {"granularity": "row", "weight_only": True},
        {"granularity": "group", "weight_only": True},
    ],
    inputs=_gemm_inputs,
    operands=_operands,
    rounding=_rounding,
    special_reference=_cublas_reference,
    compared=_scaled,
    peer=_peer,
    suites={
        "gemm-fp8": Suite(
            [
                QuantizedCase(*shape, "e4m3", granularity)
                for shape in (*_CUBES, (64, 7168, 16384))
                for granularity in ("tensor", "row", "block")
            ],
            "torch",
        ),
        "gemm-int8": Suite([QuantizedCase(*shape, "int8") for shape in _CUBES], "torch"),
        "gemm-weight-only": Suite(
            [QuantizedCase(m, 28672, 4096, dtype, weight_only=True) for dtype in ("int8", "e4m3") for m in (1, 16)],
            "cublas",
        ),
        "gemm-quantized-others": Suite(
            [
                *(QuantizedCase(4096, 4096, 4096, dtype, "group") for dtype in ("e4m3", "int8")),
                *(QuantizedCase(m, 4096, 4096, "int8", weight_only=True) for m in (16, 256, 4096)),
                QuantizedCase(16, 28672, 4096, "int8", "group", weight_only=True),
                QuantizedCase(1000, 1000, 1000),
            ],
            "cublas",
        ),
    },
)
