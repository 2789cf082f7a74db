"""Files that are not ours: users' kernels, specs, shapes and results, and other packages' folders."""

import codecs
import collections
import importlib.util
import json
import os
import re
import time
import traceback
from collections.abc import Collection
from pathlib import Path
from typing import Any

MIB = 2**20
SOURCE_LIMIT = MIB  # of a kernel, a spec, or a list of shapes
DATA_LIMIT = 64 * MIB  # of a header, a results file, or the tuning store

_DEEPEST_JSON = 32
_FEW_FILES, _LOOK_SECONDS = 32, 0.5
_SUFFIXES = (".cu", ".cuh", ".cpp", ".py")
_FILE = rf"(.*?(?:{'|'.join(map(re.escape, _SUFFIXES))}))"
_FILE_SELECTOR = re.compile(rf"{_FILE}\s*(?::([^/]*))?", re.DOTALL)
_CALL = re.compile(rf"{_FILE}::(.+)", re.DOTALL)

Version = tuple[int, ...]  # a file's device, inode, times and size; empty if it is missing

# For a user's file, by its device and inode: the headers or modules that it uses, and how often they have changed.
_used: dict[Version, dict[Path, Version]] = {}
_edits: collections.Counter[Version] = collections.Counter()
_next_look: dict[Version, float] = {}


def is_file(name: str) -> bool:
    """Whether the name of a kernel or an op is a user's file."""
    return split_call(name)[0].endswith(_SUFFIXES)


def split_call(name: str) -> tuple[str, str]:
    """The file and the call of "kernels.cu::add<<<1, 32>>>(x, y, out)". Most names have no call."""
    found = _CALL.fullmatch(name)
    return (found[1], found[2].strip()) if found else (name, "")


def split_selector(selector: str) -> tuple[str, str]:
    """The name and the settings of "hopper:stages=4". The path of a file may itself hold a colon."""
    if _CALL.fullmatch(selector):
        return selector.strip(), ""
    found = _FILE_SELECTOR.fullmatch(selector.strip())
    name, settings = found.groups("") if found else selector.partition(":")[::2]
    return name.strip(), settings.strip()


def version(path: Path) -> Version:
    try:
        facts = path.stat()
    except OSError:
        return ()
    return facts.st_dev, facts.st_ino, facts.st_mtime_ns, facts.st_ctime_ns, facts.st_size


def watch(path: Path, used: Collection[Path]) -> None:
    """From now on, an edit to one of the files in `used` changes the stamp of `path`."""
    if used:
        known = _used.setdefault(version(path)[:2], {})
        known.update({one: version(one) for one in used if one not in known})


def stamp(selector: str) -> tuple[int, ...] | None:
    """Changes when the file that `selector` names does, or one that it uses, so that no cache outlives an edit."""
    if not is_file(name := split_selector(selector)[0]):
        return None
    own = version(Path(split_call(name)[0]))
    inode = own[:2]
    if inode in _used and _has_changed(inode):
        _used.pop(inode, None)
        _edits[inode] += 1
    return *own, _edits[inode]


def _has_changed(inode: Version) -> bool:
    """Looking at all of a library such as CUTLASS takes milliseconds, which is too long to do at every call."""
    used = list(_used.get(inode, {}).items())
    if len(used) > _FEW_FILES:
        if time.monotonic() < _next_look.get(inode, 0):
            return False
        _next_look[inode] = time.monotonic() + _LOOK_SECONDS
    return any(version(one) != known for one, known in used)


def read_text(path: Path, limit: int = SOURCE_LIMIT) -> str:
    """Raises ValueError, with the reason, unless it is a text file of at most `limit` bytes."""
    try:
        if not path.is_file():
            raise ValueError(f"{path} is not a file" if path.exists() else f"there is no file {path}")
        if (size := path.stat().st_size) > limit:
            raise ValueError(f"{path} has {size:,} bytes, and the limit for such a file is {limit // MIB} MiB")
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return path.read_text(encoding="utf-16" if wide else "utf-8-sig", errors="replace")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path, limit: int) -> Any:
    """Raises ValueError, with the reason, unless it is JSON that is shallow enough to be written again."""
    text = read_text(path, limit)
    too_deep = f"{path} is nested more than {_DEEPEST_JSON} deep"
    try:
        content = json.loads(text)
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error})") from None
    level = [content]
    for _ in range(_DEEPEST_JSON):
        parents = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        level = [child for parent in parents for child in parent]
    if level:
        raise ValueError(too_deep)
    return content


def plain_name(path: Path) -> str:
    """For a compiler's line information, in which ptxas takes no quote and Triton nothing but Unicode."""
    return os.fsencode(path).decode(errors="replace").replace('"', "'").replace("\n", " ")


def c_locale() -> dict[str, str]:
    """The environment for a tool whose words and numbers we read."""
    return {**os.environ, "LC_ALL": "C"}


def user_path(variable: str, xdg_variable: str, xdg_default: str, *parts: str) -> Path:
    """What the environment's `variable` names, or else our place in one of the user's standard folders."""
    path = Path(os.environ.get(variable) or Path(os.environ.get(xdg_variable) or xdg_default, "warpsmith", *parts))
    try:
        return path.expanduser()
    except RuntimeError:  # this user has no home, as in some containers
        return Path("/nonexistent", *path.parts[1:])


def package_folders(name: str) -> list[Path]:
    """Where an installed package lies, without importing it. There are none if it is missing."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def describe(error: BaseException, path: Path) -> str:
    """An exception in a line or two, with the last line of the user's file that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == plain_name(path.resolve())]
    lines += [error.lineno] if isinstance(error, SyntaxError) else []
    return (f"{path}:{lines[-1]}: " if lines else "") + f"{type(error).__name__}: {error}"
