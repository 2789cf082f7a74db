"""A learner's folder: their files, which are never overwritten, and a record of their progress."""

import json
import os
from pathlib import Path
from typing import Any

from warpsmith.learn.catalogue import Exercise, exercises
from warpsmith.runtime import files
from warpsmith.runtime.cache import write_atomically

FORMAT = 1
PROGRESS = "warpsmith-progress.json"
DEFAULT = Path("warpsmith-course")


class Folder:
    """Nothing is created until an exercise is begun."""

    def __init__(self, path: Path) -> None:
        if os.path.lexists(path) and not path.is_dir():
            raise ValueError(f"{path} is not a folder. Name another with --folder")
        self.path = path
        self._read()  # so that a damaged record is refused before any work is done

    @staticmethod
    def usual() -> Path:
        """The working folder if the course is in it, so that the command works from inside and from outside."""
        return Path() if Path(PROGRESS).exists() else DEFAULT

    def solved(self) -> set[str]:
        return set(self._read()["solved"])

    def current(self) -> Exercise | None:
        """The first that is unsolved, from the one last begun on and then from the start. None if all are solved."""
        progress = self._read()
        start = next((one.number for one in exercises() if one.name == progress["current"]), 1)
        unsolved = [one for one in exercises() if one.name not in progress["solved"]]
        return min(unsolved, key=lambda one: (one.number < start, one.number), default=None)

    def file(self, exercise: Exercise) -> Path:
        """An earlier release may have written it under another number."""
        path = self.path / exercise.file_name
        return path if os.path.lexists(path) else min(self.path.glob(f"[0-9][0-9]_{exercise.name}.cu"), default=path)

    def begin(self, exercise: Exercise) -> bool:
        """Makes it the current exercise. Returns whether its starter was written, which it is only if it is missing."""
        self.path.mkdir(parents=True, exist_ok=True)
        progress = self._read()
        if progress["current"] != exercise.name:
            self._write(progress | {"current": exercise.name})
        path = self.file(exercise)
        try:
            file = path.open("x", encoding="utf-8")
        except FileExistsError:
            return False
        try:
            with file:
                file.write(exercise.starter)
        except BaseException:  # half a starter would be taken for the learner's work
            path.unlink()
            raise
        self.mark(exercise, is_solved=False)
        return True

    def mark(self, exercise: Exercise, is_solved: bool) -> None:
        progress = self._read()
        if is_solved != (exercise.name in progress["solved"]):
            others = [name for name in progress["solved"] if name != exercise.name]
            self._write(progress | {"solved": [*others, exercise.name] if is_solved else others})

    def _read(self) -> dict[str, Any]:
        """With any fields and exercises that only another release knows."""
        path = self.path / PROGRESS
        if not os.path.lexists(path):
            return {"format": FORMAT, "current": None, "solved": []}
        advice = "Repair it, or remove it to have your files checked again from the first"
        try:
            progress = files.read_json(path, files.SOURCE_LIMIT)
        except ValueError as error:
            raise ValueError(f"{error}. {advice}") from None
        if not isinstance(progress, dict) or "format" not in progress:
            raise ValueError(f"{path} is not a record of progress. {advice}")
        if progress["format"] != FORMAT:
            raise ValueError(f"{path} has format {progress['format']!r}, and this release reads only {FORMAT}")
        solved = progress.get("solved")
        if not isinstance(solved, list) or not all(isinstance(name, str) for name in solved):
            raise ValueError(f'{path} has no list of names under "solved". {advice}')
        return {"format": FORMAT, "current": None} | progress

    def _write(self, progress: dict[str, Any]) -> None:
        write_atomically(self.path / PROGRESS, json.dumps(progress, indent=1).encode() + b"\n")
