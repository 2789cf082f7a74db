"""The checker: is every element of a result within its spec's bound, and was nothing else touched?"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from warpsmith.lab.guards import GuardedMemory
from warpsmith.runtime.dispatch import strict
from warpsmith.runtime.program import KernelFault
from warpsmith.runtime.spec import Call, Expected, Spec


class Verdict(NamedTuple):
    error: float  # the worst element's distance from float64, as a share of its bound
    fault: str | None = None

    @property
    def passed(self) -> bool:
        return self.fault is None


def check(spec: Spec[Any], call: Call) -> Verdict:
    """Runs `call` once, on poisoned and guarded memory. No input of it may be its output."""
    named = {f"argument {i}": value for i, value in enumerate(call.args)} | dict(call.kwargs)
    inputs = {name: x for name, x in named.items() if isinstance(x, torch.Tensor) and name != "out"}
    originals = {name: x.detach().clone() for name, x in inputs.items()}
    try:
        with GuardedMemory() as memory, strict():
            result = call.run()
    except KernelFault as fault:
        return Verdict(torch.inf, str(fault))
    for name, original in originals.items():
        if not same_bits(inputs[name].detach(), original):
            return Verdict(torch.inf, f"changed its input: {name}")
    if breach := memory.breach():
        return Verdict(torch.inf, breach)
    return compare(result.detach(), spec.expected(call))


def compare(result: torch.Tensor, expected: Iterable[Expected]) -> Verdict:
    worst = 0.0
    for index, value, bound in expected:
        got = result[index].double()
        if got.shape != value.shape:
            return Verdict(torch.inf, f"has shape {tuple(got.shape)} where {tuple(value.shape)} is right")
        # Beyond the dtype's range, infinity is right; where the reference is NaN, only NaN is.
        exact = (got == value.to(result.dtype)) | (got.isnan() & value.isnan())
        errors = ((got - value).abs() / bound).nan_to_num(nan=torch.inf, posinf=torch.inf)
        errors = errors.masked_fill(exact & errors.isinf(), 0)
        if (wrong := ~(errors <= 1)).any():
            at = tuple(wrong.nonzero()[0].tolist())
            where = tuple(int(axis[index][at]) for axis in _coordinates(result))
            fault = f"element {where} is {got[at]:.6g}, and should be {value[at]:.6g} within {bound[at]:.2g}"
            return Verdict(float(errors.max()), fault)
        worst = max(worst, float(errors.max()) if errors.numel() else 0.0)
    return Verdict(worst)


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[one.itemsize]
    return one.dtype == other.dtype and torch.equal(one.view(bits), other.view(bits))


def _coordinates(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Each element's index along each dimension, as views that take no memory."""
    return torch.meshgrid([torch.arange(size) for size in tensor.shape], indexing="ij") if tensor.dim() else ()
