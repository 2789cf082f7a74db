"""The `warpsmith` command. Exit status: 0 fine, 1 a kernel failed, 2 bad usage or input."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from warpsmith._version import __version__
from warpsmith.cli import (
    bench,
    build,
    calibrate,
    check,
    clean,
    compare,
    doctor,
    fuzz,
    inspect,
    learn,
    listing,
    new,
    profile,
    report,
    run,
    tune,
)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command("list")(listing.listing)
app.command()(doctor.doctor)
app.command()(calibrate.calibrate)
app.command()(learn.learn)
app.command()(new.new)
app.command(cls=run.RunCommand)(run.run)
app.command()(check.check)
app.command()(fuzz.fuzz)
app.command()(inspect.inspect)
app.command()(bench.bench)
app.command()(profile.profile)
app.command()(tune.tune)
app.command()(compare.compare)
app.command()(report.report)
app.command()(build.build)
app.command()(clean.clean)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"warpsmith {__version__}")
        raise typer.Exit


def _print_cmake_dir(asked: bool) -> None:
    if asked:
        typer.echo(Path(__file__).parents[1] / "cmake")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    cmake_dir: Annotated[
        bool,
        typer.Option(
            "--cmake-dir",
            callback=_print_cmake_dir,
            is_eager=True,
            help="Print where the CMake package is.",
        ),
    ] = False,
) -> None:
    """GPU kernels for deep learning, and a lab that checks and times them."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may hold bytes that are no text in this locale
        sys.stdout.reconfigure(errors="backslashreplace")


def main() -> None:
    app(prog_name="warpsmith")
