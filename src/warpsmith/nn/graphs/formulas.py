"""Recognises norms, activations and gates, by algebra.

A graph of elementwise ops and means over a row becomes a SymPy expression. Multiplied out, every spelling of one
formula is the same expression, and a changed constant or an extra op makes another. Constants count to float32's
precision, as they do in PyTorch's kernels.
"""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch.fx import Node

from warpsmith.nn.graphs.nodes import arguments, aten, is_identity, is_last, is_number, is_op, source, value
from warpsmith.ops.elementwise.gates import Gate

Expression = Any

mean, sigmoid, relu, tanh, erf, clamp = sympy.symbols("mean sigmoid relu tanh erf clamp", cls=sympy.Function)

_MOST_OPS = 48  # multiplying out a longer formula could take any time, and none of ours is so long


def _constant(number: float) -> Expression:
    return sympy.Rational(float(np.float32(number))) if math.isfinite(number) else sympy.sympify(number)


ACTIVATIONS: dict[str, Callable[[Expression], Expression]] = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x / 2 * (1 + erf(x / _constant(math.sqrt(2)))),
    "gelu_tanh": lambda x: x / 2 * (1 + tanh(_constant(math.sqrt(2 / math.pi)) * (x + _constant(0.044715) * x**3))),
    "relu": relu,
    "sigmoid": sigmoid,
}
_UNGATED = ACTIVATIONS | {"relu_squared": lambda x: relu(x) ** 2}


class Norm(NamedTuple):
    """`normalise(x) * (offset + weight) + bias`. The tensors go by the names of the graph's inputs."""

    is_centred: bool  # LayerNorm, and not RMSNorm
    eps: float
    weight: str | None
    offset: float
    bias: str | None
    gate: str | None  # of which the SiLU is a factor
    gates_input: bool  # of x, and not of the result
    dtype: torch.dtype
    order: tuple[int, ...] | None = None  # of the result's dimensions in memory, unless it is contiguous


class Gating(NamedTuple):
    """`gate` and `up` are the nodes that the formula reads. Where it reads two parts of one, `up` is None."""

    formula: Gate
    gate: Node
    up: Node | None


class _UnknownError(Exception):
    pass


