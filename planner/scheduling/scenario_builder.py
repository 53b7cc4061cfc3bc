"""Turns a snapshot into a scenario, and placements into its placements."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from typing import Any

from core.money import ZERO
from core.slots import HOUR, SLOT, SLOT_HOURS, day_of, midnight, slots_for
from planner.engine import Job, Limits, Scenario, SlotPlacement
from planner.engine.parse import KnownJobs, parse_scenario
from planner.scheduling import selection
from planner.scheduling.dependencies import chained
from planner.scheduling.free_capacity import Room, firm_room, last_slot
from planner.scheduling.horizon import Horizon
from planner.scheduling.job_bundles import Lanes, merged, waiting_bundles
from planner.scheduling.scenario_jobs import JobWriter, share_id
from planner.scheduling.scenario_pools import Subpool, scenario_pools
from planner.scheduling.snapshot import Placement, Snapshot
from planner.scheduling.teams import team_rows

# An urgent job without a deadline waits this long for own GPUs before it is rented.
URGENT_PATIENCE_SLOTS = 4
NO_LIMITS = Limits(jobs=2**31, pools=2**31, slots=2**31)
_known_jobs = KnownJobs(most=25_000)


@dataclass(frozen=True)
class PlanningProblem:
    """A scenario, as the exchange file's content, with what ties it to real time and to the fleet."""

    snapshot: Snapshot
    horizon: Horizon
    shares: Mapping[str, Subpool]
    data: dict[str, Any]
    bundles: Lanes
    outside: frozenset[int] = frozenset()  # The waiting jobs that it leaves out.
    pools_outside: int = 0

    @cached_property
    def scenario(self) -> Scenario:
        return parse_scenario(self.data, NO_LIMITS, _known_jobs)

    @cached_property
    def _first_in_bundle(self) -> dict[int, int]:
        return {job_id: first for first, jobs in self.bundles.items() for job_id in jobs}

    def job_for(self, job_id: int) -> Job | None:
        """The scenario's job that stands for this one."""
        return self.scenario.job_by_id.get(str(self._first_in_bundle.get(job_id, job_id)))

    def slot_placements(self, placements: Iterable[Placement]) -> list[SlotPlacement]:
        """Started jobs where they are, and the others as booked, if that still lies ahead."""
        jobs = self.scenario.job_by_id
        placed = [
            SlotPlacement(job.id, job.pinned.pool, job.pinned.runs) for job in jobs.values() if job.pinned
        ]
        for placement in placements:
            job, share = jobs.get(str(placement.job_id)), share_id(placement, self.snapshot)
            if job and not job.pinned and not placement.started and share in self.shares:
                runs = self.horizon.runs(placement.spans)
                if runs and placement.start >= self.horizon.start:
                    placed.append(SlotPlacement(job.id, share, runs))
        return placed

    @cached_property
    def standing(self) -> list[SlotPlacement]:
        """The current plan, in this scenario."""
        return self.slot_placements(self.snapshot.placements.values())


def build_problem(
    snapshot: Snapshot, horizon: Horizon | None = None, *, bundles_of: Mapping[int, Placement] | None = None
) -> PlanningProblem:
    """With `bundles_of`, short jobs share GPUs only as they do in those placements.

    With a `horizon` it is about a given period, and has all its jobs, however many.
    """
    outside = selection.jobs_set_aside(snapshot)
    if horizon is None:
        rest = selection.without(snapshot, outside)
        horizon = selection.shortened(Horizon.rolling(rest), snapshot.rules.max_slots)
        outside |= selection.jobs_over_limit(rest, horizon)
    inside = selection.without(snapshot, outside)
    bundles = waiting_bundles(inside, bundles_of)
    started, planned = defaultdict(list), merged(inside, bundles)
    for run in planned.runs:
        if run.is_open:
            started[run.pool_id].append(run)
    pools: dict[Subpool, dict[str, Any]] = {}
    longest = _longest_run(inside, horizon)
    for pool in snapshot.fleet.pools.values():
        slowdown = max((kind.slowdown for group in pool.sharing for kind in group.kinds), default=1)
        tail = int(longest / pool.speed * slowdown)
        pools |= scenario_pools(pool, started[pool.id], snapshot, horizon, tail)
    surplus = selection.shares_over_limit(snapshot, list(pools))
    pools = {share: row for share, row in pools.items() if share not in surplus}
    writer = JobWriter(planned, horizon, list(pools))
    jobs = [row for job in planned.jobs.values() if job.is_open and (row := writer.row(job))]
    jobs = chained(jobs, snapshot.jobs)
    for row in jobs:
        if bundle := bundles.get(int(row["id"])):
            row |= {"lane": list(map(str, bundle)), "max_pauses": 0}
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
    if any("waited_hours" in row for row in jobs):
        data["patience_hours"] = snapshot.rules.patience_hours
    problem = PlanningProblem(
        snapshot, horizon, {share.id: share for share in pools}, data, bundles, outside, len(surplus)
    )
    return _with_urgent_first(_with_teams(_with_budgets(_with_inference_when_possible(problem))))


