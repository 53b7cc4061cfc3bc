"""Moves single jobs in an answer of the optimizer, which sees no nodes and has no liking for slices."""

from collections.abc import Iterable, Mapping

import numpy as np

from planner.engine import Job, Pool, SlotPlacement, shape
from planner.scheduling.dependencies import in_chains
from planner.scheduling.free_capacity import Room
from planner.scheduling.placer import Placer
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.snapshot import Placement


def onto_slices(problem: PlanningProblem, slot_placements: Iterable[SlotPlacement]) -> list[SlotPlacement]:
    """Each small job moves to the smallest slice on which it starts as soon and costs no more."""
    slot_placements = list(slot_placements)
    slices = sorted((share for share in problem.shares.values() if share.cut), key=lambda s: s.gpu_share)
    if not slices:
        return slot_placements
    scenario, room = problem.scenario, Room(problem.scenario, slot_placements)
    linked = in_chains(problem.snapshot.jobs.values())
    for at, slot_placement in enumerate(slot_placements):
        job, start = scenario.job_by_id[slot_placement.job], slot_placement.runs[0][0]
        is_promised = job.promised and (job.promised.pool, job.promised.start) == (slot_placement.pool, start)
        if (
            job.pinned
            or is_promised
            or int(job.id) in linked
            or not problem.snapshot.jobs[int(job.id)].gpu_share
        ):
            continue
        pool, size = scenario.pool_by_id[slot_placement.pool], problem.shares[slot_placement.pool].gpu_share
        if slot_placement.runs != ((start, min(start + shape(scenario, job, pool)[1], scenario.slots)),):
            continue
        room.take(slot_placement, -1)
        suitable, now = {each.id for each in room.pools_for(job)}, _price_at(room, job, pool, start)
        for share in slices:
            if now and share.gpu_share < size and share.id in suitable:
                smaller = scenario.pool_by_id[share.id]
                then = _price_at(room, job, smaller, start)
                if then and then[0] <= now[0] and then[1] <= now[1]:
                    slot_placements[at] = _placement(room, job, smaller, start)
                    break
        room.take(slot_placements[at])
    return slot_placements


def repaired(
    problem: PlanningProblem, fitted: Mapping[int, Placement], wanted: Iterable[SlotPlacement]
) -> dict[int, Placement]:
    """`fitted`, with the other wanted jobs at their best places that real nodes have room for.

    Those that come after them are placed anew too.
    """
    plan = Placer(problem)
    plan.adopt(fitted)
    plan.fill_in(each.job for each in wanted if not problem.scenario.job_by_id[each.job].pinned)
    return plan.placements


def _price_at(room: Room, job: Job, pool: Pool, start: int) -> tuple[int, float] | None:
    starts, late, costs = room.priced(job, pool)
    return next(((int(late[at]), float(costs[at])) for at in np.flatnonzero(starts == start)), None)


def _placement(room: Room, job: Job, pool: Pool, start: int) -> SlotPlacement:
    end = min(start + shape(room.scenario, job, pool)[1], room.scenario.slots)
    return SlotPlacement(job.id, pool.id, ((start, end),))
