"""A job whose parts were followed one by one goes on under one key, and is not counted twice."""

from collections.abc import Sequence

from core.bulk import CHUNK
from fleet.backends.cluster_state import ObservedJob
from fleet.models import Cluster
from planner.models import SchedulerJob


def adopt_former_keys(cluster: Cluster, jobs: Sequence[ObservedJob]) -> None:
    """Give each job that is not on record the record of one of its parts. The others then end as unlisted."""
    grouped = [job for job in jobs if job.former_keys]
    known = {row.key for row in _rows(cluster, [job.key for job in grouped])}
    listed = {job.key for job in jobs}
    successors = {
        key: job.key
        for job in grouped
        if job.key not in known
        for key in job.former_keys
        if key not in listed
    }
    # One that runs is best, then one that waits, then the last to have started.
    rows = sorted(
        _rows(cluster, list(successors)),
        key=lambda row: (row.ended_at is None, row.started_at is not None, row.their_start or 0),
    )
    for key, row in {successors[row.key]: row for row in rows}.items():
        row.key = key[:400]
        row.save(update_fields=["key"])


def _rows(cluster: Cluster, keys: Sequence[str]) -> list[SchedulerJob]:
    chunks = (keys[first : first + CHUNK] for first in range(0, len(keys), CHUNK))
    return [row for chunk in chunks for row in cluster.scheduler_jobs.filter(key__in=chunk)]
