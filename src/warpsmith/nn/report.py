"""`Report`."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from warpsmith.nn.patches import Patch, switch_all

_WIDTH = 120


class Entry(NamedTuple):
    name: str  # as in `named_modules`
    type: str
    kind: str | None  # what `skip=` calls it; None if we have nothing to put in its place
    reason: str


class Report:
    """What `accelerate` did. Print it.

    Attributes:
        replaced: For each module that now runs our kernels, its `name`, `type`, `kind` and the `reason`.
        left_alone: The same for the others.
        seconds: With `example_inputs`, the time of one step before and after. Otherwise None.
    """

    def __init__(
        self,
        replaced: Sequence[Entry],
        left_alone: Sequence[Entry],
        patches: Mapping[str, Patch],
        seconds: tuple[float, float] | None,
        is_on_cpu: bool,
    ) -> None:
        self.replaced, self.left_alone, self.seconds = tuple(replaced), tuple(left_alone), seconds
        self._patches, self._is_on_cpu = dict(patches), is_on_cpu

    def undo(self) -> None:
        """Gives each module its own code back. Its weights stay as they now are."""
        for name, patch in self._patches.items():
            if obstacle := patch.obstacle():
                raise RuntimeError(f"nothing was undone, because of {name or 'the model'}: {obstacle}")
        switch_all(self._patches.values(), False)
        self._patches.clear()
        undone = (entry._replace(reason="it was replaced, and that was undone") for entry in self.replaced)
        self.replaced, self.left_alone, self.seconds = (), (*undone, *self.left_alone), None

    def __repr__(self) -> str:
        lines = [*_section("Replaced", self.replaced), *_section("Left alone", self.left_alone)]
        if self.seconds:
            before, after = self.seconds
            lines.append(f"A step took {before * 1e3:.2f} ms, and now takes {after * 1e3:.2f}: {before / after:.2f}x.")
        if self._is_on_cpu:
            lines.append("The model was on the CPU, where the ops are PyTorch's own. It gains only on a GPU.")
        return "\n".join(lines)


def _section(title: str, entries: Sequence[Entry]) -> list[str]:
    counts = Counter((entry.kind or "", entry.type, entry.reason) for entry in entries)
    lines, width = [f"{title}:" if entries else f"{title}: nothing"], max((len(one[1]) for one in counts), default=0)
    for (kind, name, reason), count in counts.items():
        start = f"{count:6} {name:{width}}  {kind:10}  "
        lines.append(textwrap.fill(reason, _WIDTH, initial_indent=start, subsequent_indent=" " * len(start)))
    return lines
