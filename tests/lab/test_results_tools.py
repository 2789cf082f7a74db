"""What is done with results: logs, CSV, the HTML page, and comparing two runs."""

import csv
import dataclasses
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from support import command

import warpsmith as ws
from warpsmith.lab import logs
from warpsmith.lab.profiling import ncu
from warpsmith.lab.profiling.advice import advise
from warpsmith.lab.results import records as results
from warpsmith.lab.results import reporting
from warpsmith.lab.timing import timer
from warpsmith.lab.timing.roofline import impossibility
from warpsmith.runtime import cache
from warpsmith.runtime.device import CPU, H100
from warpsmith.runtime.spec import Cost

RESULTS = Path(__file__).parents[2] / "results" / "h100"
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
NASTY = '=cmd|</script><img src=x onerror="document.title=1"><b>bold</b>'


def record(kernel="hopper", us=100.0, noise=0.002, size=64, **changes):
    timed = {"median_us": us, "peer_us": 100.0, "noise": noise, "tflops": 1e4 / us, "gbps": 1e3 / us, "passed": True}
    problem = {"m": size, "dtype": "fp16"}
    return results.Record(None, "gemm", problem, f"{size} fp16", kernel, "cublas", **timed | changes)


def saved(path, *records):
    results.save(path, records, CPU)
    return path


@pytest.mark.parametrize(
    ("new", "verdict", "status"),
    [
        (record(us=102), "unchanged", 0),
        (record(us=104), "slower", 1),
        (record(us=115, noise=0.08), "unchanged", 0),
        (record(us=90), "faster", 0),
        (record("portable", us=150), "slower", 1),  # an ordinary call now chooses another kernel
        (record(passed=False, median_us=None), "fails", 1),
        (record(passed=None, median_us=None), "refuses", 1),
    ],
)
def test_compare(tmp_path, new, verdict, status):
    old = saved(tmp_path / "old.json", record(), record("cublas"), record(size=8))
    result = command("compare", old, saved(tmp_path / "new.json", new, record("cublas", us=500)))
    assert (result.exit_code, re.findall(r"(\w+) *$", result.output, re.MULTILINE)[1:]) == (
        status,
        [verdict, "missing"],
    )


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        (record(passed=False, median_us=None), "fails"),
        (record(passed=None, median_us=None), "refuses"),
        (record(us=1000), "slower"),
        (record(us=10, suspect="beyond the peak"), "too fast"),
        (record(), "unchanged"),
    ],
)
def test_the_worst_of_a_kernels_records_counts(tmp_path, order, other, verdict):
    new = saved(tmp_path / "new.json", *[record(), other][::order])
    for old in ([record()], [record(), record()]):
        found = ws.lab.compare(saved(tmp_path / "old.json", *old), new)
        assert ([change.verdict for change in found.changes], found.regressed) == ([verdict], verdict != "unchanged")


def test_records_meet_those_of_the_same_peer(tmp_path):
    def run(name, first, second):
        return saved(tmp_path / name, record(us=first), dataclasses.replace(record(us=second), peer="cublaslt"))

    assert not ws.lab.compare(run("old.json", 100, 200), run("same.json", 100, 200)).regressed
    assert ws.lab.compare(run("old.json", 100, 200), run("new.json", 200, 100)).regressed


def test_a_call_that_was_timed_on_the_host_and_is_now_refused(tmp_path):
    timed = dataclasses.replace(record(gbps=None), suite="gemm-call")
    refused = dataclasses.replace(timed, passed=None, median_us=None)
    found = ws.lab.compare(saved(tmp_path / "old.json", timed), saved(tmp_path / "new.json", refused))
    assert [change.verdict for change in found.changes] == ["refuses"]


@pytest.mark.parametrize("figure", ["NaN", "-1", "1e999", '"100"', "[" * 5000 + "]" * 5000], ids=lambda text: text[:5])
def test_a_time_that_is_no_time_is_refused(tmp_path, figure):
    old, new = saved(tmp_path / "old.json", record()), tmp_path / "new.json"
    new.write_text(old.read_text().replace('"median_us": 100.0', f'"median_us": {figure}'))
    result = command("compare", old, new)
    assert (result.exit_code, "is not a results file" in result.output) == (2, True)


