"""What a plan holds before any search: its hard promises, and the place of a job that was just submitted.

Previews, suggestions and the first plan after a submission all get that place from `construct`.
"""

from collections.abc import Collection
from functools import partial
from itertools import product

from planner.engine import Job
from planner.scheduling.occupancy import submission_order
from planner.scheduling.placer import Placer, Scored, is_promised, prefers_own_gpus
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
    if new[0].preemptible and snapshot.runs_of(new[0].id):  # It was stopped, and nobody saw a preview.
        return []
    ids = sorted(job.id for job in new)
    return ids if new[0].throughput is not None else ids[:1]


def construct(problem: PlanningProblem, previous: Placements, submitted: Collection[int] = ()) -> Placer:
    """What still fits of the previous plan, with inference, pins, urgent jobs and `submitted` placed.

    The result is valid for its own `problem`, which knows the blocks of inference that are served late.
    """
    plan = Placer(problem.with_late_starts(previous))
    plan.adopt(previous)
    plan.incumbents = plan.entries.keys() & {block.id for block in problem.waiting_blocks}
    plan = _moved_to(problem, plan)
    new = _jobs_for(problem, submitted)
    tries_left = MOST_WEIGHED
    for job in plan.in_turn(promised_jobs(problem)):
        # A block that is served late tries for all its time again.
        entry = plan.entries.get(job.id)
        is_served_late = job.throughput is not None and entry and entry.start > job.release
        late_place = plan.remove(job.id) if is_served_late else None
        if not plan.is_on_time(job) and (job.after or plan.has_better_option(job)):
            if job in new or tries_left > 0:
                plan.place(job)
                tries_left -= 1
            elif job.id not in plan.entries:
                plan.place_quickly(job)
        if job.throughput is not None and job.id not in plan.entries:
            plan.serve_late(job, late_place)
    plan = _moved_to(problem.with_late_starts(plan.placements), plan)
    _move_off_rent(plan)
    for job in new:
        if job.id not in plan.entries and not is_promised(problem, job):
            plan.place(job, minds_fairness=True)
    return plan


def wrongs_inference(found: Placements, constructed: Placer) -> bool:
    """Whether a search's answer drops a block of inference, or rents an incumbent to help a later service."""
    order = partial(submission_order, constructed.problem)
    blocks = {block.id for block in constructed.problem.waiting_blocks}
    given = {name: constructed.entries[name].placements[0] for name in blocks & constructed.entries.keys()}
    answer = {name: found[int(name)] for name in blocks if int(name) in found}
    if not given.keys() <= answer.keys():
        return True
    dearer = [name for name in constructed.incumbents & given.keys() if answer[name].cost > given[name].cost]
    helped = [name for name in answer if name not in given or answer[name].cost < given[name].cost]
    return any(
        order(first) < order(later) and _overlap(given[first], answer[later])
        for first, later in product(dearer, helped)
    )


def with_promises(found: Scored, given: Scored, constructed: Placer, submitted: Collection[int]) -> Scored:
    """A search's answer, changed as far as needed to give what the constructed plan has `given`."""
    problem = constructed.problem
    if any(_is_rented_promise(problem, each) for each in found.placements.values()):
        plan = Placer(problem)
        plan.adopt(found.placements)
        if _move_off_rent(plan):
            found = Scored(problem, plan.completed(map(str, found.placements)))
    placed = (job for job in _jobs_for(problem, submitted) if job.id in constructed.entries)
    kept = {link.id for job in placed for link in constructed.chain_of(job)}
    is_kept = all(_where(found.placements.get(pk)) == _where(given.placements[pk]) for pk in map(int, kept))
    is_kept = is_kept and not wrongs_inference(found.placements, constructed)
    if not is_kept or found.objective.promises > given.objective.promises:
        promised = (problem.scenario.job_by_id[name] for name in promised_jobs(problem))
        kept |= {link.id for job in promised for link in constructed.chain_of(job)}
        plan = Placer(problem)
        plan.restore({name: entry for name, entry in constructed.entries.items() if name in kept})
        plan.adopt(found.placements)
        found = Scored(problem, plan.completed(map(str, found.placements)))
    return min(found, given)


def _moved_to(problem: PlanningProblem, plan: Placer) -> Placer:
    """The same plan for a problem that differs at most in when blocks of inference are released."""
    if problem is plan.problem:
        return plan
    moved = Placer(problem)
    moved.restore(plan.entries)
    moved.incumbents = plan.incumbents
    return moved


def _overlap(first: Placement, second: Placement) -> bool:
    return first.start < second.spans[-1][1] and second.start < first.spans[-1][1]


def promised_jobs(problem: PlanningProblem) -> list[str]:
    return [job.id for job in problem.scenario.jobs if is_promised(problem, job)]


def _jobs_for(problem: PlanningProblem, job_ids: Collection[int]) -> list[Job]:
    return [job for job in map(problem.job_for, job_ids) if job and not job.started]


def _where(placement: Placement | None) -> tuple[object, ...] | None:
    return (placement.pool_id, placement.slice, placement.num_gpus, placement.spans) if placement else None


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
