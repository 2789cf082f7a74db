"""What the products of quantized operands are measured against. Each prepares its operands once, outside the timing."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from warpsmith.ops.compressed.peers import PreparedPeer
from warpsmith.ops.quantized.operators import values_of
from warpsmith.ops.quantized.problem import QuantizedGemm
from warpsmith.runtime.device import Device
from warpsmith.runtime.problem import Problem

_operands = operator.itemgetter("a", "b", "a_scale", "b_scale", "dtype")


class Torch(PreparedPeer):
    name = "torch"
    summary = "torch._scaled_mm with its accurate accumulation; for int8, torch._int_mm, which applies no scales"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        quantized = QuantizedGemm.of(problem)
        if quantized.is_weight_only or device.arch < 89:
            return "it needs two quantized operands, and sm_89"
        if quantized.gemm.m <= 16 or quantized.gemm.n % 16 or quantized.gemm.k % 16:
            return "it needs M above 16, and N and K multiples of 16"
        return super().refusal(problem, device)

    def prepare(self, given: dict[str, Any]) -> Callable[[], Any]:
        a, b, a_scale, b_scale, dtype = _operands(given)
        if a.dtype == torch.int8:
            return lambda: torch._int_mm(a, b.T)
        if a_scale.dim() and a_scale.shape[1] > 1:  # it wants the scales of groups column by column
            a_scale = a_scale.T.contiguous().T
        return lambda: torch._scaled_mm(a, b.T, a_scale, b_scale.t(), out_dtype=dtype)


class Cublas(PreparedPeer):
    name = "cublas"
    summary = "cuBLAS on dequantized 16-bit operands"

    def prepare(self, given: dict[str, Any]) -> Callable[[], Any]:
        a, b, a_scale, b_scale, dtype = _operands(given)
        x, weight = (values_of(*one, torch.float32).to(dtype) for one in ((a, a_scale), (b, b_scale)))
        return lambda: x @ weight.T
