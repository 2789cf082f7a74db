"""Attention in a compiled graph: its spellings, and programs that only look like it."""

import math

import pytest
import torch
from compiling import Traced, compare
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import warpsmith as ws
from warpsmith import compiler


def inputs(length=6, place="cpu", dtype=torch.float32):
    """The queries, keys and values as views of [B, S, H, D], and a bias."""
    shape = (2, length, 4, 16)
    views = [torch.randn(shape, device=place, dtype=dtype).transpose(1, 2) for _ in range(3)]
    return [x.requires_grad_() for x in (*views, torch.randn(4, length, length, device=place, dtype=dtype))]


def future(q):
    return torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).triu(1)


def repeated(x):
    batch, _, length, width = x.shape
    return x[:, :2, None, :, :].expand(batch, 2, 2, length, width).reshape(batch, 4, length, width)


def gpt2(q, k, v, bias):
    scores = q @ k.transpose(-2, -1) / math.sqrt(16)
    weights = scores.masked_fill(future(q), -math.inf).softmax(dim=-1)
    return (weights @ v).transpose(1, 2).reshape(q.shape[0], -1, 64)


def in_place(q, k, v, bias):
    scores = torch.matmul(q, k.mT)
    scores *= 0.25
    scores += bias
    scores.masked_fill_(future(q), -math.inf)
    return functional.softmax(scores, -1, dtype=torch.float32).to(v.dtype) @ v


def checkpointed(q, k, v, bias):
    return checkpoint(gpt2, q * 2, k, v, bias, use_reentrant=False)


def with_einsum(q, k, v, bias, first="b h i d, b h j d -> b h i j", second="...nm,...me->...ne"):
    return torch.einsum(second, (torch.einsum(first, q * 0.5, k) / 2).softmax(-1), v)


def lowered(q, k, v, bias, fill=-1e9):
    """The last query sees no key."""
    return (q @ repeated(k).mT / 4).masked_fill(future(q) == 0, fill).softmax(-1) @ repeated(v)


