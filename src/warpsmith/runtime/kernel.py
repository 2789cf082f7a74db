"""A Kernel is a named way to solve an op's problems: ours, a peer's or a lesson's alike."""

import contextlib
import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from warpsmith.runtime.device import Device
from warpsmith.runtime.files import is_file, split_call
from warpsmith.runtime.plan import Plan

# A Problem is a frozen, hashable description of one call: shapes, strides, dtypes, alignment and modes.
# Its `is_empty` says that there is nothing to write, so that no kernel need provide for that.
Problem = TypeVar("Problem")

# A config is a NamedTuple of integers and strings.
Config = TypeVar("Config", bound=tuple[Any, ...])
Settings = Mapping[str, Any]

MOST_CONFIGS = 4096


class NoConfig(NamedTuple):
    """The config of a kernel that has nothing to set."""


class Kernel(ABC, Generic[Problem, Config]):
    """All of its methods are pure: none needs a GPU, compiles or times anything."""

    name: str
    summary: str
    config_type: type[Config]

    @property
    def identity(self) -> str:
        """What a tuned config is filed under."""
        return self.name

    @abstractmethod
    def refusal(self, problem: Problem, device: Device) -> str | None:
        """Why it cannot solve `problem` on `device`, or None."""

    def refusal_under(self, settings: Settings, problem: Problem, device: Device) -> str | None:
        """The same, for a kernel whose settings can change the answer."""
        return self.refusal(problem, device)

    def takes(self, option: str) -> bool:
        """Whether it heeds this argument of its op, or with "strides", the strides of its tensors."""
        return True

    def missing(self) -> str | None:
        """What must be installed before it can run on any device."""
        return None

    def suits(self, dtype: str) -> bool:
        """Whether a benchmark of a case with this dtype should list it without being asked."""
        return dtype not in ("fp8", "split")

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        """The configs worth trying."""
        return [self.configure(problem, device, {})]

    def variations(self, config: Config) -> list[Settings]:
        """Changes that are worth trying to a config that has done well. Not all need be valid."""
        return []

    def configure(self, problem: Problem, device: Device, settings: Settings) -> Config:
        """The config that it expects to be fastest among those with `settings`. Bad ones raise ValueError."""
        return self.config_type(**settings)

    @abstractmethod
    def plan(self, problem: Problem, config: Config, device: Device) -> Plan: ...


class Tunable(NamedTuple):
    default: Any  # an integer, or a word
    values: tuple[Any, ...]

    def check(self, kernel: str, key: str, value: Any) -> None:
        if value not in self.values:
            raise ValueError(f"kernel {kernel!r} takes {key} from {list(self.values)}, not {value}")


class DeclaredKernel(Kernel[Any, Any]):
    """A kernel in a file that declares its own settings. Their names are used in lower case.

    Its `plan` raises NotImplementedError for a problem that it refuses.
    """

    options: Sequence[Mapping[str, Tunable]] = ()  # the settings that need no compile, in groups to vary together

    def __init__(self, op: str, name: str, summary: str, tunables: Mapping[str, Tunable], text: str) -> None:
        self.op, self.name, self.summary, self.tunables = op, name, summary, tunables
        self._digest = hashlib.sha256(text.encode()).hexdigest()[:12]
        self._settings = {key.lower(): tunable for key, tunable in tunables.items()}
        self.config_type = NamedTuple("Config", [(key, type(one.default)) for key, one in self._settings.items()])  # type: ignore[misc, assignment]

    @property
    def identity(self) -> str:
        return f"{Path(split_call(self.name)[0]).name}@{self._digest}" if is_file(self.name) else self.name

    def refusal(self, problem: Any, device: Device) -> str | None:
        return self.refusal_under({}, problem, device)

    def refusal_under(self, settings: Settings, problem: Any, device: Device) -> str | None:
        try:
            self.plan(problem, self.configure(problem, device, settings), device)
        except NotImplementedError as refusal:
            return None if problem.is_empty else str(refusal)
        return None

    def configure(self, problem: Any, device: Device, settings: Settings) -> Any:
        for key, value in settings.items():
            if key not in self._settings:
                raise ValueError(f"kernel {self.name!r} sets {key}, which its file does not mark as one to tune")
            self._settings[key].check(self.name, key, value)
        return self.config_type(**{key: tunable.default for key, tunable in self._settings.items()} | dict(settings))

    def configs(self, problem: Any, device: Device) -> list[Any]:
        varied = {key.lower() for group in self.options for key in group}
        choices = [[one.default] if key in varied else one.values for key, one in self._settings.items()]
        if (count := math.prod(map(len, choices))) > MOST_CONFIGS:
            raise ValueError(f"{self.name} declares {count:,} configs, and the limit is {MOST_CONFIGS}")
        found = []
        for config in map(self.config_type._make, itertools.product(*choices)):
            with contextlib.suppress(NotImplementedError, ValueError):
                self.plan(problem, config, device)
                found.append(config)
        return found

    def variations(self, config: Any) -> list[Settings]:
        return [
            dict(zip(map(str.lower, group), values, strict=True))
            for group in self.options
            for values in itertools.product(*(one.values for one in group.values()))
        ]


class Choice(NamedTuple):
    kernel: Kernel[Any, Any]
    config: Any
    reason: str

    def plan(self, problem: Any, device: Device) -> Plan:
        return Plan(device, 0) if problem.is_empty else self.kernel.plan(problem, self.config, device)


def selector(name: str, config: Settings) -> str:
    """The `kernel=` argument for a kernel with these settings."""
    return f"{name}:{format_settings(config)}" if config else name


def format_settings(config: Settings) -> str:
    return ",".join(f"{key}={value}" for key, value in config.items())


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


class Route(NamedTuple):
    """Where a call goes: to a kernel, or, with no `choice`, to PyTorch for `reason`."""

    reason: str
    choice: Choice | None = None
    problem: Any = None
    device: Device | None = None
    copies: tuple[str, ...] = ()  # those made before any kernel sees the operands
