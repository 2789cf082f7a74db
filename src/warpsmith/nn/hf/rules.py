"""What we find in a module that attends, or that uses Transformers' interface for experts or for the loss."""

import inspect
import sys
from typing import Any

import torch

from warpsmith.nn.attending import may_attend
from warpsmith.nn.behaviour import width_of
from warpsmith.nn.findings import ALREADY, FASTER, FUSED, Finding, Setting, if_measured
from warpsmith.nn.hf.attention import Attention, AttentionPatch, RopePatch, registries_of, rotations_of
from warpsmith.nn.hf.experts import Experts, recognise_gate, uses_the_interface
from warpsmith.nn.hf.loss import CausalLoss, loss_of, loss_refusal
from warpsmith.nn.hf.model import GeneratePatch, LossPatch
from warpsmith.nn.patches import ClassPatch, Mixin, has_device_hook, own_class

_OLDEST = (5, 17)
_LOSS_TAKES = "logits labels vocab_size num_items_in_batch ignore_index shift_labels kwargs"


def find(module: Any, kind: Any, setting: Setting) -> list[Finding]:
    if uses_the_interface(kind):
        return [_find_experts(module, kind, setting)]
    found = [_find_loss(module, setting)] if _has_a_loss(module, kind) else []
    found += [_find_generate(module)] if _is_decoder(module) else []
    if found:
        return found
    found = [_find_rope(module)] if rotations_of(kind) else []
    if registries_of(kind):
        return [*found, _find_attention(module, setting, _release_refusal())]
    return [*found, _find_attention(module, setting, None)] if may_attend(module, kind) else found


def _release_refusal() -> str | None:
    version = sys.modules["transformers"].__version__
    if _OLDEST <= tuple(map(int, version.split(".")[:2])) < (_OLDEST[0] + 1,):
        return None
    return f"this needs Transformers {_OLDEST[0]}.{_OLDEST[1]} or a later {_OLDEST[0]}.x, and {version} is installed"


def _find_attention(module: Any, setting: Setting, refusal: str | None) -> Finding:
    if isinstance(module, Attention) and module._attention is not None:
        return Finding("attention", ALREADY)
    if refusal:
        return Finding("attention", refusal)
    reason = FASTER if setting.force else f"{FASTER}, which keeps calls in float32 or with dropout"
    backbone = _backbone_led_by(module, setting)
    if setting.gpu is None or setting.is_timed or setting.force:
        patch = AttentionPatch(module, setting.force, backbone, setting.gpu.arch if setting.gpu else 90, None)
        return if_measured(setting, Finding("attention", reason, patch, pays=True))
    unproven = setting.unproven("attention")
    reason = f"only for calls with a mask, whose empty blocks it skips; {unproven}" if unproven else reason
    return Finding("attention", reason, AttentionPatch(module, False, backbone, setting.gpu.arch, unproven), pays=True)


def _backbone_led_by(module: Any, setting: Setting) -> Any:
    """The module with a list of layers, if this is the first in it to use Transformers' interface; or None."""
    holder = setting.parents.get(module)
    while holder is not None and not (type(holder) is torch.nn.ModuleList and len(holder) > 1):
        holder = setting.parents.get(holder)
    backbone = setting.parents.get(holder)
    if (
        backbone is None
        or isinstance(backbone, Mixin)
        or ("forward" in vars(backbone) and not has_device_hook(backbone))
    ):
        return None
    if next((one for one in backbone.modules() if registries_of(own_class(one))), None) is not module:
        return None
    is_free = isinstance(backbone, sys.modules["transformers"].PreTrainedModel) and not _has_a_loss(
        backbone, type(backbone)
    )
    return backbone if is_free and not _is_decoder(backbone) else None


def _find_rope(module: Any) -> Finding:
    if isinstance(module, Attention) and module._rope is not None:
        return Finding("rope", ALREADY)
    return Finding("rope", FUSED, RopePatch(module), pays=True)


def _has_a_loss(module: Any, kind: Any) -> bool:
    """Whether it is a language model that takes labels, and has an output layer or a `loss_function` for them."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is None or not isinstance(module, library.PreTrainedModel):
        return False
    if "labels" not in inspect.signature(kind.forward).parameters:
        return False
    return _path_of_head(module) is not None or (module.can_generate() and _calls_loss_function(kind))


def _calls_loss_function(kind: Any) -> bool:
    return "loss_function" in inspect.unwrap(kind.forward).__code__.co_names


def _path_of_head(model: Any) -> str | None:
    """None too if it belongs to another model inside this one."""
    layer = model.get_output_embeddings()
    path = next((name for name, child in model.named_modules() if child is layer and width_of(child)), None)
    if not path or any(
        hasattr(model.get_submodule(path.rsplit(".", i)[0]), "can_generate") for i in range(1, path.count(".") + 1)
    ):
        return None
    return path


def _find_loss(model: Any, setting: Setting) -> Finding:
    if isinstance(model, CausalLoss):
        return Finding("loss", ALREADY)
    has_function = _calls_loss_function(type(model))
    if reason := _release_refusal() or loss_refusal(model, loss_of(), has_function):
        return Finding("loss", reason)
    _, _, function = loss_of()[0]
    if list(inspect.signature(function).parameters) != _LOSS_TAKES.split():
        return Finding("loss", "in this release of Transformers, the loss has options that we do not know")
    options = {"fuses_float32": setting.force, "_head": _path_of_head(model) or "", "_has_function": has_function}
    reason = "it joins the output layer, so in 16 bits a training step makes the logits only if they are used"
    slower = setting.without_tensor_cores()
    return Finding("loss", slower or reason, LossPatch(model, **options), pays=not slower)


def _is_decoder(module: Any) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    is_model = library is not None and isinstance(module, library.PreTrainedModel)
    return is_model and hasattr(type(module), "_sample") and not module.config.is_encoder_decoder


def _find_generate(model: Any) -> Finding:
    if reason := ALREADY if getattr(model, "_generation", None) else _release_refusal():
        return Finding("generate", reason)
    reason = "each token is one CUDA graph of fused kernels"
    return Finding("generate", reason, GeneratePatch(model), pays=True, is_asked_for=True)


def _find_experts(module: Any, kind: Any, setting: Setting) -> Finding:
    gate = _release_refusal() or recognise_gate(module, kind, torch.float32, torch.device("cpu"))
    if isinstance(gate, str):
        return Finding("experts", gate)
    finding = Finding("experts", "faster than PyTorch's grouped GEMM", ClassPatch(module, Experts), pays=True)
    return if_measured(setting, finding)
