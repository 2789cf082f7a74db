"""Attention in float64, and how far from it an honest result may be."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from warpsmith.ops.common.bounds import CHUNK_ELEMENTS, FLOAT32, rounded
from warpsmith.ops.common.request import Request
from warpsmith.runtime.spec import Expected


def expected(request: Request) -> Iterator[Expected]:
    """A head at a time, and a few of its queries at a time."""
    if request.modes["dropout_p"]:
        raise NotImplementedError("dropout is random, so there is no one result to check against")
    *batch, queries, _ = request.shape
    q, k, v = (_expand(request.tensors[name].detach(), batch) for name in "qkv")
    keys, mask = k.shape[-2], request.tensors["mask"]
    step = max(1, CHUNK_ELEMENTS // max(1, keys))
    for head in itertools.product(*map(range, batch)):
        for top in range(0, queries, step):
            where: tuple[Any, ...] = (*head, slice(top, top + step))
            offsets = q.new_zeros((min(step, queries - top), keys), dtype=torch.float64)
            if mask is not None:
                part = mask.detach().expand(*batch, queries, keys)[where]
                offsets = offsets.masked_fill(~part, -math.inf) if part.dtype == torch.bool else offsets + part
            if request.modes["is_causal"]:
                offsets += torch.full_like(offsets, -math.inf).triu(top + 1)
            value, bound = _attend(q[where], k[head], v[head], request.scalars["scale"], offsets)
            yield rounded(where, value, bound, q.dtype)


def _expand(x: torch.Tensor, batch: list[int]) -> torch.Tensor:
    if x.dim() > 2 and x.shape[-3] not in (1, batch[-1]):  # grouped heads
        x = x.repeat_interleave(batch[-1] // x.shape[-3], -3)
    return x.expand(*batch, *x.shape[-2:])


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, offsets: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    stored = torch.finfo(q.dtype)
    q, k, v = q.double(), k.double(), v.double()
    scores = scale * q @ k.T
    unseen = offsets.isneginf().all(-1, keepdim=True)  # a query that sees no key gives zeros
    weights = (scores + offsets).softmax(-1).masked_fill(unseen, 0)
    value = weights @ v

    # An error in a score is that share of its weight, which moves both the weighted total and the sum.
    spread = abs(scale) * (q.square() @ k.square().T).sqrt()
    slips = weights * (_sum_error(k.shape[-1]) * (spread + scores.abs()) + 16 * FLOAT32)
    bound = slips @ v.abs() + slips.sum(-1, keepdim=True) * value.abs()
    # Tensor cores take the weights rounded to the inputs' dtype, where the smallest become subnormal.
    size = (weights.square() @ v.square()).sqrt() + value.abs() / 2
    bound += (2 * stored.eps + 2 * _sum_error(len(k))) * size
    return value, bound + stored.tiny * stored.eps * v.square().sum(0).sqrt()


def _sum_error(length: int) -> float:
    """As for a GEMM on tensor cores."""
    return FLOAT32 * (4 * math.sqrt(length) + length / 4)
