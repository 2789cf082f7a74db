"""The logits that a fused loss never made: a tensor that is computed on its first real use.

It has a place in autograd's graph like any other, so hooks, DDP and FSDP find what they expect. Only its values wait.
Trainers cast and detach every output, so those stay lazy too. The loss's gradient bypasses it, unless someone asks to
see that gradient there.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.nn.hf.lazy import Lazy, Values
from warpsmith.runtime.torch_state import no_subclass_functions, version, will_engine_execute_node

aten = torch.ops.aten

_CHANGED = (
    "these logits are computed when they are first used, and the {} has changed since the forward pass. "
    'Use them before the optimiser\'s step, or call accelerate with skip="loss"'
)


class Head(NamedTuple):
    """The logits `cap(scale * linear(hidden, weight, bias))`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, dtype: torch.dtype) -> Tensor:
        bias = None if self.bias is None else self.bias.to(dtype)
        logits = functional.linear(self.hidden.to(dtype), self.weight.to(dtype), bias)
        if self.softcap is not None:
            return self.softcap * torch.tanh(logits * (self.scale / self.softcap))
        return logits if self.scale == 1 else logits * self.scale


@dataclasses.dataclass
class Origin:
    """What the output layer's result shares with the lazy tensors that are derived from it."""

    dtype: torch.dtype
    cross_entropy: Callable[..., Tensor | None] | None  # ours, for a model that calls PyTorch's itself
    is_in_forward: bool = True  # the model's own scale and soft cap stay lazy, and its caller's arithmetic does not
    is_observed: bool = False  # whether any has a hook, or retains its gradient

    def end(self) -> None:
        self.is_in_forward = False
        self.cross_entropy = None


def lazy_logits(head: Head, copies_weight: bool, cross_entropy: Any) -> "LazyLogits":
    """`linear(hidden, weight, bias)`, with autocast as it is now."""
    hidden, weight, bias = head.hidden, head.weight, head.bias
    place = hidden.device.type
    dtype = torch.get_autocast_dtype(place) if torch.is_autocast_enabled(place) else hidden.dtype
    kept = weight.detach().clone() if copies_weight else weight.detach()
    product = _Product(
        Head(hidden.detach(), kept, None if bias is None else bias.detach().clone()), Origin(dtype, cross_entropy)
    )
    return _Projection.apply(hidden, weight, bias, product)


def head_of(logits: Tensor, projected: "LazyLogits", head: Head) -> Head | None:
    """`head` gave `projected`. This is it with the scale and the cap that lead on to `logits`, if only those do."""
    if not isinstance(logits, LazyLogits) or logits._shared.origin is not projected._shared.origin:
        return None
    if logits._shared.is_made:
        return None
    node = logits.grad_fn
    while node is not None and node is not projected.grad_fn and type(node).__name__ in _LAZY_NODES:
        node = node.next_functions[0][0]
    if node is not projected.grad_fn:  # something has detached them, or has a gradient of its own
        return None

    factors = [1.0]  # before a tanh, and after it
    for function, *arguments in logits._shared.steps:
        if function is aten.tanh.default:
            factors.append(1.0)
        elif function is not Tensor.to:
            factors[-1] *= arguments[0] if function is aten.mul.Tensor else 1 / arguments[0]
        elif arguments[0] not in (torch.float32, projected.dtype):
            return None
    if len(factors) > 2:
        return None
    return head._replace(scale=math.prod(factors), softcap=factors[1] if factors[1:] else None)


_LAZY_NODES = ("MulBackward0", "DivBackward0", "TanhBackward0", "ToCopyBackward0", "ViewBackward0")


def through_logits(loss: Tensor, logits: Tensor, head: Head, loss_of: Callable[[Tensor], Tensor]) -> Tensor:
    """A fused `loss`, as a function of the lazy logits of `head`. `loss_of` is that function."""
    return _Junction.apply(loss, logits, loss_of, *head)


