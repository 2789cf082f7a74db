"""The attention ops and their backward passes.

A query sees `left` keys before its own position and `right` after it, or all if that is None. `caps` says that there is
a softcap, and `folds` that the scale can be left to the softmax. For `peak_and_total`, see `statistics.Softmax`.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from warpsmith.ops.attention.choose import choose
from warpsmith.ops.attention.pytorch import Padded, attend, pad_cache, pad_dense, pad_packed
from warpsmith.runtime.autograd import Saved
from warpsmith.runtime.library import Operator, op
from warpsmith.runtime.op import FLOATS, Request, Results
from warpsmith.runtime.replay import gradients_of

_LONGEST = 2**28  # so that sums of a few positions fit 32 bits


def widest_head(dtype: torch.dtype) -> int:
    """The smallest tiles of such heads fill the shared memory of the smallest GPU."""
    return 256 if dtype == torch.float32 else 512


def _laid_out_like(x: Tensor, width: int) -> Tensor:
    """A model that gave a view of [B, S, H, D] will want one back."""
    if x.dim() == 4 and 0 < x.stride(1) < x.stride(2):
        return torch.empty_permuted((*x.shape[:-1], width), (0, 2, 1, 3), dtype=x.dtype, device=x.device)
    return x.new_empty((*x.shape[:-1], width))


def _allocate(q: Tensor, v: Tensor, with_lse: bool, **_: Any) -> Results:
    return _laid_out_like(q, v.shape[-1]), q.new_empty(q.shape[:-1], dtype=torch.float32) if with_lse else None


def _allocate_for_training(q: Tensor, v: Tensor, with_lse: bool, trains: bool, **_: Any) -> Results:
    pairs = q.new_empty((*q.shape[:-1], 2), dtype=torch.float32) if trains else None
    return *_allocate(q, v, with_lse or trains), pairs


def _allocate_gradients(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, **_: Any) -> Results:
    return *(_laid_out_like(x, x.shape[-1]) for x in (q, k, v)), None if sinks is None else sinks.new_empty(sinks.shape)


def _allocate_with_mask_gradient(mask: Tensor, wants_mask: bool, **others: Any) -> Results:
    *gradients, of_sinks = _allocate_gradients(**others)
    return *gradients, mask.new_empty(mask.shape) if wants_mask else None, of_sinks


def _refusal(request: Request) -> str | None:
    q, k, v, sinks = (request.tensors[name] for name in ("q", "k", "v", "sinks"))
    if any(x is not None and x.dtype not in (*FLOATS, torch.bool) for x in (q, sinks, request.tensors.get("mask"))):
        return "the kernels take float32, float16 and bfloat16"
    if q.shape[-1] > widest_head(q.dtype) or v.shape[-1] > widest_head(q.dtype):
        return f"the kernels take heads of up to {widest_head(q.dtype)} channels in {q.dtype}"
    if any(x.shape[0 if x.dim() == 3 else 2] >= _LONGEST for x in (q, k)):
        return "the kernels take fewer than 2^28 tokens"
    return None


def _flops(of_keys: int, of_values: int, q: Tensor, k: Tensor, v: Tensor, **others: Any) -> int:
    """Of so many products with each. It counts every score, and lengths on the device as the longest."""
    pages = 1 if others.get("page_table") is None else others["page_table"].shape[1]
    keys = min(others["max_k"], k.shape[0]) if q.dim() == 3 else k.shape[2] * pages
    return 2 * q.shape[:-1].numel() * keys * (of_keys * q.shape[-1] + of_values * v.shape[-1])


def _gradients(backward: Operator, saved: Saved, grad: Tensor | None, lse_grad: Tensor | None) -> Results:
    """The backward op takes the forward op's arguments and results, and these."""
    known = vars(saved) | {
        "grad": torch.zeros_like(saved.out) if grad is None else grad,
        "lse_grad": lse_grad,
        "with_lse": lse_grad is not None,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "wants_mask": "mask" in saved.needs,
    }
    return backward(*[known[name] for name in backward.parameters])


def _are_attached(*inputs: Tensor | None) -> bool:
    """Whether their gradients will be differentiated in turn, which PyTorch's fused attention does not allow."""
    return any(x is not None and x.grad_fn is not None for x in inputs)


def _attend_again(
    batch: Padded,
    sinks: Tensor | None,
    seed: Tensor | None,
    is_attached: bool,
    scale: float,
    softcap: float,
    caps: bool,
    with_lse: bool,
) -> Results:
    if seed is not None:
        raise NotImplementedError("PyTorch cannot repeat our dropout, so it has no second derivative")
    return attend(batch, sinks, scale, softcap, caps, with_lse, 0.0, twice_differentiable=is_attached)


_UNTUNED = ("sinks", "peak_and_total")
_forward = functools.partial(
    op,
    choose=choose,
    allocate=_allocate_for_training,
    outputs=("out", "lse"),
    hidden=("peak_and_total",),
    untuned=_UNTUNED,
    refusal=_refusal,
    flops=functools.partial(_flops, 1, 1),
)
_backward = functools.partial(
    op,
    kernels={
        "portable": ".portable.layout:Backward",
        "mma": ".mma.layout:Backward",
        "hopper": ".hopper.backward_layout:Backward",
        "hopper_separate": ".hopper.backward_layout:Separate",
    },
    choose=choose,
    refusal=_refusal,
    untuned=_UNTUNED,
    flops=functools.partial(_flops, 3, 2),
)
_TORCH = {"torch": ".peers:Torch"}
_FUSED = _TORCH | {name: f".peers:{name.title()}" for name in ("cudnn", "flash2", "efficient", "flex")}


