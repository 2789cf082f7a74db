"""What the attention kernels compile to, and how they are chosen, with no GPU."""

import collections
import re

import pytest
import torch
from attending import qkv
from support import FP32, Target, call_of, sound_binaries

import warpsmith as ws
from warpsmith.ops.attention.order import Order
from warpsmith.ops.attention.spec import backward_after
from warpsmith.runtime import registry
from warpsmith.runtime.arguments import parameter_codes, split
from warpsmith.runtime.device import H100, KNOWN_GPUS, NOWHERE
from warpsmith.runtime.launch import launcher

META = Target("meta")


def plan_of(spec, call, gpu=H100):
    route = spec.route(call, gpu)
    return route.choice.plan(route.problem, gpu)


def plan_for(op, d, gpu=H100, kernel=None, dtype="bf16", length=4096):
    spec = registry.find_spec(op)
    return plan_of(spec, spec.make(spec.case((2, 8, length, d), dtype), NOWHERE).using(kernel), gpu)


def parameter_count(launch):
    return len(parameter_codes(split(launch.arguments, [])))


def test_a_narrow_window_lets_more_heads_share_l2():
    def section(**options):
        plan = plan_of(*call_of(ws.attention, *qkv(META, 6000, 6000, 128, batch=9, heads=10), **options))
        return next(x for x in plan.launches[-1].arguments if isinstance(x, Order)).section.value

    whole = section(is_causal=True)
    assert section(is_causal=True, window=(5000, 0)) == section(window=(300, None)) == whole
    assert section(is_causal=True, window=(700, None)) == section(window=(350, 350)) > whole


def assert_hopper(op, d):
    spilled_bytes = {64: 24, 128: 8}[d] if op == "attention_backward" else 0  # which it touches only after its loop
    (binary,) = [one for one in sound_binaries(plan_for(op, d), spilled_bytes) if "hopper" in one.name]
    for role in binary.sass.split("USETMAXREG"):
        assert not re.search(r"HGMMA.*\b(LDL|STL)\b.*HGMMA", role, re.DOTALL)
    for instruction in ("HGMMA", "UTMALDG", "UTMASTG", "USETMAXREG", *["F32x4"] * op.endswith("backward")):
        assert instruction in binary.sass


@pytest.mark.each_triton
@pytest.mark.parametrize("op", ["attention_varlen", "attention_backward"])
def test_hopper(op):
    assert_hopper(op, 128)


@pytest.mark.parametrize(("op", "d"), [("attention", 64), ("attention", 256), ("attention_backward", 64)])
@pytest.mark.slow
def test_hopper_at_other_widths(op, d):
    assert_hopper(op, d)


@pytest.mark.each_triton
@pytest.mark.slow
@pytest.mark.parametrize("op", ["attention", "attention_backward"])
def test_hopper_in_two_parts_with_a_mask(op):
    spec = registry.find_spec(op)
    case = spec.case((2, 8, 4096, 192), "bf16").but(mask="left padding")
    binaries = sound_binaries(plan_of(spec, spec.make(case, NOWHERE)), spilled_bytes=16)
    assert any("hopper" in one.name for one in binaries)


@pytest.mark.each_triton
@pytest.mark.parametrize("op", ["attention", "attention_backward", "attention_decode"])
def test_portable(op):
    binary = sound_binaries(plan_for(op, 64, kernel="portable"))[-op.endswith("backward")]
    assert binary.matrix_instruction.startswith(("HGMMA", "HMMA"))
    assert "LDGSTS.E.BYPASS.128" in binary.sass


@pytest.mark.parametrize("arch", [arch for arch in KNOWN_GPUS if arch != 90])
def test_other_architectures(arch, request):
    cases = [("attention", 128, "fp16")]
    if request.config.getoption("--every-config"):
        ops = ("attention", "attention_backward", "attention_decode")
        cases = [(op, d, dtype) for op in ops for d in (64, 128, 256) for dtype in ("fp16", "fp32")]
    for op, d, dtype in cases:
        assert plan_for(op, d, KNOWN_GPUS[arch], dtype=dtype).compiled()


@pytest.mark.slow
def test_the_widest_float32_backward_pass_fits_in_99_kib():
    assert plan_for("attention_backward", 256, KNOWN_GPUS[86], dtype="fp32").compiled()


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"is_causal": True, "window": (100, 0), "softcap": 30.0, "return_lse": True}, "hopper"),
        ({"key_range": torch.empty(1, 2, dtype=torch.int64, device="meta")}, "hopper"),
        ({"attn_mask": META.randn(300, 300, dtype=FP32)}, "hopper"),
        ({"dropout_p": 0.1}, "hopper"),
    ],
    ids=["band", "padding", "mask", "dropout"],
)
def test_what_runs_on_the_hopper_path(options, kernel):
    spec, call = call_of(ws.attention, *qkv(META, 300, 300, 80, heads=8, kv_heads=2), enable_gqa=True, **options)
    assert spec.route(call, H100).choice.kernel.name == kernel


