"""Solves a scenario with dependencies or fairness: a search, the allocation, and a search around that."""

import time
from dataclasses import replace
from typing import NamedTuple

from planner.engine import dependencies
from planner.engine.arrays import NEVER, build_model
from planner.engine.checker import Score, check
from planner.engine.fair_share.allocation import FairShareAllocator
from planner.engine.fair_share.insertion import InsertionPlan
from planner.engine.plan import Placements
from planner.engine.progress import SolveOptions, run_search
from planner.engine.result import Progress, Result, StopReason
from planner.engine.scenario import Job, Scenario, Started, without_fairness
from planner.engine.search import Goal

# Shares of the solve. The last search gets what is left.
BOUNDING_SHARE = 0.15
FIRST_SHARE = 0.35
# The allocation leaves a rough plan, so a search keeps this share of its time even after a slow allocation.
LEAST_TIME = 0.5


def needs_phases(scenario: Scenario) -> bool:
    return _has_fairness(scenario) or any(job.after for job in scenario.jobs)


def _has_fairness(scenario: Scenario) -> bool:
    if any(team.share for team in scenario.teams):
        return True
    waits = [job.waited_hours for job in scenario.jobs if job.waited_hours is not None]
    return bool(waits) and scenario.patience_hours is not None and max(waits) >= scenario.patience_hours


class _Checked(NamedTuple):
    placements: Placements
    score: Score


class PhasedSolve:
    """A search handles only independent jobs, so each phase gives it jobs with time windows, or fixed."""

    def __init__(self, scenario: Scenario, options: SolveOptions) -> None:
        self.scenario, self.options = scenario, options
        self.began = time.monotonic()
        self.share_left = 1.0
        self.halted = False
        self.latest: Result | None = None  # Each search starts from the prices of the one before.
        self.model = build_model(scenario)

    def run(self, warm_start: Placements) -> Result:
        empty, warm = InsertionPlan(self.model), self._check(warm_start)
        chained = any(empty.predecessors)
        relaxed, goal = None, self.options.goal
        if goal != "plan" or not chained:
            share, jobs = (
                FIRST_SHARE if _has_fairness(self.scenario) else 1.0,
                dependencies.relaxed_jobs(empty),
            )
            if chained:
                # The bound ignores the price of moves, and comes sooner from prices that do too.
                share, goal, jobs = BOUNDING_SHARE, "bound", [replace(job, promised=None) for job in jobs]
            relaxed = self._search(jobs, share, warm_start, goal)
            plan = self._check(relaxed.placements)
            is_best = relaxed.stopped_by == "optimal" and plan.score.rank[-1] <= relaxed.score.rank[-1]
            if share == 1 or (is_best and _is_valid_and_fair(plan.score)):
                return self._result(_best(plan, warm), relaxed, relaxed, relaxed.stopped_by)
        first = relaxed
        if chained:
            invalid = {violation.job for violation in warm.score.violations}
            earlier = InsertionPlan(self.model, (each for each in warm_start if each.job not in invalid))
            hints = warm_start or (relaxed.placements if relaxed else ())
            first = self._search(dependencies.initial_windows(empty, earlier), FIRST_SHARE, hints)
        assert first

        editable = self._editable(first.placements, first)
        dependencies.expedite(editable, self._halted)
        unfair = self._check(editable.placements())
        start = _best(self._allocated(editable), unfair)
        # A warm start is built on only if it is fairer: otherwise the first search has improved on it.
        if not warm.score.violations and warm.score.precedence < start.score.precedence:
            start = _best(self._allocated(self._editable(warm_start, first)), warm)
        restricted = _restricted_jobs(InsertionPlan(self.model, start.placements))
        last = self._search(restricted, self.share_left, start.placements)
        best = _best(self._check(last.placements), start, warm)
        if chained and self.model.problem.jobs["delay_price"].any():
            editable = InsertionPlan(self.model, best.placements)
            dependencies.close_gaps(editable)
            best = _best(best, self._check(editable.placements()))
        # What the last search proves holds only for its own windows.
        stopped_by = "stalled" if last.stopped_by == "optimal" else last.stopped_by
        return self._result(best, relaxed, first, stopped_by)

    def _halted(self) -> bool:
        self.halted = self.halted or self.options.cancelled()
        return self.halted

    def _editable(self, placements: Placements, priced: Result) -> InsertionPlan:
        """An editable plan with these placements, and the slot prices of an earlier search."""
        editable = InsertionPlan(self.model, placements)
        for prices, pool in zip(editable.prices, self.scenario.pools, strict=True):
            prices[:] = priced.slot_prices[pool.id]
        editable.prices *= self.scenario.slot_hours
        return editable

    def _check(self, placements: Placements) -> _Checked:
        return _Checked(placements, check(self.scenario, placements))

    def _allocated(self, editable: InsertionPlan) -> _Checked:
        """The plan after the fair-share allocation."""
        if _has_fairness(self.scenario):
            FairShareAllocator(editable).allocate(self._halted)
        return self._check(editable.placements())

    def _search(self, jobs: list[Job], share: float, hints: Placements, goal: Goal = "plan") -> Result:
        """Search with `jobs` in place of the scenario's. Only a relaxation gives a valid bound."""
        changed = {job.id: job for job in jobs}
        every = tuple(changed.get(job.id) or replace(job, after=()) for job in self.scenario.jobs)
        spent = time.monotonic() - self.began
        seconds, iterations = self.options.seconds, self.options.iterations
        if seconds is not None:
            seconds = share * max((seconds - spent) / self.share_left, LEAST_TIME * seconds)
        if iterations is not None:
            iterations = round(iterations * share)
        self.share_left -= share

        def report(progress: Progress) -> None:
            self.options.on_progress(replace(progress, seconds=spent + progress.seconds, lower_bound=None))

        options = replace(self.options, seconds=seconds, iterations=iterations, cancelled=self._halted)
        options = replace(options, goal=goal, on_progress=report)
        self.latest = run_search(
            replace(without_fairness(self.scenario), jobs=every), options, hints, self.latest
        )
        return self.latest

    def _result(self, best: _Checked, relaxed: Result | None, priced: Result, reason: StopReason) -> Result:
        score, bound, seconds = best.score, None, time.monotonic() - self.began
        if relaxed and relaxed.lower_bound is not None and score.tiers <= relaxed.score.tiers:
            bound = min(relaxed.lower_bound, score.cost)
        reason = "cancelled" if self.halted else reason
        return Result(best.placements, score, bound, priced.slot_prices, seconds, self.options.seed, reason)


