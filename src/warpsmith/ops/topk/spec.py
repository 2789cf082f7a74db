"""The specs of top-k and of its backward pass."""

import functools
from dataclasses import dataclass
from typing import Any

from warpsmith.ops._spec.base import capped, gradients, public, transposed_input
from warpsmith.ops._spec.bounds import exact, pieces
from warpsmith.ops.topk import api, operators
from warpsmith.runtime.op import Request
from warpsmith.runtime.program import KernelFault
from warpsmith.runtime.spec import Call, Normal, Reference, Spec, Stresses, Suite


@dataclass(frozen=True)
class TopkCase:
    rows: int
    cols: int
    k: int
    dtype: str = "fp32"

    def __str__(self) -> str:
        return f"{self.rows}x{self.cols} k{self.k} {self.dtype}"


def _case(rows: int, cols: int, k: int, dtype: str) -> TopkCase:
    if k > cols:
        raise ValueError(f"k must be at most the {cols} columns, got {k}")
    return TopkCase(rows, cols, k, dtype)


def _stresses(call: Call) -> Stresses:
    x = call.args[0]
    yield from transposed_input(call)
    yield None, "with many ties", call.but(x.round())
    yield None, "with no value above zero", call.but(-1 - x.abs())
    yield "largest", "for the smallest", call.but(largest=False)


def _elements(call: Call, request: Request, result: Any) -> Any:
    """Among ties any indices are right, so what is compared is the elements at which they point."""
    values, indices = result
    x, dim, largest = request.first.detach(), request.modes["dim"], request.modes["largest"]
    if indices.numel() and not 0 <= int(indices.min()) <= int(indices.max()) < (x.shape[dim] if x.dim() else 1):
        raise KernelFault(f"gave indices from {int(indices.min())} to {int(indices.max())}, beyond its rows")
    if x.dim() and bool((indices.sort(dim).values.diff(dim=dim) == 0).any()):
        raise KernelFault("gave an index twice in one row")
    if not request.modes["sorted"]:
        values, order = values.sort(dim=dim, descending=largest)
        indices = indices.gather(dim, order)
    return values, x.gather(dim, indices)


def _reference(request: Request) -> Reference:
    x, (k, dim, largest, _) = request.first.detach(), request.modes.values()
    for where in pieces(tuple(x.shape), range(dim, dim + 1)):
        ranked = x[where].sort(dim=dim, descending=largest).values
        yield from (exact(where, ranked.narrow(dim, 0, k) if x.dim() else ranked, output) for output in (0, 1))


def _backward_arguments(case: TopkCase, normal: Normal) -> tuple[Any, ...]:
    indices = normal(case.rows, case.cols).topk(case.k).indices
    return normal(case.rows, case.k), indices, (case.rows, case.cols), 1


def _backward_reference(request: Request) -> Reference:
    value = request.run_pytorch().detach()
    return (exact(where, value[where]) for where in pieces(tuple(value.shape)))


_SHAPES = ((16384, 128, 8), (64, 131072, 50), (1, 131072, 50), (4096, 32768, 32))
_spec = functools.partial(
    Spec,
    sizes="ROWSxCOLSxK",
    alone=1,
    new_case=_case,
    default_shapes=_SHAPES[1:2],
    default_dtypes=["fp32"],
    small_shapes=[(16, 128, 8), (4, 2048, 32), (7, 79, 5), (1, 1, 1), (3, 19, 19), (2, 4099, 1), (2, 9001, 130)],
    large_shapes=[(33, 50257, 50), (2, 262144, 2048)],
    shrink=capped(rows=16, cols=4099, k=4099),
    flops=lambda request: request.first.numel(),
)
TOPK = _spec(
    op=operators.topk,
    summary="the k largest or smallest along a dimension, and their indices",
    **public(api.topk, api.topk_request),
    inputs=lambda case, normal: Call(api.topk, (normal(case.rows, case.cols), case.k), {}),
    stresses=_stresses,
    reference=_reference,
    compared=_elements,
    suites={"topk": Suite([TopkCase(*shape) for shape in _SHAPES], "torch", beside=("copy", "compiled"))},
)
TOPK_BACKWARD = _spec(**gradients(operators.topk_backward, _backward_arguments), reference=_backward_reference)
