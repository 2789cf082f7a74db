"""The judge passes honest kernels, and fails each kind of bad one with its cause."""

import json
import shlex

import pytest
import torch
from support import command

import warpsmith as ws
from warpsmith.lab.correctness.judge import Judge, cases_for
from warpsmith.lab.worker import Worker
from warpsmith.runtime import registry
from warpsmith.runtime.cuda import nvcc
from warpsmith.runtime.device import default_device

ON_GPU = torch.cuda.is_available()
pytestmark = [pytest.mark.gpu, pytest.mark.heavy] if ON_GPU else []  # with a GPU, these join the GPU tests
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
needs_nvcc = pytest.mark.skipif(nvcc.version() is None, reason="needs nvcc")

GEMM = """#include <cstdio>
#include <cuda_runtime.h>
#include <warpsmith/launch.cuh>
using namespace warpsmith;
constexpr Launch launch(int M, int N) { return {.grid = {ceil_div(N, 32), ceil_div(M, 4)}, .block = {32, 4}}; }
__global__ void mine(int M, int N, int K, float alpha, const float* A, const float* B, float beta, float* C) {
  const int row = blockIdx.y * 4 + threadIdx.y, col = blockIdx.x * 32 + threadIdx.x;
  if (row >= M || col >= N) return;
  float sum = 0;
  for (int i = 0; i < K; ++i) sum += A[row * K + i] * B[i * N + col];
  C[row * N + col] = alpha * sum + (beta ? beta * C[row * N + col] : 0);
}
"""
TF32 = "__uint_as_float(__float_as_uint(A[row * K + i]) & ~0x1fff)"


@pytest.fixture(scope="module")
def worker():
    with Worker() as shared:
        yield shared


@pytest.fixture
def judge(worker, tmp_path, monkeypatch):
    """Judges a file's text. A wrong result would cost the child, and starting another takes seconds."""
    stop = worker.stop

    def examine(text, shape=(36, 72, 40), op="gemm", suffix=".cu", time_limit=60, fatal=False):
        monkeypatch.setattr(worker, "stop", stop if fatal else lambda: None)
        (path := tmp_path / f"mine{suffix}").write_text(text)
        spec = registry.find_spec(op)
        cases = spec.variants(spec.case(shape, "fp32"))
        return Judge(worker, default_device(), 7, time_limit).examine(spec, str(path), cases)

    return examine


def changed(old, new):
    assert GEMM.count(old) == 1
    return GEMM.replace(old, new)


def test_an_honest_loop_over_a_long_k_passes(judge):
    judgement = judge(GEMM, (8, 32, 4096))
    assert (judgement.passed, judgement.replay, len(judgement.findings)) == (True, None, 2)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("row >= M ||", "true ||", "2,592 of 2,592 elements are wrong: it wrote nothing"),
        ("row >= M ||", "row >= M / 8 * 8 ||", "in the last 4 rows: they were never written"),
        ("col >= N)", "col >= N || col % 32 == 31)", "in every 32nd column from 31"),
        ("B[i * N + col]", "B[i * M + col]", "gave"),  # right only when square
        ("i < K;", "i < K - 1;", "it leaves out the last element of K"),
        ("A[row * K + i]", TF32, "only as exact as tf32"),
        ("sum += A", "sum = float(bfloat16(sum)) + A", "as if summed in 16 bits"),
        ("alpha * sum +", "(row == 3 && col == 5 ? NAN : alpha * sum) +", "gave nan for element (3, 5)"),
        ("alpha * sum +", "sum +", "it ignores alpha"),
        ("(beta ? beta * C[row * N + col] : 0)", "C[row * N + col]", "passed on memory that nothing wrote"),
        ("  float sum = 0;", "  C[M * N] = 0; float sum = 0;", "out of bounds"),
        ("float sum = 0;", "float sum = zero;", "does not compile:"),
    ],
)
def test_a_bad_cuda_kernel_fails_with_its_cause(judge, old, new, cause):
    judgement = judge(changed(old, new))
    assert judgement.passed is False
    assert cause in judgement.fault
    assert "zero" not in new or "mine.cu(9)" in judgement.fault
    assert shlex.split(judgement.replay)[-6:] == ["--shape", "36x72x40", "--dtype", "fp32", "--seed", "7"]


