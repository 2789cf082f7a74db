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

from warpsmith.runtime import cache
from warpsmith.runtime.binary import Binary, CompileError
from warpsmith.runtime.cuda import headers
from warpsmith.runtime.device import Device
from warpsmith.runtime.files import package_folders


class Built(NamedTuple):
    library: bytes
    binaries: list[Binary]  # one for each of its kernels


@functools.cache
def find() -> Path | None:
    """The one that CUDA_HOME names, or that is on the PATH, or that pip installed."""
    from_pip = [str(root / "cu13" / "bin") for root in package_folders("nvidia")]
    home = [str(Path(os.environ["CUDA_HOME"], "bin"))] if os.environ.get("CUDA_HOME") else []
    found = shutil.which("nvcc", path=os.pathsep.join([*home, *os.get_exec_path(), *from_pip, "/usr/local/cuda/bin"]))
    return Path(found) if found else None


@functools.cache
def version() -> str | None:
    if (nvcc := find()) is None:
        return None
    found = re.search(r", V([\d.]+)", subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout)
    return found[1] if found else None


def fault(device: Device) -> str | None:
    """What keeps host code from being built for `device`, or None."""
    release = torch.version.cuda if (torch.version.cuda or "").startswith("13.") else "13.0"
    install = f"install a CUDA toolkit, or pip install 'cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={release}.*'"
    if (found := version()) is None:
        return f"nvcc is needed: {install}"
    if device.cuda_major and int(found.split(".")[0]) > device.cuda_major:
        return f"nvcc is {found}, and the driver loads only CUDA {device.cuda_major}: set CUDA_HOME to an older toolkit"
    return None


def build(text: str, path: Path, flags: Sequence[str], device: Device) -> Built:
    """`path` names the text. Its folder is searched for headers, and is where relative flags start from."""
    nvcc = find()
    if nvcc is None or fault(device):
        raise NotImplementedError(f"cannot compile {path.name}: {fault(device)}")
    arch = f"{device.arch}{'a' * (device.arch >= 90)}"
    options = [
        "-std=c++20",
        "-shared",
        "-Xcompiler=-fPIC",
        "-Xptxas=-v",
        f"-gencode=arch=compute_{arch},code=sm_{arch}",
    ]
    options += ["-g", "-G"] if headers.is_debugging() else ["-O3", "-lineinfo"]
    search, forced, others = _sort_flags(flags, path)
    identity = (
        text,
        headers.portable_name(path),
        options,
        others,
        headers.reached(forced + text, path.parent, search),
        version(),
    )

    def compile_library() -> bytes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "kernel.cu").write_text(headers.located(text, path), encoding="utf-8")
            places = [f"-I{path.parent}", f"-I{headers.OURS}", f"-L{nvcc.parents[1] / 'lib'}"]
            outputs = ["--keep", f"--keep-dir={folder}", "-o", str(folder / "kernel.so")]
            command = [str(nvcc), *options, *places, str(folder / "kernel.cu"), *flags, *outputs]
            run = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, errors="replace")
            if run.returncode:
                raise CompileError(f"{path.name} does not compile:\n{(run.stdout + run.stderr).strip()}")
            cubin = max(folder.glob("kernel*.cubin"), key=lambda file: file.stat().st_size).read_bytes()
            facts = [(folder / "kernel.ptx").read_text(), run.stderr, len(cubin)]
            return json.dumps(facts).encode() + b"\n" + cubin + (folder / "kernel.so").read_bytes()

    facts, _, code = cache.fetch(repr(identity), compile_library).partition(b"\n")
    ptx, log, size = json.loads(facts)
    general, *parts = re.split(r"Compiling entry function '(\w+)'", log)
    named = zip(parts[::2], parts[1::2], strict=True)
    return Built(code[size:], [Binary(name, 0, 0, [], ptx, general + own, code[:size]) for name, own in named])


def _sort_flags(flags: Sequence[str], path: Path) -> tuple[list[Path], str, list[str]]:
    """The folders to search for headers, the includes that the flags force, and the flags apart from those folders.

    The cache knows headers by what they say, and not by where they are.
    """
    folders, forced, others = [headers.OURS, path.parent], "", []
    rest = iter(flags)
    for flag in rest:
        if re.match(r"-(arch|gencode|code)\b|--(gpu-architecture|generate-code|gpu-code)", flag):
            raise ValueError(f"{path}: leave out {flag}. The architecture is that of the GPU, or of --arch")
        if found := re.fullmatch(r"(?:-I|-isystem|--include-path|--system-include)=?(.*)", flag):
            folders += [path.parent / name for name in (found[1] or next(rest, "")).split(",")]
        elif found := re.fullmatch(r"(?:-include|--pre-include)=?(.*)", flag):
            others += [flag, name := found[1] or next(rest, "")]
            forced += f'#include "{name}"\n'
        else:
            others.append(flag)
    return folders, forced, others
