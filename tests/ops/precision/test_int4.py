"""4-bit weights: the format, the choice of scales, and the three ways to multiply by one."""

import json

import pytest
import torch
from support import BF16, FP16, FP32, HALF, VIEWS, Target, assert_right, call_of, needs, sound_binaries

import warpsmith as ws
from warpsmith.lab.correctness.checker import check, same_bits, verify
from warpsmith.ops.quantized.int4.spec import GEMM_INT4
from warpsmith.runtime import registry
from warpsmith.runtime.device import H100, KNOWN_GPUS, NOWHERE, SMALL_H100
from warpsmith.runtime.dispatch import emulating
from warpsmith.runtime.kernel import selector

CPU = Target("cpu")
KERNELS = ("portable", pytest.param("hopper", marks=needs("wgmma")), "dequantized")


@pytest.fixture(params=KERNELS)
def kernel(request, device):
    """Each kernel, emulated and on the GPU."""
    if request.param == "hopper" and device.place == "cpu":
        with emulating(SMALL_H100):
            yield device._replace(kernel="hopper")
    else:
        yield device._replace(kernel=request.param, dtype=HALF)


def taken(kernel, dtype):
    """On sm_75 only the kernel that writes the weight out takes bfloat16."""
    return FP16 if kernel.kernel == "portable" and kernel.arch < 80 else dtype


def int4(weight):
    return ws.quantize(weight, "int4", "group")


def route_for(m, n, k, gpu=H100, kernel=None, dtype="bf16"):
    return GEMM_INT4.route(GEMM_INT4.make(GEMM_INT4.case((m, n, k), dtype), NOWHERE).using(kernel), gpu)


def plan_for(*shape, **options):
    route = route_for(*shape, **options)
    return route.choice.plan(route.problem, route.device)


