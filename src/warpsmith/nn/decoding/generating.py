"""Takes the place of Transformers' loop for greedy search and sampling.

`generate` itself has read the arguments by then, and made processors and criteria of them. The prompt goes through the
model as it always does. Whether to step aside is settled before that, while nothing has changed.
"""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import generation

from warpsmith.nn.decoding import caches
from warpsmith.nn.decoding.decoder import Decoder, capturing
from warpsmith.nn.decoding.tracing import Call
from warpsmith.ops.decoding.projecting import MOST_ROWS
from warpsmith.ops.decoding.sampling import FAILED, Settings

_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_KEYWORDS = {"attention_mask", "position_ids", caches.KEYWORD, "use_cache", "logits_to_keep"}
_ORDER = ("penalty", "temperature", "top_k", "top_p", "min_p")
_PROCESSORS = {
    generation.RepetitionPenaltyLogitsProcessor: "penalty",
    generation.TemperatureLogitsWarper: "temperature",
    generation.TopKLogitsWarper: "top_k",
    generation.TopPLogitsWarper: "top_p",
    generation.MinPLogitsWarper: "min_p",
}


class Job(NamedTuple):
    """One call of `generate`, in our terms."""

    call: Call
    settings: Settings
    ignored: Tensor  # how many of each prompt's tokens the penalty leaves alone, or of all
    end_tokens: list[int]
    longest: int  # the most tokens that a sequence may have
    safe: int  # how many positions the model says that it has


def job_of(model: Any, prompt: Tensor, processors: Any, criteria: Any, config: Any, keywords: Any) -> Job | str:
    """Or why Transformers' loop must run."""
    if asked := [name for name in _OUTPUTS if getattr(config, name, False)]:
        return f"{asked[0]} is set"
    if unknown := [name for name, x in keywords.items() if name not in _KEYWORDS and x is not None and x is not False]:
        return f"it was given {unknown[0]}"
    if not keywords.get("use_cache") or model.config.is_encoder_decoder or config.is_assistant:
        return "it uses no cache, has an encoder, or assists another model"
    if prompt.dim() != 2 or not 0 < len(prompt) <= MOST_ROWS or not prompt.shape[1]:
        return f"the kernels take from 1 to {MOST_ROWS} sequences"

    limits = [one for one in criteria if type(one) is generation.MaxLengthCriteria]
    ends = [one.eos_token_id.flatten().tolist() for one in criteria if type(one) is generation.EosTokenCriteria]
    if not limits or len(limits) + len(ends) < len(criteria):
        return "it has a stopping criterion other than a length and end tokens"
    longest = max(min(one.max_length for one in limits), prompt.shape[1] + 1)
    end_tokens = sorted({token for tokens in ends for token in tokens})
    found = _settings_of(processors, config, end_tokens, prompt)
    if isinstance(found, str):
        return found

    cache, mask, positions = (keywords.get(name) for name in (caches.KEYWORD, "attention_mask", "position_ids"))
    windows = caches.windows_of(cache, longest - 1)
    if isinstance(windows, str):
        return windows
    held = int(cache.get_seq_length())
    # Later releases drop a mask of ones, and note its length.
    covered = getattr(config, "_mask_length", None if held else prompt.shape[1]) if mask is None else mask.shape[-1]
    if held >= prompt.shape[1] or covered != prompt.shape[1]:
        return "its prompt and its mask do not cover what its cache holds, and more"
    if positions is not None and positions.dim() != 2:
        return "its positions have several dimensions"
    call = Call(prompt.device, positions is not None, True, windows)
    reason = _loop_refusal(model, prompt, keywords, longest)
    return reason or Job(call, *found, end_tokens, longest, limits[0].max_position_embeddings or longest)


def _settings_of(processors: Any, config: Any, end_tokens: list[int], prompt: Tensor) -> tuple[Settings, Tensor] | str:
    values: dict[str, Any] = {}
    shortest, ignored = 0, prompt.new_zeros(1)
    for one in processors:
        name = _PROCESSORS.get(type(one))
        if type(one) in (generation.MinLengthLogitsProcessor, generation.MinNewTokensLengthLogitsProcessor):
            is_known = sorted(set(one.eos_token_id.flatten().tolist())) == end_tokens and set(values) <= {"penalty"}
            length = one.min_length if hasattr(one, "min_length") else one.prompt_length_to_skip + one.min_new_tokens
            shortest = max(shortest, length)
        elif name:
            is_plain = (
                getattr(one, "min_tokens_to_keep", 1) == 1 and getattr(one, "filter_value", -math.inf) == -math.inf
            )
            is_known = is_plain and all(_ORDER.index(earlier) < _ORDER.index(name) for earlier in values)
            values[name] = getattr(one, name)
            if getattr(one, "prompt_ignore_length", None) is not None:
                ignored = torch.as_tensor(one.prompt_ignore_length, device=prompt.device).flatten()
                is_known = is_known and len(ignored) in (1, len(prompt)) and int(ignored.max()) <= prompt.shape[1]
        else:
            is_known = False
        if not is_known:
            return f"it has a {type(one).__name__} that we do not know"
    values["temperature"] = values.get("temperature", 1.0) if config.do_sample else 0.0
    pad = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
    return Settings(**values, shortest=shortest, pad=pad), ignored


