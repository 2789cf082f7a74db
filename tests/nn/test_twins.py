"""Each scenario runs on a stock model and on an accelerated one, and the two must give the same.

A scenario takes `prepare`, which either accelerates a model or does nothing, and returns tensors by name.
"""

import contextlib
import functools
import json
import os
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from models import VOCABULARY, accelerated, assert_near, batch, loss_and_gradients, outcomes, tiny, with_lora
from support import BF16, FP16, run_python
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import warpsmith as ws

GREEDY = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}


def assert_twins(scenario, tolerance=1e-4, **options):
    """Returns the model that was accelerated last."""
    models, results = [], []

    def accelerate(model):
        models.append(accelerated(model, **options))
        return model

    for prepare in (lambda model: model, accelerate):
        torch.manual_seed(0)
        results.append(scenario(prepare))
    theirs, ours = results
    assert_near(ours, theirs, tolerance)
    return models[-1]


def step(model, inputs=None):
    inputs = inputs or batch(padding=None)
    return loss_and_gradients(model, inputs) | {"logits": model(**inputs).logits.detach()}


def weights(model):
    return {name: x.detach().clone() for name, x in model.named_parameters()}


def prompt(padding=None, rows=3):
    return {name: x[:rows] for name, x in batch(padding=padding).items() if name != "labels"}


# What an owner may do to a model afterwards.


def first_layer(model):
    return model.model.layers[0]


def home(model):
    return sys.modules[type(model).__module__]


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def double(owner, name, patch):
    patch.setattr(owner, name, doubled(getattr(owner, name)))


def unmasked(module, q, k, v, mask, **_):
    return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2), None


def stock_class(module):
    return getattr(sys.modules[type(module).__module__], type(module).__name__)


CHANGES = {
    "bidirectional": lambda model, _: setattr(first_layer(model).self_attn, "is_causal", False),
    "bidirectional by its config": lambda model, _: setattr(model.config, "is_causal", False),
    "scaling": lambda model, _: setattr(first_layer(model).self_attn, "scaling", 1.5),
    "eager attention": lambda model, _: model.set_attn_implementation("eager"),
    "registered attention": lambda _, patch: patch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", unmasked),
    "sdpa": lambda _, patch: double(functional, "scaled_dot_product_attention", patch),
    "rotate_half": lambda model, patch: double(home(model), "rotate_half", patch),
    "rotation": lambda model, patch: patch.setattr(home(model), "apply_rotary_pos_emb", lambda q, k, *_: (q, k)),
    "gate": lambda model, _: setattr(first_layer(model).mlp, "act_fn", nn.ReLU()),
    "gate's class": lambda _, patch: double(transformers.activations.SiLUActivation, "forward", patch),
    "norm": lambda model, _: setattr(first_layer(model), "post_attention_layernorm", nn.LayerNorm(64)),
    "norm's class": lambda model, patch: double(stock_class(model.model.norm), "forward", patch),
    "mlp's class": lambda model, patch: double(stock_class(first_layer(model).mlp), "forward", patch),
    "layer's class": lambda model, patch: double(stock_class(first_layer(model)), "forward", patch),
    "Linear's class": lambda _, patch: double(nn.Linear, "forward", patch),
    "linear": lambda _, patch: double(functional, "linear", patch),
    "silu": lambda _, patch: double(functional, "silu", patch),
    "head's forward": lambda model, patch: double(model.lm_head, "forward", patch),
    "head with a bias": lambda model, _: setattr(model, "lm_head", nn.Linear(64, VOCABULARY)),
    "weight norm": lambda model, _: nn.utils.parametrizations.weight_norm(first_layer(model).mlp.down_proj),
    "vocabulary": lambda model, _: model.resize_token_embeddings(80, mean_resizing=False),
    "cross_entropy": lambda _, patch: double(functional, "cross_entropy", patch),
    "loss": lambda _, patch: patch.setitem(transformers.loss.loss_utils.LOSS_MAPPING, "ForCausalLM", _sum_of_logits),
    "float64": lambda model, _: model.double(),
    "learnt rotation": lambda model, _: model.model.rotary_emb.inv_freq.requires_grad_(),
}


def _sum_of_logits(logits, **_):
    return logits.sum()


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_afterwards(change):
    def scenario(prepare):
        model = prepare(tiny("llama"))
        with pytest.MonkeyPatch.context() as patch:
            change(model, patch)
            return step(model)

    assert_twins(scenario)


