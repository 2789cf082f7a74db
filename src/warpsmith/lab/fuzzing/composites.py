"""Float64 values and bounds for what is made of several ops, and so has no spec of its own.

The bounds leave out the last rounding of a gradient to its dtype.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import functional

from warpsmith.ops._spec.bounds import FLOAT32, STEEPEST, dot_error, exp_error, rounded, sum_error, wide
from warpsmith.ops.elementwise.activations import ACTIVATIONS
from warpsmith.ops.gemm.api import linear
from warpsmith.ops.gemm.reference import Rounding, summation_bound
from warpsmith.ops.loss.operators import class_dim
from warpsmith.runtime import registry
from warpsmith.runtime.program import KernelFault
from warpsmith.runtime.spec import Call, Expected

Tensor = torch.Tensor
Bounded = tuple[Tensor, Tensor]  # a value, and how far from it a result may be

_WALK = 4  # errors of either sign add up to less than this many times the root of their summed squares
_SLOPE_ERROR = 528 * FLOAT32  # of an activation's slope in float32, at its worst; no curvature is above 1


def _stored(value: Tensor, bound: Tensor, dtype: torch.dtype) -> Bounded:
    return value, rounded((), value, bound, dtype).bound


def _slope(activation: str, x: Tensor) -> Tensor:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(ACTIVATIONS[activation].in_pytorch(x).sum(), x)[0]


def _whole(pieces: Iterable[Expected], like: Tensor) -> Bounded:
    value, bound = (torch.zeros_like(like, dtype=torch.float64) for _ in range(2))
    for piece in pieces:
        value[piece.where] = piece.value
        bound[piece.where] = piece.bound
    return value, bound


def product_gradients(call: Call, operands: dict[str, Any], out: Tensor, grad: Tensor) -> dict[str, Bounded]:
    """Of `gemm` and `linear`, whose operands are named a, b, bias and c.

    Before its activation the op is linear in each operand. So the same backward pass, run on squares, gives the
    summed squares of each gradient's terms, from which the bound of a GEMM follows.
    """
    spec: Any = registry.spec_of(call)
    options = call.kwargs
    activation = options["activation"]
    incoming = wide(grad)
    error = torch.zeros_like(incoming)
    if activation == "relu":
        incoming = incoming * (out > 0)
    elif activation:
        before, before_error = _whole(spec.expected(call.but(activation=None)), out)
        error = incoming.abs() * (before_error + _SLOPE_ERROR)
        incoming, error = _stored(incoming * _slope(activation, before), error, out.dtype)

    values = {name: wide(x) for name, x in operands.items() if isinstance(x, Tensor)}
    rounding: Rounding = "truncated"
    if spec.name != "gemm":
        values["a"], weight = (x.detach() for x in spec.operands(spec.request(call)))
        values["b"] = weight if call.function is linear else weight.T
    elif operands["a"].dtype == torch.float32:
        rounding = "tf32" if options["precision"] == "tf32" else "truncated"

    def gradient(name: str, cotangent: Tensor, power: int) -> Tensor:
        with torch.enable_grad():
            given = {key: (x**power).requires_grad_(key == name) for key, x in values.items()}
            b = given["b"].T if call.function is linear else given["b"]
            total = options.get("alpha", 1) ** power * (given["a"] @ b)
            if "c" in given:
                total = total + options["beta"] ** power * given["c"]
            if "bias" in given:
                total = total + (given["bias"] if b.dim() > 1 else given["bias"].reshape(()))
            return torch.autograd.grad(total, given[name], cotangent)[0]

    found = {}
    for name, operand in operands.items():
        if not (isinstance(operand, Tensor) and operand.requires_grad):
            continue
        value = gradient(name, incoming, 1)
        spread = gradient(name, incoming.square(), 2).sqrt()
        is_operand = name in ("a", "b")
        depth = max(1, out.numel() * (values["a"].shape[-1] if is_operand else 1) // max(1, operand.numel()))
        bound = summation_bound(spread, value.abs(), depth, rounding if is_operand else "truncated")
        own_error = error
        # An operand's gradient takes `incoming` in that operand's dtype, and a quantized weight in it too.
        if is_operand and (out.dtype != operand.dtype or spec.name == "gemm_quantized"):
            own_error = _stored(*_stored(incoming, error, operand.dtype), operand.dtype)[1]
        if name == "c" or own_error is not error or activation:  # c's is rounded before beta scales it
            bound = _stored(value, bound, operand.dtype)[1] + torch.finfo(out.dtype).eps * value.abs()
        if is_operand and options.get("precision") == "split":
            bound = bound + 2.0**-19 * depth**0.5 * spread
        found[name] = value, bound + _WALK * gradient(name, own_error.square(), 2).sqrt()
    return found


def _times(left: Bounded, right: Tensor) -> Bounded:
    """A matrix product whose left operand is inexact."""
    factor, error = left
    value = factor @ right
    summing = dot_error(len(right)) * ((factor.square() @ right.square()).sqrt() + value.abs())
    return value, summing + _WALK * (error.square() @ right.square()).sqrt()


def _each_times(one: Bounded, other: Bounded, dtype: torch.dtype) -> Bounded:
    value = one[0] * other[0]
    error = one[1] * other[0].abs() + other[1] * one[0].abs() + one[1] * other[1]
    return _stored(value, error + 4 * FLOAT32 * value.abs(), dtype)


def _exactly(x: Tensor) -> Bounded:
    return x, torch.zeros_like(x)


def moe_gradients(call: Call, grad: Tensor) -> dict[str, Bounded]:
    """Each intermediate result is rounded to the layer's dtype, and its error is carried to the gradients."""
    given = dict(zip(("x", "weights", "experts", "gate_up", "down"), call.args, strict=True))
    dtype = given["x"].dtype
    experts = given.pop("experts").flatten(0, -2)
    x, weights, grad = (wide(one).flatten(0, -2) for one in (given["x"], given["weights"], grad))
    gate_up, down = wide(given["gate_up"]), wide(given["down"])
    models = zip(given, (x, weights, gate_up, down), strict=True)
    sums = {name: one.new_zeros((2, *one.shape)) for name, one in models}  # the values, and their bounds
    for expert in range(len(down)):
        tokens, choices = (experts == expert).nonzero().T
        weight = _exactly(weights[tokens, choices, None])
        both = _stored(*_times(_exactly(x[tokens]), gate_up[expert].T), dtype)
        gate, up = zip(*(part.tensor_split(2, -1) for part in both), strict=True)
        silu = functional.silu(gate[0]), STEEPEST * gate[1] + exp_error(gate[0]) * gate[0].abs()
        slope = _slope("silu", gate[0]), gate[1] + _SLOPE_ERROR
        hidden = _each_times(silu, up, dtype)
        unweighted = _stored(*_times(_exactly(grad[tokens]), down[expert]), dtype)
        incoming = _each_times(unweighted, weight, dtype)
        halves = _each_times(_each_times(incoming, up, torch.float32), slope, dtype), _each_times(incoming, silu, dtype)
        before = torch.cat([torch.stack(half) for half in halves], -1)
        weighted = _each_times(hidden, weight, dtype)

        terms = _times(_each_times(unweighted, hidden, torch.float32), down.new_ones(down.shape[2], 1))
        sums["weights"][:, tokens, choices] = torch.stack(terms)[..., 0]
        sums["down"][:, expert] = torch.stack(_times((weighted[0].T, weighted[1].T), grad[tokens])).mT
        sums["gate_up"][:, expert] = torch.stack(_times((before[0].T, before[1].T), x[tokens]))
        sums["x"].index_add_(1, tokens, torch.stack(_stored(*_times((before[0], before[1]), gate_up[expert]), dtype)))
    return {name: (both[0].view(given[name].shape), both[1].view(given[name].shape)) for name, both in sums.items()}


