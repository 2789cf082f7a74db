"""Builds a `.cu` file that has its own host code into a shared library, with nvcc."""

import functools
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from warpsmith.runtime import cache, files
from warpsmith.runtime.binary import Binary, CompileError
from warpsmith.runtime.cuda import headers
from warpsmith.runtime.device import Device


class Built(NamedTuple):
    library: bytes
    binaries: list[Binary]  # one for each of its kernels


@functools.cache
def find() -> Path | None:
    """The one that CUDA_HOME names, or that is on the PATH, or that pip installed."""
    from_pip = [str(root / "cu13" / "bin") for root in files.package_folders("nvidia")]
    home = [str(Path(os.environ["CUDA_HOME"], "bin"))] if os.environ.get("CUDA_HOME") else []
    found = shutil.which("nvcc", path=os.pathsep.join([*home, *os.get_exec_path(), *from_pip, "/usr/local/cuda/bin"]))
    return Path(found) if found else None


@functools.cache
def version() -> str | None:
    if (nvcc := find()) is None:
        return None
    found = re.search(r", V([\d.]+)", _run([nvcc, "--version"]).stdout)
    return found[1] if found else None


def refusal(device: Device) -> str | None:
    """What keeps host code from being built for `device`, or None."""
    release = torch.version.cuda if (torch.version.cuda or "").startswith("13.") else "13.0"
    install = f"install a CUDA toolkit, or pip install 'cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={release}.*'"
    if (found := version()) is None:
        return f"nvcc is needed: {install}"
    if device.cuda_major and int(found.split(".")[0]) > device.cuda_major:
        return f"nvcc is {found}, and the driver loads only CUDA {device.cuda_major}: set CUDA_HOME to an older toolkit"
    return None


def build(
    text: str, path: Path, flags: Sequence[str], device: Device, beside: str = "", runtime: Path | None = None
) -> Built:
    """`path` names the text. Its folder is searched for headers, and is where relative flags start from.

    `beside` is C++ to build into the same library. `runtime` is linked in place of NVIDIA's, and reads the PTX.
    """
    nvcc = find()
    if nvcc is None or refusal(device):
        raise NotImplementedError(f"cannot compile {path.name}: {refusal(device)}")
    arch = f"{device.arch}{'a' * (device.arch >= 90)}"
    options = [
        "-std=c++20",
        "-shared",
        "-Xcompiler=-fPIC",
        "-Xptxas=-v",
        f"-gencode=arch=compute_{arch},code=sm_{device.real.arch if device.posed_by else arch}",
    ]
    if runtime:
        options += [f"-gencode=arch=compute_{arch},code=compute_{arch}", "--no-compress", "-cudart=none", "-lineinfo"]
    else:
        options += ["-g", "-G"] if headers.is_debugging() else ["-O3", "-lineinfo"]
    _check_flags(flags, path)
    stamp = files.stamp(str(path))
    library, ptx, log, cubin = _build(nvcc, text, beside, path, tuple(options), tuple(flags), runtime, stamp)
    general, *parts = re.split(r"Compiling entry function '(\w+)'", log)
    named = zip(parts[::2], parts[1::2], strict=True)
    return Built(library, [Binary(name, 0, 0, [], ptx, general + own, cubin) for name, own in named])


