"""The grouped GEMM and its gradients."""

import dataclasses
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, FP32, VIEWS, Target, assert_right, call_of, needs, sound_binaries

import warpsmith as ws
from warpsmith.lab.correctness.checker import check, verify
from warpsmith.ops._spec.base import operator_call
from warpsmith.runtime import registry
from warpsmith.runtime.device import H100, KNOWN_GPUS, NOWHERE, SMALL_H100
from warpsmith.runtime.dispatch import emulating

OPS = ("grouped_gemm", "grouped_gemm_backward")
CPU = Target("cpu", dtype=FP32)


def ends(target, *sizes):
    return torch.tensor(sizes, dtype=torch.int32).cumsum(0).to(target.place)


def assert_both(target, a, b, offsets):
    """The product, and the weights' gradient for a random one of the result."""
    assert_right(ws.grouped_gemm, a, b, offsets, kernel=target.kernel)
    spec, grad = registry.find_spec(OPS[1]), target.randn(len(a), b.shape[2], dtype=a.dtype)
    assert check(spec, operator_call(spec.op, grad, a, offsets).using(target.kernel)).fault is None


@pytest.mark.parametrize("op", OPS)
def test_hard_shapes(target, op):
    spec = registry.find_spec(op)
    for i, shape in enumerate(spec.hard_shapes(target.place == "cpu")):
        if target.kernel != "hopper" or shape[2] % 8 == 0:
            case = spec.variants(spec.case(shape, ("bf16", "fp16", "bf16", "fp32", "fp32")[i % 5]))[i % 2]
            assert check(spec, spec.make(case, torch.device(target.place)).using(target.kernel)).fault is None, case


@pytest.mark.races
def test_empty_groups_and_rows_after_the_last_offset(target):
    a, b, offsets = target.randn(200, 72), target.randn(6, 72, 40), ends(target, 5, 0, 17, 3, 0, 2)
    a[27:] = torch.nan
    assert_both(target, a, b, offsets)
    inputs = [a.requires_grad_(), b.requires_grad_()]
    result = ws.grouped_gemm(a, b, offsets, kernel=target.kernel)
    a_grad, b_grad = torch.autograd.grad(result.sum(), inputs)
    assert not any(one.any() for one in (result[27:], a_grad[27:], b_grad[[1, 4]]))
    assert b_grad.isfinite().all()


def test_a_nan_stays_in_its_group(target):
    a, offsets = target.randn(140, 64), ends(target, 70, 3, 67)
    a[70:73] = torch.nan
    assert_both(target, a, target.randn(3, 64, 64), offsets)


def test_offsets_that_fall_or_pass_the_rows_stay_inside(target):
    offsets = torch.tensor([-4, 9, 3, 2**40, 20], device=target.place)
    assert_both(target, target.randn(30, 16), target.randn(5, 16, 8), offsets)


@pytest.mark.parametrize("view", ["transposed", "sliced", "rows expanded", "one element in"])
def test_views(target, view):
    offsets = torch.stack([ends(target, 7, 0, 33)] * 2, 1)[:, 0]
    assert_both(target, VIEWS[view](target, 40, 24), VIEWS[view](target, 3, 24, 16), offsets)


