"""The kernels of a decoding step, each against float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import HALF, sound_binaries
from torch.nn import functional

import warpsmith as ws
from warpsmith.ops.decoding import attending, mixing, normalizing, projecting, sampling
from warpsmith.ops.decoding.attending import Cache, Projected, Rope, attend
from warpsmith.ops.decoding.mixing import Stack, mix, route
from warpsmith.ops.decoding.normalizing import normalize
from warpsmith.ops.decoding.projecting import Matrix, RmsNorm, project
from warpsmith.ops.decoding.sampling import FAILED, Sequences, Settings
from warpsmith.ops.elementwise.gates import Gate
from warpsmith.ops.quantized.int4.spec import int4_by_pytorch
from warpsmith.runtime.device import KNOWN_GPUS
from warpsmith.runtime.dispatch import mode

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture
def normal(device):
    def make(*shape, dtype=HALF):
        return torch.randn(shape, device=device.place).to(dtype)

    return make


def assert_near(found, exact, dtype, units=2):
    """Within a few roundings of each element and of a typical one."""
    bound = units * torch.finfo(dtype).eps * (exact.abs() + exact.square().mean(-1, keepdim=True).sqrt())
    assert found.dtype == dtype
    assert ((found.double() - exact).abs() <= bound).all()


def stored(weight, kind):
    """In that format, and the values that it then stands for."""
    if kind == "dense":
        return weight, weight.double()
    if kind == "int4":
        packed = int4_by_pytorch(weight)
        return packed, packed.dequantize().double()
    packed = ws.quantize(weight, kind, "row")
    return packed, packed.data.double() * packed.scale


def normed(x, norm):
    if norm is None:
        return x.double()
    return functional.rms_norm(x.double(), x.shape[-1:], norm.gain.double() + norm.offset, norm.eps)


@pytest.mark.parametrize(
    ("kind", "dtype", "m", "k", "widths", "offset"),
    [
        ("dense", HALF, 1, 2184, (48, 19, 16), 0),
        ("dense", HALF, 13, 520, (260, 32), 1),
        ("dense", FP16, 64, 136, (35,), None),
        ("int8", HALF, 3, 1168, (40, 24), 0),
        ("int8", FP16, 17, 272, (150,), None),
        ("e4m3", HALF, 2, 400, (33,), 1),
        ("e4m3", FP16, 8, 144, (16,), None),
        ("int4", HALF, 5, 1160, (72, 16, 30), 0),
        ("int4", FP16, 33, 384, (200,), None),
    ],
)
def test_projections_share_a_norm(normal, kind, dtype, m, k, widths, offset):
    x = 3 * normal(m, 1, k, dtype=dtype)
    norm = None if offset is None else RmsNorm(normal(k), 0.5, offset)
    weights = [stored(normal(n, k, dtype=dtype) / 8, kind) for n in widths]
    biases = [normal(n, dtype=dtype) if i != 1 else None for i, n in enumerate(widths)]
    results = project(x, [Matrix(weight, bias) for (weight, _), bias in zip(weights, biases, strict=True)], norm)
    for found, (_, values), bias in zip(results, weights, biases, strict=True):
        assert_near(found, normed(x, norm) @ values.T + (0 if bias is None else bias.double()), dtype)


@pytest.mark.parametrize(("kind", "m"), [("dense", 1), ("int8", 9), ("int4", 3)])
def test_turing_projects_in_float16(kind, m):
    x, (weight, values) = torch.randn(m, 1168).half(), stored(torch.randn(70, 1168).half() / 8, kind)
    with ws.emulate(gpu="sm_75"):
        (found,) = project(x, [Matrix(weight)])
    assert_near(found, x.double() @ values.T, FP16)
    assert [projecting.format_of(x.to(one), one, KNOWN_GPUS[75]) for one in (FP16, BF16)] == ["Dense", None]


@pytest.mark.parametrize(("kind", "m", "n"), [("dense", 1, 144), ("dense", 16, 19), ("int8", 4, 40), ("int4", 9, 48)])
def test_a_gate_and_its_factor_may_share_a_weight(normal, kind, m, n):
    x, norm, bias = normal(m, 656), RmsNorm(normal(656), 1e-6), normal(2 * n)
    weight, values = stored(normal(2 * n, 656) / 25, kind)
    halves = [Matrix(weight, bias, range(n, 2 * n)), Matrix(weight, bias, range(n))]
    (found,) = project(x, halves, norm, "silu", is_gated=True)
    up, gate = (normed(x, norm) @ values.T + bias.double()).chunk(2, -1)
    assert_near(found, functional.silu(gate) * up, HALF, units=4)


@pytest.mark.parametrize("m", [1, 20])
def test_a_residual_is_added_last(normal, m):
    x, weight, residual = normal(m, 2 * 1032)[:, 1:1033], normal(70, 1032) / 32, normal(m, 70)
    (found,) = project(x, [Matrix(weight)], activation="relu", residual=residual)
    assert_near(found, (x.double() @ weight.double().T).relu() + residual, HALF, units=1)


@pytest.mark.parametrize(
    ("kind", "m", "k", "config"),
    [
        ("dense", 50, 648, projecting.Config(64, 64, 1, 2, 1, 4)),
        ("int8", 13, 1040, projecting.Config(16, 32, 2, 2, 1, 3)),
        ("int4", 32, 256, projecting.Config(32, 64, 2, 3, 2, 2)),  # one slice is empty
    ],
)
def test_a_cluster_shares_out_k(normal, device, kind, m, k, config):
    if device.place != "cpu" and device.arch < 90:
        pytest.skip("clusters need sm_90")
    x, norm, bias, residual = normal(m, k), RmsNorm(normal(k), 1e-6), normal(80), normal(m, 80)
    (gate, gate_values), (up, up_values) = (stored(normal(80, k) / 25, kind) for _ in "gu")
    (found,) = project(x, [Matrix(gate, bias), Matrix(up)], norm, "silu", is_gated=True, config=config)
    rows = normed(x, norm)
    assert_near(found, functional.silu(rows @ gate_values.T + bias) * (rows @ up_values.T), BF16, units=4)
    (found,) = project(x, [Matrix(up, bias)], residual=residual, config=config)
    assert_near(found, x.double() @ up_values.T + bias + residual, BF16, units=1)


@pytest.mark.parametrize(("dtype", "width"), [(FP16, 1152), (torch.float32, 35)])
def test_a_norm_of_its_own(normal, dtype, width):
    x, residual = 30 * normal(2, 3, 1, width, dtype=dtype) + 10
    gain, bias = normal(2, width, dtype=dtype)
    found = normalize(x, gain, 50.0, 1, residual=residual)
    assert_near(found, normed(x, RmsNorm(gain, 50.0, 1)) + residual, dtype)
    found = normalize(x, None, 50.0, is_centred=True, bias=bias)
    assert_near(found, functional.layer_norm(x.double(), (width,), None, bias.double(), 50.0), dtype)


@pytest.mark.parametrize(
    ("dtype", "experts", "top", "renormalizes"),
    [(BF16, 128, 8, True), (torch.float32, 60, 3, False), (FP16, 5, 5, True)],
)
def test_routing_is_a_softmax_and_the_top_k(normal, dtype, experts, top, renormalizes):
    logits = (2 * normal(5, experts, dtype=dtype)).round()  # with ties, and zeros of both signs
    logits[1] = -logits[1].abs() - 200
    logits[2, 1:], logits[3, 2] = -math.inf, math.nan
    shares, chosen = route(logits, top, renormalizes, torch.float32)
    plain = [0, 1, 2, 4]
    order = logits.double().sort(descending=True, stable=True).indices[:, :top]
    exact = logits.double().softmax(1).gather(1, order)
    exact = exact / exact.sum(1, keepdim=True) if renormalizes else exact
    assert torch.equal(chosen[plain], order[plain])
    assert_near(shares[plain], exact[plain], torch.float32, units=8)
    assert shares[3].isnan().all()
    assert len(set(chosen[3].tolist()) & set(range(experts))) == top


@pytest.mark.parametrize(
    ("dtype", "tokens", "top", "experts", "gate", "features"),
    [
        (BF16, 1, 3, 9, Gate("silu", "gate_first"), "residual"),
        (BF16, 3, 2, 7, Gate("silu", "interleaved", 1.702, 1.0, 1.0), "transposed bias"),
        (FP16, 40, 2, 2, Gate("gelu_tanh", "up_first"), "bias residual"),
        (torch.float32, 9, 2, 3, Gate("relu", "gate_first"), "transposed"),
    ],
)
def test_experts_are_mixed(normal, dtype, tokens, top, experts, gate, features):
    """Some choices name no expert, some name one twice, and nobody chooses the last, whose weights are NaN."""
    hidden, inner = (136, 40) if dtype.itemsize == 2 else (67, 21)
    x, shares = normal(tokens, hidden, dtype=dtype), normal(tokens, top, dtype=dtype)
    chosen = torch.randint(experts - 1, (tokens, top), device=x.device)
    chosen[1:2], chosen[2:3, 0], chosen[3:4, 1] = chosen[0, 0].item(), -1, experts
    stacks = []
    for n, k in ((2 * inner, hidden), (hidden, inner)):
        weight = normal(experts, n, k, dtype=dtype) / math.sqrt(k)
        weight[-1] = math.nan
        bias = normal(experts, n, dtype=dtype) if "bias" in features else None
        stacks.append(Stack(weight.mT.contiguous().mT if "transposed" in features else weight, bias))
    residual = normal(tokens, hidden, dtype=dtype) if "residual" in features else None

    found = mix(x, chosen, shares, *stacks, gate, residual)

    exists = (chosen >= 0) & (chosen < experts)

    def through(stack, rows):
        bias = 0 if stack.bias is None else stack.bias[chosen * exists]
        return (stack.weight[chosen * exists].double() @ rows[..., None])[..., 0] + bias

    outputs = through(stacks[1], gate.in_pytorch(through(stacks[0], x.double()[:, None]), None))
    exact = (outputs * (shares * exists)[..., None]).sum(1) + (0 if residual is None else residual)
    assert_near(found, exact, dtype, units=8 if dtype.itemsize == 4 else 2)


def test_experts_as_they_are_compiled():
    with ws.emulate("sm_90"):
        normal = lambda *shape, dtype=BF16: torch.randn(shape).to(dtype)  # noqa: E731
        test_routing_is_a_softmax_and_the_top_k(normal, BF16, 128, 8, True)
        test_experts_are_mixed(normal, BF16, 4, 2, 9, Gate("silu", "gate_first"), "bias residual")


def rotated(x, norm, rope):
    x = normed(x, norm)
    if rope is None:
        return x
    cos, sin, width = rope.cos[:, None].double(), rope.sin[:, None].double(), rope.cos.shape[1]
    part = x[..., :width]
    if rope.pairs_neighbours:
        partner = torch.stack([-part[..., 1::2], part[..., 0::2]], -1).flatten(-2)
    else:
        partner = torch.cat([-part[..., width // 2 :], part[..., : width // 2]], -1)
    return torch.cat([part * cos + partner * sin, x[..., width:]], -1)


@pytest.mark.parametrize(
    ("dtype", "lengths", "heads", "group", "width", "features"),
    [
        (BF16, [299], 1, 4, 64, "halves shown"),
        (BF16, [0, 1, 130], 2, 3, 32, "norm neighbours added"),
        (FP16, [170], 1, 1, 80, "partial window sinks softcap"),
        (torch.float32, [70, 70], 1, 18, 8, "shown"),
    ],
)
def test_attention_appends_to_the_cache(normal, dtype, lengths, heads, group, width, features):
    batch, capacity = len(lengths), 300
    packed = normal(batch, heads * (group + 2), width, dtype=dtype)
    q, k, v = packed.split([heads * group, heads, heads], 1)
    turning = 48 if "partial" in features else width
    tables = normal(2, batch, turning, dtype=dtype).clamp(-1, 1)
    rope = None if features == "shown" else Rope(*tables, "neighbours" in features)
    norms = [RmsNorm(normal(width, dtype=dtype) / 4, 0.1, 1) if "norm" in features else None for _ in "qk"]
    keys, values = normal(2, batch, heads, capacity, width, dtype=dtype)
    lengths = torch.tensor(lengths, device=q.device)
    age = lengths[:, None] - torch.arange(capacity, device=q.device)
    keys[(age <= 0)[:, None].expand(-1, heads, -1)] = values[(age <= 0)[:, None].expand(-1, heads, -1)] = math.nan
    window = 100 if "window" in features else None
    mask = normal(batch, capacity) > 0 if "shown" in features else normal(1, capacity) if "added" in features else None
    sinks = 3 + normal(heads * group) if "sinks" in features else None
    softcap = 2.0 if "softcap" in features else None
    before = keys.clone()

    operands = Projected(q, norms[0], rope), Projected(k, norms[1], rope), Projected(v)
    found = attend(*operands, Cache(keys, values, lengths, window), 0.2, mask, softcap, sinks)

    sequences = torch.arange(batch, device=q.device)
    assert_near(keys[sequences, :, lengths], rotated(k, norms[1], rope), dtype)
    assert torch.equal(values[sequences, :, lengths], v)
    before[sequences, :, lengths] = keys[sequences, :, lengths]
    torch.testing.assert_close(keys, before, rtol=0, atol=0, equal_nan=True)
    scores = 0.2 * rotated(q, norms[0], rope).unflatten(1, (heads, group)) @ keys.double().mT
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    sees = (age >= 0) & (age < (window or capacity)) & (mask if "shown" in features else True)
    scores = (scores + mask if "added" in features else scores).where(sees[:, None, None], -math.inf)
    sink = scores.new_full((*scores.shape[:-1], 1), -math.inf)
    weights = torch.cat([scores, sink if sinks is None else sinks.view(heads, group, 1).expand_as(sink)], -1).softmax(
        -1
    )[..., :-1]
    assert_near(
        found, (weights @ values.double().nan_to_num()).flatten(1, 2), dtype, units=8 if dtype.itemsize == 4 else 4
    )


def test_a_mask_that_the_sequences_share_is_not_copied(normal, monkeypatch):
    given = []
    monkeypatch.setattr(attending, "launch", lambda make, problem, operands: given.extend(operands))
    x, keys, mask = Projected(normal(3, 1, 16)), normal(3, 1, 8, 16), normal(1, 8) > 0
    attend(x, x, x, Cache(keys, keys, None), 1.0, mask.expand(3, 8))
    assert mask.data_ptr() in [one.data_ptr() for one in given if torch.is_tensor(one)]


def test_attention_as_it_is_compiled():
    """Triton's interpreter allows more than its compiler, and has no layouts to get wrong."""
    with ws.emulate("sm_90"):
        normal = lambda *shape, dtype=BF16: torch.randn(shape).to(dtype)  # noqa: E731
        test_attention_appends_to_the_cache(normal, BF16, [3, 200], 1, 4, 64, "norm halves shown sinks softcap")


