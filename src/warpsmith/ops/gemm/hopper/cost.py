"""A small model of where the Hopper GEMM's time goes. It takes arrays, and so prices many configs at once.

It only has to rank. `scripts/fit_cost_models.py` measures configs on random shapes, and fits RATES and POWER to them.
"""

from typing import Any, NamedTuple

import numpy as np

from warpsmith.ops.gemm.hopper.epilogue import DIRECT_SIDE
from warpsmith.runtime.device import H100, Device


class Features(NamedTuple):
    """What the model knows of a problem. Sizes are rounded up, so that near shapes share one choice."""

    batch: int
    m: int
    n: int
    depth: int  # K in bytes
    itemsize: int
    out_itemsize: int
    a_pitch: int  # the alignment of rows in bytes, negative if they run along M or N rather than K
    b_pitch: int
    heavy_epilogue: int  # 0 if it only stores, 1 if it computes too, and 2 if it takes the elements one by one
    by_rows: bool  # whether tiles that take several waves go in bands of rows

    @property
    def transposed(self) -> tuple[bool, bool]:
        """Whether A and B run across K."""
        return self.a_pitch < 0, self.b_pitch < 0


class Table(NamedTuple):
    """Configs, as an array for each of their properties."""

    tile_m: Any
    tile_n: Any
    mma_n: Any
    step_bytes: Any
    stages: Any
    warpgroups: Any
    pingpong: Any
    cluster_m: Any
    cluster_n: Any
    cluster_k: Any
    slices: Any  # that a second kernel adds
    stream: Any
    inbox_bytes: Any
    kept: Any  # the share of a 16-bit tile that can wait in registers

    def take(self, rows: Any) -> "Table":
        return Table(*[column[rows] for column in self])


class Rates(NamedTuple):
    """In microseconds and megabytes, but for the ratios."""

    launch: float = 5.32
    cluster_launch: float = 0.256
    cluster_block: float = 0.029  # for each of its blocks
    cycle: float = 0.000549  # of the tensor cores
    shared: float = 1.61  # for each MB that passes through an SM's shared memory, from TMA or to wgmma
    shallow: float = 1.01  # how much longer a step takes with only three stages
    shallow_off_sector: float = 1.03  # and more still, if rows that run along K start off a 32-byte sector
    l2: float = 0.11  # for each MB that all the SMs load
    crowding: float = 0.739  # the power by which that time follows the number of busy SMs
    apart: float = 0.351  # the share of a GPC's repeated requests that still go to L2, in one wave
    drift: float = 0.108  # how fast that share nears 1 with each further wave, as the blocks fall out of step
    off_line_alone: float = 1.7  # how much more requests count if rows start off a 128-byte line
    off_line: float = 1.17  # the same, in a cluster
    across: float = 1.04  # and when clusters lie across the bands
    latency: float = 1.29  # of a load from memory, which the stages share among them
    landing: float = 7.54  # for each MB that lands in one SM
    tma: float = 6.94  # for each MB that one SM asks for
    missing: float = 24.5  # and for each MB of zeros that TMA makes up for rows beyond the matrix
    off_sector: float = 2.78  # how much more TMA takes for a row that starts off a 32-byte sector
    narrow_box: float = 2.56  # or for a transposed operand that comes in boxes of less than 128 bytes
    memory: float = 1.11  # the time of the bytes, over that at the memory's peak rate
    reread: float = 0.0442  # more, for bytes that several clusters read, since each half of L2 then wants a copy
    write: float = 0.632  # less, for the result, much of which is still in L2 at the end
    memory_sms: float = 0.0882  # how much longer that takes when few SMs load: 1 + this over their number
    next_tile: float = 0.197  # the gap between two tiles that one warpgroup takes
    store: float = 34.0  # for each MB of a tile
    staged_store: float = 1.22  # how much longer that takes where TMA cannot store it
    lone_store: float = 1.15  # how much longer that takes one warpgroup than several
    heavy_store: float = 2.03  # how much longer that takes with a heavy epilogue
    hidden_store: float = 0.0755  # the share of it that shows in pingpong
    kept_store: float = 0.569  # and of what waits for the next main loop
    sum_launch: float = 2.91  # the second kernel of split-K
    sum: float = 0.193  # for each MB of its partial sums
    join: float = 0.0217  # in a cluster
    send: float = 13.6  # for each MB that a block receives there
    stream: float = 9.85
    stream_sum: float = 10.8  # for each MB of sums that a block of stream-K sends or adds
    stream_step: float = 1.1  # how much slower its steps are, as the blocks no longer read the same part of K
    multiply_edge: float = 1.75  # see `_slower`, for these three
    load_edge: float = 9.81
    memory_edge: float = 4.47


