"""What a kernel compiles to, and how it would fill an SM. It needs no GPU."""

import collections
import math
import re
import shlex
from dataclasses import dataclass, field
from typing import Any

from warpsmith.lab import selection
from warpsmith.lab.correctness import once
from warpsmith.lab.correctness.trial import reason_of
from warpsmith.lab.profiling.occupancy import Occupancy, best_block_size, occupancy
from warpsmith.lab.timing.jobs import one_case
from warpsmith.lab.worker import Worker, WorkerLostError
from warpsmith.runtime import registry
from warpsmith.runtime.arguments import split
from warpsmith.runtime.binary import Binary, CompileError
from warpsmith.runtime.device import CPU, H100, KNOWN_GPUS, NOWHERE, Device, default_device
from warpsmith.runtime.program import Launch, shared_bytes
from warpsmith.runtime.spec import Spec
from warpsmith.runtime.user import emulation
from warpsmith.runtime.user.python_kernel import PythonKernel

_MOST_BYTES = 2**24  # of another judge's problem, whose PyTorch ops then run on the CPU
_KINDS = {
    "tensor cores": r"[HIQD]G?MMA|UTC\w*MMA",
    "float arithmetic": r"F[A-Z0-9]+|H[A-Z]+2|D(FMA|ADD|MUL)|MUFU",
    "global memory": r"LDG|STG|LD|ST|RED|ATOMG?|LDGSTS|UTMA\w+",
    "shared memory": r"LDS|STS|LDSM|STSM|ATOMS",
    "local memory": r"LDL|STL",
    "barriers and shuffles": r"BAR|SYNCS|SHFL|WARPSYNC|WARPGROUP|MEMBAR|DEPBAR|LDGDEPBAR|UCGABAR\w*|VOTEU?",
}
_INSTRUCTION = re.compile(r"^(\.L_x_\d+):|\*/\s+(?:@!?U?P\w\s+)?([A-Z]\w*)[^;`]*(?:`\((\.L_x_\d+)\))?", re.MULTILINE)


@dataclass(frozen=True)
class Code:
    """One compiled kernel.

    Attributes:
        name: Its symbol.
        arch: 90 is sm_90.
        registers: Of a thread, at launch.
        spilled_bytes: That a thread stores to local memory for want of registers.
        shared_bytes: Of a block, static and dynamic.
        threads: In a block. None if host code of its own decides, and then dynamic shared memory is not known either.
        occupancy: Its `blocks` and `warps` on an SM, their `share` of the most, and the `limit` that keeps out more.
        best_block_size: The one that would fit the most warps, at these registers and this shared memory.
        mix: How many instructions of each kind it has.
        loop_mix: The same of its longest innermost loop, which is most often where the time goes.
        debugger: With `debug`, the command that runs this build under cuda-gdb.
    """

    name: str
    arch: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    threads: int | None
    occupancy: Occupancy | None
    best_block_size: int
    mix: dict[str, int]
    loop_mix: dict[str, int]
    ptx: str = field(repr=False)
    sass: str = field(repr=False)
    debugger: str | None = None


def inspect(
    op: selection.Name = "gemm",
    kernel: selection.Name | None = None,
    *,
    shape: Any = None,
    dtype: str | None = None,
    arch: int | str | None = None,
    debug: bool = False,
) -> list[Code]:
    """Each kernel that the call launches, compiled for `arch`: by default this GPU's, or else an H100's."""
    spec = registry.find_spec(str(op))
    name = next(iter(selection.kernels_of(spec, kernel)), None)
    case, device = one_case(spec, name, shape, dtype), target(arch)
    try:
        with Worker({"WARPSMITH_DEBUG": "1"} if debug else None) as worker:
            found = worker.call(_inspect, spec, case, name, device, debug)
    except WorkerLostError as loss:
        raise CompileError(f"{name} could not be inspected: {loss}") from None
    if isinstance(found, CompileError):
        raise found
    return found


