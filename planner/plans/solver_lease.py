"""A worker's claim on replan requests: taking it, keeping it alive, and giving it back."""

import time
from collections.abc import Callable
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import F, QuerySet

from core.leases import attempt, kept_alive
from core.prepared import prepared
from planner.engine import Progress
from planner.models import Clock, ReplanRequest, Solve
from planner.runs.unit_of_work import lock

LEASE = timedelta(seconds=15)
RETRY_AFTER = timedelta(seconds=30)
POLL_SECONDS = 0.04
HEARTBEAT_SECONDS = 0.5
KEPT_SOLVES = 100
WORKER_DIED = "The worker stopped while planning, and may be short of memory."


def solve_claim(*, now: datetime) -> Solve | None:
    """Take all waiting requests, if one is due and no other worker is at it."""
    due = prepared(ReplanRequest).filter(due_at__lte=now)
    if not due.exists() and not _at_work().exists():
        return None
    with transaction.atomic():
        lock()
        _give_up(_at_work().exclude(heartbeat_at__range=(now - LEASE, now + LEASE)))
        if _at_work().exists() or not due.exists():
            return None
        solve = Solve.objects.create(started_at=now, heartbeat_at=now)
        ReplanRequest.objects.update(solve=solve, attempts=F("attempts") + 1)
        Solve.objects.filter(pk__lte=solve.pk - KEPT_SOLVES).delete()
        return solve


def work_on(solve: Solve, work: Callable[[], None], clock: Callable[[], datetime]) -> None:
    """Run `work` under the lease, and record how it ended. After an error its requests are retried later."""
    with kept_alive(Clock.objects.all(), "solver_seen_at"):
        error = attempt(claimed(solve), work)
    with transaction.atomic():
        if not error:
            claimed(solve).update(state=Solve.State.DONE)
        elif claimed(solve).update(state=Solve.State.FAILED, error=error[:500]):
            solve.requests.update(solve=None, due_at=clock() + RETRY_AFTER)


def claimed(solve: Solve) -> QuerySet[Solve]:
    """Finds the solve for as long as it holds its lease."""
    return _at_work().filter(pk=solve.pk)


def solve_stop() -> bool:
    """Ask the search to hand in the best that it has. False if none is going on."""
    return bool(_at_work().update(stop_requested=True))


def solver_pulse(*, now: datetime) -> None:
    seen = Clock.load().solver_seen_at
    if seen is None or abs(now - seen) > LEASE / 3:
        Clock.objects.update(solver_seen_at=now)


def solver_is_alive(*, now: datetime) -> bool:
    seen = Clock.load().solver_seen_at
    return seen is not None and abs(now - seen) < LEASE


@transaction.atomic
def forget_solver() -> None:
    """Give up all solves, as an embedded installation starts and no worker can be at work."""
    lock()
    Clock.objects.update(solver_seen_at=None)
    _give_up(_at_work())


def _at_work() -> QuerySet[Solve]:
    return prepared(Solve).filter(state__in=Solve.AT_WORK)


def _give_up(solves: QuerySet[Solve]) -> None:
    """Free the requests of solves whose worker has died."""
    lost = list(solves.values_list("pk", flat=True))
    Solve.objects.filter(pk__in=lost).update(state=Solve.State.LOST)
    # Once is a restart. Again is a failure, which the banner shows.
    repeated = Solve.objects.filter(pk__in=lost, requests__attempts__gt=1)
    repeated.update(state=Solve.State.FAILED, error=WORKER_DIED)
    ReplanRequest.objects.filter(solve__in=lost).update(solve=None)


class Outdated(Exception):
    """A request is due, so the answer that is being worked on will not be used."""


class SearchMonitor:
    """The optimizer's callbacks: they keep the lease, publish progress, and say when to stop.

    After `yields_after` seconds a request that is due ends the search, so that it need not wait.
    With None there, it raises `Outdated` at once, and nothing is spent on finishing the answer.
    """

    def __init__(
        self, solve: Solve, clock: Callable[[], datetime], *, seconds: float, yields_after: float | None
    ) -> None:
        self.row = claimed(solve)
        self.clock = clock
        self.yields_after = yields_after
        self.began = self.polled = self.beat = time.monotonic()
        self.points: list[list[float | None]] = []
        self.stopped = False
        self.row.update(planned_seconds=seconds, progress=[], heartbeat_at=clock())

    def on_progress(self, progress: Progress) -> None:
        self.points.append([round(progress.seconds, 2), progress.cost, progress.lower_bound])
        if len(self.points) > 200:
            self.points = self.points[::2]

    def cancelled(self) -> bool:
        moment = time.monotonic()
        if self.stopped or moment - self.polled < POLL_SECONDS:
            return self.stopped
        self.polled = moment
        now = self.clock()
        if moment - self.beat >= HEARTBEAT_SECONDS:
            self.beat = moment
            going_on = self.row.filter(stop_requested=False)
            self.stopped = not going_on.update(heartbeat_at=now, progress=self.points)
            solver_pulse(now=now)
        may_yield = moment - self.began >= (self.yields_after or 0)
        if may_yield and prepared(ReplanRequest).filter(solve=None, due_at__lte=now).exists():
            if self.yields_after is None:
                raise Outdated
            self.stopped = True
        return self.stopped
