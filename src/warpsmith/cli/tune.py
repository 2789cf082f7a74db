"""`warpsmith tune`."""

import typer

from warpsmith.cli import options
from warpsmith.lab import outputs
from warpsmith.lab.results import reporting
from warpsmith.lab.tuning import tuner
from warpsmith.lab.tuning.tuner import Tuned
from warpsmith.runtime import tuning
from warpsmith.runtime.device import default_device
from warpsmith.runtime.kernel import selector

_MOST_FAULTS = 3


def tune(
    op: options.Op = None,
    kernels: options.Kernels = None,
    dtypes: options.Dtypes = None,
    shapes: options.Shapes = None,
    sizes: options.Sizes = None,
    shapes_file: options.ShapesFile = None,
    time_limit: options.TimeLimit = tuner.TIME_LIMIT,
    json_file: options.JsonFile = None,
    csv_file: options.CsvFile = None,
    html_file: options.HtmlFile = None,
) -> None:
    """Search kernels' configs for the fastest, and store it for later calls. After Ctrl-C, the same command resumes."""
    with options.user_errors():
        reads = [shapes_file, *outputs.named(op, kernels)]
        outputs.check(records=json_file, csv=csv_file, html=html_file, reads=reads)
        if html_file:
            reporting.require_plotly()
        try:
            with options.progress() as progress:
                outcomes = tuner.tune(
                    op or "gemm",
                    kernels,
                    shapes=shapes,
                    dtypes=dtypes,
                    sizes=sizes,
                    shapes_file=shapes_file,
                    time_limit=time_limit,
                    progress=progress,
                )
        except KeyboardInterrupt:
            typer.echo("Stopped. What was found is kept, and the same command goes on from here.", err=True)
            raise typer.Exit(130) from None
        for outcome in outcomes:
            options.console().print(_describe(outcome))
        records = [record for outcome in outcomes for record in outcome.records]
        options.save_records(records, default_device(), json_file, csv_file, html_file)
    if any(outcome.winner for outcome in outcomes):
        options.console().print(f"Stored in {tuning.path()}")
    if not all(outcome.winner for outcome in outcomes):
        raise typer.Exit(1)


def _describe(outcome: Tuned) -> str:
    if outcome.note:
        return f"{outcome.note}\n"
    trials, winner, untuned = outcome.trials, outcome.winner, outcome.heuristic
    faults = [one for one in trials if not one.passed]
    counts = f"{len(trials)} configs" + f", {outcome.resumed} from before" * bool(outcome.resumed)
    lines = [f"{trials[0].op} {trials[0].label}: {counts}" + f", of which {len(faults)} failed" * bool(faults)]
    for role, one in (("untuned", untuned), ("winner", winner)):
        if one:
            ratio = f", {one.ratio:.2f} of {one.peer}" if one.ratio else ""
            lines.append(f"  {role + ':':9}{one.median_us:,.1f} us{ratio}  {selector(one.kernel, one.config)}")
    if winner:
        lines.append("  " + ("Ordinary calls use it." if outcome.ordinary else f"kernel={winner.kernel!r} uses it."))
    lines += [f"  {selector(one.kernel, one.config)} failed: {one.note}" for one in faults[:_MOST_FAULTS]]
    return "\n".join(lines) + "\n"
