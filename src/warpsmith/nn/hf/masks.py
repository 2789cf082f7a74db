"""Our side of Transformers' mask interface: a mask as the band that the kernels skip by, wherever it is one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.masking_utils import sdpa_mask
from transformers.utils.import_utils import is_tracing


class Band(NamedTuple):
    """Query i stands at key i + `shift`. It sees a key only if every field allows it."""

    key_range: Tensor | None = None
    mask: Tensor | None = None  # (B, 1, 1, keys), where the padding may have holes
    is_causal: bool = False
    shift: int = 0
    reach: int | None = None  # how many earlier keys a query sees

    @property
    def ndim(self) -> int:
        """By which Transformers tells a finished mask from a tokenizer's."""
        return 4

    def options(self) -> dict[str, Any]:
        """For `attention`, whose causality and window count from the first key."""
        left = None if self.reach is None else self.reach - self.shift
        window = (left, self.shift if self.is_causal and self.shift else None)
        is_causal = self.is_causal and not self.shift
        return {"attn_mask": self.mask, "key_range": self.key_range, "is_causal": is_causal, "window": window}

    def dense(self, queries: int, keys: int, place: torch.device) -> Tensor | None:
        """For PyTorch's attention. None if `is_causal` says it all."""
        seen, columns = self.mask, torch.arange(keys, device=place)
        if seen is None and self.key_range is not None:
            seen = ((columns >= self.key_range[:, :1]) & (columns < self.key_range[:, 1:]))[:, None, None]
        if not self.is_causal or (seen is None and not self.shift and self.reach is None):
            return seen
        behind = torch.arange(queries, device=place)[:, None] + self.shift - columns
        band = behind >= 0 if self.reach is None else (behind >= 0) & (behind <= self.reach)
        return band[None, None] if seen is None else seen & band


def make_mask(attention_mask: Any = None, **facts: Any) -> Band | Tensor | None:
    if isinstance(attention_mask, Band):  # `generate` made it already
        return attention_mask
    if facts["q_length"] == 1:  # then any mask is one row, and the host need not wait to see what it holds
        seen = sdpa_mask(attention_mask=attention_mask, **facts)
        return None if seen is None else Band(_bounds(seen[:, 0, 0]), seen)
    if (band := _band(**facts)) is None:
        return sdpa_mask(attention_mask=attention_mask, **facts)
    if attention_mask is None:
        return band
    real = attention_mask[:, facts["kv_offset"] :]
    real = functional.pad(real, (0, facts["kv_length"] - real.shape[1]))
    key_range = _bounds(real)
    if not is_tracing(real):
        counts = real.sum(1)
        is_whole, is_run = torch.stack((counts == real.shape[1], counts == key_range.diff()[:, 0])).all(1).tolist()
        if is_run:
            return band if is_whole else band._replace(key_range=key_range)
    return band._replace(key_range=key_range, mask=real[:, None, None])


def _band(
    kv_length: int,
    q_offset: Any,
    kv_offset: int,
    allow_is_causal_skip: bool,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    **_: Any,
) -> Band | None:
    """Transformers allows a skip only if nothing but a window and padding is laid over the plain mask."""
    if allow_is_bidirectional_skip and local_size is None:
        return Band()
    if not allow_is_causal_skip or (isinstance(q_offset, Tensor) and is_tracing(q_offset)):
        return None
    shift = (int(q_offset) if isinstance(q_offset, Tensor) else q_offset) - kv_offset
    reach = None if local_size is None or local_size >= kv_length else local_size - 1
    return Band(is_causal=True, shift=shift, reach=reach) if shift >= 0 and (reach is None or shift <= reach) else None


def _bounds(real: Tensor) -> Tensor:
    """For each row, its first True and the place after its last; two zeros if it has none."""
    places = torch.arange(1, real.shape[1] + 1, dtype=torch.int32, device=real.device) * real
    return torch.stack((real.to(torch.uint8).argmax(1).int(), places.amax(1)), 1)
