"""One decoding step of a model, as a list of calls; and the check that it still is what the model would do."""

import sys
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.nn import functional

from warpsmith.nn.decoding.fusing import fuse
from warpsmith.nn.decoding.settings import Settings
from warpsmith.nn.decoding.tracing import ELSEWHERE, Call, trace_step
from warpsmith.nn.eight_bit import EightBit
from warpsmith.nn.graphs.nodes import value
from warpsmith.nn.graphs.tracing import UntraceableError
from warpsmith.nn.patches import own_class
from warpsmith.nn.reads import is_config
from warpsmith.ops.decoding.attending import Cache
from warpsmith.runtime.device import Device
from warpsmith.runtime.torch_state import has_no_hooks, no_subclass_functions

Module = torch.nn.Module

# From the tokens and their positions, of shape (batch, 1), the mask of padding and the caches, to the logits.
Run = Callable[[Tensor, Tensor | None, Tensor | None, Mapping[int, Cache]], Tensor]

_PLAIN = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device))
_DEEPEST = 8  # of containers in containers, which may hold themselves
_LIBRARY = ("transformers.masking_utils", "transformers.integrations.sdpa_attention", functional.__name__)


class Step:
    """It reads the model's weights in place. Raises UntraceableError with the reason if the model has no such step."""

    def __init__(self, model: Any, call: Call, device: Device) -> None:
        self._check = Settings(model, tuple(x for one in _registered() for x in one.values())).check
        traced = trace_step(model, call)
        weakref.finalize(self, _let_go, list(traced.graph.nodes), traced.graph)
        if not self.has_settings_of(model):
            raise UntraceableError("its forward pass changes a setting")
        self.layers = fuse(traced, call, device)
        self.batches: dict[int, str | None] = {}  # those that it has been tried on, and why it failed
        self.windows = dict(enumerate(call.windows))
        self.vocabulary = value(traced.logits).shape[-1]
        self._nodes, self._sizes = list(traced.graph.nodes), traced.sizes
        if value(traced.logits).dim() != 3 or any(_is_elsewhere(node, call.place) for node in self._nodes):
            raise UntraceableError(ELSEWHERE)

    def has_settings_of(self, model: Any) -> bool:
        """Whether what its code reads beyond `state_of` is as it was at the trace."""
        return self._check(model) is not None

    def sized(self, batch: int, capacity: int) -> Run:
        """What depends on nothing but these sizes is computed here, once."""
        sizes = dict(zip(self._sizes, (batch, capacity), strict=True))
        constants: dict[Node, Any] = {}
        rest = []
        for node in self._nodes:
            if node.target is torch.sym_int:
                constants[node] = int(value(node).node.expr.xreplace(sizes))
            elif node.op == "get_attr":
                constants[node] = node.meta["tensor"]
            elif node.op == "call_function" and _is_pure(node) and all(x in constants for x in node.all_input_nodes):
                constants[node] = _call(node, constants)
            else:
                rest.append(node)
        last_user = {one: node for node in rest for one in node.all_input_nodes}

        def run(
            tokens: Tensor, positions: Tensor | None, padding: Tensor | None, caches: Mapping[int, Cache]
        ) -> Tensor:
            length = next(iter(caches.values())).lengths[0]
            inputs = {"tokens": tokens, "positions": positions, "padding": padding, "caches": caches, "length": length}
            known = dict(constants)
            with no_subclass_functions():
                for node in rest[:-1]:
                    if node.op == "placeholder":
                        known[node] = node.meta["tensor"] if "tensor" in node.meta else inputs[str(node.target)]
                    else:
                        known[node] = _call(node, known)
                    for one in node.all_input_nodes:
                        if last_user[one] is node:
                            del known[one]
            return known[self._nodes[-1].all_input_nodes[0]]

        return run


def _let_go(traced: list[Node], graph: Graph) -> None:
    """Of the model's weights. Nodes are in cycles, and would hold them until the next collection."""
    for node in (*traced, *graph.nodes):
        node.meta.clear()
        node.target = "gone"
    vars(graph).clear()


def _call(node: Any, known: dict[Node, Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
    return node.target(*args, **kwargs)


def _is_pure(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())


def _is_elsewhere(node: Node, place: torch.device) -> bool:
    """A CUDA graph would keep for ever the value that such a tensor had at the capture."""
    return node.op == "placeholder" and "tensor" in node.meta and node.meta["tensor"].device != place


def state_of(model: Module) -> list[Any]:
    """What a step's trace may have read of the modules, and where the weights lie. Their values are no part of it."""
    state: list[Any] = [has_no_hooks(Module())]
    seen: set[int] = set()

    def add(x: Any, depth: int = 0) -> None:
        kind = type(x)
        if kind in _PLAIN or kind is types.FunctionType:
            state.append(x if x == x else "nan")
        elif isinstance(x, dict | list | tuple | set) and depth < _DEEPEST:
            state.append(tuple(x) if isinstance(x, dict) else len(x))
            for one in x.values() if isinstance(x, dict) else x:
                add(one, depth + 1)
        elif isinstance(x, Tensor):
            address = x.data_ptr() if x.layout == torch.strided else 0
            state.append((id(x), kind, address, x.shape, x.dtype, address and x.stride()))
        else:
            state.append((id(x), kind))
            if id(x) not in seen and (isinstance(x, Module) or is_config(x)):
                seen.add(id(x))
                add_contents(x)

    def add_contents(x: Any) -> None:
        if isinstance(x, EightBit):
            x._catch_up()
        for name, one in vars(x).items():
            if one is None or (type(one) not in _PLAIN and isinstance(one, dict | set) and not one):
                continue
            if name != "_copied":
                state.append(name)
                add(one)
        if id(type(x)) not in seen:
            seen.add(id(type(x)))
            kinds.update(dict.fromkeys(own_class(x).__mro__))

    kinds: dict[type, None] = {}
    with no_subclass_functions():
        add(model)
    homes = [sys.modules.get(name) for name in dict.fromkeys((*_LIBRARY, *(kind.__module__ for kind in kinds)))]
    state += [
        [x for x in vars(owner).values() if callable(x) or type(x) is property]
        for owner in (*kinds, *filter(None, homes))
    ]
    return state + _registered()


def _registered() -> list[Any]:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return [dict(ALL_ATTENTION_FUNCTIONS), dict(ALL_MASK_ATTENTION_FUNCTIONS)]
