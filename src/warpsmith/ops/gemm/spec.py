"""The GEMM's spec: its inputs, reference, cost, peers and suites."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from warpsmith.ops._spec.base import RequestSpec, seeded_normal, without_kernel
from warpsmith.ops.compressed.operand import Packed
from warpsmith.ops.gemm import api, reference
from warpsmith.ops.gemm.cases import SUITES, GemmCase, product_sizes
from warpsmith.ops.gemm.problem import ALPHA, BETA, BIAS, FP8, OUT, A, B, C
from warpsmith.runtime import registry
from warpsmith.runtime.call import describe
from warpsmith.runtime.device import Device
from warpsmith.runtime.form import Form
from warpsmith.runtime.op import Request
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.spec import Call, Expected, Names, Spec

_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "split": torch.float32,
    "fp8": FP8,
}
_EMULATED_SIZE = 144  # over one tile and off every tile, yet aligned


class GemmSpec(RequestSpec[GemmCase]):
    name = "gemm"
    summary = "activation(alpha * a @ b + beta * c + bias)"
    functions = (api.gemm, api.linear)
    suites = SUITES
    default_shapes = ((4096, 4096, 4096),)
    default_dtypes = ("fp32", "fp16", "fp8")
    dtypes = _DTYPES

    def owner(self, call: Call) -> Spec[Any]:
        packed = [x for x in (*call.args, *call.kwargs.values()) if isinstance(x, Packed)]
        return registry.find_spec(packed[-1].OP) if packed else self

    def case(self, shape: tuple[int, ...], dtype: str) -> GemmCase:
        m, n, k = product_sizes(shape)
        if dtype not in _DTYPES:
            raise ValueError(f"gemm takes the dtypes {', '.join(_DTYPES)}, not {dtype!r}")
        return GemmCase(m, n, k, dtype, "nt" if dtype == "fp8" else "nn")

    def shrink(self, case: GemmCase) -> GemmCase:
        m, n, k = (min(size, _EMULATED_SIZE + size % 16) for size in (case.m, case.n, case.k))
        return dataclasses.replace(case, m=m, n=n, k=k)

    def make(self, case: GemmCase, place: torch.device, seed: int = 0) -> Call:
        dtype = _DTYPES[case.dtype]
        normal = seeded_normal(torch.float16 if dtype == FP8 else dtype, place, seed)
        a = normal(case.m, case.k) if case.layout[0] == "n" else normal(case.k, case.m).T
        b = normal(case.k, case.n) if case.layout[1] == "n" else normal(case.n, case.k).T
        options: dict[str, Any] = {}
        if case.bias:
            options["bias"] = normal(case.n)
        if case.activation:
            options["activation"] = case.activation
            b *= case.k**-0.5  # keeps the products where the activation curves
        if a.dtype == torch.float32:
            options["precision"] = "ieee" if case.dtype == "fp32" else case.dtype
        if dtype == FP8:
            a, b = (64 * a).to(FP8), (64 * b).to(FP8)
            options |= {"alpha": 64.0**-2, "out_dtype": torch.float16}
        if case.scaled:
            options |= {"alpha": -1.5 * options.get("alpha", 1), "beta": 0.75, "c": normal(case.m, case.n)}
        return Call(api.gemm, (a, b), options)

    def hard_shapes(self, emulated: bool) -> list[tuple[int, ...]]:
        shapes = [(128, 128, 128), (128, 256, 64), (144, 80, 48), (131, 264, 72), (35, 79, 19), (1, 1, 1), (1, 136, 8)]
        shapes += [(137, 1, 33), (32, 32, 4096), (256, 384, 128)]
        return [*shapes, *[(1000, 1001, 1003), (2304, 1280, 2048), (4096, 4096, 4096)] * (not emulated)]

    def variants(self, case: GemmCase) -> list[GemmCase]:
        return list(dict.fromkeys([case, dataclasses.replace(case, scaled=True)]))

    def stresses(self, call: Call) -> Iterator[tuple[str | None, str, Call]]:
        a, b = call.args
        if a.dtype != FP8 and not call.kwargs.get("beta"):
            yield "strides", "with A and B stored transposed", call.but(a.T.contiguous().T, b.T.contiguous().T)
            yield "bias", "with a bias", call.but(bias=b[0].clone())
            yield "activation", "with an activation", call.but(activation="relu")
        if a.dtype in (torch.float32, torch.bfloat16) and not call.kwargs.get("beta"):
            yield None, "with values beyond float16's range", call.but(a * 2.0**20, b * 2.0**-20)

    def suspects(self, call: Call) -> Iterator[tuple[str, Call]]:
        (a, b), options = call.args, call.kwargs
        yield "it leaves out the last element of K", call.but(a[..., :-1], b[..., :-1, :])
        yield "it leaves out the first element of K", call.but(a[..., 1:], b[..., 1:, :])
        if options.get("beta"):
            yield "it ignores beta", call.but(beta=0)
            yield "it ignores alpha", call.but(alpha=1)
        if options.get("precision") in ("ieee", "split"):
            tf32 = call.but(precision="tf32")
            yield "it is only as exact as tf32, which keeps 10 bits of each input, and fp32 was asked for", tf32

    def tuning_key(self, problem: Any) -> dict[str, Any]:
        def describe(matrix: Any) -> str | None:
            if matrix is None:
                return None
            order = "rows" if matrix.row_major else "columns" if matrix.row == 1 else "strided"
            return f"{str(matrix.dtype).removeprefix('torch.')} {order}{' unaligned' * (not matrix.aligned)}"

        key = {name: getattr(problem, name) for name in ("batch", "m", "n", "k", "activation", "tf32", "saves")}
        key |= {"split": True} if problem.split else {}
        return key | {name: describe(getattr(problem, name)) for name in ("a", "b", "out", "bias", "c")}

    def names(self, problem: Any) -> Names:
        slots = {"a": A, "b": B, "bias": BIAS, "c": C, "out": OUT, "alpha": ALPHA, "beta": BETA}
        needed = ["bias"] * bool(problem.bias) + ["c"] * bool(problem.c) + ["activation"] * bool(problem.activation)
        if problem.saves:
            raise NotImplementedError("it does not keep the activation's input for a backward pass")
        return Names(slots, {"activation": problem.activation, "precision": "tf32" if problem.tf32 else "ieee"}, needed)

    def peer(self, case: GemmCase, device: Device) -> str:
        return "cblas" if device.emulated else "cublaslt" if case.activation or case.dtype == "fp8" else "cublas"

    def native(self, call: Call) -> Callable[[], Any]:
        return functools.partial(torch.mm, *call.args)

    def as_layer(self, call: Call) -> tuple[Call, Callable[..., Any]]:
        a, b = call.args
        return Call(api.linear, (a, b.T, call.kwargs.get("bias")), {}), torch.nn.functional.linear

    def request(self, call: Call) -> Request:
        prepare: Any = api.linear_request if call.function is api.linear else api.gemm_request
        return prepare(**without_kernel(call.named()))

    def expected(self, call: Call) -> Iterator[Expected]:
        request = self.request(call)
        return reference.expected(reference.rounding_of(describe(request)), **request.arguments)

    def form(self, problem: Any, device: Device, wanted: Collection[str]) -> tuple[Plan, Form]:
        from warpsmith.ops.gemm.form import form  # late, since its copies need Triton

        return form(problem, device, wanted)
