"""`sparsify`, and the `Sparse` that it makes."""

from collections.abc import Callable
from typing import Any

import torch

from warpsmith.ops.compressed.operand import Packed
from warpsmith.ops.sparse import packing
from warpsmith.ops.sparse.operators import product_request
from warpsmith.runtime.interop import Array, to_tensors
from warpsmith.runtime.preparation import autocast

Tensor = torch.Tensor


class Sparse(Packed):
    """A weight for `linear` with at most two nonzeros in each four neighbours along K. `sparsify` makes one."""

    OP = "gemm_sparse"

    values: Tensor
    metadata: Tensor

    def __init__(self, values: Tensor, metadata: Tensor, shape: tuple[int, int]) -> None:
        super().__init__()
        is_typed = values.is_floating_point() and metadata.dtype == torch.int32
        if not is_typed or (values.shape, metadata.shape) != packing.packed_shapes(*shape):
            raise ValueError(f"these values and metadata are not those of a weight of shape {shape}")
        self.register_buffer("values", values.contiguous())
        self.register_buffer("metadata", metadata.contiguous())
        self._shape = shape

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def to_dense(self) -> Tensor:
        """The weight with its zeros, as a contiguous tensor of shape (N, K)."""
        return packing.unpack(self.values, self.metadata, *self._shape).contiguous()

    def extra_repr(self) -> str:
        return f"2:4 in {self.dtype}, shape {self._shape}"

    def _product(self, a: Any, bias: Any, c: Any, dtype: torch.dtype | None, transposes: bool) -> Any:
        if not (transposes and isinstance(a, Tensor)):
            raise TypeError("a Sparse is the weight of linear, whose input is a tensor")
        (values,) = autocast([self.values])
        return product_request, (a, values, bias, c, self._tripwire(), self.metadata), self._shape

    def _facts(self) -> dict[str, Any]:
        return {"shape": self._shape}

    @classmethod
    def _restore(cls, tensor: Callable[[str], Tensor], facts: dict[str, Any]) -> Any:
        return cls(tensor("values"), tensor("metadata"), tuple(facts["shape"]))


def sparsify(weight: Array, *, prune: bool = False) -> Sparse:
    """Packs a weight for the sparse tensor cores, in 9/16 of its memory. This is done once, with PyTorch's ops.

    Args:
        weight: Shape (N, K), in float16 or bfloat16.
        prune: Whether to keep only the two largest of each four neighbours along K. Otherwise, a weight that has
            more than two nonzeros in any four is refused.

    Returns:
        A weight for `linear`. N is padded to a multiple of 256 and K of 128, which takes memory too.
    """
    (weight,) = to_tensors(("weight",), (weight,), required=1)
    if weight.dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"weight must be in float16 or bfloat16, got {weight.dtype}")
    if weight.dim() != 2:
        raise ValueError(f"weight must have shape (N, K), got {tuple(weight.shape)}")
    fours = packing.in_fours(weight.detach())
    if not (prune or weight.is_meta) and len(crowded := ((fours != 0).sum(2, dtype=torch.int8) > 2).nonzero()):
        row, four = crowded[0].tolist()
        raise ValueError(
            f"weight is not 2:4 sparse: weight[{row}, {4 * four}:{4 * four + 4}] is the first of {len(crowded)} groups "
            "with more than two nonzeros. Pass prune=True to keep the two largest of each"
        )
    return Sparse(*packing.pack(fours), (weight.shape[0], weight.shape[1]))._made_from(weight)
