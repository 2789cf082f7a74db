"""Attention: where an ordinary call goes, what it refuses, and what its spec rejects."""

import pytest
import torch
from support import call_of
from torch.nn import functional

import warpsmith as ws
from warpsmith.lab.checker import compare
from warpsmith.runtime import registry
from warpsmith.runtime.device import CPU

X = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("args", "options"),
    [((X, X, X, X[0, :, :6] > 0), {}), ((X, X[:1], X[:1]), {"enable_gqa": True, "is_causal": True})],
)
def test_on_the_cpu_it_is_pytorchs_op_and_within_its_spec(args, options):
    result = ws.attention(*args, **options)
    assert torch.equal(result, functional.scaled_dot_product_attention(*args, **options))
    spec, call = call_of(ws.attention, *args, **options)
    assert compare(result, spec.expected(call)).fault is None
    with ws.emulate(), pytest.raises(NotImplementedError, match="only lesson kernels"):
        call.run()


def test_it_compiles_whole():
    assert torch.equal(torch.compile(ws.attention, fullgraph=True, backend="eager")(X, X, X), ws.attention(X, X, X))


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_its_spec_passes_pytorch_and_fails_what_is_wrong(dtype):
    spec = registry.find_spec("attention")
    call = spec.make(spec.case((1, 2, 256, 64), dtype), CPU.place)
    right = call.run()
    assert compare(right, spec.expected(call)).fault is None
    one_wrong = right.clone()
    one_wrong.view(-1)[right.abs().argmax()] *= 1.1
    for wrong in (torch.zeros_like(right), one_wrong, *[right.half().float()] * (dtype == "fp32")):
        assert compare(wrong, spec.expected(call)).fault is not None


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [((X, X.mT, X), ValueError, r"got \(2, 6, 8\), \(2, 8, 6\)"), ((X, X, X.half()), TypeError, "one dtype")],
)
def test_bad_arguments(args, error, message):
    with pytest.raises(error, match=message):
        ws.attention(*args)
