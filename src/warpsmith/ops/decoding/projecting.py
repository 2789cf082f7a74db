"""Lays out and launches `project.cu`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith.ops._layout.mma import mma_refusal
from warpsmith.ops._layout.rounding import ceil_div, power_of_two
from warpsmith.ops.decoding.launching import TYPES, cuda_program, is_aligned, launch
from warpsmith.ops.quantized.formats import STEP
from warpsmith.ops.quantized.int4.packing import STRIP, TILE_BYTES
from warpsmith.ops.quantized.tensor import Int4, Quantized
from warpsmith.runtime.arguments import NULL, WIDE, Int, Pointer, Scalar, Struct
from warpsmith.runtime.device import KIB, Device
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.program import Launch

MOST_ROWS = 64
MOST_MATRICES = 3

_MOST_SLICES = 4
_L2_OVER_MEMORY = 3  # L2 delivers less than this many times the memory's rate
_FORMATS = {torch.int8: "Int8", torch.float8_e4m3fn: "E4m3"}
_TILE_BYTES = {"Dense": 2 * STRIP * STEP, "Int8": STRIP * STEP, "E4m3": STRIP * STEP, "Int4": TILE_BYTES}
_NORMS = {None: "none", 0: "times_gain", 1: "times_one_plus_gain"}
_X, _GAIN, _RESIDUAL, _EPS, _MATRICES = range(5)  # slots. Each matrix has its data, scale, bias and result


class RmsNorm(NamedTuple):
    """`x / rms(x) * (offset + gain)`."""

    gain: Tensor
    eps: float
    offset: float = 0  # or 1


class Matrix(NamedTuple):
    weight: Tensor | Quantized
    bias: Tensor | None = None
    rows: range | None = None  # of the weight, if not all


class Config(NamedTuple):
    tile_m: int
    tile_n: int
    teams: int
    stages: int
    strips: int = 1  # of 16 rows of the weight, for each warp
    slices: int = 1  # of K, one for each block of a cluster

    @property
    def warps(self) -> int:
        return self.teams * self.tile_n // STRIP // self.strips


class Part(NamedTuple):
    pitch: int
    first: int
    n: int
    has_bias: bool


class Problem(NamedTuple):
    dtype: torch.dtype
    format: str
    m: int
    k: int
    x_pitch: int
    parts: tuple[Part, ...]
    norm: str
    activation: str | None
    is_gated: bool
    has_residual: bool

    def blocks(self, tile_n: int) -> int:
        if self.is_gated:
            return ceil_div(self.parts[0].n, tile_n // 2)
        return sum(ceil_div(part.n, tile_n) for part in self.parts)

    def stage_bytes(self, config: Config) -> int:
        rows = config.tile_m + (self.norm != "none")
        return config.teams * config.tile_n // STRIP * _TILE_BYTES[self.format] + rows * (config.teams * 2 * STEP + 16)

    def shared_bytes(self, config: Config) -> int:
        sums = config.teams * max(config.tile_m, 8) * (config.tile_n + 4) * 4
        return max(config.stages * self.stage_bytes(config), sums)


def format_of(weight: Tensor | Quantized, dtype: torch.dtype, device: Device) -> str | None:
    """As `formats.cuh` names it; or None if `project` cannot multiply rows of `dtype` by this weight."""
    n, k = weight.shape
    if mma_refusal(dtype, device) or not 0 < max(n, k) * MOST_ROWS < WIDE or not n or k % 8:
        return None
    if isinstance(weight, Tensor):
        return "Dense" if weight.dtype == dtype and is_aligned(weight) else None
    if weight._is_transposed or not is_aligned(weight.data):
        return None
    if isinstance(weight, Int4):
        return "Int4"
    return _FORMATS.get(weight.dtype) if weight.granularity == "row" and weight.scale.is_contiguous() else None


def project(
    x: Tensor,
    matrices: Sequence[Matrix],
    norm: RmsNorm | None = None,
    activation: str | None = None,
    is_gated: bool = False,
    residual: Tensor | None = None,
    config: Config | None = None,
) -> list[Tensor]:
    """The product with each matrix, or the gated product of two. The weights have one format.

    Only `x` and `residual` may have been written in this step. The norm multiplies by its gain before it divides, which
    float16 lacks the range for.
    """
    rows = x.reshape(-1, x.shape[-1])
    rows = rows if is_aligned(rows) else rows.clone(memory_format=torch.contiguous_format)
    operands: list[Any] = [rows, norm and norm.gain, None if residual is None else residual.contiguous()]
    operands.append(norm.eps if norm else 0.0)
    parts = []
    results: list[Tensor] = []
    for weight, bias, used in matrices:
        used = used or range(weight.shape[0])
        data = weight if isinstance(weight, Tensor) else weight.data
        scale = None if isinstance(weight, Tensor | Int4) else weight.scale
        parts.append(Part(data.stride(0) * data.itemsize, used.start, len(used), bias is not None))
        if not (is_gated and results):
            results.append(x.new_empty((*x.shape[:-1], len(used))))
        operands += [data, scale, bias, results[-1]]
    weight = matrices[0].weight
    name = "Dense" if isinstance(weight, Tensor) else "Int4" if isinstance(weight, Int4) else _FORMATS[weight.dtype]
    problem = Problem(
        x.dtype,
        name,
        len(rows),
        rows.shape[1],
        rows.stride(0) if len(rows) > 1 else 0,
        tuple(parts),
        _NORMS[norm and int(norm.offset)],
        activation,
        is_gated,
        residual is not None,
    )
    launch(plan_projection, (problem, config), operands)
    return results


def _share_out(problem: Problem, tile_m: int, device: Device) -> tuple[int, int]:
    """The widest tile that gives most SMs a block; or a wider one in slices of K, if x would be the limit."""
    widths = [width for width in (16, 32, 64, 128) if width >= STRIP * (1 + problem.is_gated)]
    widths = [one for one in widths if 2 * problem.stage_bytes(Config(tile_m, one, 1, 2)) <= device.shared_bytes]
    if tile_m <= 8 and problem.format == "Dense":  # x costs little, and smaller blocks share the SMs out more evenly
        widths.pop()
    tile_n = max((width for width in widths if problem.blocks(width) >= 0.7 * device.sms), default=widths[0])
    x_share = tile_m * 2 * STEP / (tile_n // STRIP * _TILE_BYTES[problem.format])  # bytes for each of the weight
    slices = 1
    if device.arch == 90 and 1 + x_share >= _L2_OVER_MEMORY:
        while slices < x_share and 2 * slices <= min(_MOST_SLICES, problem.k // (2 * STEP), widths[-1] // tile_n):
            slices *= 2
    return slices * tile_n, slices


def configure(problem: Problem, device: Device) -> Config:
    """A block takes under half of an SM's shared memory, so that one of the next kernel fits beside it."""
    tile_m = power_of_two(problem.m)
    tile_n, slices = _share_out(problem, tile_m, device)
    strips = 2 if tile_n > 32 and (tile_m > 8 or problem.format != "Dense") else 1
    config = Config(tile_m, tile_n, 8 * strips * STRIP // tile_n, 2, strips, slices)
    room = device.shared_bytes // 2 - KIB if device.has_dependent_launch else device.shared_bytes
    if slices == 1 and 2 * problem.stage_bytes(config._replace(teams=config.teams // 2)) > room:
        room = device.shared_bytes  # or it would have too few warps. Clusters of such blocks would leave SMs unused
    while config.teams > 1 and 3 * problem.stage_bytes(config) > room:
        config = config._replace(teams=config.teams // 2)
    if config.warps < 4:  # one for each of an SM's tensor cores
        config = config._replace(strips=1)
    steps = ceil_div(problem.k, slices * config.teams * STEP)
    return config._replace(stages=max(2, min(room // problem.stage_bytes(config), steps, 8)))


def plan_projection(device: Device, problem: Problem, config: Config | None = None) -> Plan:
    config = config or configure(problem, device)
    dtype = problem.dtype

    def pointer(slot: int, kind: torch.dtype, is_there: bool = True) -> Any:
        return Pointer(slot, kind) if is_there else NULL

    matrices: list[tuple[Any, ...]] = [(NULL, NULL, NULL, NULL, NULL, 0, 0)] * MOST_MATRICES
    for index, part in enumerate(problem.parts):
        data, scale, bias, out = range(_MATRICES + 4 * index, _MATRICES + 4 * index + 4)
        matrices[index] = (
            pointer(data, torch.uint8),
            pointer(scale, torch.float32, problem.format in _FORMATS.values()),
            pointer(bias, dtype, part.has_bias),
            pointer(out, dtype),
            Int(part.pitch, wide=True),
            part.first,
            part.n,
        )
    inputs = pointer(_X, dtype), pointer(_GAIN, dtype, problem.norm != "none")
    sizes = problem.x_pitch, problem.m, problem.k
    arguments = Struct(
        (tuple(matrices), *inputs, pointer(_RESIDUAL, dtype, problem.has_residual), *sizes, Scalar(_EPS))
    )

    kind = [TYPES[dtype], problem.format, f"Norm::{problem.norm}", f"Activation::{problem.activation or 'none'}"]
    kind += [str(problem.is_gated).lower(), *map(str, config)]
    program = cuda_program("project", f"{kind[0]}, Projection<{', '.join(kind)}>")
    grid, threads = problem.blocks(config.tile_n), 32 * config.warps
    plan = Plan(device, _MATRICES + 4 * len(problem.parts))
    early, shared = device.has_dependent_launch, problem.shared_bytes(config)
    cluster = (1, config.slices, 1) if config.slices > 1 else None
    plan.launches.append(
        Launch(program, (grid, config.slices, 1), (arguments,), early, (threads, 1, 1), shared, cluster)
    )
    return plan
