"""`Quantized`."""

from collections.abc import Callable
from typing import Any, Self

import torch

from warpsmith.ops.arguments import check_devices
from warpsmith.ops.compressed.operand import Packed, read_facts
from warpsmith.ops.quantized import operators
from warpsmith.ops.quantized.formats import NAMES, check_scale
from warpsmith.runtime.call import solve
from warpsmith.runtime.interop import to_dtype
from warpsmith.runtime.op import Request

Tensor = torch.Tensor


class Quantized(Packed):
    """A tensor in 8 bits. Each element stands for itself times its scale.

    `quantize` makes one. The constructor is for weights that were quantized elsewhere.

    Args:
        data: In int8, float8_e4m3fn or float8_e5m2.
        scale: In float32, and of the shape that `quantize` would give it.
        granularity: As for `quantize`.
        source_dtype: What `dequantize` gives, and a product of which this is the first operand.
    """

    OP = "gemm_quantized"

    data: Tensor
    scale: Tensor

    def __init__(
        self, data: Tensor, scale: Tensor, granularity: str = "row", source_dtype: torch.dtype = torch.bfloat16
    ) -> None:
        super().__init__()
        if not (isinstance(data, Tensor) and isinstance(scale, Tensor)):
            raise TypeError(f"data and scale must be tensors, got {type(data).__name__} and {type(scale).__name__}")
        if not (isinstance(source_dtype, torch.dtype) and source_dtype.is_floating_point):
            raise TypeError(f"source_dtype must be a floating-point dtype, got {source_dtype!r}")
        check_devices({"data": data, "scale": scale})
        check_scale(data, scale, granularity)
        self.register_buffer("data", data)
        self.register_buffer("scale", scale)
        self.granularity, self.source_dtype, self._is_transposed = granularity, source_dtype, False

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def dtype(self) -> torch.dtype:
        """That of `data`."""
        return self.data.dtype

    @property
    def T(self) -> "Quantized":
        """The transpose of a matrix, which shares its memory. The scales of its rows become those of columns."""
        if self.data.dim() > 2:  # an AttributeError here would be taken for a missing attribute
            raise ValueError(f"only a matrix has a transpose, and this has shape {tuple(self.shape)}")
        data, scale, source = self.data.t(), self.scale.t(), None if self._source is None else self._source.t()
        if self._is_transposed or data.dim() < 2:
            transpose = Quantized(data, scale, self.granularity, self.source_dtype)
        else:
            transpose = Quantized(self.data, self.scale, self.granularity, self.source_dtype)
            transpose._buffers.update(data=data, scale=scale)  # which, unlike an assignment, torch.compile can trace
            transpose._is_transposed = True
        transpose._source = source
        return transpose

    def dequantize(self, dtype: torch.dtype | None = None, *, kernel: str | None = None) -> Tensor:
        """The values that it stands for, in `dtype` or else in `source_dtype`. A gradient passes straight through."""
        tensors, dtype = self._dequantizing(dtype)
        values = solve(operators.dequantize.request, kernel, tensors, (dtype,))
        return values.t() if self._is_transposed else values

    def extra_repr(self) -> str:
        words = f"{NAMES[self.dtype]} by {self.granularity}, shape {tuple(self.shape)}"
        return words + ", transposed" * self._is_transposed

    def _upright(self) -> tuple[Tensor, Tensor]:
        """The data and the scales as they were made. They are checked again, since anything may replace a buffer."""
        data, scale = self.data, self.scale
        data, scale = (data.t(), scale.t()) if self._is_transposed else (data, scale)
        check_scale(data, scale, self.granularity)
        return data, scale

    def _dequantizing(self, dtype: Any) -> tuple[tuple[Any, ...], torch.dtype]:
        if not (dtype := to_dtype(dtype or self.source_dtype)).is_floating_point:
            raise TypeError(f"dtype must be a floating-point dtype, got {dtype}")
        link = self._link()
        return (*self._upright(), link.t() if self._is_transposed and link is not None else link), dtype

    def _dequantize_request(self, dtype: Any) -> Request:
        tensors, dtype = self._dequantizing(dtype)
        return operators.dequantize.request(*tensors, dtype)

    def _along_k(self, name: str, transposes: bool) -> tuple[Tensor, Tensor]:
        """The data and the scales of this, or of its transpose, for a product whose K is their last dimension."""
        if self._is_transposed != transposes and self.granularity in ("row", "group"):
            raise ValueError(
                f"the scales of {name} run across K, and must run along it: quantize a weight as N x K, "
                "and pass it to linear, or its .T to gemm"
            )
        data, scale = self._upright()
        return (data.t(), scale.t()) if self._is_transposed != transposes else (data, scale)

    def _product(self, a: Any, bias: Any, c: Any, dtype: torch.dtype | None, transposes: bool) -> Any:
        if self.data.dim() != 2:
            raise ValueError(f"a quantized weight must be a matrix, got shape {tuple(self.shape)}")
        b, b_scale = self._along_k("the weight", not transposes)
        if isinstance(a, Quantized):
            (data, a_scale), source, own_dtype = a._along_k("the input", False), a._link(), a.source_dtype
        elif isinstance(a, Tensor):
            data, a_scale, source, own_dtype = a, None, None, a.dtype
        else:
            raise TypeError(f"a Quantized weight takes a tensor or a Quantized, not a {type(a).__name__}")
        arrays = (data, b, bias, c, self._tripwire(), a_scale, b_scale, source)
        return operators.product_request, arrays, (dtype or own_dtype,)

    def set_extra_state(self, state: Tensor) -> None:
        self.source_dtype = getattr(torch, read_facts(state)["source_dtype"])

    def _facts(self) -> dict[str, Any]:
        dtype = str(self.source_dtype).removeprefix("torch.")
        return {"granularity": self.granularity, "source_dtype": dtype, "transposed": self._is_transposed}

    @classmethod
    def _restore(cls, tensor: Callable[[str], Tensor], facts: dict[str, Any]) -> Any:
        data, scale, dtype = tensor("data"), tensor("scale"), getattr(torch, facts["source_dtype"], None)
        if facts["transposed"]:
            return cls(data.t(), scale.t(), facts["granularity"], dtype).T  # type: ignore[arg-type]
        return cls(data, scale, facts["granularity"], dtype)  # type: ignore[arg-type]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A model's `half()` or `to(dtype)` would round the data and the scales. Those leave integers alone."""
        if fn(self.scale.new_empty(0, dtype=torch.int8)).dtype != torch.int8:
            raise TypeError("type() would convert the bits of a Quantized: use to(dtype), which leaves them alone")
        self.source_dtype = fn(self.scale.new_empty(0, dtype=self.source_dtype)).dtype
        self.data = fn(self.data.view(torch.int8)).view(self.data.dtype)
        self.scale = fn(self.scale.view(torch.int32)).view(torch.float32)
        return self
