"""Ties what a scheduler lists to gpuplan's jobs, and creates those that it does not know."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from django.db.models import Q

from core.bulk import CHUNK
from core.slots import HOUR, instant, to_datetime
from fleet.backends.cluster_state import ObservedJob, Phase
from fleet.models import Cluster, Node
from fleet.models.hardware import MAX_GPUS
from planner.clusters.team_mapping import AccountTeams
from planner.jobs.models import MAX_HOURS, PLANNED
from planner.models import Job, Launch, Run, SchedulerJob
from planner.states import OPEN_JOB_STATES, OPEN_RUN_STATES, JobState, Kind, RunState

# Of jobs that only wait there. More would say little, and slow each plan.
MOST_PENDING = 2000
REVIVED_WITHIN, CLOCK_SKEW_SECONDS = timedelta(days=1), 600


def by_pool(jobs: Sequence[ObservedJob], nodes: Mapping[str, Node]) -> Iterator[ObservedJob]:
    """With only their GPUs on observed nodes. One that spans pools is a job in each."""
    for job in jobs:
        parts = defaultdict[int, dict[str, int]](dict)
        for name, gpus in job.gpus_by_node.items():
            if gpus and name in nodes:
                parts[nodes[name].rack.pool_id][name] = min(gpus, nodes[name].num_gpus)
        for index, (pool_id, held) in enumerate(sorted(parts.items())):
            part = replace(job, gpus=sum(held.values()), gpus_by_node=held)
            yield replace(part, key=f"{job.key} (pool {pool_id})", claim=None) if index else part
        if not parts and (job.phase.is_over or (job.gpus and job.phase != Phase.RUNNING)):
            yield replace(job, gpus_by_node={}, start=None)


class Linker:
    """For one sync. `gone` are the open scheduler jobs that the scheduler no longer lists."""

    def __init__(
        self, cluster: Cluster, listed: Sequence[ObservedJob], nodes: Mapping[str, Node], now: datetime
    ) -> None:
        self.cluster, self.nodes, self.now, self.has_news = cluster, nodes, now, False
        self.listed = {job.key[:400]: job for job in _beyond_inference(listed, cluster, nodes)}
        self.pools = {
            pool.selector: pool for pool in cluster.pools.exclude(selector="").exclude(gpu_type__speed=None)
        }
        self.revived = self._revive()
        self.open = {each.key: each for each in cluster.scheduler_jobs.filter(ended_at=None)}
        self.newly_known: set[int] = set()
        self.mistaken = self._taken_for_foreign()
        self.gone = [each for key, each in self.open.items() if key not in self.listed]
        self.teams = AccountTeams.of(cluster)
        self.unmapped = sorted(
            {job.owner for job in listed if job.gpus and job.owner} - set(self.teams.mapped)
        )

    def link(self) -> list[tuple[SchedulerJob, ObservedJob]]:
        fresh = self._worth_following(
            [(key, job) for key, job in self.listed.items() if key not in self.open]
        )
        known, pending = self._known_jobs(fresh), sum(each.started_at is None for each in self.open.values())
        foreign = {}
        for key, seen in fresh:
            pending += seen.phase == Phase.PENDING and key not in known
            if key not in known and (seen.start or (seen.phase == Phase.PENDING and pending <= MOST_PENDING)):
                foreign[key] = self._foreign_job(seen)
        Job.objects.bulk_create(foreign.values())
        Job.sites.through.objects.bulk_create(
            Job.sites.through(job_id=job.pk, site_id=self.cluster.site_id) for job in foreign.values()
        )
        Job.data_sites.through.objects.bulk_create(
            Job.data_sites.through(job_id=job.pk, site_id=self.cluster.site_id) for job in foreign.values()
        )
        self.has_news, self.newly_known = bool(foreign), set(known.values())
        job_ids = known | {key: job.pk for key, job in foreign.items()}
        new = SchedulerJob.objects.bulk_create(self._scheduler_job(key, pk) for key, pk in job_ids.items())
        return [
            (each, self.listed[each.key]) for each in (*self.open.values(), *new) if each.key in self.listed
        ]

    def record_accounts(self) -> bool:
        """Of the open scheduler jobs. True if one had another, or none."""
        changed = []
        for key, scheduler_job in self.open.items():
            if key in self.listed and (account := _account(self.listed[key])) not in (
                "",
                scheduler_job.account,
            ):
                scheduler_job.account = account
                changed.append(scheduler_job)
        SchedulerJob.objects.bulk_update(changed, ["account"], batch_size=CHUNK)
        return bool(changed)

    def _scheduler_job(self, key: str, job_id: int) -> SchedulerJob:
        account = _account(self.listed[key])
        return SchedulerJob(
            cluster=self.cluster,
            key=key,
            job_id=job_id,
            account=account,
            team_id=self.teams.team_of(account),
            was_mapped=account in self.teams.mapped,
        )

    def _revive(self) -> list[int]:
        """The jobs that had vanished, and are listed again."""
        vanished = self.cluster.scheduler_jobs.filter(
            has_vanished=True, ended_at__gt=self.now - REVIVED_WITHIN
        )
        back = {
            each.job_id: each.pk
            for each in vanished.exclude(
                job__in=SchedulerJob.objects.filter(ended_at=None).values("job")
            ).order_by("pk")
            if each.key in self.listed and self.listed[each.key].start == each.their_start
        }
        SchedulerJob.objects.filter(pk__in=back.values()).update(has_vanished=False, ended_at=None)
        return list(back)

    def _taken_for_foreign(self) -> list[int]:
        """Foreign jobs whose id a user has since given to a job of theirs. They are linked afresh."""
        unlinked = Job.objects.filter(PLANNED, state__in=OPEN_JOB_STATES, is_external=False).exclude(
            pk__in=SchedulerJob.objects.filter(ended_at=None).values("job")
        )
        rows = self.cluster.scheduler_jobs.filter(
            ended_at=None, job__is_external=True, key__in=unlinked.values("scheduler_id")
        )
        job_ids = [self.open.pop(each.key).job_id for each in rows]
        rows.delete()
        return job_ids

    def _worth_following(self, fresh: list[tuple[str, ObservedJob]]) -> list[tuple[str, ObservedJob]]:
        """Running ones first. Not what is on record already, or is older than the first sync."""
        since, ended = instant(self.cluster.first_synced_at or self.now), dict[str, int]()
        over = [key for key, job in fresh if job.phase.is_over and job.start]
        for first in range(0, len(over), CHUNK):
            rows = self.cluster.scheduler_jobs.filter(key__in=over[first : first + CHUNK]).order_by("pk")
            ended |= dict(rows.values_list("key", "their_start"))
        return sorted(
            (
                (key, job)
                for key, job in fresh
                if not (
                    job.phase.is_over
                    and not (job.start and job.start > ended.get(key, 0) and (job.end or job.start) > since)
                )
            ),
            key=lambda pair: (pair[1].phase != Phase.RUNNING, pair[1].submitted or 0),
        )

    def _known_jobs(self, fresh: Sequence[tuple[str, ObservedJob]]) -> dict[str, int]:
        """By the id that a user gave, by comment or label, or else by name, team and size."""
        leaving = [
            each.pk
            for each in self.open.values()
            if each.key not in self.listed or self.listed[each.key].phase.is_over
        ]
        taken = SchedulerJob.objects.filter(ended_at=None).exclude(pk__in=leaving).values("job")
        is_done = Q(
            state=JobState.COMPLETED,
            pk__in=Run.objects.filter(completes=True, end_confirmed=True).values("job"),
        )
        may_be = Q(state__in=OPEN_JOB_STATES) | Q(pk__in={job.claim for _, job in fresh if job.claim})
        jobs = (
            Job.objects.filter(PLANNED, may_be, is_external=False, throughput=None)
            .exclude(is_done)
            .exclude(pk__in=taken)
            .exclude(pk__in=Launch.objects.filter(closed_at=None).values("job"))
        )
        rows = (
            list(jobs.values_list("pk", "scheduler_id", "submitted_at", "name", "team", "gpus"))
            if fresh
            else []
        )
        free, by_id = {row[0] for row in rows}, {row[1]: row[0] for row in rows}
        elsewhere = Run.objects.filter(state__in=OPEN_RUN_STATES).exclude(pool__cluster=self.cluster)
        names, busy = Counter(row[3:] for row in rows), set(elsewhere.values_list("job", flat=True))
        by_name = {
            row[3:]: (row[0], instant(row[2])) for row in rows if names[row[3:]] == 1 and row[0] not in busy
        }
        known = {}
        for key, seen in fresh:
            namesake, submitted = by_name.get((seen.name, self._team(seen), seen.gpus), (None, 0))
            is_younger = (seen.submitted or submitted) >= submitted - CLOCK_SKEW_SECONDS
            job_id = by_id.get(key) or seen.claim or (namesake if is_younger else None)
            if job_id in free:
                free.remove(job_id)
                known[key] = job_id
        return known

    def _team(self, seen: ObservedJob) -> int:
        return self.teams.team_of(_account(seen))

    def _foreign_job(self, seen: ObservedJob) -> Job:
        wanted = None if seen.start else self.pools.get(seen.selector)
        pool = wanted or self.nodes[next(iter(seen.gpus_by_node or self.nodes))].rack.pool
        gpu_type, hours = pool.gpu_type, expected_seconds(seen, self.cluster) / HOUR
        return Job(
            name=("".join(filter(str.isprintable, seen.name)) or seen.key)[:200],
            team_id=self._team(seen),
            kind=Kind.TRAINING,
            is_external=True,
            pinned_pool=wanted,
            gpus=min(seen.gpus, MAX_GPUS),
            gpu_type=gpu_type,
            hours=round(hours, 3),
            work=hours * min(seen.gpus, MAX_GPUS) * (gpu_type.speed or 1),
            min_memory_gb=0,
            platform="any",
            submitted_at=min(self.now, to_datetime(seen.submitted)) if seen.submitted else self.now,
        )


def _account(seen: ObservedJob) -> str:
    return "".join(filter(str.isprintable, seen.owner))[:100]


def _beyond_inference(
    listed: Sequence[ObservedJob], cluster: Cluster, nodes: Mapping[str, Node]
) -> Iterator[ObservedJob]:
    """What carries the label of an inference profile counts only as far as the profile's block does not."""
    blocks, covered = (
        Run.objects.filter(pool__cluster=cluster, state=RunState.RUNNING, job__kind=Kind.INFERENCE),
        Counter[tuple[int | None, int]](),
    )
    for profile_id, pool_id, gpus in blocks.values_list("job__group", "pool", "num_gpus"):
        covered[profile_id, pool_id] += gpus
    for job in listed:
        held = {}
        for name, gpus in job.gpus_by_node.items() if job.claim and job.phase == Phase.RUNNING else ():
            taken = min(gpus, covered[place := (job.claim, nodes[name].rack.pool_id)])
            covered[place] -= taken
            held[name] = gpus - taken
        if not held:
            yield job
        elif any(held.values()):
            yield replace(
                job, gpus=sum(held.values()), gpus_by_node={name: gpus for name, gpus in held.items() if gpus}
            )


def expected_seconds(seen: ObservedJob, cluster: Cluster) -> int:
    return int(min(max(60, seen.limit_seconds or cluster.usual_hours * HOUR), MAX_HOURS * HOUR))
