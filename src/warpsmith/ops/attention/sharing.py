"""Lets several forward passes with one mask share its summary, if their caller vouches that the mask stays as it is."""

import contextvars
import functools
from collections.abc import Sequence
from typing import Any

import torch

from warpsmith.ops.attention.summary import attention_classify, attention_list
from warpsmith.runtime.arguments import Leaf, Pointer, split, with_slots
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.program import Launch, Runner
from warpsmith.runtime.torch_state import allocator, raw_stream_getter

Summaries = dict[Any, list[torch.Tensor]]  # of one mask: the buffers of each plan, on each stream

# Set it around a call, to those of that call's mask. The call adds its own summary if that is not among them.
known_summaries: contextvars.ContextVar[Summaries | None] = contextvars.ContextVar("known_summaries", default=None)


def sharing(plan: Plan) -> Plan:
    return _SharingPlan(plan) if any(map(_summarises, plan.launches)) else plan


def _summarises(launch: Launch) -> bool:
    function = getattr(launch.program, "function", None)
    return function is attention_classify or function is attention_list


class _SharingPlan(Plan):
    """For a shared summary, the buffers that hold it become operands, so that they outlive the call."""

    def __init__(self, plan: Plan) -> None:
        vars(self).update(vars(plan))

    def load(self) -> Runner:
        alone, place = super().load(), self.device.place
        kept = self._slots_of_summary()
        allocate = allocator(place, [((self.scratch[slot - self.operands],), (1,), torch.uint8) for slot in kept])
        current_stream = (lambda _: None) if self.device.emulated else raw_stream_getter()

        @functools.cache
        def runner(summarises: bool) -> Runner:
            return self._taking(kept, [one for one in self.launches if summarises or not _summarises(one)]).load()

        def run(operands: Sequence[Any]) -> Any:
            known = known_summaries.get()
            if known is None:
                return alone(operands)
            key = (alone, current_stream(place.index))
            if key in known:
                return runner(False)((*operands, *known[key]))
            buffers = allocate()
            runner(True)((*operands, *buffers))
            known[key] = buffers
            return None

        return run

    def _slots_of_summary(self) -> list[int]:
        leaves: list[Leaf] = []
        for launch in filter(_summarises, self.launches):
            split(launch.arguments, leaves)
        return sorted({one.slot for one in leaves if isinstance(one, Pointer) and one.slot >= self.operands})

    def _taking(self, kept: list[int], launches: list[Launch]) -> Plan:
        """A plan of these launches, whose last operands are the `kept` buffers."""
        plan = Plan(self.device, self.operands + len(kept))
        slots = list(range(self.operands))
        for slot, size in enumerate(self.scratch, self.operands):
            slots.append(self.operands + kept.index(slot) if slot in kept else plan.allocate(size))
        plan.launches = [one._replace(arguments=with_slots(one.arguments, slots)) for one in launches]
        return plan
