"""The products by quantized and by sparse weights, against float64 on poisoned and guarded memory."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, FP16, FP32, VIEWS, Target, assert_right, call_of, needs

import warpsmith as ws
from warpsmith.lab.correctness.checker import check, same_bits, verify
from warpsmith.ops.quantized.formats import GRANULARITIES
from warpsmith.ops.quantized.spec import quantized_by_pytorch, uneven
from warpsmith.runtime import registry

OPS = ("gemm_quantized", pytest.param("gemm_sparse", marks=needs("sparse tensor cores")))
DENSE_INPUTS = ("int8 weights", "sparse")
KINDS = ("int8", "e4m3", "int8 weights", pytest.param("sparse", marks=needs("sparse tensor cores")))
every_kind = pytest.mark.parametrize("kind", KINDS)


def quantized(target, rows, depth, name, granularity="row"):
    return quantized_by_pytorch(uneven(target.randn(rows, depth)), name, granularity)


def operands(target, kind, m, n, k):
    if kind == "sparse":
        return target.randn(m, k), ws.sparsify(target.randn(n, k), prune=True)
    name, *weight_only = kind.split()
    return target.randn(m, k) if weight_only else quantized(target, m, k, name), quantized(target, n, k, name)


def assert_linear(target, x, weight, *bias, **options):
    assert_right(ws.linear, x, weight, *bias, kernel=target.kernel, **options)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("share", range(3))
def test_hard_shapes_and_calls(target, op, share):
    spec = registry.find_spec(op)
    for index, shape in list(enumerate(spec.hard_shapes(target.place == "cpu")))[share::3]:
        for case in spec.variants(spec.case(shape, list(spec.dtypes)[index % len(spec.dtypes)])):
            call = spec.make(case, torch.device(target.place)).using(target.kernel)
            for words, one in [("", call), *((words, one) for _, words, one in spec.stresses(call) if index == 1)]:
                assert check(spec, one).fault is None, (case, words)


@pytest.mark.races
@every_kind
def test_slices_of_k(target, kind):
    assert_linear(target.using("split_k=3"), *operands(target, kind, 20, 72, 1100), target.randn(72), activation="relu")


@pytest.mark.parametrize("of_input", GRANULARITIES)
@pytest.mark.parametrize("of_weight", GRANULARITIES)
def test_every_pair_of_granularities(target, of_input, of_weight):
    assert_linear(target, quantized(target, 130, 272, "e5m2", of_input), quantized(target, 136, 272, "e4m3", of_weight))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*KINDS, "e5m2 weights"])
def test_every_config(gpu, kind):
    name = gpu.kernel or "portable"
    spec, call = call_of(ws.linear, *operands(gpu._replace(dtype=FP16), kind, 2500, 2560, 400), kernel=name)
    route = spec.route(call)
    for config in route.choice.kernel.configs(route.problem, route.device):
        settings = ",".join(f"{key}={value}" for key, value in config._asdict().items())
        assert check(spec, call.using(f"{name}:{settings}")).fault is None, config


@every_kind
def test_inputs_of_any_rank_and_a_bias_that_broadcasts(device, kind):
    _, weight = operands(device, kind, 1, 24, 136)
    for shape, bias in [((136,), (24,)), ((2, 130, 136), (2, 1, 24)), ((2, 130, 136), (1,))]:
        x = device.randn(*shape[::-1]).permute(*reversed(range(len(shape))))
        x = x if kind in DENSE_INPUTS else ws.quantize(x, kind, "block" if shape[1:] else "group")
        assert_linear(device, x, weight, device.randn(*bias, dtype=FP32))


@pytest.mark.parametrize("kind", KINDS[2:])
@pytest.mark.parametrize("view", ["sliced", "rows expanded", "one element in", "negated lazily"])
def test_views_of_the_input(target, kind, view):
    assert_linear(target, VIEWS[view](target, 20, 144), operands(target, kind, 1, 24, 144)[1])


@every_kind
def test_empty_dimensions(device, kind):
    for m, n, k in [(0, 8, 16), (4, 0, 16), (4, 8, 0)]:
        assert_linear(device, *operands(device, kind, m, n, k), device.randn(n))


def test_gemm_takes_the_transpose_and_all_its_options(target):
    a, weight = operands(target, "e4m3", 40, 24, 144)
    options = {"alpha": -0.5, "beta": 2.0, "c": target.randn(40, 24), "bias": target.randn(24), "activation": "gelu"}
    assert_right(ws.gemm, a, weight.T, out_dtype=FP32, kernel=target.kernel, **options)
    out = options["c"].clone()
    assert target.gemm(a, weight.T, c=out, beta=1, out=out) is out
    assert same_bits(out, target.gemm(a, weight.T, c=options["c"], beta=1))


@pytest.mark.parametrize("granularity", ["tensor", "block"])
def test_scales_that_suit_either_direction_need_no_transpose(target, granularity):
    a, b = quantized(target, 144, 40, "e4m3", granularity), quantized(target, 144, 136, "e4m3", granularity)
    assert_right(ws.gemm, a.T, b, kernel=target.kernel)
    torch.testing.assert_close(a.T.dequantize(), a.dequantize().T, rtol=0, atol=0)


def test_int8_is_exact_in_int32(target):
    a, b = (torch.randint(96, 128, (rows, 2048), dtype=torch.int8, device=target.place) for rows in (40, 24))
    one = torch.ones((), device=target.place)
    factors = ws.Quantized(a, one, "tensor"), ws.Quantized(b, one, "tensor").T
    exact = a.double() @ b.double().T
    assert exact.min() > 2**24
    assert torch.equal(target.gemm(*factors, out_dtype=torch.int32), exact.int())
    assert torch.equal(target.gemm(*factors, out_dtype=FP32), exact.float())


def test_a_k_that_could_overflow_int32_is_cut(gpu):
    a = ws.Quantized(torch.full((16, 2**17 + 128), -128, dtype=torch.int8).cuda(), torch.ones(()).cuda(), "tensor")
    assert (gpu.gemm(a, a.T, out_dtype=FP32) == 2**14 * a.shape[1]).all()


def test_a_k_that_could_overflow_is_planned_in_slices_and_refused_in_int32():
    a = ws.Quantized(torch.empty(1, 2**17, dtype=torch.int8), torch.ones(()), "tensor")
    assert ws.explain(ws.linear, a, a, kernel="portable:split_k=1").config["split_k"] == 2
    with pytest.raises(ValueError, match="overflow int32"):
        ws.gemm(a, a.T, out_dtype=torch.int32)


def test_fp8_sums_are_promoted_over_a_long_k(gpu):
    """Left in the tensor cores, a sum of terms of one sign stops growing."""
    a = ws.quantize(gpu.randn(128, 65536).abs(), "e4m3")
    assert_right(ws.gemm, a, a.T, out_dtype=FP32, kernel=gpu.using("split_k=1").kernel)


@pytest.mark.parametrize("name", ["int8", "e4m3", "e5m2"])
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_every_weight_widens_exactly(target, name, dtype):
    like = ws.quantize(target.randn(256, 16), name, scale=1)
    like.data.view(torch.int8).zero_()[:, 3] = torch.arange(-128, 128)
    result = ws.linear(torch.ones(1, 16, dtype=dtype, device=target.place), like, kernel=target.kernel)
    torch.testing.assert_close(result[0], like.data[:, 3].to(dtype), rtol=0, atol=0, equal_nan=True)


def test_a_weight_that_is_not_2_4_is_refused_unless_pruned():
    weight = torch.tensor([[0, 1, 0, 2, 5, 0], [1, -3, 2, 0, 0, 0]], dtype=BF16)
    with pytest.raises(ValueError, match=r"weight\[1, 0:4\].*prune=True"):
        ws.sparsify(weight)
    pruned = ws.sparsify(weight, prune=True).to_dense()
    assert pruned.tolist() == [[0, 1, 0, 2, 5, 0], [0, -3, 2, 0, 0, 0]]
    assert torch.equal(ws.sparsify(pruned).to_dense(), pruned)


@settings(max_examples=20)
@given(n=st.integers(0, 300), k=st.integers(0, 300), seed=st.integers(0, 2**31))
def test_packing_keeps_any_2_4_weight(n, k, seed):
    torch.manual_seed(seed)
    places = torch.rand(n, -(-k // 4), 4).argsort(2).flatten(1)[:, :k]
    weight = (torch.randn(n, k) * (places < 2) * (torch.rand(n, k) < 0.8)).half()
    assert torch.equal(ws.sparsify(weight).to_dense(), weight)


@needs("sparse tensor cores")
def test_two_sparse_layers_equal_the_masked_dense_ones(target):
    x, (first, second) = target.randn(33, 200), (target.randn(*shape) / 8 for shape in [(272, 200), (40, 272)])
    layers = [ws.sparsify(weight, prune=True) for weight in (first, second)]
    ours = ws.linear(ws.linear(x, layers[0], activation="relu", kernel=target.kernel), layers[1], kernel=target.kernel)
    first, second = (
        weight.double() * (one.to_dense() != 0) for weight, one in zip((first, second), layers, strict=True)
    )
    torch.testing.assert_close(ours.double(), (x.double() @ first.T).relu() @ second.T, rtol=0.02, atol=0.03)


@pytest.mark.races
@pytest.mark.parametrize("more", ["tile_n=128", "tile_n=256,split_k=2", "tile_m=16"])
def test_a_sparse_weight_shared_by_a_cluster_with_an_odd_row_of_tiles(hopper, more):
    assert_linear(hopper.using(f"cluster_m=2,{more}"), *operands(hopper, "sparse", 300, 2600, 1100), hopper.randn(2600))


def test_more_sparse_stages_than_fit_are_refused():
    with ws.emulate(gpu="sm_90"), pytest.raises(ValueError, match="stages must be at most 3"):
        ws.linear(*operands(Target("cpu"), "sparse", 300, 272, 256), kernel="hopper:tile_n=256,stages=4")


@every_kind
def test_a_spec_passes_the_cpus_op_and_fails_what_is_wrong(kind):
    spec, call = call_of(ws.linear, *operands(Target("cpu"), kind, 20, 24, 300))
    right = call.run()
    one_wrong = right.clone()
    one_wrong[-1, right[-1].abs().argmax()] *= 1.05
    assert [verify(spec, call, x).passed for x in (right, one_wrong, torch.zeros_like(right))] == [True, False, False]


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.huge
@every_kind
def test_offsets_beyond_31_bits(gpu, kind):
    _, weight = operands(gpu, kind, 1, 4096, 4096)
    x = gpu.randn(2**19 + 3, 4096)
    whole, last = (one if kind in DENSE_INPUTS else ws.quantize(one, kind) for one in (x, x[-200:]))
    results = [ws.linear(one, weight, kernel=gpu.using("split_k=1").kernel)[-200:].clone() for one in (whole, last)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("name", "granularity", "k"), [("int8", "row", 1032), ("e4m3", "tensor", 77), ("e5m2", "row", 72)]
)
def test_turing_widens_a_weight_for_its_tensor_cores(name, granularity, k):
    target = Target("cpu", None, FP16)
    x, weight, bias = target.randn(40, k), quantized(target, 70, k, name, granularity), target.randn(70)
    with ws.emulate(gpu="sm_75"):
        assert [ws.explain(ws.linear, rows, weight).kernel for rows in (x, x[:16])] == ["widened", "portable"]
        assert_linear(target, x, weight, bias, activation="relu")
