"""An embedding that shares its weight with the output layer, and adds its gradient into that layer's.

PyTorch writes the embedding's gradient as a whole matrix, though only the rows of the batch's tokens are not zero, and
then adds the two matrices. That is four passes over the largest weight of the model. The sums here have the same bits.
"""

import contextlib
import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.nn.calls import code_refusal, mode_refusal, tensor_refusal
from warpsmith.nn.patches import around
from warpsmith.runtime.torch_state import STOCK_EMBEDDING, checkpoint_state, is_eager, needs_gradient, with_own_node

_LEAST_WEIGHT = 2**25  # elements. With fewer, the passes take less time than the host spends on this
_CLASSES_A_TOKEN = 4  # at least: adding a row by atomics takes several times as long as a pass over it
_STOCK = ((torch, "embedding", STOCK_EMBEDDING),)


class Tie(torch.overrides.TorchFunctionMode):
    """For one forward pass. The mode is on only while the embedding runs."""

    is_transparent = True

    def __init__(self, always: bool) -> None:
        super().__init__()
        self.always = always
        self.thread = threading.get_ident()
        self.weight: Any = None
        self.alias: Any = None

    def watching(self, model: Any, head: Any) -> contextlib.AbstractContextManager[Any]:
        weight = getattr(head, "_parameters", {}).get("weight")
        if type(weight) is not torch.nn.Parameter or not (model.training and needs_gradient([weight])):
            return contextlib.nullcontext()
        is_sharded = getattr(head, "_is_fsdp_managed_module", False)
        embedding = None if is_sharded or not (self.always or weight.numel() >= _LEAST_WEIGHT) else _embedding_of(model)
        if getattr(embedding, "weight", None) is not weight or code_refusal(_STOCK) or mode_refusal():
            return contextlib.nullcontext()
        self.weight = weight
        return around(embedding, "forward", self)

    def for_head(self, weight: Tensor) -> Tensor:
        """What the output layer is to multiply by. A hook may have moved the weight since the lookup."""
        is_alias = self.alias is not None and weight is self.weight and weight.is_set_to(self.alias)
        return self.alias if is_alias else weight

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rows = self._look_up(*args, **kwargs) if func is functional.embedding else None
        return func(*args, **kwargs) if rows is None else rows

    def _look_up(self, input: Any, weight: Any, padding_idx: int | None = None, **options: Any) -> Tensor | None:
        """With the arguments of `functional.embedding`; or None, to leave the call to that."""
        is_first = weight is self.weight and self.alias is None and threading.get_ident() == self.thread
        is_plain = options["max_norm"] is None and not (options["scale_grad_by_freq"] or options["sparse"])
        if not (is_first and is_plain and type(input) is Tensor and torch.is_grad_enabled()):
            return None
        if checkpoint_state() != (None, None) or not is_eager((weight, input)) or tensor_refusal(weight):
            return None
        if not self.always and _CLASSES_A_TOKEN * input.numel() > len(weight):
            return None
        rows, self.alias = _Lookup.apply(weight, input, padding_idx)
        return with_own_node(rows)  # or a pass that came only from the output layer would call their hooks with None


def _embedding_of(model: Any) -> Any:
    try:
        return model.get_input_embeddings()
    except NotImplementedError:
        return None


class _Lookup(torch.autograd.Function):
    """It also returns the weight. Only our loss has that alias, so its gradient is ours to add to."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        rows = functional.embedding(tokens, weight, padding)
        # Not saved tensors, which a pass that came only from the output layer would free.
        ctx.tokens, ctx.classes = tokens.flatten().to(torch.int64, copy=True), len(weight)
        ctx.padding = -1 if padding is None else padding % len(weight)
        return rows, weight.detach()

    @staticmethod
    def backward(ctx: Any, rows_grad: Tensor | None, weight_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if rows_grad is None:
            return weight_grad, None, None
        tokens, count = ctx.tokens, len(ctx.tokens)
        rows_grad = rows_grad.reshape(count, rows_grad.shape[-1])
        if weight_grad is None or torch.is_grad_enabled():
            whole = _sum_rows(rows_grad, tokens, ctx.classes, ctx.padding)
            return whole if weight_grad is None else weight_grad + whole, None, None

        # A token's sum goes to any one of its places. The others add zeros, so the order of the atomics cannot show.
        places = tokens.new_empty(ctx.classes).scatter_(0, tokens, torch.arange(count, device=tokens.device))
        if ctx.padding >= 0:
            places[ctx.padding].fill_(count)
        sums = _sum_rows(rows_grad, places[tokens], count + 1, count)
        return weight_grad.index_add_(0, tokens, sums[:count]), None, None


def _sum_rows(rows: Tensor, places: Tensor, count: int, ignored: int) -> Tensor:
    return torch.ops.aten.embedding_dense_backward(rows, places, count, ignored, False)
