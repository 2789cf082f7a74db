"""The mixture-of-experts layer, as a PyTorch operator.

An *assignment* is one token's choice of one expert, numbered token by token. Sorted by expert, each has a *slot*.
Those whose expert does not exist come last, after all the groups, where a grouped GEMM gives zeros.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from warpsmith.ops.common.library import define, gradients
from warpsmith.ops.common.recording import Kept
from warpsmith.ops.common.request import FLOATS, Request, Results
from warpsmith.ops.elementwise.operators import SWIGLU, SWIGLU_BACKWARD
from warpsmith.ops.grouped.choose import prefer
from warpsmith.ops.grouped.operators import GROUPED_GEMM, product, weights_gradient
from warpsmith.runtime.arguments import WIDE

Tensor = torch.Tensor


def layer(
    x: Tensor,
    weights: Tensor,
    experts: Tensor,
    gate_up: Tensor,
    down: Tensor,
    multiply: Callable[..., Tensor] = product,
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


def _allocate(request: Request, place: torch.device) -> Results:
    x, _, experts, _, down = request.tensors.values()
    sizes = (down.shape[0], experts.numel(), experts.numel())
    return torch.empty(x.shape, dtype=x.dtype, device=place), *(
        torch.empty(size, dtype=torch.int32, device=place) for size in sizes
    )


def _fault(request: Request) -> str | None:
    x, weights, experts, _, down = request.tensors.values()
    if x.dtype not in FLOATS or weights.dtype not in FLOATS:
        return f"the kernels take float32, float16 and bfloat16, not {x.dtype} with weights in {weights.dtype}"
    if 0 in (experts.shape[-1], *down.shape[1:]):
        return "k, hidden or inner is 0"
    return None if experts.numel() < WIDE else f"the kernels take fewer than {WIDE} assignments"


def _backward(kept: Kept, grad: Tensor) -> Results:
    """It computes the first product again, where keeping that would take 2 * k * inner / hidden times the memory of x.

    The products and the SwiGLU are our kernels. The gathers and the sums over a row are PyTorch's, with no atomics.
    """
    gate_up, down, offsets, slots = kept.gate_up, kept.down, kept.offsets, kept.slots.view(kept.weights.shape)
    inputs, grads = (_rows(one).index_select(0, kept.tokens) for one in (kept.x, grad))
    weights = torch.empty_like(kept.slots, dtype=torch.float32).scatter(
        0, kept.slots.long(), kept.weights.flatten().float()
    )
    gate, up = gradients(GROUPED_GEMM, inputs, gate_up.mT, offsets).tensor_split(2, -1)
    hidden = gradients(SWIGLU, gate, up)
    unweighted = gradients(GROUPED_GEMM, grads, down, offsets)

    def weighted(rows: Tensor) -> Tensor:
        return (rows * weights[:, None]).to(rows.dtype)

    found: dict[str, Any] = dict.fromkeys(("x", "weights", "experts", "gate_up", "down"))
    if "weights" in kept.shapes:
        found["weights"] = (unweighted.float() * hidden).sum(-1)[slots].to(kept.weights.dtype)
    if "down" in kept.shapes:
        found["down"] = weights_gradient(grads, weighted(hidden), offsets, down.mT).mT
    before_swiglu = torch.cat(gradients(SWIGLU_BACKWARD, weighted(unweighted), gate, up), -1)
    if "gate_up" in kept.shapes:
        found["gate_up"] = weights_gradient(before_swiglu, inputs, offsets, gate_up.mT).mT
    if "x" in kept.shapes:
        found["x"] = gradients(GROUPED_GEMM, before_swiglu, gate_up, offsets)[slots].sum(-2)
    return tuple(found.values())


MOE = define(
    "moe",
    layer,
    _allocate,
    "Tensor x, Tensor weights, Tensor experts, Tensor gate_up, Tensor down",
    hidden=("offsets", "tokens", "slots"),  # the groups' ends, the token in each slot, and each assignment's slot
    fault=_fault,
    keeps=("x", "weights", "gate_up", "down", "offsets", "tokens", "slots"),
    backward=_backward,
    prefer=prefer,
)
