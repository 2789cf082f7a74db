"""`emulate(gpu=...)`: the library's kernels as PTX with every check on, and the mistakes of Hopper kernels."""

import dataclasses
import importlib.util
import inspect
import re
from pathlib import Path

import pytest
import torch
from emulating import line_of, run_changed
from support import assert_right

import warpsmith as ws
from warpsmith.lab.correctness.checker import check
from warpsmith.ops.gemm.cases import GemmCase
from warpsmith.ops.gemm.fp32_split import hopper_kernel as split_kernel
from warpsmith.ops.gemm.fp32_split import layout as split_layout
from warpsmith.ops.gemm.variants import kernel as variant_kernel
from warpsmith.ops.gemm.variants import layout as variant_layout
from warpsmith.ops.gemm.variants import store as variant_store
from warpsmith.ops.quantized.spec import QuantizedCase
from warpsmith.primitives import ring
from warpsmith.runtime import registry
from warpsmith.runtime.device import CPU, SMALL_H100
from warpsmith.runtime.dispatch import emulating
from warpsmith.runtime.triton.program import TritonProgram

# With two SMs each block takes several tiles, and every ring of stages goes round more than once.
HOPPER = [
    ("gemm", "hopper", (200, 272, 1200), "bf16"),
    ("gemm", "hopper", (200, 136, 600), "tf32"),
    ("gemm", "hopper", (8, 272, 2048), "fp16"),
    ("gemm", "hopper:consumers=cooperative,tile_m=128,tile_n=192", (300, 400, 520), "bf16"),
    ("gemm", "hopper:split_k=2", (72, 79, 1040), "bf16"),
    ("gemm", "hopper_split", (200, 272, 600), "split"),
    ("gemm_quantized", "hopper", (200, 272, 1536), "e4m3"),
    ("gemm_quantized", "hopper", (200, 272, 1536), "int8"),
    ("gemm_int4", "hopper", (200, 272, 1536), "bf16"),
    ("gemm_int4", "hopper:tile_n=64,stages=4,split_k=2", (20, 72, 2600), "fp16"),
    ("gemm_sparse", "hopper", (200, 272, 1536), "bf16"),
    ("gemm_sparse", "hopper:cluster_m=2", (300, 272, 1536), "bf16"),
    ("conv2d", "hopper", (2, 64, 13, 72, 3, 1), "fp16"),
    ("conv2d_backward", "hopper", (2, 64, 13, 72, 3, 1), "fp16"),
    ("conv2d_weight_backward", "hopper", (2, 64, 13, 72, 3, 1), "fp16"),
    ("grouped_gemm", "hopper", (5, 300, 136, 520), "bf16"),
    ("grouped_gemm_backward", "hopper", (3, 700, 136, 72), "bf16"),
    *[("mlp" + way, "hopper", (150, 72, 136), "bf16") for way in ("", "_backward")],
    ("normed_mlp", "hopper", (150, 64, 136), "bf16"),
    *[("linears" + way, "hopper", (150, 72, 136, 24), "bf16") for way in ("", "_backward")],
    ("linear_cross_entropy", "hopper", (150, 520, 136), "bf16"),
    ("moe", "hopper", (150, 5, 3, 264, 136), "bf16"),
    ("attention", "hopper", (1, 3, 600, 64), "fp16"),
    ("attention", "hopper", (1, 3, 400, 128), "bf16"),
    ("attention_backward", "hopper", (1, 2, 400, 64), "fp16"),
    ("attention_backward", "hopper_separate", (1, 1, 400, 256), "bf16"),
    ("attention_varlen_backward", "hopper_separate", (3, 2, 200, 80), "fp16"),
    ("attention_varlen", "hopper", (3, 2, 300, 64), "fp16"),
    ("attention_varlen_backward", "hopper", (3, 2, 200, 64), "fp16"),
    *[
        (op + way, "cluster", (5, 40000), "fp32")
        for op in ("softmax", "log_softmax", "layer_norm", "rms_norm")
        for way in ("", "_backward")
    ],
]


def verdict(op, kernel, shape, dtype):
    spec = registry.find_spec(op)
    return check(spec, spec.make(spec.case(shape, dtype), CPU.place).using(kernel))


def name_of(value):
    return "x".join(map(str, value)) if isinstance(value, tuple) else None


