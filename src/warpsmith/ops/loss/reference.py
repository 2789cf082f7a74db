"""The losses and their gradients in float64, and how far from them an honest result may be."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from warpsmith.ops._spec.bounds import CHUNK_ELEMENTS, FLOAT32, dot_error, exp_error, rounded, sum_error, wide
from warpsmith.ops.loss.operators import class_dim, rows_shape
from warpsmith.runtime.op import Request
from warpsmith.runtime.spec import Expected

Tensor = torch.Tensor


class Rows(NamedTuple):
    """Some rows of logits. All but `dlogits` and its error are column vectors."""

    where: slice
    saved: Tensor  # as the forward pass leaves it
    loss_error: Tensor
    dlogits: Tensor  # of each row's own loss
    dlogits_error: Tensor


def _is_linear(request: Request) -> bool:
    return request.op.name.startswith("linear")


def _product_error(a: Tensor, b_squares: Tensor, value: Tensor) -> Tensor:
    """A GEMM's, on tensor cores."""
    depth = a.shape[-1]
    return dot_error(depth) * ((a.square() @ b_squares).sqrt() + value.abs())


def by_row(logits: Tensor) -> Tensor:
    """With the classes last, and the other dimensions flattened."""
    dim = class_dim(logits)
    return logits.movedim(dim, -1).reshape(math.prod(rows_shape(logits)), logits.shape[dim])