class _Algebra:
    """Turns nodes into expressions. An input, a layer's result or a part of a row of either is a symbol."""

    def __init__(self, dtypes: Collection[torch.dtype]) -> None:
        self.dtypes = dtypes
        self.known: dict[Node, Expression] = {}
        self.leaves: dict[Expression, tuple[Node, range]] = {}  # the node and the columns that a symbol stands for

    def of(self, node: Any) -> Expression:
        if is_number(node):
            return _constant(node)
        if not isinstance(node, Node) or len(self.known) > _MOST_OPS:
            raise _UnknownError
        if node not in self.known:
            if not isinstance(value(node), torch.Tensor) or value(node).dtype not in self.dtypes:
                raise _UnknownError
            self.known[node] = self._convert(node)
        return self.known[node]

    def _convert(self, node: Node) -> Expression:
        if node.op != "call_function":
            return self._symbol(node, range(_width(node)))
        if is_identity(node, self.dtypes):
            return self.of(node.args[0])
        if is_op(node, aten.slice, operator.getitem):
            return self._part(node)
        x, *rest = arguments(node)
        if is_op(node, aten.mean, aten.sum, aten.var, aten.linalg_vector_norm, aten.rms_norm, aten.layer_norm):
            return self._over_row(node, self.of(x), _width(x), rest)
        return self._elementwise(node, self.of(x), rest)

    def _elementwise(self, node: Any, x: Expression, rest: list[Any]) -> Expression:
        match node.target.overloadpacket.__name__, rest:
            case "add", [other, alpha]:
                return x + self.of(alpha) * self.of(other)
            case "sub", [other, alpha]:
                return x - self.of(alpha) * self.of(other)
            case "mul", [other]:
                return x * self.of(other)
            case "div", [other]:
                return x / self.of(other)
            case "pow", [exponent] if exponent in (-1, -0.5, 0.5, 2, 3):
                return x ** self.of(exponent)
            case "square" | "sqrt" | "rsqrt" | "reciprocal" as name, []:
                return x ** _constant({"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}[name])
            case "silu" | "relu" | "sigmoid" as name, []:
                return ACTIVATIONS[name](x)
            case "gelu", [approximate]:
                return ACTIVATIONS["gelu_tanh" if approximate == "tanh" else "gelu"](x)
            case "tanh" | "erf" as name, []:
                return tanh(x) if name == "tanh" else erf(x)
            case "clamp", [low, high]:
                return clamp(x, -sympy.oo if low is None else self.of(low), sympy.oo if high is None else self.of(high))
        raise _UnknownError

    def _over_row(self, node: Any, x: Expression, width: int, rest: list[Any]) -> Expression:
        match node.target.overloadpacket.__name__, rest:
            case "mean" | "sum" as name, [dim, True, _] if is_last(dim, node):
                return mean(x) if name == "mean" else width * mean(x)
            case "var", [dim, 0, True] if is_last(dim, node):
                return mean((x - mean(x)) ** 2)
            case "linalg_vector_norm", [2, dim, True, _] if is_last(dim, node):
                return sympy.sqrt(width * mean(x**2))
            case "rms_norm", [[_], weight, eps]:
                normed = _normalised(x, False, self.of(torch.finfo(torch.float32).eps if eps is None else eps))
                return normed * self.of(1 if weight is None else weight)
            case "layer_norm", [[_], weight, bias, eps, _]:
                normed = _normalised(x, True, self.of(eps))
                return normed * self.of(1 if weight is None else weight) + self.of(0 if bias is None else bias)
        raise _UnknownError

    def _part(self, node: Any) -> Expression:
        if is_op(node, aten.slice):
            whole, dim, *bounds = arguments(node)
        elif is_op(node.args[0], aten.chunk, aten.split, aten.split_with_sizes):
            whole, _, dim = arguments(node.args[0])
            start = sum(one.shape[-1] for one in value(node.args[0])[: node.args[1]])
            bounds = [start, start + _width(node)]
        else:
            raise _UnknownError
        leaf = self.leaves.get(self.of(whole))
        if leaf is None or not is_last(dim, whole) or not all(one is None or type(one) is int for one in bounds):
            raise _UnknownError
        return self._symbol(leaf[0], leaf[1][slice(*bounds)])

    def _symbol(self, node: Node, columns: range) -> Expression:
        symbol = sympy.Symbol(f"{node.name}[{columns.start}:{len(columns)}:{columns.step}]")
        self.leaves[symbol] = node, columns
        return symbol


def _width(node: Any) -> int:
    shape = value(node).shape
    if not shape or type(shape[-1]) is not int:
        raise _UnknownError
    return shape[-1]


def _expression(node: Any) -> tuple[Expression, dict[Expression, tuple[Node, range]]]:
    """None and no symbols, if the node has an op that we do not know, or rounds more than its inputs and result do."""
    if not isinstance(node, Node) or not isinstance(value(node), torch.Tensor):
        return None, {}
    ends = [node, *(one for one in node.graph.nodes if one.op != "call_function")]
    algebra = _Algebra({torch.float32, *(value(one).dtype for one in ends if value(one).is_floating_point())})
    try:
        expression = sympy.expand(algebra.of(node))
    except _UnknownError:
        return None, {}
    return expression, {symbol: leaf for symbol, leaf in algebra.leaves.items() if expression.has(symbol)}


def _normalised(x: Expression, is_centred: bool, eps: Expression) -> Expression:
    centred = x - mean(x) if is_centred else x
    return centred / sympy.sqrt(mean(centred**2) + eps)


def _is(expression: Expression, formula: Expression) -> bool:
    return bool(expression == sympy.expand(formula))


def match_activation(node: Any, x: Node) -> str | None:
    """The name of the activation that `node` is of `x`."""
    expression, leaves = _expression(node)
    if list(leaves.values()) != [(x, range(_width(x)))] or value(node).dtype != value(x).dtype:
        return None
    return next((name for name, formula in _UNGATED.items() if _is(expression, formula(*leaves))), None)


def match_norm(node: Any, x: Node) -> Norm | None:
    """`node` as a norm of `x` over its last dimension."""
    expression, leaves = _expression(node)
    if not leaves or any(op != "placeholder" for op in (one.op for one, _ in leaves.values())):
        return None
    if any(columns != range(_width(x)) or _width(one) != _width(x) for one, columns in leaves.values()):
        return None
    names = {symbol: str(one.target) for symbol, (one, _) in leaves.items()}
    rows = [symbol for symbol, (one, _) in leaves.items() if one is x]
    others = [symbol for symbol, (one, _) in leaves.items() if one is not x]
    vectors = [symbol for symbol in others if value(leaves[symbol][0]).dim() == 1]
    gates = [symbol for symbol in others if symbol not in vectors]
    if len(rows) != 1 or len(vectors) > 2 or len(gates) > 1:
        return None

    gate = gates[0] if gates else None
    factor = ACTIVATIONS["silu"](gate) if gates else 1
    for eps in _epsilons(expression):
        for is_centred, gates_input, offset, weight, bias in _norms(vectors, bool(gates)):
            normed = _normalised(rows[0] * factor if gates_input else rows[0], is_centred, eps)
            scaled = normed * (1 if weight is None else offset + weight) + (0 if bias is None else bias)
            if _is(expression, scaled if gates_input else scaled * factor):
                roles = (names.get(weight), float(offset), names.get(bias), names.get(gate), gates_input)
                return Norm(is_centred, float(eps), *roles, value(node).dtype)
    return None


def _epsilons(expression: Expression) -> set[Expression]:
    """The constants that are added under a root."""
    roots = [one.base for one in expression.atoms(sympy.Pow) if abs(one.exp) == sympy.S.Half]
    return {one.as_coeff_Add()[0] for one in roots if one.has(mean)}


def _norms(vectors: list[Expression], is_gated: bool) -> Iterator[tuple[Any, ...]]:
    """Each way to be centred, gated and offset, with each choice of the weight and the bias."""
    for weight, bias in (vectors, vectors[::-1]) if len(vectors) == 2 else [[*vectors, None, None][:2]]:
        for is_centred in (False, True) if bias is None else (True,):
            for gates_input in (False, True)[: 1 + is_gated]:
                for offset in (0, 1):
                    yield is_centred, gates_input, offset, weight, bias


def match_gating(node: Any) -> Gating | None:
    """`node` as an activation of one tensor times another, or of one part of a row times the rest."""
    expression, leaves = _expression(node)
    if len(leaves) != 2:
        return None
    limits = {one.args[2] for one in expression.atoms(clamp)} - {sympy.oo}
    slopes = {one.args[0].as_coeff_Mul()[0] for one in expression.atoms(sigmoid)}
    if len(limits) > 1 or len(slopes) > 1 or not all(one.is_Rational and one > 0 for one in limits):
        return None
    limit = float(*limits) if limits else None
    slope = float(*slopes) if slopes else 1.0

    first, second = leaves
    for gate, up in ((first, second), (second, first)):
        layout = _layout(leaves[gate], leaves[up])
        if layout is None or any(value(one).dtype != value(node).dtype for one, _ in leaves.values()):
            continue
        for formula in (Gate(name, layout, slope, limit, shift) for name in ACTIVATIONS for shift in (0.0, 1.0)):
            if (slope == 1 or formula.activation == "silu") and _is(expression, _gated(formula, gate, up)):
                return Gating(formula, source(leaves[gate][0]), leaves[up][0] if layout == "apart" else None)
    return None


def _layout(gate: tuple[Node, range], up: tuple[Node, range]) -> Any:
    width = _width(gate[0])
    columns = range(width)
    if gate[0] is not up[0]:
        return "apart" if gate[1] == up[1] == columns and _width(up[0]) == width else None
    for layout in ("gate_first", "up_first", "interleaved"):
        if width % 2 == 0 and (gate[1], up[1]) == tuple(columns[one] for one in Gate("silu", layout).parts(width)):
            return layout
    return None


@functools.lru_cache(256)
def _gated(formula: Gate, gate: Expression, up: Expression) -> Expression:
    if formula.limit is not None:
        limit = _constant(formula.limit)
        gate, up = clamp(gate, -sympy.oo, limit), clamp(up, -limit, limit)
    slope = _constant(formula.slope)
    return ACTIVATIONS[formula.activation](slope * gate) / slope * (up + _constant(formula.shift))
