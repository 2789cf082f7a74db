"""Finds ops, specs and kernels by name. Each op adds itself; a spec or a kernel is imported when it is asked for."""

import copyreg
import functools
import importlib
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from warpsmith.runtime import files, tuning
from warpsmith.runtime.device import Device, package_refusal
from warpsmith.runtime.kernel import Choice, Kernel, format_settings, parse_settings
from warpsmith.runtime.op import Op
from warpsmith.runtime.peers import Torch
from warpsmith.runtime.spec import Call, Spec

_ops: dict[str, Op] = {}

# What is imported only when it is needed, each as "MODULE:NAME". The layers above add theirs.
#   "lessons": a catalogue with `names(op, courses)` and `find(op, name)`
#   "copy": from a Device and pairs of Operands to a Runner that copies the first of each into the second
#   "spec file", "task": from a user's `.py` file, or the folder of a GPU MODE task, to its Spec
#   "python", "cuda": from an op's name and a user's file in this language to its Kernel
providers = {"python": f"{__package__}.user.python_kernel:read", "cuda": f"{__package__}.cuda.reading:read"}

guests: dict[str, Kernel[Any, Any]] = {}  # users' functions, by name, while they are being judged


def add(op: Op) -> None:
    _ops[op.name] = op


def op_names() -> list[str]:
    return list(_ops)


def find_op(name: str) -> Op:
    if name not in _ops:
        hint = f"; to name a kernel, say: OP --kernel {name}" if files.is_file(name) else ""
        raise ValueError(f"there is no op {name!r}; the ops are {', '.join(_ops)}, or a spec's .py file{hint}")
    return _ops[name]


def kernel_names(op: str) -> list[str]:
    return [*lesson_names(op), *lesson_names(op, ["cutlass"]), *_kernels(op)]


def lesson_names(op: str, courses: Collection[str] | None = None) -> list[str]:
    """From the first step to the last."""
    return provider("lessons").names(op, courses)


def library_names(op: str) -> list[str]:
    """The kernels that an ordinary call chooses among."""
    return list(_ops[op].kernels) if op in _ops else []


def is_peer(op: str, name: str) -> bool:
    """Whether it is another library's kernel, to measure ours against."""
    return name in _kernels(op) and name not in library_names(op)


def _kernels(op: str) -> dict[str, str | type]:
    """The op of a spec file has only PyTorch's."""
    return {**_ops[op].kernels, **_ops[op].peers} if op in _ops else {"torch": Torch}


def provider(role: str) -> Any:
    return _resolve(providers[role], "")


def _resolve(place: str | type, package: str) -> Any:
    if not isinstance(place, str):
        return place
    module, _, name = place.partition(":")
    found = importlib.import_module(module, package)
    return getattr(found, name) if name else found


def find_spec(op: str) -> Spec[Any]:
    """Of an op of ours, or from a user's `.py` file or task."""
    task = task_folder(op)
    return _find_spec(op, files.stamp(str(task / "reference.py") if task else op))


def task_folder(op: str) -> Path | None:
    """If the name is that of a GPU MODE task's folder, or of the `task.yml` in it."""
    folder = Path(op).parent if Path(op).name == "task.yml" else Path(op)
    return folder if op not in _ops and (folder / "task.yml").is_file() else None


@functools.cache
def _find_spec(op: str, _stamp: object) -> Spec[Any]:
    if op.endswith(".py"):
        return provider("spec file")(op)
    if task_folder(op):
        return provider("task")(op)
    return _resolve(f".spec:{op.upper()}", find_op(op).package)


copyreg.pickle(Spec, lambda spec: (find_spec, (spec.name,)))  # another process finds it by name


def spec_of(call: Call) -> Spec[Any] | None:
    """The spec of a call of a public function such as `warpsmith.linear`."""
    spec = next((spec for spec in map(find_spec, _ops) if call.function in spec.functions), None)
    return spec and find_spec(spec.handed_to(call) or spec.name)


def find_kernel(op: str, name: str) -> Kernel[Any, Any]:
    """One of ours, a lesson, a peer, or a user's `.cu` or `.py` file."""
    if name in guests:
        return guests[name]
    return _find_kernel(op, name, (files.stamp(name), files.stamp(op)) if files.is_file(name) else None)


def is_users(selector: str | None) -> bool:
    """Whether this `kernel=` names a user's file or function."""
    return selector is not None and (selector in guests or files.is_file(files.split_selector(selector)[0]))


@functools.cache
def _find_kernel(op: str, name: str, _stamp: object) -> Kernel[Any, Any]:
    if files.is_file(name):
        return provider("python" if files.split_call(name)[0].endswith(".py") else "cuda")(op, name)
    if "/" in name and name in kernel_names(op):
        return provider("lessons").find(op, name)
    if name not in _kernels(op):
        known = ", ".join(dict.fromkeys([*_kernels(op), *kernel_names(op)]))
        owners = [other for other in _ops if name in kernel_names(other)]
        hint = (
            f"{owners[0]} has one, so name that op" if owners and "/" in name else f"its kernels are {known}, or a file"
        )
        if f"lesson/{name}" in kernel_names(op):
            hint = f"did you mean lesson/{name}?"
        raise ValueError(f"{op} has no kernel {name!r}; {hint}")
    try:
        return _resolve(_kernels(op)[name], _ops[op].package if op in _ops else "")()
    except ModuleNotFoundError as error:
        raise NotImplementedError(f"kernel {name!r} cannot load: {package_refusal() or error}") from error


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
    for entry in tuning.find(Path(op).name, problem.tuning_key(), device):
        if entry["kernel"] == kernel.identity if kernel else entry["ordinary"] and entry["kernel"] in library_names(op):
            try:
                winner, text = kernel or find_kernel(op, entry["kernel"]), format_settings(entry["config"])
                return _configured(winner, text, problem, device, f"it was tuned for this problem, in {tuning.path()}")
            except (NotImplementedError, ValueError) as error:
                warnings.warn(f"a tuned config no longer applies, so tune again: {error}", RuntimeWarning, stacklevel=2)
    return None
