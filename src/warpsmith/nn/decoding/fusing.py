"""Puts the kernels of `ops/decoding` into the graph of a step. Each new node says what to call, and with which nodes.

    norm, q, k, v -> norms of heads, RoPE, the cache, attention -> output, residual -> norm, gate, up -> down, residual

With experts, the last two are: norm -> router -> softmax, top k -> gate, up -> down -> weighted sum, residual.
A step has one token, so most reshapes and transposes leave the elements in their order, and are looked through.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from warpsmith.nn.calls import code_refusal
from warpsmith.nn.decoding.caches import Layer
from warpsmith.nn.decoding.rotations import Rotations
from warpsmith.nn.decoding.routing import match_routing
from warpsmith.nn.decoding.tracing import Call, Mixture, Traced, append_to_cache, cached
from warpsmith.nn.eight_bit import EightBit
from warpsmith.nn.graphs.attention import Attention, match_attention
from warpsmith.nn.graphs.formulas import Norm
from warpsmith.nn.graphs.nodes import RESHAPES, arguments, aten, is_identity, is_op, is_same_shape, source, value
from warpsmith.nn.graphs.tracing import UntraceableError
from warpsmith.nn.patches import own_class
from warpsmith.nn.rowwise import Activation
from warpsmith.ops.decoding.attending import LARGEST_GROUP, WIDEST_HEAD, Cache, Projected, Rope, attend
from warpsmith.ops.decoding.launching import is_aligned
from warpsmith.ops.decoding.mixing import MOST_CHOICES, Stack, mix, route
from warpsmith.ops.decoding.normalizing import WIDEST_ROW, normalize
from warpsmith.ops.decoding.projecting import MOST_MATRICES, Matrix, RmsNorm, format_of, project
from warpsmith.ops.elementwise.gates import Gate
from warpsmith.ops.quantized.int4.packing import STRIP
from warpsmith.runtime.cuda.binding import ACTIVATIONS
from warpsmith.runtime.device import Device
from warpsmith.runtime.op import FLOATS

_MOST_NORMED_ROWS = 16  # every block of a product normalises all the rows, which costs more than a launch beyond this


def fuse(traced: Traced, call: Call, device: Device) -> dict[int, Layer]:
    """Changes the graph, and gives it an output and the input "caches". It returns the cache's layers, by number."""
    graph = traced.graph
    appends = [node for node in graph.nodes if node.target is append_to_cache]
    graph.output(traced.logits)
    _prune(graph)
    with graph.inserting_before(next(iter(graph.nodes))):
        caches = graph.placeholder("caches")

    rotations = Rotations(graph)
    layers = {}
    for node in reversed(list(graph.nodes)):
        if (found := match_attention(node)) and _is_used(node):
            index, layer = _fuse_attention(node, found, caches, rotations)
            layers[index] = layer
    _prune(graph)
    if not layers or len(layers) != len(appends) or any(node.target is append_to_cache for node in graph.nodes):
        raise UntraceableError("it uses its cache in a way that we do not know")
    if call.windows and sorted(layers) != list(range(len(call.windows))):
        raise UntraceableError("it does not use every layer of its cache")
    for node in list(graph.nodes):
        if isinstance(mixture := node.meta.get("part"), Mixture):
            _fuse_experts(node, mixture)
    _prune(graph)
    _fuse_products(graph, device)
    _prune(graph)
    for node in list(graph.nodes):
        if isinstance(norm := node.meta.get("part"), Norm):
            _fuse_norm(node, norm)
    for node in graph.nodes:
        if is_op(node, aten.matmul) and _is_outer_product(*map(value, node.args)):  # as of RoPE's angles
            node.target = aten.mul.Tensor
        elif is_op(node, aten.embedding):
            node.target, node.args, node.kwargs = _look_up, node.args[:2], {}
        elif node.target is aten.mul.Tensor and node.args[1] == 1 and value(node).dtype == value(node.args[0]).dtype:
            node.replace_all_uses_with(node.args[0])
    _prune(graph)
    return layers


def _look_up(table: Tensor, tokens: Tensor) -> Tensor:
    """For a few tokens, PyTorch's embedding copies one row after another."""
    return table.gather(0, tokens.long().reshape(-1, 1).expand(-1, table.shape[1])).view(*tokens.shape, -1)