def started(logits, settings, seen=(), ends=(), capacity=4):
    sequences = Sequences.blank(*logits.shape, capacity, logits.device)
    seen = torch.tensor(seen, dtype=torch.int64, device=logits.device)
    sequences.start(settings, seen.expand(len(logits), -1), ends, 0, sequences.lengths + 7)
    return sequences


@pytest.mark.parametrize(("dtype", "vocabulary"), [(BF16, 8200), (torch.float32, 1027)])
def test_greedy_is_argmax(normal, dtype, vocabulary):
    logits = normal(4, vocabulary, dtype=dtype).round()
    logits[1] = -logits[1].abs() - 1
    logits[2, 1025], logits[3] = math.nan, -math.inf
    sequences = started(logits, Settings())
    sequences.advance(logits)
    assert sequences.tokens.tolist() == sequences.history[:, 1].tolist() == logits.argmax(-1).tolist()
    assert (sequences.lengths.tolist(), sequences.positions.tolist()) == ([1] * 4, [8] * 4)


def test_a_sequence_ends_and_is_padded(device):
    logits = torch.tensor([[5.0, 4, 3, 2.9, -1, 4.5]], device=device.place)
    sequences = started(logits, Settings(penalty=2, shortest=3, pad=99), seen=[0, 77], ends=[5, 6])
    ends = []
    for _ in range(4):
        sequences.advance(logits)
        ends.append(sequences.has_ended.item())
    assert sequences.history[0, 1:].tolist() == [1, 2, 5, 99]
    assert ends == [0, 0, 1, 1]


