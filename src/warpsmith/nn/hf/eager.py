"""An attention function that is written out in PyTorch's ops, as each model's "eager" one is."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith.nn.attending import attention_refusal
from warpsmith.nn.behaviour import Question, argument
from warpsmith.nn.calls import subclass_refusal, tensor_refusal
from warpsmith.nn.graphs.attention import match_attention
from warpsmith.nn.graphs.nodes import source, swapped, value
from warpsmith.nn.hf.lazy import Lazy, Values
from warpsmith.nn.hf.masks import attend as attention
from warpsmith.nn.patches import StandIn
from warpsmith.nn.reads import home_of
from warpsmith.runtime.torch_state import has_no_hooks, tree_map_only, version

Arguments = tuple[Any, ...]

ONLY_SDPA = "it is being compiled, where ours stands in only for 'sdpa'"
_CHANGED = (
    "these attention weights are computed when they are first used, and a cache, a mask or the sinks have changed "
    "since the forward pass. Use them earlier, or pass output_attentions=True"
)


class Eager(NamedTuple):
    """The tensors go by the names of the graph's inputs. The first three are the query, the key and the value."""

    masks: tuple[str, ...]  # one boolean mask, or any that are added
    sinks: str | None
    scale: float | None
    softcap: float | None
    is_causal: bool
    dropout: float
    dtype: torch.dtype
    weights: tuple[int, torch.dtype] | None  # if it returns them: how many columns they have beyond the keys, and dtype


def _match(result: Any) -> Eager | None:
    if type(result) is not tuple or len(result) != 2 or not isinstance(result[0], torch.fx.Node):
        return None
    output, weights = result
    dtypes = (torch.float32, value(output).dtype)
    found = match_attention(source(swapped(source(output, dtypes), 1, 2), dtypes))
    if found is None or found.hidden or found.evens or (found.shown and found.added):
        return None
    masks = [source(one, dtypes) for one in found.added or [found.shown] if one]
    operands = [source(one, dtypes) for one in (found.query, found.key, found.value)]
    if [one.target for one in operands] != ["0", "1", "2"]:
        return None
    if any(one is not None and one.op != "placeholder" for one in (*masks, found.sinks)):
        return None
    form = None
    if weights is not None:
        if weights not in found.inside and source(weights, dtypes) not in found.inside:
            return None
        form = (int(value(weights).shape[-1] - value(found.key).shape[2]), value(weights).dtype)
    names: Any = (tuple(one.target for one in masks), found.sinks and found.sinks.target)
    return Eager(*names, found.scale, found.softcap, found.is_causal, found.dropout, dtypes[1], form)  # type: ignore[call-arg]


def _fixed(position: int | None, rank: int) -> Collection[int]:
    """The heads, and the widths of the query, the key and the value."""
    if position in (0, 1, 2):
        return 1, 3
    return {1: (0,), 4: (1,)}.get(rank, ())


_EAGER = Question(_match, _fixed)


@functools.cache
def _parameters(function: Callable[..., Any]) -> Collection[str]:
    return inspect.signature(function).parameters.keys()


def recognise(function: Callable[..., Any], module: Any, args: Arguments, kwargs: dict[str, Any]) -> Eager | str:
    if torch.compiler.is_compiling():
        return ONLY_SDPA
    if kwargs.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", False)):
        return "output_attentions asks for its weights"
    if len(args) < 3 or not all(isinstance(x, Tensor) for x in args[:3]):
        return "it was given its tensors by keyword"
    if reason := tensor_refusal(*args[:3]):
        return reason
    # A model hands on all its keywords, such as the number of labels. Most are never read, and must cost no trace.
    named = _parameters(function)
    shown = {
        name: x if x is None or name in named or isinstance(x, Tensor | bool) else ... for name, x in kwargs.items()
    }
    found = _EAGER.ask(function, module, args, shown)
    if isinstance(found, str):
        return found
    if found.weights is not None and _has_users_hook(module):
        return "a hook may keep its weights"
    masks = [argument(name, module, args, kwargs) for name in found.masks]
    q, k, v = args[:3]
    return subclass_refusal(masks) or attention_refusal(module, q, k, v, None, found.dropout, True) or found


def _has_users_hook(module: Any) -> bool:
    """Those with which Transformers collects outputs stay on a model for good."""
    return any(home_of(hook) != "transformers" for hook in module._forward_hooks.values())


def attend(found: Eager, function: Any, module: Any, args: Arguments, kwargs: dict[str, Any]) -> tuple[Tensor, Any]:
    q, k, v = (x.to(found.dtype) for x in args[:3])
    masks = [argument(name, module, args, kwargs) for name in found.masks]
    mask = functools.reduce(torch.add, masks) if masks else None
    sinks = None if found.sinks is None else argument(found.sinks, module, args, kwargs)
    options = {"scale": found.scale, "softcap": found.softcap, "sinks": sinks, "enable_gqa": True}
    with torch.autocast(q.device.type, enabled=False):  # it would round a mask's least float32 to -inf
        output = attention(q, k, v, mask, found.dropout, found.is_causal, **options).transpose(1, 2).contiguous()
    if output.requires_grad and not all(map(has_no_hooks, module.children())):
        output = output.clone()  # we save it, which the original does not, and a hook may write to it
    if found.weights is None:
        return output, None
    more, dtype = found.weights
    make = _weights_later(function, module, args, kwargs, [*args[:3], *masks, sinks])
    return output, _Weights(Values(lambda: make().detach(), make), (*q.shape[:3], k.shape[2] + more), dtype, q.device)


def _weights_later(function: Any, module: Any, args: Any, kwargs: Any, operands: list[Any]) -> Callable[[], Tensor]:
    """What makes the weights as this call would have, whatever the modes are by then."""
    place, has_grad, is_training = args[0].device.type, torch.is_grad_enabled(), module.training
    dtype = torch.get_autocast_dtype(place) if torch.is_autocast_enabled(place) else None
    versions = [(x, version(x)) for x in operands if x is not None and not x.is_inference()]

    @functools.cache
    def make() -> Tensor:
        if any(version(x) != seen for x, seen in versions):
            raise RuntimeError(_CHANGED)
        with torch.set_grad_enabled(has_grad), torch.autocast(place, dtype, enabled=dtype is not None):
            return function(StandIn(module, training=is_training), *args, **kwargs)[1]

    return make


class _Weights(Lazy):
    """Nearly every model drops its attention's weights. If something does use them, the original makes them."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(_Weights, lambda x: x._shared.origin(), (args, kwargs or {}))
        return func(*args, **kwargs)
