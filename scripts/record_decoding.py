"""Measures `generate` of a model in the shape of Llama 3.1 8B, in each format of weights, into FOLDER/decoding.json.

python scripts/record_decoding.py FOLDER

Each format has a process of its own, with empty caches of kernels. They compile side by side and are timed in turn,
which takes 64 GB of the GPU's memory.
"""

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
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
FORMATS = (None, "int8", "int4")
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


def generate(model, prompt):
    """When the call began, and when each token came."""
    clock = Clock()
    model.generate(prompt, max_new_tokens=NEW_TOKENS, eos_token_id=None, use_cache=True, streamer=clock)
    return clock


@torch.no_grad()
def measure(weights, all_compiled, turn):
    try:
        place = default_device().place
        model = make_model(CASE, place)
        tokens = torch.randint(CASE.vocabulary, (1, PROMPT), device=place)
        start = time.perf_counter()
        report = ws.accelerate(model, weights=weights, offload=weights == "int4")
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        row = {"weights": weights or "bf16", "accelerate_s": time.perf_counter() - start}
        row["first_generate_s"] = generate(model, tokens[:, : CASE.length])[-1] - start - row["accelerate_s"]
        if reasons := [one.reason for one in report.calls if one.kind == "generate" and one.reason]:
            raise RuntimeError(f"Transformers' loop ran, since {reasons[0]}")
        row |= {"peak_bytes": torch.cuda.max_memory_allocated(), "reserved_bytes": torch.cuda.max_memory_reserved()}
        print(row, flush=True)
        model(tokens, logits_to_keep=1).logits.cpu()
    finally:
        all_compiled.wait()
    with turn:
        steady = generate(model, tokens[:, : CASE.length])[8:]  # the first steps may capture
        row |= {"token_ms": 1e3 * (steady[-1] - steady[0]) / (len(steady) - 1), "bytes": bytes_a_token(model)}
        row["prompt_ms"] = milliseconds(lambda: model(tokens, logits_to_keep=1))
    print(row, flush=True)
    return row


def from_cold(*arguments):
    with tempfile.TemporaryDirectory() as empty, strict():
        os.environ.update(WARPSMITH_CACHE_DIR=empty, TRITON_CACHE_DIR=empty)
        return measure(*arguments)


def main(folder):
    # A fork shares the imports. It is safe, since this process has not used the GPU yet.
    fork = multiprocessing.get_context("fork")
    with fork.Manager() as shared, ProcessPoolExecutor(len(FORMATS), fork) as pool:
        all_compiled, turn = shared.Barrier(len(FORMATS)), shared.Lock()
        runs = [pool.submit(from_cold, weights, all_compiled, turn) for weights in FORMATS]
        rows = [one.result() for one in runs]
    device = default_device()
    content = {"environment": results.environment(device), "bandwidth": device.bandwidth, "formats": rows}
    write_atomically(Path(folder, "decoding.json"), json.dumps(content, indent=1).encode() + b"\n")

    for row in rows:
        print(
            f"{row['weights']}: {row['token_ms']:.2f} ms a token, in {row['peak_bytes'] / 2**30:.1f} GiB; "
            f"a prompt at {rows[0]['prompt_ms'] / row['prompt_ms']:.2f} of bf16's speed; "
            f"the first call in {row['first_generate_s']:.1f} s"
        )


if __name__ == "__main__":
    main(sys.argv[1])
