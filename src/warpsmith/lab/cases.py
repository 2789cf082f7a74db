"""The cases that `--shape` and `--sizes` ask for, and those in `--shapes`: CSV, as people and spreadsheets save it."""

import contextlib
import csv
import dataclasses
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from warpsmith.lab import selection
from warpsmith.runtime import files
from warpsmith.runtime.spec import Spec

_SEPARATORS = ",;\t| "
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]?$|#+$)")  # but not a spreadsheet's error, such as #REF!
_END = "\ud800"  # follows the last line. No decoded text holds it, so only an open quote takes it in
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_NUMBER = re.compile(r"\d[\d.]*")
_PROSE_COLUMNS = ("", "note", "notes", "comment", "comments", "remark", "remarks", "description", "name", "label")
_GROUPED = re.compile(
    r"[1-9]\d{0,2}(?P<mark>[,.'\N{RIGHT SINGLE QUOTATION MARK}_\s])\d{3}(?:(?P=mark)\d{3})*(?:(?!(?P=mark))[.,]0+)?"
)


class _Row(NamedTuple):
    line: int  # its first, counted from 1
    cells: list[str]


class _Table(NamedTuple):
    path: Path
    separator: str
    header: list[str]
    sizes: list[str]  # the columns that must be there

    @contextlib.contextmanager
    def at(self, line: int) -> Iterator[None]:
        try:
            yield
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{self.path}:{line}: {error}") from None

    def holds_sizes(self, cells: Sequence[str]) -> bool:
        row = dict(zip(self.header, cells, strict=False))
        return all(_NUMBER.fullmatch(row.get(name, "").strip()) for name in self.sizes)


def cases_of(
    spec: Spec[Any],
    dtypes: Sequence[str],
    shapes: selection.Shapes,
    sizes: str | None = None,
    shapes_file: selection.Name | None = None,
) -> list[Any]:
    """Each shape in each dtype. A row of the file may name its own."""
    chosen = selection.shapes_of(shapes) + [(size,) for size in (selection.sweep(sizes) if sizes is not None else ())]
    chosen = chosen or [*spec.default_shapes] * (shapes_file is None)
    cases = [spec.case(shape, dtype) for dtype in dtypes for shape in chosen]
    return list(dict.fromkeys(cases + (read_cases(Path(shapes_file), spec, dtypes) if shapes_file else [])))


def read_cases(path: Path, spec: Spec[Any], dtypes: Sequence[str]) -> list[Any]:
    """A row that names no dtype stands for each of `dtypes`. Raises ValueError, with the line, at any doubt."""
    lines = files.read_text(path).split("\n")
    example = spec.case(spec.default_shapes[0], spec.default_dtypes[0])
    sizes = [name.lower() for name in selection.size_fields(example)]
    start, separator, header = _find_header(path, lines, sizes)
    table = _Table(path, separator, header, sizes)
    known = [field.name.lower() for field in dataclasses.fields(example)]
    if twice := [name for name in known if header.count(name) > 1]:
        raise ValueError(f"{path}:{start + 1}: two columns are named {twice[0]}")
    for number, title in enumerate(lines[:start], 1):
        if table.holds_sizes(_cells(title, separator)):
            raise ValueError(f"{path}:{number}: this row of sizes is above the header, which is on line {start + 1}")
    if unknown := [name for name in header if name and name not in known]:
        warnings.warn(
            f"{path}: ignoring {', '.join(unknown)}; the columns that count are {', '.join(known)}", stacklevel=2
        )

    cases = []
    shapes: list[tuple[int, ...]] = []
    rows = list(_rows(table, lines, start + 1))
    prose = _prose_columns(header, known, rows)
    for line, cells in rows:
        with table.at(line):
            row = _by_name(header, cells)
            _check_unsplit(table, cells, prose)
            shape = tuple(_size(name, row[name]) for name in sizes)
            if any(map(_TOTAL.fullmatch, cells)) and shape == tuple(map(sum, zip(*shapes, strict=True))):
                continue  # a spreadsheet's row of sums
            shapes.append(shape)
            own = selection.dtypes_of(row["dtype"]) if row.get("dtype") else dtypes
            cases += [selection.with_fields(spec.case(shape, dtype), row) for dtype in own]
    if not cases:
        raise ValueError(f"{path} has no rows below its header")
    return cases


