"""What the backend has replaced, and what it has left to Inductor."""

import collections
import re
from collections.abc import Iterable
from typing import NamedTuple

from torch.fx import Node


class Decision(NamedTuple):
    kind: str  # as `warpsmith.skip` calls it
    what: str  # the pattern and its sizes
    where: str  # the file and the line that end it
    reason: str | None  # why it was left to Inductor, or None if it was replaced


class Report:
    """The patterns that the backend has met. Print it.

    Attributes:
        replaced: How many times each went to our kernels. A key has the `kind`, `what` it was and `where`.
        left_alone: The same for those that Inductor compiled, whose keys also have the `reason`.
    """

    def __init__(self, counts: collections.Counter[Decision]) -> None:
        self.replaced = {one: count for one, count in counts.items() if one.reason is None}
        self.left_alone = {one: count for one, count in counts.items() if one.reason is not None}

    def __repr__(self) -> str:
        lines = []
        for title, counts in (("Replaced", self.replaced), ("Left to Inductor", self.left_alone)):
            lines.append(f"{title}:" if counts else f"{title}: nothing")
            for one, count in counts.items():
                lines.append(f"{count:6} {one.kind:10} {one.what}, at {one.where}")
                if one.reason:
                    lines.append(f"{'':17} since {one.reason}")
        return "\n".join(lines)


_counts: collections.Counter[Decision] = collections.Counter()


def report() -> Report:
    """Of every graph that the backend has compiled in this process, since the last `torch.compiler.reset()`."""
    return Report(_counts)


def keep(decisions: Iterable[Decision]) -> None:
    _counts.update(decisions)


def forget() -> None:
    _counts.clear()


def place_of(node: Node) -> str:
    """The innermost line of the program that made a node of Dynamo's, outside PyTorch's own modules."""
    frames = re.findall(r'File "([^"]*)", line (\d+)', node.stack_trace or "")
    places = [f"{file.rpartition('/')[2]}:{line}" for file, line in frames if "/torch/nn/" not in file]
    return places[-1] if places else node.name
