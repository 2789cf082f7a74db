"""The Hopper GEMM's tiles, clusters and ways to split K: as PTX in the emulator, and on a GPU."""

import dataclasses
import random

import pytest
import torch
from support import BF16, FP16, FP32, VIEWS, Target, assert_product, assert_right, needs, plan_of

import warpsmith as ws
from warpsmith.ops.gemm.hopper.choice import TILES
from warpsmith.ops.gemm.hopper.config import ARRANGEMENTS
from warpsmith.ops.quantized.spec import quantized_by_pytorch
from warpsmith.runtime.device import SMALL_H100
from warpsmith.runtime.dispatch import emulating

# Enough for a cluster of eight, and so few that small problems take several waves.
TEN_SMS = dataclasses.replace(SMALL_H100, sms=10)
EMULATED = pytest.param("cpu", marks=pytest.mark.slow, id="emulated")
ON_GPU = pytest.param("cuda", marks=[pytest.mark.gpu, needs("wgmma")], id="gpu")
SPREADS = [
    "cluster_m=1,cluster_n=1,split_k=1,join=kernel",
    "cluster_m=2,cluster_n=1,split_k=1,join=kernel",
    "cluster_m=2,cluster_n=4,split_k=1,join=kernel",
    "cluster_m=1,cluster_n=2,split_k=3,join=kernel",
    "cluster_m=1,cluster_n=1,split_k=3,join=cluster",
    "cluster_m=2,cluster_n=2,split_k=2,join=cluster",
    "cluster_m=1,cluster_n=1,split_k=1,join=stream",
    "cluster_m=1,cluster_n=2,split_k=1,join=stream",
]


@pytest.fixture(params=[EMULATED, ON_GPU])
def anywhere(request):
    torch.manual_seed(0)
    if request.param == "cpu":
        with emulating(TEN_SMS):
            yield Target("cpu", "hopper")
    else:
        yield Target("cuda", "hopper")


def can_run(consumers, spread):
    return consumers != "pingpong" or "join=cluster" not in spread


@pytest.mark.races
@pytest.mark.parametrize(
    ("consumers", "spread"),
    [(one, spread) for one in ARRANGEMENTS for spread in SPREADS if can_run(one, spread)],
)
def test_each_arrangement_of_warps_and_blocks(anywhere, consumers, spread):
    """Adding in place shows a place that is stored twice, as where the last tiles overlap their neighbours."""
    side = ARRANGEMENTS[consumers][1][-1 if consumers != "cooperative" else 0]
    target = anywhere.using(f"tile_m={side},tile_n=40,tile_k=64,stages=3,consumers={consumers},{spread}")
    a, b = target.factors(300, 280, 328, "nt")
    c = target.randn(300, 280)
    total = c.clone()
    target.gemm(a, b, c=total, beta=1, out=total)
    assert_product(total, a, b, c=c, beta=1)


