"""Holds a training step of many accelerated models against the stock ones, and writes results/coverage.json.

python scripts/record_coverage.py            every model; it needs timm and Diffusers, and no GPU
python scripts/record_coverage.py --check    the same, and fails if the record would change
python scripts/record_coverage.py NAME...    only these models or groups, with their reports; it writes nothing

The models are all the causal and the masked language models in Transformers, at a tiny size, and some of its multimodal
models, of timm's and of Diffusers'.
"""

import contextlib
import copy
import functools
import importlib.util
import json
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

import warpsmith as ws
from warpsmith.runtime.cache import write_atomically

PATH = Path(__file__).parent.parent / "results" / "coverage.json"

_TOLERANCE = 1e-3
_VOCABULARY = 128
_MOST_PARAMETERS = 20e6
_SIZES = {
    _VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim pooler_hidden_size"
    " lru_width mamba_d_ssm true_hidden_size intra_bottleneck_size embedding_dim attention_hidden_size out_hidden_size",
    96: "intermediate_size ffn_dim d_ff n_inner dff hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size d_inner"
    " intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"
    " moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank",
    16: "head_dim d_head d_kv kv_channels v_head_dim global_head_dim swa_head_dim index_head_dim linear_key_head_dim"
    " linear_value_head_dim hidden_size_per_layer_input mamba_d_head mamba_head_dim attention_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size mamba_chunk_size"
    " sliding_window local_attention mamba_n_heads mamba_num_heads",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads"
    " num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads index_n_heads"
    " swa_num_attention_heads zero_expert_num",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth num_experts_per_tok moe_topk"
    " moe_k top_k_experts num_key_value_heads num_kv_heads linear_num_key_heads swa_num_key_value_heads",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}


_NEEDED = ("num_key_value_heads", "n_routed_experts", "num_experts_per_tok", "head_dim", "vocab_size")

