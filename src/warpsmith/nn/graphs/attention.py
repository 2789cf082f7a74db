"""Recognises attention, written out or as `scaled_dot_product_attention`.

S = cap(scale * Q K^T) + masks        P = softmax(S, with a column of sinks)        O = dropout(P) V
"""

import math
import operator
from collections.abc import Collection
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
    is_same_shape,
    is_same_size,
    source,
    swapped,
    uncapped,
    unscaled,
    value,
)

Dtypes = Collection[torch.dtype]

_LOW = -1e9  # beside any real score, one of this or less has a weight of exactly zero


class Attention(NamedTuple):
    """Cast the query, key and value to the result's dtype. The last two may have a divisor of the query's heads.

    Written out, a query that sees no key gives NaN. Our kernels give zeros, as `scaled_dot_product_attention` does.
    """

    query: Node
    key: Node
    value: Node
    scale: float | None  # None for one over the root of the width
    softcap: float | None = None
    added: tuple[Node, ...] = ()  # to the scores
    shown: Node | None = None  # a boolean mask that is True where a query sees a key
    hidden: Node | None = None  # or one that is True where it does not
    sinks: Node | None = None  # of shape (heads,)
    evens: bool = False  # the mask sets scores to a low number, so a query that sees no key gives the values' mean
    is_causal: bool = False
    dropout: float = 0.0
    inside: frozenset[Node] = frozenset()  # the nodes that only serve it, unless they have users elsewhere


def match_attention(node: Any) -> Attention | None:
    """`node` is the product with the values, or a call of `scaled_dot_product_attention`."""
    if is_op(node, aten.scaled_dot_product_attention):
        found = _match_call(node)
    elif _factors(node, "ij,jd->id") and value(node).dim() == 4:
        found = _match_products(node, (torch.float32, value(node).dtype))
    elif is_op(node, aten.mul) and value(node).dim() == 4:
        found = _match_rescaled(node, (torch.float32, value(node).dtype))
    else:
        return None
    if found is None:
        return None
    found = _with_shared_heads(found)
    operands = {*found.added, *(one for one in found if isinstance(one, Node))}
    return found._replace(inside=between(node, operands))


def _factors(node: Any, equation: str) -> Any:
    """The operands of a `matmul` or an `einsum` that is this equation over batches and heads; or None."""
    if is_op(node, aten.matmul):
        return node.args if equation == "ij,jd->id" else None
    if not is_op(node, aten.einsum):
        return None
    given, operands, _ = arguments(node)
    wanted = "bh" + equation.replace(",", ",bh").replace(">", ">bh")
    is_alike = _respelt(given.replace(" ", "").replace("...", "()")) == _respelt(wanted)
    if not is_alike or any(value(one).dim() != 4 for one in operands):
        return None
    summed = value(operands[1]).shape[2 if equation == "ij,jd->id" else 3]  # an einsum would broadcast it
    return operands if is_same_size(value(operands[0]).shape[3], summed) else None


def _respelt(equation: str) -> list[Any]:
    """With each index named by where it first comes."""
    return [one if one in ",->" else equation.index(one) for one in equation]


def _match_call(node: Node) -> Attention | None:
    query, key, values, mask, dropout, is_causal, scale, _ = arguments(node)
    if not is_number(dropout) or type(is_causal) is not bool or not (scale is None or is_number(scale)):
        return None
    found = Attention(query, key, values, scale, is_causal=is_causal, dropout=dropout)
    if mask is None:
        return found
    return found._replace(shown=mask) if value(mask).dtype == torch.bool else found._replace(added=(mask,))


def _match_products(node: Node, dtypes: Dtypes) -> Attention | None:
    weights, values = (source(one, dtypes) for one in _factors(node, "ij,jd->id"))
    dropout = 0.0
    if is_op(weights, aten.dropout):
        dropout = arguments(weights)[1]
        weights = source(weights.args[0], dtypes)
    drops_a_column = is_op(weights, aten.slice) and _drops_last_column(weights)
    if drops_a_column:
        weights = source(weights.args[0], dtypes)
    if not is_op(weights, aten.softmax) or not is_last(weights.args[1], weights) or not is_number(dropout):
        return None
    if value(weights).dtype not in dtypes:
        return None

    scores = _without_maximum(source(weights.args[0], dtypes), dtypes)
    sinks = None
    if drops_a_column:
        if not is_op(scores, aten.cat) or len(arguments(scores)[0]) != 2 or not is_last(arguments(scores)[1], scores):
            return None
        scores, column = arguments(scores)[0]
        if (sinks := _sinks_of(column, dtypes)) is None:
            return None

    found = _match_scores(scores, values, dtypes)
    if found is None or (found.evens and (sinks or found.added)):  # what a query with no key gives would depend on them
        return None
    return found._replace(sinks=sinks, dropout=dropout)


def _match_rescaled(node: Node, dtypes: Dtypes) -> Attention | None:
    """Sinks in their other form: the result without them, times `sigmoid(logsumexp(S) - sinks)`."""
    product, share = (source(one, dtypes) for one in node.args)
    if not is_op(product, aten.matmul) or not is_op(share, aten.unsqueeze) or not is_last(share.args[1], share):
        return None
    if not is_op(share := source(share.args[0], dtypes), aten.sigmoid):
        return None
    if not is_op(gap := source(share.args[0], dtypes), aten.sub) or arguments(gap)[2] != 1:
        return None
    lse, sinks = (source(one, dtypes) for one in gap.args[:2])
    weights = source(product.args[0], dtypes)
    found = _match_products(product, dtypes)
    if found is None or found.evens or not is_op(weights, aten.softmax) or not is_op(lse, aten.logsumexp):
        return None
    scores, dim, keeps_dim = arguments(lse)
    if source(scores, dtypes) is not source(weights.args[0], dtypes) or not is_last(dim, scores) or keeps_dim:
        return None
    sinks = _vector_of(sinks, (1, value(node).shape[1], 1), dtypes)
    return None if sinks is None else found._replace(sinks=sinks)