def test_nothing_is_drawn_from_nan(normal):
    logits = normal(3, 16)
    logits[0, 3], logits[1] = math.nan, -math.inf
    sequences = started(logits, Settings(temperature=1))
    sequences.advance(logits)
    assert sequences.lengths.tolist() == [1, 1, 1]
    assert (sequences.history[:, 1] == FAILED).tolist() == [True, True, False]


def distribution(logits, settings):
    """By a sort, in float64. Tokens that tie share what is kept of them."""
    scores = logits.double() / settings.temperature
    if settings.top_k < len(scores):
        scores = scores.where(scores >= scores.topk(settings.top_k).values[-1], -math.inf)
    ordered, order = scores.softmax(0).sort(descending=True)
    kept = ordered * (ordered.cumsum(0) - ordered < settings.top_p) * (ordered >= settings.min_p * ordered[0])
    _, tie, counts = ordered.unique(return_inverse=True, return_counts=True)
    kept = (torch.zeros_like(kept).index_add(0, tie, kept)[: len(counts)] / counts)[tie]
    return torch.zeros_like(kept).index_copy(0, order, kept / kept.sum())


def seeds_for(points):
    """Those whose first random numbers are these, from 0 to 1: SplitMix64 run backwards."""
    seeds = []
    for point in points:
        bits = int(point * 2**64)
        for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
            bits = (bits ^ bits >> shift ^ bits >> 2 * shift) * pow(factor, -1, 2**64) % 2**64
        seeds.append((bits - 0x9E3779B97F4A7C15 + 2**63) % 2**64 - 2**63)
    return torch.tensor(seeds)


