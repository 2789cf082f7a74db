"""`generate` after `accelerate`, against Transformers' own loop. On a GPU each step is a CUDA graph."""

import copy
import gc
import io
import pickle
import threading
import weakref
from os import getenv

import pytest
import torch
import transformers
from models import CONFIGS, VOCABULARY, batch, outcomes, pair, tiny, with_lora

import warpsmith as ws
from warpsmith.nn.decoding import decoder, engine
from warpsmith.nn.decoding.caches import KEYWORD
from warpsmith.nn.findings import KINDS
from warpsmith.ops.decoding import launching

BF16 = torch.bfloat16
OTHER_KINDS = [kind for kind in KINDS if kind != "generate"]


def models(place, family="llama", dtype=torch.float32, skip=OTHER_KINDS, **changes):
    """By default the prompt runs PyTorch's code, which is far quicker than emulating ours."""
    return pair(tiny(family, place, dtype, **{"tie_word_embeddings": False} | changes).eval(), skip=skip)


def prompts(place, padding="left", length=8):
    inputs = batch(place, padding, length)
    del inputs["labels"]
    return inputs


def assert_greedy(stock, found, inputs, tolerance):
    """Each new token has the best logit that the original gives after the same text, but for rounding."""
    length = inputs["input_ids"].shape[1]
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, found.shape[1] - length), value=1)
    with torch.no_grad():
        logits = stock(found, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    logits = logits[:, length - 1 : -1].float()
    chosen = logits.gather(2, found[:, length:, None])[..., 0]
    assert (logits.amax(2) - chosen <= tolerance * logits.std(2)).all()


def assert_same_caches(ours, theirs, tolerance=1e-4):
    assert ours.get_seq_length() == theirs.get_seq_length()
    for own, other in zip(ours.layers, theirs.layers, strict=True):
        for x, y in ((own.keys, other.keys), (own.values, other.values)):
            assert x.shape[1:] == y.shape[1:]
            assert (x[0] - y[0]).float().norm() <= tolerance * y[0].float().norm()  # the row with no padding


@pytest.fixture
def kernels(monkeypatch):
    """The plan of each launch of the decoding kernels."""
    made = []

    class Runners(dict):
        def get(self, key):
            made.append(key[0].__name__.removeprefix("plan_"))
            return super().get(key)

        def keep(self, key, runner):
            return self.setdefault(key, runner)

    monkeypatch.setattr(launching, "_runners", Runners())
    return made


@pytest.fixture
def traces(monkeypatch):
    made, step = [], engine.Step.__init__
    monkeypatch.setattr(engine.Step, "__init__", lambda *given: made.append(None) or step(*given))
    return made


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attn_implementation": "eager"}),
        ("qwen2", {}),
        ("gemma2", {"attn_implementation": "eager"}),
        ("phi3", {}),
        ("gpt2", {}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("gpt_oss", {}),
    ],
)
def test_greedy_text_is_the_originals(device, family, changes):
    """In bfloat16, where the products are fused. A second layer's cache shows any error of the first."""
    layers = {"n_layer" if family == "gpt2" else "num_hidden_layers": 2}
    skip = [kind for kind in OTHER_KINDS if kind != "experts"]
    ours, stock = models(device.place, family, BF16, skip, **layers | changes)
    inputs = prompts(device.place)
    found = ours.generate(**inputs, max_new_tokens=3, return_dict_in_generate=True)
    assert outcomes(ours, "generate") == {None: 1}
    assert_greedy(stock, found.sequences, inputs, 0.2)
    with torch.no_grad():
        cache = stock(found.sequences[:1, :-1], use_cache=True)[KEYWORD]
    assert_same_caches(found[KEYWORD], cache, 0.04)


def test_more_sequences_than_a_projection_normalises(device):
    ours, stock = models(device.place, dtype=BF16)
    tokens = torch.randint(1, VOCABULARY, (17 if device.place == "cpu" else 64, 2), device=device.place)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    assert_greedy(stock, ours.generate(**inputs, max_new_tokens=2), inputs, 0.2)
    assert outcomes(ours, "generate") == {None: 1}


