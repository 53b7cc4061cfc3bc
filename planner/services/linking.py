"""Ties what a scheduler lists to gpuplan's jobs, and creates those that it does not know."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from django.db.models import Q

from core.bulk import CHUNK
from core.models import Team
from core.slots import HOUR, instant, to_datetime
from fleet.backends.views import Phase, SeenJob
from fleet.models import Cluster, Node
from fleet.models.hardware import MAX_GPUS
from planner.models import Job, Run, Sighting
from planner.models.jobs import MAX_HOURS, PLANNED
from planner.states import OPEN_JOB_STATES, JobState, Kind, RunState

# Of jobs that only wait there. More would say little, and slow each plan.
MOST_PENDING = 2000


def by_pool(jobs: Sequence[SeenJob], nodes: Mapping[str, Node]) -> Iterator[SeenJob]:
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
    """For one sync. `gone` are the open sightings that the scheduler no longer lists."""

    def __init__(
        self, cluster: Cluster, listed: Sequence[SeenJob], nodes: Mapping[str, Node], now: datetime
    ) -> None:
        self.cluster, self.nodes, self.now, self.has_news = cluster, nodes, now, False
        self.listed = {job.key[:400]: job for job in listed}
        self.open = {each.key: each for each in cluster.sightings.filter(ended_at=None)}
        self.mistaken = self._taken_for_foreign()
        self.gone = [each for key, each in self.open.items() if key not in self.listed]
        self.teams = dict(Team.objects.values_list("slug", "pk")) | dict(
            cluster.accounts.values_list("name", "team")
        )
        self.unmapped = sorted({job.owner for job in listed if job.gpus and job.owner} - set(self.teams))

    def link(self) -> list[tuple[Sighting, SeenJob]]:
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
        self.has_news = bool(foreign)
        job_ids = known | {key: job.pk for key, job in foreign.items()}
        new = Sighting.objects.bulk_create(
            Sighting(cluster=self.cluster, key=key, job_id=pk) for key, pk in job_ids.items()
        )
        return [
            (each, self.listed[each.key]) for each in (*self.open.values(), *new) if each.key in self.listed
        ]

    def _taken_for_foreign(self) -> list[int]:
        """Foreign jobs whose id a user has since given to a job of theirs. They are linked afresh."""
        unlinked = Job.objects.filter(PLANNED, state__in=OPEN_JOB_STATES, is_foreign=False).exclude(
            pk__in=Sighting.objects.filter(ended_at=None).values("job")
        )
        rows = self.cluster.sightings.filter(
            ended_at=None, job__is_foreign=True, key__in=unlinked.values("scheduler_id")
        )
        job_ids = [self.open.pop(each.key).job_id for each in rows]
        rows.delete()
        return job_ids

    def _worth_following(self, fresh: list[tuple[str, SeenJob]]) -> list[tuple[str, SeenJob]]:
        """Running ones first. Not what is on record, is older than the first sync, or is inference."""
        since, ended = instant(self.cluster.first_synced_at or self.now), dict[str, int]()
        over = [key for key, job in fresh if job.phase.is_over and job.start]
        for first in range(0, len(over), CHUNK):
            rows = self.cluster.sightings.filter(key__in=over[first : first + CHUNK]).order_by("pk")
            ended |= {key: instant(at) for key, at in rows.values_list("key", "ended_at") if at}
        blocks = Run.objects.filter(
            pool__cluster=self.cluster, state=RunState.RUNNING, job__kind=Kind.INFERENCE
        )
        served = set(blocks.values_list("job__group", flat=True))
        return sorted(
            (
                (key, job)
                for key, job in fresh
                if job.claim not in served
                and not (
                    job.phase.is_over
                    and not (job.start and job.start > ended.get(key, 0) and (job.end or job.start) > since)
                )
            ),
            key=lambda pair: (pair[1].phase != Phase.RUNNING, pair[1].submitted or 0),
        )

    def _known_jobs(self, fresh: Sequence[tuple[str, SeenJob]]) -> dict[str, int]:
        """By the id that a user gave, by comment or label, or else by name, team and size."""
        leaving = [
            each.pk
            for each in self.open.values()
            if each.key not in self.listed or self.listed[each.key].phase.is_over
        ]
        taken = Sighting.objects.filter(ended_at=None).exclude(pk__in=leaving).values("job")
        is_done = Q(
            state=JobState.COMPLETED,
            pk__in=Run.objects.filter(completes=True, end_confirmed=True).values("job"),
        )
        may_be = Q(state__in=OPEN_JOB_STATES) | Q(pk__in={job.claim for _, job in fresh if job.claim})
        jobs = (
            Job.objects.filter(PLANNED, may_be, is_foreign=False, throughput=None)
            .exclude(is_done)
            .exclude(pk__in=taken)
        )
        rows = list(jobs.values_list("pk", "scheduler_id", "name", "team", "gpus")) if fresh else []
        free, by_id = {row[0] for row in rows}, {row[1]: row[0] for row in rows}
        names = Counter(row[2:] for row in rows)
        by_name, known = {row[2:]: row[0] for row in rows if names[row[2:]] == 1}, {}
        for key, seen in fresh:
            job_id = by_id.get(key) or seen.claim or by_name.get((seen.name, self._team(seen), seen.gpus))
            if job_id in free:
                free.remove(job_id)
                known[key] = job_id
        return known

    def _team(self, seen: SeenJob) -> int:
        return self.teams.get(seen.owner, self.cluster.default_team_id)

    def _foreign_job(self, seen: SeenJob) -> Job:
        node = self.nodes[next(iter(seen.gpus_by_node or self.nodes))]
        gpu_type, hours = node.rack.pool.gpu_type, expected_seconds(seen, self.cluster) / HOUR
        return Job(
            name=("".join(filter(str.isprintable, seen.name)) or seen.key)[:200],
            team_id=self._team(seen),
            kind=Kind.TRAINING,
            is_foreign=True,
            gpus=min(seen.gpus, MAX_GPUS),
            gpu_type=gpu_type,
            hours=round(hours, 3),
            work=hours * min(seen.gpus, MAX_GPUS) * (gpu_type.speed or 1),
            min_memory_gb=0,
            platform="any",
            submitted_at=min(self.now, to_datetime(seen.submitted)) if seen.submitted else self.now,
        )


def expected_seconds(seen: SeenJob, cluster: Cluster) -> int:
    return int(min(max(60, seen.limit_seconds or cluster.usual_hours * HOUR), MAX_HOURS * HOUR))
