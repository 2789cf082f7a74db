"""Attention, as a call of `scaled_dot_product_attention` or written out."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from warpsmith.compiler.proposal import LEAST_FLOPS, Proposal, refusal_of, spell, typical, unproven, without_autocast
from warpsmith.compiler.shadow import Shadow
from warpsmith.nn.attending import has_usual_heads
from warpsmith.nn.graphs.attention import Attention, match_attention
from warpsmith.nn.graphs.nodes import (
    RESHAPES,
    aten,
    between,
    is_identity,
    is_op,
    is_same_shape,
    order_of,
    source,
    swapped,
    unscaled,
    value,
)
from warpsmith.ops.attention.api import attention
from warpsmith.ops.attention.operators import widest_head

_LEAST_TOKENS = 1024  # with fewer, a block's start and end outweigh its loop, and cuDNN's are quicker
_LEAST_MASKED_TOKENS = 512  # a mask slows cuDNN's kernels far more than ours, and it has none with a soft cap or sinks


def find(node: Node, shadow: Shadow) -> Proposal | None:
    found = match_attention(node)
    if found is None or any(value(one).dim() != 4 for one in found[:3]):
        return None
    q, k, dtype = value(found.query), value(found.key), value(node).dtype
    if not is_same_shape(q.shape[:2], value(node).shape[:2]):  # the queries are broadcast
        return None
    is_call = is_op(node, aten.scaled_dot_product_attention)
    what = f"{spell(q.shape)} on {spell(k.shape[2:3])} keys" + ("" if is_call else ", written out")
    refusal = refusal_of(q, dtype) or _refusal(found, dtype) or (_chosen_by_user(shadow) if is_call else None)
    slower = _slower(found, dtype)
    query, scale = _unscaled_query(found, node, shadow)
    operands = [_uncopied(one, node, shadow) for one in (query, found.key, found.value)]
    masks = (found.added, found.shown, found.hidden, found.sinks)
    options = (found.evens, scale, found.softcap, found.is_causal, found.dropout, dtype, _order(node), not is_call)
    return Proposal(what, node, found.inside, attend, (*operands, *masks, *options), refusal, slower)


def _uncopied(operand: Any, end: Node, shadow: Shadow) -> Node:
    """Programs make each head contiguous for kernels that needed it. Ours read the heads where they lie."""
    while is_identity(operand) and _can_stand_in(earlier := operand.args[0], operand, end, shadow):
        if typical(value(earlier).stride()[-1:]) != 1:
            break
        operand = earlier
    return operand


def _unscaled_query(found: Attention, end: Node, shadow: Shadow) -> tuple[Node, float | None]:
    """Whisper and OPT scale the projection of shape (B, L, H * D), which would take a pass of its own."""
    heads = swapped(source(found.query), 1, 2)
    if found.scale is not None and is_op(heads, *RESHAPES):
        rows, factor = unscaled(heads.args[0], ())
        is_split = value(rows).dim() == 3 and is_same_shape(value(rows).shape[:2], value(heads).shape[:2])
        is_uncast = value(rows).dtype == value(end).dtype
        if factor != 1 and is_split and is_uncast and _can_stand_in(rows, found.query, end, shadow):
            return rows, found.scale * factor
    return found.query, found.scale


def _can_stand_in(earlier: Any, operand: Node, end: Node, shadow: Shadow) -> bool:
    """Whether it still has its values at the end, and the same gradient reaches it."""
    skipped = {operand, *between(operand, {earlier})}
    has_gradient = all(one.meta["has_grad"] == end.meta["has_grad"] for one in skipped)
    return has_gradient and earlier in shadow.origin and shadow.is_current(earlier, end)


def _refusal(found: Attention, dtype: torch.dtype) -> str | None:
    if any(typical(value(one).shape[-1:]) > widest_head(dtype) for one in (found.query, found.value)):
        return f"the kernels take heads of up to {widest_head(dtype)} channels"
    masks = [refusal_of(value(mask), value(mask).dtype) for mask in found.added]
    if any(value(mask).device != value(found.query).device for mask in found.added):
        return "a mask is on another device"
    return next(filter(None, masks), None)


def _chosen_by_user(shadow: Shadow) -> str | None:
    """Only PyTorch's `math` backend has a second derivative, for one."""
    cuda = torch.backends.cuda
    are_all_allowed = cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and cuda.math_sdp_enabled()
    is_set_inside = any("sdp" in getattr(node.target, "__name__", "") for node in shadow.module.graph.nodes)
    return None if are_all_allowed and not is_set_inside else "the program chooses among PyTorch's attention kernels"


