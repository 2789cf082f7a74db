"""Measures the judge: plants one fault at a time in each lesson, and records whether `check` fails it.

    python scripts/mutate_lessons.py results/mutants.json

Each lesson gets one mutant of each kind that it has a place for, drawn with a fixed seed. A run takes up where the
file ends, and judges again the survivors that equivalent_mutants.toml does not account for. It needs no GPU.
"""

import json
import random
import re
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from warpsmith.lab.correctness.judge import Judge, cases_for
from warpsmith.lab.worker import Worker
from warpsmith.lessons import catalogue
from warpsmith.runtime import registry
from warpsmith.runtime.cache import write_atomically
from warpsmith.runtime.device import CPU

LESSONS = Path(catalogue.__file__).parent
EQUIVALENT = Path(__file__).with_name("equivalent_mutants.toml")
SWAPS = {"x": "y", "y": "x", "+": "-", "<": "<=", ">=": ">", "&&": "||", "||": "&&"}
WAITS = r"__syncthreads|__syncwarp|cluster_sync|cp_async_wait<[^;(]*>|wgmma_(?:wait<\d>|fence|commit)|\S+\.wait"

# Where each kind of fault can be planted, and what takes the place of the first group.
KINDS: dict[str, tuple[list[str], Callable[[str], str]]] = {
    "index": ([r"(?:threadIdx|blockIdx)\.([xy])", r"\[[^\[\]\n]* (\+) "], SWAPS.__getitem__),
    "guard": ([r" (<|>=|&&|\|\|) "], SWAPS.__getitem__),
    "barrier": ([rf"((?:{WAITS})\([^;\n]*\));"], lambda call: f"/* {call} */"),
    "constant": ([r"(?<![\w.])(\d+)(?![\w.])"], lambda number: str(int(number) + 1)),
}


class Mutant(NamedTuple):
    op: str
    lesson: str
    file: str
    kind: str
    line: str  # as it is after the change
    text: str

    @property
    def key(self) -> str:
        return f"{self.file} {self.kind}"


def code_of(text: str) -> str:
    """Blanks all but the bodies of the device functions, and in those the comments and the pragmas."""
    kept = [" "] * len(text)
    for function in re.finditer(r"^(?:__global__|__device__)[^{;]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL):
        kept[function.start(1) : function.end(1)] = function[1]
    return re.sub(r"//.*|#pragma.*|static_assert.*", lambda found: " " * len(found[0]), "".join(kept))


def mutants() -> Iterator[Mutant]:
    steps = {f"{course}/{step.file}": step for course, steps in catalogue.COURSES.items() for step in steps}
    for file, step in steps.items():
        text = (LESSONS / file).read_text()
        for kind, (patterns, change) in KINDS.items():
            places = [found for pattern in patterns for found in re.finditer(pattern, code_of(text))]
            if places:
                start, end = random.Random(f"{file} {kind}").choice(places).span(1)
                changed = text[:start] + change(text[start:end]) + text[end:]
                line = changed.splitlines()[text.count("\n", 0, start)].partition("//")[0].strip()
                yield Mutant(step.ops[0], catalogue.PREFIX + step.name, file, kind, line, changed)


def fault_of(mutant: Mutant, judge: Judge, folder: Path) -> str | None:
    """In the first dtype that the lesson is meant for."""
    spec, lesson = registry.find_spec(mutant.op), registry.find_kernel(mutant.op, mutant.lesson)
    dtype = next(one for one in spec.dtypes if lesson.suits(one))
    path = folder / re.sub(r"\W", "_", mutant.key) / Path(mutant.file).name
    path.parent.mkdir()
    path.write_text(mutant.text)
    judgement = judge.examine(spec, str(path), cases_for(spec, str(path), CPU, dtypes=dtype))
    assert judgement.passed is not None, judgement
    return judgement.fault and judgement.fault.replace(f"{path.parent}/", "").partition("\n")[0]


def main(target: Path) -> int:
    earlier = json.loads(target.read_text()) if target.exists() else {}
    equivalent = tomllib.loads(EQUIVALENT.read_text())
    planted = list(mutants())
    records = {one.key: earlier[one.key] for one in planted if earlier.get(one.key, {}).get("line") == one.line}
    with Worker({"CUDA_VISIBLE_DEVICES": ""}) as worker, tempfile.TemporaryDirectory() as folder:
        judge = Judge(worker, CPU, seed=0)
        for mutant in planted:
            if mutant.key not in records or not (records[mutant.key]["fault"] or mutant.key in equivalent):
                records[mutant.key] = {"line": mutant.line, "fault": fault_of(mutant, judge, Path(folder))}
                print(mutant.key, *records[mutant.key].values(), sep="\n  ", flush=True)
                write_atomically(target, json.dumps(records, indent=1, sort_keys=True).encode() + b"\n")
    survivors = [key for key, record in records.items() if not record["fault"] and key not in equivalent]
    print(f"{len(survivors)} survivors are not known to be equivalent", *survivors, sep="\n")
    return bool(survivors)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
