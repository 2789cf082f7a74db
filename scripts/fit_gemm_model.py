"""Fits the rates of the Hopper GEMM's cost model, in ops/gemm/hopper/cost.py.

python scripts/fit_gemm_model.py measure FILE.csv.gz    times configs on random shapes, on this machine's GPU
python scripts/fit_gemm_model.py fit FILE.csv.gz        prints the rates, and how well they choose; needs no GPU

No shape comes from a benchmark suite. The rates in use were fitted to results/h100/gemm-configs.csv.gz.
"""

import csv
import gzip
import itertools
import math
import multiprocessing
import random
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from warpsmith.ops.gemm.cases import GemmCase
from warpsmith.ops.gemm.hopper import choice, cost
from warpsmith.ops.gemm.hopper.config import HopperConfig
from warpsmith.ops.gemm.hopper.layout import Hopper
from warpsmith.ops.gemm.problem import GemmProblem
from warpsmith.runtime import registry
from warpsmith.runtime.cuda.program import CudaProgram
from warpsmith.runtime.device import H100, NOWHERE, Device, default_device

SHAPES = 200
CHEAPEST, OTHERS = 14, 24  # the configs of a shape: those priced lowest, and the best of each of the next tiles
RUNS = 3
_MOST_PRODUCTS = 2.5e11
_INERTIA = 0.03  # keeps a rate that the timings say little about near its present value
_COLUMNS = (*cost.Features._fields, *HopperConfig._fields, "microseconds")


def random_cases(count: int, seed: int = 1) -> list[GemmCase]:
    """Layers of 512 to 16384 features on 1 to 16384 tokens: the forward product, and those of both gradients."""
    draw = random.Random(seed)
    cases: list[GemmCase] = []
    while len(cases) < count:
        layout = draw.choice(["nt", "nt", "nt", "nn", "tn"])
        tokens = round(2 ** draw.uniform(draw.choice([0, 6]) if layout == "nt" else 8, 14))
        unit = draw.choice([128] * 8 + [16, 8])
        outputs, inputs = (unit * round(2 ** draw.uniform(9, 14) / unit) for _ in range(2))
        is_fused = layout == "nt" and draw.random() < 0.2
        if tokens * outputs * inputs <= _MOST_PRODUCTS:
            sizes = (outputs, inputs, tokens) if layout == "tn" else (tokens, outputs, inputs)
            cases.append(GemmCase(*sizes, "bf16", layout, is_fused, "gelu_tanh" if is_fused else None))
    return cases


def problem_of(case: GemmCase) -> GemmProblem:
    spec = registry.find_spec("gemm")
    return spec.route(spec.make(case, NOWHERE), H100).problem


def configs_of(problem: GemmProblem, device: Device) -> list[HopperConfig]:
    ranked = choice.cheapest(choice.features_of(problem), device, (), 1000)
    tiles: dict[object, HopperConfig] = {}
    for one in ranked[CHEAPEST:]:
        tiles.setdefault((one.tile_m, one.tile_n, one.consumers, one.join), one)
    chosen = ranked[:CHEAPEST] + list(tiles.values())[:OTHERS]
    return [choice.in_order(problem, config, device, {}) for config in chosen]


def compile_together(programs: set[CudaProgram]) -> None:
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        list(pool.map(_compile, programs))


def _compile(program: CudaProgram) -> None:
    program.compile((), H100)


def microseconds(contenders: Sequence[Callable[[], object]], runs: int = RUNS) -> list[float]:
    """From a cold L2. Emptying that takes longer than a launch, so the host stays ahead with no head start.

    A contender's runs follow each other, since its first takes a microsecond longer to fetch its instructions.
    """
    ballast = torch.zeros(default_device().l2_bytes, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs * len(contenders))]
    torch.cuda._sleep(10**6)
    for (start, stop), contender in zip(events, [one for one in contenders for _ in range(runs)], strict=True):
        ballast.sum()
        start.record()
        contender()
        stop.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(stop) * 1e3 for start, stop in events]
    return [statistics.fmean(times[i + 1 : i + runs]) for i in range(0, len(times), runs)]


