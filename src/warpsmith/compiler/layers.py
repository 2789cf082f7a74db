"""Linear layers that gain by a fused product: those of an MLP, and those side by side on one input.

Inductor calls cuBLAS for each layer, and gives whatever lies between two of them a pass over memory of its own. We do
that work in the products' epilogues. What follows the last layer is left, since Inductor fuses it with the next norm.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from warpsmith.compiler.proposal import LEAST_FLOPS, Proposal, refusal_of, spell, typical, unproven, without_autocast
from warpsmith.compiler.shadow import Shadow, opaque
from warpsmith.nn.graphs.formulas import match_activation, match_gating
from warpsmith.nn.graphs.nodes import arguments, aten, between, is_op, is_same_shape, source, value
from warpsmith.ops.elementwise.activations import ACTIVATIONS, ActivationName
from warpsmith.ops.elementwise.gates import Gate, Layout
from warpsmith.ops.fused.api import Layer, linears, mlp
from warpsmith.ops.fused.operators import MOST_LAYERS

_MOST_OPS = 20  # between two layers. GELU's tanh form, written out, has 8
_LEAST_ROWS = 1024  # with fewer, reading the weights takes the time, and the activations stay in L2
_MOST_INPUTS = 4096  # the pass that is saved shrinks beside the product as K grows
_ALIGNMENT = 64  # elements: rows that start on 128 bytes are what TMA reads fastest


def find_mlp(node: Node, shadow: Shadow) -> Proposal | None:
    """`node` is the last layer. Before it is one layer, or a gate and `up`: two layers, or the halves of one."""
    hidden, products = _formula_before(node)
    if len(products) not in (1, 2) or len({_input(one) for one in products}) > 1:
        return None
    has_fixed_width = all(type(value(one).shape[-1]) is int for one in products)
    if not has_fixed_width and any(is_op(one, aten.slice) for one in {hidden, *between(hidden, products)}):
        return None  # which columns it reads would depend on the width
    copies = _apart(hidden, products)
    refusal = _refusal(products[0])
    if activation := match_activation(copies[hidden], copies[products[0]]):
        layout, what = None, activation
    elif found := match_gating(copies[hidden]):
        activation, layout, what = found.formula.activation, found.formula.layout, f"gated {found.formula.activation}"
        products.sort(key=lambda one: copies[one] is not found.gate)
        if found.formula != Gate(activation, layout) or layout == "interleaved":
            refusal = refusal or "the fused product takes no clamp, shift or interleaved columns"
    if activation not in ACTIVATIONS or value(node).dtype != value(hidden).dtype:
        return None
    if len({arguments(one)[2] is None for one in products}) > 1:
        refusal = refusal or "only one of the gate's factors has a bias"
    layers = [*products, node]
    weights, biases = ([arguments(one)[place] for one in layers] for place in (1, 2))
    inside = between(node, {*products, weights[-1], biases[-1]}) | {*products}
    operands = (products[0].args[0], weights, biases, layout, activation)
    return Proposal(f"{_spell(products)} with {what}", node, inside, fused_mlp, operands, refusal, _slower(layers))


def find_shared(node: Node, shadow: Shadow) -> Proposal | None:
    """`node` is the first of several layers on one input, such as the projections of queries, keys and values."""
    if not _is_layer(node):
        return None
    x = _input(node)
    products = sorted(one for one in _layers_on(x) if _input(one) is x and value(one).dtype == value(node).dtype)
    if not 2 <= len(products) <= MOST_LAYERS or products[0] is not node:
        return None
    operands = (node.args[0], [one.args[1] for one in products], [arguments(one)[2] for one in products])
    verdicts = (_refusal(node), _slower(products))
    return Proposal(_spell(products), node, frozenset(), shared, operands, *verdicts, other_ends=tuple(products[1:]))


def _is_layer(node: Node) -> bool:
    """With a matrix of weights, and a bias for each output or none."""
    if not is_op(node, aten.linear):
        return False
    _, weight, bias = (value(one) for one in arguments(node))
    return weight.dim() == 2 and (bias is None or is_same_shape(bias.shape, weight.shape[:1]))


def _input(product: Node) -> Node:
    """Autocast casts it again for each layer."""
    x: Any = product.args[0]
    is_cast = is_op(x, aten.to, aten._to_copy)
    return x.args[0] if is_cast and x.meta["step"] == product.meta["step"] else x


def _layers_on(x: Node) -> set[Node]:
    return {one for user in x.users for one in (user, *user.users) if _is_layer(one)}


def _formula_before(node: Node) -> tuple[Any, list[Node]]:
    """A layer's input, and the layers of whose results alone that is a short formula. If it is not, no layers."""
    if not _is_layer(node) or is_op(end := source(node.args[0]), aten.linear):
        return None, []
    waiting, seen, products = [end], {end}, []
    while waiting:
        one = waiting.pop()
        if one.target is opaque or len(seen) > _MOST_OPS:
            return None, []
        if _is_layer(one):
            products.append(one)
        else:
            waiting += [earlier for earlier in one.all_input_nodes if earlier not in seen]
            seen.update(one.all_input_nodes)
    return end, sorted(products)


def _apart(end: Node, products: Sequence[Node]) -> dict[Node, Node]:
    """Copies a formula to a graph of its own, whose inputs are the products at their traced widths."""
    graph = Graph()
    copies = {}
    for product in products:
        copies[product] = graph.placeholder(product.name)
        *rows, width = value(product).shape
        copies[product].meta["val"] = value(product).new_empty((*rows, typical([width])))
    for node in sorted({*between(end, products), end}):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return copies


def _spell(products: Sequence[Node]) -> str:
    """As M x N x K, with each layer's N."""
    x = value(products[0].args[0])
    outputs = "+".join(spell(value(one).shape[-1:]) for one in products)
    return f"{typical(x.shape[:-1])}x{outputs}x{spell(x.shape[-1:])}"


def _refusal(product: Node) -> str | None:
    return refusal_of(value(product.args[0]), value(product).dtype)


def _slower(products: Sequence[Node]) -> str | None:
    first = value(products[0])
    weights = [value(one.args[1]) for one in products]
    if reason := unproven(first, first.dtype, "gemm", off_hopper="only on Hopper are our products fused"):
        return reason
    rows = typical(first.shape[:-1])
    if rows < _LEAST_ROWS or 2 * rows * sum(typical(weight.shape) for weight in weights) < LEAST_FLOPS:
        return "it is too small to pay for the call"
    if typical(weights[0].shape[1:]) > _MOST_INPUTS:
        return f"with more than {_MOST_INPUTS} inputs, fusing saves too little"
    if any(typical([size]) % _ALIGNMENT for weight in weights for size in weight.shape):
        return f"its widths are not multiples of {_ALIGNMENT}"
    return None


def fused_mlp(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    layout: Layout | None,
    activation: ActivationName,
) -> Tensor:
    """The layout is None if there is no gate."""

    def factors(first: Sequence[Any]) -> Sequence[Any]:
        if layout == "apart":
            return first
        if layout is None or first[0] is None:
            return first[0], None
        return first[0].chunk(2)[:: 1 if layout == "gate_first" else -1]

    gate, up = factors(weights[:-1])
    gate_bias, up_bias = factors(biases[:-1])
    with without_autocast(x):
        return mlp(x, gate, up, weights[-1], gate_bias, up_bias, biases[-1], activation=activation)


def shared(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    with without_autocast(x):
        return linears(x, [Layer(weight, bias=bias) for weight, bias in zip(weights, biases, strict=True)])
