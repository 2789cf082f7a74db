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

# From timings on an H100, in cycles.
_PRODUCTS_A_CYCLE = 29  # pairs of a pixel and a filter, over one run of channels
_INPUT_BYTES_A_CYCLE, _WEIGHT_BYTES_A_CYCLE = 36, 110  # the SMs ask for the same weights at once, which L2 merges
_MISSING_FILTER_CYCLES = 6  # TMA fills a row beyond the weight more slowly than it loads one
_LEAST_STEP_CYCLES, _LOAD_CYCLES, _TILE_CYCLES = 300, 3600, 800
_RESULT_BYTES_A_CYCLE = 14  # of a consumer

# Pixels, filters and consumers. With a halo, 112 and 224 pixels are 14 and 28 rows.
TILES = (
    *((pixels, 64, "pingpong") for pixels in (256, 224, 128, 64)),
    *((pixels, 128, "pingpong") for pixels in (192, 128, 112, 64)),
    *((pixels, 128, "cooperative") for pixels in (256, 224)),
    *((pixels, 256, "cooperative") for pixels in (128, 112)),
)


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
            config = config._replace(stages=stages)
            found.append((_cycles(conv, config, tiled, device), config))
    if not found:
        raise ValueError(
            f"kernel 'hopper' cannot use {dict(settings)} here. It takes the tile_m, tile_n and consumers in "
            f"{list(TILES)}; box=tap, or at stride 1 box=halo; and from 2 stages up to what shared memory holds"
        )
    return [config for _, config in sorted(found, key=lambda one: one[0])]


@functools.cache
def _boxes(pixels: int) -> list[Box]:
    """Squares come first, since they share the most input among their taps."""
    sides = [side for side in range(1, pixels + 1) if pixels % side == 0]
    boxes = [(pixels // (rows * cols), rows, cols) for rows in sides for cols in sides if pixels % (rows * cols) == 0]
    return sorted(boxes, key=lambda box: (box[0], abs(box[1] - box[2])))


def _cycles(conv: Convolution, config: HopperConfig, tiled: Tiling, device: Device) -> float:
    """Of the busiest SM. A step is bound by the tensor cores, by the rate of its loads, or by their latency."""
    itemsize, area = conv.x.dtype.itemsize, config.tile_m * config.tile_n
    inputs = tiled.input_bytes / math.prod(tiled.held) / _INPUT_BYTES_A_CYCLE
    loads = (inputs + config.tile_n * LINE / _WEIGHT_BYTES_A_CYCLE) * min(1, tiled.tiles / device.sms)
    loads += (config.tile_n - conv.filters / tiled.filter_tiles) * _MISSING_FILTER_CYCLES
    step = max(area / _PRODUCTS_A_CYCLE, loads, _LOAD_CYCLES / config.stages, _LEAST_STEP_CYCLES)
    step += loads / 20  # of two that tie, the one that loads less draws less power

    # Consumers that take turns hide every epilogue but the last.
    waves, epilogue = ceil_div(tiled.tiles, device.sms), area * itemsize / _RESULT_BYTES_A_CYCLE
    epilogues = waves * epilogue / 2 if config.consumers == "cooperative" else epilogue
    return waves * (conv.taps * ceil_div(conv.channels * itemsize, LINE) * step + _TILE_CYCLES) + epilogues
