"""What the emulator catches, and what it rightly lets pass."""

import pytest
from emulating import line_of, run, run_changed

from warpsmith.runtime.program import KernelFault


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
        (
            "__shared__ float a[32], b[32];\na[i] = b[i % 32] = 1; __syncthreads(); out[i] = a[n] + b[n];",
            "test.cu:7: .* at byte 128 of a, which has 128",
        ),
        ("extern __shared__ float s[];\ns[i + 1985] = 0;", "at byte 8192 of dynamic shared memory, which has 8192"),
        ("out[i] = *(float*)long(n);", "address 0 is in no array"),
        (
            "((float4*)(out + 2))[i] = make_float4(0, 0, 0, 0);",
            "writes a misaligned address: 16 bytes at byte 8 of out",
        ),
        ("((half*)out)[8192] = __float2half(1);", "writes out of bounds: 2 bytes"),
        ("((float*)x)[i] = 0;", "writes to x, which is const"),
        (
            "if (i < 32) { __syncthreads(); out[i] = 1; }\nelse { out[i] = 2; __syncthreads(); }",
            "test.cu:6: .* waits at test.cu:7 instead",
        ),
        ("if (i % 2) __syncwarp();\n__syncthreads();", "waits at test.cu:6 for lanes 0xffffffff of its warp"),
        ("__shared__ float s[64]; s[i] = i;\nout[i] = s[i ^ 1];", "races on shared memory"),
        (
            "__shared__ float s; s = i; __syncthreads(); out[0] = s;",
            r"writes byte 0 of s, which thread \(0, 0, 0\) writes",
        ),
        ("__shared__ float s[64]; s[i] = i; __syncwarp(i & 16 ? ~0xffff : 0xffff); out[i] = s[i ^ 16];", "races on"),
        ("float a[4] = {}; a[n + 64] = 1; out[i] = a[i % 4];", "beyond its own local arrays"),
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


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("out[0] += x[i];", r"test.cu:6: thread \(0, 0, 0\) .* races on global memory: it writes byte 0 of out"),
        ("out[i] = blockIdx.x;", r"of block \(1, 0, 0\) races on global .* thread \(0, 0, 0\) of block \(0, 0, 0\)"),
        (
            "if (!blockIdx.x && !i) out[0] = 0; __syncthreads();\natomicAdd(out, 1);",
            r"test.cu:7: .* of block \(1, 0, 0\) races on global .* writes at test.cu:6",
        ),
        ("atomicAdd(out, 1);\nout[1 + 64 * blockIdx.x + i] = out[0];", "test.cu:7: .* writes at test.cu:6"),
        (
            "if (!blockIdx.x) { out[1 + i] = i; __syncthreads(); *(volatile float*)out = 1; }\n"
            "else { while (!*(volatile float*)out) {} out[100 + i] = out[1 + i]; }",
            "test.cu:7: .* reads byte 4 of out, .* or a fence",
        ),
    ],
)
def test_races_on_global_memory(body, message):
    with pytest.raises(KernelFault, match=message):
        run(body)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ("out[i] = 2 * v;", "writes what it makes of the value to out at test.cu:8"),
        ("out[i] = __shfl_xor_sync(~0u, v, 16);", "writes what it makes of the value to out"),
        ("s[64 + i] = v; __syncthreads(); out[i] = s[127 - i];", "writes what it makes of the value to out"),
        ("out[i] = x[int(v)];", "makes an address of the value at test.cu:8"),
        ("if (v > 0) __trap();", "branches on the value at test.cu:8"),
    ],
)
def test_memory_that_nothing_wrote(use, message):
    with pytest.raises(KernelFault, match=f"test.cu:7: thread .* reads memory that nothing wrote, and {message}"):
        run(f"extern __shared__ float s[]; if (i < 60) s[i] = i; __syncthreads();\nconst float v = s[i];\n{use}")


