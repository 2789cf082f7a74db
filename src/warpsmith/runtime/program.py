"""Device code in source form, which a plan compiles for a GPU or emulates on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from warpsmith.runtime.arguments import Signature
from warpsmith.runtime.binary import Binary
from warpsmith.runtime.device import Device

Grid = tuple[int, int, int]

# A loaded plan. It takes the op's operands in the op's order, each a tensor, a float or None.
# It writes its result to one of them and returns None. Only a peer or a user's function may return its own.
Runner = Callable[[Sequence[Any]], Any]


class KernelFault(RuntimeError):
    """A kernel did wrong, such as a race that the emulator saw. The message reads on from "it"."""


class Program(Protocol):
    """Hashable: equal programs with equal signatures share one loaded function."""

    @property
    def hidden_pointers(self) -> int:
        """How many null pointers its compiler expects after the arguments."""

    def __hash__(self) -> int: ...

    def compile(self, signature: Signature, device: Device) -> Binary: ...

    def emulate(self, launch: "Launch", values: Sequence[Any], device: Device) -> None: ...


class Launch(NamedTuple):
    program: Program
    grid: Grid
    arguments: tuple[Any, ...]  # see runtime.arguments
    is_dependent: bool = False  # it calls `wait_for_previous_kernel` before it touches global memory
    block: Grid | None = None  # None if the compiler decides
    shared_bytes: int = 0  # of dynamic shared memory, beyond what the compiler asks for
    cluster: Grid | None = None  # None unless the launch, and not the code, gives the blocks of a cluster


def shared_bytes(launch: Launch | None, binary: Binary) -> int:
    """All the shared memory of one block, as far as it is known."""
    return (launch.shared_bytes if launch else 0) + binary.shared_bytes + binary.static_shared_bytes


def check_fit(launch: Launch | None, binary: Binary, device: Device) -> None:
    if (needed := shared_bytes(launch, binary)) > device.shared_bytes:
        raise ValueError(
            f"{binary.name} needs {needed} bytes of shared memory with this config, "
            f"and {device.name} has {device.shared_bytes}: use smaller tiles or fewer stages"
        )
