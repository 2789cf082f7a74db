"""Reads what the commands share: which kernels, dtypes, shapes and suites."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from warpsmith.runtime import files, registry
from warpsmith.runtime.kernel import parse_settings
from warpsmith.runtime.spec import Spec

Name = str | os.PathLike[str]
Names = Name | Sequence[Name] | None
Shapes = Name | Sequence[Name | int | Sequence[int]] | None
Progress = Callable[[int, int, str], None]  # is told how many are done, of how many, and what comes next

LARGEST_SIZE = 2**40
_MOST_SIZES = 1000
_DTYPE_NAMES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
_TRUTHS = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)


def listed(names: Names) -> list[str]:
    return [os.fspath(name) for name in ([names] if isinstance(names, str | os.PathLike) else names or ())]


def kernels_of(spec: Spec[Any], kernels: Names) -> list[str]:
    """A missing file, or a misspelt kernel or setting, is reported before any work is done."""
    kernels = listed(kernels) or submission(spec.name)
    for name, settings in map(files.split_selector, kernels):
        try:
            parse_settings(registry.find_kernel(spec.name, name), settings)
        except NotImplementedError:  # it exists but cannot load here, which its result will say
            continue
    return list(dict.fromkeys(kernels))


def submission(op: str) -> list[str]:
    """The solution that lies in a GPU MODE task's own folder, if there is one."""
    task = registry.task_folder(op)
    return [str(task / "submission.py")] if task and (task / "submission.py").is_file() else []


def dtypes_of(dtypes: Names) -> list[str]:
    names = [text.strip().lower().removeprefix("torch.") for text in listed(dtypes)]
    return [_DTYPE_NAMES.get(name, name) for name in names]


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[xX\N{MULTIPLICATION SIGN}]\s*", text.strip())
    if not all(re.fullmatch("[0-9]{1,13}", size) and 0 < int(size) < LARGEST_SIZE for size in sizes):
        raise ValueError(f"--shape takes positive sizes joined by x, such as 4096x4096x4096; got {text!r}")
    return tuple(map(int, sizes))


def shapes_of(shapes: Shapes) -> list[tuple[int, ...]]:
    each = [shapes] if isinstance(shapes, str | os.PathLike) else shapes or ()
    return [parse_shape("x".join(map(str, one)) if isinstance(one, tuple | list) else str(one)) for one in each]


def sweep(text: str) -> list[int]:
    """From `--sizes`: "256,512" is those, "256:4096" doubles from one to the other, and "256:4096:256" steps."""
    sizes: list[int] = []
    for part in text.split(","):
        if not re.fullmatch(r"\s*[1-9]\d{0,11}(\s*:\s*[1-9]\d{0,11}){0,2}\s*", part, re.ASCII):
            raise ValueError(f"--sizes takes N,N,... or FIRST:LAST or FIRST:LAST:STEP; got {text!r}")
        first, *rest = map(int, part.split(":"))
        last = rest[0] if rest else first
        doubling = [first << i for i in range((last // first).bit_length())]
        found = range(first, last + 1, rest[1]) if rest[1:] else doubling
        if not 0 < len(found) <= _MOST_SIZES - len(sizes):
            raise ValueError(f"--sizes must give from 1 to {_MOST_SIZES} sizes, and {part.strip()} gives {len(found)}")
        sizes += found
    return sizes


def size_fields(case: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(case) if field.type is int]


def sizes_of(case: Any) -> tuple[int, ...]:
    return tuple(getattr(case, name) for name in size_fields(case))


def with_fields(case: Any, texts: Mapping[str, str]) -> Any:
    """The case with other values, given as text, for its options. An empty text changes nothing."""
    changes: dict[str, Any] = {}
    for field in dataclasses.fields(case):
        is_option = field.type is not int and field.name != "dtype"
        if not (is_option and (text := texts.get(field.name, "").strip().lower())):
            continue
        if text == "none" and field.default is None:
            changes[field.name] = None
        elif field.type == int | None:
            if not re.fullmatch(r"[1-9]\d{0,11}(\.0)?", text, re.ASCII):
                raise ValueError(f"{field.name} must be a positive whole number, got {texts[field.name]!r}")
            changes[field.name] = int(text.removesuffix(".0"))
        else:
            choices: dict[str, Any] = {one: one for one in field.metadata.get("choices", ())} or _TRUTHS
            if text not in choices:
                raise ValueError(f"{field.name} must be one of {', '.join(choices)}; got {texts[field.name]!r}")
            changes[field.name] = choices[text]
    return dataclasses.replace(case, **changes)
