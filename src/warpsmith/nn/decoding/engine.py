"""What a model keeps between calls: its traced steps, and the last batch's decoder if that is small."""

import contextlib
import textwrap
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.cache_utils import StaticCache, StaticLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from warpsmith.nn.calls import Tally, declines, settle, subclass_refusal
from warpsmith.nn.decoding import caches, generating
from warpsmith.nn.decoding.decoder import Decoder, Graphs
from warpsmith.nn.decoding.step import Run, Step, state_of
from warpsmith.nn.decoding.tracing import Call
from warpsmith.nn.graphs.tracing import UntraceableError
from warpsmith.ops.decoding.attending import Cache
from warpsmith.ops.decoding.projecting import MOST_ROWS
from warpsmith.runtime.device import device_at
from warpsmith.runtime.dispatch import mode, operand_refusal
from warpsmith.runtime.torch_state import has_function_mode, increment_all, is_any_autocast_enabled, is_eager

_MOST_STEPS = 8
_TENSORS = ("input_ids", "position_ids", "attention_mask", caches.KEYWORD)
_UNREADY = "it was captured in a CUDA graph before it had run once"

# What a user's CUDA graph reads of ours must last as long as the cache that it reads.
_captured: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


class Engine:
    """It holds no reference to the model, whose memory is then freed as soon as it is dropped."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.lock = threading.Lock()
        self.state: list[Any] = []
        self.steps: dict[Any, Step | str] = {}
        self.idle: dict[Any, Decoder] = {}  # at most one. A call takes it out, so threads never share it
        self.graphs = Graphs()
        self.sized: dict[Any, tuple[Run, Tensor]] = {}  # for the last static cache

    def step(self, model: Any, call: Call, may_trace: bool = True) -> Step | str:
        """Traced again if anything has changed since it last was."""
        device = device_at(-1 if call.place.type == "cpu" else call.place.index)
        with self.lock:
            state = state_of(model)
            is_stale = state != self.state or not all(
                one.has_settings_of(model) for one in self.steps.values() if isinstance(one, Step)
            )
            if is_stale or len(self.steps) >= _MOST_STEPS:
                self.state, self.steps, self.idle, self.sized = state, {}, {}, {}
            if (call, device) not in self.steps:
                if not may_trace:
                    return _UNREADY
                try:
                    self.steps[call, device] = Step(model, call, device.for_cuda)
                except UntraceableError as error:
                    self.steps[call, device] = str(error) + _first_words(error.__cause__)
                except Exception as error:  # the graph may be of anyone's code
                    self.steps[call, device] = f"reading its graph raised {type(error).__name__}{_first_words(error)}"
            return self.steps[call, device]

    def sample(self, model: Any, prompt: Tensor, processors: Any, criteria: Any, config: Any, *rest: Any) -> Any:
        """As Transformers' `_sample`, or None if that must run."""
        streamer, keywords = rest
        try:
            job = _context_refusal(prompt) or generating.job_of(model, prompt, processors, criteria, config, keywords)
        except Exception as error:  # another release may keep these in another form
            job = f"reading its arguments raised {type(error).__name__}{_first_words(error)}"
        if isinstance(job, str):
            declines(self.tally, job)
            return None
        with getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)():  # it picks how experts run
            found = self.step(model, job.call)
        with torch.cuda.device(prompt.device) if prompt.is_cuda else contextlib.nullcontext():
            step = settle(self.tally, _rehearsed(found, prompt))
            if step is None:
                return None
            key = (step, len(prompt), prompt.is_cuda and torch.cuda.current_stream())
            decoder = self.idle.pop(key, None)
            self.idle = {}
            with torch.inference_mode(False):
                decoder = decoder or Decoder(step, len(prompt), prompt.device, self.graphs)
            result = generating.generate(model, decoder, job, prompt, config, streamer, keywords)
        if decoder.is_worth_keeping:
            self.idle = {key: decoder}
        return result

    def forward(self, model: Any, given: dict[str, Any]) -> Any:
        """As the model's `forward`, for one token and a static cache; or None if that must run.

        This is for those who write their own loop, and may capture it in a CUDA graph.
        """
        given = {caches.KEYWORD if name == "past_key_values" else name: x for name, x in given.items() if x is not None}
        tokens = given["input_ids"]
        cache: Any = given.get(caches.KEYWORD)
        if type(cache) is not StaticCache:
            return None
        positions, mask = given.get("position_ids"), given.get("attention_mask")
        reason = _context_refusal(tokens) or _forward_refusal(model, given)
        call = Call(tokens.device, positions is not None, mask is not None, (None,) * len(cache.layers))
        is_capturing = tokens.is_cuda and torch.cuda.is_current_stream_capturing()
        found = reason or self.step(model, call, may_trace=not is_capturing)
        found = found if is_capturing else _rehearsed(found, tokens)
        batch, capacity = len(tokens), cache.get_max_length()
        key = (found, batch, capacity)
        if isinstance(found, Step):
            if not all(caches.fits(cache.layers[i], batch, capacity, one) for i, one in found.layers.items()):
                found = "its cache is not of the model's shape"
            elif is_capturing and key not in self.sized:
                found = _UNREADY
        step = settle(self.tally, found)
        if step is None:
            return None

        with torch.inference_mode(False), torch.no_grad():
            run, places = self.sized.get(key) or (
                step.sized(batch, capacity),
                torch.arange(capacity, device=call.place),
            )
        self.sized = {key: (run, places)}
        if is_capturing:
            _captured.setdefault(cache, []).append((run, places))
        counts = [layer.cumulative_length for layer in cache.layers]
        lengths = places.gather(0, counts[0].expand(batch))  # which fails if the cache is full
        held = {index: Cache(layer.keys, layer.values, lengths) for index, layer in enumerate(cache.layers)}
        padding = None if mask is None else functional.pad(mask != 0, (0, capacity - mask.shape[1]))
        logits = run(tokens, None if positions is None else positions.expand_as(tokens), padding, held)
        increment_all(counts)
        return CausalLMOutputWithPast(logits=logits, **{caches.KEYWORD: cache})


