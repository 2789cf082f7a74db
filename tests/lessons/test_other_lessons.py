"""The lessons of the memory, reduction and attention courses, on the emulator and on a GPU."""

import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, FP16, FP32, GPU_ARCH, assert_right, lessons

import warpsmith as ws

ANY_WIDTH = ("lesson/naive", "lesson/shuffles", "lesson/two_pass")  # the others need a multiple of 4
few = settings(max_examples=5)


def width_for(name, cols):
    return cols if name in ANY_WIDTH else cols + -cols % 4


def skip_without_clusters(device, name):
    if name == "lesson/cluster" and device.place == "cuda" and GPU_ARCH < 90:
        pytest.skip("needs sm_90")


@pytest.mark.races
@pytest.mark.parametrize("name", lessons("add"))
@pytest.mark.parametrize("shape", [(), (0, 3), (3,), (37, 139)], ids=str)
def test_add(device, name, shape):
    assert_right(ws.add, device.randn(*shape, dtype=FP32), device.randn(*shape, dtype=FP32), kernel=name)


@pytest.mark.races
@pytest.mark.parametrize("name", lessons("gelu"))
@pytest.mark.parametrize(
    ("function", "options"), [(ws.gelu, {}), (ws.gelu, {"approximate": "tanh"}), (ws.relu, {}), (ws.sigmoid, {})]
)
def test_activations_up_to_the_largest_values(device, name, function, options):
    sizes = torch.logspace(-40, 38.5, 400, device=device.place)
    x = torch.cat([4 * device.randn(1030, dtype=FP32), sizes, -sizes, sizes.new_tensor([math.nan])])
    assert_right(function, x, kernel=name, **options)
    assert function(x, kernel=name, **options).isnan().sum() == 1


@pytest.mark.races
@pytest.mark.parametrize("name", [*lessons("transpose"), "lesson/padded:tile=32"])
@few
@given(rows=st.integers(1, 140), cols=st.integers(1, 140))
def test_transpose(device, name, rows, cols):
    assert_right(ws.transpose, device.randn(rows, cols, dtype=FP32), kernel=name)


@pytest.mark.parametrize("name", lessons("softmax"))
@few
@given(rows=st.integers(1, 9), cols=st.integers(1, 5000))
def test_softmax(device, name, rows, cols):
    skip_without_clusters(device, name)
    assert_right(ws.softmax, 5 * device.randn(rows, width_for(name, cols), dtype=FP32), -1, kernel=name)


@pytest.mark.races
@pytest.mark.parametrize("name", lessons("softmax"))
def test_softmax_of_rows_with_infinities(device, name):
    skip_without_clusters(device, name)
    x = device.randn(5, 4100, dtype=FP32)
    x[0, :4000], x[1], x[2], x[3, 7] = -math.inf, -math.inf, x[2] + 1e4, math.nan
    assert_right(ws.softmax, x, 1, kernel=name)
    result = ws.softmax(x, 1, kernel=name)
    assert result.isnan().all(1).tolist() == [False, True, False, True, False]
    assert not result[0, :4000].any()


@pytest.mark.gpu
def test_a_row_wider_than_an_sm_holds():
    if GPU_ARCH != 90:
        pytest.skip("needs sm_90")
    assert_right(ws.softmax, torch.randn(3, 400_004, device="cuda"), -1, kernel="lesson/cluster")
    with pytest.raises(NotImplementedError, match="must fit in its shared memory"):
        ws.softmax(torch.randn(1, 2**20, device="cuda"), -1, kernel="lesson/cluster")


NORMS = [(ws.layer_norm, name) for name in lessons("layer_norm")] + [(ws.rms_norm, "lesson/registers")]


@pytest.mark.races
@pytest.mark.parametrize(("norm", "name"), NORMS)
@few
@given(cols=st.integers(1, 9000), affine=st.booleans())
def test_norms(device, norm, name, cols, affine):
    cols = width_for(name, cols)
    parameters = [device.randn(cols, dtype=FP32) for _ in range(affine * (1 + (norm is ws.layer_norm)))]
    assert_right(norm, device.randn(2, 2, cols, dtype=FP32), (cols,), *parameters, eps=1e-3, kernel=name)