SPELLINGS = {
    "einsum": with_einsum,
    "lowered": lowered,
    "least float": lambda q, k, v, bias: torch.where(future(q), q @ k.mT, torch.finfo(q.dtype).min).softmax(-1) @ v,
    "call": lambda q, k, v, bias: sdpa(q, k, v),
    "causal call": lambda q, k, v, bias: sdpa(q, k, v, is_causal=True, scale=0.3),
    "masked call": lambda q, k, v, bias: sdpa(q, k, v, ~future(q)),
    "biased call": lambda q, k, v, bias: sdpa(q, k, v, bias),
    "grouped call": lambda q, k, v, bias: sdpa(q, k[:, :2], v[:, :2], enable_gqa=True),
    "one head of keys": lambda q, k, v, bias: sdpa(q, k[:, :1], v[:, :1]),
    "repeated heads": lambda q, k, v, bias: sdpa(q, repeated(k), repeated(v)),
    "tiled heads": lambda q, k, v, bias: sdpa(q, k[:, :2].repeat(1, 2, 1, 1), v[:, :2].repeat(1, 2, 1, 1)),
    "unpacked": lambda q, k, v, bias: sdpa(*torch.stack([q, k, v]).unbind(0)),
    "gpt2": gpt2,
    "in place": in_place,
    "checkpointed": checkpointed,
    "soft cap": lambda q, k, v, bias: (torch.tanh(q @ k.mT / 8) * 2 + bias).softmax(-1) @ v,
    "two biases": lambda q, k, v, bias: (q @ k.mT + bias + bias[0].T).softmax(-1) @ v,
    "viewed by heads": lambda q, k, v, bias: ((q @ k.mT).softmax(-1) @ v).view(8, -1),
    "written after": lambda q, k, v, bias: ((q @ k.mT).softmax(-1) @ v).mul_(2),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_replaced(name):
    assert compare(SPELLINGS[name], inputs()) == (["attention"], "")


@pytest.mark.parametrize("name", ["masked call", "repeated heads", "gpt2", "in place", "checkpointed", "lowered"])
def test_the_kernels_give_the_same(name, device):
    assert compare(SPELLINGS[name], inputs(place=device.place), tolerance=1e-3) == (["attention"], "")


@pytest.mark.parametrize(
    "function",
    [
        lambda *x: with_einsum(*x, first="bhid,bhjd->bhji"),
        lambda *x: with_einsum(*x, first="bhid,bhje->bhij"),
        lambda *x: with_einsum(*x, second="bhji,bhjd->bhid"),
        lambda *x: with_einsum(*x, second="bhij,bgjd->bhid"),
        lambda q, k, v, bias: with_einsum(q[..., :1], k, v, bias),
        lambda *x: lowered(*x, fill=-3.0),
        lambda q, k, v, bias: ((q @ k.mT).masked_fill(~future(q), -1e9) + 1e4 * bias).softmax(-1) @ v,
    ],
)
def test_a_near_einsum_or_fill_is_no_attention(function):
    assert compare(function, inputs()) == ([], "")


def whisper(q, k, v, bias):
    queries = (q.transpose(1, 2).flatten(2) * 0.3).view(2, -1, 4, 16).transpose(1, 2).contiguous()
    return sdpa(queries, k.contiguous(), v.contiguous(), scale=1.5)


def test_copies_of_the_operands_and_the_scaling_of_the_queries_are_spared():
    backend = Traced()
    assert compare(whisper, inputs(), backend=backend) == (["attention"], "")
    (call,) = (line for line in backend.codes[0].splitlines() if "attend(" in line)
    assert "attend(flatten, l_k_, l_v_," in call


def copies_and_overwrites(q, k, v, bias):
    rows, values = q.transpose(1, 2).flatten(2) + 1, v + 1
    queries, copy = (rows * 0.3).view(2, -1, 4, 16).transpose(1, 2), values.clone()
    rows.neg_()
    values.neg_()
    return sdpa(queries, k, copy, scale=1.0), rows, values


def copies_without_gradient(q, k, v, bias):
    with torch.no_grad():
        queries, keys = (q.transpose(1, 2).flatten(2) * 0.3).view(2, -1, 4, 16), k.clone()
    return sdpa(queries.transpose(1, 2), keys, v, scale=1.0)


@pytest.mark.parametrize("function", [copies_and_overwrites, copies_without_gradient])
def test_a_copy_that_matters_is_kept(function):
    assert compare(function, inputs()) == (["attention"], "")


def returns_weights(q, k, v, bias):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def writes_through_a_view(q, k, v, bias):
    scores = q @ k.mT
    scores[..., 0].mul_(3)
    return scores.softmax(-1) @ v


def assigns_a_column(q, k, v, bias):
    scores = q @ k.mT
    scores[..., 0] = 5
    return scores.softmax(-1) @ v


def overwrites_the_keys(q, k, v, bias):
    keys = k.detach() + 1
    scores = q.detach() @ keys.mT
    keys[:, 0].zero_()
    return scores.softmax(-1) @ v


def overwrites_the_mask(q, k, v, bias):
    mask = bias.detach() + 1
    scores = q @ k.mT + mask
    mask += torch.arange(6)
    return scores.softmax(-1) @ v


def overwrites_unrepeated_values(q, k, v, bias):
    values = v.clone()
    spread = repeated(values)
    values.neg_()
    return sdpa(q, repeated(k), spread)


def scores_without_gradient(q, k, v, bias):
    with torch.no_grad():
        scores = q @ k.mT
    return scores.softmax(-1) @ v


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def hooked(q, k, v, bias):
    scores = q @ k.mT
    scores.register_hook(lambda grad: grad * 2)
    return scores.softmax(-1) @ v


def transposes_in_place(q, k, v, bias):
    scores = q @ k.mT
    scores.transpose_(-1, -2)
    return scores.softmax(-1) @ v


def chooses_a_kernel(q, k, v, bias):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, k, v)


