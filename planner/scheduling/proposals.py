"""Pauses that would save an urgent job or online inference. They are only ever proposed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from core.slots import Instant
from planner.engine import Job, Pool, SlotPlacement, shape
from planner.scheduling.free_capacity import Room, firm_room
from planner.scheduling.lateness import expected_delay
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.snapshot import Placement
from planner.states import JobState


@dataclass(frozen=True)
class PauseProposal:
    job_id: int
    pool_id: int
    pause: tuple[int, ...]  # job ids
    finish: Instant


def propose_pauses(problem: PlanningProblem, placements: Mapping[int, Placement]) -> list[PauseProposal]:
    snapshot, slot_placements = problem.snapshot, problem.slot_placements(placements.values())
    proposals = []
    for facts in snapshot.jobs.values():
        job, placement = problem.scenario.job_by_id.get(str(facts.id)), placements.get(facts.id)
        if not (
            job and facts.is_waiting and facts.deadline and (facts.urgent or facts.throughput is not None)
        ):
            continue
        if placement and expected_delay(facts, placement, snapshot) == 0:
            continue
        if job.throughput is not None:
            job = replace(job, release=max(problem.scenario.now, problem.horizon.slot_from(facts.release)))
        others = [slot_placement for slot_placement in slot_placements if slot_placement.job != job.id]
        deadline = problem.horizon.slot_of(facts.deadline)
        own = [pool for pool in Room(problem.scenario).pools_for(job) if pool.purchase == "own"]
        ways = [way for pool in own if (way := _way(problem, job, pool, others, deadline))]
        if ways:
            proposals.append(
                min(ways, key=lambda way: sum(snapshot.jobs[each].num_gpus for each in way.pause))
            )
    return proposals


def _way(
    problem: PlanningProblem, job: Job, pool: Pool, others: list[SlotPlacement], deadline: int
) -> PauseProposal | None:
    """Pause everything that can pause, then let the largest go on again while the job still fits."""
    room, jobs = firm_room(problem.scenario, others), problem.snapshot.jobs

    def finish() -> int | None:
        starts, length = room.fits(job, pool)[0], shape(problem.scenario, job, pool)[1]
        return int(starts[0]) + length if len(starts) and starts[0] + length <= deadline else None

    pausable = [
        slot_placement
        for slot_placement in others
        if slot_placement.pool == pool.id
        and (other := jobs[int(slot_placement.job)]).state == JobState.RUNNING
        and other.checkpointable
        and not other.urgent
    ]
    for slot_placement in pausable:
        room.take(slot_placement, -1)
    paused = []
    for slot_placement in sorted(
        pausable, key=lambda slot_placement: -jobs[int(slot_placement.job)].num_gpus
    ):
        room.take(slot_placement)
        if finish() is None:
            room.take(slot_placement, -1)
            paused.append(int(slot_placement.job))
    slot = finish()
    if slot is None or not paused:
        return None
    return PauseProposal(
        int(job.id), problem.shares[pool.id].pool.id, tuple(paused), problem.horizon.time_of(slot)
    )
