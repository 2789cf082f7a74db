"""What the specs of the products by Packed operands share."""

from collections.abc import Callable
from typing import Any

import torch

from warpsmith.ops._spec.base import capped, transposed_input, without_kernel
from warpsmith.ops.compressed.call import arguments
from warpsmith.ops.gemm import api, reference
from warpsmith.runtime.op import Request
from warpsmith.runtime.spec import Call, Reference, Spec, Stresses


def _request(call: Call) -> Request:
    options = without_kernel(call.named())
    is_linear = call.function is api.linear
    a, b = map(options.pop, ("x", "weight") if is_linear else ("a", "b"))
    make_request, arrays, modes = arguments(a, b, is_linear=is_linear, **options)
    return make_request(*arrays, *modes)


def _stresses(call: Call) -> Stresses:
    x, weight = call.args
    bias = torch.linspace(-1, 1, weight.shape[0], device=x.device).to(_request(call).modes["dtype"])
    yield "bias", "with a bias and an activation", call.but(bias=bias, activation="silu")
    if isinstance(x, torch.Tensor):
        yield from transposed_input(call)


def packed_spec(
    operands: Callable[[Request], tuple[torch.Tensor, torch.Tensor]],
    rounding: Callable[[Request], reference.Rounding],
    **fields: Any,
) -> Spec[Any]:
    """Its calls are of `gemm` or `linear`, and its cases begin with M, N and K. `fields` override these."""

    def expected(request: Request) -> Reference:
        a, weight = operands(request)
        dense: dict[str, Any] = request.arguments | {"a": a, "b": weight.T}
        return reference.expected(rounding(request), **dense)

    shared: dict[str, Any] = {
        "functions": (),
        "request": _request,
        "sizes": "MxNxK",
        "default_shapes": [(4096, 4096, 4096)],
        "small_shapes": [(128, 128, 128), (131, 264, 400), (35, 79, 19), (1, 1, 1), (1, 136, 1040), (137, 1, 33)],
        "large_shapes": [(1000, 1001, 1003), (2304, 1280, 2048), (16, 4096, 4096)],
        "shrink": capped(16, m=272, n=272, k=272),  # over two steps
        "stresses": _stresses,
        "reference": expected,
        "flops": lambda request: 2 * request.blanks[0].numel() * request.first.shape[-1],
    }
    return Spec(operands=operands, **shared | fields)
