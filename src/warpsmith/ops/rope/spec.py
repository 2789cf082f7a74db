"""The specs of RoPE and of its backward pass."""

import functools
from dataclasses import dataclass

import torch

from warpsmith.ops._spec.base import against_a_copy, capped, copy_peer, gradients, public
from warpsmith.ops._spec.bounds import FLOAT32, pieces, rounded, wide
from warpsmith.ops.rope import api, operators
from warpsmith.runtime.op import Request
from warpsmith.runtime.spec import Call, Normal, Reference, Spec, Stresses


@dataclass(frozen=True)
class RopeCase:
    batch: int
    heads: int
    length: int
    d: int
    dtype: str = "bf16"
    interleaved: bool = False

    def __str__(self) -> str:
        return f"{self.batch}x{self.heads}x{self.length}x{self.d} {self.dtype}{' interleaved' * self.interleaved}"


def _tensors(case: RopeCase, normal: Normal) -> tuple[torch.Tensor, ...]:
    """The tables hold any angles, and not the same one twice, so that a kernel must read the right entry."""
    angles = 3 * normal(case.length, case.d - case.d % 2)
    return normal(case.batch, case.heads, case.length, case.d), angles.cos(), angles.sin()


def _stresses(call: Call) -> Stresses:
    x, cos, sin = call.args
    yield "strides", "with transposed heads", call.but(x.transpose(1, 2).contiguous().transpose(1, 2))
    by_sample = (torch.stack([table.roll(i, 0) for i in range(len(x))]) for table in (cos, sin))
    yield None, "with positions that differ by sample", call.but(x, *by_sample)
    width = cos.shape[-1] // 4 * 2
    yield None, "with a narrower rotation", call.but(x, *(table[:, :width].contiguous() for table in (cos, sin)))


def _reference(request: Request) -> Reference:
    x, cos, sin = request.tensors.values()
    for where in pieces(request.shape, range(2, 4)):
        part = wide(x, where)
        tables = [wide(one.unsqueeze(-3).expand(*x.shape[:3], -1), where) for one in (cos, sin)]
        turn = request.op.in_pytorch
        value = turn(part.unsqueeze(-3), *tables, **request.modes).squeeze(-3)
        straight = turn(part.unsqueeze(-3), tables[0], 0 * tables[1], **request.modes).squeeze(-3)
        yield rounded(where, value, 2 * FLOAT32 * (straight.abs() + (value - straight).abs()), x.dtype)


_SUITE = against_a_copy([RopeCase(8, 32, 2048, 128)])  # 16384 tokens of 4096 channels
_spec = functools.partial(
    Spec,
    sizes="BATCHxHEADSxLENGTHxD",
    alone=2,
    new_case=RopeCase,
    default_shapes=[(8, 32, 2048, 128)],
    default_dtypes=["bf16"],
    small_shapes=[(2, 8, 16, 64), (2, 3, 35, 80), (1, 1, 1, 2), (3, 1, 7, 19), (1, 1, 131, 136)],
    large_shapes=[(4, 32, 1001, 128)],
    options=[{"interleaved": True}],
    shrink=capped(batch=3, heads=8, length=35, d=256),
    reference=_reference,
    flops=lambda request: 3 * request.first.numel(),
    peer=copy_peer,
    names=lambda problem: problem.names("interleaved") if problem.interleaved else problem.names(),
)
ROPE = _spec(
    op=operators.rope,
    summary="rotary position embedding, half-split or interleaved",
    **public(api.rope, api.rope_request),
    inputs=lambda case, normal: Call(api.rope, _tensors(case, normal), {"interleaved": case.interleaved}),
    stresses=_stresses,
    suites={"elementwise": _SUITE},
)
ROPE_BACKWARD = _spec(
    **gradients(operators.rope_backward, lambda case, normal: (*_tensors(case, normal), case.interleaved)),
    suites={"elementwise-backward": _SUITE},
)
