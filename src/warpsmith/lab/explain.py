"""`explain`: which kernel a call runs, why, and what it copies."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from warpsmith.runtime import registry
from warpsmith.runtime.kernel import selector
from warpsmith.runtime.spec import Call


@dataclass(frozen=True)
class Explanation:
    """What a call would do.

    Attributes:
        kernel: The kernel's name, or None if the call goes to PyTorch.
        reason: Why.
        config: The kernel's settings. Their names may change between releases.
        copies: Each operand that is copied on the way, and why.
        scratch_bytes: The memory that the kernel takes besides the result.
    """

    kernel: str | None
    reason: str
    config: dict[str, int | str] = field(default_factory=dict)
    copies: tuple[str, ...] = ()
    scratch_bytes: int = 0

    def __str__(self) -> str:
        if self.kernel is None:
            return f"kernel:  none, PyTorch runs this call\nreason:  {self.reason}"
        lines = [
            f"kernel:  {selector(self.kernel, self.config)}",
            f"reason:  {self.reason}",
            f"copies:  {'; '.join(self.copies) or 'none'}",
            f"scratch: {self.scratch_bytes:,} bytes",
        ]
        return "\n".join(lines)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """What `function(*args, **kwargs)` would do, for a Warpsmith op. It compiles and runs no kernel."""
    if (spec := registry.spec_of(call := Call(function, args, kwargs))) is None:
        raise TypeError(f"explain takes a Warpsmith op such as warpsmith.gemm, got {function!r}")
    reason, choice, problem, device, copies = spec.route(call)
    if choice is None or device is None:
        return Explanation(None, reason)
    plan = choice.plan(problem, device)
    config = choice.config._asdict()
    return Explanation(choice.kernel.name, reason, config, (*copies, *plan.copies), sum(plan.scratch))