@pytest.mark.parametrize("name", lessons("layer_norm"))
def test_a_mean_far_above_the_spread_and_a_constant_row(device, name):
    x, bias = device.randn(2, 4, 256, dtype=FP32), device.randn(4, 256, dtype=FP32)
    x[0], x[1] = x[0] + 1e4, 3.0
    assert_right(ws.layer_norm, x, (4, 256), None, bias, kernel=name)
    result = ws.layer_norm(x, (4, 256), None, bias, kernel=name)
    assert (result[0] - bias).std().item() == pytest.approx(1, abs=2e-3)
    assert torch.equal(result[1], bias)


@pytest.mark.races
@pytest.mark.parametrize("name", lessons("attention"))
@pytest.mark.parametrize(
    ("dtype", "d", "causal", "lengths"),
    [(FP16, 128, False, [(70, 135), (1, 1), (3, 0)]), (BF16, 64, True, [(135, 135), (2, 5), (5, 2)])],
    ids=["fp16", "bf16-causal"],
)
def test_attention(device, name, dtype, d, causal, lengths):
    for queries, keys in lengths:
        q, k, v = (device.randn(1, 2, length, d, dtype=dtype) for length in (queries, keys, keys))
        assert_right(ws.attention, q, k, v, is_causal=causal, kernel=name)


@pytest.mark.parametrize("name", lessons("attention"))
@pytest.mark.parametrize("scale", [0.0, -1.0, 1.0])
def test_attention_with_scores_far_from_zero(device, name, scale):
    q, k, v = (device.randn(1, 35, 64, dtype=BF16) for _ in "qkv")
    assert_right(ws.attention, q + 3, k - 3, v, is_causal=True, scale=scale, kernel=name)


@pytest.mark.parametrize("name", lessons("attention"))
def test_equal_keys_weigh_the_same_however_large_their_scores(device, name):
    q, k = (torch.full((1, length, 64), 3000, dtype=FP16, device=device.place) for length in (2, 128))
    v = torch.ones_like(k)
    v[:, :32] = -3
    assert not ws.attention(q, k, v, kernel=name).any()


def test_attention_as_scores_rise_within_the_headroom_and_beyond(device):
    q, k, v = (device.randn(1, length, 64, dtype=FP16) for length in (5, 200, 200))
    rising = k + torch.linspace(0, 3, 200, dtype=FP16, device=device.place)[:, None]
    assert_right(ws.attention, q.abs(), rising, v, kernel="lesson/tensor_cores")


@pytest.mark.parametrize("name", lessons("attention")[:2])
def test_attention_in_float32(device, name):
    assert_right(ws.attention, *(device.randn(2, 37, 32, dtype=FP32) for _ in "qkv"), kernel=name)


def test_what_lessons_do_not_do_is_refused(device):
    x = device.randn(4, 6, 8, dtype=FP32)
    calls = {
        "broadcasts nothing": functools.partial(ws.add, x, x[0]),
        "no alpha": functools.partial(ws.add, x, x, alpha=2),
        "x must be contiguous": functools.partial(ws.softmax, x.mT, -1),
        "along the last dimension": functools.partial(ws.softmax, x, 0),
        "not torch.float16": functools.partial(ws.softmax, x.half(), -1),
        "does not keep what the backward pass needs": functools.partial(ws.attention, x.clone().requires_grad_(), x, x),
        "not a batch of 4": functools.partial(ws.transpose, x),
        "no mask": functools.partial(ws.attention, x, x, x, x[..., :6].clone()),
        "differ only in length": functools.partial(ws.attention, x, x[:2], x[:2], enable_gqa=True),
    }
    for reason, call in calls.items():
        with pytest.raises(NotImplementedError, match=reason):
            call(kernel="lesson/naive")
    with pytest.raises(NotImplementedError, match=r"multiple of 4.*\(cols = 6\)"):
        ws.softmax(x.mT.contiguous(), -1, kernel="lesson/online")
