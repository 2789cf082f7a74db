"""Softmax, the norms and their gradients in float64, and how far from them an honest result may be."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from warpsmith.ops._spec.bounds import FLOAT32, exp_error, pieces, rounded, signed_sum_error, sum_error, wide
from warpsmith.runtime.op import Request
from warpsmith.runtime.spec import Expected

Tensor = torch.Tensor


def _along_dim(request: Request) -> tuple[int, float, Iterator[tuple[Any, ...]]]:
    dim, shape = request.modes["dim"], request.shape
    return (
        dim,
        sum_error(shape[dim] if shape else 1),
        pieces(shape, range(dim, dim + 1)) if 0 not in shape else iter(()),
    )


def softmax(request: Request) -> Iterator[Expected]:
    (dim, summing, parts), dtype = _along_dim(request), request.blanks[0].dtype
    for where in parts:
        x = request.first.detach()[where].to(dtype).double()
        if request.op.name == "log_softmax":
            value = x.log_softmax(dim)
            yield rounded(where, value, summing + FLOAT32 * (16 + 4 * value.abs()), dtype)
        else:
            value, below = x.softmax(dim), x.amax(dim, keepdim=True) - x
            yield rounded(where, value, (summing + exp_error(2 * below)) * value, dtype)


def softmax_backward(request: Request) -> Iterator[Expected]:
    dim, summing, parts = _along_dim(request)
    for where in parts:
        grad, y = (wide(x, where) for x in request.tensors.values())
        if request.op.name == "log_softmax_backward":
            value = grad - y.exp() * grad.sum(dim, keepdim=True)
            bound = y.exp() * (summing + exp_error(y)) * grad.abs().sum(dim, keepdim=True) + 2 * FLOAT32 * grad.abs()
        else:
            value = y * (grad - (grad * y).sum(dim, keepdim=True))
            bound = y * (summing * (grad * y).abs().sum(dim, keepdim=True) + 4 * FLOAT32 * grad.abs())
        yield rounded(where, value, bound, request.modes["dtype"])


class _Normalised(NamedTuple):
    value: Tensor
    scale: Tensor
    size: Tensor  # what its error is a share of


class _Rows:
    def __init__(self, request: Request) -> None:
        shape = request.shape
        self.dims = range(len(shape) - request.modes["dims"], len(shape))
        self.parts = pieces(shape, self.dims)
        self.error = sum_error(math.prod(shape[self.dims.start :]))
        self.is_centred, self.eps = request.op.name.startswith("layer"), request.scalars["eps"]
        weight, plus_one = request.tensors["weight"], request.modes.get("plus_one", False)
        self.weight: Any = 1.0 if weight is None else wide(weight) + plus_one

    def mean(self, x: Tensor) -> Tensor:
        return x.mean(tuple(self.dims), keepdim=True)

    def normalise(self, x: Tensor) -> _Normalised:
        centred = x - self.mean(x) if self.is_centred else x
        scale = (self.mean(centred.square()) + self.eps).rsqrt()
        # The mean is only as exact as a sum of x can be, however small the spread.
        slack = scale * self.mean(x.abs()) if self.is_centred else 0
        return _Normalised(centred * scale, scale, (centred * scale).abs() + slack)


def norm(request: Request) -> Iterator[Expected]:
    rows, blanks = _Rows(request), request.blanks
    bias, residual = request.tensors.get("bias"), request.tensors.get("residual")
    for where in rows.parts:
        x = request.first.detach()[where]
        if residual is not None:
            x = x + residual.detach()[where]
            yield rounded(where, x.double(), x.new_zeros((), dtype=torch.float64), x.dtype, output=1)
        normed = rows.normalise(x.double())
        value = normed.value * rows.weight + (0 if bias is None else wide(bias))
        yield rounded(where, value, rows.error * normed.size * abs(rows.weight), blanks[0].dtype)


def norm_backward(request: Request) -> Iterator[Expected]:
    rows, (out, *totals), carried = _Rows(request), request.blanks, request.tensors.get("carried")
    row = out.shape[rows.dims.start :]
    sums = request.first.new_zeros((2, 2, *row), dtype=torch.float64)  # of the weight and the bias: terms, squares
    for where in rows.parts:
        grad, (normed, scale, size) = wide(request.first, where), rows.normalise(wide(request.tensors["x"], where))
        pushed = grad * rows.weight
        value = scale * (pushed - rows.is_centred * rows.mean(pushed) - normed * rows.mean(pushed * normed))
        sizes = pushed.abs() + rows.mean(pushed.abs()) + size * rows.mean((pushed * normed).abs())
        bound = 2 * rows.error * scale * (sizes + normed.abs() * rows.mean(pushed.abs() * size))
        yield rounded(where, value if carried is None else value + wide(carried, where), bound, out.dtype)
        for i, terms in enumerate([(grad * normed, (grad * size).square()), (grad, grad.square())]):
            sums[i] += torch.stack([one.sum_to_size(row) for one in terms])
    count = out.numel() // max(1, math.prod(row))
    for i, (total, (value, squares)) in enumerate(zip(totals, sums, strict=False)):
        if total is not None:
            bound = signed_sum_error(count, squares, value) + (i == 0) * 2 * rows.error * (squares.sqrt() + value.abs())
            yield rounded((...,), value, bound, total.dtype, output=i + 1)
