"""A day or a week, as one user may see it."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import cached_property

from django.db.models import Min

from core.models import Installation, User
from core.slots import day_of, instant, midnight
from planner.models import Job, Plan
from planner.planning.facts import JobFacts, RunFacts, Snapshot
from planner.planning.figures import Figures, Period, by_quota, period_of
from planner.selectors.snapshots import period_snapshot


@dataclass(frozen=True)
class Selection:
    """Short names; empty means all."""

    team: str = ""
    kind: str = ""
    site: str = ""


@dataclass(frozen=True)
class Days:
    user: User
    first_day: date
    length: int
    plan: Plan | None
    snapshot: Snapshot
    period: Period
    selection: Selection

    @cached_property
    def covered(self) -> Period | None:
        """The whole days of the period that have a past or a plan. Figures are about these."""
        first = Job.objects.aggregate(first=Min("submitted_at"))["first"]
        if first is None or self.plan is None:
            return None
        zone = self.snapshot.zone
        start = max(self.period.start, midnight(day_of(instant(first), zone), zone))
        last = max(instant(self.plan.ends_at) - 1, self.snapshot.now)
        end = min(self.period.end, midnight(day_of(last, zone), zone, 1))
        if (start, end) == (self.period.start, self.period.end):
            return self.period
        return period_of(self.snapshot, start, end) if start < end else None

    def figures(self) -> tuple[Figures, Figures] | None:
        """Ours and the quota rule's. A job has no site until it is placed, so the site filter has no say."""
        if self.covered is None:
            return None
        return self.covered.figures(self.counts), by_quota(self.covered, self.snapshot).figures(self.counts)

    def selects(self, job: JobFacts) -> bool:
        return self.selection.team in ("", job.team) and self.selection.kind in ("", job.kind)

    def counts(self, job: JobFacts) -> bool:
        return self.selects(job) and self.user.sees_team(job.team_id)

    @cached_property
    def selected_runs(self) -> list[RunFacts]:
        """Also other teams', of which a team lead may see only GPUs, team and kind."""
        return [
            run
            for run in self.period.runs_inside
            if self.selects(self.period.jobs[run.job_id])
            and self.selection.site in ("", self.period.fleet.pools[run.pool_id].site.slug)
        ]

    @cached_property
    def own_runs(self) -> list[RunFacts]:
        runs = (
            run for run in self.selected_runs if self.user.sees_team(self.period.jobs[run.job_id].team_id)
        )
        return sorted(runs, key=lambda run: (run.start, run.job_id))


def load_days(
    user: User,
    day: date | None,
    *,
    now: datetime,
    week: bool = False,
    selection: Selection | None = None,
    plan: Plan | None = None,
) -> Days:
    """Today unless a day is given. A week begins on Monday."""
    zone, plan = Installation.load().zone, plan or Plan.objects.current()
    day = day or day_of(instant(now), zone)
    first, length = (day - timedelta(days=day.weekday()), 7) if week else (day, 1)
    start, end = midnight(first, zone), midnight(first, zone, length)
    snapshot = period_snapshot(now, start, end, plan=plan)
    return Days(
        user, first, length, plan, snapshot, period_of(snapshot, start, end), selection or Selection()
    )