def test_a_layer_is_five_calls(device, kernels):
    ours, _ = models(device.place, "qwen3", BF16)
    ours.generate(**prompts(device.place), max_new_tokens=2)
    layer = ["projection", "attention", "projection", "projection", "projection"]
    assert kernels[-7:] == [*layer, "projection", "sampling"]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("mixtral", {"output_router_logits": False, "experts_implementation": "eager"}),
        ("gpt_oss", {}),
    ],
)
@torch.no_grad()
def test_experts_and_their_router_are_fused(device, kernels, family, changes):
    """In float32, where no rounding sends a token to another expert. A second layer's cache shows any error."""
    ours, stock = models(device.place, family, num_hidden_layers=2, **changes)
    options = prompts(device.place) | {"max_new_tokens": 2, "return_dict_in_generate": True}
    found, wanted = ours.generate(**options), stock.generate(**options)
    assert kernels[-6:] == ["attention", "norm", "routing", "mixture", "norm", "sampling"]
    assert torch.equal(found.sequences, wanted.sequences)
    assert_same_caches(found[KEYWORD], wanted[KEYWORD])


def test_any_other_router_runs_its_own_code(device, kernels, monkeypatch):
    monkeypatch.setitem(CONFIGS, "glm4_moe", CONFIGS["deepseek_v3"] | CONFIGS["qwen3"])
    ours, stock = models(device.place, "glm4_moe")
    options = prompts(device.place) | {"max_new_tokens": 3}
    assert torch.equal(ours.generate(**options), stock.generate(**options))
    assert kernels[-5:] == ["attention", "norm", "mixture", "norm", "sampling"]