@pytest.mark.slow
@pytest.mark.parametrize(("op", "kernel", "shape", "dtype"), HOPPER, ids=name_of)
def test_each_hopper_kernel_is_right_and_free_of_races(op, kernel, shape, dtype):
    with emulating(SMALL_H100):
        assert verdict(op, kernel, shape, dtype).fault is None


def test_no_hopper_kernel_is_left_out():
    kernels = {(op, name) for op in registry.op_names() for name in registry.library_names(op)}
    for_hopper = {(op, name) for op, name in kernels if name.startswith(("hopper", "cluster"))}
    assert for_hopper == {(op, kernel.partition(":")[0]) for op, kernel, _, _ in HOPPER}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "op", "shape", "dtype"),
    [
        ("sm_75", "gemm", (72, 79, 136), "fp16"),
        ("sm_75", "layer_norm", (9, 1000), "fp16"),
        ("sm_80", "gemm", (137, 72, 200), "tf32"),
        ("sm_80", "attention", (1, 2, 150, 64), "bf16"),
        ("sm_80", "gemm_quantized", (131, 264, 400), "int8"),
        ("sm_75", "gemm_int4", (5, 79, 400), "fp16"),
        ("sm_86", "gemm_int4", (35, 79, 400), "bf16"),
        ("sm_86", "gemm_sparse", (35, 79, 400), "bf16"),
        ("sm_86", "topk", (4, 2048, 32), "fp32"),
        ("sm_89", "gemm_quantized", (131, 264, 400), "e4m3"),
        ("sm_89", "cross_entropy", (9, 1001), "bf16"),
        ("sm_120", "gemm", (137, 72, 200), "bf16"),
        ("sm_120", "rms_norm", (9, 1024), "fp16"),
        ("sm_120", "attention", (1, 2, 150, 64), "fp16"),
        ("sm_120", "softmax", (9, 1001), "fp32"),
    ],
    ids=name_of,
)
def test_portable_kernels_of_other_architectures(gpu, op, shape, dtype):
    with ws.emulate(gpu):
        assert verdict(op, None, shape, dtype).fault is None


def test_a_call_takes_the_kernel_that_the_gpu_would_be_given(launches):
    a = torch.randn(64, 256, dtype=torch.bfloat16)
    with ws.emulate("sm_90"):
        assert_right(ws.gemm, a, a.T)
        assert "hopper" in str(ws.explain(ws.gemm, a, a.T))
        assert "gemm_portable" not in launches
        with ws.emulate():
            ws.gemm(a, a.T)
    assert "gemm_portable" in launches


@pytest.mark.parametrize("gpu", ["sm_100", "H100", 90])
def test_a_gpu_that_cannot_be_emulated(gpu):
    with pytest.raises(ValueError, match=f"one of sm_75, .*sm_120, not {gpu!r}"), ws.emulate(gpu):
        pass


@pytest.mark.parametrize(
    ("old", "new", "message", "line"),
    [
        ("shared.full[step % 2].wait(step / 2);", "", "races on shared memory", "wgmma<T>("),
        ("wgmma_finish(acc);", "", "nobody has waited for the wgmma that reads it", "tma_load(stage.a"),
        ("wgmma_fence();", "", "no wgmma.fence before it", "wgmma<T>("),
        ("__syncthreads();  // both", "//", "races on shared memory: .* wgmma", "tma_load(stage.a"),
        ("__syncthreads();  // the barriers", "//", "races on shared memory", "shared.full[step % 2].wait"),
        ("output.finish();", "", "a cp.async.bulk.wait_group is missing", "output.write"),
        ("full.expect(sizeof(stage));", "full.expect(sizeof(stage) + 16);", "deadlock", "shared.full[step % 2].wait"),
    ],
)
def test_a_mistake_in_a_hopper_lesson(old, new, message, line):
    fault, source = run_changed("gemm", "lesson/tma_wgmma", (128, 128, 256), "fp16", old, new)
    assert line_of(source, line) in fault
    assert re.search(message, fault)


def test_a_hopper_lesson_without_its_proxy_fence():
    header = "#include <warpsmith/hopper_output.cuh>"
    blanked = f"#include <warpsmith/tma.cuh>\n#define fence_for_tma()\n{header}"
    fault, _ = run_changed("gemm", "lesson/tma_wgmma", (128,), "fp16", header, blanked)
    assert "misses a proxy fence" in fault


