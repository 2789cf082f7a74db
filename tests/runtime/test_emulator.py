"""The CUDA emulator: what it catches, what it counts, and the built-in functions that it stands in for."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from warpsmith.runtime import registry
from warpsmith.runtime.binary import CompileError
from warpsmith.runtime.cpu import traffic
from warpsmith.runtime.cuda.binding import add_launch
from warpsmith.runtime.cuda.kernel import CudaKernel
from warpsmith.runtime.cuda.source import Source
from warpsmith.runtime.device import CPU
from warpsmith.runtime.form import Buffer, Form
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.program import KernelFault

PREAMBLE = """#include <warpsmith/ptx.cuh>
#include <warpsmith/wmma.cuh>
using namespace warpsmith;
constexpr Launch launch(int threads) { return {.grid = {2}, .block = {threads}, .shared = 256}; }
__global__ void kernel(const float* x, float* out, int n) { const int i = threadIdx.x;
"""  # so that the body begins on line 6


def run(body, x=None, n=0, threads=64):
    x = torch.arange(4096.0) if x is None else x
    out, plan = torch.zeros(len(x)), Plan(CPU, 2)
    buffers = {"x": Buffer(0, x.dtype, x.shape), "out": Buffer(1, x.dtype, x.shape)}
    add_launch(plan, Source(Path("/test.cu"), f"{PREAMBLE}{body}\n}}"), {}, Form({"threads": threads, "n": n}, buffers))
    plan.load()((x, out))
    return out


def run_changed(op, name, shape, dtype, old, new):
    """A lesson with one piece of its text replaced. Returns its fault, and the line of that piece."""
    spec, source = registry.find_spec(op), registry.find_kernel(op, name).source
    assert source.text.count(old) == 1
    kernel = CudaKernel(op, name, Source(source.path, source.text.replace(old, new)))
    call = spec.make(spec.case(shape, dtype), CPU.place).using(name)
    problem, out = spec.route(call).problem, torch.empty_like(call.run())
    operands = (*call.args, None, None, out, None, 1.0, 0.0) if op == "gemm" else (call.args[0], out)
    with pytest.raises(KernelFault) as caught:
        kernel.plan(problem, kernel.configure(problem, CPU, {}), CPU).load()(operands)
    return str(caught.value).removeprefix("faulted at "), source


def line_of(source, text):
    return f"{source.path.name}:{source.text[: source.text.index(text)].count(chr(10)) + 1}"


@pytest.mark.parametrize("barrier", ["__syncthreads();  // the tiles are", "__syncthreads();  // everyone"])
def test_a_removed_barrier_is_a_race_between_two_named_lines(barrier):
    fault, source = run_changed("gemm", "lesson/shared_32", (64,), "fp32", barrier, "//")
    assert "races on shared memory" in fault
    assert fault.endswith("none yet" if "tiles" in barrier else f"after the one at {line_of(source, '__syncthreads')}")
    assert line_of(source, "sum += a_tile") in fault
    assert line_of(source, "a_tile[y][x] =") in fault or line_of(source, "b_tile[y][x] =") in fault


def test_a_removed_edge_guard_is_out_of_bounds_at_its_line():
    fault, source = run_changed("gemm", "lesson/coalesced", (35, 32, 19), "fp32", "row >= m || ", "")
    assert fault.startswith(f"{line_of(source, 'from_a =')}: thread (0, 3, 0) of block (0, 1, 0) reads out of bounds")
    assert fault.endswith("4 bytes at byte 2660 of a, which has 2660")


def test_a_removed_guard_on_a_store_through_a_header_names_the_lessons_line():
    fault, source = run_changed("gemm", "lesson/warp_tiles", (35, 32, 16), "fp16", "if (row < m && col < n) u", "u")
    assert fault.startswith(line_of(source, "update<4>"))
    assert "writes out of bounds" in fault


def test_an_early_return_misses_the_barrier():
    fault, source = run_changed(
        "gemm", "lesson/shared_32", (35,), "fp32", "  float sum", "if (row >= m) return; float sum"
    )
    assert fault.startswith(line_of(source, "__syncthreads"))
    assert fault.endswith("has left the kernel, and misses this barrier")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cp_async_wait<STAGES - 2>", "cp_async_wait<STAGES - 1>", "nobody has waited for the cp.async"),
        ("__syncthreads();", "", "races on shared memory"),
    ],
)
def test_cp_async_lands_only_at_its_wait(old, new, message):
    assert message in run_changed("gemm", "lesson/pipeline", (64,), "fp16", old, new)[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("out[i] = x[i - 1];", r"test.cu:6: thread \(0, 0, 0\) .* reads out of bounds: 4 bytes at byte -4 of x"),
        ("__shared__ float a[32], b[32];\nif (i == 32) a[i] = b[0];", "test.cu:7: .* at byte 128 of a, which has 128"),
        ("extern __shared__ float s[];\ns[i + 1] = 0;", "at byte 256 of dynamic shared memory, which has 256"),
        ("out[i] = *(float*)nullptr;", "address 0 is in no array"),
        (
            "((float4*)(out + 2))[i] = make_float4(0, 0, 0, 0);",
            "writes a misaligned address: 16 bytes at byte 8 of out",
        ),
        ("((half*)out)[8192] = __float2half(1);", "writes out of bounds: 2 bytes"),
        ("((float*)x)[i] = 0;", "writes to x, which is const"),
        ("if (i < 32) __syncthreads();\nelse __syncthreads();", "test.cu:6: .* waits at test.cu:7 instead"),
        ("if (i % 2) __syncwarp();\n__syncthreads();", "waits for lanes 0xffffffff of its warp"),
        ("__shared__ float s[64]; s[i] = i;\nout[i] = s[i ^ 1];", "races on shared memory"),
        ("__shared__ float s; s = i;", r"writes byte 0 of s, which thread \(0, 0, 0\) writes"),
        ("__shared__ float s[64]; s[i] = i; __syncwarp(i & 16 ? ~0xffff : 0xffff); out[i] = s[i ^ 16];", "races on"),
        ("__shared__ float s[20000]; s[i] = 0;", "80000 bytes of static shared memory"),
        ("out[i] = x[i % n];", "divides an integer by zero"),
        ("assert(i != 5);", r"thread \(5, 0, 0\) .* fails assert\(i != 5\)"),
    ],
)
def test_faults(body, message):
    with pytest.raises(KernelFault, match=message):
        run(body)


def test_what_is_properly_ordered_passes():
    body = """__shared__ float s[64]; __shared__ int count;
    if (i == 0) count = 0;
    s[i] = i; __syncwarp(3 << (i & 30)); out[i] = s[i ^ 1];
    const int odd = __syncthreads_count(i % 2);
    atomicAdd(&count, 2); __syncthreads();
    out[64 + i] = count + odd + s[63 - i];"""
    out = run(body)
    assert out[:64].tolist() == [i ^ 1 for i in range(64)]
    assert out[64:128].tolist() == [128 + 32 + 63 - i for i in range(64)]


def test_shared_memory_begins_as_nan():
    assert run("__shared__ float s[64]; out[i] = s[i];")[:64].isnan().all()


def test_shuffles_and_votes():
    body = """const float v = i;
    out[i] = __shfl_down_sync(~0u, v, 3, 8), out[32 + i] = __shfl_up_sync(~0u, v, 1);
    out[64 + i] = __shfl_sync(~0u, v, 18, 16), out[96 + i] = __popc(__ballot_sync(~0u, i < 5));
    if (i < 4) out[128 + i] = __shfl_xor_sync(0xf, v, 2);"""
    down, up, picked, votes, partial = run(body, threads=32)[:160].view(5, 32).tolist()
    assert down == [i + 3 if i % 8 < 5 else i for i in range(32)]
    assert up == [max(0, i - 1) for i in range(32)]
    assert (picked, votes, partial[:4]) == ([2] * 16 + [18] * 16, [5] * 32, [2, 3, 0, 1])


@pytest.mark.parametrize(("name", "dtype"), [("half", torch.float16), ("bfloat16", torch.bfloat16)])
def test_rounding_to_16_bits_is_pytorchs(name, dtype):
    exact = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype).float().sort().values
    ties = exact[:-1] / 2 + exact[1:] / 2
    x = torch.cat([exact, ties, ties.nextafter(exact[1:]), torch.tensor([65519.9, 65520, 3.4e38, math.nan])])
    out = run(f"for (int j = i; j < n; j += 64) out[j] = float({name}(x[j]));", x, len(x))
    torch.testing.assert_close(out, x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("m", "n"), [(32, 8), (8, 32)])
def test_wmma_in_its_other_shapes_and_layouts(m, n):
    body = f"""__shared__ half h[1024];
    for (int j = i; j < 1024; j += 32) h[j] = x[j];
    __syncwarp();
    wmma::fragment<wmma::matrix_a, {m}, {n}, 16, half, wmma::col_major> a;
    wmma::fragment<wmma::matrix_b, {m}, {n}, 16, half, wmma::col_major> b;
    wmma::fragment<wmma::accumulator, {m}, {n}, 16, float> c;
    wmma::load_matrix_sync(a, h, {m}), wmma::load_matrix_sync(b, h + 512, 16);
    wmma::load_matrix_sync(c, x + 1024, {m}, wmma::mem_col_major);
    wmma::mma_sync(c, a, b, c);
    wmma::store_matrix_sync(out, c, {m}, wmma::mem_col_major);"""
    x = torch.randint(-8, 8, (4096,), generator=torch.Generator().manual_seed(0)).float()
    a, b, c = x[: 16 * m].view(16, m).T, x[512 : 512 + 16 * n].view(n, 16).T, x[1024:1280].view(n, m).T
    assert torch.equal(run(body, x, threads=32)[:256].view(n, m).T, a @ b + c)


def counts(body, kind, n=0):
    with traffic.counting() as counted:
        run(body, n=n, threads=32)
    _, _, requests, transactions, fewest = traffic.total(counted, kind)
    return transactions / requests, fewest / requests


@settings(max_examples=25)
@given(stride=st.integers(0, 64))
def test_sectors_and_banks_of_any_stride(stride):
    body = "__shared__ float s[2048]; out[i] = x[i * n] + s[i * n];"
    assert counts(body, "global load", stride) == (len({i * stride // 8 for i in range(32)}), 4 if stride else 1)
    assert counts(body, "shared load", stride) == (math.gcd(stride, 32) if stride else 1, 1)


@pytest.mark.parametrize(("index", "turns"), [("i", (4, 4)), ("2 * i", (8, 4)), ("i / 4", (2, 2)), ("i % 8", (4, 4))])
def test_banks_of_16_byte_loads(index, turns):
    assert counts(f"__shared__ float4 s[64]; const float4 v = s[{index}];", "shared load") == turns


def test_counts_come_by_line():
    with traffic.counting() as counted:
        run("const float v = x[8 * i];\nout[i] = v;")
    assert counted == [("test.cu:6", "global load", 4, 128, 16), ("test.cu:7", "global store", 4, 16, 16)]


def test_a_compile_error_shows_the_line():
    with pytest.raises(CompileError, match=re.escape("/test.cu:7:") + ".*nothing"):
        run("\nout[i] = nothing;")


PROFILED = json.loads((Path(__file__).parents[2] / "results/h100/profiles.json").read_text())["counts"]


@pytest.mark.parametrize("profile", PROFILED, ids=lambda profile: f"{profile['op']}-{profile['kernel']}")
def test_counts_are_those_of_nsight_compute(profile):
    spec = registry.find_spec(profile["op"])
    with traffic.counting() as counted:
        spec.make(spec.case((256,), "fp32"), CPU.place).using(profile["kernel"]).run()
    for kind, hardware in profile["hardware"].items():
        requests, transactions = traffic.total(counted, kind)[2:4]
        if kind == "shared load" and profile["op"] == "gemm":  # A's half: four loads become one of two turns
            requests, transactions = requests * 5 // 8, transactions * 3 // 4
        assert [requests, transactions] == hardware
