"""Turns a snapshot into a scenario, and bookings into its placements."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from typing import Any

from core.money import ZERO
from core.slots import HOUR, SLOT, SLOT_HOURS, day_of, midnight, slots_for
from core.weeks import openings
from fleet.pricing import Tariff
from planner.engine import Limits, Placement, Scenario
from planner.planning import work
from planner.planning.capacity import Share, scenario_pools
from planner.planning.facts import Booking, JobFacts, RunFacts, Snapshot
from planner.planning.horizon import Horizon
from planner.planning.room import Room, firm_room, last_slot
from planner.states import Kind

# Moving a start that is this far off costs half the price of moving an imminent one.
HALF_PRICE_HOURS = 12
# An urgent job without a deadline waits this long for own GPUs before it is rented.
URGENT_PATIENCE_SLOTS = 4
NO_LIMITS = Limits(jobs=2**31, pools=2**31, slots=2**31)


@dataclass(frozen=True)
class Problem:
    """A scenario, as the exchange file's content, with what ties it to real time and to the fleet."""

    snapshot: Snapshot
    horizon: Horizon
    shares: Mapping[str, Share]
    data: dict[str, Any]

    @cached_property
    def scenario(self) -> Scenario:
        return Scenario.from_dict(self.data, NO_LIMITS)

    def placements(self, bookings: Iterable[Booking]) -> list[Placement]:
        """Started jobs where they are, and the others as booked, if that still lies ahead."""
        jobs = self.scenario.job_by_id
        placed = [Placement(job.id, job.pinned.pool, job.pinned.runs) for job in jobs.values() if job.pinned]
        for booking in bookings:
            job, share = jobs.get(str(booking.job_id)), _share_id(booking, self.snapshot)
            if job and not job.pinned and not booking.started and share in self.shares:
                runs = self.horizon.runs(booking.spans)
                if runs and booking.start >= self.horizon.start:
                    placed.append(Placement(job.id, share, runs))
        return placed

    @cached_property
    def standing(self) -> list[Placement]:
        """The current plan, in this scenario."""
        return self.placements(self.snapshot.bookings.values())


def build_problem(snapshot: Snapshot, horizon: Horizon | None = None) -> Problem:
    horizon = horizon or Horizon.rolling(snapshot)
    started = defaultdict(list)
    for run in snapshot.runs:
        if run.is_open:
            started[run.pool_id].append(run)
    pools: dict[Share, dict[str, Any]] = {}
    longest = _longest_run(snapshot, horizon)
    for pool in snapshot.fleet.pools.values():
        tail = int(longest / pool.speed)
        pools |= scenario_pools(pool, started[pool.id], snapshot, horizon, tail)
    writer = _JobWriter(snapshot, horizon, list(pools))
    jobs = [row for job in snapshot.jobs.values() if job.is_open and (row := writer.row(job))]
    named = {share.pool.site.slug for share in pools} | {
        site for row in jobs for site in (*row["data_sites"], *row.get("sites", ()))
    }
    data = {
        "format": "gpuplan-scenario/1",
        "name": "live",
        "start": datetime.fromtimestamp(horizon.start, snapshot.zone).isoformat(),
        "slot_minutes": SLOT // 60,
        "slots": horizon.slots,
        "currency": snapshot.currency,
        "resume_slots": snapshot.rules.resume_seconds // SLOT,
        "now": writer.now,
        "sites": [
            {
                "id": site.slug,
                "copy_slots": slots_for(site.copy_minutes),
                "copy_price_per_gb": float(site.copy_price_per_gb),
            }
            for site in snapshot.fleet.sites.values()
            if site.slug in named
        ],
        "pools": list(pools.values()),
        "jobs": jobs,
    }
    problem = Problem(snapshot, horizon, {share.id: share for share in pools}, data)
    return _with_urgent_first(_with_budgets(_with_inference_when_possible(problem)))


def _share_id(held: Booking | RunFacts, snapshot: Snapshot) -> str:
    pool = snapshot.fleet.pools.get(held.pool_id)
    return Share.holding(pool, held.reservation_id).id if pool else "(removed)"


def _longest_run(snapshot: Snapshot, horizon: Horizon) -> int:
    """In seconds on A100, among the waiting jobs that need not be over by the end of the horizon."""
    hours = (
        job.work / job.num_gpus
        for job in snapshot.jobs.values()
        if job.is_waiting and job.num_gpus and (job.deadline is None or job.deadline > horizon.end)
    )
    return int(max(hours, default=0) * HOUR)