def _longest_run(snapshot: Snapshot, horizon: Horizon) -> int:
    """In seconds on A100, among the waiting jobs that need not be over by the end of the horizon."""
    hours = (
        job.work / job.num_gpus
        for job in snapshot.jobs.values()
        if job.is_waiting and job.num_gpus and (job.deadline is None or job.deadline > horizon.end)
    )
    return int(max(hours, default=0) * HOUR)


def _with_inference_when_possible(problem: PlanningProblem) -> PlanningProblem:
    """A block for which started jobs leave no room at first is served from when they do."""
    if not any(job.throughput is not None and job.is_waiting for job in problem.snapshot.jobs.values()):
        return problem
    room, releases = Room(problem.scenario, problem.slot_placements(())), {}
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


def _with_budgets(problem: PlanningProblem) -> PlanningProblem:
    """Each day's budget, less what runs have spent or will, plus the scenario's price for those runs."""
    snapshot, horizon = problem.snapshot, problem.horizon
    if (budget := snapshot.rules.daily_rent_budget) is None:
        return problem
    scenario, periods = problem.scenario, []
    for start, end in pairwise(
        (midnight(day_of(snapshot.now, snapshot.zone), snapshot.zone), *horizon.midnights)
    ):
        taken = sum((run.cost_between(start, end) for run in snapshot.runs), ZERO)
        day = horizon.touching(start, end)
        periods.append(
            {"end": day.stop, "amount": float(max(ZERO, budget - taken)) + _pinned_cost(scenario, day)}
        )
    total = sum(period["amount"] for period in periods)
    return replace(problem, data=problem.data | {"period_budgets": periods, "rent_budget": total})


def _with_teams(problem: PlanningProblem) -> PlanningProblem:
    rows = team_rows(problem.snapshot, problem.horizon, lambda *part: _pinned_cost(problem.scenario, *part))
    return replace(problem, data=problem.data | {"teams": rows}) if rows else problem


def _pinned_cost(scenario: Scenario, slots: slice, team: str | None = None) -> float:
    """What the scenario counts against a budget for started jobs, and a little for rounding."""
    cost = 0.0
    for job in scenario.jobs:
        if job.pinned and team in (None, job.team):
            pool = scenario.pool_by_id[job.pinned.pool]
            billed_gpus = -(-(job.gpus or job.gpu_step) // pool.instance_gpus) * pool.instance_gpus
            prices = sum(
                sum(pool.price[max(s, slots.start) : min(e, slots.stop)]) for s, e in job.pinned.runs
            )
            cost += prices * billed_gpus * SLOT_HOURS * (1 + pool.surcharge)
    return cost * (1 + 1e-9)


def _with_urgent_first(problem: PlanningProblem) -> PlanningProblem:
    """Give each urgent job, as its deadline, the finish of the first own GPUs that it can get in time."""
    urgent = [job for job in problem.snapshot.jobs.values() if job.urgent and job.is_waiting]
    if not urgent:
        return problem
    room, slots, goals = firm_room(problem.scenario, problem.standing), problem.horizon.slots, {}
    jobs = filter(None, (problem.scenario.job_by_id.get(str(job.id)) for job in urgent))
    # One that waits for others cannot have the first free GPUs. Its tier alone makes it urgent.
    for job in sorted((job for job in jobs if not job.after), key=last_slot):
        options = sorted(room.first_options(job), key=lambda option: (option.start, option.finish))
        own = [
            option for option in options if option.pool.purchase == "own" and option.finish <= last_slot(job)
        ]
        if job.deadline is None and job.due is None:
            own = [option for option in own if option.start <= options[0].start + URGENT_PATIENCE_SLOTS]
            own = own or options
        if own and job.start_at is None:
            best = own[0]
            room.take(SlotPlacement(job.id, best.pool.id, ((best.start, min(best.finish, slots)),)))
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