def test_the_textbooks_epilogue_passes_with_a_remark_and_hides_no_other_fault(judge):
    text = changed("(beta ? beta * C[row * N + col] : 0)", "beta * C[row * N + col]")
    judgement = judge(text)
    assert judgement.passed
    assert "reads C even when beta is 0" in judgement.remarks[0]
    assert "leaves out the last element of K" in judge(text.replace("i < K;", "i < K - 1;")).fault


def test_bench_counts_at_a_size_that_a_kernel_takes(tmp_path):
    refusal = '{ if (M % 32) return refuse("whole tiles"); return {.grid'
    (path := tmp_path / "mine.cu").write_text(changed("{ return {.grid", refusal))
    record = ws.lab.bench("gemm", path, shapes="1024")[0]
    assert record.passed
    assert ON_GPU or (record.traffic and "128x128x128" in record.note)


def test_summing_in_fp16_fails(judge):
    text = changed("sum += A[row * K + i] * B[i * N + col]", "sum = half(sum + A[row * K + i] * B[i * N + col])")
    assert "as if summed in 16 bits" in judge(text, (8, 32, 4096)).fault


def test_a_missing_barrier_fails_even_where_the_gpu_forgives_it(judge):
    text = registry.find_kernel("transpose", "lesson/padded").source.text.replace("__syncthreads();", "")
    fault = judge(text, (8, 8), "transpose").fault
    assert "races on shared memory" in fault or (ON_GPU and "gave" in fault)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return torch.empty_like(x)", "it wrote nothing"),
        ("return torch.zeros_like(x)", "it wrote zeros"),
        ("y = x.softmax(-1); x.zero_(); return y", "changed its input"),
        ("return run.__dict__.setdefault('y', x.softmax(-1))", "right on its first call and wrong on its second"),
        ("return x.softmax(-1).half()", "should return (3, 8192) torch.float32"),
        ("return x.exp() / x.exp().sum(-1, keepdim=True)", "was wrong with values near 100"),
        ("return x.as_strided(x.shape, (x.shape[1], 1)).softmax(-1)", "was wrong with its input stored transposed"),
        ("x.softmax(-1)", "returned NoneType"),
        ("return x.softmax(5)", "mine.py:3: IndexError"),
    ],
)
def test_a_bad_function_fails_with_its_cause(judge, body, cause):
    shape = (3, 64) if "was wrong" in cause else (3, 8192)
    assert cause in judge(f"import torch\ndef run(x):\n    {body}\n", shape, "softmax", ".py").fault


def test_a_full_gpu_is_not_the_kernels_fault(judge):
    with pytest.raises(ValueError, match="does not fit in the GPU memory that is free"):
        judge("def run(a, b):\n    raise RuntimeError('CUDA error: out of memory')\n", suffix=".py")


def test_an_option_that_a_function_takes_and_ignores(judge):
    assert "was wrong with a bias" in judge("def run(a, b, bias):\n    return a @ b\n", suffix=".py").fault


def test_a_crash_or_a_hang_costs_only_that_kernel(judge):
    crash = judge("import ctypes\ndef run(a, b):\n    ctypes.string_at(0)\n", suffix=".py", fatal=True)
    assert "crashed its process (Segmentation fault)" in crash.fault
    assert judge(GEMM).passed
    hang = judge(changed("float sum = 0;", "float sum = 0; while (clock64() != -1) {}"), time_limit=4, fatal=True)
    assert "did not end within 4 s" in hang.fault
    assert hang.replay.endswith("--time-limit 4")


