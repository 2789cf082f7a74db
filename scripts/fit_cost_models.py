"""Fits the rates of the cost models that choose a kernel's config.

python scripts/fit_cost_models.py measure FOLDER [MODEL ...]   times configs on random shapes, on this machine's GPU
python scripts/fit_cost_models.py fit FOLDER [MODEL ...]       prints the rates, and how well they choose; needs no GPU

The models are gemm, power, simt and conv, and the timings of each are FOLDER/MODEL-configs.csv.gz. power is what the
Hopper GEMM takes longer at the GPU's power limit, so fit it after gemm. No shape comes from a benchmark suite. The
rates of all but simt were fitted to the files in results/h100. Those of simt come from timings that are not kept, some
of which were of the suites' shapes. They choose about as well on its file as a fit to it does, and that file has no
large products, for which such a fit chooses worse.
"""

import csv
import dataclasses
import functools
import gzip
import itertools
import math
import multiprocessing
import random
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from warpsmith.ops.conv.hopper import choice as conv
from warpsmith.ops.conv.problem import largest_convolution
from warpsmith.ops.conv.spec import ConvCase
from warpsmith.ops.gemm.cases import GemmCase
from warpsmith.ops.gemm.hopper import choice, cost, search
from warpsmith.ops.gemm.simt import choice as simt
from warpsmith.runtime import registry
from warpsmith.runtime.cuda.program import CudaProgram
from warpsmith.runtime.device import H100, NOWHERE, Device, default_device
from warpsmith.runtime.plan import Plan

RUNS = 4
_CYCLES_A_MICROSECOND = 1980
_SETTLING_MICROSECONDS = 30_000
_INERTIA = 0.03  # keeps a rate that the timings say little about near its present value

Estimator = Callable[[Any], np.ndarray]  # from rates to the microseconds of each config


def from_cold(contenders: Sequence[Callable[[], object]]) -> list[float]:
    """From a cold L2. Emptying that takes longer than a launch, so the host stays ahead with no head start.

    A contender's runs follow each other, since its first takes a microsecond longer to fetch its instructions.
    """
    ballast = torch.zeros(default_device().l2_bytes, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(RUNS * len(contenders))]
    torch.cuda._sleep(10**6)
    for (start, stop), contender in zip(events, [one for one in contenders for _ in range(RUNS)], strict=True):
        ballast.sum()
        start.record()
        contender()
        stop.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(stop) * 1e3 for start, stop in events]
    return [statistics.median(times[i + 1 : i + RUNS]) for i in range(0, len(times), RUNS)]


def at_the_power_limit(contenders: Sequence[Callable[[], object]]) -> list[float]:
    """With no pause at all. The first third of a contender's turn lets the clock settle."""
    runs = math.ceil(_SETTLING_MICROSECONDS / min(from_cold(contenders)))
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in contenders]
    for _ in range(4 * runs):
        contenders[0]()
    for (start, stop), contender in zip(events, contenders, strict=True):
        for run in range(3 * runs):
            if run == runs:
                start.record()
            contender()
        stop.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(stop) * 1e3 / (2 * runs) for start, stop in events]


class Model(NamedTuple):
    op: str
    kernel: str
    rates: Any
    shapes: int
    draw: Callable[[random.Random], Any]  # a case, or None to draw again
    configs: Callable[[Any, Device], list[Any]]
    estimator: Callable[[Any, list[Any]], Estimator]
    timer: Callable[[Sequence[Callable[[], object]]], list[float]] = from_cold

    def problem_of(self, case: Any) -> Any:
        spec = registry.find_spec(self.op)
        return spec.route(spec.make(case, NOWHERE).using(self.kernel), H100).problem

    def cases(self) -> list[Any]:
        draw = random.Random(1)
        in_suites = {case for suite in registry.find_spec(self.op).suites.values() for case in suite.cases}
        drawn = (self.draw(draw) for _ in itertools.count())
        return list(itertools.islice((case for case in drawn if case and case not in in_suites), self.shapes))


def layer(dtype: str, narrowest: int, most_products: float, draw: random.Random) -> GemmCase | None:
    """One of up to 16384 features on up to 16384 tokens: its forward product, or that of either gradient."""
    layout = draw.choice(["nt", "nt", "nt", "nn", "tn"])
    tokens = round(2 ** draw.uniform(draw.choice([0, 6]) if layout == "nt" else 8, 14))
    unit = draw.choice([128] * 8 + [16, 8])
    outputs, inputs = (unit * round(2 ** draw.uniform(math.log2(narrowest), 14) / unit) for _ in range(2))
    is_fused = layout == "nt" and draw.random() < 0.2
    sizes = (outputs, inputs, tokens) if layout == "tn" else (tokens, outputs, inputs)
    case = GemmCase(*sizes, dtype, layout, is_fused, "gelu_tanh" if is_fused and dtype != "fp32" else None)
    return case if math.prod(sizes) <= most_products else None


