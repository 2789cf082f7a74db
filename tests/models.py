"""Tiny models, and how to hold an accelerated one against its original."""

import collections
import copy

import peft
import torch
import transformers

import warpsmith as ws

VOCABULARY = 67

_reports = {}  # of the model that was accelerated last

_DECODER = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
_DECODER |= {"num_hidden_layers": 1, "head_dim": 16, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
_WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "num_hidden_layers": 2}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
_LATENT |= {"num_key_value_heads": 4, "head_dim": 8}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}
_ROUTED |= {"first_k_dense_replace": 0}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}

CONFIGS = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "qwen2": _DECODER | _WINDOWS,
    "qwen3": _DECODER,
    "qwen3_moe": _DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mistral": _DECODER | {"sliding_window": 5},
    "mixtral": _DECODER | {"num_local_experts": 4, "output_router_logits": True},
    "gemma": _DECODER,
    "gemma2": _DECODER | {"sliding_window": 5, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _DECODER | {"sliding_window": 5},
    "granite": _DECODER | {"logits_scaling": 4.0, "residual_multiplier": 0.5},
    "phi": _DECODER,
    "phi3": _DECODER,
    "gpt_oss": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "deepseek_v3": _DECODER | _LATENT | _ROUTED,
    "modernbert": _DECODER | {"local_attention": 6, "num_hidden_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
    "gpt2": {"n_embd": 64, "n_head": 4, "n_layer": 1, "bos_token_id": None, "eos_token_id": None} | _NO_DROPOUT,
    "bert": {name: _DECODER[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads")}
    | {"num_hidden_layers": 1, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}


def tiny(family, place="cpu", dtype=torch.float32, **changes):
    """Its weights are large and its norms are not ones, so that a wrong mask or a lost weight shows."""
    config = transformers.AutoConfig.for_model(family, **{"vocab_size": VOCABULARY, **CONFIGS[family], **changes})
    maker = transformers.AutoModelForMaskedLM if family.endswith("bert") else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = maker.from_config(config)
    for parameter in model.parameters():
        parameter.data += (0.1 if parameter.dim() > 1 else 0.3) * torch.randn_like(parameter)
    return model.to(place, dtype).train()


def with_lora(model, **options):
    torch.manual_seed(2)
    defaults = {"r": 8, "lora_alpha": 24, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | options))


def accelerated(model, **options):
    _reports.clear()
    _reports[id(model)] = ws.accelerate(model, **{"force": True, **options})
    return model


def pair(model, **options):
    return accelerated(copy.deepcopy(model), **options), model


def outcomes(model, kind):
    """How often modules of this kind ran our kernels, under None, and how often they stepped aside for each reason."""
    found = collections.Counter()
    for one in _reports[id(model)].calls:
        if one.kind == kind:
            found[one.reason] += one.times
    return found


def batch(place="cpu", padding="left", length=12):
    ids = torch.randint(1, VOCABULARY, (3, length), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    if padding:
        hidden = {"left": (slice(4), slice(7)), "right": (slice(-4, None), slice(-7, None)), "holes": ([2, 3], [1, 8])}
        mask[1, hidden[padding][0]] = mask[2, hidden[padding][1]] = 0
    labels = ids.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), -100)
    inputs = {"input_ids": ids, "labels": labels} | ({"attention_mask": mask} if padding else {})
    return {name: x.to(place) for name, x in inputs.items()}


def loss_and_gradients(model, inputs, run=None):
    (loss := (model if run is None else run)(**inputs).loss).backward()
    found = {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
    model.zero_grad()
    return found


def assert_near(ours, theirs, tolerance=1e-4):
    """By each tensor's norm. A key's bias has a gradient of zero and rounding errors, hence the floor."""
    ours, theirs = ({"": x} if torch.is_tensor(x) else x for x in (ours, theirs))
    assert ours.keys() == theirs.keys()
    floor = 0.01 * max(x.float().norm() for x in theirs.values())
    for name, x in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (x.dtype, x.shape), name
        assert (ours[name].float() - x.float()).norm() <= tolerance * max(x.float().norm(), floor), name


def assert_same_step(ours, theirs, inputs, tolerance=1e-4):
    assert_near(loss_and_gradients(ours, inputs), loss_and_gradients(theirs, inputs), tolerance)


def replaced(report):
    return {entry.name: entry.kind for entry in report.replaced}


def reason(report, name):
    return next(entry.reason for entry in report.left_alone if entry.name == name)
