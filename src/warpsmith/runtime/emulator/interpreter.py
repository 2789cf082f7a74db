"""Runs a Triton kernel on CPU tensors, in Triton's interpreter with its errors corrected.

Left alone, that interpreter computes with the bits of a bfloat16 as if they were an integer, truncates
where a GPU rounds, gives tf32 full precision, rounds twice in `fma`, follows any address, and
leaves `triton.language` patched.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter as upstream
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from warpsmith.runtime.arguments import ALIGNMENT, WIDE, Const, Int, Pointer, Scalar
from warpsmith.runtime.emulator.numerics import round_to_bfloat16, truncate_to_tf32, widen_bfloat16
from warpsmith.runtime.memory import span
from warpsmith.runtime.program import Grid, KernelFault
from warpsmith.runtime.triton.compiler import TYPES, language_lock

core = tl.core  # Triton patches the language modules that it finds among a function's globals


def interpret(
    function: Any,
    grid: Grid,
    arguments: tuple[Any, ...],
    values: Sequence[Any],
    is_users: bool = False,
    reach: Callable[[torch.Tensor], range] = span,
) -> None:
    """A user's kernel is also searched for races, and raises TypeError where Python would misread it.

    `reach` gives the addresses that the kernel may use through a tensor.
    """
    races = _Races(grid) if is_users else None
    builder = _Builder([reach(value) for value in values if isinstance(value, torch.Tensor)], races)
    with language_lock, _interpreting(builder, is_users), np.errstate(all="ignore"):
        bound = _bind(arguments, values)
        builder.set_grid_dim(*grid)
        for block in itertools.product(*map(range, grid)):
            builder.set_grid_idx(*block)
            function(*bound)
    if races and races.first and not races.may_be_ordered:
        raise KernelFault(f"races in {function.__name__}: {races.first}, and a GPU runs blocks in any order")


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return upstream.InterpretedFunction(function).rewrite()


def _with_counters(function: Any) -> Callable[..., Any]:
    """The same function, in which `range` is `_counters`."""
    names = function.__globals__ | {"range": _counters}
    copy = FunctionType(function.__code__, names, argdefs=function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _counters(arg1: Any, arg2: Any = None, step: Any = None, **_: Any) -> Iterator[tl.tensor]:
    """`tl.range`. Compiled, a loop's counter is a tensor, whose `//` and `%` truncate where Python's would floor."""
    start, end = (0, arg1) if arg2 is None else (arg1, arg2)
    bounds = (start, end, 1 if step is None else step)
    semantic = TritonSemantic(upstream.interpreter_builder)
    dtype = functools.reduce(semantic.integer_promote_impl, [semantic.to_tensor(one).dtype for one in bounds])
    for value in range(*bounds):
        yield _scalar(value, upstream._get_np_dtype(dtype), dtype)


@contextlib.contextmanager
def _interpreting(builder: InterpreterBuilder, is_users: bool) -> Iterator[None]:
    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        rewritten = _rewritten(function.fn)
        return (_with_counters(rewritten) if is_users else rewritten)(*args, **kwargs)

    with contextlib.ExitStack() as undo:
        undo.callback(setattr, upstream, "interpreter_builder", upstream.interpreter_builder)
        upstream.interpreter_builder = builder
        patches = upstream._patch_lang(interpret)
        undo.callback(patches.restore)
        if hasattr(upstream, "interpreter_semantic"):  # from Triton 3.7 on, this holds the builder too
            patches.set_attr(upstream.interpreter_semantic, "builder", builder)
        patches.set_attr(JITFunction, "__call__", call)
        patches.set_attr(tl.tensor, "__index__", lambda scalar: scalar.handle.data.item())  # for NumPy 2.4
        patches.set_attr(upstream.ReduceOps, "generic_reduce", _reduce_as_a_tree)
        patches.set_attr(upstream.ReduceOps, "sum", _sum)
        if is_users:
            patches.set_attr(tl.tensor, "__bool__", _truth)
            patches.set_attr(tl, "range", _counters)
        yield


def _truth(tensor: tl.tensor) -> bool:
    """Compiled, `and`, `or`, `not`, `min` and `max` work on each element. Python's would take a block for true."""
    if tensor.handle.data.size == 1:
        return bool(tensor.handle.data)
    if not sys._getframe(1).f_globals["__name__"].startswith("triton."):
        raise TypeError("the interpreter cannot take the truth of each element of a block")
    return True


def _sum(reduction: Any, tensor: tl.tensor) -> tl.tensor:
    total = np.sum(_widened(tensor.handle).data, axis=reduction.axis, keepdims=reduction.keep_dims)
    if _is_bfloat16(tensor.handle):
        total = round_to_bfloat16(np.atleast_1d(total)).reshape(np.shape(total))
    return reduction.to_tensor(total, tensor.dtype)


