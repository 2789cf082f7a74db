"""Compiles Triton and Gluon to a Binary, by the same path with a GPU or without.

It runs Triton's stages itself, where `triton.compile` would need a second cache folder and would
throw away what ptxas says about registers, spills and wgmma.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton
import triton.language as tl
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, ptx_get_version
from triton.compiler.code_generator import ASTFunction
from triton.compiler.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.runtime.jit import JITCallable

from warpsmith.runtime import ahead, cache
from warpsmith.runtime.arguments import Const, Parameter, Signature
from warpsmith.runtime.binary import Binary, CompileError
from warpsmith.runtime.device import Device
from warpsmith.runtime.dispatch import mode

# The interpreter rewrites `triton.language` while it runs, so it and the compiler take turns.
language_lock = threading.RLock()

# Stands for bool where Triton's own launcher would pass it, as truth values. Our kernels take bools as bytes.
TRUTHS: torch.dtype = torch.uint1  # type: ignore[attr-defined]

TYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
    torch.bool: tl.int8,
    TRUTHS: tl.int1,
    torch.int8: tl.int8,
    torch.int16: tl.int16,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
    torch.uint8: tl.uint8,
    torch.uint16: tl.uint16,
    torch.uint32: tl.uint32,
    torch.uint64: tl.uint64,
}

_REVISION = 1  # raise it when a change here or in Binary alters what the cache should hold
_failures: dict[str, tuple[Any, ...]] = {}  # or each new shape would spend seconds to fail again


def compile_triton(function: Any, signature: Signature, options: dict[str, Any], device: Device) -> Binary:
    ptxas = _ptxas_for(device)
    options = options | {"enable_fp_fusion": True, "ptx_version": ptx_get_version(ptxas.version)}
    source = _sources([function, *_functions_in(signature)])
    compiler = (_REVISION, triton.__version__, ptxas.version, get_cache_invalidating_env_vars())
    identity = repr((source, signature, sorted(options.items()), device.arch, compiler))

    def build() -> bytes:
        with language_lock:
            tree = _source(function, signature)
        # The program goes on during a rehearsal, and a process that it starts must get the real stderr.
        with contextlib.nullcontext() if mode.rehearsing else _diagnostics_caught(function.__name__, device.arch):
            ptx, facts = _lower(tree, options, device.arch)
        if facts["global_scratch_size"]:
            raise NotImplementedError(f"{facts['name']} needs Triton's global scratch memory")
        cubin, log = _assemble(ptx, ptxas, device.arch)
        boxes = [(box["block_size"], box["swizzle"]) for box in facts["tensordesc_meta"] or ()]
        threads = 32 * facts["num_warps"]
        return Binary(facts["name"], threads, facts["shared"], boxes, ptx, log, cubin).to_bytes()

    if identity not in _failures:
        try:
            return Binary.from_bytes(cache.fetch(identity, build))
        except CompileError as error:
            if not ahead.is_in_background():  # where a Ctrl-C that ends ptxas looks like a fault in the code
                _failures[identity] = error.args
            raise
    raise CompileError(*_failures[identity])


class _Stderr:
    """The process's stderr, sent to a file for as long as any thread compiles."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.has_failure = False

    def open(self) -> int:
        """Returns where this thread's part of the file starts."""
        with self.lock:
            if not self.users:
                self.log = tempfile.TemporaryFile()  # noqa: SIM115
                self.original = os.dup(2)
                self.has_failure = False
                os.dup2(self.log.fileno(), 2)
            self.users += 1
            return os.fstat(self.log.fileno()).st_size

    def read(self, start: int) -> str:
        return os.pread(self.log.fileno(), os.fstat(self.log.fileno()).st_size, start).decode(errors="replace")

    def close(self) -> None:
        with self.lock:
            self.users -= 1
            if self.users:
                return
            os.dup2(self.original, 2)
            os.close(self.original)
            with self.log:
                if not self.has_failure:
                    sys.stderr.write(self.read(0))  # warnings, and whatever other threads wrote meanwhile


_stderr = _Stderr()


@contextlib.contextmanager
def _diagnostics_caught(name: str, arch: int) -> Iterator[None]:
    """A pass that fails writes the whole module to the process's stderr. Only its first error is worth reading."""
    start = _stderr.open()
    try:
        yield
    except (RuntimeError, triton.CompilationError) as error:
        _stderr.has_failure = True
        cause = next((line.strip() for line in _stderr.read(start).splitlines() if "error: " in line), str(error))
        raise CompileError(f"Triton {triton.__version__} cannot compile {name} for sm_{arch}: {cause}") from error
    finally:
        _stderr.close()


