"""Chooses the Hopper GEMM's tile, cluster and split: the one that `cost.py` prices lowest."""

import functools
import math
from collections.abc import Iterator

from warpsmith.ops._layout.rounding import ceil_div, power_of_two
from warpsmith.ops.gemm.hopper.config import ARRANGEMENTS, HopperConfig
from warpsmith.ops.gemm.hopper.cost import Features
from warpsmith.ops.gemm.hopper.epilogue import suits_direct, width_of
from warpsmith.ops.gemm.hopper.search import Candidates, tabulate
from warpsmith.ops.gemm.problem import GemmProblem, Matrix
from warpsmith.ops.gemm.shared.config import count_tiles, raster
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Settings

# (consumers, the side along wgmma's M, those along its N, bytes along K). Each also serves with the sides swapped.
# Small tiles take long steps, to spread the cost of the barriers.
TILES = (
    ("cooperative", 128, range(256, 47, -8), 128),
    ("cooperative", 256, range(192, 79, -8), 128),
    ("triple", 192, range(192, 79, -8), 128),
    ("pingpong", 128, range(208, 95, -8), 128),
    ("pingpong", 64, (256, 128), 128),
    ("single", 64, range(144, 47, -8), 128),
    ("single", 64, (128, 112, *range(96, 7, -8)), 256),
    ("single", 128, (48, 32, 16, 8), 128),
)
_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4))
_SPLITS = (
    ("kernel", 1),
    *(("cluster", slices) for slices in (2, 3, 4, 8)),
    ("stream", 1),
    *(("kernel", slices) for slices in (3, 5, 8, 11, 16, 22, 32)),  # beyond 32, the sum takes another trip to memory
)
_MOST_STAGES = 12
_ACCUMULATORS = (208, 192, 160)  # with more, each weight of epilogue would spill
_STREAM_REGISTERS = 16  # and stream-K needs these besides
_ONE_WAVE_BAND = 4  # one wave has nothing to keep in L2 for the next, and measures faster in narrow bands
_KEPT_IN_L2 = 1 / 5  # each half of L2 needs a copy, beside the operand and the result that stream through
_WORTH_TUNING = 24

Fixed = tuple[tuple[str, int | str], ...]


def choose_config(problem: GemmProblem, device: Device, settings: Settings) -> HopperConfig:
    return in_order(problem, cheapest(features_of(problem), device, tuple(settings.items())), device, settings)


def promising_configs(problem: GemmProblem, device: Device) -> list[HopperConfig]:
    return [in_order(problem, one, device, {}) for one in ranked(features_of(problem), device, _WORTH_TUNING)]


def in_order(problem: GemmProblem, config: HopperConfig, device: Device, settings: Settings) -> HopperConfig:
    """One wave measures several percent faster with its clusters along the bands than across them."""
    if count_tiles(problem, config) <= device.sms:
        order = {} if config.cluster_m == config.cluster_n else {"order": "mn"[config.cluster_n > config.cluster_m]}
        settings = {"band": _ONE_WAVE_BAND, **order, **settings}
    found = raster(problem, config.tile_m, config.tile_n, settings)
    if "band" not in settings:
        # Each band reads the other operand from memory again, unless L2 keeps it. So a short K gets half as many bands.
        side, swept = (config.tile_m, problem.n) if found["order"] == "m" else (config.tile_n, problem.m)
        kept_rows = device.l2_bytes * _KEPT_IN_L2 / max(1, problem.k * problem.a.dtype.itemsize)
        band = power_of_two(found["band"])
        found["band"] = 2 * band if 2 * band * side <= kept_rows < swept else band
    return _ordered(config, **found)


_ordered = functools.lru_cache(maxsize=1024)(HopperConfig._replace)


def features_of(problem: GemmProblem) -> Features:
    itemsize = problem.a.dtype.itemsize

    def pitch(matrix: Matrix) -> int:
        if not matrix.tma_reads(problem.tf32):  # it will be copied, and stays column-major if it can
            return -128 if matrix.row == 1 and not matrix.row_major and not problem.tf32 else 128
        if matrix.row_major:
            return math.gcd(matrix.row * itemsize, 128)
        return -math.gcd(matrix.col * itemsize, 128)

    is_heavy = bool(problem.c or problem.activation) or (problem.bias is not None and not suits_direct(problem))
    return Features(
        problem.batch or 1,
        ceil_div(problem.m or 1, 8) * 8,
        ceil_div(problem.n or 1, 8) * 8,
        ceil_div(problem.k * itemsize, 128) * 128,
        itemsize,
        problem.out.dtype.itemsize,
        pitch(problem.a),
        pitch(problem.b.transposed()),
        int(is_heavy) if width_of(problem.out) > 1 else 2,
        raster(problem, 1, 1, {})["order"] == "m",
    )


