"""The two patches of a whole language model, for its loss and for `generate`, which share its class."""

from typing import Any

from warpsmith.nn.hf.generation import Generating, Generation
from warpsmith.nn.hf.loss import CausalLoss
from warpsmith.nn.patches import Patch, blend, change_obstacle, own_class, set_class


class _ModelPatch(Patch):
    attributes: dict[str, Any]

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.original = own_class(model)

    def apply(self) -> None:
        has_loss = isinstance(self, LossPatch) or isinstance(self.model, CausalLoss)
        set_class(self.model, blend(CausalLoss if has_loss else Generating, self.original))
        vars(self.model).update(self.attributes)

    def undo(self) -> None:
        for name in self.attributes:
            del vars(self.model)[name]
        if "_tally" not in vars(self.model):  # which is the loss's
            set_class(self.model, blend(Generating, self.original) if self.model._generation else self.original)

    def obstacle(self) -> str | None:
        kind = type(self.model)
        return change_obstacle(self.model, kind if "_blended" in vars(kind) else Generating)


class LossPatch(_ModelPatch):
    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model)
        self.attributes = options | {"_tally": self.tally}


class GeneratePatch(_ModelPatch):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.generation = Generation()
        self.tally = self.generation.tally
        self.attributes = {"_generation": self.generation}

    def undo(self) -> None:
        super().undo()
        self.generation.forget()
