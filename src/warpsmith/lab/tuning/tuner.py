"""`tune`: a search for the fastest config on each problem. A journal of its trials lets it be resumed."""

import contextlib
import dataclasses
import datetime
import hashlib
import json
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warpsmith._version import __version__
from warpsmith.lab import logs, selection
from warpsmith.lab.cases import cases_of
from warpsmith.lab.compilers import Compilers
from warpsmith.lab.results.records import Record
from warpsmith.lab.timing.jobs import check_memory, default_dtypes, suited_library
from warpsmith.lab.tuning import racing
from warpsmith.lab.worker import Worker, WorkerLostError
from warpsmith.runtime import cache, files, registry, tuning
from warpsmith.runtime.device import NOWHERE, Device, default_device
from warpsmith.runtime.kernel import Kernel, parse_settings, selector
from warpsmith.runtime.spec import Spec
from warpsmith.runtime.user.python_kernel import PythonKernel

TIME_LIMIT = 30.0  # seconds for one config

_REFINED = 2  # the best few configs get their variations tried,
_FINALISTS = 4  # and the best few of all race the heuristic's in turns


@dataclass(frozen=True)
class Tuned:
    """The outcome on one problem.

    Attributes:
        winner: The fastest config that passed, or None. The heuristic's wins any tie within the noise.
        heuristic: What the call ran before tuning, timed in the same race.
        trials: Every config that was tried.
        resumed: How many of those were taken over from a search that was stopped.
        ordinary: Whether calls without `kernel=` now use the winner.
        note: Why the search could not be made or ended.
    """

    winner: Record | None
    heuristic: Record | None
    trials: list[Record]
    resumed: int = 0
    ordinary: bool = False
    note: str | None = None

    @property
    def records(self) -> list[Record]:
        return [*filter(None, [self.winner, self.heuristic]), *self.trials]


def tune(
    op: selection.Name = "gemm",
    kernels: selection.Names = (),
    *,
    shapes: selection.Shapes = (),
    dtypes: selection.Names = (),
    sizes: str | None = None,
    shapes_file: selection.Name | None = None,
    time_limit: float = TIME_LIMIT,
    progress: selection.Progress | None = None,
) -> list[Tuned]:
    """Tunes `kernels`, by default the library's, together on each problem. Settings that one is given stay fixed."""
    spec, device = registry.find_spec(str(op)), default_device()
    chosen = selection.kernels_of(spec, kernels)
    if not (chosen or registry.library_names(spec.name)):
        raise ValueError(f"{spec.name} has no library kernel: name a lesson or a file with --kernel")
    if peers := [name for name in chosen if registry.is_peer(spec.name, name)]:
        raise ValueError(f"{peers[0]} is a peer, and has nothing to tune")
    found = (registry.kernel_of(spec.name, name) for name in chosen)
    if device.emulated and not (chosen and all(isinstance(kernel, PythonKernel) for kernel in found)):
        raise ValueError("tune needs a GPU: on a CPU, only a .py kernel has a speed of its own")
    if not time_limit > 0:
        raise ValueError(f"the time limit must be a positive number of seconds, got {time_limit}")
    names = selection.dtypes_of(dtypes) or default_dtypes(spec, chosen)[: None if chosen else 1]
    cases = cases_of(spec, names, shapes, sizes, shapes_file)
    for case in cases:
        check_memory(spec, case, device)
    tuning.check_writable()

    outcomes: list[Tuned] = []
    with Worker() as worker, Compilers(device) as compilers, contextlib.ExitStack() as finish:
        finish.callback(
            lambda: outcomes and logs.keep("tune", [one for tuned in outcomes for one in tuned.records], device)
        )
        worker.start()
        searches = [Search(spec, case, chosen, device, worker, compilers, time_limit, progress) for case in cases]
        for search in searches:
            outcomes.append(search.run())
    for search in searches:
        search.forget()
    return outcomes