def _reduce_as_a_tree(reduction: Any, tensors: Sequence[tl.tensor]) -> list[tl.tensor]:
    """Combines halves, as a GPU does. Triton's interpreter would make a Python call for each element."""
    axis, dtypes, arrays = reduction.axis, [x.dtype for x in tensors], [x.handle.data for x in tensors]
    if axis is None:
        axis, arrays = 0, [one.ravel() for one in arrays]
    while arrays[0].shape[axis] > 1:
        halves = [np.split(one, 2, axis)[half] for half in (0, 1) for one in arrays]
        combined = reduction.combine_fn(*map(reduction.to_tensor, halves, dtypes * 2))
        arrays = [x.handle.data for x in (combined if isinstance(combined, tuple | tl.tuple) else [combined])]
    if not reduction.keep_dims:
        arrays = [one.squeeze(axis) for one in arrays]
    elif reduction.axis is None:
        arrays = [one.reshape([1] * len(tensors[0].shape)) for one in arrays]
    return list(map(reduction.to_tensor, arrays, dtypes))


def _bind(argument: Any, values: Sequence[Any]) -> Any:
    """The interpreter's value for a plan's argument. It holds the plan to its promises."""
    if argument is None:
        return None
    if isinstance(argument, Const):
        return argument.value
    if isinstance(argument, int):
        return _bind(Int(argument), values)
    if isinstance(argument, Int):
        if argument.value % argument.multiple_of:
            raise RuntimeError(f"the plan promised a multiple of {argument.multiple_of}: {argument.value}")
        if argument.wide or argument.value >= WIDE:
            return _scalar(argument.value, np.int64, tl.int64)
        return _scalar(argument.value, np.int32, tl.int32)
    if isinstance(argument, Scalar):
        return _scalar(1 if argument.slot is None else values[argument.slot], np.float32, tl.float32)
    if isinstance(argument, Pointer):
        address = values[argument.slot].data_ptr()
        if argument.aligned and address % ALIGNMENT:
            raise RuntimeError(f"the plan promised an aligned address: {address:#x}")
        return _scalar(address, np.uint64, tl.pointer_type(TYPES[argument.dtype]))
    return tuple.__new__(type(argument), [_bind(member, values) for member in argument])


def _scalar(value: float, storage: type, dtype: tl.dtype) -> tl.tensor:
    return tl.tensor(TensorHandle(np.array([value], dtype=storage), dtype), dtype)


def _is_bfloat16(operand: Any) -> bool:
    return isinstance(operand, TensorHandle) and operand.dtype.scalar.name == "bf16"  # quicker than ==


def _widened(operand: Any) -> Any:
    return TensorHandle(widen_bfloat16(operand.data), tl.float32) if _is_bfloat16(operand) else operand


