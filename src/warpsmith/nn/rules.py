"""Finds what each module of a model is, or says why not. The reasons for speed rest on docs/benchmarks.md.

A library's own layers are known by their class. Any other module is tried on an example of its input. That only picks
the modules to patch: what a patched module computes is recognised again at each call.
"""

import dis
import functools
import inspect
import itertools
import types
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from warpsmith.nn import fusion, lora, modules, projections, torch_rules
from warpsmith.nn.behaviour import UNKNOWN, example, width_of
from warpsmith.nn.calls import code_refusal, stock_of
from warpsmith.nn.findings import ALREADY, FASTER, FUSED, TIE, Finding, Setting
from warpsmith.nn.gated import MLP, GatedMlp
from warpsmith.nn.graphs.formulas import Norm
from warpsmith.nn.hf import rules as hf_rules
from warpsmith.nn.hf.attention import Attention
from warpsmith.nn.hf.generation import Generating
from warpsmith.nn.hf.modules import Conv1D
from warpsmith.nn.patches import ClassPatch, Mixin, has_device_hook, own_class
from warpsmith.nn.residual import Residual, program_of
from warpsmith.nn.rowwise import ROWWISE, Rowwise
from warpsmith.nn.watched import Watched
from warpsmith.runtime import calibration
from warpsmith.runtime.op import FLOATS

_LAYERS = torch_rules.RULES | {
    "peft.tuners.lora.layer.Linear": lora.find,
    "transformers.pytorch_utils.Conv1D": lambda layer, setting: torch_rules.find_linear(layer, setting, Conv1D, True),
}
_IDLE = (nn.Embedding, nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.Flatten)
_ANY_WIDTH = 8


def survey(setting: Setting) -> Iterator[tuple[str, nn.Module, Finding]]:
    """Every module that we know, and every other that computes something itself."""
    distrust = setting.gpu and not setting.force and calibration.distrust(setting.gpu)
    for name, module in setting.model.named_modules():
        for finding in _examine(module, setting):
            is_barred = finding.patch and not finding.is_asked_for
            yield name, module, Finding(finding.kind, distrust) if distrust and is_barred else finding


def _examine(module: nn.Module, setting: Setting) -> list[Finding]:
    kind = type(module)
    if isinstance(module, Attention | Generating):  # it has two kinds, of which one may still be left
        kind = own_class(module)
    elif isinstance(module, Mixin) or (kind.__module__ == modules.__name__ and kind is not modules.Linear):
        return [Finding(None, ALREADY)]
    if isinstance(module, _IDLE) or kind.forward is nn.Module.forward:
        return []
    rule = _LAYERS.get(f"{kind.__module__}.{kind.__qualname__}")
    if rule is not None:
        reason = _refusal(module) or code_refusal(stock_of(kind, "forward"))
        return [Finding(None, reason) if reason else rule(module, setting)]

    if not isinstance(module, torch.jit.ScriptModule) and _is_traceable(kind):
        found = hf_rules.find(module, kind, setting) or _find_by_behaviour(module, kind, setting)
        if found:
            found = [*_find_fusion(module, kind, found[-1], setting), *found]
            reason = _refusal(module)
            return [Finding(one.kind, reason) for one in found] if reason else found
    only_holds = next(module.children(), None) is not None and next(module.parameters(recurse=False), None) is None
    return [] if only_holds else [Finding(None, UNKNOWN)]


def _find_fusion(module: nn.Module, kind: Any, finding: Finding, setting: Setting) -> list[Finding]:
    if finding.kind == "mlp":
        return fusion.find(module, setting, "the gate and the residual are in its products' epilogues")
    if finding.kind == "attention" and projections.groups_in(kind.forward, projections.layers_of(module)):
        return fusion.find(module, setting, "layers that share an input are one product")
    return []


def _is_traceable(kind: Any) -> bool:
    return not kind.__module__.startswith("torch.") and inspect.isfunction(kind.forward)


def _refusal(module: Any) -> str | None:
    if "forward" in vars(module) and not has_device_hook(module):
        return "something else has replaced its forward"
    for parameter in module.parameters(recurse=False):
        if type(parameter) not in (nn.Parameter, Watched):
            return f"its parameters are of type {type(parameter).__name__}: accelerate a model before you shard it"
        if parameter.dtype not in FLOATS:
            return f"the kernels do not take {parameter.dtype}"
    return None