def target(arch: int | str | None) -> Device:
    """The GPU to compile for."""
    if arch is None:
        return H100 if (device := default_device()).emulated else device
    number = str(arch).strip().lower().removeprefix("sm").lstrip("_").removesuffix("a").replace(".", "")
    if not number.isdecimal() or int(number) not in KNOWN_GPUS:
        raise ValueError(f"--arch takes one of {', '.join(map(str, KNOWN_GPUS))}; got {arch!r}")
    return KNOWN_GPUS[int(number)]


def _inspect(spec: Spec[Any], case: Any, kernel: str | None, device: Device, debug: bool) -> list[Code] | CompileError:
    try:
        compiled = _compile(spec, case, kernel, device)
    except CompileError as error:
        return error
    except NotImplementedError as refusal:
        raise ValueError(f"{kernel} does not take {case} on {device.name}: {reason_of(refusal)}") from None
    if not compiled:
        raise ValueError(
            f"{kernel or spec.name} launches no CUDA or Triton kernel of its own, so there is nothing to inspect"
        )
    debugger = shlex.join(["env", "WARPSMITH_DEBUG=1", "cuda-gdb", "--args", *once.command(spec, kernel, [case])])
    return [_describe(launch, binary, device, debugger if debug else None) for launch, binary in compiled]


def _compile(spec: Spec[Any], case: Any, kernel: str | None, device: Device) -> list[tuple[Launch | None, Binary]]:
    route = spec.route(spec.make(case, NOWHERE).using(kernel), device)
    if route.choice is None:
        return []
    if isinstance(route.choice.kernel, PythonKernel):
        if spec.harness and spec.cost(spec.make(case, NOWHERE)).bytes > _MOST_BYTES:  # the rest of it does run
            case = spec.shrink(case)
        with emulation.recording() as recorded:
            spec.make(case, CPU.place).using(kernel).run()
        if device.arch != H100.arch and any(isinstance(one, Binary) for one in recorded):
            raise ValueError(f"an extension can be inspected only for sm_{H100.arch}: give --arch {H100.arch}")
        return [
            (None, one) if isinstance(one, Binary) else (one, one.program.compile(split(one.arguments, []), device))
            for one in recorded
        ]
    return route.choice.plan(route.problem, device).compiled()


def _describe(launch: Launch | None, binary: Binary, device: Device, debugger: str | None) -> Code:
    shared = shared_bytes(launch, binary)
    threads = math.prod(launch.block or (binary.threads,)) if launch else None
    opcodes, loop = _opcodes(binary.sass)
    return Code(
        binary.name,
        device.arch,
        binary.registers,
        binary.spilled_bytes,
        shared,
        threads,
        occupancy(device, threads, binary.registers, shared) if threads else None,
        best_block_size(device, binary.registers, shared),
        _mix(opcodes),
        _mix(loop),
        binary.ptx,
        binary.sass,
        debugger,
    )


def _opcodes(sass: str) -> tuple[list[str], list[str]]:
    """Those of the whole kernel, and of the innermost loop that does the most arithmetic."""
    opcodes: list[str] = []
    labels, loops = {}, []
    for label, opcode, jump in _INSTRUCTION.findall(re.sub(r".*@!PT.*", "", sass)):  # those never execute
        if label:
            labels[label] = len(opcodes)
        elif opcode != "NOP":
            opcodes.append(opcode)
            if opcode == "BRA" and jump in labels and len(opcodes) - labels[jump] > 8:  # not a mere wait
                loops.append((labels[jump], len(opcodes)))
    inner = [opcodes[a:b] for a, b in loops if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in loops)]
    return opcodes, max(inner, key=lambda loop: (_mix(loop).get("tensor cores", 0), len(loop)), default=[])


def _mix(opcodes: list[str]) -> dict[str, int]:
    def kind(opcode: str) -> str:
        return next((name for name, pattern in _KINDS.items() if re.fullmatch(pattern, opcode)), "integer and other")

    return dict(collections.Counter(map(kind, opcodes)).most_common())
