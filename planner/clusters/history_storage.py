"""Stores a history's attempts as outside jobs with confirmed runs, and renews what depends on the past."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import F, Max, Model

from core.bulk import CHUNK, insert_rows
from core.models import Installation, User
from core.slots import DAY, HOUR, SLOT, Instant, day_of, instant, midnight, to_datetime
from fleet.backends.cluster_state import Phase
from fleet.backends.slurm.states import REQUEUES, phase_of
from fleet.models import Cluster, Outage, Rack
from planner.clusters.history import Attempt, Place
from planner.clusters.history_comparison import Change, Comparison
from planner.clusters.job_matching import limit_hours
from planner.clusters.models import part_key, slices_key
from planner.clusters.people import People
from planner.clusters.team_mapping import AccountTeams
from planner.dashboard.day_results import FINISHED
from planner.jobs.forecasts import Forecaster
from planner.models import FinishedPeriod, Job, Run, SchedulerJob, StoredResult
from planner.plans.replan_requests import request_replan
from planner.states import JobState, Kind, RunState, Trust

CONTINUED = (*REQUEUES, "RESIZING")
ENDINGS = {
    Phase.COMPLETED: (JobState.COMPLETED, RunState.COMPLETED),
    Phase.CANCELLED: (JobState.CANCELLED, RunState.CANCELLED),
}
# A rack whose first job came this soon after its pool's was there from the beginning.
IDLE_AT_FIRST = 7 * DAY
Values = dict[str, Any]


@dataclass(slots=True)
class PastJob:
    key: str
    runs: list[tuple[Attempt, Place]]

    @property
    def last(self) -> Attempt:
        return self.runs[-1][0]


def store(
    cluster: Cluster, found: Comparison, outages: Sequence[Outage], *, by: User | None, now: datetime
) -> None:
    """The caller holds the locks under which jobs are added."""
    writer = _Writer(cluster)
    writer.add(list(_past_jobs(found.new)))
    for change in found.changes:
        writer.complete(change)
    corrected = [
        (run.start, max(run.end, change.attempt.end))
        for change in found.changes
        for run in change.runs
        if run.has_vanished
    ]
    Outage.objects.bulk_create(outages, batch_size=CHUNK)
    down = [(instant(each.starts_at), instant(each.ends_at or now)) for each in outages]
    if spans := [
        *corrected,
        *down,
        *((each.start, each.end) for each in found.new),
        *_backdate_racks(found.new),
    ]:
        _forget_finished_periods(spans)
        _forecast_again(cluster)
        request_replan(f"The history of {cluster} was imported", by=by, now=now)


def _past_jobs(attempts: Iterable[Attempt]) -> Iterator[PastJob]:
    """The attempts of a requeued job are one job's runs. Those of an id that was used again are not."""
    latest: dict[str, PastJob] = {}
    for attempt in sorted(attempts, key=lambda each: each.start):
        for index, place in enumerate(attempt.places):
            part = slices_key(attempt.key) if place.slice else part_key(attempt.key, place.pool_id)
            key = part if index else attempt.key
            if (job := latest.get(key)) and _continues(job.last, attempt):
                job.runs.append((attempt, place))
            else:
                latest[key] = PastJob(key, [(attempt, place)])
                yield latest[key]


def _continues(before: Attempt, after: Attempt) -> bool:
    is_next = before.submitted <= after.submitted <= before.end + HOUR and before.end <= after.start
    return is_next and before.state in CONTINUED and before.user == after.user


def _ending(attempt: Attempt) -> tuple[JobState, RunState]:
    return ENDINGS.get(phase_of(attempt.state), (JobState.FAILED, RunState.FAILED))


def _work(attempt: Attempt, place: Place) -> float:
    return (attempt.end - attempt.start) / HOUR * place.gpus * place.speed


