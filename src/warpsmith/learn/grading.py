"""Grades a learner's file: it is built with the exercise's own test, and run as `warpsmith run --counts` would."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from warpsmith.learn import hints
from warpsmith.learn.catalogue import Exercise
from warpsmith.learn.limits import Limit
from warpsmith.runtime import files
from warpsmith.runtime.binary import CompileError
from warpsmith.runtime.cuda import headers
from warpsmith.runtime.device import EMULATED_GPUS
from warpsmith.runtime.emulator import programs
from warpsmith.runtime.emulator.traffic import Traffic

TIME_LIMIT = 60.0

_RIGHT = "Every result is right."  # what testing.cuh prints last
_FIRST_LINES, _LAST_LINES, _LINE_LENGTH = 30, 20, 1000
_UNSET_VARIABLE, _NO_RETURN = 549, 940  # nvcc's warnings of code that may be right only by luck
_PROGRAM = """#define main learners_main
{work}

#undef main
#line 1 "the test"
#include <warpsmith/testing.cuh>
using namespace warpsmith;
{test}"""


class Grade(NamedTuple):
    passed: bool
    report: str  # what the compiler, the emulator and the program said
    hint: str | None
    measured: dict[Limit, int]  # empty unless the results are right
    counts: list[Traffic]


def grade(exercise: Exercise, path: Path, time_limit: float = TIME_LIMIT) -> Grade:
    try:
        outcome = _run(exercise, path, time_limit)
    except CompileError as error:
        report = _shortened(re.sub(r"\d+ errors? detected in the compilation of .*", "", str(error)))  # of our copy
        return Grade(False, report, hints.for_fault(report), {}, [])

    report = _shortened(f"{outcome.output.rstrip()}\n{outcome.host_fault or ''}")
    is_right = outcome.status == 0 and _RIGHT in report
    if not outcome.launches and (is_right or "Wrong: " in report):
        return Grade(False, report, hints.NO_LAUNCH, {}, [])
    if not is_right:
        hint = hints.NO_END if outcome.status == 0 else exercise.hint_for(report) or hints.for_fault(report)
        return Grade(False, report, hint, {}, outcome.counts)

    measured = {limit: limit.measure(outcome) for limit in exercise.limits}
    missed = [limit for limit, value in measured.items() if not limit.allows(value)]
    hint = None
    if missed:
        hint = f"{hints.for_limit(missed[0], outcome.counts)} {exercise.hint_for(missed[0].words) or ''}".rstrip()
    return Grade(not missed, report, hint, measured, outcome.counts)


def _run(exercise: Exercise, path: Path, time_limit: float) -> programs.Outcome:
    """From a copy in plain UTF-8, whose messages name the learner's own file and lines."""
    work = headers.located(files.read_text(path), path.absolute())
    with tempfile.TemporaryDirectory(prefix="warpsmith-") as folder:
        source = Path(folder, path.name)
        source.write_text(_PROGRAM.format(work=work, test=exercise.test), encoding="utf-8")
        flags = ["-std=c++20", f"--diag-error={_UNSET_VARIABLE},{_NO_RETURN}", f"-I{path.absolute().parent}"]
        return programs.run([source], [], flags, EMULATED_GPUS["sm_90"], counts=True, time_limit=time_limit)


def _shortened(text: str) -> str:
    """A printf in a kernel prints a line for every thread."""
    lines = [
        line if len(line) <= _LINE_LENGTH else f"{line[: _LINE_LENGTH // 2]} ... {line[-_LINE_LENGTH // 2 :]}"
        for line in text.strip().splitlines()
    ]
    left_out = len(lines) - _FIRST_LINES - _LAST_LINES
    if left_out > 1:
        lines[_FIRST_LINES:-_LAST_LINES] = [f"... {left_out:,} more lines ..."]
    return "\n".join(lines)
