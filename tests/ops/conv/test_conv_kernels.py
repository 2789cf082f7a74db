"""The Hopper and the depthwise convolutions: as PTX in the emulator, and on a GPU."""

import dataclasses
import random

import pytest
import torch
from support import FP32, Target, assert_right, needs
from torch.nn import functional

import warpsmith as ws
from warpsmith.lab.correctness.checker import check
from warpsmith.ops._spec.base import operator_call
from warpsmith.ops.conv.hopper.choice import TILES
from warpsmith.runtime import registry
from warpsmith.runtime.device import SMALL_H100
from warpsmith.runtime.dispatch import emulating

OPS = ("conv2d", "conv2d_backward", "conv2d_weight_backward")
EMULATED = pytest.param("cpu", marks=pytest.mark.slow, id="emulated")
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu, id="gpu")


@pytest.fixture(params=[EMULATED, ON_GPU])
def anywhere(request):
    """The emulator has two SMs, so small problems take several waves."""
    torch.manual_seed(0)
    if request.param == "cpu":
        with emulating(SMALL_H100):
            yield Target("cpu")
    else:
        yield Target("cuda")


def assert_case(target, op, shape, dtype, kernel, **options):
    spec = registry.find_spec(op)
    case = dataclasses.replace(spec.case(shape, dtype), **options)
    assert check(spec, spec.make(case, torch.device(target.place)).using(kernel)).fault is None, (case, kernel)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


@pytest.mark.races
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("options", [{"fused": True}, {"layout": "nchw", "kind": "dilated"}], ids=["fused", "nchw"])
@needs("wgmma")
def test_hopper(anywhere, op, options):
    assert_case(anywhere, op, (3, 72, 9, 40, 3, 1), "fp16", "hopper", **options)


@pytest.mark.parametrize("op", OPS)
@needs("wgmma")
def test_hopper_at_stride_2(anywhere, op):
    for shape, options in [
        ((3, 72, 10, 40, 3, 2), {"fused": True}),
        ((5, 40, 2, 32, 3, 2), {}),
        ((2, 64, 16, 64, 4, 2), {"layout": "nchw"}),
        ((9, 32, 30, 136, 5, 2), {"kind": "dilated"}),
    ][: 2 if anywhere.place == "cpu" else 4]:
        assert_case(anywhere, op, shape, "bf16", "hopper", **options)


@pytest.mark.races
@pytest.mark.parametrize("box", ["tap", "halo"])
@needs("wgmma")
def test_hopper_in_tf32(anywhere, box):
    assert_case(anywhere, "conv2d", (3, 40, 9, 104, 3, 1), "tf32", f"hopper:box={box}", fused=True)
    assert_case(anywhere, "conv2d_backward", (2, 40, 10, 24, 3, 2), "tf32", f"hopper:box={box}")


@pytest.mark.parametrize("tile", TILES, ids=str)
@needs("wgmma")
def test_hopper_tiles_over_many_waves(anywhere, tile):
    is_small = anywhere.place == "cpu"
    for box, shape in {
        "tap": (12, 16, 7, 136, 3, 1) if is_small else (70, 136, 14, 264, 3, 1),
        "halo": (3, 72, 9, 24, 3, 1) if is_small else (29, 72, 57, 72, 5, 1),
    }.items():
        kernel = "hopper:tile_m={},tile_n={},consumers={},box={}".format(*tile, box)
        assert_case(anywhere, "conv2d", shape, "bf16", kernel, fused=True)


@pytest.mark.parametrize("seed", range(6))
@needs("wgmma")
def test_any_halo(anywhere, seed):
    draw = random.Random(seed)
    taps, dilation, padding = ([draw.randint(least, most) for _ in "rc"] for least, most in ((1, 4), (1, 3), (0, 4)))
    size = [(taps[i] - 1) * dilation[i] + draw.randint(1, 12) for i in (0, 1)]
    x, weight = channels_last(anywhere.randn(2, 24, *size)), anywhere.randn(16, 24, *taps)
    kernel = f"hopper:tile_m=64,tile_n=64,box=halo,stages={draw.randint(2, 5)}"
    assert_right(ws.conv2d, x, weight, anywhere.randn(32)[::2], padding=padding, dilation=dilation, kernel=kernel)


@pytest.mark.races
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((2, 24, 11, 24, 3, 1), "fp16", {"fused": True}),
        ((1, 6, 12, 6, 3, 2), "bf16", {"layout": "nchw"}),
        ((2, 5, 9, 5, 5, 2), "fp32", {}),
        ((1, 132, 9, 132, 7, 1), "bf16", {}),
    ],
    ids=["3x3", "nchw", "odd channels", "7x7"],
)
def test_depthwise(anywhere, op, shape, dtype, options):
    assert_case(anywhere, op, shape, dtype, "depthwise", kind="depthwise", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_depthwise_over_many_waves(op):
    for shape in [(37, 200, 45, 200, 3, 1), (37, 72, 45, 72, 5, 2), (9, 520, 30, 520, 7, 1)]:
        assert_case(Target("cuda"), op, shape, "bf16", "depthwise", kind="depthwise")


@pytest.mark.parametrize("seed", range(4))
def test_any_depthwise_geometry(anywhere, seed):
    draw = random.Random(seed)
    taps, padding = ([draw.randint(least, 4) for _ in "rc"] for least in (1, 0))
    channels, size = draw.randint(2, 9), [count + draw.randint(0, 12) for count in taps]
    x = channels_last(anywhere.randn(2, channels, *size, dtype=FP32)).requires_grad_()
    weight = anywhere.randn(channels, 1, *taps, dtype=FP32, requires_grad=True)
    options = {"stride": 1 + seed % 2, "padding": padding, "groups": channels}
    assert ws.explain(ws.conv2d, x, weight, **options).kernel.startswith("depthwise")
    ours, theirs = ws.conv2d(x, weight, **options), functional.conv2d(x.double(), weight.double(), **options).float()
    grad = torch.randn_like(ours)
    found = [(y, *torch.autograd.grad(y, (x, weight), grad)) for y in (ours, theirs)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "groups"), [pytest.param("hopper:box=halo", 1, marks=needs("wgmma")), ("depthwise", 8)]
)
def test_an_infinity_reaches_only_the_outputs_that_read_it(anywhere, kernel, groups):
    x, weight = channels_last(anywhere.randn(2, 8, 11, 9)), anywhere.randn(8, 8 // groups, 3, 3)
    x[0, 1, 7, 7], x[0, 2, -1, -1] = torch.inf, torch.nan
    reached = functional.conv2d((~x.isfinite()).double(), torch.ones_like(weight).double(), padding=1, groups=groups)
    assert torch.equal(ws.conv2d(x, weight, padding=1, groups=groups, kernel=kernel).isfinite(), reached < 0.5)


def test_an_infinity_at_the_edge_reaches_only_the_depthwise_taps_that_read_it(anywhere):
    x, grad = (channels_last(anywhere.randn(1, 8, 5, 5).abs() + 1) for _ in range(2))
    x[0, 3, -1, -1] = torch.inf
    op = registry.find_spec("conv2d_weight_backward").op
    ours = operator_call(op, grad, x, (3, 3), (1, 1), (1, 1, 1, 1), (1, 1), 8, False, True).using("depthwise").run()
    reached = torch.zeros_like(ours, dtype=torch.bool)
    reached[3, 0, 1:, 1:] = True
    assert torch.equal(ours.isfinite(), ~reached)
