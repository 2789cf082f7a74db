"""Traces a function on fake tensors whose sizes are symbols, so that the graph holds for every size.

A function is refused if a graph could not tell all that it does: if it branches on a size or a value, writes to an
input, uses a tensor that it was not given, or hides an op from autograd.
"""

import concurrent.futures
import contextlib
import logging
import operator
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from warpsmith.nn.graphs.nodes import aten
from warpsmith.runtime.torch_state import (
    TorchDispatchMode,
    below_autograd,
    fake_mode_with_symbols,
    is_alias_of,
    schema_of,
    tree_leaves,
    tree_map_only,
)

_EXAMPLE_SIZES = (3, 5, 7, 11, 13, 17, 19, 23)
_FAKE_LOG = logging.getLogger("torch._subclasses.fake_tensor")


class UntraceableError(Exception):
    """Its message says why, in words for a report."""


class Blank(NamedTuple):
    """A tensor with no values. The sizes -1, -2 and so on stand for any size above 1."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False
    order: tuple[int, ...] | None = None  # its dimensions from the outermost in memory, if it may not be contiguous


class Modes(NamedTuple):
    """The state of a thread that a function may depend on."""

    has_grad: bool
    autocast: tuple[str, torch.dtype] | None  # the kind of device, and the dtype


class Tracer(TorchDispatchMode):
    def __init__(self, modes: Modes) -> None:
        super().__init__()
        self.modes = modes
        self.graph = Graph()
        self.fake_mode, self.symbols = fake_mode_with_symbols(_EXAMPLE_SIZES)
        self.nodes: dict[int, Node] = {}  # by the id of a tensor, which the node keeps alive
        self.is_paused = False

    def input(self, name: str, blank: Blank) -> torch.Tensor:
        shape = [self.symbols[-size - 1] if size < 0 else size for size in blank.shape]
        x = self._empty(shape, blank.dtype, blank.device, blank.order).requires_grad_(blank.requires_grad)
        return self._record(self.graph.placeholder(name), x)

    def layer(self, name: str, x: torch.Tensor, width: int) -> torch.Tensor:
        """A call of a linear layer whose insides are not traced."""
        dtype = x.dtype if self.modes.autocast is None else self.modes.autocast[1]
        node = self.graph.create_node("call_module", name, (self.node_of(x),))
        return self._record(node, self._empty([*x.shape[:-1], width], dtype, x.device))

    def node_of(self, x: torch.Tensor | torch.SymInt) -> Node:
        if isinstance(x, torch.SymInt):
            node = self.graph.create_node("call_function", torch.sym_int)
            node.meta["val"] = x
            return node
        if id(x) not in self.nodes:
            raise UntraceableError("it uses a tensor that it was not given")
        return self.nodes[id(x)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or func.namespace == "prim" or func.__name__.startswith("sym_"):
            return func(*args, **kwargs)
        if torch.is_grad_enabled() != self.modes.has_grad:  # as inside an autograd.Function
            raise UntraceableError("it has a gradient of its own")
        node_args, node_kwargs = tree_map_only((torch.Tensor, torch.SymInt), self.node_of, (args, kwargs))
        target = self._out_of_place(func, args[0]) if schema_of(func).is_mutable else func
        result = func(*args, **kwargs)
        if result is None:
            raise UntraceableError(f"it calls {func.__name__}")
        return self._record(self.graph.create_node("call_function", target, node_args, node_kwargs), result)

    def _out_of_place(self, func: Any, x: torch.Tensor) -> Any:
        """An op that writes to a temporary is as good as one that makes another, if nothing else sees the write."""
        sharers = [(one, y) for one in self.graph.nodes for y in tree_leaves(one.meta["val"]) if _shares(y, x)]
        name, _, overload = func.__name__.partition(".")
        twin = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
        is_private = all(one.op == "call_function" and y is x for one, y in sharers)
        if not is_private or not name.endswith("_") or twin is None or torch.Tag.inplace_view in func.tags:
            raise UntraceableError("it writes in place")
        return twin

    def _record(self, node: Node, result: Any) -> Any:
        node.meta["val"] = result
        if isinstance(result, torch.Tensor):
            self.nodes[id(result)] = node
        elif isinstance(result, tuple | list):
            for index, one in enumerate(result):
                self._record(self.graph.create_node("call_function", operator.getitem, (node, index)), one)
        return result

    def _empty(self, shape: list[Any], dtype: torch.dtype, device: torch.device, order: Any = None) -> torch.Tensor:
        self.is_paused = True
        try:
            if order is None or list(order) == sorted(order):
                return torch.empty(shape, dtype=dtype, device=device)
            return torch.empty_permuted(shape, order, dtype=dtype, device=device)
        finally:
            self.is_paused = False


def _shares(a: Any, b: torch.Tensor) -> bool:
    return isinstance(a, torch.Tensor) and is_alias_of(a, b)


def trace(run: Callable[[Tracer], Any], modes: Modes, kind: type[Tracer] = Tracer) -> tuple[Graph, Any]:
    """The graph of `run`, which asks the tracer for its inputs; and its result, with nodes in place of tensors.

    It runs on a thread of its own, which none of the caller's modes, transforms and hooks for saved tensors reach.
    """
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(_trace, run, modes, kind).result()


def _trace(run: Callable[[Tracer], Any], modes: Modes, kind: type[Tracer]) -> tuple[Graph, Any]:
    tracer = kind(modes)
    autocast = contextlib.nullcontext() if modes.autocast is None else torch.autocast(*modes.autocast)
    thread = threading.get_ident()

    def is_anothers(record: logging.LogRecord) -> bool:
        return record.thread != thread

    _FAKE_LOG.addFilter(is_anothers)  # it logs each op that fails, which here is an ordinary answer
    try:
        with torch.set_grad_enabled(modes.has_grad), autocast, below_autograd(), tracer.fake_mode, tracer:
            result = run(tracer)
    except UntraceableError:
        raise
    except Exception as error:  # the function may be anyone's, and raise anything
        raise UntraceableError(f"tracing it raised {type(error).__name__}") from error
    finally:
        _FAKE_LOG.removeFilter(is_anothers)
    if tracer.fake_mode.shape_env.guards:
        raise UntraceableError("what it does depends on its input's size")
    return tracer.graph, tree_map_only(torch.Tensor, tracer.node_of, result)
