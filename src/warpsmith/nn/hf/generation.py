"""The hook by which a language model generates with our loop."""

import functools
import inspect
from typing import Any

import torch

from warpsmith.nn.calls import Stock, Tally, code_refusal, declines, stock_of
from warpsmith.nn.patches import Mixin

_OTHER_SEARCHES = {"_beam_search": "it searches with beams", "_assisted_decoding": "it decodes with an assistant"}


class Generation:
    """Its engine is made at the first call, and is no part of a copy or a pickle."""

    def __init__(self) -> None:
        self.tally = Tally()
        self._engine: Any = None

    def __reduce__(self) -> Any:
        return Generation, ()

    @property
    def engine(self) -> Any:
        from warpsmith.nn.decoding.engine import Engine  # which imports much of Transformers

        self._engine = self._engine or Engine(self.tally)
        return self._engine

    def forget(self) -> None:
        self._engine = None


class Generating(Mixin):
    _generation: Generation | None = None
    _sample_stock: Stock
    _steps_aside = True  # `Trainer` wraps `forward`, and so holds on to ours after an undo

    @staticmethod
    def members(base: Any) -> dict[str, Any]:
        from transformers import GenerationMixin, StaticCache

        @functools.wraps(base.forward)  # `generate` and `Trainer` read its signature
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            is_static = not torch.compiler.is_compiling() and StaticCache in map(type, kwargs.values())
            if is_static and getattr(self, "_generation", None) and not torch.is_grad_enabled():
                given = kwargs | {"input_ids": args[0]} if takes_tokens and len(args) == 1 else {} if args else kwargs
                if getattr(given.get("input_ids"), "shape", ())[1:] == (1,):
                    result = self._generation.engine.forward(self, given)
                    if result is not None:
                        return result
            return base.forward(self, *args, **kwargs)

        takes_tokens = list(inspect.signature(base.forward).parameters)[1:2] == ["input_ids"]
        if not issubclass(base, GenerationMixin):
            return {"forward": forward}

        def _sample(
            self: Any,
            input_ids: torch.Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            synced_gpus: bool = False,
            streamer: Any = None,
            **model_kwargs: Any,
        ) -> Any:
            given = input_ids, logits_processor, stopping_criteria, generation_config
            reason = "it keeps several GPUs in step" if synced_gpus else code_refusal(self._sample_stock)
            if self._generation and not declines(self._generation.tally, reason):
                result = self._generation.engine.sample(self, *given, streamer, model_kwargs)
                if result is not None:
                    return result
            return base._sample(self, *given, synced_gpus=synced_gpus, streamer=streamer, **model_kwargs)

        def counting(name: str, reason: str) -> Any:
            @functools.wraps(getattr(base, name))
            def search(self: Any, *args: Any, **kwargs: Any) -> Any:
                if self._generation:
                    declines(self._generation.tally, reason)
                return getattr(base, name)(self, *args, **kwargs)

            return search

        ((_, _, stock),) = stock_of(GenerationMixin, "_sample")
        others = {name: counting(name, reason) for name, reason in _OTHER_SEARCHES.items() if hasattr(base, name)}
        return {"forward": forward, "_sample": _sample, "_sample_stock": ((base, "_sample", stock),), **others}

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """A model that leaves the GPU leaves nothing there."""
        if self._generation:
            self._generation.forget()
        return super()._apply(*args, **kwargs)  # type: ignore[misc]