def test_each_ratio_is_drawn_with_its_own_peer():
    def beside(peer, us):
        return [dataclasses.replace(record(us=us, size=size), peer=peer) for size in (64, 128)]

    from warpsmith.lab.results import charts  # late: a run of the GPU tests alone needs no Plotly

    drawn = charts.sections([("a.json", {}, beside("cudnn", 100)), ("b.json", {}, beside("flash2", 50))])
    ratios = drawn["Throughput and speed-up by size"][1]
    assert {one.name: one.y for one in ratios.data} == {"hopper over cudnn": (1, 1), "hopper over flash2": (2, 2)}
    assert "cudnn" not in ratios.layout.yaxis.title.text


def test_a_report_leaves_out_other_json_with_a_note(tmp_path):
    page = tmp_path / "r.html"
    result = command("report", RESULTS / "profiles.json", RESULTS / "topk.json", "--html", page)
    assert result.exit_code == 0
    for text in (result.output, page.read_text()):
        assert "profiles.json is not a results file, and is left out" in text
    assert "<td>topk.json</td>" in page.read_text()


def test_a_gpu_that_reports_no_clock_has_no_such_peak():
    gpu = dataclasses.replace(H100, clock=1.98e9, bandwidth=0)
    assert impossibility(Cost(0, 10**9), 4e-3, "fp32", gpu) is None
    assert impossibility(Cost(10**9, 0), 4e-3, "fp32", dataclasses.replace(gpu, clock=0)) is None
    from warpsmith.lab.results import charts

    (roofline,) = charts.sections([("a.json", {"gpu": "Jetson T4000", "peak_gbps": None}, [record()])])["Roofline"]
    assert [one.name for one in roofline.data] == ["gemm fp16"]


# As on a GPU with no DRAM counters, it fails if it is asked for one. It writes numbers as the locale does.
NCU = """#!/bin/sh
case "$*" in
*dram__*) echo "==ERROR== Failed to find metric dram__bytes.sum"; exit 1 ;;
*--export*) for last; do :; done; touch "$last" ;;
*) [ "$LC_ALL" = C ] && numbers='"61.92","4,427,300"' || numbers='"61,92","4.427.300"'
   printf '==WARNING== A message\\n"Kernel Name","busy","time"\\n"","%%","ns"\\n"gemm",%s\\n' "$numbers" ;;
esac
"""


def test_counters_are_read_in_any_locale_and_with_none_for_dram(tmp_path, monkeypatch):
    (tool := tmp_path / "ncu").write_text(NCU)
    tool.chmod(0o755)
    monkeypatch.setattr(ncu, "find", lambda: str(tool))
    monkeypatch.setenv("LC_ALL", "de_DE.UTF-8")
    report = tmp_path / "report"
    (counters,) = ncu.collect([str(report)], ["busy", ncu.MEMORY_BYTES], report)
    assert counters == {"Kernel Name": "gemm", "busy": 61.92, "time": 4427300}
    assert advise(counters, 10**6, False, copy_share=0.95).bound.startswith("memory")


@pytest.mark.parametrize("new", [record(size=8), record(warm_cache=True), record(median_us=None)])
def test_comparing_runs_with_nothing_in_common_is_an_error(tmp_path, new):
    result = command("compare", saved(tmp_path / "old.json", record()), saved(tmp_path / "new.json", new))
    assert (result.exit_code, "no kernel that both timed" in result.output) == (2, True)


def test_comparing_runs_with_no_gpu_says_so(tmp_path):
    path = saved(tmp_path / "old.json", record(median_us=None, code={"registers": 32}))
    assert "a run with no GPU" in command("compare", path, path).output


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 1}', '{"format": 1, "environment": {}, "records": [{"op": 3}]}']
)
def test_what_is_not_a_results_file_is_refused(tmp_path, text):
    (path := tmp_path / "r.json").write_text(text)
    assert "is not a results file" in command("report", path, "--html", tmp_path / "r.html").output


