"""Finds what a function may read besides its arguments, so that a trace is trusted only while all of that stays.

That is every attribute, global and closure cell that the code names, in whatever it can reach. They are written down
as one Python expression, which takes a microsecond to check, and which all modules of one kind satisfy.
"""

import enum
import functools
import logging
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from warpsmith.nn.graphs.tracing import UntraceableError
from warpsmith.nn.patches import is_unwatched, own_class

Module = torch.nn.Module

_VALUES = (type(None), bool, int, float, str, torch.dtype, torch.device, enum.Enum)
_PURE_BUILTINS = ("torch", "math", "builtins", "_operator", "_warnings")  # the trace itself gives a warning, once
_TABLES = ("__dict__", "_parameters", "_buffers", "_modules")
_SPYING = {"register_hook", "retain_grad", "stride", "is_contiguous", "data_ptr", "print"}  # no graph shows these

# For a child that is called and not looked into: the attributes that must stay. None for any other child.
Opacity = Callable[[Module], tuple[str, ...] | None]


class Reads:
    """What `function` reads of `module`, which may be None, and of the rest of the program.

    Attributes:
        check: From a module to those of its tensors that the code reads; or None if anything else has changed.
        tensors: Their names.
    """

    def __init__(self, function: Any, module: Module | None, opacity: Opacity) -> None:
        self.module = module
        self.opacity = opacity
        self.names: set[str] = set()
        self.asked: set[str] = set()  # in strings, as for `getattr`, so that their absence matters too
        count = -1
        while count != len(self.names):  # a name in one function may be read of an object that another has reached
            count = len(self.names)
            self._start()
            self._visit(self._constant(function), function)
            if module is not None:
                self._visit_module("module", module)
        if spying := self.names & _SPYING:
            raise UntraceableError(f"it calls {min(spying)}")
        self.check = self._compile()

    def _start(self) -> None:
        self.conditions: list[str] = []
        self.constants: dict[str, Any] = {"is_unwatched": is_unwatched, "Tensor": torch.Tensor}
        self.seen: set[int] = set()
        self.tensors: dict[str, str] = {}
        self.attributes: dict[Module, dict[str, Any]] = {}

    def _compile(self) -> Callable[[Any], tuple[torch.Tensor, ...] | None]:
        found = "".join(f"{path}, " for path in self.tensors.values())
        lines = (
            "def check(module):",
            "    try:",
            f"        return ({found}) if {' and '.join(dict.fromkeys(self.conditions)) or True} else None",
            "    except (AttributeError, KeyError):",
            "        return None",
        )
        exec("\n".join(lines), self.constants)
        return self.constants["check"]

    def _constant(self, x: Any) -> str:
        self.constants[name := f"c{id(x)}"] = x
        return name

    def _visit(self, path: str, x: Any) -> None:
        """`path` is the expression that gives `x`."""
        if _is_value(x):
            self.names |= {x} if isinstance(x, str) and x.isidentifier() else set()  # it may be a key, or a name
            self.conditions.append(f"type({path}) is {self._constant(type(x))} and {path} == {self._constant(x)}")
        elif isinstance(x, dict) and x and all(isinstance(one, type | tuple) for one in x.values()):
            self._visit_registry(path, x)
        elif isinstance(x, list | dict | set):
            raise UntraceableError(f"it reads a {type(x).__name__}, which could change unseen")
        elif isinstance(x, Module):
            self._visit_child(path, x)
        elif isinstance(x, functools.partial):
            self.conditions.append(f"{path}.args == {self._constant(x.args)}")
            self.conditions.append(f"{path}.keywords == {self._constant(dict(x.keywords))}")
            self._visit(f"{path}.func", x.func)
        elif isinstance(x, types.MethodType | staticmethod | classmethod):
            self._visit(f"{path}.__func__", x.__func__)
        elif isinstance(x, property):
            self._visit(f"{path}.fget", x.fget)
        elif callable(x) or isinstance(x, types.ModuleType | torch.Tensor | logging.Logger):
            if path != self._constant(x):
                self.conditions.append(f"{path} is {self._constant(x)}")
            self._visit_shared(x)
        else:
            self._visit_object(path, x)

    def _is_new(self, x: Any) -> bool:
        is_new = id(x) not in self.seen
        self.seen.add(id(x))
        return is_new

    def _visit_shared(self, x: Any) -> None:
        """A function or a Python module. Those of PyTorch and of Python itself are taken on trust."""
        if not self._is_new(x):
            return
        if isinstance(x, types.ModuleType):
            for name in sorted(self.names & vars(x).keys()):
                self._visit(f"{self._constant(x)}.{name}", vars(x)[name])
        elif isinstance(x, types.FunctionType):
            home = x.__globals__.get("__name__", "").partition(".")[0]
            if home not in sys.stdlib_module_names and (home != "torch" or x.__name__ == "forward"):
                self._visit_function(x)
        elif isinstance(x, types.BuiltinFunctionType):
            home = x.__module__ or type(x.__self__).__module__
            if home.partition(".")[0] not in _PURE_BUILTINS:
                raise UntraceableError(f"it calls {x.__name__}")

    def _visit_function(self, function: types.FunctionType) -> None:
        for code in codes_of(function.__code__):
            strings = {one for one in code.co_consts if isinstance(one, str) and one.isidentifier()}
            self.names |= {*code.co_names, *strings}
            if {"getattr", "hasattr"} & set(code.co_names):
                self.asked |= strings
            for name in code.co_names:
                if name in function.__globals__:
                    self._visit(f"{self._constant(function.__globals__)}[{name!r}]", function.__globals__[name])
        for cell in function.__closure__ or ():
            self._visit(f"{self._constant(cell)}.cell_contents", cell.cell_contents)

    def _visit_registry(self, path: str, registry: dict[Any, Any]) -> None:
        """Classes by name, such as those of activations."""
        entries = dict(dict.items(registry))
        self.conditions.append(f"dict.__eq__({path}, {self._constant(entries)}) is True")
        for name in sorted(self.names & entries.keys()):
            kind = entries[name][0] if isinstance(entries[name], tuple) else entries[name]
            self._visit(f"{self._constant(kind)}.forward", getattr(kind, "forward", None))

    def _visit_object(self, path: str, x: Any) -> None:
        """Such as a config."""
        self.conditions.append(f"type({path}) is {self._constant(type(x))}")
        if not self._is_new(x):
            return
        for name in sorted(self.names):
            if hasattr(x, name):
                self._visit(f"{path}.{name}", getattr(x, name))
            elif name in self.asked:
                self.conditions.append(f"not hasattr({path}, {name!r})")

    def _visit_child(self, path: str, child: Module) -> None:
        if (kept := self.opacity(child)) is not None:
            self.conditions.append(f"{path} is not None")
            for name in kept:
                self._visit(f"{path}.{name}", getattr(child, name))
            return
        if not is_unwatched(child):
            raise UntraceableError("a child that we would not call has a hook")
        self.conditions.append(f"type({path}) is {self._constant(type(child))} and is_unwatched({path})")
        self._visit_module(path, child, "forward")

    def _visit_module(self, path: str, module: Module, *more: str) -> None:
        if not self._is_new(module):
            return
        self.attributes[module] = {}
        classes = [one for one in own_class(module).__mro__ if one not in (Module, object)]
        for name in sorted({*self.names, *more}):
            table = next((one for one in _TABLES if name in getattr(module, one)), None)
            owners = [one for one in classes if name in vars(one)]
            for owner in owners:  # all of them, for `super`
                self._visit(f"{self._constant(vars(owner))}[{name!r}]", vars(owner)[name])
            if name == "forward":  # one on the instance is a hook
                continue
            if table is not None:
                self._visit_attribute(f"{path}.{table}[{name!r}]", module, name, getattr(module, table)[name])
            elif owners:
                self.conditions.append(f"{name!r} not in {path}.__dict__")
            elif name in self.asked and not hasattr(module, name):
                self.conditions.append(f"not hasattr({path}, {name!r})")

    def _visit_attribute(self, path: str, module: Module, name: str, x: Any) -> None:
        if not isinstance(x, torch.Tensor):
            self.attributes[module][name] = x
            self._visit(path, x)
        elif module is self.module:
            self.conditions.append(f"isinstance({path}, Tensor)")
            self.tensors[name] = path
        else:
            raise UntraceableError("a child that we would not call has weights")

    def run(self, call: Callable[[Any], Any], tensors: dict[str, Any], opaque: Callable[[str, Module], Any]) -> Any:
        """Calls with a double of the module, which has only what is checked, and so cannot read anything else.

        `tensors` stand for the module's own, and `opaque` gives what stands for a child, from its name.
        """
        doubles = []

        def double_of(module: Module, prefix: str) -> Module:
            double = object.__new__(own_class(module))
            Module.__init__(double)
            del double.training
            for name, x in self.attributes[module].items():
                if isinstance(x, Module):
                    x = double_of(x, f"{prefix}{name}.") if x in self.attributes else opaque(prefix + name, x)
                vars(double)[name] = x
            vars(double).update(tensors if module is self.module else {})
            doubles.append((double, dict(vars(double))))
            return double

        result = call(None if self.module is None else double_of(self.module, ""))
        is_kept = all(x is before.get(name, self) for double, before in doubles for name, x in vars(double).items())
        if not is_kept or self.check(self.module) is None:
            raise UntraceableError("it changes an attribute")
        return result


def _is_value(x: Any) -> bool:
    return all(map(_is_value, x)) if isinstance(x, tuple) else isinstance(x, _VALUES)


def codes_of(code: types.CodeType) -> Iterator[types.CodeType]:
    """It, and that of the functions and comprehensions inside it."""
    yield code
    for one in code.co_consts:
        if isinstance(one, types.CodeType):
            yield from codes_of(one)
