"""The attention that ours is measured against: PyTorch's, by each of its backends."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from warpsmith.ops.attention import pytorch
from warpsmith.ops.attention.choose import has_window
from warpsmith.runtime import peers
from warpsmith.runtime.device import Device
from warpsmith.runtime.problem import Problem
from warpsmith.runtime.replay import Replay, stamps

Results = tuple[torch.Tensor, torch.Tensor | None]


class Torch(peers.Torch):
    """A model pads its batch and makes its mask once for all its layers. So that is done once here, and not timed."""

    summary = "scaled_dot_product_attention, on a padded batch with its mask where that is needed"

    def function(self, problem: Problem) -> Callable[..., Any]:
        if problem.op.name == "attention_backward" and not (problem.wants_mask or problem.sinks or problem.with_lse):
            replay = Replay(
                lambda **arguments: self.prepare("attention", arguments)(), ("q", "k", "v"), ("grad", "lse_grad")
            )
            return replay.with_forward_kept(self.transform)
        if problem.op.name.endswith("backward"):
            return super().function(problem)
        last: list[Any] = []

        def run(**arguments: Any) -> Results:
            key = stamps(arguments)
            if not last or last[0] != key:
                last[:] = key, arguments, self.prepare(problem.op.name, arguments)
            return last[2]()

        return run

    def prepare(self, op: str, arguments: dict[str, Any]) -> Callable[[], Results]:
        batch = pytorch.PADDERS[op](**arguments)
        if batch.mask is not None and batch.mask.dtype == torch.bool and batch.mask.all():
            batch = batch._replace(mask=None)
        if batch.mask is not None:  # or with grouped heads, PyTorch may fall back to its slowest backend
            k, v = (x.repeat_interleave(batch.q.shape[1] // x.shape[1], 1) for x in (batch.k, batch.v))
            batch = batch._replace(k=k, v=v)
        attend = functools.partial(pytorch.attend, batch._replace(restore=None), **arguments)
        if batch.restore is None:
            return attend
        packed = pytorch.attend(batch, **arguments)  # packing the result again is not timed either
        return lambda: attend() and packed


class _Fused(Torch):
    backend: SDPBackend
    oldest_arch = 80

    def refusal(self, problem: Problem, device: Device) -> str | None:
        q = problem.q
        if device.place.type != "cuda" or device.arch < self.oldest_arch:
            return f"it needs a GPU of sm_{self.oldest_arch} or later"
        if q.dtype == torch.float32 or q.shape[-1] > 256 or problem.caps or problem.sinks or problem.with_lse:
            return "it takes 16-bit tensors, a head size up to 256, no softcap and no sinks, and returns no log-sum-exp"
        return None

    def settings(self) -> contextlib.AbstractContextManager[Any]:
        return sdpa_kernel(self.backend)


class Cudnn(_Fused):
    name = "cudnn"
    summary = "cuDNN's fused attention, as PyTorch's backend of that name"
    backend = SDPBackend.CUDNN_ATTENTION


class Flash2(_Fused):
    name = "flash2"
    summary = "FlashAttention-2, as PyTorch's backend of that name"
    backend = SDPBackend.FLASH_ATTENTION

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return "it takes no mask" if _has_mask(problem) or has_window(problem) else super().refusal(problem, device)


class Efficient(_Fused):
    name = "efficient"
    summary = "the memory-efficient attention of xFormers, as PyTorch's backend of that name"
    backend = SDPBackend.EFFICIENT_ATTENTION
    oldest_arch = 75

    def refusal(self, problem: Problem, device: Device) -> str | None:
        is_grouped = problem.q.shape[1] != problem.k.shape[1]
        return "it takes no grouped heads" if is_grouped else super().refusal(problem, device)


class Flex(_Fused):
    name = "flex"
    summary = "FlexAttention under torch.compile, with its mask of blocks made beforehand"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.key_range or problem.seed or (problem.mask and problem.mask.dtype != torch.bool):
            return "here it takes only causality, a window and a boolean mask"
        return super().refusal(problem, device)

    def settings(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def prepare(self, op: str, arguments: dict[str, Any]) -> Callable[[], Results]:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        q, k, v, left, right = map(arguments.__getitem__, ("q", "k", "v", "left", "right"))
        far = q.shape[2] + k.shape[2]
        left, right = far if left is None else left, 0 if arguments["is_causal"] else far if right is None else right
        rule = _band(left, right) if arguments["mask"] is None else _lookup(pytorch.pad_dense(**arguments).mask, q, k)
        heads = None if arguments["mask"] is None or arguments["mask"].shape[1] == 1 else q.shape[1]
        blocks = create_block_mask(rule, q.shape[0], heads, q.shape[2], k.shape[2], q.device)
        compiled: Any = torch.compile(flex_attention, dynamic=False)
        options = {"block_mask": blocks, "scale": arguments["scale"], "enable_gqa": q.shape[1] != k.shape[1]}
        return lambda: (compiled(q, k, v, **options), None)


def _band(left: int, right: int) -> Callable[..., torch.Tensor]:
    return lambda b, h, i, j: (j >= i - left) & (j <= i + right)


def _lookup(mask: Any, q: torch.Tensor, k: torch.Tensor) -> Callable[..., torch.Tensor]:
    """FlexAttention is at its best with a rule. So if each query sees one run of keys, it reads only the run's ends."""
    mask = mask.expand(q.shape[0], -1, q.shape[2], k.shape[2])
    first = mask.int().argmax(-1)
    end = first + mask.sum(-1)
    keys = torch.arange(k.shape[2], device=mask.device)
    if mask.shape[1] == 1 and torch.equal(mask, (keys >= first[..., None]) & (keys < end[..., None])):
        first, end = first[:, 0].int(), end[:, 0].int()
        return lambda b, h, i, j: (j >= first[b, i]) & (j < end[b, i])
    mask = mask.expand(-1, q.shape[1], -1, -1)
    return lambda b, h, i, j: mask[b, h, i, j]


def _has_mask(problem: Problem) -> bool:
    return any(problem.operands("mask key_range"))
