"""A small model of where the Hopper GEMM's time goes. It takes arrays, and so prices many configs at once.

It only has to rank. `scripts/fit_gemm_model.py` measures configs on random shapes, and fits RATES to them.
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

    launch: float = 5.2
    cluster_launch: float = 0.1  # for each doubling of the blocks
    cycle: float = 0.000585  # of the tensor cores
    shared: float = 2.6  # for each MB that passes through an SM's shared memory, from TMA or to wgmma
    step: float = 0.002  # the barriers
    lone_step: float = 0.002  # more, when no second warpgroup covers for them
    shallow: float = 1.05  # how much longer a step takes with only three stages
    l2_power: float = 0.8  # for each MB that a step loads, when every SM is loading: traffic lowers the clock
    idle_power: float = 0.178  # and the share of the idle SMs' time that the others win back, once power is the limit
    l2: float = 0.0942  # for each MB that all the SMs load
    fill: float = 4.59  # for each MB that reaches one SM
    latency: float = 0.953  # of a load from memory, which the stages share among them
    missing_row: float = 5.27  # TMA's extra cost for a row beyond the matrix, in real rows
    off_line: float = 1.17  # the cost of a row that starts off a 128-byte line
    off_sector: float = 1.6  # or off a 32-byte sector
    narrow_box: float = 1.24  # or of a transposed operand that comes in boxes of less than 128 bytes
    memory: float = 1.03  # the time of the bytes, over that at the memory's peak rate
    memory_sms: float = 1.0  # how much longer that takes when few SMs load: 1 + this over their number
    next_tile: float = 0.245  # the gap between two tiles that one warpgroup takes
    store: float = 20.0  # for each MB of a tile, shared among the warpgroups that hold it
    heavy_store: float = 1.6  # how much longer that takes with a heavy epilogue
    hidden_store: float = 0.02  # the share of it that shows in pingpong
    sum_launch: float = 2.15  # the second kernel of split-K
    sum: float = 0.448  # for each MB of its partial sums
    join: float = 0.7  # in a cluster
    send: float = 20.0  # for each MB that a block receives there
    stream: float = 3.0
    stream_sum: float = 13.6  # for each MB of sums that a block of stream-K sends or adds
    stream_step: float = 1.12  # how much slower its steps are, as the blocks no longer read the same part of K


RATES = Rates()
MOST_STREAM_SLICES = 4  # of one tile, whose last worker adds the others' sums one after another
_POWER_LIMITED = 100  # microseconds, about, after which the clock follows the power


def resident_clusters(blocks: Any, device: Device) -> Any:
    """How many run at once. A cluster must lie within a GPC, and those have an even but unequal number of SMs."""
    usable = np.where(blocks <= 2, device.sms, np.where(blocks % 4, device.sms * 4 // 5, device.sms * 10 // 11))
    return np.maximum(1, np.where(blocks == 3, device.sms * 8 // 9, usable) // blocks)


def estimate(features: Features, table: Table, device: Device, rates: Rates = RATES) -> Any:
    """Microseconds from a cold L2."""
    batch, m, n, depth, _, out_itemsize, _, _, heavy_epilogue = features
    blocks = table.cluster_m * table.cluster_n * table.cluster_k
    workers = resident_clusters(blocks, device)
    patches = np.ceil(m / (table.tile_m * table.cluster_m)) * np.ceil(n / (table.tile_n * table.cluster_n))
    units = batch * patches * table.slices
    waves = np.ceil(units / workers)
    last_wave = units / workers - (waves - 1)  # how full it is
    is_streamed = table.stream & (last_wave < 1)
    busy_sms = np.minimum(np.where(is_streamed, MOST_STREAM_SLICES, 1) * units, workers) * blocks

    # The main loops.
    steps = np.ceil(np.ceil(depth / table.step_bytes) / (table.slices * table.cluster_k))
    tail = np.where(is_streamed, np.maximum(last_wave, 1 / MOST_STREAM_SLICES) * rates.stream_step, 1)
    products = (waves - 1 + tail) * steps * _step_time(features, table, busy_sms, device, rates)
    idle = 1 - units * blocks / ((waves - 1 + tail) * device.sms)
    products *= 1 - rates.idle_power * idle * products / (products + _POWER_LIMITED)

    # The epilogues, all but the last of which pingpong hides.
    tile = table.tile_m * table.tile_n / 1e6
    store = rates.store * tile * np.where(table.slices > 1, 4, out_itemsize * rates.heavy_store**heavy_epilogue)
    store *= np.where(table.pingpong, 2, 2 / table.warpgroups)
    stores = (waves - 1) * store
    in_turn = products + stores + (waves - 1) * rates.next_tile
    busy = np.where(table.pingpong, _slower(products, stores) + rates.hidden_store * stores, in_turn)

    bandwidth = device.bandwidth or H100.bandwidth  # a GPU may report no memory clock
    memory = batch * ((m + n) * depth + m * n * out_itemsize) / bandwidth * 1e6
    memory *= rates.memory * (1 + rates.memory_sms / busy_sms)
    joining = (table.slices > 1) * (rates.sum_launch + rates.sum * table.slices * batch * m * n * 4 / 1e6)
    joining += (table.cluster_k > 1) * waves * (rates.join + rates.send * table.inbox_bytes / 1e6)
    joining += (table.cluster_k > 1) * (waves - 1) * rates.launch / 2  # such blocks are not persistent
    joining += is_streamed * (rates.stream + rates.stream_sum * tile * 4 * (1 + 1 / tail))
    return rates.launch + np.log2(blocks) * rates.cluster_launch + _slower(busy, memory) + store + joining


def _step_time(features: Features, table: Table, busy_sms: Any, device: Device, rates: Rates) -> Any:
    """The slowest of the tensor cores, shared memory, and the loads' latency and bandwidth."""
    tile_m, tile_n, step_megabytes = table.tile_m, table.tile_n, table.step_bytes / 1e6
    a_cost = _row_cost(features.a_pitch, tile_m * features.itemsize, rates)
    b_cost = _row_cost(features.b_pitch, tile_n * features.itemsize, rates)
    rows_of_a, rows_of_b = np.minimum(tile_m, features.m), np.minimum(tile_n, features.n)
    from_l2 = (rows_of_a * a_cost / table.cluster_n + rows_of_b * b_cost / table.cluster_m) * step_megabytes
    missing = (tile_m - rows_of_a) / table.cluster_n + (tile_n - rows_of_b) / table.cluster_m
    filled = (tile_m + tile_n + rates.missing_row * missing) * step_megabytes
    load = _slower(_slower(rates.latency / (table.stages - 1), rates.fill * filled), rates.l2 * from_l2 * busy_sms)

    cycles = tile_m * tile_n * table.step_bytes / 4096
    shared = (tile_m * tile_n * (1 / 64 + 1 / table.mma_n) + tile_m + tile_n) * step_megabytes
    multiply = _slower(rates.cycle * cycles, rates.shared * shared) + rates.l2_power * from_l2 * busy_sms / device.sms
    multiply += rates.step + rates.lone_step * (table.pingpong | (table.warpgroups == 1))
    return _slower(multiply, load) * np.where(table.stages > 3, 1, rates.shallow)


def _row_cost(pitch: int, tile_bytes: Any, rates: Rates) -> Any:
    cost = 1.0 if abs(pitch) == 128 else rates.off_line if abs(pitch) >= 32 else rates.off_sector
    return cost if pitch > 0 else np.where(tile_bytes % 128, cost * rates.narrow_box, cost)


def _slower(one: Any, other: Any) -> Any:
    """A maximum that is soft, since two limits that are close never overlap perfectly."""
    return np.sqrt(np.hypot(one * one, other * other))
