"""The commands, as a user types them."""

import json
import re

import pytest
import torch
from support import command

from warpsmith.ops.gemm.portable.layout import Portable
from warpsmith.runtime import registry

ON_GPU = torch.cuda.is_available()
everywhere = pytest.mark.gpu if ON_GPU else lambda test: test  # with a GPU, these join the GPU tests


@everywhere
@pytest.mark.heavy
def test_bench_checks_reports_and_saves(tmp_path):
    path = tmp_path / "results.json"
    kernels = ("--kernel", "portable", "--kernel", "hopper:tile_m=128")
    result = command("bench", "gemm", "--shape", "256x128x192", "--dtype", "float16", *kernels, "--json", path)
    assert result.exit_code == 0, result.output
    portable, hopper, peer = json.loads(path.read_text())["records"]
    assert (portable["passed"], portable["problem"]["n"], hopper["config"]["tile_m"]) == (True, 128, 128)
    assert (portable["median_us"] is not None) == ON_GPU
    assert ("No GPU was timed" in result.output) != ON_GPU
    assert peer["kernel"] == ("cublas" if ON_GPU else "cblas")
    assert ON_GPU or hopper["code"]["instruction"].startswith("HGMMA")


@everywhere
@pytest.mark.heavy
def test_a_wrong_kernel_fails_the_run_and_is_not_timed(monkeypatch, tmp_path):
    plan = Portable.plan
    monkeypatch.setattr(Portable, "plan", lambda self, p, *rest: plan(self, p._replace(k=p.k - 1), *rest))
    result = command(
        "bench", "--shape", "24x56x41", "--dtype", "bf16", "--kernel", "portable", "--json", tmp_path / "r.json"
    )
    assert result.exit_code == 1
    assert "portable failed on 24x56x41" in result.output
    assert json.loads((tmp_path / "r.json").read_text())["records"][0]["median_us"] is None


@everywhere
@pytest.mark.heavy
def test_bench_shows_a_ladder_in_order(tmp_path):
    result = command("bench", "transpose", "--shape", "256", "--json", tmp_path / "r.json")
    records = json.loads((tmp_path / "r.json").read_text())["records"]
    assert [record["kernel"] for record in records[:3]] == ["lesson/naive", "lesson/tiled", "lesson/padded"]
    assert result.exit_code == 0
    assert ("gain" if ON_GPU else "conflicts") in result.output
    assert [record["kernel"] for record in records[3:]] == ["portable", "copy" if ON_GPU else "torch"]


@pytest.mark.skipif(ON_GPU, reason="a GPU would time it instead")
def test_with_no_gpu_a_named_lesson_shows_its_counts_by_line():
    output = command("bench", "transpose", "--kernel", "lesson/tiled", "--kernel", "lesson/tiled:tile=32").output
    assert re.search(r"07_transpose_tiled.cu:\d+ +shared load +4,096 +126,976", output)
    assert "lesson/tiled:tile=32" in output


def test_a_lesson_that_cannot_run_is_skipped_with_the_reason():
    result = command("bench", "--kernel", "lesson/wmma", "--shape", "35x32x32", "--shape", "32")
    assert result.exit_code == 0
    assert re.search("lesson/wmma did not run: .*multiples of 16", result.output)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="it is timed there")
def test_with_no_gpu_bench_goes_to_the_top_of_the_ladder():
    output = command("bench", "--kernel", "lesson/stream_k", "--kernel", "hopper", "--dtype", "fp16").output
    assert len(re.findall(r"^(?:lesson/stream_k|hopper) .*HGMMA.* passed", output, re.MULTILINE)) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench gemmm", "no op 'gemmm'"),
        ("bench --kernel fast", "no kernel 'fast'"),
        ("bench --kernel portable:tile=3", "no setting 'tile'"),
        ("bench --kernel portable:tile_m=3", "power of two"),
        ("bench --shape 4x4", "MxNxK"),
        ("bench --shape 4x0x4", "positive sizes"),
        ("bench --shape big", "got 'big'"),
        ("bench --kernel lesson/padded", "transpose has one"),
        ("bench --shape 99999999999", "larger than any memory"),
        ("bench --kernel portable:tile_m=256,tile_n=128,tile_k=128,stages=8 --dtype bf16", "of shared memory"),
        ("bench --kernel lesson/shared_16:tile=5", "takes tile from [16, 32]"),
        ("bench attention --shape 4x4", "BATCHxHEADSxLENGTHxD"),
        ("bench --dtype int4", "not 'int4'"),
        ("bench --suite none", "no suite 'none'"),
        ("bench --suite gemm-llm --shape 8", "its own shapes"),
        ("bench --json no/such/folder.json", "no folder"),
        ("bench --runs 0", "--runs"),
        ("bench --kernel missing.cu", "there is no file missing.cu"),
        ("bench mine.cu", "OP --kernel mine.cu"),
        ("bench --sizes 8:4", "--sizes"),
        ("bench --budget 1 --runs 3", "in place of a count"),
        ("bench --shapes a.csv --csv a.csv", "already reads or writes it"),
        ("check --shape 3000000", "GB to check"),
        ("check --time-limit 0", "positive number of seconds"),
        ("inspect --arch 70", "--arch takes one of 75"),
        ("new gemm mine.c", "must end in .cu or .py"),
        ("new gemm mine.cu --from fast", "no lesson/fast"),
        ("compare none.json none.json", "there is no file none.json"),
        ("list gemmm", "no op 'gemmm'"),
    ],
)
def test_a_mistake_is_named_with_status_2(arguments, message):
    result = command(*arguments.split())
    assert (result.exit_code, message in result.output) == (2, True), result.output


def test_list_shows_every_kernel_and_suite():
    output = command("list").output
    for op in registry.op_names():
        assert all(name in output for name in [*registry.kernel_names(op), *registry.find_spec(op).suites])


@everywhere
def test_doctor():
    result = command("doctor")
    assert result.exit_code == 0
    assert f"passed on {torch.cuda.get_device_name() if ON_GPU else 'CPU'}" in result.output
