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
from warpsmith.lab import logs, reporting, results, timer
from warpsmith.lab.roofline import impossibility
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
        *("Throughput and speed-up by size", "Ladders", "Roofline", "Tuning", "Best configs", "Results")
    ]
    assert body.count("js-plotly-plot") - body.count(".js-plotly-plot") == body.count('id="chart-') == 6
    assert "<title>Warpsmith report</title>" in body
    assert "<img" not in body
    assert re.search(r"<text [^>]*>=cmd\|&lt;/script&gt;&lt;img src=x [^<]*&lt;b&gt;bold&lt;/b&gt;</text>", body)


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
