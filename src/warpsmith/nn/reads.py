"""Finds what a function may read besides its arguments, so that a trace is trusted only while all of that stays.

That is every attribute, global and closure cell that the code names, in whatever it can reach. They are written down
as one Python expression, which takes a microsecond to check, and which all modules of one kind satisfy.
"""

import abc
import argparse
import contextlib
import dis
import enum
import functools
import logging
import numbers
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Generic

import torch

from warpsmith.nn.graphs.tracing import UntraceableError
from warpsmith.nn.patches import is_unwatched, own_class

Module = torch.nn.Module

_VALUES = (type(None), numbers.Number, str, bytes, range, slice, frozenset, enum.Enum, types.EllipsisType)
_TORCH_VALUES = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_STATELESS = (object, types.SimpleNamespace, argparse.Namespace, abc.ABC, Generic)  # they add only attributes
_SHARED = (type, types.ModuleType, types.MemberDescriptorType, types.GetSetDescriptorType, torch.Tensor, logging.Logger)
_BUILT_IN = 1 << 8  # among a type's flags
_UNCALLED = {"__init__", "__post_init__", "__repr__", "__setattr__", "__delattr__", "__getstate__", "__setstate__"}
_ASKING = {"getattr", "hasattr", "vars", "__dict__"}
_PURE_BUILTINS = ("torch", "math", "builtins", "_operator", "_warnings")  # the trace itself gives a warning, once
_TRUSTED = ("torch", "packaging")  # besides Python's own. The second compares versions, for warnings
_TABLES = ("__dict__", "_parameters", "_buffers", "_modules")

# For a child that is called and not looked into: the attributes that must stay. None for any other child.
Opacity = Callable[[Module], tuple[str, ...] | None]


