"""What a call's results and gradients are held against.

The gradients are those that autograd delivers through the public function. Where a backward op has a spec, its
reference is called with arguments that are put together here, so a mistake in an op's own wiring shows too.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from warpsmith.lab.correctness.checker import outputs_of
from warpsmith.lab.fuzzing import composites
from warpsmith.ops._spec.base import operator_call
from warpsmith.ops._spec.bounds import rounded
from warpsmith.ops.conv.operators import is_channels_last
from warpsmith.ops.elementwise.activations import ACTIVATIONS
from warpsmith.ops.elementwise.api import transpose
from warpsmith.ops.gemm.reference import through_activation
from warpsmith.ops.grouped.api import grouped_gemm
from warpsmith.ops.loss import reference as loss_reference
from warpsmith.ops.moe.api import route
from warpsmith.runtime import registry
from warpsmith.runtime.spec import Call, Expected

Tensor = torch.Tensor

SEVERAL = "several"  # in place of a kernel's name, where other ops' kernels do the work


class Comparison(NamedTuple):
    op: str
    kernel: str
    outputs: Sequence[Tensor | None]  # None for a gradient that was not asked for
    expected: Iterable[Expected]


class Pass(NamedTuple):
    """A forward and a backward pass that have run. `call` and `operands` are on untouched copies of the inputs."""

    call: Call
    operands: dict[str, Any]
    outputs: tuple[Tensor, ...]
    grads: Sequence[Tensor]  # of the first outputs
    found: dict[str, Tensor]  # the gradients, by the operands' names

    @property
    def request(self) -> Any:
        return _spec(self.call).request(self.call)


def _spec(call: Call) -> Any:
    return registry.spec_of(call)


def _kernel(spec: Any, call: Call) -> str:
    choice = spec.route(call).choice
    return choice.kernel.name if choice else SEVERAL


def forward(call: Call, result: Any, trains: bool) -> Comparison:
    if call.function is route:
        return Comparison("route", SEVERAL, *composites.route_results(call, *outputs_of(result)))
    spec = _spec(call)
    outputs = outputs_of(spec.observe(call, result))
    activation = call.kwargs.get("activation")
    if not (trains and activation) or spec.name == "gemm":
        return Comparison(spec.name, _kernel(spec, call), outputs, spec.expected(call))
    # In training, these ops round the product and then run the activation as an op of its own.
    call = call.but(activation=None)
    expected = (
        rounded(piece.where, *through_activation(piece.value, piece.bound, activation), outputs[0].dtype)
        for piece in spec.expected(call)
    )
    return Comparison(spec.name, _kernel(spec, call), outputs, expected)


def _by_spec(op: str, run: Pass, names: str, /, **known: Any) -> Iterator[Comparison]:
    """The backward op `op` gives the gradients of these operands. It takes the forward op's arguments, and `known`."""
    found = tuple(run.found.get(name) for name in names.split())
    if all(x is None for x in found):
        return
    spec: Any = registry.find_spec(op)
    known = {**run.request.arguments, "grad": run.grads[0], **known}
    call = operator_call(spec.op, *(known.get(name) for name in spec.op.parameters))
    outputs = outputs_of(spec.observe(call, found if len(found) > 1 else found[0]))
    blanks = spec.request(call).blanks

    def delivered(piece: Expected) -> Expected:
        """Autograd rounds a gradient again if its operand has another dtype."""
        output = outputs[piece.output]
        if output is None or output.dtype == blanks[piece.output].dtype:
            return piece
        return rounded(piece.where, piece.value, piece.bound, output.dtype, piece.output)

    yield Comparison(op, _kernel(spec, call), outputs, map(delivered, spec.expected(call)))


def _by_forward_op(call: Call, found: Tensor | None) -> Iterator[Comparison]:
    if found is not None:
        yield forward(call, found, trains=False)


def _from_input_or_output(op: str, run: Pass) -> Iterator[Comparison]:
    dtype = run.operands["x"].dtype
    return _by_spec(f"{op}_backward", run, "x y" if op == "swiglu" else "x", y=run.outputs[0], dtype=dtype)


def _sum(run: Pass, name: str, alpha: float, grad: Tensor) -> Iterator[Comparison]:
    if name in run.found:
        shape, dtype = run.operands[name].shape, run.operands[name].dtype
        yield from _by_spec("add_backward", run, name, grad=grad, alpha=alpha, shape=shape, dtype=dtype)


def _add(op: str, run: Pass) -> Iterator[Comparison]:
    yield from _sum(run, "x", 1.0, run.grads[0])
    yield from _sum(run, "y", run.call.kwargs["alpha"], run.grads[0])


def _transpose(op: str, run: Pass) -> Iterator[Comparison]:
    return _by_forward_op(Call(transpose, (run.grads[0],), {}), run.found["x"])


def _norm(op: str, run: Pass) -> Iterator[Comparison]:
    return _by_spec(f"{op}_backward", run, "x weight bias" if op == "layer_norm" else "x weight", parameters=True)


