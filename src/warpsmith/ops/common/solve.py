"""Takes a request to the kernel that was asked for, or else to PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch

from warpsmith.ops.common.request import Problem, Request
from warpsmith.runtime import files, interop, registry
from warpsmith.runtime.device import Device, device_at
from warpsmith.runtime.dispatch import announce_fallback, is_direct, mode, operand_fault
from warpsmith.runtime.plan_cache import PlanCache
from warpsmith.runtime.program import Runner
from warpsmith.runtime.spec import Route

_NO_LIBRARY_KERNEL = "this op has only lesson kernels so far, and they run only when kernel= names one"

_plans: PlanCache[Runner] = PlanCache()


def solve(request: Request, kernel: str | None, given: Sequence[Any]) -> Any:
    """The result, as an array of the same kind as those that the user has `given`."""
    if kernel is not None:
        result = _run(request, kernel)
    else:
        if not _runs_on_cpu_op(request):
            announce_fallback(request.op, _NO_LIBRARY_KERNEL, forbidden=mode.strict)
        result = request.run_pytorch()
    return result if isinstance(given[0], torch.Tensor) else interop.answer_like(result, list(given), None)


def route(request: Request, kernel: str | None, device: Device | None = None) -> Route:
    if kernel is None:
        on_cpu = device is None and _runs_on_cpu_op(request)
        return Route("CPU tensors run PyTorch's CPU op, except with kernel=" if on_cpu else _NO_LIBRARY_KERNEL)
    if device is None:
        device = _device(request, kernel)
    choice = registry.select(request.op, kernel, problem := Problem.of(request), device)
    return Route(choice.reason, choice, problem, device)


def _runs_on_cpu_op(request: Request) -> bool:
    return request.first.is_cpu and not mode.emulating


def _device(request: Request, kernel: str) -> Device:
    """Where the kernel would run. Raises if no kernel can take these tensors."""
    if not isinstance(kernel, str):
        raise TypeError(f"kernel must be a name such as 'lesson/naive', got {kernel!r}")
    tensors = list(request.tensors.values())
    reason = operand_fault(tensors)
    if reason is None and not is_direct(tensors):
        reason = "its kernels run eagerly on plain tensors, and have no backward pass"
    if reason:
        announce_fallback(request.op, reason, forbidden=True)
    return device_at(request.first.get_device())


def _run(request: Request, kernel: str) -> torch.Tensor:
    device = _device(request, kernel)
    problem = Problem.of(request)
    key = (request.op, kernel, problem, device, files.stamp(kernel))
    if (runner := _plans.get(key)) is None:
        runner = _plans.keep(key, registry.select(request.op, kernel, problem, device).plan(problem, device).load())
    out = torch.empty(request.shape, dtype=request.result_dtype, device=request.first.device)
    own = runner((*request.tensors.values(), *request.scalars.values(), out))
    return out if own is None else own