@pytest.mark.parametrize(
    ("family", "name", "attribute", "value"),
    [
        ("mixtral", "model.layers.0.mlp.experts", "act_fn", nn.ReLU()),
        ("mixtral", "model.layers.0.mlp.experts", "_apply_gate", lambda x: x.chunk(2, -1)[0]),
        ("bert", "bert.encoder.layer.0.intermediate.intermediate_act_fn", "act", torch.tanh),
        ("gemma", "model.layers.0.mlp.act_fn", "act", torch.tanh),
        ("bert", "bert.encoder.layer.0.attention.self", "is_causal", True),
        ("gpt2", "transformer.h.0.attn", "is_causal", False),
    ],
)
def test_a_change_afterwards_in_another_family(family, name, attribute, value):
    def scenario(prepare):
        model = prepare(tiny(family))
        setattr(model.get_submodule(name), attribute, value)
        return step(model)

    assert_twins(scenario)


# Transformers


@pytest.mark.parametrize("timed", [False, True])
def test_documents_packed_for_flash_attention(timed, monkeypatch, h100):
    def flash(module, q, k, v, mask, cu_seq_lens_q, **_):
        documents = torch.bucketize(torch.arange(q.shape[2]), cu_seq_lens_q, right=True)
        seen = (documents[:, None] == documents).tril()
        return functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True).transpose(1, 2), None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flash_attention_2", flash)
    ends = torch.tensor([0, 5, 12])
    inputs = {name: x[:1] for name, x in batch(padding=None).items()} | {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends}
    inputs |= {"position_ids": torch.cat((torch.arange(5), torch.arange(7)))[None], "use_cache": True}

    def scenario(prepare):
        model = tiny("llama")
        model.config._attn_implementation = "flash_attention_2"
        return step(prepare(model), inputs)

    timing = {"example_inputs": inputs, "force": False, "skip": ["linear", "norm", "activation", "mlp", "loss"]}
    assert None not in outcomes(assert_twins(scenario, **timing if timed else {}), "attention")


def test_an_encoder_decoder_is_resized_saved_and_loaded(tmp_path):
    def scenario(prepare):
        config = tiny("bert", is_decoder=True, add_cross_attention=True, vocab_size=96).config
        parts = {"encoder": tiny("bert").bert, "decoder": transformers.BertLMHeadModel(config)}
        model = prepare(transformers.EncoderDecoderModel(**parts))
        model.decoder.resize_token_embeddings(101, mean_resizing=False)
        model.save_pretrained(tmp_path)
        loaded = transformers.EncoderDecoderModel.from_pretrained(tmp_path)
        assert loaded.config.decoder.vocab_size == 101
        inputs = prompt("right") | {"decoder_input_ids": prompt()["input_ids"][:, :5]}
        return {"kept": model(**inputs).logits, "loaded": loaded(**inputs).logits}

    assert outcomes(assert_twins(scenario), "attention") == {None: 3}


@pytest.mark.parametrize("labels", [torch.ones(2, 140).long(), torch.ones(2, 160).long(), torch.ones(2, 150).int()])
def test_labels_that_do_not_fit_raise_the_same_error(labels):
    errors = []
    for model in (tiny("llama"), accelerated(tiny("llama"))):
        with pytest.raises((ValueError, RuntimeError)) as error:
            model(torch.ones(2, 150).long(), torch.ones(2, 150), labels=labels)
        errors.append(repr(error.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
@pytest.mark.parametrize("return_dict", [True, False])
def test_the_outputs_of_a_training_step(family, return_dict):
    def scenario(prepare):
        output = prepare(tiny(family))(**batch(), return_dict=return_dict, output_hidden_states=True)
        return {str(i): x for i, x in enumerate(output[:]) if torch.is_tensor(x)} | {"count": torch.ones(len(output))}

    assert outcomes(assert_twins(scenario), "loss") == {None: 1}


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 2}], ids=str)
def test_other_ways_to_generate(options):
    assert_twins(lambda prepare: prepare(tiny("llama")).eval().generate(**prompt(rows=1), **GREEDY, **options), 0)


def test_assisted_generation_past_a_sliding_window():
    def scenario(prepare):
        assistant, model = (prepare(tiny("mistral", num_hidden_layers=layers)).eval() for layers in (1, 2))
        return model.generate(**prompt(rows=1), **GREEDY, assistant_model=assistant)

    assert outcomes(assert_twins(scenario, 0), "attention").keys() == {None}


def test_generate_batch():
    def scenario(prepare):
        model = prepare(tiny("llama")).eval()
        settings = transformers.GenerationConfig(**GREEDY, eos_token_id=-1)
        batching = transformers.ContinuousBatchingConfig(num_blocks=8, block_size=16, max_batch_tokens=32)
        prompts = [[1, 2, 3, 4, 5], [7, 8, 9]]
        found = model.generate_batch(prompts, settings, continuous_batching_config=batching, progress_bar=False)
        tokens = torch.tensor([one.generated_tokens for one in found.values()])
        assert tokens.shape == (2, 6)
        return {"tokens": tokens, "afterwards": model(**prompt()).logits}

    assert_twins(scenario)


