"""The headers of CUDA C++ code: where ours are, and a user's in a form that the compilers can read."""

import codecs
import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from warpsmith.runtime import files

_PACKAGE = Path(__file__).parents[2]
OURS = _PACKAGE / "primitives" / "include"

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class Staged(NamedTuple):
    folder: Path  # in which the compiler is to look for what lies beside the file
    digests: list[str]  # of the headers that the file reads, for the cache


@contextlib.contextmanager
def staged(path: Path, ask_compiler: Callable[[Path], list[Path]]) -> Iterator[Staged]:
    """The headers of the file at `path`. `ask_compiler` lists them, given the folder to take for the file's own.

    NVRTC rejects a byte order mark, and ptxas a quote in a file's name. Clean copies of such headers are compiled
    in their stead, in a temporary mirror of the file system. Each may turn out to include more.
    """
    with contextlib.ExitStack() as cleanup:
        mirror, folder = None, path.parent
        copied: set[Path] = set()
        while True:
            listed = ask_compiler(folder)
            originals = [_original(header, mirror) for header in listed]
            unreadable = {header for header in originals if header.is_file() and _needs_copy(header)} - copied
            if not unreadable:
                break
            mirror = mirror or Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            folder = _mirrored(path.parent, mirror)
            for header in unreadable:
                copy = _mirrored(header.parent, mirror) / header.name
                copy.unlink(missing_ok=True)  # the link to the original
                copy.write_text(located(files.read_text(header, files.DATA_LIMIT), header), encoding="utf-8")
            copied |= unreadable
        files.watch(path, [header for header in originals if not header.is_relative_to(_PACKAGE)])
        yield Staged(folder, [digest(header) for header in originals if header.is_file()])


def of_library_kernel(path: Path) -> list[Path]:
    """All that the file can include, if it is one of the ops' own."""
    is_ours = path.is_relative_to(_PACKAGE / "ops")
    return sorted([*OURS.rglob("*.cuh"), *path.parent.glob("*.cuh")]) if is_ours else []


def _original(header: Path, mirror: Path | None) -> Path:
    if mirror and header.is_relative_to(mirror):
        header = Path(header.anchor, header.relative_to(mirror))
    # Only the system knows where ".." leads from a folder that is a link.
    return header.parent.resolve() / header.name if ".." in header.parts else header


def _needs_copy(header: Path) -> bool:
    with header.open("rb") as file:
        return '"' in str(header) or file.read(3).startswith(_MARKS)


def _mirrored(folder: Path, mirror: Path) -> Path:
    """The folder's twin under `mirror`. It and its parents are real folders, of links to what the originals hold."""
    for original in [*reversed(folder.parents), folder]:
        twin = mirror / original.relative_to(original.anchor)
        if twin.is_symlink():
            twin.unlink()
        twin.mkdir(exist_ok=True)
        with contextlib.suppress(OSError):  # a folder that may be passed through but not listed
            for name in {entry.name for entry in original.iterdir()} - {entry.name for entry in twin.iterdir()}:
                (twin / name).symlink_to(original / name)
    return twin


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def portable_name(path: Path) -> str:
    """Our own files are named from the package, so that a cache serves wherever that is installed."""
    return str(path.relative_to(_PACKAGE) if path.is_relative_to(_PACKAGE) else path)


def located(text: str, path: Path) -> str:
    """The text, such that a compiler's messages name `path` whatever file it is read from."""
    name = files.plain_name(path).replace("\\", "\\\\")
    return f'#line 1 "{name}"\n{text}'


def is_debugging() -> bool:
    """Whether kernels are to be built for cuda-gdb."""
    return os.environ.get("WARPSMITH_DEBUG", "0") not in ("", "0")
