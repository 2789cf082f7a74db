"""Finds RoPE in the graph of a step, which has lost the bounds of the function that applied it."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from warpsmith.nn.graphs.nodes import aten, is_identity, is_op, is_same_shape, source, value
from warpsmith.nn.graphs.rotation import Rotation, is_polynomial, match_rotation
from warpsmith.runtime.op import FLOATS

_MOST_NODES = 48


class Rotations:
    def __init__(self, graph: Graph) -> None:
        self.order = {node: index for index, node in enumerate(graph.nodes)}
        self.of_tokens: set[Node] = set()  # the others depend at most on positions, as RoPE's tables do
        for node in graph.nodes:
            if node.target == "tokens" or not self.of_tokens.isdisjoint(node.all_input_nodes):
                self.of_tokens.add(node)
        self.matched: dict[str, Rotation | None] = {}  # by the text of a piece of graph, which each layer repeats
        self.tables: dict[Any, Node] = {}

    def before(self, end: Any) -> tuple[Node, tuple[Node, Node] | None, bool]:
        """What `end` is a rotation of, the tables with a row for each sequence, and whether neighbours are paired.

        If it is no rotation that the kernel has, the first is `end` itself.
        """
        inputs, inside = self._piece(end)
        rotation = self._match(inputs, inside) if len(inputs) == 3 else None
        if rotation is None or rotation.pairing == "unzipped" or not rotation.heads_first:
            return end, None, False
        x, cos, sin = (inputs[int(name)] for name in (rotation.x, rotation.cos, rotation.sin))
        x = source(x, (torch.float32,))
        if x not in self.of_tokens or value(x).dtype != value(end).dtype:
            return end, None, False
        return x, (self._table(cos, rotation), self._table(sin, rotation)), rotation.pairing == "neighbours"

    def _piece(self, end: Node) -> tuple[list[Node], list[Node]]:
        """Walks back until the tables have been met, and all else has come from one node in the shape of `end`."""
        frontier = {end}
        inside: list[Node] = []
        while len(inside) < _MOST_NODES:
            moving = frontier & self.of_tokens
            if len(moving) == 1 and len(frontier) > 2 and is_same_shape(_shape(*moving), _shape(end)):
                moving = set()
            # A table is followed back through what only spreads it over the heads.
            moving |= {node for node in frontier - self.of_tokens if _only_moves(node) and len(_shape(node)) != 3}
            if not moving:
                return sorted(frontier, key=self.order.__getitem__), inside[::-1]
            node = max(moving, key=self.order.__getitem__)
            if node.op != "call_function" or not (is_polynomial(node) or is_identity(node, FLOATS)):
                break
            inside.append(node)
            frontier.remove(node)
            frontier |= {one for one in node.all_input_nodes if isinstance(value(one), Tensor | list | tuple)}
        return [], []

    def _match(self, inputs: list[Node], inside: list[Node]) -> Rotation | None:
        piece, copies = Graph(), {}
        for index, node in enumerate(inputs):
            copies[node] = piece.create_node("placeholder", str(index), name="given")
        for node in sorted(inside, key=self.order.__getitem__):
            args, kwargs = map_arg((node.args, node.kwargs), lambda one: copies.get(one) or _size(piece, one))
            copies[node] = piece.create_node("call_function", node.target, args, kwargs)
        for node, copy in copies.items():
            copy.meta["val"] = value(node)
        text = str([(one.target, one.args, one.kwargs, value(one)) for one in piece.nodes])
        if text not in self.matched:
            self.matched[text] = match_rotation(copies[inside[-1]])
        return self.matched[text]

    def _table(self, node: Node, rotation: Rotation) -> Node:
        def widen(table: Tensor) -> Tensor:
            wide = rotation.widen(table)
            return wide.reshape(-1, wide.shape[-1]).contiguous()

        key = (node, rotation.tables, rotation.pairing)
        if key not in self.tables:
            with node.graph.inserting_after(node):
                self.tables[key] = node.graph.call_function(widen, (node,))
        return self.tables[key]


def _shape(node: Node) -> Any:
    return getattr(value(node), "shape", ())


def _only_moves(node: Node) -> bool:
    return node.op == "call_function" and is_polynomial(node) and not is_op(node, aten.add, aten.sub, aten.mul)


def _size(piece: Graph, node: Node) -> Node:
    copy = piece.create_node("call_function", node.target)
    copy.meta["val"] = value(node)
    return copy
