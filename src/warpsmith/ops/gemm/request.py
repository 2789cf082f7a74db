"""A GEMM call as the user made it: what makes it valid, and what PyTorch would compute for it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from warpsmith.ops.common.request import FLOATS
from warpsmith.runtime.dispatch import is_direct, needs_gradient, operand_fault
from warpsmith.runtime.memory import is_same, may_overlap, may_overlap_itself

FP8 = torch.float8_e4m3fn
PRECISIONS = ("ieee", "tf32", "split")
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
OPERANDS = ("a", "b", "bias", "c", "out")


class Request(NamedTuple):
    """The operands come first. Validation reads only their shape, dtype and device."""

    a: Any
    b: Any
    bias: Any
    c: Any
    out: Any
    alpha: float
    beta: float
    activation: str | None
    out_dtype: torch.dtype | None
    precision: str | None
    kernel: str | None

    @property
    def result_dtype(self) -> torch.dtype:
        return self.out_dtype or (self.a if self.out is None else self.out).dtype


def validate(request: Request) -> tuple[int, ...]:
    """The shape of the result. Raises ValueError or TypeError for a call that means nothing."""
    a, b, bias, c, out = request[:5]
    for name, operand in zip(OPERANDS, request[:5], strict=True):
        if operand is not None and operand.device != a.device:
            raise ValueError(f"{name} is on {operand.device}, but a is on {a.device}")
    if a.dtype != b.dtype:
        raise TypeError(f"a and b must have one dtype, got {a.dtype} and {b.dtype}")

    shape = _product_shape(tuple(a.shape), tuple(b.shape))
    check_addends(bias, c, shape, b.shape[-1] if len(b.shape) > 1 else 1)
    check_out_fits(out, shape, request.result_dtype)
    return shape


def check_addends(bias: Any, c: Any, shape: tuple[int, ...], columns: int) -> None:
    if bias is not None and not _broadcasts_to(bias.shape, (columns,)):
        raise ValueError(
            f"bias must have shape ({columns},), one value a column, got {tuple(bias.shape)}; "
            "pass any other addend as c, with beta=1"
        )
    if c is not None and not _broadcasts_to(c.shape, shape):
        raise ValueError(f"c has shape {tuple(c.shape)}, which does not broadcast to the result's {shape}")


def check_out_fits(out: Any, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if out is not None and tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has {shape}")
    if out is not None and out.dtype != dtype:
        raise TypeError(f"out is {out.dtype}, but out_dtype is {dtype}")


def validate_modes(activation: object, precision: object, kernel: object) -> None:
    if activation not in (None, *ACTIVATIONS):
        raise ValueError(f"activation must be None or one of {list(ACTIVATIONS)}, got {activation!r}")
    if precision not in (None, *PRECISIONS):
        raise ValueError(f"precision must be None or one of {list(PRECISIONS)}, got {precision!r}")
    if not (kernel is None or isinstance(kernel, str)):
        raise TypeError(f"kernel must be a name such as 'portable', got {kernel!r}")


def _product_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if not a or not b:
        raise ValueError(f"a and b need at least one dimension, got shapes {a} and {b}")
    if a[-1] != (depth := b[-2] if len(b) > 1 else b[0]):
        raise ValueError(f"cannot multiply shapes {a} and {b}: the inner sizes {a[-1]} and {depth} differ")
    rank = max(len(a), len(b), 2) - 2
    batch = []
    for left, right in zip(_pad(a[:-2], rank), _pad(b[:-2], rank), strict=True):
        if left != right and left != 1 and right != 1:
            raise ValueError(f"cannot multiply shapes {a} and {b}: the batch sizes {left} and {right} differ")
        batch.append(right if left == 1 else left)
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _pad(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


def _broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    if len(shape) > len(target):
        return False
    return all(size == goal or size == 1 for size, goal in zip(_pad(shape, len(target)), target, strict=True))


def unsupported(request: Request) -> str | None:
    """Why no kernel takes this call, valid though it may be, or None."""
    fp8 = request.a.dtype == FP8 and request.kernel is not None  # which only a kernel that is asked for takes
    for operand in request[2:5] if fp8 else request[:5]:
        if operand is not None and operand.dtype not in FLOATS:
            return f"the kernels take float16, bfloat16 and float32, not {operand.dtype}"
    if request.result_dtype not in FLOATS:
        return f"the kernels give float16, bfloat16 and float32, not {request.result_dtype}: see out_dtype"
    return operand_fault(request[:5])


def check_out(request: Request) -> None:
    """Raises ValueError if `out` cannot be written, be it by a kernel or by PyTorch."""
    out = request.out
    if needs_gradient(request[:5]):
        raise ValueError("out= cannot be used when an operand requires a gradient")
    if not is_direct(request[:5]) or out.is_meta:  # there are no addresses to compare
        return
    if may_overlap_itself(out.shape, out.stride()):
        layout = f"shape {tuple(out.shape)} and strides {out.stride()}"
        raise ValueError(f"out has {layout}, so its elements overlap")
    # Blocks write `out` while others still read. Only `c` may be it: one thread reads each element first.
    for name, operand in zip(OPERANDS[:4], request[:4], strict=True):
        if operand is not None and may_overlap(operand, out) and not (name == "c" and is_same(operand, out)):
            raise ValueError(f"out shares memory with {name}: pass a separate tensor, or leave out unset")


def in_pytorch(request: Request) -> torch.Tensor:
    """The same result from PyTorch's ops, rounded once as the kernels round it."""
    a, b, bias, c, out = request[:5]
    dtype = request.result_dtype
    working = torch.promote_types(a.dtype, dtype)
    if a.is_floating_point() and (bias is not None or c is not None or request.activation or dtype != a.dtype):
        working = torch.promote_types(working, torch.float32)
    a, b = a.to(working), b.to(working)
    alpha, beta = _exactly(request.alpha, working), _exactly(request.beta, working)
    kind = a.device.type
    cast = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)  # which the operands have been through
    with torch.autocast(kind, enabled=False) if cast else contextlib.nullcontext():
        if a.is_nested and b.dim() == 2:  # which only `linear` can multiply
            result, bias = functional.linear(a, b.T, None if bias is None else bias.to(working)), None
        else:
            result = torch.matmul(a, b)
    if alpha != 1:
        result = result * alpha
    if c is not None:
        result = result + (c if beta == 1 else c.to(result.dtype) * beta)
    if bias is not None:
        result = result + (bias if b.dim() > 1 else bias.reshape(()))
    if request.activation:
        result = ACTIVATIONS[request.activation](result)
    return result.to(dtype) if out is None else out.copy_(result)


def _exactly(scale: float, dtype: torch.dtype) -> float:
    """A float would take a tensor of integers through float32."""
    return scale if dtype.is_floating_point or dtype.is_complex or scale % 1 else int(scale)
