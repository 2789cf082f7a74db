"""Holds one results file against another: the test for a regression in speed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from warpsmith.lab import results, selection
from warpsmith.lab.results import Record

TOLERANCE = 0.03  # two runs on one GPU differ by about this, however quiet each is
REGRESSIONS = ("slower", "fails", "refuses")


class Change(NamedTuple):
    problem: str
    kernel: str
    old_us: float | None
    new_us: float | None
    threshold: float  # the share by which the times must differ to count
    verdict: str  # "slower", "faster", "unchanged", "fails", "refuses", "missing" or "new"


@dataclass(frozen=True)
class Comparison:
    """What changed between two results files.

    Attributes:
        changes: One for each of our kernels on each problem. Peers are left out.
        differences: What differs between the two machines or their software, in words.
    """

    changes: list[Change]
    differences: list[str]

    @property
    def regressed(self) -> bool:
        return any(change.verdict in REGRESSIONS for change in self.changes)


def compare(old: selection.Name, new: selection.Name, *, tolerance: float = TOLERANCE) -> Comparison:
    """A kernel has slowed if its time rose by more than `tolerance`, and by more than twice both runs' noise."""
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"the tolerance is a share of the time, such as 0.05; got {tolerance}")
    (was, before), (now, after) = (results.load(Path(path)) for path in (old, new))
    for path, records in ((old, before), (new, after)):
        if any(one.code for one in records) and not any(one.median_us for one in records):
            raise ValueError(
                f"{path} is of a run with no GPU, so it holds no times: compare the counts that bench shows"
            )
    changes = [_change(one, other, tolerance) for one, other in _pairs(before, after)]
    if not any(change.verdict not in ("missing", "new") for change in changes):
        raise ValueError(f"{old} and {new} have no kernel that both timed on the same problem, in the same way")
    names = ("gpu", "driver", "cuda", "torch", "triton")
    differences = [
        f"{name}: {was.get(name)} then, {now.get(name)} now" for name in names if was.get(name) != now.get(name)
    ]
    return Comparison(changes, differences)


def _by_problem(records: Sequence[Record]) -> dict[tuple[object, ...], dict[str, Record]]:
    found: dict[tuple[object, ...], dict[str, Record]] = {}
    for one in records:
        if (one.median_us or not one.passed) and not one.is_peer and one.tuning in (None, "winner"):
            on_host = one.suite if one.median_us and one.gbps is None else None
            found.setdefault((one.op, one.label, one.warm_cache, on_host), {})[one.name] = one
    return found


def _pairs(old: Sequence[Record], new: Sequence[Record]) -> Iterator[tuple[Record | None, Record | None]]:
    before, after = _by_problem(old), _by_problem(new)
    for problem in before | after:
        ones, others = before.get(problem, {}), after.get(problem, {})
        gone, come = ([*these.keys() - those.keys()] for these, those in ((ones, others), (others, ones)))
        if len(gone) == len(come) == 1:  # a renamed file, or another choice by an ordinary call
            yield ones.pop(gone[0]), others.pop(come[0])
        yield from ((ones.get(name), others.get(name)) for name in ones | others)


def _change(old: Record | None, new: Record | None, tolerance: float) -> Change:
    both = [one for one in (old, new) if one]
    threshold = max(tolerance, 2 * sum(one.noise or 0 for one in both))
    before, after = (one.median_us if one else None for one in (old, new))
    if new and new.passed is False:
        verdict = "fails"
    elif before and new and new.passed is None:
        verdict = "refuses"
    elif not (before and after):
        verdict = "new" if after else "missing"
    else:
        verdict = (
            "slower"
            if after > before * (1 + threshold)
            else "faster"
            if before > after * (1 + threshold)
            else "unchanged"
        )
    kernel = " -> ".join(dict.fromkeys(one.name for one in both))
    return Change(f"{both[0].op} {both[0].label}", kernel, before, after, threshold, verdict)
