"""What a `.cu` file declares: its one kernel and `launch`, or a host function `run`; and what can be tuned."""

import contextlib
import functools
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from warpsmith.runtime import files
from warpsmith.runtime.cuda import expressions
from warpsmith.runtime.cuda.expressions import Lookup
from warpsmith.runtime.cuda.geometry import LaunchFunction
from warpsmith.runtime.kernel import Tunable

# The first name of each dtype is the one that a template is given.
DTYPES = {
    "float": torch.float32,
    "half": torch.float16,
    "__half": torch.float16,
    "__nv_bfloat16": torch.bfloat16,
    "nv_bfloat16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "double": torch.float64,
    "int": torch.int32,
    "int64_t": torch.int64,
    "uint8_t": torch.uint8,
    "int8_t": torch.int8,
    "int16_t": torch.int16,
    "bool": torch.bool,
    **dict.fromkeys(("unsigned char", "uchar"), torch.uint8),
    **dict.fromkeys(("char", "signed char"), torch.int8),
    **dict.fromkeys(("short", "unsigned short", "uint16_t"), torch.int16),
    **dict.fromkeys(("int32_t", "unsigned", "unsigned int", "uint", "uint32_t"), torch.int32),
    **dict.fromkeys(("long", "long long", "unsigned long", "unsigned long long", "size_t", "uint64_t"), torch.int64),
}
_ANY_FLOAT = (torch.float32, torch.float16, torch.bfloat16)
_CONCEPTS = {"typename": _ANY_FLOAT, "class": _ANY_FLOAT, "Float16": _ANY_FLOAT[1:]}

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:[^"\\\n]|\\.)*")', re.DOTALL)
_TUNABLE = re.compile(r"^(constexpr int (\w+) = )(\d+)(; *// *tune: *(\d+(?:, *\d+)*))", re.MULTILINE)
_ATTRIBUTE = r"__(?:launch_bounds|cluster_dims|maxnreg)__\s*\((?:[^()]|\([^()]*\))*\)"
_TEMPLATE = r"(?:template\s*<([^<>]*)>\s*)?"
_KERNEL = re.compile(
    rf'{_TEMPLATE}(?:(?:extern\s+"C"|static|{_ATTRIBUTE})\s+)*__global__\s+(?:(?:void|{_ATTRIBUTE})\s*)+'
    r"(\w+)\s*\(((?:[^()]|\([^()]*\))*)\)"
)
_HOST = re.compile(
    rf'{_TEMPLATE}(?:(?:extern\s+"C"|static|inline)\s+)*(?:void|cudaError_t)\s+(run)\s*\(([^()]*cudaStream_t[^()]*)\)'
)
_WORKSPACE_SIZE = re.compile(rf"{_TEMPLATE}(?:(?:static|inline|constexpr)\s+)*size_t\s+workspace_size\s*\(([^()]*)\)")
_LAUNCH = re.compile(r"\bLaunch\s+launch\s*\(([^()]*)\)\s*\{")
_QUALIFIERS = re.compile(r"\b(?:const|volatile|__restrict__|__restrict|__grid_constant__)\b")


class Parameter(NamedTuple):
    name: str
    kind: str  # "pointer", "map" or "value"
    type: str  # of the value, or of the elements
    read_only: bool = False
    box: tuple[str, ...] = ()  # of a map, as expressions