def test_format_1_stays_readable():
    """The bytes are set from the description of the format, with none of its code."""
    n, k = 18, 130
    codes = torch.arange(32 * 256).view(32, 256) * 7 // 3 % 16
    scales, zero_points = torch.arange(1, 65).view(32, 2) / 8, torch.arange(64).view(32, 2) * 5 % 16
    data = torch.zeros(2, 2, 1072, dtype=torch.uint8)
    for col in range(256):
        a, b, c, d, e = col % 128 // 64, col % 64 // 16, col % 16 // 8, col % 8 // 2, col % 2
        places = 512 * a + 64 * torch.arange(8) + 16 * d + 4 * b + 2 * e + c
        data[col // 128, :, places] = (codes[0::2, col] + 16 * codes[1::2, col]).view(2, 8).byte()
    data[..., 1024:1056] = scales.T.contiguous().bfloat16().view(torch.uint8).view(2, 2, 32)
    data[..., 1056:] = zero_points.T.reshape(2, 2, 16)
    facts = {"format": 1, "granularity": "group", "source_dtype": "float32", "transposed": False, "int4": [n, k]}
    state = {"data": data.flatten(1), "_extra_state": torch.tensor(list(json.dumps(facts).encode())).byte()}

    weight = ws.Quantized.from_state_dict(state)
    values = (codes.view(32, 2, 128) - zero_points[..., None]) * scales[..., None]
    assert torch.equal(weight.dequantize(), values.flatten(1)[:n, :k])
    assert torch.equal(weight.scale, scales[:n])
    assert torch.equal(weight.zero_point, zero_points[:n].byte())
    assert torch.equal(ws.Quantized.from_state_dict(weight.T.state_dict()).dequantize(), weight.dequantize().T)


def test_the_search_beats_rounding_over_the_whole_range():
    x = CPU.randn(64, 8, 128, dtype=FP32) + CPU.randn(64, 8, 1, dtype=FP32)
    low, high = x.amin(2, keepdim=True).clamp(max=0), x.amax(2, keepdim=True).clamp(min=0)
    scale = ((high - low) / 15).bfloat16().float()
    zero_point = (-low / scale).round()
    plain = ((x / scale).round().clamp(-zero_point, 15 - zero_point) * scale - x).pow(4).sum(2)
    weight = int4(x.flatten(1))
    ours = (weight.dequantize().view_as(x) - x).pow(4).sum(2)
    assert (ours <= 1.01 * plain).all()
    assert ours.sum() < 0.92 * plain.sum()
    assert weight.nbytes * 8 / x.numel() == 4.1875


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_zeros_extremes_and_nan_quantize_as_on_the_cpu(device, dtype):
    facts, x = torch.finfo(dtype), CPU.randn(10, 200, dtype=dtype)
    x[0] = 0
    x[1, ::2] = 0
    x[2] = x[2].sign() * facts.max
    x[3] = x[3].abs() + 3
    x[4] *= facts.tiny
    x[5, 7], x[6, 130], x[7, 199] = torch.nan, torch.inf, -torch.inf
    weight = int4(x.to(device.place))
    assert torch.equal(weight.data.cpu(), registry.find_op("quantize_int4").in_pytorch(x))
    values = weight.dequantize().cpu()
    assert not values[0].any()
    assert not values[1, ::2].any()
    torch.testing.assert_close(values[2:4], x[2:4], rtol=0.2, atol=0)
    spoiled = torch.zeros_like(x, dtype=torch.bool)
    spoiled[5, :128] = spoiled[6:8, 128:] = True
    assert torch.equal(values.isnan(), spoiled)
    assert values[~spoiled].isfinite().all()


@pytest.mark.parametrize("op", ["quantize_int4", "dequantize_int4"])
def test_conversions_of_hard_shapes(device, op):
    spec = registry.find_spec(op)
    for index, shape in enumerate(spec.hard_shapes(device.place == "cpu")):
        call = spec.make(spec.case(shape, list(spec.dtypes)[index % 3]), torch.device(device.place))
        for words, one in [("", call), *((words, one) for _, words, one in spec.stresses(call) if index == 2)]:
            assert check(spec, one).fault is None, (shape, words)


@pytest.mark.slow
def test_hard_shapes_and_calls(kernel):
    for index, shape in enumerate(GEMM_INT4.hard_shapes(kernel.place == "cpu")):
        case = GEMM_INT4.case(shape, "bf16" if taken(kernel, (BF16, FP16)[index % 2]) == BF16 else "fp16")
        call = GEMM_INT4.make(case, torch.device(kernel.place)).using(kernel.kernel)
        for words, one in [("", call), *((words, one) for _, words, one in GEMM_INT4.stresses(call) if index == 1)]:
            assert check(GEMM_INT4, one).fault is None, (case, words)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_kernel_multiplies_by_the_bits_that_dequantize_gives(kernel, dtype):
    """The rows run down to scales that float16 cannot hold."""
    dtype = taken(kernel, dtype)
    weight = int4(kernel.randn(24, 128, dtype=FP32) * 0.4 ** torch.arange(24, device=kernel.place)[:, None])
    identity = torch.eye(128, dtype=dtype, device=kernel.place)
    product = ws.gemm(identity, weight.T, out_dtype=FP32, kernel=kernel.kernel)
    assert torch.equal(product, weight.dequantize(dtype).T.float())


@pytest.mark.races
@pytest.mark.parametrize("settings", ["tile_n=16,teams=4,stages=2", "tile_n=64,teams=2,stages=3,split_k=2"])
def test_teams_and_slices_of_k(device, settings):
    device = device._replace(dtype=HALF)
    x, weight = device.randn(12, 1700), int4(device.randn(72, 1700))
    assert_right(ws.linear, x, weight, device.randn(72), activation="relu", kernel=f"portable:{settings}")


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("rows", [3, 16, 30, 64, 200])
def test_every_config(gpu, rows):
    name = gpu.kernel or "portable"
    spec, call = call_of(ws.linear, gpu.randn(rows, 5000, dtype=HALF), int4(gpu.randn(1000, 5000)), kernel=name)
    route = spec.route(call)
    for config in route.choice.kernel.configs(route.problem, route.device):
        assert check(spec, call.using(selector(name, config._asdict()))).fault is None, config


@pytest.mark.parametrize("view", ["sliced", "rows expanded", "one element in"])
def test_views_of_the_input(kernel, view):
    assert_right(ws.linear, VIEWS[view](kernel, 5, 144), int4(kernel.randn(24, 144)), kernel=kernel.kernel)


def test_data_that_has_left_its_alignment_is_copied(kernel):
    x, weight = kernel.randn(5, 144), int4(kernel.randn(24, 144))
    wanted = ws.linear(x, weight, kernel=kernel.kernel)
    weight.data = torch.cat([weight.data.new_zeros(1), weight.data.flatten()])[1:].view_as(weight.data)
    assert same_bits(ws.linear(x, weight, kernel=kernel.kernel), wanted)
    assert "aligned" in ws.explain(ws.linear, x, weight, kernel=kernel.kernel).copies[-1]


def test_gemm_takes_the_transpose_and_all_its_options(kernel):
    a, weight = kernel.randn(2, 5, 144), int4(kernel.randn(24, 144))
    options = {"alpha": -0.5, "beta": 2.0, "c": kernel.randn(5, 24), "bias": kernel.randn(24), "activation": "gelu"}
    assert_right(ws.gemm, a, weight.T, out_dtype=FP32, kernel=kernel.kernel, **options)


@pytest.mark.parametrize("name", [None, "dequantized"])
def test_empty_dimensions(device, name):
    for m, n, k in [(0, 8, 16), (4, 0, 16), (4, 8, 0)]:
        weight = int4(device.randn(n, k))
        assert weight.dequantize().shape == (n, k)
        assert_right(ws.linear, device.randn(m, k), weight, device.randn(n), kernel=name)


def test_the_spec_passes_the_cpus_op_and_fails_what_is_wrong():
    spec, call = call_of(ws.linear, CPU.randn(20, 300), int4(weight := CPU.randn(24, 300)))
    results = call.run(), call.args[0] @ weight.T, torch.zeros(20, 24, dtype=BF16)
    assert [verify(spec, call, x).passed for x in results] == [True, False, False]


def test_dequantize_passes_its_gradient_straight_through(device):
    x, grad = device.randn(5, 136, requires_grad=True), device.randn(136, 5)
    assert torch.equal(torch.autograd.grad(int4(x).T.dequantize(), x, grad)[0], grad.T)


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.huge
def test_offsets_beyond_31_bits(gpu):
    """Each row of x picks one column, so the result is exact in any order of summation."""
    rows, columns = gpu.randn(1024, 8192), torch.tensor([0, 4100, 8191], device=gpu.place)
    x = torch.nn.functional.one_hot(columns, 8192).to(rows.dtype)
    tall = int4(rows.repeat(513, 1))
    assert tall.nbytes > 2**31
    assert torch.equal(tall.dequantize()[-1024:], int4(rows).dequantize())
    assert torch.equal(ws.linear(x, tall, kernel=gpu.kernel), int4(rows).dequantize()[:, columns].T.repeat(1, 513))


def test_bad_arguments_name_their_cause():
    x, dense = CPU.randn(4, 8), CPU.randn(8, 8)
    weight, changed = int4(dense), int4(dense)
    changed.data = changed.data[:, 1:]
    for call, error, words in [
        (lambda: ws.quantize(dense, "int4"), ValueError, "granularity 'group', not 'row'"),
        (lambda: ws.quantize(dense, "int4", "group", scale=1.0), ValueError, "takes no scale"),
        (lambda: int4(dense[None]), ValueError, r"\(N, K\), got shape \(1, 8, 8\)"),
        (lambda: int4(dense.int()), TypeError, "floating-point"),
        (lambda: ws.gemm(x, weight), ValueError, "run across K"),
        (lambda: ws.linear(x[:, :4], weight), ValueError, "K = 8"),
        (lambda: ws.linear(x.int(), weight), TypeError, "tensor of torch.int32"),
        (lambda: ws.linear(ws.quantize(x, "int8"), weight), TypeError, "tensor of floats"),
        (lambda: ws.linear(weight, ws.quantize(dense, "int8")), TypeError, "int4 is for weights"),
        (lambda: ws.gemm(x, weight.T, out_dtype=torch.int32), TypeError, "out_dtype"),
        (lambda: ws.linear(x, changed), ValueError, r"uint8 of shape \(1, 1072\)"),
        (changed.dequantize, ValueError, r"uint8 of shape \(1, 1072\)"),
        (lambda: ws.linear(x, weight, kernel="portable:tile_n=48"), ValueError, "tile_n from"),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize("gpu", KNOWN_GPUS.values(), ids=lambda gpu: gpu.name)
def test_every_gpu_has_a_plan_that_fits_and_few_rows_never_write_the_weight_out(gpu):
    for n, k in [(576, 576), (4096, 4096), (4096, 14336), (28672, 4096), (50257, 768)]:
        for m in (1, 9, 17, 33, 64, 100, 300, 4096):
            plan = plan_for(m, n, k, gpu=gpu)
            assert all(launch.shared_bytes <= gpu.shared_bytes for launch in plan.launches)
            is_written_out = any("dequantize" in copy for copy in plan.copies)
            assert is_written_out == ((m == 4096 and gpu.arch != 90) or gpu.arch < 80) or 64 < m < 4096


@pytest.mark.parametrize("m", [3, 40])
def test_turing_decodes_in_registers_too(m):
    with ws.emulate(gpu="sm_75"):
        call = GEMM_INT4.make(GEMM_INT4.case((m, 72, 1160), "fp16"), torch.device("cpu"))
        assert GEMM_INT4.route(call).choice.kernel.name == "portable"
        assert check(GEMM_INT4, call).fault is None


@pytest.mark.each_triton
@pytest.mark.parametrize(("name", "m", "instruction"), [("portable", 1, "HMMA"), ("hopper", 64, "HGMMA.64x64x16")])
def test_weights_are_read_in_whole_vectors_and_no_integer_is_converted(name, m, instruction):
    (binary,) = sound_binaries(plan_for(m, 28672, 4096, kernel=name))
    assert instruction in binary.sass
    assert "LDS.128" in binary.sass
    assert not any(word in binary.ptx for word in ("cvt.rn.f32.u", "cvt.rn.f32.s", "cvt.rn.bf16.u", "cvt.rn.bf16.s"))


@pytest.mark.slow
@pytest.mark.parametrize("gpu", KNOWN_GPUS.values(), ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("m", [1, 16, 32, 64, 128])
def test_every_config_compiles(gpu, m, request):
    if not request.config.getoption("--every-config"):
        pytest.skip("needs --every-config")
    for name in ["portable", *(["hopper"] if gpu.arch == 90 else []), "dequantized"]:
        route = route_for(m, 4096, 4096, gpu, name, "fp16")
        for config in route.choice.kernel.configs(route.problem, gpu):
            plan = plan_for(m, 4096, 4096, gpu=gpu, kernel=selector(name, config._asdict()), dtype="fp16")
            assert plan.compiled() if name == "dequantized" else sound_binaries(plan)
