"""A small model of where the Hopper GEMM's time goes. It takes arrays, and so prices many configs at once.

It only has to rank. `scripts/fit_cost_models.py` measures configs on random shapes, and fits RATES to them.
"""

from typing import Any, NamedTuple

import numpy as np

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


class Rates(NamedTuple):
    """In microseconds and megabytes, but for the ratios."""

    launch: float = 5.41
    warpgroup_launch: float = 0.0112  # for each consumer
    first_load: float = 0.347  # for each MB of the first stage, which nothing hides
    cluster_launch: float = 0.477
    cycle: float = 0.000598  # of the tensor cores
    shared: float = 3.27  # for each MB that passes through an SM's shared memory, from TMA or to wgmma
    step: float = 0.0146  # the barriers
    chain: float = 0.00416  # for each wgmma, if a lone warpgroup adds them all to one accumulator
    shallow: float = 1.01  # how much longer a step takes with only three stages
    shallow_off_sector: float = 1.03  # and more still, if its rows start off a 32-byte sector
    l2_power: float = 0.0204  # for each MB that a step loads, when every SM is loading: traffic lowers the clock
    idle_power: float = 0.448  # and the share of the idle SMs' time that the others win back, once power is the limit
    l2: float = 0.107  # for each MB that all the SMs load
    unison: float = 0.667  # the share of those that count when neighbouring SMs make them at the same time
    across: float = 1.08  # and how much more they count when clusters lie across the bands
    tma: float = 9.56  # for each MB that one SM asks for
    latency: float = 1.27  # of a load from memory, which the stages share among them
    missing: float = 49.7  # and for each MB of zeros that TMA makes up for rows beyond the matrix
    off_line: float = 1.22  # the cost of a row that starts off a 128-byte line
    off_sector: float = 2.05  # or off a 32-byte sector
    narrow_box: float = 1.81  # or of a transposed operand that comes in boxes of less than 128 bytes
    memory: float = 1.09  # the time of the bytes, over that at the memory's peak rate
    reread: float = 0.461  # more, for bytes that several clusters read, since each half of L2 then wants a copy
    write: float = 0.947  # less, for the result, much of which is still in L2 at the end
    memory_sms: float = 0.694  # how much longer that takes when few SMs load: 1 + this over their number
    next_tile: float = 0.027  # the gap between two tiles that one warpgroup takes
    store: float = 27.2  # for each MB of a tile
    lone_store: float = 1.07  # how much longer that takes one warpgroup than several
    heavy_store: float = 2.41  # how much longer that takes with a heavy epilogue
    hidden_store: float = 0.376  # the share of it that shows in pingpong
    sum_launch: float = 3.58  # the second kernel of split-K
    sum: float = 0.0188  # for each MB of its partial sums
    join: float = 0.508  # in a cluster
    send: float = 21.7  # for each MB that a block receives there
    stream: float = 3.87
    stream_sum: float = 16.3  # for each MB of sums that a block of stream-K sends or adds
    stream_step: float = 1.06  # how much slower its steps are, as the blocks no longer read the same part of K
    multiply_edge: float = 9.8  # see `_slower`, for these three
    load_edge: float = 8.7
    memory_edge: float = 4.01


RATES = Rates()
MOST_STREAM_SLICES = 4  # of one tile, whose last worker adds the others' sums one after another
_STREAM_MARGIN = 1.02  # a smaller gain is within the model's error, and not worth a workspace and another launch
_STREAM_OPERANDS = 3  # times L2: the most that the last wave may read, if each worker is at another K
_LAST_RESORT = 1000
_POWER_LIMITED = 100  # microseconds, about, after which the clock follows the power