@pytest.mark.parametrize(
    "settings",
    [
        Settings(1.5),
        Settings(2, top_k=4),
        Settings(1, top_p=0.7),
        Settings(3, min_p=0.5),
        Settings(0.7, top_k=9, top_p=0.9, min_p=0.01),
        Settings(1, top_p=0),
    ],
    ids=lambda settings: "-".join(map(str, settings[:4])),
)
def test_draws_follow_the_distribution(normal, settings):
    """With evenly spaced random numbers, each token is drawn as often as it is likely, to within one."""
    draws, vocabulary = (24, 200) if mode.emulating else (2000, 128256)
    logits = (4 * normal(vocabulary)).round() / 2
    logits[17] = logits.max() + 0.5
    sequences = started(logits.expand(draws, -1), settings)
    sequences.seeds.copy_(seeds_for((i + 0.5) / draws for i in range(draws)))
    sequences.advance(logits.expand(draws, -1))
    expected = draws * distribution(logits, settings._replace(top_p=max(settings.top_p, 1e-9)))
    counts = sequences.tokens.bincount(minlength=vocabulary)
    assert ((counts - expected).abs() < 1).all()


@pytest.mark.parametrize("arch", KNOWN_GPUS)
def test_the_kernels_build_for_each_gpu(monkeypatch, arch):
    """At the sizes of an 8B model, whose tensors here have no memory."""
    gpu, plans = KNOWN_GPUS[arch], []
    for module in (attending, mixing, normalizing, projecting, sampling):
        monkeypatch.setattr(module, "launch", lambda make, problem, _: plans.append(make(gpu, *problem)))

    def blank(*shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device="meta")

    q, kv, keys = Projected(blank(2, 32, 128)), Projected(blank(2, 8, 128)), blank(2, 8, 4096, 128)
    if arch in (75, 90):
        attend(q, kv, kv, Cache(keys, keys, blank(2, dtype=torch.int64)), 1.0, blank(2, 4096, dtype=torch.bool))
        Sequences.blank(2, 128256, 8, "meta").advance(blank(2, 128256))
        normalize(blank(2, 4096), blank(4096), 1e-5, residual=blank(2, 4096))
        stacks = Stack(blank(8, 4096, 28672).mT, blank(8, 28672)), Stack(blank(8, 4096, 14336))
        mix(blank(64, 4096), blank(64, 2, dtype=torch.int64), blank(64, 2), *stacks, Gate("silu", "interleaved"))
    for rows in (1, 64) if arch >= 80 else ():
        project(blank(rows, 4096), [Matrix(blank(14336, 4096))] * 2, RmsNorm(blank(4096), 1e-5), "silu", True)
    for plan in plans:
        spilled_bytes = 0 if arch >= 80 else math.inf  # on sm_75 Triton has no tensor cores
        for binary in sound_binaries(plan, spilled_bytes, loads_early=True):
            assert ("launch_dependents" in binary.ptx) == (arch >= 90 and "sample" not in binary.name)


@given(
    st.sampled_from(list(KNOWN_GPUS)),
    st.sampled_from(["Dense", "Int8", "Int4"]),
    st.integers(1, 64),
    st.integers(1, 4000),
    st.integers(1, 300_000),
    st.booleans(),
)
def test_every_projection_has_a_config_that_fits(arch, name, m, k, n, is_gated):
    parts = (projecting.Part(0, 0, n, False),) * 2
    problem = projecting.Problem(BF16, name, m, 8 * k, 0, parts, "times_gain", None, is_gated, False)
    (launch,) = projecting.plan_projection(KNOWN_GPUS[arch], problem).launches
    assert launch.shared_bytes <= KNOWN_GPUS[arch].shared_bytes
    assert 32 <= launch.block[0] <= 512
