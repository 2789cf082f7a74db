"""Finds our patterns in a graph of Dynamo's, and puts in our ops where that is both right and faster."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from warpsmith.compiler import attention, layers, loss, tail
from warpsmith.compiler.proposal import Proposal
from warpsmith.compiler.reporting import Decision, place_of
from warpsmith.compiler.shadow import Shadow, UnreadableError, from_product
from warpsmith.nn.graphs.nodes import aten, is_op, value
from warpsmith.runtime.dispatch import mode, warn_once

# Where two patterns overlap, the earlier kind has it.
KINDS: dict[str, Callable[[Node, Shadow], Proposal | None]] = {
    "attention": attention.find,
    "loss": loss.find,
    "mlp": layers.find_mlp,
    "qkv": layers.find_shared,
}

# Dynamo has no node for a cast that autocast makes, nor for a step of `x[:, :2, None]`. Those are made again.
_REPEATABLE = (aten.to, aten._to_copy, aten.slice, aten.select)


class Settings(NamedTuple):
    force: bool = False  # replace even where we do not know that it gains
    skip: tuple[str, ...] = ()


class Rewritten(NamedTuple):
    decisions: list[Decision]
    tail: Callable[..., Any] | None  # from the graph's new outputs to those that it had


def rewrite(module: GraphModule, settings: Settings) -> Rewritten:
    """Changes the module in place."""
    try:
        shadow = Shadow(module)
        regions = [(region, _proposals(region)) for region in _with_regions(shadow)]
    except Exception as error:  # nothing has been changed yet, and Inductor may well compile what we cannot read
        reason = str(error)
        if not isinstance(error, UnreadableError):
            if mode.strict:
                raise
            reason = f"reading it raised {error!r}"
            warn_once(f"Warpsmith leaves a whole graph to Inductor, since {reason}")
        return Rewritten([Decision("all", "a whole graph", place_of(module.graph.output_node().prev), reason)], None)
    decisions: list[Decision] = []
    deferred = []
    for region, proposals in regions:
        deferred += _rewrite(region, proposals, settings, decisions, can_defer=region is shadow)
    return Rewritten(decisions, tail.split_off(module, deferred) if deferred else None)


def _with_regions(shadow: Shadow) -> list[Shadow]:
    return [*(inner for region in shadow.regions for inner in _with_regions(region)), shadow]


def _proposals(shadow: Shadow) -> list[tuple[str, Proposal]]:
    found = [(kind, find(node, shadow)) for kind, find in KINDS.items() for node in shadow.graph.nodes]
    return [(kind, proposal) for kind, proposal in found if proposal is not None]


def _rewrite(
    shadow: Shadow,
    proposals: list[tuple[str, Proposal]],
    settings: Settings,
    decisions: list[Decision],
    can_defer: bool,
) -> list[Node]:
    """Returns the new nodes that are to run after the graph."""
    deferred = []
    replaced: set[Node] = set()
    spared: set[Node] = set()
    for kind, proposal in proposals:
        is_taken = replaced.intersection(proposal.ends) or spared & {
            *proposal.ends,
            *proposal.inside,
            *proposal.operands,
        }
        if is_taken or any(one not in shadow.origin for one in proposal.ends):
            continue
        end = shadow.origin[proposal.end]
        reason = "it was asked to skip these" if kind in settings.skip else proposal.refusal
        reason = reason or _obstacle(proposal, shadow)
        if proposal.is_deferred:
            is_as_outside = can_defer and proposal.end.meta["has_grad"] == torch.is_grad_enabled()
            reason = reason or (tail.obstacle(end) if is_as_outside else "it cannot be moved out of the graph")
        if not settings.force:
            reason = reason or proposal.slower
        decisions.append(Decision(kind, proposal.what, place_of(end), reason))
        if reason is None:
            _replace(proposal, shadow)
            replaced.update(proposal.ends)
            spared.update(from_product(proposal.inside))
            if proposal.is_deferred:
                deferred.append(end)
    if replaced:
        shadow.module.recompile()
    return deferred


def _obstacle(proposal: Proposal, shadow: Shadow) -> str | None:
    """Why the replacement would not compute what the program does, or would not spare it any work."""
    end = proposal.end
    pattern = {*proposal.inside, *proposal.ends}
    if any(one.meta["has_grad"] != end.meta["has_grad"] for one in pattern):
        return "a part of it has no gradient"
    spared = proposal.inside if proposal.is_deferred else from_product(proposal.inside)
    users = {user for one in spared for user in one.users} - pattern
    if any(user.users or user.target is not operator.getitem for user in users):  # such as the indices of a maximum
        return "the program also uses what we would never compute"
    moment = list(shadow.graph.nodes)[-1] if proposal.is_deferred else proposal.ends[-1]
    operands = proposal.operands
    while operands:
        operand = operands.pop()
        if operand not in shadow.origin and is_op(operand, *_REPEATABLE):
            operands += operand.all_input_nodes
        elif operand not in shadow.origin:
            return "it is inside a larger call"
        elif operand.meta["step"] > end.meta["step"]:
            return "the program makes one of its inputs later"
        elif not shadow.is_current(operand, moment):
            return "the program may write to one of its inputs meanwhile"
    return None


def _replace(proposal: Proposal, shadow: Shadow) -> None:
    """The end node becomes the call, so that it stays the origin of what later patterns read."""
    graph, end = shadow.module.graph, shadow.origin[proposal.end]

    def operand(node: Node) -> Node:
        if node in shadow.origin:
            return shadow.origin[node]
        with graph.inserting_before(end):
            repeated = graph.node_copy(node, operand)
        repeated.meta = {"example_value": value(node)}
        return repeated

    operands: Any = map_arg(proposal.arguments, operand)
    if proposal.other_ends:
        with graph.inserting_before(end):
            call = graph.call_function(proposal.function, operands)
        call.meta = end.meta | {"example_value": tuple(map(value, proposal.ends))}
        for index, one in enumerate(proposal.ends):
            _become(shadow.origin[one], operator.getitem, (call, index))
    else:
        _become(end, proposal.function, operands)
    # AOTAutograd would drop the rest by itself, but keep a dropout for the random numbers that it draws.
    for node in reversed(from_product(proposal.inside)):
        spared = shadow.origin.get(node)
        if spared is not None and spared is not end and not spared.users:
            graph.erase_node(spared)


def _become(node: Node, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    node.op, node.target = "call_function", function
    node.args, node.kwargs = arguments, {}
