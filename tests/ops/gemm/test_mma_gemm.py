"""The GEMM on mma.sync: as emulated PTX, and on a GPU that has no wgmma or poses as one."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, FP16, FP32, VIEWS, plan_of, route_of, sound_binaries

import warpsmith as ws
from warpsmith.runtime.device import KNOWN_GPUS

MMA_GPUS = [gpu for gpu in KNOWN_GPUS.values() if gpu.has_only_mma_sync]


def unplaced(m, n, k, dtype=FP16):
    return torch.empty(m, k, dtype=dtype, device="meta"), torch.empty(n, k, dtype=dtype, device="meta").T


@pytest.mark.races
@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_each_layout_on_ragged_shapes(mma, layout):
    target = mma.using("tile_m=128,tile_n=128")
    for shape in [(136, 264, 200), (8, 8, 8), (35, 80, 19)]:
        target.check(*target.factors(*shape, layout, FP16))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["nt", "tn"])
@pytest.mark.parametrize(
    "tile", [(128, 256), (256, 128), (128, 64), (64, 128), (64, 64), (32, 128), (16, 64), (128, 16)]
)
def test_each_tile(mma, tile, layout):
    if mma.place == "cpu" and (layout == "nt") != (mma.arch == 80):
        pytest.skip("each compile takes seconds, so each emulated GPU takes one layout")
    target = mma.using("tile_m={},tile_n={},order=n,band=2".format(*tile))
    target.check(*target.factors(tile[0] + 24, 2 * tile[1] + 8, 328, layout, FP16))


def test_any_sizes_and_slices(mma):
    @settings(max_examples=12)
    @given(st.integers(1, 150), st.integers(2, 150), st.integers(0, 60), st.integers(1, 5))
    def agrees(m, n, k, slices):
        target = mma.using(f"tile_m=64,tile_n=64,split_k={slices}")
        target.check(*target.factors(m, n, 8 * k, "nt", FP16))

    agrees()


@pytest.mark.parametrize(("n", "activation", "out_dtype"), [(72, "gelu", FP16), (79, "relu", FP32)], ids=str)
def test_the_epilogue(mma, n, activation, out_dtype):
    a, b = mma.factors(70, n, 64, "nt", FP16)
    options = {"bias": mma.randn(n, dtype=FP32), "c": mma.randn(70, n, dtype=BF16), "alpha": 0.3, "beta": -2.0}
    mma.check(a, b, activation=activation, out_dtype=out_dtype, **options)


def test_a_bias_that_is_stepped_or_expanded(mma):
    a, b = mma.factors(40, 48, 64, "nt")
    for bias in (mma.randn(96)[::2], mma.randn(1).expand(48)):
        mma.check(a, b, bias=bias)


def test_an_activations_input_is_kept_for_its_gradient(mma):
    x, weight = (mma.randn(40, 64, dtype=FP16).div_(3).requires_grad_() for _ in "xw")
    y = ws.linear(x, weight, activation="silu", kernel="mma")
    wanted = torch.nn.functional.silu(x.float() @ weight.float().T)
    grads = [torch.autograd.grad(one.sum(), (x, weight)) for one in (y, wanted)]
    torch.testing.assert_close(*grads, rtol=0.01, atol=0.01)


def test_broadcast_batches_and_a_strided_result(mma):
    a, b = mma.randn(2, 1, 40, 24, dtype=FP16), mma.randn(3, 24, 48, dtype=FP16)
    mma.check(a, b, c=mma.randn(3, 1, 48, dtype=FP16), beta=1.0)
    mma.check(a, b, out=mma.randn(3, 2, 48, 40, dtype=FP16).permute(1, 0, 3, 2))


@pytest.mark.parametrize("view", ["sliced", "rows expanded", "overlapping", "one element in"])
def test_views(mma, view):
    target = mma._replace(dtype=FP16).using("tile_m=64,tile_n=64")
    target.check(VIEWS[view](target, 40, 24), VIEWS[view](target, 32, 24).T)


def test_bfloat16_needs_ampere(mma):
    a, b = mma.factors(40, 48, 56, "nt", BF16)
    if mma.arch < 80:
        with pytest.raises(NotImplementedError, match="take no bfloat16: use float16"):
            mma.gemm(a, b)
        assert ws.explain(ws.gemm, a, b).kernel == "portable"
    else:
        mma.check(a, b)


@pytest.mark.parametrize("gpu", MMA_GPUS, ids=lambda gpu: gpu.name)
def test_an_ordinary_call_takes_it_with_a_tile_that_fits(gpu):
    @settings(max_examples=40)
    @given(st.integers(1, 20000), st.integers(1, 2000), st.integers(1, 2000))
    def fits(m, n, k):
        choice = route_of(*unplaced(m, 8 * n, 8 * k), gpu).choice
        assert choice.kernel.name == "mma"
        assert choice.config.shared_bytes <= gpu.shared_bytes
        assert choice.config.tile_m <= max(128, 2 * m)

    fits()


@pytest.mark.parametrize(
    ("arch", "instruction"), [(75, "HMMA.1688.F32"), (80, "HMMA.16816.F32"), (120, "HMMA.16816.F32")]
)
def test_its_code(arch, instruction):
    (binary,) = sound_binaries(plan_of(*unplaced(4096, 4096, 4096), KNOWN_GPUS[arch]))
    assert binary.matrix_instruction == instruction
    assert "LDSM" in binary.sass
    assert ("LDGSTS" in binary.sass) == (arch >= 80)


@pytest.mark.parametrize("text", ["tile_m=48", "tile_k=16", "stages=1", "tile_m=128,tile_n=256,tile_k=128,stages=3"])
def test_bad_settings_are_refused(text):
    with pytest.raises(ValueError, match="kernel 'mma' cannot use"):
        route_of(*unplaced(256, 256, 256), KNOWN_GPUS[86], kernel=f"mma:{text}")
