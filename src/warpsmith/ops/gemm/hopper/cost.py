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
    heavy_epilogue: bool  # it does more than store whole vectors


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


class Rates(NamedTuple):
    """In microseconds and megabytes, but for the ratios."""

    launch: float = 4.5
    cluster_launch: float = 0.3
    cycle: float = 1 / 1755  # of the tensor cores
    step: float = 0.01  # the barriers
    l2_power: float = 1.0  # for each MB that a step loads, when every SM is loading: traffic lowers the clock
    l2: float = 0.18  # for each MB that all the SMs load
    fill: float = 14.0  # for each MB that reaches one SM
    latency: float = 1.0  # of a load from memory, which the stages share among them
    missing_row: float = 3.1  # TMA's extra cost for a row beyond the matrix, in real rows
    off_line: float = 1.6  # the cost of a row that starts off a 128-byte line
    off_sector: float = 3.7  # or off a 32-byte sector
    memory_efficiency: float = 0.92
    store: float = 20.0  # for each MB of a tile
    heavy_store: float = 2.5  # how much longer that takes with a heavy epilogue
    sum_launch: float = 2.5  # the second kernel of split-K
    sum: float = 0.31  # for each MB of its partial sums
    join: float = 1.0  # in a cluster
    stream: float = 4.0


RATES = Rates()


def resident_clusters(blocks: Any, device: Device) -> Any:
    """How many run at once. A cluster must lie within a GPC, and those have an even but unequal number of SMs."""
    return np.maximum(1, np.where(blocks <= 2, device.sms, device.sms * 10 // 11) // blocks)


def estimate(features: Features, table: Table, device: Device, rates: Rates = RATES) -> Any:
    """Microseconds from a cold L2."""
    batch, m, n, depth, itemsize, out_itemsize, a_pitch, b_pitch, heavy_epilogue = features
    tile_m, tile_n, step_bytes = table.tile_m, table.tile_n, table.step_bytes
    blocks = table.cluster_m * table.cluster_n * table.cluster_k
    workers = resident_clusters(blocks, device)
    units = batch * np.ceil(m / (tile_m * table.cluster_m)) * np.ceil(n / (tile_n * table.cluster_n)) * table.slices
    waves = np.ceil(units / workers)
    steps = np.ceil(np.ceil(depth / step_bytes) / (table.slices * table.cluster_k))
    all_steps = np.where(table.stream, units / workers, waves) * steps
    busy_sms = np.where(table.stream, workers, np.minimum(units, workers)) * blocks

    cycles = tile_m * tile_n / table.mma_n / 64 * step_bytes / 32 * np.maximum(table.mma_n / 2, 16 + table.mma_n / 4)
    a_cost, b_cost = _row_cost(a_pitch, tile_m * itemsize, rates), _row_cost(b_pitch, tile_n * itemsize, rates)
    from_l2 = np.minimum(tile_m, m) * a_cost / table.cluster_n + np.minimum(tile_n, n) * b_cost / table.cluster_m
    from_l2 *= step_bytes / 1e6
    missing = np.maximum(0, tile_m - m) + np.maximum(0, tile_n - n)
    filled = (tile_m + tile_n + rates.missing_row * missing) * step_bytes / 1e6
    multiply = rates.step + rates.cycle * cycles + rates.l2_power * from_l2 * busy_sms / device.sms
    load = _slower(_slower(rates.latency / (table.stages - 1), rates.fill * filled), rates.l2 * from_l2 * busy_sms)
    products = all_steps * _slower(multiply, load)

    is_partial = (table.slices > 1) | (table.cluster_k > 1)
    store = rates.store * tile_m * tile_n / 1e6
    store *= np.where(is_partial, 4, out_itemsize * (rates.heavy_store if heavy_epilogue else 1))
    store *= np.where(table.pingpong | (table.warpgroups == 1), 1.5, 1)
    stores = (waves - 1) * store
    busy = np.where(table.pingpong, np.maximum(products, stores), products + stores)
    bandwidth = device.bandwidth or H100.bandwidth  # a GPU may report no memory clock
    memory = batch * ((m + n) * depth + m * n * out_itemsize) / (bandwidth * rates.memory_efficiency) * 1e6
    joining = (table.slices > 1) * (rates.sum_launch + rates.sum * table.slices * batch * m * n * 4 / 1e6)
    joining += (table.cluster_k > 1) * rates.join * waves + table.stream * rates.stream
    return rates.launch + (blocks > 1) * rates.cluster_launch + _slower(busy, memory) + store + joining


def _row_cost(pitch: int, tile_bytes: Any, rates: Rates) -> Any:
    alignment = pitch if pitch > 0 else np.gcd(pitch, tile_bytes)
    return np.where(alignment == 128, 1.0, np.where(alignment >= 32, rates.off_line, rates.off_sector))


def _slower(one: Any, other: Any) -> Any:
    """A maximum that is soft, since two limits that are close never overlap perfectly."""
    return np.sqrt(np.hypot(one * one, other * other))
