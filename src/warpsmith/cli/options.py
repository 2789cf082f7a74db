"""What the commands share: their options, how those are read, and how a user's mistake is reported."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

Op = Annotated[str | None, typer.Argument(metavar="[OP]", help="An op, such as gemm.", show_default=False)]
Kernels = Annotated[
    list[str] | None,
    typer.Option("--kernel", metavar="NAME", help="A kernel, or NAME:key=value,... Repeatable."),
]
Dtypes = Annotated[
    list[str] | None,
    typer.Option("--dtype", metavar="DTYPE", help="bf16, fp16 or fp32; for gemm also tf32 or fp8. Repeatable."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="SHAPE", help="MxNxK, ROWSxCOLS, or for attention BxHxLxD. Repeatable."),
]
JsonFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the results here.")]

_DTYPE_NAMES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
_LARGEST_SIZE = 2**40


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[xX\N{MULTIPLICATION SIGN}]\s*", text.strip())
    if not all(re.fullmatch("[0-9]{1,13}", size) and 0 < int(size) < _LARGEST_SIZE for size in sizes):
        raise ValueError(f"--shape takes positive sizes joined by x, such as 4096x4096x4096; got {text!r}")
    return tuple(map(int, sizes))


def parse_dtype(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    return _DTYPE_NAMES.get(name, name)


def check_writable(path: Path) -> None:
    """Before the work, so that none of it is lost."""
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: the folder is read-only")


def console() -> Console:
    """Text is printed as it is, never as markup. Into a pipe or a file, tables are not folded."""
    return Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 240)


@contextlib.contextmanager
def user_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None
