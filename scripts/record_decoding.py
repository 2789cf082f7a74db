"""Measures `generate` of a model in the shape of Llama 3.1 8B, in each format of weights, into FOLDER/decoding.json.

python scripts/record_decoding.py FOLDER
"""

import json
import statistics
import sys
import time
from pathlib import Path

import torch

import warpsmith as ws
from warpsmith.lab.results import records as results
from warpsmith.lab.timing.models.building import make_model
from warpsmith.lab.timing.models.cases import ModelCase
from warpsmith.nn.eight_bit import EightBit
from warpsmith.runtime.cache import write_atomically
from warpsmith.runtime.device import default_device
from warpsmith.runtime.dispatch import strict

CASE = ModelCase("greedy", 1, 1024, 32, 4096, 14336, 32, 8, 128256, model="llama_untied")
NEW_TOKENS, PROMPT = 48, 4096


class Clock(list):
    """A streamer that notes when each token comes."""

    def put(self, tokens):
        self.append(time.perf_counter())

    def end(self):
        pass


def milliseconds(work, runs=3):
    events = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
    for event in events:
        work()
        event.record()
    event.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def bytes_a_token(model):
    """Each weight but the embeddings, and the cache."""
    layers = [one for one in model.modules() if isinstance(one, torch.nn.Linear)]
    weights = sum((one._copy[0] if isinstance(one, EightBit) else one.weight).nbytes for one in layers)
    return weights + CASE.length * CASE.layers * 2 * CASE.kv_heads * CASE.hidden // CASE.heads * 2


@torch.no_grad()
def measure(weights, place):
    model = make_model(CASE, place)
    report = ws.accelerate(model, weights=weights, offload=weights == "int4")
    tokens = torch.randint(CASE.vocabulary, (1, PROMPT), device=place)
    torch.cuda.reset_peak_memory_stats()
    clock = Clock()
    model.generate(tokens[:, : CASE.length], max_new_tokens=NEW_TOKENS, eos_token_id=None, streamer=clock)
    if reasons := [one.reason for one in report.calls if one.kind == "generate" and one.reason]:
        raise RuntimeError(f"Transformers' loop ran, since {reasons[0]}")
    steady = clock[8:]  # the first steps compile and capture
    row = {"weights": weights or "bf16", "token_ms": 1e3 * (steady[-1] - steady[0]) / (len(steady) - 1)}
    row |= {"bytes": bytes_a_token(model), "peak_bytes": torch.cuda.max_memory_allocated()}
    return row | {"prompt_ms": milliseconds(lambda: model(tokens, logits_to_keep=1))}


def main(folder):
    device = default_device()
    rows = []
    for weights in (None, "int8", "int4"):
        rows.append(measure(weights, device.place))
        print(rows[-1], flush=True)
    content = {"environment": results.environment(device), "bandwidth": device.bandwidth, "formats": rows}
    write_atomically(Path(folder, "decoding.json"), json.dumps(content, indent=1).encode() + b"\n")


if __name__ == "__main__":
    with strict():
        main(sys.argv[1])
