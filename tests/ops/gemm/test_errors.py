"""Bad arguments are refused with the values at fault, wherever the call would have run."""

import contextlib

import pytest
import torch

import warpsmith as ws

A, B = torch.ones(4, 8), torch.ones(8, 6)


@pytest.mark.parametrize("context", [contextlib.nullcontext, ws.emulate], ids=["pytorch", "kernel"])
@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": torch.ones(7, 6)}, ValueError, r"\(4, 8\) and \(7, 6\): the inner sizes 8 and 7"),
        ({"a": A.expand(2, 4, 8), "b": B.expand(3, 8, 6)}, ValueError, r"batch sizes \(2,\) and \(3,\)"),
        ({"b": torch.tensor(1.0)}, ValueError, "at least one dimension"),
        ({"b": B.half()}, TypeError, "torch.float32 and torch.float16"),
        ({"b": B.to("meta")}, ValueError, "b is on meta, but a is on cpu"),
        ({"b": [[1.0]]}, TypeError, "b must be a tensor.*got list"),
        ({"b": None}, TypeError, "b must be a tensor.*got NoneType"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \(6,\).*got \(4,\)"),
        ({"c": torch.ones(4, 5), "beta": 1}, ValueError, r"c has shape \(4, 5\)"),
        ({"beta": 2}, ValueError, "beta is 2.0, but there is no c"),
        ({"alpha": "2"}, TypeError, "alpha must be a real number, got str"),
        ({"alpha": torch.tensor(2.0)}, TypeError, "alpha must be a real number, got Tensor"),
        ({"out": torch.ones(6, 4)}, ValueError, r"out has shape \(6, 4\), but the result has \(4, 6\)"),
        ({"out": torch.ones(4, 6), "out_dtype": torch.half}, TypeError, "out_dtype is torch.float16"),
        ({"out_dtype": "wide"}, TypeError, "'wide' is not a dtype"),
        ({"activation": "tanh"}, ValueError, "activation must be.*got 'tanh'"),
        ({"activation": ["relu"]}, ValueError, "activation must be"),
        ({"precision": "high"}, ValueError, "precision must be.*got 'high'"),
        ({"kernel": 3}, TypeError, "kernel must be a name"),
        ({"kernel": "fast"}, ValueError, "no kernel 'fast'; its kernels are portable, simt, mma, hopper"),
        ({"kernel": "portable:size=3"}, ValueError, "no setting 'size'"),
        ({"kernel": "portable:tile_m=big"}, ValueError, "tile_m must be a positive integer, got 'big'"),
        ({"kernel": "portable:split_k=0"}, ValueError, "split_k must be a positive integer"),
        ({"kernel": "portable:tile_m=48"}, ValueError, "power of two"),
        ({"kernel": "portable:order=z"}, ValueError, "order must be m or n"),
    ],
)
def test_gemm(context, needs_grad, changes, error, message):
    arguments = {"a": A, "b": B} | changes
    arguments["a"] = arguments["a"].detach().requires_grad_(needs_grad)
    with context(), pytest.raises(error, match=message):
        ws.gemm(**arguments)


@pytest.mark.parametrize("weight", [B, torch.ones(2, 6, 8), torch.tensor(1.0)])
def test_linear_names_the_shapes_as_given(weight):
    with pytest.raises(ValueError, match=r"needs a weight of shape \(N, K\), got \(4, 8\) and"):
        ws.linear(A, weight)


@pytest.mark.parametrize("context", [contextlib.nullcontext, ws.emulate], ids=["pytorch", "kernel"])
@pytest.mark.parametrize("run", [ws.gemm, lambda *args, out: ws.explain(ws.gemm, *args, out=out)])
def test_an_out_that_cannot_be_written_is_refused_everywhere(context, run):
    square = torch.ones(8, 8)
    outs = {
        "shares memory with a": square,
        "its elements overlap": torch.ones(8).expand(8, 8),
        "requires a gradient": torch.ones(8, 8, requires_grad=True),
    }
    for message, out in outs.items():
        with context(), pytest.raises(ValueError, match=message):
            run(square, square.clone(), out=out)


def test_linear_names_its_own_arguments():
    with pytest.raises(TypeError, match="x and weight must have one dtype"):
        ws.linear(A, A.half())
    with pytest.raises(ValueError, match="weight is on meta, but x is on cpu"):
        ws.linear(A, A.to("meta"))
