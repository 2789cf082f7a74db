"""Files that are not ours: users' kernels, specs, shapes and results, and other packages' folders."""

import codecs
import importlib.util
import os
import re
import traceback
from pathlib import Path

MIB = 2**20
SOURCE_LIMIT = MIB  # of a kernel, a spec, or a list of shapes

_FILE_SELECTOR = re.compile(r"(.*?\.(?:cu|py))\s*(?::([^/]*))?", re.DOTALL)


def is_file(name: str) -> bool:
    """Whether the name of a kernel or an op is a user's file."""
    return name.endswith((".cu", ".py"))


def split_selector(selector: str) -> tuple[str, str]:
    """The name and the settings of "hopper:stages=4". The path of a file may itself hold a colon."""
    found = _FILE_SELECTOR.fullmatch(selector.strip())
    name, settings = found.groups("") if found else selector.partition(":")[::2]
    return name.strip(), settings.strip()


def stamp(selector: str) -> tuple[int, ...] | None:
    """Changes when the file that `selector` names does, so that no cache outlives an edit."""
    if not is_file(name := split_selector(selector)[0]):
        return None
    try:
        facts = Path(name).stat()
    except OSError:
        return None
    return facts.st_dev, facts.st_ino, facts.st_mtime_ns, facts.st_size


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
    lines = [frame.lineno for frame in frames if Path(frame.filename) == path.resolve()]
    lines += [error.lineno] if isinstance(error, SyntaxError) else []
    return (f"{path}:{lines[-1]}: " if lines else "") + f"{type(error).__name__}: {error}"
