"""An output layer with its cross-entropy.

If nothing else needs the logits, they are never made whole. If they are an output of the graph, as in Transformers,
they must be made. Then the loss alone is ours, and runs after the graph. Inside it, AOTAutograd would fill a gradient
as large as the logits with zeros for that output, and add it to the loss's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from warpsmith.compiler.proposal import Proposal, refusal_of, spell, typical, unproven, without_autocast
from warpsmith.compiler.shadow import Shadow, from_product
from warpsmith.nn.graphs.loss import Loss, match_loss, unflattened
from warpsmith.nn.graphs.nodes import aten, value
from warpsmith.ops.loss.api import cross_entropy_request, linear_cross_entropy_request, what_to_keep
from warpsmith.runtime.call import solve

_LEAST_LOGITS = 2**27  # a pass over fewer takes an H100 no longer than our call takes the host


def find(node: Node, shadow: Shadow) -> Proposal | None:
    found = match_loss(node)
    if found is None:
        return None
    x, sizes = value(found.x), value(node.args[0]).shape
    what = f"{spell(sizes)} logits"
    options = (found.ignore_index, found.reduction, found.label_smoothing, value(node).dtype)
    refusal = refusal_of(x, found.dtype) or refusal_of(x, value(node).dtype)
    slower = unproven(x, found.dtype, "gemm") or ("the logits are few" if typical(sizes) < _LEAST_LOGITS else None)

    if logits := _returned_logits(node, found, shadow):
        inside = frozenset(one for one in from_product(found.inside) if one > logits)
        operands = (logits, found.target, *options)
        return Proposal(f"{what}, which are returned", node, inside, of_logits, operands, refusal, slower, True)
    if found.reduction == "none" and any(one and value(one).requires_grad for one in (found.weight, found.bias)):
        slower = slower or "with a loss for each row, our backward pass would compute the logits again"
    layer = (found.x, found.cuts, found.weight, found.bias, found.dtype, found.scale, found.softcap)
    arguments = (*layer, found.target, *options)
    return Proposal(what, node, found.inside, of_hidden, arguments, refusal, slower)


def _returned_logits(node: Node, found: Loss, shadow: Shadow) -> Node | None:
    """The logits, if they are an output of the graph and the loss takes them as they are."""
    returned = [one for one in from_product(found.inside) if any(map(shadow.is_output, one.users))]
    return returned[0] if len(returned) == 1 and unflattened(returned[0]) is unflattened(node.args[0]) else None


def of_hidden(
    x: Tensor,
    cuts: Sequence[Sequence[Any]],
    weight: Tensor,
    bias: Tensor | None,
    product_dtype: torch.dtype,
    scale: float,
    softcap: float | None,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    dtype: torch.dtype,
) -> Tensor:
    for cut in cuts:
        x = aten.slice(x, *cut)
    rows = x.to(product_dtype).reshape(-1, x.shape[-1])
    options = (ignore_index, reduction, smoothing, scale, softcap, bias)
    with without_autocast(x):
        request = linear_cross_entropy_request(rows, weight.to(product_dtype), target, *options)
        # Inductor would hold all the logits, so we may hold whatever spares us a fourth product.
        return solve(lambda: request.but(dtype=dtype, keeps=what_to_keep(request, any_size=True)), None, ())


def of_logits(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float, dtype: torch.dtype
) -> Tensor:
    rows = logits.reshape(-1, logits.shape[-1])
    with without_autocast(logits):
        request = cross_entropy_request(rows, target, None, None, ignore_index, None, reduction, smoothing)
        return solve(lambda: request.but(dtype=dtype), None, ())
