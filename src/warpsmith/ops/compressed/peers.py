"""A peer of the products by Packed operands, which keeps them in a form of its own."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Kernel, NoConfig
from warpsmith.runtime.plan import LibraryPlan, Plan
from warpsmith.runtime.problem import Problem
from warpsmith.runtime.replay import stamps

_last: list[Any] = []  # at most one prepared call, with the arguments that it was made from


class PreparedPeer(Kernel[Problem, NoConfig]):
    config_type = NoConfig

    @abstractmethod
    def prepare(self, given: dict[str, Any]) -> Callable[[], Any]:
        """From the op's arguments to the call that is timed."""

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if len(problem.first.shape) != 2 or any(problem.operands("bias c")) or problem.activation:
            return "it is the peer for a plain product of matrices"
        return None

    def plan(self, problem: Problem, config: NoConfig, device: Device) -> Plan:
        names = [*(name for name, _ in problem.tensors), *problem.scalars]

        def run(operands: Sequence[Any]) -> Any:
            arguments = dict(zip(names, operands, strict=False))
            if arguments["alpha"] != 1:
                raise NotImplementedError(f"kernel {self.name!r} takes no alpha")
            if _last[:1] != [key := [self, problem, *stamps(arguments)]]:
                _last[:] = key, arguments, self.prepare(arguments | dict(problem.modes))
            return _last[2]()

        return LibraryPlan(device, run)
