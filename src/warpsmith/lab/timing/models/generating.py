"""A whole call of `generate` as a step, and how far its text is from what the model means."""

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.lab.timing.models.building import make_model
from warpsmith.lab.timing.models.cases import ModelCase

_TOP_K = 50  # Transformers' default
_TOP_P = 0.9


def generate(case: ModelCase, model: torch.nn.Module, batch: dict[str, Tensor]) -> list[Tensor]:
    """No token ends a sequence."""
    options = {"do_sample": True, "top_k": _TOP_K, "top_p": _TOP_P} if case.job == "sample" else {"do_sample": False}
    return [model.generate(**batch, max_new_tokens=case.new_tokens, eos_token_id=None, pad_token_id=0, **options)]  # type: ignore[operator]


@torch.no_grad()
def shortfalls(case: ModelCase, batch: dict[str, Tensor], text: Tensor) -> Tensor:
    """Two runs part for good at their first tie, so each is held against what float32 gives for its own text.

    For each sequence, it is the mean of how far a token's logit is below the least that may be picked, in deviations.
    """
    model = make_model(case, text.device).float()
    masks = functional.pad(batch["attention_mask"], (0, case.new_tokens - 1), value=1)
    found = []
    for tokens, mask in zip(text.split(1), masks.split(1), strict=True):
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = model(tokens[:, :-1], mask, positions, logits_to_keep=case.new_tokens).logits[0]
        best = logits.topk(_TOP_K if case.job == "sample" else 1).values
        odds = best.softmax(1)
        least = best.where(odds.cumsum(1) - odds < _TOP_P, torch.inf).amin(1)
        picked = logits.gather(1, tokens[0, case.length :, None])[:, 0]
        found.append(((least - picked).clamp(min=0) / logits.std(1)).mean())
    return torch.stack(found)
