"""`warpsmith calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from warpsmith.cli import options
from warpsmith.cli.tables import new_table
from warpsmith.lab import calibrating, logs, outputs
from warpsmith.lab.results.records import Record
from warpsmith.runtime import calibration
from warpsmith.runtime.device import default_device


def calibrate(
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write the results here.")
    ] = None,
) -> None:
    """Check every op on this GPU and time it beside PyTorch. `accelerate` then uses what won."""
    records: list[Record] = []
    console = options.console()
    with options.user_errors():
        device = default_device()
        outputs.check(records=json_file)
        try:
            with options.progress() as progress:
                for record in calibrating.calibrate(device, progress):
                    records.append(record)
        finally:  # whatever stops the run, what was measured is shown and kept
            if records:
                table = new_table("op", "problem", "kernel", "peer", "speed", "check", right=("speed",))
                for one in sorted((one for one in records if not one.is_peer), key=lambda one: one.op):
                    speed = f"{one.ratio:.2f}" if one.ratio else ""
                    table.add_row(one.op, one.label, one.kernel, one.peer, speed, one.suspect or one.note or "passed")
                console.print(f"{device.name}. A speed above 1 is faster than the peer.\n", table, sep="\n")
                log = logs.keep("bench", records, device)
                options.save_records(records, device, json_file, None, None)
                if json_file or log:
                    console.print(f"The results are in {json_file or log}. We would be glad to have that file.")
    console.print(f"`accelerate` now follows {calibration.path()}")
    if faulty := sorted({one.op for one in records if not one.is_peer and (not one.passed or one.suspect)}):
        console.print(f"These did not pass, or could not be checked: {', '.join(faulty)}.")
        raise typer.Exit(1)
