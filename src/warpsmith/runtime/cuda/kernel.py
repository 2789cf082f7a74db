"""A `.cu` file as a Kernel of an op."""

from typing import Any

from warpsmith.runtime import registry
from warpsmith.runtime.cuda import binding, nvrtc
from warpsmith.runtime.cuda.source import Source
from warpsmith.runtime.device import Device, package_refusal
from warpsmith.runtime.emulator import toolchain
from warpsmith.runtime.form import Form
from warpsmith.runtime.kernel import DeclaredKernel, Settings
from warpsmith.runtime.plan import Plan


def compiler_refusal(device: Device) -> str | None:
    return nvrtc.refusal(device) or (toolchain.refusal() if device.emulated else None)


class CudaKernel(DeclaredKernel):
    def __init__(self, op: str, name: str, source: Source) -> None:
        self.source, self.options = source, source.options
        tunables = source.tunables | {key: one for group in source.options for key, one in group.items()}
        super().__init__(op, name, source.summary, tunables, source.text)

    def suits(self, dtype: str) -> bool:
        is_precision = dtype in ("tf32", "split")
        return not is_precision and binding.takes_dtype(self.source, registry.find_spec(self.op).dtypes[dtype])

    def takes(self, option: str) -> bool:
        return any(one.name.lower() == option for one in self.source.parameters)

    def compiler_refusal(self, device: Device) -> str | None:
        return compiler_refusal(device)

    def refusal_under(self, settings: Settings, problem: Any, device: Device) -> str | None:
        return (
            package_refusal()
            or self.missing()
            or super().refusal_under(settings, problem, device)
            or self.compiler_refusal(device)
        )

    def bind(self, problem: Any, config: Any, device: Device) -> tuple[Plan, Form, dict[str, int]]:
        """A plan with any copies, the form with this config's options among its integers, and its constants."""
        wanted = {binding.buffer_name(one) for one in self.source.parameters}
        wanted |= {name.lower() for _, name in self.source.template}
        if self.source.has_launch:
            wanted |= {name.lower() for name in self.source.launch.sizes}
        plan, form = registry.find_spec(self.op).form(problem, device, wanted)
        chosen = dict(zip(self.tunables, config, strict=True))
        options = {
            key.lower(): one.values.index(chosen[key]) if isinstance(one.default, str) else chosen[key]
            for group in self.options
            for key, one in group.items()
        }
        return (
            plan,
            form._replace(integers={**form.integers, **options}),
            {key: chosen[key] for key in self.source.tunables},
        )

    def plan(self, problem: Any, config: Any, device: Device) -> Plan:
        plan, form, constants = self.bind(problem, config, device)
        binding.add_launch(plan, self.source, constants, form)
        return plan
