"""The exercises, read from their files in `exercises/`.

A file is a whole CUDA program that holds both the starter and the solution, between `#if SOLUTION`, `#else` and
`#endif`. Its opening comment has a title, the idea, and then fields: a Task, any Limits, a page to Read, and a Hint.
A field `If: "words" hint` gives a hint of its own for a fault whose report has those words, or a missed limit that has.
Its `main` comes last, and is the test.
"""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from warpsmith.learn.limits import Limit

_FOLDER = Path(__file__).with_name("exercises")
_CHOICE = re.compile(
    r"^#if SOLUTION\n(?P<solution>.*?)(?:^#else\n(?P<starter>.*?))?^#endif\n", re.MULTILINE | re.DOTALL
)
_FIELD = re.compile(r"^// (?P<name>Task|Limit|Read|If|Hint): +(?P<words>.*\n(?://  .*\n)*)", re.MULTILINE)
_MAIN = "int main() {\n"
_ABOUT_THE_TEST = "// The test. `warpsmith learn` runs its own copy, so changes here count only for `warpsmith run`.\n"


class Exercise(NamedTuple):
    number: int
    name: str  # progress is kept by this, so a later release may number the exercises anew
    text: str

    @property
    def file_name(self) -> str:
        return f"{self.number:02}_{self.name}.cu"

    @property
    def title(self) -> str:
        return self.text.partition("\n")[0].removeprefix("// ")

    @property
    def starter(self) -> str:
        return self._version("starter")

    @property
    def solution(self) -> str:
        return self._version("solution")

    @property
    def test(self) -> str:
        return self.text[self.text.index(_MAIN) :]

    @property
    def introduction(self) -> str:
        """The starter's opening comment after its title, as plain text."""
        comment = self.starter[: self.starter.index("\n#include")]
        return "\n".join(line[3:] for line in comment.splitlines()[2:])

    @property
    def limits(self) -> list[Limit]:
        return [Limit.parse(words) for words in self._values("Limit")]

    @property
    def page(self) -> str:
        return self._values("Read")[0]

    @property
    def hint(self) -> str:
        return self._values("Hint")[0]

    def hint_for(self, report: str) -> str | None:
        cases = (case[1:].split('" ', 1) for case in self._values("If"))
        return next((hint for words, hint in cases if words in report), None)

    def _values(self, name: str) -> list[str]:
        found = [field["words"] for field in _FIELD.finditer(self.text) if field["name"] == name]
        return [re.sub(r"\n// +", " ", words).strip() for words in found]

    def _version(self, which: str) -> str:
        text = _CHOICE.sub(lambda choice: choice[which] or "", self.text)
        text = _FIELD.sub(lambda field: "" if field["name"] in ("If", "Hint") else field[0], text)
        return text.replace(_MAIN, _ABOUT_THE_TEST + _MAIN)


@functools.cache
def exercises() -> tuple[Exercise, ...]:
    paths = sorted(_FOLDER.glob("*.cu"))
    return tuple(Exercise(int(path.name[:2]), path.stem[3:], path.read_text(encoding="utf-8")) for path in paths)


def find(wanted: str) -> Exercise:
    """By its number, its name, or the name of its file."""
    name = re.sub(r"^\d\d_", "", wanted.removesuffix(".cu"))
    for exercise in exercises():
        if name == exercise.name or wanted.lstrip("0") == str(exercise.number):
            return exercise
    raise ValueError(
        f"there is no exercise {wanted!r}. Give a number from 1 to {len(exercises())}, "
        "or a name from `warpsmith learn --list`"
    )