@pytest.mark.parametrize("seed", range(16))
def test_random_configs_on_random_problems(anywhere, seed):
    draw = random.Random(seed)
    consumers, mma_m, sides, step_bytes = draw.choice(TILES)
    tile = draw.sample([mma_m, draw.choice([side for side in sides if side % 16 == 0])], 2)
    dtype, layout = draw.choice([BF16, FP16, FP32]), draw.choice(["nn", "nt", "tn", "tt"])
    tile_k = draw.choice([step_bytes // dtype.itemsize, 16, 32])
    spread = draw.choice([one for one in SPREADS if can_run(consumers, one)])
    if "join=cluster" in spread and tile[0] * tile[1] > 128 * 128:  # its inbox would leave no room for stages
        spread = SPREADS[3]
    target = anywhere.using(f"tile_m={tile[0]},tile_n={tile[1]},tile_k={tile_k},consumers={consumers},{spread}")

    unit = draw.choice([1, 8, 8])
    m, n, k = (unit * draw.randint(1, most // unit) for most in (2 * tile[0] + 40, 2 * tile[1] + 40, 5 * tile_k))
    a, b = target.factors(m, n, k, layout, dtype)
    if draw.random() < 0.25:
        a, b = torch.stack([a, 2 * a]), torch.stack([b, -b])
    options = [
        {"bias": target.randn(n)},
        {"c": target.randn(m, n, dtype=draw.choice([FP32, FP16])), "beta": 0.5, "alpha": 0.3},
        {"activation": draw.choice(["silu", "gelu", "relu", "gelu_tanh"])},
        {"out_dtype": FP32},
    ]
    target.check(a, b, precision="tf32", **{key: x for one in options if draw.random() < 0.3 for key, x in one.items()})


@pytest.mark.races
@pytest.mark.parametrize(
    ("settings", "shape", "bias_dtype"),
    [
        ("tile_m=128,tile_n=192,consumers=pingpong,cluster_m=2", (600, 600, 72), BF16),  # several tiles each
        ("tile_m=112,tile_n=192,consumers=triple,cluster_m=2", (300, 408, 136), FP32),  # swapped, with an overlap
        ("tile_m=128,tile_n=256,consumers=cooperative", (300, 520, 64), FP16),
        ("tile_m=64,tile_n=80,consumers=single", (5, 72, 64), BF16),  # smaller than a tile
    ],
)
def test_the_epilogue_in_registers(anywhere, settings, shape, bias_dtype):
    target = anywhere.using(f"{settings},split_k=1,join=kernel")
    (a, b), bias = target.factors(*shape, "nt"), target.randn(shape[1], dtype=bias_dtype)
    (launch,) = plan_of(a, b, TEN_SMS, kernel=target.kernel, bias=bias, activation="gelu").launches
    assert "Direct<" in launch.program.text
    out = target.gemm(a.requires_grad_(), b, bias=bias, activation="gelu")
    (saved,) = [x for x in out.grad_fn.saved_tensors if x is not None and x.shape == out.shape]
    assert_product(out.detach(), a.detach(), b, bias=bias, activation="gelu")
    assert_product(saved, a.detach(), b, bias=bias)


@pytest.mark.races
@pytest.mark.parametrize("depth", [64, 136, 456], ids=["one step", "fewer steps than subtiles", "many steps"])
@pytest.mark.parametrize(
    "settings",
    [
        "tile_m=128,tile_n=256,consumers=cooperative,cluster_m=2",  # all of it waits, and a block may have no rows
        "tile_m=256,tile_n=160,consumers=cooperative",  # only some of it, in one buffer
        "tile_m=136,tile_n=192,consumers=triple",  # swapped, and its last subtile overlaps
    ],
)
def test_a_tile_waits_in_registers_for_the_next_main_loop(anywhere, settings, depth):
    target = anywhere.using(f"{settings},split_k=1,join=kernel")
    (a, b), bias = target.factors(600 if target.place == "cpu" else 9000, 1064, depth, "nt"), target.randn(1064)
    (launch,) = plan_of(a, b, TEN_SMS, kernel=target.kernel, bias=bias).launches
    assert "KEPT_WORDS = 0" not in launch.program.text
    target.check(a, b, bias=bias, alpha=0.5)


@pytest.mark.races
@pytest.mark.parametrize("depth", [64, 128, 584], ids=["too short to split", "two slices", "all the slices"])
@pytest.mark.parametrize(
    "settings",
    [
        "tile_m=88,tile_n=128,consumers=cooperative,split_k=2,stages=7",  # which fit only with one buffer for both
        "tile_m=128,tile_n=16,consumers=cooperative,split_k=2",  # an inbox that is smaller than a buffer
        "tile_m=192,tile_n=96,consumers=triple,split_k=3",
    ],
)
def test_warpgroups_share_their_staging_where_a_cluster_splits_k(anywhere, settings, depth):
    target = anywhere.using(f"{settings},tile_k=64,join=cluster,cluster_m=1,cluster_n=1")
    target.check(*target.factors(200, 136, depth, "nt"), c=target.randn(200, 136), beta=0.5)


@pytest.mark.parametrize("side", [72, 88, 104])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_a_narrow_last_subtile(anywhere, side, is_swapped):
    tile = (side, 64) if is_swapped else (64, side)
    target = anywhere.using(f"tile_m={tile[0]},tile_n={tile[1]},consumers=single,split_k=1,join=kernel")
    target.check(*target.factors(230, 232, 72, "nt"))


@pytest.mark.parametrize("view", ["stepped", "scalar expanded", "columns expanded", "one element in"])
def test_a_bias_and_c_of_any_strides(anywhere, view):
    (a, b), c, bias = anywhere.factors(40, 48, 56), VIEWS[view](anywhere, 40, 48), VIEWS[view](anywhere, 1, 48)[0]
    assert_product(anywhere.gemm(a, b, c=c, beta=1, bias=bias), a, b, c=c, beta=1, bias=bias)


@pytest.mark.parametrize("tiles", [3, 9, 12, 17, 19])
def test_stream_k_deals_out_any_last_wave(anywhere, tiles):
    """Few tiles are cut into equal slices, and many into shares that span two tiles."""
    target = anywhere.using("tile_m=64,tile_n=16,tile_k=64,consumers=single,cluster_m=1,cluster_n=1,join=stream")
    waves = 1 if target.place == "cpu" else 13
    a, b = target.factors(64, 16 * tiles * waves, 7 * 64, "nt")
    assert len(plan_of(a, b, TEN_SMS, kernel=target.kernel).launches) == 2  # the first clears the flags
    target.check(a, b)
    assert torch.equal(target.gemm(a, b), target.gemm(a, b))


@pytest.mark.parametrize(("consumers", "mma_m", "sides", "step_bytes"), TILES)
@pytest.mark.parametrize("variant", ["plain", "swapped", "transposed", "unaligned", "tf32"])
def test_the_widest_tiles_over_several_waves(hopper, consumers, mma_m, sides, step_bytes, variant):
    tile_m, tile_n = (sides[0], mma_m) if variant == "swapped" else (mma_m, sides[0])
    tile_k = step_bytes // (4 if variant == "tf32" else 2)
    hopper = hopper.using(f"tile_m={tile_m},tile_n={tile_n},tile_k={tile_k},consumers={consumers},{SPREADS[1]}")
    m, n, k = 20 * tile_m + 8, 20 * tile_n + 8 + (variant == "unaligned"), 7 * tile_k + 8
    a, b = hopper.factors(m, n, k, "tn" if variant == "transposed" else "nt", FP32 if variant == "tf32" else BF16)
    hopper.check(a, b, bias=hopper.randn(n) if variant != "plain" else None, precision="tf32")


@pytest.mark.races
@pytest.mark.parametrize(
    ("name", "of_input", "of_weight", "settings"),
    [
        ("e4m3", "group", "group", "tile_m=128,tile_n=128,stages=2,split_k=1"),
        ("int8", "row", "group", "tile_m=64,tile_n=64,stages=12,split_k=2"),
        ("e4m3", "group", "block", "tile_m=16,tile_n=128,stages=3,split_k=1"),
        ("int8", "block", "group", "tile_m=32,tile_n=64,stages=4,split_k=3"),
        ("e4m3", "group", "tensor", "tile_m=64,tile_n=128,stages=3,split_k=1"),
        ("e4m3", "group", "block", "tile_m=128,tile_n=256,stages=3,split_k=2"),
        ("int8", "block", "group", "tile_m=256,tile_n=128,stages=2,split_k=1"),
    ],
)
def test_scales_that_change_along_k(anywhere, name, of_input, of_weight, settings):
    """Through the ring, and as consumers load them. No two are alike, and every edge is ragged."""
    factors = [
        quantized_by_pytorch(anywhere.randn(rows, 1296), name, granularity)
        for rows, granularity in ((267, of_input), (392, of_weight))
    ]
    for one in factors:
        one.scale.uniform_(0.002, 0.02)
    assert_right(ws.linear, *factors, kernel=anywhere.using(settings).kernel)
