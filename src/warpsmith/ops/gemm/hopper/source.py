"""Writes the few lines that `kernel.cuh` is compiled with: its constants, and the wgmma for its tile."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import torch

from warpsmith.runtime.cuda.headers import digest
from warpsmith.runtime.cuda.program import CudaProgram, specialised

_KERNEL = Path(__file__).with_name("kernel.cuh")
C_TYPES = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float", torch.int32: "int"}
_PTX_TYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "tf32",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int8: "s8",
}


class Constants(NamedTuple):
    """All that decides the compiled code. The kernel knows the numbers and flags by these names, in capitals."""

    m_dtype: torch.dtype
    n_dtype: torch.dtype
    consumers: str
    join: str  # or "none"
    epilogue: str  # a C++ type: see epilogue.cuh
    schedule: str  # another: see schedule.cuh
    headers: tuple[str | Path, ...]  # which define those
    scaling: str  # a type of promoted.cuh
    mma_m: int
    mma_n: int
    wgmma_n: int  # the part of that which one instruction takes
    tile_k: int
    parts: int  # a warpgroup's rows, in 64s
    stages: int
    buffers: int  # subtiles that a warpgroup can stage
    kept_words: int  # a thread's registers in which they can wait: see direct.cuh
    threads: int
    width: int  # how many neighbours the epilogue takes at a time
    partner: int  # see epilogue.cuh
    segments: int  # see operand.cuh, for this and the next three
    m_sources: int
    n_sources: int
    n_stacked: bool
    swap: bool
    m_along_k: bool
    n_along_k: bool
    staged_scales: bool  # see scales.cuh
    batched: bool
    grouped: bool


@functools.cache
def program(constants: Constants) -> CudaProgram:
    numbers = {name.upper(): value for name, value in constants._asdict().items() if isinstance(value, int)}
    return specialised(
        _KERNEL,
        "gemm_hopper",
        "enum class Consumers { single, cooperative, triple, pingpong };",
        "enum class Join { none, kernel, cluster, stream };",
        f"constexpr auto CONSUMERS = Consumers::{constants.consumers};",
        f"constexpr auto JOIN = Join::{constants.join};",
        f"#define EPILOGUE {constants.epilogue}",
        f"#define SCHEDULE {constants.schedule}",
        f"#define SCALING {constants.scaling}",
        wgmma_source(constants.m_dtype, constants.n_dtype, constants.wgmma_n, constants.m_along_k, constants.n_along_k),
        *map(_include, constants.headers),
        Element=constants.m_dtype if constants.m_dtype.itemsize > 1 else torch.uint8,
        Product=torch.int32 if constants.m_dtype == torch.int8 else torch.float32,
        **numbers,
    )


def _include(header: str | Path) -> str:
    """The cache sees changes only to this folder's headers, so the line names another's by its digest too."""
    if isinstance(header, str):
        return f'#include "{header}"'
    return f'#include "{os.path.relpath(header, _KERNEL.parent)}"  // {digest(header)}'


def wgmma_source(m_dtype: torch.dtype, n_dtype: torch.dtype, n: int, m_along_k: bool, n_along_k: bool) -> str:
    """PTX names every register of the sums, which C++ cannot do for an N that is a parameter."""
    count, itemsize = n // 2, m_dtype.itemsize
    is_integer = m_dtype == torch.int8
    types = ".".join(["s32" if is_integer else "f32", _PTX_TYPES[m_dtype], _PTX_TYPES[n_dtype]])
    registers = ", ".join(f"%{i}" for i in range(count))
    sums = ", ".join(f'"+{"r" if is_integer else "f"}"(sums[{i}])' for i in range(count))
    signs = "" if is_integer else ", 1, 1"
    transposes = f", {int(not m_along_k)}, {int(not n_along_k)}" if itemsize == 2 else ""
    return f"""#include <warpsmith/wgmma.cuh>
__device__ __forceinline__ void wgmma(auto& sums, uint64_t m, uint64_t n, bool accumulate) {{
  asm volatile("{{ .reg .pred keep; setp.ne.b32 keep, %{count + 2}, 0;"
               "  wgmma.mma_async.sync.aligned.m64n{n}k{32 // itemsize}.{types}"
               "  {{{registers}}}, %{count}, %{count + 1}, keep{signs}{transposes}; }}"
               : {sums}
               : "l"(m), "l"(n), "r"(int(accumulate)));
}}"""
