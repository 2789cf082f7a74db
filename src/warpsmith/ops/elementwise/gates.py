"""The gates of MLPs and of experts."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# Where the gate and the other factor lie: in two tensors, in the halves of each row, or in its even and odd columns.
Layout = Literal["apart", "gate_first", "up_first", "interleaved"]

_ACTIVATIONS: dict[str, Any] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
}


class Gate(NamedTuple):
    """`activation(gate) * (up + shift)`, after a `limit` has bounded the gate from above and `up` on both sides."""

    activation: str
    layout: Layout = "apart"
    slope: float = 1.0  # for SiLU alone, which becomes `x * sigmoid(slope * x)`
    limit: float | None = None
    shift: float = 0.0

    def parts(self, width: int) -> tuple[slice, slice]:
        """The columns of the gate and of `up`, in a row that holds both."""
        if self.layout == "interleaved":
            return slice(0, None, 2), slice(1, None, 2)
        halves = slice(0, width // 2), slice(width // 2, None)
        return halves if self.layout == "gate_first" else (halves[1], halves[0])

    def in_pytorch(self, gate: Tensor, up: Any) -> Tensor:
        """Unless they lie apart, `gate` holds both and `up` is None."""
        if self.layout != "apart":
            gate, up = (gate[..., part] for part in self.parts(gate.shape[-1]))
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        activated = _ACTIVATIONS[self.activation](gate) if self.slope == 1 else gate * (self.slope * gate).sigmoid()
        return activated * (up + self.shift if self.shift else up)
