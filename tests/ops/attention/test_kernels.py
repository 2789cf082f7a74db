"""Each attention kernel against float64, forward and backward."""

import pytest
import torch
from attending import assert_both_ways, assert_forward, packed, qkv
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, FP16, FP32, VIEWS, Target, call_of

import warpsmith as ws
from warpsmith.lab.correctness.checker import verify
from warpsmith.runtime import registry


@pytest.mark.races
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2), (130, 200), (257, 129)])
def test_unequal_lengths(target, queries, keys, is_causal):
    assert_both_ways(target, ws.attention, *qkv(target, queries, keys, heads=1), is_causal=is_causal)


@pytest.mark.parametrize(("d", "dv"), [(8, 8), (80, 80), (96, 128), (128, 128), (192, 128), (64, 256), (256, 256)])
def test_head_sizes(target, d, dv):
    length = 70 if target.place == "cpu" else 333
    assert_both_ways(target, ws.attention, *qkv(target, length, length, d, dv, heads=1), is_causal=True)


@pytest.mark.parametrize(("dtype", "d"), [(FP16, 128), (FP32, 64), (FP32, 19), (FP32, 256), (BF16, 1)], ids=str)
def test_dtypes_and_odd_heads(device, dtype, d):
    assert_both_ways(device, ws.attention, *qkv(device._replace(dtype=dtype), 40, 50, d, heads=1))


def test_grouped_heads_and_transposed_views(target):
    q, k, v = (target.randn(2, 70, heads, 64).transpose(1, 2) for heads in (6, 2, 2))
    assert_both_ways(target, ws.attention, q, k, v, enable_gqa=True, is_causal=True)
    assert ws.attention(q, k, v, enable_gqa=True, kernel=target.kernel).stride() == q.stride()
    assert ws.explain(ws.attention, q, k, v, enable_gqa=True, kernel=target.kernel).copies == ()


@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view):
    assert_both_ways(device, ws.attention, *(VIEWS[view](device, 2, 1, 20, 16).resolve_neg() for _ in "qkv"))


@pytest.mark.parametrize("window", [(0, 0), (70, 0), (10, 150), (None, 3), (5, None)], ids=str)
def test_windows(target, window):
    assert_both_ways(target, ws.attention, *qkv(target, 300, 260, heads=1), window=window)


@pytest.mark.parametrize("options", [{"scale": 0}, {"scale": -0.3}, {"softcap": 1.5}, {"softcap": 1e9}], ids=str)
def test_scales_and_softcap_under_a_mask(target, options):
    assert_both_ways(target, ws.attention, *qkv(target, 70, 70, heads=1), is_causal=True, **options)


def test_scores_far_below_zero_with_keys_off_the_tile(target):
    q, k, v = qkv(target, 40, 77, heads=1)
    q[..., 0], k[..., 0] = 128, -128
    assert_both_ways(target, ws.attention, q, k, v)


def test_padding_and_queries_that_see_no_key(target):
    q, k, v = qkv(target, 150, 150, batch=4, heads=1)
    key_range = torch.tensor([[0, 150], [140, 150], [3, 70], [60, 60]], device=target.place)
    assert_both_ways(target, ws.attention, q, k, v, key_range=key_range, is_causal=True)
    out, lse = ws.attention(q, k, v, key_range=key_range, is_causal=True, return_lse=True, kernel=target.kernel)
    assert not out[1, :, :140].any()
    assert lse[3].isneginf().all()


def test_the_gradient_of_the_log_sum_exp_and_of_a_sum(target):
    changes = {"lse_grad": target.randn(1, 2, 70, dtype=FP32), "grad": target.randn().expand(1, 2, 70, 64)}
    assert_both_ways(target, ws.attention, *qkv(target, 70, 90), changes=changes)


@pytest.mark.parametrize("shape", [(2, 2, 40, 50), (40, 50), (2, 1, 1, 50), (2, 40, 1)], ids=str)
def test_masks_and_their_gradient(device, shape):
    tensors, mask = qkv(device, 40, 50, 16, batch=2, kv_heads=1), device.randn(*shape, dtype=FP32)
    assert_both_ways(device, ws.attention, *tensors, mask > 0, enable_gqa=True)
    mask = mask.masked_fill(mask > 1, -torch.inf)
    assert_both_ways(device, ws.attention, *tensors, mask, enable_gqa=True, changes={"wants_mask": True})


@pytest.mark.races
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": (30, 5)}], ids=str)
def test_packed_sequences_with_empty_ones_and_nan_around_them(target, options):
    arguments = packed(target, [2, 0, 5, 140, 9, 0], [5, 7, 2, 131, 0, 0], before=3, after=40)
    assert_both_ways(target, ws.attention_varlen, *arguments, **options)


@pytest.mark.parametrize("fault", ["too long", "falling", "beyond"])
def test_bad_offsets_give_nan(target, fault):
    q, k, v, q_offsets, k_offsets, max_q, max_k = packed(target, [20, 30], [20, 30])
    k_offsets[1] = {"too long": 40, "falling": -7, "beyond": 2**31 - 1}[fault]
    assert ws.attention_varlen(q, k, v, q_offsets, k_offsets, max_q, max_k, kernel=target.kernel).isnan().all()


