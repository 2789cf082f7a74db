"""The ways to run a model that a suite compares. They share one set of weights."""

import copy
import importlib.util
import itertools
import sys
from typing import Any

from torch import Tensor

from warpsmith.lab.timing.models.building import model_type
from warpsmith.lab.timing.models.cases import ModelCase
from warpsmith.lab.timing.models.steps import Batch, Step, make_step
from warpsmith.nn.accelerating import accelerate

COMPILED = ("compiled", "backend")


def can_run(name: str, case: ModelCase) -> bool:
    """Whether this contender is installed, and has the model."""
    if name != "liger":
        return True
    if importlib.util.find_spec("liger_kernel") is None:
        return False
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    return model_type(case) in MODEL_TYPE_TO_APPLY_LIGER_FN


def step_of(name: str, case: ModelCase, stock: Any, batch: Batch, force: bool = False) -> Step:
    """`force` puts our kernels in even where they would not gain, as on a CPU."""
    model = _twin(stock)
    if name == "accelerate":
        accelerate(model, force=force)
    elif name == "backend":
        from warpsmith.compiler import backend

        model.compile(backend=backend, options={"warpsmith.force": True} if force else None)
    elif name == "compiled" and case.generates:  # with which Transformers compiles each step, and captures it
        model.generation_config.cache_implementation = "static"
    elif name == "compiled":
        model.compile()
    elif name == "liger":
        return _with_liger(case, model, batch)
    elif name == "recomputing" and getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable()
    return make_step(case, model, batch)


def _twin(model: Any) -> Any:
    """New modules around the same tensors."""
    return copy.deepcopy(model, {id(x): x for x in itertools.chain(model.parameters(), model.buffers())})


def _with_liger(case: ModelCase, model: Any, batch: Batch) -> Step:
    """Liger also replaces names in the model's Python module. The other contenders must not see those."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    names = vars(sys.modules[type(model).__module__])
    before = dict(names)
    _apply_liger_kernel_to_instance(model)
    replaced = {name: value for name, value in names.items() if value is not before.get(name)}
    originals = {name: before.get(name) for name in replaced}
    names.update(originals)
    step = make_step(case, model, batch)

    def patched_step() -> list[Tensor]:
        names.update(replaced)
        try:
            return step()
        finally:
            names.update(originals)

    return patched_step
