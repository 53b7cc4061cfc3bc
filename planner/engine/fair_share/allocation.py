"""Allocates own GPUs to overdue jobs, and to teams below their fair share.

The checker has its own copy of these rules, so that it can judge them.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.engine.arrays import NEVER, started_shape
from planner.engine.fair_share.insertion import InsertionPlan, Position
from planner.engine.problem import LARGE_FACTOR, ROUNDING, Floats
from planner.engine.scenario import GUARANTEE_HOURS, Scenario

# How many of a team's waiting jobs are examined to find one that can start at once.
MAX_CANDIDATES = 8
# A job waits this long rather than displace a large one, unless it could start within that time from now.
GRACE_HOURS = 1


class Restrictions(NamedTuple):
    """Restrictions on jobs under which a later search keeps the plan as fair as it is."""

    fixed: set[int]
    finish_by: dict[int, int]
    own_only: set[int]
    barred: dict[int, set[int]]  # Slots that a job may not hold.


class FairShareAllocator:
    """Moves jobs ahead in a plan. `guarantee` holds each team's guaranteed GPUs by slot."""

    def __init__(self, plan: InsertionPlan) -> None:
        self.plan, scenario, jobs = plan, plan.model.scenario, plan.model.jobs
        options = plan.problem.options
        usable = plan.own[options["pool"]] & ~plan.problem.jobs["is_service"][options["job"]]
        self.released = np.full(len(jobs), NEVER, np.int64)
        np.minimum.at(self.released, options["job"][usable], options["first_start"][usable])
        self.has_deadline = plan.problem.jobs["deadline"] < NEVER
        self.guarantee = _guarantees(scenario)
        teams = np.array([job.team for job in jobs], object)
        self.jobs_of = {team: np.flatnonzero(teams == team) for team in self.guarantee}
        self.first_in_line, self.overdue = _overdue_jobs(plan)
        # Among a team's jobs: the overdue ones, then by previous start, then by deadline and value.
        place = {job: place for place, job in enumerate(self.first_in_line + self.overdue)}
        promised = [job.promised.start if job.promised else NEVER for job in jobs]
        keys = -np.array([job.value for job in jobs]), plan.problem.jobs["deadline"], promised
        overdue = [place.get(job, NEVER) for job in range(len(jobs))]
        self.order = np.argsort(np.lexsort(np.array([*keys, overdue])))
        self.soonest = self.released.copy()  # No position starts earlier, as locks only ever take room away.
        self.tried = np.zeros(len(jobs), np.bool_)

    def allocate(self, cancelled: Callable[[], bool]) -> None:
        """Serve the jobs first in line, then slot by slot the team owed most, then the other overdue jobs."""
        plan = self.plan
        self._start_early(self.first_in_line, cancelled)
        for serving in np.flatnonzero(plan.problem.jobs["is_service"] & plan.on_own).tolist():
            plan.lock(serving)
        owed = {team: guarantee - self._locked_gpus(team) for team, guarantee in self.guarantee.items()}
        for slot in range(plan.slots):
            if cancelled():
                return
            teams = [team for team in owed if owed[team][slot] > 0]
            while teams:
                team = max(teams, key=lambda team: owed[team][slot])
                job = self._running(team, slot)
                job = self._advance(team, slot) if job is None else job
                if job is not None:
                    plan.lock(job)
                    self._count(job, slot, owed[team])
                if job is None or owed[team][slot] <= 0:
                    teams.remove(team)
        self._start_early(self.overdue, cancelled)

    def _start_early(self, jobs: list[int], cancelled: Callable[[], bool]) -> None:
        plan = self.plan
        for job in jobs:
            if not (plan.locked[job] or cancelled()):
                plan.insert(job, partial(self._earlier, job, 0, int(plan.begin[job])))
                if plan.positions[job]:
                    plan.lock(job)

    def _earlier(self, job: int, first: int, before_slot: int, room: Floats) -> Position | None:
        position = self.plan.earliest_own(job, room, first)
        return position if position and position.runs[0][0] < before_slot else None

    def _earlier_beside_large(self, job: int, first: int, before_slot: int, room: Floats) -> Position | None:
        """An earlier position, preferably beside the large jobs: a displaced one seldom finds another."""
        plan, scenario = self.plan, self.plan.model.scenario
        position = self._earlier(job, first, before_slot, room)
        size = max(plan.large_size, LARGE_FACTOR * plan.problem.jobs["size"][job])
        large_jobs = np.flatnonzero((plan.held >= size) & plan.on_own & ~plan.locked).tolist()
        if position is None or not large_jobs:
            return position
        room = room.copy()
        for large_job in large_jobs:
            plan.hold(room, plan.positions[large_job], 1)
        start, grace = position.runs[0][0], math.ceil(GRACE_HOURS / scenario.slot_hours)
        latest = start if start < scenario.now + grace else start + grace
        if plan.on_own[job] and plan.begin[job] <= latest:
            return self._earlier(job, first, before_slot, room)
        return self._earlier(job, first, min(before_slot, latest + 1), room) or position

    def _count(self, job: int, slot: int, owed: Floats) -> None:
        """Deduct the job's GPUs from `owed`, from `slot` on even if it starts later.

        Otherwise its team would be allocated more and more while the job waits.
        """
        position = self.plan.positions[job]
        assert position
        (start, end), *others = position.runs
        for first, last in ((start if self.has_deadline[job] else min(slot, start), end), *others):
            owed[first:last] -= self.plan.gpus[position.option]

    def _holds(self, job: int, slot: int) -> bool:
        position = self.plan.positions[job]
        return position is not None and any(start <= slot < end for start, end in position.runs)

    def _on_own(self, team: str, slot: int) -> list[int]:
        """The team's jobs that hold own GPUs in the slot, first started first."""
        plan, jobs = self.plan, self.jobs_of[team]
        jobs = jobs[plan.on_own[jobs] & (plan.begin[jobs] <= slot) & (slot < plan.finish[jobs])]
        jobs = jobs[np.lexsort((self.order[jobs], plan.begin[jobs]))]
        return [job for job in jobs.tolist() if self._holds(job, slot)]

    def _running(self, team: str, slot: int) -> int | None:
        return next((job for job in self._on_own(team, slot) if not self.plan.locked[job]), None)

    def _advance(self, team: str, slot: int) -> int | None:
        """Give one of the team's waiting jobs the earliest own GPUs that it can get, and return it."""
        plan = self.plan
        while (job := self._next_waiting(team, slot)) is not None:
            self.tried[job] = True
            # Own GPUs shorten the wait of a rented job as long as they come before its end.
            before_slot = int(plan.begin[job] if plan.on_own[job] else plan.finish[job])
            before_slot = NEVER if self.has_deadline[job] else before_slot
            find = partial(self._earlier_beside_large, job, slot, before_slot)
            if plan.insert(job, find) or plan.on_own[job]:
                return job
        return None

    def _waiting(self, team: str, slot: int) -> NDArray[np.intp]:
        """The team's jobs that are released and unfinished; of those with deadlines, only the rented ones."""
        plan, jobs = self.plan, self.jobs_of[team]
        jobs = jobs[(self.released[jobs] <= slot) & (slot < plan.finish[jobs])]
        return jobs[~self.has_deadline[jobs] | (~plan.on_own[jobs] & (plan.begin[jobs] <= slot))]

    def _next_waiting(self, team: str, slot: int) -> int | None:
        plan, jobs = self.plan, self._waiting(team, slot)
        jobs = jobs[~(plan.locked[jobs] | self.tried[jobs])]
        jobs = jobs[np.where(plan.on_own[jobs], plan.begin[jobs], plan.finish[jobs]) > slot]
        jobs = jobs[np.lexsort((self.order[jobs], np.maximum(self.soonest[jobs], slot)))]
        best, examined = None, 0
        for job in jobs.tolist():
            if plan.ready(job) > slot:
                continue
            could_win = best is None or max(slot, self.soonest[job]) < self.soonest[best]
            if not could_win or (best is not None and examined >= MAX_CANDIDATES):
                break
            starts = plan.candidates(job, plan.unlocked, slot, plan.latest_finish(job), own=True).start
            examined += 1
            if not len(starts):
                self.tried[job] = True
                continue
            self.soonest[job] = starts.min()
            if best is None or self.soonest[job] < self.soonest[best]:
                best = job
        return best

    def _locked_gpus(self, team: str) -> Floats:
        plan, held = self.plan, np.zeros(self.plan.slots)
        jobs = self.jobs_of[team]
        for job in jobs[plan.locked[jobs] & plan.on_own[jobs]].tolist():
            if position := plan.positions[job]:
                for start, end in position.runs:
                    held[start:end] += plan.gpus[position.option]
        return held

    def restrictions(self) -> Restrictions:
        plan = self.plan
        placed_overdue = {job for job in self.first_in_line + self.overdue if plan.positions[job]}
        limits = Restrictions(fixed=placed_overdue, finish_by={}, own_only=set(), barred={})
        for team, guarantee in self.guarantee.items():
            owed, counted = guarantee.copy(), set()
            for slot in np.flatnonzero(guarantee > 0).tolist():
                running = self._on_own(team, slot) if owed[slot] > 0 else []
                is_kept_waiting = running and set(self._waiting(team, slot).tolist()) - set(running)
                for job in sorted(running, key=lambda job: bool(self.has_deadline[job])):
                    counts = is_kept_waiting or not self.has_deadline[job]
                    if counts and owed[slot] > 0 and job not in counted:
                        counted.add(job)
                        self._count(job, slot, owed)
            limits.fixed.update(counted)
            # In these slots the fixed jobs fall short of the guarantee, so no other may come to wait there.
            exposed = np.flatnonzero(owed > 0)
            for job in self.jobs_of[team].tolist() if len(exposed) else ():
                if not self.has_deadline[job]:
                    if plan.finish[job] <= exposed[-1]:
                        limits.finish_by[job] = int(exposed[np.searchsorted(exposed, plan.finish[job])])
                elif plan.positions[job] and self.released[job] <= exposed[-1]:
                    unused = {slot for slot in exposed.tolist() if not self._holds(job, slot)}
                    if plan.on_own[job] and len(unused) < len(exposed):
                        limits.own_only.add(job)
                    else:
                        limits.barred[job] = unused
        return limits