def _logits(request: Request) -> Iterator[tuple[slice, Tensor, Any]]:
    """A few rows at a time, with the most that a logit in each may be off."""
    x, weight = request.tensors["x"].detach(), request.tensors["weight"]
    columns = wide(weight).T if _is_linear(request) else None
    x = by_row(x) if columns is None else x.reshape(request.tensors["target"].numel(), x.shape[-1])
    step = max(1, CHUNK_ELEMENTS // max(1, (x if columns is None else columns).shape[1]))
    squares = None if columns is None else columns.square()
    for where in (slice(start, start + step) for start in range(0, len(x), step)):
        if columns is None or squares is None:
            yield where, x[where].double(), 0.0
        else:
            logits = x[where].double() @ columns
            if (bias := request.tensors["bias"]) is not None:
                logits += wide(bias)
            yield where, logits, _product_error(x[where].double(), squares, logits).amax(1, keepdim=True)


def _capped(request: Request, logits: Tensor, off: Any) -> tuple[Tensor, Any, Any]:
    """After the scale and the soft cap: the logits, their derivative, and the most that one may be off."""
    scale = request.scalars.get("scale", 1)
    if not request.modes.get("caps"):
        return scale * logits, scale, abs(scale) * off
    cap = request.scalars["softcap"]
    share = torch.tanh(logits * scale / cap)
    return cap * share, scale * (1 - share.square()), abs(scale) * off + 16 * FLOAT32 * cap


def rows(request: Request) -> Iterator[Rows]:
    labels, smoothing = request.tensors["target"].detach(), request.scalars["smoothing"]
    is_soft = labels.is_floating_point()
    labels = by_row(labels) if is_soft else labels.reshape(-1, 1)
    weight = None if _is_linear(request) else request.tensors["weight"]
    for where, products, product_error in _logits(request):
        logits, derivative, off = _capped(request, products, product_error)
        classes, target = logits.shape[1], labels[where]
        weights = logits.new_ones(classes) if weight is None else wide(weight)
        if is_soft:
            counts = torch.ones_like(target[:, :1], dtype=torch.bool)
            own, is_lost = weights * target.double(), ~counts
        else:
            counts = target != request.modes["ignore_index"]
            own = weights * (torch.arange(classes, device=target.device) == target)
            is_lost = (target < 0) | (target >= classes)
        wanted = (1 - smoothing) * own + smoothing / classes * weights
        mass = wanted.sum(1, keepdim=True).masked_fill(is_lost, math.nan)

        logs, largest = logits.log_softmax(1), logits.amax(1, keepdim=True)
        terms = (wanted * -logs).masked_fill((own == 0) & (smoothing == 0 and not is_soft) & logs.isinf(), 0)
        loss = torch.where(counts, terms.sum(1, keepdim=True) + 0 * mass, 0)
        pull = mass * logs.amax(1, keepdim=True).exp()
        saved = torch.cat([loss, largest, pull, counts * (1.0 if is_soft else own.sum(1, keepdim=True))], 1)
        share = sum_error(classes) + 2 * off
        loss_error = torch.where(counts, 2 * share * mass.abs() + sum_error(classes) * loss.abs(), 0)
        dlogits = torch.where(counts, logs.exp() * mass - wanted, 0)
        error = logs.exp() * mass.abs() * (2 * share + exp_error(logits - largest)) + 8 * FLOAT32 * wanted.abs()
        if request.modes.get("caps"):
            error = error + 2 * dlogits.abs() * off / request.scalars["softcap"]
        error = torch.where(counts, error, 0) * abs(request.scalars.get("scale", 1))
        yield Rows(where, saved, loss_error, dlogits * derivative, error)


def saved(request: Request) -> tuple[Tensor, Tensor]:
    """For all the rows: what the forward pass leaves, and the error of each loss."""
    empty = request.first.new_zeros((0, 5), dtype=torch.float64)
    found = torch.cat([empty, *(torch.cat([part.saved, part.loss_error], 1) for part in rows(request))])
    return found[:, :4], found[:, 4]


def loss(request: Request) -> Iterator[Expected]:
    (found, errors), out = saved(request), request.blanks[0]
    losses, reduction = found[:, 0], request.modes["reduction"]
    if reduction == "none":
        yield rounded((...,), losses.reshape(out.shape), errors.reshape(out.shape), out.dtype)
    else:
        count = found[:, 3].sum() if reduction == "mean" else found.new_ones(())
        bound = errors.sum() + 2 * sum_error(len(losses)) * losses.abs().sum()
        yield rounded((...,), losses.sum() / count, bound / abs(count), out.dtype)


def _scaled_dlogits(request: Request) -> Iterator[tuple[slice, Tensor, Tensor]]:
    grad, count, target = (request.tensors[name] for name in ("grad", "count", "target"))
    shape = request.tensors["saved"].shape[:-1]
    scales = (wide(grad) / (1 if count is None else wide(count))).expand(shape).reshape(-1, 1)
    if not target.is_floating_point():
        scales = scales.masked_fill(target.reshape(-1, 1) == request.modes["ignore_index"], 0)
    for part in rows(request):
        yield part.where, part.dlogits * scales[part.where], part.dlogits_error * scales[part.where].abs()


def gradient(request: Request) -> Iterator[Expected]:
    """As `by_row` lays it out."""
    for where, value, bound in _scaled_dlogits(request):
        yield rounded((where,), value, bound, request.blanks[0].dtype)


def linear_gradients(request: Request) -> Iterator[Expected]:
    """That of x with its tokens flattened. `dlogits` is rounded to the dtype of x, to be an operand of a GEMM."""
    x_grad, weight_grad, bias_grad = request.blanks
    weight, dtype = wide(request.tensors["weight"]), request.tensors["x"].dtype
    x = wide(request.tensors["x"]).reshape(request.tensors["target"].numel(), weight.shape[1])
    x = torch.cat([x, x.new_ones((len(x), 1))], 1)  # the bias is the weight of this last channel
    total, squares, drift = (x.new_zeros((len(weight), x.shape[1])) for _ in range(3))
    weight_squares, weight_sizes = weight.square(), weight.abs()

    for where, dlogits, error in _scaled_dlogits(request):
        noise = rounded((), dlogits, torch.zeros_like(dlogits), dtype).bound  # of either sign, so it adds as a walk
        if x_grad is not None:
            value = dlogits @ weight
            bound = 4 * (noise.square() @ weight_squares).sqrt() + error @ weight_sizes
            yield rounded((where,), value, bound + _product_error(dlogits, weight_squares, value), dtype)
        total.addmm_(dlogits.T, x[where])
        share = dot_error(len(x))
        squares.addmm_((4 * noise + share * dlogits.abs()).square().T, x[where].square())
        drift.addmm_(error.T, x[where].abs())
    bound = squares.sqrt() + drift + dot_error(len(x)) * total.abs()
    if weight_grad is not None:
        yield rounded((...,), total[:, :-1], bound[:, :-1], dtype, output=1)
    if bias_grad is not None:
        yield rounded((...,), total[:, -1], bound[:, -1], bias_grad.dtype, output=2)
