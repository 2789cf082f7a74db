"""The mixture-of-experts layer.

An *assignment* is one token's choice of one expert, numbered token by token. Sorted by expert, each has a *slot*.
Those whose expert does not exist come last, after all the groups, where a grouped GEMM gives zeros.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.ops.elementwise.operators import swiglu, swiglu_backward
from warpsmith.ops.grouped.choose import choose
from warpsmith.ops.grouped.operators import grouped_gemm, weights_gradient
from warpsmith.runtime.arguments import WIDE
from warpsmith.runtime.autograd import Saved
from warpsmith.runtime.library import op
from warpsmith.runtime.op import FLOATS, Request, Results


def layer(
    x: Tensor,
    weights: Tensor,
    experts: Tensor,
    gate_up: Tensor,
    down: Tensor,
    multiply: Callable[..., Tensor],
) -> Tensor:
    count, k, experts = len(down), experts.shape[-1], experts.flatten()
    experts, assignments = torch.where(experts < 0, count, experts).sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(count, device=x.device), right=True, out_int32=True)
    gate, up = multiply(_rows(x)[assignments // max(1, k)], gate_up.mT, offsets).tensor_split(2, -1)
    outputs = multiply(functional.silu(gate) * up, down.mT, offsets)
    slots = torch.empty_like(assignments).scatter(0, assignments, torch.arange(len(experts), device=x.device))
    return (outputs[slots.view(weights.shape)] * weights[..., None].to(x.dtype)).sum(-2).to(x.dtype)


def _rows(x: Tensor) -> Tensor:
    return torch.atleast_2d(x).flatten(0, -2)


def _allocate(x: Tensor, experts: Tensor, down: Tensor, **_: Any) -> Results:
    sizes = (down.shape[0], experts.numel(), experts.numel())
    return x.new_empty(x.shape), *(x.new_empty(size, dtype=torch.int32) for size in sizes)


def _refusal(request: Request) -> str | None:
    x, weights, experts, _, down = request.tensors.values()
    if x.dtype not in FLOATS or weights.dtype not in FLOATS:
        return f"the kernels take float32, float16 and bfloat16, not {x.dtype} with weights in {weights.dtype}"
    if 0 in (experts.shape[-1], *down.shape[1:]):
        return "k, hidden or inner is 0"
    return None if experts.numel() < WIDE else f"the kernels take fewer than {WIDE} assignments"


@op(
    kernels={"portable": ".portable:Portable", "hopper": ".hopper:Hopper"},
    peers={"torch": ".peers:Torch"},
    choose=choose,
    allocate=_allocate,
    hidden=("offsets", "tokens", "slots"),  # the groups' ends, the token in each slot, and each assignment's slot
    refusal=_refusal,
    saves=("x", "weights", "gate_up", "down", "offsets", "tokens", "slots"),
    flops=lambda experts, down, **_: 6 * experts.numel() * down.shape[1] * down.shape[2],
)
def moe(x: Tensor, weights: Tensor, experts: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return layer(x, weights, experts, gate_up, down, grouped_gemm.in_pytorch)


@moe.backward
def _(saved: Saved, grad: Tensor) -> Results:
    """It computes the first product again, where keeping that would take 2 * k * inner / hidden times the memory of x.

    The products and the SwiGLU are our kernels. The gathers and the sums over a row are PyTorch's, with no atomics.
    """
    gate_up, down, offsets, slots = saved.gate_up, saved.down, saved.offsets, saved.slots.view(saved.weights.shape)
    inputs, grads = (_rows(one).index_select(0, saved.tokens) for one in (saved.x, grad))
    weights = torch.empty_like(saved.slots, dtype=torch.float32).scatter(
        0, saved.slots.long(), saved.weights.flatten().float()
    )
    gate, up = grouped_gemm(inputs, gate_up.mT, offsets).tensor_split(2, -1)
    hidden = swiglu(gate, up)
    unweighted = grouped_gemm(grads, down, offsets)

    def weighted(rows: Tensor) -> Tensor:
        return (rows * weights[:, None]).to(rows.dtype)

    found: dict[str, Any] = dict.fromkeys(("x", "weights", "experts", "gate_up", "down"))
    if "weights" in saved.needs:
        found["weights"] = (unweighted.float() * hidden).sum(-1)[slots].to(saved.weights.dtype)
    if "down" in saved.needs:
        found["down"] = weights_gradient(grads, weighted(hidden), offsets, down.mT).mT
    before_swiglu = torch.cat(swiglu_backward(weighted(unweighted), gate, up), -1)
    if "gate_up" in saved.needs:
        found["gate_up"] = weights_gradient(before_swiglu, inputs, offsets, gate_up.mT).mT
    if "x" in saved.needs:
        found["x"] = grouped_gemm(before_swiglu, gate_up, offsets)[slots].sum(-2)
    return tuple(found.values())


def _combine_refusal(request: Request) -> str | None:
    places = request.tensors["places"]
    if any(x is not None and x is not places and x.dtype not in FLOATS for x in request.tensors.values()):
        return "the kernels take float32, float16 and bfloat16"
    if 0 in (places.shape[1], request.first.shape[1]):
        return "k or hidden is 0"
    return None if places.numel() < WIDE else f"the kernels take fewer than {WIDE} assignments"


_COMBINE = {"portable": ".layout:Combine"}


@op(
    kernels=_COMBINE,
    allocate=lambda outputs, places, **_: outputs.new_empty(places.shape[0], outputs.shape[1]),
    refusal=_combine_refusal,
    saves=("outputs", "places", "weights"),
)
def moe_combine(outputs: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    """Each token's weighted sum of its slots. `places` is tokens x k, and names each row of `outputs` once."""
    rows = outputs[places].to(torch.promote_types(outputs.dtype, torch.float32))
    return (rows if weights is None else rows * weights[..., None]).sum(1).to(outputs.dtype)


@moe_combine.backward
def _(saved: Saved, grad: Tensor) -> Results:
    outputs = saved.outputs if "weights" in saved.needs else None
    outputs_grad, weights_grad = moe_combine_backward(grad, outputs, saved.places, saved.weights)
    return outputs_grad, None, weights_grad


def _allocate_spread(grad: Tensor, outputs: Tensor | None, places: Tensor, weights: Tensor | None) -> Results:
    weights_grad = None if outputs is None or weights is None else weights.new_empty(weights.shape)
    return grad.new_empty(places.numel(), grad.shape[1]), weights_grad


@op(kernels=_COMBINE, allocate=_allocate_spread, outputs=("out", "weights_grad"), refusal=_combine_refusal)
def moe_combine_backward(grad: Tensor, outputs: Tensor | None, places: Tensor, weights: Tensor | None) -> Results:
    """Only the weights' gradient needs the `outputs`. With no weights, this copies each token to its slots."""
    rows = grad[:, None].to(torch.promote_types(grad.dtype, torch.float32)).expand(*places.shape, -1)
    weighted = rows if weights is None else rows * weights[..., None]
    spread = weighted.flatten(0, 1).to(grad.dtype)[places.flatten().argsort()]
    return spread, None if outputs is None or weights is None else (rows * outputs[places]).sum(-1).to(weights.dtype)
