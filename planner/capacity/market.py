"""The GPUs that a company has and can rent, and the rent for the load that its own GPUs cannot take.

Load and capacity are counted in GPUs of the demand's type: one that is twice as fast counts as two.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fleet.choices import Purchase
from fleet.snapshot import PoolSnapshot
from planner.capacity.demand import Floats, load_of
from planner.models import LaunchRules
from planner.scheduling.snapshot import Snapshot
from planner.simulation.replay.workload import Arrival

MOST_LEVELS = 256
UNLIMITED = 2**30


@dataclass(frozen=True)
class Holding:
    """Own or committed GPUs, which are paid for whether or not they work. Times are months from the start."""

    pool: PoolSnapshot
    gpus: int
    hourly_price: float
    start: float = -np.inf
    end: float = np.inf

    def shares(self, months: int) -> Floats:
        """The part of each month in which it is there."""
        month = np.arange(months)
        return np.asarray(np.minimum(month + 1, self.end) - np.maximum(month, self.start)).clip(0, 1)


@dataclass(frozen=True)
class LoadCurve:
    """Levels of load, the part of each that cannot use spot GPUs, and the share of the time at each."""

    total: Floats
    without_spot: Floats
    weights: Floats

    @classmethod
    def of(cls, total: Floats, without_spot: Floats) -> Self:
        """Merge the slots into levels that are narrow both in load and in time."""
        order = np.argsort(total, kind="stable")
        total, without_spot, half = total[order], without_spot[order], MOST_LEVELS // 2
        rank = np.searchsorted(total, total) * half // len(total)
        level = rank + (total / max(total[-1], 1e-9) * half).astype(int)
        slots = np.bincount(level)
        sums = np.array([np.bincount(level, each)[slots > 0] for each in (total, without_spot)])
        slots = slots[slots > 0]
        return cls(sums[0] / slots, sums[1] / slots, slots / slots.sum())

    def scaled(self, factor: float) -> Self:
        return type(self)(self.total * factor, self.without_spot * factor, self.weights)

    @property
    def mean(self) -> float:
        return float(self.total @ self.weights)

    def served(self, capacity: float) -> float:
        """The mean load on that many GPUs."""
        return float(np.minimum(self.total, capacity) @ self.weights)


def loads_of(arrivals: Sequence[Arrival], seconds: int) -> Floats:
    """Two rows: all the load, and that of the jobs without checkpoints, which never get spot GPUs."""
    without_spot = [each for each in arrivals if not each.checkpointable]
    return np.array([load_of(arrivals, seconds), load_of(without_spot, seconds)])


@dataclass(frozen=True)
class Market:
    """`empty` has the rules and the sites. Each pool in `rented` has one offer, and one is unlimited."""

    empty: Snapshot
    launch_rules: LaunchRules
    gpu_type: str
    speed: float
    holdings: tuple[Holding, ...]
    rented: tuple[PoolSnapshot, ...]

    def capacity_of(self, pool: PoolSnapshot, gpus: float) -> float:
        return gpus * pool.speed / self.speed

    def price_of(self, pool: PoolSnapshot) -> float:
        return float(pool.offers[0].price_with_surcharge) * self.speed / pool.speed

    def hourly_rent(self, curve: LoadCurve, capacities: Floats) -> Floats:
        """The mean rent for an hour, for each of the capacities."""
        capacity = capacities[:, None]
        excess = np.maximum(0, curve.total - capacity)
        # The scheduler would rather rent spot GPUs, but it cannot move what has started. So the excess that
        # needs on-demand GPUs lies between the least that is possible and its share of all the load.
        least = np.maximum(0, curve.without_spot - capacity)
        on_demand = (least + excess * curve.without_spot / np.maximum(curve.total, 1e-9)) / 2
        loads, spot_loads, spot_rents, other_rents = self._price_list
        spot = np.minimum(excess - on_demand, np.interp(excess, loads, spot_loads))
        rent = np.interp(spot, spot_loads, spot_rents)
        rent += np.interp(excess - spot, loads - spot_loads, other_rents)
        return np.asarray(rent @ curve.weights)

    @cached_property
    def _price_list(self) -> Floats:
        """Running totals over the pools, cheapest first: capacity, its spot part, and each part's rent."""
        rows = [(0.0, 0.0, 0.0, 0.0)]
        for pool in sorted(self.rented, key=self.price_of):
            size = self.capacity_of(pool, pool.offers[0].max_gpus or UNLIMITED)
            rent = size * self.price_of(pool)
            rows.append((size, size, rent, 0) if pool.purchase == Purchase.SPOT else (size, 0, 0, rent))
        return np.cumsum(rows, axis=0).T
