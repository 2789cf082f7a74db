"""Picks the kernel for attention. Pure: it runs, times and compiles nothing."""

from typing import Any

from warpsmith.runtime import registry
from warpsmith.runtime.device import Device
from warpsmith.runtime.op import Preference
from warpsmith.runtime.problem import Problem

_FEW_QUERIES = 16
_TILE = 128  # queries or keys, in the Hopper kernels
_NARROW = 64  # channels: with no more, the softmax takes as long as the matmuls, and wgmma gains least


def choose(problem: Problem, device: Device) -> Preference | None:
    """A kernel to run instead of the portable one, and why."""
    if problem.op.name == "attention" and problem.first.shape[2] <= _FEW_QUERIES:
        return "split", "the queries are few, so the keys are cut among blocks"
    if device.has_only_mma_sync and not device.interpreted:
        return _choose_mma(problem, device)
    if device.arch != 90:
        return None
    if is_short(problem):
        return "portable", "the sequences are short and the heads narrow, so small tiles waste less"
    if problem.op.name.endswith("backward"):
        return _choose_backward(problem, device)
    if reason := registry.find_kernel(problem.op.name, "hopper").refusal(problem, device):
        return "portable", f"hopper does not take this call: {reason}"
    return "hopper", "it is the fastest on sm_90"


def _choose_mma(problem: Problem, device: Device) -> Preference:
    kernel: Any = registry.find_kernel(problem.op.name, "mma")
    if reason := kernel.refusal(problem, device):
        return "portable", f"mma does not take this call: {reason}"
    is_backward = problem.op.name.endswith("backward")
    if reason := is_backward and kernel.drawback(problem, device):
        return "portable", reason
    if device.arch < 80 and _other_pass_is_tritons(problem, device, is_backward):
        return "portable", "the other pass runs on CUDA cores, and both must round the scores alike"
    return "mma", f"{device.name} has mma.sync"


def _other_pass_is_tritons(problem: Problem, device: Device, is_backward: bool) -> bool:
    if is_backward:
        return problem.op.name == "attention_backward" and problem.q.shape[2] <= _FEW_QUERIES
    backward: Any = registry.find_kernel(f"{problem.op.name}_backward", "mma")
    return problem.trains and bool(backward.refusal(problem, device) or backward.drawback(problem, device))


def _choose_backward(problem: Problem, device: Device) -> Preference:
    fused: Any = registry.find_kernel(problem.op.name, "hopper")
    reason = fused.refusal(problem, device)
    if not reason and problem.deterministic and problem.q.shape[-1] > _NARROW:
        reason = "at this width, taking turns to add to dQ costs more than two more matmuls"
    if not reason and not fused.is_mostly_padding(problem):
        return "hopper", "it is the fastest on sm_90"
    if refusal := registry.find_kernel(problem.op.name, "hopper_separate").refusal(problem, device):
        return "portable", f"the Hopper kernels do not take this call: {refusal}"
    if reason:
        return "hopper_separate", f"hopper does not take this call: {reason}"
    queries = problem.max_q if problem.op.name == "attention_varlen_backward" else problem.q.shape[2]
    if queries <= _TILE // 2:
        return "portable", "the sequences are so short that the Hopper kernels' tiles would be mostly padding"
    return "hopper_separate", "hopper's padded float32 dQ would outweigh the gradients"


def has_window(problem: Problem) -> bool:
    return problem.left is not None or problem.right is not None


def is_short(problem: Problem) -> bool:
    """Whether the heads are narrow, and a fifth or more of the Hopper kernels' tiles of tokens would be padding."""
    if len(problem.q.shape) != 4 or max(problem.q.shape[3], problem.v.shape[3]) > _NARROW:
        return False
    return any(5 * tokens <= 4 * (tokens + -tokens % _TILE) for tokens in (problem.q.shape[2], problem.k.shape[2]))
