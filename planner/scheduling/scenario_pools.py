"""The fleet as a scenario's pools: GPUs, prices and possible starts, slot by slot."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from core.slots import DAY, FOREVER, SLOT, Instant, slots_for
from fleet.sharing.slices import SliceKind
from fleet.snapshot import NodeSnapshot, PoolSnapshot, ReservationSnapshot
from planner.scheduling.eligibility import slice_blocker
from planner.scheduling.horizon import Horizon
from planner.scheduling.in_service import gpus_up
from planner.scheduling.node_allocations import is_repartitioned, located
from planner.scheduling.nodes import gpus_in_service
from planner.scheduling.snapshot import Allocation, JobSnapshot, RunSnapshot, SliceKey, Snapshot
from planner.states import RunState

Counts = NDArray[np.int64]
UNLIMITED = 2**40
LONGEST_TAIL = 90 * DAY


@dataclass(frozen=True)
class Subpool:
    """A scenario's pool: what a pool has reserved for one team, one kind of its slices, or all the rest.

    Slices count as its GPUs.
    """

    pool: PoolSnapshot
    reservation: ReservationSnapshot | None = None
    slice_key: SliceKey | None = None

    def __hash__(self) -> int:
        return hash(self.id)  # That of the pool would go through all its nodes.

    @property
    def id(self) -> str:
        if self.slice_key:
            return f"{self.pool.slug}/{self.slice_key.name}@{self.slice_key.shared_nodes_id}"
        return f"{self.pool.slug}@{self.reservation.id}" if self.reservation else self.pool.slug

    @property
    def name(self) -> str:
        return f"{self.pool.name} ({self.slice_key.name} slices)" if self.slice_key else self.pool.name

    @property
    def reservation_id(self) -> int | None:
        return self.reservation.id if self.reservation else None

    @property
    def kind(self) -> SliceKind | None:
        """None also for slices that only started jobs still have."""
        return self.pool.slice_kind(*self.slice_key) if self.slice_key else None

    @property
    def speed(self) -> float:
        return self.pool.speed / (kind.slowdown if (kind := self.kind) else 1)

    @property
    def gpu_share(self) -> float:
        return kind.gpu_fraction if (kind := self.kind) else 1.0

    @property
    def gpu_type(self) -> str:
        """Slices are a type of their own, which only the jobs that fit them name."""
        key = self.slice_key
        return f"{self.pool.gpu_type} {key.name}@{key.shared_nodes_id}" if key else self.pool.gpu_type

    def allocation(self) -> dict[str, Any]:
        """As the fields of an `Allocation`."""
        nodes_id, name = self.slice_key or (None, "")
        held = {"shared_nodes_id": nodes_id, "slice": name, "gpu_share": self.gpu_share}
        return held | {"reservation_id": self.reservation_id}

    def suits(self, job: JobSnapshot) -> bool:
        """False if it is a kind of slice that the job may not use."""
        if not self.slice_key:
            return True
        return any(
            not slice_blocker(job, self.pool, group, kind)
            for group in self.pool.sharing
            for kind in group.kinds
            if (group.id, kind.name) == self.slice_key
        )

    @classmethod
    def holding(cls, pool: PoolSnapshot, held: Allocation) -> Self:
        if held.slice_key:
            return cls(pool, slice_key=held.slice_key)
        return cls(pool, next((each for each in pool.reservations if each.id == held.reservation_id), None))


def scenario_pools(
    pool: PoolSnapshot,
    started: Sequence[RunSnapshot],
    snapshot: Snapshot,
    horizon: Horizon,
    tail_seconds: int,
) -> dict[Subpool, dict[str, Any]]:
    """`started` is the pool's open runs: whatever the fleet says, there is always room for them.

    A job may go on for `tail_seconds` past the horizon. It then holds the last slot, so that slot has
    only the own GPUs that stay available all that time.
    """
    if pool.is_own:
        tail = slots_for(min(tail_seconds, LONGEST_TAIL) // 60) * SLOT
        longer = replace(horizon, midnights=(horizon.end + tail,))
        rows = {}
        last = horizon.slots - 1
        loads = _loads(pool, started, longer)
        for subpool, gpus in _own_sizes(pool, started, loads, longer).items():
            held = loads[subpool]
            gpus[last] = held[last] + (gpus - held)[last:].min()
            rows[subpool] = {"gpus": _compact(gpus[: horizon.slots].tolist())}
    else:
        rows = {Subpool(pool): _rented(pool, started, horizon) | _machines(pool)}
    common = {
        "site": pool.site.slug,
        "platform": pool.platform,
        "purchase": pool.purchase,
        **_possible_starts(pool, snapshot, horizon),
    }
    return {subpool: _hardware(subpool) | common | row for subpool, row in rows.items() if row["gpus"] != 0}


def _machines(pool: PoolSnapshot) -> dict[str, int]:
    if pool.takes_any_size:
        return {}
    return {"machine_gpus": pool.machine_gpus} | (
        {"spans_from": pool.spans_from} if pool.spans_from < FOREVER else {}
    )


def _hardware(subpool: Subpool) -> dict[str, Any]:
    memory_gb = kind.memory_gb if (kind := subpool.kind) else subpool.pool.memory_gb
    return {"id": subpool.id, "gpu_type": subpool.gpu_type, "memory_gb": memory_gb, "speed": subpool.speed}


def gpus_usable(
    pool: PoolSnapshot, runs: Sequence[RunSnapshot], horizon: Horizon, slice_key: SliceKey | None = None
) -> Counts:
    """The whole GPUs in service, or the slices of one kind, and those on which a running job may finish
    although maintenance has begun or its node is now shared in another way."""
    running = [run for run in runs if run.state == RunState.RUNNING]
    is_plain = not (pool.sharing or any(run.slice for run in running))
    if is_plain and not any(rack.drains or rack.outages for rack in pool.racks):
        return gpus_up(pool, horizon) * (slice_key is None)
    in_use, closed = defaultdict(list), defaultdict[int, int](int)
    for run, places in located(pool, running):
        slots = horizon.touching(run.start, run.end)
        for place in places:
            if run.slice_key == slice_key:
                in_use[place[0]].append((slots, place[1]))
            if is_repartitioned(pool, run, place):
                closed[place[0]] = max(closed[place[0]], slots.stop)
    kind = pool.slice_kind(*slice_key) if slice_key else None
    unavailable = pool.unavailable_slices(*slice_key) if slice_key else {}

    def per_gpu(node: NodeSnapshot) -> int:
        if slice_key is None:
            return node.shared_nodes_id is None
        return kind.per_gpu if kind and node.shared_nodes_id == slice_key.shared_nodes_id else 0

    usable = np.zeros(horizon.slots, dtype=np.int64)
    for rack in pool.racks:
        if not any(per_gpu(node) or node.id in in_use for node in rack.parts):
            continue
        offered = gpus_in_service([rack], horizon.slots, horizon.touching)
        held = np.zeros_like(offered)
        for at, node in enumerate(rack.parts):
            offered[at, : closed[node.id]] = 0
            offered[at] = offered[at] * per_gpu(node) - unavailable.get(node.id, 0)
            for slots, gpus in in_use.get(node.id, ()):
                held[at, slots] += gpus
        # A report may overbook a node, but that makes the node no larger.
        most = np.array([[node.num_gpus if slice_key is None else UNLIMITED] for node in rack.parts])
        usable += np.maximum(offered, np.minimum(held, most)).sum(axis=0)
    return usable


def load_of(runs: Sequence[RunSnapshot], horizon: Horizon) -> Counts:
    """What the runs hold. A slot that two runs of one job touch counts once."""
    if not runs:
        return np.zeros(horizon.slots, dtype=np.int64)
    jobs, starts, ends, gpus = np.array(sorted(map(attrgetter("job_id", "start", "end", "num_gpus"), runs))).T
    first = ((starts - horizon.start) // SLOT).clip(0, horizon.slots)
    last = (-((horizon.start - ends) // SLOT)).clip(0, horizon.slots)
    first[1:] = np.maximum(first[1:], last[:-1] * (jobs[1:] == jobs[:-1]))
    steps = np.zeros(horizon.slots + 1, dtype=np.int64)
    np.add.at(steps, first, gpus)
    np.subtract.at(steps, np.maximum(first, last), gpus)
    return steps[:-1].cumsum()


def free_gpus(pool: PoolSnapshot, runs: Sequence[RunSnapshot], horizon: Horizon) -> dict[Subpool, Counts]:
    """What an own pool's open runs leave of each subpool."""
    loads = _loads(pool, runs, horizon)
    return {
        subpool: size - loads[subpool] for subpool, size in _own_sizes(pool, runs, loads, horizon).items()
    }


