"""The function that Dynamo calls with each graph. It rewrites the graph, and hands it to Inductor."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch.fx import GraphModule

from warpsmith.compiler import reporting
from warpsmith.compiler.rewriting import KINDS, Settings, rewrite
from warpsmith.compiler.shadow import home_of
from warpsmith.runtime.dispatch import mode as dispatch_mode

_PREFIX = "warpsmith."


class Backend:
    """`torch.compile(model, backend=backend)` is `torch.compile(model, backend="warpsmith")`."""

    __name__ = "warpsmith"

    def __init__(self) -> None:
        self._inductors: list[Any] = []  # one for each set of Inductor's options that has been used

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        ours = {name: value for name, value in (options or {}).items() if name.startswith(_PREFIX)}
        theirs = {name: value for name, value in (options or {}).items() if name not in ours}
        rewritten = rewrite(module, _settings(ours))
        compiled = self.compile_rest(module, inputs, mode, theirs)
        reporting.keep(rewritten.decisions)  # only now, since Dynamo may start again from inside Inductor
        tail = rewritten.tail
        return compiled if tail is None else lambda *arguments: tail(*compiled(*arguments))

    def compile_rest(self, module: GraphModule, inputs: Sequence[Any], mode: str | None, options: Any) -> Any:
        """By the object that the default backend is, so that a mode or an option means just what it means there."""
        inductor = torch._TorchCompileInductorWrapper(mode, options, None)
        if inductor not in self._inductors:
            self._inductors.append(inductor)
        with config.patch(unsafe_marked_cacheable_functions=config.unsafe_marked_cacheable_functions | _keys(module)):
            return inductor(module, inputs)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        for inductor in self._inductors:
            inductor.reset()
        self._inductors.clear()
        reporting.forget()


backend = Backend()


def _settings(options: Mapping[str, Any]) -> Settings:
    known = [_PREFIX + name for name in Settings._fields]
    for name in options:
        if name not in known:
            raise ValueError(f"there is no option {name!r}; ours are {' and '.join(known)}")
    force = options.get("warpsmith.force", False)
    skip = options.get("warpsmith.skip", ())
    skip = (skip,) if isinstance(skip, str) else skip
    if not isinstance(force, bool):
        raise TypeError(f"warpsmith.force must be True or False, got {force!r}")
    if not isinstance(skip, list | tuple | set | frozenset) or not all(kind in KINDS for kind in skip):
        raise ValueError(f"warpsmith.skip takes some of {', '.join(KINDS)}, got {options['warpsmith.skip']!r}")
    return Settings(force, tuple(skip))


def _keys(module: GraphModule) -> dict[str, str]:
    """For each function of ours in the graph, what its trace depends on.

    Inductor's caches hold the derivatives of our ops and the strides of their results, and would otherwise know them
    by name alone. A graph with nothing of ours has the same key as under the default backend.
    """
    graphs = [one.graph for one in module.modules() if isinstance(one, GraphModule)]
    targets = {node.target for graph in graphs for node in graph.nodes if node.op == "call_function"}
    names = {f"{home_of(target)}.{target.__name__}" for target in targets if home_of(target)}
    ours = sorted(name for name in names if name.startswith((_PREFIX, f"torch._ops.{_PREFIX}")))
    return {name: f"{_digest_of_source()} emulated={dispatch_mode.emulating}" for name in ours}


@functools.cache
def _digest_of_source() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
