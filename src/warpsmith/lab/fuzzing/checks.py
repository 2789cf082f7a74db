"""Runs one trial, forward and backward, in poisoned memory, and holds what it gives against float64."""

import contextlib
import random
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

from warpsmith.lab.correctness.checker import compare, outputs_of, same_bits
from warpsmith.lab.correctness.diagnosis import distances
from warpsmith.lab.correctness.guards import GuardedMemory
from warpsmith.lab.fuzzing import references
from warpsmith.lab.fuzzing.arrays import Array, arrays_of, bind
from warpsmith.lab.fuzzing.calls import drawn
from warpsmith.lab.fuzzing.draws import Trial
from warpsmith.lab.worker import is_out_of_memory
from warpsmith.ops.attention.spec import DROPOUT_SEED
from warpsmith.runtime.device import current_target, default_device
from warpsmith.runtime.dispatch import emulate, strict
from warpsmith.runtime.program import KernelFault
from warpsmith.runtime.spec import Expected

Tensor = torch.Tensor

# "refused" is a valid call that no kernel takes. "unchecked" is one that the fuzzer itself could not make or judge,
# and "unfinished" one that was still running when the run's time was up.
Status = Literal["passed", "failed", "refused", "unchecked", "unfinished"]


class Outcome(NamedTuple):
    status: Status
    op: str
    kernel: str = "none"
    reason: str = ""


class EndedError(Exception):
    """The trial can go no further. Its one argument is the Outcome."""


def error_in_words(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    lines = str(error).strip().splitlines() or [""]
    text = " ".join(lines if len(lines) <= 4 else [*lines[:2], "...", *lines[-2:]])
    return f"{type(error).__name__}: {text[:600]} ({'/'.join(frame.filename.split('/')[-2:])}:{frame.lineno})"


@contextlib.contextmanager
def under_test(op: str, kernel: str = "none", may_refuse: bool = True) -> Iterator[None]:
    """An error in this block is the library's, and any other is the fuzzer's."""
    try:
        yield
    except Exception as error:
        if may_refuse and isinstance(error, NotImplementedError):
            raise EndedError(Outcome("refused", op, kernel, str(error))) from None
        status: Status = "unchecked" if is_out_of_memory(error) else "failed"
        raise EndedError(Outcome(status, op, kernel, f"raised {error_in_words(error)}")) from None


def collected(op: str, outcomes: Iterator[Outcome]) -> list[Outcome]:
    """All the outcomes, with whatever ended them as the last."""
    found = []
    try:
        for outcome in outcomes:
            found.append(outcome)
    except EndedError as end:
        found.append(end.args[0])
    except KernelFault as fault:
        found.append(Outcome("failed", op, reason=str(fault)))
    except Exception as error:
        found.append(Outcome("unchecked", op, reason=f"the fuzzer raised {error_in_words(error)}"))
    return found


def differentiate(outputs: Sequence[Tensor], grads: Sequence[Tensor], inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """In this thread, and by edges: given tensors, autograd would run outside any torch function mode."""
    ends = [get_gradient_edge(x) for x in outputs[: len(grads)]]
    with torch.autograd.set_multithreading_enabled(False):
        found = torch.autograd.grad(ends, [get_gradient_edge(x) for x in inputs.values()], grads)
    return dict(zip(inputs, found, strict=True))


def check(trial: Trial) -> list[Outcome]:
    """On the GPU, or else under emulation. Raises if the trial left the GPU's context unusable."""
    device = default_device()
    with emulate(current_target()) if device.emulated else strict():
        outcomes = collected(trial.op, _check(trial, device.place))
    if not device.emulated:
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() > 2**31:  # other workers need it
            torch.cuda.empty_cache()
    return outcomes


class _Inputs:
    """Buffers of random values, each with a copy that no kernel sees."""

    def __init__(self, trial: Trial, place: torch.device) -> None:
        self._generator = torch.Generator(place).manual_seed(random.Random(str(trial)).getrandbits(63))
        self.arrays: dict[str, Array] = {}
        self.buffers: dict[str, Tensor] = {}
        self.copies: dict[str, Tensor] = {}

    def add(self, array: Array) -> None:
        self.arrays[array.name] = array
        self.buffers[array.name] = array.filled(self._generator)
        self.copies[array.name] = self.buffers[array.name].clone()

    def change(self, operands: dict[str, Any], originals: dict[str, Any]) -> str | None:
        """What was written that should not have been, or None."""
        for name, array in self.arrays.items():
            pairs = [(self.buffers[name], self.copies[name])]
            if array.written:
                allowed = self.copies[name].clone()
                array.view(allowed).copy_(operands[name])
                pairs = [(self.buffers[name], allowed)]
            elif array.pack:
                pairs = list(zip(operands[name].buffers(), originals[name].buffers(), strict=True))
            if not all(same_bits(*pair) for pair in pairs):
                return f"wrote outside the elements of {name}" if array.written else f"changed its input {name}"
        return None


def _check(trial: Trial, place: torch.device) -> Iterator[Outcome]:
    case = drawn(trial)
    inputs = _Inputs(trial, place)
    for array in arrays_of(case.call).values():
        inputs.add(array)
    call, operands = bind(case.call, inputs.buffers)
    twin, originals = bind(case.call, inputs.copies)
    wanted = {name: operands[name] for name, array in inputs.arrays.items() if array.needs_gradient}

    def guarded(op: str, run: Callable[[], Any]) -> Any:
        with under_test(op), GuardedMemory() as memory:
            result = run()
            if place.type == "cuda":
                torch.cuda.synchronize()
        fault = memory.breach() or inputs.change(operands, originals)
        if fault:
            raise EndedError(Outcome("failed", op, reason=fault))
        return result

    torch.manual_seed(DROPOUT_SEED)
    result = guarded(trial.op, call.run)
    if any(array.written and result is not operands[name] for name, array in inputs.arrays.items()):
        raise KernelFault("did not return the tensor that it was to write")
    outcome = _judge(references.forward(twin, result, trains=bool(wanted)))
    yield outcome._replace(op=trial.op)
    if not wanted or outcome.status != "passed":
        return

    outputs = tuple(result) if isinstance(result, tuple) else (result,)
    arrays = case.grads(outputs)
    for array in arrays:
        inputs.add(array)
    grads = [array.view(inputs.buffers[array.name]) for array in arrays]
    found = guarded(f"{trial.op}_backward", lambda: differentiate(outputs, grads, wanted))
    with torch.no_grad():
        run = references.Pass(twin, originals, outputs_of(outputs), grads, found)
        yield from map(_judge, references.BACKWARD[trial.op](trial.op, run))


def _judge(comparison: references.Comparison) -> Outcome:
    """A pass waits for the GPU only once, since each wait lasts until the other workers have had their turns on it."""
    op, kernel, outputs, expected = comparison
    pairs: list[tuple[Any, Expected]] = [(outputs[x.output], x) for x in expected if outputs[x.output] is not None]
    if all(output[piece.where].shape == piece.value.shape for output, piece in pairs):
        within = [(distances(output[piece.where], piece) <= 1).all() for output, piece in pairs]
        if not within or bool(torch.stack(within).all()):
            return Outcome("passed", op, kernel)
    verdicts = ((compare(output, [piece]), piece.output) for output, piece in pairs)
    verdict, number = next(one for one in verdicts if not one[0].passed)
    reason = f"{verdict.fault}, in output {number}; the worst error is {verdict.error:.3g} bounds"
    return Outcome("failed", op, kernel, reason)
