import itertools
import json
import os
import shlex

import pytest
import torch
from typer.testing import CliRunner

import warpsmith as ws
from warpsmith.cli import app
from warpsmith.lab.fuzzing import calls, campaign, checks, references, sweep
from warpsmith.lab.fuzzing.arrays import LAYOUTS, Array, arrays_of
from warpsmith.lab.fuzzing.calls import FAMILIES, drawn
from warpsmith.lab.fuzzing.draws import Trial
from warpsmith.lab.fuzzing.report import Report
from warpsmith.runtime import call as calling
from warpsmith.runtime import registry
from warpsmith.runtime.device import KNOWN_GPUS
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.plan_cache import forget_plans


@pytest.fixture(autouse=True)
def _no_planted_plan_stays():
    forget_plans()
    yield
    forget_plans()


def fuzz(*arguments):
    return CliRunner().invoke(app, ["fuzz", *map(str, arguments)])


def run(op, seeds, steps=1):
    """Until the first trial that fails."""
    report = Report()
    for trial in (Trial(op, "small", seed, step) for seed in range(seeds) for step in range(steps)):
        report.add(trial, None, checks.check(trial))
        if report.totals["failed"]:
            break
    return report


def first_failure(report):
    return next(one for one in report.findings if one.status == "failed")


def plant(monkeypatch, op, mistake):
    """`mistake(runner, operands)` stands in for the plans of `op`."""
    choose = calling.choose

    class Planted:
        def __init__(self, choice):
            self.kernel, self.reason, self._choice = choice.kernel, choice.reason, choice

        def plan(self, problem, device):
            plan = self._choice.plan(problem, device)
            runner = plan.load()
            plan.load = lambda: lambda operands: mistake(runner, operands)
            return plan

    def planted(own, problem, device, selector):
        choice = choose(own, problem, device, selector)
        return Planted(choice) if own.name == op else choice

    monkeypatch.setattr(calling, "choose", planted)


def test_every_public_op_is_drawn():
    public = {getattr(ws, name) for name in ws.__all__}
    ops = public & {one for op in registry.op_names() for one in registry.find_spec(op).functions}
    assert {drawn(Trial(op, "large", 0)).call.function for op in FAMILIES} >= ops | {ws.route}


def test_calls_have_every_layout_and_hard_size():
    arrays = [x for seed in range(400) for x in arrays_of(drawn(Trial("attention", "huge", seed)).call).values()]
    assert {x.layout for x in arrays} == set(LAYOUTS)
    assert {x.shifted for x in arrays} == {False, True}
    assert {size for x in arrays for size in x.shape} >= {0, 1, 1024, 2048, 4096}
    assert Array("mask", (2048, 2048), torch.bool) in [Array(x.name, x.shape, x.dtype, x.layout) for x in arrays]


def test_a_repeat_changes_at_most_one_choice():
    kinds = set()
    for seed in range(8):
        steps = [drawn(Trial("rope", "large", seed, step)).draw for step in range(40)]
        for before, after in itertools.pairwise(steps):
            changed = [name for name, one in after.choices.items() if before.choices.get(name, one).value != one.value]
            assert changed in ([], [after.changed])
            kinds |= {before.choices[name].kind for name in changed}
    assert kinds == {"size", "flag", "stride", "alignment", "dtype"}


@pytest.mark.slow
@pytest.mark.parametrize("op", FAMILIES)
def test_the_kernels_pass(op):
    report = run(op, seeds=4)
    assert report.is_clean, "\n".join(report.summary())


def writes_nothing(runner, operands):
    pass


def changes_its_input(runner, operands):
    runner(operands)
    operands[0].data.as_strided((1,), (1,)).view(torch.uint8).bitwise_not_()


def writes_before_its_result(runner, operands):
    runner(operands)
    operands[-1].data.as_strided((1,), (1,), operands[-1].storage_offset() - 1).zero_()


def is_slightly_off(runner, operands):
    runner(operands)
    operands[-1].data.mul_(1.02)


@pytest.mark.parametrize("op", ["sigmoid", "sigmoid_backward"])
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (writes_nothing, "gave nan"),
        (changes_its_input, "changed its input"),
        (writes_before_its_result, "out of bounds"),
        (is_slightly_off, "which should be"),
    ],
)
def test_a_wrong_kernel_is_caught_and_replayed(monkeypatch, op, mistake, words):
    with monkeypatch.context() as patches:
        plant(patches, op, mistake)
        failure = first_failure(run("sigmoid", seeds=10))
        assert failure.op == op
        assert words in failure.reason
        replayed = fuzz(*shlex.split(failure.line)[2:])
        assert replayed.exit_code == 1
        assert failure.reason in replayed.output
    forget_plans()
    assert fuzz(*shlex.split(failure.line)[2:]).exit_code == 0


