"""Writes each job as a scenario has it: pinned if it has started, else with its rules and previous place."""

from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property
from typing import Any

from core.money import ZERO, total
from core.slots import DAY, FOREVER, HOUR, SLOT, SLOT_HOURS, Instant
from core.weekly_windows import openings
from fleet.tariff import Tariff
from planner.scheduling import durations
from planner.scheduling.eligibility import gpus_on, is_in_region, launch_blocker, suits
from planner.scheduling.horizon import Horizon
from planner.scheduling.margins import Margins
from planner.scheduling.opportunity import cheapest_rent, opportunity_prices, opportunity_share
from planner.scheduling.outlook import Outlook, due_after
from planner.scheduling.owners import out_of_turn
from planner.scheduling.scenario_pools import Subpool
from planner.scheduling.snapshot import JobSnapshot, Month, Placement, RunSnapshot, Snapshot
from planner.scheduling.teams import MonthlyBudgets, Payer
from planner.scheduling.waiting import wait_price

# Moving a start that is this far off costs half the price of moving an imminent one.
HALF_PRICE_HOURS = 12


def subpool_id(held: Placement | RunSnapshot, snapshot: Snapshot) -> str:
    pool = snapshot.fleet.pools.get(held.pool_id)
    if pool is None:
        return "(removed)"
    return Subpool.holding(pool, held).id if held.slice or held.reservation_id else pool.slug


def deadline_fields(at: Instant, horizon: Horizon, *, is_inference: bool = False) -> dict[str, Any]:
    """The engine calls a deadline past the horizon `due`, and takes no such block of inference."""
    slot = max(0, horizon.slot_of(at))
    return {"deadline": min(slot, horizon.slots)} if is_inference or slot <= horizon.slots else {"due": slot}


