"""Gives each job with dependencies a time window, within which a search may treat it as independent."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from planner.engine.arrays import NEVER
from planner.engine.fair_share.insertion import InsertionPlan, Position
from planner.engine.problem import PIN_TIER, Floats
from planner.engine.scenario import Job


def not_before(job: Job, slot: int, slots: int) -> Job:
    """The job without its `after`, barred from the time before `slot`. Its data may be copied meanwhile."""
    if not job.after:
        return job
    spans = ((0, slots),) if job.only_in is None else job.only_in
    return replace(job, after=(), only_in=tuple((max(s, slot), e) for s, e in spans if slot < min(e, slots)))


def done_by(job: Job, slot: int, tier: int, slots: int) -> Job:
    """The job with this deadline, in this tier of lateness."""
    if job.throughput is None and slot <= slots:
        job = replace(job, deadline=slot, due=None)
    elif job.throughput is None:
        job = replace(job, deadline=None, due=slot)
    return replace(job, priority=1 if tier == 0 else max(2, tier), urgent=tier == PIN_TIER)


def relaxed_jobs(plan: InsertionPlan) -> list[Job]:
    """A relaxation of the jobs, in which each waits only for predecessors that have started.

    One that pays for waiting also waits for the earliest finish of the others, or the bound would miss that.
    """
    jobs = list(plan.model.jobs)
    finish: dict[int, int] = {}
    for job in plan.order:
        ready = max([plan.after_started[job], *(finish[other] for other in plan.predecessors[job])])
        if plan.successors[job]:
            options = plan.problem.options[plan.options(job)]
            finishes = np.maximum(options["first_start"], min(ready, plan.slots)) + options["length"]
            finish[job] = int(finishes.min(initial=NEVER))
        first = ready if jobs[job].wait_price else plan.after_started[job]
        jobs[job] = not_before(jobs[job], first, plan.slots)
    return jobs


def initial_windows(empty: InsertionPlan, earlier: InsertionPlan) -> list[Job]:
    """The jobs with first windows. A chain's slack is divided by length, or as in the `earlier` plan."""
    jobs, slots = list(empty.model.jobs), empty.slots
    latest, tail, tiers = _backward_pass(empty)
    handover: dict[int, int] = {}
    for job in empty.order:
        ready = max([empty.after_started[job], *(handover[other] for other in empty.predecessors[job])])
        jobs[job] = not_before(jobs[job], ready, slots)
        if not empty.successors[job]:
            continue
        length = _shortest(empty, job)
        found = empty.candidates(job, empty.free, ready)
        finish = int(found.finish.min()) if len(found.finish) else min(NEVER, ready + length)
        if latest[job] < NEVER:
            slack = max(0, latest[job] - finish)
            wanted = finish + slack * length // (length + tail[job])
            if jobs[job].start_at is not None and len(found.finish):
                wanted = min(int(found.finish.max()), finish + slack)
            if finish <= earlier.finish[job] <= latest[job]:
                # Both jobs can keep their previous placements only if the handover lies between them.
                next_start = min(earlier.begin[other] for other in empty.successors[job])
                wanted = int(np.clip(wanted, earlier.finish[job], next_start))
            finish = finish if jobs[job].throughput is not None else wanted
            if finish < NEVER:
                own = int(empty.problem.jobs["deadline"][job])
                jobs[job] = done_by(jobs[job], min(finish, own), tiers[job], slots)
        elif earlier.finish[job] <= slots:
            finish = max(finish, int(earlier.finish[job]))
        handover[job] = finish
    return jobs


def _shortest(plan: InsertionPlan, job: int) -> int:
    return int(plan.problem.options["length"][plan.options(job)].min(initial=NEVER))


