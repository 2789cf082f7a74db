"""The `launch` function of a `.cu` file: how its kernel is launched on a problem, or why it is not.

Its body is a row of `const int name = ...;` and `if (...) return refuse("why");`, and then
`return {.grid = ..., .block = ...};`. The C++ side of it is in `warpsmith/launch.cuh`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from warpsmith.runtime.cuda.expressions import INTEGER_TYPES, Expression, Lookup, Parser
from warpsmith.runtime.device import Device
from warpsmith.runtime.program import Grid

MOST_BLOCKS = (2**31 - 1, 65535, 65535)
MOST_THREADS = 1024


class Geometry(NamedTuple):
    grid: Grid = (1, 1, 1)
    block: Grid = (1, 1, 1)
    shared: int = 0  # bytes of dynamic shared memory
    workspace: int = 0  # bytes of global memory
    zeroed: int = 0  # how many of those begin as zeros

    def refusal(self, device: Device) -> str | None:
        if not all(0 < blocks <= most for blocks, most in zip(self.grid, MOST_BLOCKS, strict=True)):
            return f"its grid would be {self.grid}, and CUDA allows from 1 to {MOST_BLOCKS}"
        if min(self.block) < 1 or self.block[0] * self.block[1] * self.block[2] > MOST_THREADS:
            return f"its block would be {self.block}, and CUDA allows from 1 to {MOST_THREADS} threads"
        if not 0 <= self.shared <= device.shared_bytes:
            return f"it asks for {self.shared} bytes of shared memory, and {device.name} has {device.shared_bytes}"
        if not 0 <= self.zeroed <= self.workspace:
            return f"it asks for {self.zeroed} zeroed bytes in a workspace of {self.workspace}"
        return None


class _Refusal(NamedTuple):
    when: Expression
    reason: str


class _Local(NamedTuple):
    name: str
    value: Expression


class LaunchFunction:
    def __init__(self, parameters: str, body: str) -> None:
        declared = [text.replace("&", " ").split() for text in parameters.split(",") if text.strip()]
        self.sizes = [words[-1] for words in declared if "Gpu" not in words]
        self._gpu = next((words[-1] for words in declared if "Gpu" in words), "gpu")
        self._steps: list[_Refusal | _Local] = []
        parser = Parser(body)
        while not parser.accept("return"):
            self._steps += [_refusal(parser)] if parser.accept("if") else _locals(parser)
        self._fields = _fields(parser)

    def __call__(self, sizes: Sequence[int], device: Device, constant: Lookup) -> Geometry | str:
        """The geometry, or the reason for refusing with the values at fault."""
        facts = {"arch": device.arch, "sms": device.sms, "shared": device.shared_bytes}
        values = {f"{self._gpu}.{name}": value for name, value in facts.items()}
        values |= zip(self.sizes, sizes, strict=True)

        def look(name: str) -> int:
            return values[name] if name in values else constant(name)

        for step in self._steps:
            if isinstance(step, _Local):
                values[step.name] = step.value.value(look)
            elif step.when.value(look):
                return f"{step.reason}{self._at_fault(step.when, values, device)}"
        found: dict[str, Any] = {}
        for name, parts in self._fields.items():
            numbers = [part.value(look) for part in parts]
            found[name] = (*numbers, 1, 1)[:3] if name in ("grid", "block") else numbers[0]
        geometry = Geometry(**found)
        return geometry.refusal(device) or geometry

    def _at_fault(self, test: Expression, values: Mapping[str, int], device: Device) -> str:
        gpu = f"{device.name} is sm_{device.arch}"
        names = [name for name in dict.fromkeys(test.names) if name in values]
        facts = [gpu if name == f"{self._gpu}.arch" else f"{name} = {values[name]}" for name in names]
        return f" ({', '.join(facts)})" if facts else ""


def _refusal(parser: Parser) -> _Refusal:
    parser.expect("(")
    when = parser.expression()
    parser.expect(")")
    braced = parser.accept("{")
    parser.expect("return", "refuse", "(")
    reason = parser.take().strip('"')
    parser.expect(")", ";", *["}"] * braced)
    return _Refusal(when, reason)


def _locals(parser: Parser) -> list[_Local]:
    keywords = INTEGER_TYPES | {"const", "constexpr", "auto", "bool"}
    if parser.peek() not in keywords:
        raise SyntaxError(f"a statement here begins with if, return or an integer type, not {parser.peek()!r}")
    while parser.peek() in keywords:
        parser.take()
    found: list[_Local] = []
    while not found or parser.accept(","):
        name = parser.take()
        parser.expect("=")
        found.append(_Local(name, parser.expression()))
    parser.expect(";")
    return found


def _fields(parser: Parser) -> dict[str, list[Expression]]:
    parser.accept("Launch")
    parser.expect("{")
    fields = {}
    while not parser.accept("}"):
        parser.expect(".")
        if (name := parser.take()) not in Geometry._fields:
            raise SyntaxError(f"a Launch has the fields {', '.join(Geometry._fields)}, and no {name}")
        parser.expect("=")
        braced = parser.accept("{")
        fields[name] = [parser.expression()]
        while braced and len(fields[name]) < 3 and parser.accept(","):
            fields[name].append(parser.expression())
        parser.expect(*["}"] * braced)
        parser.accept(",")
    parser.expect(";")
    return fields