# What else a family needs in order to build, or to have a layer of each kind.
_SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 16},
    "mamba2": {"num_heads": 8},
    "kimi_linear": {"num_experts_per_token": 2},
    "xmod": {"default_language": "en_XX"},
    "esm": {"pad_token_id": 0},
    "esmc": {"num_key_value_heads": 4},
    "luke": {"entity_vocab_size": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(fields):
    """The fields of a config that change."""
    changes = {}
    layers = next((fields[name] for name in ("num_hidden_layers", "num_layers") if name in fields), None)
    for name, x in fields.items():
        if name == "per_layer_config" and x:
            *_, last = x.values()
            changes[name] = {1: last | _shrunk(last)}
        elif isinstance(x, dict) and name.endswith("config"):
            changes[name] = x | _shrunk(x)
        elif name in _SIZE_OF and (type(x) is int or (x is None and name in _NEEDED)):
            changes[name] = _SIZE_OF[name]
        elif re.search("drop|jitter", name) and type(x) is float:
            changes[name] = 0.0
        elif re.search("token_(id|index)$|^pad_index$", name) and type(x) is int and x >= _VOCABULARY:
            changes[name] = 0 if "pad" in name else _VOCABULARY - 1
        elif isinstance(x, list) and len(x) == layers:
            distinct = [one for i, one in enumerate(x) if one not in x[:i]]
            changes[name] = [_SIZE_OF[name]] * 2 if name in _SIZE_OF else [distinct[0], distinct[-1]]
    if fields.get("kv_lora_rank"):
        changes |= {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 16}
    return {name: x for name, x in changes.items() if name in fields}


def _config(family):
    kind = transformers.CONFIG_MAPPING[family]
    fields = kind().to_dict()
    return kind(**_shrunk(fields) | {"use_cache": False} | _SETTINGS.get(family, {}))


def _from_transformers(auto, family):
    with torch.device("meta"):
        count = sum(x.numel() for x in auto.from_config(_config(family)).parameters())
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it has {count} parameters")
    ids = torch.randint(3, _VOCABULARY - 1, (2, 12))
    mask = torch.ones_like(ids)
    mask[1, -3:] = 0
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return auto.from_config(_config(family)), inputs


@functools.cache
def _timm():
    """Its models need nothing of torchvision's, which has no build for PyTorch on the CPU."""
    if importlib.util.find_spec("torchvision"):
        return importlib.import_module("timm")
    parts = ("", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional")
    blanks = {f"torchvision{part}": mock.MagicMock() for part in parts}
    blanks["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (), {})
    sys.modules.update(blanks)
    try:
        return importlib.import_module("timm")
    finally:
        for name in blanks:
            del sys.modules[name]


def _from_timm(name, **options):
    return _timm().create_model(name, num_classes=5, **options), {"x": torch.randn(2, 3, 32, 32)}


def _from_diffusers(name, options, shapes):
    import diffusers

    inputs = {key: torch.randn(shape) for key, shape in shapes.items()} | {"timestep": torch.tensor([3, 7])}
    if name.startswith("DiT"):
        inputs["class_labels"] = torch.tensor([1, 2])
    return getattr(diffusers, name)(**options), inputs


_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 2, "num_heads": 4}
_TIMM = {
    "vit_base_patch16_224": _VIT,
    "vit_giant_patch14_dinov2": _VIT | {"mlp_ratio": 4},
    "vit_base_patch16_siglip_224": _VIT,
    "aimv2_large_patch14_224": _VIT,
    "eva02_base_patch14_224": _VIT,
    "beit_base_patch16_224": _VIT,
    "convnext_atto": {"depths": (1, 1, 1, 1), "dims": (16, 16, 32, 32)},
}
_HEADS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}
_TEXT = {"encoder_hidden_states": (2, 6, 32), "pooled_projections": (2, 16)}
_JOINT = _HEADS | {"joint_attention_dim": 32, "pooled_projection_dim": 16}
_UNET = {"block_out_channels": (32, 32), "layers_per_block": 1, "cross_attention_dim": 32, "attention_head_dim": 2}
_UNET |= {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "up_block_types": ("UpBlock2D",) * 2}
_DIFFUSERS = {
    "UNet2DConditionModel": (_UNET, {"sample": (2, 4, 8, 8), "encoder_hidden_states": (2, 6, 32)}),
    "DiTTransformer2DModel": (_HEADS | {"sample_size": 8}, {"hidden_states": (2, 4, 8, 8)}),
    "SD3Transformer2DModel": (
        _JOINT | {"sample_size": 8, "caption_projection_dim": 32, "out_channels": 4, "qk_norm": "rms_norm"},
        _TEXT | {"hidden_states": (2, 4, 8, 8)},
    ),
    "FluxTransformer2DModel": (
        _JOINT | {"num_single_layers": 1, "axes_dims_rope": (4, 4, 8)},
        _TEXT | {"hidden_states": (2, 9, 4), "img_ids": (9, 3), "txt_ids": (6, 3)},
    ),
}


def _family_of(auto, names):
    return {name: functools.partial(_from_transformers, auto, name) for name in sorted(names)}


_MULTIMODAL = ("gemma3", "llava", "mistral3", "paligemma", "internvl", "idefics3", "qwen3_vl", "qwen2_5_vl")
_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
GROUPS = {
    "causal": _family_of(transformers.AutoModelForCausalLM, _CAUSAL),
    "multimodal": _family_of(transformers.AutoModelForImageTextToText, _MULTIMODAL),
    "masked": _family_of(transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "timm": {name: functools.partial(_from_timm, name, **options) for name, options in _TIMM.items()},
    "diffusers": {name: functools.partial(_from_diffusers, name, *rest) for name, rest in _DIFFUSERS.items()},
}


def _step(model, inputs):
    torch.manual_seed(1)
    output = model(**inputs)
    result = output if torch.is_tensor(output) else output.get("logits", output[0])
    loss = getattr(output, "loss", None)
    loss = result.square().mean() if loss is None else loss
    loss.backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"loss": loss.detach(), "result": result.detach().clone()}, gradients


def _differences(ours, theirs):
    """By each tensor's norm. A key's bias has a gradient of zero and rounding errors, hence the floor."""
    floor = 0.01 * max(x.norm() for x in theirs.values())

    def is_near(x, wanted):
        is_alike = (x.dtype, x.shape) == (wanted.dtype, wanted.shape)
        return is_alike and (x - wanted).norm() <= _TOLERANCE * max(wanted.norm(), floor)

    return [*ours.keys() ^ theirs.keys(), *(x for x in ours.keys() & theirs.keys() if not is_near(ours[x], theirs[x]))]


def _stock(group, name):
    """A fresh model, its inputs, and what its step gives."""
    torch.manual_seed(0)
    model, inputs = GROUPS[group][name]()
    for x in model.parameters():  # so that a lost weight or a wrong mask shows
        x.data += (0.05 if x.dim() > 1 else 0.2) * torch.randn_like(x) if x.is_floating_point() else 0
    place = "cuda" if torch.cuda.is_available() else "cpu"
    model, inputs = model.to(place).train(), {key: x.to(place) for key, x in inputs.items()}
    expected = _step(copy.deepcopy(model), inputs)
    if not all(x.isfinite().all() for one in expected for x in one.values()):
        raise ValueError("it gives NaN")
    return model, inputs, expected


def compare(group, name):
    """The model's entry in the record; and its report, or why the stock model fails. Raises if the two differ."""
    entry = {"group": group, "model": name, "ran": None}
    with warnings.catch_warnings(), torch.backends.cudnn.flags(allow_tf32=False):
        warnings.simplefilter("ignore")
        try:
            model, inputs, expected = _stock(group, name)
        except Exception as error:  # each family has its own ideas of a valid config
            return entry, f"The stock model fails at this size: {error!r}"
        report = ws.accelerate(model, force=True)
        for ours, theirs in zip(_step(model, inputs), expected, strict=True):
            if differences := _differences(ours, theirs):
                raise AssertionError(f"{name} differs from the stock model in {sorted(differences)}")
    return entry | {
        "ran": sorted({one.kind for one in report.calls if one.reason is None} - {"linear", "conv"})
    }, report


def main(arguments: list[str]) -> int:
    transformers.logging.set_verbosity_error()
    with contextlib.suppress(ModuleNotFoundError):
        _timm()  # before Transformers tries to import it
    models = [(group, name) for group, names in GROUPS.items() for name in names]
    if arguments not in ([], ["--check"]):
        if unknown := set(arguments).difference(*models):
            print(f"There is no model or group {min(unknown)!r}.\n\n{__doc__}", file=sys.stderr)
            return 2
        for model in models:
            if set(model) & set(arguments):
                print(*model, f"\n{compare(*model)[1]}\n", flush=True)
        return 0
    if missing := [name for name in ("timm", "diffusers") if importlib.util.find_spec(name) is None]:
        print(f"This needs {missing[0]}: pip install --no-deps -r .ci/coverage.txt", file=sys.stderr)
        return 2
    found = [compare(*model)[0] for model in models]
    if not arguments:
        write_atomically(PATH, ("[\n" + ",\n".join(map(json.dumps, found)) + "\n]\n").encode())
    recorded = json.loads(PATH.read_text())
    for entry in found:
        if entry not in recorded:
            print("The record does not have", entry, file=sys.stderr)
    return int(found != recorded)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
