"""The 8-bit formats, and which elements share a scale."""

from collections.abc import Sequence
from typing import Any

import torch

from warpsmith.ops._layout.rounding import ceil_div

FORMATS = {"int8": torch.int8, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
NAMES = {dtype: name for name, dtype in FORMATS.items()}
GRANULARITIES = {"tensor": 0, "row": 1, "group": 1, "block": 2}  # and the dimensions that each needs
STEP = 128  # the length of a group, and the side of a block
LEAST_SCALE = 2.0**-126


def format_of(dtype: Any) -> torch.dtype:
    if dtype not in (*FORMATS, *NAMES):
        raise TypeError(f"dtype must be one of {list(NAMES)}, or of {[*FORMATS, 'int4']}; got {dtype!r}")
    return FORMATS.get(dtype, dtype)


def limits(dtype: torch.dtype) -> tuple[float, float]:
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def scale_shape(shape: Sequence[int], granularity: Any) -> tuple[int, ...]:
    if granularity not in tuple(GRANULARITIES):
        raise ValueError(f"granularity must be one of {list(GRANULARITIES)}, got {granularity!r}")
    if len(shape) < (needed := GRANULARITIES[granularity]):
        raise ValueError(f"granularity {granularity!r} needs {needed} or more dimensions, got shape {tuple(shape)}")
    if granularity == "tensor":
        return ()
    if granularity == "row":
        return (*shape[:-1], 1)
    return (*shape[:-needed], *[ceil_div(size, STEP) for size in shape[-needed:]])


def check_scale(data: torch.Tensor, scale: torch.Tensor, granularity: Any) -> None:
    if data.dtype not in NAMES or scale.dtype != torch.float32:
        raise TypeError(f"data must be one of {list(NAMES)}, and scale float32; got {data.dtype} and {scale.dtype}")
    if tuple(scale.shape) != (shape := scale_shape(data.shape, granularity)):
        facts = f"data of shape {tuple(data.shape)} and granularity {granularity!r}"
        raise ValueError(f"scale must have shape {shape} for {facts}, got {tuple(scale.shape)}")


def spread(scale: torch.Tensor, shape: Sequence[int], dims: Sequence[int] = (-2, -1)) -> torch.Tensor:
    """The scales, repeated along `dims` so that they broadcast to `shape`."""
    for dim in dims:
        if -dim <= scale.dim() and scale.shape[dim] != 1 and scale.shape[dim] != shape[dim]:
            scale = scale.repeat_interleave(STEP, dim).narrow(dim, 0, shape[dim])
    return scale


def largest_sizes(x: torch.Tensor, granularity: str) -> torch.Tensor:
    """Of the elements that share each scale."""
    shape, sizes = scale_shape(x.shape, granularity), x.abs()
    if x.numel() == 0:
        return x.new_zeros(shape)
    if granularity in ("tensor", "row"):
        return sizes.amax(-1, keepdim=True) if shape else sizes.amax()
    for _ in range(GRANULARITIES[granularity]):
        sizes = torch.nn.functional.pad(sizes, (0, -sizes.shape[-1] % STEP)).unflatten(-1, (-1, STEP)).amax(-1)
        sizes = sizes.mT if granularity == "block" else sizes
    return sizes.contiguous()
