"""Whether a graph can stand for some code. It cannot if the code does, or asks, what no graph of ATen ops holds.

A trace runs once, on fake tensors, below autograd and on another thread. So it would lose a write to anything but a
tensor, and would fix for good the answer to a question about autograd, a tensor's class or the state of the process.
"""

import dis
import functools
import itertools
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from warpsmith.nn.reads import Reads, codes_of, home_of

_UNTRACED = {
    *("register_hook", "retain_grad", "requires_grad", "grad_fn", "grad", "is_leaf", "is_inference"),  # of autograd
    *("stride", "is_contiguous", "data_ptr", "storage_offset"),  # of memory
    *("Parameter", "backends", "suppress"),
}
_IMPURE_BUILTINS = {"print", "open", "input", "eval", "exec", "globals", "id", "type", "callable", "setattr", "delattr"}
_PURE_MODULES = {"abc", "builtins", "collections", "contextlib", "copy", "dataclasses", "enum", "functools", "inspect"}
_PURE_MODULES |= {"itertools", "logging", "math", "numbers", "operator", "re", "types", "typing", "warnings"}

_QUERY = re.compile(r"_?(is|are|get|current)_")  # how PyTorch names the functions that read its state
# These are about an argument, or about a mode that the trace has too or in which nothing is traced.
_SETTLED = {"is_tensor", "is_floating_point", "is_complex", "is_available", "is_grad_enabled", "is_autocast_enabled"}
_SETTLED |= {"is_autocast_cpu_enabled", "get_autocast_dtype", "get_autocast_cpu_dtype", "get_autocast_gpu_dtype"}
_SETTLED |= {"is_compiling", "is_dynamo_compiling", "is_exporting", "is_scripting"}


def impurity(reads: Reads) -> str | None:
    """Why no graph can stand for the code that was reached, or None."""
    return min(_impurities(reads), default=None)


def _impurities(reads: Reads) -> Iterator[str]:
    for name in reads.names & _UNTRACED:
        yield f"it uses {name}"
    for function in reads.functions:
        yield from _deeds(function.__code__)
    for _, x in reads.seen.values():
        if isinstance(x, types.FunctionType | types.BuiltinFunctionType | type) and _reads_state(x):
            yield f"it calls {x.__name__}"


def _reads_state(x: Any) -> bool:
    home = home_of(x)
    if home == "torch":
        return bool(_QUERY.match(x.__name__)) and x.__name__ not in _SETTLED
    return home in sys.stdlib_module_names and home.lstrip("_") not in _PURE_MODULES


@functools.lru_cache(4096)
def _deeds(code: types.CodeType) -> set[str]:
    found = set()
    is_constructor = code.co_name in ("__init__", "__post_init__")
    for inner in codes_of(code):
        for step, following in itertools.pairwise(dis.get_instructions(inner)):
            writes = step.opname.startswith(("STORE_", "DELETE_"))
            is_outside = step.opname.endswith("_GLOBAL") or step.argval in code.co_freevars
            if writes and (is_outside or (step.opname.endswith("_ATTR") and not is_constructor)):
                found.add(f"it writes to {step.argval}")
            elif step.opname == "LOAD_GLOBAL" and step.argval in _IMPURE_BUILTINS:
                found.add(f"it calls {step.argval}")
            elif step.opname == "PUSH_EXC_INFO" and _catches_ours(inner, following):
                found.add("it catches exceptions, which fake tensors raise where real ones do not")
    return found


def _catches_ours(code: types.CodeType, first: dis.Instruction) -> bool:
    """`first` begins a handler, which is a bare `except` if that drops the exception unread."""
    is_broad = not {"BaseException", "Exception", "RuntimeError"}.isdisjoint(code.co_names)
    return first.opname == "POP_TOP" or (first.opname == "LOAD_GLOBAL" and is_broad)
