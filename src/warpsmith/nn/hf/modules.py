"""GPT-2's linear layer, and the names by which earlier releases pickled what the modules of Transformers become."""

from typing import Any

from torch import Tensor

from warpsmith.nn.calls import Tally, code_refusal, takes, tensor_refusal
from warpsmith.nn.gated import GatedMlp as GatedMlp
from warpsmith.nn.hf.attention import Attention
from warpsmith.nn.hf.experts import Experts as Experts
from warpsmith.nn.patches import Mixin, blend
from warpsmith.nn.residual import Residual
from warpsmith.nn.rowwise import Rowwise
from warpsmith.ops.gemm.api import linear

Gelu = GeluTanh = Silu = RmsNorm = Rowwise
DecoderLayer = Residual


class Conv1D(Mixin):
    """GPT-2's linear layer, whose weight is (in, out)."""

    precision = None

    def forward(self: Any, x: Tensor) -> Tensor:
        if not takes(self._tally, code_refusal(self._stock) or tensor_refusal(x, self.weight, self.bias)):
            return super().forward(x)  # type: ignore[misc]
        return linear(x, self.weight.T, self.bias, precision=self.precision)


class Rotating(Attention):
    """What a pickle of release 0.1 calls an attention module with our RoPE."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_rope": Tally()})  # type: ignore[misc]
        self.__class__ = blend(Attention, self._blended[1])