@contextlib.contextmanager
def _nested_constants_kept() -> Iterator[None]:
    """Triton types a tuple argument before it has filled in the constants of the tuples inside it.

    Loops rebuild their variables from those types, and such a constant would come out as None.
    """

    def retyped(node: Any) -> Any:
        if isinstance(node, tl.tuple):
            node.type = tl.tuple_type([retyped(member).type for member in node.values], node.type.fields)
        return node

    original = ASTFunction.deserialize
    ASTFunction.deserialize = lambda function, *arguments: retyped(original(function, *arguments))
    try:
        yield
    finally:
        ASTFunction.deserialize = original


def _functions_in(node: Any) -> list[Any]:
    """A kernel can be given Triton functions as constants."""
    if isinstance(node, Const):
        return [node.value] if isinstance(node.value, triton.JITFunction) else []
    return [] if isinstance(node, Parameter) else [one for member in node for one in _functions_in(member)]


def _sources(functions: list[Any]) -> list[str]:
    """All that a kernel's code depends on: its text, and the helpers, constants and tuples that it names.

    Triton's `cache_key` leaves out the tuples, and depends on which helper happened to be hashed first.
    """
    found = []
    for function in functions:  # which grows
        found.append(function.src)
        words = dict.fromkeys(re.findall(r"\w+", function.src))
        scopes = [function.fn.__globals__]
        scopes += [vars(x) for x in map(scopes[0].get, words) if isinstance(x, ModuleType)]
        for scope in (scope for scope in scopes if not scope["__name__"].startswith("triton.")):
            for word, value in ((word, scope.get(word)) for word in words):
                if isinstance(value, JITCallable) and all(value is not x for x in functions):
                    functions.append(value)
                elif isinstance(value, tl.constexpr):
                    found.append(f"{word} = {value.value!r}")
                elif isinstance(value, type) and issubclass(value, tuple):
                    found.append(f"{word}{getattr(value, '_fields', '')}")
    return found


def _ptxas_for(device: Device) -> Any:
    """Triton ships two assemblers, and a driver loads no code from a later major version of CUDA."""
    for ptxas in (get_ptxas(device.arch), knobs.nvidia.ptxas):
        if device.cuda_major is None or int(ptxas.version.split(".")[0]) <= device.cuda_major:
            return ptxas
    raise RuntimeError(
        f"Triton {triton.__version__} assembles for CUDA {ptxas.version}, but the driver loads only "
        f"CUDA {device.cuda_major}: update the driver, or set TRITON_PTXAS_PATH to an older ptxas"
    )


def _source(function: Any, signature: Signature) -> ASTSource:
    constants: dict[tuple[int, ...], Any] = {}
    hints: dict[tuple[int, ...], Any] = {}

    def spell(node: Any, path: tuple[int, ...]) -> Any:
        if isinstance(node, Const):
            constants[path] = node.value
            return "constexpr"
        if not isinstance(node, Parameter):
            return tuple.__new__(type(node), [spell(member, (*path, i)) for i, member in enumerate(node)])
        if node.multiple_of > 1:
            hints[path] = [["tt.divisibility", node.multiple_of]]
        dtype = TYPES[node.dtype]
        if node.kind == "tiled":
            layout = NVMMASharedLayout.get_default_for(list(node.block), dtype)
            return f"tensordesc<{dtype.mangle()}{list(node.block)},{layout!r}>"
        name = f"{'i' if dtype.is_int_signed() else 'u'}{dtype.primitive_bitwidth}" if dtype.is_int() else dtype.name
        return f"*{name}" if node.kind == "pointer" else name

    types = dict(zip(function.arg_names, spell(signature, ()), strict=True))
    return (GluonASTSource if function.is_gluon() else ASTSource)(function, types, constants, hints)


def _lower(source: ASTSource, settings: dict[str, Any], arch: int) -> tuple[str, dict[str, Any]]:
    """The PTX of `source`, and what the stages found out about it."""
    target = GPUTarget("cuda", arch, 32)
    backend = make_backend(target)
    options = backend.parse_options(settings)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    del stages["cubin"]

    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    with language_lock, _nested_constants_kept():
        hooks = backend.get_codegen_implementation(options)
        code = source.make_ir(target, options, hooks, backend.get_module_map(), context)
    facts = {"target": target, **vars(options)}
    for stage in stages.values():  # these are C++, and other threads may run meanwhile
        code = stage(code, facts)
    return code, facts


def _assemble(ptx: str, ptxas: Any, arch: int) -> tuple[bytes, str]:
    flags = ["-v", "-lineinfo", f"--gpu-name=sm_{arch}{'a' if arch >= 90 else ''}"]
    if int(ptxas.version.split(".")[0]) >= 13:
        flags.append("--regAllocOptLevel=2")  # as Triton does, to avoid a fault in that release's allocator
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        result = subprocess.run([ptxas.path, *flags, source, "-o", cubin], capture_output=True, text=True)
        if result.returncode:
            raise CompileError(f"ptxas failed for sm_{arch}:\n{result.stderr}")
        return cubin.read_bytes(), result.stderr
