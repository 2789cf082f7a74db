"""The kernels compute the right thing."""

import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, FP16, FP32, GEMM, assert_product, needs

import warpsmith as ws
from warpsmith.lab.correctness.checker import check
from warpsmith.ops.elementwise.activations import ACTIVATIONS
from warpsmith.runtime.spec import Call

LAYOUTS = ["nn", "nt", "tn", "tt"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_every_layout_and_dtype(target, dtype, layout):
    target.check(*target.factors(136, 152, 168, layout, dtype), precision="tf32")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ieee_float32(device, layout):
    device.check(*device.factors(136, 152, 168, layout, FP32), precision="ieee")


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 200, 304), (200, 1, 304), (72, 80, 1), (7, 264, 520)], ids=str)
@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_thin_shapes(target, shape, layout):
    target.check(*target.factors(*shape, layout))


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("out_dtype", [None, FP32], ids=str)
def test_whole_epilogue(target, activation, out_dtype):
    a, b = target.factors(72, 136, 40)
    addends = {"bias": target.randn(136), "c": target.randn(72, 136, dtype=FP32)}
    target.check(a, b, alpha=0.25, beta=-1.5, activation=activation, out_dtype=out_dtype, **addends)


@pytest.mark.parametrize("shape", [(), (1,), (40,), (24, 1), (3, 1, 40), (3, 24, 40)], ids=str)
def test_c_broadcasts(target, shape):
    target.check(target.randn(3, 24, 16), target.randn(16, 40), c=target.randn(*shape), beta=2)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 24, 32), (3, 32, 40)),
        ((3, 24, 32), (32, 40)),
        ((24, 32), (3, 32, 40)),
        ((2, 1, 24, 32), (3, 32, 40)),
        ((2, 1, 3, 24, 32), (1, 2, 1, 32, 40)),
        ((2, 1, 3, 5, 7), (2, 2, 1, 7, 9)),
        ((32,), (3, 32, 40)),
        ((3, 24, 32), (32,)),
        ((32,), (32,)),
    ],
    ids=str,
)
def test_batches_broadcast_as_in_matmul(target, left, right):
    a, b = target.randn(*left), target.randn(*right)
    assert target.gemm(a, b).shape == torch.matmul(a, b).shape
    target.check(a, b, bias=target.randn(right[-1] if len(right) > 1 else 1))


def test_attention_heads_need_no_copy(target):
    q, k = (target.randn(2, 40, 3, 32).transpose(1, 2) for _ in "qk")
    target.check(q, k.mT)
    assert ws.explain(ws.gemm, q, k.mT, kernel=target.kernel).copies == ()


@pytest.mark.races
@pytest.mark.parametrize("slices", [2, 5, 40, 1000])
def test_split_k(target, slices):
    a, b = target.randn(2, 19, 2700), target.randn(2, 2700, 35)
    options = {"bias": target.randn(35), "c": target.randn(19, 35), "beta": 0.5, "activation": "silu"}
    target.using(f"split_k={slices},tile_k=64").check(a, b, alpha=0.02, **options)


@pytest.mark.parametrize(("order", "band"), list(itertools.product("mn", [1, 2, 100])))
def test_raster_orders(target, order, band):
    target.using(f"tile_m=64,tile_n=64,order={order},band={band}").check(*target.factors(304, 168, 32))


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:40, :48], lambda x: x[:48, :40].T, lambda x: x[1:81:2, 3:99:2], lambda x: x[8:48, 8:56]],
    ids=["rows", "columns", "stepped", "inner"],
)
def test_out_is_written_and_nothing_around_it(target, view):
    a, b = target.factors(40, 48, 56)
    canvas = torch.full((104, 104), torch.nan, dtype=FP16, device=target.place)
    out = view(canvas)
    assert target.gemm(a, b, out=out) is out
    assert_product(out, a, b, out_dtype=FP16)
    assert int(canvas.isfinite().sum()) == out.numel()


@pytest.mark.parametrize("settings", ["split_k=1", "split_k=2"])
def test_out_may_be_c(target, settings):
    a, b = target.factors(200, 264, 600)
    c = target.randn(200, 264)
    total = c.clone()
    target.using(f"tile_m=128,tile_n=128,{settings}").gemm(a, b, c=total, beta=1, out=total)
    assert_product(total, a, b, c=c, beta=1)


def test_nan_and_infinity_reach_only_their_rows(target):
    a, b = target.factors(40, 48, 56)
    a[3, 55], a[7, 0] = torch.nan, torch.inf
    for activation in (None, "relu"):
        result = target.gemm(a, b, activation=activation)
        assert result[3].isnan().all()
        assert result[7].isinf().any()
        assert_product(result, a, b, activation=activation)


@pytest.mark.parametrize("shape", [(24,), (5, 24), (2, 3, 24)], ids=str)
def test_linear(device, shape):
    x, weight, bias = device.randn(*shape), device.randn(40, 24), device.randn(40)
    for _ in range(2):  # the second call goes straight to its plan
        assert check(GEMM, Call(ws.linear, (x, weight, bias), {"activation": "gelu"})).fault is None


def test_a_repeated_call_takes_its_own_operands_and_scalars(device):
    for alpha, beta in [(1.0, 0.0), (2.0, 0.0), (2.0, 3.0), (-1.0, 0.5), (1.0, 0.0)]:
        device.check(*device.factors(24, 40, 136), c=device.randn(24, 40), alpha=alpha, beta=beta)


@needs("tf32")
def test_precision_follows_pytorch(device, request):
    a, b = device.factors(64, 64, 256, dtype=FP32)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    for setting in ("ieee", "tf32", "ieee"):
        matmul.fp32_precision = setting
        assert torch.equal(ws.gemm(a, b), ws.gemm(a, b, precision=setting))
    assert not torch.equal(ws.gemm(a, b), ws.gemm(a, b, precision="tf32"))


@needs("tf32")
def test_tf32_rounds_its_inputs_to_nearest(target):
    a = torch.full((64, 64), 1 + 2**-10 - 2**-13, device=target.place)
    result = target.gemm(a, torch.eye(64, device=target.place), precision="tf32")
    assert result.unique().tolist() == [1 + 2**-10]


@st.composite
def strided_views(draw, target, shape):
    """A random tensor of `shape`, cut from a larger one with its dimensions in any order."""
    order = draw(st.permutations(range(len(shape))))
    cuts = [draw(st.sampled_from([(0, 1), (0, 1), (1, 1), (8, 1), (0, 2)])) for _ in shape]
    whole = target.randn(*(cuts[i][0] + shape[i] * cuts[i][1] for i in order))
    whole = whole.permute([order.index(i) for i in range(len(shape))])
    return whole[tuple(slice(start, None, step) for start, step in cuts)]


@settings(max_examples=25)
@given(data=st.data())
def test_any_shapes_and_strides(target, data):
    m, n, k = (data.draw(st.sampled_from([1, 3, 8, 40, 65])) for _ in "mnk")
    batch = data.draw(st.lists(st.integers(1, 3), max_size=2))
    a, b = (
        data.draw(strided_views(target, [data.draw(st.sampled_from([size, 1])) for size in batch] + sides))
        for sides in ([m, k], [k, n])
    )
    out = data.draw(st.none() | strided_views(target, torch.matmul(a, b).shape))
    target.check(a, b, out=out)
