"""Every memory-bound kernel, forward and backward, against its spec's bound on poisoned and guarded memory."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MEMORY_BOUND, assert_right, call_of, needs

import warpsmith as ws
from warpsmith.lab.correctness.checker import check, outputs_of, same_bits, verify
from warpsmith.runtime import registry
from warpsmith.runtime.device import CPU

CLUSTERED = [op for op in MEMORY_BOUND if "cluster" in registry.library_names(op)]


def call_on(device, op, shape, dtype, kernel=None):
    spec = registry.find_spec(op)
    return spec, spec.make(spec.case(shape, dtype), torch.device(device.place)).using(kernel)


@pytest.mark.parametrize("op", MEMORY_BOUND)
def test_hard_shapes(device, op):
    spec = registry.find_spec(op)
    shapes = [shape for shape in spec.hard_shapes(device.place == "cpu") if shape[0] * shape[1] < 2**24]
    for i, shape in enumerate(shapes):
        for case in spec.variants(spec.case(shape, ("fp32", "bf16", "fp16")[i % 3])):
            assert check(spec, spec.make(case, torch.device(device.place))).fault is None, case


@pytest.mark.parametrize("op", MEMORY_BOUND)
@pytest.mark.slow
def test_hard_calls(device, op):
    spec, call = call_on(device, op, registry.find_spec(op).hard_shapes(True)[1], "fp32")
    for _, words, harder in spec.stresses(call):
        assert check(spec, harder).fault is None, words


@pytest.mark.races
@pytest.mark.parametrize("op", [op for op in MEMORY_BOUND if "norm" in op or "softmax" in op or op == "cross_entropy"])
def test_rows_cut_among_blocks(device, op):
    spec, call = call_on(device, op, (5, 600), "fp32", "portable:tile_rows=4,tile_cols=64")
    for words, harder in [("", call), *((words, one) for _, words, one in spec.stresses(call))]:
        assert check(spec, harder).fault is None, words


@pytest.mark.races
@pytest.mark.parametrize("op", CLUSTERED)
@pytest.mark.parametrize(("dtype", "settings"), [("bf16", "cluster=2,stages=2,groups=2"), ("fp32", "cluster=4")])
@needs("clusters")
def test_rows_held_by_a_cluster(device, op, dtype, settings):
    spec, call = call_on(device, op, (5, 3000), dtype, f"cluster:threads=128,{settings}")
    for words, harder in [("", call), *((w, one) for need, w, one in spec.stresses(call) if need in (None, "carried"))]:
        assert check(spec, harder).fault is None, words


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("op", [*CLUSTERED, "add_rms_norm"])
@pytest.mark.parametrize("shape", [(300, 32768), (70, 131072), (3, 1_000_000), (2_000_000, 3), (999, 3584)], ids=str)
def test_wide_rows_and_many_rows(op, shape):
    spec = registry.find_spec(op)
    call = spec.make(spec.case(shape, "bf16"), torch.device("cuda"))
    assert check(spec, call).fault is None
    first = outputs_of(call.run())
    assert all(all(map(same_bits, first, outputs_of(call.run()))) for _ in range(50))


@pytest.mark.parametrize("op", MEMORY_BOUND)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.slow
def test_a_spec_passes_its_kernel_and_fails_what_is_wrong(op, dtype):
    spec = registry.find_spec(op)
    call = spec.make(spec.case(spec.hard_shapes(True)[1], dtype), CPU.place)
    right, *others = outputs_of(call.using("portable").run())
    one_wrong = right.clone()
    one_wrong.view(-1)[right.abs().argmax()] *= 1.25
    for wrong in (torch.zeros_like(right), one_wrong, *[right.bfloat16().float()] * (dtype == "fp32")):
        assert verify(spec, call, (wrong, *others) if others else wrong).fault is not None


@st.composite
def strided(draw):
    """A tensor of up to four dimensions in any order, each stepped, offset or expanded."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 8, 17]), min_size=1, max_size=4))
    order = draw(st.permutations(range(len(shape))))
    data = torch.randn([2 * shape[dim] + 1 for dim in order], generator=torch.Generator().manual_seed(0))
    x = data.to(draw(st.sampled_from([torch.float32, torch.bfloat16]))).permute(*map(order.index, range(len(shape))))
    cuts = [draw(st.sampled_from([slice(size), slice(1, size + 1), slice(1, None, 2), slice(1)])) for size in shape]
    return x[tuple(cuts)].expand(shape)


@settings(max_examples=40)
@given(x=strided(), data=st.data())
def test_any_strides_along_any_dimension(x, data):
    dim = data.draw(st.integers(0, x.dim() - 1))
    with ws.emulate():
        assert_right(ws.add, x, x.narrow(dim, 0, 1))
        assert_right(ws.softmax, x, dim)
        assert_right(ws.layer_norm, x, x.shape[dim:], x[(0,) * dim])
        assert_right(ws.topk, x, data.draw(st.integers(0, x.shape[dim])), dim, data.draw(st.booleans()))


def test_layer_norm_by_the_difference_of_two_means_fails():
    x = torch.randn(12, 8, generator=torch.Generator().manual_seed(0)) + 1e4
    spread = (x.square().mean(-1, keepdim=True) - x.mean(-1, keepdim=True).square()).clamp(min=0)
    assert verify(*call_of(ws.layer_norm, x, (8,)), (x - x.mean(-1, keepdim=True)) * (spread + 1e-5).rsqrt()).fault


def test_an_op_in_place_has_the_bound_of_its_input_and_not_of_its_result():
    x = torch.tensor([-60.0, 3.0])
    spec, call = call_of(ws.silu, x)
    (plain,), (in_place,) = (spec.expected(call.but(inplace=flag)) for flag in (False, True))
    assert torch.equal(in_place.bound, plain.bound)