def _backward_pass(empty: InsertionPlan) -> tuple[list[int], list[int], list[int]]:
    """For each job: its latest finish, the length of its successors, and the highest tier that needs it."""
    jobs = empty.problem.jobs
    latest, tail = jobs["deadline"].tolist(), [0] * len(jobs)
    tiers = np.where(jobs["deadline"] < NEVER, jobs["tier"], 3)
    tiers = np.where(jobs["must_start"], np.minimum(tiers, PIN_TIER), tiers).tolist()
    for job in reversed(empty.order):
        if not (empty.predecessors[job] and empty.required[job] and empty.options(job)):
            continue
        length, start = _shortest(empty, job), empty.model.jobs[job].start_at
        if start is None:
            found = empty.candidates(job, empty.free, 0, latest[job])
            inside = len(found.start) and latest[job] - length < empty.slots
            start = int(found.start.max()) if inside else latest[job] - length
            if not len(found.start):
                # It is late in any case, so it needs its predecessors only by its earliest start.
                start = max(start, int(empty.problem.options["first_start"][empty.options(job)].min()))
        for other in empty.predecessors[job]:
            latest[other], tiers[other] = min(latest[other], start), min(tiers[other], tiers[job])
            tail[other] = max(tail[other], length + tail[job])
    return latest, tail, tiers


def expedite(plan: InsertionPlan, cancelled: Callable[[], bool]) -> None:
    """Where a job is late, run its predecessors as early as possible. Then insert unplaced successors."""
    rank = {job: place for place, job in enumerate(plan.order)}
    dependent = [job for job in plan.order if plan.predecessors[job]]
    for last in sorted(dependent, key=lambda job: plan.problem.jobs["tier"][job]):
        if cancelled():
            return
        if any(lateness := _lateness(plan, last)):
            mark = len(plan.undo_log)
            for job in sorted(plan.reachable(last, plan.predecessors), key=rank.__getitem__):
                plan.insert(job, partial(_sooner, plan, job))
            if _lateness(plan, last) >= lateness:
                plan.undo(mark)
    close_gaps(plan)
    for job in dependent:
        is_left_out = not (plan.positions[job] or plan.model.jobs[job].wait_price)
        if is_left_out and (position := plan.earliest_own(job, plan.free)):
            plan.move(job, position)


def close_gaps(plan: InsertionPlan) -> None:
    """Move each job of a chain that pays for waiting to its cheapest free place that finishes no later."""
    for job in plan.order:
        record, position = plan.problem.jobs[job], plan.positions[job]
        if not (record["delay_price"] and (plan.predecessors[job] or plan.successors[job])):
            continue
        room = plan.free.copy()
        plan.hold(room, position, -1)
        found = plan.candidates(job, room, plan.ready(job), min(plan.finish[job], plan.latest_finish(job)))
        moves = plan.problem.options["previous_start"][found.option] != found.start
        cost = (found.cost + record["move_cost"] * moves).round(6)
        if position and plan.best(found, found.option != position.option, -found.finish) != position:
            continue  # It pauses, which may be cheaper than any of these.
        late = np.maximum(0, found.finish - record["deadline"])
        pays_off = (cost <= record["waiting_cost"] + record["move_cost"]).any()
        best = plan.best(found, late, cost, found.finish)
        if best and (position or plan.required[job] or pays_off):
            plan.move(job, best)


def _lateness(plan: InsertionPlan, job: int) -> tuple[bool, int]:
    """Whether the job misses a pinned start, and the slots by which it is late."""
    record, finish = plan.problem.jobs[job], int(plan.finish[job])
    if not plan.positions[job]:
        return bool(record["must_start"]), int(record["waiting_late"])
    if record["has_deadline"]:
        finish = min(finish, plan.slots + 1)
    return False, max(0, finish - int(record["deadline"]))


def _sooner(plan: InsertionPlan, job: int, room: Floats) -> Position | None:
    limit = min(int(plan.finish[job]) - 1, plan.latest_finish(job))
    found = plan.candidates(job, room, plan.ready(job), limit)
    return plan.best(found, found.finish, found.cost)


def handovers(plan: InsertionPlan) -> dict[int, int]:
    """For each job that another waits for, a slot between its finish and the other's start."""
    slots = {}
    for job, successors in enumerate(plan.successors):
        if successors and (finish := int(plan.finish[job])) < plan.slots:
            start = min(plan.begin[other] if plan.positions[other] else finish for other in successors)
            is_awaited = plan.problem.jobs["delay_price"][successors].any()
            slots[job] = finish if is_awaited else (finish + int(start)) // 2
    return slots
