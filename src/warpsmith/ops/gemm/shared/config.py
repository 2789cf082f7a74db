"""The settings of the GEMM kernels. Their names and meanings may change between releases."""

from typing import Any, NamedTuple

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops.gemm.problem import GemmProblem
from warpsmith.runtime.device import Device
from warpsmith.runtime.kernel import Settings

BARRIER_BYTES = 1024  # of shared memory, set aside for barriers and Triton's own use
_BAND = 1024  # rows or columns: with 132 blocks running, a patch this wide is about as long
_LEAST_STEPS, _MOST_SLICES = 4, 32


class PortableConfig(NamedTuple):
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    warps: int
    split_k: int = 1
    order: str = "m"  # "m": bands of tile rows, each swept along N; "n": bands of columns, swept along M
    band: int = 8  # tiles across a band

    def refusal(self) -> str | None:
        if any(side not in (16, 32, 64, 128, 256) for side in self[:3]):
            return "each side of a tile must be a power of two from 16 to 256"
        if self.warps not in (1, 2, 4, 8, 16):
            return "warps must be a power of two up to 16"
        return "stages must be at most 8" if self.stages > 8 else None


class VariantConfig(NamedTuple):
    """Of the kernels for split float32 and for quantized operands."""

    tile_m: int
    tile_n: int
    stages: int
    split_k: int = 1
    order: str = "m"
    band: int = 8

    @property
    def tile_k(self) -> int:
        """The step at which scales may change, and at which fp8 sums must be promoted."""
        return 128


Config = PortableConfig | VariantConfig


def count_tiles(problem: GemmProblem, config: Any) -> int:
    return problem.batch * ceil_div(problem.m, config.tile_m) * ceil_div(problem.n, config.tile_n)


def slices_to_fill(problem: GemmProblem, config: Any, device: Device, steps: int) -> int:
    """As many as give each SM a unit of work, while each slice is long enough to repay the second kernel."""
    return max(1, min(device.sms // max(1, count_tiles(problem, config)), steps // _LEAST_STEPS, _MOST_SLICES))


def raster(problem: GemmProblem, tile_m: int, tile_n: int, settings: Settings) -> dict[str, Any]:
    """The order and band. Every band sweeps the whole of one operand, so let that be the smaller, if one is."""
    # Where the two are alike, bands of rows measure faster, unless the output is unaligned.
    by_rows = problem.n <= problem.m or (problem.out.aligned and (problem.n < 2 * problem.m or problem.m <= _BAND))
    order = settings.get("order", "m" if by_rows else "n")
    if order not in ("m", "n"):
        raise ValueError(f"order must be m or n, got {order!r}")
    band = _BAND * (2 if problem.a.dtype.itemsize == 1 else 1)  # L2 holds twice as many rows of bytes
    return {"order": order, "band": settings.get("band", band // (tile_m if order == "m" else tile_n))}


def schedule_variations(config: Any) -> list[Settings]:
    """Other orders and splits, most of which run the code that `config` has already compiled."""
    orders: list[Settings] = [{"order": order, "band": band} for order in "mn" for band in (1, 2, 4, 8, 16)]
    splits = {1, config.split_k // 2, config.split_k - 1, config.split_k + 1, 2 * config.split_k}
    return orders + [{"split_k": split} for split in sorted(splits) if split > 0]
