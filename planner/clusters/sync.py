"""One sync with a scheduler: its nodes, its jobs, and what was assumed but is not there. All or nothing."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime

from django.db import transaction

from core.encryption import is_undecryptable
from core.slots import instant, to_datetime
from core.text import listing
from fleet.backends.cluster_state import ClusterState, ObservedJob, Phase
from fleet.backends.errors import BackendError
from fleet.backends.interface import installation_id_of
from fleet.backends.kubernetes.client import fetch_view
from fleet.backends.slurm.reservations import occurrences
from fleet.models import Cluster, Node
from fleet.models.clusters import OTHER_KEY
from fleet.models.hardware import MAX_GPUS
from fleet.services.clusters import follow_nodes
from fleet.services.node_outages import follow_reservations
from fleet.services.recorded_types import RecordedTypes
from planner.advice.queues import record_queue
from planner.clusters.former_keys import adopt_former_keys
from planner.clusters.job_matching import JobMatcher, split_by_pool
from planner.clusters.outside_slices import SliceSizes, slices_offered, with_sized_slices
from planner.clusters.reconnecting import adopt_jobs
from planner.clusters.team_mapping import UNASSIGNED, UNMAPPED, follow_accounts
from planner.models import Job, LaunchRules, Run, SchedulerJob
from planner.plans.capacity_alarms import check_reservations
from planner.plans.replan_requests import request_replan
from planner.runs import unit_of_work
from planner.scheduling import observations
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.snapshot import JobSnapshot
from planner.states import JobState, Trust

logger = logging.getLogger(__name__)

STATES = {
    Phase.COMPLETED: JobState.COMPLETED,
    Phase.FAILED: JobState.FAILED,
    Phase.CANCELLED: JobState.CANCELLED,
}


def poll_clusters(clock: Callable[[], datetime]) -> None:
    for cluster in Cluster.objects.filter(kind=Cluster.Kind.KUBERNETES):
        try:
            cluster_poll(cluster, clock)
        except BackendError:
            continue  # It is on the cluster's page.
        except Exception:
            logger.exception("Syncing %s failed", cluster)


def cluster_poll(cluster: Cluster, clock: Callable[[], datetime]) -> None:
    def fetch() -> ClusterState:
        if is_undecryptable(cluster.token):
            raise BackendError(OTHER_KEY)
        return fetch_view(cluster.address, cluster.token, cluster.authority, RecordedTypes(cluster))

    cluster_sync(cluster, fetch, clock)


def cluster_sync(cluster: Cluster, fetch: Callable[[], ClusterState], clock: Callable[[], datetime]) -> None:
    """Fetches and applies the cluster's state. A BackendError is stored on the cluster and raised."""
    began = clock()
    try:
        view = fetch()
        with transaction.atomic():
            unit_of_work.lock()
            cluster.refresh_from_db()
            if not (cluster.synced_at and cluster.synced_at > began):  # A newer view is stored.
                _apply(cluster, view, began, clock())
    except BackendError as error:
        Cluster.objects.filter(pk=cluster.pk).update(error=str(error)[:500])
        raise


def _apply(cluster: Cluster, view: ClusterState, began: datetime, now: datetime) -> None:
    _refuse_other_cluster(cluster, view)
    if cluster.first_synced_at is None and adopt_jobs(cluster, view.jobs):
        request_replan(f"Jobs changed in {cluster}", by=None, now=now)
    nodes, warnings = follow_nodes(cluster, view.nodes, now, view.sliced)
    if view.reservations is not None:
        zone = cluster.site.zone
        times = [each for first in view.reservations for each in occurrences(first, zone, instant(now))]
        view = replace(view, reservations=times)
        follow_reservations(cluster, nodes, times, now)
    since = cluster.first_synced_at or now
    if nodes:
        ours = LaunchRules.load().installation_id  # The dispatcher follows those jobs.
        others = [job for job in view.jobs if installation_id_of(job.name) != ours]
        adopt_former_keys(cluster, others)
        earlier = [job for job in view.requeued if installation_id_of(job.name) != ours]
        sizes = SliceSizes(nodes, slices_offered(view))
        listed, requeued = (
            list(split_by_pool(with_sized_slices(jobs, sizes, cluster), nodes)) for jobs in (others, earlier)
        )
        matcher = JobMatcher(cluster, listed, nodes, now, requeued)
        has_other_accounts = matcher.record_accounts()
        _sync_jobs(matcher, since, now)
        record_queue(cluster, view, nodes, began)
        if has_other_accounts or cluster.scheduler_jobs.filter(UNASSIGNED).exists():
            follow_accounts(cluster, now=now)
        if matcher.unmapped:
            warnings.append(
                f"{UNMAPPED}, so their jobs go to {cluster.default_team}: {listing(matcher.unmapped[:20])}."
            )
    Cluster.objects.filter(pk=cluster.pk).update(
        first_synced_at=since, synced_at=began, error="", warnings=[*view.warnings, *warnings]
    )


