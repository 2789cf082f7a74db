"""Builds a case's model with random weights, and its batch. Nothing is downloaded."""

import itertools
import math
import random
from typing import Any

import torch
from torch import Tensor

from warpsmith.lab.timing.models import handwritten
from warpsmith.lab.timing.models.cases import ModelCase

IGNORED = -100

_LORA_RANK = 16
_PATCH = 16  # pixels
_MEL_BINS = 128
_DOCUMENTS = (100, 1200)  # the fewest and the most tokens


def make_model(case: ModelCase, place: torch.device) -> Any:
    """The same weights each time."""
    with torch.random.fork_rng([place] if place.type == "cuda" else []), place:
        torch.manual_seed(0)
        try:
            model = _build(case)
        except ImportError as error:
            raise ValueError(f"{case} needs more packages: pip install transformers peft timm ({error})") from None
    return model.train(case.trains)


def _build(case: ModelCase) -> Any:
    if case.model == "gpt2":
        return handwritten.Gpt2(case).bfloat16()
    if case.model == "dit":
        return handwritten.DiffusionTransformer(case).bfloat16()
    if case.model == "vit":
        return _vit(case)
    if case.model == "whisper":
        return _whisper_encoder(case)
    model = _language_model(case)
    return _with_adapters(model) if case.job == "lora" else model


def _vit(case: ModelCase) -> Any:
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(
        img_size=_PATCH * math.isqrt(case.length),
        patch_size=_PATCH,
        num_classes=case.vocabulary,
        embed_dim=case.hidden,
        depth=case.layers,
        num_heads=case.heads,
        mlp_ratio=case.inner / case.hidden,
    )


def _whisper_encoder(case: ModelCase) -> Any:
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    config = WhisperConfig(
        num_mel_bins=_MEL_BINS,
        d_model=case.hidden,
        encoder_layers=case.layers,
        encoder_attention_heads=case.heads,
        encoder_ffn_dim=case.inner,
        max_source_positions=case.length,
    )
    return WhisperEncoder(config).bfloat16()


def _language_model(case: ModelCase) -> Any:
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

    sizes = {
        "num_hidden_layers": case.layers,
        "hidden_size": case.hidden,
        "intermediate_size": case.inner,
        "num_attention_heads": case.heads,
        "num_key_value_heads": case.kv_heads,
        "vocab_size": case.vocabulary,
    }
    config = AutoConfig.for_model(**sizes | _settings(case))
    kind = AutoModel if case.job == "infer" else AutoModelForCausalLM
    return kind.from_config(config, dtype=torch.bfloat16)


def model_type(case: ModelCase) -> str:
    """A language model's name in Transformers."""
    return _settings(case)["model_type"]


def _settings(case: ModelCase) -> dict[str, Any]:
    """What sets the published model apart from its config class's defaults, besides the case's sizes."""
    if case.model == "llama":  # Transformers looks for packed documents only when it has no cache
        return {"model_type": "llama", "tie_word_embeddings": True, "use_cache": case.job != "packed"}
    settings: dict[str, dict[str, Any]] = {
        "llama_untied": {"model_type": "llama"},
        "gemma3": {"model_type": "gemma3_text", "sliding_window": 512, "layer_types": _layer_types(case, 6)},
        "qwen3": {"model_type": "qwen3", "head_dim": 128, "tie_word_embeddings": True},
        "gpt_oss": {"model_type": "gpt_oss", "num_local_experts": 8},
        "deepseek_v3": {
            "model_type": "deepseek_v3",
            "num_key_value_heads": case.heads,
            "first_k_dense_replace": case.layers // 2,
            "n_routed_experts": 32,
            "moe_intermediate_size": case.inner // 9 // 8 * 8,
            "q_lora_rank": min(1536, case.hidden),
            "kv_lora_rank": min(512, case.hidden),
        },
        "modernbert": {"model_type": "modernbert"} | dict.fromkeys(_SPECIAL_TOKENS, 0),
    }
    return settings[case.model] | {"use_cache": False}


_SPECIAL_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")


def _layer_types(case: ModelCase, period: int) -> list[str]:
    """One layer in `period` sees every key; or the last, in a model that has fewer."""
    period = min(period, case.layers)
    return ["sliding_attention" if (layer + 1) % period else "full_attention" for layer in range(case.layers)]


def _with_adapters(model: Any) -> Any:
    """B is not zero, so that A has a gradient to check."""
    from peft import LoraConfig, get_peft_model

    projections = ["q_proj", "k_proj", "v_proj", "o_proj"]
    adapters = LoraConfig(r=_LORA_RANK, target_modules=projections, init_lora_weights=False)
    return get_peft_model(model, adapters, autocast_adapter_dtype=False)


def make_batch(case: ModelCase, place: torch.device) -> dict[str, Tensor]:
    """The same values each time."""
    return {name: x.to(place) for name, x in _batch(case, torch.Generator().manual_seed(0)).items()}


def _batch(case: ModelCase, generator: torch.Generator) -> dict[str, Tensor]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(case.batch, *shape, generator=generator)

    def integers(*shape: int) -> Tensor:
        return torch.randint(case.vocabulary, (case.batch, *shape), generator=generator)

    if case.model == "vit":
        side = _PATCH * math.isqrt(case.length)
        return {"images": normal(3, side, side), "labels": integers()}
    if case.model == "whisper":
        return {"input_features": normal(_MEL_BINS, 2 * case.length).bfloat16()}
    if case.model == "dit":
        latents = normal(case.length, handwritten.LATENT_CHANNELS)
        return {"latents": latents.bfloat16(), "condition": normal(case.hidden).bfloat16()}
    if case.job == "decode":
        return {"input_ids": integers(case.length + 1)}
    ids = integers(case.length)
    if case.generates:  # the padding is on the left, and up to half of a prompt
        is_real = torch.arange(case.length) >= torch.arange(case.batch)[:, None] * (case.length // (2 * case.batch))
        return {"input_ids": ids, "attention_mask": is_real.long()}
    if case.job == "train":
        return {"input_ids": ids, "labels": ids}
    return _packed(ids) if case.job == "packed" else _padded(ids, case.trains)


def _padded(ids: Tensor, has_labels: bool) -> dict[str, Tensor]:
    """The lengths rise in even steps, and the padding is on the right."""
    batch, length = ids.shape
    lengths = torch.arange(1, batch + 1) * (length // batch)
    is_real = torch.arange(length) < lengths[:, None]
    labels = {"labels": ids.masked_fill(~is_real, IGNORED)} if has_labels else {}
    return {"input_ids": ids, "attention_mask": is_real.long()} | labels


def _packed(ids: Tensor) -> dict[str, Tensor]:
    """The positions start again at each document. A row too short for the longest has documents cut to scale."""
    length = ids.shape[1]
    fewest, most = _DOCUMENTS if length > _DOCUMENTS[1] else (1, length // 3)
    draws = random.Random(0)
    rows = []
    for _ in ids:
        documents = (range(draws.randint(fewest, most)) for _ in itertools.count())
        rows.append(list(itertools.islice(itertools.chain.from_iterable(documents), length)))
    positions = torch.tensor(rows)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, IGNORED)}
