"""Our kernels in the place of FlashAttention's two functions.

Transformers' own code still unpads the batch, finds its documents and picks the options that the loaded
implementation takes. So an option that it would drop is dropped here too.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from warpsmith.nn.attending import attention_refusal
from warpsmith.nn.calls import takes
from warpsmith.ops.attention.api import attention, attention_varlen

_module: contextvars.ContextVar[Any] = contextvars.ContextVar("module")

_SINKS = ("s_aux", "learnable_sink")
_KNOWN = {"causal", "softmax_scale", "dropout_p", "window_size", "deterministic", "softcap", *_SINKS}
_BOUNDS = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")


def run(forward: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    token = _module.set(module)
    try:
        return forward(module, *args, **kwargs)
    finally:
        _module.reset(token)


def replacing(load: Callable[..., Any]) -> Callable[..., Any]:
    """`load` gives the implementation's functions, and what picks their options."""

    def load_ours(*args: Any, **kwargs: Any) -> Any:
        (dense, packed, *others), pick = load(*args, **kwargs)
        return (functools.partial(_dense, dense), functools.partial(_packed, packed), *others), pick

    return load_ours


def _dense(original: Any, q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Any:
    """Its causality and its window are bottom-right, and those of `attention` top-left."""
    options = _options(given)
    is_last = q.shape[1] == 1 and options["window"] is None
    reason = None if is_last or q.shape[1] == k.shape[1] else "it has a cache, and a window or several new tokens"
    if not _takes(q, k, v, given, _KNOWN, reason):
        return original(q, k, v, **given)
    options["is_causal"] &= not is_last
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return attention(q, k, v, enable_gqa=True, **options).transpose(1, 2)


def _packed(original: Any, q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Any:
    reason = None if given.keys() >= set(_BOUNDS) else "it was not told its longest document"
    if not _takes(q, k, v, given, {*_KNOWN, *_BOUNDS}, reason):
        return original(q, k, v, **given)
    q_offsets, k_offsets, max_q, max_k = (given[name] for name in _BOUNDS)
    return attention_varlen(q, k, v, q_offsets, k_offsets, int(max_q), int(max_k), **_options(given))


def _takes(q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any], known: set[str], reason: str | None) -> bool:
    module = _module.get()
    if given.keys() - known:
        reason = "it was given an option that we do not know"
    return takes(module._attention, reason or attention_refusal(module, q, k, v, None, given.get("dropout_p", 0.0)))


def _options(given: dict[str, Any]) -> dict[str, Any]:
    window = given.get("window_size")
    return {
        "is_causal": bool(given.get("causal")),
        "scale": given.get("softmax_scale"),
        "dropout_p": given.get("dropout_p", 0.0),
        "window": window and tuple(None if side < 0 else side for side in window),
        "softcap": given.get("softcap") or None,
        "sinks": next((given[name] for name in _SINKS if name in given), None),
    }