def _loop_refusal(model: Any, prompt: Tensor, keywords: dict[str, Any], longest: int) -> str | None:
    """Whether the model has a say between two steps. If it prepares its own inputs, it is asked at both ends."""

    def is_stock(name: str) -> bool:
        function = getattr(getattr(model, name), "__func__", None)
        return function is getattr(generation.GenerationMixin, name) and function.__globals__ is vars(generation.utils)

    if not is_stock("_update_model_kwargs_for_generation"):
        return "it updates its own inputs between steps"
    if is_stock("prepare_inputs_for_generation"):
        return None
    for length in (prompt.shape[1] + 1, longest - 1):
        given = {name: x for name, x in keywords.items() if x is not None and x is not False}
        counting = torch.arange(length, device=prompt.device).expand(len(prompt), -1)
        given |= {name: counting for name in ("attention_mask", "position_ids") if name in given}
        given[caches.KEYWORD] = caches.holding(length - 1)
        made = model.prepare_inputs_for_generation(counting, next_sequence_length=1, **given)
        given |= {name: counting[:, -1:] for name in ("input_ids", "position_ids") if name in (*given, "input_ids")}
        made = {name: x for name, x in made.items() if x is not None and x is not False}
        if made.keys() != given.keys() or not all(_is_same(made[name], x) for name, x in given.items()):
            return "it prepares its own inputs between steps"
    return None


def _is_same(one: Any, other: Any) -> bool:
    return isinstance(one, Tensor) and torch.equal(one, other) if isinstance(other, Tensor) else one is other


def generate(model: Any, decoder: Decoder, job: Job, prompt: Tensor, config: Any, streamer: Any, keywords: Any) -> Any:
    """What Transformers' loop would return. A cache that the caller can see ends as that loop would leave it."""
    cache, mask, positions = (keywords.get(name) for name in (caches.KEYWORD, "attention_mask", "position_ids"))
    is_cache_seen = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
    outputs = model._prefill(prompt, config, dict(keywords), is_first_iteration=True)
    logits, cache = outputs.logits[:, -1], outputs[caches.KEYWORD]
    length = prompt.shape[1]

    new = []
    with torch.inference_mode(False), torch.no_grad():  # the decoder may serve a later call, in either mode
        for index, layer in decoder.reserve(length, job.longest - 1, 0):
            caches.copy_in(cache.layers[index], layer.keys, layer.values, length)
            if not is_cache_seen:
                caches.release(cache.layers[index])
        decoder.padding.fill_(True)
        if mask is not None:
            decoder.padding[:, :length] = mask != 0
        last = prompt.new_tensor(length - 1) if positions is None else positions[:, -1]
        is_ignored = torch.arange(length, device=prompt.device) < job.ignored[:, None]
        seen = prompt.masked_fill(is_ignored, decoder.step.vocabulary)
        with capturing:
            decoder.sequences.start(job.settings, seen, job.end_tokens, length - 1, last)

        has_ended = np.zeros(len(prompt), dtype=bool)
        with contextlib.closing(decoder.tokens(logits, length, job.longest - 1, job.safe)) as steps:
            for tokens in steps:
                if (tokens == FAILED).any():
                    raise RuntimeError("there is nothing to sample from: the logits hold NaN or Inf, or are all -Inf")
                new.append(tokens.copy())
                if streamer is not None:
                    streamer.put(torch.from_numpy(tokens.copy()))
                for token in job.end_tokens:
                    has_ended |= tokens == token
                if has_ended.all():
                    break

    if is_cache_seen and len(new) > 1:
        for index, layer in decoder.caches.items():
            cache.update(*(x[:, :, length : length + len(new) - 1] for x in (layer.keys, layer.values)), index)
    if streamer is not None:
        streamer.end()
    sequences = torch.cat([prompt, torch.from_numpy(np.stack(new, 1)).to(prompt.device)], 1)
    if config.return_dict_in_generate:
        return generation.GenerateDecoderOnlyOutput(sequences=sequences, **{caches.KEYWORD: cache})
    return sequences
