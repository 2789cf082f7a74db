"""An operand that is kept in a form of its own, quantized or sparse: how it is stored, and how gradients pass it."""

import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch

from warpsmith.runtime.op import Request

FORMAT = 1
_FACTS = "_extra_state"  # where `nn.Module` keeps what `get_extra_state` returns
_NO_GRADIENT = (
    "a quantized or sparse weight is for inference and has no gradient, but it was made from a tensor that needs "
    "one: make it from weight.detach(), or under torch.no_grad()"
)


def read_facts(extra_state: torch.Tensor) -> dict[str, Any]:
    return json.loads(bytes(extra_state.tolist()))


class Packed(torch.nn.Module):
    """Its tensors are buffers, so a model that holds it moves and saves them."""

    OP: ClassVar[str]  # that multiplies by it

    # Zeros that take no memory, and lead back to the tensor that it was made from, if that needs a gradient.
    _source: torch.Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    @property
    def nbytes(self) -> int:
        return sum(buffer.numel() * buffer.itemsize for buffer in self.buffers())

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Self:  # type: ignore[override]
        """The same on `device`. As with a tensor, and unlike a module, this one stays where it is."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"a {type(self).__name__} moves only to a device, not to a {type(device).__name__}")
        moved = self.from_state_dict(self.state_dict())
        moved._apply(lambda tensor: tensor.to(device, non_blocking=non_blocking))
        return moved._made_from(self._source)

    def cuda(self, device: torch.device | int | None = None) -> Self:
        return self.to("cuda" if device is None else device)

    def cpu(self) -> Self:
        return self.to("cpu")

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise RuntimeError(f"a {type(self).__name__} is for inference, and has no gradient")
        self._source = None
        return self

    @classmethod
    def from_state_dict(cls, state: Mapping[str, torch.Tensor], prefix: str = "") -> Self:
        """Makes one from what `state_dict` gave, sharing its tensors. `prefix` is its name in a model, with a dot."""
        try:
            facts = read_facts(state[prefix + _FACTS])
            if facts["format"] != FORMAT:
                raise ValueError(
                    f"it is in format {facts['format']}, and this release reads {FORMAT}: upgrade warpsmith"
                )
            return cls._restore(lambda name: state[prefix + name], facts)
        except (KeyError, TypeError, ValueError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot read a {cls.__name__} from this state_dict: {reason}") from None

    def get_extra_state(self) -> torch.Tensor:
        """JSON in a tensor, since safetensors files hold nothing else."""
        return torch.tensor(
            list(json.dumps({"format": FORMAT, **self._facts()}).encode()), dtype=torch.uint8, device="cpu"
        )

    def set_extra_state(self, state: torch.Tensor) -> None:
        """Takes on the facts that `_load_from_state_dict` allows to differ."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Refuses another format, which `copy_` would convert without a word."""
        errors = rest[-1]
        if any(key.startswith(prefix) for key in state):
            try:
                if (stored := self.from_state_dict(state, prefix).extra_repr()) != self.extra_repr():
                    raise ValueError(f"it holds {stored}, and this {type(self).__name__} is {self.extra_repr()}")
            except ValueError as error:
                errors.append(f"{prefix.rstrip('.') or 'the state_dict'}: {error}")
                return
        super()._load_from_state_dict(state, prefix, *rest)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_source": None}  # a graph can be neither copied nor saved

    @classmethod
    def _restore(cls, tensor: Callable[[str], torch.Tensor], facts: dict[str, Any]) -> Self:
        raise NotImplementedError

    def _facts(self) -> dict[str, Any]:
        """All that its buffers do not say."""
        raise NotImplementedError

    def _product(
        self, a: Any, bias: Any, c: Any, dtype: torch.dtype | None, transposes: bool
    ) -> tuple[Callable[..., Request], tuple[Any, ...], tuple[Any, ...]]:
        """`a` times this, or times its transpose, as `solve` takes it: what makes the request, its arrays and modes.

        The caller adds alpha, beta and the activation to the modes.
        """
        raise NotImplementedError

    def _made_from(self, x: torch.Tensor | None) -> Self:
        if x is not None and x.requires_grad and torch.is_grad_enabled():
            self._source = _Link.apply(x, self.device)
        return self

    def _link(self) -> torch.Tensor | None:
        """Added to its values, this passes their gradient straight through to the source."""
        if self._source is None or not torch.is_grad_enabled():
            return None
        return _Link.apply(self._source, self.device)  # which a model that moved it has left behind

    def _tripwire(self) -> torch.Tensor | None:
        """A zero that, added to a product, raises an error if the weight's gradient is asked for."""
        if not torch.is_grad_enabled():
            return None
        if any(buffer is not None and buffer.requires_grad for buffer in self._buffers.values()):
            raise RuntimeError(f"the tensors of a {type(self).__name__} weight have no gradient, but one requires it")
        return None if self._source is None else _Tripwire.apply(self._source, self.device)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, place: torch.device) -> torch.Tensor:
        ctx.place = x.device
        return x.new_zeros((), device=place).expand(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad.to(ctx.place), None


class _Tripwire(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, place: torch.device) -> torch.Tensor:
        ctx.shape = source.shape
        return source.new_zeros((), device=place)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return torch.ops.warpsmith.refuse_gradient(grad).expand(ctx.shape), None


def _refuse(grad: torch.Tensor) -> torch.Tensor:
    raise RuntimeError(_NO_GRADIENT)


# An operator, so that `torch.compile` can trace the backward pass without running into the error.
_library = torch.library.Library("warpsmith", "FRAGMENT")
_library.define("refuse_gradient(Tensor grad) -> Tensor")
_library.impl("refuse_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("warpsmith::refuse_gradient", torch.empty_like, lib=_library)
