"""A CUDA C++ kernel as a Program."""

import functools
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from warpsmith.runtime.arguments import Signature
from warpsmith.runtime.binary import Binary
from warpsmith.runtime.cuda import nvrtc
from warpsmith.runtime.cuda.source import DTYPES, Parameter
from warpsmith.runtime.device import Device
from warpsmith.runtime.program import Launch


class CudaProgram(NamedTuple):
    text: str
    path: Path
    entry: str  # the kernel with its template arguments: "gemm<half>"
    parameters: tuple[Parameter, ...]  # none if it takes a Struct
    stamp: Hashable = None  # changes with its headers, so that code loaded before an edit is not used after it

    @property
    def hidden_pointers(self) -> int:
        return 0

    def compile(self, signature: Signature, device: Device) -> Binary:
        return nvrtc.compile_cuda(self.text, self.path, self.entry, device)

    def emulate(self, launch: Launch, values: Sequence[Any], device: Device) -> None:
        from warpsmith.runtime.emulator.launch import Role, emulate

        roles = [Role(one.name, one.read_only) for one in self.parameters] or [Role("its argument")]
        emulate(launch, values, device.for_cuda, roles)


@functools.cache
def specialised(header: Path, entry: str, *prelude: str, **definitions: int | torch.dtype) -> CudaProgram:
    """The kernel in `header`, which takes a Struct, compiled with these names for its constants and its types.

    The lines of the `prelude` come between those and the header.
    """
    spellings = {dtype: name for name, dtype in reversed(DTYPES.items())}
    lines = ["#include <warpsmith/launch.cuh>", "using namespace warpsmith;"]
    for name, value in definitions.items():
        if isinstance(value, torch.dtype):
            lines.append(f"using {name} = {spellings[value]};")
        else:
            lines.append(f"constexpr auto {name} = {str(value).lower()};")
    lines += [*prelude, f'#include "{header.name}"']
    return CudaProgram("\n".join(lines), header.with_suffix(".cu"), entry, ())
