"""What a model's code may read outside its modules' own attributes: globals, classes, closures and plain objects."""

import types
from typing import Any

import torch

from warpsmith.nn.graphs.tracing import UntraceableError
from warpsmith.nn.patches import own_class
from warpsmith.nn.purity import impurity
from warpsmith.nn.reads import Reads, codes_of, home_of, is_config, is_trusted, is_value

Module = torch.nn.Module

_LIBRARIES = ("transformers", "peft", "accelerate", "huggingface_hub", "kernels", "warpsmith")
_MACHINERY = vars(Module()).keys() - {"training"}


class Settings(Reads):
    """Of a whole model. Its weights, its hooks and its modules' plain attributes are left to `state_of`.

    The libraries' code reads much that has no bearing on a step. So its functions are only followed, for the names
    in them and for the user's code that they lead to. `functions` are any others that the model may call.
    """

    def __init__(self, model: Module, functions: tuple[Any, ...]) -> None:
        super().__init__(tuple(x for x in functions if not _is_library(x)), model, lambda child: None)
        self.names = {name for one in self.functions for code in codes_of(one.__code__) for name in code.co_names}
        if reason := impurity(self):  # of the user's code alone
            raise UntraceableError(reason)
        self.module = None  # so that the model can be freed
        self.seen.clear()

    def _visit_module(self, path: str, module: Any, *more: str) -> None:
        """Or a config."""
        if not self._is_new(path, module):
            return
        is_module = isinstance(module, Module)
        kind = own_class(module) if is_module else type(module)
        if id(kind) not in self.seen:
            self.seen[id(kind)] = self._constant(kind), kind
            self._visit_class(kind, {"forward", "__call__"})
        for name in sorted(self.names & vars(module).keys() - _MACHINERY - {"forward"}):
            if not is_value(x := vars(module)[name]) and not isinstance(x, torch.Tensor):
                self._visit(f"{path}.__dict__[{name!r}]", x)
        for name, child in module._modules.items() if is_module else ():
            if child is not None:
                self._visit_module(f"{path}._modules[{name!r}]", child)

    def _visit_stray(self, path: str, module: Module) -> None:
        """Its plain attributes too, since `state_of` may not reach it."""
        self.conditions.append(f"type({path}) is {self._constant(type(module))}")
        self._visit_module(path, module)
        self._visit_values(path, module)

    def _visit_values(self, path: str, x: Any) -> None:
        for name in sorted(self.names & vars(x).keys()):
            if is_value(vars(x)[name]):
                self._visit(f"{path}.__dict__[{name!r}]", vars(x)[name])
        for name, child in vars(x).get("_modules", {}).items():
            if child is not None:
                self._visit_values(f"{path}._modules[{name!r}]", child)

    def _visit_object(self, path: str, x: Any) -> None:
        if is_config(x):
            if id(x) not in self.seen:
                self._visit_values(path, x)
            self._visit_module(path, x)
        elif _is_library(type(x)) and hasattr(x, "__dict__"):
            self._visit_values(path, x)
        else:
            super()._visit_object(path, x)

    def _visit_container(self, path: str, x: Any) -> None:
        if not self._is_new(path, x):
            return
        if isinstance(x, set):
            self.conditions.append(f"{path} == {self._constant(set(x))}")
        elif isinstance(x, dict) and _is_library(type(x)):  # its `__getitem__` may make things
            self.conditions.append(f"dict.__eq__({path}, {self._constant(dict(dict.items(x)))}) is True")
        else:
            self._visit_items(path, x)

    def _visit_namespace(self, x: Any) -> None:
        if home_of(x) != "torch" and not _is_library(x):
            super()._visit_namespace(x)

    def _visit_class(self, kind: type, more: set[str]) -> None:
        if issubclass(kind, Module) or not _is_library(kind):
            super()._visit_class(kind, more)

    def _visit_function(self, function: types.FunctionType) -> None:
        if not _is_library(function) and not is_trusted(function):
            if "globals" in function.__code__.co_names:
                raise UntraceableError("it calls globals")
            super()._visit_function(function)
            return
        asked = set(self.asked)
        reached = list(self._surroundings(function))
        self.asked = asked
        for path, x in reached:
            is_code = isinstance(x, types.FunctionType)
            if is_code and _is_library(x):
                self._visit_shared(x)
            elif is_code or (callable(x) and not any(_is_library(one) or is_trusted(one) for one in (x, type(x)))):
                self._visit(path, x)


def _is_library(x: Any) -> bool:
    return home_of(x) in _LIBRARIES
