"""A `.cu` file as a Kernel of an op."""

import itertools
from typing import Any, NamedTuple

from warpsmith.runtime import registry
from warpsmith.runtime.cpu import toolchain
from warpsmith.runtime.cuda import binding, nvrtc
from warpsmith.runtime.cuda.source import Source
from warpsmith.runtime.device import Device, package_fault
from warpsmith.runtime.kernel import Kernel, Settings
from warpsmith.runtime.plan import Plan


def compiler_fault(device: Device) -> str | None:
    return toolchain.fault() if device.emulated else nvrtc.fault(device)


class CudaKernel(Kernel[Any, Any]):
    """Its settings are the file's tunable constants, in lower case."""

    def __init__(self, op: str, name: str, source: Source) -> None:
        self.op, self.name, self.source, self.summary = op, name, source, source.summary
        self._tunables = {constant.lower(): tunable for constant, tunable in source.tunables.items()}
        self.config_type = NamedTuple("Config", [(key, int) for key in self._tunables])  # type: ignore[misc, assignment]

    def suits(self, dtype: str) -> bool:
        return binding.takes_dtype(self.source, registry.find_spec(self.op).dtypes[dtype])

    def refusal(self, problem: Any, device: Device) -> str | None:
        return self.refusal_under({}, problem, device)

    def refusal_under(self, settings: Settings, problem: Any, device: Device) -> str | None:
        if fault := package_fault():
            return fault
        try:
            self.plan(problem, self.configure(problem, device, settings), device)
        except NotImplementedError as refusal:
            return None if problem.is_empty else str(refusal)
        return compiler_fault(device)

    def configure(self, problem: Any, device: Device, settings: Settings) -> Any:
        for key, value in settings.items():
            if value not in (values := self._tunables[key].values):
                raise ValueError(f"kernel {self.name!r} takes {key} from {list(values)}, not {value}")
        return self.config_type(**{key: tunable.default for key, tunable in self._tunables.items()} | dict(settings))

    def configs(self, problem: Any, device: Device) -> list[Any]:
        every = itertools.product(*(tunable.values for tunable in self._tunables.values()))
        return [config for config in map(self.config_type._make, every) if self._takes(problem, config, device)]

    def plan(self, problem: Any, config: Any, device: Device) -> Plan:
        wanted = {binding.buffer_name(one) for one in self.source.parameters}
        wanted |= {name.lower() for _, name in self.source.template}
        plan, form = registry.find_spec(self.op).form(problem, device, wanted)
        binding.add_launch(plan, self.source, dict(zip(self.source.tunables, config, strict=True)), form)
        return plan

    def _takes(self, problem: Any, config: Any, device: Device) -> bool:
        try:
            self.plan(problem, config, device)
        except (NotImplementedError, ValueError):
            return False
        return True
