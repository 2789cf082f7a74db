"""Reads the nodes of a graph."""

import math
from collections.abc import Collection, Sequence
from typing import Any, TypeGuard

import torch
from torch.fx import Node

from warpsmith.runtime.torch_state import example_size, schema_of

aten: Any = torch.ops.aten

_CASTS = (aten.to, aten._to_copy, aten.type_as)
_COPIES = (aten.clone, aten.contiguous, aten.alias)
_VIEWS = (aten.view, aten._unsafe_view, aten.view_as, aten.unflatten, aten.unsqueeze, aten.squeeze)
RESHAPES = (*_VIEWS, aten.reshape, aten.reshape_as, aten.flatten)


def value(node: Any) -> Any:
    """The fake tensor or the size that a node gives. A constant is its own value."""
    return node.meta["val"] if isinstance(node, Node) else node


def is_op(node: Any, *ops: Any) -> TypeGuard[Node]:
    """Whether it is a call of any overload of these."""
    return isinstance(node, Node) and getattr(node.target, "overloadpacket", node.target) in ops


def arguments(node: Node) -> list[Any]:
    """In the order of the op's schema, with the defaults filled in."""
    rest = schema_of(node.target).arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(one.name, one.default_value) for one in rest)]


def is_number(x: Any) -> TypeGuard[float]:
    """A size that may vary is not one."""
    return type(x) in (int, float)


def is_same_size(a: Any, b: Any) -> bool:
    """For every input that the graph serves. Asking adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(a == b)


def is_same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(is_same_size, a, b))


def is_last(dim: Any, node: Any) -> bool:
    """Whether `dim`, or a list of it alone, is the node's last dimension."""
    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    return dims in ([-1], [value(node).dim() - 1])


def order_of(x: torch.Tensor) -> tuple[int, ...]:
    """Its dimensions, from the outermost in memory. One that is expanded or of size 1 keeps its own place."""
    strides = [example_size(one) or 0 for one in x.stride()]
    free = [dim for dim, size in enumerate(x.shape) if strides[dim] and example_size(size) != 1]
    moved = dict(zip(free, sorted(free, key=lambda dim: -strides[dim]), strict=True))
    return tuple(moved.get(dim, dim) for dim in range(x.dim()))


def is_identity(node: Any, dtypes: Collection[torch.dtype] = ()) -> bool:
    """Whether it gives its first argument's values. A cast does, but for rounding, if it is to one of `dtypes`."""
    if is_op(node, *_CASTS):
        before, after = value(node.args[0]), value(node)
        is_rounding = before.is_floating_point() and after.dtype in dtypes
        return before.device == after.device and (before.dtype == after.dtype or is_rounding)
    if is_op(node, aten.dropout):
        _, share, is_training = arguments(node)
        return share == 0 or not is_training
    if is_op(node, *RESHAPES, aten.expand, aten.slice):
        before, after = value(node.args[0]), value(node)
        return before.dtype == after.dtype and is_same_shape(before.shape, after.shape)
    return is_op(node, *_COPIES)


def source(node: Any, dtypes: Collection[torch.dtype] = ()) -> Any:
    """The earliest node that has this one's values."""
    while is_identity(node, dtypes):
        node = node.args[0]
    return node


def unscaled(node: Any, dtypes: Collection[torch.dtype]) -> tuple[Any, float]:
    """The earliest node of which this one is a constant multiple, and the constant."""
    factor = 1.0
    while is_op(node := source(node, dtypes), aten.mul, aten.div) and len(arguments(node)) == 2:
        operand, constant = node.args
        if not is_number(constant) or constant == 0 or not math.isfinite(constant):
            break
        factor = factor * constant if is_op(node, aten.mul) else factor / constant
        node = operand
    return node, factor


def uncapped(node: Any, dtypes: Collection[torch.dtype]) -> tuple[Any, float, float | None]:
    """`x`, `scale` and `cap`, where the node is `cap * tanh(scale * x / cap)`; or with no cap, `scale * x`."""
    node, outer = unscaled(node, dtypes)
    if not is_op(node, aten.tanh) or outer < 0:
        return node, outer, None
    node, inner = unscaled(node.args[0], dtypes)
    return node, inner * outer, outer


def swapped(node: Any, first: int, second: int) -> Any:
    """The node of which this one is a transpose in these two dimensions, or None."""
    if not is_op(node, aten.transpose, aten.permute, aten.mT, aten.t, aten.numpy_T):
        return None
    rank = value(node).dim()
    if is_op(node, aten.permute):
        order = [dim % rank for dim in node.args[1]]  # type: ignore[union-attr]
    elif is_op(node, aten.numpy_T):
        order = list(reversed(range(rank)))
    else:
        order = _exchanged(rank, *(node.args[1:] or (-1, -2)))
    return node.args[0] if order == _exchanged(rank, first, second) else None


def _exchanged(rank: int, first: Any, second: Any) -> list[int]:
    order = list(range(rank))
    order[first], order[second] = order[second], order[first]
    return order


def between(end: Node, starts: Collection[Any]) -> frozenset[Node]:
    """The nodes that `end` is computed from, back to `starts` and without them."""
    found: set[Node] = set()
    waiting = list(end.all_input_nodes)
    while waiting:
        node = waiting.pop()
        if node not in found and node not in starts and isinstance(value(node), torch.Tensor | tuple | list):
            found.add(node)
            waiting += node.all_input_nodes
    return frozenset(found)
