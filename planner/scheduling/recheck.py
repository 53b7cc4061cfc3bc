"""Checks an answer against the facts at the moment of publishing, which may have moved on."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from planner.engine import Score, SlotPlacement, check
from planner.scheduling.free_capacity import Room, last_slot
from planner.scheduling.placements import to_placements
from planner.scheduling.racks import assign_racks
from planner.scheduling.scenario_builder import PlanningProblem, build_problem
from planner.scheduling.snapshot import Placement, Snapshot
from planner.scheduling.teams import over_budget


@dataclass(frozen=True)
class Checked:
    """A plan that the checker accepts, unless `misfits` names the waiting jobs that no longer fit."""

    problem: PlanningProblem
    slot_placements: list[SlotPlacement]
    placements: dict[int, Placement]
    score: Score
    misfits: set[int]


def recheck(
    snapshot: Snapshot,
    placements: Mapping[int, Placement],
    considered: Collection[tuple[int, int]],
    unchanged: PlanningProblem | None = None,
) -> Checked:
    """Jobs submitted or edited since `considered` are left out: the next plan takes them."""
    jobs = {
        job.id: job
        for job in snapshot.jobs.values()
        if job.is_open and (not job.is_waiting or (job.id, job.revision) in considered)
    }
    problem = build_problem(replace(snapshot, jobs=jobs), bundles_of=placements)
    if unchanged and unchanged.data == problem.data:
        vars(problem)["scenario"] = unchanged.scenario  # Spares parsing it again under the lock.
    slot_placements = problem.slot_placements(placements.values())
    score = check(problem.scenario, slot_placements)
    placed = {
        each
        for slot_placement in slot_placements
        for each in problem.bundles.get(int(slot_placement.job), [int(slot_placement.job)])
    }
    misfits = {job_id for job_id in placements if job_id in jobs and jobs[job_id].is_waiting} - placed
    if score.violations:
        return Checked(
            problem, slot_placements, {}, score, misfits | _misfits(problem, slot_placements, score)
        )
    fitted, without_racks = assign_racks(
        to_placements(problem, slot_placements), problem.snapshot, placements
    )
    misfits |= {each.placement.job_id for each in without_racks} | over_budget(fitted, problem.snapshot)
    return Checked(problem, slot_placements, fitted, score, misfits)


def recheck_dropping(
    snapshot: Snapshot, placements: Mapping[int, Placement], considered: Collection[tuple[int, int]]
) -> Checked:
    """The last resort when facts keep changing: leave the misfits to the next plan as well."""
    while (checked := recheck(snapshot, placements, considered)).misfits:
        considered = {(job_id, revision) for job_id, revision in considered if job_id not in checked.misfits}
    return checked


def _misfits(problem: PlanningProblem, slot_placements: list[SlotPlacement], score: Score) -> set[int]:
    jobs = problem.scenario.job_by_id
    if at_fault := {int(violation.job) for violation in score.violations if violation.job}:
        return at_fault
    room, crowded_out = Room(problem.scenario), set()
    for slot_placement in sorted(
        slot_placements, key=lambda p: (not jobs[p.job].pinned, jobs[p.job].priority, last_slot(jobs[p.job]))
    ):
        room.take(slot_placement)
        if not jobs[slot_placement.job].pinned and (room.free[slot_placement.pool] < 0).any():
            room.take(slot_placement, -1)
            crowded_out.add(int(slot_placement.job))
    if crowded_out:
        return crowded_out
    # What remains is a budget, and the started jobs always fit theirs.
    return {
        placement.job_id
        for placement in to_placements(problem, slot_placements).values()
        if placement.cost and not placement.started
    }
