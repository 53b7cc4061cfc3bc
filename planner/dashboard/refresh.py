"""The worker's step: computes what pages show, with no lock held, and stores it."""

from datetime import datetime, timedelta, tzinfo

from core.models import Installation
from core.prepared import prepared
from core.slots import day_of, instant
from planner.dashboard.action_items import ACTION_ITEMS, compute_action_list
from planner.dashboard.day_results import FINISHED, DaySource
from planner.dashboard.results import MAX_AGE, facts_version, recent_results, store, unpack
from planner.jobs.explanations import (
    EXPLANATIONS,
    StoredExplanation,
    explain_all,
    explainer_for,
    open_job_bases,
)
from planner.models import FinishedPeriod, Plan, StoredResult

# Even when nothing was logged: the clock moves on, and a scheduler's report can change a run's expected end.
REFRESH_INTERVAL = timedelta(minutes=1)
# Seven days and a week. A correction to an older one is rare, and the request that opens it computes it.
FINISHED_PERIODS_CHECKED = 8


def refresh_if_due(*, now: datetime) -> None:
    """The worker rests for as long as its last refresh took, so that its other tasks get their turn."""
    if last := recent_results(now).filter(name=EXPLANATIONS).defer("packed").first():
        if now < last.stored_at + (last.stored_at - last.as_of):
            return
        if last.version == facts_version(now) and now < last.as_of + REFRESH_INTERVAL:
            _store_another_view(last.version, now)
            return
    refresh(now=now)


def refresh(*, now: datetime) -> None:
    version, plan = facts_version(now), Plan.objects.current()
    if plan is None:
        return
    zone, bases = Installation.load().zone, open_job_bases()
    today = DaySource.of(day_of(instant(now), zone), 1, zone, now, plan)
    store(today.results() | {ACTION_ITEMS: compute_action_list(now)}, as_of=now, version=version)

    last = recent_results(now).filter(name=EXPLANATIONS).first()
    earlier = unpack(last, dict[int, StoredExplanation]) if last else {}
    explanations = explain_all(explainer_for(today.snapshot, plan), bases, earlier, now)
    store({EXPLANATIONS: explanations}, as_of=now, version=version)

    StoredResult.objects.filter(as_of__lt=now - MAX_AGE).exclude(name__startswith=FINISHED).delete()
    _store_a_finished_period(plan, zone, now)


def _store_another_view(version: str, now: datetime) -> None:
    """When today's results are current: the first of the draft, tomorrow and this week that is not."""
    zone, plan, draft = Installation.load().zone, Plan.objects.current(), Plan.objects.draft()
    today = day_of(instant(now), zone)
    views = [(today + timedelta(days=1), 1, plan), (today - timedelta(days=today.weekday()), 7, plan)]
    if draft:
        views.insert(0, (today, 1, draft))
    current = prepared(StoredResult).filter(version=version, as_of__gt=now - REFRESH_INTERVAL)
    for first_day, length, shown in views:
        source = DaySource.of(first_day, length, zone, now, shown)
        if not current.filter(name=source.name_of("schedule")).exists():
            store(source.results(), as_of=now, version=version)
            return


def _store_a_finished_period(plan: Plan, zone: tzinfo, now: datetime) -> None:
    """The latest that is not stored yet, or whose runs have been corrected."""
    periods = prepared(FinishedPeriod).order_by("-ends_at", "days").values_list("first_day", "days")
    for first_day, length in periods[:FINISHED_PERIODS_CHECKED]:
        source = DaySource.of(first_day, length, zone, now, plan)
        version = source.runs_version()
        if not prepared(StoredResult).filter(name=source.name_of("schedule"), version=version).exists():
            store(source.results(), as_of=now, version=version)
            return
