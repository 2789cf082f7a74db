"""The GEMM's spec: its inputs, reference, cost, peers and suites."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from warpsmith.ops._spec.base import capped, without_kernel
from warpsmith.ops.compressed.operand import Packed
from warpsmith.ops.gemm import api, operators, reference
from warpsmith.ops.gemm.cases import SUITES, GemmCase
from warpsmith.ops.gemm.problem import ALPHA, BETA, BIAS, FP8, OUT, A, B, C, GemmProblem
from warpsmith.runtime.call import describe
from warpsmith.runtime.device import Device
from warpsmith.runtime.form import Form, Names
from warpsmith.runtime.op import Request
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.spec import Call, Normal, Spec, Stresses

_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "split": torch.float32,
    "fp8": FP8,
}


def _request(call: Call) -> Request:
    prepare: Any = api.linear_request if call.function is api.linear else api.gemm_request
    return prepare(**without_kernel(call.named()))


def _handed_to(call: Call) -> str | None:
    packed = [x for x in (*call.args, *call.kwargs.values()) if isinstance(x, Packed)]
    return packed[-1].OP if packed else None


def _inputs(case: GemmCase, random: Normal) -> Call:
    dtype = random.dtype
    normal = functools.partial(random, dtype=torch.float16 if dtype == FP8 else dtype)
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


def _stresses(call: Call) -> Stresses:
    a, b = call.args
    if a.dtype != FP8 and not call.kwargs.get("beta"):
        yield "strides", "with A and B stored transposed", call.but(a.T.contiguous().T, b.T.contiguous().T)
        yield "bias", "with a bias", call.but(bias=b[0].clone())
        yield "activation", "with an activation", call.but(activation="relu")
    if a.dtype in (torch.float32, torch.bfloat16) and not call.kwargs.get("beta"):
        yield None, "with values beyond float16's range", call.but(a * 2.0**20, b * 2.0**-20)


def _suspects(call: Call) -> Iterator[tuple[str, Call]]:
    (a, b), options = call.args, call.kwargs
    yield "it leaves out the last element of K", call.but(a[..., :-1], b[..., :-1, :])
    yield "it leaves out the first element of K", call.but(a[..., 1:], b[..., 1:, :])
    if options.get("beta"):
        yield "it ignores beta", call.but(beta=0)
        yield "it ignores alpha", call.but(alpha=1)
    if options.get("precision") in ("ieee", "split"):
        tf32 = call.but(precision="tf32")
        yield "it is only as exact as tf32, which keeps 10 bits of each input, and fp32 was asked for", tf32


def _peer(case: GemmCase, device: Device) -> str:
    return "cblas" if device.emulated else "cublaslt" if case.activation or case.dtype == "fp8" else "cublas"


def _as_layer(call: Call) -> tuple[Call, Callable[..., Any]]:
    a, b = call.args
    return Call(api.linear, (a, b.T, call.kwargs.get("bias")), {}), torch.nn.functional.linear


def _names(problem: GemmProblem) -> Names:
    if problem.saves:
        raise NotImplementedError("it does not keep the activation's input for a backward pass")
    slots = {"a": A, "b": B, "bias": BIAS, "c": C, "out": OUT, "alpha": ALPHA, "beta": BETA}
    needed = [name for name in ("bias", "c", "activation") if getattr(problem, name)]
    return Names(slots, {"activation": problem.activation, "precision": "tf32" if problem.tf32 else "ieee"}, needed)


def _form(problem: GemmProblem, device: Device, wanted: Collection[str]) -> tuple[Plan, Form]:
    from warpsmith.ops.gemm.form import form  # late, since its copies need Triton

    return form(problem, device, wanted)


GEMM = Spec(
    op=operators.gemm,
    summary="activation(alpha * a @ b + beta * c + bias)",
    functions=(api.gemm, api.linear),
    request=_request,
    handed_to=_handed_to,
    sizes="MxNxK",
    new_case=lambda m, n, k, dtype: GemmCase(m, n, k, dtype, "nt" if dtype == "fp8" else "nn"),
    dtypes=_DTYPES,
    default_shapes=[(4096, 4096, 4096)],
    default_dtypes=["fp32", "fp16", "fp8"],
    small_shapes=[
        *[(128, 128, 128), (128, 256, 64), (144, 80, 48), (131, 264, 72), (35, 79, 19)],
        *[(1, 1, 1), (1, 136, 8), (137, 1, 33), (32, 32, 4096), (256, 384, 128), (264, 16, 264)],
    ],
    large_shapes=[(1000, 1001, 1003), (2304, 1280, 2048), (4096, 4096, 4096)],
    options=[{"scaled": True}],
    shrink=capped(16, m=144, n=144, k=144),  # over one tile and off every tile, yet aligned
    inputs=_inputs,
    stresses=_stresses,
    suspects=_suspects,
    reference=lambda request: reference.expected(reference.rounding_of(describe(request)), **request.arguments),
    may_round_again=lambda call: not {"bias", "activation", "c"}.isdisjoint(call.kwargs),
    scales_output=True,
    suites=SUITES,
    peer=_peer,
    namesake=torch.mm,
    as_layer=_as_layer,
    names=_names,
    form=_form,
)