@pytest.mark.parametrize(("weights", "dtype"), [("int4", BF16), ("int8", torch.float16)])
def test_quantized_weights_are_fused(device, kernels, weights, dtype):
    ours = tiny("phi3", device.place, dtype).eval()
    ws.accelerate(ours, weights=weights, offload=True, skip=set(OTHER_KINDS) - {"linear"})
    inputs = prompts(device.place)
    found = ours.generate(**inputs, max_new_tokens=3)
    assert kernels[-7 if dtype == BF16 else -10 :].count("projection") == 5
    assert_greedy(ours, found, inputs, 0.2)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7},
        {"logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(9.0, prompt_ignore_length=7)]},
        {"eos_token_id": list(range(30, 50))},
        {"eos_token_id": list(range(1, 60)), "min_new_tokens": 2},
        {"do_sample": True, "top_k": 1, "temperature": 3.0, "num_return_sequences": 2},
        {"cache_implementation": "static", "disable_compile": True},
        {"max_new_tokens": 1},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_mean_what_they_did(device, options):
    ours, stock = models(device.place, "mistral")
    options = prompts(device.place, "holes", 10) | {"max_new_tokens": 5, "return_dict_in_generate": True} | options
    found, wanted = ours.generate(**options), stock.generate(**options)
    assert outcomes(ours, "generate") == {None: 1}
    assert torch.equal(found.sequences, wanted.sequences)
    assert_same_caches(found[KEYWORD], wanted[KEYWORD])


class Recorder(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def test_a_conversation_goes_on_from_its_cache(device, monkeypatch):
    """With a streamer, and with a cache of ours that must grow on the way."""
    monkeypatch.setattr(decoder, "_LEAST_GROWTH", 1)
    monkeypatch.setattr(decoder, "_USUAL_CAPACITY", 0)
    runs = []
    for model in (both := models(device.place)):
        text, cache, heard = prompts(device.place, None, 12)["input_ids"][:1], transformers.DynamicCache(), Recorder()
        for count in (7, 2):
            text = model.generate(text, past_key_values=cache, streamer=heard, max_new_tokens=count)
            text = torch.cat([text, text[:, :2]], 1)
        runs.append((heard, cache))
    assert outcomes(both[0], "generate") == {None: 2}
    assert runs[0][0] == runs[1][0]
    assert_same_caches(runs[0][1], runs[1][1])


def test_sampling_follows_the_seed(device):
    ours, _ = models(device.place)

    def sample(seed):
        torch.manual_seed(seed)
        return ours.generate(**prompts(device.place), max_new_tokens=3, do_sample=True, top_p=0.95, min_p=0.01).tolist()

    assert sample(1) == sample(1) != sample(2)
    ours.lm_head.weight.data[3] = torch.nan
    with pytest.raises(RuntimeError, match="NaN"):
        sample(1)


def _with_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({"num_beams": 2}, None, "beams"),
        ({"output_scores": True}, None, "output_scores"),
        ({"no_repeat_ngram_size": 2}, None, "NoRepeatNGram"),
        ({"max_time": 1e3}, None, "stopping criterion"),
        ({"use_cache": False}, None, "no cache"),
        ({}, _with_hook, "hook"),
        ({}, lambda model: setattr(model.model.rotary_emb, "rope_type", "dynamic"), "tracing it"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_anything_else_steps_aside(device, options, change, reason):
    ours, stock = models(device.place)
    for model in (ours, stock) if change else ():
        change(model)
    options = prompts(device.place) | {"max_new_tokens": 3} | options
    assert torch.equal(ours.generate(**options), stock.generate(**options))
    (given,) = outcomes(ours, "generate")
    assert reason in given


def test_changes_to_the_model_are_followed(device, traces, monkeypatch):
    both = models(device.place)
    llama = transformers.models.llama.modeling_llama

    def check(change, length=8):
        for model in both:
            change(model)
        ours, stock = (model.generate(**prompts(device.place, None, length), max_new_tokens=3) for model in both)
        assert torch.equal(ours, stock)
        return len(traces)

    assert check(lambda model: None) == 1
    assert check(lambda model: model.model.norm.weight.data.neg_(), length=5) == 1
    assert check(lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data.flip(0))) == 2
    assert check(lambda model: setattr(model.model.layers[0].self_attn, "scaling", -3.0)) == 3
    assert check(lambda model: monkeypatch.setattr(llama, "rotate_half", lambda x: 9 * x)) == 4
    assert outcomes(both[0], "generate") == {None: 5}


class Shifted(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.shift = inner, torch.nn.Buffer(torch.randn(64, device=inner.up_proj.weight.device))

    def forward(self, x):
        return (2 * self.inner(x)).add_(self.shift)


class ScaledByEnvironment(torch.nn.Module):
    def forward(self, x):
        return x * float(getenv("SCALE_OF_THE_STATES"))


def test_code_that_reads_the_environment_runs_as_written(device, monkeypatch):
    stock = tiny("llama", device.place, tie_word_embeddings=False).eval()
    stock.model.norm = ScaledByEnvironment()
    ours, stock = pair(stock, skip=OTHER_KINDS)
    options = prompts(device.place) | {"max_new_tokens": 3}
    for scale in ("1", "-1"):
        monkeypatch.setenv("SCALE_OF_THE_STATES", scale)
        assert torch.equal(ours.generate(**options), stock.generate(**options))
    assert outcomes(ours, "generate") == {"it calls getenv": 2}


def test_a_write_in_place_keeps_its_dtype(device):
    model = tiny("llama", device.place, BF16, tie_word_embeddings=False).eval()
    model.model.layers[0].mlp = Shifted(model.model.layers[0].mlp)
    ours, stock = pair(model, skip=OTHER_KINDS)
    inputs = prompts(device.place)
    assert_greedy(stock, ours.generate(**inputs, max_new_tokens=3), inputs, 0.2)
    assert outcomes(ours, "generate") == {None: 1}


def test_adapters_are_part_of_the_step(device):
    ours, stock = pair(with_lora(tiny("llama", device.place, tie_word_embeddings=False)).eval(), skip=OTHER_KINDS)
    options = prompts(device.place) | {"max_new_tokens": 3}
    assert torch.equal(ours.generate(**options), stock.generate(**options))
    with ours.disable_adapter(), stock.disable_adapter():
        assert torch.equal(ours.generate(**options), stock.generate(**options))
    assert outcomes(ours, "generate") == {None: 2}


@pytest.mark.parametrize("is_padded", [False, True])
@torch.no_grad()
def test_a_loop_of_the_users_own(device, is_padded):
    """One token and a static cache, which the kernels use in place."""
    runs = []
    for model in (both := models(device.place, num_hidden_layers=2)):
        tokens, mask = prompts(device.place, length=10).values()
        cache, logits = transformers.StaticCache(model.config, 10), []
        for start, end in ((0, 8), (8, 9), (9, 10)):
            padding = {"attention_mask": mask[:, :end]} if is_padded else {}
            logits.append(model(tokens[:, start:end], past_key_values=cache, **padding).logits[:, -1])
        runs.append((logits, cache))
    assert outcomes(both[0], "generate") == {None: 2}
    torch.testing.assert_close(runs[0][0], runs[1][0], rtol=1e-4, atol=1e-4)
    assert_same_caches(runs[0][1], runs[1][1])


def test_copies_and_undoing(device):
    model = tiny("llama", device.place).eval()
    kind, options = type(model), prompts(device.place) | {"max_new_tokens": 2}
    report = ws.accelerate(model, skip=set(OTHER_KINDS) - {"loss"})
    wanted = model.generate(**options)
    for twin in (copy.deepcopy(model), pickle.load(io.BytesIO(pickle.dumps(model)))):
        assert torch.equal(twin.generate(**options), wanted)
        assert twin._generation.tally.counts == {None: 1}
    kept = weakref.ref(model._generation.engine)
    report.undo()
    assert type(model) is kind
    assert kept() is None


def test_a_dropped_model_is_freed_at_once(device):
    model = tiny("llama", device.place).eval()
    ws.accelerate(model, skip=OTHER_KINDS)
    model.generate(**prompts(device.place), max_new_tokens=2)
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.gpu
def test_a_kernel_that_fails_steps_aside(monkeypatch):
    ours, stock = models("cuda")
    monkeypatch.setattr("warpsmith.nn.decoding.fusing.attend", lambda *_: 1 / 0)
    options = prompts("cuda") | {"max_new_tokens": 3}
    assert torch.equal(ours.generate(**options), stock.generate(**options))
    assert "ZeroDivisionError" in next(iter(outcomes(ours, "generate")))


@pytest.mark.gpu
def test_a_graph_serves_every_prompt_and_is_freed(monkeypatch):
    captures, begin = [], torch.cuda.CUDAGraph.capture_begin
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda *a, **k: captures.append(1) or begin(*a, **k))
    stock = tiny("llama", "cuda", BF16, tie_word_embeddings=False).eval()
    ours = copy.deepcopy(stock)
    report = ws.accelerate(ours)
    for length, context in ((8, torch.inference_mode), (33, torch.no_grad), (700, torch.inference_mode)):
        inputs = prompts("cuda", length=length)
        with context():
            found = ours.generate(**inputs, max_new_tokens=40)
        assert_greedy(stock, found.clone(), inputs, 0.2)
    assert len(captures) == 1
    gc.collect()
    before = torch.cuda.memory_allocated()
    report.undo()
    assert before - torch.cuda.memory_allocated() >= 3 * 4096 * 128


@pytest.mark.gpu
def test_captures_reserve_no_more_and_more():
    ours, _ = models("cuda", dtype=BF16)
    texts = [torch.randint(1, VOCABULARY, (rows, 9), device="cuda") for rows in (1, 2)]
    runs = []
    for _ in range(6):
        runs.append(([ours.generate(text, max_new_tokens=5).tolist() for text in texts], torch.cuda.memory_reserved()))
    assert runs[2:] == [runs[1]] * 4


@pytest.mark.gpu
def test_no_dead_graph_is_collected_during_a_capture():
    count, graphs, thresholds = torch.zeros((), device="cuda"), decoder.Graphs(), gc.get_threshold()
    held = [[decoder.Graphs().capture(lambda: count.add_(5))]]
    held[0].append(held[0])
    dead = weakref.ref(held[0][0])

    def launch():
        held.clear()
        held.extend([] for _ in range(1000))
        assert dead() is not None
        count.add_(1)

    gc.set_threshold(1, 1, 1)
    try:
        graphs.capture(launch).replay()
    finally:
        gc.set_threshold(*thresholds)
    assert gc.isenabled()
    assert count.item() == 1


@pytest.mark.gpu
def test_threads_share_a_model():
    ours, _ = models("cuda", dtype=BF16)
    texts = [torch.randint(1, VOCABULARY, (2, 9), device="cuda") for _ in range(3)]
    wanted, found = [ours.generate(text, max_new_tokens=200).tolist() for text in texts], {}

    def run(index):
        found[index] = ours.generate(texts[index], max_new_tokens=200).tolist()

    threads = [threading.Thread(target=run, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [found[index] for index in range(3)] == wanted
