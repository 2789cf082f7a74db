"""What the kernels for each precision compile to, with no GPU."""

import dataclasses
import re

import pytest
import torch
from support import call_of, sound_binaries

import warpsmith as ws
from warpsmith.runtime import registry
from warpsmith.runtime.arguments import split
from warpsmith.runtime.device import H100, KNOWN_GPUS, NOWHERE
from warpsmith.runtime.kernel import selector

CUBE, THIN = (4096,), (16, 28672, 4096)
# A case of each loop, with the instruction that it should use on sm_90, and on sm_80.
CASES = {
    "split": ("gemm", CUBE, "split", {}, r"HGMMA.64x128x16.F32", "HMMA"),
    "fp8": ("gemm_quantized", CUBE, "e4m3", {"granularity": "block"}, "QGMMA.64x128x32.F32.E4M3", "HMMA"),
    "groups": ("gemm_quantized", CUBE, "int8", {"granularity": "group"}, "IGMMA.64x128x32.S8", "IMMA"),
    "int8": ("gemm_quantized", CUBE, "int8", {}, "IGMMA.64x256x32.S8", "IMMA"),
    "weights": ("gemm_quantized", THIN, "int8", {"weight_only": True}, "HGMMA.64x16x16.F32.BF16", "HMMA"),
    "sparse": ("gemm_sparse", CUBE, "bf16", {}, "HGMMA.SP.64x128x32", "HMMA.SP"),
}


def route_for(op, shape, dtype, options, gpu=H100, kernel=None):
    spec = registry.find_spec(op)
    return spec.route(spec.make(dataclasses.replace(spec.case(shape, dtype), **options), NOWHERE).using(kernel), gpu)


def plan_for(*case, gpu=H100, kernel=None):
    route = route_for(*case, gpu, kernel)
    return route.choice.plan(route.problem, gpu)


def instructions(binaries):
    return " ".join(binary.matrix_instruction or "" for binary in binaries)


@pytest.mark.each_triton
@pytest.mark.parametrize("name", CASES)
def test_each_uses_hoppers_own_instruction(name):
    assert CASES[name][4] in instructions(sound_binaries(plan_for(*CASES[name][:4])))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_other_architectures(name, request):
    every = request.config.getoption("--every-config")
    for arch in KNOWN_GPUS if every else {"fp8": [89], "int8": [80, 75], "split": [100]}.get(name, [86]):
        if (name, arch) != ("sparse", 75):
            found = instructions(binary for _, binary in plan_for(*CASES[name][:4], gpu=KNOWN_GPUS[arch]).compiled())
            assert arch not in (80, 86, 89) or CASES[name][5] in found or (name, arch) == ("fp8", 89)
            assert (name, arch) != ("fp8", 89) or "QMMA" in found


@pytest.mark.parametrize("name", CASES)
def test_every_config(name, request):
    if not request.config.getoption("--every-config"):
        pytest.skip("needs --every-config")
    route = route_for(*CASES[name][:4])
    for config in route.choice.kernel.configs(route.problem, H100):
        assert sound_binaries(plan_for(*CASES[name][:4], kernel=selector(route.choice.kernel.name, config._asdict())))


@pytest.mark.each_triton
@pytest.mark.parametrize("granularity", ["row", "block"])
def test_quantize_reads_once_in_whole_vectors(granularity):
    (binary,) = sound_binaries(
        plan_for("quantize", (16384, 4096), "bf16", {"format": "e4m3", "granularity": granularity})
    )
    assert all(word in binary.sass for word in ("LDG.E.128", "STG.E.128", "F2FP.SATFINITE.E4M3"))


@pytest.mark.parametrize("name", ["fp8", "int8", "weights", "sparse"])
def test_new_lengths_need_only_a_handful_of_compiles(name):
    op, _, dtype, options = CASES[name][:4]
    plans = [plan_for(op, (m, 4096, 4096), dtype, options) for m in range(100, 151)]
    assert len({(one.program, split(one.arguments, [])) for plan in plans for one in plan.launches}) <= 5


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_fp8_is_rounded_once_on_sm_89(name):
    """Triton's own conversion goes through float16 there."""
    spec, call = call_of(ws.quantize, torch.empty(82, 4096, dtype=torch.bfloat16, device="meta"), name)
    route = spec.route(call, KNOWN_GPUS[89])
    (binary,) = route.choice.plan(route.problem, KNOWN_GPUS[89]).binaries()
    assert not re.search(r"cvt\S*\.f16(x2)?\.f32", binary.ptx)


@pytest.mark.parametrize("name", ["weights", "sparse"])
def test_a_stage_that_threads_read_is_fenced_before_tma_refills_it(name):
    (binary,) = [one for one in plan_for(*CASES[name][:4]).binaries() if "wgmma" in one.ptx]
    before_arrivals = [code for code in binary.ptx.split("mbarrier.arrive")[:-1] if "wgmma.wait_group" in code]
    since_last_read = [re.split(r"ld\.shared|ldmatrix", code)[-1] for code in before_arrivals]
    assert since_last_read
    assert all("fence.proxy.async" in code for code in since_last_read)
