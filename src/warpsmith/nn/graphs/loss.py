"""Recognises an output layer with its loss: `cross_entropy(cap(scale * (x W^T + bias)), target)`."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from warpsmith.nn.graphs.nodes import (
    RESHAPES,
    arguments,
    aten,
    between,
    is_last,
    is_number,
    is_op,
    is_same_size,
    source,
    swapped,
    uncapped,
    value,
)

_REDUCTIONS = ("none", "mean", "sum")  # as ATen numbers them
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)

Cut = tuple[int, int | None, int | None, int]  # the arguments of `aten.slice`: a dimension, start, end and step


class Loss(NamedTuple):
    """Cast `x` and `weight` to `dtype`, take the `cuts` of `x`, and flatten it to a row for each label."""

    x: Node
    weight: Node  # of shape (classes, hidden)
    bias: Node | None
    target: Node  # of one dimension
    dtype: torch.dtype  # of the product
    scale: float
    softcap: float | None
    ignore_index: int
    reduction: str
    label_smoothing: float
    inside: frozenset[Node]  # the nodes that only serve it, unless they have users elsewhere
    cuts: tuple[Cut, ...] = ()  # such as the one that drops each sequence's last token


def match_loss(node: Any) -> Loss | None:
    """`node` is a call of `cross_entropy`."""
    if not is_op(node, aten.cross_entropy_loss):
        return None
    logits, target, class_weights, reduction, ignore_index, smoothing = arguments(node)
    if value(logits).dim() != 2 or value(target).dtype != torch.int64 or class_weights is not None:
        return None
    if not all(map(is_number, (reduction, ignore_index, smoothing))):
        return None

    whole, late_cuts = _uncut(unflattened(logits))
    capped, scale, softcap = uncapped(whole, _FLOATS)
    product, early_cuts = _uncut(capped if late_cuts else unflattened(capped))
    if is_op(product, aten.linear):
        x, weight, bias = arguments(product)
    elif is_op(product, aten.matmul):
        x, weight, bias = product.args[0], swapped(source(product.args[1]), -1, -2), None
    else:
        return None
    if (
        weight is None
        or value(weight).dim() != 2
        or (bias is not None and value(bias).shape != value(weight).shape[:1])
    ):
        return None

    dtype = value(product).dtype
    inside = between(node, {x, weight, bias, target})
    if any(value(one).dtype not in (dtype, torch.float32) for one in inside - set(product.all_input_nodes)):
        return None
    options = (ignore_index, _REDUCTIONS[reduction], smoothing)
    return Loss(x, weight, bias, target, dtype, scale, softcap, *options, inside, early_cuts + late_cuts)


def _uncut(node: Any) -> tuple[Any, tuple[Cut, ...]]:
    """The earliest node of which this one has some of the rows, and the slices that lead from there."""
    cuts: tuple[Cut, ...] = ()
    while is_op(node := source(node, _FLOATS), aten.slice):
        whole, dim, start, end, step = arguments(node)
        if is_last(dim, node) or any(isinstance(one, Node) for one in (start, end, step)):
            break
        node, cuts = whole, ((dim, start, end, step), *cuts)
    return node, cuts


def unflattened(node: Any) -> Any:
    """The earliest node that has the same rows in the same order."""
    while is_op(node := source(node, _FLOATS), *RESHAPES):
        before, after = value(node.args[0]), value(node)
        if before.dtype != after.dtype or not before.dim() or not is_same_size(before.shape[-1], after.shape[-1]):
            break
        node = node.args[0]
    return node