def test_a_time_that_beats_the_roofline_is_suspect():
    gpu, product, copy = dataclasses.replace(H100, clock=1.98e9), Cost(2 * 4096**3, 10**8), Cost(0, 10**9)
    assert [impossibility(product, 150e-6, "bf16", gpu), impossibility(product, 100e-6, "fp8", gpu)] == [None, None]
    assert "TFLOPS is beyond" in impossibility(product, 100e-6, "bf16", gpu)
    assert (impossibility(copy, 330e-6, "fp32", gpu), "GB/s is beyond" in impossibility(copy, 2e-4, "fp32", gpu)) == (
        None,
        True,
    )


def test_runs_follow_the_budget():
    counts = [timer.Method(**one).runs_of(0.01) for one in ({}, {"budget": 2}, {"budget": 0.001}, {"runs": 7})]
    assert counts == [timer.RUNS, 197, 3, 7]


def test_names_stay_text_in_csv(tmp_path):
    reporting.write_csv(path := tmp_path / "r.csv", [record(NASTY, note="-1\n2", config={"stages": 4})])
    with path.open(newline="") as file:
        (row,) = csv.DictReader(file)
    assert [row[name] for name in ("kernel", "note", "m", "config", "ratio")] == [
        f"'{NASTY}",
        "'-1\n2",
        "64",
        "stages=4",
        "1.0",
    ]


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_the_report_draws_in_a_browser_with_no_network(tmp_path):
    trials = [record(us=90 + m + n, config={"tile_m": m, "tile_n": n}, tuning="trial") for m in (1, 2) for n in (4, 8)]
    winner = dataclasses.replace(trials[0], tuning="winner")
    own = saved(tmp_path / "own.json", winner, *trials, record(NASTY), record(NASTY, size=128), record("other"))
    page = ws.lab.report([own, RESULTS / "lessons-fp32.json"], tmp_path / "report.html")
    offline = [
        "--headless",
        "--no-sandbox",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/profile",
    ]
    shown = subprocess.run(
        [BROWSER, *offline, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    body = re.sub(r"<script>.*?</script>", "", shown, flags=re.DOTALL)
    assert re.findall("<h2>(.*?)</h2>", body) == [
        *("Summary", "Throughput and speed-up by size", "Ladders", "Roofline", "Tuning", "Best configs", "Results"),
        "Machines",
    ]
    charts = 7  # two are rooflines, since the files are of two devices
    assert body.count("js-plotly-plot") - body.count(".js-plotly-plot") == body.count('id="chart-') == charts
    assert "<title>Warpsmith report</title>" in body
    assert "<img" not in body
    assert re.search(r"<text [^>]*>=cmd\|&lt;/script&gt;&lt;img src=x [^<]*&lt;b&gt;bold&lt;/b&gt;</text>", body)


def test_a_report_opens_with_what_failed_and_each_kernels_mean(tmp_path):
    fast, slow = (
        dataclasses.replace(record("mine", size=size), median_us=us, peer_us=8.0)
        for size, us in ((64, 1.0), (128, 16.0))
    )
    wrong = dataclasses.replace(record("wrong"), passed=False, note="gave nan")
    page = ws.lab.report([saved(tmp_path / "own.json", fast, slow, wrong)], tmp_path / "report.html").read_text()
    title, summary = page.split("<h2>")[1].split("</h2>")
    words = " ".join(re.sub("<.*?>", " ", summary).split())
    assert title == "Summary"
    assert "2 passed, 1 failed" in words
    assert "wrong FAILED: gave nan" in words
    assert words.endswith(f"2 2.00 8.00 0.50 {slow.label}")


def test_each_run_is_logged_and_clean_removes_only_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPSMITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("WARPSMITH_LOG_DIR", str(tmp_path / "code"))
    cache.fetch("name", lambda: b"code")
    log = logs.keep("bench", [record()], CPU)
    assert results.load(log)[0]["torch"] == torch.__version__
    theirs = [tmp_path / "code" / name for name in ("notes.json", "20261225-bench.json", "a" * 63)]
    for path in theirs:
        path.touch()
    (link := tmp_path / "code" / ("b" * 64)).symlink_to(theirs[0])
    assert command("clean").exit_code == 2
    assert [ws.lab.clean(logs=True).files, log.exists(), ws.lab.clean(cache=True).files] == [1, False, 1]
    assert set((tmp_path / "code").iterdir()) == {*theirs, link}