def _first_words(error: BaseException | None) -> str:
    return "" if error is None else ": " + textwrap.shorten(str(error), 120)


def _rehearsed(step: Step | str, tokens: Tensor) -> Step | str:
    """A GPU first tries it on a cache of its own. If a kernel does not compile, the call can then still step aside."""
    if isinstance(step, str) or tokens.is_cpu:
        return step
    if len(tokens) not in step.batches:
        try:
            with torch.inference_mode(False), torch.no_grad():
                Decoder(step, len(tokens), tokens.device, Graphs()).rehearse()
            step.batches[len(tokens)] = None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            step.batches[len(tokens)] = f"its fused step raised {type(error).__name__}{_first_words(error)}"
    return step.batches[len(tokens)] or step


def _forward_refusal(model: Any, given: dict[str, Any]) -> str | None:
    tokens, cache = given["input_ids"], given[caches.KEYWORD]
    positions, mask = given.get("position_ids"), given.get("attention_mask")
    defaults = {"return_dict": model.config.return_dict, "use_cache": True, "logits_to_keep": 0}
    options = defaults | {name: x for name, x in given.items() if name not in _TENSORS}
    if options.keys() != defaults.keys() or type(options["logits_to_keep"]) is not int or not options["return_dict"]:
        return "its forward pass has an argument that we do not know"
    is_plain = all(type(layer) is StaticLayer and layer.is_initialized for layer in cache.layers)
    if not is_plain or cache.offloading or cache.layers[0].keys.device != tokens.device:
        return "its cache is empty or elsewhere, or has a window"
    if not 0 < len(tokens) <= MOST_ROWS:
        return f"the kernels take from 1 to {MOST_ROWS} sequences"
    if positions is not None and positions.shape not in (tokens.shape, (1, 1)):
        return "its positions have another shape than its tokens"
    if mask is not None and not (
        isinstance(mask, Tensor) and mask.shape[:-1] == (len(tokens),) and mask.shape[1] <= cache.get_max_length()
    ):
        return "its mask is not one of padding"
    return subclass_refusal([positions, mask])


def _context_refusal(tokens: Tensor) -> str | None:
    if tokens.is_cpu and not mode.emulating:
        return "it is on the CPU"
    if is_any_autocast_enabled() or has_function_mode() or not is_eager((tokens,)):
        return "autocast or another mode is active"
    return subclass_refusal([tokens]) or operand_refusal([tokens])
