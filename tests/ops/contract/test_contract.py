"""What every op and every library kernel promises to PyTorch. An op is here because it is in the registry."""

import importlib

import pytest
import torch
from subjects import (
    arguments_of,
    in_dtype,
    in_float64,
    is_float,
    refusal,
    results_of,
    run,
    subject_of,
    tensors_in,
    with_tensors,
)
from support import BF16, FP32, assert_near, captured, compiled, needs

import warpsmith as ws
from warpsmith.lab.correctness.checker import same_bits, verify
from warpsmith.runtime import registry
from warpsmith.runtime.device import NOWHERE

OUTSIDE = "outside_product"
OPS = registry.op_names()
PUBLIC = [name for name in OPS if not name.endswith("_backward")]
# The gradient of `dequantize` goes to the tensor that was quantized, which is no argument. Its family tests that.
DIFFERENTIABLE = [name for name in OPS if registry.find_op(name).derivative and not name.startswith("dequantize")]

HEAVY_ON_A_GPU = [
    pytest.param(("cpu", None), id="emulated"),
    pytest.param(("cuda", None), id="gpu", marks=[pytest.mark.gpu, pytest.mark.heavy]),
]


def subjects(pairs, slow):
    def marks(name):
        return [pytest.mark.slow] * (name in slow) + [needs("sparse tensor cores")] * (name == "gemm_sparse")

    params = [
        pytest.param((name, kernel), id=f"{name}-{kernel or 'default'}", marks=marks(name)) for name, kernel in pairs
    ]
    return pytest.mark.parametrize("subject", params, indirect=True)


def ordinary_calls(names, slow=()):
    return subjects([(name, None) for name in [*names, OUTSIDE]], slow)


def kernels(names, slow=()):
    pairs = [(name, kernel) for name in names for kernel in registry.library_names(name)]
    return subjects([*pairs, (OUTSIDE, "portable")], slow)


@pytest.fixture
def subject(request, monkeypatch):
    """The op from outside joins a copy of the registry, so no other test sees it."""
    name, kernel = request.param
    if name == OUTSIDE:
        monkeypatch.setattr(registry, "_ops", dict(registry._ops))
        registry.add(importlib.import_module("outside_op").outside_product)
    return subject_of(name, kernel)


@pytest.fixture
def call(subject, device):
    """A kernel that the device cannot run is skipped. That an H100 can run each is a test of its own."""
    if subject.kernel not in (None, "portable") and (reason := refusal(subject, device.place)):
        pytest.skip(reason)
    return subject.call(device.place)


@kernels(OPS)
def test_the_spec_has_a_call_that_reaches_the_kernel(subject):
    call = subject.training(subject.call(NOWHERE))
    assert registry.spec_of(call) is subject.spec
    assert subject.spec.request(call).op is subject.op
    if subject.name in DIFFERENTIABLE:
        assert any(x.requires_grad for x in tensors_in(arguments_of(call)))


@pytest.mark.parametrize("device", HEAVY_ON_A_GPU, indirect=True)
@kernels(OPS, slow=["conv2d", "conv2d_backward", "gemm_sparse"])
def test_opcheck(subject, call, device):
    """Tracing does not depend on the kernel, and a backward op is traced with its forward op."""
    if any(x.is_floating_point() and x.itemsize == 1 for x in tensors_in(arguments_of(call))):
        call = subject._replace(variant=0).call(device.place)  # opcheck cannot compare fp8, so this one is int8
    checks = ["test_schema", "test_faketensor", "test_autograd_registration"]
    if subject.kernel == "portable" and subject.name in PUBLIC:
        checks.append("test_aot_dispatch_dynamic")
    if subject.kernel == "portable":  # which takes any strides
        call = with_tensors(call, stored_transposed)
    arguments = subject.spec.request(subject.training(call)).arguments.values()
    leaves = [x.detach().requires_grad_(x.requires_grad) if is_float(x) else x for x in arguments]
    found = torch.library.opcheck(subject.op.operator, (*leaves, subject.kernel), test_utils=checks)
    assert set(found.values()) == {"SUCCESS"}


def stored_transposed(x):
    return x.mT.contiguous().mT if x.dim() > 1 else x


@pytest.mark.parametrize("device", HEAVY_ON_A_GPU, indirect=True)
@ordinary_calls(PUBLIC, slow=["attention", "attention_varlen", "conv2d", "grouped_gemm", "moe", "rope"])
def test_it_compiles_whole_with_dynamic_shapes(subject, device):
    from torch.fx.experimental import _config as shapes

    def model(function, args, kwargs):
        return tensors_in(function(*args, **kwargs))

    torch.compiler.reset()
    fast = compiled(model, device, dynamic=True)
    assert subject.grown(1) != subject or subject.name.startswith("dequantize")  # whose only argument is a module
    for step, stance in ((1, "default"), (2, "fail_on_recompile")):
        call = subject.training(subject.grown(step).call(device.place))
        with torch.compiler.set_stance(stance), shapes.patch(use_duck_shape=False):  # sizes may be equal by chance
            results = results_of(call, fast(*call))
        torch.testing.assert_close(results, run(call))