@pytest.mark.parametrize(
    ("changes", "kernel"),
    [
        ({"mask": "bias"}, "hopper"),
        ({"dropout": 0.1}, "hopper"),
        ({"deterministic": True}, "hopper"),
        ({"deterministic": True, "mask": "left padding"}, "hopper_separate"),
        ({"d": 192, "dv": 128}, "hopper_separate"),
        ({"d": 512}, "hopper_separate"),
        ({"d": 512, "mask": "bias"}, "portable"),
        ({"d": 32, "kv_heads": 1}, "hopper_separate"),
        ({"deterministic": True, "d": 128}, "hopper_separate"),
        ({"length": 197}, "portable"),
        ({"length": 20, "d": 128}, "portable"),
    ],
    ids=str,
)
def test_which_kernel_runs_the_backward_pass(changes, kernel):
    spec = registry.find_spec("attention_backward")
    case = spec.case((2, 8, 1024, 64), "bf16").but(**changes)
    assert spec.route(spec.make(case, NOWHERE), H100).choice.kernel.name == kernel


@pytest.mark.parametrize("op", [op for op in registry.op_names() if op.startswith("attention")])
def test_new_lengths_need_only_a_handful_of_compiles(op):
    """For each kernel: short sequences take the portable one."""
    spec, plans = registry.find_spec(op), collections.defaultdict(list)
    for length in range(100, 151):
        route = spec.route(spec.make(spec.case((2, 8, length, 64), "bf16"), NOWHERE), H100)
        plans[route.choice.kernel.name].append(route.choice.plan(route.problem, H100).launches)
    for calls in plans.values():
        assert len({(x.program, split(x.arguments, [])) for call in calls for x in call}) <= max(map(len, calls)) + 1


@pytest.mark.parametrize(("length", "d"), [(16, 40), (49, 32), (130, 64), (4096, 80)])
def test_the_backward_pass_needs_at_most_a_float32_copy_of_each_gradient(length, d):
    assert sum(plan_for("attention_backward", d, length=length).scratch) <= 3 * 4 * 2 * 8 * length * d


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16], ids=str)
def test_a_mask_of_keys_takes_memory_that_is_linear_in_the_length(arch, dtype):
    def scratch_bytes(length):
        mask = torch.empty(1, 2, 1, length, dtype=dtype, device="meta")
        spec, call = call_of(ws.attention, *qkv(META, length, length), mask, is_causal=True)
        backward = registry.find_spec("attention_backward")
        return [
            sum(plan_of(*one, KNOWN_GPUS[arch]).scratch) for one in ((spec, call), (backward, backward_after(call)))
        ]

    assert all(long <= 8 * short for short, long in zip(scratch_bytes(2**14), scratch_bytes(2**17), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(("d", "dtype"), [(512, torch.float16), (256, FP32)], ids=str)
def test_the_widest_heads_fit_the_smallest_gpu(d, dtype):
    tensors, mask = qkv(META._replace(dtype=dtype), 64, 64, d), META.randn(64, 64, dtype=dtype)
    spec, call = call_of(ws.attention, *tensors, mask)
    backward = registry.find_spec("attention_backward")
    assert plan_of(spec, call, KNOWN_GPUS[75]).compiled()
    assert plan_of(backward, backward_after(call).but(wants_mask=True), KNOWN_GPUS[75]).compiled()


def test_the_launcher_has_room_for_the_kernel_with_the_most_parameters():
    """The emulator does not go through it. Each TMA descriptor of a packed tensor is eleven parameters."""
    assert 128 < max(map(parameter_count, plan_for("attention_varlen_backward", 512).launches)) < launcher._CELLS - 2


def test_one_long_cache_fills_the_gpu():
    assert plan_for("attention_decode", 128, length=32768).launches[0].grid[0] > 0.9 * H100.sms


@pytest.mark.each_triton
@pytest.mark.slow
@pytest.mark.parametrize(("d", "dtype"), [(128, torch.bool), (64, torch.bfloat16)], ids=str)
def test_a_mask_of_round_sizes_compiles(d, dtype):
    spec, call = call_of(ws.attention, *qkv(META, 2048, 2048, d), torch.empty(2048, 2048, dtype=dtype, device="meta"))
    assert plan_of(spec, call).compiled()
    backward = registry.find_spec("attention_backward")
    assert plan_of(backward, backward_after(call)).compiled()
