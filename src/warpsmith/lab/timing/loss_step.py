"""A loss's forward and backward pass together, since it may move work from one to the other."""

import functools
from collections.abc import Callable, Iterable

import torch

from warpsmith.lab.correctness.checker import verify
from warpsmith.lab.results.records import Record
from warpsmith.lab.timing.jobs import Job
from warpsmith.runtime import registry
from warpsmith.runtime.spec import Call, Expected

Step = Callable[[], tuple[torch.Tensor, ...]]  # returns the gradients


def step_of(call: Call, grad: torch.Tensor | None = None) -> Step:
    args = [x.detach().requires_grad_(x.is_floating_point()) for x in call.args]
    forward, leaves = call.but(*args).bound(), [x for x in args if x.requires_grad]
    return lambda: torch.autograd.grad(forward(), leaves, grad)


def peer_step(job: Job, call: Call) -> Step:
    layer, function = job.spec.as_layer(call)
    return step_of(layer._replace(function=torch.compile(function, fullgraph=True, dynamic=False)))


class Gradients:
    """The backward op's spec makes the same inputs from the same case, and so its reference serves."""

    def __init__(self, job: Job, place: torch.device) -> None:
        self.spec = registry.find_spec(f"{job.spec.name}_backward")
        self.call = self.spec.make(job.cases[0], place)
        self.reference: Callable[[], Iterable[Expected]] = functools.cache(lambda: list(self.spec.expected(self.call)))

    def check(self, call: Call, record: Record) -> None:
        """Adds their verdict to that on the loss."""
        if record.passed:
            verdict = verify(self.spec, self.call, step_of(call, self.call.kwargs["grad"])(), self.reference)
            record.passed, record.note = verdict.passed, verdict.fault
            record.error = verdict.share and max(verdict.share, record.error or 0)


def extra_bytes(step: Step) -> int:
    """The most memory that it holds beyond its inputs and gradients."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients = step()
    return torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in gradients)
