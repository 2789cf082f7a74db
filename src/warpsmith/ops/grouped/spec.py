"""The specs of the grouped GEMM and of its weights' gradient."""

import dataclasses
import functools
from dataclasses import dataclass

import torch

from warpsmith.ops._spec.base import capped, gradients, public
from warpsmith.ops._spec.bounds import rounded, wide
from warpsmith.ops.gemm.reference import Rounding, summation_bound
from warpsmith.ops.grouped import api, operators
from warpsmith.runtime.op import Request
from warpsmith.runtime.spec import Call, Expected, Normal, Reference, Spec, Stresses, Suite


@dataclass(frozen=True)
class GroupedCase:
    groups: int
    rows: int
    n: int
    k: int
    dtype: str = "bf16"
    skewed: bool = False  # half the rows are in one group

    def __str__(self) -> str:
        return f"{self.groups} groups, {self.rows}x{self.n}x{self.k} {self.dtype}{' skewed' * self.skewed}"


def _offsets(case: GroupedCase, normal: Normal) -> torch.Tensor:
    """Each row goes to a group at random."""
    generator = torch.Generator().manual_seed(normal.seed)
    chosen = torch.randint(case.groups, (case.rows,), generator=generator, device="cpu")
    chosen[: case.rows // 2 * case.skewed] = case.groups // 2
    return chosen.bincount(minlength=case.groups).cumsum(0).to(normal.place, torch.int32)


def _inputs(case: GroupedCase, normal: Normal) -> Call:
    """The weights are stored groups x N x K, as a model's are."""
    a, weights = normal(case.rows, case.k), normal(case.groups, case.n, case.k)
    return Call(api.grouped_gemm, (a, weights.mT, _offsets(case, normal)), {})


def _backward_arguments(case: GroupedCase, normal: Normal) -> tuple[torch.Tensor, ...]:
    return normal(case.rows, case.n), normal(case.rows, case.k), _offsets(case, normal)


def _stresses(call: Call) -> Stresses:
    a, b, offsets = call.args
    yield "strides", "with A and B stored transposed", call.but(a.T.contiguous().T, b.contiguous())
    yield None, "with rows after the last group", call.but(a, b, offsets // 2)


def _reference(request: Request) -> Reference:
    given, dtype = request.tensors, request.first.dtype
    where: tuple[int | slice]
    rounding: Rounding = "ieee" if dtype == torch.float32 else "truncated"
    a, start = given["a"], 0
    for group, offset in enumerate(given["offsets"].tolist()):
        rows = slice(start, start := min(max(offset, start), len(a)))
        if "b" in given:
            where, left, right = (rows,), wide(a, (rows,)), wide(given["b"], (group,))
        else:
            where, left, right = (group,), wide(a, (rows,)).T, wide(given["grad"], (rows,))
        value, spread = left @ right, (left.square() @ right.square()).sqrt()
        yield rounded(where, value, summation_bound(spread, value.abs(), len(right), rounding), dtype)
    if "b" in given:
        zeros = a.new_zeros(len(a) - start, request.shape[1], dtype=torch.float64)
        yield Expected((slice(start, None),), zeros, zeros)


_CASES = [GroupedCase(8, 16384, 14336, 4096), GroupedCase(128, 65536, 1536, 2048), GroupedCase(128, 512, 1536, 2048)]
_spec = functools.partial(
    Spec,
    sizes="GROUPSxROWSxNxK",
    alone=1,
    new_case=GroupedCase,
    default_shapes=[(128, 65536, 1536, 2048)],
    default_dtypes=["bf16"],
    small_shapes=[(2, 128, 128, 128), (5, 300, 136, 72), (40, 27, 24, 200), (1, 1, 1, 1), (3, 79, 35, 19)],
    large_shapes=[(8, 20001, 1000, 520), (300, 1000, 264, 1024)],
    options=[{"skewed": True}],
    shrink=capped(groups=5, rows=200, n=72, k=136),
    reference=_reference,
    flops=lambda request: 2 * request.tensors["a"].numel() * request.shape[-1],
)
GROUPED_GEMM = _spec(
    op=operators.grouped_gemm,
    summary="each group of rows times its own matrix, with the groups' ends on the device",
    **public(api.grouped_gemm, api.grouped_request),
    inputs=_inputs,
    stresses=_stresses,
    suites={
        "grouped": Suite(_CASES, "torch"),
        "grouped-others": Suite([dataclasses.replace(_CASES[1], skewed=True)], "torch"),
    },
)
GROUPED_GEMM_BACKWARD = _spec(
    **gradients(operators.grouped_gemm_backward, _backward_arguments),
    suites={"grouped-others": Suite(_CASES[:2], "torch")},
)
