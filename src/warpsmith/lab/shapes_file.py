"""Reads a list of problems from CSV, as people and spreadsheets save it."""

import csv
import dataclasses
import re
import warnings
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from warpsmith.lab import selection
from warpsmith.runtime import files
from warpsmith.runtime.spec import Spec

_SEPARATORS = ",;\t| "
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]?$|#+$)")  # but not a spreadsheet's error, such as #REF!
_GROUPED = re.compile(
    r"[1-9]\d{0,2}(?P<mark>[,.'\N{RIGHT SINGLE QUOTATION MARK}_\s])\d{3}(?:(?P=mark)\d{3})*(?:(?!(?P=mark))[.,]0+)?"
)


def read_cases(path: Path, spec: Spec[Any], dtypes: Sequence[str]) -> list[Any]:
    """A row that names no dtype stands for each of `dtypes`. Raises ValueError, with the line, at any doubt."""
    lines = files.read_text(path).split("\n")
    example = spec.case(spec.default_shapes[0], spec.default_dtypes[0])
    sizes = [name.lower() for name in selection.size_fields(example)]
    start, separator, header = _find_header(path, lines, sizes)
    known = [field.name.lower() for field in dataclasses.fields(example)]
    if twice := [name for name in known if header.count(name) > 1]:
        raise ValueError(f"{path}:{start + 1}: two columns are named {twice[0]}")
    if unknown := [name for name in header if name and name not in known]:
        warnings.warn(
            f"{path}: ignoring {', '.join(unknown)}; the columns that count are {', '.join(known)}", stacklevel=2
        )

    cases = []
    reader = _reader(lines[start + 1 :], separator)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells) and not _COMMENT.match(cells[0]) and _names(cells) != header:
                row = _by_name(header, cells)
                shape = tuple(_size(name, row[name]) for name in sizes)
                own = selection.dtypes_of(row["dtype"]) if row.get("dtype") else dtypes
                cases += [selection.with_fields(spec.case(shape, dtype), row) for dtype in own]
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}:{start + 1 + reader.line_num}: {error}") from None
    if not cases:
        raise ValueError(f"{path} has no rows below its header")
    return cases


def _reader(lines: Sequence[str], separator: str) -> Any:
    trimmed = (line.strip() if separator == " " else line for line in lines)
    return csv.reader((f"{line}\n" for line in trimmed), delimiter=separator, skipinitialspace=True, strict=False)


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().strip("#'\ufeff").strip().lower() for cell in cells]


def _find_header(path: Path, lines: Sequence[str], sizes: Sequence[str]) -> tuple[int, str, list[str]]:
    """The last line that names every size before any row of numbers: a title may name them too."""
    found = None
    for number, line in enumerate(lines):
        headers = ((mark, _names(next(_reader([line[:10_000]], mark), []))) for mark in _SEPARATORS)
        if named := next(((mark, names) for mark, names in headers if set(sizes) <= set(names)), None):
            found = (number, *named)
        elif found and re.search(r"\d", line):
            break
    if found is None:
        raise ValueError(f"{path} has no line that names the columns {', '.join(sizes)}")
    return found


def _by_name(header: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    if any(cells[len(header) :]):
        raise ValueError(f"it has {len(cells)} cells for {len(header)} columns. Does a number hold the separator?")
    return dict(zip(header, [*cells, *[""] * len(header)], strict=False))


def _size(name: str, text: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", text):
        raise ValueError(f"{name} is {text!r}, which may be {text[:-4]} or {text[:-4]}000: write it with digits alone")
    if grouped := _GROUPED.fullmatch(text):
        text = re.sub(r"[.,]0+$", "", text.replace(grouped["mark"], ""))
    if re.fullmatch(r"\+?\d{1,15}([.,]\d{1,15})?([eE]\+?\d{1,2})?", text):
        value = Decimal(text.replace(",", "."))
        if value == int(value) and 0 < value < selection.LARGEST_SIZE:
            return int(value)
    raise ValueError(f"{name} must be a positive whole number, got {text!r}")
