"""One sync with a scheduler: its nodes, its jobs, and what was assumed but is not there. All or nothing."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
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
from fleet.models import Cluster, Node
from fleet.models.clusters import OTHER_KEY
from fleet.services.clusters import follow_nodes
from planner.clusters.job_matching import Linker, by_pool, expected_seconds
from planner.clusters.team_mapping import UNASSIGNED, follow_accounts
from planner.models import Job, LaunchRules, Run, SchedulerJob
from planner.plans.capacity_alarms import check_reservations
from planner.plans.replan_requests import request_replan
from planner.runs import unit_of_work
from planner.scheduling.observations import (
    Holding,
    call_back,
    dismiss_unseen,
    revive,
    saw_rest,
    saw_running,
    saw_stop,
)
from planner.scheduling.run_state import WorkingCopy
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
    def look() -> ClusterState:
        if is_undecryptable(cluster.token):
            raise BackendError(OTHER_KEY)
        return fetch_view(cluster.address, cluster.token, cluster.authority)

    cluster_sync(cluster, look, clock)


def cluster_sync(cluster: Cluster, look: Callable[[], ClusterState], clock: Callable[[], datetime]) -> None:
    """Raises BackendError, which also stays on the cluster. Nothing else changes then."""
    began = clock()
    try:
        view = look()
        with transaction.atomic():
            unit_of_work.lock()
            cluster.refresh_from_db()
            if not (cluster.synced_at and cluster.synced_at > began):  # A later look came first.
                _apply(cluster, view, began, clock())
    except BackendError as error:
        Cluster.objects.filter(pk=cluster.pk).update(error=str(error)[:500])
        raise


def _apply(cluster: Cluster, view: ClusterState, began: datetime, now: datetime) -> None:
    nodes, warnings = follow_nodes(cluster, view.nodes, now, view.sliced)
    since = cluster.first_synced_at or now
    if nodes:
        ours = LaunchRules.load().installation_id  # The dispatcher follows our own jobs.
        others = [job for job in view.jobs if installation_id_of(job.name) != ours]
        linker = Linker(cluster, list(by_pool(others, nodes)), nodes, now)
        has_other_accounts = linker.record_accounts()
        _follow_jobs(linker, since, now)
        if has_other_accounts or cluster.scheduler_jobs.filter(UNASSIGNED).exists():
            follow_accounts(cluster, now=now)
        if linker.unmapped:
            warnings.append(
                f"These accounts have no team, so their jobs go to {cluster.default_team}: "
                f"{listing(linker.unmapped[:20])}."
            )
    Cluster.objects.filter(pk=cluster.pk).update(
        first_synced_at=since, synced_at=began, error="", warnings=[*view.warnings, *warnings]
    )


def _follow_jobs(linker: Linker, since: datetime, now: datetime) -> None:
    cluster, pairs = linker.cluster, linker.link()
    assumed = Run.objects.filter(
        pool__cluster=cluster, trust=Trust.ASSUMED, ends_at__gt=since, job__throughput=None
    )
    job_ids = {*linker.mistaken} | {
        each.job_id for each in (*linker.gone, *(scheduler_job for scheduler_job, _ in pairs))
    }
    rerunnable = set(Job.objects.filter(rerunnable=True, closed_at=None).values_list("pk", flat=True))
    with unit_of_work.working_copy_at(
        now, also_jobs=job_ids | set(assumed.values_list("job", flat=True))
    ) as working:
        steps, jobs = len(working.steps), dict(working.jobs)
        for job_id in linker.mistaken:
            for run in working.runs_of(job_id):
                working.dismiss(run, working.before.now, "It is a job that gpuplan knew")
            working.close_job(job_id, JobState.CANCELLED, working.before.now)
        for job_id in linker.revived:
            revive(working, job_id, f"{cluster} lists it again")
        for job_id in linker.newly_known:
            call_back(working, job_id, f"It is in {cluster}")
        for scheduler_job in linker.gone:
            saw_stop(
                working,
                scheduler_job.job_id,
                JobState.COMPLETED,
                working.before.now,
                f"{cluster} no longer lists it",
            )
            scheduler_job.ended_at, scheduler_job.has_vanished = now, True
            scheduler_job.save()
        # What has ended comes first, since its job may be there again under another id.
        for scheduler_job, seen in sorted(
            pairs, key=lambda pair: (not pair[1].phase.is_over, pair[1].start or 0)
        ):
            _follow_job(working, scheduler_job, seen, linker, retry=scheduler_job.job_id in rerunnable)
        pools = {node.rack.pool_id for node in linker.nodes.values()}
        dismiss_unseen(working, pools, instant(since), f"Not in {cluster}")
        if len(working.steps) > steps or working.jobs != jobs or linker.has_news:
            request_replan(f"Jobs changed in {cluster}", by=None, now=now)
    check_reservations(working.snapshot())


def _follow_job(
    working: WorkingCopy, scheduler_job: SchedulerJob, seen: ObservedJob, linker: Linker, *, retry: bool
) -> None:
    cluster, now, job = linker.cluster, working.before.now, working.jobs[scheduler_job.job_id]
    cause, is_new = f"Seen in {cluster} as {seen.key}", scheduler_job.started_at is None
    if seen.phase == Phase.HELD and job.is_external:  # It is created anew when it is released.
        seen = replace(seen, phase=Phase.CANCELLED, start=None)
    if seen.start and seen.start != scheduler_job.their_start:
        scheduler_job.their_start = seen.start
        scheduler_job.save(update_fields=["their_start"])
    if seen.start and (is_new or (seen.phase == Phase.RUNNING and not seen.is_ending)):
        held = _holding(seen, linker.nodes, cluster, now, is_external=job.is_external)
        if is_new:
            _note_start(scheduler_job, held, working)
        saw_running(working, job.id, held, cause)
    if seen.is_resting:
        saw_rest(working, job.id, f"{cause}: between two pods")
    elif seen.phase != Phase.RUNNING:
        state = STATES.get(seen.phase, JobState.WAITING)
        saw_stop(working, job.id, state, seen.end or now, f"{cause}: {seen.phase}", retry=retry)
    if seen.phase.is_over:
        scheduler_job.ended_at = to_datetime(min(now, max(seen.end or now, seen.start or 0)))
        scheduler_job.save()


def _holding(
    seen: ObservedJob, nodes: Mapping[str, Node], cluster: Cluster, now: int, *, is_external: bool
) -> Holding:
    held, racks = {nodes[name]: gpus for name, gpus in seen.gpus_by_node.items()}, Counter[int]()
    for node, gpus in held.items():
        racks[node.rack_id] += gpus
    return Holding(
        pool_id=next(iter(held)).rack.pool_id,
        racks=tuple(sorted(racks.items())),
        nodes=tuple(sorted((node.pk, gpus) for node, gpus in held.items())),
        start=seen.start or now,
        seconds=expected_seconds(seen, cluster) if is_external else None,
        is_restart=cluster.kind == Cluster.Kind.SLURM and (seen.start or 0) <= now,
    )


def _note_start(scheduler_job: SchedulerJob, held: Holding, working: WorkingCopy) -> None:
    """The first start that the plan named counts, however often it was put off afterwards."""
    job = working.jobs[scheduler_job.job_id]
    runs = [run for run in working.runs_of(job.id) if run.trust != Trust.CONFIRMED]
    planned = runs[0] if runs else working.before.placement_of(job)
    if planned and not job.is_external and planned.pool_id in working.fleet.pools:
        scheduler_job.planned_start, scheduler_job.planned_pool_id = (
            to_datetime(planned.start),
            planned.pool_id,
        )
    scheduler_job.started_at = to_datetime(min(held.start, working.before.now))
    scheduler_job.pool_id, scheduler_job.num_gpus = held.pool_id, held.num_gpus
    scheduler_job.save()
