"""A Kernel is a named way to solve an op's problems: ours, a peer's or a lesson's alike."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from warpsmith.runtime.device import Device
from warpsmith.runtime.plan import Plan

# A Problem is a frozen, hashable description of one call: shapes, strides, dtypes, alignment and modes.
# Its `is_empty` says that there is nothing to write, so that no kernel need provide for that.
Problem = TypeVar("Problem")

# A config is a NamedTuple of integers and strings.
Config = TypeVar("Config", bound=tuple[Any, ...])
Settings = Mapping[str, Any]


class NoConfig(NamedTuple):
    """The config of a kernel that has nothing to set."""


class Kernel(ABC, Generic[Problem, Config]):
    """All of its methods are pure: none needs a GPU, compiles or times anything."""

    name: str
    summary: str
    config_type: type[Config]

    @abstractmethod
    def refusal(self, problem: Problem, device: Device) -> str | None:
        """Why it cannot solve `problem` on `device`, or None."""

    def refusal_under(self, settings: Settings, problem: Problem, device: Device) -> str | None:
        """The same, for a kernel whose settings can change the answer."""
        return self.refusal(problem, device)

    def suits(self, dtype: str) -> bool:
        """Whether a benchmark of a case with this dtype should list it without being asked."""
        return dtype != "fp8"

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        """The configs worth trying."""
        return [self.configure(problem, device, {})]

    def configure(self, problem: Problem, device: Device, settings: Settings) -> Config:
        """The config that it expects to be fastest among those with `settings`. Bad ones raise ValueError."""
        return self.config_type(**settings)

    @abstractmethod
    def plan(self, problem: Problem, config: Config, device: Device) -> Plan: ...


class Choice(NamedTuple):
    kernel: Kernel[Any, Any]
    config: Any
    reason: str

    def plan(self, problem: Any, device: Device) -> Plan:
        return Plan(device, 0) if problem.is_empty else self.kernel.plan(problem, self.config, device)


def selector(name: str, config: Settings) -> str:
    """The `kernel=` argument for a kernel with these settings."""
    settings = ",".join(f"{key}={value}" for key, value in config.items())
    return f"{name}:{settings}" if settings else name


def parse_settings(kernel: Kernel[Any, Any], text: str) -> Settings:
    """Reads "tile_m=128,order=n" against the fields of the kernel's config."""
    types = kernel.config_type.__annotations__
    settings: dict[str, int | str] = {}
    for item in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        if key not in types:
            raise ValueError(f"kernel {kernel.name!r} has no setting {key!r}; it has {list(types) or 'none'}")
        if types[key] is int and not (value.isdecimal() and int(value) > 0):
            raise ValueError(f"{key} must be a positive integer, got {value!r}")
        settings[key] = types[key](value)
    return settings
