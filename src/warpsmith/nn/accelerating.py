"""`accelerate`."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

import torch

from warpsmith.nn.eight_bit import WEIGHTS
from warpsmith.nn.findings import KINDS, Finding, Kind, Setting
from warpsmith.nn.patches import Mixin, Patch, switch_all
from warpsmith.nn.report import Entry, Report
from warpsmith.nn.trial import Step, compare
from warpsmith.ops.gemm.checks import Precision, check_precision
from warpsmith.runtime.device import Device, device_at, gpu_refusal


def accelerate(
    model: torch.nn.Module,
    *,
    force: bool = False,
    example_inputs: Any = None,
    weights: Literal["int8", "fp8", "int4"] | None = None,
    offload: bool = False,
    precision: Precision | None = None,
    skip: Kind | Iterable[Kind] = (),
) -> Report:
    """Puts our kernels into this model, in place. Its parameters, `state_dict`, tied weights and hooks stay.

    By default it replaces what our benchmarks show to be faster. If it raises, the model is as it was.

    Args:
        model: Any module. Accelerate it after adding adapters, and before DDP, FSDP or `torch.compile`.
        force: Replaces all that it can, faster or not.
        example_inputs: A tensor, a tuple of arguments or a dict of keywords for the model. Each kind of replacement
            is then timed in it, with a backward pass if the model is in training mode, and the clock decides.
        weights: "int8", "fp8" or "int4": linear layers multiply by a quantized copy, which cannot be trained.
        offload: With `weights`, the originals stay on the CPU, so that only the copies take the GPU's memory.
        precision: For linear layers in float32, as for `gemm`.
        skip: Kinds to leave alone, as the report names them: "linear", "conv", "norm", "activation", "attention",
            "rope", "mlp", "experts", "loss", "lora" and "generate".

    Returns:
        A report that prints what was replaced and what was not, with the reasons, and what has run since. It has
        `undo()`.
    """
    from warpsmith.nn.rules import survey  # which imports SymPy, and that takes half a second

    skipped = {skip} if isinstance(skip, str) else set(skip or ())
    _check(model, weights, precision, skipped)
    if offload and not weights:
        raise ValueError("offload keeps only quantized copies on the GPU: pass weights='int8', 'fp8' or 'int4' too")
    if (skipped or example_inputs is not None) and any(isinstance(one, Mixin) for one in model.modules()):
        words = "this model is accelerated already, and skip and example_inputs leave that be: undo() its report first"
        warnings.warn(words, stacklevel=2)
    step = None if example_inputs is None else Step(model, example_inputs)
    setting = Setting(
        model,
        _gpu_of(model),
        force,
        WEIGHTS[weights] if weights else None,
        precision,
        offload,
        is_timed=step is not None,
    )
    found = list(survey(setting))
    findings = [_overruled(finding, force, skipped) for _, _, finding in found]
    patches = [finding.patch for finding in findings if finding.patch]
    seconds = None
    try:
        if step is not None:
            with step.leaving_no_trace():
                try:
                    switch_all(_chosen(findings), True)
                    if not force:
                        _measure(step, findings)
                    seconds = compare(step, _chosen(findings))[:2]
                finally:
                    switch_all(patches, False)
        switch_all(_chosen(findings), True)
    except BaseException:
        switch_all(patches, False)
        raise

    applied: dict[Entry, Patch] = {}
    others = []
    for (name, module, _), finding in zip(found, findings, strict=True):
        entry = Entry(name, type(module).__name__, finding.kind, finding.reason)
        if finding.patch and finding.patch.is_applied:
            finding.patch.tally.counts.clear()  # of the timed steps
            applied[entry] = finding.patch
        else:
            others.append(entry)
    return Report(applied, others, seconds, all(x.is_cpu for x in model.parameters()))


def _check(model: Any, weights: Any, precision: Any, skipped: set[Any]) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if weights not in (None, *WEIGHTS):
        raise ValueError(f"weights must be 'int8', 'fp8', 'int4' or None, got {weights!r}")
    check_precision(precision)
    if unknown := skipped - set(KINDS):
        raise ValueError(f"skip holds {', '.join(sorted(map(repr, unknown)))}, and the kinds are {', '.join(KINDS)}")
    if "linear" in skipped and (weights or precision):
        raise ValueError("weights and precision are for the linear layers, which skip leaves alone")
    if weights and any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("weights needs the model's values, and it is on the meta device: load it first")


def _gpu_of(model: torch.nn.Module) -> Device | None:
    """The model's GPU, or the one that it would move to."""
    if not torch.cuda.is_available():
        return None
    index = next((x.device.index for x in model.parameters() if x.is_cuda), torch.cuda.current_device())
    if reason := gpu_refusal(index):
        raise NotImplementedError(f"there is nothing to accelerate with: {reason}")
    return device_at(index)


def _overruled(finding: Finding, force: bool, skipped: set[Any]) -> Finding:
    if finding.patch and finding.kind in skipped:
        return Finding(finding.kind, "skip= names it")
    if finding.patch and force and not finding.pays:
        return finding._replace(reason="force=True", pays=True)
    return finding


def _chosen(findings: list[Finding]) -> list[Patch]:
    return [one.patch for one in findings if one.patch and one.pays]


def _measure(step: Step, findings: list[Finding]) -> None:
    """Tries each group of like modules both ways, the others staying as they are. A tie leaves the default."""
    groups: dict[Any, dict[int, Patch]] = defaultdict(dict)
    for index, finding in enumerate(findings):
        if finding.patch and not finding.is_asked_for:
            groups[finding.kind, finding.reason, finding.pays][index] = finding.patch
    for (_, reason, pays), group in groups.items():
        without, patched, is_clear = compare(step, list(group.values()))
        if is_clear:
            pays = patched < without
            reason = f"measured: a step takes {patched * 1e3:.2f} ms with ours, and {without * 1e3:.2f} without"
        else:
            reason += "; measured: a tie"
        switch_all(group.values(), pays)
        for index in group:
            findings[index] = findings[index]._replace(reason=reason, pays=pays)
