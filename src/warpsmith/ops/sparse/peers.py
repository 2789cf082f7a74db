"""What the sparse product is measured against. Each prepares its weight once, outside the timing."""

from collections.abc import Callable
from typing import Any

import torch

from warpsmith.ops.compressed.peers import PreparedPeer
from warpsmith.ops.sparse.packing import unpack
from warpsmith.runtime.device import Device
from warpsmith.runtime.problem import Problem


class Cusparselt(PreparedPeer):
    name = "cusparselt"
    summary = "cuSPARSELt through torch._cslt_sparse_mm, in a CUDA graph that hides its host time"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if device.emulated or not torch.backends.cusparselt.is_available():
            return "it needs a GPU, and a PyTorch that has cuSPARSELt"
        if any(size % 16 for size in (*problem.shape, problem.k)):
            return "it needs sizes that are multiples of 16"
        return super().refusal(problem, device)

    def prepare(self, given: dict[str, Any]) -> Callable[[], Any]:
        """It writes the transpose of the result, as PyTorch's sparse linear layer has it do."""
        x, packed = given["a"], torch._cslt_compress(_dense(given))
        torch._cslt_sparse_mm(packed, x.T)  # its first call cannot be captured
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = torch._cslt_sparse_mm(packed, x.T).T

        def replay(_kept: torch.Tensor = packed) -> torch.Tensor:
            graph.replay()
            return out

        return replay


class Cublas(PreparedPeer):
    name = "cublas"
    summary = "cuBLAS on the weight with its zeros"

    def prepare(self, given: dict[str, Any]) -> Callable[[], Any]:
        x, weight = given["a"], _dense(given)
        return lambda: x @ weight.T


def _dense(given: dict[str, Any]) -> torch.Tensor:
    return unpack(given["b"], given["metadata"], given["n"], given["k"]).contiguous()
