"""The specs of the convolution and of its two gradients."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional

from warpsmith.ops._spec.base import capped, gradients, public
from warpsmith.ops._spec.bounds import FLOAT32, pieces, rounded, wide
from warpsmith.ops.conv import api, operators
from warpsmith.ops.gemm.reference import Rounding, summation_bound, through_activation
from warpsmith.runtime.op import Op, Request
from warpsmith.runtime.spec import DTYPES, Call, Normal, Reference, Spec, Stresses, Suite

_KINDS = ("plain", "grouped", "depthwise", "dilated")
_OBLONG = "with an image that is not square"
_WINOGRAD = 32  # times a direct sum's rounding, beside the largest inputs of a tile


@dataclass(frozen=True)
class ConvCase:
    batch: int
    channels: int
    size: int  # of the square input
    filters: int
    taps: int  # along a side. The padding is half the filter
    stride: int
    dtype: str = "fp16"  # "tf32" is float32 with that precision
    layout: str = field(default="nhwc", metadata={"choices": ("nhwc", "nchw")})
    kind: str = field(default="plain", metadata={"choices": _KINDS})  # depthwise has a filter for each channel
    fused: bool = False  # with a bias and ReLU

    def __str__(self) -> str:
        filters = f"{self.filters} {self.taps}x{self.taps}{f' stride {self.stride}' * (self.stride > 1)}"
        extras = f" {self.kind}" * (self.kind != "plain") + " + bias, relu" * self.fused
        return f"{self.batch}x{self.channels}x{self.size}² by {filters} {self.dtype} {self.layout}{extras}"


_RESNET = ((3, 224, 64, 7, 2), (64, 56, 64, 3, 1), (256, 14, 256, 3, 1), (256, 56, 64, 1, 1))
_DEPTHWISE = [ConvCase(128, 144, 56, 144, 3, 1, layout=layout, kind="depthwise") for layout in ("nhwc", "nchw")]
_STRIDED = ConvCase(128, 128, 56, 128, 3, 2)


def _resnet(layers: Any = _RESNET, **options: Any) -> list[ConvCase]:
    return [dataclasses.replace(ConvCase(128, *layer), **options) for layer in layers]


def _inputs(case: ConvCase, normal: Normal) -> Call:
    filters = case.channels if case.kind == "depthwise" else case.filters
    groups = {"depthwise": filters, "grouped": math.gcd(case.channels, filters, 4)}.get(case.kind, 1)
    dilation, layout = 2 if case.kind == "dilated" else 1, _layout(case)
    x = normal(case.batch, case.channels, case.size, case.size).to(memory_format=layout)
    weight = normal(filters, case.channels // groups, case.taps, case.taps).to(memory_format=layout)
    options: dict[str, Any] = {"stride": case.stride, "padding": case.taps // 2 * dilation, "dilation": dilation}
    options |= {"groups": groups, "precision": "tf32" if case.dtype == "tf32" else "ieee"}
    return Call(
        api.conv2d, (x, weight), options | ({"bias": normal(filters), "activation": "relu"} if case.fused else {})
    )


def _backward_arguments(op: Op, case: ConvCase, normal: Normal) -> tuple[Any, ...]:
    request = CONV2D.request(_inputs(case, normal))
    x, weight, _ = request.tensors.values()
    grad = Normal(normal.dtype, normal.place, normal.seed + 1)(*request.shape).to(memory_format=_layout(case))
    other, like = (weight, x) if op is operators.conv2d_backward else (x, weight)
    return grad, other, like.shape[2:], *list(request.modes.values())[:-1]


def _stresses(call: Call) -> Stresses:
    yield "strides", "with its rows and columns stored transposed", call.but(call.args[0].mT.contiguous().mT)
    x, weight = call.args
    yield None, _OBLONG, call.but(_without_rows(x, x.shape[2] // 3))
    yield None, "with a filter that is not square", call.but(x, _without_rows(weight, weight.shape[2] // 2))


def _backward_stresses(call: Call) -> Stresses:
    grad, (height, width) = call.kwargs["grad"], call.kwargs["size"]
    rows = grad.shape[2] // 3
    image_rows = rows * call.kwargs["stride"][0]
    oblong = call.but(grad=_without_rows(grad, rows))
    if "weight" in call.kwargs:
        yield None, _OBLONG, oblong.but(size=(height - image_rows, width))
    else:
        yield None, _OBLONG, oblong.but(x=_without_rows(call.kwargs["x"], image_rows))


def _as_layer(call: Call) -> tuple[Call, Callable[..., Any]]:
    options = {name: value for name, value in call.kwargs.items() if name != "precision"}
    return call._replace(kwargs=options), torch.nn.functional.conv2d


def _flops(request: Request) -> int:
    tensors = {"grad": request.blanks[0], "weight": request.blanks[0], **request.tensors}
    return 2 * tensors["grad"].numel() * math.prod(tensors["weight"].shape[1:])


def _reference(request: Request, winograd: bool = False) -> Reference:
    (first, second), bias = list(request.tensors.values())[:2], request.tensors.get("bias")
    modes = {**request.modes, **({"bias": None, "activation": None} if "bias" in request.tensors else {})}
    rounding: Rounding = "tf32" if modes["tf32"] else "ieee" if first.dtype == torch.float32 else "truncated"
    average_terms = _flops(request) // 2 // max(1, math.prod(request.shape))
    weight, terms = wide(second), average_terms * math.prod(request.modes["stride"])
    for where in pieces(request.shape, range(1, 4)) if "weight" in request.tensors else [(...,)]:
        part = wide(first, where)
        value = request.op.in_pytorch(part, weight, **modes)
        spread = request.op.in_pytorch(part.square(), weight.square(), **modes).clamp(min=0).sqrt()
        bound = summation_bound(spread, value.abs(), terms, rounding)
        if winograd:
            bound += _winograd_error(request, part, weight, modes)
        if bias is not None:
            value = value + wide(bias)[:, None, None]
            bound += 2 * FLOAT32 * (wide(bias).abs()[:, None, None] + value.abs())
        yield rounded(where, *through_activation(value, bound, request.modes.get("activation")), first.dtype)


def _winograd_reference(call: Call, request: Request) -> Reference | None:
    choice = request.op.route(request, call.kwargs.get("kernel")).choice
    return _reference(request, winograd=True) if choice and choice.kernel.name == "winograd" else None


def _winograd_error(request: Request, x: torch.Tensor, weight: torch.Tensor, modes: dict[str, Any]) -> torch.Tensor:
    """The transforms mix all of a tile's inputs, so an element's error follows the largest that are near it."""
    nearby = functional.max_pool2d(x.square(), 9, 1, 4)
    taps = weight.square().mean((2, 3), keepdim=True).expand_as(weight)
    spread = request.op.in_pytorch(nearby, taps, **modes).clamp(min=0).sqrt()
    return _WINOGRAD * FLOAT32 * (4 + math.sqrt(x.shape[1])) * functional.max_pool2d(spread, 7, 1, 3)


def _without_rows(x: torch.Tensor, count: int) -> torch.Tensor:
    """A dense copy in the same layout, without the last `count` rows."""
    return x[:, :, : x.shape[2] - count].clone()


def _layout(case: ConvCase) -> torch.memory_format:
    return torch.channels_last if case.layout == "nhwc" else torch.contiguous_format


_spec = functools.partial(
    Spec,
    sizes="BATCHxCHANNELSxSIZExFILTERSxTAPSxSTRIDE",
    alone=2,
    new_case=ConvCase,
    dtypes=DTYPES | {"tf32": torch.float32},
    default_shapes=[(128, 64, 56, 64, 3, 1)],
    default_dtypes=["fp16"],
    small_shapes=[
        *[(2, 32, 8, 32, 3, 1), (3, 6, 11, 10, 4, 2), (1, 1, 1, 1, 1, 1), (2, 18, 7, 22, 1, 2)],
        *[(1, 3, 19, 8, 7, 3), (2, 3, 21, 24, 5, 2), (1, 68, 12, 132, 1, 1)],
    ],
    large_shapes=[(33, 136, 14, 264, 3, 1), (5, 64, 57, 72, 3, 2), (9, 256, 28, 64, 1, 1)],
    options=[{"layout": "nchw", "fused": True}, {"kind": "depthwise"}, {"kind": "dilated"}],
    shrink=capped(batch=2, channels=40, size=12, filters=40),
    reference=_reference,
    special_reference=_winograd_reference,
    flops=_flops,
    peer=lambda case, device: "torch" if device.emulated else "cudnn",
)
CONV2D = _spec(
    op=operators.conv2d,
    summary="two-dimensional convolution, with a bias and an activation",
    **public(api.conv2d, api.conv2d_request),
    inputs=_inputs,
    stresses=_stresses,
    as_layer=_as_layer,
    suites={
        "call-training": Suite([ConvCase(4, 64, 16, 64, 3, 1, "bf16")], "torch", timing="training"),
        "conv-nhwc": Suite(_resnet(), "cudnn"),
        "conv-nchw": Suite(_resnet(layout="nchw"), "cudnn"),
        "conv-winograd": Suite(_resnet(_RESNET[1:3], dtype="fp32"), "implicit", "winograd", beside=("cudnn",)),
        "conv-others": Suite([*_DEPTHWISE, _STRIDED, *_resnet(_RESNET[1:2], dtype="tf32")], "cudnn"),
    },
)
CONV2D_BACKWARD, CONV2D_WEIGHT_BACKWARD = (
    _spec(
        **gradients(op, functools.partial(_backward_arguments, op), _backward_stresses),
        suites={"conv-backward": Suite([*_resnet(_RESNET[1:]), _STRIDED, _DEPTHWISE[0]], "cudnn")},
    )
    for op in (operators.conv2d_backward, operators.conv2d_weight_backward)
)
