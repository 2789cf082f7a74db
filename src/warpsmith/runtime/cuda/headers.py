"""Where the headers of CUDA C++ code are, and which of them a file depends on."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
OURS = _PACKAGE / "primitives" / "include"

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*([<"])([^>"]+)', re.MULTILINE)


def portable_name(path: Path) -> str:
    """Our own files are named from the package, so that a cache serves wherever that is installed."""
    return str(path.relative_to(_PACKAGE) if path.is_relative_to(_PACKAGE) else path)


def reached(text: str, folder: Path, search: Sequence[Path]) -> list[str]:
    """The text of each header that `text` includes, at any depth, from its `folder` or from `search`."""

    @functools.cache
    def find(name: str, places: tuple[Path, ...]) -> Path | None:
        return next((path.resolve() for place in places if (path := place / name).is_file()), None)

    seen: set[Path] = set()
    files = [(text, folder)]
    for content, beside in files:  # which grows
        for bracket, name in _includes(content):
            places = [beside, *search] if bracket == '"' else search
            path = find(name, tuple(places))
            if path is not None and path not in seen:
                seen.add(path)
                files.append((path.read_text(encoding="utf-8", errors="replace"), path.parent))
    return [content for content, _ in files[1:]]


@functools.lru_cache(maxsize=4096)
def _includes(text: str) -> list[tuple[str, str]]:
    return _INCLUDE.findall(text)


def located(text: str, path: Path) -> str:
    """The text, such that a compiler's messages name `path` whatever file it is read from."""
    escaped = str(path).replace("\\", "\\\\").replace('"', '\\"')
    return f'#line 1 "{escaped}"\n{text}'


def is_debugging() -> bool:
    """Whether kernels are to be built for cuda-gdb."""
    return os.environ.get("WARPSMITH_DEBUG", "0") not in ("", "0")
