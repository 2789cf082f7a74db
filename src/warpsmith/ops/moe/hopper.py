"""The layer on the Hopper grouped GEMM."""

from warpsmith.ops.grouped import hopper
from warpsmith.ops.grouped.problem import Grouped
from warpsmith.ops.moe.layout import LayerKernel, gathered, products
from warpsmith.runtime.device import Device
from warpsmith.runtime.plan import Plan
from warpsmith.runtime.problem import Problem


class Hopper(LayerKernel):
    name = "hopper"
    summary = "the Hopper grouped GEMM, after a copy of the rows, since TMA cannot gather"

    def suits(self, dtype: str) -> bool:
        return dtype in ("bf16", "fp16")

    def refusal(self, problem: Problem, device: Device) -> str | None:
        first, second = products(Plan(device, problem.slots), problem)
        return hopper.refusal(first, device) or hopper.refusal(second, device)

    def add_product(self, plan: Plan, job: Grouped) -> None:
        if job.sources:
            job = gathered(plan, job)
        hopper.add_product(plan, job, hopper.choose_config(job, plan.device, {}))
