"""Rent that only a deadline needs begins as late as is safe, since own GPUs may come free before then."""

from collections.abc import Container
from dataclasses import replace

from planner.scheduling.dependencies import in_chains
from planner.scheduling.free_capacity import Candidate, candidates_for, last_slot
from planner.scheduling.placements import placements_of_one
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.snapshot import JobSnapshot, Placement, Placements, Snapshot


def may_defer(job: JobSnapshot, snapshot: Snapshot, chained: Container[int]) -> bool:
    """Budgets are by the day or month, so rent that counts against one stays where the plan has it."""
    has_budget = snapshot.rules.daily_rent_budget is not None or snapshot.has_monthly_budget(job)
    is_steered = job.urgent or job.pinned_pool_id or job.pinned_start or job.id in chained
    return bool(job.deadline and job.spread) and not (has_budget or is_steered)


def with_rent_deferred(problem: PlanningProblem, placements: Placements) -> dict[int, Placement]:
    snapshot, scenario = problem.snapshot, problem.scenario
    chained, deferred = in_chains(snapshot.jobs.values()), dict(placements)
    rented = [
        each
        for each in placements.values()
        if each.cost and not (each.started or each.bundle) and len(each.segments) == 1 and each.completes
        if may_defer(snapshot.jobs[each.job_id], snapshot, chained)
    ]
    for placed in problem.slot_placements(rented)[len(problem.started) :]:
        candidate, start = Candidate.of(scenario, placed), placed.runs[0][0]
        own = (
            problem.subpools[each.pool.id] for each in candidates_for(scenario, candidate.job) if each.is_own
        )
        fits_own = any(candidate.gpus <= (each.pool.largest_size(snapshot.now) or 0) for each in own)
        if candidate.is_own or any(gpus is not None for gpus in candidate.pool.gpus) or not fits_own:
            continue
        # One slot is kept for the plan that follows if own GPUs have not come free.
        starts = candidate.starts(min(last_slot(candidate.job), scenario.slots) - 1)
        starts = starts[starts >= start]
        if len(starts) > 1 and starts[0] == start:
            costs = candidate.costs(starts)
            later = placements_of_one(problem, candidate.at(int(starts[costs <= costs[0] + 1e-9][-1])))[0]
            if later.cost <= (planned := placements[later.job_id]).cost:
                deferred[later.job_id] = replace(later, reason=planned.reason)
    return deferred
