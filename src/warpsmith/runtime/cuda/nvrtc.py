"""Compiles CUDA C++ to a Binary with NVRTC, which needs neither a GPU nor a toolkit.

The library is loaded here and not through `cuda.bindings`, which ties it to its own major version of CUDA.
We need the one that the driver takes, and a PyTorch built for CUDA 12 brings that along.
"""

import contextlib
import ctypes
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from warpsmith.runtime import cache
from warpsmith.runtime.binary import Binary, CompileError
from warpsmith.runtime.cuda import headers
from warpsmith.runtime.device import Device, package_refusal
from warpsmith.runtime.files import package_folders

_STANDARD = Path(__file__).with_name("standard.h")
# Including one of these gives `standard.h`, or what NVRTC has built in.
_C_HEADERS = ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib", "string")
_STOOD_IN_FOR = (
    *(name for stem in _C_HEADERS for name in (f"{stem}.h", f"c{stem}")),
    *("algorithm", "iostream", "cublas_v2.h", "cuda.h", "cuda_runtime.h", "device_launch_parameters.h"),
)
_REVISION = 2  # raise it when a change here alters what the cache should hold


def refusal(device: Device) -> str | None:
    """What keeps CUDA C++ from being compiled for `device`, or None."""
    if missing := package_refusal():  # Triton's wheel holds cuda_fp16.h and its like
        return missing
    if _find(device.cuda_major) is None:
        package = "nvidia-cuda-nvrtc-cu12" if device.cuda_major == 12 else "nvidia-cuda-nvrtc"
        return f"NVRTC is needed: pip install {package}"
    return None


def version(device: Device) -> str | None:
    return None if (path := _find(device.cuda_major)) is None else _Library.at(path).version


def compile_cuda(text: str, path: Path, entry: str, device: Device) -> Binary:
    """Compiles the kernel `entry`, such as "gemm<half>". `path` names the text, and places its includes."""
    if (found := _find(device.cuda_major)) is None:
        raise NotImplementedError(f"cannot compile {path.name}: {refusal(device)}")
    library, standard = _Library.at(found), _STANDARD.read_text()
    options = [
        f"--gpu-architecture=sm_{device.arch}{'a' if device.arch >= 90 else ''}",
        *("--std=c++20", "--device-as-default-execution-space", "--ptxas-options=-v"),
        "--device-debug" if headers.is_debugging() else "--generate-line-info",
    ]
    stand_ins = dict.fromkeys(_STOOD_IN_FOR, "") | {"standard.h": standard}
    compiler = (_REVISION, library.version, found.stat().st_size, _cuda_headers_version(), standard)

    def job(folder: Path) -> _Job:
        searched = [f"--include-path={place}" for place in (folder, headers.OURS, *cuda_headers())]
        every_option = [*options, *searched, "--pre-include=standard.h"]
        return _Job(headers.located(text, path), folder / path.name, stand_ins, every_option)

    def ask_compiler(folder: Path) -> list[Path]:
        """Without CUDA's own headers, which their version stands for. Asking takes longer than loading a kernel."""
        if ours := headers.of_library_kernel(path):
            return ours
        toolkit = cuda_headers()
        return [one for one in library.headers(job(folder)) if not any(map(one.is_relative_to, toolkit))]

    with headers.staged(path, ask_compiler) as (folder, included):
        identity = repr((text, headers.portable_name(path), entry, options, included, compiler))
        return Binary.from_bytes(cache.fetch(identity, lambda: library.compile(job(folder), entry)))