@pytest.mark.parametrize("shape", [(0, 8, 8), (6, 0, 8), (6, 8, 0)], ids=str)
@pytest.mark.parametrize("groups", [0, 2])
def test_empty_dimensions(device, shape, groups):
    rows, n, k = shape
    assert_both(device, device.randn(rows, k), device.randn(groups, k, n), ends(device, *[rows // 2] * groups))


@settings(max_examples=15)
@given(sizes=st.lists(st.sampled_from([0, 1, 15, 16, 17, 70]), min_size=0, max_size=6), rest=st.integers(0, 20))
def test_any_sizes(sizes, rest):
    with ws.emulate():
        assert_both(CPU, CPU.randn(sum(sizes) + rest, 5), CPU.randn(len(sizes), 5, 3), ends(CPU, *sizes))


@pytest.mark.races
@pytest.mark.parametrize(
    "place", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("consumers", ["cooperative", "pingpong"])
@pytest.mark.parametrize("cluster", [(1, 1), (1, 2), (2, 2)], ids=str)
@needs("wgmma")
def test_hoppers_schedules(place, consumers, cluster):
    """Groups that are empty, end in either half of a tile, or pass a band; with a NaN in one, and rows left over."""
    settings = f"consumers={consumers},tile_n=32,stages=3,band=2,cluster_m={cluster[0]},cluster_n={cluster[1]}"
    target, sizes = Target(place, f"hopper:{settings}"), [0, 0, 1, 64, 65, 128, 400]
    random.Random(settings).shuffle(sizes)
    a, b = target.randn(sum(sizes) + 130, 136), target.randn(len(sizes), 136, 72)
    a[sum(sizes[: sizes.index(1)])] = a[sum(sizes) :] = torch.nan
    with emulating(dataclasses.replace(SMALL_H100, sms=10)):
        assert_both(target, a, b, ends(target, *sizes))


def test_a_group_taller_than_a_band_of_tiles():
    a, b = CPU.randn(300, 4), CPU.randn(2, 4, 40)
    assert_right(ws.grouped_gemm, a, b, ends(CPU, 290, 10), kernel="portable:tile_m=16,tile_n=16")


@pytest.mark.parametrize("transposed", [False, True])
def test_gradients_are_pytorchs_and_laid_out_like_the_weights(device, transposed):
    a, b, offsets = device.randn(50, 24), device.randn(3, 24, 24), ends(device, 20, 0, 25)
    b, grad = b.mT if transposed else b, device.randn(50, 24)
    inputs, wide = ([x.detach().to(dtype).requires_grad_() for x in (a, b)] for dtype in (BF16, torch.float64))
    ours = torch.autograd.grad(ws.grouped_gemm(*inputs, offsets), inputs, grad)
    theirs = torch.autograd.grad(
        torch.cat([wide[0][:20] @ wide[1][0], wide[0][20:45] @ wide[1][2]]), wide, grad[:45].double()
    )
    torch.testing.assert_close([x.double() for x in ours], list(theirs), rtol=0.01, atol=0.01)
    assert ours[1].stride() == b.stride()


def test_the_spec_passes_the_cpus_op_and_fails_a_wrong_group():
    a, b = CPU.randn(30, 16), CPU.randn(3, 16, 8)
    spec, call = call_of(ws.grouped_gemm, a, b, ends(CPU, 10, 10, 5))
    results = [ws.grouped_gemm(a, b, ends(CPU, *sizes)) for sizes in ((10, 10, 5), (10, 11, 4), (10, 10, 6))]
    assert [verify(spec, call, one).passed for one in results] == [True, False, False]


@pytest.mark.heavy
@pytest.mark.huge
def test_offsets_beyond_32_bits(target):
    memory, b = torch.empty(2**32 + 2**20, dtype=target.dtype, device=target.place), target.randn(17, 16, 8)
    far = memory.as_strided(b.shape, (2**28, 8, 1)).copy_(b)
    assert_right(ws.grouped_gemm, far[:, :2].flatten(1), far, ends(target, *[1] * 17), kernel=target.kernel)


def test_bad_arguments():
    a, b, offsets = CPU.randn(4, 8), CPU.randn(2, 8, 8), ends(CPU, 2, 2)
    for arguments, error, words in [
        ((a, b[0], offsets), ValueError, r"b \(groups, K, N\)"),
        ((a, b.half(), offsets), TypeError, "one dtype"),
        ((a, b, offsets.float()), TypeError, "int32 or int64"),
        ((a, b, ends(CPU, 0, 2, 2)), ValueError, r"shape \(2,\), the end of each group"),
        ((a, b, offsets.to("meta")), ValueError, "offsets is on meta"),
    ]:
        with pytest.raises(error, match=words):
            ws.grouped_gemm(*arguments)


def plan_for(op, gpu, kernel=None):
    spec = registry.find_spec(op)
    route = spec.route(spec.make(spec.case(spec.default_shapes[0], "bf16"), NOWHERE).using(kernel), gpu)
    return route.choice.plan(route.problem, gpu)


@pytest.mark.each_triton
@pytest.mark.parametrize("op", OPS)
def test_on_hopper_it_is_one_launch_of_wgmma(op):
    (binary,) = sound_binaries(plan_for(op, H100))
    assert all(word in binary.sass for word in ("HGMMA.64x192x16", "UTMALDG", "STG.E.128"))


@pytest.mark.parametrize("op", OPS)
def test_other_architectures(op, request):
    assert sound_binaries(plan_for(op, H100, "portable"))
    for arch in KNOWN_GPUS if request.config.getoption("--every-config") else [86]:
        assert len(plan_for(op, KNOWN_GPUS[arch]).compiled()) == 1
