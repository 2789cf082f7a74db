"""Which kernel a convolution gets, and what that compiles to, with no GPU."""

import dataclasses

import pytest
from support import sound_binaries

from warpsmith.runtime import registry
from warpsmith.runtime.device import H100, KNOWN_GPUS, NOWHERE

STEM, WIDE, POINTWISE, STRIDED = (
    (128, 3, 224, 64, 7, 2),
    (128, 64, 56, 64, 3, 1),
    (128, 256, 56, 64, 1, 1),
    (128, 128, 56, 128, 3, 2),
)


def route_for(op, shape, dtype="fp16", gpu=H100, **options):
    spec = registry.find_spec(op)
    return spec.route(spec.make(dataclasses.replace(spec.case(shape, dtype), **options), NOWHERE), gpu)


def plan_for(*case, gpu=H100, **options):
    route = route_for(*case, gpu=gpu, **options)
    return route.choice.plan(route.problem, gpu)


@pytest.mark.parametrize(
    ("shape", "dtype", "arch", "kernel"),
    [
        (WIDE, "fp16", 90, "hopper"),
        (WIDE, "fp16", 80, "portable"),
        (WIDE, "fp32", 80, "winograd"),
        (WIDE, "tf32", 90, "hopper"),
        (WIDE, "tf32", 80, "portable"),
        ((1, 64, 8, 64, 3, 1), "fp32", 90, "portable"),
        ((1, 2048, 7, 2048, 3, 1), "fp32", 90, "portable"),
        ((2800, 512, 9, 512, 3, 1), "fp32", 90, "portable"),
        (POINTWISE, "fp16", 80, "gemm"),
        (STRIDED, "fp16", 90, "hopper"),
        ((128, 128, 57, 128, 3, 2), "fp16", 90, "portable"),
        (STEM, "bf16", 80, "stem"),
        (STEM, "fp16", 75, "portable"),
        (STEM, "tf32", 90, "portable"),
        ((128, 3, 224, 768, 16, 16), "fp16", 90, "portable"),
    ],
)
def test_choice(shape, dtype, arch, kernel):
    assert route_for("conv2d", shape, dtype, KNOWN_GPUS[arch]).choice.kernel.name == kernel


@pytest.mark.parametrize("op", ["conv2d", "conv2d_backward", "conv2d_weight_backward"])
def test_depthwise_layers_choose_by_their_layout_and_filter(op):
    for shape, layout, kernel in (
        (WIDE, "nhwc", "depthwise"),
        (WIDE, "nchw", "portable"),
        ((8, 64, 56, 64, 9, 1), "nhwc", "portable"),
        ((8, 63, 56, 63, 3, 1), "nhwc", "portable"),
    ):
        assert route_for(op, shape, kind="depthwise", layout=layout).choice.kernel.name == kernel


def test_few_filters_over_a_large_image_load_each_input_once():
    assert route_for("conv2d", (8, 48, 120, 48, 3, 1)).choice.config.box == "halo"
    assert route_for("conv2d", (256, 512, 5, 512, 3, 1)).choice.config.box == "tap"


@pytest.mark.parametrize(
    "config", [(128, 256, 4), (256, 128, 4), (128, 128, 6), (256, 64, 4), (128, 64, 8), (128, 256, 2)], ids=str
)
def test_a_tuned_config_of_the_first_release_still_applies(config):
    for shape in (WIDE, STRIDED):
        route = route_for("conv2d", shape)
        settings = dict(zip(("tile_m", "tile_n", "stages"), config, strict=True))
        assert route.choice.kernel.configure(route.problem, H100, settings)[:3] == config


@pytest.mark.parametrize(
    ("options", "settings", "words"),
    [
        ({}, {"box": "halo"}, "at stride 1"),
        ({}, {"stages": 17}, "stages"),
        ({"kind": "depthwise"}, {"vector": 1}, "16"),
    ],
)
def test_bad_settings_are_named(options, settings, words):
    route = route_for("conv2d", STRIDED, **options)
    with pytest.raises(ValueError, match=words):
        route.choice.kernel.configure(route.problem, H100, settings)


def test_there_is_no_im2col_buffer():
    assert (
        plan_for("conv2d", WIDE).scratch
        == plan_for("conv2d", STRIDED).scratch
        == plan_for("conv2d", POINTWISE).scratch
        == plan_for("conv2d", STEM).scratch
        == []
    )
    assert sum(plan_for("conv2d", STEM, "tf32").scratch) < 1.4 * 128 * 3 * 224**2 * 4


@pytest.mark.each_triton
@pytest.mark.parametrize(
    ("op", "shape", "words"),
    [
        ("conv2d", WIDE, ("HGMMA", "UTMALDG.5D", "UTMASTG.5D")),
        ("conv2d_weight_backward", STEM, ("HGMMA", "LDGSTS")),
        ("conv2d_weight_backward", WIDE, ("HGMMA", "UTMALDG.5D")),
    ],
)
def test_each_loads_asynchronously_for_the_tensor_cores(op, shape, words):
    assert any(all(word in binary.sass for word in words) for binary in sound_binaries(plan_for(op, shape)))


@pytest.mark.each_triton
def test_the_stem_is_one_launch_that_stores_whole_vectors():
    (binary,) = sound_binaries(plan_for("conv2d", STEM))
    assert all(word in binary.sass for word in ("HMMA", "STG.E.128"))


@pytest.mark.slow
def test_winograd_and_depthwise_spill_nothing():
    assert len(sound_binaries(plan_for("conv2d", WIDE, "fp32"))) == 4
    for op in ("conv2d", "conv2d_weight_backward"):
        assert "LDG.E.64" in sound_binaries(plan_for(op, WIDE, kind="depthwise"))[0].sass


def test_other_architectures(request):
    for arch in KNOWN_GPUS if request.config.getoption("--every-config") else [86]:
        for op in ("conv2d", "conv2d_weight_backward"):
            assert plan_for(op, STRIDED, gpu=KNOWN_GPUS[arch]).compiled()
            assert plan_for(op, STRIDED, gpu=KNOWN_GPUS[arch], kind="depthwise").compiled()
        assert plan_for("conv2d", (8, 4, 224, 64, 7, 2), gpu=KNOWN_GPUS[arch]).compiled()
