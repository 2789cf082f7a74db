"""A causal language model's loss, by our kernels.

The model's own `forward` runs, on a stand-in for the model that has our loss. To fuse, the stand-in's output layer does
nothing, and the loss takes that layer's weight: then the logits never exist whole.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.nn.findings import computes_in_16_bits
from warpsmith.nn.patches import Mixin, is_bare_product
from warpsmith.ops.common.request import Request
from warpsmith.ops.common.rounding import ceil_div
from warpsmith.ops.common.solve import solve
from warpsmith.ops.loss.api import cross_entropy_request, linear_cross_entropy_request
from warpsmith.runtime.dispatch import needs_gradient

_ROWS = 256
_KEPT_SLOPES = 2**30  # up to 2 GiB is spent on the gradient of the logits, to spare computing them twice


class CausalLoss(Mixin):
    fuses_float32 = False  # where the logits' second computation costs more than fusing saves
    _steps_aside = True  # `Trainer` wraps `forward`, and so holds on to ours after an undo

    @staticmethod
    def members(base: Any) -> dict[str, Any]:
        original = base.forward

        @functools.wraps(original)  # `generate` and `Trainer` read its signature
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if CausalLoss not in type(self).__mro__ or kwargs.get("labels") is None or hasattr(self, "_loss_function"):
                return original(self, *args, **kwargs)
            if not _can_fuse(self, kwargs.get("return_dict")):
                return original(_StandIn(self, self.lm_head, functools.partial(_loss, None, False)), *args, **kwargs)
            loss = functools.partial(_loss, self.lm_head.weight, kwargs.get("attention_mask") is not None)
            output = original(_StandIn(self, _same, loss), *args, **kwargs)
            return type(output)(**{name: value for name, value in output.items() if name != "logits"})

        return {"forward": forward}


class _StandIn:
    def __init__(self, model: Any, lm_head: Callable[[Tensor], Tensor], loss_function: Callable[..., Tensor]) -> None:
        self._model, self.lm_head, self.loss_function = model, lm_head, loss_function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _same(x: Tensor) -> Tensor:
    return x


def _can_fuse(model: Any, return_dict: bool | None) -> bool:
    """Evaluation wants the logits. In a tuple, their absence would shift what follows."""
    if not (model.training and (model.config.return_dict if return_dict is None else return_dict)):
        return False
    return is_bare_product(model.lm_head) and (model.fuses_float32 or computes_in_16_bits(model.lm_head.weight))


def _loss(
    weight: Tensor | None,
    is_padded: bool,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """With a `weight`, `logits` are only what it would make them from."""
    if shift_labels is None:
        shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    x, target = logits.flatten(0, -2), shift_labels.flatten().to(logits.device)
    if is_padded and _may_wait_for(x):  # as Transformers has done already, to read the padding
        x, target = _without_ignored(x, target, ignore_index)
    loss = solve(_request, None, (x, weight, target), ignore_index, "mean" if num_items_in_batch is None else "sum")
    if num_items_in_batch is None:
        return loss
    return loss / (num_items_in_batch.to(loss.device) if torch.is_tensor(num_items_in_batch) else num_items_in_batch)


def _may_wait_for(x: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


def _without_ignored(x: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Padding and prompts have no loss, and need no logits. A few stay, so that the same sizes and plans come again."""
    is_ignored = target == ignore_index
    count = _ROWS * max(1, ceil_div(len(target) - int(is_ignored.sum()), _ROWS))
    if count >= len(target):
        return x, target
    rows = is_ignored.to(torch.uint8).argsort(stable=True)[:count]
    return x.index_select(0, rows), target[rows]


def _request(x: Tensor, weight: Tensor | None, target: Tensor, ignore_index: int, reduction: str) -> Request:
    if weight is None:
        request = cross_entropy_request(x, target, None, None, ignore_index, None, reduction, 0.0)
    else:
        request = linear_cross_entropy_request(x, weight, target, ignore_index, reduction, 0.0)
        # bf16 alone has the range to take each token's scale on x.
        if needs_gradient([weight]) and request.first.dtype == torch.bfloat16 and len(x) * len(weight) <= _KEPT_SLOPES:
            request = request.but(slopes_of="logits")
    return request.but(dtype=torch.float32)
