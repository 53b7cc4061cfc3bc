"""Checks an answer against the facts at the moment of publishing, which may have moved on."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from planner.engine import Score, SlotPlacement, check
from planner.scheduling.free_capacity import FreeCapacity, last_slot
from planner.scheduling.placements import to_placements
from planner.scheduling.racks import assign_racks
from planner.scheduling.scenario_builder import PlanningProblem, build_problem
from planner.scheduling.snapshot import Placement, Placements, Snapshot
from planner.scheduling.teams import over_budget


@dataclass(frozen=True)
class CheckedPlan:
    """A plan that the checker accepts, unless `unplaceable` names the waiting jobs that no longer fit."""

    problem: PlanningProblem
    slot_placements: list[SlotPlacement]
    placements: dict[int, Placement]
    score: Score
    unplaceable: set[int]


def recheck(
    snapshot: Snapshot,
    placements: Placements,
    considered: Collection[tuple[int, int]],
    unchanged: PlanningProblem | None = None,
) -> CheckedPlan:
    """Jobs submitted or edited since `considered` are left out: the next plan takes them."""
    jobs = {
        job.id: job
        for job in snapshot.jobs.values()
        if job.is_open and (not job.is_waiting or (job.id, job.revision) in considered)
    }
    problem = build_problem(replace(snapshot, jobs=jobs), bundles_of=placements)
    if unchanged and unchanged.data == problem.data:
        vars(problem)["scenario"] = unchanged.scenario  # Spares parsing it again under the lock.
    problem = problem.with_late_starts(placements).without_missed_start_limits(placements)
    slot_placements = problem.slot_placements(placements.values())
    score = check(problem.scenario, slot_placements)
    firsts = [int(each.job) for each in slot_placements]
    placed = {job_id for first in firsts for job_id in problem.bundles.get(first, [first])}
    unplaceable = {job_id for job_id in placements if job_id in jobs and jobs[job_id].is_waiting} - placed
    if score.violations:
        unplaceable |= _at_fault(problem, slot_placements, score)
        return CheckedPlan(problem, slot_placements, {}, score, unplaceable)
    fitted, unplaced = assign_racks(to_placements(problem, slot_placements), problem.snapshot, placements)
    unplaceable |= {each.placement.job_id for each in unplaced} | over_budget(fitted, problem.snapshot)
    return CheckedPlan(problem, slot_placements, fitted, score, unplaceable)


def recheck_dropping(
    snapshot: Snapshot, placements: Placements, considered: Collection[tuple[int, int]]
) -> CheckedPlan:
    """The last resort when facts keep changing: leave those that no longer fit to the next plan as well."""
    while (checked := recheck(snapshot, placements, considered)).unplaceable:
        considered = {(pk, revision) for pk, revision in considered if pk not in checked.unplaceable}
    return checked


def _at_fault(problem: PlanningProblem, slot_placements: list[SlotPlacement], score: Score) -> set[int]:
    """The waiting jobs that break a rule of their own, or else overbook a pool, or else a budget."""
    if named := {int(violation.job) for violation in score.violations if violation.job}:
        return named
    jobs = problem.scenario.job_by_id
    capacity = FreeCapacity(problem.scenario, problem.started)
    waiting = (placed for placed in slot_placements if not jobs[placed.job].started)
    crowded_out = set()
    for placed in sorted(waiting, key=lambda each: (jobs[each.job].priority, last_slot(jobs[each.job]))):
        capacity.take(placed)
        if (capacity.free[placed.pool] < 0).any():
            capacity.take(placed, -1)
            crowded_out.add(int(placed.job))
    if crowded_out:
        return crowded_out
    # The started jobs always fit their budgets.
    placements = to_placements(problem, slot_placements).values()
    return {each.job_id for each in placements if each.cost and not each.started}
