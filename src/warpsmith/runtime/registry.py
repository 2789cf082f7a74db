"""Finds ops and kernels by name, and imports each only when it is asked for."""

import functools
import importlib
import pkgutil
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warpsmith.runtime import files, tuning
from warpsmith.runtime.device import Device, package_fault
from warpsmith.runtime.kernel import Choice, Kernel, format_settings, parse_settings

if TYPE_CHECKING:
    from warpsmith.runtime.spec import Call, Spec

_OPS = "warpsmith.ops"
_TORCH = {"torch": f"{_OPS}.common.peers:Torch"}
_COMPILED = {"compiled": f"{_OPS}.common.peers:Compiled"}

# Each class of portable kernel, with the ops that it solves. An op's spec is OpNameSpec, in its family's `spec`.
_PORTABLE = {
    "gemm.portable:Portable": ("gemm",),
    "elementwise.portable:Portable": (
        *("add", "relu", "sigmoid", "gelu", "silu", "swiglu", "transpose", "add_backward", "relu_backward"),
        *("sigmoid_backward", "gelu_backward", "silu_backward", "swiglu_backward", "swiglu_again_backward"),
    ),
    "rows.portable:Softmax": ("softmax", "log_softmax", "softmax_backward", "log_softmax_backward"),
    "rows.portable:Norm": ("layer_norm", "rms_norm", "add_rms_norm"),
    "rows.portable:NormBackward": ("layer_norm_backward", "rms_norm_backward"),
    "loss.portable:Portable": ("cross_entropy",),
    "loss.portable:Backward": ("cross_entropy_backward",),
    "loss.chunked:Chunked": ("linear_cross_entropy", "linear_cross_entropy_backward"),
    "rope.portable:Portable": ("rope", "rope_backward"),
    "topk.portable:Portable": ("topk",),
    "topk.portable:Backward": ("topk_backward",),
    "quantized.convert:Quantize": ("quantize",),
    "quantized.convert:Dequantize": ("dequantize",),
    "quantized.portable:Portable": ("gemm_quantized",),
    "sparse.portable:Portable": ("gemm_sparse",),
    "conv.portable:Portable": ("conv2d", "conv2d_backward"),
    "conv.portable:WeightGradient": ("conv2d_weight_backward",),
    "grouped.portable:Portable": ("grouped_gemm",),
    "grouped.portable:Backward": ("grouped_gemm_backward",),
    "moe.portable:Portable": ("moe",),
    "attention.portable:Forward": ("attention", "attention_varlen"),
    "attention.portable:Backward": ("attention_backward", "attention_varlen_backward"),
    "attention.portable:Decode": ("attention_decode",),
}
_FAMILIES = {op: kernel.partition(".")[0] for kernel, ops in _PORTABLE.items() for op in ops}
_SPECS = {
    op: f"{_OPS}.{family}.spec:{''.join(map(str.capitalize, op.split('_')))}Spec" for op, family in _FAMILIES.items()
}

_CONV = "implicit=portable:Implicit gemm=pointwise:Pointwise winograd=winograd:Winograd hopper=hopper:Hopper"

# The kernels and peers beside "portable", in the order that listings show them. Each is NAME=MODULE:CLASS in the op's
# family. A bare NAME is the peer of that name there. An op that is not here has PyTorch's op, eager and compiled.
_OTHERS = {
    "gemm": "simt=simt:Simt hopper=hopper:Hopper split=split:Split hopper_split=split:HopperSplit "
    "cublas cublaslt=peers:CublasLt cblas",
    "gemm_quantized": "hopper=hopper:Hopper torch cublas",
    "gemm_sparse": "hopper=hopper:Hopper cusparselt cublas",
    "grouped_gemm": "hopper=hopper:Hopper torch",
    "grouped_gemm_backward": "hopper=hopper:Backward torch",
    "moe": "hopper=hopper:Hopper torch",
    "conv2d": f"{_CONV} stem=stem:Stem torch cudnn",
    "conv2d_backward": f"{_CONV} torch cudnn",
    "conv2d_weight_backward": "hopper=hopper:WeightGradient torch cudnn",
    "attention": "split=portable:Split hopper=hopper:Forward torch cudnn flash2 flex",
    "attention_backward": "hopper=hopper:Backward torch cudnn flash2",
    "attention_varlen": "hopper=hopper:Forward torch",
    "attention_varlen_backward": "hopper=hopper:Backward torch",
    "attention_decode": "torch cudnn",
}


def _kernels_of(op: str, portable: str) -> dict[str, str]:
    family, found = f"{_OPS}.{_FAMILIES[op]}", {"portable": f"{_OPS}.{portable}"}
    if op not in _OTHERS:
        has_cluster = _FAMILIES[op] == "rows" and op != "add_rms_norm"
        return ({"cluster": f"{family}.cluster:Cluster"} if has_cluster else {}) | found | _TORCH | _COMPILED
    others = (word.partition("=") for word in _OTHERS[op].split())
    return found | {name: f"{family}.{place or f'peers:{name.title()}'}" for name, _, place in others}


_KERNELS = {op: _kernels_of(op, portable) for portable, ops in _PORTABLE.items() for op in ops}

_FILE_SPEC = "warpsmith.ops.common.file_spec:FileSpec"
_LESSONS = "warpsmith.lessons.catalogue"


