"""Writes the few lines that `kernel.cuh` is compiled with: its constants, and the wgmma for its tile."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from warpsmith.runtime.cuda.program import CudaProgram

C_TYPES = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float"}
_PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "tf32"}


class Constants(NamedTuple):
    """All that decides the compiled code. The kernel knows the numbers and flags by these names, in capitals."""

    element: torch.dtype
    consumers: str
    join: str  # or "none"
    epilogue: str  # a C++ type: see epilogue.cuh
    mma_m: int
    mma_n: int
    tile_k: int
    parts: int  # a warpgroup's rows, in 64s
    stages: int
    buffers: int  # subtiles that a warpgroup can stage
    threads: int
    width: int  # how many neighbours the epilogue takes at a time
    swap: bool
    m_along_k: bool
    n_along_k: bool
    batched: bool


@functools.cache
def program(constants: Constants) -> CudaProgram:
    numbers = {name: value for name, value in constants._asdict().items() if isinstance(value, int)}
    lines = [
        "#include <warpsmith/wgmma.cuh>",
        "using namespace warpsmith;",
        "enum class Consumers { single, cooperative, pingpong };",
        "enum class Join { none, kernel, cluster, stream };",
        f"using Element = {C_TYPES[constants.element]};",
        f"constexpr auto CONSUMERS = Consumers::{constants.consumers};",
        f"constexpr auto JOIN = Join::{constants.join};",
        *(f"constexpr auto {name.upper()} = {str(value).lower()};" for name, value in numbers.items()),
        f"#define EPILOGUE {constants.epilogue}",
        _wgmma(constants),
        '#include "kernel.cuh"',
    ]
    return CudaProgram("\n".join(lines), Path(__file__).with_name("gemm.cu"), "gemm_hopper", ())


def _wgmma(constants: Constants) -> str:
    """PTX names every register of the sums, which C++ cannot do for an N that is a parameter."""
    count = constants.mma_n // 2
    shape = f"m64n{constants.mma_n}k{32 // constants.element.itemsize}"
    element = _PTX_TYPES[constants.element]
    registers = ", ".join(f"%{i}" for i in range(count))
    sums = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    transposes = "" if element == "tf32" else f", {int(not constants.m_along_k)}, {int(not constants.n_along_k)}"
    return f"""
__device__ __forceinline__ void wgmma(float (&sums)[{count}], uint64_t m, uint64_t n) {{
  asm volatile("wgmma.mma_async.sync.aligned.{shape}.f32.{element}.{element}"
               " {{{registers}}}, %{count}, %{count + 1}, 1, 1, 1{transposes};"
               : {sums}
               : "l"(m), "l"(n));
}}"""