def _shares(call: Call, experts: Tensor) -> Bounded:
    """Each expert's weight, if these are the chosen ones, and its error as a share of it."""
    logits = wide(call.args[0])
    error = sum_error(logits.shape[-1]) + exp_error(2 * (logits.amax(-1, keepdim=True) - logits))
    if call.kwargs["renormalize"]:
        logits = torch.full_like(logits, -torch.inf).scatter(-1, experts, logits.gather(-1, experts))
    return logits.softmax(-1), error


def route_results(call: Call, weights: Tensor, experts: Tensor) -> tuple[list[Tensor], list[Expected]]:
    """Among ties any experts are right, so what is compared is their logits, to within what softmax can tell apart."""
    logits, k = wide(call.args[0]), call.args[1]
    if bool(((experts < 0) | (experts >= logits.shape[-1])).any()):
        raise KernelFault("chose an expert that does not exist")
    if bool((experts.sort(-1).values.diff(dim=-1) == 0).any()):
        raise KernelFault("chose an expert twice for one token")
    shares, error = (x.gather(-1, experts) for x in _shares(call, experts))
    ranked = Expected((...,), logits.topk(k).values, 2 * error, 1)
    return [weights, logits.gather(-1, experts)], [rounded((...,), shares, shares * error, weights.dtype), ranked]


def route_gradient(call: Call, experts: Tensor, grad: Tensor) -> dict[str, Bounded]:
    shares, error = _shares(call, experts)
    d_shares = torch.zeros_like(shares).scatter(-1, experts, wide(grad))
    value = shares * (d_shares - (d_shares * shares).sum(-1, keepdim=True))
    size = shares * (d_shares.abs() + (d_shares * shares).abs().sum(-1, keepdim=True))
    return {"x": (value, 3 * error.amax(-1, keepdim=True) * size)}


def probabilities_gradient(call: Call, logits: Tensor, grad: Tensor) -> Bounded:
    """Of `cross_entropy`'s target. It is the log-softmax times a factor, and has that op's bound times the same."""
    dim = class_dim(logits)
    logs = wide(logits).log_softmax(dim)
    options: dict[str, Any] = {name: wide(x) if isinstance(x, Tensor) else x for name, x in call.kwargs.items()}
    with torch.enable_grad():
        target = torch.zeros_like(logs, requires_grad=True)
        loss = functional.cross_entropy(wide(logits), target, **options)
        (value,) = torch.autograd.grad(loss, target, wide(grad))
    factor = wide(grad).abs() / (max(1, logs.numel() // logs.shape[dim]) if options["reduction"] == "mean" else 1)
    factor = factor.unsqueeze(dim) if factor.dim() else factor
    if "weight" in options:
        factor = factor * options["weight"].amax()
    return value, factor * (sum_error(logs.shape[dim]) + FLOAT32 * (16 + 8 * logs.abs()))
