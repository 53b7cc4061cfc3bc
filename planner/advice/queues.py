"""Keeps what a sync has seen of a cluster's queue, for the worker that forecasts it."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import msgspec

from core.slots import HOUR, Instant, instant
from fleet.backends.cluster_state import ObservedJob, ObservedNode, Phase
from fleet.models import Cluster, Node
from planner.models import Advice, QueueState, Run, SchedulerJob
from planner.scheduling.cluster_queue.run_time_draws import HISTORY_JOBS
from planner.scheduling.cluster_queue.state import (
    EndedJob,
    JobTraits,
    Queue,
    QueuedJob,
    QueueNode,
    RunningJob,
)
from planner.states import JobState, RunState

# The rest of a longer queue is behind all jobs that gpuplan follows.
MOST_WAITING = 5000


def record_queue(
    cluster: Cluster,
    listed: Sequence[ObservedNode],
    jobs: Sequence[ObservedJob],
    nodes: Mapping[str, Node],
    now: datetime,
    accounts: Sequence[str] = (),
) -> None:
    """`jobs` include those that gpuplan launched. The others must have been matched."""
    known = [
        QueueNode(node.name, nodes[node.name].rack.pool_id, _usable(node), node.is_tainted)
        for node in listed
        if node.name in nodes
    ]
    index_of = {node.name: index for index, node in enumerate(known)}
    ends = _expected_ends(cluster)
    running = [
        RunningJob(_traits(job), job.start or instant(now), held, ends.get(job.key) or ends.get(job.name))
        for job in jobs
        if job.phase == Phase.RUNNING
        if (
            held := tuple(
                (index_of[name], n) for name, n in job.gpus_by_node.items() if n and name in index_of
            )
        )
    ]
    pending = [job for job in jobs if job.phase == Phase.PENDING and job.gpus]
    pending += (  # the pods of a started job that have no node yet
        replace(job, gpus=sum(job.request.parts))
        for job in jobs
        if job.phase == Phase.RUNNING and job.request.parts
    )
    pending.sort(key=lambda job: (-job.request.priority, job.submitted or 0))
    followed = cluster.scheduler_jobs.filter(ended_at=None, job__state=JobState.WAITING)
    job_ids = dict(followed.values_list("key", "job")) if pending else {}
    sets: dict[frozenset[str] | None, int] = {}
    waiting = [
        QueuedJob(
            key=job.key,
            traits=_traits(job),
            submitted=job.submitted or instant(now),
            request=replace(job.request, nodes=None),
            node_set=sets.setdefault(job.request.nodes, len(sets)),
            job_id=job_ids.get(job.key),
            selector=job.selector,
        )
        for rank, job in enumerate(pending)
        if rank < MOST_WAITING or job.key in job_ids
    ]
    node_sets = (
        frozenset(index_of[name] for name in index_of if names is None or name in names) for names in sets
    )
    is_slurm = cluster.kind == Cluster.Kind.SLURM
    queue = Queue(instant(now), tuple(known), tuple(node_sets), tuple(running), tuple(waiting), is_slurm)
    state = QueueState(
        cluster=cluster,
        seen_at=now,
        accounts=list(accounts),
        packed=zlib.compress(msgspec.json.encode(queue), level=1),
    )
    QueueState.objects.bulk_create(
        [state],
        update_conflicts=True,
        unique_fields=["cluster"],
        update_fields=["seen_at", "packed", "accounts"],
    )
    still_waiting = {job.job_id for job in waiting}
    advised = Advice.objects.filter(cluster=cluster)
    if left := set(advised.values_list("job", flat=True)) - still_waiting:
        advised.filter(job__in=left).delete()


def history_of(cluster: Cluster) -> list[EndedJob]:
    """The cluster's latest outside jobs, in the order of their starts."""
    ended = SchedulerJob.objects.filter(cluster=cluster, job__is_external=True, ended_at__isnull=False)
    columns = ("job__name", "user", "account", "num_gpus", "job__hours", "started_at", "ended_at")
    latest: Any = ended.exclude(started_at=None).order_by("-ended_at").values_list(*columns)[:HISTORY_JOBS]
    return [
        EndedJob(
            JobTraits(name, user, account, gpus, hours and round(hours * HOUR)), instant(end) - instant(start)
        )
        for name, user, account, gpus, hours, start, end in sorted(latest, key=lambda row: row[-2])
    ]


def _expected_ends(cluster: Cluster) -> dict[str, Instant]:
    """Of gpuplan's own running jobs: by the scheduler's id, or for a launch by its name there."""
    runs = Run.objects.filter(pool__cluster=cluster, state=RunState.RUNNING, job__is_external=False)
    rows = runs.order_by().values_list("launch__key", "job__scheduler_jobs__key", "ends_at")
    return {launched or seen: instant(end) for launched, seen, end in rows if launched or seen}


def _usable(node: ObservedNode) -> int:
    return 0 if node.fault and not node.is_tainted else max(0, node.gpus - node.gpus_in_slices)


def _traits(job: ObservedJob) -> JobTraits:
    return JobTraits(job.name, job.user, job.owner, job.gpus, job.limit_seconds)
