"""`warpsmith build`."""

from typing import Annotated

import typer

from warpsmith.cli import options
from warpsmith.lab import building
from warpsmith.runtime import cache


def build(
    op: options.Op = None,
    archs: Annotated[
        list[str] | None,
        typer.Option("--arch", metavar="SM", help="Such as 80. By default this GPU's, or 90. Repeatable."),
    ] = None,
    kernels: options.Kernels = None,
    dtypes: options.Dtypes = None,
    shapes: options.Shapes = None,
    shapes_file: options.ShapesFile = None,
    suites: options.Suites = None,
    every_config: Annotated[bool, typer.Option("--every-config", help="Also every tile, for other sizes.")] = False,
) -> None:
    """Fill the cache ahead of time with what `bench` would run. It needs no GPU."""
    with options.user_errors(), options.progress() as progress:
        found = building.build(
            op,
            kernels,
            archs=archs or [],
            shapes=shapes,
            dtypes=dtypes,
            suites=suites,
            shapes_file=shapes_file,
            every_config=every_config,
            progress=progress,
        )
    for arch, compiled, refused, errors in found:
        summary = (
            f"sm_{arch}: {compiled} calls are in {cache.directory()}"
            + f"; {refused} are not for this GPU" * bool(refused)
        )
        options.console().print(summary, *errors, sep="\n")
    if any(one.errors for one in found):
        raise typer.Exit(1)
