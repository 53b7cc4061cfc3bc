"""Why each open job is rented, waits or is late: computed by the worker, and read by pages."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import msgspec
from django.db.models import Q

from core.dates import local_moment
from core.prepared import prepared
from core.slots import day_of, instant, midnight, to_datetime
from planner.advice.wording import BEING_FORECAST, forecast_in_words, hold_in_words, suggestions_of
from planner.dashboard.results import MAX_AGE, recent_results, unpack
from planner.jobs.models import PLANNED
from planner.jobs.replacements import replacements_of
from planner.models import Advice, Job, Plan, SchedulerJob
from planner.plans.snapshots import IS_OPEN, live_snapshot
from planner.scheduling.explain import Explainer, Explanation
from planner.scheduling.scenario_builder import build_problem
from planner.scheduling.snapshot import Snapshot
from planner.states import JobState

EXPLANATIONS = "explanations"
# A stored explanation is shown only while its job has the values that it had then.
BASIS = ("revision", "state", "planned_start", "planned_pool_id", "is_late")
# For each refresh. Explaining 5,000 jobs would keep the worker from its other tasks for several seconds.
RENEWAL_SECONDS = 1.5


@dataclass(frozen=True, kw_only=True)
class DatedExplanation(Explanation):
    as_of: datetime

    @property
    def may_be_helped(self) -> bool:
        return self.code in ("rented", "late", "waiting", "nowhere")


class StoredExplanation(msgspec.Struct, array_like=True):
    basis: str
    as_of: datetime
    explanation: Explanation


def explainer_for(snapshot: Snapshot, plan: Plan | None) -> Explainer:
    return Explainer(build_problem(snapshot), plan.considered if plan else frozenset())


def open_job_bases() -> dict[int, str]:
    rows = prepared(Job).filter(PLANNED, IS_OPEN).order_by().values_list("pk", *BASIS)
    return {pk: _basis(values) for pk, *values in rows}


def explain_all(
    explainer: Explainer, bases: dict[int, str], earlier: dict[int, StoredExplanation], now: datetime
) -> dict[int, StoredExplanation]:
    """`bases` must have been read before the explainer's snapshot.

    Jobs that have changed are always explained. The others are renewed while time remains, the oldest first.
    """
    jobs, zone = explainer.snapshot.jobs, explainer.snapshot.zone
    since = max(now - MAX_AGE, to_datetime(midnight(day_of(instant(now), zone), zone)))  # Texts say "today".
    entries = {
        pk: entry
        for pk, entry in earlier.items()
        if entry.basis == bases.get(pk) and entry.as_of >= since and entry.explanation.code != "pending"
    }
    oldest_first = sorted(entries, key=lambda pk: entries[pk].as_of)
    until = time.monotonic() + RENEWAL_SECONDS
    for pk in (*(bases.keys() - entries.keys()), *oldest_first):
        if pk in entries and time.monotonic() >= until:
            break
        if pk in jobs:
            entries[pk] = StoredExplanation(bases[pk], now, explainer.explain(jobs[pk], with_help=False))
    return entries


def explain_job(job: Job, now: datetime, *, with_help: bool = True) -> DatedExplanation:
    return explain_jobs([job], now, with_help=with_help)[0]


def explain_jobs(jobs: Sequence[Job], now: datetime, *, with_help: bool = False) -> list[DatedExplanation]:
    """A group is explained by the member that most needs it.

    Each suggestion is a trial plan, too slow to store for all jobs. So `with_help` computes from the facts.
    """
    neediest = _neediest_members([job for job in jobs if job.is_group and job.is_open])
    subjects = [neediest.get(job.pk, job) for job in jobs]
    single = [job for job in subjects if job.is_open and not job.is_group]
    found = _explain_queued(single, now, with_help)
    found |= _explain_held([job for job in subjects if job.state == JobState.HELD], now)
    found |= _explain_open([job for job in single if job.pk not in found], now, with_help)

    def explain(job: Job, subject: Job) -> DatedExplanation:
        if why := found.get(subject.pk):
            return why if subject is job else replace(why, text=f"{subject.name}: {why.text}")
        state = "waits for its first day" if job.is_open else f"is {job.get_state_display().lower()}"
        return DatedExplanation(job.state, f"It {state}.", as_of=now)

    return list(map(explain, jobs, subjects))


def _neediest_members(groups: list[Job]) -> dict[int, Job]:
    """By group: a waiting member before a started one, and a late one first."""
    members = Job.objects.filter(group__in=groups, closed_at=None).alias(waits=Q(state=JobState.WAITING))
    last_of_each = dict(members.order_by("waits", "is_late", "-pk").values_list("group", "pk"))
    rows = Job.objects.in_bulk(last_of_each.values())
    return {group: rows[pk] for group, pk in last_of_each.items() if pk in rows}


def _explain_queued(jobs: list[Job], now: datetime, with_help: bool) -> dict[int, DatedExplanation]:
    """The outside jobs that wait, by the forecast of their scheduler's queue."""
    waiting = [job.pk for job in jobs if job.is_external and job.state == JobState.WAITING]
    rows = Advice.objects.filter(job__in=waiting).select_related("cluster", "pool__site", "pool__gpu_type")
    found = dict.fromkeys(waiting, DatedExplanation("pending", BEING_FORECAST, as_of=now))
    for advice in rows:
        helps = suggestions_of(advice, now) if with_help else ()
        found[advice.job_id] = DatedExplanation(
            "queued", forecast_in_words(advice, now), helps, as_of=advice.as_of
        )
    for pk, replacement in replacements_of(waiting).items():
        moved = f"gpuplan's job {replacement} stands in for it. Cancel this one once that has started."
        found[pk] = replace(found[pk], text=f"{found[pk].text} {moved}", helps=())
    return found