@functools.lru_cache(maxsize=32)  # even a hit in the disk cache takes nvcc half a second, to list the headers
def _build(
    nvcc: Path,
    text: str,
    beside: str,
    path: Path,
    options: tuple[str, ...],
    flags: tuple[str, ...],
    runtime: Path | None,
    _stamp: object,
) -> tuple[bytes, str, str, bytes]:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        (work / "kernel.cu").write_text(headers.located(text, path), encoding="utf-8")
        # It runs in the file's folder. nvcc would hand that folder's name to a shell, and split it at commas.
        command = [str(nvcc), *options, "-I.", f"-I{headers.OURS}", f"-L{nvcc.parents[1] / 'lib'}", f"{work}/kernel.cu"]
        if beside:
            (work / "beside.cpp").write_text(beside, encoding="utf-8")
            command.append(f"{work}/beside.cpp")

        def run(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
            done = _run([*command, *arguments], folder)
            if done.returncode:
                words = done.stderr if "-MM" in arguments else done.stdout + done.stderr
                raise CompileError(f"{path.name} does not compile:\n{words.strip()}")
            return done

        def ask_compiler(folder: Path) -> list[Path]:
            """Without the system's and the toolkit's headers. -MM would leave out those of -isystem too."""
            ordinary = [re.sub(r"^(-isystem|--system-include)", "--include-path", flag, count=1) for flag in flags]
            listed = _prerequisites(run(folder, *ordinary, "-MM").stdout, folder)
            toolkit = [header.parent for header in listed if header.name == "cuda_runtime.h"]
            return [header for header in listed if not any(map(header.is_relative_to, [*toolkit, work]))]

        def compile_library(folder: Path) -> bytes:
            ours = [str(runtime)] if runtime else []
            log = run(folder, *flags, *ours, "--keep", f"--keep-dir={work}", "-o", str(work / "kernel.so")).stderr
            cubin = max(work.glob("kernel*.cubin"), key=lambda file: file.stat().st_size).read_bytes()
            facts = [next(work.glob("kernel*.ptx")).read_text(encoding="utf-8", errors="replace"), log, len(cubin)]
            return json.dumps(facts).encode() + b"\n" + cubin + (work / "kernel.so").read_bytes()

        linked = _linked(flags, path.parent)
        files.watch(path, linked)
        with headers.staged(path, ask_compiler) as (folder, included):
            contents = [*included, *map(headers.digest, linked)]
            identity = (
                text + beside,
                headers.portable_name(path),
                options,
                _without_places(flags),
                contents,
                version(),
            )
            entry = cache.fetch(repr(identity), lambda: compile_library(folder))
    facts, _, code = entry.partition(b"\n")
    ptx, log, size = json.loads(facts)
    return code[size:], ptx, log, code[:size]


def _run(command: Sequence[str | Path], folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    environment = files.c_locale()
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, errors="surrogateescape"
    )


def _prerequisites(rules: str, folder: Path) -> list[Path]:
    """From the rules that nvcc writes for make, which have one file on a line."""
    names = re.findall(r"^(?:.*? : | +)(.*?)(?: \\)?$", rules, re.MULTILINE)
    return [folder / name.replace("\\ ", " ") for name in names]


def _linked(flags: Sequence[str], folder: Path) -> list[Path]:
    """The objects and static libraries that the flags name. A shared library is read anew when it is loaded."""
    places = _values(flags, "-L|--library-path")
    archives = [f"{place}/lib{name}.a" for place in places for name in _values(flags, "-l(?!ineinfo)|--library")]
    return [folder / name for name in (*flags, *archives) if name.endswith((".a", ".o")) and (folder / name).is_file()]


def _values(flags: Sequence[str], option: str) -> list[str]:
    """Of an option that may be written as -Lone, as -L=one,two or as -L one."""
    matches = [
        (re.fullmatch(rf"(?:{option})=?(.*)", flag), after)
        for flag, after in zip(flags, [*flags[1:], ""], strict=False)
    ]
    return [value for found, after in matches if found for value in (found[1] or after).split(",")]


def _without_places(flags: Sequence[str]) -> list[str]:
    """The cache knows headers by what they say, and not by where they are."""
    return [flag for flag in flags if not re.match(r"-I.", flag)]


def _check_flags(flags: Sequence[str], path: Path) -> None:
    for flag in flags:
        if re.match(r"-(arch|gencode|code)\b|--(gpu-architecture|generate-code|gpu-code)", flag):
            raise ValueError(f"{path}: leave out {flag}. The architecture is that of the GPU, or of --arch")
