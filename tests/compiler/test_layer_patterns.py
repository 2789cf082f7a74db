"""Linear layers in a compiled graph: with a loss, in an MLP, and side by side."""

import math

import pytest
import torch
from compiling import compare
from torch.nn import functional
from torch.nn.functional import cross_entropy, linear

from warpsmith import compiler

CLASSES = 24


def inputs(place="cpu", dtype=torch.float32):
    shapes = [(2, 5, 16), (CLASSES, 16), (CLASSES,)]
    floats = [(torch.randn(shape, device=place, dtype=dtype) / 2).requires_grad_() for shape in shapes]
    labels = torch.randint(CLASSES, (2, 5), device=place)
    labels[0, 2] = -100
    return [*floats, labels]


def loss_of(logits, labels, **options):
    return cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), **options)


FUSED = {
    "plain": lambda x, w, b, y: loss_of(linear(x, w), y),
    "matmul": lambda x, w, b, y: loss_of(x @ w.T, y),
    "shifted": lambda x, w, b, y: loss_of(linear(x, w)[:, :-1], y[:, 1:]),
    "shifted and copied": lambda x, w, b, y: loss_of(linear(x, w).float()[..., :-1, :].contiguous(), y[:, 1:]),
    "cut twice": lambda x, w, b, y: loss_of(linear(x, w)[:, 1:][1:, ::2], y[1:, 1::2]),
    "biased": lambda x, w, b, y: loss_of(linear(x, w, b), y),
    "scaled": lambda x, w, b, y: loss_of(linear(x, w) / 0.7, y),
    "capped and shifted": lambda x, w, b, y: loss_of((torch.tanh(linear(x, w, b) * 2) * 1.5)[:, :-1], y[:, 1:]),
    "each token": lambda x, w, b, y: loss_of(linear(x, w), y, reduction="none").view(2, 5),
    "smoothed sum": lambda x, w, b, y: loss_of(linear(x, w), y, reduction="sum", label_smoothing=0.1),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_loss_is_fused(name):
    assert compare(FUSED[name], inputs()) == (["loss"], "")
    assert "returned" not in repr(compiler.report())


def returned(x, w, b, y):
    logits = linear(x, w, b)
    return loss_of(logits, y), logits


def returned_with_a_count(x, w, b, y):
    logits = torch.tanh(linear(x, w) / 3) * 3
    count = (y >= 0).sum()
    return logits, loss_of(logits, y, reduction="sum") / count, count


@pytest.mark.parametrize("function", [returned, returned_with_a_count])
def test_logits_that_are_returned_keep_their_values_and_their_gradient(function):
    assert compare(function, inputs()) == (["loss"], "")
    assert "returned" in repr(compiler.report())


@pytest.mark.parametrize("function", [FUSED["capped and shifted"], returned], ids=["fused", "returned"])
def test_the_kernels_give_a_float32_loss_under_autocast(function, device):
    around = torch.autocast(device.place, torch.bfloat16)
    assert compare(function, inputs(device.place), around, tolerance=0.04) == (["loss"], "")


def with_a_second_loss(x, w, b, y):
    logits = linear(x, w)
    return loss_of(logits, y) + logits.logsumexp(-1).square().mean()


def with_a_banned_class(x, w, b, y):
    logits = linear(x, w)
    logits[..., 3] = -20
    return loss_of(logits, y)


def returned_and_then_overwritten(x, w, b, y):
    logits = linear(x, w)
    loss = loss_of(logits, y)
    return loss, logits.mul_(2)


def returned_with_labels_overwritten(x, w, b, y):
    logits, labels = linear(x, w), y.clone()
    loss = loss_of(logits, labels).detach()
    labels.zero_()
    return loss, logits, labels


def returned_without_gradient(x, w, b, y):
    logits = linear(x, w)
    with torch.no_grad():
        loss = loss_of(logits, y)
    return loss, logits


NEAR_MISSES = {
    "class weights": lambda x, w, b, y: loss_of(linear(x, w), y, weight=b.detach().abs()),
    "some classes": lambda x, w, b, y: loss_of(linear(x, w)[..., 1:], y.clamp(max=CLASSES - 2)),
    "rows in another order": lambda x, w, b, y: loss_of(linear(x, w).transpose(0, 1), y),
    "probabilities": lambda x, w, b, y: cross_entropy(linear(x, w)[0], b.softmax(0).expand(5, -1)),
} | {
    function.__name__: function
    for function in (
        with_a_second_loss,
        with_a_banned_class,
        returned_and_then_overwritten,
        returned_with_labels_overwritten,
        returned_without_gradient,
    )
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_of_a_loss_is_left_alone(name):
    assert compare(NEAR_MISSES[name], inputs())[0] == []


def test_a_loss_with_dynamic_shapes():
    for function in (FUSED["shifted"], returned):
        assert compare(function, inputs(), dynamic=True) == (["loss"], "")


def gelu_written_out(x, constant=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + constant * torch.pow(x, 3.0))))