NEAR_MISSES = {
    "softmax over queries": lambda q, k, v, bias: (q @ k.mT).softmax(-2) @ v,
    "filled with a number": lambda q, k, v, bias: (q @ k.mT).masked_fill(future(q), -3.0).softmax(-1) @ v,
    "scaled after the bias": lambda q, k, v, bias: ((q @ k.mT + bias) * 0.5).softmax(-1) @ v,
    "masked after the softmax": lambda q, k, v, bias: ((q @ k.mT).softmax(-1) * bias) @ v,
    "detached": lambda q, k, v, bias: (q @ k.mT).detach().softmax(-1) @ v,
    "own gradient": lambda q, k, v, bias: Reversed.apply(q @ k.mT).softmax(-1) @ v,
    "float64": lambda q, k, v, bias: sdpa(q.double(), k.double(), v.double()),
    "broadcast queries": lambda q, k, v, bias: sdpa(q[:, :1], k, v),
    "vmapped": lambda q, k, v, bias: torch.vmap(lambda *x: (x[0] @ x[1].mT).softmax(-1) @ x[2])(
        q[None], k[None], v[None]
    ),
} | {
    function.__name__: function
    for function in (
        returns_weights,
        writes_through_a_view,
        assigns_a_column,
        overwrites_the_keys,
        overwrites_the_mask,
        overwrites_unrepeated_values,
        scores_without_gradient,
        hooked,
        transposes_in_place,
        chooses_a_kernel,
    )
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    assert compare(NEAR_MISSES[name], inputs())[0] == []


def test_a_kernel_that_the_caller_chose_is_left_alone():
    kinds, reasons = compare(SPELLINGS["call"], inputs(), around=sdpa_kernel(SDPBackend.MATH))
    assert not kinds
    assert "chooses" in reasons


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("name", ["biased call", "gpt2", "in place"])
def test_autocast(name, is_inside, place):
    def cast(function):
        def under_autocast(*arguments):
            with torch.autocast(place, torch.bfloat16):
                return function(*arguments)

        return under_autocast

    function, around = (cast(SPELLINGS[name]), lambda one: one) if is_inside else (SPELLINGS[name], cast)
    assert compare(function, inputs(place=place), around, tolerance=0.06) == (["attention"], "")


def test_a_row_hidden_by_the_lowest_float_stays_uniform_under_autocast(device):
    def attend(q, k, v, bias):
        with torch.autocast(device.place, torch.bfloat16):
            return (q @ k.mT + torch.full_like(bias, torch.finfo(torch.float32).min)).softmax(-1) @ v

    operands = [x.detach() for x in inputs(place=device.place)]
    assert compare(attend, operands, tolerance=0.02) == (["attention"], "")


def test_dropout_is_ours_alone_and_drops_its_share():
    def attend(q, k, v):
        return functional.dropout((q @ k.mT).softmax(-1), 0.25) @ v

    backend = Traced()
    zeros = torch.zeros(4, 4, 16, 16)
    with ws.emulate():
        compiled = torch.compile(attend, backend=backend, options={"warpsmith.force": True})
        weights = compiled(zeros, zeros, torch.eye(16).expand_as(zeros))
    assert "dropout(" not in backend.codes[0]
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert weights.max().item() == pytest.approx(1 / 16 / 0.75)


@pytest.mark.parametrize("name", ["repeated heads", "gpt2"])
def test_one_graph_serves_every_length(name):
    backend = Traced()
    compiled = torch.compile(SPELLINGS[name], backend=backend, dynamic=True, options={"warpsmith.force": True})
    with ws.emulate():
        for length in (6, 9, 20):
            operands = inputs(length)
            torch.testing.assert_close(compiled(*operands), SPELLINGS[name](*operands), rtol=1e-4, atol=1e-4)
    assert len(backend.codes) == 1
    assert sum(compiler.report().replaced.values()) == 1


@pytest.mark.parametrize("is_inside", [True, False])
def test_the_result_of_written_out_attention_may_be_written_to(is_inside):
    def attend(q):
        out = (q @ q.mT).softmax(-1) @ q
        return out.mul_(2) if is_inside else out

    def around(function):
        return lambda q: function(q).mul_(2)

    with ws.emulate():
        assert compare(attend, [torch.randn(1, 2, 6, 16, requires_grad=True)], around)[0] == ["attention"]
