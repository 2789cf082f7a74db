"""The IEEE float32 kernel."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FP32, VIEWS, Target, assert_product, plan_of, route_of

import warpsmith as ws
from warpsmith.ops.gemm.simt.choice import TILES
from warpsmith.runtime.device import H100, KNOWN_GPUS, device_at

META = Target("meta")
LAYOUTS = ["nn", "nt", "tn", "tt"]


@pytest.mark.races
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_with_a_bias(simt, layout):
    a, b = simt.factors(132, 260, 52, layout, FP32)
    simt.using("tile_m=128,tile_n=128").check(a, b, bias=simt.randn(260, dtype=FP32), alpha=0.5)


@pytest.mark.races
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_tile_in_vectors_and_in_single_elements(simt, tile):
    tiled = simt.using("tile_m={},tile_n={},split_k=2".format(*tile))
    tiled.check(*simt.factors(tile[0] + 4, tile[1] + 8, 100, "nn", FP32))
    tiled.check(*simt.factors(tile[0] + 3, tile[1] + 1, 71, "tt", FP32))


@pytest.mark.races
def test_only_the_rows_of_the_last_wave_are_sliced(simt):
    device = device_at(simt.randn(1).get_device())
    whole_rows = 32 * device.sms  # in two matrices of two columns of tiles, they fill one wave
    a, b, c = (simt.randn(*shape, dtype=FP32) for shape in [(2, whole_rows + 9, 70), (2, 70, 68), (68,)])
    sliced = simt.using("tile_m=32,tile_n=64,split_k=3")
    assert plan_of(a, b, device, kernel=sliced.kernel).scratch == [2 * 3 * 9 * 68 * 4]
    sliced.check(a, b, c=c, beta=0.5, activation="relu")


@pytest.mark.parametrize("view", VIEWS)
def test_views(simt, view):
    floats = simt._replace(dtype=FP32)
    simt.check(VIEWS[view](floats, 21, 37), VIEWS[view](floats, 37, 19))


@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_an_unaligned_operand_is_copied_only_if_it_is_used_often(simt, layout):
    a, b = simt.factors(5, 2051, 13, layout, FP32)
    assert ws.explain(ws.gemm, a, b, kernel="simt").copies == ("a, to align it to 16 bytes",)
    simt.check(a, b)


@settings(max_examples=12)
@given(shape=st.tuples(*[st.integers(0, 140)] * 3), layout=st.sampled_from(LAYOUTS), slices=st.integers(1, 3))
def test_any_size_and_split(simt, shape, layout, slices):
    simt.using(f"split_k={slices}").check(*simt.factors(*shape, layout, FP32))


@pytest.mark.parametrize("slices", [1, 2])
def test_the_whole_epilogue(simt, slices):
    options = {"bias": simt.randn(44), "c": simt.randn(36, 1), "beta": 2, "activation": "gelu"}
    simt.using(f"split_k={slices}").check(*simt.factors(36, 44, 70, dtype=FP32), out_dtype=torch.float16, **options)


def test_accumulating_into_a_transposed_result(simt):
    (a, b), c = simt.factors(36, 44, 20, dtype=FP32), simt.randn(44, 36, dtype=FP32).T
    out = c.clone()
    simt.gemm(a, b, c=out, beta=1.0, out=out)
    assert_product(out, a, b, c=c, beta=1.0)


def test_a_gradient_passes_the_activation(simt):
    a, b = simt.factors(20, 24, 12, dtype=FP32)
    (ours,) = torch.autograd.grad(simt.gemm(a.requires_grad_(), b, activation="silu").sum(), a)
    (theirs,) = torch.autograd.grad(torch.nn.functional.silu(a.double() @ b.double()).sum(), a)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("left", "right"), [((3, 20, 12), (3, 12, 8)), ((20, 13), (2, 3, 13, 7)), ((2, 1, 2, 9, 8), (3, 1, 8, 4))], ids=str
)
def test_batches(simt, left, right):
    simt.check(simt.randn(*left, dtype=FP32), simt.randn(*right, dtype=FP32))


def test_a_slice_whose_neighbours_are_nan(simt):
    whole = torch.full((40, 40), torch.nan, device=simt.place)
    whole[4:21, 4:21] = simt.randn(17, 17, dtype=FP32)
    simt.check(whole[4:21, 4:21], whole[4:21, 4:21].T)


def test_all_of_float32_is_kept(simt):
    a = torch.full((8, 8), 1 + 2**-12, device=simt.place)
    assert torch.equal(simt.gemm(a, torch.eye(8, device=simt.place)), a)


@pytest.mark.gpu
@pytest.mark.heavy
def test_offsets_beyond_32_bits():
    gpu = Target("cuda", "simt")
    a, b = gpu.factors(2**16 + 128, 128, 2**15, dtype=FP32)
    torch.testing.assert_close(gpu.gemm(a, b)[-128:], (a[-128:].double() @ b.double()).float(), rtol=0, atol=0.02)


@pytest.mark.parametrize("arch", KNOWN_GPUS)
def test_large_ieee_calls_choose_it_and_it_does_not_spill(arch):
    for layout in LAYOUTS if arch == 90 else ["nt"]:
        plan = plan_of(*META.factors(4096, 4096, 4096, layout, FP32), KNOWN_GPUS[arch])
        binary = plan.launches[0].program.compile((), plan.device)
        assert ("gemm_simt" in binary.name, binary.spilled_bytes, plan.copies) == (True, 0, [])
        assert binary.registers < 250  # at its limit, ptxas gives up keeping operands in different banks


@settings(max_examples=40)
@given(shape=st.tuples(*[st.integers(1, 300) | st.integers(300, 20000)] * 3))
def test_partial_sums_take_at_most_a_few_waves_of_tiles(shape):
    plan = plan_of(*META.factors(*(4 * size for size in shape), dtype=FP32), kernel="simt")
    assert sum(plan.scratch) <= 4 * H100.sms * 2 * 128 * 128 * 4


def test_a_thin_call_gets_a_thin_tile_and_fills_the_gpu():
    for m, n, side in ((5, 3072, "tile_m"), (3072, 5, "tile_n")):
        a, b = META.factors(m, n, 8192, "nt", FP32)
        assert getattr(route_of(a, b).choice.config, side) == 16
        assert plan_of(a, b).launches[0].grid[0] >= 2 * H100.sms


def test_a_tile_that_it_lacks_is_named():
    with pytest.raises(ValueError, match="takes the tiles"):
        route_of(*META.factors(64, 64, 64, dtype=FP32), kernel="simt:tile_m=48")
