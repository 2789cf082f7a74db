"""`precision="split"`: never silently wrong, and on the tensor cores for ordinary data."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FP32, GEMM, VIEWS, Target, assert_product, needs, route_of

import warpsmith as ws
from warpsmith.lab.correctness.checker import compare, same_bits
from warpsmith.runtime.device import CPU, KNOWN_GPUS, NOWHERE, device_at
from warpsmith.runtime.spec import Call

pytestmark = needs("tensor cores that Triton uses")

M, N, K = 70, 90, 200


@pytest.fixture
def split(target):
    return target._replace(kernel="hopper_split" if target.kernel == "hopper" else "split", dtype=FP32)


def product(target, a, b, **options):
    return target.gemm(a, b, precision="split", **options)


def share_on_tensor_cores(target, a, b):
    """Runs the plan without its recomputation, which leaves the unsound tiles as they were."""
    device = device_at(a.get_device())
    _, choice, problem, _, _ = route_of(a, b, device, precision="split", kernel=f"{target.kernel}:split_k=1")
    plan = choice.plan(problem, device)
    assert plan.launches.pop().program.entry == "gemm_simt"
    out = a.new_full((len(a), b.shape[1]), torch.nan)
    plan.load()((a, b, None, None, 1.0, 0.0, out, None))
    return float(out.isfinite().float().mean())


def assert_within_sizes(target, a, b):
    """The documented bound in its simplest form, against |A| @ |B|."""
    wide_a, wide_b = a.double(), b.double()
    bound = (2.0**-19 + 2.0**-21 * a.shape[-1] ** 0.5) * (wide_a.abs() @ wide_b.abs()) + a.shape[-1] * 2.0**-149
    assert ((product(target, a, b) - wide_a @ wide_b).abs() <= bound).all()


@pytest.mark.races
@pytest.mark.parametrize(("layout", "shape"), [("nn", (131, 264, 400)), ("tt", (35, 79, 19)), ("nt", (1, 136, 1040))])
def test_layouts_and_ragged_shapes(split, layout, shape):
    split.check(*split.factors(*shape, layout, FP32), precision="split")


@pytest.mark.parametrize("view", ["stepped", "rows expanded", "columns expanded", "one element in"])
def test_views(split, view):
    split.check(VIEWS[view](split, 40, 72), VIEWS[view](split, 72, 24), precision="split")


def test_batches_and_the_whole_epilogue(split):
    a, b, c = split.randn(2, 1, 40, 72), split.randn(3, 72, 24), split.randn(40, 24)
    a[1, 0, 3, 0] = 1e12  # so that some are recomputed
    b[:, 0] = 0
    split.check(a, b, precision="split", c=c, beta=0.5, alpha=-2.0, bias=split.randn(24), activation="gelu")


def test_it_is_more_exact_than_tf32_could_be(split):
    a = split.randn(64, 64).fill_(1 + 2**-12)
    assert torch.equal(product(split, a, torch.eye(64, device=split.place)), a)


def ordinary_data(target, rows, depth):
    normal = target.randn(rows, depth)
    dead = torch.where(torch.arange(depth, device=target.place) % 50 == 7, 1e-20, 1)
    return {
        "normal": normal,
        "uniform": torch.rand_like(normal),
        "after a ReLU": normal.relu(),
        "heavy tails and dead channels": normal * (2 * torch.randn_like(normal)).exp() * dead,
        "graded rows": normal * torch.logspace(-15, 15, rows, device=target.place)[:, None],
        "rows of zeros": normal * (torch.arange(rows, device=target.place) % 2)[:, None],
    }


def test_ordinary_data_stays_on_the_tensor_cores(split):
    m, n, k = (M, N, K) if split.place == "cpu" else (2048, 2048, 4096)
    weight = ordinary_data(split, n, k)["heavy tails and dead channels"].T
    for name, a in ordinary_data(split, m, k).items():
        assert share_on_tensor_cores(split, a, weight) >= (1 if split.place == "cpu" else 0.97), name
        assert_within_sizes(split, a, weight)


@pytest.mark.races
@pytest.mark.parametrize("slices", [1, 2])
def test_columns_graded_against_each_other_are_mended(split, slices):
    grade = torch.logspace(-6, 6, K, device=split.place)
    a, b = split.randn(M, K) * grade, (split.randn(N, K) / grade).T
    assert share_on_tensor_cores(split, a, b) < 1
    assert_within_sizes(split.using(f"split_k={slices}"), a, b)


@pytest.mark.parametrize("slices", [1, 3])
@pytest.mark.parametrize(
    "kernel", ["split:tile_n=64", *(pytest.param(f"hopper_split:tile_n={n}", marks=needs("wgmma")) for n in (64, 128))]
)
def test_each_inaccurate_band_is_recomputed_once_and_in_its_place(place, kernel, slices):
    target = Target(place, f"{kernel},split_k={slices}", FP32)
    a, b, c = target.randn(2, 150, 140), target.randn(2, 140, 136), target.randn(2, 150, 136)
    a[0, 70, 0], a[1, 149, 100], b[0, 0, :9], b[1, 100, 130:] = 1e15, 1e15, 0, 0
    out = c.clone()
    with ws.emulate("sm_90"):
        product(target, a, b, c=out, beta=1.0, out=out)
    exact, sizes = a.double() @ b.double() + c, a.double().abs() @ b.double().abs()
    assert ((out - exact).abs() <= 2.0**-18 * sizes).all()


@pytest.mark.parametrize(("of_a", "of_b"), [(5e37, 1e-37), (1e-41, 1e30), (1e-21, 1e-21), (1e18, 1e18), (0, 1e37)])
def test_huge_and_subnormal_values(split, of_a, of_b):
    assert_within_sizes(split, split.randn(M, K) * of_a, split.randn(K, N) * of_b)


def test_a_faint_element_that_is_the_whole_sum(split):
    a, b = split.randn(M, K), split.randn(K, N)
    a[5, 0], a[5, 1], b[:, 7] = 1e30, 1.2345e-30, 0
    b[1, 7] = 3
    assert product(split, a, b)[5, 7] == a[5, 1] * 3


def test_inf_and_nan_go_where_ieee_puts_them(split):
    a, b = split.randn(M, K), split.randn(K, N)
    a[1, 2], a[66, 3], b[4, 5], b[:, 6], a[7] = torch.inf, torch.nan, -torch.inf, 0, 0
    torch.testing.assert_close(
        product(split, a, b), (a.double() @ b.double()).float(), equal_nan=True, atol=1e-4, rtol=0
    )


def test_accumulating_in_place_adds_once_where_a_tile_is_mended(split):
    a, b, c = split.randn(M, K), split.randn(K, N), split.randn(M, N)
    a[3, 0], b[0] = 1e12, 0
    out = c.clone()
    product(split, a, b, c=out, beta=1.0, out=out)
    assert_product(out, a, b, c=c, beta=1.0, precision="split")


@settings(max_examples=25)
@given(seed=st.integers(0, 2**31), spread=st.floats(0, 12), zeros=st.floats(0, 0.98), depth=st.integers(2, 130))
def test_any_spread_of_sizes(seed, spread, zeros, depth):
    torch.manual_seed(seed)
    a, b = (torch.randn(9, depth) * (spread * torch.rand(9, depth) * 5 - 2.5 * spread).exp() for _ in "ab")
    assert_within_sizes(Target("cpu", "split"), a * (torch.rand_like(a) > zeros), (b * (torch.rand_like(b) > zeros)).T)


def test_gradients_are_split_too(device):
    size = 40 if device.place == "cpu" else 1024
    x, weight = (device.randn(size, size, dtype=FP32, requires_grad=True) for _ in range(2))
    grad = device.randn(size, size, dtype=FP32)
    assert "split" in ws.explain(ws.linear, x, weight, precision="split").kernel
    ws.linear(x, weight, precision="split").backward(grad)
    assert same_bits(x.grad, ws.gemm(grad, weight.detach(), precision="split"))
    assert_product(weight.grad, grad.T, x, precision="split")


def test_its_bound_fails_one_float16_product():
    call = GEMM.make(GEMM.case((64, 64, 4096), "split"), CPU.place)
    a, b = call.args
    assert compare(a.half().float() @ b.half().float(), GEMM.expected(Call(ws.gemm, call.args, call.kwargs))).fault


@pytest.mark.parametrize(
    ("arch", "shape", "kernel"),
    [(90, (4096,), "hopper_split"), (80, (4096,), "split"), (75, (4096,), "simt"), (90, (16, 4096, 4096), "simt")],
)
def test_it_splits_only_where_that_pays(arch, shape, kernel):
    assert GEMM.route(GEMM.make(GEMM.case(shape, "split"), NOWHERE), KNOWN_GPUS[arch]).choice.kernel.name == kernel


def test_the_kernel_does_not_split_unasked():
    with pytest.raises(NotImplementedError, match="precision='split'"):
        ws.gemm(torch.ones(4, 4), torch.ones(4, 4), kernel="split")