def _loads(pool: PoolSnapshot, started: Sequence[RunSnapshot], horizon: Horizon) -> dict[Subpool, Counts]:
    """What the runs hold of each subpool."""
    rest = [run for run in started if not (run.slice or run.reservation_id)]
    runs = defaultdict(list, {Subpool(pool): rest})
    for run in started:
        if run.slice or run.reservation_id:
            runs[Subpool.holding(pool, run)].append(run)
    loads = {subpool: load_of(held, horizon) for subpool, held in runs.items()}
    return defaultdict(lambda: load_of((), horizon), loads)


def _own_sizes(
    pool: PoolSnapshot, started: Sequence[RunSnapshot], loads: dict[Subpool, Counts], horizon: Horizon
) -> dict[Subpool, Counts]:
    subpools = [*(Subpool(pool, held) for held in pool.reservations), Subpool(pool)]
    sizes = {subpool: loads[subpool].copy() for subpool in subpools}
    left = np.maximum(0, gpus_usable(pool, started, horizon) - sum(sizes.values()))
    for subpool, size in sizes.items():
        granted = left
        if held := subpool.reservation:
            wanted = np.zeros_like(size)
            wanted[horizon.touching(held.start, held.end)] = held.num_gpus
            granted = np.clip(wanted - size, 0, left)
        size += granted
        left = left - granted
    slice_keys = [SliceKey(group.id, kind.name) for group in pool.sharing for kind in group.kinds]
    for slice_key in dict.fromkeys([*slice_keys, *(run.slice_key for run in started if run.slice_key)]):
        subpool = Subpool(pool, slice_key=slice_key)
        usable = gpus_usable(pool, started, horizon, slice_key)
        sizes[subpool] = np.maximum(loads[subpool], usable)
    return sizes


def _rented(pool: PoolSnapshot, started: Sequence[RunSnapshot], horizon: Horizon) -> dict[str, Any]:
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


def _possible_starts(pool: PoolSnapshot, snapshot: Snapshot, horizon: Horizon) -> dict[str, list[int]]:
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