def _through_float32(operation: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    """Does bfloat16 arithmetic as a GPU does: in float32, rounding the result."""

    def corrected(builder: InterpreterBuilder, *operands: Any) -> TensorHandle:
        result = operation(builder, *map(_widened, operands))
        if result.data.dtype == np.bool_:  # Triton gives a comparison the type of its operands
            return TensorHandle(result.data, tl.int1)
        if any(map(_is_bfloat16, operands)):
            return TensorHandle(round_to_bfloat16(result.data), tl.bfloat16)
        return result

    return corrected


class _Races:
    """Finds two blocks of a launch, one of which stores what the other uses. Running blocks in turn hides that."""

    def __init__(self, grid: Grid) -> None:
        self.first: str | None = None
        self.may_be_ordered = False  # by a lock, a counter or a flag: an atomic on integers, or a volatile load
        self._grid = grid
        # For each byte of a tensor, 1 + the number of a block, or else 0.
        self._writers: dict[range, np.ndarray] = {}  # the last that stored there
        self._users: dict[range, np.ndarray] = {}  # the first that loaded it, or updated it atomically

    def see(
        self, access: str, block: Grid, memory: range, addresses: np.ndarray, changes: Callable[[], np.ndarray] | None
    ) -> None:
        """`changes` is for a store, and says in which lanes it alters the memory. Blocks may all store one value."""
        if self.first or math.prod(self._grid) == 1:
            return
        own = 1 + int(np.ravel_multi_index(block, self._grid))
        offsets = addresses.ravel().view(np.int64) - memory.start
        if other := self._other(self._writers.get(memory), offsets, own, changes):
            self.first = f"block {other} stores to an element, and block {block} has {access} of it{_line()}"
        elif changes and (other := self._other(self._users.get(memory), offsets, own, changes)):
            self.first = f"block {other} reads an element, and block {block} has a store of it{_line()}"

        marks = self._writers if changes else self._users
        if memory not in marks:
            marks[memory] = np.zeros(len(memory), np.int32)
        marks[memory][offsets if changes else offsets[marks[memory][offsets] == 0]] = own

    def _other(
        self, marks: np.ndarray | None, offsets: np.ndarray, own: int, changes: Callable[[], np.ndarray] | None
    ) -> tuple[int, ...] | None:
        """A block that is not `own` and has marked one of these bytes."""
        if marks is None:
            return None
        blocks = marks[offsets]
        clashes = (blocks != 0) & (blocks != own)
        if changes and clashes.any():
            clashes &= changes()
        return tuple(map(int, np.unravel_index(blocks[clashes][0] - 1, self._grid))) if clashes.any() else None


def _line() -> str:
    """The line of the kernel that is running, as words that end a message."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and not module.startswith("triton."):
            return f", at {Path(frame.f_code.co_filename).name}:{line}"
    return ""


def _lanes(mask: Any, pointers: TensorHandle) -> np.ndarray:
    """Which are active. A block pointer's mask is a bare array."""
    return np.broadcast_to((mask.data if isinstance(mask, TensorHandle) else mask) != 0, pointers.data.shape)


class _Builder(InterpreterBuilder):
    def __init__(self, spans: list[range], races: _Races | None) -> None:
        super().__init__()
        self._spans, self._races = spans, races
        # It repeats each integer operation in 64 bits for an assertion that is off, which takes 40% of the time.
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False)

    binary_op = _through_float32(InterpreterBuilder.binary_op)
    unary_op = _through_float32(InterpreterBuilder.unary_op)
    ternary_op = _through_float32(InterpreterBuilder.ternary_op)

    @_through_float32
    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        """The product is exact in float64."""
        return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)

    def get_bf16(self, value: float) -> TensorHandle:
        return TensorHandle(round_to_bfloat16(np.array([value])), tl.bfloat16)

    def cast_impl(self, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        if dtype.scalar == tl.bfloat16:
            return TensorHandle(round_to_bfloat16(_widened(source).data), tl.bfloat16)
        return super().cast_impl(_widened(source), dtype)

    def create_dot(self, a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> TensorHandle:
        """On a GPU a sum has the same bits wherever it lies in a tile. BLAS's float32 sums do not, so use float64."""
        if a.dtype.scalar == tl.float32 and precision.name == "TF32":
            a, b = (TensorHandle(truncate_to_tf32(operand.data), tl.float32) for operand in (a, b))
        if not a.dtype.scalar.is_standard_floating():
            return super().create_dot(a, b, total, precision, *rest)
        product = _widened(a).data.astype(np.float64) @ _widened(b).data.astype(np.float64)
        return TensorHandle((product + total.data).astype(total.data.dtype), total.dtype.scalar)

    def create_masked_load(self, pointers: Any, mask: Any, *rest: Any, **named: Any) -> TensorHandle:
        """Triton's releases differ in their hints for the cache, which come before `is_volatile`."""
        self._check("a load", pointers, mask, may_order=named.get("is_volatile", rest[-1]))
        return super().create_masked_load(pointers, mask, *rest, **named)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *rest: Any, **named: Any) -> None:
        def changes() -> np.ndarray:
            old = InterpreterBuilder.create_masked_load(self, pointers, mask, None, *rest, **named, is_volatile=False)
            bits = f"u{old.data.itemsize}"
            return (old.data.view(bits) != value.data.view(bits))[_lanes(mask, pointers)]

        self._check("a store", pointers, mask, changes=changes)
        super().create_masked_store(pointers, value, mask, *rest, **named)

    def create_atomic_rmw(self, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> TensorHandle:
        self._check("an atomic update", pointers, mask, may_order=value.dtype.scalar.is_int())
        return super().create_atomic_rmw(operation, pointers, value, mask, *rest)

    def create_atomic_cas(self, pointers: Any, *rest: Any) -> TensorHandle:
        self._check("an atomic update", pointers, np.True_, may_order=True)
        return super().create_atomic_cas(pointers, *rest)

    def _check(
        self,
        access: str,
        pointers: TensorHandle,
        mask: Any,
        may_order: bool = False,
        changes: Callable[[], np.ndarray] | None = None,
    ) -> None:
        if self._races and may_order:
            self._races.may_be_ordered = True
        addresses = pointers.data
        if not (isinstance(mask, TensorHandle) and mask.data.all()):
            addresses = addresses[_lanes(mask, pointers)]
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        memory = next((one for one in self._spans if low in one and high in one), None)
        if memory is None:  # `tl.where` may have chosen among pointers to several tensors
            inside = [(one.start <= addresses) & (addresses < one.stop) for one in self._spans]
            if not np.any(inside, axis=0).all():
                raise IndexError(f"{access} in block {self.grid_idx} is outside the kernel's tensors{_line()}")
        elif self._races:
            self._races.see(access, self.grid_idx, memory, addresses, changes)