@needs_gpu
@pytest.mark.parametrize(
    ("before", "after", "passes"),
    [
        ("pass", "pass", False),
        ("pass", "torch.cuda.synchronize()", False),
        ("side.wait_stream(main)", "pass", False),
        ("side.wait_stream(main)", "main.wait_stream(side)", True),  # which the timer sees in full
    ],
)
def test_work_on_another_stream(judge, before, after, passes):
    text = f"""import torch
side = torch.cuda.Stream()
def run(a, b, out):
    main = torch.cuda.current_stream()
    {before}
    with torch.cuda.stream(side):
        torch.mm(a, b, out=out)
    {after}
"""
    assert judge(text, (2048,), suffix=".py").passed is passes


@needs_gpu
def test_a_fault_on_the_gpu_is_named_and_the_sanitizer_finds_its_line(tmp_path):
    (path := tmp_path / "mine.cu").write_text(changed("A[row * K + i]", "A[row * K + i + (1 << 29)]"))
    (judgement,) = ws.lab.check("gemm", path, shapes="8", sanitize=True)
    assert "faulted on the GPU" in judgement.findings[0].note
    assert "mine.cu:10" in judgement.findings[1].note


@pytest.mark.slow
def test_from_new_to_a_verdict_that_replays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("new", "gemm", "my gemm.cu").exit_code == 0
    text = (tmp_path / "my gemm.cu").read_text()
    (tmp_path / "bad.cu").write_text(text.replace("row >= m || col >= n", "row >= m / 16 * 16 || col >= n"))
    result = command("check", "--kernel", "bad.cu", "--kernel", "my gemm.cu", "--json", "verdicts.json")
    bad, good = json.loads((tmp_path / "verdicts.json").read_text())
    assert (result.exit_code, bad["passed"], good["passed"]) == (1, False, True)
    assert "FAILED on 131x264x72" in result.output
    assert "the last 3 rows" in result.output
    again = command(*shlex.split(bad["replay"])[1:])
    assert again.exit_code == 1
    assert bad["findings"][-1]["note"] in again.output


@pytest.mark.parametrize("op", list(filter(registry.lesson_names, registry.op_names())))
def test_every_starter_works(worker, op, tmp_path):
    spec = registry.find_spec(op)
    for path in (tmp_path / "mine.cu", tmp_path / "mine.py"):
        ws.lab.new(op, path)
        dtype = next(one for one in spec.dtypes if registry.find_kernel(op, str(path)).suits(one))
        cases = spec.variants(spec.case(spec.hard_shapes(True)[4 if op == "gemm" else 2], dtype))
        judgement = Judge(worker, default_device(), 0).examine(spec, str(path), cases)
        assert judgement.passed, judgement


def test_an_op_with_no_lesson_says_what_to_write(worker, tmp_path):
    with pytest.raises(ValueError, match=r"run\(x, residual, weight, eps, dims, dtype, plus_one\) returns out, total"):
        ws.lab.new("add_rms_norm", path := tmp_path / "mine.py")
    path.write_text(
        "import torch\ndef run(x, residual, weight, eps):\n"
        "    return torch.rms_norm(x + residual, weight.shape, weight, eps), x + residual\n"
    )
    spec = registry.find_spec("add_rms_norm")
    assert Judge(worker, default_device(), 0).examine(spec, str(path), [spec.case((35, 79), "fp32")]).passed


@needs_nvcc
@pytest.mark.parametrize(("op", "shape"), [("gemm", (35, 79, 19)), ("attention", (1, 2, 35, 40))])
@pytest.mark.slow
def test_a_file_with_host_code_and_a_header(worker, op, shape, tmp_path):
    ws.lab.new(op, path := tmp_path / "mine.cu", host=True)
    (tmp_path / "mine.h").write_text("static_assert(FLAG == 3);")
    path.write_text(path.read_text().replace("-DNDEBUG", "-DFLAG=3") + "#include <mine.h>\n")
    spec = registry.find_spec(op)
    judgement = Judge(worker, default_device(), 0).examine(spec, str(path), spec.variants(spec.case(shape, "fp32")))
    assert judgement.passed, judgement
    (tmp_path / "mine.h").write_text("\nstatic_assert(FLAG == 4);")
    assert "mine.h(2)" in Judge(worker, default_device(), 0).examine(spec, str(path), [spec.case(shape, "fp32")]).fault