class _JobWriter:
    def __init__(self, snapshot: Snapshot, horizon: Horizon, shares: list[Share]) -> None:
        self.snapshot, self.horizon, self.shares = snapshot, horizon, shares
        self.now = horizon.slot_from(snapshot.now)
        self.top_speed = max((share.pool.speed for share in shares), default=1.0)
        self.has_reservations = any(share.reservation for share in shares)

    def row(self, job: JobFacts) -> dict[str, Any] | None:
        """None for a job that has no part in the horizon."""
        runs, fleet = self.snapshot.runs_of(job.id), self.snapshot.fleet
        row: dict[str, Any] = {
            "id": str(job.id),
            "team": job.team,
            "kind": str(job.kind),
            "data_sites": [fleet.sites[site].slug for site in work.data_sites(job, runs, fleet)],
            "release": max(0, self.horizon.slot_from(job.release)),
        }
        placing = self._waiting(job, row["release"]) if job.is_waiting else self._started(job)
        if placing is None:
            return None
        row |= placing | self._goal(job, row["release"])
        if job.checkpointable:
            # Each closing of its window is a pause that the job cannot help.
            pauses = self.snapshot.rules.max_pauses + len(row.get("only_in", ()))
            row |= {"checkpointable": True, "max_pauses": pauses}
        return row

    def _goal(self, job: JobFacts, release: int) -> dict[str, Any]:
        goal: dict[str, Any] = {"value": job.value} if job.value else {}
        if job.deadline is None:
            target = self.horizon.slot_of(self.horizon.midnights[0])
            has_target = job.kind in (Kind.TRAINING, Kind.EXPERIMENT) and release < target
            return goal | ({"target": target} if has_target else {})
        deadline = max(0, self.horizon.slot_of(job.deadline))
        goal["deadline" if deadline <= self.horizon.slots else "due"] = deadline
        return goal | {"priority": job.priority} | ({"urgent": True} if job.urgent else {})

    def _work_ahead(self, job: JobFacts, num_gpus: int) -> float:
        left = work.work_left(job, self.snapshot.runs_of(job.id), self.horizon.start)
        if job.deadline is None and job.checkpointable:
            # Weeks of training that no plan could reach would only dilute the cost and its gap.
            return min(left, num_gpus * self.top_speed * SLOT_HOURS * (self.horizon.slots + 1))
        return left

    def _started(self, job: JobFacts) -> dict[str, Any] | None:
        runs = self.snapshot.open_runs_of(job.id)
        spans = self.horizon.runs((run.start, run.end) for run in runs)
        if not spans:
            return None
        first, last = runs[0], runs[-1]
        row = {"pinned": {"pool": _share_id(first, self.snapshot), "runs": [list(span) for span in spans]}}
        if job.throughput is not None:
            # As the GPUs that it holds, should the type's speed have been edited since.
            speed = self.snapshot.fleet.pools[first.pool_id].speed
            size = {"throughput": min(job.throughput, first.num_gpus * speed), "gpu_step": first.num_gpus}
            return row | size | {"release": spans[0][0]}
        ahead = self._work_ahead(job, first.num_gpus)
        if last.completes and last.end <= self.horizon.end:
            restarts = self.snapshot.rules.resume_seconds // SLOT * (len(spans) - 1)
            working = max(0, sum(end - start for start, end in spans) - restarts)
            speed = self.snapshot.fleet.pools[first.pool_id].speed
            ahead = min(ahead, working * first.num_gpus * speed * SLOT_HOURS)
        return row | {"gpus": first.num_gpus, "work": ahead}

    def _waiting(self, job: JobFacts, release: int) -> dict[str, Any] | None:
        runs, horizon = self.snapshot.runs_of(job.id), self.horizon
        row: dict[str, Any]
        if job.throughput is not None:
            release = max(release, self.now)
            if release >= horizon.slot_of(job.deadline or 0):
                return None
            row = {"throughput": job.throughput, "gpu_step": job.gpu_step, "release": release}
        else:
            restart = work.restart_seconds(runs, self.snapshot.rules) / HOUR * job.num_gpus * self.top_speed
            row = {"gpus": job.num_gpus, "work": self._work_ahead(job, job.num_gpus) + restart}
            if job.pinned_start is not None and job.pinned_start >= self.snapshot.now:
                row["start_at"] = horizon.slot_from(job.pinned_start)
        if max(release, row.get("start_at", 0)) >= horizon.slots:
            return None
        if job.window:
            row["only_in"] = self._openings(job)
        if job.data_gb:
            row["data_gb"] = job.data_gb
        if job.cost_ceiling is not None:
            row["cost_ceiling"] = float(max(ZERO, job.cost_ceiling - work.spent(runs)))
        return row | self._hardware(job) | self._promise(job)

    def _openings(self, job: JobFacts) -> list[list[int]]:
        """A job that cannot pause must not run into the horizon's end, and on past its window."""
        end = self.horizon.end - (0 if job.checkpointable else SLOT)
        return [
            list(run)
            for run in self.horizon.runs(openings(job.window, self.snapshot.zone, self.horizon.start, end))
        ]

    def _hardware(self, job: JobFacts) -> dict[str, Any]:
        row: dict[str, Any] = {}
        if job.min_memory_gb:
            row["min_memory_gb"] = job.min_memory_gb
        if job.platform == "cuda":
            row["cuda_only"] = True
        elif job.platform:
            row["gpu_types"] = sorted(
                {s.pool.gpu_type for s in self.shares if s.pool.platform == job.platform}
            )
        if job.own_only:
            row["own_only"] = True
        if job.sites is not None:
            row["sites"] = sorted(self.snapshot.fleet.sites[site].slug for site in job.sites)
        barred = job.declined_pools | self._minimum_above_ceiling(job)
        if job.pinned_pool_id or barred or self.has_reservations:
            row["pools"] = [
                share.id
                for share in self.shares
                if job.pinned_pool_id in (None, share.pool.id)
                and share.pool.id not in barred
                and (share.reservation is None or share.reservation.team_id == job.team_id)
            ]
        return row

    def _minimum_above_ceiling(self, job: JobFacts) -> set[int]:
        """The engine pays by the slot, and knows nothing of a provider's least billed time."""
        return {
            pool.id
            for pool in (share.pool for share in self.shares if job.cost_ceiling is not None)
            for offer in pool.offers
            if offer.min_billed_seconds > SLOT
            and Tariff((offer,)).cost(work.gpus_on(job, pool), 0, offer.min_billed_seconds)
            > (job.cost_ceiling or ZERO)
        }

    def _promise(self, job: JobFacts) -> dict[str, Any]:
        booking = self.snapshot.bookings.get(job.id)
        if booking is None or booking.started or booking.prepare < self.snapshot.now:
            return {}
        start = self.horizon.slot_of(booking.start)
        price = (
            self.snapshot.rules.move_price * booking.num_gpus / (1 + start * SLOT_HOURS / HALF_PRICE_HOURS)
        )
        return {
            "promised": {
                "pool": _share_id(booking, self.snapshot),
                "start": start,
                "move_cost": round(price, 4),
            }
        }