def _is_outer_product(a: Tensor, b: Tensor) -> bool:
    return min(a.dim(), b.dim()) > 1 and is_same_shape(a.shape[-1:], (1,))


def _prune(graph: Graph) -> None:
    for node in reversed(list(graph.nodes)):
        if node.op != "output" and not node.users:
            graph.erase_node(node)


def _is_used(node: Node) -> bool:
    waiting = [node]
    while waiting and waiting[-1].op != "output" and "is_fused" not in waiting[-1].meta:
        waiting += waiting.pop().users
    return bool(waiting)


def _insert(before: Node, run: Callable[..., Any], args: Sequence[Any], result: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_function", run, tuple(args), name="fused")
    node.meta.update(val=result, is_fused=True)
    return node


def _unmoved(node: Any) -> Any:
    """The earliest node with the same elements in the same order."""
    while is_identity(node) or (is_op(node, *RESHAPES) and node.target is not aten.view.dtype) or _swaps_a_one(node):
        node = node.args[0]
    return node


def _swaps_a_one(node: Any) -> bool:
    if not is_op(node, aten.transpose):
        return False
    shape = value(node).shape
    first, second = sorted(dim % len(shape) for dim in arguments(node)[1:])
    return second - first == 1 and any(type(size) is int and size == 1 for size in shape[first : second + 1])


def _held(norm: Any, name: str | None) -> Any:
    """The tensor of that name in the node's module."""
    return name and getattr(norm.target.__self__, name.removeprefix("self."))


def _rms_norm(node: Node, width: int) -> RmsNorm | None:
    """If the node is such a norm over rows of this width, in one dtype."""
    norm = node.meta.get("part")
    if not isinstance(norm, Norm) or norm.is_centred or norm.weight is None or norm.bias or norm.gate:
        return None
    if value(node).shape[-1] != width or norm.dtype != value(node.args[0]).dtype:
        return None
    gain = _held(node, norm.weight)
    return RmsNorm(gain, norm.eps, norm.offset) if is_aligned(gain) and gain.device == value(node).device else None


def _with_own_heads(query: Any, key_shape: Sequence[Any]) -> Node:
    """The heads that share keys may have been reshaped into the queries of one head."""
    has_their_heads = is_op(query, *RESHAPES) and is_same_shape(value(query).shape[:2], key_shape[:2])
    return query.args[0] if has_their_heads and is_same_shape(value(query.args[0]).shape[2:], key_shape[2:]) else query


def _fuse_attention(node: Node, found: Attention, caches: Node, rotations: Rotations) -> tuple[int, Layer]:
    append = cached(source(found.key), 0)
    if append is None or append is not cached(source(found.value), 1):
        raise UntraceableError("it attends to something other than its cache")
    given: Any = append.args
    keys, values, index = given
    found = found._replace(query=_with_own_heads(found.query, value(keys).shape))
    query, key = value(found.query), value(keys)
    batch, heads, length, width = key.shape
    masks = [one for one in (*found.added, found.shown) if one]
    if found.hidden or found.dropout or found.is_causal or len(masks) != 1:
        raise UntraceableError("its attention has dropout, or not exactly one mask")
    (mask,) = masks
    capacity = value(found.key).shape[2]
    if not any(is_same_shape(value(mask).shape, (rows, 1, 1, capacity)) for rows in (batch, 1)):
        raise UntraceableError("its attention's mask differs from head to head")
    is_alike = is_same_shape(value(values).shape, key.shape) and is_same_shape(query.shape[::2], (batch, 1))
    if not is_alike or length != 1 or width > WIDEST_HEAD or query.shape[1] > LARGEST_GROUP * heads:
        raise UntraceableError("the kernel for decoding does not take its heads")
    if {query.dtype, key.dtype, value(values).dtype} != {value(node).dtype} or key.dtype not in FLOATS:
        raise UntraceableError("its queries, keys and values are not of one dtype that the kernels take")

    inputs, norms, pairings = [], [], []
    for one in (found.query, keys, values):
        x, tables, pairs_neighbours = rotations.before(one)
        norm = _rms_norm(_unmoved(x), width)
        inputs.append((_unmoved(_unmoved(x).args[0] if norm else x), tables))
        norms.append(norm)
        pairings.append(pairs_neighbours)
    shape = tuple(value(node).shape[1:])
    scale = 1 / math.sqrt(width) if found.scale is None else found.scale

    def run(inputs: Any, caches: dict[int, Cache], mask: Tensor, sinks: Tensor | None) -> Tensor:
        cache = caches[index]
        q, k, v = (
            Projected(
                x.reshape(len(cache.keys), -1, width), norm, tables and Rope(tables[0], tables[1], pairs_neighbours)
            )
            for (x, tables), norm, pairs_neighbours in zip(inputs, norms, pairings, strict=True)
        )
        return attend(q, k, v, cache, scale, mask[:, 0, 0], found.softcap, sinks).view(len(cache.keys), *shape)

    node.replace_all_uses_with(_insert(node, run, (inputs, caches, mask, found.sinks), value(node)))
    return index, Layer(heads, width, key.dtype)


def _stack(experts: Any, name: str) -> Stack:
    weight, bias = getattr(experts, name), getattr(experts, f"{name}_bias") if experts.has_bias else None
    return Stack(weight.mT if experts.is_transposed else weight, bias)


def _fuse_experts(node: Node, mixture: Mixture) -> None:
    experts, gate = mixture
    x, chosen, shares = node.args
    gate_up, down = (_stack(experts, name) for name in ("gate_up_proj", "down_proj"))
    tokens, top, dtype = value(x).shape[0], value(chosen).shape[-1], value(shares).dtype
    is_routed = type(top) is int and all(is_same_shape(value(one).shape, (tokens, top)) for one in (chosen, shares))
    if not is_routed or top > MOST_CHOICES or not (gate_up.fits(value(x).dtype) and down.fits(value(x).dtype)):
        raise UntraceableError("the kernel for decoding does not take its experts")

    if routing := match_routing(chosen, shares):
        both = _insert(node, route, (*routing, dtype), (value(shares), value(chosen)))
        shares, chosen = (_insert(node, operator.getitem, (both, i), one) for i, one in enumerate(value(both)))
    result = node
    while (user := _only_user(result)) and _unmoved(user) is node:
        result = user
    residual = user and _residual(user, result)
    end = user if user and residual else node
    shape = tuple(value(end).shape[1:])

    def run(x: Tensor, chosen: Tensor, shares: Tensor, residual: Tensor | None) -> Tensor:
        return mix(x, chosen, shares, gate_up, down, gate, residual).view(-1, *shape)

    end.replace_all_uses_with(_insert(end, run, (x, chosen, shares, residual), value(end)))


def _matrix(node: Any, device: Device) -> tuple[Matrix, str] | None:
    """The weight and its format, if the node is a linear layer that the kernel takes."""
    layer: Any = node.meta.get("part")
    weight: Any
    bias: Any
    if isinstance(layer, EightBit) and layer._copy and not code_refusal(layer._stock):
        (weight,), bias = layer._copy, layer.bias
    elif isinstance(layer, torch.nn.Module) and own_class(layer) is torch.nn.Linear:
        weight, bias = layer.weight, layer.bias
    elif is_op(node, aten.linear) and all(one is None or _is_own(one) for one in arguments(node)[1:]):  # as of a router
        weight, bias = (one and one.meta["tensor"] for one in arguments(node)[1:])
    else:
        return None
    x = value(node.args[0])
    if tuple(weight.shape) != (value(node).shape[-1], x.shape[-1]) or weight.device != x.device:
        return None
    if bias is not None and (bias.dtype, bias.device, bias.shape, bias.stride()) != (
        x.dtype,
        x.device,
        weight.shape[:1],
        (1,),
    ):
        return None
    name = format_of(weight, x.dtype, device)
    has_a_row_each = type(x.shape[0]) is not int and all(type(size) is int and size == 1 for size in x.shape[1:-1])
    return (Matrix(weight, bias), name) if name and has_a_row_each else None


def _is_own(node: Node) -> bool:
    """Whether it is a tensor that the model holds."""
    return node.op == "placeholder" and "tensor" in node.meta


def _fuse_products(graph: Graph, device: Device) -> None:
    """The layers that read one input in one format share a launch. A gate's pair or a lone one has an epilogue."""
    groups: dict[Any, dict[Node, Matrix]] = {}
    for node in graph.nodes:
        if found := _matrix(node, device):
            groups.setdefault((source(node.args[0]), found[1]), {})[node] = found[0]
    order = {node: index for index, node in enumerate(graph.nodes)}
    for (_, name), group in groups.items():
        layers = list(group)
        user = _only_user(layers[0])
        part = user and user.meta.get("part")
        if user and isinstance(part, Gate) and (matrices := _gated(user, part, group, name)):
            _replace([user], layers[0], matrices, activation=part.activation, is_gated=True)
        elif len(layers) > 1:
            for start in range(0, len(layers), MOST_MATRICES):
                some = layers[start : start + MOST_MATRICES]
                _replace(some, some[0], [group[one] for one in some])
        elif user and isinstance(part, Activation) and part.name in ACTIVATIONS:
            _replace([user], layers[0], [*group.values()], activation=part.name)
        elif user and user in order and (residual := _residual(user, layers[0])):
            _replace([user], layers[0], [*group.values()], residual)
        else:
            _replace(layers, layers[0], [*group.values()])


def _fuse_norm(node: Node, norm: Norm) -> None:
    """One that no other kernel has taken in. Some models add the residual after it."""
    x = value(node.args[0])
    gain, bias = _held(node, norm.weight), _held(node, norm.bias)
    if norm.gate or norm.dtype != x.dtype or x.dtype not in FLOATS or x.shape[-1] > WIDEST_ROW:
        return
    for one in (gain, bias):
        if one is not None and (one.shape, one.stride(), one.device) != (x.shape[-1:], (1,), x.device):
            return
    user = _only_user(node)
    residual = user and _residual(user, node)
    end = user if user and residual else node

    def run(x: Tensor, residual: Tensor | None) -> Tensor:
        return normalize(x, gain, norm.eps, norm.offset, norm.is_centred, bias, residual)

    end.replace_all_uses_with(_insert(end, run, (node.args[0], residual), value(end)))


def _only_user(node: Node) -> Node | None:
    """Past any that change nothing."""
    while len(node.users) == 1:
        if not is_identity(node := next(iter(node.users))):
            return node
    return None


def _gated(gate: Node, formula: Gate, group: dict[Node, Matrix], name: str) -> list[Matrix] | None:
    layers = [source(one) for one in gate.args]
    if formula != Gate(formula.activation, formula.layout) or set(layers) != set(group):
        return None
    if formula.layout == "apart":
        return [group[one] for one in layers]
    whole = group[layers[0]]
    rows = range(whole.weight.shape[0])
    if formula.layout == "interleaved" or (name == "Int4" and len(rows) % (2 * STRIP)):
        return None
    return [whole._replace(rows=rows[part]) for part in formula.parts(len(rows))]


def _residual(total: Node, layer: Node) -> Node | None:
    """What is added to the layer's result, if it is of the same form."""
    if not is_op(total, aten.add) or arguments(total)[2] != 1 or not total.users:
        return None
    others = [one for one in total.args[:2] if source(one) is not layer]
    if len(others) != 1 or not isinstance(other := value(others[0]), Tensor):
        return None
    return others[0] if other.dtype == value(layer).dtype and is_same_shape(other.shape, value(layer).shape) else None  # type: ignore[return-value]


def _replace(
    ends: list[Node], layer: Node, matrices: list[Matrix], residual: Node | None = None, **epilogue: Any
) -> None:
    """`ends` are the nodes that the launch gives, and `layer` is one of its products."""
    x = source(layer.args[0])
    norm = _rms_norm(x, value(x).shape[-1])
    if norm and not (norm.gain.dtype == value(x).dtype == torch.bfloat16 and len(norm.gain) <= WIDEST_ROW):
        norm = None

    def run(rows: Tensor, residual: Tensor | None) -> list[Tensor]:
        if norm and len(rows) > _MOST_NORMED_ROWS:
            return project(normalize(rows, *norm), matrices, residual=residual, **epilogue)
        return project(rows, matrices, norm, residual=residual, **epilogue)

    fused = _insert(ends[0], run, (x.args[0] if norm else x, residual), [value(one) for one in ends])
    for index, end in enumerate(ends):
        end.replace_all_uses_with(_insert(ends[0], operator.getitem, (fused, index), value(end)))
