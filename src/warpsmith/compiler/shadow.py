"""Dynamo's graph as a graph of ATen ops, which is what `nn.graphs` recognises.

Dynamo has a node for each call as the program spelled it: `a @ b`, `a.matmul(b)`, `x[:, None]`. Each is run again on
its fake tensors, and the ATen ops that it reaches are recorded in a second graph, the shadow. That is only read. The
changes are made in Dynamo's graph, so all that we leave alone reaches Inductor as it would have without us.

In the shadow nothing is written in place. A write makes a new node, and outdates every node that shares the memory.
What we cannot see into is an opaque node, which uses all of its inputs and may have written to any.
"""

import collections
import contextlib
import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp import autocast_mode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_float, is_concrete_int
from torch.utils.weak import WeakTensorKeyDictionary

from warpsmith.nn.graphs.nodes import aten, is_op, value
from warpsmith.runtime.torch_state import TorchDispatchMode, below_autograd, schema_of, tree_leaves, tree_map_only

# The homes of functions that do no more than call ATen.
_PLAIN_MODULES = {"torch", "torch._C._nn", "torch.nn.functional", "torch.functional", "torch._ops.aten"}
_PLAIN_MODULES |= {"_operator", "builtins", "einops.einops"}
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SIZES = (int, float, torch.Size, *_SYMBOLS)


class UnreadableError(Exception):
    """The fake tensors of the graph's nodes cannot be trusted."""


def example(node: Node) -> Any:
    """What a node of Dynamo's gives."""
    return node.meta.get("example_value")


def home_of(function: Any) -> str:
    """Its module's name. A method written in C has none."""
    return getattr(function, "__module__", None) or ""


def opaque(*_: Any) -> None:
    """The target of a node that stands for any computation."""


