"""RoPE and its backward pass, as PyTorch operators."""

import torch

from warpsmith.ops.common.library import define, gradients
from warpsmith.ops.common.request import Op, Request, alike, floats_only

Tensor = torch.Tensor


def quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def _rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    head = x[..., : cos.shape[-1]]
    return _with_rest(head * cos.unsqueeze(-3) + quarter_turn(head, interleaved) * sin.unsqueeze(-3), x)


def _rope_backward(grad: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    head = grad[..., : cos.shape[-1]]
    return _with_rest(head * cos.unsqueeze(-3) - quarter_turn(head * sin.unsqueeze(-3), interleaved), grad)


def _with_rest(turned: Tensor, x: Tensor) -> Tensor:
    turned, width = turned.to(x.dtype), turned.shape[-1]
    return turned if width == x.shape[-1] else torch.cat((turned, x[..., width:]), -1)


def _fault(request: Request) -> str | None:
    if torch.is_grad_enabled() and (request.tensors["cos"].requires_grad or request.tensors["sin"].requires_grad):
        return "the kernels give no gradient for cos and sin"
    return floats_only(request)


ROPE = define(
    "rope",
    _rope,
    alike("x"),
    "Tensor x, Tensor cos, Tensor sin, bool interleaved",
    fault=_fault,
    keeps=("cos", "sin"),
    backward=lambda kept, grad: (gradients(ROPE_BACKWARD, grad, kept.cos, kept.sin, kept.interleaved),),
)
ROPE_BACKWARD: Op = define(
    "rope_backward", _rope_backward, alike("grad"), "Tensor grad, Tensor cos, Tensor sin, bool interleaved"
)
