"""A norm that no projection takes in. Unlike `ws.rms_norm`, it lets the next kernel load its weights meanwhile."""

import triton
import triton.language as tl
from torch import Tensor

from warpsmith.ops._layout.rounding import power_of_two
from warpsmith.ops._layout.tiled import add_launch, warps_for
from warpsmith.ops.decoding.launching import is_aligned, launch
from warpsmith.primitives.dependent_launch import let_next_kernel_start, wait_for_previous_kernel
from warpsmith.runtime.arguments import Const, Pointer, Scalar
from warpsmith.runtime.device import Device
from warpsmith.runtime.plan import Plan

WIDEST_ROW = 16384


@triton.jit
def normalize_row(
    x: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    IS_CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_kernel_start(PDL)
    columns = tl.arange(0, TILE)
    inside, places = columns < WIDTH, tl.program_id(0) * WIDTH + columns
    factors = 1.0 if gain is None else tl.load(gain + columns, inside).to(tl.float32) + offset
    added = 0.0 if bias is None else tl.load(bias + columns, inside).to(tl.float32)
    wait_for_previous_kernel(PDL)
    row = tl.load(x + places, inside, 0).to(tl.float32)
    if residual is not None:
        added += tl.load(residual + places, inside).to(tl.float32)
    if IS_CENTRED:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0)
    tl.store(out + places, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * factors + added, inside)


def normalize(
    x: Tensor,
    gain: Tensor | None,
    eps: float,
    offset: float = 0,
    is_centred: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + norm(x) * (offset + gain) + bias`: a LayerNorm if it `is_centred`, and else an RMSNorm.

    The gain and the bias are contiguous, and not written in this step.
    """
    out = x.new_empty(x.shape)
    tensors = x.contiguous(), gain, bias, None if residual is None else residual.contiguous(), out
    pointers = tuple(None if one is None else Pointer(i, one.dtype, is_aligned(one)) for i, one in enumerate(tensors))
    launch(plan_norm, (pointers, is_centred, x.shape[:-1].numel(), x.shape[-1]), (*tensors, eps, float(offset)))
    return out


def plan_norm(device: Device, pointers: tuple[Pointer | None, ...], is_centred: bool, rows: int, width: int) -> Plan:
    plan, tile = Plan(device, len(pointers) + 2), power_of_two(width)
    scalars = Scalar(len(pointers)), Scalar(len(pointers) + 1)
    constants = map(Const, (is_centred, width, tile))
    add_launch(plan, normalize_row, min(warps_for(tile, 16), 16), (rows, 1, 1), (*pointers, *scalars, *constants))
    return plan
