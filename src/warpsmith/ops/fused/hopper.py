"""The products on the Hopper GEMM, with operands in pieces and epilogues of their own."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops._layout.specialised import hopper_refusal
from warpsmith.ops._layout.walk import scratch
from warpsmith.ops.fused.layout import (
    Factors,
    FusedKernel,
    Norm,
    Projection,
    Rows,
    Tables,
    Term,
    as_gemm,
    is_transposed,
)
from warpsmith.ops.fused.operators import NORM_COLUMNS
from warpsmith.ops.fused.portable import Unfused
from warpsmith.ops.gemm.hopper.choice import Fixed, candidates, features_of, in_order
from warpsmith.ops.gemm.hopper.config import HopperConfig
from warpsmith.ops.gemm.hopper.cost import Features
from warpsmith.ops.gemm.hopper.epilogue import ABSENT, NULL, Epilogue, fastest_epilogue, matrix_argument
from warpsmith.ops.gemm.hopper.layout import add_hopper
from warpsmith.ops.gemm.hopper.operand import Piece, Pieces
from warpsmith.ops.gemm.hopper.search import WHOLE, Candidates, Parts
from warpsmith.ops.gemm.hopper.source import C_TYPES
from warpsmith.ops.gemm.problem import GemmProblem, describe
from warpsmith.ops.gemm.shared.embedded import matrix_of
from warpsmith.primitives.division import divisor
from warpsmith.runtime.arguments import WIDE, Scalar
from warpsmith.runtime.cuda.kernel import compiler_refusal
from warpsmith.runtime.device import Device
from warpsmith.runtime.problem import Operand, Problem

_VECTOR = 8  # 16-bit elements in 16 bytes
_LONGEST = WIDE // 8  # a size, so that those of all the pieces together stay below WIDE
_MOST_ROTATED = 128  # of a thread's sums, beside which it holds the tables
_PARAMETERS = ("gate", "up", "down", "gate_bias", "up_bias", "weight", "bias", "a", "b", "projection", "norm_weight")
_ANY_WIDTH = (*Tables._fields, "row_factors")


class Needs(NamedTuple):
    """What a launch asks of its config. No second kernel adds slices of K, since it would not know the epilogue."""

    is_heavy: bool = False  # see `Features`
    is_paired: bool = False
    has_inputs: bool = False  # A has a piece for each source of B, which neighbours along N may not share
    head: int = 0  # the channels of one that RoPE rotates, of which a tile holds whole ones
    columns: int = 1  # a tile's are a multiple of this

    def allow(self, config: HopperConfig) -> bool:
        if self.head and (config.swapped or config.tile_n % self.head or config.accumulators > _MOST_ROTATED):
            return False
        if config.tile_n % self.columns:
            return False
        if config.split_k > config.cluster_k or (config.swapped and (self.is_paired or self.has_inputs)):
            return False
        if self.is_paired and (config.tile_n % (2 * _VECTOR) or config.cluster_k > 1):
            return False
        return not self.has_inputs or config.cluster_n == 1


class Fused(Unfused):
    fixed: Fixed = ()  # settings that every fused launch must have

    def add_sum(self, terms: Sequence[Term], out: Operand, divisors: Operand | None = None) -> None:
        """One product, whose K runs through the terms."""
        if len(terms) == 1:
            return super().add_sum(terms, out, divisors)
        depths = [term.x.shape[1] for term in terms]
        config = self._choose(_product(terms[0], out)._replace(k=sum(depths)), Needs())
        *firsts, depth = _starts(depths, config.tile_k)
        a, b = (
            Pieces([[_piece(one, first_k=first)] for one, first in zip(side, firsts, strict=True)])
            for side in zip(*terms, strict=True)
        )
        problem = _product(terms[0], out)._replace(k=depth)
        self._launch(problem, config, a, b, _scaled(fastest_epilogue(problem, config, out.slot), divisors, True))

    def add_norm(self, term: Term, residual: Operand, norm: Norm) -> Operand | None:
        """Only bfloat16 has the range for rows that are not yet normalised."""
        rows, width = norm.total.shape
        if term.x.dtype != torch.bfloat16 or width % NORM_COLUMNS or not residual.is_dense:
            return super().add_norm(term, residual, norm)
        problem = _product(term, norm.total)
        a, b = (Pieces([[_piece(one)]]) for one in term)
        lengths = scratch(self.plan, torch.float32, (rows, width // NORM_COLUMNS))
        matrices = map(_argument, (norm.total, norm.weight.unsqueeze(0)))
        members = (*matrices, residual.pointer, norm.weighted.pointer, _argument(lengths))
        config = self._choose(problem, Needs(is_heavy=True, columns=NORM_COLUMNS))
        self._launch(problem, config, a, b, Epilogue("NormedSum", members, _VECTOR, "norm.cuh"))
        self.add_row_factors(lengths, norm)
        return norm.row_factors

    def add_last(self, term: Term, out: Operand, bias: Operand | None, residual: Operand | None) -> None:
        if bias or not (residual and residual.is_dense and residual.dtype == term.x.dtype):
            return super().add_last(term, out, bias, residual)
        problem = _product(term, out)
        a, b = (Pieces([[_piece(one)]]) for one in term)
        epilogue = Epilogue("Residual", (_argument(out), residual.pointer), _VECTOR, "gate.cuh")
        self._launch(problem, self._choose(problem, Needs(is_heavy=True)), a, b, epilogue)

    def add_projections(self, x: Operand, projections: Sequence[Projection], alpha: int | None = None) -> None:
        """One product, whose N runs through the weights. Their updates are a further segment of K."""
        updates = [one.update for one in projections if one.update]
        if len(projections) == 1 and not updates:
            return super().add_projections(x, projections, alpha)
        tables = next((one.tables for one in projections if one.tables), None)
        needs = Needs(has_inputs=bool(updates) and len(projections) > 1, head=tables.cos.shape[-1] if tables else 0)
        if tables and not self._can_rotate(tables, needs):
            self.add_projections(x, [one._replace(tables=None) for one in projections], alpha)
            return self.add_rotations(projections)

        first, widths = projections[0], tuple(one.weight.shape[0] for one in projections)
        is_tall = is_transposed(first.out)
        rank = max((update.x.shape[1] for update in updates), default=0)
        problem = _product(Term(x, first.weight), first.out)
        whole = _widened(problem, sum(widths), is_tall)._replace(k=problem.k + rank)
        config = self._choose(whole, needs, Parts(heights=widths) if is_tall else Parts(widths=widths))

        *firsts, width = _starts(widths, config.tile_m if is_tall else config.tile_n)
        inputs = [[_piece(x)] * (len(projections) if updates else 1)]
        weights = [[_piece(one.weight, row) for one, row in zip(projections, firsts, strict=True)]]
        if updates:
            _, first_k = _starts([problem.k], config.tile_k)
            pairs = [
                _update(one.update, updates[0], row, first_k) for one, row in zip(projections, firsts, strict=True)
            ]
            inputs.append([pair[0] for pair in pairs])
            weights.append([pair[1] for pair in pairs])
            problem = problem._replace(k=first_k + rank)

        stores = [fastest_epilogue(_product(Term(x, one.weight), one.out), config, one.out.slot) for one in projections]
        products = tuple(
            (store.members, one.bias.pointer if one.bias else NULL, row, size, int(one.tables is not None))
            for one, store, row, size in zip(projections, stores, firsts, widths, strict=True)
        )
        (store_type,) = {store.type for store in stores}
        rope_type, rope = _rotation(tables)
        is_biased = any(one.bias for one in projections)
        kind = f"Projections<{len(products)}, {_spell(is_tall)}, {store_type}, {_spell(is_biased)}, {rope_type}>"
        a, b = (weights, inputs) if is_tall else (inputs, weights)
        epilogue = Epilogue(kind, (products, rope), _VECTOR, "projections.cuh", can_wait=stores[0].can_wait)
        self._launch(_widened(problem, width, is_tall), config, Pieces(a), Pieces(b), epilogue, alpha)

    def _can_rotate(self, tables: Tables, needs: Needs) -> bool:
        """In the epilogue."""
        if needs.head % (2 * _VECTOR) or not all(one.is_dense for one in tables):
            return False
        return bool(_allowed(needs, (False, False), self.plan.device, self.fixed).configs)

    def add_gate(
        self, x: Rows, weights: Factors, biases: Factors, activation: str, hidden: Operand, saved: Factors
    ) -> None:
        """Half of each tile is from the gate's weight, and half from the same rows of any other."""
        is_gated = len(weights) == 2
        problem = _widened(_product(Term(x.values, weights[0]), hidden), len(weights) * hidden.shape[1], False)
        config = self._choose(problem, Needs(is_heavy=True, is_paired=is_gated))
        kind = f"Gate<Activation::{activation}, {_saves(saved, hidden)}, {'Matrix<Element>' if biases else 'Absent'}>"
        addends = [_argument(biases[i].unsqueeze(0)) if biases else ABSENT for i in (0, -1)]
        members = (_argument(hidden), *_two(saved or [hidden]), *addends)
        epilogue = Epilogue(kind, members, _VECTOR, "gate.cuh", partner=config.tile_n // 2 if is_gated else 0)
        a, b = Pieces([[_piece(x.values)]]), Pieces([list(map(_piece, weights))], is_gated)
        self._launch(problem, config, a, b, _scaled(epilogue, x.factors))

    def add_gate_backward(
        self, grad: Rows, down: Operand | None, saved: Factors, activation: str, grads: Factors, hidden: Operand | None
    ) -> None:
        if not (down and all(one.is_dense for one in saved)):
            return super().add_gate_backward(grad, down, saved, activation, grads, hidden)
        term = Term(grad.values, down.transposed())
        problem = _product(term, grads[0])
        config = self._choose(problem, Needs(is_heavy=True))
        is_gated, again = len(saved) == 2, hidden is not None and hidden not in saved
        kind = f"GateBackward<Activation::{activation}, {_spell(is_gated)}, {_saves(saved, hidden)}, {_spell(again)}>"
        members = (_argument(hidden or grads[0]), *_two(saved), *_two(grads))
        a, b = (Pieces([[_piece(one)]]) for one in term)
        self._launch(problem, config, a, b, _scaled(Epilogue(kind, members, _VECTOR, "gate.cuh"), grad.factors))

    def _choose(self, problem: GemmProblem, needs: Needs, parts: Parts = WHOLE) -> HopperConfig:
        device, features = self.plan.device, features_of(problem)._replace(heavy_epilogue=needs.is_heavy)
        return in_order(problem, _cheapest(features, needs, parts, device, self.fixed), device, dict(self.fixed))

    def _launch(
        self, problem: GemmProblem, config: Any, a: Pieces, b: Pieces, epilogue: Epilogue, alpha: int | None = None
    ) -> None:
        add_hopper(self.plan, problem, config, (problem.a, a), (problem.b.transposed(), b), epilogue, Scalar(alpha))


class Hopper(FusedKernel):
    name = "hopper"
    summary = "the Hopper GEMM: one launch for products that share an input or a result, with gates and RoPE"
    products = Fused

    def suits(self, dtype: str) -> bool:
        return dtype in ("bf16", "fp16")

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if reason := hopper_refusal(device):
            return reason
        if problem.first.dtype == torch.float32:
            return "it takes float16 and bfloat16"
        for name, x in problem.tensors + problem.results:
            if x and not all(0 < size < _LONGEST for size in (math.prod(x.shape[:-1]), x.shape[-1])):
                return f"{name} is empty, or too long for TMA's coordinates"
            if x and x.shape[-1] % _VECTOR and name not in _ANY_WIDTH:
                return f"the width of {name} is no multiple of {_VECTOR}"
            if x and name.rstrip("012") in _PARAMETERS and not _is_readable(x):
                return f"the rows of {name} are not contiguous from multiples of 16 bytes"
        if (factors := dict(problem.tensors).get("row_factors")) and not factors.is_dense:
            return "row_factors is not contiguous"
        return compiler_refusal(device)


def _is_readable(x: Operand) -> bool:
    return matrix_of(x if len(x.shape) == 2 else x.unsqueeze(0)).tma_reads(along_k=True)


@functools.lru_cache(maxsize=4096)
def _cheapest(features: Features, needs: Needs, parts: Parts, device: Device, fixed: Fixed) -> HopperConfig:
    return _allowed(needs, features.transposed, device, fixed).cheapest(features, parts)


@functools.lru_cache(maxsize=256)
def _allowed(needs: Needs, transposed: tuple[bool, bool], device: Device, fixed: Fixed) -> Candidates:
    return candidates(2, transposed, needs.is_heavy, device, fixed).where(needs.allow)


def _product(term: Term, out: Operand) -> GemmProblem:
    return describe(*as_gemm(term, out))


def _widened(problem: GemmProblem, size: int, along_m: bool) -> GemmProblem:
    if along_m:
        return problem._replace(m=size, a=problem.a._replace(rows=size))
    return problem._replace(n=size, b=problem.b._replace(cols=size))


def _starts(sizes: Sequence[int], unit: int) -> list[int]:
    """Where each begins if it takes whole units, and then where they end."""
    return [0, *itertools.accumulate(ceil_div(size, unit) * unit for size in sizes)]


def _piece(x: Operand, first_row: int = 0, first_k: int = 0) -> Piece:
    return Piece(matrix_of(x), x.slot, first_row, first_k)


def _update(update: Term | None, other: Term, first_row: int, first_k: int) -> tuple[Piece, Piece]:
    """A product that has none takes another's, so placed that its tiles lie beyond it and are zeros."""
    if update:
        return _piece(update.x, 0, first_k), _piece(update.weight, first_row, first_k)
    return _piece(other.x, -other.x.shape[0], first_k), _piece(other.weight, -other.weight.shape[0], first_k)


def _rotation(tables: Tables | None) -> tuple[str, tuple[Any, ...]]:
    """Its C++ type, and its members."""
    if tables is None:
        return "Absent", ABSENT
    *positions, head = tables.cos.shape
    members = (tables.cos.pointer, tables.sin.pointer, divisor(math.prod(positions)))
    return f"Rotation<{C_TYPES[tables.cos.dtype]}, {head}>", members


def _scaled(epilogue: Epilogue, factors: Operand | None, divides: bool = False) -> Epilogue:
    if factors is None:
        return epilogue
    members = (epilogue.members, factors.pointer, factors.shape[0])
    return epilogue._replace(type=f"RowScaled<{epilogue.type}, {_spell(divides)}>", members=members, header="norm.cuh")


def _argument(x: Operand) -> tuple[Any, ...]:
    return matrix_argument(matrix_of(x), x.slot)


def _saves(saved: Factors, hidden: Operand | None) -> str:
    return f"Saves::{'product' if hidden in saved else 'factors' if saved else 'nothing'}"


def _two(factors: Factors) -> tuple[Any, ...]:
    """An epilogue never touches the second, if there is only one."""
    return factors[0].pointer, factors[-1].pointer


def _spell(flag: bool) -> str:
    return str(flag).lower()
