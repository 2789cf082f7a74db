"""A `.cu` file as a Kernel of an op."""

from typing import Any

from warpsmith.runtime import registry
from warpsmith.runtime.cpu import toolchain
from warpsmith.runtime.cuda import binding, nvrtc
from warpsmith.runtime.cuda.source import Source
from warpsmith.runtime.device import Device, package_fault
from warpsmith.runtime.form import Form
from warpsmith.runtime.kernel import DeclaredKernel, Settings
from warpsmith.runtime.plan import Plan


def compiler_fault(device: Device) -> str | None:
    return toolchain.fault() if device.emulated else nvrtc.fault(device)


class CudaKernel(DeclaredKernel):
    def __init__(self, op: str, name: str, source: Source) -> None:
        super().__init__(op, name, source.summary, source.tunables, source.text)
        self.source = source

    def suits(self, dtype: str) -> bool:
        return dtype != "tf32" and binding.takes_dtype(self.source, registry.find_spec(self.op).dtypes[dtype])

    def compiler_fault(self, device: Device) -> str | None:
        return compiler_fault(device)

    def refusal_under(self, settings: Settings, problem: Any, device: Device) -> str | None:
        return package_fault() or super().refusal_under(settings, problem, device) or self.compiler_fault(device)

    def form(self, problem: Any, device: Device) -> tuple[Plan, Form]:
        wanted = {binding.buffer_name(one) for one in self.source.parameters}
        wanted |= {name.lower() for _, name in self.source.template}
        return registry.find_spec(self.op).form(problem, device, wanted)

    def plan(self, problem: Any, config: Any, device: Device) -> Plan:
        plan, form = self.form(problem, device)
        binding.add_launch(plan, self.source, dict(zip(self.tunables, config, strict=True)), form)
        return plan
