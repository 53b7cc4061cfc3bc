"""Pauses that would save an urgent job or online inference. They are only ever proposed."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Self

from core.money import ZERO
from core.slots import Instant
from planner.engine import SlotPlacement
from planner.scheduling.free_capacity import Candidate, FreeCapacity, candidates_for
from planner.scheduling.lateness import expected_delay
from planner.scheduling.placer import prefers_own_gpus
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.snapshot import Placements
from planner.states import JobState


@dataclass(frozen=True)
class PauseProposal:
    job_id: int
    pool_id: int
    pause: tuple[int, ...]  # job ids
    finish: Instant
    saving: Decimal | None = None  # Only an offer in place of a rent has one: see rent_offers.py.
    waiting_cost: Decimal = ZERO  # of the paused jobs

    def to_json(self) -> dict[str, Any]:
        amounts = {name: str(value) for name, value in vars(self).items() if isinstance(value, Decimal)}
        return vars(self) | amounts

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        amounts = {name: Decimal(row[name]) for name in ("saving", "waiting_cost") if row.get(name)}
        values: dict[str, Any] = row | amounts | {"pause": tuple(row["pause"])}
        return cls(**values)


def propose_pauses(problem: PlanningProblem, placements: Placements) -> list[PauseProposal]:
    snapshot, scenario = problem.snapshot, problem.scenario
    slot_placements = problem.slot_placements(placements.values())
    proposals = []
    for job in snapshot.jobs.values():
        row = scenario.job_by_id.get(str(job.id))
        if not (row and job.is_waiting and job.deadline and prefers_own_gpus(job)):
            continue
        if job.id in placements and expected_delay(job, placements[job.id], snapshot) == 0:
            continue
        if job.throughput is not None:
            row = replace(row, release=max(scenario.now, problem.horizon.slot_from(job.release)))
        others = [placed for placed in slot_placements if placed.job != row.id]
        deadline = problem.horizon.slot_of(job.deadline)
        own = (candidate for candidate in candidates_for(scenario, row) if candidate.is_own)
        if ways := [way for candidate in own if (way := _pauses_for(problem, candidate, others, deadline))]:
            proposals.append(min(ways, key=lambda way: sum(snapshot.jobs[pk].num_gpus for pk in way.pause)))
    return proposals


def _pauses_for(
    problem: PlanningProblem, candidate: Candidate, others: list[SlotPlacement], deadline: int
) -> PauseProposal | None:
    """Pause everything that can pause, then let the largest go on again while the job still fits."""
    capacity = FreeCapacity.after_fixed_jobs(problem.scenario, others)
    pausable = []
    for placed in others:
        job = problem.job_snapshot(placed.job)
        can_pause = job.state == JobState.RUNNING and job.checkpointable and not job.urgent
        if can_pause and placed.pool == candidate.pool.id:
            capacity.take(placed, -1)
            pausable.append(placed)
    paused = []
    for placed in sorted(pausable, key=lambda each: -problem.job_snapshot(each.job).num_gpus):
        capacity.take(placed)
        if not len(capacity.starts(candidate, deadline)):
            capacity.take(placed, -1)
            paused.append(int(placed.job))
    starts = capacity.starts(candidate, deadline)
    if not (paused and len(starts)):
        return None
    finish = problem.horizon.time_of(int(starts[0]) + candidate.length)
    pool = problem.subpools[candidate.pool.id].pool
    return PauseProposal(int(candidate.job.id), pool.id, tuple(paused), finish)
