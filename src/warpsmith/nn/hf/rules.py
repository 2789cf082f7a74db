"""The rules for the modules of Transformers, each by its exact class."""

import inspect
import sys
from typing import Any

from warpsmith.nn.findings import Finding, Rule, Setting, if_measured
from warpsmith.nn.hf import modules
from warpsmith.nn.hf.loss import CausalLoss
from warpsmith.nn.patches import ClassPatch
from warpsmith.nn.torch_rules import TIE, find_linear, simple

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
    patch = attention.AttentionPatch(
        backbone, setting.model, attention.ALWAYS if setting.force else attention.WHERE_FASTER
    )
    if current != "sdpa":
        return Finding("attention", f"it was loaded with attn_implementation={current!r}", patch)
    reason = "faster than PyTorch's" + ", which keeps calls in float32, with dropout or with a 4D mask" * (
        not setting.force
    )
    return if_measured(setting, Finding("attention", reason, patch, pays=True))


def _find_loss(model: Any, setting: Setting) -> Finding:
    if fault := _release_fault():
        return Finding("loss", fault)
    if hasattr(model, "_loss_function") or model.loss_type not in (None, "ForCausalLM"):
        return Finding("loss", "it has a loss function of its own")
    reason = "in training it never holds all the logits, so with labels it returns none"
    return Finding("loss", reason, ClassPatch(model, CausalLoss, fuses_float32=setting.force), pays=True)


def _release_fault() -> str | None:
    version = sys.modules["transformers"].__version__
    if _OLDEST <= tuple(map(int, version.split(".")[:2])) < (_OLDEST[0] + 1,):
        return None
    return f"this needs Transformers {_OLDEST[0]}.{_OLDEST[1]} or a later {_OLDEST[0]}.x, and {version} is installed"


def _find_rope(module: Any, setting: Setting) -> Finding:
    if "apply_rotary_pos_emb" not in inspect.unwrap(module.forward).__code__.co_names:
        return Finding("rope", "in this release of Transformers, it rotates in a way that we do not know")
    return Finding("rope", _FUSED, ClassPatch(module, modules.Rotating), pays=True)


def _find_mlp(module: Any, setting: Setting) -> Finding:
    if not _is_silu(module.act_fn):
        return Finding("mlp", f"its gate is {type(module.act_fn).__name__}, and our kernel's is SiLU")
    return Finding("mlp", "the activation and the gate are one kernel", ClassPatch(module, modules.GatedMlp), pays=True)


def _find_experts(module: Any, setting: Setting) -> Finding:
    if not _is_silu(module.act_fn):
        return Finding("experts", f"its gate is {type(module.act_fn).__name__}, and our kernel's is SiLU")
    finding = Finding("experts", "faster than PyTorch's grouped GEMM", ClassPatch(module, modules.Experts), pays=True)
    return if_measured(setting, finding)


def _is_silu(activation: Any) -> bool:
    kind = type(activation)
    libraries = ("torch.nn.", "transformers.activations", "warpsmith.nn.")
    return kind.__name__ in ("SiLU", "SiLUActivation") and kind.__module__.startswith(libraries)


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
        "activations.GELUTanh": simple("activation", modules.GeluTanh, "faster than PyTorch's kernel"),
        "activations.GELUActivation": simple("activation", modules.Gelu, "faster than PyTorch's kernel"),
        "activations.SiLUActivation": simple("activation", modules.Silu, TIE),
    }.items()
}