class JobWriter:
    def __init__(self, snapshot: Snapshot, horizon: Horizon, subpools: list[Subpool]) -> None:
        self.snapshot, self.horizon, self.subpools = snapshot, horizon, subpools
        self.now = horizon.slot_from(snapshot.now)
        self.pools = [subpool.pool for subpool in subpools]
        self.top_speed = max((pool.speed for pool in self.pools), default=1.0)
        self.margins = Margins(snapshot)
        self.prices: dict[tuple[str, Instant], dict[int, float]] = {}  # of an A100 hour, by pool
        self.has_reservations = any(subpool.reservation for subpool in subpools)
        self.rented = [pool for pool in self.pools if not pool.is_own]
        self.opportunity_prices = opportunity_prices(snapshot, horizon)
        self.has_slices = any(subpool.slice_key for subpool in subpools)
        is_far = any(job.release < horizon.end for job in due_after(snapshot, horizon.end))
        self.early_finishes = Outlook(snapshot).early_finishes(horizon.end) if is_far else {}

    def row(self, job: JobSnapshot) -> dict[str, Any] | None:
        """None for a job that has no part in the horizon."""
        if job.is_waiting and job.release >= self.horizon.end:
            return None
        runs, fleet = self.snapshot.runs_of(job.id), self.snapshot.fleet
        row: dict[str, Any] = {
            "id": str(job.id),
            "team": job.team,
            "kind": str(job.kind),
            "data_sites": [fleet.sites[site].slug for site in durations.data_sites(job, runs, fleet)],
            "release": max(0, self.horizon.slot_from(job.release)),
        }
        placing = self._waiting(job, row["release"]) if job.is_waiting else self._started(job)
        if placing is None:
            return None
        row |= placing | self._goal(job)
        if job.checkpointable:
            # Each closing of its window is a pause that the job cannot help.
            pauses = self.snapshot.rules.max_pauses * self._has_fixed_times
            pauses += len(row.get("only_in", ())) if job.window else 0
            row |= {"checkpointable": True, "max_pauses": pauses}
        return row

    @cached_property
    def _has_fixed_times(self) -> bool:
        """Whether there is a known time to pause for. The end of another job is only an estimate."""
        snapshot, start, end = self.snapshot, self.horizon.start, self.horizon.end
        jobs = (job for job in snapshot.jobs.values() if job.is_waiting)
        if any(
            job.release > snapshot.now or job.throughput or job.pinned_start or job.window for job in jobs
        ):
            return True
        racks = (rack for pool in self.pools for rack in pool.racks)
        offers = (offer for pool in self.rented for offer in pool.offers)
        return (
            any(rack.drains or not rack.is_up(start, end) for rack in racks if rack.retired > start)
            or any(start < offer.end < end for offer in offers)
            or any(team.months for team in snapshot.teams.values())
            or bool(snapshot.member_months)
            or snapshot.rules.daily_rent_budget is not None
            or self.has_reservations
        )

    def _goal(self, job: JobSnapshot) -> dict[str, Any]:
        is_sized = job.is_waiting and job.throughput is None
        goal = self._prices(job) if job.is_waiting else {}
        if job.deadline is None:
            # From the slot's start, so that a scenario can be built twice.
            waited, limit = (self.horizon.start - job.release) / HOUR, self.snapshot.rules.patience_hours
            is_starved = limit and waited >= limit and job.is_waiting and not job.is_external
            return goal | ({"waited_hours": round(waited, 2)} if is_starved else {})
        finish = self.margins.safe_finish(job, job.deadline) if is_sized else job.deadline
        latest = (self.margins.latest_start(job) if is_sized else None) or FOREVER
        early = self.early_finishes.get(job.id, finish) if job.deadline > self.horizon.end else finish
        if early < finish and early - self._shortest_hours(job) * HOUR <= latest:
            # That finish only makes room on own GPUs, so it is no reason to rent.
            finish, goal["own_only"] = early, True
        elif latest < self.horizon.end:
            goal["start_by"] = self.horizon.slot_of(latest)
        goal |= deadline_fields(finish, self.horizon, is_inference=job.throughput is not None)
        return goal | {"priority": job.priority} | ({"urgent": True} if job.urgent else {})

    def _shortest_hours(self, job: JobSnapshot) -> float:
        largest = job.at_size(job.sizes[-1])
        return self._work_ahead(largest) / largest.num_gpus / self.top_speed

    def _prices(self, job: JobSnapshot) -> dict[str, Any]:
        """What its wait costs, and what it would cost to leave it to a later plan."""
        share = opportunity_share(job, self.snapshot.own_gpus)
        row: dict[str, Any] = {"opportunity_share": share} if self.opportunity_prices.any() else {}
        if job.throughput is not None:
            return row
        price, work = wait_price(job, self.snapshot), self._work_ahead(job)
        hours = (self.horizon.end - max(self.horizon.start, job.release)) / HOUR + SLOT_HOURS
        later = work * share * self.opportunity_prices[-1]
        if (own := self._own_gpus_free_at(job)) < FOREVER:
            hours += (own - self.horizon.end) / HOUR
        else:
            rented = (pool for pool in self.rented if suits(job, pool, self.snapshot.now))
            later = work * max((cheapest_rent([pool], self.horizon.start) for pool in rented), default=0)
        # On the slowest own GPUs, or a plan would sooner wait for ever than use them.
        smallest = job.at_size(job.sizes[0])
        hours += self._work_ahead(smallest) / smallest.num_gpus / self._least_speed
        hours -= self._shortest_hours(job)
        hours += self.margins.notice_for(job) / HOUR
        if job.data_gb:
            copy_hours, copy_cost = self._copying(job, is_own=own < FOREVER)
            hours, later = hours + copy_hours, later + copy_cost
        return row | {
            "wait_price": round(price, 4),
            "unplaced_cost": round(float(price * hours + later) + 0.01, 2),
        }

    def _copying(self, job: JobSnapshot, *, is_own: bool) -> tuple[float, float]:
        """The hours and money that any plan would spend on its data, at the cheapest suitable site."""
        snapshot, runs = self.snapshot, self.snapshot.runs_of(job.id)
        held = durations.data_sites(job, runs, snapshot.fleet)
        sites = [pool.site for pool in self.pools if pool.is_own == is_own and suits(job, pool, snapshot.now)]
        if not sites or any(site.id in held for site in sites):
            return 0, 0
        site = min(sites, key=lambda each: each.copy_price_per_gb)
        seconds = durations.copy_seconds(job, runs, site, snapshot.fleet)
        return seconds / HOUR, job.data_gb * float(site.copy_price_per_gb)

    @cached_property
    def _least_speed(self) -> float:
        return min((each.speed for each in self.subpools if each.pool.is_own), default=self.top_speed)

    def _own_gpus_free_at(self, job: JobSnapshot) -> Instant:
        """From the horizon's end on, when the started jobs leave it enough GPUs in an own pool."""
        now, free_at = self.snapshot.now, FOREVER
        for pool in {pool.id: pool for pool in self.pools if pool.is_own}.values():
            if suits(job, pool, now):
                runs = self._runs_past_horizon.get(pool.id, [])
                spare = (pool.largest_size(now) or 0) - job.sizes[0]
                ends = (end for end, held in runs if held > spare)
                free_at = min(free_at, next(ends, self.horizon.end))
        return free_at

    @cached_property
    def _runs_past_horizon(self) -> dict[int, list[tuple[Instant, float]]]:
        """By pool, the ends of its runs, the last first, each with the GPUs that are held until then."""
        runs = (run for run in self.snapshot.runs if run.is_open and run.end > self.horizon.end)
        held, by_pool = defaultdict[int, float](float), defaultdict(list)
        for run in sorted(runs, key=lambda run: -run.end):
            held[run.pool_id] += run.gpus_held
            by_pool[run.pool_id].append((run.end, held[run.pool_id]))
        return by_pool

    def _work_ahead(self, job: JobSnapshot) -> float:
        return durations.work_left(job, self.snapshot.runs_of(job.id), self.horizon.start)

    def _started(self, job: JobSnapshot) -> dict[str, Any] | None:
        runs = self.snapshot.open_runs_of(job.id)
        spans = self.horizon.runs((run.start, run.end) for run in runs)
        if not spans:
            return None
        first, last = runs[0], runs[-1]
        row = {"pinned": {"pool": subpool_id(first, self.snapshot), "runs": [list(span) for span in spans]}}
        if job.throughput is not None:
            # As the GPUs that it holds, should the type's speed have been edited since.
            speed = self.snapshot.fleet.pools[first.pool_id].speed
            size = {"throughput": min(job.throughput, first.num_gpus * speed), "gpu_step": first.num_gpus}
            return row | size | {"release": spans[0][0]}
        ahead = self._work_ahead(job)
        if last.completes and last.end <= self.horizon.end:
            restarts = self.snapshot.rules.resume_seconds // SLOT * (len(spans) - 1)
            working = max(0, sum(end - start for start, end in spans) - restarts)
            speed = durations.speed_on(self.snapshot.fleet.pools[first.pool_id], first)
            ahead = min(ahead, working * first.num_gpus * speed * SLOT_HOURS)
        return row | {"gpus": first.num_gpus, "work": ahead}

    def _waiting(self, job: JobSnapshot, release: int) -> dict[str, Any] | None:
        runs, horizon = self.snapshot.runs_of(job.id), self.horizon
        row: dict[str, Any]
        if job.throughput is not None:
            release = max(release, self.now)
            if release >= horizon.slot_of(job.deadline or 0):
                return None
            row = {"throughput": job.throughput, "gpu_step": job.gpu_step, "release": release}
        else:
            restart_hours = durations.restart_seconds(runs, self.snapshot.rules) / HOUR
            work = self._work_ahead(job) + restart_hours * job.num_gpus * self.top_speed
            row = {"gpus": job.num_gpus, "work": work}
            if job.scaling and not job.is_sized:
                row |= {"gpu_choices": list(job.sizes), "scaling_efficiency": job.scaling.efficiency}
            if job.pinned_start is not None and job.pinned_start >= self.snapshot.now:
                row["start_at"] = horizon.slot_from(job.pinned_start)
        if max(release, row.get("start_at", 0)) >= horizon.slots:
            return None
        barred, must_end_inside = self._limits_past_horizon(job, row.get("work", 0))
        if job.window:
            row["only_in"] = self._openings(job)
        elif must_end_inside:
            row["only_in"] = [[0, horizon.slots - 1]]
        if job.data_gb:
            row["data_gb"] = job.data_gb
        if limits := list(self._cost_limits(job, row.get("work", 0))):
            row["cost_ceiling"] = min(limits)
        return row | self._hardware(job, barred) | self._previous_placement(job)

    def _cost_limits(self, job: JobSnapshot, work: float) -> Iterator[float]:
        """What is left of its own limit and its owner's, and what the daily budget could pay for one run.

        The engine counts no rent past the horizon against a budget, and would start such a run at its end.
        """
        if job.cost_ceiling is not None:
            yield float(max(ZERO, job.cost_ceiling - durations.spent(self.snapshot.runs_of(job.id))))
        if months := self._member_budgets.get((job.team_id, job.owner_id)):
            yield float(
                total(max(ZERO, left) for month, left in months.items() if month.start < self.horizon.end)
            )
        budget = self.snapshot.rules.daily_rent_budget
        if budget is not None and work and self.rented and not job.checkpointable:
            days = (work / job.num_gpus / min(pool.speed for pool in self.rented) * HOUR + SLOT) / DAY
            # A short run may span midnight, and the copying may fall on a day of its own.
            yield float(budget) * (max(2, days) + bool(job.data_gb))

    @cached_property
    def _member_budgets(self) -> dict[Payer, dict[Month, Decimal]]:
        return MonthlyBudgets(self.snapshot).left if self.snapshot.member_months else {}

    def _limits_past_horizon(self, job: JobSnapshot, work: float) -> tuple[set[int], bool]:
        """The pools that are barred, and whether the job must end inside the horizon.

        The engine cannot see a quote that ends or rises past the horizon. A job that could end before then
        has to. Another is barred from that pool, unless it is priced throughout and still the cheapest.
        """
        now, end = self.snapshot.now, self.horizon.end
        stops_by_itself = job.window or (job.checkpointable and job.deadline is None)
        if job.throughput is not None or stops_by_itself or (job.deadline and job.deadline <= end):
            return set(), False
        start = max(now, job.release)
        barred, costs, must_end_inside = set(), {}, False
        for pool in (pool for pool in self.rented if suits(job, pool, now)):
            seconds = int(work / job.num_gpus / pool.speed * HOUR) + SLOT
            if (tail := Tariff.covering(pool.offers, end - SLOT, end + seconds)) is None:
                continue
            if tail.lasts_until(end + seconds):
                whole = Tariff.covering(pool.offers, start, start + seconds) or tail
                costs[pool.id] = whole.cost(job.num_gpus, start, start + seconds)
                if not tail.has_price_rise:
                    continue
            if start + 4 * HOUR + seconds <= end:
                must_end_inside = True
            else:
                barred.add(pool.id)
        cheapest = min(costs, key=costs.__getitem__, default=None)
        if cheapest and (job.cost_ceiling is None or costs[cheapest] <= job.cost_ceiling):
            barred.discard(cheapest)
        return barred, must_end_inside

    def _openings(self, job: JobSnapshot) -> list[list[int]]:
        """An opening that the horizon cuts is left to a later plan, unless it is the only one."""
        spans = openings(job.window, self.snapshot.zone, self.horizon.start, self.horizon.end + SLOT)
        whole = [span for span in spans if span[1] <= self.horizon.end] or spans
        # Running into the horizon's end would mean running on, past the window.
        end = self.horizon.end - (0 if job.checkpointable else SLOT)
        return [list(run) for run in self.horizon.runs((opens, min(closes, end)) for opens, closes in whole)]

    def _hardware(self, job: JobSnapshot, barred: set[int]) -> dict[str, Any]:
        row: dict[str, Any] = {}
        if job.min_memory_gb:
            row["min_memory_gb"] = job.min_memory_gb
        if job.platform == "cuda":
            row["cuda_only"] = True
        if job.platform not in ("", "cuda") or self.has_slices:
            usable = (each for each in self.subpools if job.platform in ("", each.pool.platform))
            row["gpu_types"] = sorted({each.gpu_type for each in usable if each.suits(job)})
        if job.own_only:
            row["own_only"] = True
        if job.independent_workers:
            row["independent_workers"] = True
        if job.sites is not None or job.regions is not None:
            sites = self.snapshot.fleet.sites
            named = (sites[pk] for pk in (sites if job.sites is None else job.sites))
            row["sites"] = sorted(site.slug for site in named if is_in_region(job, site))
        barred |= job.declined_pools | self._minimum_above_ceiling(job)
        if job.has_command:
            barred |= {pool.id for pool in self.pools if launch_blocker(job, pool)}
            barred |= {pool.id for pool in self.rented if job.avoids_spot and pool.purchase == "spot"}
        if job.pinned_pool_id or barred or self.has_reservations:
            row["pools"] = [
                subpool.id
                for subpool in self.subpools
                if job.pinned_pool_id in (None, subpool.pool.id)
                and subpool.pool.id not in barred
                and (subpool.reservation is None or subpool.reservation.team_id == job.team_id)
            ]
        return row

    def _minimum_above_ceiling(self, job: JobSnapshot) -> set[int]:
        """The engine pays by the slot, and knows nothing of a provider's least billed time."""
        if job.cost_ceiling is None:
            return set()
        return {
            pool.id
            for pool in self.rented
            for offer in pool.offers
            if offer.min_billed_seconds > SLOT
            and Tariff((offer,)).cost(gpus_on(job, pool), 0, offer.min_billed_seconds) > job.cost_ceiling
        }

    def _previous_placement(self, job: JobSnapshot) -> dict[str, Any]:
        placement = self.snapshot.placements.get(job.id)
        if placement is None or placement.started or placement.prepare < self.snapshot.now:
            return {}
        # An outside job follows its likely start, wherever the last plan had it.
        if job.queued or job.id in self.snapshot.once(out_of_turn):
            return {}
        start = self.horizon.slot_of(placement.start)
        full_price = self.snapshot.rules.move_price * placement.num_gpus
        price = full_price / (1 + start * SLOT_HOURS / HALF_PRICE_HOURS)
        if saving := self._saving_elsewhere(placement):
            price = min(price, saving / 2)
        pool = subpool_id(placement, self.snapshot)
        return {"promised": {"pool": pool, "start": start, "move_cost": round(price, 4)}}

    def _saving_elsewhere(self, placement: Placement) -> float:
        """What the cheapest pool of the same purchase option would save. A move must cost less than that."""
        pool = self.snapshot.fleet.pools.get(placement.pool_id)
        if not (pool and placement.cost):
            return 0
        if (key := (pool.purchase, placement.start)) not in self.prices:
            self.prices[key] = {
                other.id: float(offer.price_per_gpu_hour) / other.speed
                for other in self.pools
                if other.purchase == pool.purchase
                for offer in other.offers
                if offer.start <= placement.start < offer.end and not offer.is_prepaid
            }
        price = self.prices[key].get(pool.id)
        return float(placement.cost) * (1 - min(self.prices[key].values()) / price) if price else 0
