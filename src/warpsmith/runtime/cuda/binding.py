"""Binds the parameters of a `.cu` file's kernel, by name, to what an op offers, and adds its launch to a plan."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from warpsmith.runtime import files
from warpsmith.runtime.arguments import ALIGNMENT, NULL, WIDE, Int, Pointer, Scalar, TensorMap
from warpsmith.runtime.cuda import expressions
from warpsmith.runtime.cuda.expressions import Lookup
from warpsmith.runtime.cuda.geometry import Geometry
from warpsmith.runtime.cuda.program import CudaProgram
from warpsmith.runtime.cuda.source import DTYPES, Parameter, Source
from warpsmith.runtime.device import Device
from warpsmith.runtime.form import Buffer, Form
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.program import Launch

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "sigmoid", "silu", None)  # in the order of activations.cuh

_NARROW = ("int", "unsigned", "unsigned int", "uint", "int32_t", "uint32_t")
_WIDE = ("long", "long long", "unsigned long", "unsigned long long", "size_t", "int64_t", "uint64_t")
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64)
_SWIZZLE_BYTES = 128


def buffer_name(parameter: Parameter) -> str:
    """Case is ignored, and `a_map` is the tensor map of `a`."""
    return parameter.name.lower().removesuffix("_map" if parameter.kind == "map" else "")


def add_launch(plan: Plan, source: Source, settings: Mapping[str, int], form: Form) -> None:
    """Raises NotImplementedError if the file refuses the problem, and ValueError if it does not fit the op."""
    types, constant = specialise(source, settings, form)
    geometry = geometry_of(source, form, plan.device, constant)
    workspace = plan.allocate(geometry.workspace + -geometry.workspace % 4) if geometry.workspace else None
    if workspace is not None and geometry.zeroed:
        add_clear(plan, workspace, -(-geometry.zeroed // 4))
    with source.reading("the kernel's parameters", source.kernel_position):
        arguments = tuple(argument(one, form, workspace, constant) for one in source.parameters)
        entry = source.name + template_arguments(source, form, types)
    text, stamp = source.with_settings(settings), files.stamp(str(source.path))
    program = CudaProgram(text, source.path, entry, tuple(source.parameters), stamp=stamp)
    plan.launches.append(Launch(program, geometry.grid, arguments, False, geometry.block, geometry.shared))


def add_clear(plan: Plan, slot: int, words: int) -> None:
    """Adds the launch that zeroes the start of a buffer."""
    add_launch(plan, _own("clear.cu"), {}, Form({"count": words}, {"words": Buffer(slot, torch.int32, (words,))}))


def add_fill(plan: Plan, target: Buffer, source: Buffer | None) -> None:
    """Adds the launch that gives a buffer the bytes of another, or zeros."""
    if count := math.prod(target.shape) * target.dtype.itemsize:
        ends = {"to": target, "from": source}
        as_bytes = {name: one and Buffer(one.slot, torch.uint8, (count,)) for name, one in ends.items()}
        add_launch(plan, _own("fill.cu"), {}, Form({"count": count}, as_bytes))


def geometry_of(source: Source, form: Form, device: Device, constant: Lookup) -> Geometry:
    with source.reading("launch", source.launch_position):
        geometry = source.launch([_integer(name, form) for name in source.launch.sizes], device.for_cuda, constant)
    if isinstance(geometry, str):
        raise NotImplementedError(geometry)
    return geometry


def specialise(source: Source, settings: Mapping[str, int], form: Form) -> tuple[dict[str, torch.dtype], Lookup]:
    """What the file's types and constants come to."""
    types = _deduce_types(source, form)
    constant = source.constants(settings, types)
    if broken := source.broken_assertion(constant):
        raise ValueError(f"{source.path.name} cannot use {dict(settings)}: {broken}")
    return types, constant


def takes_dtype(source: Source, dtype: torch.dtype) -> bool:
    """Whether the first tensor that the kernel takes may be of `dtype`."""
    first = next((one for one in source.parameters if one.kind != "value" and one.name != "workspace"), None)
    return first is not None and dtype in _allowed(source, first)


def held_by(element: str) -> tuple[torch.dtype, ...]:
    """The dtypes that a pointer to this type may stand for. An integer's sign is the kernel's own affair."""
    dtype = DTYPES[element]
    return (
        dtype,
        *(one for one in _INTEGERS if dtype in _INTEGERS and one != dtype and one.itemsize == dtype.itemsize),
    )


