"""`calibrate`, and a GPU that poses as another."""

import dataclasses

import pytest
import torch
from support import GEMM, Target, command

import warpsmith as ws
from warpsmith.lab import calibrating
from warpsmith.lab.results import records as results
from warpsmith.lab.timing import contest, roofline
from warpsmith.lab.timing.jobs import suite_jobs
from warpsmith.runtime import calibration, device, registry
from warpsmith.runtime.device import H100, KNOWN_GPUS, NOWHERE, device_at, posing
from warpsmith.runtime.spec import Cost

T4 = KNOWN_GPUS[75]


@pytest.fixture
def real_gpu(monkeypatch):
    """Makes GPU 0 one of the known ones."""
    device._posed.cache_clear()
    yield lambda gpu: monkeypatch.setattr(device, "_gpu_at", lambda index: dataclasses.replace(gpu, clock=2e9))
    device._posed.cache_clear()


def test_a_posing_gpu_has_the_targets_limits_and_a_name_of_its_own(real_gpu):
    real_gpu(H100)
    before = device_at(0)
    with posing("sm_75"):
        posed = device_at(0)
        assert (posed.name, posed.arch, posed.sms, posed.shared_bytes) == ("H100 posing as sm_75", 75, 40, 65536)
        assert (posed.real.arch, posed.l2_bytes) == (90, H100.l2_bytes)  # the timer must empty the real L2
        with posing("sm_75", with_all_sms=True):
            assert device_at(0).sms == 132
            assert roofline.impossibility(Cost(400 * 10**12, 0), 1.0, "fp16", device_at(0)) is None
    assert device_at(0) is before


@pytest.mark.parametrize(
    ("arch", "target", "words"),
    [(75, "sm_80", "a later architecture"), (89, "sm_80", "more shared memory"), (90, "80", "must be one of sm_75")],
)
def test_what_it_cannot_pose_as(real_gpu, arch, target, words):
    real_gpu(KNOWN_GPUS[arch])
    with posing(target), pytest.raises(ValueError, match=words):
        device_at(0)


@pytest.mark.gpu
def test_a_call_follows_the_pose_and_returns_from_it():
    a, b = Target("cuda").factors(512, 512, 512, dtype=torch.float16)
    own = ws.explain(ws.gemm, a, b).kernel
    with posing("sm_75"):
        assert ws.explain(ws.gemm, a, b).kernel == "mma"
        Target("cuda").check(a, b)
    assert ws.explain(ws.gemm, a, b).kernel == own


def test_a_posed_suites_records_name_their_target():
    records = [job.record(None) for job in suite_jobs(GEMM, "posed-gemm")]
    assert [one.problem["target"] for one in records] == ["sm_80"] * 3 + ["sm_89"] * 3


@pytest.mark.parametrize("arch", [75, 89])
def test_calibration_takes_every_op_at_a_size_that_a_small_gpu_can_check(arch):
    jobs = calibrating.jobs_for(KNOWN_GPUS[arch])
    left_out = {op for op in registry.op_names() if registry.library_names(op)} - {job.spec.name for job in jobs}
    assert left_out == ({"gemm_sparse"} if arch == 75 else set())
    for job in jobs:
        assert job.spec.cost(job.spec.make(job.cases[0], NOWHERE)).bytes <= 2**27
        assert registry.is_peer(job.spec.name, job.peer)
        assert (job.cases[0].dtype == "bf16") <= (arch >= 80)


@pytest.mark.slow
def test_pytorch_can_run_each_job_that_it_is_the_peer_of():
    """No suite times most of these beside it, and none does in float16."""
    for job in calibrating.jobs_for(T4):
        if job.peer == "torch":
            call = job.spec.make(job.spec.shrink(job.cases[0]), device.CPU.place)
            assert contest.checked(job, call, job.peer).passed is not None, job.spec.name


@pytest.fixture
def calibrated(monkeypatch, tmp_path):
    """Runs the command on a T4, where each op passes in the peer's time unless `facts` has other fields for it."""

    def run(**facts):
        def measured(jobs, workers):
            for index, job in enumerate(jobs):
                fields = {"passed": True, "median_us": 10.0, "peer_us": 10.0} | facts.get(job.spec.name, {})
                yield index, [dataclasses.replace(job.record(None), **fields)]

        monkeypatch.setattr(calibrating, "run_side_by_side", measured)
        return command("calibrate", "--json", tmp_path / "t4.json")

    monkeypatch.setattr(calibrating, "_workers", lambda gpu: 1)
    monkeypatch.setattr(results, "_gpu_state", lambda gpu: {})
    monkeypatch.setattr("warpsmith.cli.calibrate.default_device", lambda: T4)
    return run


def test_the_command_stores_what_won_and_writes_the_results(calibrated, tmp_path):
    calibration.keep(H100, {"gemm": 1.0})
    assert calibrated(gemm={"median_us": 8.0}, attention={"median_us": 20.0}, topk={"median_us": 1e6}).exit_code == 0
    assert [calibration.speedup(T4, op) for op in ("gemm", "attention", "rope")] == [1.25, 0.5, 1.0]
    assert (calibration.distrust(T4), calibration.read()["H100"]) == (None, {"gemm": 1.0})
    environment, records = results.load(tmp_path / "t4.json")
    assert (environment["gpu"], len(records)) == ("T4", len(calibrating.jobs_for(T4)))


@pytest.mark.parametrize(
    ("fields", "stored"),
    [
        ({"passed": False, "median_us": None}, 0.0),
        ({"passed": None, "median_us": None, "note": "crashed its process"}, None),
        ({"suspect": "900 TFLOPS is beyond this GPU's peak of 65"}, None),
    ],
    ids=["wrong", "crashed", "impossible"],
)
def test_an_op_that_did_not_pass_fails_the_command_and_is_no_default(calibrated, fields, stored):
    result = calibrated(moe=fields)
    assert (result.exit_code, calibration.speedup(T4, "moe")) == (1, stored)
    assert "could not be checked: moe." in result.output
    assert calibration.unproven(T4, "moe")


@pytest.mark.parametrize("text", ["{", "[]", '{"format": 2, "gpus": {}}', '{"format": 1, "gpus": {"T4": 3}}'])
def test_a_damaged_calibration_is_neither_used_nor_overwritten(text):
    calibration.path().write_text(text)
    with pytest.warns(RuntimeWarning, match="uses no calibration"):
        assert "run `warpsmith calibrate`" in calibration.unproven(T4, "gemm")
    with pytest.raises(ValueError, match=r"calibration\.json"):
        calibration.keep(T4, {})
    assert calibration.path().read_text() == text


def test_calibration_needs_a_gpu():
    with pytest.raises(ValueError, match="there is no GPU"):
        next(calibrating.calibrate(device.CPU))
