"""Finds ops and kernels by name, and imports each only when it is asked for."""

import functools
import pkgutil
from typing import TYPE_CHECKING, Any

from warpsmith.runtime.device import Device, package_fault
from warpsmith.runtime.kernel import Choice, Kernel, parse_settings

if TYPE_CHECKING:
    from warpsmith.runtime.spec import Spec

_SPECS = {"gemm": "warpsmith.ops.gemm.spec:GemmSpec"}

# In the order that listings show them.
_KERNELS = {
    "gemm": {
        "portable": "warpsmith.ops.gemm.portable:Portable",
        "hopper": "warpsmith.ops.gemm.hopper:Hopper",
        "cublas": "warpsmith.ops.gemm.peers:Cublas",
        "cublaslt": "warpsmith.ops.gemm.peers:CublasLt",
        "cblas": "warpsmith.ops.gemm.peers:Cblas",
    },
}


def op_names() -> list[str]:
    return list(_SPECS)


def kernel_names(op: str) -> list[str]:
    return list(_KERNELS[op])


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
        raise ValueError(f"{op} has no kernel {name!r}; its kernels are {', '.join(_KERNELS[op])}")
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
    if reason := kernel.refusal(problem, device):
        raise NotImplementedError(f"kernel {kernel.name!r} does not take this call: {reason}")
    return Choice(kernel, kernel.configure(problem, device, settings), "asked for by kernel=")
