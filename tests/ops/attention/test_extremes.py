"""Attention where floats run out of digits: huge scores, and masks that lower a whole row."""

import pytest
import torch
from attending import qkv
from support import BF16, FP16, FP32, Target
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import warpsmith as ws
from warpsmith.runtime.device import SMALL_H100
from warpsmith.runtime.dispatch import emulating


def plain(q, k, v, mask=None):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return (scores if mask is None else scores + mask).softmax(-1) @ v


def with_gradients(function, tensors, grad):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))


def assert_near(found, exact, share):
    for one, right in zip(found, exact, strict=True):
        assert (one.double() - right).abs().max() <= share * right.abs().max()


def left_padding(target, length, padding):
    """As Transformers makes it. The padding's own queries have every score lowered."""
    seen = torch.ones(length, length, dtype=torch.bool, device=target.place).tril()
    seen[:, :padding] = False
    return torch.zeros_like(seen, dtype=target.dtype).masked_fill(~seen, torch.finfo(target.dtype).min)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("length", [8, 32, 200])
def test_gradients_of_rows_that_a_mask_lowers_by_the_least_float(device, dtype, length):
    device = device._replace(dtype=dtype)
    tensors, mask = qkv(device, length, length, heads=1), left_padding(device, length, 4)
    grad = torch.ones_like(tensors[0])
    found = with_gradients(lambda *x: ws.attention(*x, mask), tensors, grad)
    assert_near(found, with_gradients(lambda *x: plain(*x, mask), [x.double() for x in tensors], grad), 0.02)


