"""The specs of the losses and of their backward passes."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.ops._spec.base import (
    MatrixCase,
    against_a_copy,
    capped,
    far_logits,
    gradients,
    in_bf16,
    matrix_spec,
    per_element,
    public,
    transposed_input,
)
from warpsmith.ops.loss import api, operators, reference
from warpsmith.runtime.op import Request
from warpsmith.runtime.spec import Call, Normal, Spec, Stresses, Suite

_IGNORED = -100
_LOSS = {"loss": against_a_copy(in_bf16((4096, 128256), (8192, 50257)))}


def _labels(normal: Normal, count: int, classes: int) -> torch.Tensor:
    """Every eighth is ignored, from the second on."""
    labels = (normal(count, dtype=torch.float32).abs() * 1000 * classes).long() % classes
    labels[1::8] = _IGNORED
    return labels


def _with_options(call: Call) -> Stresses:
    yield "reduction", "with no reduction", call.but(reduction="none")
    yield "smoothing", "with label smoothing", call.but(label_smoothing=0.1)


def _after_forward(spec: Spec[Any], case: Any, normal: Normal, kept: int = 0) -> tuple[Any, ...]:
    """The arguments of the backward pass of a mean."""
    forward = spec.request(spec.inputs(case, normal))
    x, target = forward.first, forward.tensors["target"]
    saved = x.new_empty((len(target), len(operators.SAVED))) if x.is_meta else reference.saved(forward)[0]
    saved = saved.float().contiguous()
    switches = [forward.modes[name] for name in ("smooths", "caps") if name in forward.modes]
    options = (*forward.scalars.values(), *switches, _IGNORED, "mean")
    return x.new_full((), 3), *forward.tensors.values(), saved, saved[:, 3].sum(), *[None] * kept, *options


def _inputs(case: MatrixCase, normal: Normal) -> Call:
    return Call(api.cross_entropy, (3 * normal(case.rows, case.cols), _labels(normal, case.rows, case.cols)), {})


def _stresses(call: Call) -> Stresses:
    yield from transposed_input(call)
    yield from _with_options(call)
    yield from far_logits(call)
    yield "weight", "with weights for the classes", call.but(weight=call.args[0][0].abs() + 1)


CROSS_ENTROPY = matrix_spec(
    op=operators.cross_entropy,
    summary="the negative log-softmax at each row's label",
    **public(api.cross_entropy, api.cross_entropy_request),
    inputs=_inputs,
    stresses=_stresses,
    reference=reference.loss,
    flops=per_element(4),
    suites=_LOSS,
)
CROSS_ENTROPY_BACKWARD = matrix_spec(
    **gradients(operators.cross_entropy_backward, functools.partial(_after_forward, CROSS_ENTROPY)),
    reference=reference.gradient,
    compared=lambda call, request, result: reference.by_row(result),
    flops=per_element(5),
    suites=_LOSS,
)


@dataclass(frozen=True)
class LinearCase:
    tokens: int
    classes: int
    hidden: int
    dtype: str = "bf16"

    def __str__(self) -> str:
        return f"{self.tokens}x{self.classes}x{self.hidden} {self.dtype}"


def _linear_inputs(case: LinearCase, normal: Normal) -> Call:
    x, weight = normal(case.tokens, case.hidden), normal(case.classes, case.hidden) * (2 * case.hidden**-0.5)
    return Call(api.linear_cross_entropy, (x, weight, _labels(normal, case.tokens, case.classes)), {})


def _linear_stresses(call: Call) -> Stresses:
    yield from _with_options(call)
    yield None, "with logits in the hundreds, where exp overflows", call.but(64 * call.args[0])
    yield "softcap", "with a scale and a soft cap", call.but(scale=1.5, softcap=3.0)
    yield "bias", "with a bias", call.but(bias=8 * call.args[1][:, 0])


def _by_token(call: Call, request: Request, result: Any) -> Any:
    x_grad, *others = result
    if x_grad is not None:
        x_grad = x_grad.reshape(request.tensors["target"].numel(), x_grad.shape[-1])
    return x_grad, *others


def _linear_flops(request: Request) -> int:
    return 2 * request.tensors["target"].numel() * request.tensors["weight"].numel()


def _unfused(x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(x @ weight.T, target)


_LINEAR_LOSS = {"linear-loss": Suite([LinearCase(8192, 128256, 2048)], "torch", beside=("compiled",))}
_LOSS_STEP = {
    "loss-step": Suite([LinearCase(12288, 151936, 1024), LinearCase(32768, 128256, 2048)], "compiled", timing="step")
}
_linear_spec = functools.partial(
    Spec,
    sizes="TOKENSxCLASSESxHIDDEN",
    alone=0,
    new_case=LinearCase,
    default_shapes=[(8192, 128256, 2048)],
    default_dtypes=["bf16"],
    small_shapes=[(64, 128, 64), (35, 79, 19), (1, 1, 1), (67, 1031, 72)],
    large_shapes=[(3001, 50257, 768)],
    shrink=capped(tokens=64, classes=300, hidden=64),
)
LINEAR_CROSS_ENTROPY = _linear_spec(
    op=operators.linear_cross_entropy,
    summary="cross_entropy(x @ weight.T, target), never holding all the logits",
    **public(api.linear_cross_entropy, api.linear_cross_entropy_request),
    inputs=_linear_inputs,
    stresses=_linear_stresses,
    reference=reference.loss,
    flops=_linear_flops,
    as_layer=lambda call: (call, _unfused),
    suites=_LINEAR_LOSS | _LOSS_STEP,
)
LINEAR_CROSS_ENTROPY_BACKWARD = _linear_spec(
    **gradients(
        operators.linear_cross_entropy_backward,
        lambda case, normal: (
            *_after_forward(LINEAR_CROSS_ENTROPY, case, normal, len(operators.KEPT)),
            True,
            True,
            False,
        ),
    ),
    reference=reference.linear_gradients,
    compared=_by_token,
    suites=_LINEAR_LOSS,
    flops=lambda request: 2 * _linear_flops(request),  # the logits that we compute again do not count
)
