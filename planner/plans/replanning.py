"""From waiting requests to a published plan: a quick answer first, then a longer search for a better one."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime

from django.conf import settings
from django.db import transaction
from django.db.models import Max, Q

from core.models import User
from core.prepared import prepared
from core.slots import round_up, to_datetime
from planner.jobs.notifications import tell_of_dropped_pin
from planner.models import Clock, Plan, PlanningRules, ReplanRequest, Solve
from planner.plans import set_aside, solver_lease
from planner.plans.bounds import plan_add_bound
from planner.plans.replan_requests import merge_causes, request_replan
from planner.plans.services import build_plan, plan_store
from planner.plans.snapshots import live_snapshot
from planner.plans.solver_lease import Outdated, SearchMonitor
from planner.runs.unit_of_work import advance_all, lock, working_copy_at
from planner.scheduling.construction import new_submission
from planner.scheduling.eligibility import blocker
from planner.scheduling.lost_gpus import reinstated, with_reinstated
from planner.scheduling.pins import pin_blocker
from planner.scheduling.recheck import recheck, recheck_dropping
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.scenario_builder import PlanningProblem, build_problem
from planner.scheduling.search import SolveLimits, SolveResult, search
from planner.scheduling.snapshot import Placement, Snapshot

QUICK_SECONDS = 1.5  # for each thousand jobs, and at least this
URGENT_SECONDS = 0.1  # likewise. An urgent job has its place before any search.
ATTEMPTS = 3
MOST_CAUSES = 5
NO_ROOM = "There is no room for it where and when it was pinned."


def replan_if_due(clock: Callable[[], datetime], *, iterations: int | None = None) -> bool:
    """Answer the waiting requests, if it is time. False if there was nothing to do.

    With `iterations`, the search is limited by those instead of seconds. A second one then follows only
    if a better plan was passed over to give a new job what its preview said.
    """
    solver_lease.solver_pulse(now=clock())
    set_aside.retry_due_jobs(now=clock())
    solve = solver_lease.solve_claim(now=clock())
    if solve is None:
        return False
    solver_lease.work_on(solve, _Replanning(solve, clock, iterations).run, clock)
    return True


@dataclass
class _Replanning:
    solve: Solve
    clock: Callable[[], datetime]
    iterations: int | None
    # The jobs that this attempt leaves out, after others have failed. Chosen once, and stored with the plan.
    suspects: set[int] | None = None
    # With nothing changed, the Replan button moves jobs only for money or a deadline.
    minds_fairness: bool = True
    # An urgent job waits for the first answer.
    is_hurried: bool = False

    def run(self) -> None:
        self.rules = PlanningRules.load()
        self.claim = solver_lease.claimed(self.solve)
        answer = self._answer_requests()
        if answer is None:
            return
        result = answer.result
        was_quick = result.stopped_by == "time" and result.seconds < self.rules.solve_seconds * 0.9
        if (was_quick and not self.iterations) or answer.is_held_back or self.is_hurried:
            self._improve()

    def _answer_requests(self) -> SolveResult | None:
        for attempts_left in reversed(range(ATTEMPTS)):
            problem, base = self._problem(takes_requests=True)
            requests = list(prepared(ReplanRequest).filter(solve=self.solve).select_related("user"))
            if base is None and not problem.snapshot.jobs:
                self.solve.requests.all().delete()
                return None
            self.is_hurried = not self.iterations and _has_new_urgent_job(problem.snapshot, base)
            usual = URGENT_SECONDS if self.is_hurried else QUICK_SECONDS
            quick = min(self.rules.solve_seconds, usual * max(1, len(problem.content["jobs"]) / 1000))
            is_first = base is None and attempts_left == ATTEMPTS - 1
            seconds = self.rules.solve_seconds if is_first else quick
            answer = self._search(problem, base, seconds, yields_after=quick)
            if attempts_left and self._drop_unmet_pins(answer):
                continue
            have_facts_changed = any(request.changes_facts for request in requests)
            self.minds_fairness = have_facts_changed or any(request.user is None for request in requests)
            if base and not have_facts_changed and not self._is_worth_storing(answer, base):
                answer = replace(answer, decided=_waiting_part(base, problem))
            authors = {request.user for request in requests} - {None}
            author = authors.pop() if len(authors) == 1 else None
            if self._store(answer, _summary(requests), author, drop_invalid=not attempts_left):
                return answer
            if not self.claim.exists():
                break
        return None

    def _improve(self) -> None:
        if prepared(ReplanRequest).exists() or not self.claim.update(state=Solve.State.IMPROVING):
            return
        was_hurried, self.is_hurried = self.is_hurried, False
        with suppress(Outdated):
            problem, base = self._problem(takes_requests=False)
            self._give_way()
            answer = self._search(problem, base, self.rules.solve_seconds, yields_after=None)
            self._give_way()
            if base and self._is_worth_storing(answer, base):
                self._store(answer, "A longer search found a better plan", None, drop_invalid=False)
            elif base and was_hurried:
                plan_add_bound(base, answer)

    def _give_way(self) -> None:
        """A request that is due must not wait for a plan that is out of date already."""
        if prepared(ReplanRequest).filter(due_at__lte=self.clock()).exists():
            raise Outdated

    def _problem(self, *, takes_requests: bool) -> tuple[PlanningProblem, Plan | None]:
        """The problem, and the plan to start from. Takes exactly the requests that its snapshot reflects."""
        with transaction.atomic():
            lock()
            # On PostgreSQL a submission or a change to the fleet may commit while the snapshot is read.
            earlier = list(prepared(ReplanRequest).values_list("pk", flat=True))
            with working_copy_at(self.clock()) as working:
                _drop_impossible_pins(working)
            if takes_requests and self.claim.exists():
                reflected = Q(pk__in=earlier) | Q(cause__in=working.reasons_to_replan)
                ReplanRequest.objects.filter(reflected).update(solve=self.solve)
            base = Plan.objects.draft() or Plan.objects.current()
        snapshot = with_reinstated(working.snapshot())
        if self.suspects is None:
            failures = (self.solve.requests.aggregate(most=Max("attempts"))["most"] or 1) - 1
            self.suspects = set_aside.suspects(snapshot, _starting_point(base, snapshot)[1], failures)
        return build_problem(set_aside.marked(snapshot, self.suspects)), base

    def _search(
        self, problem: PlanningProblem, base: Plan | None, seconds: float, *, yields_after: float | None
    ) -> SolveResult:
        monitor = SearchMonitor(self.solve, self.clock, seconds=seconds, yields_after=yields_after)
        limits = SolveLimits(
            seconds, self.iterations, settings.SOLVER_THREADS, needs_bound=not self.is_hurried
        )
        start_from, known = _starting_point(base, problem.snapshot)
        cancelled = None if self.iterations else monitor.cancelled
        submitted = new_submission(problem.snapshot, known)
        return search(
            problem,
            limits,
            start_from,
            submitted=submitted,
            is_hurried=self.is_hurried,
            cancelled=cancelled,
            on_progress=monitor.on_progress,
        )

    def _is_worth_storing(self, answer: SolveResult, base: Plan) -> bool:
        return answer.improves_on(base.placements, base.considered, minds_fairness=self.minds_fairness)

    def _drop_unmet_pins(self, answer: SolveResult) -> bool:
        solved = answer.problem.snapshot.jobs
        unmet = {}
        for job in (job for job in answer.problem.foreground.scenario.jobs if not job.started):
            is_stuck = solved[int(job.id)].pinned_pool_id and (job.deadline is not None or not job.pools)
            if int(job.id) not in answer.decided and (job.start_at is not None or is_stuck):
                unmet[int(job.id)] = pin_blocker(answer.problem, int(job.id)) or NO_ROOM
        if unmet:
            with working_copy_at(self.clock()) as working:
                for job_id in unmet.keys() & working.jobs.keys():
                    if working.jobs[job_id].revision == solved[job_id].revision:
                        _unpin(working, job_id, unmet[job_id])
        return bool(unmet)

    def _store(self, answer: SolveResult, cause: str, author: User | None, *, drop_invalid: bool) -> bool:
        """Store the answer. False if it no longer fits, or another worker has taken over.

        The plan is checked and built before the lock is taken, and again under it only if the facts differ.
        """
        unlocked = live_snapshot(Clock.load().frozen_at or self.clock())
        unlocked = set_aside.marked(unlocked, self.suspects or ())
        plan, has_dropped = _checked_plan(answer, unlocked, drop_invalid=drop_invalid)
        with transaction.atomic():
            lock()
            if not self.claim.exists():
                return False
            set_aside.jobs_set_aside(self.suspects or (), now=self.clock())
            self.suspects = set()
            snapshot = advance_all(self.clock())
            if _relevant_facts(snapshot, answer) != _relevant_facts(unlocked, answer):
                plan, has_dropped = _checked_plan(answer, snapshot, drop_invalid=drop_invalid)
            if plan is None:
                return False
            if has_dropped:
                request_replan("Data changed during planning", by=None, now=self.clock(), at_once=True)
            plan_store(plan, snapshot, cause=cause, author=author)
            self.solve.requests.all().delete()
            if Clock.objects.exclude(frozen_at=None).update(frozen_at=None):
                reason = "The plan was updated to the current time"
                request_replan(reason, by=None, now=self.clock(), at_once=True, changes_facts=False)
        return True


def _starting_point(base: Plan | None, snapshot: Snapshot) -> tuple[list[Placement], set[tuple[int, int]]]:
    """The plan's placements, and the id and revision of each job it knows. Losing GPUs makes no job new."""
    if base is None:
        return [], set()
    stranded = reinstated(base.placements, snapshot)
    known = {*base.considered, *((each.job_id, each.revision) for each in stranded.values())}
    return list({**base.placements, **stranded}.values()), known


