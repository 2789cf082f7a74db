"""Finds, in the graph of a step, a router that takes a softmax and the top k in either order."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from warpsmith.nn.graphs.nodes import arguments, aten, is_last, is_op, source, value
from warpsmith.ops.decoding.mixing import MOST_CHOICES, MOST_EXPERTS
from warpsmith.runtime.op import FLOATS


class Routing(NamedTuple):
    logits: Node
    top: int
    renormalizes: bool


def match_routing(chosen: Any, shares: Any) -> Routing | None:
    """How a token's experts and their shares come from its logits, if `route` can do the same."""
    best = _item_of(source(chosen), 1)
    if not is_op(best, aten.topk):
        return None
    scores, top, dim, largest, _ = arguments(best)
    if not largest or not is_last(dim, scores) or type(top) is not int:
        return None

    def is_best(node: Any) -> bool:
        return _item_of(source(node, FLOATS), 0) is best

    if is_best(_before_softmax(shares)):
        logits, renormalizes = scores, True
    elif is_best(shares) or is_best(_before_renormalizing(shares)):
        logits, renormalizes = _before_softmax(scores), not is_best(shares)
    else:
        return None
    if logits is None:
        return None
    logits = source(logits, (torch.float32,))
    form = value(logits)
    is_taken = form.dim() == 2 and form.dtype in FLOATS and type(form.shape[1]) is int
    return (
        Routing(logits, top, renormalizes)
        if is_taken and form.shape[1] <= MOST_EXPERTS and top <= MOST_CHOICES
        else None
    )


def _item_of(node: Any, index: int) -> Any:
    return node.args[0] if is_op(node, operator.getitem) and node.args[1] == index else None


def _before_softmax(node: Any) -> Any:
    node = source(node, FLOATS)
    return node.args[0] if is_op(node, aten.softmax, aten._softmax) and is_last(node.args[1], node) else None


def _before_renormalizing(node: Any) -> Any:
    """`x`, if the node is `x / x.sum(-1, keepdim=True)`."""
    node = source(node, FLOATS)
    if not is_op(node, aten.div) or node.target is not aten.div.Tensor:
        return None
    x, total = (source(one, FLOATS) for one in node.args)
    if not is_op(total, aten.sum) or total.target is not aten.sum.dim_IntList:
        return None
    summed, dims, keeps_dims, _ = arguments(total)
    return x if source(summed, FLOATS) is x and keeps_dims and is_last(dims, x) else None
