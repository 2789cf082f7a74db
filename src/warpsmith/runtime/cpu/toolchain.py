"""Builds a CUDA C++ kernel for the CPU with g++, and reads symbols and source lines back from the result."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from warpsmith.runtime import cache
from warpsmith.runtime.binary import CompileError
from warpsmith.runtime.cuda import headers

SHARED_ALIGNMENT = 2**17  # more than a static __shared__ array may hold

INCLUDE, _MACHINE = Path(__file__).with_name("include"), Path(__file__).with_name("machine")
_TOOLS = ("g++", "nm", "addr2line")
_COMMON = ("-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-strict-aliasing", "-w")
# Fortified and protected jumps refuse to go from one stack to another.
_UNTRACED = ("-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none")
# addr2line misnames the first file of DWARF 5.
_TRACED = (
    *(
        "-O0",
        "-g1",
        "-gdwarf-4",
        "-fsanitize=thread,integer-divide-by-zero",
        "--param=tsan-instrument-func-entry-exit=0",
        "-fno-gnu-unique",
    ),
    "-fno-threadsafe-statics",
    f"-DEMULATOR_SHARED_ALIGNMENT={SHARED_ALIGNMENT}",
)
_EMPTY_HEADERS = ("cuda.h", "cublas_v2.h", "device_launch_parameters.h")

_ATTRIBUTE = r"(?:__align__|alignas)\(\w+\)\s*"
_EXTERN_SHARED = re.compile(rf"extern\s+(?:{_ATTRIBUTE})?__shared__\s+(?:{_ATTRIBUTE})?([^;]+?)\s*\b(\w+)\s*\[\s*\]")


class EmulationError(CompileError):
    """g++ rejects the kernel: for a mistake, or for something of CUDA that the emulator lacks."""


class Symbol(NamedTuple):
    name: str
    offset: int
    size: int
    writable: bool


@functools.cache
def fault() -> str | None:
    """What keeps CUDA C++ from being emulated, or None."""
    if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
        return f"the emulator needs {' and '.join(missing)}: install your system's g++ package"
    if "Free Software Foundation" not in _version() or int(_run("g++", "-dumpversion").split(".")[0]) < 11:
        return f"the emulator needs GCC 11 or later, and g++ is {_version().splitlines()[0]}"
    return None


def build(text: str, path: Path, entry: str) -> bytes:
    """A shared library that holds the kernel `entry` of `text`, and the machine that runs it."""
    if reason := fault():
        raise NotImplementedError(reason)
    # Dynamic shared memory is an array that nobody defines. Here it becomes another name for the machine's.
    kernel = _EXTERN_SHARED.sub(r"extern \1 \2[] asm(" + '"emulator_dynamic_shared")', text)
    source = (
        f'#include "cuda_runtime.h"\n{headers.located(kernel, path)}\n'
        f'extern "C" void emulator_entry(void** arguments) {{ emulator::call({entry}, arguments); }}\n'
    )
    included = headers.reached(source, path.parent, [INCLUDE, headers.OURS])

    def compile_and_link() -> bytes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for header in _EMPTY_HEADERS:
                (folder / header).touch()
            (folder / "kernel.cpp").write_text(source, encoding="utf-8")
            (folder / "machine.o").write_bytes(_machine())
            search = [f"-I{place}" for place in (INCLUDE, headers.OURS, folder, path.parent)]
            try:
                _run("g++", *_COMMON, *_TRACED, *search, "-c", "kernel.cpp", folder=folder)
                _run("g++", "-shared", "-Wl,-z,defs", "kernel.o", "machine.o", "-o", "kernel.so", folder=folder)
            except subprocess.CalledProcessError as error:
                raise EmulationError(
                    f"{path.name} does not compile for the emulator:\n{error.stderr.strip()}"
                ) from None
            return (folder / "kernel.so").read_bytes()

    return cache.fetch(repr((source, included, _TRACED, _machine_identity())), compile_and_link)


def symbols(library: Path) -> list[Symbol]:
    """Its variables and functions, with their offsets from where it is loaded."""
    listing = _run("nm", "--demangle", "--print-size", "--defined-only", library)
    rows = re.findall(r"^([0-9a-f]+) ([0-9a-f]+) (\w) (.*)", listing, re.MULTILINE)
    return [Symbol(name, int(at, 16), int(size, 16), kind in "bBdDvVu") for at, size, kind, name in rows]


def source_lines(library: Path, offsets: Iterable[int]) -> dict[int, str]:
    """The "file:line" of each. For code that one of our headers inlined, it is the line that called that."""
    # An offset is where a call returns to, which may already be the next line.
    listing = _run("addr2line", "--addresses", "--inlines", "-e", library, *(hex(one - 1) for one in offsets), "0")
    lines = {}
    for address, frames in re.findall(r"^0x(\w+)\n((?:(?!0x).*\n)+)", listing, re.MULTILINE):
        places = re.findall(r"^(.*):(\d+)", frames, re.MULTILINE) or [("?", "0")]
        theirs = [place for place in places if not re.search(r"/(primitives|cpu)/include/", place[0])]
        file, line = (theirs or places)[0]
        lines[int(address, 16) + 1] = f"{Path(file).name}:{line}"
    return lines


def _machine() -> bytes:
    def compile_machine() -> bytes:
        with tempfile.TemporaryDirectory() as name:
            unit = "".join(f'#include "{file.name}"\n' for file in sorted(_MACHINE.glob("*.cpp")))
            Path(name, "machine.cpp").write_text(unit)
            _run(
                "g++",
                *_COMMON,
                *_UNTRACED,
                f"-I{INCLUDE}",
                f"-I{_MACHINE}",
                "-c",
                "machine.cpp",
                folder=name,
            )
            return Path(name, "machine.o").read_bytes()

    return cache.fetch(_machine_identity(), compile_machine)


@functools.cache
def _machine_identity() -> str:
    files = [INCLUDE / "emulator.h", *sorted(_MACHINE.iterdir())]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return repr((digest, _COMMON, _UNTRACED, _version(), os.uname().machine))


@functools.cache
def _version() -> str:
    return _run("g++", "--version")


def _run(*command: str | Path, folder: str | Path | None = None) -> str:
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True, errors="replace").stdout
