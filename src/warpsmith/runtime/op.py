"""An op on tensors, and a Request: one call of it, with real arguments."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Route

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

Results = tuple[Tensor | None, ...]
Preference = tuple[str, str]  # a kernel's name, and why it is the one to run


def floats_only(request: "Request") -> str | None:
    for name, tensor in request.tensors.items():
        if tensor is not None and tensor.dtype not in FLOATS:
            return f"the kernels take float32, float16 and bfloat16, and {name} is {tensor.dtype}"
    dtype = request.modes.get("dtype")
    if dtype is not None and dtype not in FLOATS:
        return f"the kernels give float32, float16 and bfloat16, not {dtype}"
    return None


def _unchanged(x: Any) -> Any:
    return x


@dataclass(eq=False, kw_only=True)
class Op(ABC):
    """Each op is made once, so identity is equality. `library.op` makes one from a function.

    Its arguments are tensors, then scalars, then modes. A scalar is a float that a plan reads at run time. A mode is
    any other value, and a plan is made for it.

    Attributes:
        in_pytorch: Takes the arguments by name, and returns the outputs. It is the CPU path, the fallback and a peer.
        allocate: Takes the arguments by name, and returns the outputs and then the hidden results, uninitialised.
            One that is not wanted is None.
        hidden: Results that only the backward pass reads.
        kernels: Ours, by name: each a class, or "MODULE:CLASS" with the module relative to `package`.
        peers: The same for other libraries' kernels, which ours are measured against.
        refusal: Why none of our kernels takes a valid request, or None.
        choose: From a problem and a Device to the kernel that an ordinary call runs. None means "portable".
        view: From a Problem to the form in which this op's kernels take it.
        settle: Fills in the modes that follow PyTorch's global settings. That waits until the request runs, so
            that a compiled graph holds none of them.
        untuned: The tensors and modes on which the best config does not depend. A tuning key leaves them out.
        flops: Takes the arguments by name, and counts the op's matrix products as `FlopCounterMode` would.
        saves: The tensors and results that `derivative` reads; or a function from a request to them.
        derivative: From an `autograd.Saved` and the results' gradients to those of the tensors. It is traced,
            by compilers and by shortcuts, so what it does must not depend on any tensor's values.
        hidden_has_gradient: Whether a second derivative may flow through the hidden results.
    """

    name: str
    in_pytorch: Callable[..., Any]
    allocate: Callable[..., Any]
    package: str = ""
    tensors: tuple[str, ...] = ()
    scalars: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ("out",)
    hidden: tuple[str, ...] = ()
    kernels: Mapping[str, str | type] = field(default_factory=dict)
    peers: Mapping[str, str | type] = field(default_factory=dict)
    refusal: Callable[["Request"], str | None] = floats_only
    choose: Callable[..., Preference | None] | None = None
    view: Callable[[Any], Any] = _unchanged
    settle: Callable[["Request"], "Request"] = _unchanged
    untuned: tuple[str, ...] = ()
    flops: Callable[..., int] | None = None
    saves: tuple[str, ...] | Callable[["Request"], tuple[str, ...]] = ()
    derivative: Callable[..., Results] | None = None
    hidden_has_gradient: bool = False
    operator: Any = None  # in `torch.ops.warpsmith`

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.tensors + self.scalars + self.modes

    @abstractmethod
    def route(self, request: "Request", kernel: str | None, device: Device | None = None) -> Route:
        """Where the request goes, or would go on `device`. It runs, times and compiles nothing."""

    def is_own(self, selector: str | None) -> bool:
        """Whether this `kernel=` leads to one of `kernels`, and not to a peer, a lesson or a user's file."""
        return selector is None or selector.split(":")[0] in self.kernels

    def request(self, *arguments: Any) -> "Request":
        """From arguments in the order of the parameters."""
        named = dict(zip(self.parameters, arguments, strict=True))
        return Request(
            self,
            {name: named[name] for name in self.tensors},
            {name: named[name] for name in self.scalars},
            {name: tuple(named[name]) if isinstance(named[name], list) else named[name] for name in self.modes},
        )

    def blanks(self, request: "Request") -> Results:
        """The results, with no memory."""
        tensors = {name: on_meta(x) for name, x in request.tensors.items()}
        return Request(self, tensors, request.scalars, request.modes).allocate()

    def shown(self, results: Sequence[Any]) -> Any:
        """The one output, or a tuple of them."""
        return results[0] if len(self.outputs) == 1 else tuple(results[: len(self.outputs)])


class Request(NamedTuple):
    """A plan's operands are the tensors, then the scalars, then the results."""

    op: Op
    tensors: Mapping[str, Any]  # the first decides the device; an optional one may be None
    scalars: Mapping[str, Any] = MappingProxyType({})
    modes: Mapping[str, Any] = MappingProxyType({})
    out: Tensor | None = None  # receives the one output, of a call that needs no gradient

    @property
    def first(self) -> Tensor:
        return next(iter(self.tensors.values()))

    @property
    def arguments(self) -> dict[str, Any]:
        return {**self.tensors, **self.scalars, **self.modes}

    @property
    def blanks(self) -> tuple[Any, ...]:
        return self.op.blanks(self) if self.out is None else self.allocate()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.blanks[0].shape)

    def but(self, **modes: Any) -> "Request":
        return Request(self.op, self.tensors, self.scalars, {**self.modes, **modes}, self.out)

    def into(self, out: Tensor | None) -> "Request":
        return Request(self.op, self.tensors, self.scalars, self.modes, out)

    def allocate(self) -> Results:
        if self.out is not None:
            return (self.out, *(None for _ in self.op.hidden))
        return as_results(self.op.allocate(**self.arguments))

    def run_pytorch(self) -> Any:
        outputs = self.op.in_pytorch(**self.arguments)
        return outputs if self.out is None else self.out.copy_(outputs)


def as_results(returned: Any) -> Results:
    return returned if isinstance(returned, tuple) else (returned,)


def like(*names: str, dense: bool = False) -> Callable[..., Results]:
    """An `allocate` for results of the shapes of these tensors, in their order of dimensions unless `dense`.

    A mode `dtype` overrides theirs.
    """
    layout = torch.contiguous_format if dense else torch.preserve_format

    def allocate(dtype: torch.dtype | None = None, **arguments: Any) -> Results:
        models = [arguments[name] for name in names]
        return tuple(None if x is None else torch.empty_like(x, dtype=dtype, memory_format=layout) for x in models)

    return allocate


def on_meta(x: Tensor | None) -> Tensor | None:
    return None if x is None else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
