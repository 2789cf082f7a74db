"""Builds the emulator's C++ with g++: once for each file and kind of CPU, and then from the cache."""

import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from warpsmith.runtime import cache

MACHINE = Path(__file__).with_name("machine")

# A product and a sum must round apart, as PTX has them. A warp's 32 lanes fill this CPU's vectors.
_FLAGS = (
    *("-std=c++20", "-O2", "-ftree-vectorize", "-march=native", "-fPIC", "-fvisibility=hidden", "-pthread"),
    *("-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno"),
)
# Our CUDA runtime's symbols have a version of their own, so code that is linked to it never finds NVIDIA's.
LIBRARY_NAME = "libwarpsmith_cudart.so"
_RUNTIME_FLAGS = (f"-Wl,-soname,{LIBRARY_NAME},--default-symver,-Bsymbolic",)
# Reading these takes most of the time that a file does, so they are compiled once for all.
_COMMON_HEADERS = ("algorithm", "cmath", "machine.h")


@functools.cache
def refusal() -> str | None:
    """What keeps the emulator from being built, or None."""
    if not shutil.which("g++"):
        return "the emulator needs g++: install your system's g++ package"
    version = _compile("--version")
    if "Free Software Foundation" not in version or int(_compile("-dumpversion").split(".")[0]) < 11:
        return f"the emulator needs GCC 11 or later, and g++ is {version.splitlines()[0]}"
    return None


def library(more: Sequence[Path] = (), includes: Sequence[Path] = ()) -> bytes:
    """A shared library of the machine and `more` sources, which may take headers from `includes`."""
    if reason := refusal():
        raise NotImplementedError(reason)
    sources = [*sorted(MACHINE.glob("*.cpp")), *more]
    identities = [_identity(source, includes if source in more else ()) for source in sources]

    link_flags = _RUNTIME_FLAGS if more else ()

    def link() -> bytes:
        with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            build = _Build(Path(name), includes)
            objects = list(pool.map(build.object, sources, identities))
            _compile("-shared", "-pthread", *link_flags, *objects, "-o", Path(name, "library.so"))
            return Path(name, "library.so").read_bytes()

    return cache.fetch(repr((identities, link_flags)), link)


class _Build:
    def __init__(self, folder: Path, includes: Sequence[Path]) -> None:
        self._folder = folder
        self._flags = [*_FLAGS, *(f"-I{place}" for place in (MACHINE, *includes))]
        self._lock = threading.Lock()

    def object(self, source: Path, identity: str) -> Path:
        path = self._folder / f"{source.parent.name}-{source.stem}.o"

        def compile_source() -> bytes:
            _compile(*self._flags, "-include", self._common_header(), "-c", source, "-o", path)
            return path.read_bytes()

        path.write_bytes(cache.fetch(identity, compile_source))
        return path

    def _common_header(self) -> Path:
        header = self._folder / "common.h"
        with self._lock:
            if not header.exists():
                header.write_text("".join(f"#include <{name}>\n" for name in _COMMON_HEADERS))
                _compile(*self._flags, "-xc++-header", header, "-o", f"{header}.gch")
        return header


def _identity(source: Path, includes: Sequence[Path]) -> str:
    headers = sorted({header for folder in (MACHINE, source.parent) for header in folder.glob("*.h")})
    headers += [header for folder in includes for header in sorted(folder.glob("cu*_api.h"))]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in (source, *headers))).hexdigest()
    return repr((digest, _FLAGS, _target()))


@functools.cache
def _target() -> str:
    """The compiler and what "native" means here, since machines may share a cache."""
    macros = sorted(_compile(*_FLAGS, "-dM", "-E", "-xc++", os.devnull).splitlines())
    return hashlib.sha256(repr(macros).encode()).hexdigest()


def _compile(*arguments: str | Path) -> str:
    run = subprocess.run(["g++", *arguments], capture_output=True, text=True, errors="replace")
    if run.returncode:
        raise RuntimeError(f"g++ could not build the emulator:\n{run.stderr.strip()}")
    return run.stdout
