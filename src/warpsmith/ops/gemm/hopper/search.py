"""Finds the cheapest of ten thousand configs by pricing a few hundred: branch and bound.

A model whose batches vary in length meets new shapes at every step, and pricing every config would take the host
longer than the step takes the GPU. `cost.Floor` is a few array operations, and rules out nearly all of them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from warpsmith.ops.gemm.hopper.config import HopperConfig
from warpsmith.ops.gemm.hopper.cost import Features, Floor, Table, price
from warpsmith.runtime.device import Device

_LIKELY = 64  # pricing this many takes about as long as pricing one, and rules out most of the others


class Parts(NamedTuple):
    """The sizes that make up M or N, where each of them takes whole tiles."""

    heights: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()

    def padding(self, features: Features, table: Table) -> Features:
        """With an M or an N for each config."""
        m = sum(np.ceil(size / table.tile_m) * table.tile_m for size in self.heights) if self.heights else features.m
        n = sum(np.ceil(size / table.tile_n) * table.tile_n for size in self.widths) if self.widths else features.n
        return features._replace(m=m, n=n)


WHOLE = Parts()


class Candidates:
    """Configs to choose among on one device, with a row of the table for each."""

    def __init__(self, configs: list[HopperConfig], table: Table, device: Device) -> None:
        self.configs, self.table, self.device = configs, table, device
        self.floor = Floor(table, device)

    def where(self, allows: Callable[[HopperConfig], bool]) -> "Candidates":
        rows = np.flatnonzero([allows(one) for one in self.configs])
        return Candidates([self.configs[row] for row in rows], self.table.take(rows), self.device)

    def cheapest(self, features: Features, parts: Parts = WHOLE) -> HopperConfig:
        """The first of those that `price` puts lowest."""
        floors = self.floor(parts.padding(features, self.table))
        last = min(_LIKELY, len(floors) - 1)
        reach = np.partition(floors, last)[last]
        while True:  # at most twice, since pricing more can only lower the best
            rows = np.flatnonzero(floors <= reach)
            table = self.table.take(rows)
            prices = price(parts.padding(features, table), table, self.device)
            if (best := prices.min()) <= reach:
                return self.configs[rows[prices.argmin()]]
            reach = best

    def ranked(self, features: Features) -> list[HopperConfig]:
        """All of them, the cheapest first."""
        return [self.configs[row] for row in np.argsort(price(features, self.table, self.device), kind="stable")]


def tabulate(configs: Sequence[HopperConfig], itemsize: int) -> Table:
    rows = [
        Table(
            tile_m=one.tile_m,
            tile_n=one.tile_n,
            mma_n=one.mma_n,
            step_bytes=one.tile_k * itemsize,
            stages=one.stages,
            warpgroups=one.warpgroups,
            pingpong=one.consumers == "pingpong",
            cluster_m=one.cluster_m,
            cluster_n=one.cluster_n,
            cluster_k=one.cluster_k,
            slices=one.split_k // one.cluster_k,
            stream=one.join == "stream",
            inbox_bytes=one.inbox_bytes,
            kept=min(1, 2 * one.free_registers / one.accumulators),
        )
        for one in configs
    ]
    return Table(*map(np.array, zip(*rows, strict=True)))
