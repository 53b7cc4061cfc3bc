"""Keeps what a sync has seen of a cluster's queue, for the worker that forecasts it."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

import msgspec

from core.slots import HOUR, Instant, instant
from fleet.backends.cluster_state import (
    LONGEST_BACKFILL_WINDOW,
    Cap,
    ClusterState,
    ObservedJob,
    ObservedNode,
    ObservedReservation,
    Phase,
)
from fleet.models import Cluster, Node
from planner.clusters.outside_slices import slices_offered
from planner.models import Advice, QueueState, Run, SchedulerJob
from planner.scheduling.cluster_queue.run_time_draws import HISTORY_JOBS
from planner.scheduling.cluster_queue.state import (
    AdvanceReservation,
    EndedJob,
    Held,
    JobTraits,
    Queue,
    QueuedJob,
    QueueNode,
    RunningJob,
)
from planner.states import JobState, RunState

# The rest of a longer queue is behind all jobs that gpuplan follows.
MOST_WAITING = 5000


def record_queue(cluster: Cluster, view: ClusterState, nodes: Mapping[str, Node], now: datetime) -> None:
    """The view's jobs include those that gpuplan launched. The others must have been matched."""
    known, jobs = _Nodes(view, nodes), view.jobs
    ends = _expected_ends(cluster)
    running = [
        RunningJob(_traits(job), job.start or instant(now), held, ends.get(job.key) or ends.get(job.name))
        for job in jobs
        if job.phase == Phase.RUNNING and (held := known.held_by(job))
    ]
    pending = [
        replace(job, gpus=job.request.slices[1]) if job.request.slices else job
        for job in jobs
        if _takes_its_turn(job) and (job.gpus or job.request.slices)
    ]
    pending += (  # the pods of a started job that have no node yet
        replace(job, gpus=sum(job.request.parts))
        for job in jobs
        if job.phase == Phase.RUNNING and job.request.parts
    )
    pending.sort(key=lambda job: (-job.request.priority, job.submitted or 0))
    followed = cluster.scheduler_jobs.filter(ended_at=None, job__state=JobState.WAITING)
    job_ids = dict(followed.values_list("key", "job")) if pending else {}
    sets: dict[tuple[frozenset[str] | None, str | None], int] = {}
    waiting = [
        QueuedJob(
            key=job.key,
            traits=_traits(job),
            submitted=job.submitted or instant(now),
            request=replace(job.request, nodes=None),
            node_set=sets.setdefault((job.request.nodes, _profile(job.request.slices)), len(sets)),
            job_id=job_ids.get(job.key),
            selector=job.selector,
        )
        for rank, job in enumerate(pending)
        if rank < MOST_WAITING or job.key in job_ids
    ]
    queue = Queue(
        now=instant(now),
        nodes=tuple(known.all),
        node_sets=tuple(known.among(*each) for each in sets),
        running=tuple(running),
        waiting=tuple(waiting),
        reserves_nodes=cluster.kind == Cluster.Kind.SLURM,
        reservations=tuple(filter(None, map(known.reserved, view.reservations or ()))),
        backfill_window=view.backfill_window or LONGEST_BACKFILL_WINDOW,
    )
    state = QueueState(
        cluster=cluster,
        seen_at=now,
        accounts=list(view.accounts),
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


class _Nodes:
    """A queue's nodes: each observed node's whole GPUs, and each kind of its slices."""

    def __init__(self, view: ClusterState, nodes: Mapping[str, Node]) -> None:
        self.all = [
            QueueNode(
                node.name, nodes[node.name].rack.pool_id, _usable(node, _whole(node)), node.is_restricted
            )
            for node in view.nodes
            if node.name in nodes
        ]
        listed = {node.name: node for node in (*view.sliced, *view.nodes) if node.name in nodes}
        self.sizes = {node.name: node.gpus for node in view.nodes}
        for (name, profile), offered in slices_offered(view).items():
            if node := listed.get(name):
                place = name, nodes[name].rack.pool_id
                self.all.append(
                    QueueNode(*place, _usable(node, offered), node.is_restricted, (profile, offered))
                )
        self.by_name = defaultdict[str, dict[str | None, int]](dict)
        for index, each in enumerate(self.all):
            self.by_name[each.name][_profile(each.slices)] = index

    def among(self, names: frozenset[str] | None, profile: str | None) -> frozenset[int]:
        allowed = (kinds for name, kinds in self.by_name.items() if names is None or name in names)
        return frozenset(kinds[profile] for kinds in allowed if profile in kinds)

    def held_by(self, job: ObservedJob) -> Held:
        held = Counter[int]()
        for name, gpus in job.gpus_by_node.items():
            if kinds := self.by_name.get(name):
                # On a node without whole GPUs, one of gpuplan's jobs has slices.
                held[kinds.get(None, min(kinds.values()))] += gpus
                if None in kinds and "" in kinds and self.sizes[name]:  # A whole GPU takes its shards along.
                    held[kinds[""]] += gpus * self.all[kinds[""]].gpus // self.sizes[name]
        for name, slices in job.slices.items():
            kinds = self.by_name.get(name, {})
            held.update({kinds[profile]: number for profile, number in slices.items() if profile in kinds})
        return tuple((+held).items())

    def reserved(self, each: ObservedReservation) -> AdvanceReservation | None:
        held = tuple(
            (index, gpus or self.all[index].gpus)
            for name, gpus in each.gpus.items()
            for profile, index in self.by_name.get(name, {}).items()
            if gpus is None or profile is None
        )
        return AdvanceReservation(each.name, each.start, each.end, held, each.is_floating) if held else None


def _profile(slices: tuple[str, int] | None) -> str | None:
    return slices[0] if slices else None


def _whole(node: ObservedNode) -> int:
    return max(0, node.gpus - node.gpus_in_slices)


def _usable(node: ObservedNode, offered: int) -> int:
    return 0 if node.fault and not node.is_restricted else offered


def _takes_its_turn(job: ObservedJob) -> bool:
    """A throttled array's tasks are no demand, but they will get the GPUs that its other tasks leave."""
    return job.phase == Phase.PENDING or (job.phase == Phase.HELD and job.request.capped_by == Cap.ARRAY)


def _traits(job: ObservedJob) -> JobTraits:
    task = re.fullmatch(r"(\d+)_\d+", job.key)
    return JobTraits(job.name, job.user, job.owner, job.gpus, job.limit_seconds, task[1] if task else "")
