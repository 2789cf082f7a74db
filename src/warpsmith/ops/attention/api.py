"""`attention`."""

import numbers
from typing import Any

import torch
from torch.nn import functional

from warpsmith.ops.common.request import Op, Request, Results, check_devices
from warpsmith.ops.common.solve import solve
from warpsmith.runtime.dispatch import autocast
from warpsmith.runtime.interop import to_tensors


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    kernel: str | None = None,
) -> Any:
    """As `torch.nn.functional.scaled_dot_product_attention`."""
    return solve(attention_request, kernel, (query, key, value, attn_mask), dropout_p, is_causal, scale, enable_gqa)


def attention_request(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Request:
    names = ("query", "key", "value", "attn_mask")
    q, k, v, mask = autocast(to_tensors(names, (query, key, value, attn_mask), required=3))
    check_devices(dict(zip(names, (q, k, v, mask), strict=True)))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"query, key and value must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if not (scale is None or isinstance(scale, numbers.Real)):
        raise TypeError(f"scale must be a real number, got {type(scale).__name__}")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")
    _result_shape(q, k, v, enable_gqa)
    scalars = {"scale": max(1, q.shape[-1]) ** -0.5 if scale is None else float(scale)}
    modes = {"dropout_p": dropout_p, "is_causal": bool(is_causal), "enable_gqa": bool(enable_gqa)}
    return Request(_ATTENTION, {"q": q, "k": k, "v": v, "mask": mask}, scalars, modes)


def _result_shape(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, grouped: bool) -> tuple[int, ...]:
    rank = 3 if grouped else 2  # of what does not broadcast
    if min(q.dim(), k.dim(), v.dim()) >= rank and q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2]:
        try:
            batch = torch.broadcast_shapes(*(x.shape[:-rank] for x in (q, k, v)))
        except RuntimeError:
            batch = None
        if batch is not None and not (grouped and any(q.shape[-3] % max(1, x.shape[-3]) for x in (k, v))):
            return (*batch, *q.shape[-rank:-1], v.shape[-1])
    raise ValueError(
        "query, key and value must have shapes (..., L, D), (..., S, D) and (..., S, Dv) with matching heads, "
        f"got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
    )


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, **options: Any) -> torch.Tensor:
    return functional.scaled_dot_product_attention(q, k, v, mask, **options)


def _allocate(request: Request, place: torch.device) -> Results:
    q, k, v, _ = request.tensors.values()
    return (q.new_empty(_result_shape(q, k, v, request.modes["enable_gqa"]), device=place),)


_ATTENTION = Op("attention", _attention, _allocate)