class _Writer:
    """Writes rows without making model instances, which would take minutes for a year of jobs."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.teams, self.people = cluster, AccountTeams.of(cluster), People()
        self.database = connections[DEFAULT_DB_ALIAS]

    def add(self, jobs: Sequence[PastJob]) -> None:
        before = Job.objects.aggregate(last=Max("pk"))["last"] or 0
        self._insert(Job, map(self._job, jobs))
        ids = list(Job.objects.filter(pk__gt=before).order_by("pk").values_list("pk", flat=True))
        pairs = list(zip(ids, jobs, strict=True))
        for links in (Job.sites.through, Job.data_sites.through):
            insert_rows(links, ("job_id", "site_id"), ((pk, self.cluster.site_id) for pk in ids))
        self._insert(SchedulerJob, (self._scheduler_job(*pair) for pair in pairs))
        self._insert(Run, (run for pair in pairs for run in self._runs(*pair)))

    def complete(self, change: Change) -> None:
        attempt = change.attempt
        for stored in change.runs:
            rows = self.cluster.scheduler_jobs.filter(job=stored.job_id)
            if stored.lacks_user and attempt.user:
                rows.update(user=attempt.user, raw_id=attempt.raw_id)
                self.people.give(stored.job_id, attempt.user, attempt.project)
            if stored.has_vanished:
                (state, run_state), end = _ending(attempt), to_datetime(max(attempt.end, stored.start))
                work = F("num_gpus") * F("speed") * (instant(end) - stored.start) / HOUR
                kept, lost = (0, work) if run_state == RunState.FAILED else (work, 0)
                Run.objects.filter(pk=stored.id).update(
                    state=run_state,
                    ends_at=end,
                    end_confirmed=True,
                    completes=state == JobState.COMPLETED,
                    work_kept=kept,
                    work_lost=lost,
                )
                Job.objects.filter(pk=stored.job_id).update(state=state, closed_at=end, planned_finish=end)
                rows.update(has_vanished=False, ended_at=end)

    def _insert(self, model: type[Model], rows: Iterator[Values]) -> None:
        """The rows have the same keys, and values as the database takes them. Other fields get defaults."""
        if (first := next(rows, None)) is None:
            return
        others = [
            each for each in model._meta.concrete_fields if not (each.primary_key or each.attname in first)
        ]
        defaults = tuple(each.get_db_prep_save(each.get_default(), self.database) for each in others)
        columns = {each.attname: str(each.column) for each in model._meta.concrete_fields}
        names = [*first, *(each.attname for each in others)]
        values = ((*row.values(), *defaults) for row in chain([first], rows))
        insert_rows(model, [columns[name] for name in names], values)

    def _time(self, at: Instant) -> Any:
        return self.database.ops.adapt_datetimefield_value(to_datetime(at))

    def _job(self, job: PastJob) -> Values:
        (first, _), (last, place) = job.runs[0], job.runs[-1]
        end = self._time(last.end)
        return {
            "name": last.name,
            "team_id": self.teams.team_of(last.account),
            "submitted_by_id": self.people.owner_id(last.user),
            "project": last.project,
            "kind": Kind.TRAINING.value,
            "is_external": True,
            "gpus": place.gpus,
            "gpu_share": place.gpu_share if place.slice else None,
            "gpu_type_id": place.gpu_type_id,
            "hours": limit_hours(last.limit_seconds),
            "expected_hours": (last.end - last.start) / HOUR,
            "work": _work(last, place),
            "min_memory_gb": 0,
            "platform": "any",
            "state": _ending(last)[0].value,
            "submitted_at": self._time(first.submitted),
            "closed_at": end,
            "planned_start": self._time(first.start),
            "planned_finish": end,
            "planned_pool_id": place.pool_id,
            "planned_speed": place.speed,
        }

    def _scheduler_job(self, job_id: int, job: PastJob) -> Values:
        last, place = job.runs[-1]
        return {
            "cluster_id": self.cluster.pk,
            "key": job.key,
            "raw_id": last.raw_id,
            "job_id": job_id,
            "account": last.account,
            "user": last.user,
            "team_id": self.teams.team_of(last.account),
            "was_mapped": last.account in self.teams.mapped,
            "started_at": self._time(job.runs[0][0].start),
            "pool_id": place.pool_id,
            "num_gpus": place.gpus,
            "their_start": last.start,
            "ended_at": self._time(last.end),
        }

    def _runs(self, job_id: int, job: PastJob) -> Iterator[Values]:
        for attempt, place in job.runs:
            state = _ending(attempt)[1]
            if attempt is not job.last:
                state = RunState.CHECKPOINTED if attempt.state == "RESIZING" else RunState.RETRYABLE
            is_lost = state in (RunState.RETRYABLE, RunState.FAILED)
            start, end, work = self._time(attempt.start), self._time(attempt.end), _work(attempt, place)
            yield {
                "job_id": job_id,
                "team_id": self.teams.team_of(job.last.account),
                "owner_id": self.people.owner_id(attempt.user),
                "project": attempt.project or job.last.project,  # Slurm stores a comment only at the end.
                "pool_id": place.pool_id,
                "num_gpus": place.gpus,
                "slice": place.slice,
                "gpu_share": place.gpu_share,
                "speed": place.speed,
                "racks": json.dumps(place.racks),
                "nodes": json.dumps(place.nodes),
                "state": state.value,
                "trust": Trust.CONFIRMED.value,
                "end_confirmed": True,
                "prepared_at": start,
                "starts_at": start,
                "ends_at": end,
                "planned_start": start,
                "planned_end": end,
                "resume_seconds": 0,
                "completes": state == RunState.COMPLETED,
                "work_kept": 0.0 if is_lost else work,
                "work_lost": work if is_lost else 0.0,
            }


def _backdate_racks(attempts: Sequence[Attempt]) -> list[tuple[Instant, Instant]]:
    """A rack counts from its first job's day, if gpuplan learned of it later. Returns the times gained."""
    pools: dict[int, Instant] = {}
    racks: dict[int, Instant] = {}
    for attempt in sorted(attempts, key=lambda each: each.start):
        for place in attempt.places:
            pools.setdefault(place.pool_id, attempt.start)
            for rack_id, _ in place.racks:
                racks.setdefault(rack_id, attempt.start)
    by_pool = defaultdict(list)
    for rack in Rack.objects.filter(pool__in=pools):
        by_pool[rack.pool_id].append(rack)
    zone, gained = Installation.load().zone, []
    for pool_id, alike in by_pool.items():
        oldest = min(instant(rack.added_at) for rack in alike)
        for rack in alike:
            added = instant(rack.added_at)
            first = racks.get(rack.pk, pools[pool_id] if added < oldest + SLOT else added)
            if first < min(added, pools[pool_id] + IDLE_AT_FIRST):
                first = pools[pool_id]
            if first < added:
                since = midnight(day_of(first, zone), zone)
                Rack.objects.filter(pk=rack.pk).update(added_at=to_datetime(since))
                gained.append((since, added))
    return gained