class _Product:
    def __init__(self, head: Head, origin: Origin) -> None:
        self.head = head
        self.origin = origin
        self.version = version(head.hidden)
        self.checksum = _checksum(head.weight)

    def __call__(self) -> Tensor:
        if version(self.head.hidden) != self.version:
            raise RuntimeError(_CHANGED.format("last hidden state"))
        if not self.origin.is_in_forward and not torch.equal(_checksum(self.head.weight), self.checksum):
            raise RuntimeError(_CHANGED.format("output layer"))
        return self.head.logits(self.origin.dtype)


def _checksum(weight: Tensor) -> Tensor:
    """The bits of each row's sum. A version would not do: neither a fused optimiser nor `.data` counts its writes."""
    return weight.sum(1, dtype=torch.float32).view(torch.int32)


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, product: _Product) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        origin = product.origin
        kind = LazyLogits if origin.cross_entropy is None else _AwaitingLoss
        return kind(Values(product, origin), (*hidden.shape[:-1], len(weight)), origin.dtype, hidden.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        hidden, weight = ctx.saved_tensors
        hidden_grad = weight_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            hidden_grad = grad @ weight.to(grad.dtype)
        if ctx.needs_input_grad[1]:
            weight_grad = grad.flatten(0, -2).T @ hidden.flatten(0, -2).to(grad.dtype)
        if ctx.needs_input_grad[2]:
            bias_grad = grad.flatten(0, -2).sum(0)
        return hidden_grad, weight_grad, bias_grad, None


class _Junction(torch.autograd.Function):
    """Sends the gradient one of two ways: to the fused loss, or through the logits as the stock model does."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: "LazyLogits", loss_of: Any, *head: Any) -> Tensor:
        ctx.save_for_backward(*head[:3])
        ctx.numbers = head[3:]
        ctx.shape = logits.shape
        ctx.origin = logits._shared.origin
        ctx.loss_of = loss_of
        return loss.clone()  # Mixtral adds to it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unused = (None,) * (1 + len(Head._fields))
        # A pass that ends at the logits, as `autograd.grad(loss, logits)` does, never reaches the fused loss.
        if not ctx.origin.is_observed and will_engine_execute_node(ctx.next_functions[0][0]):
            return grad, None, *unused
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            logits = Head(*ctx.saved_tensors, *ctx.numbers).logits(ctx.origin.dtype)
            (logits_grad,) = torch.autograd.grad(ctx.loss_of(logits), logits, grad, create_graph=is_differentiated)
        return None, logits_grad.view(ctx.shape), *unused


class LazyLogits(Lazy):
    def retain_grad(self) -> None:
        super().retain_grad()
        self._shared.origin.is_observed = True

    def register_hook(self, hook: Any) -> Any:
        # FSDP hooks every output, only to learn that the backward pass has begun.
        home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if not home.startswith("torch.distributed."):
            self._shared.origin.is_observed = True
        return super().register_hook(hook)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        x, *rest = args
        if isinstance(x, LazyLogits) and x._shared.can_derive and x._shared.origin.is_in_forward:
            is_scaling = func in (aten.mul.Tensor, aten.div.Tensor) and type(rest[0]) in (int, float)
            if func is aten.tanh.default or (is_scaling and 0 < rest[0] < math.inf):
                return cls(x._shared.then((func, *rest)), x.shape, x.dtype, x.device)
        return super().__torch_dispatch__(func, types, args, kwargs)


class _AwaitingLoss(LazyLogits):
    """Those of a model that flattens them and calls `cross_entropy` itself."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with no_subclass_functions():
            if func is functional.cross_entropy and len(args) == 2 and isinstance(args[0], cls):
                ours = args[0]._shared.origin.cross_entropy
                if ours is not None and (loss := ours(*args, **kwargs)) is not None:
                    return loss
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        x, *rest = args
        if func is aten.view.default and not x._shared.is_made and x._shared.origin.is_in_forward:
            shape = (x.numel() // x.shape[-1], x.shape[-1])
            if tuple(rest[0]) in (shape, (-1, shape[1]), (shape[0], -1)):
                return cls(x._shared.viewed(shape, x.device), shape, x.dtype, x.device)
        return super().__torch_dispatch__(func, types, args, kwargs)
