"""Asks what a call would compute, and remembers the answer for every call like it.

Two calls are alike if the code reads the same attributes and globals, and the arguments have the same dtypes, ranks
and widths. So a kind of module is traced once, however many there are of it and whatever the batch's size.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from warpsmith.nn.calls import SUBCLASS, weights_refusal
from warpsmith.nn.graphs.nodes import order_of
from warpsmith.nn.graphs.tracing import Blank, Modes, Tracer, UntraceableError, trace
from warpsmith.nn.patches import attribute
from warpsmith.nn.purity import impurity
from warpsmith.nn.reads import Opacity, Reads
from warpsmith.runtime.torch_state import PLAIN_OR_FAKE_TYPES, is_any_autocast_enabled

T = TypeVar("T")

_MOST_KINDS = 256  # of one function's modules. Past that, something changes at each step, and tracing would never end
_MOST_SHAPES = 1024
_PLAIN = (type(None), bool, int, float, str, torch.dtype)

UNKNOWN = "we have no kernel that is known to do exactly what it does"


class _Opaque:
    """Stands for an argument that a trace must not depend on."""

    def _refuse(self, *_: Any) -> Any:
        raise UntraceableError("it reads an argument that we do not know")

    __bool__ = __eq__ = __str__ = __getattr__ = _refuse
    __class__ = property(_refuse)  # which `isinstance` asks for
    __hash__ = object.__hash__


_OPAQUE = _Opaque()


class Kind(NamedTuple):
    """The modules that pass one check, and the answers about them."""

    check: Callable[[Any], tuple[Tensor, ...] | None]
    asked: set[str]  # the attributes whose absence may matter
    answers: dict[Any, Any]  # by what was traced
    recent: dict[Hashable, Any]  # by exact shapes, which is the quicker key


class Kinds:
    def __init__(self, opacity: Opacity) -> None:
        self.opacity = opacity
        self.known: dict[Any, list[Kind]] = defaultdict(list)

    def find(self, function: Any, module: Any) -> tuple[Kind, tuple[Tensor, ...]]:
        """The module's kind, and those of its tensors that the function reads."""
        kinds = self.known[function, type(module)]
        for kind in kinds:
            if (tensors := kind.check(module)) is not None:
                return kind, tensors
        if len(kinds) == _MOST_KINDS:
            raise UntraceableError("its attributes keep changing")
        reads = Reads(function, module, self.opacity)
        kind = Kind(reads.check, reads.asked, {}, {})
        if (tensors := kind.check(module)) is None:  # as an attribute that is NaN does
            raise UntraceableError("its attributes keep changing")
        kinds.append(kind)
        return kind, tensors


def width_of(layer: Any) -> tuple[str, ...] | None:
    """The attribute that holds the width of a linear layer's result. It is called, so its insides may be anything."""
    return next(((name,) for name in ("out_features", "nf") if type(getattr(layer, name, None)) is int), None)


def last_dimension(position: int | None, rank: int) -> Collection[int]:
    return (rank - 1,)