class Power(NamedTuple):
    """How much longer a step takes at the power limit, where whatever uses energy lowers the clock."""

    cycle: float = 4.86e-05  # of the tensor cores
    shared: float = 0.607  # for each MB that passes through an SM's shared memory
    l2: float = 0.399  # and for each that it loads


RATES, POWER, COOL = Rates(), Power(), Power(0, 0, 0)
MOST_STREAM_SLICES = 4  # of one tile, whose last worker adds the others' sums one after another
_STREAM_MARGIN = 1.02  # a smaller gain is within the model's error, and not worth a workspace and another launch
_STREAM_OPERANDS = 3  # times L2: the most that the last wave may read, if each worker is at another K
_LAST_RESORT = 1000
_POWER_LIMITED = 4e10  # M x N x K in bytes, or about 50 microseconds: a model with larger products keeps a GPU there
_GPC_SIDE = 4  # a GPC has about the square of this many SMs


def resident_clusters(blocks: Any, device: Device) -> Any:
    """How many run at once. A cluster must lie within a GPC, and those have an even but unequal number of SMs."""
    usable = np.where(blocks <= 2, device.sms, np.where(blocks % 4, device.sms * 4 // 5, device.sms * 10 // 11))
    return np.maximum(1, np.where(blocks == 3, device.sms * 8 // 9, usable) // blocks)


def price(features: Features, table: Table, device: Device) -> Any:
    """A call takes the lowest. Split-K's partial sums must fit in L2, which also bounds the memory that they take."""
    partial_bytes = (table.slices > 1) * table.slices * (4.0 * features.batch * features.m * features.n)
    factor = np.where(partial_bytes > device.l2_bytes, _LAST_RESORT, np.where(table.stream, _STREAM_MARGIN, 1))
    return estimate(features, table, device) * factor


def estimate(features: Features, table: Table, device: Device, rates: Rates = RATES, power: Power = POWER) -> Any:
    """Microseconds from a cold L2."""
    batch, m, n, depth, _, out_itemsize, _, _, heavy_epilogue, _ = features
    blocks = table.cluster_m * table.cluster_n * table.cluster_k
    workers = resident_clusters(blocks, device)
    patches_m, patches_n = np.ceil(m / (table.tile_m * table.cluster_m)), np.ceil(n / (table.tile_n * table.cluster_n))
    units = batch * patches_m * patches_n * table.slices
    waves = np.ceil(units / workers)
    last_wave = units / workers - (waves - 1)  # how full it is
    is_streamed = table.stream & (last_wave < 1)
    busy_sms = np.minimum(np.where(is_streamed, MOST_STREAM_SLICES, 1) * units, workers) * blocks

    # The main loops.
    steps = np.ceil(np.ceil(depth / table.step_bytes) / (table.slices * table.cluster_k))
    # A wave that is over half full is dealt out unevenly. Its workers then read the same operands at different times.
    operands = 2 * np.sqrt(last_wave * device.sms * table.tile_m * table.tile_n) * depth
    misses_l2 = (last_wave > 0.5) & (operands > _STREAM_OPERANDS * device.l2_bytes)
    tail = np.where(is_streamed & ~misses_l2, np.maximum(last_wave, 1 / MOST_STREAM_SLICES) * rates.stream_step, 1)
    step = _step_time(features, table, busy_sms, waves + is_streamed, device, rates, power)
    products = (waves - 1 + tail) * steps * step

    # The epilogues, all but the last of which pingpong hides.
    tile = table.tile_m * table.tile_n / 1e6
    store = rates.store * tile * np.where(table.slices > 1, 4, out_itemsize * rates.heavy_store**heavy_epilogue)
    store *= np.where(table.pingpong | (table.warpgroups == 1), rates.lone_store, 1)
    is_direct = (table.slices * table.cluster_k == 1) & ~table.stream & (table.mma_n >= DIRECT_SIDE)
    store *= np.where(is_direct, 1, rates.staged_store)
    stores = (waves - 1) * store
    kept = table.kept * (out_itemsize == 2 and not heavy_epilogue)
    in_turn = products + stores * (1 - kept + kept * rates.kept_store) + (waves - 1) * rates.next_tile
    busy = np.where(
        table.pingpong, _slower(rates.multiply_edge, products, stores) + rates.hidden_store * stores, in_turn
    )

    bandwidth = device.bandwidth or H100.bandwidth  # a GPU may report no memory clock
    reads = m * (1 + rates.reread * (1 - 1 / patches_n)) + n * (1 + rates.reread * (1 - 1 / patches_m))
    memory = batch * (reads * depth + m * n * out_itemsize * rates.write) / bandwidth * 1e6
    memory *= rates.memory * (1 + rates.memory_sms / busy_sms)
    joining = (table.slices > 1) * (rates.sum_launch + rates.sum * table.slices * batch * m * n * 4 / 1e6)
    joining += (table.cluster_k > 1) * waves * (rates.join + rates.send * table.inbox_bytes / 1e6)
    joining += (table.cluster_k > 1) * (waves - 1) * rates.launch / 2  # such blocks are not persistent
    joining += is_streamed * (rates.stream + rates.stream_sum * tile * 4 * (1 + 1 / tail))
    return _start(blocks, rates) + _slower(rates.memory_edge, busy, memory) + store + joining


class Floor:
    """Less than `price`, and far quicker to find. It counts the launch, the steps, one store and the memory's time.

    What does not depend on the problem is worked out once, in floats, which NumPy divides several at a time.
    """

    def __init__(self, table: Table, device: Device) -> None:
        blocks = table.cluster_m * table.cluster_n * table.cluster_k
        self.patch_m, self.patch_n = 1.0 * table.tile_m * table.cluster_m, 1.0 * table.tile_n * table.cluster_n
        self.slices, self.workers = 1.0 * table.slices, 1.0 * resident_clusters(blocks, device)
        self.step_bytes = 1.0 * table.step_bytes * table.slices * table.cluster_k  # of all the slices together
        self.streams = np.flatnonzero(table.stream)
        multiply, latency, self.heat = _in_the_sm(table, RATES, POWER)
        self.step = _slower(RATES.load_edge, multiply, latency)
        self.store = RATES.store * table.tile_m * table.tile_n / 1e6
        self.sums = (table.slices > 1) * RATES.sum * table.slices * 4 / 1e6
        self.fixed = (
            _start(blocks, RATES) + (table.slices > 1) * RATES.sum_launch + RATES.send * table.inbox_bytes / 1e6
        )
        self.byte = 1e6 * RATES.memory / (device.bandwidth or H100.bandwidth)

    def __call__(self, features: Features) -> Any:
        batch, m, n, depth, _, out_itemsize, *_ = features
        filled = batch * np.ceil(m / self.patch_m) * np.ceil(n / self.patch_n) * self.slices / self.workers
        waves = np.ceil(filled)
        streamed = filled[self.streams]
        products = np.ceil(depth / self.step_bytes) * (self.step + _at_the_limit(features) * self.heat)
        fixed = self.fixed + out_itemsize * self.store + batch * m * n * self.sums
        fixed[self.streams] += RATES.stream * (streamed < waves[self.streams])
        waves[self.streams] = streamed
        memory = batch * ((m + n) * depth + m * n * out_itemsize * RATES.write) * self.byte
        return fixed + np.maximum(waves * products, memory)


def _start(blocks: Any, rates: Rates) -> Any:
    return rates.launch + (rates.cluster_launch + rates.cluster_block * blocks) * (blocks > 1)


def _in_the_sm(table: Table, rates: Rates, power: Power) -> tuple[Any, Any, Any]:
    """Of a step: the time to multiply, its share of a load's latency, and what the power limit adds for its work."""
    tile = table.tile_m * table.tile_n
    cycles = tile * table.step_bytes / 4096
    shared = (tile * (1 / 64 + 1 / table.mma_n) + table.tile_m + table.tile_n) * (table.step_bytes / 1e6)
    multiply = _slower(rates.multiply_edge, rates.cycle * cycles, rates.shared * shared)
    return multiply, rates.latency / (table.stages - 1), power.cycle * cycles + power.shared * shared


def _at_the_limit(features: Features) -> Any:
    """From 0 to 1: how far the power limit sets the clock."""
    work = features.batch * features.m * features.n * (features.depth / _POWER_LIMITED)
    return work / (1 + work)


def _step_time(
    features: Features, table: Table, busy_sms: Any, waves: Any, device: Device, rates: Rates, power: Power
) -> Any:
    """The slowest of the tensor cores, shared memory, and the loads' latency and bandwidth."""
    tile_m, tile_n, step_megabytes = table.tile_m, table.tile_n, table.step_bytes / 1e6
    is_alone = table.cluster_m * table.cluster_n * table.cluster_k == 1
    apart = 1 - (1 - rates.apart) / (1 + rates.drift * (waves - 1))
    tma = landing = from_l2 = 0
    for side, size, pitch, sharers, other_tiles in (
        (tile_m, features.m, features.a_pitch, table.cluster_n, np.ceil(features.n / tile_n)),
        (tile_n, features.n, features.b_pitch, table.cluster_m, np.ceil(features.m / tile_m)),
    ):
        rows, own = np.minimum(side, size), step_megabytes / sharers  # of each row, that this SM loads
        tma += (
            rates.tma * rows * _row_cost(pitch, side * features.itemsize, rates) + rates.missing * (side - rows)
        ) * own
        landing += rates.landing * rows * step_megabytes
        # A GPC fetches a line once for all its SMs that ask at about the same time. Lone blocks fill one GPC after
        # another, so it has a square of neighbouring tiles. Clusters are dealt out among the GPCs.
        requests = np.where(is_alone, apart + (1 - apart) / np.minimum(other_tiles, _GPC_SIDE), 1)
        if abs(pitch) < 128:
            requests = requests * np.where(is_alone, rates.off_line_alone, rates.off_line)
        from_l2 += rows * own * requests
    is_across = table.cluster_n > table.cluster_m if features.by_rows else table.cluster_m > table.cluster_n
    from_l2 *= (
        device.sms * (busy_sms / device.sms) ** rates.crowding * np.where(is_across & (waves > 1), rates.across, 1)
    )

    multiply, latency, heat = _in_the_sm(table, rates, power)
    is_off_sector = 0 < features.a_pitch < 32 or 0 < features.b_pitch < 32
    shallow = np.where(table.stages > 3, 1, rates.shallow * rates.shallow_off_sector**is_off_sector)
    step = _slower(rates.load_edge, multiply, latency, landing, tma, rates.l2 * from_l2) * shallow
    return step + _at_the_limit(features) * (heat + power.l2 * from_l2 / device.sms)


def _row_cost(pitch: int, tile_bytes: Any, rates: Rates) -> Any:
    cost = 1.0 if abs(pitch) >= 32 else rates.off_sector
    return cost if pitch > 0 else np.where(tile_bytes % 128, cost * rates.narrow_box, cost)


def _slower(edge: float, *times: Any) -> Any:
    """A maximum that is soft, since limits that are close never overlap perfectly. A larger `edge` makes it harder."""
    return sum(time**edge for time in times) ** (1 / edge)