def layer_or_adapter(draw: random.Random) -> GemmCase | None:
    """One in eight has a small result and a long K, as the gradient of an adapter or of a narrow layer has."""
    if draw.random() > 1 / 8:
        return layer("bf16", 512, 2.5e11, draw)
    narrow, wide, tokens = (16 * round(2 ** draw.uniform(*powers)) for powers in ((0, 5), (3, 8), (8, 13)))
    return GemmCase(*draw.sample([narrow, wide], 2), tokens, "bf16", draw.choice(["tn", "nt"]))


def convolution(draw: random.Random) -> ConvCase | None:
    channels = 32 * round(2 ** draw.uniform(0, 5))
    filters = draw.choice([channels, channels, 32 * round(2 ** draw.uniform(0, 5))])
    batch, size = round(2 ** draw.uniform(0, 8)), round(2 ** draw.uniform(2.8, 7.5))
    taps, stride, dtype = draw.choice([3] * 7 + [5]), draw.choice([1, 1, 1, 2]), draw.choice(["fp16"] * 3 + ["tf32"])
    products = batch * (size * taps / stride) ** 2 * channels * filters
    case = ConvCase(batch, channels, size + size % stride, filters, taps, stride, dtype)
    return case if 5e8 <= products <= 6e10 else None


def gemm_configs(problem: Any, device: Device) -> list[Any]:
    """Those priced lowest, and the best of each of the next tiles, and of the next clusters."""
    ranked = choice.ranked(choice.features_of(problem), device, 1000)
    tiles: dict[object, Any] = {}
    clusters: dict[object, Any] = {}
    for one in ranked[12:]:
        tiles.setdefault((one.tile_m, one.tile_n, one.consumers, one.join), one)
        clusters.setdefault((one.cluster_m, one.cluster_n, one.consumers), one)
    configs = dict.fromkeys(ranked[:12] + list(tiles.values())[:12] + list(clusters.values())[:14])
    return [choice.in_order(problem, config, device, {}) for config in configs]


def gemm_estimator(problem: Any, configs: list[Any]) -> Estimator:
    features = choice.features_of(problem)
    return functools.partial(
        cost.estimate, features, search.tabulate(configs, features.itemsize), H100, power=cost.COOL
    )


def large_layer(draw: random.Random) -> GemmCase | None:
    case = layer("bf16", 512, 6e11, draw)
    return case if case and case.m * case.n * case.k >= 6e10 else None


def power_configs(problem: Any, device: Device) -> list[Any]:
    """The best of each kind, where the kinds differ in how many bytes they move."""
    kinds: dict[object, Any] = {}
    for one in choice.ranked(choice.features_of(problem), device, 1000):
        if one.cluster_blocks <= 2:
            kinds.setdefault((one.cluster_blocks, one.consumers, one.tile_m * one.tile_n >= 128 * 256), one)
    return [choice.in_order(problem, config, device, {}) for config in list(kinds.values())[:8]]


def power_estimator(problem: Any, configs: list[Any]) -> Estimator:
    features = choice.features_of(problem)
    return functools.partial(cost.estimate, features, search.tabulate(configs, features.itemsize), H100, cost.RATES)


def by_cycles(cycles: Callable[..., float], problem: Any, configs: list[Any]) -> Estimator:
    return lambda rates: np.array([cycles(problem, one, H100, rates) for one in configs]) / _CYCLES_A_MICROSECOND


MODELS = {
    "gemm": Model("gemm", "hopper", cost.RATES, 600, layer_or_adapter, gemm_configs, gemm_estimator),
    "power": Model("gemm", "hopper", cost.POWER, 30, large_layer, power_configs, power_estimator, at_the_power_limit),
    "simt": Model(
        "gemm",
        "simt",
        simt.RATES,
        100,
        functools.partial(layer, "fp32", 128, 1e10),
        lambda problem, device: simt.ranked_configs(problem, device, {})[:16],
        functools.partial(by_cycles, simt.cycles),
    ),
    "conv": Model(
        "conv2d",
        "hopper",
        conv.RATES,
        100,
        convolution,
        lambda problem, device: conv.ranked_configs(largest_convolution(problem), device, {})[:14],
        lambda problem, configs: by_cycles(conv.cycles, largest_convolution(problem), configs),
    ),
}


