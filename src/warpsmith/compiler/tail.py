"""Takes the last few nodes out of a graph, to run eagerly on what the compiled rest returns."""

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.amp import autocast_mode
from torch.fx import Graph, GraphModule, Node, map_arg

from warpsmith.compiler.shadow import example

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, "to", "float")
_MOST_NODES = 4  # each is a launch of its own, where Inductor would fuse them


def _from(starts: Collection[Node], graph: Graph) -> list[Node]:
    """These nodes and all that is computed from them, in order."""
    found: dict[Node, None] = {}
    for node in graph.nodes:
        if node in starts or (node.op != "output" and any(one in found for one in node.all_input_nodes)):
            found[node] = None
    return list(found)


def obstacle(start: Node) -> str | None:
    """Why the node cannot wait until the graph has run. All that follows it must be simple, and change nothing."""
    nodes = list(start.graph.nodes)
    followers = _from([start], start.graph)[1:]
    is_simple = len(followers) <= _MOST_NODES and all(node.target in _ARITHMETIC for node in followers)
    # Whatever writes in place or changes a mode could come between a follower and its other operands.
    others = [node for node in nodes[nodes.index(start) + 1 : -1] if node not in followers]
    if is_simple and not (followers and any(map(_may_act, others))):
        return None
    return "the graph goes on to work with the loss"


def _may_act(node: Node) -> bool:
    is_pure = node.target in _ARITHMETIC and isinstance(example(node), torch.Tensor)
    return not is_pure and node.target is not autocast_mode._exit_autocast


def split_off(module: GraphModule, starts: Collection[Node]) -> Callable[..., Any]:
    """Removes these nodes and those that follow. Returns a function from the new outputs to the old."""
    graph = module.graph
    output = graph.output_node()
    moved = _from(starts, graph)
    needed = dict.fromkeys(one for node in (output, *moved) for one in node.all_input_nodes if one not in moved)

    tail = Graph()
    copies = {node: tail.placeholder(f"output_{index}") for index, node in enumerate(needed)}
    for node in moved:
        copies[node] = tail.node_copy(node, copies.__getitem__)
    tail.output(map_arg(output.args[0], copies.__getitem__))

    output.args = (tuple(needed),)
    for node in reversed(moved):
        graph.erase_node(node)
    module.recompile()
    return GraphModule(torch.nn.Module(), tail).forward
