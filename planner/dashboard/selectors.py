"""A day or a week, as one user may see it: the stored results, filtered."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cache, cached_property
from typing import Any

from core.models import Installation, Team, User
from core.prepared import prepared
from core.slots import day_of, instant
from planner.dashboard.day_results import RESULTS, DaySource, RunRow, Schedule, Summary, WaitingRow
from planner.dashboard.results import facts_version, recent_results, unpack
from planner.jobs.explanations import explain_jobs, explainer_for
from planner.jobs.selectors import visible_jobs
from planner.models import Plan, StoredResult
from planner.scheduling.explain import Explanation
from planner.scheduling.kpis import Figures


@dataclass(frozen=True)
class Selection:
    """Short names; empty means all."""

    team: str = ""
    kind: str = ""
    site: str = ""


@dataclass(frozen=True)
class Days:
    """`stored` has all of the source's results by name, or none. Then the request computes them."""

    user: User
    selection: Selection
    installation: Installation
    source: DaySource
    stored: dict[str, StoredResult]

    @property
    def first_day(self) -> date:
        return self.source.first_day

    @property
    def length(self) -> int:
        return self.source.length

    @cached_property
    def schedule(self) -> Schedule:
        schedule: Schedule = self._result("schedule", Schedule)
        return schedule

    @cached_property
    def summary(self) -> Summary | None:
        summary: Summary | None = self._result("summary", Summary | None)
        return summary

    @cached_property
    def racks(self) -> dict[str, Any]:
        return dict(self._result("racks", dict))

    def _result(self, name: str, shape: Any) -> Any:
        if self.stored:
            return unpack(self.stored[self.source.name_of(name)], shape)
        return getattr(self.source, name)

    @property
    def as_of(self) -> datetime:
        return min((result.as_of for result in self.stored.values()), default=self.source.now)

    @cached_property
    def plan(self) -> Plan | None:
        """The one that is shown. For a few seconds after a new plan, that is the one before."""
        plan = self.source.plan
        if plan and self.stored and not self.source.finished and self.schedule.plan_id != plan.pk:
            return prepared(Plan).filter(pk=self.schedule.plan_id or 0).first() or plan
        return plan

    @cached_property
    def teams(self) -> dict[int, Team]:
        return prepared(Team).in_bulk()

    @cached_property
    def _visible_teams(self) -> frozenset[int] | None:
        return visible_teams(self.user)

    def sees(self, team_id: int) -> bool:
        return self._visible_teams is None or team_id in self._visible_teams

    def team_slug(self, team_id: int) -> str:
        return self.teams[team_id].slug if team_id in self.teams else ""

    def team_name(self, team_id: int) -> str:
        return self.teams[team_id].name if team_id in self.teams else ""

    def selects(self, team_id: int, kind: str) -> bool:
        return self.selection.team in ("", self.team_slug(team_id)) and self.selection.kind in ("", kind)

    def counts(self, team_id: int, kind: str) -> bool:
        return self.sees(team_id) and self.selects(team_id, kind)

    def figures(self) -> tuple[Figures, Figures] | None:
        """Ours and the quota rule's. A job has no site until it is placed, so the site filter has no say."""
        if self.summary is None:
            return None
        return self.summary.ours.total(self.counts), self.summary.quota.total(self.counts)

    def whole_rent(self, run: RunRow) -> Decimal | None:
        """Of the run's job. None if that has moved to a team that the user does not see."""
        return run.whole_rent if self.sees(run.job_team_id) else None

    @cached_property
    def selected_runs(self) -> list[RunRow]:
        """Also other teams', of which a team lead may see only GPUs, team and kind."""
        pools = {pool.id for pool in self.schedule.pools.values() if self.selection.site in ("", pool.site)}
        selects = cache(self.selects)
        return [run for run in self.schedule.runs if run.pool_id in pools and selects(run.team_id, run.kind)]

    @cached_property
    def own_runs(self) -> list[RunRow]:
        teams = self._visible_teams
        return [run for run in self.selected_runs if teams is None or run.team_id in teams]

    @cached_property
    def waiting(self) -> list[WaitingRow]:
        jobs = self.summary.waiting if self.summary else []
        return [job for job in jobs if self.counts(job.team_id, job.kind)]

    def reasons(self, job_ids: Collection[int]) -> dict[int, Explanation]:
        """Without the jobs that have since moved to a team that the user does not see."""
        jobs = list(visible_jobs(self.user).select_related(None).filter(pk__in=job_ids).order_by())
        is_draft = self.plan is not None and self.plan.state == Plan.State.DRAFT
        if (self.stored and not is_draft) or not jobs:  # Stored reasons are those of the current plan.
            return {job.pk: why for job, why in zip(jobs, explain_jobs(jobs, self.source.now), strict=True)}
        snapshot = self.source.snapshot
        explainer = explainer_for(snapshot, self.plan)
        return {job.pk: explainer.explain(snapshot.jobs[job.pk], with_help=False) for job in jobs}


def load_days(
    user: User,
    day: date | None,
    *,
    now: datetime,
    week: bool = False,
    selection: Selection | None = None,
    draft: Plan | None = None,
) -> Days:
    """Today unless a day is given. A week begins on Monday."""
    installation = Installation.load()
    today = day_of(instant(now), installation.zone)
    day = day or today
    first, length = (day - timedelta(days=day.weekday()), 7) if week else (day, 1)
    source = DaySource.of(first, length, installation.zone, now, draft or Plan.objects.current())
    if source.finished:
        results = prepared(StoredResult).filter(version=source.runs_version())
    elif (first, length, draft) == (today, 1, None):
        results = recent_results(now)
    else:  # The worker gets to other views only when it has time, so they may be far behind today's.
        results = recent_results(now).filter(version=facts_version(now))
    stored = results.in_bulk([source.name_of(name) for name in RESULTS])
    return Days(user, selection or Selection(), installation, source, stored)


def visible_teams(user: User) -> frozenset[int] | None:
    """None is all."""
    return None if user.sees_all_teams else user.team_ids
