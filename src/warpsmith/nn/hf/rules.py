"""The rules for the modules of Transformers, each by its exact class."""

import inspect
import sys
from typing import Any

from warpsmith.nn.findings import Finding, Rule, Setting, home_of, if_measured
from warpsmith.nn.hf import modules
from warpsmith.nn.hf.loss import CausalLoss
from warpsmith.nn.patches import ClassPatch
from warpsmith.nn.torch_rules import FASTER, TIE, find_linear, simple

_OLDEST = (5, 17)
_DECODERS = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe"}
_DECODERS |= {"mistral": "Mistral", "mixtral": "Mixtral"}
_FUSED = "one kernel for several of PyTorch's"


def _find_attention(backbone: Any, setting: Setting) -> Finding:
    if fault := _release_fault():
        return Finding("attention", fault)
    from warpsmith.nn.hf import attention

    if (current := backbone.config._attn_implementation) in (attention.WHERE_FASTER, attention.ALWAYS):
        return Finding("attention", "it runs our kernels already")
    if backbone.config.output_attentions:
        return Finding("attention", "its config asks for the attention weights, which a fused kernel never holds")
    for part in backbone.modules():
        if hasattr(part, "is_causal") and not type(part).__module__.startswith("transformers."):
            return Finding(
                "attention", f"its {type(part).__name__} is not Transformers' own, and may need a dense mask"
            )
        if vars(part).get("config", backbone.config) is not backbone.config:
            return Finding("attention", f"its {type(part).__name__} has a config of its own")
    patch = attention.AttentionPatch(
        backbone, setting.model, attention.ALWAYS if setting.force else attention.WHERE_FASTER
    )
    if current != "sdpa":
        return Finding("attention", f"it was loaded with attn_implementation={current!r}", patch)
    reason = FASTER if setting.force else f"{FASTER}, which keeps calls in float32, with dropout or with a 4D mask"
    return if_measured(setting, Finding("attention", reason, patch, pays=True))


def _find_loss(model: Any, setting: Setting) -> Finding:
    if fault := _release_fault():
        return Finding("loss", fault)
    from transformers.loss import loss_utils

    is_stock = home_of(loss_utils.LOSS_MAPPING["ForCausalLM"]) == loss_utils.__name__
    if hasattr(model, "_loss_function") or model.loss_type not in (None, "ForCausalLM") or not is_stock:
        return Finding("loss", "it has a loss function of its own")
    reason = "it joins the output layer, so in 16 bits a training step with labels returns no logits"
    return Finding("loss", reason, ClassPatch(model, CausalLoss, fuses_float32=setting.force), pays=True)


def _release_fault() -> str | None:
    version = sys.modules["transformers"].__version__
    if _OLDEST <= tuple(map(int, version.split(".")[:2])) < (_OLDEST[0] + 1,):
        return None
    return f"this needs Transformers {_OLDEST[0]}.{_OLDEST[1]} or a later {_OLDEST[0]}.x, and {version} is installed"


def _find_rope(module: Any, setting: Setting) -> Finding:
    if "apply_rotary_pos_emb" not in inspect.unwrap(module.forward).__code__.co_names:
        return Finding("rope", "in this release of Transformers, it rotates in a way that we do not know")
    home = sys.modules[type(module).__module__]
    for name in ("apply_rotary_pos_emb", "rotate_half"):
        function = getattr(home, name, None)  # which the package `kernels`, if it is installed, makes a module of
        if home_of(function) != home.__name__ and not type(function).__module__.startswith("kernels."):
            return Finding("rope", f"something else has replaced its {name}")
    return Finding("rope", _FUSED, ClassPatch(module, modules.Rotating), pays=True)


def _find_mlp(module: Any, setting: Setting) -> Finding:
    if fault := _gate_fault(module):
        return Finding("mlp", fault)
    return Finding("mlp", "the activation and the gate are one kernel", ClassPatch(module, modules.GatedMlp), pays=True)


def _find_experts(module: Any, setting: Setting) -> Finding:
    if fault := _gate_fault(module):
        return Finding("experts", fault)
    finding = Finding("experts", "faster than PyTorch's grouped GEMM", ClassPatch(module, modules.Experts), pays=True)
    return if_measured(setting, finding)


def _gate_fault(module: Any) -> str | None:
    kind = type(module.act_fn)
    libraries = ("torch.nn.", "transformers.activations", "warpsmith.nn.")
    is_silu = kind.__name__ in ("SiLU", "SiLUActivation") and kind.__module__.startswith(libraries)
    return None if is_silu else f"its gate is {kind.__name__}, and our kernel's is SiLU"


def _find_conv1d(layer: Any, setting: Setting) -> Finding:
    return find_linear(layer, setting, modules.Conv1D, transposed=True)


_EXPERTS_READ = """torch zeros_like no_grad nn functional one_hot num_experts permute greater sum nonzero where linear
    gate_up_proj chunk act_fn down_proj index_add_ to dtype"""

_PARTS = {
    "Model": Rule(_find_attention),
    "ForCausalLM": Rule(_find_loss),
    "Attention": Rule(_find_rope),
    "MLP": Rule(_find_mlp, ("gate_proj", "up_proj", "act_fn", "down_proj")),
    "Experts": Rule(_find_experts, _EXPERTS_READ.split()),
    "RMSNorm": simple("norm", modules.RmsNorm, _FUSED, "dtype to torch float32 pow mean rsqrt variance_epsilon weight"),
    "DecoderLayer": simple(
        "norm",
        modules.DecoderLayer,
        "the norm after attention also adds the residual",
        "input_layernorm self_attn post_attention_layernorm mlp",
    ),
}

RULES = {
    f"transformers.models.{folder}.modeling_{folder}.{prefix}{part}": rule
    for folder, prefix in _DECODERS.items()
    for part, rule in _PARTS.items()
} | {
    f"transformers.{name}": rule
    for name, rule in {
        "models.gpt2.modeling_gpt2.GPT2Model": _PARTS["Model"],
        "models.gpt2.modeling_gpt2.GPT2LMHeadModel": _PARTS["ForCausalLM"],
        "models.bert.modeling_bert.BertModel": _PARTS["Model"],
        "pytorch_utils.Conv1D": Rule(_find_conv1d, ("size", "nf", "torch", "addmm", "bias", "view", "weight")),
        "activations.NewGELUActivation": simple("activation", modules.GeluTanh, _FUSED),
        "activations.GELUTanh": simple("activation", modules.GeluTanh, FASTER),
        "activations.GELUActivation": simple("activation", modules.Gelu, FASTER),
        "activations.SiLUActivation": simple("activation", modules.Silu, TIE),
    }.items()
}
