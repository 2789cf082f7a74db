"""Jobs in worker processes, and how they share a GPU."""

import contextlib
import os
import re
import sys
import threading
import time
from pathlib import Path

import pytest

from warpsmith.lab import worker
from warpsmith.lab.timing import turns
from warpsmith.lab.timing.models.cases import ModelCase
from warpsmith.lab.timing.models.contest import ModelJob
from warpsmith.lab.timing.side_by_side import run_side_by_side


class Process:
    is_paused = False

    def start(self):
        pass

    def pause(self, pauses):
        self.is_paused = pauses


def asking(rota, asker, part):
    """A thread that has its share, or is in the queue for it."""
    thread = threading.Thread(target=rota.answer, args=(asker, ("hold", part)), daemon=True)
    thread.start()
    while thread.is_alive() and asker not in rota._waiting:
        thread.join(0.001)
    return thread


def test_shares_are_given_in_order_and_never_add_up_to_more_than_the_gpu():
    a, b, c, d = processes = [Process() for _ in range(4)]
    rota = turns.Rota(processes)
    rota.answer(a, ("hold", 1 / 2))
    rota.answer(b, ("hold", 1 / 4))
    whole, quarter = asking(rota, c, 1), asking(rota, d, 1 / 4)
    rota.answer(a, ("hold", 0))
    assert rota._held == {b: 1 / 4}
    rota.leave(b)
    whole.join()
    assert rota._held == {c: 1}
    rota.leave(c)
    quarter.join()
    assert rota._held == {d: 1 / 4}


def test_jobs_that_compile_in_mid_step_hold_up_no_timing_and_are_few():
    *seated, late, timed = processes = [Process() for _ in range(turns._SEATS + 2)]
    rota = turns.Rota(processes)
    for one in seated:
        rota.answer(one, ("sit", True))
    waiting = threading.Thread(target=rota.answer, args=(late, ("sit", True)), daemon=True)
    waiting.start()
    asking(rota, timed, 1).join(10)
    assert rota._held == {timed: 1}
    rota.answer(timed, ("pause", True))
    assert all(one.is_paused for one in seated)
    assert rota._seated == set(seated)
    rota.leave(seated[0])
    waiting.join()
    assert rota._seated == {*seated[1:], late}


def test_the_others_stand_still_while_one_is_timed_and_go_on_if_it_is_lost():
    timed, other = processes = [Process(), Process()]
    rota = turns.Rota(processes)
    rota.answer(timed, ("hold", 1))
    rota.answer(timed, ("pause", True))
    assert (timed.is_paused, other.is_paused) == (False, True)
    rota.leave(timed)
    assert not other.is_paused
    assert not rota._held


def test_a_job_with_no_room_waits_for_another_to_end_unless_all_would_wait():
    first, second = processes = [Process(), Process()]
    rota = turns.Rota(processes)
    for one in processes:
        rota.start(one)
    answers = []
    thread = threading.Thread(target=lambda: answers.append(rota.answer(first, ("outlast", None))), daemon=True)
    thread.start()
    while first not in rota._crowded:
        thread.join(0.001)
    assert rota.answer(second, ("outlast", None)) is False
    rota.leave(second)
    thread.join()
    assert answers == [True]


@pytest.mark.parametrize(
    ("rooms", "tried", "fits"),
    [([10, 11, 12, 20, 40], [10, 20, 40], True), ([10, 11, 30, 31], [10, 30, 31], False), ([10, 10], [10], False)],
)
def test_work_that_runs_out_of_memory_goes_again_when_there_is_clearly_more(rooms, tried, fits, monkeypatch):
    """Each room is what is free after one more job has ended. The last is free once no other would."""
    held, tries, left = [], [], list(rooms)

    def answer(question):
        if question[0] == "hold":
            return held.append(question[1])
        left.pop(0)
        return len(left) > 1

    def work():
        tries.append((held[-1], left[0]))
        if left[0] < 40:
            raise RuntimeError("CUDA out of memory")
        return "done"

    monkeypatch.setattr(worker, "has_listener", lambda: True)
    monkeypatch.setattr(worker, "ask_parent", answer)
    monkeypatch.setattr(turns, "_room", lambda: left[0])
    with contextlib.nullcontext() if fits else pytest.raises(ValueError, match=worker.OUT_OF_MEMORY):
        assert turns.with_room(work, turns.share(1 / 4)) == "done"
    assert tries == [(1 / 4, 10)] + [(1, room) for room in tried]
    assert held[-1] == 0


@pytest.mark.parametrize(("part", "holds"), [(1 / 4, [1 / 4, 1, True, False, 1 / 4, 0]), (1, [1, True, False, 0])])
def test_a_job_has_the_whole_gpu_while_it_is_timed_and_then_the_share_that_it_had(part, holds, monkeypatch):
    asked = []
    monkeypatch.setattr(worker, "ask_parent", lambda question: asked.append(question[1]))
    with turns.share(part), turns.alone():
        pass
    assert asked == holds


def act(job):
    """What a worker does in place of a benchmark. The job's suite says what."""
    what, _, folder = job.suite.partition(":")
    with turns.share(1 / 4), turns.alone():
        if what == "crash":
            os._exit(3)
        if what == "crowded" and not Path(folder, "tried").exists():
            Path(folder, "tried").touch()
            raise ValueError(worker.OUT_OF_MEMORY)
    record = job.record(job.ours, "compiled")
    record.passed = not os.listdir(os.environ["WARPSMITH_CACHE_DIR"])  # noqa: PTH208
    return [record]


@pytest.mark.slow
def test_a_crash_loses_one_record_and_a_job_that_had_no_room_goes_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    suites = ["crash", f"crowded:{tmp_path}", "sound"]
    jobs = [ModelJob(suite, ModelCase("train", 1, 1), "accelerate", ("compiled",)) for suite in suites]
    done = dict(run_side_by_side(jobs, workers=3, run=act))
    assert [done[index][0].passed for index in range(3)] == [None, True, True]
    assert "exit status 3" in done[0][0].note
    assert list(done)[-1] == 1


def take_a_turn(job):
    """Says whether a file that it made in its turn was the only one, and whether the other worker stood still."""
    folder = Path(job.suite)
    (folder / f"{os.getpid()}.pid").touch()
    while len(pids := {one.stem for one in folder.glob("*.pid")}) < 2:
        time.sleep(0.01)
    (other,) = pids - {str(os.getpid())}
    status = Path(f"/proc/{other}/status")
    record = job.record(job.ours, "compiled")
    with turns.share(1 / 4), turns.alone():
        (folder / "turn").touch(exist_ok=False)
        time.sleep(0.5)
        record.passed = not status.exists() or not re.search(r"State:\s+[RS]", status.read_text())
        (folder / "turn").unlink()
    return [record]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_real_workers_take_turns_and_stand_still(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    jobs = [ModelJob(str(tmp_path), ModelCase("train", 1, 1), "backend", ("compiled",))] * 2
    assert [records[0].passed for _, records in run_side_by_side(jobs, workers=2, run=take_a_turn)] == [True, True]