def mlp(activation):
    return lambda x, w, b, _: linear(functional.dropout(activation(linear(x, w, b)), training=False), w.T)


@pytest.mark.parametrize(
    "activation", [functional.gelu, torch.nn.ReLU(inplace=True), functional.silu, gelu_written_out]
)
def test_an_activation_is_fused(activation, device):
    assert compare(mlp(activation), inputs(device.place), tolerance=1e-3) == (["mlp"], "")


def also_returns_the_product(x, w, b, _):
    product = linear(x, w, b)
    return linear(product.relu(), w.T), product


@pytest.mark.parametrize(
    "function",
    [
        mlp(lambda x: gelu_written_out(x, 0.04)),
        mlp(functional.leaky_relu),
        mlp(lambda x: x.relu().square()),
        mlp(lambda x: x * x.detach().sigmoid()),
        also_returns_the_product,
    ],
)
def test_a_near_miss_of_an_activation_is_left_alone(function):
    assert compare(function, inputs())[0] == []


def layers(place="cpu"):
    """An input, three square weights and a bias."""
    shapes = [(2, 5, 16), (16, 16), (16, 16), (16, 16), (16,)]
    return [(torch.randn(shape, device=place) / 2).requires_grad_() for shape in shapes]


def swiglu(x, u, v, w, b):
    return linear(functional.silu(linear(x, u)) * linear(x, v), w)


def halves(order):
    def gated(x, u, v, w, b):
        gate, up = linear(x, torch.cat([u, v]), torch.cat([b, -b]) if order < 0 else None).chunk(2, dim=-1)[::order]
        return linear(up * functional.gelu(gate), w)

    return gated


def qkv(x, u, v, w, b):
    q = linear(x, u, b).mul_(2)
    return q, linear(x, v).sin(), linear(x, w, b)


PRODUCTS = {
    "swiglu": (swiglu, ["mlp"]),
    "geglu, up first": (lambda x, u, v, w, b: linear(linear(x, u) * gelu_written_out(linear(x, v)), w), ["mlp"]),
    "a bias on down": (lambda x, u, v, w, b: linear(linear(x, u).relu() * linear(x, v), w, b), ["mlp"]),
    "biases": (lambda x, u, v, w, b: linear(linear(x, u, b) * linear(x, v, -b).relu(), w, b * 2), ["mlp"]),
    "gate first": (halves(1), ["mlp"]),
    "up first": (halves(-1), ["mlp"]),
    "in a row": (lambda x, u, v, w, b: linear(swiglu(swiglu(x, u, v, w, b), v, w, u, b).relu(), u), ["mlp"] * 2),
    "qkv": (qkv, ["qkv"]),
    "one unused": (lambda x, u, v, w, b: (linear(x, u), linear(x, v), linear(x, w))[::2], ["qkv"]),
    "a bias on the gate": (lambda x, u, v, w, b: linear(linear(x, u, b).relu() * linear(x, v), w), ["qkv"]),
    "a shifted gate": (lambda x, u, v, w, b: linear(linear(x, u).relu() * (linear(x, v) + 1), w), ["qkv"]),
    "two inputs": (lambda x, u, v, w, b: linear(linear(x, u).relu() * linear(x + 1, v), w), []),
    "one input detached": (lambda x, u, v, w, b: (linear(x, u), linear(x.detach(), v)), []),
    "a weight made later": (lambda x, u, v, w, b: linear(x, linear(x, u).flatten(0, 1)), []),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_fused_where_they_can_be(name):
    function, kinds = PRODUCTS[name]
    assert compare(function, layers(), tolerance=1e-3)[0] == kinds


@pytest.mark.parametrize("name", ["swiglu", "qkv"])
def test_the_kernels_of_fused_products_under_autocast_with_dynamic_shapes(name, device):
    function, kinds = PRODUCTS[name]
    around = torch.autocast(device.place, torch.bfloat16)
    assert compare(function, layers(device.place), around, tolerance=0.1, dynamic=True)[0] == kinds


def overwrites_the_input(x, u, v, w, b):
    x = x.detach() + 1
    q = linear(x, u.detach())
    return q, linear(x.neg_(), v.detach())


def overwrites_a_weight(x, u, v, w, b):
    x, weight = x.detach(), v.detach() + 1
    q = linear(x, u)
    weight[0].zero_()
    return q, linear(x, weight)


def one_without_gradient(x, u, v, w, b):
    with torch.no_grad():
        q = linear(x, u)
    return q, linear(x, v)


def a_cast_without_gradient(x, u, v, w, b):
    x, u, v = x.half(), u.float(), v.float()
    with torch.no_grad():
        cast = x.float()
    return linear(x.float(), u), linear(cast, v)


@pytest.mark.parametrize(
    "function", [overwrites_the_input, overwrites_a_weight, one_without_gradient, a_cast_without_gradient]
)
def test_layers_that_do_not_share_their_input_or_their_gradient_stay_apart(function):
    assert compare(function, layers(), tolerance=2e-3)[0] == []
