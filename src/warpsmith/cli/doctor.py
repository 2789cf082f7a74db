"""`warpsmith doctor`."""

import typer

from warpsmith.cli import options
from warpsmith.cli.tables import new_table
from warpsmith.lab.doctor import examine


def doctor() -> None:
    """Show the GPU and the versions, say what is missing and how to get it, and try a kernel."""
    findings = list(examine())
    table = new_table("", "found", "advice")
    for finding in findings:
        table.add_row(finding.topic, finding.found, finding.advice)
    options.console().print(table)
    if any(finding.failed for finding in findings):
        raise typer.Exit(1)