class Shadow(TorchDispatchMode):
    """Make it under the gradient mode and the autocast that the graph starts with."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__()
        self.module = module
        self.graph = Graph()
        self.origin: dict[Node, Node] = {}  # the node of Dynamo's that has the same value, if one has
        self.regions: list[Shadow] = []  # of the parts under activation checkpointing
        self._nodes = WeakTensorKeyDictionary()  # the latest for each fake tensor
        self._sharers: dict[int, set[Node]] = collections.defaultdict(set)  # of each storage
        self._outdated_at: dict[Node, int] = {}
        self._written: list[torch.Tensor] = []  # by the node of Dynamo's that is being read
        self._autocasts: dict[Node, contextlib.ExitStack] = {}
        self._step = 0
        with contextlib.ExitStack() as self._undo:
            self._undo.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
            for node in module.graph.nodes:
                self._step += 1
                self._read(node)

    def is_current(self, node: Node, end: Node) -> bool:
        """Whether the node's memory still holds its value when `end` is computed."""
        return self._outdated_at.get(node, end.meta["step"]) >= end.meta["step"]

    def is_output(self, node: Node) -> bool:
        return self.origin.get(node) is self.module.graph.output_node()

    def _read(self, node: Any) -> None:
        if node.target is torch._C._set_grad_enabled:
            node.target(*node.args)
        elif node.target is autocast_mode._enter_autocast:
            self._autocasts[node] = self._undo.enter_context(contextlib.ExitStack())
            self._autocasts[node].enter_context(torch.autocast(*node.args))
        elif node.target is autocast_mode._exit_autocast and node.args[0] in self._autocasts:
            self._autocasts[node.args[0]].close()
        elif not isinstance(example(node), _SIZES) and not (_is_plain(node) and self._run(node)):
            self._read_opaque(node)

    def _run(self, node: Node) -> bool:
        """Records the node's ATen ops, and says whether those are all that it does."""
        expected = tree_leaves(example(node))
        for one in node.all_input_nodes:
            self._nodes_of(one)
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), example)
        function: Any = getattr(torch.Tensor, str(node.target)) if node.op == "call_method" else node.target
        fake_mode = expected[0].fake_mode
        self._written = []
        try:
            with _without_guards(fake_mode.shape_env), _without_kept_casts(), below_autograd(), fake_mode, self:
                results = tree_leaves(function(*args, **kwargs))
        except UnreadableError:
            raise
        except Exception:  # a function may be anyone's, and may refuse to run below autograd
            return False
        is_silent_write = str(node.target).endswith("_") and not self._written  # such as `requires_grad_`
        if is_silent_write or len(results) != len(expected) or any(x not in self._nodes for x in results):
            return False
        made = [self._nodes[x] for x in results]
        for x in self._written:
            self._outdate(x, but=made)
        for one, x in zip(made, expected, strict=True):
            if one.meta["step"] == self._step:
                one.meta["val"] = x
            self._bind(x, one, node if example(node) is x else None)
        return True

    def _read_opaque(self, node: Node) -> None:
        inputs = [made for one in node.all_input_nodes for made in self._nodes_of(one)]
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            body = self.module.get_submodule(node.args[0].target)  # type: ignore[union-attr, arg-type]
            if "_checkpoint_context_fn" not in body.meta:  # type: ignore[operator]
                self.regions.append(Shadow(body))  # type: ignore[arg-type]
        whole = self._add(opaque, tuple(inputs), {}, None)
        self.origin[whole] = node
        for one in inputs:
            self._outdate(value(one))
        for x in _tensors(example(node)):
            self._bind(x, self._add(opaque, (whole,), {}, x), node if example(node) is x else None)

    def _nodes_of(self, node: Node) -> list[Node]:
        """For each tensor that a node of Dynamo's gives. One whose memory has been written to since is opaque."""
        for x in _tensors(example(node)):
            known = self._nodes.get(x)
            if known is None or known in self._outdated_at:
                known = self._add(opaque, (known,), {}, x)
            self._bind(x, known, node if example(node) is x else None)
        return [self._nodes[x] for x in _tensors(example(node))]

    def _bind(self, x: torch.Tensor, node: Node, origin: Node | None) -> None:
        self._nodes[x] = node
        self._sharers[_storage(x)].add(node)
        if origin is not None:
            self.origin.setdefault(node, origin)

    def _outdate(self, x: torch.Tensor, but: Collection[Node] = ()) -> None:
        for node in self._sharers[_storage(x)]:
            if node not in but:
                self._outdated_at.setdefault(node, self._step)

    def _add(self, target: Any, args: Any, kwargs: Any, result: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        node.meta.update(val=result, step=self._step, has_grad=torch.is_grad_enabled())
        return node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or func.__name__.startswith("sym_"):
            return func(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags and func is not aten.detach_.default:
            raise UnreadableError("it changes a tensor's shape in place")
        node_args, node_kwargs = tree_map_only((torch.Tensor, *_SYMBOLS), self._argument, (args, kwargs))
        if schema_of(func).is_mutable:
            name, _, overload = func.__name__.partition(".")
            if not name.endswith("_"):
                raise NotImplementedError(func)
            func, result = getattr(getattr(aten, name.removesuffix("_")), overload), args[0]
            self._written.append(result)
        else:
            result = func(*args, **kwargs)
            if args and result is args[0]:
                return result
        self._record(self._add(func, node_args, node_kwargs, result))
        return result

    def _argument(self, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return self._nodes[x]
        if isinstance(x, torch.SymInt) and is_concrete_int(x):
            return int(x)
        if isinstance(x, torch.SymFloat) and is_concrete_float(x):
            return float(x)
        return self._add(opaque, (), {}, x)

    def _record(self, node: Node) -> None:
        result = value(node)
        if isinstance(result, torch.Tensor):
            self._nodes[result] = node
        elif isinstance(result, tuple | list):
            for index, one in enumerate(result):
                self._record(self._add(operator.getitem, (node, index), {}, one))


def _is_plain(node: Node) -> bool:
    """Whether it is a call into ATen, from plain tensors to plain tensors whose sizes do not depend on data."""
    is_method = node.op == "call_method" and hasattr(torch.Tensor, str(node.target))
    if not is_method and not (node.op == "call_function" and home_of(node.target) in _PLAIN_MODULES):
        return False
    inputs = [example(one) for one in node.all_input_nodes]
    results = tree_leaves(example(node))
    if not results or node.meta.get("unbacked_bindings") or any(one is None for one in inputs):
        return False
    return all(type(x) is FakeTensor for x in (*results, *_tensors(inputs)))


def _tensors(values: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def _storage(x: torch.Tensor) -> int:
    """Dynamo's nodes keep their tensors alive, so no number comes twice."""
    return x.untyped_storage()._cdata if torch._C._has_storage(x) else id(x)


@contextlib.contextmanager
def _without_guards(sizes: Any) -> Iterator[None]:
    """Dynamo has run the same calls, and has the guards that they need."""
    with sizes.suppress_guards(), sizes.ignore_fresh_unbacked_symbols():
        yield


@contextlib.contextmanager
def _without_kept_casts() -> Iterator[None]:
    """Autocast would hand back a weight's cast that Dynamo made, of which the shadow has no node."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def from_product(nodes: Collection[Node]) -> list[Node]:
    """Those of a pattern's nodes that are its first product or come of it: the ones that a fused kernel never makes."""
    found: list[Node] = []
    for node in sorted(nodes):
        if is_op(node, aten.matmul, aten.einsum, aten.linear) or any(one in found for one in node.all_input_nodes):
            found.append(node)
    return found