def hooked(name):
    return lambda model: first_layer(model).get_submodule(name).register_forward_hook(lambda *_: None)


COMINGS = {name: hooked(name) for name in ("mlp.down_proj", "mlp.act_fn", "post_attention_layernorm")}
COMINGS["dispatch mode"] = lambda model: FlopCounterMode(display=False)
COMINGS["function mode"] = lambda model: torch.overrides.BaseTorchFunctionMode()


@pytest.mark.parametrize("phase", ["forward", "backward", "one of two forward passes"])
@pytest.mark.parametrize("coming", COMINGS.values(), ids=COMINGS)
def test_checkpointing_while_a_hook_or_a_mode_comes_and_goes(place, coming, phase):
    def scenario(prepare):
        model = prepare(tiny("llama", place))
        model.gradient_checkpointing_enable({"use_reentrant": False})
        with contextlib.nullcontext() if phase == "backward" else coming(model):
            loss = model(**batch(place, "right")).loss
        if phase.startswith("one"):
            loss = loss + model(**batch(place, None)).loss
        with coming(model) if phase == "backward" else contextlib.nullcontext():
            loss.backward()
        return {name: x.grad for name, x in model.named_parameters()}

    assert_twins(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_checkpointing_with_our_kernels_under_a_mode_in_one_pass_only(phase):
    def mode_in(current):
        return FlopCounterMode(display=False) if current == phase else contextlib.nullcontext()

    def scenario(prepare):
        model = prepare(tiny("llama"))
        model.gradient_checkpointing_enable({"use_reentrant": False})
        with ws.emulate():
            with mode_in("forward"):
                loss = model(**batch(padding=None, length=4)).loss
            with mode_in("backward"):
                loss.backward()
        return {name: x.grad for name, x in model.named_parameters()}

    assert_twins(scenario)


def training(folder, **options):
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    steps = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    return {"output_dir": folder, "optim": "sgd", "learning_rate": 0.1} | quiet | steps | options


def trained(trainer):
    before = weights(trainer.model)
    loss = torch.tensor(trainer.train().training_loss)
    changes = {name: x - before[name] for name, x in weights(trainer.model).items()}
    assert any(x.any() for x in changes.values())
    return changes | {"loss": loss}


@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-3), ({"bf16": True}, 0.1)], ids=str)
def test_trainer_with_a_loss_that_reads_the_logits(tmp_path, options, tolerance):
    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, output = super().compute_loss(model, inputs, True, num_items_in_batch)
            loss = loss + 0.01 * output.logits.logsumexp(-1).square().mean()
            return (loss, output) if return_outputs else loss

    def scenario(prepare):
        rows = [{name: x[i % 3] for name, x in batch(padding="right").items()} for i in range(8)]
        arguments = transformers.TrainingArguments(**training(tmp_path, gradient_checkpointing=True, **options))
        trainer = Trainer(prepare(tiny("llama")), arguments, train_dataset=rows)
        return trained(trainer) | {"predictions": torch.tensor(trainer.predict(rows).predictions)}

    assert outcomes(assert_twins(scenario, tolerance), "loss").keys() == {None}


# PEFT


@pytest.mark.parametrize("size", [1e-5, 2048])
def test_float32_adapters_on_a_float16_layer(size):
    def scenario(prepare):
        model = prepare(with_lora(nn.Sequential(nn.Linear(64, 64)).half(), target_modules=["0"]))
        layer = model.base_model.model[0]
        layer.lora_B.default.weight.data *= 1e-3
        y = model(torch.ones(64, 64, dtype=FP16))
        y.backward(torch.full_like(y, size))
        return layer.lora_A.default.weight.grad / size, layer.lora_B.default.weight.grad / size

    for part in range(2):
        assert_twins(lambda prepare, part=part: scenario(prepare)[part])


@pytest.mark.parametrize("autocast", [False, True])
def test_adapters_are_trained_switched_and_merged(autocast):
    def scenario(prepare):
        model = prepare(with_lora(tiny("llama")))
        model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False))
        with torch.autocast("cpu", BF16, autocast):
            found = step(model)
        found["mixed"] = model.eval()(**prompt(), adapter_names=["default", "other", "__base__"]).logits
        model.set_adapter("other")
        found["other"] = model.train()(**batch()).loss
        model.set_adapter("default")
        return found | {"merged": model.merge_and_unload()(**batch()).logits}

    assert outcomes(assert_twins(scenario, 0.08 if autocast else 1e-4), "lora")[None]


