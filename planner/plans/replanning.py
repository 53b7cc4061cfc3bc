"""From waiting requests to a published plan: a quick answer first, then a longer search for a better one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime

from django.conf import settings
from django.db import transaction
from django.db.models import Max, Q
from django.urls import reverse

from core.models import User
from core.services.notifications import Message, notify
from core.slots import round_up, to_datetime
from planner.models import Clock, Plan, PlanningRules, ReplanRequest, Solve
from planner.plans import set_aside, solver_lease
from planner.plans.replan_requests import request_replan
from planner.plans.services import build_plan, plan_store
from planner.plans.snapshots import live_snapshot
from planner.runs.unit_of_work import lock, working_copy_at
from planner.scheduling.construction import new_submission
from planner.scheduling.eligibility import obstacle
from planner.scheduling.recheck import recheck, recheck_dropping
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.scenario_builder import PlanningProblem, build_problem
from planner.scheduling.search import SolveLimits, SolveResult, saving, search
from planner.scheduling.snapshot import Placement, Snapshot

QUICK_SECONDS = 1.5  # for each thousand jobs, and at least this
ATTEMPTS = 3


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

    def run(self) -> None:
        self.rules = PlanningRules.load()
        answer = self._answer_requests()
        was_quick = (
            answer
            and answer.result.stopped_by == "time"
            and answer.result.seconds < self.rules.solve_seconds * 0.9
        )
        if (was_quick and not self.iterations) or (answer and answer.is_held_back):
            self._improve()

    def _answer_requests(self) -> SolveResult | None:
        for attempts_left in reversed(range(ATTEMPTS)):
            problem, base = self._problem(takes_requests=True)
            requests = list(self.solve.requests.select_related("user"))
            if base is None and not problem.snapshot.jobs:
                self.solve.requests.all().delete()
                return None
            quick = min(self.rules.solve_seconds, QUICK_SECONDS * max(1, len(problem.scenario.jobs) / 1000))
            is_first = base is None and attempts_left == ATTEMPTS - 1
            answer = self._search(
                problem, base, self.rules.solve_seconds if is_first else quick, yields_after=quick
            )
            if attempts_left and self._drop_unmet_pins(answer):
                continue
            cause = solver_lease.causes_of(requests)
            have_facts_changed = any(request.changes_facts for request in requests)
            self.minds_fairness = have_facts_changed or any(request.user is None for request in requests)
            if base and not have_facts_changed and not self._pays(answer, base):
                answer = replace(answer, placements=_waiting_part(base, problem))
            authors = {request.user for request in requests} - {None}
            author = authors.pop() if len(authors) == 1 else None
            if self._store(answer, cause, author, drop_misfits=not attempts_left):
                return answer
            if not solver_lease.holds_lease(self.solve):
                break
        return None

    def _improve(self) -> None:
        if ReplanRequest.objects.exists():
            return
        if not Solve.objects.filter(pk=self.solve.pk, state=Solve.State.SOLVING).update(
            state=Solve.State.IMPROVING
        ):
            return
        problem, base = self._problem(takes_requests=False)
        answer = self._search(problem, base, self.rules.solve_seconds, yields_after=0)
        # A request that is due must not wait for a plan that is out of date already.
        if (
            base
            and not ReplanRequest.objects.filter(due_at__lte=self.clock()).exists()
            and self._pays(answer, base)
        ):
            self._store(answer, "A longer search found a better plan", None, drop_misfits=False)

    def _problem(self, *, takes_requests: bool) -> tuple[PlanningProblem, Plan | None]:
        """With the plan to start from. The requests taken are exactly those that the snapshot reflects."""
        with transaction.atomic():
            lock()
            # On PostgreSQL a change to the fleet, which takes no lock, may commit while the snapshot is read.
            earlier = list(ReplanRequest.objects.values_list("pk", flat=True))
            with working_copy_at(self.clock()) as working:
                for job in list(working.jobs.values()):
                    if job.is_waiting and job.pinned_start and job.pinned_start < working.before.now:
                        _unpin(working, job.id, "Its pinned start has passed.")
                    elif (
                        job.is_waiting
                        and job.pinned_pool_id
                        and (reason := obstacle(job, working.fleet, working.before.now))
                    ):
                        _unpin(working, job.id, reason)
            if takes_requests and solver_lease.holds_lease(self.solve):
                reflected = Q(pk__in=earlier) | Q(cause__in=working.reasons_to_replan)
                ReplanRequest.objects.filter(reflected).update(solve=self.solve)
            base = Plan.objects.draft() or Plan.objects.current()
        snapshot = working.snapshot()
        if self.suspects is None:
            failures = (self.solve.requests.aggregate(most=Max("attempts"))["most"] or 1) - 1
            self.suspects = set_aside.suspects(snapshot, base.considered if base else (), failures)
        return build_problem(set_aside.marked(snapshot, self.suspects)), base

    def _search(
        self, problem: PlanningProblem, base: Plan | None, seconds: float, *, yields_after: float
    ) -> SolveResult:
        watch = solver_lease.Watch(self.solve, self.clock, seconds=seconds, yields_after=yields_after)
        effort = SolveLimits(seconds, self.iterations, settings.SOLVER_THREADS)
        start_from = base.placements.values() if base else ()
        cancelled = None if self.iterations else watch.cancelled
        submitted = new_submission(problem.snapshot, base.considered if base else ())
        return search(
            problem,
            effort,
            start_from,
            submitted=submitted,
            cancelled=cancelled,
            on_progress=watch.on_progress,
        )

    def _pays(self, answer: SolveResult, base: Plan) -> bool:
        snapshot = answer.problem.snapshot
        if any(
            (job.id, job.revision) not in base.considered for job in snapshot.jobs.values() if job.is_waiting
        ):
            return True
        gain = saving(answer, base.placements.values(), minds_fairness=self.minds_fairness)
        return gain > 0 and gain >= self.rules.saving_threshold

    def _drop_unmet_pins(self, answer: SolveResult) -> bool:
        problem = answer.problem
        left_out = (job for job in problem.scenario.jobs if int(job.id) not in answer.placements)
        unmet = {
            int(job.id): job
            for job in left_out
            if job.start_at is not None
            or (
                problem.snapshot.jobs[int(job.id)].pinned_pool_id
                and (job.deadline is not None or not job.pools)
            )
        }
        if unmet:
            with working_copy_at(self.clock()) as working:
                for job_id in unmet.keys() & working.jobs.keys():
                    if working.jobs[job_id].revision == answer.problem.snapshot.jobs[job_id].revision:
                        _unpin(working, job_id, "There is no room for it where and when it was pinned.")
        return bool(unmet)

    def _store(self, answer: SolveResult, cause: str, author: User | None, *, drop_misfits: bool) -> bool:
        """False when the answer no longer fits, or another worker has taken over.

        The plan is checked and built before the lock is taken, and again under it only if the facts differ.
        """
        unlocked = live_snapshot(Clock.load().frozen_at or self.clock())
        unlocked = set_aside.marked(unlocked, self.suspects or ())
        plan, has_dropped = _checked_plan(answer, unlocked, drop_misfits=drop_misfits)
        with transaction.atomic():
            lock()
            if not solver_lease.holds_lease(self.solve):
                return False
            set_aside.jobs_set_aside(self.suspects or (), now=self.clock())
            self.suspects = set()
            with working_copy_at(self.clock()) as working:
                pass
            snapshot = working.snapshot()
            if _relevant_facts(snapshot, answer) != _relevant_facts(unlocked, answer):
                plan, has_dropped = _checked_plan(answer, snapshot, drop_misfits=drop_misfits)
            if plan is None:
                return False
            if has_dropped:
                request_replan("Data changed during planning", by=None, now=self.clock(), at_once=True)
            plan_store(plan, snapshot, cause=cause, author=author)
            self.solve.requests.all().delete()
            self._unfreeze_clock()
        return True

    def _unfreeze_clock(self) -> None:
        if Clock.objects.exclude(frozen_at=None).update(frozen_at=None):
            request_replan(
                "The plan was updated to the current time",
                by=None,
                now=self.clock(),
                at_once=True,
                changes_facts=False,
            )


def _checked_plan(answer: SolveResult, snapshot: Snapshot, *, drop_misfits: bool) -> tuple[Plan | None, bool]:
    """The answer as a plan under these facts (None if it does not fit), and whether jobs were dropped."""
    considered = {(job.id, job.revision) for job in answer.problem.snapshot.jobs.values() if job.is_waiting}
    checked = recheck(snapshot, answer.placements, considered, answer.problem)
    if not checked.misfits:
        return build_plan(checked, answer), False
    if drop_misfits:
        return build_plan(recheck_dropping(snapshot, answer.placements, considered), answer), True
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
    waiting = (
        job for job in problem.snapshot.jobs.values() if job.is_waiting and job.id not in problem.outside
    )
    return {job.id: plan.placements[job.id] for job in waiting if job.id in plan.placements}


def _unpin(working: WorkingCopy, job_id: int, reason: str) -> None:
    working.edit_job(job_id, pinned_pool_id=None, pinned_start=None)
    working.void_placement(job_id)
    title = f"The pin on {working.jobs[job_id].name} was dropped"
    notify([Message(title, reverse("job", args=[job_id]), reason)], now=to_datetime(working.before.now))
