"""Moves keys and values between a cache of Transformers and ours, which keeps each token in its own place."""

from typing import Any, NamedTuple

import torch
import transformers.cache_utils as library
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from warpsmith.ops.decoding.launching import is_aligned

# What this release calls the cache, among a model's arguments and its outputs.
KEYWORD = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"

_FULL = (library.DynamicLayer, library.StaticLayer)
_SLIDING = (library.DynamicSlidingWindowLayer, library.StaticSlidingWindowLayer)


class Layer(NamedTuple):
    """What one layer of the cache holds for each token."""

    heads: int
    width: int
    dtype: torch.dtype


def windows_of(cache: Any, longest: int) -> tuple[int | None, ...] | str:
    """How many tokens each layer keeps, where not all; or why we cannot take it over, until it holds `longest`."""
    is_known = type(cache) in (library.DynamicCache, library.StaticCache) and not cache.offloading
    if not is_known or any(type(layer) not in _FULL + _SLIDING for layer in cache.layers):
        return "its cache is of a kind that we do not know"
    if any(type(layer) is library.StaticLayer and layer.max_cache_len < longest for layer in cache.layers):
        return "its static cache is too short"
    if any(getattr(layer, "record_past", False) for layer in cache.layers):
        return "its cache records its past"
    return tuple(layer.get_max_length() if type(layer) in _SLIDING else None for layer in cache.layers)


def fits(layer: Any, batch: int, capacity: int, needed: Layer) -> bool:
    """Whether the kernels can use a static layer in place."""
    form = ((batch, needed.heads, capacity, needed.width), needed.dtype)
    return all((x.shape, x.dtype) == form and x.is_contiguous() and is_aligned(x) for x in (layer.keys, layer.values))


def copy_in(layer: Any, keys: Tensor, values: Tensor, length: int) -> None:
    """A sliding layer holds only the last of its `length` tokens."""
    held = min(length, layer.keys.shape[2])
    keys[:, :, length - held : length] = layer.keys[:, :, :held]
    values[:, :, length - held : length] = layer.values[:, :, :held]


def release(layer: Any) -> None:
    """Of a cache that nobody will read again. Transformers keeps a static one for the next call."""
    if isinstance(layer, library.DynamicLayer):
        layer.keys = layer.values = None


def holding(length: int) -> Any:
    """A cache of that length, with no memory."""
    cache, tokens = library.DynamicCache(), torch.empty(1, 1, length, 1, device="meta")
    cache.update(tokens, tokens, 0)
    return cache