@kernels(DIFFERENTIABLE)
@pytest.mark.each_triton
def test_values_are_the_specs_and_gradients_are_pytorchs(subject, call):
    training = subject.training(call)
    returned = training.run()
    assert verify(subject.spec, call, returned).fault is None
    expected = results_of(training, in_float64(subject.spec.request(training)))
    for result, wanted in zip(results_of(training, returned), expected, strict=True):
        assert_near(result, wanted, tensors_in(returned)[0].dtype)


@ordinary_calls(PUBLIC)
def test_autocast(subject, call, device):
    """A matrix product casts float32 operands. Any other op takes bfloat16 activations with float32 parameters."""
    narrow = in_dtype(call, BF16)
    mixed = in_dtype(narrow, FP32)
    if not subject.op.flops:
        shape = tensors_in(arguments_of(call))[0].shape
        mixed = with_tensors(mixed, lambda x: x.bfloat16() if is_float(x) and x.shape == shape else x)
    with torch.autocast(device.place, BF16):
        mixed = subject.training(mixed)
        returned = mixed.run()
        native = subject.spec.native(narrow)()
        request = subject.spec.request(mixed)
    result = results_of(mixed, returned)[0]
    assert result.dtype == tensors_in(native)[0].dtype
    assert request.first.dtype == subject.spec.request(narrow).first.dtype
    assert_near(result, tensors_in(in_float64(request))[0].detach(), BF16)


@ordinary_calls(OPS)
def test_a_repeated_call_takes_its_shortcut_and_knows_what_needs_a_gradient(subject, call, device, monkeypatch):
    expected = run(subject.training(call))
    plain = run(call) if subject.op.derivative else expected
    again = subject.call(device.place)
    for x in tensors_in(arguments_of(call)):  # a shortcut that kept these would now be wrong
        x.zero_()
    monkeypatch.setattr("warpsmith.runtime.call._call", lambda *_: pytest.fail("the call missed its shortcut"))
    for _ in range(2):  # the first traces the backward pass, and the second repeats that
        assert_same_bits(run(subject.training(again)), expected)
    if subject.op.derivative:
        outputs = tensors_in(again.run())
        assert not any(y.requires_grad for y in outputs)
        assert_same_bits(outputs, plain)


def assert_same_bits(results, expected):
    assert [same_bits(*pair) for pair in zip(results, expected, strict=True)] == [True] * len(expected)


@ordinary_calls(OPS)
def test_explain_lists_each_copy_of_an_argument(subject, call, device):
    def stepped(x):
        return torch.stack([x, x], -1)[..., 0]

    for one in (call, with_tensors(call, stored_transposed), with_tensors(call, stepped)):
        assert_copies_are_listed(subject.spec, one)
    if subject.name in PUBLIC:
        with torch.autocast(device.place, BF16):
            assert_copies_are_listed(subject.spec, in_dtype(call, FP32))


def assert_copies_are_listed(spec, call):
    given = {x.untyped_storage().data_ptr() for x in tensors_in(arguments_of(call))}
    tensors = {name: x for name, x in spec.request(call).tensors.items() if x is not None}
    copied = [name for name, x in tensors.items() if x.untyped_storage().data_ptr() not in given]
    listed = spec.route(call).copies
    assert len(listed) == len(copied), f"{copied} are copies, and explain lists {listed}"
    assert ws.explain(call.function, *call.args, **call.kwargs).copies[: len(listed)] == listed


@ordinary_calls([])
def test_a_copy_that_is_not_logged_breaks_the_contract(subject, call, monkeypatch):
    monkeypatch.setattr("outside_op.contiguous", lambda x, why: x.contiguous())
    with pytest.raises(AssertionError, match="are copies"):
        assert_copies_are_listed(subject.spec, with_tensors(call, stored_transposed))


@pytest.mark.gpu
@pytest.mark.heavy
@kernels(OPS)
def test_first_call_in_a_graph_and_replay_after_eviction(subject):
    if reason := refusal(subject, "cuda"):
        pytest.skip(reason)
    call = subject.call("cuda")
    graph, results = captured(lambda: run(subject.training(call)))
    for seed in (1, 2):
        fresh = subject.call("cuda", seed)
        for x, values in zip(tensors_in(arguments_of(call)), tensors_in(arguments_of(fresh)), strict=True):
            x.copy_(values)
        graph.replay()
        assert_same_bits(results, run(subject.training(call)))


def test_the_op_from_outside_has_left_the_registry():
    assert registry.op_names() == OPS