def _explain_held(jobs: list[Job], now: datetime) -> dict[int, DatedExplanation]:
    rows = SchedulerJob.objects.filter(job__in=jobs, ended_at=None).select_related("cluster")
    return {row.job_id: DatedExplanation(JobState.HELD, hold_in_words(row), as_of=now) for row in rows}


def _explain_open(jobs: list[Job], now: datetime, with_help: bool) -> dict[int, DatedExplanation]:
    if not jobs:
        return {}
    result = recent_results(now).filter(name=EXPLANATIONS).first()
    if result and not (with_help and any(job.state == JobState.WAITING for job in jobs)):
        entries = unpack(result, dict[int, msgspec.Raw])
        return {job.pk: _from_stored(job, entries.get(job.pk), now) for job in jobs}
    plan = Plan.objects.current()
    snapshot = live_snapshot(now, plan=plan, also=Q(pk__in=[job.pk for job in jobs]))
    explainer = explainer_for(snapshot, plan)
    return {
        job.pk: _dated(explainer.explain(snapshot.jobs[job.pk], with_help=with_help), now) for job in jobs
    }


def _from_stored(job: Job, packed: msgspec.Raw | None, now: datetime) -> DatedExplanation:
    if packed is not None:
        entry = msgspec.json.decode(packed, type=StoredExplanation)
        if entry.basis == _basis(getattr(job, name) for name in BASIS):
            return _dated(entry.explanation, entry.as_of)
    return _dated(_from_own_row(job, now), now)


def _from_own_row(job: Job, now: datetime) -> Explanation:
    """What is known of a job that has changed since the worker's last refresh."""
    if job.has_started:
        code, fact = "started", f"It is {job.get_state_display().lower()}."
    elif job.planned_start and job.planned_pool:
        code = "planned" if job.planned_pool.is_own else "rented"
        fact = f"It starts {local_moment(job.planned_start, now)} on {job.planned_pool}."
    else:
        return Explanation("pending", "It is being planned. That takes a few seconds.")
    return Explanation("late" if job.is_late else code, f"{fact} Details follow in a few seconds.")


def _basis(values: Iterable[object]) -> str:
    return " ".join(map(str, values))


def _dated(explanation: Explanation, as_of: datetime) -> DatedExplanation:
    return DatedExplanation(**vars(explanation), as_of=as_of)
