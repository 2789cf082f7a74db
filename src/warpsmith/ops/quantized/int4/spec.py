"""The specs of `quantize` to int4, of its inverse, and of the product by a 4-bit weight."""

import functools
from dataclasses import dataclass

import torch

from warpsmith.ops._spec.base import MatrixCase, in_bf16, matrix_spec, public
from warpsmith.ops._spec.bounds import exact
from warpsmith.ops.compressed.spec import packed_spec
from warpsmith.ops.gemm.api import linear
from warpsmith.ops.quantized import api
from warpsmith.ops.quantized.int4 import operators
from warpsmith.ops.quantized.int4.packing import values_of
from warpsmith.ops.quantized.spec import DEQUANTIZE, uneven
from warpsmith.ops.quantized.tensor import Int4, Quantized
from warpsmith.runtime.op import Request
from warpsmith.runtime.spec import Call, Normal, Reference, Stresses, Suite


def int4_by_pytorch(x: torch.Tensor) -> Int4:
    """For making inputs, so that a check of one kernel does not rest on another."""
    return Int4(operators.quantize_int4.in_pytorch(x), (x.shape[0], x.shape[1]), x.dtype)


def _lopsided(x: torch.Tensor) -> torch.Tensor:
    """With groups that differ in their middles as well as their sizes, so that zero points differ too."""
    rows, cols = (torch.arange(size, device=x.device) for size in x.shape)
    return uneven(x + ((rows[:, None] + cols // 128) % 7 - 3).to(x.dtype) / 2)


def _quantize_reference(request: Request) -> Reference:
    """Bit for bit: the search is defined by its steps in float32."""
    yield exact((...,), request.run_pytorch())


def _dequantize_inputs(case: MatrixCase, normal: Normal) -> Call:
    return Call(Quantized.dequantize, (int4_by_pytorch(_lopsided(normal(case.rows, case.cols))),), {})


def _dequantize_stresses(call: Call) -> Stresses:
    one = call.args[0]
    stored = Int4(one.data.T.contiguous().T, one.shape, one.source_dtype)
    yield "strides", "with its data stored transposed", call.but(stored)


def _dequantize_reference(request: Request) -> Reference:
    modes = request.modes
    yield exact((...,), values_of(request.first, modes["n"], modes["k"], modes["dtype"]))


_conversion_spec = functools.partial(
    matrix_spec,
    default_dtypes=["bf16"],
    small_shapes=[(128, 128), (64, 1024), (37, 264), (35, 79), (1, 1), (1, 1027), (131, 3)],
    suites={"quantize-int4": Suite(in_bf16((16384, 4096)), "copy")},
)
QUANTIZE_INT4 = _conversion_spec(
    op=operators.quantize_int4,
    summary="to 4 bits, with a scale and a zero point for each group",
    **public(api.quantize, api.quantize_request) | {"functions": ()},
    inputs=lambda case, normal: Call(api.quantize, (_lopsided(normal(case.rows, case.cols)), "int4", "group"), {}),
    reference=_quantize_reference,
    compared=lambda call, request, result: result.data.float(),
)
DEQUANTIZE_INT4 = _conversion_spec(
    op=operators.dequantize_int4,
    summary="the values that a 4-bit weight stands for",
    functions=(),
    request=DEQUANTIZE.request,
    inputs=_dequantize_inputs,
    stresses=_dequantize_stresses,
    reference=_dequantize_reference,
)


@dataclass(frozen=True)
class Int4Case:
    m: int
    n: int
    k: int
    dtype: str = "bf16"  # of the input

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.dtype}, int4 weights"


def _gemm_inputs(case: Int4Case, normal: Normal) -> Call:
    return Call(linear, (normal(case.m, case.k), int4_by_pytorch(_lopsided(normal(case.n, case.k)))), {})


def _operands(request: Request) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight is what `dequantize` gives in the input's dtype."""
    x, modes = request.first, request.modes
    return x.double(), values_of(request.tensors["b"], modes["n"], modes["k"], x.dtype).double()


_MLP_OF_8B = ((28672, 4096), (4096, 14336))
_OTHERS = ((1, 4096, 4096), (1, 128256, 4096), (8, 6144, 4096), (32, 11008, 4096), (4, 2048, 8192), (256, 14336, 4096))
_PROMPTS = ((4096, 28672, 4096), (4096, 4096, 14336), (4096, 4096, 4096))

GEMM_INT4 = packed_spec(
    op=operators.gemm_int4,
    summary="gemm and linear with a 4-bit weight",
    new_case=Int4Case,
    dtypes={"bf16": torch.bfloat16, "fp16": torch.float16},
    default_shapes=[(16, 14336, 4096)],
    default_dtypes=["bf16"],
    inputs=_gemm_inputs,
    operands=_operands,
    rounding=lambda request: "truncated",
    peer=lambda case, device: "cublas",
    suites={
        "gemm-int4": Suite([Int4Case(m, n, k) for n, k in _MLP_OF_8B for m in (1, 16, 64)], "cublas"),
        "gemm-int4-others": Suite([Int4Case(*shape) for shape in (*_OTHERS, *_PROMPTS)], "cublas"),
    },
)
