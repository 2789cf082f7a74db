"""The settings of the Hopper GEMM, and what follows from them."""

from typing import NamedTuple

from warpsmith.ops._layout.rounding import ceil_div
from warpsmith.ops.gemm.shared.config import BARRIER_BYTES
from warpsmith.runtime.device import Device

SUBTILE_BYTES = 8192
MOST_CLUSTER_BLOCKS = 8

# For each arrangement of consumers: its warpgroups, the sides that it takes along wgmma's M, and a thread's most sums.
ARRANGEMENTS = {
    "single": (1, (64, 128), 208),
    "cooperative": (2, (128, 256), 208),
    "triple": (3, (192,), 120),
    "pingpong": (2, (64, 128), 208),
}


class HopperConfig(NamedTuple):
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    consumers: str  # "single", "cooperative", "triple" or "pingpong": see kernel.cuh
    split_k: int = 1
    order: str = "m"
    band: int = 8
    cluster_m: int = 1  # blocks, whose tiles lie along M and share their loads of B
    cluster_n: int = 1
    join: str = "kernel"  # what adds the slices of K: a second "kernel", a "cluster", or "stream" for stream-K

    @property
    def warpgroups(self) -> int:
        return ARRANGEMENTS[self.consumers][0]

    @property
    def swapped(self) -> bool:
        """Swap-AB: whether B is wgmma's M operand, which suits any tile whose own M side wgmma cannot take."""
        return self.tile_m not in ARRANGEMENTS[self.consumers][1]

    @property
    def mma_m(self) -> int:
        """The tile's side along wgmma's M."""
        return self.tile_n if self.swapped else self.tile_m

    @property
    def mma_n(self) -> int:
        """And along its N."""
        return self.tile_m if self.swapped else self.tile_n

    @property
    def rows(self) -> int:
        """The part of `mma_m` that one warpgroup holds."""
        return self.mma_m if self.consumers == "pingpong" else self.mma_m // self.warpgroups

    @property
    def accumulators(self) -> int:
        """Of a thread."""
        return self.rows * self.mma_n // 128

    @property
    def free_registers(self) -> int:
        """Those of a thread in which a rounded tile can wait, to be stored while the next is multiplied."""
        is_whole = self.split_k == 1 and self.join != "stream"
        if self.consumers not in ("cooperative", "triple") or not is_whole:
            return 0
        return max(0, ARRANGEMENTS[self.consumers][2] - self.accumulators)

    @property
    def cluster_k(self) -> int:
        return self.split_k if self.join == "cluster" else 1

    @property
    def cluster_blocks(self) -> int:
        return self.cluster_m * self.cluster_n * self.cluster_k

    def stage_bytes(self, itemsize: int) -> int:
        """Each operand's tile starts on 1024 bytes, where the swizzle's pattern does."""
        return sum(ceil_div(side * self.tile_k * itemsize, 1024) * 1024 for side in (self.tile_m, self.tile_n))

    @property
    def inbox_bytes(self) -> int:
        """Where a block receives the sums of the others, if a cluster splits K: see join.cuh."""
        return ceil_div(self.warpgroups, self.cluster_k) * (self.cluster_k - 1) * self.rows * self.mma_n * 4

    @property
    def stagers(self) -> int:
        """The warpgroups that need buffers of their own to stage subtiles: see STAGING_SHARERS in kernel.cuh.

        If K turns out too short to split, the inbox's room must serve for the others.
        """
        return ceil_div(self.warpgroups, 2) if self.inbox_bytes >= SUBTILE_BYTES else self.warpgroups

    def spare_bytes(self, itemsize: int, device: Device) -> int:
        """The shared memory that is left for staging subtiles."""
        return device.shared_bytes - BARRIER_BYTES - self.inbox_bytes - self.stages * self.stage_bytes(itemsize)

    def most_stages(self, itemsize: int, device: Device) -> int:
        """Those that leave room to stage subtiles."""
        spare = self.spare_bytes(itemsize, device) - self.stagers * SUBTILE_BYTES
        return self.stages + spare // self.stage_bytes(itemsize)

    def refusal(self, itemsize: int, device: Device) -> str | None:
        _, sides, most_accumulators = ARRANGEMENTS[self.consumers]
        if self.mma_m not in sides:
            return f"one side of a {self.consumers} tile must be {' or '.join(map(str, sides))}"
        if self.mma_n > 256 or self.mma_n % 8:
            return "a tile's side must be a multiple of 8, and at most 256"
        if self.accumulators > most_accumulators:
            return "the accumulators do not fit in a warpgroup's registers"
        if self.tile_k not in (16, 32, 64, 128, 256):
            return "tile_k must be a power of two from 16 to 256"
        if not 2 <= self.stages <= 16:
            return "stages must be from 2 to 16"
        if self.cluster_blocks > MOST_CLUSTER_BLOCKS:
            return f"a cluster has at most {MOST_CLUSTER_BLOCKS} blocks"
        if self.join not in ("kernel", "cluster", "stream"):
            return "join must be kernel, cluster or stream"
        if self.join == "stream" and self.split_k > 1:
            return "stream-K chooses its own slices, so split_k must be 1"
        if self.cluster_k > 1 and self.consumers == "pingpong":
            return "a cluster that splits K has one tile, which two consumers cannot take in turn"
        if self.stages > self.most_stages(itemsize, device):
            what = "the stages and the sums of a cluster's slices" if self.cluster_k > 1 else "the stages"
            return f"{what} do not fit in the {device.shared_bytes} bytes of shared memory"
        return None