def _allowed(source: Source, parameter: Parameter) -> tuple[torch.dtype, ...]:
    if parameter.type in DTYPES:
        return held_by(parameter.type)
    if parameter.type not in source.type_parameters:
        raise ValueError(
            f"{source.path}: {parameter.name} holds {parameter.type}, which is neither one of "
            f"{', '.join(DTYPES)} nor a type parameter of the kernel"
        )
    return source.type_parameters[parameter.type]


def _deduce_types(source: Source, form: Form) -> dict[str, torch.dtype]:
    types: dict[str, torch.dtype] = {}
    for parameter in source.parameters:
        if parameter.kind != "value" and (buffer := form.buffers.get(buffer_name(parameter))):
            allowed = (types[parameter.type],) if parameter.type in types else _allowed(source, parameter)
            if buffer.dtype not in allowed:
                wanted = " or ".join(map(str, allowed[:1] if allowed[0] in _INTEGERS else allowed))
                raise NotImplementedError(f"its {buffer_name(parameter)} is {wanted}, not {buffer.dtype}")
            types[parameter.type] = buffer.dtype
    return types


def spelling(dtype: torch.dtype) -> str:
    if dtype not in DTYPES.values():
        raise NotImplementedError(f"a .cu file cannot take a tensor of {dtype}")
    return next(name for name, one in DTYPES.items() if one == dtype)


def template_arguments(source: Source, form: Form, types: Mapping[str, torch.dtype]) -> str:
    def spell(kind: str, name: str) -> str:
        if name in source.template_defaults and name not in types and name.lower() not in form.integers:
            return source.template_defaults[name]
        if name not in source.type_parameters:
            return f"static_cast<{kind}>({_integer(name, form)})"
        if name not in types:
            raise SyntaxError(f"no tensor holds the type {name}")
        return spelling(types[name])

    return f"<{', '.join(spell(*one) for one in source.template)}>" if source.template else ""


def argument(parameter: Parameter, form: Form, workspace: int | None, constant: Lookup) -> Any:
    name = buffer_name(parameter)
    if parameter.kind == "value":
        if name in form.scalars and parameter.type == "float":
            return Int(0) if (slot := form.scalars[name]) is None else Scalar(slot)  # both zeros have no bit set
        if name in form.scalars or parameter.type not in _NARROW + _WIDE:
            wanted = "float" if name in form.scalars else "int"
            raise SyntaxError(f"{parameter.name} is {parameter.type}, and must be {wanted}")
        value = _integer(parameter.name, form)
        if parameter.type in _NARROW and value >= WIDE:
            raise NotImplementedError(f"its {name} is an int, which must be below {WIDE}, not {value}")
        return Int(value, wide=parameter.type in _WIDE)
    if name == "workspace":
        if workspace is None:
            raise SyntaxError("launch gives the workspace no size")
        return Pointer(workspace, torch.uint8, True)
    if name not in form.buffers:
        raise SyntaxError(f"this op has no tensor {parameter.name}; it has {', '.join(form.buffers)}")
    if (buffer := form.buffers[name]) is None:
        return NULL
    if parameter.kind == "map":
        return _tensor_map(name, buffer, tuple(expressions.parse(side).value(constant) for side in parameter.box))
    if math.prod(buffer.shape) >= WIDE:
        raise NotImplementedError(f"{name} has {math.prod(buffer.shape)} elements, and int indexes need under {WIDE}")
    return Pointer(buffer.slot, buffer.dtype, True)


def _tensor_map(name: str, buffer: Buffer, box: tuple[int, ...]) -> TensorMap:
    size, cols = buffer.dtype.itemsize, buffer.shape[-1]
    if len(box) != 2 or box[1] * size != _SWIZZLE_BYTES or not 0 < box[0] <= 256:
        raise SyntaxError(f"a TensorMap's box has 1 to 256 rows of {_SWIZZLE_BYTES} bytes, and {name}'s is {box}")
    if 0 in buffer.shape or cols * size % ALIGNMENT:
        raise NotImplementedError(f"TMA needs rows of a multiple of {ALIGNMENT} bytes, and {name} is {buffer.shape}")
    return TensorMap(buffer.slot, buffer.dtype, (math.prod(buffer.shape[:-1]), cols), (cols, 1), box)


def _integer(name: str, form: Form) -> int:
    if name.lower() not in form.integers:
        raise SyntaxError(f"this op has no integer {name}; it has {', '.join(form.integers)}")
    return int(form.integers[name.lower()])


@functools.cache
def _own(name: str) -> Source:
    return Source.read(Path(__file__).with_name(name))
