"""Checks where a command is to write before it does the work, so that neither the work nor another file is lost."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from warpsmith.lab import selection
from warpsmith.runtime import calibration, files, tuning

_SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".cpp", ".yml", ".h", ".hpp")
_RESULTS, _STORE, _SOURCE, _TABLE = "a results file", "a tuning store", "source code", "a table that we did not write"


def named(op: str | None, kernels: selection.Names) -> list[Path]:
    """The files among a command's op and kernels."""
    names = [op or "", *(files.split_selector(kernel)[0] for kernel in selection.listed(kernels))]
    return [Path(files.split_call(name)[0]) for name in names if files.is_file(name)]


def check(
    *,
    records: Path | None = None,
    json: Path | None = None,
    csv: Path | None = None,
    html: Path | None = None,
    reads: Sequence[Path | None] = (),
) -> None:
    """Raises ValueError unless each output can be written. `records` is a results file, and `json` any other JSON.

    No output may replace a file that the command reads, another output, or a different kind of file that the lab
    reads. That is what `report --html *.json` would do, by a slip.
    """
    taken = [path for path in (*reads, tuning.path(), calibration.path()) if path]
    for path, own_kind in ((records, _RESULTS), (json, None), (csv, None), (html, None)):
        if path is None:
            continue
        if any(_is_same(path, other) for other in taken):
            raise ValueError(f"cannot write {path}: this command already reads or writes it")
        taken.append(path)
        target = Path(os.path.realpath(path))
        if os.path.lexists(target) and not target.is_file():
            raise ValueError(f"cannot write {path}: it is not a regular file")
        if not target.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {target.parent}")
        if not os.access(target.parent, os.W_OK):
            raise ValueError(f"cannot write {path}: the folder is read-only")
        if target.exists() and not os.access(target, os.W_OK):
            raise ValueError(f"cannot write {path}: it is read-only")
        if (kind := _kind(target)) not in (None, own_kind):
            raise ValueError(f"cannot write {path}: it is {kind}, and would be lost. Name another file, or remove it")
        if path is html and target.is_file() and target.suffix.lower() == ".json":
            raise ValueError(f"cannot write {path}: it is JSON, and a page would replace it. Name another file")


def _is_same(one: Path, other: Path) -> bool:
    inode = files.version(one)[:2]
    return inode == files.version(other)[:2] if inode else os.path.realpath(one) == os.path.realpath(other)


def _kind(path: Path) -> str | None:
    """Which of the lab's inputs the file is, if any. A damaged one still counts."""
    if not path.exists() or not os.access(path, os.R_OK):
        return None
    if path.suffix in _SOURCE_SUFFIXES:
        return _SOURCE
    if path.stat().st_size > files.DATA_LIMIT:  # larger than anything that the lab reads
        return None
    text = files.read_text(path, files.DATA_LIMIT).lstrip()
    if text.startswith("{") and re.search(r'"format"\s*:', text) and re.search(r'"records"\s*:', text):
        return _RESULTS if re.search(r'"environment"\s*:', text) else _STORE
    is_table = path.suffix.lower() in (".csv", ".tsv") and re.search(r"\n.*\d", text)
    return _TABLE if is_table and not text.startswith(("suite,op,label,", "{", "[", "<")) else None
