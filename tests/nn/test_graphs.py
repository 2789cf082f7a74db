"""What the recogniser finds in a graph, and the near misses that it must not."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from warpsmith.nn.graphs.attention import match_attention
from warpsmith.nn.graphs.formulas import match_activation, match_gating, match_norm
from warpsmith.nn.graphs.loss import match_loss
from warpsmith.nn.graphs.nodes import source
from warpsmith.nn.graphs.rotation import match_rotation
from warpsmith.nn.graphs.tracing import Blank, Modes, UntraceableError, trace
from warpsmith.ops.elementwise.gates import Gate

ROWS = (-1, -2, 8)


def traced(function, dtype=torch.bfloat16, **shapes):
    """The node of its result, and that of its first input."""

    def run(tracer):
        return function(*(tracer.input(name, Blank(one, dtype, torch.device("cpu"))) for name, one in shapes.items()))

    graph, result = trace(run, Modes(True, None))
    return result, next(iter(graph.nodes))


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


NORMS = {
    "cast first": (lambda x, w: w * rms(x.float()).to(x.dtype), {}),
    "cast last": (lambda x, w: (rms(x.float()) * w).type_as(x), {}),
    "plus one": (lambda x, w: (rms(x.float()) * (1.0 + w.float())).type_as(x), {"offset": 1}),
    "divided": (lambda x, w: x / ((x * x).sum(2, keepdim=True) / x.shape[-1] + 1e-6).sqrt() * w, {}),
    "no weight": (lambda x, w: rms(x), {"weight": None}),
    "PyTorch's": (lambda x, w: functional.rms_norm(x, (8,), w, 1e-6), {}),
    "in place": (lambda x, w: rms(x).mul_(w), {}),
    "centred": (lambda x, w: rms(x - x.mean(-1, keepdim=True)) * w, {"is_centred": True}),
}


@pytest.mark.parametrize(("function", "fields"), NORMS.values(), ids=NORMS)
def test_each_spelling_of_a_norm(function, fields):
    found = match_norm(*traced(function, x=ROWS, w=(8,)))._asdict()
    expected = {"weight": "w", "offset": 0, "is_centred": False, "eps": pytest.approx(1e-6)} | fields
    assert {name: found[name] for name in expected} == expected


NOT_NORMS = {
    "plus two": lambda x, w: rms(x) * (2 + w),
    "scaled": lambda x, w: 1.0001 * rms(x) * w,
    "eps outside": lambda x, w: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6) * w,
    "a sum": lambda x, w: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6) * w,
    "another dimension": lambda x, w: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6) * w,
    "detached": lambda x, w: x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + 1e-6) * w,
    "rounded": lambda x, w: rms(x.half()).to(x.dtype) * w,
    "by its length": lambda x, w: rms(x) * w * x.shape[1],
    "clamped": lambda x, w: (rms(x) * w).clamp(-1e4, 1e4),
}


@pytest.mark.parametrize("function", NOT_NORMS.values(), ids=NOT_NORMS)
def test_what_is_nearly_a_norm(function):
    assert match_norm(*traced(function, x=ROWS, w=(8,))) is None


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: rms(x) if x.shape[1] < 4096 else x, "size"),
        (lambda x: rms(x) if x.sum() > 0 else x, "raised"),
        (lambda x: rms(Reversed.apply(x)), "gradient"),
        (lambda x: rms(x.mul_(1)), "in place"),
        (lambda x, kept=torch.ones(8): rms(x) * kept, "not given"),  # noqa: B008
    ],
)
def test_what_a_graph_cannot_tell(function, words):
    with pytest.raises(UntraceableError, match=words):
        traced(function, x=ROWS)


@pytest.mark.parametrize(("cubic", "expected"), [(0.044715, "gelu_tanh"), (0.04472, None)])
def test_an_activation_written_out(cubic, expected):
    def gelu(x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * torch.pow(x, 3.0))))

    assert match_activation(*traced(gelu, x=ROWS)) == expected


@pytest.mark.parametrize(
    "gate",
    [Gate("gelu", "up_first"), Gate("relu", "gate_first"), Gate("silu", "interleaved", 1.75, 7.0, 1.0)],
    ids=str,
)
def test_gates(gate):
    assert match_gating(traced(lambda x: gate.in_pytorch(x, None), x=ROWS)[0]).formula == gate
    assert match_gating(traced(lambda x: gate.in_pytorch(x, None) + 1e-9, x=ROWS)[0]) is None


def halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]


def unzipped(x, cos, sin):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], cos[:, None, :, :4], sin[:, None, :, :4]
    return torch.cat((even * cos - odd * sin, odd * cos + even * sin), -1)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (halves, ("cos", "channels", "halves")),
        (lambda x, cos, sin: halves(x.float(), sin, cos).to(x.dtype), ("sin", "channels", "halves")),
        (unzipped, ("cos", "first_half", "unzipped")),
        (lambda x, cos, sin: halves(x, cos, -sin), None),
        (lambda x, cos, sin: halves(x, cos, sin) + 1e-30, None),
    ],
)
def test_rotations(function, expected):
    found = match_rotation(traced(function, x=(-1, -2, -3, 8), cos=(-1, -3, 8), sin=(-1, -3, 8))[0])
    assert (found and (found.cos, found.tables, found.pairing)) == expected


def written_out(q, k, v, mask, dim=-1, outer=1.0):
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    scores = 30 * torch.tanh((q * 0.5) @ k.transpose(-1, -2) / 30) + mask
    return (outer * scores if outer != 1 else scores).softmax(dim, dtype=torch.float32).to(q.dtype) @ v


ATTENDED = {"q": (-1, 4, -2, 8), "k": (-1, 2, -3, 8), "v": (-1, 2, -3, 8), "mask": (-1, 1, -2, -3)}


def test_attention_written_out():
    found = match_attention(traced(written_out, **ATTENDED)[0])
    assert [one.target for one in (found.query, found.key, found.value, *found.added)] == list(ATTENDED)
    assert (found.scale, found.softcap) == (pytest.approx(0.5), 30)


@pytest.mark.parametrize("change", [{"dim": -2}, {"outer": 2.0}], ids=str)
def test_what_is_nearly_attention(change):
    assert match_attention(traced(lambda *inputs: written_out(*inputs, **change), **ATTENDED)[0]) is None


def result_of(function, *inputs):
    *_, output = make_fx(function, pre_dispatch=True, tracing_mode="fake")(*inputs).graph.nodes
    return source(output.args[0])


def test_attention_in_a_graph_of_make_fx():
    def causal(q, k, v, hidden):
        return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(hidden, -math.inf).softmax(-1) @ v

    found = match_attention(result_of(causal, *torch.ones(3, 2, 2, 5, 4), torch.ones(5, 5, dtype=torch.bool)))
    assert (found.scale, found.hidden.op, len(found.inside)) == (0.5, "placeholder", 5)


@pytest.mark.parametrize("is_shifted", [False, True])
def test_an_output_layer_and_its_loss(is_shifted):
    def loss(x, weight, bias, target):
        logits = 30 * torch.tanh(functional.linear(x, weight, bias) * 2 / 30)
        logits = logits.roll(1, 1) if is_shifted else logits
        return functional.cross_entropy(logits.float().view(-1, 7), target, reduction="sum")

    found = match_loss(result_of(loss, torch.ones(2, 3, 4), torch.ones(7, 4), torch.ones(7), torch.ones(6).long()))
    expected = (pytest.approx(2), 30, "sum")
    assert (found and (found.scale, found.softcap, found.reduction)) == (None if is_shifted else expected)