def _with_inference_when_possible(problem: Problem) -> Problem:
    """A block for which started jobs leave no room at first is served from when they do."""
    if not any(job.throughput is not None and job.is_waiting for job in problem.snapshot.jobs.values()):
        return problem
    room, releases = Room(problem.scenario, problem.placements(())), {}
    for job in problem.scenario.jobs:
        if job.throughput is not None and job.deadline and not job.pinned:
            start = min((room.free_from(job, pool) for pool in room.pools_for(job)), default=job.release)
            if job.release < start < job.deadline:
                releases[job.id] = start
    rows = [
        row | {"release": releases[row["id"]]} if row["id"] in releases else row
        for row in problem.data["jobs"]
    ]
    return replace(problem, data=problem.data | {"jobs": rows}) if releases else problem


def _with_budgets(problem: Problem) -> Problem:
    """Each day's budget, less what runs have spent or will, plus the scenario's price for those runs."""
    snapshot, horizon = problem.snapshot, problem.horizon
    if (budget := snapshot.rules.daily_rent_budget) is None:
        return problem
    scenario, periods = problem.scenario, []
    for start, end in pairwise(
        (midnight(day_of(snapshot.now, snapshot.zone), snapshot.zone), *horizon.midnights)
    ):
        taken = sum((run.rent(start, end) + run.copying(start, end) for run in snapshot.runs), ZERO)
        day, allowance = horizon.touching(start, end), 0.0
        for job in scenario.jobs:
            if job.pinned:
                pool = scenario.pool_by_id[job.pinned.pool]
                billed_gpus = -(-(job.gpus or job.gpu_step) // pool.instance_gpus) * pool.instance_gpus
                prices = sum(
                    sum(pool.price[max(s, day.start) : min(e, day.stop)]) for s, e in job.pinned.runs
                )
                allowance += prices * billed_gpus * SLOT_HOURS * (1 + pool.surcharge)
        periods.append({"end": day.stop, "amount": float(max(ZERO, budget - taken)) + allowance * (1 + 1e-9)})
    total = sum(period["amount"] for period in periods)
    return replace(problem, data=problem.data | {"period_budgets": periods, "rent_budget": total})


def _with_urgent_first(problem: Problem) -> Problem:
    """Give each urgent job, as its deadline, the finish of the first own GPUs that it can get in time."""
    urgent = [job for job in problem.snapshot.jobs.values() if job.urgent and job.is_waiting]
    if not urgent:
        return problem
    room, slots, goals = firm_room(problem.scenario, problem.standing), problem.horizon.slots, {}
    jobs = filter(None, (problem.scenario.job_by_id.get(str(job.id)) for job in urgent))
    for job in sorted(jobs, key=last_slot):
        options = sorted(room.first_options(job), key=lambda option: (option.start, option.finish))
        own = [
            option for option in options if option.pool.purchase == "own" and option.finish <= last_slot(job)
        ]
        if job.deadline is None and job.due is None:
            own = [option for option in own if option.start <= options[0].start + URGENT_PATIENCE_SLOTS]
            own = own or options
        if own and job.start_at is None:
            best = own[0]
            room.take(Placement(job.id, best.pool.id, ((best.start, min(best.finish, slots)),)))
            goals[job.id] = {"deadline" if best.finish <= slots else "due": best.finish}
    rows = [
        {name: value for name, value in row.items() if name not in ("deadline", "due")}
        | goals[row["id"]]
        | {"priority": 2, "urgent": True}
        if row["id"] in goals
        else row
        for row in problem.data["jobs"]
    ]
    return replace(problem, data=problem.data | {"jobs": rows})