class Source:
    """Raises ValueError, with the file and line, for a file that is not in this form."""

    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text = path, text
        self.summary = text.partition("\n")[0].removeprefix("//").strip() if text.startswith("//") else ""
        self.tunables = {
            found[2]: Tunable(int(found[3]), tuple(sorted({int(found[3]), *map(int, found[5].split(","))})))
            for found in _TUNABLE.finditer(text)
        }
        self._code, self.flags = without_comments(text), nvcc_flags(text)
        self.options = [_options(line) for line in re.findall(r"^// *tune: *(\w+ *=.*)", text, re.MULTILINE)]
        self.workspace_parameters: list[Parameter] | None = None
        self.workspace_is_template = False
        host = _HOST.search(self._code)
        self.has_host_code = host is not None
        if len(entries := [host] if host else list(_KERNEL.finditer(self._code))) != 1:
            raise ValueError(
                f"{path} must define one __global__ function, and has {len(entries)}. "
                "For several, launch them from a host function `run` that takes a cudaStream_t, "
                f"or give one's launch: '{path.name}::NAME<<<grid, block>>>(arguments)'"
            )
        template, self.name, parameters = entries[0].groups("")
        self.kernel_position = entries[0].start(2)
        with self.reading(f"the parameters of {self.name}", self.kernel_position):
            declared = [one.partition("=") for one in _split(template)]
            self.template = [_declaration(one) for one, _, _ in declared]
            self.template_defaults = {_declaration(one)[1]: value.strip() for one, _, value in declared if value}
            self.parameters = parameters_in(parameters)
            if host and (sized := _WORKSPACE_SIZE.search(self._code)):
                self.workspace_is_template = bool(sized[1])
                self.workspace_parameters = parameters_in(sized[2])
        self.has_launch = not host or _LAUNCH.search(self._code) is not None
        if self.has_launch:
            self._read_launch()

    def _read_launch(self) -> None:
        if not (launch := _LAUNCH.search(self._code)):
            raise ValueError(f"{self.path} must say how its kernel is launched, in `constexpr Launch launch(...)`")
        self.launch_position = launch.start()
        with self.reading("launch", launch.start()):
            self.launch = LaunchFunction(launch[1], self._code[launch.end() :])

    @classmethod
    def read(cls, path: Path) -> "Source":
        return cls(path, files.read_text(path))

    @property
    def type_parameters(self) -> dict[str, tuple[torch.dtype, ...]]:
        """The dtypes that each of the template's types may be."""
        return {name: _CONCEPTS[kind] for kind, name in self.template if kind in _CONCEPTS}

    def with_settings(self, settings: Mapping[str, int]) -> str:
        """The text with other values for its tunable constants."""
        return _TUNABLE.sub(lambda found: f"{found[1]}{settings.get(found[2], found[3])}{found[4]}", self.text)

    def constants(self, settings: Mapping[str, int], types: Mapping[str, torch.dtype]) -> Lookup:
        """Looks up the integers that are defined outside any function."""
        dtypes = DTYPES | dict(types)

        @functools.cache
        def look(name: str) -> int:
            fact, *about = re.findall(r"[\w.:]+", name)
            if about and all(one in dtypes for one in about):
                return dtypes[about[0]].itemsize if fact == "sizeof" else dtypes[about[0]] == dtypes[about[1]]
            if name in settings:
                return settings[name]
            if len(definitions := self._definitions.get(name, [])) != 1:
                raise SyntaxError(f"{name} must be an integer that this file defines once, outside any function")
            return expressions.parse(definitions[0]).value(look)

        return look

    def broken_assertion(self, constant: Lookup) -> str | None:
        """The first static_assert outside a function that fails. Those beyond us are left to the compiler."""
        for test, message in re.findall(r'^static_assert\(([^";]*?)(?:,\s*"(.*)")?\);', self._code, re.MULTILINE):
            with contextlib.suppress(SyntaxError, ZeroDivisionError):
                if not expressions.parse(test).value(constant):
                    return message or f"{test} is false"
        return None

    @contextlib.contextmanager
    def reading(self, what: str, position: int) -> Iterator[None]:
        try:
            yield
        except (SyntaxError, ZeroDivisionError, RecursionError) as error:
            line = self._code.count("\n", 0, position) + 1
            raise ValueError(f"{self.path}:{line}: cannot read {what}: {error}") from None

    @functools.cached_property
    def _definitions(self) -> dict[str, list[str]]:
        outside, count = re.subn(r"\{[^{}]*\}", ";", self._code)
        while count:
            outside, count = re.subn(r"\{[^{}]*\}", ";", outside)
        pairs = re.findall(r"^[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]+(.+)", self._code, re.MULTILINE)
        for declarations in re.findall(r"\bconst(?:expr)?\s+(?:\w+\s+)+(\w+\s*=[^;]*);", outside):
            pairs += [one.split("=", 1) for one in _split(declarations, "()") if "=" in one]
        found: dict[str, list[str]] = {}
        for name, value in pairs:
            found.setdefault(name.strip(), []).append(value)
        return found


def without_comments(text: str) -> str:
    """They become blanks, so that a position is still one in the file."""
    return _COMMENT_OR_STRING.sub(lambda found: found[1] or re.sub(".", " ", found[0]), text)


def nvcc_flags(text: str) -> list[str]:
    return [flag for line in re.findall(r"^// *nvcc:(.*)", text, re.MULTILINE) for flag in shlex.split(line)]


def is_in_our_form(code: str) -> bool:
    return bool(_LAUNCH.search(code) or _HOST.search(code))


def kernel_names(code: str) -> list[str]:
    return list(dict.fromkeys(found[2] for found in _KERNEL.finditer(code)))


def parameters_in(text: str) -> list[Parameter]:
    """Raises SyntaxError for one that is not a type and a name."""
    return [_parameter(one.partition("=")[0]) for one in _split(text)]


def _options(line: str) -> dict[str, Tunable]:
    """From "order = m, n; band = 8, 4". The first value of each is its default."""
    found = {}
    for name, _, text in (part.partition("=") for part in line.split(";") if part.strip()):
        words = [word.strip() for word in text.split(",")]
        values = tuple(map(int, words)) if all(map(str.isdecimal, words)) else tuple(words)
        found[name.strip()] = Tunable(values[0], values)
    return found


def _split(text: str, brackets: str = "()<>") -> list[str]:
    """At the commas that are outside all brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in brackets[::2]) - (character in brackets[1::2])
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def _declaration(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"\s*(\S.*?)\s*\b(\w+)\s*", text, re.DOTALL)):
        raise SyntaxError(f"{text!r} is not a type and a name")
    return " ".join(found[1].split()), found[2]


def _parameter(text: str) -> Parameter:
    kind, name = _declaration(_QUALIFIERS.sub(" ", text))
    if tensor_map := re.fullmatch(r"TensorMap\s*<(.*)>", kind):
        element, *box = _split(tensor_map[1])
        return Parameter(name, "map", element, box=tuple(box))
    if kind.endswith("*"):
        return Parameter(name, "pointer", kind.rstrip("* "), "const" in text.partition("*")[0].split())
    return Parameter(name, "value", kind)
