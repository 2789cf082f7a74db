"""The settings of the Hopper convolution, what follows from them, and the choice among them."""

import functools
import itertools
import math
from typing import NamedTuple

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops.conv.hopper.boxes import LINE, Box, best_box, count_patches
from warpsmith.ops.conv.problem import Convolution
from warpsmith.ops.gemm.shared.config import BARRIER_BYTES
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Settings

MOST_STAGES = 16
_LONGEST_BOX_SIDE = 256

# Pixels, filters and consumers. With a halo, 112 and 224 pixels are 14 and 28 rows.
TILES = (
    *((pixels, 64, "pingpong") for pixels in (256, 224, 128, 64)),
    *((pixels, 128, "pingpong") for pixels in (192, 128, 112, 64)),
    *((pixels, 128, "cooperative") for pixels in (256, 224)),
    *((pixels, 256, "cooperative") for pixels in (128, 112)),
)


class Rates(NamedTuple):
    """In cycles, or for each cycle. From timings on an H100: see `scripts/fit_cost_models.py`."""

    launch: float = 15000
    products: float = 35.7  # pairs of a pixel and a filter, over one run of channels
    input_bytes: float = 59.8
    weight_bytes: float = 73.8  # the SMs ask for the same weights at once, which L2 merges
    missing_filter: float = 7.1  # TMA fills a row beyond the weight more slowly than it loads one
    least_step: float = 231
    load: float = 2050  # the latency that the stages share among them
    power: float = 0.317  # the share of the loads' time that shows even when they are hidden, since they draw power
    tile: float = 319
    result_bytes: float = 7.54  # of a consumer


RATES = Rates()


class HopperConfig(NamedTuple):
    tile_m: int  # pixels
    tile_n: int  # filters
    stages: int  # of the weights. The inputs' take the rest of shared memory
    consumers: str = "pingpong"  # or "cooperative"
    box: str = "tap"  # what one load of the input serves: a "tap", or with its "halo", all of them


class Tiling(NamedTuple):
    """What a config comes to for one convolution."""

    patch: Box
    held: tuple[int, ...]  # the taps, down and across, that one box of the input serves
    box: Box  # of the input
    counts: tuple[int, ...]  # of the patches, along each dimension
    filter_tiles: int
    tiles: int

    @property
    def input_bytes(self) -> int:
        return math.prod(self.box) * LINE

    @property
    def input_pitch(self) -> int:
        """A stage starts where the swizzle's pattern does."""
        return self.input_bytes + -self.input_bytes % (8 * LINE)


@functools.lru_cache(maxsize=4096)
def tiling(conv: Convolution, config: HopperConfig) -> Tiling:
    patch: Box
    if config.box == "halo":
        patch, held = (1, config.tile_m // 8, 8), conv.weight.shape[2:4]
    else:
        patch, held = best_box(conv, _boxes(config.tile_m)), (1, 1)
    sides = zip(patch[1:], held, conv.windows, strict=True)
    box = (patch[0], *(side + (taps - 1) * window.step for side, taps, window in sides))
    counts = count_patches(conv, patch)
    filter_tiles = ceil_div(conv.filters, config.tile_n)
    return Tiling(patch, held, box, counts, filter_tiles, math.prod(counts) * filter_tiles)


def fixed_bytes(config: HopperConfig) -> int:
    """The shared memory of the barriers, and of each consumer's results."""
    return BARRIER_BYTES + 2 * config.tile_m * LINE


def ranked_configs(conv: Convolution, device: Device, settings: Settings) -> list[HopperConfig]:
    """Those with `settings`, the fastest first. Raises ValueError if there are none."""
    found = []
    for (tile_m, tile_n, consumers), box in itertools.product(TILES, ("tap", "halo")):
        config = HopperConfig(tile_m, tile_n, 0, consumers, box)
        if any(getattr(config, key) != value for key, value in settings.items() if key != "stages"):
            continue
        tiled = tiling(conv, config)
        if box == "halo" and (conv.windows[0].stride > 1 or max(tiled.box) > _LONGEST_BOX_SIDE):
            continue
        room = device.shared_bytes - fixed_bytes(config)
        most = min((room - 2 * tiled.input_pitch) // (tile_n * LINE), MOST_STAGES)
        stages = settings.get("stages", most if box == "halo" else min(room // ((tile_m + tile_n) * LINE), most))
        if 2 <= stages <= most:
            found.append(config._replace(stages=stages))
    if not found:
        raise ValueError(
            f"kernel 'hopper' cannot use {dict(settings)} here. It takes the tile_m, tile_n and consumers in "
            f"{list(TILES)}; box=tap, or at stride 1 box=halo; and from 2 stages up to what shared memory holds"
        )
    return sorted(found, key=lambda config: cycles(conv, config, device))


@functools.cache
def _boxes(pixels: int) -> list[Box]:
    """Squares come first, since they share the most input among their taps."""
    sides = [side for side in range(1, pixels + 1) if pixels % side == 0]
    boxes = [(pixels // (rows * cols), rows, cols) for rows in sides for cols in sides if pixels % (rows * cols) == 0]
    return sorted(boxes, key=lambda box: (box[0], abs(box[1] - box[2])))


def cycles(conv: Convolution, config: HopperConfig, device: Device, rates: Rates = RATES) -> float:
    """Of the busiest SM. A step is bound by the tensor cores, by the rate of its loads, or by their latency."""
    itemsize, area, tiled = (
        conv.x.dtype.itemsize,
        config.tile_m * config.tile_n,
        tiling(conv, config._replace(stages=0)),
    )
    inputs = tiled.input_bytes / math.prod(tiled.held) / rates.input_bytes
    loads = (inputs + config.tile_n * LINE / rates.weight_bytes) * min(1, tiled.tiles / device.sms)
    loads += (config.tile_n - conv.filters / tiled.filter_tiles) * rates.missing_filter
    step = max(area / rates.products, loads, rates.load / config.stages, rates.least_step) + rates.power * loads

    # Consumers that take turns hide every epilogue but the last.
    waves, epilogue = ceil_div(tiled.tiles, device.sms), area * itemsize / rates.result_bytes
    epilogues = waves * epilogue / 2 if config.consumers == "cooperative" else epilogue
    steps = conv.taps * ceil_div(conv.channels * itemsize, LINE)
    return rates.launch + waves * (steps * step + rates.tile) + epilogues