def changed_copy(module, folder, old, new):
    text = inspect.getsource(module)
    assert text.count(old) == 1
    folder.mkdir(exist_ok=True)
    (path := folder / Path(module.__file__).name).write_text(text.replace(old, new))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
    return copy


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "function", "old", "new", "message"),
    [
        (ring, "receive", "mbarrier.wait(ring.full.index(slot),", "pass  #", "races on shared memory"),
        (split_kernel, "mainloop_halves", "mma_wait(2,", "mma_wait(7,", "wait_group is missing|waited for the wgmma"),
        (variant_store, "store", "tma.store_wait(BUFFERS - 1)", "pass  #", "waited for the TMA store"),
    ],
    ids=["mbarrier-wait", "wgmma-wait", "store-wait"],
)
def test_a_wait_removed_from_the_gluon_gemm(module, function, old, new, message, tmp_path, monkeypatch):
    changed = changed_copy(module, tmp_path, old, new)
    kernel = changed_copy(variant_kernel, tmp_path / "whole", "Both operands", "Both")
    loops = changed_copy(split_kernel, tmp_path / "whole", "as a variant of", "in")
    setattr(kernel if function == "store" else loops, function, getattr(changed, function))
    monkeypatch.setattr(variant_layout, "gemm_variant", kernel.gemm_variant)
    monkeypatch.setattr(split_layout, "mainloop_halves", loops.mainloop_halves)
    assert_faults(message, "gemm", GemmCase(300, 520, 600, "split"), "hopper_split:split_k=1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("instruction", "message"),
    [(r"fence\.proxy\.async\S*;", "misses a proxy fence"), (r"bar\.sync\s+\d+, 128;", "races on shared memory")],
)
def test_a_fence_or_a_barrier_removed_from_the_gluon_gemms_ptx(instruction, message, monkeypatch):
    """Triton puts these back if they are taken out of the source."""
    compile_whole = TritonProgram.compile

    def compile_without(*arguments):
        binary = compile_whole(*arguments)
        return dataclasses.replace(binary, ptx=re.sub(instruction, "", binary.ptx))

    monkeypatch.setattr(TritonProgram, "compile", compile_without)
    assert_faults(
        message, "gemm_quantized", QuantizedCase(300, 520, 1200, "int8", weight_only=True), "hopper:split_k=1"
    )


def assert_faults(message, op, case, kernel):
    spec = registry.find_spec(op)
    with emulating(dataclasses.replace(SMALL_H100)):  # a new device has no plans yet
        fault = check(spec, spec.make(case, CPU.place).using(kernel)).fault
    assert re.match(rf"faulted at \w+\.py:\d+: thread \(\d+, 0, 0\) of block .*({message})", fault)


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["tile_m=128,tile_n=256,split_k=1", "tile_m=32,tile_n=64,split_k=2"])
@pytest.mark.parametrize(
    ("name", "granularity"), [("e4m3", "block"), ("int8", "block"), ("int8", "row"), ("e4m3", "tensor")]
)
def test_scales_of_each_kind_on_hopper(settings, name, granularity):
    """K takes eleven steps, so a slice begins and ends inside a group of four."""
    spec = registry.find_spec("gemm_quantized")
    with emulating(SMALL_H100):
        call = spec.make(QuantizedCase(201, 392, 1408, name, granularity), CPU.place)
        assert check(spec, call.using(f"hopper:{settings}")).fault is None


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(200, 272), (20, 75)])
def test_sums_in_int32_keep_every_bit(shape):
    """As floats, their bits would be subnormal numbers and NaNs."""
    a, b = (torch.randint(-128, 128, (rows, 400), dtype=torch.int8) for rows in shape)
    with emulating(SMALL_H100):
        factors = [ws.Quantized(one, torch.ones(()), "tensor") for one in (a, b)]
        sums = ws.gemm(factors[0], factors[1].T, out_dtype=torch.int32, kernel="hopper")
    assert torch.equal(sums, a.int() @ b.int().T)


@pytest.mark.each_triton
def test_a_pipelined_dot_is_not_blamed_for_the_fence_that_triton_leaves_out():
    a, b = torch.randn(128, 256).bfloat16(), torch.randn(256, 128).bfloat16()
    with emulating(SMALL_H100):
        assert_right(ws.gemm, a, b, kernel="portable:tile_m=64,tile_n=64,tile_k=64,stages=3,warps=4")
