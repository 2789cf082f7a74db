"""Loads a chosen kernel, and keeps an ordinary call working if that kernel cannot be compiled or launched."""

from collections.abc import Sequence
from typing import Any

from warpsmith.runtime import registry
from warpsmith.runtime.binary import ClusterTooLarge, CompileError
from warpsmith.runtime.device import Device
from warpsmith.runtime.dispatch import announce_fallback, mode, warn_once
from warpsmith.runtime.kernel import Choice
from warpsmith.runtime.program import Runner


def load(op: str, choice: Choice, problem: Any, device: Device, selector: str | None) -> Runner:
    """The choice's plan; or if that fails and nobody asked for it by name, the portable kernel's.

    Raises CompileError if neither compiles. The caller then asks `give_up` whether PyTorch may run the call.
    """
    substitutes: list[Runner] = []

    def substitute(reason: str) -> Runner:
        if not substitutes:
            substitutes.append(_portable(op, problem, device).plan(problem, device).load())
            warn_once(f"warpsmith.{op} runs its portable kernel instead of {choice.kernel.name}: {reason}")
        return substitutes[0]

    try:
        runner = choice.plan(problem, device).load()
    except CompileError as error:
        if selector is not None or mode.strict:
            raise
        return substitute(_summary(error))
    if selector is not None or choice.kernel.name == "portable":
        return runner

    def run(operands: Sequence[Any]) -> Any:
        try:
            return runner(operands)
        except ClusterTooLarge:  # the same plan may fit the next call's context
            return substitute("this context has too few SMs together for its clusters")(operands)

    return run


def give_up(op: str, error: CompileError, selector: str | None) -> None:
    """Warns once that the call goes to PyTorch, or raises `error` if it must not."""
    if selector is not None or mode.strict:
        raise error
    announce_fallback(op, _summary(error), forbidden=False)


def _portable(op: str, problem: Any, device: Device) -> Choice:
    kernel = registry.find_kernel(op, "portable")
    return Choice(kernel, kernel.configure(problem, device, {}), "another kernel failed")


def _summary(error: CompileError) -> str:
    """A compiler's first lines name the kernel, and its last the cause."""
    first, *others = str(error).strip().splitlines()
    return " ".join([first, *others[-1:]])