class Question(Generic[T]):
    """One thing that a function may turn out to compute.

    Args:
        match: From the traced result, which has nodes for tensors, to the answer or None. An input is named by its
            position or its keyword, as in "0" and "cos", and a tensor of the module as in "self.weight".
        fixed: Which dimensions of an argument are widths, from its position and its rank. The others may be any size.
        heeds_order: Whether the arguments are traced with their dimensions in the order that they have in memory.
    """

    def __init__(
        self,
        match: Callable[[Any], T | None],
        fixed: Callable[[int | None, int], Collection[int]] = last_dimension,
        heeds_order: bool = False,
    ) -> None:
        self.heeds_order = heeds_order
        self.match = match
        self.fixed = fixed
        self.kinds = Kinds(width_of)

    def ask(self, function: Any, module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> T | str:
        """About `function(module, *args, **kwargs)`, or with no module if that is None. A string says why not."""
        try:
            kind, tensors = self.kinds.find(function, module)
        except UntraceableError as error:
            return str(error)
        key: list[Any] = [torch.is_grad_enabled(), is_any_autocast_enabled() and _autocast(args, kwargs), *kwargs]
        for x in (*args, *kwargs.values(), *tensors):
            if type(x) in PLAIN_OR_FAKE_TYPES:
                if kind.asked and not kind.asked.isdisjoint(vars(x)):
                    return "it asks for an attribute that was set on a tensor"
                if x.layout is not torch.strided or x.is_nested:
                    return "it met a tensor that is not dense"
                key += (x.shape, x.stride(), x.dtype, x.device, x.requires_grad)
            elif isinstance(x, Tensor):
                return SUBCLASS
            else:
                key.append((type(x), x) if type(x) in _PLAIN else None)
        answer = kind.recent.get(exact := tuple(key))
        if answer is None:
            if len(kind.recent) == _MOST_SHAPES:
                kind.recent.clear()
            answer = kind.recent[exact] = self._answer(kind, function, module, args, kwargs, tensors)
        return answer

    def _answer(self, kind: Kind, function: Any, module: Any, args: Any, kwargs: Any, tensors: Any) -> T | str:
        if reason := weights_refusal(tensors):
            return reason
        if len({x.device for x in (*args, *kwargs.values(), *tensors) if isinstance(x, Tensor) and x.dim()}) > 1:
            return "its tensors are on different devices"
        symbols: dict[int, int] = {}  # sizes that are equal in this call share one

        def blank(x: Any, fixed: Collection[int]) -> Blank:
            sizes = enumerate(x.shape)
            shape = [n if n < 2 or dim in fixed else symbols.setdefault(n, -1 - len(symbols)) for dim, n in sizes]
            order = order_of(x) if self.heeds_order else None
            return Blank(tuple(map(int, shape)), x.dtype, x.device, x.requires_grad, order)

        def described(position: int | None, x: Any) -> Any:
            if isinstance(x, Tensor):
                return blank(x, self.fixed(position, x.dim()))
            return x if type(x) in _PLAIN else _OPAQUE

        given = {str(position): described(position, x) for position, x in enumerate(args)}
        given |= {name: described(None, x) for name, x in kwargs.items()}
        own = tuple(blank(x, range(x.dim())) for x in tensors)
        modes = Modes(torch.is_grad_enabled(), _autocast(args, kwargs))
        key = (tuple((name, type(x), None if x is _OPAQUE else x) for name, x in given.items()), own, modes)
        if key not in kind.answers:
            try:
                kind.answers[key] = self._trace(function, module, given, own, modes) or UNKNOWN
            except UntraceableError as error:
                kind.answers[key] = str(error)
        return kind.answers[key]

    def _trace(self, function: Any, module: Any, given: dict[str, Any], own: Any, modes: Modes) -> T | None:
        reads = Reads(function, module, width_of)
        if reason := impurity(reads):
            raise UntraceableError(reason)

        def run(tracer: Tracer) -> Any:
            made = {name: tracer.input(name, x) if type(x) is Blank else x for name, x in given.items()}
            args = [x for name, x in made.items() if name.isdigit()]
            kwargs = {name: x for name, x in made.items() if not name.isdigit()}
            tensors = {name: tracer.input(f"self.{name}", x) for name, x in zip(reads.tensors, own, strict=True)}

            def layer(name: str, child: Any) -> Callable[[Tensor], Tensor]:
                return lambda x: tracer.layer(name, x, getattr(child, *width_of(child)))  # type: ignore[misc]

            def call(double: Any) -> Any:
                return function(*args, **kwargs) if double is None else function(double, *args, **kwargs)

            return reads.run(call, tensors, layer)

        return self.match(trace(run, modes)[1])


def _autocast(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[str, torch.dtype] | None:
    is_cuda = next((x.is_cuda for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), False)
    place = "cuda" if is_cuda else "cpu"
    return (place, torch.get_autocast_dtype(place)) if torch.is_autocast_enabled(place) else None


def argument(name: str, module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The tensor that an input of the graph stands for in this call."""
    if name.startswith("self."):
        return attribute(module, name[5:])
    return args[int(name)] if name.isdigit() else kwargs[name]


def first_input(node: Any) -> Any:
    """Of the graph that this node is in; or None if it is no node."""
    return next(iter(node.graph.nodes)) if isinstance(node, torch.fx.Node) else None


def example(width: int, module: torch.nn.Module) -> Tensor:
    """An input to ask with before the model has run. It lies where the module's own weights do."""
    place = next((x.device for x in module.parameters(recurse=False)), "cpu")
    return torch.empty((), dtype=torch.float32, device=place).expand(2, 3, width)
