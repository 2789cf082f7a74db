"""What a rule is told about the model, and what it answers for one module."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import torch

from warpsmith.nn.patches import Patch
from warpsmith.runtime import calibration
from warpsmith.runtime.device import Device

Kind = Literal[
    "linear", "conv", "norm", "activation", "attention", "rope", "mlp", "experts", "loss", "lora", "generate"
]
KINDS: tuple[Kind, ...] = get_args(Kind)

ALREADY = "it runs our kernels already"
FASTER = "faster than PyTorch's kernel"
FUSED = "one kernel for several of PyTorch's"
TIE = "PyTorch's kernel is as fast"

SIXTEEN_BITS = (torch.float16, torch.bfloat16)

# The ops behind each kind, and the share of PyTorch's speed that they must reach. A fusion may repay a small loss.
_PRODUCTS: dict[Kind, tuple[tuple[str, ...], float]] = {
    "linear": (("gemm",), 0.9),
    "lora": (("gemm",), 0.95),
    "conv": (("conv2d", "conv2d_backward", "conv2d_weight_backward"), 1.0),
    "attention": (("attention", "attention_backward"), 1.0),
    "experts": (("moe",), 1.0),
}


@dataclass(frozen=True)
class Setting:
    model: torch.nn.Module
    gpu: Device | None
    force: bool
    weights: torch.dtype | str | None
    precision: str | None
    offload: bool = False
    is_timed: bool = False  # the clock will decide, on example inputs

    def unproven(self, kind: Kind) -> str | None:
        """Why we do not know that the products behind this kind are as fast as the vendor's on this GPU."""
        ops, least = _PRODUCTS[kind]
        return self.without_tensor_cores() or calibration.unproven(self.gpu, *ops, least=least)

    def without_tensor_cores(self) -> str | None:
        """Why this model's 16-bit products would run on the CUDA cores, where ours are slower than the vendor's."""
        if self.gpu and self.gpu.arch < 80 and self._has_bfloat16:
            return f"the tensor cores of {self.gpu.name} take no bfloat16"
        return None

    @functools.cached_property
    def _has_bfloat16(self) -> bool:
        return any(x.dtype == torch.bfloat16 for x in self.model.parameters())

    @functools.cached_property
    def parents(self) -> dict[Any, Any]:
        return {child: one for one in self.model.modules() for child in one.children()}

    @functools.cached_property
    def tied(self) -> set[int]:
        """The ids of the parameters that several modules hold."""
        holders = Counter(id(x) for one in self.model.modules() for x in one.parameters(recurse=False))
        return {key for key, count in holders.items() if count > 1}

    @functools.cached_property
    def kept_dense(self) -> set[torch.nn.Module]:
        """A model's output layer suffers most from 8 bits, and adapters are there to be trained."""
        parts: dict[str, Any] = dict(self.model.named_modules())
        heads = [one.get_output_embeddings() for one in parts.values() if hasattr(type(one), "get_output_embeddings")]
        for one in parts.values():  # in Transformers, what a task adds to the backbone
            if (backbone := getattr(type(one), "base_model_prefix", None)) in one._modules:
                heads += [child for name, child in one.named_children() if name != backbone]
        adapters = {one for name, one in parts.items() if "lora_" in name or "modules_to_save" in name}
        return adapters | {one for head in heads if head is not None for one in head.modules()}


class Finding(NamedTuple):
    kind: Kind | None
    reason: str
    patch: Patch | None = None  # None if it cannot be replaced
    pays: bool = False  # whether it is replaced by default
    is_asked_for: bool = False  # by an option, or no part of a timed step: no measurement overrules it


def if_measured(setting: Setting, finding: Finding) -> Finding:
    """Whether a product beats the vendor's depends on the GPU. A saved pass over memory pays on any."""
    reason = finding.kind and finding.pays and setting.unproven(finding.kind)
    return finding._replace(reason=reason, pays=False) if reason else finding


def computes_in_16_bits(x: torch.Tensor) -> bool:
    return x.dtype in SIXTEEN_BITS or torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
