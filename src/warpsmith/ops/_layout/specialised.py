"""What the plans of the warp-specialised Gluon kernels share."""

from typing import Any

from warpsmith.runtime.device import Device
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.program import Grid, Launch
from warpsmith.runtime.triton.program import TritonProgram

# A thread's registers at launch, by the count of consumers: the average over their warpgroups and the loader's.
_REGISTERS = {1: 136, 2: 168, 3: 128}


def hopper_refusal(device: Device) -> str | None:
    if device.interpreted:
        return "it runs only on a GPU or under emulate(gpu='sm_90')"
    return None if device.arch == 90 else f"it needs sm_90, and {device.name} is sm_{device.arch}"


def add_specialised(plan: Plan, kernel: Any, consumers: int, grid: Grid, arguments: tuple[Any, ...]) -> None:
    """`consumers` is how many warpgroups multiply. The kernel must call `wait_for_previous_kernel`."""
    if grid[0]:
        program = TritonProgram(kernel, registers=_REGISTERS[consumers])
        plan.launches.append(Launch(program, grid, arguments, is_dependent=True))