@dataclass
class Search:
    spec: Spec[Any]
    case: Any
    chosen: list[str]
    device: Device
    worker: Worker
    compilers: Compilers
    time_limit: float
    progress: selection.Progress | None

    def __post_init__(self) -> None:
        spec = self.spec
        self._call = spec.make(self.case, NOWHERE)
        library = suited_library(spec.name, self.case.dtype)
        self._names = self.chosen or library
        self._has_ordinary = bool(library) and any(
            registry.kernel_of(spec.name, name).name in library for name in self._names
        )
        identities = [(name, registry.kernel_of(spec.name, name).identity) for name in self._names]
        about = (spec.name, files.stamp(spec.name), repr(self.case), identities, self.device.name, __version__)
        self._journal = cache.directory() / "tuning" / hashlib.sha256(repr(about).encode()).hexdigest()
        self._trials = _read_journal(self._journal)

    def run(self) -> Tuned:
        resumed = len(self._trials)
        try:
            starts = self._starting_points()
        except NotImplementedError as refusal:
            return Tuned(None, None, [], note=str(refusal))
        self._try(first := [*starts, *(config for name in self._names for config in self._configs(name))])
        # Ranked among the first configs alone, so that a resumed search varies the same ones.
        self._try([other for best in self._ranked(first)[:_REFINED] for other in self._variations(best)])

        heuristic = next((start for start in starts if self._trials[start].passed), None)
        finalists = list(dict.fromkeys([*filter(None, [heuristic]), *self._ranked(self._trials)[:_FINALISTS]]))
        outcome = Tuned(None, None, list(self._trials.values()), resumed)
        if finalists:
            outcome = self._decide(outcome, finalists, heuristic, starts[0])
        return outcome

    def forget(self) -> None:
        """Once nothing is left to resume."""
        with contextlib.suppress(OSError):
            self._journal.unlink()

    def _choice(self, name: str | None) -> Any:
        with tuning.ignored():
            return self.spec.route(self._call.using(name), self.device)

    def _starting_points(self) -> list[str]:
        """What each kernel would run untuned. What an ordinary call runs comes first, if it is among them."""
        found, reasons = [], []
        for name in [None] * self._has_ordinary + self._names:
            try:
                kernel, config, _ = self._choice(name).choice
                found.append(selector(kernel.name, config._asdict()))
            except NotImplementedError as refusal:
                reasons.append(str(refusal))
        if len(found) <= self._has_ordinary:
            raise NotImplementedError(
                f"nothing can be tuned on {self.case}: {'; '.join(reasons) or 'no kernel takes its dtype'}"
            )
        return list(dict.fromkeys(found))

    def _configs(self, name: str) -> Iterator[str]:
        with contextlib.suppress(NotImplementedError):
            route = self._choice(name)
            for config in route.choice.kernel.configs(route.problem, self.device):
                yield from self._valid(route.choice.kernel, config._asdict())

    def _variations(self, name: str) -> Iterator[str]:
        kernel, config, _ = self._choice(name).choice
        for change in kernel.variations(config):
            yield from self._valid(kernel, config._asdict() | dict(change))

    def _valid(self, kernel: Kernel[Any, Any], settings: dict[str, Any]) -> Iterator[str]:
        """The config with what the user fixed, if the kernel takes that."""
        for name, text in map(files.split_selector, self._names):
            if name == kernel.name:
                with contextlib.suppress(NotImplementedError, ValueError):
                    config = self._choice(selector(name, settings | dict(parse_settings(kernel, text)))).choice.config
                    yield selector(name, config._asdict())

    def _ranked(self, among: Container[str]) -> list[str]:
        times = {
            name: one.median_us for name, one in self._trials.items() if name in among and one.passed and one.median_us
        }
        return sorted(times, key=times.__getitem__)

    def _try(self, names: Sequence[str]) -> None:
        names = [name for name in dict.fromkeys(names) if name not in self._trials]
        compiled = [name for name in names if not isinstance(registry.kernel_of(self.spec.name, name), PythonKernel)]
        self._tell(0, len(names), "compiling")
        errors = dict(
            zip(compiled, self.compilers.compile([(self.spec, self.case, one) for one in compiled]), strict=True)
        )
        for i, name in enumerate(names):
            self._tell(i, len(names), name)
            best = min((self._trials[one].median_us or 0 for one in self._ranked(self._trials)), default=None)
            try:
                if error := errors.get(name):
                    raise error
                record = self.worker.call(racing.attempt, self.spec, self.case, name, best, seconds=self.time_limit)
            except (RuntimeError, ValueError) as error:
                record = racing.blank(self.spec, self.case, name, self.device)
                record.note, record.passed = str(error), False if isinstance(error, WorkerLostError) else None
            if record.passed is False:
                self.worker.stop()  # it may have written anywhere
            self._trials[name] = record
            _write_journal(self._journal, self._trials)

    def _decide(self, outcome: Tuned, finalists: list[str], heuristic: str | None, first: str) -> Tuned:
        self._tell(0, 1, "the final")
        try:
            final = self.worker.call(racing.race, self.spec, self.case, finalists, seconds=4 * self.time_limit)
        except WorkerLostError as loss:
            return dataclasses.replace(outcome, note=f"on {self.case}, a config that had passed alone {loss}")
        if not final:
            return outcome
        best = min(final.values(), key=lambda record: record.median_us or 0)
        base = final.get(heuristic or "")
        if base and (best.median_us or 0) * (1 + (best.noise or 0) + (base.noise or 0)) >= (base.median_us or 0):
            best = base
        kernel = registry.kernel_of(self.spec.name, best.kernel)
        ordinary = self._has_ordinary and heuristic == first and kernel.name in registry.library_names(self.spec.name)
        entry = {
            "op": Path(self.spec.name).name,
            "gpu": self.device.name,
            "problem": self._choice(first).problem.tuning_key(),
            "kernel": kernel.identity,
            "config": best.config,
            "ordinary": ordinary,
            "label": str(self.case),
            "median_us": best.median_us,
            "heuristic_us": base and base.median_us,
            "date": f"{datetime.datetime.now(datetime.UTC):%Y-%m-%d}",
            "warpsmith": __version__,
        }
        tuning.keep(entry)
        winner, untuned = (
            one and dataclasses.replace(one, tuning=role) for one, role in ((best, "winner"), (base, "heuristic"))
        )
        return dataclasses.replace(outcome, winner=winner, heuristic=untuned, ordinary=ordinary)

    def _tell(self, done: int, count: int, what: str) -> None:
        if self.progress:
            self.progress(done, count, f"{self.case}: {what}")


def _read_journal(path: Path) -> dict[str, Record]:
    try:
        return {name: Record(**fields) for name, fields in files.read_json(path, files.DATA_LIMIT).items()}
    except (OSError, ValueError, TypeError, AttributeError):  # with none, the search only takes longer
        return {}


def _write_journal(path: Path, trials: dict[str, Record]) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        cache.write_atomically(
            path, json.dumps({name: dataclasses.asdict(one) for name, one in trials.items()}).encode()
        )