def caches(device, lengths, size, page=None, d=64):
    """NaN past each length; and with a page size, in shuffled pages behind a table with rubbish past each length."""
    lengths = torch.tensor(lengths, device=device.place)
    is_past = torch.arange(size, device=device.place) >= lengths[:, None]
    k, v = (device.randn(len(lengths), 2, size, d).masked_fill(is_past[:, None, :, None], torch.nan) for _ in "kv")
    if page is None:
        return (k, v, lengths), {}
    table = torch.randperm(len(lengths) * size // page, device=device.place)
    k, v = (x.unflatten(2, (-1, page)).transpose(1, 2).flatten(0, 1)[table.argsort()] for x in (k, v))
    return (k, v, lengths), {"page_table": table.view(len(lengths), -1).masked_fill(is_past[:, ::page], -(2**30)).int()}


@pytest.mark.races
@pytest.mark.parametrize(("queries", "page", "parts"), [(1, None, 1), (1, 16, 3), (3, 48, 2), (30, None, 5)])
def test_decode_with_nan_past_each_length(device, queries, page, parts):
    tensors, options = caches(device, [288, 0, 2, 131], 288, page)
    q = device.randn(4, 6, queries, 64)
    assert_forward(device.using(f"parts={parts}"), ws.attention_decode, q, *tensors, **options)
    assert_forward(device, ws.attention_decode, q, *tensors, window=(100, None), softcap=3.0, **options)


def test_decode_of_a_length_or_a_page_outside_the_cache_gives_nan(device):
    (k, v, lengths), options = caches(device, [64] * 4, 64, 16)
    lengths[0], lengths[1], options["page_table"][2, 1] = 65, -1, 16
    result = ws.attention_decode(device.randn(4, 2, 1, 64), k, v, lengths, **options)
    assert result.isnan().flatten(1).all(1).tolist() == [True, True, True, False]


def test_few_queries_with_a_mask_are_split(device):
    tensors, mask = qkv(device, 3, 300, heads=4, kv_heads=2), device.randn(1, 4, 3, 300)
    assert ws.explain(ws.attention, *tensors, mask, enable_gqa=True).kernel == "split"
    assert_forward(device._replace(kernel="split:parts=3"), ws.attention, *tensors, mask, enable_gqa=True)


@settings(max_examples=12)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 50), st.integers(0, 50)), min_size=1, max_size=3),
    window=st.tuples(*[st.none() | st.integers(0, 40)] * 2),
    is_causal=st.booleans(),
)
def test_any_band_in_small_tiles(lengths, window, is_causal):
    target = Target("cpu", "portable:kept=32,streamed=16", FP32)
    arguments = packed(target, *zip(*lengths, strict=True), d=8, heads=1, after=1)
    assert_both_ways(target, ws.attention_varlen, *arguments, window=window, is_causal=is_causal)


@pytest.mark.parametrize("settings", ["consumers=2", "consumers=3,keys=64,q_stages=1,stages=4", "consumers=3"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_more_tiles_than_blocks(hopper, settings, is_causal):
    assert_forward(
        hopper.using(settings), ws.attention, *qkv(hopper, 1100, 1100, batch=3, heads=17), is_causal=is_causal
    )


@pytest.mark.heavy
def test_a_batch_above_65535(gpu):
    q, k, v = (x.requires_grad_() for x in qkv(gpu, 20, 20, 8, batch=70000, heads=1))
    out = ws.attention(q, k, v, kernel=gpu.kernel)
    spec, call = call_of(ws.attention, q[-3:], k[-3:], v[-3:])
    assert verify(spec, call, out[-3:]).fault is None
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), v)[0][-3:] for y in (out, call.run())))


@pytest.mark.heavy
@pytest.mark.huge
def test_offsets_beyond_32_bits(target):
    memory = torch.empty(2**32 + 2**20, dtype=target.dtype, device=target.place)  # only the pages in use are touched
    q, k, v = (memory.as_strided((2, 1, 17, 64), (64, 0, 2**28, 1), 128 * i).normal_() for i in range(3))
    assert_both_ways(target, ws.attention, q, k, v)


@pytest.mark.parametrize("op", ["attention", "attention_backward"])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_spec_passes_pytorch_and_fails_what_is_wrong(op, dtype):
    spec = registry.find_spec(op)
    call = spec.make(spec.case((1, 2, 256, 64), dtype), torch.device("cpu"))
    results = call.run()
    results = list(results[:3]) if isinstance(results, tuple) else [results]
    assert verify(spec, call, tuple(results)).fault is None
    for i, right in enumerate(results):
        one_wrong = right.contiguous().clone()
        one_wrong.view(-1)[right.abs().argmax()] *= 1.25
        for wrong in (torch.zeros_like(right), one_wrong, *[right.half().float()] * (dtype == "fp32")):
            assert verify(spec, call, (*results[:i], wrong, *results[i + 1 :])).fault is not None
