"""One step of a model, and what it should give."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.lab.timing.models import generating
from warpsmith.lab.timing.models.building import IGNORED, make_model
from warpsmith.lab.timing.models.cases import ModelCase

Batch = dict[str, Tensor]
Step = Callable[[], list[Tensor]]


def make_step(case: ModelCase, model: Any, batch: Batch) -> Step:
    """In training it returns the loss and the gradients, and otherwise the model's output."""
    if case.job == "decode":
        return _decoding_step(model, batch)
    if case.generates:
        return lambda: generating.generate(case, model, batch)
    kind = next(iter(batch.values())).device.type

    def training_step() -> list[Tensor]:
        try:
            with torch.autocast(kind, torch.bfloat16) if case.dtype == "autocast" else contextlib.nullcontext():
                loss = _forward(model, batch)
            loss.backward()
            return [loss.detach(), *_gradients(model)]
        finally:
            model.zero_grad()

    @torch.no_grad()
    def inference_step() -> list[Tensor]:
        return [_forward(model, batch)]

    return training_step if case.trains else inference_step


def _forward(model: Any, batch: Batch) -> Tensor:
    """The loss if there are labels, or else the output."""
    if "images" in batch:
        return functional.cross_entropy(model(batch["images"]), batch["labels"])
    output = model(**batch)
    return output if isinstance(output, Tensor) else output[0]


def _gradients(model: Any) -> list[Tensor]:
    return [one.grad for one in model.parameters() if one.requires_grad]


def _decoding_step(model: Any, batch: Batch) -> Step:
    """It returns the logits. On a GPU it is one CUDA graph, which ends by taking its token back out of the cache."""
    from transformers import StaticCache

    prompt, token = batch["input_ids"][:, :-1], batch["input_ids"][:, -1:].contiguous()
    cache = StaticCache(model.config, max_cache_len=prompt.shape[1] + 8)  # PyTorch would pad a mask to that
    with torch.no_grad():
        model(prompt, past_key_values=cache, logits_to_keep=1)

    @torch.no_grad()
    def step() -> list[Tensor]:
        logits = model(token, past_key_values=cache).logits
        torch._foreach_sub_([layer.cumulative_length for layer in cache.layers], 1)
        return [logits]

    if not token.is_cuda:
        return step
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()

    def replay(alive: Any = step) -> list[Tensor]:  # the graph reads the model and the cache
        graph.replay()
        return results

    return replay


def in_float32(case: ModelCase, batch: Batch, place: torch.device) -> list[Tensor]:
    """What the step returns, from the same weights in float32. It goes a sequence at a time, to fit in memory."""
    if case.generates:  # its truth depends on its text
        return []
    model = make_model(case, place).float()
    if case.model in ("gpt_oss", "deepseek_v3"):
        model.set_experts_implementation("eager")
    batch = {name: x.float() if x.is_floating_point() else x for name, x in batch.items()}
    rows = [{name: x[i : i + 1] for name, x in batch.items()} for i in range(case.batch)]
    if not case.trains:
        extras: dict[str, Any] = {"logits_to_keep": 1} if case.job == "decode" else {}
        with torch.no_grad():
            return [torch.cat([_forward(model, row | extras) for row in rows])]
    losses = []
    for row in rows:
        loss = _forward(model, row) * (_predictions(row) / _predictions(batch))
        loss.backward()
        losses.append(loss.detach())
    return [torch.stack(losses).sum(), *_gradients(model)]


def _predictions(batch: Batch) -> int:
    """How many terms the loss is the mean of. No token predicts a sequence's first."""
    labels = batch["labels"]
    return len(labels) if labels.dim() == 1 else int((labels[:, 1:] != IGNORED).sum())


def errors(case: ModelCase, batch: Batch, results: list[Tensor], truth: list[Tensor]) -> Tensor:
    """The relative distance of each result from the truth. What an encoder gives for padding means nothing."""
    if case.generates:
        return generating.shortfalls(case, batch, results[0])
    if case.job == "infer" and "attention_mask" in batch:
        is_real = batch["attention_mask"].bool()
        results, truth = [results[0][is_real]], [truth[0][is_real]]
    return torch.stack([(x.float() - true).norm() / true.norm() for x, true in zip(results, truth, strict=True)])
