"""The 4-bit format, in PyTorch's ops.

Each group of 128 along a row has a scale in bfloat16 and a zero point from 0 to 15. Each element has a code from 0 to
15, and stands for (code - zero point) * scale.

The weight is padded with zeros to whole tiles of 16 rows by one group. `data[g]` holds the tiles of group g from the
first rows to the last, so a block reads any number of rows as one run of bytes. A tile is:

    1024 bytes of codes | 16 scales | 16 zero points

The codes are ordered so that a lane's 16-byte load holds its share of four A operands of `mma.m16n8k16`, or of `wgmma`:
https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-mma-16816-float
The idea is Marlin's, https://arxiv.org/abs/2408.11743. Column 64 a + 16 b + 8 c + 2 d + e of rows 2 p and 2 p + 1 is
the low and the high half of byte 512 a + 64 p + 16 d + 4 b + 2 e + c.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops.quantized.formats import STEP

STRIP = 16
_PARTS = (STRIP * STEP // 2, 2 * STRIP, STRIP)
TILE_BYTES = sum(_PARTS)


class Groups(NamedTuple):
    """Of shape (rows, groups, 128) for the codes, and (rows, groups, 1) for the others."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor


def packed_shape(n: int, k: int) -> tuple[int, int]:
    return ceil_div(k, STEP), ceil_div(n, STRIP) * TILE_BYTES


def check_data(data: Tensor, n: int, k: int) -> None:
    if data.dtype != torch.uint8 or tuple(data.shape) != packed_shape(n, k):
        raise ValueError(
            f"the data of an int4 weight of shape {(n, k)} is uint8 of shape {packed_shape(n, k)}, "
            f"got {data.dtype} of shape {tuple(data.shape)}"
        )


def in_groups(x: Tensor) -> Tensor:
    """A matrix with its padding, in the shape of the codes."""
    n, k = x.shape
    return torch.nn.functional.pad(x, (0, -k % STEP, 0, -n % STRIP)).unflatten(1, (ceil_div(k, STEP), STEP))


def pack(groups: Groups) -> Tensor:
    rows, count, _ = groups.codes.shape
    strips = rows // STRIP
    pairs = groups.codes[0::2] | groups.codes[1::2] << 4
    codes = pairs.reshape(strips, 8, count, 2, 4, 2, 4, 2).permute(2, 0, 3, 1, 6, 4, 7, 5).flatten(2)
    scale = groups.scale.transpose(0, 1).flatten().view(torch.uint8).reshape(count, strips, 2 * STRIP)
    zero_point = groups.zero_point.transpose(0, 1).reshape(count, strips, STRIP)
    return torch.cat([codes, scale, zero_point], 2).flatten(1)


def unpack(data: Tensor) -> Groups:
    count, strips = data.shape[0], data.shape[1] // TILE_BYTES
    rows = strips * STRIP
    codes, scale, zero_point = data.reshape(count, strips, TILE_BYTES).split(_PARTS, 2)
    pairs = codes.reshape(count, strips, 2, 8, 4, 4, 2, 2).permute(1, 3, 0, 2, 5, 7, 4, 6)
    pairs = pairs.reshape(rows // 2, count, STEP)
    return Groups(
        torch.stack([pairs & 15, pairs >> 4], 1).flatten(0, 1),
        scale.flatten().clone().view(torch.bfloat16).reshape(count, rows, 1).transpose(0, 1),
        zero_point.reshape(count, rows, 1).transpose(0, 1),
    )


def values_of(data: Tensor, n: int, k: int, dtype: torch.dtype) -> Tensor:
    """The weight in `dtype`, as arithmetic in that dtype gives it: the difference is exact, and the product rounds."""
    codes, scale, zero_point = unpack(data)
    steps = codes.view(torch.int8) - zero_point.view(torch.int8)
    return (steps.to(dtype) * scale.to(dtype)).flatten(1)[:n, :k].contiguous()
