"""Lays out the launches of the IEEE float32 GEMM: any copies, the product, and the sum over any slices of K."""

import sys
from pathlib import Path
from typing import Any

import torch

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops.gemm.problem import ALPHA, BETA, BIAS, OUT, SAVED, SLOTS, A, B, C, GemmProblem, Matrix
from warpsmith.ops.gemm.shared import split_k
from warpsmith.ops.gemm.shared.pack import with_whole_vectors
from warpsmith.ops.gemm.simt.choice import MOST_SLICES, Cut, SimtConfig, count_blocks, cut_of, ranked_configs
from warpsmith.runtime.arguments import NULL, WIDE, Int, Pointer, Scalar, Struct
from warpsmith.runtime.cuda.binding import ACTIVATIONS
from warpsmith.runtime.cuda.kernel import compiler_refusal
from warpsmith.runtime.cuda.program import specialised
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Kernel, Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.program import Launch

_KERNEL = Path(__file__).with_name("kernel.cuh")
_THREADS = 128
_PROMISING = 8  # configs
_USES_THAT_REPAY_A_COPY = 512

Placed = tuple[Matrix, int]  # with its slot


class Simt(Kernel[GemmProblem, SimtConfig]):
    name = "simt"
    summary = "CUDA C++ for IEEE float32 on the CUDA cores of any GPU: double buffering, split-K of the last wave"
    config_type = SimtConfig

    def suits(self, dtype: str) -> bool:
        return dtype == "fp32"

    def refusal(self, problem: GemmProblem, device: Device) -> str | None:
        if problem.a.dtype != torch.float32:
            return f"it takes float32, not {problem.a.dtype}"
        return simt_refusal(problem, device)

    def configure(self, problem: GemmProblem, device: Device, settings: Settings) -> SimtConfig:
        return ranked_configs(problem, device, settings)[0]

    def configs(self, problem: GemmProblem, device: Device) -> list[SimtConfig]:
        return ranked_configs(problem, device, {})[:_PROMISING]

    def plan(self, problem: GemmProblem, config: SimtConfig, device: Device) -> Plan:
        plan, cut = Plan(device, SLOTS), cut_of(problem, config, device)
        a, b = _readable(plan, problem.a, A, problem.n), _readable(plan, problem.b.transposed(), B, problem.m)
        if cut.slices == 1:
            add_simt(plan, problem, config, a, b, cut)
        else:
            product, slot = split_k.partial_sums(plan, problem._replace(m=problem.m - cut.first_row), cut.slices)
            add_simt(plan, problem, config, a, b, cut, (product.out, slot))
            split_k.sum_slices(plan, problem, cut.slices, slot, product.out.row, cut.first_row)
        return plan


def simt_refusal(problem: GemmProblem, device: Device) -> str | None:
    """Of a problem in float32."""
    tiles = problem.batch * ceil_div(problem.m, 32) * ceil_div(problem.n, 32)
    if max(problem.m, problem.n, problem.k, tiles * MOST_SLICES // 2) >= WIDE:
        return "it counts each size, and its blocks, in 32 bits"
    return compiler_refusal(device)


def add_simt(
    plan: Plan,
    problem: GemmProblem,
    config: SimtConfig,
    a: Placed,
    b: Placed,
    cut: Cut,
    partials: Placed | None = None,
    verdicts: Pointer | None = None,
) -> None:
    """Adds the product of operands that have K along their columns. The kernel's `Arguments` describes the rest."""
    out, bias, c = problem.out, problem.bias, problem.c
    axes = max(1, *(len(matrix.axes) for matrix in (a[0], b[0], out, c) if matrix))
    constants = {
        **{"TILE_M": config.tile_m, "TILE_N": config.tile_n, "TILE_K": config.tile.depth},
        **{"A_ALONG_K": _is_along_k(a[0]), "A_WIDTH": _width(*a)},
        **{"B_ALONG_K": _is_along_k(b[0]), "B_WIDTH": _width(*b)},
        **{"OUT_WIDTH": 4 if out.row_major and out.has_whole_vectors else 1},
        **{"BLOCKS": config.tile.blocks, "AXES": axes, "HAS_C": c is not None, "SAVES": problem.saves},
        "ACTIVATION_INDEX": ACTIVATIONS.index(problem.activation),
    }
    types = {"Out": out.dtype, "Bias": (bias or out).dtype, "C": (c or out).dtype}
    program = specialised(_KERNEL, "gemm_simt", **constants, **types)
    matrices = (a, b, (out, OUT), (out if problem.saves else None, SAVED), (bias, BIAS), (c, C))
    arguments = (
        *(_argument(matrix, slot, axes) for matrix, slot in matrices),
        *(Scalar(ALPHA), Scalar(BETA if c else None), problem.batch, problem.m, problem.n, problem.k, *cut),
        *((Pointer(partials[1], torch.float32), Int(partials[0].row, wide=True)) if partials else (NULL, NULL)),
        verdicts or NULL,
    )
    grid = (sum(count_blocks(problem, config, cut)), 1, 1)
    plan.launches.append(Launch(program, grid, Struct(arguments), plan.device.has_dependent_launch, (_THREADS, 1, 1)))


def _argument(matrix: Matrix | None, slot: int, axes: int) -> tuple[Any, ...]:
    """As the kernel's `Matrix` has it."""
    own = [*(matrix.axes if matrix else ()), *[(1, 1, 0)] * axes][:axes]
    batch = tuple([(period, size, Int(stride, wide=True)) for period, size, stride in own])
    if matrix is None:
        return NULL, NULL, NULL, batch
    return Pointer(slot, matrix.dtype), Int(matrix.row, wide=True), Int(matrix.col, wide=True), batch


def _is_along_k(matrix: Matrix) -> bool:
    """Whether neighbouring threads should load along its rows."""
    return matrix.row_major or (matrix.row != 1 and matrix.col <= matrix.row)


def _width(matrix: Matrix, slot: int) -> int:
    """The lines of a copy end in zeros, up to a whole vector."""
    return 4 if matrix.has_whole_vectors or slot >= SLOTS else 1


def _readable(plan: Plan, matrix: Matrix, slot: int, uses: int) -> Placed:
    """The operand, with K along its columns; or if it is used enough to repay one, a copy that loads in vectors."""
    if uses < _USES_THAT_REPAY_A_COPY or 0 in (matrix.rows, matrix.cols):
        return matrix, slot
    return with_whole_vectors(plan, matrix, slot, "ab"[slot], sys.maxsize)