class Reads:
    """What `function` reads of `module`, which may be None, and of the rest of the program.

    Attributes:
        check: From a module to those of its tensors that the code reads; or None if anything else has changed.
        tensors: Their names.
        functions: Those whose code was read, which is all but PyTorch's and Python's own.
    """

    def __init__(self, function: Any, module: Module | None, opacity: Opacity) -> None:
        self.module = module
        self.opacity = opacity
        self.names: set[str] = set()
        self.asked: set[str] = set()  # in strings, as for `getattr`, so that their absence matters too
        count = -1
        while count != len(self.names) + len(self.asked):  # one function may read an object that another has reached
            count = len(self.names) + len(self.asked)
            self._start()
            self._visit(self._constant(function), function)
            if module is not None:
                self._visit_module("module", module, *_operators(own_class(module)) - {"__call__"})
        self.check = self._compile()

    def _start(self) -> None:
        self.conditions: list[str] = []
        self.constants: dict[str, Any] = {"is_unwatched": is_unwatched, "Tensor": torch.Tensor}
        self.seen: dict[int, tuple[str, Any]] = {}  # the first path to each, and itself, to keep its id
        self.tensors: dict[str, str] = {}
        self.functions: list[types.FunctionType] = []
        self.attributes: dict[Module, dict[str, Any]] = {}

    def _compile(self) -> Callable[[Any], tuple[torch.Tensor, ...] | None]:
        found = "".join(f"{path}, " for path in self.tensors.values())
        lines = (
            "def check(module):",
            "    try:",
            f"        return ({found}) if {' and '.join(dict.fromkeys(self.conditions)) or True} else None",
            "    except (AttributeError, LookupError, TypeError, ValueError):",
            "        return None",
        )
        exec("\n".join(lines), self.constants)
        return self.constants["check"]

    def _constant(self, x: Any) -> str:
        self.constants[name := f"c{id(x)}"] = x
        return name

    def _visit(self, path: str, x: Any) -> None:
        """`path` is the expression that gives `x`."""
        if is_value(x):
            self.names |= {x} if isinstance(x, str) and x.isidentifier() else set()  # it may be a key, or a name
            self.conditions.append(f"type({path}) is {self._constant(type(x))} and {path} == {self._constant(x)}")
        elif isinstance(x, tuple | list | dict | set):
            self._visit_container(path, x)
        elif isinstance(x, Module):
            self._visit_stray(path, x)
        elif isinstance(x, functools.partial):
            self._visit(f"{path}.args", x.args)
            self._visit_items(f"{path}.keywords", x.keywords)
            self._visit(f"{path}.func", x.func)
        elif isinstance(x, types.MethodType):
            self._visit(f"{path}.__func__", x.__func__)
            self._visit(f"{path}.__self__", x.__self__)
        elif isinstance(x, staticmethod | classmethod):
            self._visit(f"{path}.__func__", x.__func__)
        elif isinstance(x, property):
            self._visit(f"{path}.fget", x.fget)
        elif isinstance(x, functools.cached_property | functools.partialmethod):
            self._visit(f"{path}.func", x.func)
        elif isinstance(x, _SHARED) or type(x) is object or (callable(x) and is_trusted(type(x))):
            if path != self._constant(x):
                self.conditions.append(f"{path} is {self._constant(x)}")
            self._visit_shared(x)
        else:
            self._visit_object(path, x)

    def _is_new(self, path: str, x: Any) -> bool:
        """What is one object here must be one in every module that passes the check."""
        if id(x) not in self.seen:
            self.seen[id(x)] = path, x
            return True
        if (first := self.seen[id(x)][0]) != path:
            self.conditions.append(f"{path} is {first}")
        return False

    def _visit_container(self, path: str, x: Any) -> None:
        if isinstance(x, tuple):
            self._visit_items(path, x)
        elif isinstance(x, dict) and x and all(map(_is_module_class, dict.values(x))):
            self._visit_registry(path, x)
        else:
            raise UntraceableError(f"it reads a {type(x).__name__}, which could change unseen")

    def _visit_items(self, path: str, x: Any) -> None:
        self.conditions.append(f"type({path}) is {self._constant(type(x))} and len({path}) == {len(x)}")
        for key, one in x.items() if isinstance(x, dict) else enumerate(x):
            self._visit(f"{path}[{self._constant(key)}]", one)

    def _visit_shared(self, x: Any) -> None:
        """A function, a class or a Python module. The code of PyTorch and of Python itself is taken on trust."""
        path = self._constant(x)
        if not self._is_new(path, x):
            return
        if isinstance(x, types.ModuleType):
            self._visit_namespace(x)
        elif isinstance(x, type):
            self._visit_class(x, set() if issubclass(x, Module) else {"__init__", "__post_init__", *_operators(x)})
        elif isinstance(x, types.FunctionType):
            if not is_trusted(x) or (home_of(x) == "torch" and x.__name__ == "forward" and not vars(x)):
                self._visit_function(x)
            elif "__wrapped__" in vars(x) and not is_trusted(x.__wrapped__):  # type: ignore[attr-defined]
                self._visit(f"{path}.__wrapped__", vars(x)["__wrapped__"])
        elif isinstance(x, types.BuiltinFunctionType):
            self._visit_builtin(path, x)

    def _visit_builtin(self, path: str, x: Any) -> None:
        if (x.__module__ or type(x.__self__).__module__).partition(".")[0] not in _PURE_BUILTINS:
            raise UntraceableError(f"it calls {x.__name__}")
        if isinstance(x.__self__, list | dict | set):
            self._visit(f"{path}.__self__", x.__self__)

    def _visit_namespace(self, x: Any) -> None:
        for name in sorted(self.names & vars(x).keys()):
            self._visit(f"{self._constant(vars(x))}[{name!r}]", vars(x)[name])
        if not is_trusted(x):
            self.conditions += [f"{name!r} not in {self._constant(vars(x))}" for name in self.asked - vars(x).keys()]

    def _visit_class(self, kind: type, more: set[str]) -> None:
        owners = [one for one in kind.__mro__ if not is_trusted(one)]
        for name in sorted(self.names | more) if owners else ():
            holders = [one for one in owners if name in vars(one)]
            for owner in owners if holders or name in self.asked else ():
                if owner in holders:
                    self._visit(f"{self._constant(vars(owner))}[{name!r}]", vars(owner)[name])
                else:
                    self.conditions.append(f"{name!r} not in {self._constant(vars(owner))}")

    def _visit_function(self, function: types.FunctionType) -> None:
        self.functions.append(function)
        for path, x in self._surroundings(function):
            self._visit(path, x)
        for name in sorted(self.names & vars(function).keys()):
            self._visit(f"{self._constant(function)}.{name}", vars(function)[name])

    def _surroundings(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        """Notes the names in its code, and gives its globals, imports, cells and defaults, each with its path."""
        for code in codes_of(function.__code__):
            strings = {one for one in code.co_consts if isinstance(one, str) and one.isidentifier()}
            self.names |= {*code.co_names, *strings}
            if _ASKING & set(code.co_names):
                self.asked |= strings
            for name in code.co_names:
                if name in function.__globals__:
                    yield f"{self._constant(function.__globals__)}[{name!r}]", function.__globals__[name]
            for name in _imports(code):
                if (imported := sys.modules.get(name)) is not None:
                    yield self._constant(imported), imported
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it may be empty
                yield f"{self._constant(cell)}.cell_contents", cell.cell_contents
        if function.__defaults__:
            yield f"{self._constant(function)}.__defaults__", function.__defaults__
        for name, x in (function.__kwdefaults__ or {}).items():
            yield f"{self._constant(function)}.__kwdefaults__[{name!r}]", x

    def _visit_registry(self, path: str, registry: dict[Any, Any]) -> None:
        """Classes by name, such as those of activations."""
        entries = dict(dict.items(registry))
        self.conditions.append(f"dict.__eq__({path}, {self._constant(entries)}) is True")
        for name in sorted(self.names & entries.keys()):
            kind = entries[name][0] if isinstance(entries[name], tuple) else entries[name]
            self._visit(f"{self._constant(kind)}.forward", getattr(kind, "forward", None))

    def _visit_object(self, path: str, x: Any) -> None:
        """Such as a config. All that it holds must be in its attributes."""
        kind = type(x)
        if any(map(_hides_state, kind.__mro__)):
            raise UntraceableError(f"it reads a {kind.__name__}, which could change unseen")
        self.conditions.append(f"type({path}) is {self._constant(kind)}")
        if not self._is_new(path, x):
            return
        for name in sorted(self.names - {"__class__"}):
            if hasattr(x, name):
                self._visit(f"{path}.{name}", getattr(x, name))
            elif name in self.asked:
                self.conditions.append(f"not hasattr({path}, {name!r})")
        for name in () if is_config(x) else sorted(_operators(kind)):
            self._visit(f"{self._constant(kind)}.{name}", getattr(kind, name))

    def _visit_stray(self, path: str, module: Module) -> None:
        """One that is no attribute of a module, so that it runs itself, and not a double."""
        if module._modules:
            raise UntraceableError("it reaches a module that is not its child")
        self.conditions.append(f"not {path}._modules")
        self._visit_whole(path, module)

    def _visit_child(self, path: str, child: Module) -> None:
        if (kept := self.opacity(child)) is not None:
            self.conditions.append(f"{path} is not None")
            for name in kept:
                self._visit(f"{path}.{name}", getattr(child, name))
        else:
            self._visit_whole(path, child)

    def _visit_whole(self, path: str, child: Module) -> None:
        if not is_unwatched(child):
            raise UntraceableError("a child that we would not call has a hook")
        self.conditions.append(f"type({path}) is {self._constant(type(child))} and is_unwatched({path})")
        self._visit_module(path, child, "forward", *_operators(own_class(child)))

    def _visit_module(self, path: str, module: Module, *more: str) -> None:
        if not self._is_new(path, module):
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
            if isinstance(x, Module):
                self._visit_child(path, x)
            elif _is_method_of(module, x):
                self._is_new(f"{path}.__self__", module)
                self._visit(f"{path}.__func__", x.__func__)
            else:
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
            absent = {name for name in self.asked if not hasattr(module, name)}
            vars(double).update(dict.fromkeys(_TABLES[1:], _Unlisted(absent)))
            for name, x in self.attributes[module].items():
                if isinstance(x, Module):
                    is_whole = self.opacity(x) is None
                    x = double_of(x, f"{prefix}{name}.") if is_whole else _Called(opaque(prefix + name, x))
                elif _is_method_of(module, x):
                    x = types.MethodType(x.__func__, double)
                vars(double)[name] = x
            vars(double).update(tensors if module is self.module else {})
            doubles.append((double, dict(vars(double))))
            return double

        result = call(None if self.module is None else double_of(self.module, ""))
        is_kept = all(x is before.get(name, self) for double, before in doubles for name, x in vars(double).items())
        if not is_kept or self.check(self.module) is None:
            raise UntraceableError("it changes an attribute")
        return result


class _Unlisted:
    """A double's table of children, parameters or buffers. It would look empty, so it refuses to be looked at."""

    def __init__(self, absent: set[str]) -> None:
        self.absent = absent

    def __contains__(self, name: str) -> bool:
        return name not in self.absent and self._refuse()

    def _refuse(self, *_: Any) -> Any:
        raise UntraceableError("it goes through children or weights that it does not name")

    __iter__ = __len__ = __getitem__ = __getattr__ = _refuse


class _Called:
    """A child that is not looked into, and so may only be called."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self.__call = call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__call(*args, **kwargs)

    def _refuse(self, *_: Any) -> Any:
        raise UntraceableError("it looks into a child")

    __bool__ = __getattr__ = _refuse
    __class__ = property(_refuse)  # which `isinstance` asks for


def home_of(x: Any) -> str:
    """The package that a function, a class or a Python module is from."""
    if isinstance(x, types.FunctionType):
        name = x.__globals__.get("__name__")
    else:
        name = x.__name__ if isinstance(x, types.ModuleType) else getattr(x, "__module__", None)
    return str(name).partition(".")[0]


def is_trusted(x: Any) -> bool:
    return (home := home_of(x)) in _TRUSTED or home in sys.stdlib_module_names


def is_config(x: Any) -> bool:
    return hasattr(type(x), "get_text_config")


def _hides_state(kind: type) -> bool:
    """As an array, a deque, `os.environ` and a thread's locals do."""
    if kind in _STATELESS or home_of(kind) in _TRUSTED:
        return False
    return is_trusted(kind) or bool(kind.__flags__ & _BUILT_IN)


def _operators(kind: type) -> set[str]:
    """The methods that code calls without naming them, such as `__call__` and `__getitem__`."""
    members = [one for owner in kind.__mro__ if not is_trusted(owner) for one in vars(owner).items()]
    return {name for name, x in members if name.startswith("__") and isinstance(x, types.FunctionType)} - _UNCALLED


@functools.lru_cache(4096)
def _imports(code: types.CodeType) -> tuple[str, ...]:
    return tuple(one.argval for one in dis.get_instructions(code) if one.opname == "IMPORT_NAME")


def _is_method_of(module: Module, x: Any) -> bool:
    return isinstance(x, types.MethodType) and x.__self__ is module


def _is_module_class(entry: Any) -> bool:
    kind = entry[0] if isinstance(entry, tuple) and entry else entry
    return isinstance(kind, type) and issubclass(kind, Module)


def is_value(x: Any) -> bool:
    return all(map(is_value, x)) if isinstance(x, tuple) else isinstance(x, _VALUES + _TORCH_VALUES)


def codes_of(code: types.CodeType) -> Iterator[types.CodeType]:
    """It, and that of the functions and comprehensions inside it."""
    yield code
    for one in code.co_consts:
        if isinstance(one, types.CodeType):
            yield from codes_of(one)
