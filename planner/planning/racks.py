"""Puts jobs on racks, on as few as possible."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from core.slots import FOREVER, Instant
from fleet.facts import PoolFacts, RackFacts
from planner.planning.facts import Booking, Leg, RackShares, RunFacts, Snapshot
from planner.states import RunState


@dataclass(frozen=True)
class Misfit:
    """A job for which the pool has enough GPUs at each moment, but not the same ones throughout."""

    booking: Booking
    at: Instant
    gpus_short: int


class RackRoom:
    """One pool's racks. Stays are added in order of start, so what is free at a start remains free."""

    def __init__(self, pool: PoolFacts, running: Iterable[RunFacts]) -> None:
        self.racks = pool.racks
        self.stays: defaultdict[int, list[tuple[Instant, int]]] = defaultdict(list)
        drained = {
            drain.node_id: rack.id
            for rack in pool.racks
            for drain in rack.drains
            if drain.is_whole and drain.end == FOREVER
        }
        for run in running:
            self.take(run.racks, run.end)
            # What it holds on a drained node is not free anyway.
            self.take(tuple((drained[node], -gpus) for node, gpus in run.nodes if node in drained), run.end)

    def take(self, shares: RackShares, until: Instant) -> None:
        for rack_id, gpus in shares:
            self.stays[rack_id].append((until, gpus))

    def free(self, start: Instant, end: Instant) -> dict[int, int]:
        free = {}
        for rack in self.racks:
            stays = self.stays[rack.id] = [stay for stay in self.stays[rack.id] if stay[0] > start]
            drained = sum(drain.gpus for drain in rack.drains if drain.start < end and drain.end > start)
            if (gpus := rack.num_gpus - drained - sum(held for _, held in stays)) > 0 and rack.is_up(
                start, end
            ):
                free[rack.id] = gpus
        return free

    def choose(self, num_gpus: int, start: Instant, end: Instant, wish: RackShares = ()) -> RackShares:
        """`wish` if that is free. The answer has fewer GPUs than asked for when there are no more."""
        free = self.free(start, end)
        if sum(gpus for _, gpus in wish) == num_gpus and all(
            free.get(rack, 0) >= gpus for rack, gpus in wish
        ):
            return wish
        # Racks that go down later come first, which keeps the others for the jobs that need them longer.
        goes_down = {rack.id: _next_outage(rack, end) for rack in self.racks if rack.id in free}
        chosen = []
        while num_gpus and free:
            soonest = min(goes_down[rack] for rack in free)
            candidates = [rack for rack in free if goes_down[rack] == soonest]
            enough = [rack for rack in candidates if free[rack] >= num_gpus]
            rack = min(enough, key=free.__getitem__) if enough else max(candidates, key=free.__getitem__)
            gpus = min(num_gpus, free.pop(rack))
            chosen.append((rack, gpus))
            num_gpus -= gpus
        return tuple(sorted(chosen))


def assign_racks(
    bookings: Mapping[int, Booking], snapshot: Snapshot
) -> tuple[dict[int, Booking], list[Misfit]]:
    """The bookings that fit, with their racks, and those that do not. Running jobs keep their racks."""
    running = {run.job_id: run for run in snapshot.runs if run.state == RunState.RUNNING}
    by_pool = defaultdict(list)
    for booking in bookings.values():
        by_pool[booking.pool_id].append(booking)
    fitted, misfits = dict(bookings), []
    for pool_id, booked in by_pool.items():
        pool = snapshot.fleet.pools[pool_id]
        if not pool.is_own:
            continue
        room = RackRoom(pool, (run for run in running.values() if run.pool_id == pool_id))
        ahead = [
            (leg, index, booking)
            for booking in booked
            for index, leg in enumerate(booking.legs)
            if index or booking.job_id not in running
        ]
        # Of jobs that start together, the large ones choose first and get whole racks.
        for leg, index, booking in sorted(
            ahead, key=lambda row: (row[0].start, -row[2].num_gpus, row[2].job_id)
        ):
            if booking.job_id not in fitted:
                continue
            racks = room.choose(booking.num_gpus, leg.start, leg.end)
            short = booking.num_gpus - sum(gpus for _, gpus in racks)
            if short and not booking.started:
                misfits.append(Misfit(booking, _first_outage(pool, leg), short))
                del fitted[booking.job_id]
                continue
            room.take(racks, leg.end)
            legs = fitted[booking.job_id].legs
            fitted[booking.job_id] = replace(
                booking, legs=(*legs[:index], replace(leg, racks=racks), *legs[index + 1 :])
            )
    return fitted, misfits


def _next_outage(rack: RackFacts, after: Instant) -> Instant:
    return min((down.start for down in rack.outages if down.start >= after), default=FOREVER)


def _first_outage(pool: PoolFacts, leg: Leg) -> Instant:
    first = min((_next_outage(rack, leg.start) for rack in pool.racks), default=FOREVER)
    return first if first < leg.end else leg.start
