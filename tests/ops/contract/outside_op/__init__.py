"""An op that is no part of the package, with its Triton kernel. Importing this adds it to the registry."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warpsmith.runtime.call import solve
from warpsmith.runtime.kernel import Kernel, NoConfig
from warpsmith.runtime.library import op
from warpsmith.runtime.op import like
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.preparation import contiguous
from warpsmith.runtime.program import Launch
from warpsmith.runtime.triton.program import TritonProgram

BLOCK = tl.constexpr(256)


@triton.jit
def multiply(x, y, out, alpha, count):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    product = tl.load(x + offsets, inside).to(tl.float32) * tl.load(y + offsets, inside).to(tl.float32)
    tl.store(out + offsets, (alpha * product).to(out.dtype.element_ty), inside)


class Portable(Kernel):
    name = "portable"
    summary = "Triton, for contiguous tensors"
    config_type = NoConfig

    def refusal(self, problem, device):
        return None

    def plan(self, problem, config, device):
        x, y = problem.operands("x y")
        count = torch.Size(x.shape).numel()
        arguments = (x.pointer, y.pointer, problem.out.pointer, problem.scalar("alpha"), count)
        plan = Plan(device, problem.slots)
        plan.launches.append(Launch(TritonProgram(multiply, 4, 1), (triton.cdiv(count, BLOCK.value), 1, 1), arguments))
        return plan


@op(kernels={"portable": Portable}, allocate=like("x", dense=True), saves=("x", "y"))
def outside_product(x: Tensor, y: Tensor, alpha: float) -> Tensor:
    return (alpha * x * y).to(x.dtype)


@outside_product.backward
def _(saved, grad):
    grad = grad.contiguous()
    return outside_product(grad, saved.y, saved.alpha), outside_product(grad, saved.x, saved.alpha)


def product_request(x, y, alpha):
    why = "to make it contiguous"
    return outside_product.request(contiguous(x, why), contiguous(y, why), alpha)


def product(x, y, alpha=1.0, *, kernel=None):
    return solve(product_request, kernel, (x, y), scalars=(alpha,))
