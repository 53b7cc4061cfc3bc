"""Solves a scenario with chains, shares or patience: a search, the claims, and a search around them."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from planner.engine import dependencies
from planner.engine.arrays import NEVER, build_model
from planner.engine.checker import Score, check, require_room_for_pinned
from planner.engine.fair_share.allocation import Claims
from planner.engine.fair_share.insertion import Board
from planner.engine.plan import SlotPlacement
from planner.engine.progress import Supervisor
from planner.engine.result import Progress, Result, StopReason
from planner.engine.scenario import Job, Pinned, Scenario, without_fairness

# Shares of the solve. The last search gets what is left.
BOUNDING_SHARE = 0.15
FIRST_SHARE = 0.35
# Claims leave a rough plan, so a search keeps this much of its time even if they took too long.
LEAST_TIME = 0.5


def needs_stages(scenario: Scenario) -> bool:
    return _has_fairness(scenario) or any(job.after for job in scenario.jobs)


def _has_fairness(scenario: Scenario) -> bool:
    patience = scenario.patience_hours
    return any(team.share for team in scenario.teams) or (
        patience is not None
        and any(job.waited_hours is not None and job.waited_hours >= patience for job in scenario.jobs)
    )


class _Judged(NamedTuple):
    placements: tuple[SlotPlacement, ...]
    score: Score


@dataclass
class Stages:
    """Each search sees the same jobs as independent ones, in windows or pinned."""

    scenario: Scenario
    seconds: float | None
    iterations: int | None
    seed: int
    workers: int
    needs_bound: bool
    cancelled: Callable[[], bool]
    on_progress: Callable[[Progress], None]

    def __post_init__(self) -> None:
        self.began, self.share_left, self.halted = time.monotonic(), 1.0, False
        self.history: list[Progress] = []
        require_room_for_pinned(self.scenario)
        self.model = build_model(self.scenario)

    def run(self, warm_start: tuple[SlotPlacement, ...]) -> Result:
        empty, warm = Board(self.model), self._judge(warm_start)
        chained = any(empty.before)
        relaxed = None
        if self.needs_bound or not chained:
            share = BOUNDING_SHARE if chained else FIRST_SHARE if _has_fairness(self.scenario) else 1.0
            relaxed = self._search(dependencies.unchained(empty), share, warm_start, is_relaxed=True)
            plan = self._judge(relaxed.placements)
            if share == 1 or (relaxed.stopped_by == "optimal" and _is_flawless(plan.score)):
                return self._result(_best(plan, warm), relaxed, relaxed, relaxed.stopped_by)
        first = relaxed
        if chained:
            unfit = {violation.job for violation in warm.score.violations}
            earlier = Board(self.model, (each for each in warm_start if each.job not in unfit))
            wishes = warm_start or (relaxed.placements if relaxed else ())
            first = self._search(dependencies.split(empty, earlier), FIRST_SHARE, wishes)
        assert first

        board = self._board(first.placements, first)
        dependencies.hurry(board, self._halted)
        unfair = self._judge(board.placements())
        start = _best(self._granted(board), unfair)
        # A warm start is built on only if it is fairer: otherwise the first search has improved on it.
        if not warm.score.violations and warm.score.precedence < start.score.precedence:
            start = _best(self._granted(self._board(warm_start, first)), warm)
        last = self._search(_held(Board(self.model, start.placements)), self.share_left, start.placements)
        best = _best(self._judge(last.placements), start, warm)
        # What the last search proves holds only for its own windows.
        return self._result(
            best, relaxed, first, "stalled" if last.stopped_by == "optimal" else last.stopped_by
        )

    def _halted(self) -> bool:
        self.halted = self.halted or self.cancelled()
        return self.halted

    def _board(self, placements: tuple[SlotPlacement, ...], priced: Result) -> Board:
        board = Board(self.model, placements)
        for line, pool in zip(board.prices, self.scenario.pools, strict=True):
            line[:] = priced.slot_prices[pool.id]
        board.prices *= self.scenario.slot_hours
        return board

    def _judge(self, placements: tuple[SlotPlacement, ...]) -> _Judged:
        return _Judged(placements, check(self.scenario, placements))

    def _granted(self, board: Board) -> _Judged:
        if _has_fairness(self.scenario):
            Claims(board).grant(self._halted)
        return self._judge(board.placements())

    def _search(
        self,
        jobs: Iterable[Job],
        share: float,
        warm_start: tuple[SlotPlacement, ...],
        is_relaxed: bool = False,
    ) -> Result:
        """`jobs` replace those that are not pinned. Only a relaxed scenario gives a true bound."""
        changed = {job.id: job for job in jobs}
        every = tuple(changed.get(job.id) or replace(job, after=()) for job in self.scenario.jobs)
        spent = time.monotonic() - self.began
        seconds = self.seconds
        if seconds is not None:
            seconds = share * max((seconds - spent) / self.share_left, LEAST_TIME * seconds)
        iterations = None if self.iterations is None else round(self.iterations * share)
        self.share_left -= share

        def report(progress: Progress) -> None:
            if progress.stage != "done":
                self._report(replace(progress, seconds=spent + progress.seconds, lower_bound=None))

        scenario = replace(without_fairness(self.scenario), jobs=every)
        limits = seconds, iterations, self.seed, self.workers
        return Supervisor(scenario, *limits, warm_start, self.needs_bound and is_relaxed).run(
            self._halted, report
        )

    def _report(self, progress: Progress) -> None:
        self.history.append(progress)
        self.on_progress(progress)

    def _result(
        self, best: _Judged, relaxed: Result | None, priced: Result, stopped_by: StopReason
    ) -> Result:
        score, bound, seconds = best.score, None, time.monotonic() - self.began
        if relaxed and relaxed.lower_bound is not None and score.tiers <= relaxed.score.tiers:
            bound = min(relaxed.lower_bound, score.cost)
        self._report(Progress(seconds, "done", score.cost, bound, sum(score.missed)))
        reason = "cancelled" if self.halted else stopped_by
        history = tuple(self.history)
        return Result(best.placements, score, bound, priced.slot_prices, history, seconds, self.seed, reason)


def _is_flawless(score: Score) -> bool:
    short = any(share.short for share in score.shares.values())
    return not (score.violations or short or score.first_in_line or score.overdue)


def _best(*plans: _Judged) -> _Judged:
    valid = [plan for plan in plans if not plan.score.violations]
    if not valid:
        raise RuntimeError(f"the search made an invalid plan: {plans[0].score.violations[0]}")
    return min(valid, key=lambda plan: plan.score.rank)


def _outside(job: Job, barred: set[int], slots: int) -> Job:
    spans = ((0, slots),) if job.only_in is None else job.only_in
    allowed = {slot for start, end in spans for slot in range(max(start, 0), min(end, slots))} - barred
    edges = sorted(allowed ^ {slot + 1 for slot in allowed})
    return replace(job, only_in=tuple(zip(edges[::2], edges[1::2], strict=True)))


def _held(board: Board) -> list[Job]:
    """The jobs, limited so that any plan as punctual as this one keeps its chains and its fairness."""
    fixed, finish_by, own_only, barred = Claims(board).safeguards()
    handovers, placed = dependencies.handovers(board), {each.job: each for each in board.placements()}
    jobs = []
    for index, job in enumerate(board.model.jobs):
        ready = max(
            [board.after_pinned[index], *(handovers.get(other, NEVER) for other in board.before[index])]
        )
        held = dependencies.not_before(job, ready, board.slots)
        if barred.get(index):
            held = _outside(held, barred[index], board.slots)
        if index in own_only:
            held = replace(held, own_only=True)
        if index in fixed:
            held = replace(held, pinned=Pinned(placed[job.id].pool, placed[job.id].runs))
        elif (slot := min(handovers.get(index, NEVER), finish_by.get(index, NEVER))) < NEVER:
            held = dependencies.done_by(held, min(slot, board.limit(index)), 0, board.slots)
        jobs.append(held)
    return jobs
