"""Finds which op takes which dtype on which GPU, into results/support.json.

python scripts/record_support.py compile   an ordinary call of each, for every architecture; it needs no GPU
python scripts/record_support.py run       checks each on this machine's GPU, and marks those that pass as run

Under WARPSMITH_TARGET it marks that architecture's cells as "run as PTX".
"""

import json
import multiprocessing
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from warpsmith.lab.compilers import compile_call
from warpsmith.lab.correctness.checker import check
from warpsmith.runtime import registry
from warpsmith.runtime.cache import write_atomically
from warpsmith.runtime.device import KNOWN_GPUS, NOWHERE, default_device
from warpsmith.runtime.dispatch import strict

PATH = Path(__file__).parent.parent / "results" / "support.json"

Cell = tuple[str, str, int]  # op, dtype, architecture


def cells() -> Iterator[Cell]:
    for op in registry.op_names():
        for dtype in registry.find_spec(op).dtypes:
            if (op, dtype) != ("gemm", "fp8"):  # only a lesson takes fp8 with no scales
                yield from ((op, dtype, arch) for arch in KNOWN_GPUS)


def kernel_for(op: str, dtype: str, arch: int) -> str | None:
    """The one that an ordinary call of the op's default shape takes, if any does."""
    spec, gpu = registry.find_spec(op), KNOWN_GPUS[arch]
    route = spec.route(spec.make(spec.case(spec.default_shapes[0], dtype), NOWHERE), gpu)
    if route.choice is None or route.choice.kernel.refusal(route.problem, gpu):
        return None
    return route.choice.kernel.name


def compiled(op: str, dtype: str, arch: int) -> dict[str, object]:
    spec, kernel = registry.find_spec(op), kernel_for(op, dtype, arch)
    if kernel:
        compile_call(spec, spec.case(spec.default_shapes[0], dtype), None, KNOWN_GPUS[arch])
    return {"op": op, "dtype": dtype, "arch": arch, "kernel": kernel, "status": "compiled" if kernel else "no"}


def checked(cell: dict) -> dict[str, object]:
    spec, device = registry.find_spec(cell["op"]), default_device()
    if cell["arch"] != device.arch or not cell["kernel"]:
        return cell
    with strict():
        call = spec.make(spec.case(spec.hard_shapes(False)[0], cell["dtype"]), device.place)
        if fault := check(spec, call.using(cell["kernel"])).fault:
            raise RuntimeError(f"{cell['op']} in {cell['dtype']} {fault}")
    return cell | {"status": "run as PTX" if device.posed_by and cell["status"] != "run" else "run"}


def main() -> int:
    if sys.argv[1:] not in (["compile"], ["run"]) or (sys.argv[1] == "run" and default_device().emulated):
        print(__doc__, file=sys.stderr)
        return 2
    with multiprocessing.get_context("spawn").Pool(min(8, len(os.sched_getaffinity(0)))) as pool:
        if sys.argv[1] == "compile":
            found = pool.starmap(compiled, cells(), chunksize=len(KNOWN_GPUS))
        else:
            found = pool.map(checked, json.loads(PATH.read_text()), chunksize=len(KNOWN_GPUS))
    write_atomically(PATH, ("[\n" + ",\n".join(map(json.dumps, found)) + "\n]\n").encode())
    return 0


if __name__ == "__main__":
    sys.exit(main())
