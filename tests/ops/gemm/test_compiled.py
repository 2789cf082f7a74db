"""What the kernels compile to, read with no GPU."""

import re

import pytest
from support import BF16, FP16, FP32, Target, route_of, sound_binaries, under_each_triton

from warpsmith.ops.gemm.hopper.choice import TILES, candidates
from warpsmith.runtime.device import H100, KNOWN_GPUS

META = Target("meta")
TENSOR_CORES = {75: "FFMA", 80: "HMMA", 86: "HMMA", 89: "HMMA", 90: "HGMMA", 100: "UTCHMMA", 120: "HMMA"}


def compile_call(a, b, gpu=H100, saves=False, every_config=False, **options):
    """Each launch's binary by name."""
    _, (kernel, config, _), problem, _, _ = route_of(a, b, gpu, **options)
    for one in [*(kernel.configs(problem, gpu) if every_config else []), config]:
        binaries = sound_binaries(kernel.plan(problem._replace(saves=saves), one, gpu))
    return {binary.name: binary for binary in binaries}


@pytest.mark.parametrize(("consumers", "mma_m", "sides", "step_bytes"), TILES)
@pytest.mark.parametrize("join", ["kernel", "stream"])
@pytest.mark.slow
def test_the_widest_hopper_tiles(consumers, mma_m, sides, step_bytes, join):
    """Of those that an ordinary call may choose."""
    configs = candidates(2, (False, False), 0, H100, ()).configs
    kind = (consumers, mma_m, step_bytes // 2, join)
    side = max(one.mma_n for one in configs if (one.consumers, one.mma_m, one.tile_k, one.join) == kind)
    assert side >= min(sides[0] - 16, sides[1])  # stream-K's registers may cost 16 columns
    settings = f"tile_m={mma_m},tile_n={side},tile_k={step_bytes // 2},consumers={consumers},split_k=1,join={join}"
    binary = compile_call(*META.factors(4096, 4096, 4096, "nt"), kernel=f"hopper:{settings}")["gemm_hopper"]
    for instruction in ("HGMMA", "UTMALDG.2D.MULTICAST", "STSM"):
        assert instruction in binary.sass


@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "options", "launches"),
    [
        ((4096, 4096, 4096), "tn", FP16, {}, ["hopper"]),
        pytest.param(
            (4096, 4096, 4096), "nn", FP32, {"precision": "tf32"}, ["pack", "hopper"], marks=pytest.mark.each_triton
        ),
        ((4095, 4097, 4093), "nt", BF16, {}, ["pack", "hopper"]),
        ((8192, 50257, 768), "nt", BF16, {"bias": True}, ["hopper"]),
        ((8192, 3072, 768), "nt", BF16, {"bias": True, "activation": "gelu_tanh", "saves": True}, ["hopper"]),
        ((8192, 8192, 8192), "nt", BF16, {"bias": True, "activation": "gelu", "c": True}, ["hopper"]),
        ((4096, 4097, 4096), "nt", BF16, {"bias": True, "activation": "silu", "c": True}, ["hopper"]),
        pytest.param(
            (256, 256, 65536),
            "nt",
            BF16,
            {"bias": True, "activation": "relu"},
            ["hopper", "sum_slices"],
            marks=pytest.mark.each_triton,
        ),
        ((5, 8192, 4096), "nt", BF16, {"bias": True, "c": True, "out_dtype": FP32}, ["hopper"]),
        ((1, 4096, 4095), "nt", BF16, {}, ["portable", "sum_slices"]),
    ],
)
def test_ordinary_calls_on_an_h100(shape, layout, dtype, options, launches):
    options = dict(options)
    if "bias" in options:
        options["bias"] = META.randn(shape[1])
    if "c" in options:
        options |= {"c": META.randn(*shape[:2]), "beta": 1}
    names = compile_call(*META.factors(*shape, layout, dtype), **options)
    assert [name for name in names if "clear" not in name] == [f"gemm_{x}" for x in launches]  # stream-K clears flags


def test_batches_with_several_axes():
    q = META.randn(4, 1024, 8, 256).transpose(1, 2)
    assert "UTMALDG.5D" in compile_call(q, q.mT)["gemm_hopper"].sass


@pytest.mark.parametrize("arch", KNOWN_GPUS)
@pytest.mark.slow
def test_portable_on_every_architecture(arch, request):
    every_config = arch == 90 or request.config.getoption("--every-config")
    for dtype in (BF16, FP16, FP32) if every_config else (BF16,):
        a, b = META.factors(4096, 4096, 4096, "nt", dtype)
        binary = compile_call(a, b, KNOWN_GPUS[arch], every_config=every_config, kernel="portable")["gemm_portable"]
        assert binary.matrix_instruction.startswith("FFMA" if dtype == FP32 else TENSOR_CORES[arch])
        assert re.search(r"LDGSTS\.E\.BYPASS(\.LTC128B)?\.128" if arch >= 80 else r"LDG\.E\.128", binary.sass)


@pytest.mark.parametrize("arch", under_each_triton(KNOWN_GPUS, 75, 80, 100, 120))
@pytest.mark.slow
def test_portable_with_an_epilogue(arch, request):
    """By default, another architecture than sm_90 gets only the first case."""
    every_config = request.config.getoption("--every-config")
    cases = [((2048, 2048, 2048), FP32), ((2048, 2048, 2048), BF16)]
    cases += [(shape, FP16) for shape in ((1023, 1025, 77), (8, 512, 4096), (512, 8, 4096))]
    options = {"activation": "gelu_tanh", "precision": "tf32", "kernel": "portable", "every_config": every_config}
    for shape, dtype in cases if every_config or arch == 90 else cases[:1]:
        binaries = compile_call(
            *META.factors(*shape, "nn", dtype), KNOWN_GPUS[arch], bias=META.randn(shape[1]), **options
        )
        assert binaries["gemm_portable"].matrix_instruction
