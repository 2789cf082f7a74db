"""`Quantized`, and its 4-bit form."""

from collections.abc import Callable
from typing import Any, Self

import torch

from warpsmith.ops.arguments import check_devices
from warpsmith.ops.compressed.operand import Packed, read_facts
from warpsmith.ops.quantized import operators
from warpsmith.ops.quantized.formats import NAMES, check_scale
from warpsmith.ops.quantized.int4 import operators as int4_operators
from warpsmith.ops.quantized.int4 import packing
from warpsmith.runtime.call import solve
from warpsmith.runtime.interop import to_dtype
from warpsmith.runtime.op import Request

Tensor = torch.Tensor


def _check_source_dtype(dtype: Any) -> None:
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"source_dtype must be a floating-point dtype, got {dtype!r}")


class Quantized(Packed):
    """A tensor in 8 bits, in which each element stands for itself times its scale; or a weight in 4 bits.

    `quantize` makes one. The constructor is for 8-bit weights that were quantized elsewhere.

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
        _check_source_dtype(source_dtype)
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
        make_request, tensors, modes = self._dequantizing(dtype)
        values = solve(make_request, kernel, tensors, modes)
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

    def _dequantizing(self, dtype: Any) -> tuple[Callable[..., Request], tuple[Any, ...], tuple[Any, ...]]:
        """As `solve` takes it: what makes the request, its arrays and modes."""
        if not (dtype := to_dtype(dtype or self.source_dtype)).is_floating_point:
            raise TypeError(f"dtype must be a floating-point dtype, got {dtype}")
        link = self._link()
        return self._upright_dequantizing(link.t() if self._is_transposed and link is not None else link, dtype)

    def _upright_dequantizing(self, link: Tensor | None, dtype: torch.dtype) -> Any:
        return operators.dequantize.request, (*self._upright(), link), (dtype,)

    def _dequantize_request(self, dtype: Any) -> Request:
        make_request, tensors, modes = self._dequantizing(dtype)
        return make_request(*tensors, *modes)

    def _check_along_k(self, name: str, transposes: bool) -> None:
        if self._is_transposed != transposes and self.granularity in ("row", "group"):
            raise ValueError(
                f"the scales of {name} run across K, and must run along it: quantize a weight as N x K, "
                "and pass it to linear, or its .T to gemm"
            )

    def _along_k(self, name: str, transposes: bool) -> tuple[Tensor, Tensor]:
        """The data and the scales of this, or of its transpose, for a product whose K is their last dimension."""
        self._check_along_k(name, transposes)
        data, scale = self._upright()
        return (data.t(), scale.t()) if self._is_transposed != transposes else (data, scale)

    def _product(self, a: Any, bias: Any, c: Any, dtype: torch.dtype | None, transposes: bool) -> Any:
        if self.data.dim() != 2:
            raise ValueError(f"a quantized weight must be a matrix, got shape {tuple(self.shape)}")
        b, b_scale = self._along_k("the weight", not transposes)
        if isinstance(a, Int4):
            raise TypeError("int4 is for weights: the input must be a tensor, or quantized to 8 bits")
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
        dtype: Any = getattr(torch, facts["source_dtype"], None)
        if "int4" in facts:
            n, k = facts["int4"]
            weight = Int4(tensor("data"), (n, k), dtype)
            return weight.T if facts["transposed"] else weight
        data, scale = tensor("data"), tensor("scale")
        if facts["transposed"]:
            return Quantized(data.t(), scale.t(), facts["granularity"], dtype).T
        return Quantized(data, scale, facts["granularity"], dtype)

    def _alias(self) -> "Quantized":
        """Another object for the same memory. It must not be transposed."""
        return Quantized(self.data, self.scale, self.granularity, self.source_dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A model's `half()` or `to(dtype)` would round the data and the scales. Those leave integers alone."""
        if fn(self.data.new_empty(0, dtype=torch.int8)).dtype != torch.int8:
            raise TypeError("type() would convert the bits of a Quantized: use to(dtype), which leaves them alone")
        self.source_dtype = fn(self.data.new_empty(0, dtype=self.source_dtype)).dtype
        for name, buffer in list(self.named_buffers()):
            bits = buffer.view(torch.int8 if buffer.itemsize == 1 else torch.int32)
            setattr(self, name, fn(bits).view(buffer.dtype))
        return self


class Int4(Quantized):
    """A weight of shape (N, K) in 4 bits. Its one buffer holds codes, scales and zero points: see `int4/packing.py`."""

    OP = "gemm_int4"

    def __init__(self, data: Tensor, shape: tuple[int, int], source_dtype: torch.dtype) -> None:
        super(Quantized, self).__init__()
        _check_source_dtype(source_dtype)
        packing.check_data(data, *shape)
        self.register_buffer("data", data)
        self.granularity, self.source_dtype, self._is_transposed = "group", source_dtype, False
        self._shape = shape

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shape[::-1] if self._is_transposed else self._shape)

    @property
    def scale(self) -> Tensor:  # type: ignore[override]
        """A copy of the scales, in float32."""
        return self._by_row(packing.unpack(self.data).scale.float())

    @property
    def zero_point(self) -> Tensor:
        """A copy of the codes that stand for zero, in the shape of the scales."""
        return self._by_row(packing.unpack(self.data).zero_point.clone())

    @property
    def T(self) -> "Int4":
        transpose = self._alias()
        transpose._is_transposed = not self._is_transposed
        transpose._source = None if self._source is None else self._source.t()
        return transpose

    def extra_repr(self) -> str:
        return f"int4 by group, shape {tuple(self.shape)}" + (", transposed" if self._is_transposed else "")

    def _by_row(self, of_groups: Tensor) -> Tensor:
        matrix = of_groups[: self._shape[0], :, 0]
        return matrix.t() if self._is_transposed else matrix

    def _upright_dequantizing(self, link: Tensor | None, dtype: torch.dtype) -> Any:
        return int4_operators.dequantize_request, (self.data, link), (dtype, *self._shape)

    def _product(self, a: Any, bias: Any, c: Any, dtype: torch.dtype | None, transposes: bool) -> Any:
        self._check_along_k("the weight", not transposes)
        if not isinstance(a, Tensor):
            raise TypeError(f"an int4 weight takes a tensor of floats, not a {type(a).__name__}")
        arrays = (a, self.data, bias, c, self._tripwire())
        return int4_operators.product_request, arrays, (dtype or a.dtype, *self._shape)

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"int4": self._shape}

    def _alias(self) -> "Int4":
        return Int4(self.data, self._shape, self.source_dtype)