def plans_of(model: Model, case: Any, device: Device) -> dict[Any, Plan]:
    kernel, problem = registry.find_kernel(model.op, model.kernel), model.problem_of(case)
    return {config: kernel.plan(problem, config, device) for config in model.configs(problem, device)}


def compile_together(plans: Iterator[Plan]) -> None:
    programs = {one.program for plan in plans for one in plan.launches if isinstance(one.program, CudaProgram)}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        list(pool.map(_compile, programs))


def _compile(program: CudaProgram) -> None:
    program.compile((), H100)


def timed(model: Model, case: Any, plans: dict[Any, Plan]) -> list[dict[str, Any]]:
    """A row for each config."""
    spec = registry.find_spec(model.op)
    request = spec.request(spec.make(case, default_device().place))
    operands = (*request.tensors.values(), *request.scalars.values(), *request.allocate())
    times = model.timer([functools.partial(plan.load(), operands) for plan in plans.values()])
    rows = zip(plans, times, strict=True)
    return [dataclasses.asdict(case) | config._asdict() | {"microseconds": round(time, 2)} for config, time in rows]


def measure(model: Model, path: Path) -> None:
    plans = {case: plans_of(model, case, default_device()) for case in model.cases()}
    compile_together(plan for of_case in plans.values() for plan in of_case.values())
    write(path, [row for case, of_case in plans.items() for row in timed(model, case, of_case)])


def write(path: Path, rows: list[dict[str, Any]]) -> None:
    with gzip.open(path, "wt", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def read(model: Model, path: Path) -> Iterator[tuple[Any, list[Any], np.ndarray]]:
    """Each case, with its configs and their times."""
    words = {"True": True, "False": False, "": None}
    with gzip.open(path, "rt", newline="") as file:
        rows = [[int(x) if x.isdecimal() else words.get(x, x) for x in row] for row in list(csv.reader(file))[1:]]
    new_config = registry.find_kernel(model.op, model.kernel).config_type
    new_case, split = type(model.cases()[0]), -1 - len(new_config._fields)
    for fields, group in itertools.groupby(rows, lambda row: row[:split]):
        own = list(group)
        yield new_case(*fields), [new_config(*row[split:-1]) for row in own], np.array([row[-1] for row in own], float)


Measured = list[tuple[Estimator, np.ndarray]]


def errors(measured: Measured, rates: Any) -> np.ndarray:
    """In logarithms. What all of a shape's configs have in common matters little, and so do its slow configs."""
    found = []
    for estimator, times in measured:
        estimates = estimator(rates)
        error = np.log(estimates / times)
        weights = np.maximum(times.min() / times, estimates.min() / estimates) ** 4
        common = np.average(error, weights=weights**2)
        found.append(weights * (error - 0.8 * common))
    return np.concatenate(found)


def fit(measured: Measured, start: Any, rounds: int = 20) -> Any:
    """Least squares by Levenberg and Marquardt, on the logarithms of the rates so that they stay positive."""

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([errors(measured, start._make(np.exp(logs))), _INERTIA * (logs - np.log(start))])

    logs, damping = np.log(start), 0.1
    for _ in range(rounds):
        now = residuals(logs)
        jacobian = np.stack([(residuals(logs + step) - now) / 1e-4 for step in 1e-4 * np.eye(len(logs))], 1)
        trial = logs - np.linalg.solve(jacobian.T @ jacobian + damping * np.eye(len(logs)), jacobian.T @ now)
        is_better = np.square(residuals(trial)).sum() < np.square(now).sum()
        logs, damping = (trial, max(damping / 3, 0.01)) if is_better else (logs, damping * 5)
    return start._make(float(f"{rate:.3g}") for rate in np.exp(logs))


def verdict(measured: Measured, rates: Any) -> str:
    """How the time of the config that the model chooses compares with that of the fastest."""
    behind = [times[estimator(rates).argmin()] / times.min() - 1 for estimator, times in measured]
    return f"on {len(behind)} shapes, {statistics.fmean(behind):.1%} behind the best, and at worst {max(behind):.1%}"


def main(command: str = "", folder: str = "", *names: str) -> None:
    if command not in ("measure", "fit") or not folder or set(names) - set(MODELS):
        sys.exit(__doc__)
    for name in names or MODELS:
        model, path = MODELS[name], Path(folder, f"{name}-configs.csv.gz")
        if command == "measure":
            measure(model, path)
            continue
        measured = [(model.estimator(model.problem_of(case), own), times) for case, own, times in read(model, path)]
        rates = fit(measured, model.rates)
        print(f"{name}, as it is: {verdict(measured, model.rates)}\nrefitted: {verdict(measured, rates)}\n{rates}")


if __name__ == "__main__":
    main(*sys.argv[1:])