def _refuse_other_cluster(cluster: Cluster, view: ClusterState) -> None:
    """With a token mixed up, all of its nodes would seem lost, and another cluster's would count twice."""
    listed = {node.name for node in (*view.nodes, *view.sliced)}
    real = Node.objects.filter(is_placeholder=False, rack__retired_at=None)
    known = set(real.filter(rack__pool__cluster=cluster).values_list("name", flat=True))
    if known and known.isdisjoint(listed):
        others = real.exclude(rack__pool__cluster=None).values_list("name", "rack__pool__cluster__name")
        if other := next((owner for name, owner in others if name in listed), None):
            raise BackendError(f"It lists the nodes of {other}, and none of {cluster}. Check the token.")


def _sync_jobs(matcher: JobMatcher, since: datetime, now: datetime) -> None:
    cluster = matcher.cluster
    pairs = matcher.match()
    assumed = Run.objects.filter(
        pool__cluster=cluster, trust=Trust.ASSUMED, ends_at__gt=since, job__throughput=None
    )
    job_ids = {*matcher.mistaken, *assumed.values_list("job", flat=True)}
    job_ids |= {row.job_id for row in matcher.gone} | {row.job_id for row, _ in pairs}
    rerunnable = set(Job.objects.filter(rerunnable=True, closed_at=None).values_list("pk", flat=True))
    with unit_of_work.working_copy_at(now, also_jobs=job_ids) as working:
        at = working.before.now
        steps, jobs = len(working.steps), dict(working.jobs)
        for job_id in matcher.mistaken:
            for run in working.runs_of(job_id):
                working.dismiss(run, at, "It is a job that gpuplan knew")
            working.close_job(job_id, JobState.CANCELLED, at)
        for job_id in matcher.revived:
            observations.revive(working, job_id, f"{cluster} lists it again")
        for job_id in matcher.newly_matched:
            observations.withdraw_from_other_pools(working, job_id, f"It is in {cluster}")
        _end_unlisted(working, matcher, now)
        # What has ended comes first, since its job may be there again under another id.
        for row, seen in sorted(pairs, key=lambda pair: (not pair[1].phase.is_over, pair[1].start or 0)):
            for attempt in matcher.earlier_attempts(row):
                _sync_job(working, row, attempt, matcher, retry=True)
            _sync_job(working, row, seen, matcher, retry=row.job_id in rerunnable)
        pools = {node.rack.pool_id for node in matcher.nodes.values()}
        observations.dismiss_unseen(working, pools, instant(since), f"Not in {cluster}")
        if len(working.steps) > steps or working.jobs != jobs or matcher.has_new_external_jobs:
            request_replan(f"Jobs changed in {cluster}", by=None, now=now)
    check_reservations(working.snapshot())


def _end_unlisted(working: WorkingCopy, matcher: JobMatcher, now: datetime) -> None:
    cluster = matcher.cluster
    successors = {key: job.key for job in matcher.listed.values() for key in job.former_keys}
    for row in matcher.gone:
        if successor := successors.get(row.key):
            row.ended_at = now
            cause = f"It goes on as a part of {successor}"
            observations.saw_stop(working, row.job_id, JobState.CANCELLED, instant(now), cause)
        else:
            row.ended_at = min(now, cluster.synced_at or now)
            row.has_vanished = True
            cause = f"{cluster} no longer lists it"
            observations.lost_sight(working, row.job_id, instant(row.ended_at), cause)
        row.save()


