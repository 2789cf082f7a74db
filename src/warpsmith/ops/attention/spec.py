"""Attention's spec."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch

from warpsmith.ops.attention import api, reference
from warpsmith.ops.common.problem import Problem
from warpsmith.ops.common.request import Request
from warpsmith.ops.common.spec import RequestSpec, sizes
from warpsmith.runtime.device import Device
from warpsmith.runtime.form import Form
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.spec import Call, Expected, Names, Suite


@dataclass(frozen=True)
class AttentionCase:
    batch: int
    heads: int
    length: int
    d: int
    dtype: str = "fp16"
    causal: bool = False

    def __str__(self) -> str:
        return f"{self.batch}x{self.heads}x{self.length}x{self.d} {self.dtype}{' causal' * self.causal}"


class AttentionSpec(RequestSpec[AttentionCase]):
    name = "attention"
    summary = "softmax(scale * q @ k.T) @ v"
    functions = (api.attention,)
    make_request = api.attention_request
    suites: Mapping[str, Suite[AttentionCase]] = {
        "lessons-attention": Suite([AttentionCase(4, 16, 4096, 128)], "flash2", courses=("attention",))
    }
    default_shapes = ((4, 16, 4096, 128),)
    default_dtypes = ("fp16",)

    def case(self, shape: tuple[int, ...], dtype: str) -> AttentionCase:
        batch, heads, length, d = sizes(self, shape, "BATCHxHEADSxLENGTHxD", alone=2)
        return AttentionCase(batch, heads, length, d, self.check_dtype(dtype))

    def hard_shapes(self, emulated: bool) -> list[tuple[int, ...]]:
        shapes = [(1, 1, 128, 64), (2, 2, 64, 128), (1, 3, 79, 64), (1, 1, 1, 64), (1, 2, 35, 40)]
        return [*shapes, *[(2, 3, 1001, 64), (2, 8, 2048, 128)] * (not emulated)]

    def variants(self, case: AttentionCase) -> list[AttentionCase]:
        return list(dict.fromkeys([case, dataclasses.replace(case, causal=True)]))

    def stresses(self, call: Call) -> Iterator[tuple[str | None, str, Call]]:
        q, k, _ = call.args
        views = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in call.args)
        yield "strides", "with transposed heads", call.but(*views)
        yield "scale", "with another scale", call.but(scale=0.05)
        if not call.kwargs["is_causal"]:
            keys = torch.arange(k.shape[-2], device=q.device)
            yield "mask", "with a mask", call.but(attn_mask=(keys % 3 == 0).expand(q.shape[-2], -1))

    def names(self, problem: Problem) -> Names:
        names = super().names(problem)
        return names._replace(needed=[*names.needed, *(name for name, value in problem.modes if value)])

    def shrink(self, case: AttentionCase) -> AttentionCase:
        return dataclasses.replace(
            case, batch=1, heads=min(case.heads, 2), length=min(case.length, 80), d=min(case.d, 256)
        )

    def make(self, case: AttentionCase, place: torch.device, seed: int = 0) -> Call:
        normal = self.normal(case.dtype, place, seed)
        tensors = tuple(normal(case.batch, case.heads, case.length, case.d) for _ in "qkv")
        return Call(api.attention, tensors, {"is_causal": case.causal})

    def peer(self, case: AttentionCase, device: Device) -> str:
        flash = not device.emulated and device.arch >= 80 and case.dtype != "fp32" and case.d <= 256
        return "flash2" if flash else "torch"

    def expected(self, call: Call) -> Iterator[Expected]:
        return reference.expected(self.request(call))

    def flops(self, request: Request) -> int:
        *batch, queries, width = request.shape
        keys, d = request.tensors["k"].shape[-2:]
        hidden = min(queries, keys) * (2 * keys - min(queries, keys) - 1) // 2 if request.modes["is_causal"] else 0
        return 2 * math.prod(batch) * (queries * keys - hidden) * (d + width)

    def form(self, problem: Problem, device: Device, wanted: Collection[str]) -> tuple[Plan, Form]:
        buffers = problem.buffers()
        if buffers.pop("mask") or problem.mode("dropout_p"):
            raise NotImplementedError("it takes no mask and no dropout")
        if problem.mode("is_causal") and "causal" not in wanted:
            raise NotImplementedError("it is not causal")
        q, k, v, _ = (buffer.shape for buffer in buffers.values() if buffer)
        if k != v or q[:-2] != k[:-2]:
            raise NotImplementedError(f"query, key and value may differ only in length, not as {q}, {k} and {v}")
        integers = {"heads": math.prod(q[:-2]), "queries": q[-2], "keys": k[-2], "d": q[-1]}
        form = Form(integers | {"causal": int(problem.mode("is_causal"))}, buffers, problem.scalar_slots())
        return Plan(device, problem.slots), form
