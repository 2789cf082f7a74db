"""`Report`."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from warpsmith.nn.findings import KINDS
from warpsmith.nn.patches import Patch, switch_all

_WIDTH = 120
_MOST_REASONS = 3  # printed for each kind


class Entry(NamedTuple):
    name: str  # as in `named_modules`
    type: str
    kind: str | None  # what `skip=` calls it; None if we have nothing to put in its place
    reason: str


class Calls(NamedTuple):
    name: str
    type: str
    kind: str | None
    reason: str | None  # why the original code ran; None if ours did
    times: int


class Report:
    """What `accelerate` did. Print it.

    Attributes:
        replaced: For each module that now has our kernels, its `name`, `type`, `kind` and the `reason`.
        left_alone: The same for the others.
        seconds: With `example_inputs`, the time of one step before and after. Otherwise None.
    """

    def __init__(
        self,
        patches: Mapping[Entry, Patch],
        left_alone: Sequence[Entry],
        seconds: tuple[float, float] | None,
        is_on_cpu: bool,
    ) -> None:
        self.replaced, self.left_alone, self.seconds = tuple(patches), tuple(left_alone), seconds
        self._patches, self._is_on_cpu = dict(patches), is_on_cpu

    @property
    def calls(self) -> tuple[Calls, ...]:
        """What the replaced modules have run so far: `name`, `type`, `kind`, `reason` and how many `times`.

        The reason is None for calls that ran our kernels, and otherwise says why the module ran its original code.
        A call that is compiled or captured in a CUDA graph counts once, when it is traced.
        """
        return tuple(
            Calls(entry.name, entry.type, entry.kind, reason, times)
            for entry, patch in self._patches.items()
            for reason, times in patch.tally.counts.items()
        )

    def undo(self) -> None:
        """Gives each module its own code back. Its weights stay as they now are."""
        for entry, patch in self._patches.items():
            if obstacle := patch.obstacle():
                raise RuntimeError(f"nothing was undone, because of {entry.name or 'the model'}: {obstacle}")
        switch_all(self._patches.values(), False)
        self._patches.clear()
        undone = (entry._replace(reason="it was replaced, and that was undone") for entry in self.replaced)
        self.replaced, self.left_alone, self.seconds = (), (*undone, *self.left_alone), None

    def __repr__(self) -> str:
        lines = ["Replaced:" if self.replaced else "Replaced: nothing"]
        for kind, entries in _by_kind(self.replaced).items():
            calls = sum((self._patches[entry].tally.counts for entry in entries), Counter[str | None]())
            ran = f"{calls[None]} of {calls.total()} calls ran ours"
            lines.append(_line(kind, len(entries), ran if calls else entries[-1].reason))
            del calls[None]
            for reason, times in calls.most_common(_MOST_REASONS):
                lines.append(_line("", "", f"{times} ran the original, since {reason}"))
        known = [one for one in self.left_alone if one.kind is not None]
        lines += ["Left alone:"] if self.left_alone else []
        for kind, entries in _by_kind(known).items():
            reasons = Counter(entry.reason for entry in entries).most_common(_MOST_REASONS)
            lines += [_line(kind, count, reason) for reason, count in reasons]
        others = Counter(entry.reason for entry in self.left_alone if entry.kind is None)
        lines += [_line("other", count, reason) for reason, count in others.most_common(_MOST_REASONS)]
        if self.seconds:
            before, after = self.seconds
            lines.append(f"A step took {before * 1e3:.2f} ms, and now takes {after * 1e3:.2f}: {before / after:.2f}x.")
        if self._is_on_cpu:
            lines.append("The model was on the CPU, where the ops are PyTorch's own. It gains only on a GPU.")
        return "\n".join(lines)


def _by_kind(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    found = {kind: [entry for entry in entries if entry.kind == kind] for kind in KINDS}
    return {kind: entries for kind, entries in found.items() if entries}


def _line(kind: str, count: int | str, words: str) -> str:
    start = f"  {kind:10} {count:>5}  "
    return textwrap.fill(words, _WIDTH, initial_indent=start, subsequent_indent=" " * len(start))
