"""A module that calls `scaled_dot_product_attention` itself, or through helpers of its own."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.nn.calls import Stock, declines, subclass_refusal, takes, tensor_refusal
from warpsmith.nn.findings import computes_in_16_bits
from warpsmith.nn.reads import codes_of
from warpsmith.ops.attention.api import attention
from warpsmith.ops.attention.operators import widest_head
from warpsmith.runtime.preparation import autocast_dtype
from warpsmith.runtime.torch_state import STOCK_SDPA, checkpoint_state

SDPA: Stock = ((functional, "scaled_dot_product_attention", STOCK_SDPA),)
_WIDEST_ON_MMA = 128  # channels of a head, in a backward pass


def attention_refusal(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float, is_eager: bool = False
) -> str | None:
    """`is_eager` says that the original would write all the scores to memory."""
    if reason := tensor_refusal(q, k, v) or subclass_refusal([mask]):
        return reason
    if max(q.shape[-1], v.shape[-1]) > widest_head(q.dtype):
        return "its heads are wider than the kernels take"
    if module._attends_always:
        return None
    if not computes_in_16_bits(q):
        return "PyTorch's is as fast in float32"
    if dropout:
        return "with dropout, ours would drop other weights than PyTorch's"
    if module._arch == 90:
        return None if mask is not None or is_eager else module._unproven
    # On any GPU it pays to skip a mask's empty blocks, or never to write the scores, if the tensor cores do the rest.
    saves_work = is_eager or (isinstance(mask, Tensor) and mask.dtype == torch.bool)
    is_usual = has_usual_heads([q.shape[-1], v.shape[-1]])
    if module._arch < 80 and not (is_usual and (autocast_dtype(q) or q.dtype) == torch.float16):
        return f"on sm_{module._arch} we use the tensor cores only in float16, for heads of up to {_WIDEST_ON_MMA}"
    if saves_work:
        return None
    return module._unproven or (None if is_usual else "we measured heads of this size only on Hopper")


def has_usual_heads(widths: list[int]) -> bool:
    """Whether both passes run on the tensor cores of a GPU with no wgmma."""
    return all(width <= _WIDEST_ON_MMA and width % 8 == 0 for width in widths)


def may_attend(module: Any, kind: Any) -> bool:
    """Whether its methods or their helpers name PyTorch's attention; or it has a processor, as in Diffusers."""
    if callable(getattr(module, "processor", None)) and hasattr(kind, "set_processor"):
        return True
    waiting, seen = [kind.forward], set()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if (
            inspect.isfunction(function)
            and function not in seen
            and not (function.__module__ or "").startswith("torch.")
        ):
            seen.add(function)
            names = {name for code in codes_of(function.__code__) for name in code.co_names}
            if "scaled_dot_product_attention" in names:
                return True
            named = (x for name in names for x in (getattr(kind, name, None), function.__globals__.get(name)))
            waiting += filter(inspect.isfunction, named)
    return False


class Interception(torch.overrides.TorchFunctionMode):
    """Sends the calls of one module's `forward` to our kernels."""

    is_transparent = True  # it changes the meaning of no function

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module
        self.region = _region()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not STOCK_SDPA:
            return func(*args, **kwargs)
        if _region() is not self.region:  # its recomputation would not pass through this mode
            declines(self.module._attention, "it checkpoints a part of its own forward")
        elif takes(self.module._attention, self._refusal(*args, **kwargs)):
            return attention(*args, **kwargs)
        return func(*args, **kwargs)

    def _refusal(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        *_: Any,
        **__: Any,
    ) -> str | None:
        return attention_refusal(self.module, query, key, value, attn_mask, dropout_p)


def _region() -> Any:
    return None if torch.compiler.is_dynamo_compiling() else checkpoint_state()[0]