def _guarantees(scenario: Scenario) -> dict[str, Floats]:
    """The own GPUs that each team is guaranteed in each slot, beyond those of its started jobs."""
    present = {job.team for job in scenario.jobs}
    teams = [team for team in scenario.teams if team.share and team.id in present]
    share = np.array([team.share for team in teams], np.float64)
    recent = np.array([team.share if team.recent_use is None else team.recent_use for team in teams])
    fractions, arrears = np.clip(2 * share - recent, 0, share), np.maximum(0, share - recent)
    if arrears.any():
        fractions += arrears * np.clip((1 - fractions.sum()) / arrears.sum(), 0, 1)
    owned = np.zeros(scenario.slots)
    for pool in scenario.pools:
        if pool.purchase == "own":
            owned += np.array(pool.gpus, np.float64)
    started: dict[str, Floats] = defaultdict(lambda: np.zeros(scenario.slots))
    for job in scenario.jobs:
        if job.started and scenario.pool_by_id[job.started.pool].purchase == "own":
            gpus, _ = started_shape(scenario, job)
            for start, end in job.started.runs:
                started[job.team][start:end] += gpus
    room = owned - sum(started.values())
    room[: scenario.now] = room[scenario.now + math.ceil(GUARANTEE_HOURS / scenario.slot_hours) :] = 0
    return {
        team.id: np.clip(np.floor(fraction * owned + ROUNDING) - started[team.id], 0, room)
        for team, fraction in zip(teams, fractions, strict=True)
    }


