"""The layer in PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from warpsmith.ops.grouped.peers import has_grouped_mm
from warpsmith.ops.moe.operators import layer
from warpsmith.runtime import peers
from warpsmith.runtime.problem import Problem


class Torch(peers.Torch):
    summary = "a sort, a gather and torch._grouped_mm, with no wait for the GPU; unless aligned bfloat16, a loop"

    def function(self, problem: Problem) -> Callable[..., Any]:
        fused = functools.partial(layer, multiply=lambda a, b, offsets: torch._grouped_mm(a, b, offs=offsets))
        looped = problem.op.in_pytorch
        return lambda x, down, **rest: (fused if has_grouped_mm(x, *down.shape[1:]) else looped)(x=x, down=down, **rest)