def _match_scores(scores: Any, values: Node, dtypes: Dtypes) -> Attention | None:
    """Takes off one mask at a time, down to the product."""
    scores = source(scores, dtypes)
    if is_op(scores, aten.add) and arguments(scores)[2] == 1:
        for rest, mask in (scores.args[:2], scores.args[1::-1]):
            is_bias = _is_mask(mask, rest, scores) and value(mask).is_floating_point()
            if is_bias and (found := _match_scores(rest, values, dtypes)):
                return found._replace(added=(*found.added, source(mask)))
        return None
    if is_op(scores, aten.masked_fill, aten.where) and len(scores.args) == 3:
        is_fill = is_op(scores, aten.masked_fill)
        rest, mask = scores.args[:2] if is_fill else scores.args[1::-1]
        fill = scores.args[2]
        if not is_number(fill) or not _is_mask(mask, rest, scores) or not value(scores).is_floating_point():
            return None
        if not fill <= max(_LOW, torch.finfo(value(scores).dtype).min):
            return None
        found = _match_scores(rest, values, dtypes)
        if found is None or found.shown or found.hidden:
            return None
        found = found._replace(evens=fill != -math.inf)
        return found._replace(hidden=source(mask)) if is_fill else found._replace(shown=source(mask))

    product, scale, softcap = uncapped(scores, dtypes)
    factors = _factors(product, "ij,jd->id") or _factors(product, "id,jd->ij")
    if factors is None:
        return None
    query, query_scale = unscaled(factors[0], dtypes)
    key, outer_scale = unscaled(factors[1], dtypes)
    if _factors(product, "ij,jd->id") and (key := swapped(key, -1, -2)) is None:
        return None
    key, key_scale = unscaled(key, dtypes)
    for one in (query, key, values):
        if value(one).dim() != 4 or not is_same_shape(value(one).shape[:2], value(query).shape[:2]):
            return None
    return Attention(query, key, values, scale * query_scale * outer_scale * key_scale, softcap)


def _is_mask(mask: Any, scores: Any, masked: Node) -> bool:
    """Whether it is a tensor that leaves the scores their shape."""
    if not all(isinstance(value(one), torch.Tensor) for one in (mask, scores)):
        return False
    return is_same_shape(value(scores).shape, value(masked).shape)


def _drops_last_column(node: Node) -> bool:
    _, dim, start, end, step = arguments(node)
    return is_last(dim, node) and start in (None, 0) and end == -1 and step == 1


def _without_maximum(scores: Any, dtypes: Dtypes) -> Any:
    """A softmax is the same whether or not each row's maximum is subtracted first."""
    if not is_op(scores, aten.sub) or arguments(scores)[2] != 1:
        return scores
    rest, maximum = (source(one, dtypes) for one in scores.args[:2])
    if is_op(maximum, operator.getitem) and maximum.args[1] == 0:
        maximum = maximum.args[0]
    if not is_op(maximum, aten.max, aten.amax) or len(arguments(maximum)) != 3:
        return scores
    of, dim, keeps_dim = arguments(maximum)
    return rest if source(of, dtypes) is rest and is_last(dim, rest) and keeps_dim else scores


def _sinks_of(column: Any, dtypes: Dtypes) -> Node | None:
    """The vector that was spread to this column of shape (B, H, L, 1)."""
    column = source(column, dtypes)
    heads = value(column).shape[1]
    if not is_same_size(value(column).shape[-1], 1):
        return None
    if is_op(column, aten.expand):
        column = source(column.args[0], dtypes)
    return _vector_of(column, (1, heads, 1, 1), dtypes)


def _vector_of(node: Any, shape: tuple[Any, ...], dtypes: Dtypes) -> Node | None:
    """The vector with a value for each head, if the node is that in this shape."""
    if not isinstance(value(node), torch.Tensor) or not is_same_shape(value(node).shape, shape):
        return None
    while is_op(node, *RESHAPES):
        node = source(node.args[0], dtypes)
    return node if is_same_shape(value(node).shape, shape[1:2]) else None


def _with_shared_heads(found: Attention) -> Attention:
    key, values = _unrepeated(found.key), _unrepeated(found.value)
    if key is None or values is None or not is_same_size(value(key).shape[1], value(values).shape[1]):
        return found
    return found._replace(key=key, value=values)


def _unrepeated(node: Any) -> Any:
    """The tensor whose heads this one repeats, each several times in a row; or None."""
    node = source(node)
    if value(node).dim() != 4:
        return None
    if is_op(node, aten.repeat_interleave):
        x, times, dim, *_ = arguments(node)
        return source(x) if is_number(times) and dim in (1, -3) else None
    if not is_op(node, *RESHAPES) or not is_op(spread := source(node.args[0]), aten.expand):
        return None
    if not is_op(inserted := source(spread.args[0]), aten.unsqueeze) or inserted.args[1] not in (2, -3):
        return None
    x = source(inserted.args[0])
    if value(x).dim() != 4 or value(spread).dim() != 5:
        return None
    batch, heads, length, width = value(x).shape
    times = value(spread).shape[2]
    is_spread = is_same_shape(value(spread).shape, (batch, heads, times, length, width))
    return x if is_spread and is_same_shape(value(node).shape, (batch, heads * times, length, width)) else None
