"""Turns a snapshot into a scenario, and placements into that scenario's slots."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np

from core.money import ZERO, total
from core.slots import FOREVER, HOUR, SLOT, Instant, day_of, midnight, slots_for
from planner.engine import Job, Limits, Scenario, Score, SlotPlacement, check
from planner.engine.checker import Budget, PlacedJob
from planner.engine.parse import KnownJobs, parse_scenario
from planner.scheduling import selection
from planner.scheduling.background import Background
from planner.scheduling.caps import Turns, turns_under_caps
from planner.scheduling.dependencies import chained
from planner.scheduling.free_capacity import Candidate, FreeCapacity, candidates_for, last_slot
from planner.scheduling.horizon import Horizon
from planner.scheduling.job_bundles import Bundles, merged, waiting_bundles
from planner.scheduling.scenario_jobs import JobWriter, subpool_id
from planner.scheduling.scenario_pools import Subpool, scenario_pools
from planner.scheduling.snapshot import JobSnapshot, Placement, Placements, Snapshot
from planner.scheduling.teams import MonthlyBudgets

# An urgent job without a deadline waits this long for own GPUs before it is rented.
URGENT_PATIENCE_SLOTS = 4
NO_LIMITS = Limits(jobs=2**31, pools=2**31, slots=2**31)
_known_jobs = KnownJobs(most=25_000)


@dataclass(frozen=True)
class PlanningProblem:
    """A scenario, with what ties it to real time and to the fleet.

    `content` is the exchange file's, but for the sites and the jobs of the `background`.
    """

    snapshot: Snapshot
    horizon: Horizon
    subpools: Mapping[str, Subpool]
    content: dict[str, Any]
    bundles: Bundles
    outside: frozenset[int] = frozenset()  # The waiting jobs that it leaves out.
    pools_outside: int = 0
    background: Background | None = None
    reduced_from: "PlanningProblem | None" = None

    @cached_property
    def data(self) -> dict[str, Any]:
        """The exchange file's content."""
        jobs = self.background.among(self.content["jobs"]) if self.background else self.content["jobs"]
        named = {pool["site"] for pool in self.content["pools"]}
        named |= {site for row in jobs for site in (*row["data_sites"], *row.get("sites", ()))}
        sites = [
            {
                "id": site.slug,
                "copy_slots": slots_for(site.copy_minutes),
                "copy_price_per_gb": float(site.copy_price_per_gb),
            }
            | ({"bandwidth_gbit": site.bandwidth_gbit} if site.bandwidth_gbit else {})
            for site in self.snapshot.fleet.sites.values()
            if site.slug in named
        ]
        return self.content | {"sites": sites, "jobs": jobs}

    def reduced(self) -> "PlanningProblem":
        """The problem without the background's jobs and their GPUs, if that ranks all plans alike.

        It does not if fairness is at stake, which looks at who holds the GPUs. Nor if the background leaves
        a pool too small for a job that is `due`, whose lateness depends on the pools that could hold it.
        """
        content = self.content
        if "patience_hours" in content or any("share" in team for team in content.get("teams", ())):
            return self
        rows = (row for row in content["jobs"] if "due" in row and "pinned" not in row)
        due = {size for row in rows for size in row.get("gpu_choices", [row["gpus"]])}
        pools = zip(self.foreground.content["pools"], content["pools"], strict=True)
        sizes = ((np.max(part["gpus"]), np.max(pool["gpus"])) for part, pool in pools if part is not pool)
        is_too_small = due and any(left < gpus <= size for left, size in sizes for gpus in due)
        return self if is_too_small else self.foreground

    @cached_property
    def foreground(self) -> "PlanningProblem":
        """Without the background's jobs and their GPUs. The same places are free, at the same cost."""
        if not (self.background and self.background.runs):
            return self
        snapshot = selection.without(self.snapshot, frozenset(self.background.runs))
        content = self.content | {"pools": self.background.subtracted_from(self.content["pools"])}
        return replace(self, snapshot=snapshot, content=content, background=None, reduced_from=self)

    def restored(self) -> "PlanningProblem":
        """The problem that this was reduced from, with the changes that its jobs have had since."""
        whole, jobs = self.reduced_from or self, self.content["jobs"]
        return whole if whole.content["jobs"] is jobs else whole.with_content(jobs=jobs)

    @cached_property
    def background_score(self) -> Score:
        """What the background adds to the score of every plan."""
        names = set(map(str, self.background.runs if self.background else ()))
        jobs = tuple(job for job in self.scenario.jobs if job.id in names)
        return check(replace(self.scenario, jobs=jobs), (each for each in self.started if each.job in names))

    @cached_property
    def scenario(self) -> Scenario:
        return parse_scenario(self.data, NO_LIMITS, _known_jobs)

    @cached_property
    def _first_in_bundle(self) -> dict[int, int]:
        return {job_id: first for first, jobs in self.bundles.items() for job_id in jobs}

    def job_for(self, job_id: int) -> Job | None:
        """The scenario's job that stands for this one."""
        return self.scenario.job_by_id.get(str(self._first_in_bundle.get(job_id, job_id)))

    def job_snapshot(self, name: str) -> JobSnapshot:
        """For the id of a scenario's job."""
        return self.snapshot.jobs[int(name)]

    @cached_property
    def started(self) -> list[SlotPlacement]:
        jobs = self.scenario.jobs
        return [SlotPlacement(job.id, job.started.pool, job.started.runs) for job in jobs if job.started]

    @cached_property
    def waiting_blocks(self) -> list[Job]:
        """The blocks of inference that have not started."""
        return [job for job in self.scenario.jobs if job.throughput is not None and not job.started]

    def slot_placements(self, placements: Iterable[Placement]) -> list[SlotPlacement]:
        """Started jobs where they are, and the others as placed, if that still lies ahead."""
        jobs = self.scenario.job_by_id
        placed = list(self.started)
        for placement in placements:
            if placement.started or (job := jobs.get(str(placement.job_id))) is None or job.started:
                continue
            if (subpool := subpool_id(placement, self.snapshot)) in self.subpools:
                runs = self.horizon.runs(placement.spans)
                if runs and placement.start >= self.horizon.start:
                    size = placement.num_gpus if job.gpu_choices else None
                    placed.append(SlotPlacement(job.id, subpool, runs, size))
        return placed

    @cached_property
    def current_plan(self) -> list[SlotPlacement]:
        """The current plan, in this scenario."""
        return self.slot_placements(self.snapshot.placements.values())

    def with_rows(self, table: str, changes: Mapping[str, dict[str, Any]]) -> Self:
        """With changed values in some "jobs" or "pools", by id. A value of None removes its key."""

        def changed(row: dict[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in (row | changes[row["id"]]).items() if value is not None}

        rows = [changed(row) if row["id"] in changes else row for row in self.content[table]]
        return self.with_content(**{table: rows}) if changes else self

    def with_content(self, **fields: object) -> Self:
        return replace(self, content=self.content | fields)

    def with_late_starts(self, placements: Placements) -> Self:
        """With each block of inference that `placements` serve late released only then.

        The engine serves a block from its release or not at all.
        """
        changes = {}
        for block in self.waiting_blocks:
            if (placement := placements.get(int(block.id))) and not placement.started:
                start = self.horizon.slot_of(placement.start)
                if block.release < start < last_slot(block):
                    changes[block.id] = {"release": start}
        return self.with_rows("jobs", changes)

    def without_missed_start_limits(self, placements: Placements) -> Self:
        """Without `start_by` for the jobs that `placements` start after it, or do not get done in time.

        It only keeps renting possible, which a budget or a cost limit may rule out.
        """
        changes = {}
        for row in (row for row in self.content["jobs"] if "start_by" in row):
            job, placement = self.job_snapshot(row["id"]), placements.get(int(row["id"]))
            is_in_time = placement and (placement.finish or FOREVER) <= (job.deadline or FOREVER)
            if not (placement and is_in_time and self.horizon.slot_of(placement.start) <= row["start_by"]):
                changes[row["id"]] = {"start_by": None}
        return self.with_rows("jobs", changes)


def build_problem(
    snapshot: Snapshot, horizon: Horizon | None = None, *, bundles_of: Placements | None = None
) -> PlanningProblem:
    """With `bundles_of`, short jobs share GPUs only as they do in those placements.

    With a `horizon` it is about a given period, and has all its jobs, however many.
    """
    outside = selection.jobs_set_aside(snapshot)
    if horizon is None:
        rest = selection.without(snapshot, outside)
        horizon = Horizon.rolling(rest)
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
    surplus = selection.subpools_over_limit(snapshot, list(pools))
    pools = {subpool: row for subpool, row in pools.items() if subpool not in surplus}
    writer = JobWriter(planned, horizon, list(pools))
    if writer.opportunity_prices.any():
        for subpool in (each for each in pools if each.pool.is_own):
            prices = writer.opportunity_prices * subpool.pool.speed * subpool.gpu_share
            pools[subpool]["opportunity_price"] = prices.round(4).tolist()
    background = Background(writer, chain(*started.values()))
    others = (job for job in planned.jobs.values() if job.id not in background.runs and job.is_open)
    turns = turns_under_caps(planned, horizon.end, bundles_of)
    rows = (writer.row(job) for job in others if job.id not in turns.too_late)
    jobs = chained(list(filter(None, rows)), snapshot.jobs)
    _add_turns(jobs, turns)
    for row in jobs:
        if bundle := bundles.get(int(row["id"])):
            row |= {"lane": list(map(str, bundle)), "max_pauses": 0}
    data = {
        "format": "gpuplan-scenario/1",
        "name": "live",
        "start": datetime.fromtimestamp(horizon.start, snapshot.zone).isoformat(),
        "slot_minutes": SLOT // 60,
        "slots": horizon.slots,
        "currency": snapshot.currency,
        "resume_slots": snapshot.rules.resume_seconds // SLOT,
        "now": writer.now,
        "pools": list(pools.values()),
        "jobs": jobs,
    }
    if any("waited_hours" in row for row in jobs):
        data["patience_hours"] = snapshot.rules.patience_hours
    by_id = {subpool.id: subpool for subpool in pools}
    problem = PlanningProblem(snapshot, horizon, by_id, data, bundles, outside, len(surplus), background)
    return _with_urgent_first(_with_teams(_with_budgets(_with_inference_when_possible(problem))))


def _add_turns(rows: list[dict[str, Any]], turns: Turns) -> None:
    by_job = {int(row["id"]): row for row in rows} if turns.after else {}
    for job_id in turns.after.keys() & by_job.keys():
        row, earlier = by_job[job_id], turns.after[job_id] & by_job.keys()
        if earlier:
            row["after"] = sorted({*row.get("after", ()), *map(str, earlier)})
        if "gpu_choices" in row:
            row["gpu_choices"] = [
                size for size in row["gpu_choices"] if size <= turns.sizes[job_id][-1]
            ] or row["gpu_choices"]


def _longest_run(snapshot: Snapshot, horizon: Horizon) -> int:
    """In seconds on A100, among the waiting jobs that need not be over by the end of the horizon."""
    hours = (
        job.at_size(job.sizes[0]).work / job.sizes[0]
        for job in snapshot.jobs.values()
        if job.is_waiting and job.num_gpus and (job.deadline is None or job.deadline > horizon.end)
    )
    return int(max(hours, default=0) * HOUR)


def _with_inference_when_possible(problem: PlanningProblem) -> PlanningProblem:
    """A block for which started jobs leave no room at first is served from when they do."""
    if not any(job.throughput is not None and job.is_waiting for job in problem.snapshot.jobs.values()):
        return problem
    scenario = problem.foreground.scenario
    capacity = FreeCapacity(scenario, problem.foreground.started)
    changes = {}
    for job in scenario.jobs:
        if job.throughput is not None and job.deadline and not job.started:
            start = min(map(capacity.serves_from, candidates_for(scenario, job)), default=job.release)
            if job.release < start < job.deadline:
                changes[job.id] = {"release": start}
    return problem.with_rows("jobs", changes)


def _with_budgets(problem: PlanningProblem) -> PlanningProblem:
    snapshot = problem.snapshot
    if (budget := snapshot.rules.daily_rent_budget) is None:
        return problem
    today = midnight(day_of(snapshot.now, snapshot.zone), snapshot.zone)
    periods = []
    for start, end in pairwise((today, *problem.horizon.midnights)):
        taken = total(run.cost_between(start, end) for run in snapshot.runs)
        periods.append(_budget_row(problem, start, end, budget - taken))
    whole = sum(period["amount"] for period in periods)
    return problem.with_content(period_budgets=periods, rent_budget=whole)


def _with_teams(problem: PlanningProblem) -> PlanningProblem:
    """With the teams that have a fair share or a budget."""
    money_left = MonthlyBudgets(problem.snapshot).left
    rows = []
    for team in problem.snapshot.teams.values():
        row: dict[str, Any] = {"share": team.share, "recent_use": team.recent_use} if team.share else {}
        if budgets := [
            _budget_row(problem, month.start, month.end, left, team.slug)
            for month, left in money_left.get((team.id, None), {}).items()
            if month.start < problem.horizon.end and month.end > problem.horizon.start
        ]:
            row["budgets"] = budgets
        if row:
            rows.append({"id": team.slug} | row)
    return problem.with_content(teams=rows) if rows else problem


def _budget_row(
    problem: PlanningProblem, start: Instant, end: Instant, left: Decimal, team: str | None = None
) -> dict[str, float]:
    """What is `left` after all runs, plus what the engine counts for them again and a little for rounding."""
    scenario, slots = problem.foreground.scenario, problem.horizon.touching(start, end)
    budget = Budget("budgets", slots.start, slots.stop, float(max(ZERO, left)), team)
    counted = sum(
        PlacedJob(scenario, job, scenario.pool_by_id[job.started.pool], job.started.runs, None).spent_from(
            budget
        )
        for job in scenario.jobs
        if job.started and team in (None, job.team)
    )
    return {"end": slots.stop, "amount": budget.amount + counted * (1 + 1e-9)}


def _with_urgent_first(problem: PlanningProblem) -> PlanningProblem:
    """Give each urgent job, as its deadline, the finish of the first own GPUs that it can get in time."""
    urgent = [job for job in problem.snapshot.jobs.values() if job.urgent and job.is_waiting]
    if not urgent:
        return problem
    scenario = problem.foreground.scenario
    capacity = FreeCapacity.after_fixed_jobs(scenario, problem.foreground.current_plan)
    jobs = filter(None, (scenario.job_by_id.get(str(job.id)) for job in urgent))
    changes = {}
    # One that waits for others cannot have the first free GPUs. Its tier alone makes it urgent.
    for job in sorted((job for job in jobs if not job.after and job.start_at is None), key=last_slot):
        if run := _urgent_run(capacity, job):
            start, candidate = run
            capacity.take(candidate.at(start))
            finish = start + candidate.length
            goal = {"deadline" if finish <= scenario.slots else "due": finish}
            changes[job.id] = {"deadline": None, "due": None, "priority": 2, "urgent": True} | goal
    return problem.with_rows("jobs", changes)


def _urgent_run(capacity: FreeCapacity, job: Job) -> tuple[int, Candidate] | None:
    """The first start on own GPUs that is soon enough. Without one, a job with no deadline takes any."""
    free = ((capacity.starts(each), each) for each in candidates_for(capacity.scenario, job))
    runs = [(int(starts[0]), each) for starts, each in free if len(starts)]
    runs.sort(key=lambda run: (run[0], run[1].length))
    own = [(start, each) for start, each in runs if each.is_own and start + each.length <= last_slot(job)]
    if job.deadline is None and job.due is None:
        own = [(start, each) for start, each in own if start <= runs[0][0] + URGENT_PATIENCE_SLOTS] or runs
    return own[0] if own else None
