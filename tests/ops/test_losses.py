"""The losses under float16's loss scaling, and with probabilities as the target."""

import math

import pytest
import torch
from support import BF16, FP16, FP32, assert_right
from torch.nn import functional

import warpsmith as ws
from warpsmith.ops._spec.bounds import sum_error
from warpsmith.ops.loss.api import linear_cross_entropy_request
from warpsmith.runtime.call import solve


def confident_head(device, hidden_value=1.0):
    """Class 0 is right, and each of 1000 others has a probability of 2e-8."""
    x, weight = torch.zeros(2, 8, dtype=FP16), torch.zeros(1001, 8, dtype=FP16)
    x[:, 0], weight[0, 0], weight[1:, 1] = hidden_value, -math.log(2e-8) / hidden_value, 1
    return x.to(device.place), weight.to(device.place), torch.zeros(2, dtype=torch.int64, device=device.place)


def keeping_grad(kept_grad_of):
    def loss(x, weight, target):
        request = linear_cross_entropy_request(x, weight, target, -100, "sum", 0.0)
        return solve(lambda: request.but(kept_grad_of=kept_grad_of), None, ())

    return loss


@pytest.mark.parametrize("kept_grad_of", [None, "x", "logits"])
def test_loss_scaling_saves_small_probabilities(device, kept_grad_of):
    x, weight, target = confident_head(device, hidden_value=4.0)
    leaves = [x.requires_grad_()] if kept_grad_of == "x" else [x.requires_grad_(), weight.requires_grad_()]
    ours = torch.autograd.grad(keeping_grad(kept_grad_of)(x, weight, target) * 32768, leaves)
    exact = functional.cross_entropy(x.double() @ weight.double().T, target, reduction="sum")
    assert ours[0][0, 1].item() == pytest.approx(0.656, rel=0.01)
    for found, wanted in zip(ours, torch.autograd.grad(exact * 32768, leaves), strict=True):
        # These take 1 - p of the right class, which is only as exact as a float32 sum near 1.
        cancelling = (slice(None), 0) if found.shape == x.shape else (0, 0)
        assert (found - wanted)[cancelling].abs().max() <= 32768 * 8 * sum_error(1001)
        found[cancelling] = wanted[cancelling]
        torch.testing.assert_close(found, wanted, rtol=0.02, atol=1e-6)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(37,), (5, 37), (3, 6, 2, 5), (2, 9000), (0, 4)], ids=str)
def test_probabilities_as_the_target(device, reduction, shape):
    dim = min(1, len(shape) - 1)
    x = device.randn(*shape, dtype=FP32, requires_grad=True)
    target = device.randn(*shape, dtype=FP32).softmax(dim).requires_grad_()
    for options in ({}, {"weight": device.randn(shape[dim], dtype=FP32).abs(), "label_smoothing": 0.2}):
        options["reduction"] = reduction
        assert_right(ws.cross_entropy, x.detach(), target.detach(), **options)
        losses = [function(x, target, **options) for function in (ws.cross_entropy, functional.cross_entropy)]
        grad = torch.randn_like(losses[0])
        torch.testing.assert_close(*losses, equal_nan=True)
        torch.testing.assert_close(*(torch.autograd.grad(loss, (x, target), grad) for loss in losses))


def test_probabilities_promote_and_have_no_label_to_ignore(device):
    x, target = device.randn(4, 9), device.randn(4, 9, dtype=FP32).softmax(1)
    assert ws.cross_entropy(x, target.to(BF16)).dtype == BF16
    torch.testing.assert_close(ws.cross_entropy(x, target), functional.cross_entropy(x.float(), target))
    with pytest.raises(ValueError, match="ignore_index is 3, but target holds probabilities"):
        ws.cross_entropy(x, target, ignore_index=3)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_a_linear_layers_bias_scale_and_soft_cap(device, softcap, is_frozen):
    x, weight, bias = (device.randn(*shape, dtype=FP32) for shape in ((9, 16), (21, 16), (21,)))
    target = torch.arange(9, device=device.place).where(torch.arange(9, device=device.place) != 4, -100)
    inputs = [one.requires_grad_() for one in ([x] if is_frozen else [x, weight, bias])]
    logits = 0.7 * functional.linear(x, weight, bias)
    expected = functional.cross_entropy(softcap * torch.tanh(logits / softcap) if softcap else logits, target)
    found = ws.linear_cross_entropy(x, weight, target, bias=bias, scale=0.7, softcap=softcap)
    ours, theirs = ((loss, *torch.autograd.grad(loss, inputs)) for loss in (found, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("options", "words"), [({"softcap": 0.0}, "positive"), ({"bias": torch.ones(4)}, r"\(3,\)")])
def test_a_bad_bias_or_soft_cap(options, words):
    with pytest.raises(ValueError, match=words):
        ws.linear_cross_entropy(torch.ones(2, 4), torch.ones(3, 4), torch.zeros(2).long(), **options)