def test_a_stale_shortcut_is_caught_and_replayed(monkeypatch):
    call_key = calling.call_key
    monkeypatch.setattr(
        calling, "call_key", lambda function, arrays, modes: call_key(function, arrays, ())
    )  # forgets alpha
    failure = first_failure(run("add", seeds=10, steps=12))
    assert "after a change of" in failure.call
    forget_plans()
    assert checks.check(campaign.parse_trial(failure.line.split()[-1]))[0].status == "passed"  # alone, it is right
    forget_plans()
    replayed = fuzz(*shlex.split(failure.line)[2:])
    assert replayed.exit_code == 1
    assert failure.reason in replayed.output


@pytest.mark.parametrize("op", ["gemm", "gemm_quantized", "route", pytest.param("moe", marks=pytest.mark.slow)])
def test_a_composite_gradient_that_is_a_tenth_off_is_caught(monkeypatch, op):
    differentiate = checks.differentiate
    monkeypatch.setattr(checks, "differentiate", lambda *args: {k: 1.1 * x for k, x in differentiate(*args).items()})
    assert first_failure(run(op, seeds=10)).op == f"{op}_backward"


def test_a_refused_call_is_no_check(monkeypatch):
    monkeypatch.setattr(calling, "_refusal", lambda request, kernel: "it is planted")
    report = run("relu", seeds=3)
    assert (report.checks, report.totals["refused"], report.is_clean) == (0, 3, False)


def test_the_fuzzers_own_errors_are_reported_for_their_op(monkeypatch):
    monkeypatch.setitem(FAMILIES, "planted", calls.Family(lambda draw: 1 / 0, 8))
    monkeypatch.setitem(references.BACKWARD, "relu", lambda op, run: 1 / 0)
    for op in ("planted", "relu"):
        report = run(op, seeds=4)
        assert {(one.status, one.op) for one in report.findings} == {("unchecked", op)}
        assert "ZeroDivisionError" in "".join(report.summary())
        assert not report.is_clean


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--op", "gem"], "got 'gem'"),
        (["--replay", "gemm/3"], "OP/SCALE/SEED/STEP"),
        (["--replay", "gemm/huge/3/0"], "add --compile"),
        (["--arch", "90"], "goes with --compile"),
    ],
)
def test_bad_usage(arguments, words):
    result = fuzz(*arguments)
    assert result.exit_code == 2
    assert words in result.output


_CRASHES_AND_HANGS = """
import os, time
from warpsmith.ops.elementwise import api
api.relu_request = lambda *_: os._exit(7)
api.gelu_request = lambda *_: time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.heavy
def test_a_lost_worker_is_reported_and_replaced(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_CRASHES_AND_HANGS)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}")
    ops = ["--op", "relu", "--op", "gelu", "--op", "sigmoid"]
    result = fuzz(*ops, "--jobs", 1, "--checks", 4, "--time-limit", 15, "--json", tmp_path / "run.json")
    record = json.loads((tmp_path / "run.json").read_text())
    assert result.exit_code == 1
    assert [(one["op"], one["reason"]) for one in record["failed"]] == [
        ("relu", "crashed its process (exit status 7)"),
        ("gelu", "did not end within 15 s"),
    ]
    assert all(one["line"] in result.output for one in record["failed"])
    assert record["counts"]["sigmoid"]["portable"]["passed"] > 0
    assert record["environment"]["torch"] == torch.__version__


def test_a_run_with_no_time_still_writes_its_record(tmp_path):
    result = fuzz("--seconds", 0, "--json", tmp_path / "run.json")
    assert result.exit_code == 1  # nothing was checked
    assert json.loads((tmp_path / "run.json").read_text())["totals"]["passed"] == 0


def test_the_sweep_reports_shared_memory_that_does_not_fit(monkeypatch):
    binaries = Plan.binaries

    def greedy(plan):
        plan.launches[:] = [launch._replace(shared_bytes=100 * 1024) for launch in plan.launches]
        return binaries(plan)

    monkeypatch.setattr(Plan, "binaries", greedy)
    trial = Trial("sigmoid", "huge", 0)
    assert {one.status for one in sweep.compile_trial(trial, 90)} == {"passed"}
    result = fuzz("--replay", trial, "--compile", "--arch", 86)
    assert result.exit_code == 1
    assert "bytes of shared memory" in result.output


@pytest.mark.each_triton
@pytest.mark.slow
@pytest.mark.parametrize("op", FAMILIES)
def test_a_slice_of_the_sweep_compiles(op):
    """One call of each op, with the architectures in turn."""
    archs = list(KNOWN_GPUS)
    start = list(FAMILIES).index(op) + archs.index(90)
    for seed in range(len(archs)):
        outcomes = sweep.compile_trial(Trial(op, "huge", seed), archs[(start + seed) % len(archs)])
        if outcomes[0].status != "refused":
            break
    assert {one.status for one in outcomes} == {"passed"}, outcomes