@pytest.mark.parametrize(
    ("config", "cache", "padding"),
    [
        (peft.PrefixTuningConfig, "dynamic", "left"),
        (peft.PrefixTuningConfig, "static", None),  # PEFT itself raises if that has padding
        (peft.PromptTuningConfig, "dynamic", "left"),
    ],
)
def test_learnt_prompts(config, cache, padding):
    if cache == "static" and not hasattr(transformers.StaticCache, "max_cache_len"):
        pytest.skip("PEFT cannot use this release's static cache, with or without us")

    def scenario(prepare):
        model = prepare(peft.get_peft_model(tiny("llama"), config(task_type="CAUSAL_LM", num_virtual_tokens=3)))
        found = step(model, batch(padding="right"))
        return found | {"tokens": model.eval().generate(**prompt(padding), **GREEDY, cache_implementation=cache)}

    assert_twins(scenario)


@pytest.mark.slow
@pytest.mark.heavy
def test_adapters_are_hotswapped_under_compile(tmp_path):
    from peft.utils.hotswap import hotswap_adapter, prepare_model_for_compiled_hotswap

    def base():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(16, 16), nn.GELU())

    with_lora(base(), target_modules=["0"], r=4, lora_alpha=40).save_pretrained(tmp_path)

    @torch.no_grad()
    def scenario(prepare):
        model, x = prepare(with_lora(base(), target_modules=["0"])).eval(), torch.randn(3, 16)
        prepare_model_for_compiled_hotswap(model, target_rank=8)
        run = torch.compile(model, fullgraph=True, backend="aot_eager")
        before = run(x)
        hotswap_adapter(run, tmp_path, "default", torch_device="cpu")
        with torch.compiler.set_stance("fail_on_recompile"):
            return {"before": before, "after": run(x)}

    assert_twins(scenario)


# TRL and torchao


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["SFT", "SFT packed", "SFT with adapters", "DPO", "GRPO"])
def test_trl(tmp_path, method):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    texts = ["".join(f" w{3 + (7 * i + 5 * j) % 60}" for j in range(3 + i % 4)) for i in range(8)]

    def scenario(prepare):
        model, columns, settings, extras = prepare(tiny("llama")), {"text": texts}, {}, {}
        if method == "SFT with adapters":
            extras = {"peft_config": peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)}
        elif method == "SFT packed":
            settings = {"packing": True, "max_length": 12}
        elif method == "DPO":
            columns = {"prompt": texts, "chosen": texts[::-1], "rejected": texts[1:] + texts[:1]}
            extras = {"ref_model": tiny("llama")}
        elif method == "GRPO":
            columns, settings = {"prompt": texts}, {"num_generations": 2, "max_completion_length": 4}
            extras = {"reward_funcs": lambda completion_ids, **_: [sum(one) / 100 for one in completion_ids]}
        name = method.split()[0]
        arguments = getattr(trl, f"{name}Config")(**training(tmp_path, **settings))
        extras |= {"train_dataset": datasets.Dataset.from_dict(columns), "processing_class": tokenizer()}
        return trained(getattr(trl, f"{name}Trainer")(model=model, args=arguments, **extras))

    assert outcomes(assert_twins(scenario, 1e-3), "attention").keys() == {None}


@pytest.mark.parametrize("is_first", [False, True])
def test_layers_that_torchao_has_quantized(is_first):
    quantization = pytest.importorskip("torchao.quantization")

    def scenario(prepare):
        model = tiny("llama", tie_word_embeddings=False)
        if not is_first:
            prepare(model)
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        assert type(model.lm_head.weight) is not nn.Parameter
        with torch.no_grad():
            output = (prepare(model) if is_first else model)(**batch())
        return {"loss": output.loss, "logits": output.logits}

    assert_twins(scenario)


# PyTorch


def test_per_sample_gradients():
    def scenario(prepare):
        model = prepare(tiny("llama"))
        return torch.func.grad(lambda one: torch.func.functional_call(model, one, (), batch()).loss)(weights(model))

    assert_twins(scenario)


@pytest.fixture(scope="module")
def parallel_results():
    folders = [str(folder) for folder in Path(__file__).parents[:2]]
    code = f"import sys; sys.path += {folders}; import parallel_twins; parallel_twins.main()"
    return json.loads(run_python(code, os.environ | {"CUDA_VISIBLE_DEVICES": ""}).stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("name", ["ddp", "fsdp", "tensor_parallel", "sequence_parallel", "context_parallel"])
def test_two_ranks(parallel_results, name):
    assert parallel_results[name] is None, parallel_results[name]
