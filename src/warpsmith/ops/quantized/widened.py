"""An 8-bit weight on Turing, where Triton has no tensor cores: it is written out in 16 bits for the dense GEMM.

Widening is exact, and the scales multiply the float32 sums, so the result is as accurate as the other kernels' is.
"""

import torch
import triton
import triton.language as tl

from warpsmith.ops._layout.mapping import add_map
from warpsmith.ops._layout.walk import scratch
from warpsmith.ops.compressed.plan import EXTRA, as_gemm, as_matrix, in_slots_of
from warpsmith.ops.gemm.mma.layout import Mma, MmaConfig, add_mma
from warpsmith.ops.gemm.problem import B, GemmProblem
from warpsmith.ops.quantized.formats import NAMES
from warpsmith.primitives.eight_bit import widen
from warpsmith.runtime.arguments import Const
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Kernel, Settings
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Operand, Problem

_DENSE = Mma()


@triton.jit
def widen_bytes(bytes_: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    return (widen(bytes_, FORMAT, tl.float32),)


class Widened(Kernel[Problem, MmaConfig]):
    name = "widened"
    summary = "for many rows on sm_75: writes an 8-bit weight to a workspace in 16 bits, and runs the GEMM on mma.sync"
    config_type = MmaConfig

    def refusal(self, problem: Problem, device: Device) -> str | None:
        n, k = problem.b.shape
        if problem.a.dtype.itemsize == 1 or k == 0 or as_matrix(problem.b_scale).shape not in ((1, 1), (n, 1)):
            return "it takes a 16-bit input, and a weight that has one scale, or one for each row"
        return _DENSE.refusal(_as_dense(problem), device)

    def configure(self, problem: Problem, device: Device, settings: Settings) -> MmaConfig:
        return _DENSE.configure(_as_dense(problem), device, settings)

    def plan(self, problem: Problem, config: MmaConfig, device: Device) -> Plan:
        plan, weight = Plan(device, EXTRA + 1), problem.b
        wide = scratch(plan, problem.a.dtype, weight.shape)
        plan.copies.append("the weight, to widen it to 16 bits")
        add_map(plan, widen_bytes, [weight._replace(slot=B, dtype=torch.int8)], [wide], [Const(NAMES[weight.dtype])])
        add_mma(plan, _as_dense(problem), config, wide.slot, as_matrix(problem.b_scale)._replace(slot=EXTRA))
        return in_slots_of(problem, plan, "b_scale")


def _as_dense(problem: Problem) -> GemmProblem:
    wide = Operand.of(B, problem.a.dtype, problem.b.shape)
    return as_gemm(problem._replace(tensors=tuple((name, wide if name == "b" else x) for name, x in problem.tensors)))