def _is_valid_and_fair(score: Score) -> bool:
    short = any(share.short for share in score.shares.values())
    return not (score.violations or short or score.first_in_line or score.overdue)


def _best(*plans: _Checked) -> _Checked:
    valid = [plan for plan in plans if not plan.score.violations]
    if not valid:
        raise RuntimeError(f"the search made an invalid plan: {plans[0].score.violations[0]}")
    return min(valid, key=lambda plan: plan.score.rank)


def _excluding(job: Job, barred: set[int], slots: int) -> Job:
    """The job, kept out of the `barred` slots."""
    spans = ((0, slots),) if job.only_in is None else job.only_in
    allowed = {slot for start, end in spans for slot in range(max(start, 0), min(end, slots))} - barred
    edges = sorted(allowed ^ {slot + 1 for slot in allowed})
    return replace(job, only_in=tuple(zip(edges[::2], edges[1::2], strict=True)))


def _restricted_jobs(plan: InsertionPlan) -> list[Job]:
    """The jobs, restricted so that any plan as punctual as this one keeps its dependencies and fairness."""
    fixed, finish_by, own_only, barred = FairShareAllocator(plan).restrictions()
    handovers = dependencies.handovers(plan)
    placed = {each.job: each for each in plan.placements()}
    jobs = []
    for index, job in enumerate(plan.model.jobs):
        waits = [handovers.get(other, NEVER) for other in plan.predecessors[index]]
        job = dependencies.not_before(job, max([plan.after_started[index], *waits]), plan.slots)
        if barred.get(index):
            job = _excluding(job, barred[index], plan.slots)
        if index in own_only:
            job = replace(job, own_only=True)
        if index in fixed:
            job = replace(job, started=Started(placed[job.id].pool, placed[job.id].runs, placed[job.id].gpus))
        elif (slot := min(handovers.get(index, NEVER), finish_by.get(index, NEVER))) < NEVER:
            job = dependencies.done_by(job, min(slot, plan.latest_finish(index)), 0, plan.slots)
        jobs.append(job)
    return jobs
