"""The store of tuned configs. docs/tuning.md describes its format, which every later release must read."""

import contextlib
import contextvars
import functools
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from warpsmith.runtime import files
from warpsmith.runtime.cache import write_atomically
from warpsmith.runtime.device import Device
from warpsmith.runtime.plan_cache import forget_plans

FORMAT = 1

_FIELDS = {"op": str, "gpu": str, "problem": dict, "kernel": str, "config": dict, "ordinary": bool}

_ignored = contextvars.ContextVar("ignored", default=False)

Entry = dict[str, Any]


def path() -> Path:
    return files.user_path("WARPSMITH_TUNING", "XDG_DATA_HOME", "~/.local/share", "tuning.json")


def read() -> list[Entry]:
    """Raises ValueError if the file is damaged, or of a later release."""
    try:
        if not path().exists():
            return []
    except OSError:  # a home that we may not look into holds nothing of ours
        return []
    advice = "repair it, move it away, or set WARPSMITH_TUNING"
    try:
        content = files.read_json(path(), files.DATA_LIMIT)
    except ValueError as error:
        raise ValueError(f"{error}, so it is not a tuning store: {advice}") from None
    with contextlib.suppress(KeyError, TypeError):
        if content["format"] != FORMAT:
            raise ValueError(f"{path()} has tuning format {content['format']!r}, and this release reads {FORMAT}")
        entries = content["records"]
        is_whole = all(isinstance(entry[name], kind) for entry in entries for name, kind in _FIELDS.items())
        if isinstance(entries, list) and is_whole and "environment" not in content:  # which a results file has
            return entries
    raise ValueError(f"{path()} is not a tuning store: {advice}")


def keep(entry: Entry) -> None:
    """Replaces the entry for the same kernel, problem and GPU. All others stay, whoever wrote them."""
    with exclusively():
        entries = [one for one in read() if _place(one) != _place(entry) or one["kernel"] != entry["kernel"]]
        for one in entries:
            one["ordinary"] &= not (entry["ordinary"] and _place(one) == _place(entry))
        lines = ",\n".join(map(json.dumps, [*entries, entry]))
        write_atomically(path(), f'{{"format": {FORMAT}, "records": [\n{lines}\n]}}\n'.encode())
    _index.cache_clear()
    forget_plans()


def check_writable() -> None:
    """Raises ValueError before a search whose winner could not be kept."""
    read()
    try:
        with exclusively():
            return
    except OSError as error:
        raise ValueError(f"cannot write {path()} ({error.strerror}): set WARPSMITH_TUNING to another file") from None


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """In this block and this thread, choices are made as if nothing had been tuned."""
    token = _ignored.set(True)
    try:
        yield
    finally:
        _ignored.reset(token)


def is_empty() -> bool:
    return _ignored.get() or not _index()


def find(op: str, problem: Mapping[str, Any], device: Device) -> list[Entry]:
    """This process reads the store once, when it first makes a plan."""
    return _index().get(_place({"op": op, "gpu": device.name, "problem": problem}), [])


@functools.cache
def _index() -> dict[str, list[Entry]]:
    index: dict[str, list[Entry]] = {}
    try:
        for entry in read():
            index.setdefault(_place(entry), []).append(entry)
    except ValueError as error:
        warnings.warn(f"Warpsmith uses no tuned configs: {error}", RuntimeWarning, stacklevel=2)
    return index


def _place(entry: Mapping[str, Any]) -> str:
    return json.dumps([entry["op"], entry["gpu"], entry["problem"]], sort_keys=True)


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """Two tuners that end together must not lose each other's entries. The lock ends with its process."""
    import fcntl  # late, since Windows has none

    store = Path(os.path.realpath(path()))  # so that every link to it leads to the same lock
    store.parent.mkdir(parents=True, exist_ok=True)
    with store.with_name(f".{store.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