@functools.lru_cache(maxsize=4096)
def cheapest(features: Features, device: Device, fixed: Fixed) -> HopperConfig:
    return candidates(features.itemsize, features.transposed, features.heavy_epilogue, device, fixed).cheapest(features)


def ranked(features: Features, device: Device, count: int) -> list[HopperConfig]:
    """The cheapest first."""
    among = candidates(features.itemsize, features.transposed, features.heavy_epilogue, device, ())
    return among.ranked(features)[:count]


@functools.lru_cache(maxsize=256)
def candidates(
    itemsize: int, transposed: tuple[bool, bool], heavy_epilogue: int, device: Device, fixed: Fixed
) -> Candidates:
    """Every valid config, with the `fixed` settings forced on it. `transposed` says if A and B run across K."""

    def is_readable(config: HopperConfig) -> bool:
        return not (transposed[not config.swapped] and config.mma_n % 16)

    def is_efficient(config: HopperConfig) -> bool:
        """A transposed operand comes in boxes as wide as the largest power of two in its side. Narrow ones are slow."""
        is_narrow = transposed[not config.swapped] and config.mma_n % 32
        spills = config.accumulators + _STREAM_REGISTERS * (config.join == "stream") > _ACCUMULATORS[heavy_epilogue]
        return config.stages > 2 and not is_narrow and not spills

    fitting = _fitting(itemsize, device, fixed)
    for allows in (is_efficient, is_readable):
        if any(map(allows, fitting.configs)):
            return fitting.where(allows)
    reason = "an operand that is not contiguous along K needs a side that is a multiple of 16"
    raise ValueError(f"kernel 'hopper' cannot use {dict(fixed)}: {reason}")


@functools.lru_cache(maxsize=256)
def _fitting(itemsize: int, device: Device, fixed: Fixed) -> Candidates:
    """The configs that fit the device, whatever the problem."""
    settings = dict(fixed)
    if settings.get("consumers", "single") not in ARRANGEMENTS:
        raise ValueError(f"kernel 'hopper' cannot use {settings}: consumers must be one of {', '.join(ARRANGEMENTS)}")
    tiles = list(dict.fromkeys(_tiles(itemsize, settings)))

    def deepened(config: HopperConfig) -> HopperConfig:
        stages = max(2, min(_MOST_STAGES, config.most_stages(itemsize, device)))
        return config if "stages" in settings else config._replace(stages=stages)

    spreads = (deepened(one) for tile in tiles for one in _spreads(tile, settings))
    configs = [one for one in spreads if not one.refusal(itemsize, device)]
    if not configs:  # the first is the largest tile, and the likeliest to have been meant
        raise ValueError(f"kernel 'hopper' cannot use {settings}: {deepened(tiles[0]).refusal(itemsize, device)}")
    return Candidates(configs, tabulate(configs, itemsize), device)


def _tiles(itemsize: int, settings: Settings) -> Iterator[HopperConfig]:
    for consumers, mma_m, sides, step_bytes in TILES:
        for mma_n in sides:
            for tile_m, tile_n in ((mma_m, mma_n), (mma_n, mma_m)):
                yield HopperConfig(tile_m, tile_n, step_bytes // itemsize, 2, consumers)._replace(**settings)


def _spreads(tile: HopperConfig, settings: Settings) -> list[HopperConfig]:
    """The ways to spread a tile's work among blocks."""
    splits = [(join, slices) for join, slices in _SPLITS if slices == 1 or tile.consumers != "pingpong"]
    every = [
        tile._replace(**{"cluster_m": along_m, "cluster_n": along_n, "join": join, "split_k": slices, **settings})
        for along_m, along_n in _CLUSTERS
        for join, slices in splits
        if along_m * along_n <= _most_sharers(join, slices)
    ]
    return list(dict.fromkeys(every))


def _most_sharers(join: str, slices: int) -> int:
    """Of the blocks that share their loads, in a config that is worth pricing."""
    if join == "kernel":
        return 8 if slices == 1 else 4
    return 4 if (join, slices) == ("cluster", 2) else 2