def _has_new_urgent_job(snapshot: Snapshot, base: Plan | None) -> bool:
    """Also one that the fast path has started: the jobs that it has stopped wait for this plan."""
    if base is None:
        return False
    urgent = (job for job in snapshot.jobs.values() if job.urgent and job.is_open)
    return any(
        (job.id, job.revision) not in base.considered if job.is_waiting else job.id not in base.placements
        for job in urgent
    )


def _summary(requests: list[ReplanRequest]) -> str:
    causes = merge_causes(request.cause for request in requests)
    more = len(causes) - MOST_CAUSES
    return "; ".join(causes[:MOST_CAUSES]) + (f"; and {more} more" if more > 0 else "")


def _checked_plan(answer: SolveResult, snapshot: Snapshot, *, drop_invalid: bool) -> tuple[Plan | None, bool]:
    """The answer as a plan under these facts (None if it does not fit), and whether jobs were dropped."""
    considered = answer.considered
    checked = recheck(snapshot, answer.decided, considered, answer.problem)
    if not checked.unplaceable:
        return build_plan(checked, answer), False
    if drop_invalid:
        return build_plan(recheck_dropping(snapshot, answer.decided, considered), answer), True
    return None, False


def _relevant_facts(snapshot: Snapshot, answer: SolveResult) -> Snapshot:
    """What the check of the answer depends on: neither jobs submitted since, nor the time within a slot."""
    solved = answer.problem.snapshot.jobs
    return replace(
        snapshot,
        now=round_up(snapshot.now),
        jobs={pk: job for pk, job in snapshot.jobs.items() if pk in solved or not job.is_waiting},
        teams={pk: replace(team, jobs=()) for pk, team in snapshot.teams.items()},
    )


def _waiting_part(plan: Plan, problem: PlanningProblem) -> dict[int, Placement]:
    waiting = {job.id for job in problem.snapshot.jobs.values() if job.is_waiting} - problem.outside
    return {pk: plan.placements[pk] for pk in sorted(waiting) if pk in plan.placements}


def _drop_impossible_pins(working: WorkingCopy) -> None:
    now = working.before.now
    for job in [job for job in working.jobs.values() if job.is_waiting]:
        if job.pinned_start and job.pinned_start < now:
            _unpin(working, job.id, "Its pinned start has passed.")
        elif job.pinned_pool_id and (reason := blocker(job, working.fleet, now)):
            _unpin(working, job.id, reason)


def _unpin(working: WorkingCopy, job_id: int, reason: str) -> None:
    working.edit_job(job_id, pinned_pool_id=None, pinned_start=None)
    working.void_placement(job_id)
    tell_of_dropped_pin(job_id, reason, now=to_datetime(working.before.now))
