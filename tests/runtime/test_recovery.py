"""An ordinary call outlives a kernel that does not compile, and a context that cannot launch it."""

import os

import pytest
import torch
import triton
import triton.language as tl
from support import FP32, Target, assert_product, assert_right, compiled
from torch.nn import functional

import warpsmith as ws
from warpsmith.runtime import dispatch
from warpsmith.runtime.arguments import Pointer, split
from warpsmith.runtime.binary import ClusterTooLarge, CompileError
from warpsmith.runtime.device import H100, SMALL_H100
from warpsmith.runtime.kernel import Choice
from warpsmith.runtime.plan import LibraryPlan, Plan
from warpsmith.runtime.plan_cache import forget_plans
from warpsmith.runtime.triton import compiler as triton_compiler
from warpsmith.runtime.triton.program import TritonProgram

CPU, GPU = Target("cpu", dtype=FP32), Target("cuda")


@pytest.fixture
def failing(monkeypatch, fallback_allowed):
    """Calls are emulated, but may fall back. The kernels whose names are put in the list do not compile."""
    names, load = [], Plan.load

    def load_or_fail(plan):
        for launch in plan.launches:
            if launch.program.function.__name__ in names:
                raise CompileError(f"Triton cannot compile {launch.program.function.__name__}")
        return load(plan)

    monkeypatch.setattr(Plan, "load", load_or_fail)
    monkeypatch.setattr(dispatch.mode, "emulating", True)
    forget_plans()
    yield names
    forget_plans()


def with_gradient(function, x):
    y = function(x := x.detach().requires_grad_())
    return y, torch.autograd.grad(y, x, y.detach().cos())


def test_another_kernel_takes_over(failing, launches):
    failing.append("attention_split")
    q, k = CPU.randn(1, 1, 2, 16), CPU.randn(1, 1, 9, 16)
    with pytest.warns(ws.FallbackWarning, match="portable kernel instead of split: Triton cannot") as caught:
        results = [ws.attention(q, k[:, :, :keys], k[:, :, :keys]) for keys in (8, 9, 9)]
    assert (len(caught), launches["attention_portable"]) == (1, 3)
    torch.testing.assert_close(results[-1], functional.scaled_dot_product_attention(q, k, k))


@pytest.mark.parametrize("kernel", ["attention_portable", "attention_key_grad"])
def test_pytorch_takes_over_in_either_pass(failing, kernel):
    failing.append(kernel)
    x = CPU.randn(1, 1, 20, 16)
    with pytest.warns(ws.FallbackWarning, match=f"PyTorch's op instead: Triton cannot compile {kernel}") as caught:
        results = [with_gradient(lambda x: ws.attention(x, x, x), x) for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(results[1], with_gradient(lambda x: functional.scaled_dot_product_attention(x, x, x), x))


def test_pytorch_takes_over_a_product(failing):
    failing.append("gemm_portable")
    x, weight, bias = CPU.randn(2, 5, 8), CPU.randn(6, 8), CPU.randn(6)
    with pytest.warns(ws.FallbackWarning, match="cannot compile gemm_portable"):
        ours = with_gradient(lambda x: ws.linear(x, weight, bias, activation="gelu"), x)
    torch.testing.assert_close(ours, with_gradient(lambda x: functional.gelu(functional.linear(x, weight, bias)), x))
    for _ in range(2):  # the second takes the shortcut
        torch.testing.assert_close(ws.linear(x, weight), functional.linear(x, weight))


@pytest.mark.heavy
def test_pytorch_takes_over_inside_a_compiled_graph(failing):
    failing.extend(["finish_rows", "finish_rows_and_columns"])
    x, weight = CPU.randn(4, 8), CPU.randn(8, requires_grad=True)
    with pytest.warns(ws.FallbackWarning):
        ours = with_gradient(compiled(lambda x: ws.rms_norm(x, (8,), weight), CPU), x)
    torch.testing.assert_close(ours, with_gradient(lambda x: functional.rms_norm(x, (8,), weight), x))


def test_a_kernel_that_was_asked_for_never_falls_back(failing):
    failing.append("map_elements")
    with pytest.raises(CompileError):
        ws.relu(CPU.randn(4), kernel="portable")
    with ws.emulate(), pytest.raises(CompileError):
        ws.relu(CPU.randn(4))


@pytest.mark.parametrize("kind", ["dense", "sparse", "int8"])
def test_the_portable_kernel_takes_over_from_clusters_that_do_not_fit(kind, monkeypatch, fallback_allowed):
    def refuse(_):
        raise ClusterTooLarge

    plan = Choice.plan
    refused = LibraryPlan(SMALL_H100, refuse)
    monkeypatch.setattr(Choice, "plan", lambda one, *rest: refused if one.kernel.name == "hopper" else plan(one, *rest))
    x, weight = Target("cpu").randn(200, 1024), Target("cpu").randn(72, 1024)
    if kind == "sparse":
        weight = ws.sparsify(weight, prune=True)
    elif kind == "int8":
        x, weight = ws.quantize(x, "int8"), ws.quantize(weight, "int8")
    forget_plans()
    with ws.emulate(gpu="sm_90"), pytest.warns(ws.FallbackWarning, match="too few SMs"):
        assert_right(ws.linear, x, weight)
    forget_plans()


@triton.jit
def fill(x):
    tl.store(x, 1.0)


def test_a_failed_pass_is_one_line_and_is_tried_once(monkeypatch, capfd, tmp_path):
    attempts = []

    def lower(*_):
        attempts.append(os.write(2, b"module {\nfill.py:3:4: error: it is illegal\n" + b"%1 = arith.addi\n" * 400))
        raise RuntimeError("PassManager::run failed")

    monkeypatch.setenv("WARPSMITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton_compiler, "_lower", lower)
    monkeypatch.setattr(triton_compiler, "_failures", {})
    for _ in range(2):
        with pytest.raises(CompileError, match=r"^Triton \S+ cannot compile fill for sm_90: \S+ error: it is illegal$"):
            TritonProgram(fill).compile(split((Pointer(0, FP32),), []), H100)
    assert (len(attempts), capfd.readouterr().err) == (1, "")


@pytest.fixture
def green_context():
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=8, device_id=0)
    context.set_context()
    yield
    torch.cuda.synchronize()
    context.pop_context()


@pytest.mark.gpu
@pytest.mark.heavy
def test_calls_are_ordered_with_pytorchs_work_in_a_green_context(green_context):
    x = GPU.randn(2**24)
    ws.add(x, x)
    for i in range(10):
        torch.cuda._sleep(2_000_000)
        x.fill_(i)
        assert (ws.add(x, x) == 2 * i).all()


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::warpsmith.FallbackWarning")
def test_persistent_grids_and_clusters_run_on_a_few_sms(green_context, fallback_allowed):
    a, b = GPU.factors(2048, 2048, 512)
    assert_product(ws.gemm(a, b), a, b)
    x = GPU.randn(64, 131072)
    torch.testing.assert_close(ws.softmax(x, -1), x.softmax(-1))
    q = GPU.randn(2, 16, 1024, 64)
    expected = functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    torch.testing.assert_close(ws.attention(q, q, q, is_causal=True), expected, rtol=0.02, atol=0.02)