def test_a_sum_that_was_never_set_is_nan():
    assert run("float sum; for (int j = 0; j < n; ++j) sum += x[j]; out[i] = sum;")[:64].isnan().all()


def test_unwritten_memory_may_be_read_and_thrown_away():
    body = """extern __shared__ volatile float s[]; if (i < 60) s[i] = i;
    const float v = 2 * s[i]; out[i] = i < 60 ? v : 0;"""
    assert run(body)[:64].tolist() == [2 * i if i < 60 else 0 for i in range(64)]


def test_a_deadlock_says_what_each_warp_waits_for():
    body = """__shared__ Barrier b; if (i == 0) b.init(2);
    __syncthreads(); if (i == 0) b.expect(16);
    if (i < 32) b.wait(0);
    __syncthreads();"""
    with pytest.raises(KernelFault, match=r"test.cu:8: thread \(0, 0, 0\) .* is in a deadlock") as caught:
        run(body)
    first = "warp 0 of block (0, 0, 0) waits at test.cu:8 for phase 0 of an mbarrier"
    assert f"{first}, which lacks 1 of 2 arrivals and 16 bytes" in str(caught.value)
    assert "warp 1 of block (1, 0, 0) waits at test.cu:9 for a barrier of the block" in str(caught.value)


def test_a_deadlock_says_if_more_bytes_landed_than_were_expected():
    body = """__shared__ Barrier b; if (i == 0) b.init(1);
    __syncthreads();
    if (i == 0) asm volatile("mbarrier.complete_tx.shared.b64 [%0], 48;" ::"r"(shared_address(&b)));
    if (i == 0) b.expect(16);
    b.wait(0);"""
    with pytest.raises(KernelFault, match="lacks 0 of 1 arrivals and has 32 bytes more than it expects"):
        run(body)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("cluster_sync();", "cluster_sync();", None),
        ("", "cluster_sync();", "may not have begun"),
        ("cluster_sync(); s[i] = 1;", "cluster_sync();", "races on shared memory: .* of the cluster is missing"),
        ("cluster_sync();", "", "may have ended"),
    ],
)
def test_the_shared_memory_of_a_cluster(first, second, message):
    body = f"""__shared__ float s[64]; s[i] = x[i + 64 * blockIdx.x]; {first}
    out[i + 64 * blockIdx.x] = *in_block(&s[i], 1 - cluster_rank()); {second}"""
    if message:
        with pytest.raises(KernelFault, match=message):
            run(body, attribute="__cluster_dims__(2)")
    else:
        assert run(body, attribute="__cluster_dims__(2)")[:128].tolist() == [i ^ 64 for i in range(128)]


def test_st_async_needs_a_cluster():
    body = """__shared__ Mailbox<1> box; if (i == 0) box.init();
    cluster_sync(); if (i == 0) box.send(x[5 + blockIdx.x], 0, cluster_rank());
    out[blockIdx.x] = *box.receive<float>(0);"""
    assert run(body, attribute="__cluster_dims__(2)")[:2].tolist() == [5, 6]
    with pytest.raises(KernelFault, match=r"test.cu:7: .* st.async in a cluster of one block"):
        run(body)


@pytest.mark.parametrize("fence", ["fence_for_tma();", ""])
def test_tma_may_refill_what_threads_have_read_only_after_a_proxy_fence(fence):
    body = f"""__shared__ __align__(16) float s[64]; __shared__ Barrier full; if (i == 0) full.init(1);
    for (int step = 0; step < 2; ++step) {{ __syncthreads();
      if (i == 0) full.expect(sizeof(s)), bulk_load(s, x + 64 * step, full);
      full.wait(step); out[64 * step + i] = s[i]; {fence} }}"""
    if fence:
        assert run(body)[:128].tolist() == list(range(128))
    else:
        with pytest.raises(KernelFault, match=r"test.cu:8: .* misses a proxy fence: .* reads at test.cu:9"):
            run(body)
