"""Finds ops and kernels by name, and imports each only when it is asked for."""

import functools
import importlib
import pkgutil
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from warpsmith.runtime.device import Device, package_fault
from warpsmith.runtime.kernel import Choice, Kernel, parse_settings

if TYPE_CHECKING:
    from warpsmith.runtime.spec import Spec

_SPECS = {
    "gemm": "warpsmith.ops.gemm.spec:GemmSpec",
    "add": "warpsmith.ops.elementwise.spec:AddSpec",
    "gelu": "warpsmith.ops.elementwise.spec:GeluSpec",
    "relu": "warpsmith.ops.elementwise.spec:ReluSpec",
    "sigmoid": "warpsmith.ops.elementwise.spec:SigmoidSpec",
    "transpose": "warpsmith.ops.elementwise.spec:TransposeSpec",
    "softmax": "warpsmith.ops.rows.spec:SoftmaxSpec",
    "layer_norm": "warpsmith.ops.rows.spec:LayerNormSpec",
    "rms_norm": "warpsmith.ops.rows.spec:RmsNormSpec",
    "attention": "warpsmith.ops.attention.spec:AttentionSpec",
}

# In the order that listings show them, after the lessons.
_KERNELS = {op: {"torch": "warpsmith.ops.common.peers:Torch"} for op in _SPECS}
_KERNELS["gemm"] = {
    "portable": "warpsmith.ops.gemm.portable:Portable",
    "simt": "warpsmith.ops.gemm.simt:Simt",
    "hopper": "warpsmith.ops.gemm.hopper:Hopper",
    "cublas": "warpsmith.ops.gemm.peers:Cublas",
    "cublaslt": "warpsmith.ops.gemm.peers:CublasLt",
    "cblas": "warpsmith.ops.gemm.peers:Cblas",
}
_KERNELS["attention"]["flash2"] = "warpsmith.ops.attention.peers:Flash2"

_LESSONS = "warpsmith.lessons.catalogue"


def op_names() -> list[str]:
    return list(_SPECS)


def kernel_names(op: str) -> list[str]:
    return [*lesson_names(op), *_KERNELS[op]]


def lesson_names(op: str, courses: Collection[str] | None = None) -> list[str]:
    """From the first rung to the last."""
    return importlib.import_module(_LESSONS).names(op, courses)


def library_names(op: str) -> list[str]:
    """The kernels that an ordinary call chooses among."""
    return [name for name in _KERNELS[op] if not is_peer(op, name)]


def is_peer(op: str, name: str) -> bool:
    """Whether it is another library's kernel, to measure ours against. Peers live in a `peers` module."""
    return ".peers:" in _KERNELS[op].get(name, "")


@functools.cache
def find_spec(op: str) -> "Spec[Any]":
    if op not in _SPECS:
        raise ValueError(f"there is no op {op!r}; the ops are {', '.join(_SPECS)}")
    spec: Spec[Any] = pkgutil.resolve_name(_SPECS[op])()
    return spec


def spec_of(function: object) -> "Spec[Any] | None":
    """The spec of a public function such as `warpsmith.linear`."""
    return next((spec for spec in map(find_spec, _SPECS) if function in spec.functions), None)


@functools.cache
def find_kernel(op: str, name: str) -> Kernel[Any, Any]:
    if name not in _KERNELS[op]:
        if name not in lesson_names(op):
            known = ", ".join([*_KERNELS[op], *lesson_names(op)])
            raise ValueError(f"{op} has no kernel {name!r}; its kernels are {known}")
        return importlib.import_module(_LESSONS).find(op, name)
    try:
        kernel: Kernel[Any, Any] = pkgutil.resolve_name(_KERNELS[op][name])()
    except ModuleNotFoundError as error:
        raise NotImplementedError(f"kernel {name!r} cannot load: {package_fault() or error}") from error
    return kernel


def select(op: str, selector: str, problem: Any, device: Device) -> Choice:
    """The choice that a `kernel=` argument such as "hopper" or "hopper:tile_m=128,stages=4" makes."""
    name, _, text = selector.partition(":")
    kernel = find_kernel(op, name.strip())
    settings = parse_settings(kernel, text)
    if reason := kernel.refusal_under(settings, problem, device):
        raise NotImplementedError(f"kernel {kernel.name!r} does not take this call: {reason}")
    return Choice(kernel, kernel.configure(problem, device, settings), "asked for by kernel=")
