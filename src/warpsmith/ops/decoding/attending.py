"""Lays out and launches the kernels of `attention_kernel.py`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith.ops._layout.rounding import ceil_div, power_of_two
from warpsmith.ops._layout.tiled import add_launch
from warpsmith.ops.decoding.attention_kernel import Heads, attend_part, join_parts
from warpsmith.ops.decoding.launching import is_aligned, launch
from warpsmith.ops.decoding.projecting import RmsNorm
from warpsmith.runtime.arguments import Const, Int, Pointer, Scalar
from warpsmith.runtime.device import Device
from warpsmith.runtime.plan import Plan

WIDEST_HEAD = 256
LARGEST_GROUP = 64  # of queries that share a head of keys

_MOST_PARTS = 32
_KEYS, _VALUES, _LENGTHS, _MASK, _SINKS, _OUT, _SCALE, _SOFTCAP, _HEADS = range(9)  # slots. Each Heads has five


class Rope(NamedTuple):
    cos: Tensor  # (batch or 1, channels that turn)
    sin: Tensor
    pairs_neighbours: bool


class Projected(NamedTuple):
    """Of shape (batch, heads, D), before its norm and its rotation."""

    x: Tensor
    norm: RmsNorm | None = None
    rope: Rope | None = None


class Cache(NamedTuple):
    keys: Tensor  # contiguous, and of shape (batch, heads, capacity, D)
    values: Tensor
    lengths: Tensor  # in int64. Each is below the capacity, and what lies past it is never read
    window: int | None = None  # how many tokens a query may see, its own included


class Config(NamedTuple):
    parts: int
    tile_keys: int
    warps: int


def attend(
    q: Projected,
    k: Projected,
    v: Projected,
    cache: Cache,
    scale: float,
    mask: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    config: Config | None = None,
) -> Tensor:
    """Attention's result, in the shape of the queries. It also appends the new keys and values to the cache.

    The mask has the shape (batch or 1, capacity). It is added to the scores, or is True where a key is seen.
    """
    out = q.x.new_empty(q.x.shape)
    if mask is not None:
        mask = mask[:1] if mask.stride(0) == 0 else mask  # a copy in each layer would hold up the next kernels
        mask = mask.contiguous().view(torch.int8) if mask.dtype == torch.bool else mask.contiguous()
    sinks = None if sinks is None else sinks.contiguous()
    operands: list[Any] = [*cache[:3], mask, sinks, out, scale, softcap]
    heads = tuple(_heads(one, operands) for one in (q, k, v))
    batch, kv_heads, capacity, width = cache.keys.shape
    problem = _Problem(
        out.dtype,
        (batch, kv_heads, out.shape[1] // kv_heads, capacity, width),
        min(cache.window or capacity, capacity),
        heads,
        None if mask is None else Pointer(_MASK, mask.dtype),
        capacity if mask is not None and len(mask) > 1 else 0,
        None if sinks is None else Pointer(_SINKS, sinks.dtype),
        None if softcap is None else Scalar(_SOFTCAP),
    )
    launch(plan_attention, (problem, config), operands)
    return out


class _Problem(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[int, int, int, int, int]  # the batch, the heads of keys, the queries for each, the capacity and D
    window: int
    heads: tuple[Heads, ...]
    mask: Pointer | None
    mask_stride: int
    sinks: Pointer | None
    softcap: Scalar | None


def _heads(projected: Projected, operands: list[Any]) -> Heads:
    """It adds its tensors to the operands."""

    def pointer(x: Tensor) -> Pointer:
        operands.append(x if x.stride(-1) == 1 else x.contiguous())
        return Pointer(len(operands) - 1, x.dtype, is_aligned(operands[-1]))

    def stride(x: Tensor, dim: int) -> Int:
        value = x.stride(dim) if x.shape[dim] > 1 else 0
        return Int(value, 1 if value % 8 else 8)

    x, norm, rope = projected
    found = Heads(pointer(x), stride(operands[-1], 0), stride(operands[-1], 1), *[None] * 8)
    if norm:
        operands.append(norm.eps)
        eps = Scalar(len(operands) - 1)
        found = found._replace(eps=eps, gain=pointer(norm.gain), OFFSET=Const(float(norm.offset)))
    if rope:
        cos, sin = rope.cos.contiguous(), rope.sin.contiguous()
        found = found._replace(cos=pointer(cos), sin=pointer(sin), table_stride=stride(cos, 0))
        found = found._replace(ROTARY=Const(cos.shape[1]), NEIGHBOURS=Const(rope.pairs_neighbours))
    return found


def configure(problem: _Problem, device: Device) -> Config:
    """The lengths are on the device, so each program works out its own share of the tokens."""
    batch, kv_heads, _, _, width = problem.sizes
    tile_bytes = 16384 if device.arch == 90 and problem.dtype.itemsize == 2 else 8192
    tile_keys = min(max(tile_bytes // (power_of_two(width) * problem.dtype.itemsize), 16), 128)
    # Two programs for each SM, but only one where that would make many parts to join.
    filling = device.sms / (batch * kv_heads)
    parts = min(int(max(filling, min(2 * filling, 8))), ceil_div(problem.window, tile_keys), _MOST_PARTS)
    return Config(max(parts, 1), tile_keys, 4)


def plan_attention(device: Device, problem: _Problem, config: Config | None = None) -> Plan:
    parts, tile_keys, warps = config or configure(problem, device)
    batch, kv_heads, group, capacity, width = problem.sizes
    slots = [one.slot for heads in problem.heads for one in heads if isinstance(one, Pointer | Scalar)]
    plan = Plan(device, 1 + max(filter(None, slots)))
    out = result = Pointer(_OUT, problem.dtype, True)
    rows, lse = batch * kv_heads * group, None
    if parts > 1:
        out = Pointer(plan.allocate(4 * rows * parts * width), torch.float32, True)
        lse = Pointer(plan.allocate(4 * rows * parts), torch.float32, True)

    cache = Pointer(_KEYS, problem.dtype, True), Pointer(_VALUES, problem.dtype, True), Pointer(_LENGTHS, torch.int64)
    arguments: tuple[Any, ...] = (*problem.heads, *cache, problem.mask, problem.mask_stride, problem.sinks, out, lse)
    arguments += (capacity, problem.window, Scalar(_SCALE), problem.softcap)
    tile_d = max(power_of_two(width), 16)
    constants = map(Const, (group, width, max(power_of_two(group), 16), tile_d, tile_keys))
    add_launch(plan, attend_part, warps, (parts, kv_heads, batch), (*arguments, *constants))
    if parts > 1:
        constants = map(Const, (width, power_of_two(parts), tile_d))
        add_launch(plan, join_parts, ceil_div(tile_d, 32), (rows, 1, 1), (out, lse, result, parts, *constants))
    return plan
