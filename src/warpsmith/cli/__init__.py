"""The `warpsmith` command. Exit status: 0 fine, 1 a kernel failed, 2 bad usage or input."""

from typing import Annotated

import typer

from warpsmith._version import __version__
from warpsmith.cli.bench import bench
from warpsmith.cli.doctor import doctor
from warpsmith.cli.listing import listing

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(bench)
app.command("list")(listing)
app.command()(doctor)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"warpsmith {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """GPU kernels for deep learning, and a lab that checks and times them."""


def main() -> None:
    app(prog_name="warpsmith")