def _find_by_behaviour(module: nn.Module, kind: Any, setting: Setting) -> list[Finding]:
    found = _find_rowwise(module, setting) or _find_mlp(module, kind) or _find_residual(module, kind)
    return [found] if found else []


def _required(forward: Any) -> list[inspect.Parameter]:
    _, *parameters = inspect.signature(forward).parameters.values()
    return [one for one in parameters if one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD]


def _as_rowwise(module: nn.Module) -> Any:
    """A Norm, an Activation, or why it is neither."""
    forward = own_class(module).forward
    vectors = list(module.parameters())
    if module._modules or len(vectors) > 2 or any(x.dim() != 1 or not x.is_floating_point() for x in vectors):
        return UNKNOWN
    x = example(len(vectors[0]) if vectors else _stated_width(module), module)
    found: Any = ROWWISE.ask(forward, module, (x,), {}) if len(_required(forward)) == 1 else UNKNOWN
    if isinstance(found, str) and vectors and len(inspect.signature(forward).parameters) == 3:  # it may take a gate
        found = ROWWISE.ask(forward, module, (x, x), {})
    return found


def _stated_width(module: nn.Module) -> int:
    shape = getattr(module, "normalized_shape", None)
    return shape[-1] if isinstance(shape, tuple) and shape else _ANY_WIDTH


def _find_rowwise(module: nn.Module, setting: Setting) -> Finding | None:
    found = _as_rowwise(module)
    if isinstance(found, str):
        return None
    patch = ClassPatch(module, Rowwise, _input_is_overwritten=_is_overwritten(module, setting.parents.get(module)))
    if isinstance(found, Norm):
        return Finding("norm", FUSED, patch, pays=True)
    reason = FUSED if found.ops > 1 else FASTER if found.name.startswith("gelu") else TIE
    return Finding("activation", reason, patch, pays=reason != TIE)


def _is_overwritten(child: nn.Module, parent: Any) -> bool:
    names = [name for name, one in parent._modules.items() if one is child] if parent is not None else []
    forward = names and inspect.unwrap(own_class(parent).forward)
    return inspect.isfunction(forward) and not _given_overwritten(forward.__code__).isdisjoint(names)


@functools.lru_cache(256)
def _given_overwritten(code: types.CodeType) -> set[str]:
    """The attributes that the code calls with a variable which it goes on to change in place, by `+=` or the like."""
    found: set[str] = set()
    takers: dict[str, set[str]] = defaultdict(set)  # of each variable's present value
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        variable = step.argval[0] if isinstance(step.argval, tuple) and step.argval else step.argval
        if step.opname.startswith("LOAD_FAST") and before.opname in ("LOAD_METHOD", "LOAD_ATTR"):
            takers[variable].add(before.argval)
        elif step.opname.startswith("STORE_FAST"):
            given = takers.pop(variable, set())
            if before.opname == "BINARY_OP" and before.argrepr.endswith("="):
                found |= given
    return found


def _find_mlp(module: nn.Module, kind: Any) -> Finding | None:
    layers: list[Any] = [child for child in module.children() if width_of(child)]
    if not 1 <= len(layers) <= 3 or len(_required(kind.forward)) != 1:
        return None
    width = getattr(layers[0], "in_features", None) or getattr(layers[0], "nx", _ANY_WIDTH)
    if isinstance(MLP.ask(kind.forward, module, (example(width, module),), {}), str):
        return None
    return Finding("mlp", "the activation and the gate are one kernel", ClassPatch(module, GatedMlp), pays=True)


def _find_residual(module: nn.Module, kind: Any) -> Finding | None:
    if any(isinstance(child, nn.ModuleList) for child in module.children()):  # it holds the layers, and is not one
        return None
    children = {name: child for name, child in module.named_children() if _is_rms_norm(child)}
    norms = tuple(children)
    if not norms or isinstance(program_of(module, kind.forward, norms, [...] * len(_required(kind.forward)), {}), str):
        return None
    return Finding("norm", "a norm also adds the residual", ClassPatch(module, Residual, _norms=norms), pays=True)


def _is_rms_norm(module: nn.Module) -> bool:
    found = _is_traceable(own_class(module)) and _as_rowwise(module)
    return isinstance(found, Norm) and not found.is_centred
