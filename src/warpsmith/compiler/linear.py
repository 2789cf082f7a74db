"""A linear layer and its activation, between which and the next layer nothing else happens.

Inductor gives such an activation a pass over memory of its own. Where other elementwise work follows, as in a gated
MLP, it makes that pass anyway, and nothing is gained.
"""

from torch import Tensor
from torch.fx import Graph, Node

from warpsmith.compiler.proposal import LEAST_FLOPS, Proposal, refusal_of, spell, typical, unproven, without_autocast
from warpsmith.compiler.shadow import Shadow, opaque
from warpsmith.nn.graphs.formulas import match_activation
from warpsmith.nn.graphs.nodes import arguments, aten, between, is_op, source, value
from warpsmith.ops.elementwise.activations import ACTIVATIONS, ActivationName
from warpsmith.ops.gemm.api import linear

_MOST_OPS = 16  # GELU's tanh form, written out, has 8
_ALIGNMENT = 64  # elements: rows that start on 128 bytes are what TMA reads fastest


def find(node: Node, shadow: Shadow) -> Proposal | None:
    """`node` is the next layer."""
    if not is_op(node, aten.linear):
        return None
    end = source(node.args[0])
    product = _only_product_behind(end)
    if product is None or product is end:
        return None
    x, weight, bias = arguments(product)
    if value(weight).dim() != 2 or (bias is not None and value(bias).dim() != 1):
        return None
    activation = _activation(end, product)
    if activation not in ACTIVATIONS:
        return None
    rows = typical(value(x).shape[:-1])
    outputs, inputs = (typical([size]) for size in value(weight).shape)
    dtype = value(product).dtype
    inside = between(end, {product}) | {product}
    refusal = refusal_of(value(x), dtype)
    slower = unproven(value(x), dtype) or _slower(rows, outputs, inputs, value(end).requires_grad)
    what = f"{spell([rows, outputs, inputs])} with {activation}"
    return Proposal(what, end, inside, activated_linear, (x, weight, bias, activation), refusal, slower)


def _only_product_behind(node: Node) -> Node | None:
    """The linear layer of whose result alone the node is a short formula, if there is one."""
    waiting, seen, products = [node], {node}, []
    while waiting:
        one = waiting.pop()
        if one.target is opaque or len(seen) > _MOST_OPS:
            return None
        if is_op(one, aten.linear):
            products.append(one)
        else:
            waiting += [earlier for earlier in one.all_input_nodes if earlier not in seen]
            seen.update(one.all_input_nodes)
    return products[0] if len(products) == 1 else None


def _activation(end: Node, product: Node) -> str | None:
    """The formula is recognised in a graph of its own, whose input is the product."""
    graph = Graph()
    copies = {product: graph.placeholder("x")}
    copies[product].meta["val"] = value(product)
    for node in sorted({*between(end, {product}), end}):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return match_activation(copies[end], copies[product])


def _slower(rows: int, outputs: int, inputs: int, trains: bool) -> str | None:
    if trains:
        return "the backward pass needs the activation's input, so fusing saves little"
    if 2 * rows * outputs * inputs < LEAST_FLOPS:
        return "it is too small to pay for the call"
    if outputs % _ALIGNMENT or inputs % _ALIGNMENT:
        return f"its widths are not multiples of {_ALIGNMENT}"
    return None


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: ActivationName) -> Tensor:
    with without_autocast(x):
        return linear(x, weight, bias, activation=activation)
