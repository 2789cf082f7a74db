"""Choosing and planning are pure, so they are tested for every GPU with none at hand."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, FP32, Target, plan_of, route_of

from warpsmith.runtime.arguments import split
from warpsmith.runtime.device import H100, KNOWN_GPUS

META = Target("meta")


@pytest.mark.parametrize(
    ("shape", "dtype", "arch", "kernel", "because"),
    [
        ((4096, 4096, 4096), BF16, 90, "hopper", "TMA and wgmma"),
        ((8192, 50257, 768), BF16, 90, "hopper", "TMA and wgmma"),
        ((4095, 4097, 4093), BF16, 90, "hopper", "TMA and wgmma"),
        ((4096, 4096, 4096), BF16, 80, "mma", "has mma.sync"),
        ((4096, 4096, 4096), BF16, 75, "portable", "no bfloat16"),
        ((1, 4096, 4095), BF16, 80, "portable", "repay a copy"),
        ((4096, 4096, 4096), BF16, 100, "portable", "sm_100"),
        ((1, 4096, 4095), BF16, 90, "portable", "repay a copy"),
        ((128, 128, 128), BF16, 90, "portable", "K is too short"),
        ((24, 32, 0), FP32, 90, "portable", "smallest tile"),
    ],
)
def test_the_kernel_and_its_reason(shape, dtype, arch, kernel, because):
    choice = route_of(*META.factors(*shape, "nt", dtype), KNOWN_GPUS[arch]).choice
    assert choice.kernel.name == kernel
    assert because in choice.reason


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(0, 256, 256), (256, 0, 256)])
def test_an_empty_product_is_priced_without_a_warning(shape):
    assert not route_of(*META.factors(*shape, "nt"), kernel="hopper").choice.config.refusal(2, H100)


def test_tiles_follow_the_shape():
    def config(*shape, **options):
        return route_of(*META.factors(*shape, "nt"), **options).choice.config

    large = config(8192, 8192, 8192)
    assert large.tile_m * large.tile_n >= 128 * 192
    assert config(1024, 1024, 1024).cluster_blocks == 1  # in one wave, a GPC shares the loads of lone blocks
    assert config(6000, 5000, 3016).cluster_blocks > 1  # which it hardly does if their rows are off a line
    assert config(3, 8192, 8192).tile_m <= 16
    assert config(128, 128, 65536).split_k > 8
    assert config(8192, 3072, 768, activation="gelu").consumers == "pingpong"


@pytest.mark.parametrize(
    ("shape", "streams"),
    [
        ((6400, 1024, 10_000), True),
        ((8192, 4096, 14336), False),  # the last of many waves is a small part of the time
        ((6400, 1024, 200_000), False),  # the operands of an uneven last wave are many times L2
    ],
)
def test_stream_k_is_chosen_only_for_a_clear_gain(shape, streams):
    kernel = "hopper:tile_m=128,tile_n=256,cluster_m=2,cluster_n=1,split_k=1"
    assert (route_of(*META.factors(*shape, "tn"), kernel=kernel).choice.config.join == "stream") == streams


@pytest.mark.parametrize("shape", [(4096, 768, 262144), (12288, 4096, 128256), (16384, 1024, 262144)])
def test_the_workspace_of_a_long_k_is_no_larger_than_l2(shape):
    assert sum(plan_of(*META.factors(*shape)).scratch) <= H100.l2_bytes


def test_a_batch_that_shares_b_is_one_tall_matrix():
    problem = route_of(META.randn(4, 5, 100, 64), META.randn(64, 32)).problem
    assert problem[:4] == (1, 2000, 32, 64)


def test_only_what_tma_cannot_read_is_copied():
    assert plan_of(*META.factors(4096, 4096, 4096, "tn")).copies == []
    assert plan_of(*META.factors(8192, 50257, 768, "nt")).copies == []
    assert [note[0] for note in plan_of(*META.factors(4096, 4096, 4093, "nn")).copies] == ["a"]
    assert [note[0] for note in plan_of(*META.factors(512, 512, 512, "nn", FP32), precision="tf32").copies] == ["b"]


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("width", [768, 4096])
def test_sequence_lengths_share_a_handful_of_compiles(arch, width):
    plans = [
        plan_of(META.randn(length, width), META.randn(width, width).T, KNOWN_GPUS[arch]) for length in range(100, 151)
    ]
    assert len({(launch.program, split(launch.arguments, [])) for one in plans for launch in one.launches}) <= 5


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("tile_m=128,tile_n=256,tile_k=64,stages=5", "shared memory"),
        ("tile_m=256,tile_n=256", "registers"),
        ("tile_m=16,tile_n=16", "must be 128 or 256"),
        ("tile_m=64,tile_n=220,consumers=single", "multiple of 8"),
        ("tile_m=64,tile_n=216,consumers=single", "multiple of 16"),
        ("cluster_m=4,cluster_n=4", "at most 8 blocks"),
        ("join=atomics", "kernel, cluster or stream"),
        ("join=stream,split_k=2", "split_k must be 1"),
        ("join=cluster,split_k=2,consumers=pingpong,tile_n=128", "one tile"),
        ("stages=1", "stages must be from 2"),
        ("consumers=many", "one of single, cooperative, triple, pingpong"),
        ("tile_k=48", "tile_k must be"),
    ],
)
def test_impossible_hopper_settings(settings, reason):
    with pytest.raises(ValueError, match=reason):
        route_of(*META.factors(512, 512, 512), kernel=f"hopper:{settings}")


@pytest.mark.parametrize("layout", ["nt", "tn"])
@pytest.mark.parametrize(
    "settings",
    [
        "tile_m=128,tile_n=256,tile_k=64,stages=4,consumers=cooperative,split_k=1",
        "tile_m=160,tile_n=128,tile_k=64,stages=5,consumers=cooperative,split_k=2",
        "tile_m=64,tile_n=256,tile_k=64,stages=5,consumers=pingpong,split_k=3",
        "tile_m=64,tile_n=32,tile_k=256,stages=4,consumers=single,split_k=16",
        "tile_m=16,tile_n=64,tile_k=256,stages=5,consumers=single,split_k=1",
    ],
)
def test_tuned_configs_that_name_no_cluster_still_apply(settings, layout):
    config = route_of(*META.factors(512, 512, 8192, layout), kernel=f"hopper:{settings},order=n,band=4").choice.config
    assert {f"{key}={value}" for key, value in config._asdict().items()} > set(settings.split(","))


def test_settings_are_kept_and_the_rest_is_chosen():
    config = route_of(*META.factors(512, 512, 512), kernel="hopper:tile_m=128,stages=4").choice.config
    assert (config.tile_m, config.stages) == (128, 4)
    assert config.refusal(2, H100) is None


SIZES = st.integers(1, 300) | st.integers(1, 70000)


@settings(max_examples=300)
@given(
    SIZES,
    SIZES,
    SIZES,
    st.sampled_from(["nn", "nt", "tn"]),
    st.sampled_from([BF16, FP32]),
    st.sampled_from(list(KNOWN_GPUS)),
    st.booleans(),
)
def test_every_choice_is_valid_and_fits_its_gpu(m, n, k, layout, dtype, arch, tf32):
    gpu, precision = KNOWN_GPUS[arch], "tf32" if tf32 else "ieee"
    a, b = META.factors(m, n, k, layout, dtype)
    kernel, config, _ = route_of(a, b, gpu, precision=precision).choice
    if kernel.name != "simt":
        assert config.refusal(*{"hopper": (dtype.itemsize, gpu), "mma": (gpu,), "portable": ()}[kernel.name]) is None
        assert config.stages * (config.tile_m + config.tile_n) * config.tile_k * dtype.itemsize <= gpu.shared_bytes
    assert all(0 < launch.grid[0] < 2**31 for launch in plan_of(a, b, gpu, precision=precision).launches)


def test_a_huge_batch_stays_on_the_grids_first_axis():
    (launch,) = plan_of(META.randn(70000, 8, 8, dtype=torch.half), META.randn(70000, 8, 8, dtype=torch.half)).launches
    assert launch.grid == (70000, 1, 1)
