"""`warpsmith new`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from warpsmith.cli import options
from warpsmith.lab import starters


def new(
    op: Annotated[str, typer.Argument(metavar="OP", help="An op, such as gemm; or `spec`, for an op of your own.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new .cu or .py file.")],
    start: Annotated[str | None, typer.Option("--from", metavar="LESSON", help="The lesson to copy.")] = None,
    dtype: options.Dtype = None,
    host: Annotated[bool, typer.Option("--host", help="With host code of its own, which needs nvcc.")] = False,
) -> None:
    """Write a working kernel, or spec, to start from."""
    with options.user_errors():
        written = starters.new(op, file, start=start, dtype=dtype, host=host)
    following = [str(file), "--kernel", "KERNEL_FILE"] if op == "spec" else [op, "--kernel", str(file)]
    options.console().print(f"Wrote {' and '.join(map(str, written))}.\nNext: warpsmith check {shlex.join(following)}")
