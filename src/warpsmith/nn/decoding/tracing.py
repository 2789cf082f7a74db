"""Traces one decoding step of a model, for any batch and any size of cache.

What runs is a double of the model: a copy of each module, with its original class and with fake tensors. A layer, a
norm, an activation, a gate or a set of experts is one node of the graph, whose `meta["part"]` says which.
"""

import concurrent.futures
import contextlib
import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from warpsmith.nn.behaviour import width_of
from warpsmith.nn.calls import code_refusal
from warpsmith.nn.decoding.caches import KEYWORD
from warpsmith.nn.eight_bit import EightBit, Offloaded
from warpsmith.nn.gated import MLP, Mlp, apply_gate
from warpsmith.nn.graphs.formulas import Norm
from warpsmith.nn.graphs.nodes import aten
from warpsmith.nn.graphs.tracing import Blank, Modes, Tracer, UntraceableError, trace
from warpsmith.nn.hf.experts import Experts, uses_the_interface
from warpsmith.nn.modules import Linear
from warpsmith.nn.patches import ClassPatch, has_device_hook, own_class
from warpsmith.nn.rowwise import ROWWISE
from warpsmith.nn.watched import Watched
from warpsmith.ops.elementwise.gates import Gate
from warpsmith.runtime.torch_state import has_no_hooks, schema_of, tree_map_only

BATCH, CAPACITY = -1, -2  # as sizes of a Blank
ELSEWHERE = "it is not all on one device"

_CAPTURING = "transformers.utils.output_capturing"

Module = torch.nn.Module


class Call(NamedTuple):
    """What a step's graph depends on, besides the model."""

    place: torch.device
    has_positions: bool
    has_mask: bool
    windows: tuple[int | None, ...]  # for each layer of the cache, how many tokens it would keep


class Traced(NamedTuple):
    """A placeholder with a `meta["tensor"]` is the model's. The others are the step's inputs, by name."""

    graph: Graph
    logits: Node
    sizes: tuple[Any, Any]  # the symbols of the batch and of the capacity


class Mixture(NamedTuple):
    """The part of a node whose arguments are the tokens, their experts and those experts' shares."""

    experts: Any
    gate: Gate


def append_to_cache(keys: Tensor, values: Tensor, layer: int) -> None:
    """Names a node, which gives all that the layer then holds. It never runs: attention takes its place."""


