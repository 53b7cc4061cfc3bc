"""Tells which of a history's attempts are on record already, so that each counts once."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from django.db.models import Q

from core.imports.errors import Unreadable
from core.slots import DAY, FOREVER, HOUR, SLOT, Instant, instant, to_datetime
from fleet.backends.slurm.states import phase_of
from fleet.models import Cluster
from planner.clusters.history import Attempt
from planner.clusters.models import PART
from planner.models import Run
from planner.states import OPEN_RUN_STATES, Trust


class StoredRun(NamedTuple):
    id: int
    job_id: int
    start: Instant
    end: Instant
    lacks_user: bool = False
    has_vanished: bool = False

    def covers(self, attempt: Attempt) -> bool:
        """The collector notes a requeue up to a report late, so the times need not be equal."""
        shared = min(self.end, attempt.end) - max(self.start, attempt.start)
        return self.start == attempt.start or 2 * shared > min(
            self.end - self.start, attempt.end - attempt.start
        )


class Change(NamedTuple):
    """An attempt that tells what its stored runs lack: their user, or their real end."""

    attempt: Attempt
    runs: list[StoredRun]


@dataclass
class Comparison:
    new: list[Attempt] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    known: list[Attempt] = field(default_factory=list)
    left_out: list[tuple[Attempt, str]] = field(default_factory=list)


def compare(cluster: Cluster, attempts: Collection[Attempt]) -> Comparison:
    """An id can be used again, so an attempt is known by its id and its time. Raises Unreadable."""
    found = Comparison()
    if not attempts:
        return found
    since = min(each.start for each in attempts) - DAY
    stored, own, unlinked = _stored_runs(cluster, since), _own_runs(cluster, since), _unlinked(cluster, since)
    followed = dict(cluster.scheduler_jobs.filter(ended_at=None).values_list("key", "job__submitted_at"))
    shifts = Counter[int]()
    for attempt in attempts:
        of_key = stored.get(attempt.key, [])
        if attempt.is_local_time and (shift := _shift(attempt, of_key)) is not None:
            shifts[shift] += 1
        runs = [run for run in of_key if run.covers(attempt)]
        place = attempt.places[0].pool_id, attempt.start, attempt.places[0].gpus
        if gaps := [run for run in runs if run.has_vanished or (run.lacks_user and attempt.user)]:
            found.changes.append(Change(attempt, gaps))
        elif runs or any(run.covers(attempt) for run in own.get(attempt.claim or 0, ())):
            found.known.append(attempt)
        elif unlinked[place]:
            unlinked[place] -= 1
            found.known.append(attempt)
        elif attempt.key in followed and _is_awaited(attempt, instant(followed[attempt.key])):
            found.left_out.append((attempt, "The cluster's script is about to report it."))
        else:
            found.new.append(attempt)
    if shifts and (usual := shifts.most_common(1)[0][0]):
        raise Unreadable(
            f"Its times are {abs(usual) / HOUR:g} h off those of the same jobs on record, so it is in "
            "another time zone. Set SLURM_TIME_FORMAT=%s for sacct, or give the site its time zone."
        )
    return found


def _is_awaited(attempt: Attempt, submitted: Instant) -> bool:
    """Whether it ends a job that gpuplan still takes to be waiting."""
    return phase_of(attempt.state).is_over and attempt.end >= submitted


def _shift(attempt: Attempt, runs: list[StoredRun]) -> int | None:
    """How far it is from a stored run of its length, if a time zone can explain that."""
    shifts = (attempt.start - run.start for run in runs if run.end - run.start == attempt.end - attempt.start)
    nearest = min((shift for shift in shifts if not shift % SLOT and abs(shift) < DAY), key=abs, default=None)
    # The attempts of a job that is queued again at its time limit are as long as each other.
    return nearest if not nearest or attempt.state in ("COMPLETED", "FAILED", "CANCELLED") else None


def _stored_runs(cluster: Cluster, since: Instant) -> dict[str, list[StoredRun]]:
    """By key, with those of a job's parts in other pools."""
    runs = Run.objects.filter(
        Q(ends_at__gte=to_datetime(since)) | Q(state__in=OPEN_RUN_STATES),
        job__scheduler_jobs__cluster=cluster,
        pool__site=cluster.site_id,
        trust=Trust.CONFIRMED,
    )
    seen = (f"job__scheduler_jobs__{name}" for name in ("key", "user", "has_vanished", "ended_at"))
    rows = runs.order_by().values_list(
        "pk", "job", "starts_at", "ends_at", "state", "job__is_external", *seen
    )
    by_key = defaultdict(list)
    for pk, job_id, start, end, state, is_external, key, user, has_vanished, ended_at in rows.iterator():
        span = instant(start), FOREVER if state in OPEN_RUN_STATES else instant(end)
        is_guess = is_external and has_vanished and instant(end) >= instant(ended_at)
        by_key[key.partition(PART)[0]].append(
            StoredRun(pk, job_id, *span, is_external and not user, is_guess)
        )
    return by_key


def _own_runs(cluster: Cluster, since: Instant) -> dict[int, list[StoredRun]]:
    """By job and by group, the runs of gpuplan's jobs that were submitted by hand, seen or only assumed."""
    runs = Run.objects.filter(
        pool__site=cluster.site_id, ends_at__gte=to_datetime(since), job__is_external=False
    )
    by_job = defaultdict(list)
    rows = runs.exclude(trust=Trust.DISMISSED).order_by()
    for pk, job_id, group_id, start, end in rows.values_list(
        "pk", "job", "job__group", "starts_at", "ends_at"
    ):
        for claim in filter(None, (job_id, group_id)):
            by_job[claim].append(StoredRun(pk, job_id, instant(start), instant(end)))
    return by_job


def _unlinked(cluster: Cluster, since: Instant) -> Counter[tuple[int, Instant, int]]:
    """The pools, starts and sizes of outside runs whose ids were lost when a cluster was removed."""
    runs = Run.objects.filter(
        pool__site=cluster.site_id, ends_at__gte=to_datetime(since), job__is_external=True
    )
    rows = runs.filter(job__scheduler_jobs=None).order_by().values_list("pool", "starts_at", "num_gpus")
    return Counter((pool_id, instant(start), gpus) for pool_id, start, gpus in rows)