def _sync_job(
    working: WorkingCopy, row: SchedulerJob, seen: ObservedJob, matcher: JobMatcher, *, retry: bool
) -> None:
    now = working.before.now
    job = working.jobs[row.job_id]
    cause = f"Seen in {matcher.cluster} as {seen.key}"
    is_new = row.started_at is None
    if seen.phase == Phase.HELD:
        seen = replace(seen, start=None)
    if (reason := seen.request.short_reason if seen.phase == Phase.HELD else "") != row.hold_reason:
        row.hold_reason = reason
        row.save(update_fields=["hold_reason"])
    if seen.is_ending and not is_new:  # It lists only some of its nodes, and soon its outcome.
        return
    # On Kubernetes, a later start of a job that runs only means that its first pods are gone.
    may_restart = matcher.cluster.kind == Cluster.Kind.SLURM or job.state != JobState.RUNNING
    has_restarted = may_restart and (seen.start or 0) > row.their_start
    if seen.start and seen.start != row.their_start:
        row.their_start = seen.start
        row.save(update_fields=["their_start"])
    if seen.start and (is_new or has_restarted or seen.phase == Phase.RUNNING):
        held = _holding(seen, matcher, now, job)
        if is_new:
            _note_start(row, held, working)
        _follow_size(working, job, seen, matcher)
        observations.saw_running(working, job.id, held, cause)
        if job.is_external and seen.phase == Phase.RUNNING:
            matcher.record_limit(seen, job.id)
    elif seen.phase == Phase.PENDING and not (is_new or seen.start or seen.is_resting):
        _follow_size(working, job, seen, matcher)
    if seen.is_resting:
        observations.saw_pause(working, job.id, f"{cause}: between two pods")
    elif seen.phase != Phase.RUNNING:
        state = STATES.get(seen.phase, JobState.WAITING)
        observations.saw_stop(working, job.id, state, seen.end or now, f"{cause}: {seen.phase}", retry=retry)
    if seen.phase in (Phase.PENDING, Phase.HELD):
        observations.saw_queued(working, job.id, is_held=seen.phase == Phase.HELD)
    if seen.phase.is_over:
        row.ended_at = to_datetime(min(now, max(seen.end or now, seen.start or 0)))
        row.save()


def _follow_size(working: WorkingCopy, job: JobSnapshot, seen: ObservedJob, matcher: JobMatcher) -> None:
    """An outside job that has started has the GPUs that it holds in its pool, and those it still asks for."""
    if not (job.is_external and seen.gpus) or seen.slice:
        return
    gpus = min(seen.gpus, MAX_GPUS)
    pool = next((matcher.nodes[name].rack.pool for name in seen.gpus_by_node), None)
    has_moved = pool and any(run.pool_id != pool.pk for run in working.open_runs_of(job.id))
    if gpus != job.num_gpus or has_moved:
        Job.objects.filter(pk=job.id).update(gpus=gpus, **({"gpu_type": pool.gpu_type} if pool else {}))
        working.edit_job(job.id, num_gpus=gpus)
        working.void_placement(job.id)


def _holding(seen: ObservedJob, matcher: JobMatcher, now: int, job: JobSnapshot) -> observations.SeenGpus:
    held = {matcher.nodes[name]: gpus for name, gpus in seen.gpus_by_node.items()}
    racks = Counter[int]()
    for node, gpus in held.items():
        racks[node.rack_id] += gpus
    return observations.SeenGpus(
        pool_id=next(iter(held)).rack.pool_id,
        racks=tuple(sorted(racks.items())),
        nodes=tuple(sorted((node.pk, gpus) for node, gpus in held.items())),
        start=seen.start or now,
        seconds=matcher.expected_seconds(seen, job.id) if job.is_external else None,
        is_restart=matcher.cluster.kind == Cluster.Kind.SLURM and (seen.start or 0) <= now,
        slice=seen.slice,
        gpu_share=seen.gpu_share,
    )


def _note_start(row: SchedulerJob, held: observations.SeenGpus, working: WorkingCopy) -> None:
    """Records the real start beside the first planned one, however often that was put off."""
    job = working.jobs[row.job_id]
    runs = [run for run in working.runs_of(job.id) if run.trust != Trust.CONFIRMED]
    planned = runs[0] if runs else working.before.placement_of(job)
    if planned and not job.is_external and planned.pool_id in working.fleet.pools:
        row.planned_start, row.planned_pool_id = to_datetime(planned.start), planned.pool_id
    row.started_at = to_datetime(min(held.start, working.before.now))
    row.pool_id, row.num_gpus = held.pool_id, held.num_gpus
    row.save()