def trace_step(model: Any, call: Call) -> Traced:
    """Raises UntraceableError with the reason."""
    sizes: list[Any] = []

    def run(tracer: Tracer) -> Tensor:
        def given(name: str, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return tracer.input(name, Blank(shape, dtype, call.place))

        sizes.extend(symbol.node.expr for symbol in tracer.symbols[:2])
        inputs = {"input_ids": given("tokens", BATCH, 1)}
        if call.has_positions:
            inputs["position_ids"] = given("positions", BATCH, 1)
        if call.has_mask:
            inputs["attention_mask"] = given("padding", BATCH, CAPACITY, dtype=torch.bool)
        cache = _TracedCache(tracer, given("length"), call.windows)
        with contextlib.closing(_Doubles(tracer, call.place)) as doubles:
            outputs = doubles.of(model)(**inputs, **{KEYWORD: cache}, use_cache=True, return_dict=True)
            if not doubles.are_unchanged():
                raise UntraceableError("its forward pass changes an attribute")
        if set(outputs) != {"logits", KEYWORD} or outputs[KEYWORD] is not cache:
            raise UntraceableError("it returns more than its logits and its cache")
        return outputs.logits

    graph, logits = trace(run, Modes(False, None), _StepTracer)
    return Traced(graph, logits, (sizes[0], sizes[1]))


class _StepTracer(Tracer):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (aten.detach.default, aten.detach_.default):  # with no gradients, they change nothing
            return args[0]
        if func is aten.lift_fresh.default:  # of what `torch.tensor` has made
            node = self.graph.create_node("get_attr", "constant")
            node.meta["tensor"] = args[0]
            return self._record(node, self._empty(list(args[0].shape), args[0].dtype, args[0].device))
        if func is aten.scaled_dot_product_attention.default:  # on a GPU it would choose a kernel, by the sizes
            query, _, values, *_ = args
            given = tree_map_only((Tensor, torch.SymInt), self.node_of, (args, kwargs or {}))
            result = self._empty([*query.shape[:-1], values.shape[-1]], query.dtype, query.device)
            return self._record(self.graph.create_node("call_function", func, *given), result)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if schema_of(func).is_mutable and any(x.dtype != result.dtype for x in args if isinstance(x, Tensor)):
            # Its node is the op that is not in place, which would promote the dtype.
            self._record(self.graph.call_function(aten.to.dtype, (self.node_of(result), result.dtype)), result)
        return result


def _add_node(tracer: Tracer, run: Any, part: Any, args: tuple[Tensor, ...], shape: Any, dtype: torch.dtype) -> Tensor:
    """`run(*args)` computes it."""
    node = tracer.graph.create_node("call_function", run, tuple(map(tracer.node_of, args)), name="part")
    node.meta["part"] = part
    return tracer._record(node, tracer._empty(list(shape), dtype, args[0].device))


class _TracedCache(Cache):
    """It has room for CAPACITY tokens in every layer, and its length is a tensor."""

    is_compileable = True

    def __init__(self, tracer: Tracer, length: Tensor, windows: tuple[int | None, ...]) -> None:
        self.tracer, self.length, self.capacity = tracer, length, tracer.symbols[1]
        # They tell only their kind. To read anything else of one raises an error.
        self.layers = [object.__new__(DynamicSlidingWindowLayer if window else DynamicLayer) for window in windows]

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        if any(node.target is append_to_cache for node in self.tracer.graph.nodes):
            raise UntraceableError("its layers read the cache's length")
        return self.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[Any, int]:
        return self.capacity, 0

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        tracer, given = self.tracer, (key_states, value_states)
        node = tracer.graph.create_node("call_function", append_to_cache, (*map(tracer.node_of, given), layer_idx))
        held = tuple(tracer._empty([*x.shape[:2], self.capacity, x.shape[3]], x.dtype, x.device) for x in given)
        return tracer._record(node, held)


def _is_layer(module: Any) -> bool:
    """Whether it is a linear layer, in a form of ours or PyTorch's."""
    if isinstance(module, EightBit) or own_class(module) is torch.nn.Linear:
        return code_refusal(Linear._stock) is None
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith(("transformers.", "warpsmith."))


def _only_moves(module: Any) -> bool:
    """Whether its wrapper is that of `device_map`, which has nothing to do while all is on one device."""
    return has_device_hook(module) and type(module._hf_hook).__name__ == "AlignDevicesHook"


def _hooks_refusal(module: Any) -> str | None:
    """Transformers leaves hooks behind once it has been asked for hidden states. They act only in such a call."""
    if "forward" in vars(module) and not _only_moves(module):
        return "something else has replaced a module's forward"
    bare = Module()
    vars(bare).update(vars(module))
    hooks = module._forward_hooks.items()
    vars(bare)["_forward_hooks"] = [key for key, hook in hooks if getattr(hook, "__module__", "") != _CAPTURING]
    return None if has_no_hooks(bare) else "a module has a hook"


class _Doubles:
    def __init__(self, tracer: Tracer, place: torch.device) -> None:
        self.tracer, self.place = tracer, place
        self.made: dict[Module, tuple[Module, dict[str, Any]]] = {}

    def of(self, module: Any) -> Any:
        if module is None or module in self.made:
            return module if module is None else self.made[module][0]
        if reason := _hooks_refusal(module):
            raise UntraceableError(reason)
        if not isinstance(module, Offloaded) and any(x.device != self.place for x in module.parameters(False)):
            raise UntraceableError(ELSEWHERE)
        double = object.__new__(own_class(module))
        state = vars(double)
        state.update((name, self._fake(x)) for name, x in vars(module).items() if name != "_compiled_call_impl")
        state["_forward_hooks"] = {}
        state["_modules"] = {name: self.of(child) for name, child in module._modules.items()}
        for table in ("_parameters", "_buffers"):
            state[table] = {name: self._fake(x) for name, x in state[table].items()}
        state["forward"] = lambda *args, **kwargs: self._forward(module, double, args, kwargs)
        self.made[module] = double, _contents(double)
        return double

    def are_unchanged(self) -> bool:
        return all(_contents(double) == before for double, before in self.made.values())

    def close(self) -> None:
        """A double is in a cycle, which would keep the model alive until the next collection."""
        for double, _ in self.made.values():
            vars(double).clear()
        self.made.clear()

    def _fake(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if type(x) not in (Tensor, torch.nn.Parameter, Watched):
            raise UntraceableError("it holds a tensor subclass")
        fake = self.tracer.input("own", Blank(tuple(x.shape), x.dtype, x.device))
        self.tracer.node_of(fake).meta["tensor"] = x
        return fake

    def _forward(self, module: Any, double: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        original = type(double).forward
        x = args[0] if args and not kwargs and isinstance(args[0], Tensor) else None
        if x is not None and len(args) == 3 and uses_the_interface(type(double)):
            return _add_node(self.tracer, module.forward, self._mixture(module, args), args, x.shape, x.dtype)
        if x is None or len(args) > 1 or not x.is_floating_point() or not x.dim() or type(x.shape[-1]) is not int:
            return original(double, *args, **kwargs)
        if _is_layer(module):
            width = getattr(module, *width_of(module))  # type: ignore[misc]
            return _add_node(self.tracer, module.forward, module, args, (*x.shape[:-1], width), x.dtype)

        example = self._example(x)
        if not module._modules and not isinstance(found := ROWWISE.ask(original, module, (example,), {}), str):
            dtype = found.dtype if isinstance(found, Norm) else x.dtype
            return _add_node(self.tracer, module.forward, found, args, x.shape, dtype)
        if any(map(width_of, module.children())) and isinstance(mlp := MLP.ask(original, module, (example,), {}), Mlp):
            return self._mlp(mlp, double._modules, x)
        return original(double, x)

    def _mlp(self, mlp: Mlp, layers: dict[str, Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
        def gate(gate: Tensor, up: Tensor | None = None) -> Tensor:
            return apply_gate(mlp.formula, gate, up)

        factors = tuple(layers[name](x) for name in (mlp.gate, mlp.up) if name)
        width = factors[0].shape[-1] * len(factors) // 2
        gated = _add_node(self.tracer, gate, mlp.formula, factors, (*x.shape[:-1], width), factors[0].dtype)
        return layers[mlp.down](gated) if mlp.down else gated

    def _example(self, x: Tensor) -> Tensor:
        """Like it, with no symbols."""
        return self.tracer._empty([size if type(size) is int else 2 for size in x.shape], x.dtype, x.device)

    def _mixture(self, module: Any, args: tuple[Tensor, ...]) -> Mixture:
        """The model's own loop would read the routing on the host."""
        with concurrent.futures.ThreadPoolExecutor(1) as pool:  # where no mode is active
            forms = [(2 if type(x.shape[0]) is not int else len(x), x.shape[-1], x.dtype, x.device) for x in args]
            found = pool.submit(_recognise_experts, module, forms).result()
        if isinstance(found, str):
            raise UntraceableError(found)
        return Mixture(module, found)


@torch.no_grad()
def _recognise_experts(module: Any, forms: list[Any]) -> Any:
    args = tuple(torch.empty(rows, width, dtype=dtype, device=place) for rows, width, dtype, place in forms)
    if not isinstance(module, Experts):  # PyTorch's grouped GEMM may be the faster for a prompt, but not for a step
        module = copy.copy(module)
        ClassPatch(module, Experts).apply()
    return module._recognise(args, {})


def _contents(module: Module) -> dict[str, Any]:
    items = {**vars(module), **module._parameters, **module._buffers}
    return {name: (id(x), len(x) if type(x) in (list, dict) else 0) for name, x in items.items()}


def cached(node: Any, index: int) -> Node | None:
    """The node that appends to the cache, if this one is the keys (0) or the values (1) that it gives."""
    is_item = isinstance(node, Node) and node.target is operator.getitem and node.args[1] == index
    return node.args[0] if is_item and node.args[0].target is append_to_cache else None