def _forget_finished_periods(spans: Iterable[tuple[Instant, Instant]]) -> None:
    """Their records lack these jobs and GPUs. The worker makes them again."""
    periods = list(FinishedPeriod.objects.values_list("pk", "starts_at", "ends_at"))
    hours = {hour for start, end in spans for hour in range(start // HOUR, (end - 1) // HOUR + 1)}
    for pk, start, end in periods:
        if not hours.isdisjoint(range(instant(start) // HOUR, instant(end) // HOUR)):
            FinishedPeriod.objects.filter(pk=pk).delete()
    StoredResult.objects.filter(name__startswith=FINISHED).delete()


def _forecast_again(cluster: Cluster) -> None:
    """The open outside jobs learn from the history at once. A running one's end follows at the next sync."""
    forecaster, open_ids = Forecaster(), cluster.scheduler_jobs.filter(ended_at=None).values("job")
    for job in Job.objects.filter(pk__in=open_ids, is_external=True, closed_at=None).select_related(
        "gpu_type"
    ):
        forecaster.apply(job, usual_hours=cluster.usual_hours)
        work = {"work": job.work, "revision": F("revision") + 1} if job.state == JobState.WAITING else {}
        Job.objects.filter(pk=job.pk).update(expected_hours=job.expected_hours, spread=job.spread, **work)
