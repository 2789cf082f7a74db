"""What a model keeps between calls: its traced steps, and the last batch's decoder if that is small."""

import contextlib
import threading
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache
from transformers.cache_utils import StaticLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from warpsmith.nn.calls import Tally, declines, settle, subclass_refusal
from warpsmith.nn.decoding import generating
from warpsmith.nn.decoding.decoder import Decoder
from warpsmith.nn.decoding.step import Step, state_of
from warpsmith.nn.decoding.tracing import Call
from warpsmith.nn.graphs.tracing import UntraceableError
from warpsmith.ops.decoding.attending import Cache
from warpsmith.ops.decoding.launching import is_aligned
from warpsmith.ops.decoding.projecting import MOST_ROWS
from warpsmith.runtime.device import device_at
from warpsmith.runtime.dispatch import mode, operand_refusal
from warpsmith.runtime.torch_state import has_function_mode, is_any_autocast_enabled, is_eager

_MOST_STEPS = 8


class Engine:
    """It holds no reference to the model, whose memory is then freed as soon as it is dropped."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.lock = threading.Lock()
        self.state: list[Any] = []
        self.steps: dict[Any, Step | str] = {}
        self.idle: dict[Any, Decoder] = {}  # at most one. A call takes it out, so threads never share it

    def step(self, model: Any, call: Call) -> Step | str:
        """Traced again if anything has changed since it last was."""
        device = device_at(-1 if call.place.type == "cpu" else call.place.index)
        with self.lock:
            state = state_of(model)
            if state != self.state or len(self.steps) >= _MOST_STEPS:
                self.state, self.steps, self.idle = state, {}, {}
            if (call, device) not in self.steps:
                try:
                    self.steps[call, device] = Step(model, call, device.for_cuda)
                except UntraceableError as error:
                    self.steps[call, device] = str(error)
            return self.steps[call, device]

    def sample(self, model: Any, prompt: Tensor, processors: Any, criteria: Any, config: Any, *rest: Any) -> Any:
        """As Transformers' `_sample`, or None if that must run."""
        streamer, keywords = rest
        job = _context_refusal(prompt) or generating.job_of(model, prompt, processors, criteria, config, keywords)
        if isinstance(job, str):
            declines(self.tally, job)
            return None
        with model._optimize_model_for_decode():
            step = settle(self.tally, self.step(model, job.call))
        if step is None:
            return None
        with torch.cuda.device(prompt.device) if prompt.is_cuda else contextlib.nullcontext():
            key = (step, len(prompt), prompt.is_cuda and torch.cuda.current_stream())
            decoder = self.idle.pop(key, None)
            self.idle = {}
            with torch.inference_mode(False):
                decoder = decoder or Decoder(step, len(prompt), prompt.device)
            result = generating.generate(model, decoder, job, prompt, config, streamer, keywords)
        if decoder.is_worth_keeping:
            self.idle = {key: decoder}
        return result


def _context_refusal(tokens: Tensor) -> str | None:
    if tokens.is_cpu and not mode.emulating:
        return "it is on the CPU"
    if is_any_autocast_enabled() or has_function_mode() or not is_eager((tokens,)):
        return "autocast or another mode is active"
    return subclass_refusal([tokens]) or operand_refusal([tokens])
