"""The convolution and its gradients: every kernel against float64, and the call against PyTorch's."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import BF16, FP16, FP32, VIEWS, Target, assert_right, call_of, compiled, needs
from torch.nn import functional

import warpsmith as ws
from warpsmith.lab.correctness.checker import check, same_bits, verify
from warpsmith.ops._spec.base import operator_call
from warpsmith.runtime import registry

OPS = ("conv2d", "conv2d_backward", "conv2d_weight_backward")
FORMATS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}
every_format = pytest.mark.parametrize("layout", FORMATS.values(), ids=FORMATS)
CPU, GPU = Target("cpu", dtype=FP32), Target("cuda")


def with_gradients(function, inputs, **options):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs, **options)
    grad = torch.linspace(-1, 1, result.numel(), device=result.device).sin().view(result.shape).to(result.dtype)
    return [result.detach(), *torch.autograd.grad(result, inputs, grad)]


def assert_as_pytorch(inputs, **options):
    ours = with_gradients(ws.conv2d, inputs, precision="ieee", **options)
    theirs = with_gradients(functional.conv2d, [x.double() for x in inputs], **options)
    for one, other in zip(ours, theirs, strict=True):
        tolerance = max(2 * torch.finfo(one.dtype).eps, 4e-6) * (other.abs().max() if other.numel() else 0)
        torch.testing.assert_close(one.double(), other, rtol=0, atol=float(tolerance))
    return ours


def assert_case(target, op, shape, dtype, kernel=None, **options):
    spec = registry.find_spec(op)
    case = dataclasses.replace(spec.case(shape, dtype), **options)
    assert check(spec, spec.make(case, torch.device(target.place)).using(kernel)).fault is None, case


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("share", range(2))
def test_hard_shapes(device, op, share):
    spec = registry.find_spec(op)
    for i, shape in list(enumerate(spec.hard_shapes(device.place == "cpu")))[share::2]:
        for case in spec.variants(spec.case(shape, ("bf16", "fp32", "tf32", "fp16")[i % 4])):
            assert check(spec, spec.make(case, torch.device(device.place))).fault is None, case


@pytest.mark.races
@pytest.mark.parametrize("op", OPS)
def test_groups_and_a_stem(device, op):
    assert_case(device, op, (2, 48, 6, 40, 3, 1), "fp16", "portable", kind="grouped")
    assert_case(device, op, (2, 3, 12, 16, 5, 2), "fp16", "portable", layout="nchw")


@pytest.mark.races
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((2, 3, 38, 72, 7, 2), "nhwc"),
        ((1, 3, 32, 20, 7, 2), "nchw"),
        ((1, 4, 19, 10, 6, 2), "nchw"),
        ((9, 1, 17, 5, 3, 1), "nhwc"),
    ],
    ids=str,
)
@needs("cp.async")
def test_stem(device, shape, layout):
    assert_case(device, "conv2d", shape, "fp16" if layout == "nhwc" else "bf16", "stem", layout=layout, fused=True)


@needs("cp.async")
def test_stem_with_uneven_sides_and_views(device):
    x, weight, bias = device.randn(2, 2, 9, 50)[..., ::2], device.randn(9, 2, 5, 2).mT, device.randn(18)[::2]
    assert_right(ws.conv2d, x, weight, bias, padding=(3, 1), kernel="stem")


@every_format
@needs("cp.async")
def test_stem_copies_no_dense_input_for_one_filter(device, layout):
    x, weight = device.randn(2, 3, 5, 7).to(memory_format=layout), device.randn(1, 3, 3, 3)
    assert not any("input" in copy for copy in ws.explain(ws.conv2d, x, weight).copies)
    assert_right(ws.conv2d, x, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", FORMATS)
@needs("cp.async")
def test_stem_over_many_waves(layout):
    assert_case(GPU, "conv2d", (40, 3, 150, 136, 7, 2), "bf16", "stem", layout=layout)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("size", "taps", "stride"), [(12, 3, 1), (16, 5, 2)])
def test_depthwise_in_several_strips(device, op, size, taps, stride):
    assert_case(device, op, (1, 8, size, 8, taps, stride), "bf16", kind="depthwise")


def test_a_tall_depthwise_filter_goes_in_pieces(device):
    inputs = [device.randn(*shape, dtype=FP32) for shape in [(1, 4, 9, 3), (4, 2, 14, 2)]]
    assert_as_pytorch(inputs, groups=2, padding=(4, 1))


@pytest.mark.parametrize("op", OPS[:2])
@pytest.mark.parametrize(("shape", "layout"), [((2, 20, 9, 12, 3, 1), "nhwc"), ((1, 3, 2, 70, 3, 1), "nchw")], ids=str)
def test_winograd(device, op, shape, layout):
    assert_case(device, op, shape, "fp32", "winograd", layout=layout, fused=True)


def test_winograds_bound_holds_for_uneven_data_and_fails_tf32(device):
    x, weight = device.randn(1, 32, 11, 10, dtype=FP32), device.randn(16, 32, 3, 3, dtype=FP32)
    for image in (x.relu(), x * (3 * torch.randn_like(x[:, :1])).exp()):
        for padding in (0, 2):
            assert_right(ws.conv2d, image, weight.abs(), padding=padding, precision="ieee", kernel="winograd")
    spec, call = call_of(ws.conv2d, x, weight, precision="ieee", kernel="winograd")
    assert verify(spec, call, ws.conv2d(x, weight, precision="tf32", kernel="implicit")).passed == (device.arch < 80)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@every_format
@pytest.mark.parametrize(
    ("weight", "options"),
    [
        ((6, 4, 3, 2), {"padding": "same", "dilation": (2, 3)}),
        ((8, 1, 3, 3), {"groups": 4, "stride": (2, 1), "padding": (0, 2)}),
        ((6, 4, 1, 1), {"stride": 3}),
        ((6, 4, 1, 1), {"padding": 1}),
        ((6, 2, 2, 2), {"groups": 2, "stride": 3, "padding": "valid"}),
    ],
    ids=["same", "multiplier", "strided 1x1", "padded 1x1", "stride beyond the filter"],
)
def test_arguments_gradients_and_formats(device, layout, weight, options):
    device = device._replace(dtype=FP32)
    inputs = [device.randn(2, 4, 7, 9).to(memory_format=layout), device.randn(*weight), device.randn(weight[0])]
    result, x_grad, weight_grad, _ = assert_as_pytorch(inputs, **options)
    assert all(one.is_contiguous(memory_format=layout) for one in (result, x_grad))
    assert weight_grad.is_contiguous()


@settings(max_examples=12)
@given(data=st.data())
def test_any_geometry(data):
    def pair(least, most):
        return tuple(data.draw(st.integers(least, most)) for _ in range(2))

    size, taps, stride, padding, dilation = pair(1, 8), pair(1, 3), pair(1, 3), pair(0, 2), pair(1, 2)
    assume(all(size[i] + 2 * padding[i] > (taps[i] - 1) * dilation[i] for i in (0, 1)))
    groups, channels = data.draw(st.sampled_from([(1, 1), (1, 9), (2, 1), (2, 5)]))
    x = CPU.randn(1, groups * channels, *size).to(memory_format=data.draw(st.sampled_from(list(FORMATS.values()))))
    with ws.emulate():
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        assert_as_pytorch([x, CPU.randn(2 * groups, channels, *taps)], **options)


@pytest.mark.parametrize("taps", [1, 3])
def test_one_channel_gives_the_same_in_any_layout(device, taps):
    x, weight = device.randn(2, 1, 6, 5), device.randn(4, 1, taps, taps)
    results = [ws.conv2d(x.as_strided(x.shape, (30, step, 5, 1)), weight) for step in (30, 1, 7)]
    assert all(torch.equal(results[0], other) for other in results[1:])
    assert_right(ws.conv2d, x.as_strided(x.shape, (30, 1, 5, 1)), weight)


@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view):
    for taps, groups in ((3, 1), (1, 1), (3, 32)):
        x, weight = VIEWS[view](device, 2, 32, 4, 5), VIEWS[view](device, 32, 32 // groups, taps, taps)
        assert_right(ws.conv2d, x, weight, VIEWS[view](device, 32), groups=groups)


def test_one_pixel_gives_a_contiguous_result_and_numpy_integers_are_integers(device):
    x, weight, two = device.randn(2, 4, 1, 1), device.randn(4, 2, 3, 3), np.int64(2)
    assert ws.conv2d(x, weight, padding=two, groups=two).is_contiguous()


def test_more_output_pixels_than_the_kernels_number_go_to_pytorch():
    with ws.emulate():
        assert "32 bits" in ws.explain(ws.conv2d, torch.ones(1, 1, 8, 8), torch.ones(1, 1, 3, 1), padding=25000).reason


def test_no_batch_and_an_empty_one(device):
    weight = device.randn(4, 3, 3, 3, dtype=FP32)
    for shape in [(3, 5, 5), (0, 3, 5, 5)]:
        assert_as_pytorch([device.randn(*shape, dtype=FP32), weight])


@pytest.mark.parametrize("channels", [3, 32])
def test_a_nan_reaches_only_the_outputs_that_read_it(device, channels):
    x, weight = device.randn(2, channels, 8, 8), device.randn(32, channels, 3, 3)
    x[1, 0, 3, 4] = torch.nan
    assert torch.equal(
        ws.conv2d(x, weight, padding=1).isnan().cpu(),
        functional.conv2d(x.cpu().float(), weight.cpu().float(), padding=1).isnan(),
    )


@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
def test_a_gradient_passes_the_activation(device, activation):
    inputs = [device.randn(*shape, dtype=FP32) for shape in [(1, 4, 5, 5), (4, 4, 3, 3), (4,)]]
    after = torch.relu if activation == "relu" else lambda y: functional.gelu(y, approximate="tanh")
    ours = with_gradients(ws.conv2d, inputs, activation=activation, precision="ieee")
    theirs = with_gradients(lambda *x: after(functional.conv2d(*x)), [x.double() for x in inputs])
    torch.testing.assert_close([x.double() for x in ours], theirs, rtol=1e-4, atol=1e-4)


FINE = 1 + 2**-12  # which tf32 rounds to 1


def fine_identity(device):
    return torch.full((1, 64, 8, 8), FINE, device=device.place), torch.eye(64, device=device.place)[..., None, None]


@needs("tf32")
def test_float32_follows_pytorchs_switches(device, monkeypatch):
    x, weight = fine_identity(device)
    for enabled, allow_tf32, value in ((True, True, 1), (True, False, FINE), (False, True, FINE), (True, True, 1)):
        with torch.backends.cudnn.flags(enabled=enabled, allow_tf32=allow_tf32):
            assert (ws.conv2d(x, weight) == value).all()
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert (ws.conv2d(x, weight) == FINE).all()
    torch.set_float32_matmul_precision("high")
    try:
        assert (ws.linear(x.view(64, 64), weight.view(64, 64)) == FINE).all()
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.heavy
@needs("tf32")
def test_the_switches_are_read_when_a_compiled_graph_or_a_backward_pass_runs(device):
    x, weight = fine_identity(device)
    for function in (ws.conv2d, compiled(lambda x, weight: ws.conv2d(x, weight), device)):
        assert (function(x, weight) == 1).all()
        y = function(x.requires_grad_(), weight)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert (function(x, weight) == FINE).all()
            assert (torch.autograd.grad(y, x, x.detach())[0] == FINE).all()


def assert_same_infinities(ours, exact):
    assert torch.equal(ours.isfinite(), exact.isfinite())
    torch.testing.assert_close(ours.double(), exact, rtol=0.02, atol=0.3)


@pytest.mark.parametrize(("size", "stride"), [(7, 1), (13, 1), (22, 2), (16, 1)])
def test_an_infinity_at_the_edge_reaches_only_the_taps_that_read_it(target, size, stride):
    x = target.randn(1, 32, size, size).contiguous(memory_format=torch.channels_last)
    x[0, 3, -1, -1], x[0, 5, -1, 2], x[0, 7, 2, -1] = torch.inf, -torch.inf, torch.inf
    grad = target.randn(1, 32, size // stride, size // stride).abs() + 1
    spec = registry.find_spec("conv2d_weight_backward")
    ours = (
        operator_call(spec.op, grad, x, (3, 3), (stride, stride), (1, 1, 1, 1), (1, 1), 1, False, True)
        .using(target.kernel)
        .run()
    )
    patches = functional.unfold(x.double(), 3, padding=1, stride=stride)[0]
    assert_same_infinities(ours, (grad.double().flatten(2)[0, :, None] * patches).sum(-1).view(32, 32, 3, 3))


@pytest.mark.parametrize(
    ("kernel", "channels", "dtype"),
    [("winograd", 20, FP32), pytest.param("stem", 3, FP16, marks=needs("cp.async")), (None, 3, FP32)],
)
def test_an_infinity_reaches_only_the_outputs_that_read_it(device, kernel, channels, dtype):
    x, weight = device.randn(2, channels, 14, 11, dtype=dtype), device.randn(8, channels, 3, 3, dtype=dtype)
    x[0, 1, 5, 6], x[0, 2, -1, -1] = torch.inf, -torch.inf
    bias = device.randn(8, dtype=dtype)
    ours = ws.conv2d(x, weight, bias, padding=1, precision="ieee", kernel=kernel)
    exact = (weight.double().flatten(1)[..., None] * functional.unfold(x.double(), 3, padding=1)[:, None]).sum(2)
    assert_same_infinities(ours, (exact + bias[:, None]).view(ours.shape))


def test_on_the_cpu_it_is_pytorchs_op_and_numpy_comes_back():
    x, weight = np.random.default_rng(0).random((2, 3, 6, 6)), np.ones((2, 3, 2, 2))
    wanted = functional.conv2d(torch.tensor(x), torch.tensor(weight), stride=2)
    torch.testing.assert_close(ws.conv2d(torch.tensor(x), torch.tensor(weight), stride=2), wanted)
    with ws.emulate():
        result = ws.conv2d(x.astype("f"), weight.astype("f"), stride=2, precision="ieee")
    np.testing.assert_allclose(result, wanted, rtol=1e-5)


@pytest.mark.heavy
def test_same_padding_and_a_stride_compile_once_for_every_image(device):
    def model(x, first, second):
        return ws.conv2d(ws.conv2d(x, first, padding="same", activation="relu"), second, stride=2)

    fast, weights = compiled(model, device, dynamic=True), [device.randn(4, 4, taps, taps) for taps in (3, 2)]
    for i, size in enumerate((5, 7, 9)):
        inputs = [device.randn(6, 4, size, size + 3).to(memory_format=torch.channels_last), *weights]
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            torch.testing.assert_close(*(with_gradients(function, inputs) for function in (fast, model)))


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_the_same_bits_every_time(dtype):
    inputs = [GPU.randn(*shape, dtype=dtype) for shape in [(16, 64, 28, 28), (64, 64, 3, 3), (64,)]]
    results = with_gradients(ws.conv2d, inputs, padding=1, precision="ieee")
    for _ in range(200):
        assert all(map(same_bits, results, with_gradients(ws.conv2d, inputs, padding=1, precision="ieee")))


@pytest.mark.heavy
@pytest.mark.huge
@pytest.mark.parametrize("groups", [1, 16])
def test_offsets_beyond_32_bits(device, groups):
    memory, x = torch.empty(2**32 + 2**20, dtype=BF16, device=device.place), device.randn(17, 16, 3, 3)
    far = memory.as_strided(x.shape, (2**28, 1, 48, 16)).copy_(x)
    assert_as_pytorch([far, device.randn(16, 16 // groups, 2, 2)], groups=groups)


@pytest.mark.heavy
@pytest.mark.huge
def test_a_batch_above_65535_and_beyond_31_bits(gpu):
    x, weight = gpu.randn(2**19 + 3, 8, 8, 64).permute(0, 3, 1, 2), gpu.randn(64, 64, 3, 3)
    whole, last = (ws.conv2d(one, weight, padding=1, kernel=gpu.kernel)[-3:].clone() for one in (x, x[-3:]))
    torch.testing.assert_close(whole, last)


@pytest.mark.parametrize(
    ("weight", "options", "error", "words"),
    [
        ((4, 3, 3, 3), {}, ValueError, "channels of input and weight"),
        ((3, 2, 3, 3), {"groups": 2}, ValueError, "groups=2"),
        ((4, 4, 7, 7), {}, ValueError, "does not fit"),
        ((4, 4, 3), {}, ValueError, "weight .K, C"),
        ((4, 4, 3, 3), {"stride": 0}, ValueError, "stride must be at least 1"),
        ((4, 4, 3, 3), {"stride": 2, "padding": "same"}, ValueError, "stride of 1"),
        ((4, 4, 3, 3), {"padding": "full"}, ValueError, "'valid', 'same'"),
        ((4, 4, 3, 3), {"dilation": 1.5}, TypeError, "integer or a pair"),
        ((4, 4, 3, 3), {"bias": torch.ones(3)}, ValueError, r"bias must have shape \(4,\)"),
        ((4, 4, 3, 3), {"bias": torch.ones(4).half()}, TypeError, "one dtype"),
        ((4, 4, 3, 3), {"activation": "tanh"}, ValueError, "activation must be"),
        ((4, 4, 2, 2), {"kernel": "winograd"}, NotImplementedError, "3 x 3"),
    ],
)
def test_bad_arguments(weight, options, error, words):
    with pytest.raises(error, match=words):
        ws.conv2d(torch.ones(1, 4, 5, 5), torch.ones(weight), **options)
