"""Why a pinned start cannot be kept, whatever a plan does with the other waiting jobs."""

from dataclasses import replace

import numpy as np

from core.text import count
from planner.engine import Job, earliest_start
from planner.scheduling.dependencies import name_for
from planner.scheduling.free_capacity import Candidate, candidates_for
from planner.scheduling.occupancy import Rank
from planner.scheduling.placer import Placer
from planner.scheduling.scenario_builder import PlanningProblem

# GPU hours that take one slot on any pool.
LEAST_WORK = 0.001


def pin_blocker(problem: PlanningProblem, job_id: int) -> str | None:
    """None if the start may be possible, or lies beyond the plan."""
    job = problem.job_for(job_id)
    if job is None or job.start_at is None:
        return None
    plan = Placer(problem)
    return _unfinished_predecessor(plan, job, job.start_at) or _lack_of_room(plan, job, job.start_at)


def _unfinished_predecessor(plan: Placer, job: Job, start: int) -> str | None:
    problem = plan.problem
    ends = {each.job: each.runs[-1][1] for each in problem.started}
    for link in plan.chain_of(job)[:-1]:
        ready = max((ends[name] for name in link.after), default=0)
        candidates = candidates_for(plan.scenario, link)
        ends[link.id] = min((_soonest_end(plan, each, ready) for each in candidates), default=ready)
    last = max(job.after, key=ends.__getitem__, default=None)
    if last is None or ends[last] <= start:
        return None
    earlier = problem.job_snapshot(last)
    name = name_for(earlier.name, is_ours=earlier.team == job.team)
    return f"It comes after {name}, which cannot end before {_when(problem, ends[last])}."


def _soonest_end(plan: Placer, candidate: Candidate, ready: int) -> int:
    """A lower bound: once it has GPUs, it is taken to keep them."""
    job, pool = candidate.job, candidate.pool
    first = max(ready, job.start_at or 0, earliest_start(plan.scenario, job, pool))
    with_room = np.flatnonzero(plan.capacity[Rank.INFERENCE].free[pool.id][first:] >= candidate.gpus)
    start = first + int(with_room[0]) if len(with_room) else max(first, plan.scenario.slots)
    return start + candidate.length


def _lack_of_room(plan: Placer, job: Job, start: int) -> str | None:
    problem, capacity = plan.problem, plan.capacity[Rank.INFERENCE]  # What the started jobs leave.
    if job.checkpointable:  # It may pause, so only its first slot is certain.
        job = replace(job, work=LEAST_WORK)
    candidates = candidates_for(plan.scenario, job)
    if not candidates:
        return "No pool that it may use has GPUs for it."
    if any(len(capacity.starts(candidate)) for candidate in candidates):
        return None
    shortfall = capacity.least_shortfall(candidates)
    if shortfall is None:
        soonest = min(earliest_start(plan.scenario, job, each.pool) for each in candidates)
        if soonest > start:
            return f"Its data cannot be copied there before {_when(problem, soonest)}."
        return "Its window, or the pool's quote, lead time or staffed hours, allow no such run."
    if shortfall.missing <= 0:
        return "It would cost more than its cost limit."
    pool, slot = shortfall.pool, shortfall.slot
    in_service, free = pool.gpus[slot] or 0, int(capacity.free[pool.id][slot])
    held = f", and jobs that have started hold {in_service - free:,}" if free < in_service else ""
    has = f"{problem.subpools[pool.id].name} has {in_service:,} for it on {_when(problem, slot)}"
    return f"It needs {count(job.gpus, 'GPU')}. {has}{held}."


def _when(problem: PlanningProblem, slot: int) -> str:
    return problem.snapshot.when(problem.horizon.time_of(slot), with_date=True)