def _slower(found: Attention, dtype: torch.dtype) -> str | None:
    q, k, v = (value(one) for one in found[:3])
    is_usual = has_usual_heads([typical(x.shape[3:]) for x in (q, v)])
    off_hopper = None if is_usual else "we measured heads of this size only on Hopper"
    if reason := unproven(q, dtype, "attention", "attention_backward", least=1, off_hopper=off_hopper):
        return reason
    is_plain = not any((found.added, found.shown, found.hidden, found.softcap, found.sinks))
    least = _LEAST_TOKENS if is_plain else _LEAST_MASKED_TOKENS
    if min(typical(q.shape[2:3]), typical(k.shape[2:3])) < least:
        return f"our kernels win only from {least} queries and keys"
    if 2 * typical((*q.shape[:3], k.shape[2], q.shape[3] + v.shape[3])) < LEAST_FLOPS:
        return "it is too small to pay for the call"
    return None


def _order(node: Node) -> tuple[int, ...]:
    """The result's dimensions, from the outermost in memory.

    The program may take views that only the original's strides allow. But most programs go on to put each token's heads
    side by side in a new tensor, and our kernels can write them so.
    """
    if len(node.users) == 1:
        (moved,) = node.users
        is_swap = is_op(moved, aten.transpose) and {dim % 4 for dim in moved.args[1:]} == {1, 2}  # type: ignore[operator]
        is_swap = is_swap or (is_op(moved, aten.permute) and list(moved.args[1]) == [0, 2, 1, 3])  # type: ignore[arg-type]
        copies = (aten.contiguous, aten.reshape, aten.flatten)
        if is_swap and all(is_op(user, *copies) and _is_dense(value(user)) for user in moved.users):
            return (0, 2, 1, 3)
    return order_of(value(node))


def _is_dense(x: Tensor) -> bool:
    return all(typical([x.stride(dim)]) == typical(x.shape[dim + 1 :]) for dim in range(x.dim()))


def attend(
    query: Tensor,
    key: Tensor,
    values: Tensor,
    added: Sequence[Tensor],
    shown: Tensor | None,
    hidden: Tensor | None,
    sinks: Tensor | None,
    evens: bool,
    scale: float | None,
    softcap: float | None,
    is_causal: bool,
    dropout: float,
    dtype: torch.dtype,
    order: tuple[int, ...],
    may_be_written: bool,
) -> Tensor:
    """What stands in the graph."""
    if query.dim() == 3:
        query = query.unflatten(-1, (-1, key.shape[-1])).transpose(1, 2)
    mask = shown if hidden is None else ~hidden
    if added:
        bias = added[0] if len(added) == 1 else sum(one.float() for one in added)
        mask = bias if mask is None else torch.where(mask, bias, -math.inf)  # type: ignore[assignment]
    q, k, v = (x.to(dtype) for x in (query, key, values))
    options: dict[str, Any] = {"scale": scale, "softcap": softcap, "sinks": sinks, "enable_gqa": True}
    with without_autocast(query):
        out = attention(q, k, v, mask, float(dropout), is_causal, **options)
    if evens:
        means = v.mean(2, keepdim=True).repeat_interleave(q.shape[1] // v.shape[1], 1)
        out = torch.where(mask.any(-1, keepdim=True), out, means)  # type: ignore[union-attr]
    elif may_be_written:  # we save the result, which a product does not. Inductor drops a copy that nothing needs
        out = out.clone()
    return out.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])
