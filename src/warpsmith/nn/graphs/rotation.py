"""Recognises RoPE, however its channels are sliced, stacked and joined again.

A graph that only moves, adds and multiplies its inputs is a polynomial in them. Two polynomials that differ do so
almost everywhere (the Schwartz-Zippel lemma), so the graph is run once on random integers, in exact arithmetic, and
compared with each variant.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from warpsmith.nn.graphs.nodes import RESHAPES, arguments, aten, is_identity, is_op, value
from warpsmith.ops.rope.operators import rope
from warpsmith.runtime.torch_state import example_size

_ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.neg)
_JOINS = (aten.cat, aten.concat, aten.stack, aten.repeat, aten.repeat_interleave)
_MOVES = (*RESHAPES, *_JOINS, aten.transpose, aten.permute, aten.expand, operator.getitem)
_CUTS = {aten.slice: 1, aten.select: 1, aten.unbind: 1, aten.chunk: 2, aten.split: 2, aten.split_with_sizes: 2}
_LARGEST = 2**20  # so that float64 holds each sum of products exactly


class Rotation(NamedTuple):
    """The tensors go by the names of the graph's inputs."""

    x: str
    cos: str
    sin: str
    # "channels": an entry for each channel. "pairs": one for each pair. "first_half": the same, and as many unused.
    tables: Literal["channels", "pairs", "first_half"]
    # "halves": channel i pairs with i + R / 2. "neighbours": 2i with 2i + 1. "unzipped": those, written as halves.
    pairing: Literal["halves", "neighbours", "unzipped"]
    heads_first: bool  # x is (B, H, S, D), and not (B, S, H, D)
    dtype: torch.dtype

    def widen(self, table: Tensor) -> Tensor:
        """The table with an entry for each channel."""
        if self.tables == "channels":
            return table
        if self.tables == "first_half":
            table = table[..., : table.shape[-1] // 2]
        if self.pairing == "neighbours":
            return torch.stack((table, table), -1).flatten(-2)
        return torch.cat((table, table), -1)

    def apply(self, rotate: Callable[[Tensor, Tensor, Tensor, bool], Tensor], x: Tensor, *tables: Tensor) -> Tensor:
        """By a function like `warpsmith.rope`, and with tables that `widen` gave."""
        if self.pairing == "unzipped":
            x = x.unflatten(-1, (-1, 2)).mT.flatten(-2)
        cos, sin = tables
        if self.heads_first:
            return rotate(x, cos, sin, self.pairing == "neighbours")
        return rotate(x.transpose(1, 2), cos, sin, self.pairing == "neighbours").transpose(1, 2)


class _UnknownError(Exception):
    pass


def match_rotation(node: Any) -> Rotation | None:
    if not isinstance(node, Node) or not isinstance(value(node), Tensor) or value(node).dim() != 4:
        return None
    inputs = [one for one in node.graph.nodes if one.op == "placeholder"]
    dtypes = {torch.float32, value(node).dtype, *(value(one).dtype for one in inputs)}
    known: dict[Node, Any] = {}
    try:
        result = _evaluate(node, known, dtypes, torch.Generator().manual_seed(0))
    except _UnknownError:
        return None

    used = {str(one.target): known[one] for one in inputs if one in known}
    if len(used) != 3:
        return None
    variants = (("channels", "pairs", "first_half"), ("halves", "neighbours", "unzipped"), (True, False))
    for names, *variant in itertools.product(itertools.permutations(used), *variants):
        rotation = Rotation(*names, *variant, value(node).dtype)  # type: ignore[call-arg, arg-type]
        x, cos, sin = (used[name] for name in names)
        if x.shape == result.shape and cos.shape == sin.shape and _fits(rotation, x, rotation.widen(cos)):
            tables = (rotation.widen(cos), rotation.widen(sin))
            if torch.equal(rotation.apply(rope.in_pytorch, x, *tables), result):
                return rotation
    return None


def _fits(rotation: Rotation, x: Tensor, table: Tensor) -> bool:
    length = x.shape[2 if rotation.heads_first else 1]
    width = table.shape[-1]
    if tuple(table.shape[:-1]) not in ((length,), (1, length), (len(x), length)) or width % 2:
        return False
    return width == x.shape[-1] if rotation.pairing == "unzipped" else 0 < width <= x.shape[-1]


def _evaluate(node: Any, known: dict[Node, Any], dtypes: set[torch.dtype], generator: torch.Generator) -> Any:
    """In float64 on the CPU, at the sizes that the symbols were traced with."""
    if not isinstance(node, Node) or isinstance(value(node), torch.SymInt):
        return example_size(value(node))
    if node in known:
        return known[node]

    def operand(one: Any) -> Any:
        return _evaluate(one, known, dtypes, generator)

    if node.op == "placeholder" and value(node).is_floating_point() and value(node).dim():
        shape = [example_size(size) for size in value(node).shape]
        known[node] = torch.randint(1, _LARGEST, shape, generator=generator, dtype=torch.float64, device="cpu")
    elif is_identity(node, dtypes):
        known[node] = operand(node.args[0])
    elif is_polynomial(node):
        args, kwargs = map_aggregate((node.args, node.kwargs), operand)
        known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    else:
        raise _UnknownError
    return known[node]


def is_polynomial(node: Any) -> bool:
    """A cut must be of a dimension whose size is fixed, or one run would not speak for all sizes."""
    if is_op(node, *_CUTS):
        dim = arguments(node)[_CUTS[node.target.overloadpacket]]  # type: ignore[union-attr]
        return type(value(node.args[0]).shape[dim]) is int
    if is_op(node, *_ARITHMETIC):
        return all(isinstance(value(one), Tensor) for one in node.args)  # a constant could be too small to show
    return is_op(node, *_MOVES) and node.target is not aten.view.dtype
