"""Runs a user's `.py` file, which imports the modules beside it and never another folder's of the same name.

Python has one table of modules for a process. So a folder's modules are in `sys.modules`, and the folder is on
`sys.path`, only while code from one of its files runs.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import itertools
import linecache
import os
import pkgutil
import site
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from warpsmith.runtime import files

PREFIX = "warpsmith_user_"  # of the name of each file's module

_lock = threading.RLock()
_folders: dict[Path, "_Folder"] = {}


class UserModule:
    """`names` is what the file defines. Call its functions inside `running()`, since they may import too.

    It may also import from `places`, and from the package that it lies in.
    """

    def __init__(self, path: Path, text: str, places: Sequence[Path] = ()) -> None:
        if path.parent not in _folders or _folders[path.parent].is_stale():
            _folders[path.parent] = _Folder(path.parent)
        self._path, self._folder = path, _folders[path.parent]
        packages = list(itertools.takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
        if packages and not str(path).startswith(_sites()):
            places = [*places, packages[-1].parent]
        self._folder.find_neighbours(places)
        digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
        module = types.ModuleType(PREFIX + digest)
        module.__file__ = str(path)
        module.__package__ = ".".join(folder.name for folder in reversed(packages))
        sys.modules[module.__name__] = module
        self.names: dict[str, Any] = vars(module)
        with self.running():
            exec(_compile(text, path), self.names)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with _lock, self._folder.installed():
                yield
        finally:
            files.watch(self._path, self._folder.sources)


class _Folder:
    """The modules that a folder's files have imported: from beside them, or from places that they put on the path."""

    def __init__(self, path: Path) -> None:
        self.sources: dict[Path, files.Version] = {}
        self._path = str(path)
        self._places = [self._path]  # and those that its files have put on the path
        self._modules: dict[str, types.ModuleType] = {}
        self._neighbours: set[str] = set()

    def is_stale(self) -> bool:
        return any(files.version(source) != version for source, version in self.sources.items())

    def find_neighbours(self, places: Sequence[Path]) -> None:
        self._places = list(dict.fromkeys([*self._places, *map(str, places)]))
        self._neighbours = {module.name for module in pkgutil.iter_modules([self._path])}

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """As a finder on `sys.meta_path`: a neighbour comes before all but the installed packages."""
        if not self._is_neighbour(name):
            return None
        spec = PathFinder.find_spec(name, path or [self._path])
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _SourceLoader(name, spec.origin)
        return spec

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        packages = self._neighbours | self._modules.keys()
        displaced = {}
        if any(self._is_displaced(name) for name in packages):
            displaced = {name: sys.modules.pop(name) for name in list(sys.modules) if self._is_displaced(name)}
        borrowed = [name for name in self._modules if name not in sys.modules]
        sys.modules.update({name: self._modules[name] for name in borrowed})
        count, last, path = len(sys.modules), next(reversed(sys.modules)), list(sys.path)
        lent = [place for place in self._places if place not in path]
        sys.path += lent
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            if sys.path != path + lent:  # an installed package may extend the path too, and needs that to last
                added = [place for place in sys.path if place not in path and not str(place).startswith(_sites())]
                self._places = list(dict.fromkeys([*self._places, *added]))
            installed = [place for place in sys.path if place not in path and place not in self._places]
            sys.path[:] = path + installed
            if len(sys.modules) != count:
                names = list(sys.modules)
                borrowed += self._adopt(names[names.index(last) + 1 :] if last in names else names)
            for name in borrowed:
                sys.modules.pop(name, None)
            sys.modules.update(displaced)

    def _is_neighbour(self, name: str) -> bool:
        package = name.partition(".")[0]
        return package in self._neighbours and not _is_installed(package)

    def _is_displaced(self, name: str) -> bool:
        """Whether a module of this name is imported, and comes from somewhere else."""
        package = name.partition(".")[0]
        return (
            name in sys.modules
            and (package in self._modules or self._is_neighbour(package))
            and not self._holds(sys.modules[name], name)
        )

    def _holds(self, module: Any, name: str) -> bool:
        """Whether it is one of this folder's. Reading its attributes could make a lazy module load."""
        if name in self._modules and module is self._modules[name]:
            return True
        own = getattr(module, "__dict__", {})
        origin = Path(own.get("__file__") or next(iter(own.get("__path__", ())), "")).absolute()
        package = name.partition(".")[0]
        homes = [Path(place).absolute() for place in self._places]
        tops = [origin.relative_to(home).parts[:1] for home in homes if origin.is_relative_to(home)]
        return any(part.partition(".")[0] == package for top in tops for part in top)

    def _adopt(self, imported: Sequence[str]) -> list[str]:
        names = [
            name
            for name in imported
            if self._holds(sys.modules[name], name) and not _is_installed(name.partition(".")[0])
        ]
        for name in names:
            module = self._modules[name] = sys.modules[name]
            if source := getattr(module, "__file__", None):
                self.sources[Path(source)] = files.version(Path(source))
        return names


class _SourceLoader(SourceFileLoader):
    """Uses no bytecode, whose check misses an edit that keeps a file's size and comes within the same second."""

    def get_code(self, fullname: str) -> types.CodeType:
        return _compile(importlib.util.decode_source(self.get_data(self.path)), Path(self.path))


def _compile(text: str, path: Path) -> types.CodeType:
    """Triton reads a kernel's source through linecache, and puts its file's name in the PTX."""
    name = files.plain_name(path)
    linecache.cache[name] = (len(text), None, [f"{line}\n" for line in text.split("\n")], name)
    return compile(text, name, "exec", dont_inherit=True)


@functools.cache
def _sites() -> tuple[str, ...]:
    return *site.getsitepackages(), site.getusersitepackages()


@functools.cache
def _is_installed(package: str) -> bool:
    if package in sys.stdlib_module_names or package in ("__main__", "warpsmith"):
        return True
    spec = PathFinder.find_spec(package, _sites())
    return bool(spec and spec.origin) or any(importlib.metadata.distributions(name=package))
