"""`warpsmith list`."""

from warpsmith.cli import options
from warpsmith.cli.tables import new_table
from warpsmith.lab.timing.models.cases import SUITES
from warpsmith.runtime import registry


def listing(op: options.Op = None) -> None:
    """Show the ops with their kernels and benchmark suites."""
    with options.user_errors():
        specs = [registry.find_spec(name) for name in ([op] if op else registry.op_names())]
    console = options.console()
    for spec in specs:
        kernels = new_table("kernel", "role", "what it is")
        for name in registry.kernel_names(spec.name):
            role = "peer" if registry.is_peer(spec.name, name) else "ours"
            try:
                kernel = registry.find_kernel(spec.name, name)
                kernels.add_row(name, role, kernel.summary)
                if missing := kernel.missing():
                    kernels.add_row("", "", f"not available: {missing}")
                if settings := kernel.config_type._fields:
                    kernels.add_row("", "", f"settings: {', '.join(settings)}")
            except NotImplementedError as error:
                kernels.add_row(name, role, str(error))
        suites = new_table("suite", "problems", "peer", "first problem", right=("problems",))
        for name, suite in spec.suites.items():
            suites.add_row(name, str(len(suite.cases)), suite.peer, str(suite.cases[0]))
        console.print(f"{spec.name}: {spec.summary}\n", kernels, "", suites, sep="\n")
    if not op:
        suites = new_table("suite", "problems", "peer", "first problem", right=("problems",))
        for name, (cases, _, peers) in SUITES.items():
            suites.add_row(name, str(len(cases)), peers[0], str(cases[0]))
        console.print("Whole models\n", suites, sep="\n")
