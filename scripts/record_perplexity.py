"""Measures what each format of weights costs a real language model, into FOLDER/perplexity.json.

python scripts/record_perplexity.py FOLDER [MODEL]

The text is the language reference that Python ships for `help()`. It runs on a GPU if there is one.
"""

import json
import platform
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import warpsmith as ws
from warpsmith.runtime.cache import write_atomically

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES, LENGTH = 8, 512


def passages_of(tokenizer):
    """Evenly spaced through the text."""
    text = " ".join(word for name in sorted(topics) for word in topics[name].split())
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    return tokens.unfold(0, LENGTH, len(tokens) // PASSAGES)[:PASSAGES]


def logits_of(model, passages):
    """For each token but the first, given those before it."""
    return [model(passage[None]).logits[0, :-1] for passage in passages]


def figures(found, exact, passages):
    """Means over the tokens. A passage's probabilities take 100 MB, so they go one at a time."""
    means = []
    for own, original, passage in zip(found, exact, passages, strict=True):
        own, original = own.float().log_softmax(-1), original.float().log_softmax(-1)
        loss = torch.nn.functional.nll_loss(own, passage[1:])
        divergence = torch.nn.functional.kl_div(own, original, reduction="batchmean", log_target=True)
        means.append(torch.stack([loss, divergence, (own.argmax(-1) == original.argmax(-1)).float().mean()]))
    loss, divergence, agreement = torch.stack(means).mean(0)
    return {"perplexity": loss.exp().item(), "divergence": divergence.item(), "agreement": agreement.item()}


@torch.no_grad()
def main(folder, name=MODEL):
    place = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(place)
    passages = passages_of(transformers.AutoTokenizer.from_pretrained(name)).to(place)
    exact = logits_of(model, passages)
    rows = [{"weights": "bf16"} | figures(exact, exact, passages)]
    for weights in ("int8", "fp8", "int4"):
        report = ws.accelerate(model, weights=weights)
        rows.append({"weights": weights} | figures(logits_of(model, passages), exact, passages))
        report.undo()
    content = {"model": name, "device": place, "python": platform.python_version(), "formats": rows}
    write_atomically(Path(folder, "perplexity.json"), json.dumps(content, indent=1).encode() + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
