"""The fleet as a scenario's pools: GPUs, prices and possible starts, slot by slot."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.slots import SLOT, Instant, slots_for
from fleet.facts import PoolFacts, RackFacts, ReservationFacts
from planner.planning.facts import RunFacts, Snapshot
from planner.planning.horizon import Horizon
from planner.states import RunState

Counts = NDArray[np.int64]
UNLIMITED = 2**40
LONGEST_TAIL = 90 * 24 * 3600


@dataclass(frozen=True)
class Share:
    """A scenario's pool: the part of a pool that is reserved for one team, or all the rest."""

    pool: PoolFacts
    reservation: ReservationFacts | None = None

    @property
    def id(self) -> str:
        return f"{self.pool.slug}@{self.reservation.id}" if self.reservation else self.pool.slug

    @property
    def reservation_id(self) -> int | None:
        return self.reservation.id if self.reservation else None

    @classmethod
    def holding(cls, pool: PoolFacts, reservation_id: int | None) -> "Share":
        return cls(pool, next((held for held in pool.reservations if held.id == reservation_id), None))


def scenario_pools(
    pool: PoolFacts, started: Sequence[RunFacts], snapshot: Snapshot, horizon: Horizon, tail_seconds: int
) -> dict[Share, dict[str, Any]]:
    """`started` is the pool's open runs: whatever the fleet says, there is always room for them.

    A job may go on for `tail_seconds` past the horizon. It then holds the last slot, so that slot has
    only the own GPUs that stay available all that time.
    """
    if pool.is_own:
        tail = slots_for(min(tail_seconds, LONGEST_TAIL) // 60) * SLOT
        longer = replace(horizon, midnights=(horizon.end + tail,))
        sizes = _own_sizes(pool, started, longer)
        last = horizon.slots - 1
        for share, gpus in sizes.items():
            held = load_of(
                [run for run in started if Share.holding(pool, run.reservation_id) == share], longer
            )
            gpus[last] = held[last] + (gpus - held)[last:].min()
        rows = {share: {"gpus": _compact(gpus[: horizon.slots].tolist())} for share, gpus in sizes.items()}
    else:
        rows = {Share(pool): _rented(pool, started, horizon)}
    common = {
        "site": pool.site.slug,
        "gpu_type": pool.gpu_type,
        "memory_gb": pool.memory_gb,
        "speed": pool.speed,
        "platform": pool.platform,
        "purchase": pool.purchase,
        **_possible_starts(pool, snapshot, horizon),
    }
    return {share: {"id": share.id, **common, **row} for share, row in rows.items() if row["gpus"] != 0}


def gpus_up(pool: PoolFacts, horizon: Horizon) -> Counts:
    """An own pool's GPUs in service."""
    gpus = np.zeros(horizon.slots, dtype=np.int64)
    for rack in pool.racks:
        usable = np.full(horizon.slots, rack.num_gpus)
        for drain in rack.drains:
            usable[horizon.touching(drain.start, drain.end)] -= drain.gpus
        gpus += usable.clip(0) * _is_up(rack, horizon)
    return gpus


def gpus_usable(pool: PoolFacts, runs: Sequence[RunFacts], horizon: Horizon) -> Counts:
    """The GPUs in service, and those on which a running job may finish although maintenance has begun."""
    gpus, racks = gpus_up(pool, horizon), {rack.id: rack for rack in pool.racks if rack.outages}
    drains = [drain for rack in pool.racks for drain in rack.drains if drain.is_whole]
    for run in runs:
        for drain in drains if run.nodes else ():
            if held := dict(run.nodes).get(drain.node_id):
                gpus[horizon.touching(max(run.start, drain.start), min(run.end, drain.end))] += held
        for rack_id, held in run.racks if run.state == RunState.RUNNING else ():
            if rack_id in racks:
                slots = horizon.touching(run.start, run.end)
                gpus[slots] += held * ~_is_up(racks[rack_id], horizon)[slots]
    return gpus


def load_of(runs: Sequence[RunFacts], horizon: Horizon) -> Counts:
    """What the runs hold. A slot that two runs of one job touch counts once."""
    load = np.zeros(horizon.slots, dtype=np.int64)
    held_until: dict[int, int] = {}
    for run in sorted(runs, key=lambda run: run.start):
        slots = horizon.touching(run.start, run.end)
        load[max(slots.start, held_until.get(run.job_id, 0)) : slots.stop] += run.num_gpus
        held_until[run.job_id] = slots.stop
    return load


def _is_up(rack: RackFacts, horizon: Horizon) -> NDArray[np.bool_]:
    up = np.ones(horizon.slots, dtype=np.bool_)
    for down in rack.downtimes:
        if down.end > down.start:
            up[horizon.touching(down.start, down.end)] = False
    return up


def _own_sizes(pool: PoolFacts, started: Sequence[RunFacts], horizon: Horizon) -> dict[Share, Counts]:
    shares = [*(Share(pool, held) for held in pool.reservations), Share(pool)]
    sizes = {
        share: load_of([run for run in started if Share.holding(pool, run.reservation_id) == share], horizon)
        for share in shares
    }
    left = np.maximum(0, gpus_usable(pool, started, horizon) - sum(sizes.values()))
    for share, size in sizes.items():
        granted = left
        if held := share.reservation:
            wanted = np.zeros_like(size)
            wanted[horizon.touching(held.start, held.end)] = held.num_gpus
            granted = np.clip(wanted - size, 0, left)
        size += granted
        left = left - granted
    return sizes


def _rented(pool: PoolFacts, started: Sequence[RunFacts], horizon: Horizon) -> dict[str, Any]:
    offers = [offer for offer in pool.offers if offer.start < horizon.end and offer.end > horizon.start]
    frozen = [offer for run in started if run.tariff for offer in run.tariff.offers]
    gpus = np.zeros(horizon.slots, dtype=np.int64)
    price, row = np.zeros(horizon.slots), {}
    if known := offers or frozen:
        # A scenario has one surcharge for a pool, so a later quote's own goes into its price.
        surcharge = known[0].surcharge
        price[:] = float(known[0].price_per_gpu_hour)
        for offer in offers:
            slots = horizon.touching(offer.start, offer.end)
            limit = offer.max_gpus
            gpus[slots] = UNLIMITED if limit is None else limit - limit % offer.instance_gpus
            price[slots] = float(offer.price_per_gpu_hour * (1 + offer.surcharge) / (1 + surcharge))
        row = {"surcharge": float(surcharge), "instance_gpus": max(offer.instance_gpus for offer in known)}
    sizes = np.maximum(gpus, load_of(started, horizon)).tolist()
    if UNLIMITED in sizes and set(sizes) != {UNLIMITED}:
        # In a list every entry is a number; this one is more than any plan could ask for.
        sizes = [min(size, 10**8) for size in sizes]
    size = _compact(sizes)
    return {"gpus": None if size == UNLIMITED else size, "price": _compact(price.tolist()), **row}


def _possible_starts(pool: PoolFacts, snapshot: Snapshot, horizon: Horizon) -> dict[str, list[int]]:
    is_always_staffed = pool.staffed is None and pool.staffed_at_weekends
    if is_always_staffed and not (pool.lead_minutes or pool.unavailable_until):
        return {}
    lead = slots_for(pool.lead_minutes) * SLOT

    def is_possible(start: Instant) -> bool:
        staffed = all(pool.is_staffed(at, snapshot.zone) for at in (start - lead, start))
        return staffed and start - lead >= snapshot.now and start >= pool.unavailable_until

    return {"can_start": [int(is_possible(horizon.time_of(slot))) for slot in range(horizon.slots)]}


def _compact(per_slot: list[Any]) -> Any:
    return per_slot[0] if len(set(per_slot)) == 1 else per_slot
