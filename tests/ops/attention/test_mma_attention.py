"""Attention on mma.sync: as emulated PTX, and on a GPU that has no wgmma or poses as one."""

import pytest
import torch
from attending import assert_both_ways, assert_forward, packed, qkv
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, FP16, VIEWS, sound_binaries

import warpsmith as ws
from warpsmith.lab.correctness.checker import check
from warpsmith.ops.attention.cases import AttentionCase
from warpsmith.ops.attention.spec import ATTENTION_BACKWARD, backward_after
from warpsmith.runtime import registry
from warpsmith.runtime.device import KNOWN_GPUS, NOWHERE

MMA_GPUS = [gpu for gpu in KNOWN_GPUS.values() if gpu.has_only_mma_sync]


@pytest.fixture
def once(mma):
    """For what is the same on every architecture, and takes the emulator a compile of its own."""
    if mma.place == "cpu" and mma.arch != 80:
        pytest.skip("emulated for sm_80 only")
    return mma


def route(op, case, gpu):
    spec = registry.find_spec(op)
    return spec.route(spec.make(case, NOWHERE), gpu)


@pytest.mark.races
@pytest.mark.parametrize("d", [64, 128])
def test_any_lengths_and_windows(mma, d):
    lengths, sides = st.integers(65, 300), st.none() | st.integers(0, 200)

    @settings(max_examples=8)
    @given(lengths, st.integers(1, 300), sides, sides)
    def agrees(queries, keys, left, right):
        assert_both_ways(mma, ws.attention, *qkv(mma, queries, keys, d, heads=1), window=(left, right))

    agrees()


@pytest.mark.slow
@pytest.mark.parametrize(("d", "dv"), [(8, 40), (80, 80), (96, 64)])
def test_head_sizes(once, d, dv):
    assert_both_ways(once, ws.attention, *qkv(once, 150, 140, d, dv, heads=1), is_causal=True)


@pytest.mark.parametrize(("d", "dv"), [(256, 256), (192, 128)])
def test_wide_heads_forward(mma, d, dv):
    assert_forward(mma, ws.attention, *qkv(mma, 150, 140, d, dv, heads=1), is_causal=True)


@pytest.mark.parametrize("shares", [1, 3])
def test_grouped_heads_and_transposed_views(mma, shares):
    q, k, v = (mma.randn(2, 70, heads, 64).transpose(1, 2) for heads in (6, 2, 2))
    _, call = assert_forward(mma, ws.attention, q, k, v, enable_gqa=True, is_causal=True)
    assert ws.explain(ws.attention, q, k, v, enable_gqa=True, kernel="mma").copies == ()
    assert check(ATTENTION_BACKWARD, backward_after(call).using(f"mma:shares={shares}")).fault is None


def test_a_deterministic_backward_pass(mma):
    tensors = qkv(mma, 100, 700, heads=4, kv_heads=2)  # so each copy of dQ takes two tiles of keys, or one
    _, call = assert_forward(mma, ws.attention, *tensors, enable_gqa=True, window=(50, 550))
    call = backward_after(call).but(deterministic=True).using("mma:shares=1")
    assert check(ATTENTION_BACKWARD, call).fault is None
    assert torch.equal(call.run()[0], call.run()[0])


@pytest.mark.parametrize("view", ["stepped", "rows expanded", "one element in"])
def test_views(once, view):
    assert_both_ways(once, ws.attention, *(VIEWS[view](once, 2, 1, 70, 64) for _ in "qkv"))


def test_packed_sequences(mma):
    arguments = packed(mma, [70, 0, 1, 200, 5], [130, 4, 0, 66, 5], before=3, after=2)
    assert_both_ways(mma, ws.attention_varlen, *arguments, is_causal=True)


def test_padding_is_never_read(mma):
    q, k, v = qkv(mma, 100, 200, batch=3, heads=1)
    key_range = torch.tensor([[70, 131], [0, 0], [199, 200]], device=mma.place)
    for sample, (first, end) in enumerate(key_range.tolist()):
        for x in (k, v):
            x[sample, :, :first] = x[sample, :, end:] = torch.nan
    assert_both_ways(mma, ws.attention, q, k, v, key_range=key_range)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 4, 150, 200), (2, 1, 1, 200), (1, 1, 150, 1)], ids=str)
def test_boolean_masks(once, shape):
    mask = once.randn(*shape) > -0.5
    mask[..., 64:128] = False
    mask[0, ..., 128:] = True
    tensors = qkv(once, 150, 200, batch=2, heads=4, kv_heads=2)
    assert_both_ways(once, ws.attention, *tensors, attn_mask=mask, enable_gqa=True)


@pytest.mark.slow
def test_a_bias_a_softcap_sinks_and_dropout(once):
    bias = once.randn(1, 2, 150, 140)
    bias[..., 64:128], bias[..., 7, :] = -torch.inf, torch.finfo(FP16).min
    options = {"attn_mask": bias, "softcap": 2.0, "sinks": once.randn(2), "dropout_p": 0.3}
    assert_both_ways(once, ws.attention, *qkv(once, 150, 140), **options)


@pytest.mark.parametrize("size", [-128, 20, 20000])
def test_scores_that_are_large_or_keep_rising(mma, size):
    q, k, v = qkv(mma, 70, 200, heads=1)
    q[..., 0], k[..., 0] = size, torch.arange(200) // 20 * 16
    assert_both_ways(mma, ws.attention, q, k, v)


def test_a_querys_bits_do_not_depend_on_its_neighbours(mma):
    q, k, v = qkv(mma, 70, 200, heads=1)
    before = ws.attention(q, k, v, kernel="mma")
    q[:, :, 1::2] *= 500
    assert torch.equal(ws.attention(q, k, v, kernel="mma")[:, :, ::2], before[:, :, ::2])


def test_bfloat16(once):
    if once.arch < 80:
        with pytest.raises(NotImplementedError, match="take no bfloat16: use float16"):
            ws.attention(*qkv(once._replace(dtype=BF16), 70, 70), kernel="mma")
    else:
        assert_both_ways(once, ws.attention, *qkv(once._replace(dtype=BF16), 70, 70), is_causal=True)


@pytest.mark.parametrize("gpu", MMA_GPUS, ids=lambda gpu: gpu.name)
def test_an_ordinary_call_takes_it_with_tiles_that_fit(gpu):
    for op, widest in (("attention", 256), ("attention_backward", 128)):
        for d in range(8, widest + 1, 24):
            _, choice, problem, _, _ = route(op, AttentionCase(2, 8, 1000, d, mask="bias" if d % 16 else None), gpu)
            assert choice.kernel.name == "mma"
            assert all(step.shared_bytes <= gpu.shared_bytes for step in choice.plan(problem, gpu).launches)


def test_many_short_sequences_get_no_padded_accumulator():
    assert (
        route("attention_backward", AttentionCase(5000, 32, 20, 128), KNOWN_GPUS[80]).choice.kernel.name == "portable"
    )


@pytest.mark.parametrize("op", ["attention", "attention_backward"])
@pytest.mark.parametrize("arch", [75, 80, 120])
def test_its_code(op, arch):
    gpu = KNOWN_GPUS[arch]
    _, choice, problem, _, _ = route(op, AttentionCase(4, 16, 2048, 128, causal=True), gpu)
    binaries = sound_binaries(
        choice.plan(problem, gpu), spilled_bytes=24 if (op, arch) == ("attention_backward", 75) else 0
    )
    assert [one.matrix_instruction for one in binaries if "HMMA" in one.sass] == [
        f"HMMA.{1688 if arch < 80 else 16816}.F32"
    ]