def resident_clusters(blocks: Any, device: Device) -> Any:
    """How many run at once. A cluster must lie within a GPC, and those have an even but unequal number of SMs."""
    usable = np.where(blocks <= 2, device.sms, np.where(blocks % 4, device.sms * 4 // 5, device.sms * 10 // 11))
    return np.maximum(1, np.where(blocks == 3, device.sms * 8 // 9, usable) // blocks)


def price(features: Features, table: Table, device: Device) -> Any:
    """A call takes the lowest. Split-K's partial sums must fit in L2, which also bounds the memory that they take."""
    partial_bytes = (table.slices > 1) * table.slices * (4.0 * features.batch * features.m * features.n)
    factor = np.where(partial_bytes > device.l2_bytes, _LAST_RESORT, np.where(table.stream, _STREAM_MARGIN, 1))
    return estimate(features, table, device) * factor


def estimate(features: Features, table: Table, device: Device, rates: Rates = RATES) -> Any:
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
    step = _step_time(features, table, busy_sms, (waves == 1) & ~is_streamed, device, rates)
    products = (waves - 1 + tail) * steps * step
    idle = 1 - units * blocks / ((waves - 1 + tail) * device.sms)
    products *= 1 - rates.idle_power * idle * products / (products + _POWER_LIMITED)

    # The epilogues, all but the last of which pingpong hides.
    tile = table.tile_m * table.tile_n / 1e6
    store = rates.store * tile * np.where(table.slices > 1, 4, out_itemsize * rates.heavy_store**heavy_epilogue)
    store *= np.where(table.pingpong | (table.warpgroups == 1), rates.lone_store, 1)
    stores = (waves - 1) * store
    in_turn = products + stores + (waves - 1) * rates.next_tile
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
    start = (
        rates.launch
        + rates.cluster_launch * (table.cluster_m * table.cluster_n > 1)
        + rates.warpgroup_launch * np.where(table.pingpong, 1, table.warpgroups)
    )
    start += rates.first_load * (table.tile_m + table.tile_n) * table.step_bytes / 1e6
    return start + _slower(rates.memory_edge, busy, memory) + store + joining


def _step_time(features: Features, table: Table, busy_sms: Any, is_one_wave: Any, device: Device, rates: Rates) -> Any:
    """The slowest of the tensor cores, shared memory, and the loads' latency and bandwidth."""
    tile_m, tile_n, step_megabytes = table.tile_m, table.tile_n, table.step_bytes / 1e6
    a_cost = _row_cost(features.a_pitch, tile_m * features.itemsize, rates)
    b_cost = _row_cost(features.b_pitch, tile_n * features.itemsize, rates)
    rows_of_a, rows_of_b = np.minimum(tile_m, features.m), np.minimum(tile_n, features.n)
    own_a, own_b = step_megabytes / table.cluster_n, step_megabytes / table.cluster_m  # of each row, that this SM loads
    missing = (tile_m - rows_of_a) * own_a + (tile_n - rows_of_b) * own_b
    tma = rates.tma * (rows_of_a * own_a * a_cost + rows_of_b * own_b * b_cost) + rates.missing * missing
    latency = rates.latency / (table.stages - 1)

    # In one wave, the bands lie along the clusters, and the SMs of a GPC then ask for the other operand in unison.
    is_wide, is_tall = table.cluster_n > table.cluster_m, table.cluster_m > table.cluster_n
    from_l2 = rows_of_a * own_a * np.where(is_one_wave & ~is_wide, rates.unison, 1)
    from_l2 += rows_of_b * own_b * np.where(is_one_wave & is_wide, rates.unison, 1)
    from_l2 *= busy_sms * np.where(~is_one_wave & (is_wide if features.by_rows else is_tall), rates.across, 1)

    cycles = tile_m * tile_n * table.step_bytes / 4096
    shared = (tile_m * tile_n * (1 / 64 + 1 / table.mma_n) + tile_m + tile_n) * step_megabytes
    is_chain = (table.pingpong | (table.warpgroups == 1)) & (tile_m * tile_n == 64 * table.mma_n)
    multiply = (
        _slower(rates.multiply_edge, rates.cycle * cycles, rates.shared * shared)
        + rates.l2_power * from_l2 / device.sms
    )
    multiply += rates.step + rates.chain * table.step_bytes / 32 * is_chain
    is_off_sector = min(abs(features.a_pitch), abs(features.b_pitch)) < 32
    shallow = np.where(table.stages > 3, 1, rates.shallow * rates.shallow_off_sector**is_off_sector)
    return _slower(rates.load_edge, multiply, latency, tma, rates.l2 * from_l2) * shallow


def _row_cost(pitch: int, tile_bytes: Any, rates: Rates) -> Any:
    cost = 1.0 if abs(pitch) == 128 else rates.off_line if abs(pitch) >= 32 else rates.off_sector
    return cost if pitch > 0 else np.where(tile_bytes % 128, cost * rates.narrow_box, cost)


def _slower(edge: float, *times: Any) -> Any:
    """A maximum that is soft, since limits that are close never overlap perfectly. A larger `edge` makes it harder."""
    return sum(time**edge for time in times) ** (1 / edge)
