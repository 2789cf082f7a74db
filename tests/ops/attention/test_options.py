"""Masks in memory, dropout, sinks and wide heads, on each kernel. With no GPU, Hopper's run as PTX."""

import pytest
import torch
from attending import assert_both_ways, assert_forward, packed, qkv
from support import BF16, FP16, FP32, Target, call_of
from torch.nn.functional import scaled_dot_product_attention as sdpa

import warpsmith as ws
from warpsmith.lab.correctness.checker import check, same_bits
from warpsmith.ops.attention.spec import backward_after
from warpsmith.runtime import registry
from warpsmith.runtime.device import SMALL_H100
from warpsmith.runtime.dispatch import emulating

CPU = Target("cpu", dtype=FP32)


@pytest.fixture
def ptx():
    torch.manual_seed(0)
    with emulating(SMALL_H100):
        yield Target("cpu", "hopper")


def documents(target, shape, size=150):
    """Empty, full and partial blocks, which differ by sample and by head."""
    *leading, queries, keys = shape
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    sizes = size + 45 * torch.arange(torch.Size(leading).numel()).view(*leading, 1, 1)
    return ((i // sizes == j // sizes) & ((j < 128) | ((i + j) % 7 != 0))).to(target.place)


def as_bias(target, seen, dtype=BF16):
    return target.randn(*seen.shape, dtype=dtype).masked_fill(~seen, -torch.inf)


def grouped_under_documents(target):
    length = 400 if target.kernel else 90  # the interpreter is slow, and has small tiles
    tensors, mask = (
        qkv(target, length, length, 128, batch=2, heads=4, kv_heads=2),
        documents(target, (2, 4, length, length), length * 3 // 8),
    )
    assert_both_ways(target, ws.attention, *tensors, mask, enable_gqa=True)


def bias_with_sinks(target):
    mask, sinks = as_bias(target, documents(target, (1, 2, 200, 333))), target.randn(2, dtype=FP32)
    assert_both_ways(target, ws.attention, *qkv(target, 200, 333), mask, sinks=sinks, changes={"wants_mask": True})


def packed_with_dropout(target):
    arguments = packed(target, [140, 0, 9], [131, 7, 200], before=3, after=5)
    assert_both_ways(target, ws.attention_varlen, *arguments, is_causal=True, dropout_p=0.3, sinks=target.randn(2))


def in_turns(target):
    tensors = qkv(target, 400, 530, 128, heads=2, kv_heads=1)
    assert_both_ways(target, ws.attention, *tensors, window=(150, 20), enable_gqa=True, changes={"deterministic": True})


def narrow_values(target):
    assert_both_ways(target, ws.attention, *qkv(target, 200, 260, 192, 128, heads=1), is_causal=True)


def heads_in_two_parts(target):
    tensors, mask = qkv(target, 200, 260, 72, heads=2, kv_heads=1), documents(target, (1, 2, 200, 260))
    assert_both_ways(target, ws.attention, *tensors, mask, enable_gqa=True)
    assert_both_ways(target, ws.attention, *qkv(target, 200, 200, 96, 80, heads=1), is_causal=True, dropout_p=0.1)


def heads_of_512(target):
    assert_both_ways(target, ws.attention, *qkv(target, 130, 100, 512, heads=1), is_causal=True)


def dropout_in_tiles_that_see_no_key(target):
    assert_forward(target, ws.attention, *qkv(target, 400, 100, heads=1), window=(10, 10), dropout_p=0.2)


def bias_of_each_key_with_dropout(target):
    tensors, mask = qkv(target, 140, 300, heads=1), as_bias(target, documents(target, (1, 1, 1, 300), 140))
    assert_both_ways(target, ws.attention, *tensors, mask, dropout_p=0.2, changes={"wants_mask": True})


CASES = [
    grouped_under_documents,
    bias_with_sinks,
    packed_with_dropout,
    in_turns,
    narrow_values,
    heads_in_two_parts,
    heads_of_512,
    dropout_in_tiles_that_see_no_key,
    bias_of_each_key_with_dropout,
]


@pytest.mark.parametrize("case", CASES)
def test_each_option(target, case):
    case(target)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_option_on_hopper_as_ptx(ptx, case):
    case(ptx)


@pytest.mark.parametrize("shape", [(330, 400), (2, 1, 1, 400), (1, 2, 330, 1), (1, 1, 1, 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bool, BF16, FP32], ids=str)
def test_broadcast_masks_within_a_band(gpu, shape, dtype):
    seen = documents(gpu, shape)
    mask = seen if dtype == torch.bool else as_bias(gpu, seen, dtype)
    key_range = torch.tensor([[0, 390], [140, 400]], device=gpu.place)
    assert_both_ways(gpu, ws.attention, *qkv(gpu, 330, 400, 128, batch=2), mask, key_range=key_range, window=(200, 90))


@pytest.mark.parametrize(("d", "dv"), [(72, 72), (256, 256), (320, 64), (512, 512)])
def test_a_mask_with_dropout_at_other_widths(gpu, d, dv):
    tensors = qkv(gpu._replace(dtype=FP16), 330, 400, d, dv, heads=4, kv_heads=1)
    assert_both_ways(gpu, ws.attention, *tensors, documents(gpu, (330, 400)), dropout_p=0.2, enable_gqa=True)


def test_more_blocks_than_a_list_takes_at_once(gpu):
    assert_both_ways(gpu, ws.attention, *qkv(gpu, 9000, 9000, heads=1), documents(gpu, (9000, 9000), 8500))


def test_blocks_that_a_mask_hides_are_never_read(target):
    q, k, v = qkv(target, 130, 384, 128, heads=1)
    k[..., 128:256, :], v[..., 128:256, :] = torch.nan, torch.nan
    seen = torch.arange(384, device=target.place) // 128 != 1
    wanted = sdpa(q.float(), k[..., seen, :].float(), v[..., seen, :].float())
    for mask in (seen, torch.zeros_like(seen, dtype=BF16).masked_fill(~seen, -torch.inf)):
        out = ws.attention(q.requires_grad_(), k, v, mask, kernel=target.kernel)
        torch.testing.assert_close(out.float(), wanted, rtol=0, atol=0.02)
        assert torch.autograd.grad(out.sum(), q)[0].isfinite().all()


def test_a_write_to_the_mask_is_seen_by_the_next_call(device):
    tensors, mask = qkv(device, 70, 300, heads=1), torch.zeros(70, 300, dtype=torch.bool, device=device.place)
    assert not ws.attention(*tensors, mask).any()
    mask.data[:, 299] = True
    assert torch.equal(ws.attention(*tensors, mask), tensors[2][:, :, 299:].expand(-1, -1, 70, -1))


@pytest.mark.parametrize("shares", [1, 2, 6])
@pytest.mark.parametrize("kernel", ["hopper", "hopper_separate"])
def test_a_group_cut_into_shares(hopper, kernel, shares):
    tensors = qkv(hopper, 300, 300, 128, batch=2, heads=12, kv_heads=2)
    _, call = call_of(ws.attention, *tensors, documents(hopper, (1, 12, 300, 300), 40), enable_gqa=True)
    backward = registry.find_spec("attention_backward")
    assert check(backward, backward_after(call).using(f"{kernel}:shares={shares}")).fault is None


@pytest.mark.heavy
@pytest.mark.parametrize("options", [{}, {"window": (700, 300)}], ids=str)
def test_turns_give_the_same_bits_with_more_blocks_than_the_gpu_holds(hopper, options):
    _, call = call_of(ws.attention, *qkv(hopper, 3000, 3000, heads=20), **options)
    call = backward_after(call).but(deterministic=True).using("hopper")
    first = call.run()[0]
    assert all(same_bits(first, call.run()[0]) for _ in range(20))


def with_sinks(q, k, v, sinks):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    weights = scores.exp()
    return weights / (weights.sum(-1, keepdim=True) + sinks.exp()[:, None, None]) @ v


@pytest.mark.parametrize("kernel", [None, "portable", "split:parts=2"])
def test_sinks_and_their_gradient(kernel):
    torch.manual_seed(0)
    tensors = [x.requires_grad_() for x in (*qkv(CPU, 5, 70, 16, batch=2, heads=3), torch.tensor([-torch.inf, 0.5, 6]))]
    out, wanted = ws.attention(*tensors[:3], sinks=tensors[3], kernel=kernel), with_sinks(*tensors)
    found, right = (torch.autograd.grad(y.square().sum(), tensors) for y in (out, wanted))
    torch.testing.assert_close((out, *found), (wanted, *right), rtol=1e-4, atol=1e-5)


def test_a_query_that_sees_only_its_sink(target):
    tensors, sinks = qkv(target, 70, 70), torch.tensor([2.0, torch.finfo(FP32).min], device=target.place)
    mask = torch.zeros(70, 70, dtype=torch.bool, device=target.place)
    out, lse = ws.attention(*tensors, mask, sinks=sinks, return_lse=True, kernel=target.kernel)
    assert not out.any()
    torch.testing.assert_close(lse, sinks[:, None].expand_as(lse))


def test_a_huge_sink_takes_all_the_weight(target):
    q, k, v = qkv(target, 70, 70, requires_grad=True)
    sinks = torch.full((2,), 1e38, device=target.place, requires_grad=True)
    out, lse = ws.attention(q, k, v, sinks=sinks, return_lse=True, kernel=target.kernel)
    assert torch.equal(lse, sinks[:, None].expand_as(lse))
    *grads, of_sinks = torch.autograd.grad(out.sum() + lse.sum(), (q, k, v, sinks))
    assert not any(x.any() for x in (out, *grads))
    assert of_sinks.tolist() == [70, 70]


def test_decode_with_sinks(device):
    q, k, v = qkv(device, 2, 300, batch=2, heads=4, kv_heads=2)
    lengths = torch.tensor([300, 0], device=device.place)
    assert_forward(device.using("parts=3"), ws.attention_decode, q, k, v, lengths, sinks=device.randn(8)[::2] + 4)


def test_rows_of_dropout_are_uncorrelated():
    """A weight's number is a product of its row's and its column's, which must not show in any two rows or columns."""
    size = 256
    zeros, identity = torch.zeros(1, 1, size, size), torch.eye(size)[None, None]
    torch.manual_seed(0)
    signs = (ws.attention(zeros, zeros, identity, dropout_p=0.5, kernel="portable")[0, 0] != 0) * 2.0 - 1
    for one in (signs, signs.T):
        correlations = (one @ one.T / size**0.5)[~torch.eye(size, dtype=torch.bool)]
        assert correlations.std().item() == pytest.approx(1, abs=0.03)
        assert correlations.abs().max() < 5.5