def op_names() -> list[str]:
    return list(_SPECS)


def kernel_names(op: str) -> list[str]:
    return [*lesson_names(op), *lesson_names(op, ["cutlass"]), *_kernels(op)]


def lesson_names(op: str, courses: Collection[str] | None = None) -> list[str]:
    """From the first rung to the last."""
    return importlib.import_module(_LESSONS).names(op, courses)


def library_names(op: str) -> list[str]:
    """The kernels that an ordinary call chooses among."""
    return [name for name in _kernels(op) if not is_peer(op, name)]


def is_peer(op: str, name: str) -> bool:
    """Whether it is another library's kernel, to measure ours against. Peers live in a `peers` module."""
    return ".peers:" in _kernels(op).get(name, "")


def _kernels(op: str) -> dict[str, str]:
    return _KERNELS.get(op, _TORCH)


def find_spec(op: str) -> "Spec[Any]":
    """Of an op of ours, or from a user's `.py` file."""
    return _find_spec(op, files.stamp(op))


@functools.cache
def _find_spec(op: str, _stamp: object) -> "Spec[Any]":
    if op.endswith(".py"):
        return pkgutil.resolve_name(_FILE_SPEC)(op)
    if op not in _SPECS:
        hint = f"; to name a kernel, say: OP --kernel {op}" if files.is_file(op) else ""
        raise ValueError(f"there is no op {op!r}; the ops are {', '.join(_SPECS)}, or a spec's .py file{hint}")
    return pkgutil.resolve_name(_SPECS[op])()


def spec_of(call: "Call") -> "Spec[Any] | None":
    """The spec of a call of a public function such as `warpsmith.linear`."""
    return next((spec.owner(call) for spec in map(find_spec, _SPECS) if call.function in spec.functions), None)


def find_kernel(op: str, name: str) -> Kernel[Any, Any]:
    """One of ours, a lesson, a peer, or a user's `.cu` or `.py` file."""
    return _find_kernel(op, name, files.stamp(name) if files.is_file(name) else None)


@functools.cache
def _find_kernel(op: str, name: str, _stamp: object) -> Kernel[Any, Any]:
    if name.endswith(".py"):
        from warpsmith.runtime.python_kernel import PythonKernel

        return PythonKernel(op, name, files.read_text(Path(name)))
    if name.endswith(".cu"):
        from warpsmith.runtime.cuda import host, kernel, source

        read = source.Source(Path(name).resolve(), files.read_text(Path(name)))
        return (host.HostKernel if read.has_host_code else kernel.CudaKernel)(op, name, read)
    if "/" in name and name in kernel_names(op):
        return importlib.import_module(_LESSONS).find(op, name)
    if name not in _kernels(op):
        known = ", ".join(dict.fromkeys([*_kernels(op), *kernel_names(op)]))
        owners = [other for other in _SPECS if name in kernel_names(other)]
        hint = (
            f"{owners[0]} has one, so name that op" if owners and "/" in name else f"its kernels are {known}, or a file"
        )
        if f"lesson/{name}" in kernel_names(op):
            hint = f"did you mean lesson/{name}?"
        raise ValueError(f"{op} has no kernel {name!r}; {hint}")
    try:
        return pkgutil.resolve_name(_kernels(op)[name])()
    except ModuleNotFoundError as error:
        raise NotImplementedError(f"kernel {name!r} cannot load: {package_fault() or error}") from error


def kernel_of(op: str, selector: str) -> Kernel[Any, Any]:
    """The kernel that a `kernel=` argument names, whatever settings follow."""
    return find_kernel(op, files.split_selector(selector)[0])


def select(op: str, selector: str, problem: Any, device: Device) -> Choice:
    """The choice that a `kernel=` argument such as "hopper" or "hopper:tile_m=128,stages=4" makes."""
    name, text = files.split_selector(selector)
    kernel = find_kernel(op, name)
    if not text and (choice := tuned(op, problem, device, kernel)):
        return choice
    return _configured(kernel, text, problem, device, "asked for by kernel=")


def _configured(kernel: Kernel[Any, Any], text: str, problem: Any, device: Device, why: str) -> Choice:
    settings = parse_settings(kernel, text)
    if reason := kernel.refusal_under(settings, problem, device):
        raise NotImplementedError(f"kernel {kernel.name!r} does not take this call: {reason}")
    return Choice(kernel, kernel.configure(problem, device, settings), why)


def tuned(op: str, problem: Any, device: Device, kernel: Kernel[Any, Any] | None = None) -> Choice | None:
    """What tuning found for this kernel, or with none, for an ordinary call."""
    if tuning.is_empty():
        return None
    spec = find_spec(op)
    for entry in tuning.find(spec.stored_name, spec.tuning_key(problem), device):
        if entry["kernel"] == kernel.identity if kernel else entry["ordinary"] and entry["kernel"] in library_names(op):
            try:
                winner, text = kernel or find_kernel(op, entry["kernel"]), format_settings(entry["config"])
                return _configured(winner, text, problem, device, f"it was tuned for this problem, in {tuning.path()}")
            except (NotImplementedError, ValueError) as error:
                warnings.warn(f"a tuned config no longer applies, so tune again: {error}", RuntimeWarning, stacklevel=2)
    return None
