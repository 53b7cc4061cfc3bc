"""What it would cost to start a job now, against what it would get otherwise."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from functools import cached_property

from core.slots import DAY, HOUR, SLOT, Instant, day_of, round_up, slot_of
from core.weekly_windows import openings
from fleet.choices import Purchase
from fleet.snapshot import PoolSnapshot
from fleet.tariff import Tariff
from planner.scheduling import durations, rent
from planner.scheduling.eligibility import needs_of, suits
from planner.scheduling.horizon import Horizon
from planner.scheduling.margins import Margins
from planner.scheduling.opportunity import Prices, cheapest_rent, opportunity_prices, opportunity_share
from planner.scheduling.scenario_pools import Subpool
from planner.scheduling.snapshot import JobSnapshot, Placement, Segment, SliceKey, Snapshot
from planner.scheduling.waiting import wait_price

PRICED_SECONDS = 2 * DAY  # Later slots have the last one's opportunity price.


class ImmediateStarts:
    """Placements that begin now, and their costs in the optimizer's terms, for one snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.now = snapshot, snapshot.now
        self.speed = snapshot.usual_speed
        start = slot_of(self.now) * SLOT
        self.horizon = Horizon(start, (start + PRICED_SECONDS,))
        self._rented_pools: dict[object, list[PoolSnapshot]] = {}

    @cached_property
    def margins(self) -> Margins:
        return Margins(self.snapshot)

    @cached_property
    def prices(self) -> Prices:
        return opportunity_prices(self.snapshot, self.horizon)

    def subpools_for(self, job: JobSnapshot) -> Iterator[Subpool]:
        """The parts of the own pools that the job may use."""
        for pool in self.snapshot.fleet.pools.values():
            if pool.is_own and suits(job, pool, self.now):
                yield from (Subpool(pool, each) for each in pool.reservations if each.team_id == job.team_id)
                keys = (SliceKey(group.id, kind.name) for group in pool.sharing for kind in group.kinds)
                yield from (each for key in keys if (each := Subpool(pool, slice_key=key)).suits(job))
                yield Subpool(pool)

    def rented_pools_for(self, job: JobSnapshot) -> list[PoolSnapshot]:
        if job.own_only:
            return []
        if (key := (needs_of(job), job.avoids_spot)) not in self._rented_pools:
            rented = (pool for pool in self.snapshot.fleet.pools.values() if not pool.is_own)
            allowed = (pool for pool in rented if not (job.avoids_spot and pool.purchase == Purchase.SPOT))
            self._rented_pools[key] = [pool for pool in allowed if suits(job, pool, self.now)]
        return self._rented_pools[key]

    def can_surely_rent(self, job: JobSnapshot) -> bool:
        """Whether a pool suits it, and no budget, limit or approval could stand in its way."""
        rules = self.snapshot.rules
        is_limited = job.cost_ceiling is not None or rules.daily_rent_budget is not None
        if (
            is_limited
            or self.snapshot.has_monthly_budget(job)
            or (job.has_command and not rules.has_rent_limit)
        ):
            return False
        pools = self.rented_pools_for(job)
        return bool(pools) and (rules.approval_above is None or not self._may_need_approval(job, pools))

    def _may_need_approval(self, job: JobSnapshot, pools: list[PoolSnapshot]) -> bool:
        """If all of it ran on demand."""
        steady = [pool for pool in pools if pool.purchase != Purchase.SPOT] or pools
        copying = job.data_gb * float(self.snapshot.fleet.sites[job.data_sites[0]].copy_price_per_gb)
        amount = Decimal(job.work * cheapest_rent(steady, self.now) + copying)
        return rent.is_unapproved(job, amount, self.snapshot)

    def placement_on(self, job: JobSnapshot, subpool: Subpool) -> Placement | None:
        """The job there, in one run and as soon as its data can be. None if no run can begin then."""
        snapshot, pool = self.snapshot, subpool.pool
        runs = snapshot.runs_of(job.id)
        start = self.now + durations.notice_seconds(job, runs, pool, snapshot.fleet)
        seconds = durations.work_left(job, runs, self.now) / job.num_gpus / subpool.speed * HOUR
        end = start + durations.restart_seconds(runs, snapshot.rules) + max(1, math.ceil(seconds - 1e-6))
        is_staffed = all(pool.is_staffed(at, snapshot.zone) for at in (self.now, start))
        spans = openings(job.window, snapshot.zone, start, end) if job.window else [(start, end)]
        is_open = any(opens <= start and end <= closes for opens, closes in spans)
        if not (is_staffed and is_open) or start < pool.unavailable_until:
            return None
        placement = Placement(
            job_id=job.id,
            revision=job.revision,
            pool_id=pool.id,
            num_gpus=job.num_gpus,
            prepare=self.now,
            spans=((start, end),),
            segments=(Segment(start, end),),
            completes=True,
            **subpool.allocation(),
        )
        if pool.is_own and not job.data_gb:
            return placement
        return replace(placement, cost=durations.spent(durations.future_runs(placement, snapshot)))

    def rented_sooner(self, job: JobSnapshot, planned: Placement) -> Placement | None:
        """Its planned rent, begun now. None if that costs more, or may exceed a limit that the plan keeps."""
        pool = self.snapshot.fleet.pools[planned.pool_id]
        if len(planned.segments) > 1 or not planned.completes:
            return None
        sooner = self.placement_on(job, Subpool(pool))
        if sooner is None or sooner.cost > planned.cost or sooner.start >= planned.start:
            return None
        return sooner if self._is_on_offer(sooner) and self.keeps_limits(job, sooner, planned) else None

    def rented_in_time(self, job: JobSnapshot) -> Placement | None:
        """The cheapest rent that begins now and ends by its deadline, if no limit stands in its way."""
        pools = self.rented_pools_for(job) if self.can_surely_rent(job) else []
        unlimited = (pool for pool in pools if pool.largest_size(self.now) is None)
        found = filter(None, (self.placement_on(job, Subpool(pool)) for pool in unlimited))
        safe = (
            each for each in found if each.spans[0][1] <= self.safe_finish(job) and self._is_on_offer(each)
        )
        return min(safe, key=lambda each: each.cost, default=None)

    def _is_on_offer(self, placement: Placement) -> bool:
        pool, (start, end) = self.snapshot.fleet.pools[placement.pool_id], placement.spans[0]
        tariff = Tariff.covering(pool.offers, start, end)
        return bool(tariff and tariff.lasts_until(end) and self._has_room(tariff, pool))

    def keeps_limits(self, job: JobSnapshot, placement: Placement, planned: Placement | None) -> bool:
        """Whether its cost limit and the daily budget allow it. `planned` is the same run in the plan.

        Only a plan shares out a day's budget, so the money must stay on the day for which it was planned.
        """
        snapshot = self.snapshot
        if not placement.cost:
            return True
        limit = job.cost_ceiling
        if limit is not None and durations.spent(snapshot.runs_of(job.id)) + placement.cost > limit:
            return False
        if snapshot.rules.daily_rent_budget is None or planned is None:
            return snapshot.rules.daily_rent_budget is None
        is_own = snapshot.fleet.pools[planned.pool_id].is_own  # Copying is paid at the start.
        last = planned.start if is_own else planned.spans[0][1] - 1
        return day_of(placement.start, snapshot.zone) == day_of(last, snapshot.zone)

    def cost(self, job: JobSnapshot, placement: Placement) -> float:
        """Rent, waiting from now to its finish, and the opportunity cost of own GPUs."""
        end = placement.segments[-1].end
        cost = float(placement.cost) + wait_price(job, self.snapshot) * (end - self.now) / HOUR
        pool = self.snapshot.fleet.pools[placement.pool_id]
        if not pool.is_own:
            return cost
        size = (
            placement.num_gpus
            * placement.gpu_share
            * pool.speed
            * opportunity_share(job, self.snapshot.own_gpus)
        )
        return cost + size * sum(self.price_over(each.start, each.end) for each in placement.segments)

    def cost_if_rented(self, job: JobSnapshot) -> float:
        """On the cheapest rented pool, whether that has room or not. Infinite if there is none."""
        found = (self.placement_on(job, Subpool(pool)) for pool in self.rented_pools_for(job))
        return min((self.cost(job, each) for each in found if each and each.cost), default=math.inf)

    def price_over(self, start: Instant, end: Instant) -> float:
        """The opportunity cost of an own A100 for that time."""
        if end <= start or self.snapshot.demand is None:
            return 0.0
        inside = self.prices[self.horizon.touching(start, end)]
        slots = (round_up(end) - slot_of(start) * SLOT) // SLOT
        mean = (inside.sum() + (slots - len(inside)) * self.prices[-1]) / slots
        return float(mean * (end - start) / HOUR)

    def safe_finish(self, job: JobSnapshot) -> float:
        return math.inf if job.deadline is None else self.margins.safe_finish(job, job.deadline)

    def _has_room(self, tariff: Tariff, pool: PoolSnapshot) -> bool:
        """Whether a provider's limit on GPUs leaves room, even if all that is planned ran at once."""
        limits = (offer.max_gpus for offer in tariff.offers if offer.max_gpus is not None)
        return all(self._booked_gpus[pool.id] <= limit for limit in limits)

    @cached_property
    def _booked_gpus(self) -> Counter[int]:
        """By pool, in whole instances."""
        snapshot, booked = self.snapshot, Counter[int]()
        for run in (*snapshot.runs, *durations.planned_runs(snapshot)):
            if run.is_open and run.tariff:
                booked[run.pool_id] += max(offer.billed_gpus(run.num_gpus) for offer in run.tariff.offers)
        return booked