def test_the_same_on_the_cpu_op():
    tensors = torch.randn(3, 1, 2, 32, 64).unbind()
    mask = torch.zeros(32, 32).index_fill(0, torch.arange(4), torch.finfo(FP32).min)
    found = with_gradients(lambda *x: ws.attention(*x, mask), tensors, tensors[0])
    assert_near(found, with_gradients(lambda *x: plain(*x, mask), [x.double() for x in tensors], tensors[0]), 1e-5)


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 2**7), (FP16, 2**12), (BF16, 2**16), (BF16, 2**40)], ids=str)
@pytest.mark.parametrize("d", [64, 128])
def test_huge_scores_that_tie(target, dtype, size, d):
    """Small integers times `size` multiply exactly, so float64 has the same scores, and the same ties."""
    q, k, v = qkv(target._replace(dtype=dtype), 130, 140, d, heads=1)
    q[..., :70, :], k = q[..., :70, :].round() * size, k.round()
    q[..., 70:, :] = q[..., 70:, :].round() / size  # ordinary rows, some in a tile with huge ones
    tensors, grad = (q, k[..., torch.arange(140) // 2, :] * size, v), torch.randn_like(q) / 16
    out, _, k_grad, v_grad = with_gradients(lambda *x: ws.attention(*x, kernel=target.kernel), tensors, grad)
    exact = with_gradients(plain, [x.double() for x in tensors], grad)
    assert_near((out, k_grad, v_grad), (exact[0], *exact[2:]), 0.02)


@pytest.mark.parametrize("queries", [3, 150])
@pytest.mark.parametrize("size", [300, 1e5, 1e9])
def test_huge_scores_give_one_key_all_the_weight(target, queries, size):
    q, k, v = qkv(target._replace(dtype=BF16), queries, 300, 80, heads=1)
    tensors, grad = (q * size, k * size, v), torch.randn_like(q)
    kernel = "split:parts=2" if queries == 3 else target.kernel
    out, q_grad, k_grad, v_grad = with_gradients(lambda *x: ws.attention(*x, kernel=kernel), tensors, grad)
    exact = with_gradients(plain, [x.double() for x in tensors], grad)
    assert torch.equal(out.double(), exact[0].to(out.dtype).double())
    assert_near([v_grad], exact[3:], 0.01)
    assert max(q_grad.abs().max(), k_grad.abs().max()) < 1e-4 * size


@pytest.mark.parametrize(("queries", "d"), [(3, 80), (40, 136), (40, 64)])
def test_both_passes_on_turing_round_large_scores_alike(queries, d):
    """One might run on tensor cores, and the other on CUDA cores."""
    torch.manual_seed(0)
    q, k, v = qkv(Target("cpu", None, FP16), queries, 300, d, heads=1)
    tensors, grad = (q * 300, k * 300, v), torch.randn_like(q)
    with ws.emulate(gpu="sm_75"):
        v_grad = with_gradients(ws.attention, tensors, grad)[3]
    assert_near([v_grad], with_gradients(plain, [x.double() for x in tensors], grad)[3:], 0.01)


def assert_scores_of_every_magnitude(target, dtype):
    """The queries' scores are exact, of either sign, and of every size from 1 to 2^40."""
    q, k, v = qkv(target._replace(dtype=dtype), 144, 300, 64, heads=1)
    sizes = 2.0 ** (torch.arange(144, device=q.device) // 4 - 20)
    q, k = (q.round().clamp(-1, 1) * sizes[:, None]).to(dtype), (k.round() + 9) * 2**11
    out = ws.attention(q, k, v, scale=93.7, kernel=target.kernel)
    exact = (q.double() @ k.double().mT * 93.7).softmax(-1) @ v.double()
    assert_near([out], [exact], 2 * torch.finfo(dtype).eps)
    is_one_hot = (exact == exact.to(dtype)).all(-1)
    assert is_one_hot.sum() > 30
    assert torch.equal(out[is_one_hot].double(), exact[is_one_hot])


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_scores_of_every_magnitude(target, dtype):
    assert_scores_of_every_magnitude(target, dtype)


@pytest.mark.parametrize("kernel", ["portable", "hopper"])
@pytest.mark.each_triton
def test_scores_of_every_magnitude_as_ptx(kernel):
    """Triton's interpreter rounds the product in an FMA, and so never sees an offset's rounding."""
    torch.manual_seed(0)
    with emulating(SMALL_H100):
        assert_scores_of_every_magnitude(Target("cpu", kernel), FP16)
        assert_many_keys_one_float_below_a_huge_maximum(Target("cpu", kernel))


def assert_many_keys_one_float_below_a_huge_maximum(target):
    """Each query has a size of its own. Its one best key comes in the first block, or in the last."""
    q, k, v = qkv(target._replace(dtype=FP16), 132, 300, heads=1)
    exponents = [28, 29, 30, 31, 40, 100]
    peaks = torch.tensor([sign * size * 2.0**e for e in exponents for size in (1, 1.3) for sign in (1, -1)]).repeat(6)
    peaks = peaks[:132, None].to(q.device)
    bias = peaks.nextafter(peaks.new_tensor(-torch.inf)).repeat(1, 300)
    bias[:66, 5:6], bias[66:, 295:296] = peaks[:66], peaks[66:]
    out = ws.attention(q * 0, k, v, bias, kernel=target.kernel)
    assert_near([out], [bias.double().softmax(-1) @ v.double()], 2 * torch.finfo(FP16).eps)


def test_many_keys_one_float_below_a_huge_maximum(target):
    assert_many_keys_one_float_below_a_huge_maximum(target)


@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (70, 200), (200, 70)])
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_the_causal_biases_of_pytorch(target, queries, keys):
    tensors = qkv(target, queries, keys, heads=1)
    seen = torch.ones(queries, keys, dtype=torch.bool, device=target.place)
    for make, diagonal in ((causal_lower_right, keys - queries), (causal_upper_left, 0)):
        bias, mask = make(queries, keys), seen.tril(diagonal)
        found = with_gradients(lambda *x, bias=bias: ws.attention(*x, bias, kernel=target.kernel), tensors, tensors[0])
        assert_near(found, with_gradients(lambda *x, mask=mask: ws.attention(*x, mask), tensors, tensors[0]), 0.02)
    with pytest.raises(ValueError, match=f"made for {queries} queries and 9 keys"):
        ws.attention(*tensors, causal_lower_right(queries, 9))
