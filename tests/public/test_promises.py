"""What a released program may rely on, and what it may have stored. The files beside this only ever grow."""

import dataclasses
import inspect
import json
import typing
from pathlib import Path

import typer
from support import command

import warpsmith as ws
from warpsmith.cli import app
from warpsmith.lab.results import records as results
from warpsmith.nn.report import Entry
from warpsmith.runtime import registry, tuning

HERE = Path(__file__).parent
PLUMBING = {"OP", "extra_repr", "get_extra_state", "set_extra_state"}  # which only PyTorch and we call


def arguments(function):
    plain = [one.replace(annotation=one.empty) for one in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(plain))


def returned(annotation):
    """Our own types within it."""
    if inspect.isclass(annotation) and annotation.__module__.startswith("warpsmith"):
        yield annotation
    for part in (*typing.get_args(annotation), *getattr(annotation, "__orig_bases__", ())):
        yield from returned(part)


def members(name, kind):
    own = [one for one in kind.__mro__ if one.__module__.startswith("warpsmith")]
    fields = [one.name for one in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in sorted({*fields, *(x for one in own for x in vars(one) if not x.startswith("_"))} - PLUMBING):
        value = getattr(kind, member, None)
        yield f"{name}.{member}{arguments(value) if inspect.isroutine(value) else ''}"


def names(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from names(value)
        elif inspect.isclass(value):
            yield path + (arguments(value) if "__init__" in vars(value) and name != "Report" else "")
            yield from members(path, value)
        elif callable(value):
            yield path + arguments(value)
            for kind in returned(inspect.signature(value).return_annotation):
                yield from members(kind.__name__, kind) if kind.__name__ not in (*ws.__all__, "Report") else ()
        else:
            yield path


def surface():
    yield from names(ws)
    yield from members("Entry", Entry)
    group = typer.main.get_command(app)
    for name, one in {"": group, **group.commands}.items():
        yield " ".join(filter(None, ["warpsmith", name, *(flag for option in one.params for flag in option.opts)]))
    for op in registry.op_names():
        yield f"{op}: {' '.join(registry.kernel_names(op))}"


def test_the_public_names_arguments_flags_and_kernels():
    assert sorted(set(surface())) == (HERE / "surface.txt").read_text().splitlines()


def test_results_of_format_1_open_whole(tmp_path):
    stored = json.loads((path := HERE / "results-1.json").read_text())
    environment, records = results.load(path)
    assert environment == stored["environment"]
    for record, fields in zip(records, stored["records"], strict=True):
        assert dataclasses.asdict(record).items() >= fields.items()
    assert command("compare", path, path).exit_code == 0
    assert command("report", path, "--html", tmp_path / "report.html").exit_code == 0


def test_tuning_of_format_1_opens_whole_and_outlives_a_new_record():
    tuning.path().write_text(text := (HERE / "tuning-1.json").read_text())
    (old,) = json.loads(text)["records"]
    tuning.keep(new := old | {"gpu": "another"})
    assert tuning.read() == [old, new]
