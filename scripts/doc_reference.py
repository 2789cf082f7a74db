"""The parts of the docs that describe the code: what runs where, and the commands."""

import itertools
import json

import typer
from doc_tables import RESULTS, table

from warpsmith.cli import app
from warpsmith.runtime.device import KNOWN_GPUS

_STATUSES = ("no", "compiled", "run as PTX", "run")  # from the least to the most


def support() -> str:
    """Ops that follow each other and have the same rows share them, and so do dtypes."""
    found: dict[str, dict[str, dict[int, str]]] = {}
    for cell in json.loads((RESULTS.parent / "support.json").read_text()):
        op = cell["op"].removesuffix("_backward").removesuffix("_weight").removesuffix("_again")
        row = found.setdefault(op, {}).setdefault(cell["dtype"], {})
        row[cell["arch"]] = min(row.get(cell["arch"], "run"), cell["status"], key=_STATUSES.index)
    rows = []
    for dtypes, ops in itertools.groupby(found, found.get):
        names = ", ".join(f"`{op}`" for op in ops)
        for row, alike in itertools.groupby(dtypes, dtypes.get):
            rows.append([names, ", ".join(alike), *(f"**{x}**" if x == "run" else x for x in row.values())])
    return table("|".join(["op", "dtype", *(f"{gpu.name} (sm_{arch})" for arch, gpu in KNOWN_GPUS.items())]), rows)


_KINDS = ("attention", "rope", "norm", "mlp", "experts", "activation", "loss")
_WITHOUT_SOFTMAX = {"falcon_mamba", "mamba", "mamba2", "rwkv", "xlstm"}


def _covered(group: str) -> list[dict]:
    return [one for one in json.loads((RESULTS.parent / "coverage.json").read_text()) if one["group"] == group]


def coverage(group: str) -> str:
    """Models that ran the same kinds share a row."""
    rows: dict[tuple[bool, ...], list[str]] = {}
    for one in _covered(group):
        if one["ran"] is not None:
            rows.setdefault(tuple(kind in one["ran"] for kind in _KINDS), []).append(f"`{one['model']}`")
    cells = ([", ".join(rows[key]), *("yes" if x else "" for x in key)] for key in sorted(rows, reverse=True))
    failed = ", ".join(f"`{one['model']}`" for one in _covered(group) if one["ran"] is None)
    note = f"\n\nNot tested, since the stock model fails at our tiny size: {failed}." if failed else ""
    return table("|".join(["models", *_KINDS]), cells) + note


def coverage_share() -> str:
    def share(models: list[dict]) -> str:
        ran = [set(one["ran"]) for one in models]
        count = sum(
            {"attention", "norm", "loss"} <= one and bool(one & {"mlp", "experts", "activation"}) for one in ran
        )
        return f"{count} of {len(ran)} ({count / len(ran):.0%})"

    causal = [one for one in _covered("causal") if one["ran"] is not None and one["model"] not in _WITHOUT_SOFTMAX]
    encoders = {one["model"] for one in _covered("masked")}
    decoders = [one for one in causal if one["model"] not in encoders]
    return (
        f"Of the decoders with softmax attention, {share(decoders)} get our attention, norms, MLP and loss.\n"
        f"With the encoders that Transformers also lists as causal models, such as BERT, it is {share(causal)}."
    )


def commands() -> str:
    group = typer.main.get_command(app)
    named = {"warpsmith": group} | {f"warpsmith {name}": command for name, command in group.commands.items()}
    return "\n\n".join(itertools.starmap(_command, named.items()))


def _command(name, command) -> str:
    rows = [[f"`{_spelling(one)}`", one.help or "", _default(one)] for one in command.params]
    columns = 3 if any(row[2] for row in rows) else 2
    header = "|".join(["argument", "meaning", "default"][:columns])
    return "\n\n".join([f"## {name}", command.help, *[table(header, (row[:columns] for row in rows))] * bool(rows)])


def _spelling(parameter) -> str:
    if parameter.param_type_name == "argument":
        return parameter.metavar
    return parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {parameter.metavar or 'N'}"


def _default(parameter) -> str:
    return "" if parameter.default is None or parameter.default is False else f"`{parameter.default}`"
