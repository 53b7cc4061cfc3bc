"""What a plan holds before any search: its hard promises, and the place of a job that was just submitted.

Previews, suggestions and the first plan after a submission all get that place from `construct`.
"""

from collections.abc import Collection
from functools import partial

from planner.engine import Job
from planner.scheduling.placer import Placer, is_promised, plan_objective, prefers_own_gpus
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.snapshot import Placement, Placements, Snapshot

# Weighing every way to make room takes too long for hundreds of urgent jobs. Those past this many
# take the best place that lesser jobs can give up.
MOST_WEIGHED = 8


def new_submission(snapshot: Snapshot, considered: Collection[tuple[int, int]]) -> list[int]:
    """The jobs that a preview was about, if just one submission or edit is new to the plan.

    That is the job, all blocks of online inference, or the first job of another group. No preview knew
    of several submissions that arrive together, so those are left to the search.
    """
    waiting = (job for job in snapshot.jobs.values() if job.is_waiting)
    new = [job for job in waiting if (job.id, job.revision) not in considered]
    if len({job.parent_id or job.id for job in new}) != 1:
        return []
    ids = sorted(job.id for job in new)
    return ids if new[0].throughput is not None else ids[:1]


def construct(problem: PlanningProblem, previous: Placements, submitted: Collection[int] = ()) -> Placer:
    """What still fits of the previous plan, with inference, pins, urgent jobs and `submitted` placed."""
    plan = Placer(problem)
    plan.adopt(previous)
    new = _jobs_for(problem, submitted)
    tries_left = MOST_WEIGHED
    for job in plan.in_turn(_promised(problem)):
        if plan.is_on_time(job) or not (job.after or plan.has_better_option(job)):
            continue
        if job in new or tries_left > 0:
            plan.place(job)
            tries_left -= 1
        elif job.id not in plan.entries:
            plan.place_quickly(job)
    _move_off_rent(plan)
    for job in new:
        if job.id not in plan.entries and not is_promised(problem, job):
            plan.place(job, minds_fairness=True)
    return plan


def with_promises(found: Placements, constructed: Placer, submitted: Collection[int]) -> dict[int, Placement]:
    """A search's answer, changed as far as needed to give what the constructed plan gave."""
    problem, given = constructed.problem, constructed.placements
    objective = partial(plan_objective, problem)
    if any(_is_rented_promise(problem, each) for each in found.values()):
        plan = Placer(problem)
        plan.adopt(found)
        if _move_off_rent(plan):
            found = plan.completed(map(str, found))
    placed = (job for job in _jobs_for(problem, submitted) if job.id in constructed.entries)
    kept = {link.id for job in placed for link in constructed.chain_of(job)}
    is_kept = all(_where(found.get(int(name))) == _where(given[int(name)]) for name in kept)
    if not is_kept or objective(found).promises > objective(given).promises:
        promised = (problem.scenario.job_by_id[name] for name in _promised(problem))
        kept |= {link.id for job in promised for link in constructed.chain_of(job)}
        plan = Placer(problem)
        plan.restore({name: entry for name, entry in constructed.entries.items() if name in kept})
        plan.adopt(found)
        found = plan.completed(map(str, found))
    return dict(min(found, given, key=objective))


def _promised(problem: PlanningProblem) -> list[str]:
    return [job.id for job in problem.scenario.jobs if is_promised(problem, job)]


def _jobs_for(problem: PlanningProblem, job_ids: Collection[int]) -> list[Job]:
    return [job for job in map(problem.job_for, job_ids) if job and not job.started]


def _where(placement: Placement | None) -> tuple[object, ...] | None:
    return (placement.pool_id, placement.slice, placement.spans) if placement else None


def _is_rented_promise(problem: PlanningProblem, placement: Placement) -> bool:
    """Whether it is for waiting inference or a waiting urgent job, on a rented pool."""
    job, pool = problem.snapshot.jobs[placement.job_id], problem.snapshot.fleet.pools[placement.pool_id]
    return prefers_own_gpus(job) and not (placement.started or pool.is_own)


def _move_off_rent(plan: Placer) -> bool:
    """Give rented inference and urgent jobs the own GPUs of waiting experiments. True if any moved."""
    before = dict(plan.entries)
    rented = [name for name, entry in before.items() if _is_rented_promise(plan.problem, entry.placements[0])]
    for job in plan.in_turn(rented):
        if job.id in plan.entries:
            plan.move_off_rent(job)
    return plan.entries != before