def _overdue_jobs(plan: InsertionPlan) -> tuple[list[int], list[int]]:
    """The overdue jobs that go before the shares, and those that go after, each by longest wait."""
    scenario, jobs = plan.model.scenario, plan.model.jobs
    first: dict[str, int] = {}
    others: list[int] = []
    if scenario.patience_hours is None:
        return [], others
    options, records = plan.problem.options, plan.problem.jobs
    fits_own = np.bincount(options["job"][plan.own[options["pool"]]], minlength=len(jobs)) > 0
    waited = np.array([-1 if job.waited_hours is None else job.waited_hours for job in jobs], np.float64)
    overdue = np.flatnonzero((waited >= scenario.patience_hours) & fits_own & (records["deadline"] == NEVER))
    capped = {team.id for team in scenario.teams if team.share and (team.recent_use or 0) >= 2 * team.share}
    largest: dict[str, int] = defaultdict(int)
    for job in scenario.jobs:
        largest[job.team] = max(largest[job.team], job.sizes[0] if job.started else 0)
    for index in overdue[np.lexsort((-records["size"][overdue], -waited[overdue]))].tolist():
        job = jobs[index]
        if job.team in first or job.team in capped or job.sizes[0] <= largest[job.team]:
            others.append(index)
        else:
            first[job.team] = index
    return list(first.values()), others