def measure(path: str, cases: Sequence[GemmCase]) -> None:
    device, spec = default_device(), registry.find_spec("gemm")
    problems = list(map(problem_of, cases))
    plans = [{one: Hopper().plan(problem, one, device) for one in configs_of(problem, device)} for problem in problems]
    programs = {launch.program for of_case in plans for plan in of_case.values() for launch in plan.launches}
    compile_together({one for one in programs if isinstance(one, CudaProgram)})
    with gzip.open(path, "wt", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        for case, problem, of_case in zip(cases, problems, plans, strict=True):
            call = spec.make(case, device.place)
            out = call.args[0].new_empty(case.m, case.n)
            operands = (*call.args, call.kwargs.get("bias"), None, 1.0, 0.0, out, None)
            runners = [plan.load() for plan in of_case.values()]
            times = microseconds([lambda runner=runner, operands=operands: runner(operands) for runner in runners])
            features = [*map(int, choice.features_of(problem))]
            writer.writerows([*features, *config, round(time, 2)] for config, time in zip(of_case, times, strict=True))


Measured = list[tuple[cost.Features, cost.Table, np.ndarray]]


def read(path: str) -> Measured:
    with gzip.open(path, "rt", newline="") as file:
        rows = [[int(x) if x.lstrip("-").isdecimal() else x for x in row] for row in list(csv.reader(file))[1:]]
    measured = []
    split = len(cost.Features._fields)
    for key, group in itertools.groupby(rows, lambda row: row[:split]):
        features, own = cost.Features(*key), list(group)
        table = choice.tabulate([HopperConfig(*row[split:-1]) for row in own], features.itemsize)
        measured.append((features, table, np.array([float(row[-1]) for row in own])))
    return measured


def errors(measured: Measured, rates: cost.Rates) -> np.ndarray:
    """In logarithms. What all of a shape's configs have in common matters little, and so do its slow configs."""
    found = []
    for features, table, times in measured:
        estimates = cost.estimate(features, table, H100, rates)
        error = np.log(estimates / times)
        weights = np.maximum(times.min() / times, estimates.min() / estimates) ** 4
        common = np.average(error, weights=weights**2)
        found.append(weights * (error - 0.8 * common))
    return np.concatenate(found)


def fit(measured: Measured, rounds: int = 40) -> cost.Rates:
    """Least squares by Levenberg and Marquardt, on the logarithms of the rates so that they stay positive."""

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([errors(measured, cost.Rates(*np.exp(logs))), _INERTIA * (logs - np.log(cost.RATES))])

    logs, damping = np.log(cost.RATES), 0.1
    for _ in range(rounds):
        now = residuals(logs)
        jacobian = np.stack([(residuals(logs + step) - now) / 1e-4 for step in 1e-4 * np.eye(len(logs))], 1)
        trial = logs - np.linalg.solve(jacobian.T @ jacobian + damping * np.eye(len(logs)), jacobian.T @ now)
        is_better = np.square(residuals(trial)).sum() < np.square(now).sum()
        logs, damping = (trial, max(damping / 3, 0.01)) if is_better else (logs, damping * 5)
    return cost.Rates(*(float(f"{rate:.3g}") for rate in np.exp(logs)))


def regrets(measured: Measured, rates: cost.Rates) -> list[float]:
    """For each shape, the time of the config that the model chooses over that of the fastest."""
    return [times[cost.estimate(one, table, H100, rates).argmin()] / times.min() for one, table, times in measured]


def main(command: str = "", path: str = "") -> None:
    if command == "measure":
        return measure(path, random_cases(SHAPES))
    if command != "fit":
        sys.exit(__doc__)
    measured = read(path)
    rates = fit(measured)
    behind = regrets(measured, rates)
    mean = math.exp(statistics.fmean(map(math.log, behind)))
    return print(
        f"{rates}\nOn {len(behind)} shapes it is {mean - 1:.1%} behind the best, at worst {max(behind) - 1:.1%}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