ROW_SUMS = """#include <warpsmith/reduce.cuh>
using namespace warpsmith;
constexpr Launch launch(int rows, int cols, Gpu) { return {.grid = {rows}, .block = {64}}; }
__global__ void row_sums(const float* x, float* out, int cols, float scale) {
  float sum = 0;
  for (int i = threadIdx.x; i < cols; i += 64) sum += x[blockIdx.x * cols + i];
  sum = block_reduce<64>(sum, Sum());
  if (threadIdx.x == 0) out[blockIdx.x] = scale * sum;
}
"""


def test_an_op_of_ones_own_is_judged_and_only_what_passes_is_benchmarked(tmp_path):
    spec, good, bad = (tmp_path / name for name in ("op.py", "good.cu", "bad.py"))
    ws.lab.new("spec", spec)
    good.write_text(ROW_SUMS)
    bad.write_text("def run(x, scale):\n    return (scale * x.half()).sum(1).float()\n")
    records = ws.lab.bench(spec, [good, bad], shapes=[(512, 1000)])
    assert [(one.kernel, one.passed) for one in records] == [(str(bad), False), (str(good), True), ("torch", True)]
    assert "too inexact" in records[0].note
    assert [one.median_us is not None for one in records] == [False, ON_GPU, ON_GPU]


ATTENTION = """#include <warpsmith/launch.cuh>
using namespace warpsmith;
constexpr Launch launch(int heads, int queries, int keys, int d, Gpu) {
  if (d % 64 || keys % 32) return refuse("whole tiles only");
  return {.grid = {queries, heads}, .block = {d}, .shared = 4 * keys + 4 * queries};
}
__global__ void mine(const float* q, const float* k, const float* v, float* out, int queries, int keys, int d,
                     float scale) {
  extern __shared__ float s[];
  const int head = blockIdx.y, row = head * queries + blockIdx.x, t = threadIdx.x, n = keys;
  for (int j = t; j < n; j += d) {
    float dot = 0;
    for (int i = 0; i < d; ++i) dot += q[row * d + i] * k[(head * n + j) * d + i];
    s[j] = dot * scale;
  }
  __syncthreads();
  float top = -INFINITY, sum = 0, total = 0;
  for (int j = 0; j < n; ++j) top = fmaxf(top, s[j]);
  for (int j = 0; j < n; ++j) sum += expf(s[j] - top), total += expf(s[j] - top) * v[(head * n + j) * d + t];
  out[row * d + t] = total / sum;
}
"""


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("", "", None),
        ("fmaxf(top, s[j])", "0", "with scores up to 256, where exp overflows: it gave nan"),
        ("top = -INFINITY", "top = 0", "with scores down to -256"),
        ("n = keys", "n = queries", "with more keys than queries"),
    ],
)
def test_attention_meets_large_scores_and_unequal_lengths(judge, old, new, cause):
    fault = judge(ATTENTION.replace(old, new), (2, 1, 32, 64), "attention").fault
    assert fault is None if cause is None else cause in fault


@pytest.mark.parametrize(
    ("op", "shape", "text", "cause"),
    [
        ("sigmoid", (8, 64), "x): return x.exp() / (1 + x.exp())", "in the hundreds"),
        ("softmax", (8, 64), "x): e = (x - x[:, :1]).exp(); return e / e.sum(1, True)", "rise by hundreds"),
        ("softmax", (8, 64), "x): e = (x - x.amax(1, True).relu()).exp(); return e / e.sum(1, True)", "near -200"),
        ("topk", (4, 64, 2), "x, k): return tuple(x.relu().topk(k))", "no value above zero"),
    ],
)
def test_other_ops_meet_values_far_from_zero(judge, op, shape, text, cause):
    assert cause in judge(f"def run({text}\n", shape, op, ".py").fault


