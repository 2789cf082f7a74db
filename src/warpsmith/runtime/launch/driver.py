"""The few things that Warpsmith asks of the CUDA driver, apart from launching."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import torch
from cuda.bindings import driver as cu

from warpsmith.runtime.binary import Binary, ClusterTooLarge
from warpsmith.runtime.memory import extent

TENSOR_MAP_BYTES = 128
DEFAULT_SHARED_BYTES = 48 * 1024

_Type = cu.CUtensorMapDataType
_TYPE_BY_SIZE = {
    1: _Type.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: _Type.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: _Type.CU_TENSOR_MAP_DATA_TYPE_UINT32,
}
_SWIZZLES = tuple(cu.CUtensorMapSwizzle(code) for code in range(4))
_NO_INTERLEAVE = cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE
_PROMOTION = cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B
_FILL_ZEROS = cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
_PLACEHOLDER_ADDRESS = 0x7ABC_DEF0_1230

# The bindings take array elements only as objects of these types, which are slow to make.
_u64 = functools.lru_cache(maxsize=1024)(cu.cuuint64_t)
_u32 = functools.cache(cu.cuuint32_t)


def checked(result: tuple[Any, ...]) -> Any:
    """What a driver call returned after its status, which must be success."""
    if result[0]:
        name, text = cu.cuGetErrorName(result[0])[1], cu.cuGetErrorString(result[0])[1]
        kind = ClusterTooLarge if result[0] == cu.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE else RuntimeError
        raise kind(f"{name.decode()}: {text.decode()}")
    return result[-1]


@functools.cache
def cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    version = checked(cu.cuDriverGetVersion())
    return version // 1000, version % 1000 // 10


@functools.cache
def primary_context(index: int) -> int:
    """The context that PyTorch uses on GPU `index`, unless its user has made another one current."""
    checked(cu.cuInit(0))
    return int(checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(index)))))


def current_context(index: int) -> int | None:
    """This thread's context, if it has one and that is on GPU `index`."""
    context = int(checked(cu.cuCtxGetCurrent()) or 0)
    return context if context and int(checked(cu.cuCtxGetDevice())) == index else None


def context_id(context: int) -> int:
    """It is never given to another context, as the handle may be."""
    return int(checked(cu.cuCtxGetId(context)))


@contextlib.contextmanager
def inside(context: int) -> Iterator[None]:
    checked(cu.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        checked(cu.cuCtxPopCurrent())


def load(binary: Binary, from_ptx: bool = False) -> Any:
    """Loads `binary` into the current context for good, since a CUDA graph may come to hold it.

    The driver assembles PTX for the GPU that it has, which may be a later one than the code was compiled for.
    """
    module = checked(cu.cuModuleLoadData(binary.ptx.encode() + b"\0" if from_ptx else binary.cubin))
    return checked(cu.cuModuleGetFunction(module, binary.name.encode()))


def allow_shared_memory(function: Any, total: int) -> None:
    """Lets a block have `total` bytes, where by default it may have DEFAULT_SHARED_BYTES."""
    attribute = cu.CUfunction_attribute
    static = checked(cu.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
    checked(cu.cuFuncSetAttribute(function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, total - static))


@functools.lru_cache(maxsize=1024)
def tensor_map(
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzle: int,
    round_to_tf32: bool,
) -> bytes:
    """A TMA descriptor whose first 8 bytes await the address. Reads beyond `shape` give zeros."""
    size = dtype.itemsize
    encoded = checked(
        cu.cuTensorMapEncodeTiled(
            _Type.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 if round_to_tf32 else _TYPE_BY_SIZE[size],
            len(shape),
            _PLACEHOLDER_ADDRESS,
            [_u64(length) for length in shape[::-1]],  # the driver wants the innermost dimension first
            [_u64(stride * size) for stride in strides[-2::-1] or [0]],  # even a vector must give it an array
            [_u32(length) for length in box[::-1]],
            [_u32(1)] * len(shape),
            _NO_INTERLEAVE,
            _SWIZZLES[swizzle],
            _PROMOTION,
            _FILL_ZEROS,
        )
    )
    content = bytearray(ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES))
    # Writing the address there is all that cuTensorMapReplaceAddress does, at a twentieth of its cost.
    if int.from_bytes(content[:8], "little") != _PLACEHOLDER_ADDRESS:
        raise RuntimeError(f"the driver for CUDA {cuda_version()} lays out tensor maps in an unknown way")
    # Drivers up to CUDA 13.1 may set bit 85 for a tensor under 128 KiB, where it must be clear.
    # CUTLASS and Triton clear it too.
    if extent(shape, strides) * size < 128 * 1024 and cuda_version() <= (13, 1):
        content[85 // 8] &= ~(1 << 85 % 8)
    return bytes(content)