def _add_rms_norm(op: str, run: Pass) -> Iterator[Comparison]:
    known = {"x": run.outputs[1], "carried": run.grads[1] if len(run.grads) > 1 else None, "parameters": True}
    yield from _by_spec("rms_norm_backward", run, "x weight", **known)
    yield from _by_spec("rms_norm_backward", run, "residual -", **known)


def _topk(op: str, run: Pass) -> Iterator[Comparison]:
    return _by_spec("topk_backward", run, "x", indices=run.outputs[1], shape=run.operands["x"].shape)


def _loss(op: str, run: Pass) -> Iterator[Comparison]:
    x, target = run.operands["x"], run.operands["target"]
    saved = loss_reference.saved(run.request)[0].float().view(run.request.blanks[1].shape)
    count = saved[..., 3].sum() if run.call.kwargs["reduction"] == "mean" else None
    names = "x" if op == "cross_entropy" else "x weight"
    yield from _by_spec(f"{op}_backward", run, names, saved=saved, count=count, wants_x=True, wants_weight=True)
    if "target" in run.found:
        expected = rounded((...,), *composites.probabilities_gradient(run.call, x, run.grads[0]), target.dtype)
        yield Comparison("cross_entropy_target_backward", SEVERAL, [run.found["target"]], [expected])


def _attention(op: str, run: Pass) -> Iterator[Comparison]:
    """The reference computes its own log-sum-exp. The one here only shows which kernel takes the call."""
    out = run.outputs[0]
    lse_grad = run.grads[1] if len(run.grads) > 1 else None
    known = {"out": out, "lse": out.new_empty(out.shape[:-1], dtype=torch.float32), "lse_grad": lse_grad}
    modes = {"with_lse": lse_grad is not None, "deterministic": False, "wants_mask": "mask" in run.found}
    if "mask" in run.found:
        run = run._replace(found=run.found | {"mask": run.found["mask"].reshape(run.request.tensors["mask"].shape)})
    return _by_spec(f"{op}_backward", run, "q k v mask sinks" if op == "attention" else "q k v sinks", **known, **modes)


def _conv2d(op: str, run: Pass) -> Iterator[Comparison]:
    grad = run.grads[0]
    activation = run.call.kwargs["activation"]
    if activation:  # the same two ops as in the pass, each of which is also checked alone
        product = run.call.but(activation=None).run().requires_grad_()
        with torch.enable_grad():
            (grad,) = torch.autograd.grad(ACTIVATIONS[activation].unfused(product), product, grad)
    x, weight = run.operands["x"], run.operands["weight"]
    yield from _by_spec("conv2d_backward", run, "x", grad=grad, size=x.shape[2:])
    layout = {"size": weight.shape[2:], "channels_last": is_channels_last(weight)}
    yield from _by_spec("conv2d_weight_backward", run, "weight", grad=grad, **layout)
    for comparison in _sum(run, "bias", 1.0, grad.movedim(1, -1)):
        yield comparison._replace(op="conv2d_bias_backward", kernel="torch")


def _grouped_gemm(op: str, run: Pass) -> Iterator[Comparison]:
    _, b, offsets = run.call.args
    yield from _by_forward_op(Call(grouped_gemm, (run.grads[0], b.mT, offsets), {}), run.found.get("a"))
    yield from _by_spec("grouped_gemm_backward", run, "b")


def _composite(op: str, run: Pass) -> Iterator[Comparison]:
    if op == "moe":
        bounded = composites.moe_gradients(run.call, run.grads[0])
    elif op == "route":
        bounded = composites.route_gradient(run.call, run.outputs[1], run.grads[0])
    else:
        bounded = composites.product_gradients(run.call, run.operands, run.outputs[0], run.grads[0])
    expected = (rounded((...,), *bounded[name], x.dtype, i) for i, (name, x) in enumerate(run.found.items()))
    yield Comparison(f"{op}_backward", SEVERAL, list(run.found.values()), expected)


BACKWARD: dict[str, Callable[[str, Pass], Iterator[Comparison]]] = {
    **dict.fromkeys(("gemm", "linear", "gemm_quantized", "gemm_int4", "gemm_sparse", "moe", "route"), _composite),
    **dict.fromkeys(("relu", "sigmoid", "gelu", "silu", "swiglu", "rope"), _from_input_or_output),
    **dict.fromkeys(("softmax", "log_softmax"), _from_input_or_output),
    **dict.fromkeys(("layer_norm", "rms_norm"), _norm),
    **dict.fromkeys(("cross_entropy", "linear_cross_entropy"), _loss),
    **dict.fromkeys(("attention", "attention_varlen"), _attention),
    "add": _add,
    "add_rms_norm": _add_rms_norm,
    "conv2d": _conv2d,
    "grouped_gemm": _grouped_gemm,
    "topk": _topk,
    "transpose": _transpose,
}
