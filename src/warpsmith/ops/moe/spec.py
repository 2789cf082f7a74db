"""The spec of the mixture-of-experts layer."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from warpsmith.ops._spec.base import MatrixCase, capped, gradients, matrix_spec, per_element, private, public
from warpsmith.ops._spec.bounds import STEEPEST, dot_error, rounded, sum_error, wide
from warpsmith.ops.moe import api, operators
from warpsmith.runtime.op import Request, as_results
from warpsmith.runtime.spec import Call, Normal, Reference, Spec, Stresses, Suite, bytes_once


@dataclass(frozen=True)
class MoeCase:
    tokens: int
    experts: int
    top: int
    hidden: int
    inner: int
    dtype: str = "bf16"
    skewed: bool = False  # half the tokens go to one expert

    def __str__(self) -> str:
        layer = f"top {self.top} of {self.experts}, {self.hidden}x{self.inner} {self.dtype}"
        return f"{self.tokens} tokens, {layer}{' skewed' * self.skewed}"


def _case(tokens: int, experts: int, top: int, hidden: int, inner: int, dtype: str) -> MoeCase:
    return MoeCase(tokens, experts, min(top, experts), hidden, inner, dtype)


def _inputs(case: MoeCase, normal: Normal) -> Call:
    logits = normal(case.tokens, case.experts).float()
    logits[: case.tokens // 2 * case.skewed, case.experts // 2] += 10
    chosen, experts = logits.topk(case.top)
    gate_up = normal(case.experts, 2 * case.inner, case.hidden) * case.hidden**-0.5
    down = normal(case.experts, case.hidden, case.inner) * case.inner**-0.5
    return Call(api.moe, (normal(case.tokens, case.hidden), chosen.softmax(-1), experts, gate_up, down), {})


def _stresses(call: Call) -> Stresses:
    x, weights, experts, gate_up, down = call.args
    yield "strides", "with all stored transposed", call.but(*(one.mT.contiguous().mT for one in call.args))
    yield None, "with experts that do not exist", call.but(x, weights, (2 * experts - 1).int(), gate_up, down)
    far = call.but(32 * x, weights, experts, gate_up, down / 32)
    yield None, "with gates near 100, where exp overflows", far


def _flops(request: Request) -> int:
    return 6 * request.tensors["experts"].numel() * request.first.shape[-1] * request.tensors["down"].shape[-1]


def _bytes(request: Request) -> int:
    """Only the experts that are chosen need be read, and there are at most as many as assignments."""
    experts, down = request.tensors["experts"], request.tensors["down"]
    chosen = experts.numel() if experts.is_meta else len(experts.unique())
    return bytes_once(request) - max(0, len(down) - chosen) * 3 * down[:1].numel() * down.itemsize


def _reference(request: Request) -> Reference:
    """Each rounding's error is carried to the result, where those of a sum's terms add up as a random walk."""
    x, weights, experts, gate_up, down = request.tensors.values()
    x, weights, experts = (torch.atleast_2d(one).flatten(0, -2) for one in (wide(x), wide(weights), experts))
    info, total, bound = torch.finfo(down.dtype), torch.zeros_like(x), torch.zeros_like(x)
    rounding, least = info.eps / 2, info.tiny * info.eps
    for expert in range(len(down)):
        tokens, choices = (experts == expert).nonzero().T
        (gate, up), errors = (one.tensor_split(2, -1) for one in _product(x[tokens], wide(gate_up, (expert,))))
        hidden, matrix = functional.silu(gate) * up, wide(down, (expert,))
        error = STEEPEST * errors[0] * up.abs() + errors[1] * gate.abs() + 8 * rounding * hidden.abs() + least
        output, output_error = _product(hidden, matrix)
        output_error += (error.square() @ matrix.square().T).sqrt() + 3 * rounding * output.abs() + least
        total.index_add_(0, tokens, weights[tokens, choices, None] * output)
        bound.index_add_(0, tokens, weights[tokens, choices, None].abs() * output_error)
    yield rounded((...,), total.view(request.shape), bound.view(request.shape), down.dtype)


def _product(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """x @ weight.T, and the most that summing it in float32 may be off."""
    value = x @ weight.T
    return value, dot_error(x.shape[-1]) * ((x.square() @ weight.square().T).sqrt() + value.abs())


MOE = Spec(
    op=operators.moe,
    summary="a mixture of SwiGLU experts: sort, two grouped GEMMs, and a weighted sum",
    **public(api.moe, api.moe_request),
    sizes="TOKENSxEXPERTSxTOPxHIDDENxINNER",
    alone=0,
    new_case=_case,
    default_shapes=[(8192, 128, 8, 2048, 768)],
    default_dtypes=["bf16"],
    small_shapes=[(64, 4, 2, 64, 64), (150, 5, 3, 72, 136), (3, 20, 4, 136, 24), (1, 1, 1, 1, 1), (19, 3, 2, 35, 13)],
    large_shapes=[(5001, 16, 4, 2056, 520)],
    options=[{"skewed": True}],
    shrink=capped(tokens=40, experts=5, top=2, hidden=72, inner=40),
    inputs=_inputs,
    stresses=_stresses,
    reference=_reference,
    flops=_flops,
    bytes=_bytes,
    suites={
        "moe": Suite([MoeCase(tokens, 128, 8, 2048, 768) for tokens in (64, 8192)], "torch"),
        "moe-others": Suite(
            [
                MoeCase(8192, 128, 8, 2048, 768, skewed=True),
                *(MoeCase(8192, 8, 2, 4096, 3584, skewed=x) for x in (False, True)),
            ],
            "torch",
        ),
    },
)


_TOP = 2  # a case's rows are its tokens


def _to_combine(case: MatrixCase, normal: Normal) -> tuple[torch.Tensor, ...]:
    places = normal(_TOP * case.rows).float().argsort().view(-1, _TOP)
    return normal(_TOP * case.rows, case.cols), places, normal(case.rows, _TOP)


def _combine_stresses(call: Call) -> Stresses:
    yield "strides", "with its rows stored transposed", call.but(outputs=call.kwargs["outputs"].T.contiguous().T)
    yield "weights", "with no weights", call.but(weights=None)


def _combine_reference(request: Request) -> Reference:
    """Run on the magnitudes, the op gives the sizes of its own terms."""
    given = {name: x if x is None or name == "places" else wide(x) for name, x in request.tensors.items()}
    magnitudes = {name: x if x is None else x.abs() for name, x in given.items()}
    values, sizes = (as_results(request._replace(tensors=one).run_pytorch()) for one in (given, magnitudes))
    terms = (request.tensors["places"].shape[1], request.first.shape[1])
    for i, (value, size, blank, count) in enumerate(zip(values, sizes, request.blanks, terms, strict=False)):
        if blank is not None and value is not None and size is not None:
            yield rounded((...,), value, sum_error(count) * size, blank.dtype, i)


MOE_COMBINE = matrix_spec(
    **private(operators.moe_combine, _to_combine),
    summary="each token's weighted sum of its experts' rows",
    stresses=_combine_stresses,
    reference=_combine_reference,
    flops=per_element(2),
)
MOE_COMBINE_BACKWARD = matrix_spec(
    **gradients(
        operators.moe_combine_backward,
        lambda case, normal: (normal(case.rows, case.cols), *_to_combine(case, normal)),
        _combine_stresses,
    ),
    reference=_combine_reference,
    flops=per_element(3),
)