@_forward(
    kernels={
        "portable": ".portable.layout:Forward",
        "split": ".portable.layout:Split",
        "mma": ".mma.layout:Forward",
        "hopper": ".hopper.forward_layout:Forward",
    },
    peers=_FUSED,
    saves=("q", "k", "v", "mask", "sinks", "key_range", "seed", "out", "lse", "peak_and_total"),
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    key_range: Tensor | None,
    seed: Tensor | None,
    scale: float,
    softcap: float,
    dropout_p: float,
    is_causal: bool,
    left: int | None,
    right: int | None,
    caps: bool,
    folds: bool,
    with_lse: bool,
    trains: bool,
) -> Results:
    batch = pad_dense(q, k, v, mask, key_range, is_causal, left=left, right=right)
    return attend(batch, sinks, scale, softcap, caps, with_lse, dropout_p)


@attention.backward
def _(saved: Saved, grad: Tensor | None, lse_grad: Tensor | None) -> Results:
    return _gradients(attention_backward, saved, grad, lse_grad)


@_backward(
    peers=_FUSED,
    allocate=_allocate_with_mask_gradient,
    outputs=("q_grad", "k_grad", "v_grad", "mask_grad", "sinks_grad"),
)
@gradients_of("q", "k", "v", "mask", "sinks", grads=("grad", "lse_grad"))
def attention_backward(
    grad: Tensor,
    lse_grad: Tensor | None,
    out: Tensor,
    lse: Tensor,
    peak_and_total: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    key_range: Tensor | None,
    seed: Tensor | None,
    scale: float,
    softcap: float,
    dropout_p: float,
    is_causal: bool,
    left: int | None,
    right: int | None,
    caps: bool,
    folds: bool,
    with_lse: bool,
    deterministic: bool,
    wants_mask: bool,
) -> Results:
    batch = pad_dense(q, k, v, mask, key_range, is_causal, left=left, right=right)
    return _attend_again(batch, sinks, seed, _are_attached(q, k, v, mask, sinks), scale, softcap, caps, with_lse)


@_forward(
    kernels={
        "portable": ".portable.layout:Forward",
        "mma": ".mma.layout:Forward",
        "hopper": ".hopper.forward_layout:Forward",
    },
    peers=_TORCH,
    saves=("q", "k", "v", "sinks", "q_offsets", "k_offsets", "seed", "out", "lse", "peak_and_total"),
)
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    q_offsets: Tensor,
    k_offsets: Tensor,
    seed: Tensor | None,
    scale: float,
    softcap: float,
    dropout_p: float,
    is_causal: bool,
    left: int | None,
    right: int | None,
    caps: bool,
    folds: bool,
    max_q: int,
    max_k: int,
    with_lse: bool,
    trains: bool,
) -> Results:
    batch = pad_packed(
        q, k, v, q_offsets, k_offsets, max_q=max_q, max_k=max_k, is_causal=is_causal, left=left, right=right
    )
    return attend(batch, sinks, scale, softcap, caps, with_lse, dropout_p)


@attention_varlen.backward
def _(saved: Saved, grad: Tensor | None, lse_grad: Tensor | None) -> Results:
    return _gradients(attention_varlen_backward, saved, grad, lse_grad)


@_backward(peers=_TORCH, allocate=_allocate_gradients, outputs=("q_grad", "k_grad", "v_grad", "sinks_grad"))
@gradients_of("q", "k", "v", "sinks", grads=("grad", "lse_grad"))
def attention_varlen_backward(
    grad: Tensor,
    lse_grad: Tensor | None,
    out: Tensor,
    lse: Tensor,
    peak_and_total: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    q_offsets: Tensor,
    k_offsets: Tensor,
    seed: Tensor | None,
    scale: float,
    softcap: float,
    dropout_p: float,
    is_causal: bool,
    left: int | None,
    right: int | None,
    caps: bool,
    folds: bool,
    max_q: int,
    max_k: int,
    with_lse: bool,
    deterministic: bool,
) -> Results:
    batch = pad_packed(
        q, k, v, q_offsets, k_offsets, max_q=max_q, max_k=max_k, is_causal=is_causal, left=left, right=right
    )
    return _attend_again(batch, sinks, seed, _are_attached(q, k, v, sinks), scale, softcap, caps, with_lse)


@op(
    kernels={"portable": ".portable.layout:Decode"},
    peers=_TORCH | {"cudnn": ".peers:Cudnn"},
    allocate=_allocate,
    outputs=("out", "lse"),
    refusal=_refusal,
    untuned=_UNTUNED,
    flops=functools.partial(_flops, 1, 1),
)
def attention_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    lengths: Tensor,
    page_table: Tensor | None,
    scale: float,
    softcap: float,
    dropout_p: float,
    is_causal: bool,
    left: int | None,
    right: int | None,
    caps: bool,
    folds: bool,
    with_lse: bool,
) -> Results:
    batch = pad_cache(q, k, v, lengths, page_table, is_causal=is_causal, left=left, right=right)
    return attend(batch, sinks, scale, softcap, caps, with_lse, dropout_p)