def _rows(table: _Table, lines: Sequence[str], first: int) -> Iterator[_Row]:
    """Without blank rows, comments and repeats of the header."""
    reader = _reader([*lines[first:], "", _END], table.separator)
    while (start := first + reader.line_num) < len(lines):
        with table.at(start + 1):
            cells = next(reader)
            for cell in cells:
                _check_closed(table, cell)
            cells = [cell.strip() for cell in cells]
            if any(cells) and _names(cells) != table.header and not _is_comment(table, cells):
                yield _Row(start + 1, cells)


def _check_closed(table: _Table, cell: str) -> None:
    """A quoted cell may span lines, and so a stray quote swallows the rows that follow it."""
    swallowed = [_cells(line, table.separator) for line in cell.split("\n")[1:]]
    counts = [sum(bool(_NUMBER.fullmatch(one.strip())) for one in cells) for cells in swallowed]
    if _END in cell or any(count >= len(table.sizes) for count in counts):
        raise ValueError('a quote (") opens on this line and is not closed on it: close it, or remove it')


def _is_comment(table: _Table, cells: Sequence[str]) -> bool:
    if cells[0].startswith("```"):  # a table that was copied from Markdown
        return True
    if not _COMMENT.match(cells[0]):
        return False
    if table.header[0] in table.sizes:
        return True
    if re.match(r"#\d", cells[0]):  # a row's number, as in "#1 qkv"
        return False
    if table.holds_sizes(cells):
        raise ValueError(f"{cells[0]!r} may be a name or begin a comment: remove the #, or the whole row")
    return True


def _prose_columns(header: Sequence[str], known: Sequence[str], rows: Sequence[_Row]) -> set[int]:
    """Of the ignored columns, those in which a number is out of place."""
    return {
        column
        for column, name in enumerate(header)
        if name not in known
        and (name in _PROSE_COLUMNS or not all(_NUMBER.fullmatch("".join(row.cells[column:][:1])) for row in rows))
    }


def _check_unsplit(table: _Table, cells: Sequence[str], prose: set[int]) -> None:
    """An unquoted 4,096 is two cells, and pushes the last size into the next column."""
    if table.separator not in ", ":
        return
    columns = [table.header.index(name) for name in table.sizes]
    strays = [column for column, cell in enumerate(cells) if column in prose and _NUMBER.fullmatch(cell)]
    for column, (left, right) in enumerate(itertools.pairwise(cells)):
        is_like_one = column in columns and re.fullmatch(r"[1-9]\d{0,2} \d{3}", f"{left} {right}")
        if is_like_one and (right.startswith("0") or any(stray > column for stray in strays)):
            raise ValueError(
                f"{left}{table.separator}{right} may be one number or two. Write sizes with digits alone, "
                "and no bare number as a note after them"
            )


def _cells(line: str, separator: str) -> list[str]:
    return next(_reader([line[:10_000]], separator), [])


def _reader(lines: Sequence[str], separator: str) -> Any:
    trimmed = (line.strip() if separator == " " else line for line in lines)
    return csv.reader((f"{line}\n" for line in trimmed), delimiter=separator, skipinitialspace=True, strict=False)


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().strip("#'\ufeff").strip().lower() for cell in cells]


def _find_header(path: Path, lines: Sequence[str], sizes: Sequence[str]) -> tuple[int, str, list[str]]:
    """The last line that names every size before any row of numbers: a title may name them too."""
    found = None
    for number, line in enumerate(lines):
        headers = ((mark, _names(_cells(line, mark))) for mark in _SEPARATORS)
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