def test_a_function_may_refuse_a_harder_call_by_an_assertion(judge):
    text = """import torch
def run(q, k, v, is_causal):
    assert q.shape == k.shape
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
"""
    judgement = judge(text, (1, 2, 35, 40), "attention", ".py")
    assert judgement.passed
    assert judgement.findings[0].note == "refused calls with more keys than queries; with more queries than keys"


@pytest.mark.parametrize(
    ("sizes", "reference", "wrong"),
    [
        ({"n": 2**20}, "x.cumsum(0)", "torch.cat([part.cumsum(0) for part in x.split(256)])"),
        ({"n": 2**20}, "x.cumsum(0)", "torch.cat([part.cumsum(0) for part in x.split(65536)])"),
        ({"rows": 4096, "cols": 1024}, "x.sum(1)", "x[:, :512].sum(1)"),
        ({"rows": 4096, "cols": 1024}, "x.logsumexp(1)", "x.exp().sum(1).log()"),
    ],
)
def test_an_op_of_ones_own_meets_many_blocks_and_large_values(worker, tmp_path, monkeypatch, sizes, reference, wrong):
    monkeypatch.setattr(worker, "stop", lambda: None)
    names = ", ".join(sizes)
    (tmp_path / "op.py").write_text(
        f"import torch\nSHAPE = {sizes}\ndef reference(x): return {reference}\n"
        f"def inputs({names}, dtype, device): return {{'x': torch.randn({names}, dtype=dtype, device=device)}}\n"
    )
    spec, device = registry.find_spec(str(tmp_path / "op.py")), default_device()
    for name, body in (("right.py", reference), ("wrong.py", wrong)):
        (path := tmp_path / name).write_text(f"import torch\ndef run(x): return {body}\n")
        judgement = Judge(worker, device, 0).examine(spec, str(path), cases_for(spec, str(path), device))
        assert judgement.passed is (name == "right.py"), judgement.fault


@pytest.mark.slow
@pytest.mark.parametrize("op", [op for op in registry.op_names() if op.startswith("attention")])
def test_the_librarys_attention_passes_with_its_harder_calls(worker, op):
    spec = registry.find_spec(op)
    cases = spec.variants(spec.case((2, 1, 40, 64), "bf16"))[-1:]
    (finding,) = Judge(worker, default_device(), 0).examine(spec, "portable", cases).findings
    assert (finding.passed, finding.note) == (True, None)


@pytest.mark.gpu
def test_an_edited_header_is_read_again(tmp_path):
    a, path = torch.ones(4, 4, device=default_device().place), tmp_path / "mine.cu"
    path.write_text('#define NAME "start.h"\n#include NAME\n' + changed("sum = 0", "sum = START"))
    for start in (0, 10):
        (tmp_path / "start.h").write_text(f"#define START {start}")
        assert ws.gemm(a, a, kernel=str(path))[0, 0] == start + 4


def test_an_edited_file_is_read_again(tmp_path):
    a, path = torch.ones(4, 4, device=default_device().place), tmp_path / "mine.cu"
    for text, value in ((GEMM, 4), (changed("sum = 0", "sum = 10"), 14)):
        path.write_text(text)
        assert ws.gemm(a, a, kernel=str(path))[0, 0] == value


def test_new_keeps_what_is_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "compile_commands.json").write_text('[{"file": "other.cpp"}]')
    assert [command("new", "softmax", "mine.cu", "--from", "online").exit_code for _ in range(2)] == [0, 2]
    other, ours = json.loads((tmp_path / "compile_commands.json").read_text())
    assert (other, ours["file"]) == ({"file": "other.cpp"}, str(tmp_path / "mine.cu"))
    assert "include(row" in (tmp_path / "mine.cu").read_text()
