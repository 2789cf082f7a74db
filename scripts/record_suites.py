"""Runs benchmark suites on this machine's GPU, into FOLDER/<suite>.json. By default it runs them all.

python scripts/record_suites.py FOLDER [SUITE...]

The problems compile side by side, and each is timed with the machine to itself. A suite's file is written again as
each of its problems ends, so a run that is cut short keeps what it measured.
"""

import signal
import sys
import time
from pathlib import Path

from warpsmith.lab.results import records as results
from warpsmith.lab.timing.benchmark import select_work
from warpsmith.lab.timing.models.cases import SUITES
from warpsmith.lab.timing.models.contest import ModelJob
from warpsmith.lab.timing.side_by_side import run_here, run_side_by_side
from warpsmith.runtime import registry
from warpsmith.runtime.device import default_device


def is_faulty(record: results.Record) -> bool:
    return not record.is_peer and (record.passed is False or bool(record.suspect))


def describe(record: results.Record) -> str:
    if record.ratio and not record.suspect:
        return f"{record.median_us:.1f} us, {record.ratio:.2f} of {record.peer}"
    return record.suspect or record.note or "passed"


def main(folder: str, *chosen: str, run=run_here) -> int:
    device = default_device()
    suites = chosen or [*SUITES, *{name: None for op in registry.op_names() for name in registry.find_spec(op).suites}]
    jobs = select_work(None, (), (), (), suites, None, None, device)
    jobs.sort(key=lambda job: not isinstance(job, ModelJob))  # the models compile for longest
    Path(folder).mkdir(parents=True, exist_ok=True)
    done: dict[int, list[results.Record]] = {}
    start = time.monotonic()
    for index, records in run_side_by_side(jobs, run=run):
        done[index] = records
        suite = jobs[index].suite
        so_far = [record for other in sorted(done) if jobs[other].suite == suite for record in done[other]]
        results.save(Path(folder, f"{suite}.json"), so_far, device)
        for record in records:
            if record.kernel != record.peer or not record.ratio:
                seconds = time.monotonic() - start
                print(f"{seconds:4.0f} s  {suite}  {record.label}  {record.name}: {describe(record)}", flush=True)
    is_lost = any(all(record.passed is None for record in records) for records in done.values())
    return int(is_lost or any(is_faulty(record) for records in done.values() for record in records))


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # which ends the workers, even those that are paused
    try:
        sys.exit(main(*sys.argv[1:]))
    except ValueError as error:
        sys.exit(str(error))
