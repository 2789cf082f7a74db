"""What a rule is told about the model, and what it answers for one module."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import torch

from warpsmith.nn.patches import Patch

Kind = Literal["linear", "conv", "norm", "activation", "attention", "rope", "mlp", "experts", "loss", "lora"]
KINDS: tuple[Kind, ...] = get_args(Kind)

ALREADY = "it runs our kernels already"
FASTER = "faster than PyTorch's kernel"
FUSED = "one kernel for several of PyTorch's"
TIE = "PyTorch's kernel is as fast"

MEASURED_GPU = "H100"
SIXTEEN_BITS = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Setting:
    model: torch.nn.Module
    gpu: str | None  # its name; None if there is none
    force: bool
    weights: torch.dtype | str | None
    precision: str | None
    offload: bool = False

    @property
    def is_measured(self) -> bool:
        return self.gpu is not None and MEASURED_GPU in self.gpu.replace("-", " ").split()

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
    is_asked_for: bool = False  # by an option, which no measurement overrules


def if_measured(setting: Setting, finding: Finding) -> Finding:
    """Whether a product beats the vendor's depends on the GPU. A saved pass over memory pays on any."""
    if setting.is_measured:
        return finding
    place = "there is no GPU" if setting.gpu is None else f"this is {setting.gpu}"
    return finding._replace(reason=f"we measured it only on an {MEASURED_GPU}, and {place}", pays=False)


def computes_in_16_bits(x: torch.Tensor) -> bool:
    return x.dtype in SIXTEEN_BITS or torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
