"""The settings of the IEEE float32 GEMM, and the choice among them."""

from typing import NamedTuple

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops.gemm.problem import GemmProblem
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Settings

MOST_SLICES = 32
_LANES = 128  # of an SM


class Rates(NamedTuple):
    """In cycles, but for the ratios. From timings on an H100: see `scripts/fit_cost_models.py`."""

    launch: float = 10000
    large_tile: float = 0.78  # the share of an SM's multiply-adds that a tile of 128 x 128 reaches
    half_tile: float = 0.71  # and one of half its area, and so on
    quarter_tile: float = 0.60
    eighth_tile: float = 0.51
    lone_block: float = 1.25  # how much slower a block is with no other to hide its waits
    load: float = 1300  # from DRAM: the least that a step takes
    result: float = 0.4  # to store an element of a tile, and to read it back if it is a partial sum
    sum_launch: float = 5000  # of the kernel that adds slices, however few


RATES = Rates()


class Tile(NamedTuple):
    depth: int  # of a step along K
    blocks: int  # that an SM's registers hold


TILES = {
    (128, 128): Tile(8, 2),
    (64, 128): Tile(8, 3),
    (128, 64): Tile(8, 3),
    (64, 64): Tile(16, 4),
    (32, 128): Tile(16, 4),
    (128, 32): Tile(16, 4),
    (32, 64): Tile(32, 4),
    (16, 128): Tile(32, 4),
    (128, 16): Tile(32, 4),
}


class SimtConfig(NamedTuple):
    split_k: int = 1
    tile_m: int = 128
    tile_n: int = 128

    @property
    def tile(self) -> Tile:
        return TILES[self.tile_m, self.tile_n]


class Cut(NamedTuple):
    """The rows of each product from `first_row` on have K in `slices`, each of this `depth`."""

    first_row: int
    slices: int
    depth: int


def cut_of(problem: GemmProblem, config: SimtConfig, device: Device) -> Cut:
    """Whole waves of tiles gain nothing from slices, so only the rows of the last wave are cut. No slice is empty."""
    depth = ceil_div(problem.k or 1, config.split_k * config.tile.depth) * config.tile.depth
    slices, first_row = ceil_div(problem.k or 1, depth), _rows_of_whole_waves(problem, config, device)
    return Cut(first_row, slices, depth) if slices > 1 and first_row < problem.m else Cut(problem.m, 1, 0)


def count_blocks(problem: GemmProblem, config: SimtConfig, cut: Cut) -> tuple[int, int]:
    """Those of whole tiles, and those of slices."""
    across = problem.batch * ceil_div(problem.n, config.tile_n)
    rows = ceil_div(cut.first_row, config.tile_m), ceil_div(problem.m - cut.first_row, config.tile_m)
    return across * rows[0], across * rows[1] * cut.slices


def ranked_configs(problem: GemmProblem, device: Device, settings: Settings) -> list[SimtConfig]:
    """Those with `settings`, the fastest first."""
    tiles = [tile for tile in TILES if tile == (settings.get("tile_m", tile[0]), settings.get("tile_n", tile[1]))]
    if not tiles:
        raise ValueError(f"kernel 'simt' takes the tiles {list(TILES)}, not {dict(settings)}")
    configs = []
    for tile in tiles:
        whole = SimtConfig(1, *tile)
        splits = [settings["split_k"]] if "split_k" in settings else _splits(problem, whole, device)
        configs += [whole._replace(split_k=split) for split in sorted({min(one, MOST_SLICES) for one in splits})]
    return sorted(configs, key=lambda config: cycles(problem, config, device))


def _rows_of_whole_waves(problem: GemmProblem, config: SimtConfig, device: Device) -> int:
    across = problem.batch * ceil_div(problem.n, config.tile_n)
    tiles = across * ceil_div(problem.m, config.tile_m)
    return (tiles - tiles % (config.tile.blocks * device.sms)) // (across or 1) * config.tile_m


def _splits(problem: GemmProblem, config: SimtConfig, device: Device) -> list[int]:
    """Those that give every SM the same number of slices, up to a few waves, which also bounds the workspace."""
    _, left = count_blocks(problem, config, Cut(min(_rows_of_whole_waves(problem, config, device), problem.m), 1, 0))
    shares = [*range(1, config.tile.blocks), *(waves * config.tile.blocks for waves in (1, 2, 3))]
    return [1, *(max(1, share * device.sms // left) for share in shares if left)]


def cycles(problem: GemmProblem, config: SimtConfig, device: Device, rates: Rates = RATES) -> float:
    """Of the busiest SM, and then of the kernel that adds the slices."""
    cut, tile, area = cut_of(problem, config, device), config.tile, config.tile_m * config.tile_n
    whole, sliced = count_blocks(problem, config, cut)
    wave = tile.blocks * device.sms
    share = {16384: rates.large_tile, 8192: rates.half_tile, 4096: rates.quarter_tile, 2048: rates.eighth_tile}[area]

    def of_blocks(blocks: int, depth: int) -> float:
        """That share an SM."""
        step = area * tile.depth / (_LANES * share) * max(blocks, rates.lone_block)
        return ceil_div(depth, tile.depth) * max(step, rates.load) + blocks * area * rates.result

    launches = rates.launch + rates.sum_launch * (sliced > 0)
    if whole + sliced <= wave:
        return launches + of_blocks(ceil_div(sliced or whole, device.sms), cut.depth or problem.k)
    # The GPU hands out the last of several waves to the first SMs that are free, so it takes as long as a full one.
    waves = ceil_div(whole, wave)
    beside = (waves * wave - whole) * (problem.k // (cut.depth or 1))  # slices that run in the gaps of those waves
    after = ceil_div(max(0, sliced - beside), wave)
    return launches + waves * of_blocks(tile.blocks, problem.k) + after * of_blocks(tile.blocks, cut.depth)
