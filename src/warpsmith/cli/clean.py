"""`warpsmith clean`."""

from typing import Annotated

import typer

from warpsmith.cli import options
from warpsmith.lab import logs as lab


def clean(
    logs: Annotated[bool, typer.Option("--logs", help="The results and profiles of past runs.")] = False,
    cache: Annotated[bool, typer.Option("--cache", help="Compiled code, and unfinished searches.")] = False,
) -> None:
    """Remove Warpsmith's logs or cache. Tuned configs stay, and so does any file that is not ours."""
    with options.user_errors():
        removed = lab.clean(logs=logs, cache=cache)
    options.console().print(f"Removed {removed.files} files, {removed.bytes / 1e6:.1f} MB.")
