"""The ops beside the GEMM: where an ordinary call goes, what they refuse, and what their specs reject."""

import numpy as np
import pytest
import torch
from support import call_of
from torch.nn import functional

import warpsmith as ws
from warpsmith.lab.checker import compare
from warpsmith.runtime import registry
from warpsmith.runtime.device import CPU

OPS = [op for op in registry.op_names() if op != "gemm"]
X = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))
CALLS = [
    (ws.add, torch.add, (X, X[0]), {"alpha": 2}),
    (ws.add, torch.add, (X, 3), {}),
    (ws.gelu, functional.gelu, (X,), {"approximate": "tanh"}),
    (ws.relu, functional.relu, (X,), {}),
    (ws.sigmoid, torch.sigmoid, (X,), {}),
    (ws.transpose, lambda x: x.mT, (X,), {}),
    (ws.softmax, torch.softmax, (X, 1), {}),
    (ws.layer_norm, functional.layer_norm, (X, (6, 8), X[0], X[1]), {}),
    (ws.rms_norm, functional.rms_norm, (X.bfloat16() / 100, (8,)), {}),
    (ws.attention, functional.scaled_dot_product_attention, (X, X, X, X[0, :, :6] > 0), {}),
    (ws.attention, functional.scaled_dot_product_attention, (X, X[:1], X[:1]), {"enable_gqa": True, "is_causal": True}),
]


@pytest.mark.parametrize(("ours", "theirs", "args", "options"), CALLS, ids=[call[0].__name__ for call in CALLS])
def test_on_the_cpu_they_are_pytorchs_ops_and_within_their_specs(ours, theirs, args, options):
    result = ours(*args, **options)
    assert torch.equal(result, theirs(*args, **options))
    spec, call = call_of(ours, *args, **options)
    assert compare(result, spec.expected(call)).fault is None
    with ws.emulate(), pytest.raises(NotImplementedError, match="only lesson kernels"):
        call.run()


@pytest.mark.parametrize("place", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_elsewhere_an_ordinary_call_warns_that_it_goes_to_pytorch(fallback_allowed, place):
    with pytest.warns(ws.FallbackWarning, match="only lesson kernels") as caught:
        assert ws.softmax(X.to(place), -1).shape == X.shape
    assert [warning.filename for warning in caught] == [__file__]
    assert ws.explain(ws.softmax, X.to(place), -1).kernel is None


def test_numpy_comes_back_as_numpy():
    result = ws.transpose(np.arange(6, dtype=np.float32).reshape(2, 3), kernel="lesson/padded")
    assert (type(result), result.tolist()) == (np.ndarray, [[0, 3], [1, 4], [2, 5]])


def test_they_compile_whole():
    def block(x):
        return ws.attention(*[ws.gelu(ws.rms_norm(ws.add(x, x), (8,)))] * 3)

    assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(X), block(X))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_spec_passes_pytorch_and_fails_what_is_wrong(op, dtype):
    spec = registry.find_spec(op)
    call = spec.make(spec.case((1, 2, 256, 64) if op == "attention" else (4, 8192), dtype), CPU.place)
    right = call.run()
    assert compare(right, spec.expected(call)).fault is None
    one_wrong = right.clone()
    one_wrong.view(-1)[right.abs().argmax()] *= 1.1
    for wrong in (torch.zeros_like(right), one_wrong, *[right.half().float()] * (dtype == "fp32")):
        assert compare(wrong, spec.expected(call)).fault is not None


def test_layer_norm_by_the_difference_of_two_means_fails():
    x = X + 1e4
    spread = (x.square().mean(-1, keepdim=True) - x.mean(-1, keepdim=True).square()).clamp(min=0)
    spec, call = call_of(ws.layer_norm, x, (8,))
    assert compare((x - x.mean(-1, keepdim=True)) * (spread + 1e-5).rsqrt(), spec.expected(call)).fault


@pytest.mark.parametrize(
    ("function", "args", "error", "message"),
    [
        (ws.add, (X, X.mT), ValueError, r"\(2, 6, 8\) and \(2, 8, 6\) do not broadcast"),
        (ws.add, (X, X.to("meta")), ValueError, "other is on meta"),
        (ws.gelu, (X, "fast"), ValueError, "got 'fast'"),
        (ws.sigmoid, ([1.0],), TypeError, "input must be a tensor"),
        (ws.transpose, (X[0, 0],), ValueError, "at least two dimensions"),
        (ws.softmax, (X, 3), ValueError, "from -3 to 2"),
        (ws.layer_norm, (X, (6,)), ValueError, "the end of the input's shape"),
        (ws.rms_norm, (X, (8,), X[0]), ValueError, r"weight must have shape \(8,\)"),
        (ws.attention, (X, X.mT, X), ValueError, r"got \(2, 6, 8\), \(2, 8, 6\)"),
        (ws.attention, (X, X, X.half()), TypeError, "one dtype"),
    ],
)
def test_bad_arguments(function, args, error, message):
    with pytest.raises(error, match=message):
        function(*args)
