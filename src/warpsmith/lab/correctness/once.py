"""Runs a kernel once on each of some cases, for a tool to watch: Nsight Compute, compute-sanitizer or cuda-gdb.

python -m warpsmith.lab.correctness.once OP KERNEL SHAPE:DTYPE[:FIELD=VALUE...]...
"""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import torch

from warpsmith.lab import selection
from warpsmith.runtime import registry
from warpsmith.runtime.device import default_device
from warpsmith.runtime.dispatch import strict
from warpsmith.runtime.spec import Spec

_ORDINARY = "default"


def command(spec: Spec[Any], kernel: str | None, cases: Sequence[Any]) -> list[str]:
    def spell(case: Any) -> str:
        sizes = selection.sizes_of(case)
        usual = dataclasses.asdict(spec.case(sizes, case.dtype))
        others = [f"{name}={value}" for name, value in dataclasses.asdict(case).items() if value != usual[name]]
        return ":".join(["x".join(map(str, sizes)), case.dtype, *others])

    return [
        sys.executable,
        "-P",
        "-m",
        "warpsmith.lab.correctness.once",
        spec.name,
        kernel or _ORDINARY,
        *map(spell, cases),
    ]


def main(op: str, kernel: str, *cases: str) -> None:
    spec, device = registry.find_spec(op), default_device()
    for shape, dtype, *others in (text.split(":") for text in cases):
        sizes = selection.parse_shape(shape) if shape else ()  # a KernelBench problem may have none
        case = selection.with_fields(spec.case(sizes, dtype), dict(x.split("=") for x in others))
        call = spec.make(case, device.place).using(None if kernel == _ORDINARY else kernel)
        with strict():
            call.run()  # which compiles, and lets a library settle on its kernel
            if not device.emulated:
                torch.cuda.synchronize()
                with torch.cuda.profiler.profile():
                    call.run()
                    torch.cuda.synchronize()


if __name__ == "__main__":
    main(*sys.argv[1:])