def _toolkits() -> list[Path]:
    """The folders that may hold a `lib` and an `include`: those from pip, and then an installed toolkit."""
    folders = [root / name for root in package_folders("nvidia") for name in ("cu13", "cuda_nvrtc")]
    nvcc = shutil.which("nvcc")
    installed = (os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda")
    return folders + [Path(folder) for folder in installed if folder]


@functools.cache
def _find(cuda_major: int | None) -> Path | None:
    """The newest NVRTC whose code a driver for `cuda_major` loads."""
    found = [
        (int(path.suffix[1:]), path)
        for toolkit in _toolkits()
        for path in sorted(toolkit.glob("lib*/libnvrtc.so.[0-9][0-9]"))
    ]
    usable = [one for one in found if 12 <= one[0] <= (cuda_major or one[0])]
    return max(usable, key=lambda one: one[0])[1] if usable else None


def cuda_headers() -> list[Path]:
    triton = [folder / "backends" / "nvidia" / "include" for folder in package_folders("triton")]
    cccl = [toolkit / "include" / "cccl" for toolkit in _toolkits()]
    return triton + [folder for folder in cccl if folder.is_dir()][:1]


@functools.cache
def _cuda_headers_version() -> list[str]:
    files = [folder / name for folder in cuda_headers() for name in ("cuda.h", "cuda/std/__cccl/version.h")]
    texts = [file.read_text(errors="replace") for file in files if file.is_file()]
    return [number for text in texts for number in re.findall(r"#define (?:CUDA|CCCL)_VERSION (\d+)", text)]


class _Job(NamedTuple):
    text: str
    path: Path
    stand_ins: dict[str, str]  # headers in memory, by name
    options: list[str]


class _Library:
    def __init__(self, path: Path) -> None:
        for builtins in path.parent.glob("libnvrtc-builtins.so.*.*"):  # NVRTC asks for it by its bare name
            ctypes.CDLL(str(builtins))
        self._nvrtc = ctypes.CDLL(str(path))
        self._nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        self.version = f"{major.value}.{minor.value}"

    @staticmethod
    @functools.cache
    def at(path: Path) -> "_Library":
        return _Library(path)

    def headers(self, job: _Job) -> list[Path]:
        """The files that it includes. NVRTC has no -M of its own, but hands that option to its front end."""
        with tempfile.TemporaryDirectory() as folder, self._program(job) as program:
            listing = Path(folder, "headers.d")
            options = [*job.options, "-Xcudafe=--dependencies", f"-Xcudafe=--output={listing}"]
            self._nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))  # which fails: it makes no code
            if not listing.exists():
                raise CompileError(f"{job.path.name} does not compile:\n{self._log(program)}")
            names = [os.fsdecode(line).partition(".o: ")[2] for line in listing.read_bytes().splitlines()]
        return [Path(name) for name in names if Path(name).is_absolute() and Path(name) != job.path]

    def compile(self, job: _Job, entry: str) -> bytes:
        name = ctypes.c_char_p()
        with self._program(job) as program:
            self._call("AddNameExpression", program, entry.encode())
            if self._nvrtc.nvrtcCompileProgram(program, len(job.options), _strings(job.options)):
                raise CompileError(f"{job.path.name} does not compile:\n{self._log(program).strip()}")
            self._call("GetLoweredName", program, entry.encode(), ctypes.byref(name))
            ptx, cubin = self._output("PTX", program).rstrip(b"\0").decode(), self._output("CUBIN", program)
            return Binary((name.value or b"").decode(), 0, 0, [], ptx, self._log(program), cubin).to_bytes()

    @contextlib.contextmanager
    def _program(self, job: _Job) -> Iterator[ctypes.c_void_p]:
        program = ctypes.c_void_p()
        in_memory = (len(job.stand_ins), _strings(list(job.stand_ins.values())), _strings(list(job.stand_ins)))
        self._call("CreateProgram", ctypes.byref(program), job.text.encode(), os.fsencode(job.path), *in_memory)
        try:
            yield program
        finally:
            self._call("DestroyProgram", ctypes.byref(program))

    def _log(self, program: ctypes.c_void_p) -> str:
        return self._output("ProgramLog", program).rstrip(b"\0").decode(errors="replace")

    def _output(self, what: str, program: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", program, content)
        return content.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._nvrtc, f"nvrtc{function}")(*arguments):
            raise RuntimeError(f"nvrtc{function}: {self._nvrtc.nvrtcGetErrorString(status).decode()}")


def _strings(texts: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*map(os.fsencode, texts))
