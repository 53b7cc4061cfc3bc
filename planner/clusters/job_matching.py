"""Matches a scheduler's jobs to gpuplan's, and creates an external job for each one without a match."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property

from django.db.models import F, Max, Q, QuerySet

from core.bulk import CHUNK
from core.slots import HOUR, instant, to_datetime
from fleet.backends.cluster_state import ObservedJob, Phase
from fleet.models import Cluster, Node
from fleet.models.hardware import MAX_GPUS
from planner.clusters.models import PART, part_key
from planner.clusters.people import People
from planner.clusters.team_mapping import AccountTeams
from planner.jobs.forecasts import Forecaster
from planner.jobs.models import MAX_HOURS, PLANNED
from planner.models import Job, Launch, Run, SchedulerJob
from planner.states import OPEN_JOB_STATES, OPEN_RUN_STATES, JobState, Kind, RunState

# The most external jobs that are followed while they wait. More would say little, and slow each plan.
MOST_PENDING = 2000
REVIVED_WITHIN = timedelta(days=1)
CLOCK_SKEW_SECONDS = 600


def split_by_pool(jobs: Iterable[ObservedJob], nodes: Mapping[str, Node]) -> Iterator[ObservedJob]:
    """Cuts each job down to its GPUs on observed nodes. One that spans pools becomes a job in each."""
    for job in jobs:
        parts = defaultdict[int, dict[str, int]](dict)
        for name, gpus in job.gpus_by_node.items():
            if gpus and name in nodes:
                parts[nodes[name].rack.pool_id][name] = gpus if job.slice else min(gpus, nodes[name].num_gpus)
        for index, (pool_id, held) in enumerate(sorted(parts.items())):
            unbound = sum(job.request.parts) if job.phase == Phase.RUNNING and not index else 0
            part = replace(job, gpus=sum(held.values()) + unbound, gpus_by_node=held)
            yield replace(part, key=part_key(job.key, pool_id), claim=None) if index else part
        if not parts and (job.phase.is_over or (job.gpus and job.phase != Phase.RUNNING)):
            yield replace(job, gpus_by_node={}, start=None)


class JobMatcher:
    """Matches the jobs of one sync. `gone` are the open scheduler jobs that are no longer listed."""

    def __init__(
        self,
        cluster: Cluster,
        listed: Sequence[ObservedJob],
        nodes: Mapping[str, Node],
        now: datetime,
        requeued: Iterable[ObservedJob] = (),
    ) -> None:
        self.cluster, self.nodes, self.now = cluster, nodes, now
        self.has_new_external_jobs = False
        self.forecaster = Forecaster()
        self.listed = {job.key[:400]: job for job in _beyond_inference(listed, cluster, nodes)}
        selectable = cluster.pools.exclude(selector="").exclude(gpu_type__speed=None)
        self.pools = {selector: pool for pool in selectable for selector in pool.selector.split(",")}
        self.revived = self._revive()
        self.open = {each.key: each for each in cluster.scheduler_jobs.filter(ended_at=None)}
        self.requeued = self._unrecorded([attempt for attempt in requeued if attempt.start])
        self.listed |= self._parts_left_behind() | self._parts_that_joined()
        self.people = People()
        self.newly_matched: set[int] = set()
        self.teams = AccountTeams.of(cluster)
        self.mistaken = self._mistaken_for_external()
        self.gone = [each for key, each in self.open.items() if key not in self.listed]
        owners = {job.owner for job in listed if job.gpus and job.owner}
        self.unmapped = sorted(owners - self.teams.mapped.keys())

    def match(self) -> list[tuple[SchedulerJob, ObservedJob]]:
        """Stores what is new. Returns each open scheduler job that is listed, with its listing."""
        self._follow_requests()
        fresh = self._new_listings()
        own = self._match_own_jobs(fresh) if fresh else {}
        pending = sum(key in self.open and seen.phase == Phase.PENDING for key, seen in self.listed.items())
        external = {}
        for key, seen in fresh:
            if key in own:
                continue
            pending += seen.phase == Phase.PENDING
            if seen.start or (seen.phase == Phase.PENDING and pending <= MOST_PENDING):
                external[key] = self._external_job(seen)
            elif key in self.requeued:
                external[key] = self._external_job(self.requeued[key][-1])
        Job.objects.bulk_create(external.values())
        links = [{"job_id": job.pk, "site_id": self.cluster.site_id} for job in external.values()]
        Job.sites.through.objects.bulk_create(Job.sites.through(**link) for link in links)
        Job.data_sites.through.objects.bulk_create(Job.data_sites.through(**link) for link in links)
        self.has_new_external_jobs |= bool(external)
        self.newly_matched = set(own.values())
        job_ids = own | {key: job.pk for key, job in external.items()}
        new = SchedulerJob.objects.bulk_create(self._scheduler_job(key, pk) for key, pk in job_ids.items())
        return [
            (each, self.listed[each.key]) for each in (*self.open.values(), *new) if each.key in self.listed
        ]

    def earlier_attempts(self, row: SchedulerJob) -> list[ObservedJob]:
        """Those that have ended since the last sync, after which the job was queued again."""
        return self.requeued.get(row.key, [])

    def record_accounts(self) -> bool:
        """Updates the open scheduler jobs' accounts and users. Returns whether an account has changed."""
        self._record_users()
        changed = []
        for key, row in self.open.items():
            if key in self.listed and (account := _account(self.listed[key])) not in ("", row.account):
                row.account = account
                changed.append(row)
        SchedulerJob.objects.bulk_update(changed, ["account"], batch_size=CHUNK)
        return bool(changed)

    def _follow_requests(self) -> None:
        """A waiting outside job's size, GPU type or time limit can be changed in its scheduler."""
        pending = {row.job_id: self.listed[key] for key, row in self.open.items() if key in self.listed}
        pending = {pk: seen for pk, seen in pending.items() if seen.phase == Phase.PENDING}
        waiting = _open().filter(cluster=self.cluster, started_at=None, job__is_external=True)
        stored = waiting.values_list("job", "job__gpus", "job__hours", "job__pinned_pool") if pending else ()
        for pk, *asked in stored:
            if (seen := pending.get(pk)) is None:
                continue
            pool = self.pools.get(seen.selector)
            if asked != [min(seen.gpus, MAX_GPUS), limit_hours(seen.limit_seconds), pool and pool.pk]:
                job = self._external_job(seen)
                fields = ("gpus", "hours", "pinned_pool", "gpu_type", "work", "expected_hours", "spread")
                values = {name: getattr(job, name) for name in fields}
                Job.objects.filter(pk=pk).update(**values, revision=F("revision") + 1)
                self.has_new_external_jobs = True

    def _record_users(self) -> None:
        """An older script named no user, and an array's task gets its raw id only when it starts."""
        for key, row in self.open.items():
            if (seen := self.listed.get(key)) is None:
                continue
            user, raw_id = printable(seen.user, 150) or row.user, _raw_id(seen) if seen.start else row.raw_id
            if user != row.user:
                self.people.give(row.job_id, user, printable(seen.project, 100))
            if (user, raw_id) != (row.user, row.raw_id):
                row.user, row.raw_id = user, raw_id
                row.save(update_fields=["user", "raw_id"])

    def _unrecorded(self, attempts: Sequence[ObservedJob]) -> dict[str, list[ObservedJob]]:
        """By key, the attempts that were never seen, and those that were seen to begin and not to end."""
        recorded = self._recorded_starts([attempt.key for attempt in attempts])
        running = _open().filter(cluster=self.cluster, job__state=JobState.RUNNING)
        begun = set(running.values_list("key", "their_start")) if attempts else set()
        since, by_key = instant(self.cluster.first_synced_at or self.now), defaultdict(list)
        for each in attempts:
            is_new = (each.start or 0) > recorded.get(each.key, 0) and (each.end or 0) > since
            if is_new or (each.key, each.start) in begun:
                by_key[each.key].append(each)
        return dict(by_key)

    def _recorded_starts(self, keys: Sequence[str]) -> dict[str, int]:
        starts = dict[str, int]()
        for first in range(0, len(keys), CHUNK):
            rows = self.cluster.scheduler_jobs.filter(key__in=keys[first : first + CHUNK])
            starts |= dict(rows.values_list("key").annotate(Max("their_start")))
        return starts

    def _parts_left_behind(self) -> dict[str, ObservedJob]:
        """Listings for the parts in other pools of jobs that are still listed, but not with those nodes."""
        parts = {}
        for key in {*self.open, *self.requeued} - self.listed.keys():
            if PART in key and (whole := self.listed.get(key.partition(PART)[0])):
                # It has been queued again, or has begun anew elsewhere. One that ends keeps its state.
                phase = whole.phase if whole.phase.is_over or whole.is_ending else Phase.CANCELLED
                parts[key] = replace(whole, key=key, phase=phase, gpus_by_node={}, start=None, claim=None)
        return parts

    def _parts_that_joined(self) -> dict[str, ObservedJob]:
        """A running job can get more pods. What they hold counts from now, and not from the job's start."""
        parts = {}
        for key, seen in self.listed.items():
            whole = self.open.get(key.partition(PART)[0])
            if whole and whole.key != key and seen.phase == Phase.RUNNING and seen.start == whole.their_start:
                since = self.open[key].their_start if key in self.open else instant(self.now)
                parts[key] = replace(seen, start=max(since, whole.their_start))
        return parts

    def _scheduler_job(self, key: str, job_id: int) -> SchedulerJob:
        seen = self.listed[key]
        account = _account(seen)
        return SchedulerJob(
            cluster=self.cluster,
            key=key,
            job_id=job_id,
            account=account,
            raw_id=_raw_id(seen) if seen.start else "",
            user=printable(seen.user, 150),
            team_id=self.teams.team_of(account),
            was_mapped=account in self.teams.mapped,
        )

    def _revive(self) -> list[int]:
        """Reopens the scheduler jobs that had vanished and are listed again. Returns their jobs' ids."""
        recent = self.cluster.scheduler_jobs.filter(ended_at__gt=self.now - REVIVED_WITHIN)
        vanished = recent.filter(has_vanished=True).exclude(job__in=_open().values("job"))
        vanished = vanished.exclude(their_start=0, job__is_external=False)  # Those are matched anew.
        back = {
            each.job_id: each.pk
            for each in vanished.order_by("pk")
            if each.key in self.listed and _is_same_job(each, self.listed[each.key])
        }
        SchedulerJob.objects.filter(pk__in=back.values()).update(has_vanished=False, ended_at=None)
        return list(back)

    def _mistaken_for_external(self) -> list[int]:
        """Unlinks the external jobs whose id a user has since given to their own job. Returns their ids."""
        own = Job.objects.filter(PLANNED, state__in=OPEN_JOB_STATES, is_external=False)
        keys = self._linked_by_id(own.exclude(pk__in=_open().values("job")))
        rows = self.cluster.scheduler_jobs.filter(ended_at=None, job__is_external=True, key__in=keys)
        job_ids = [self.open.pop(each.key).job_id for each in rows]
        rows.delete()
        return job_ids

    def _linked_by_id(self, jobs: QuerySet[Job]) -> dict[str, int]:
        """The ids of those jobs whose `scheduler_id` means a job of this cluster, by that job's key."""
        linked = {}
        others = Cluster.objects.filter(kind=self.cluster.kind).exclude(pk=self.cluster.pk)
        for job in jobs.exclude(scheduler_id="").order_by("pk"):
            name, _, key = job.scheduler_id.rpartition(":")
            if (seen := self.listed.get(key)) is None:
                continue
            is_named = name.casefold() == self.cluster.name.casefold()
            if is_named or (not name and (not others or self._is_here(job, seen))):
                linked[key] = job.pk
        return linked

    def _is_here(self, job: Job, seen: ObservedJob) -> bool:
        """Every cluster counts from 1, so among several an id alone says nothing."""
        sites = {site.pk for site in job.sites.all()}
        is_other_teams = self.teams.mapped.get(_account(seen), job.team_id) != job.team_id
        if is_other_teams or (sites and self.cluster.site_id not in sites):
            return False
        pool = job.pinned_pool or job.planned_pool
        if len(sites) == 1 or (pool and pool.site_id == self.cluster.site_id):
            return True
        rivals = _open().filter(key=seen.key, job__team=job.team_id).exclude(cluster=self.cluster)
        is_alike = (self.teams.mapped.get(_account(seen)), seen.gpus) == (job.team_id, job.gpus)
        return is_alike and not rivals.exists()

    def _new_listings(self) -> list[tuple[str, ObservedJob]]:
        """The listed jobs that are not on record, running ones first, unless over before the first sync."""
        fresh = [(key, job) for key, job in self.listed.items() if key not in self.open]
        over = [key for key, job in fresh if (job.phase.is_over or job.is_ending) and job.start]
        recorded_start = self._recorded_starts(over)
        since = instant(self.cluster.first_synced_at or self.now)
        new = [
            (key, job)
            for key, job in fresh
            if not (job.phase.is_over or (job.is_ending and job.start == recorded_start.get(key, 0)))
            or (job.start and job.start > recorded_start.get(key, 0) and (job.end or job.start) > since)
            or key in self.requeued
        ]
        return sorted(new, key=lambda pair: (pair[1].phase != Phase.RUNNING, pair[1].submitted or 0))

    def _match_own_jobs(self, fresh: Sequence[tuple[str, ObservedJob]]) -> dict[str, int]:
        """Job ids by key: by the id that a user gave, by comment or label, or by name, team and size."""
        staying = {key for key, job in self.listed.items() if not job.phase.is_over}
        leaving = [each.pk for key, each in self.open.items() if key not in staying]
        completing = Run.objects.filter(completes=True, end_confirmed=True)
        may_be = Q(state__in=OPEN_JOB_STATES) | Q(pk__in={job.claim for _, job in fresh if job.claim})
        candidates = (
            Job.objects.filter(PLANNED, may_be, is_external=False, throughput=None)
            .exclude(state=JobState.COMPLETED, pk__in=completing.values("job"))
            .exclude(pk__in=_open().exclude(pk__in=leaving).values("job"))
            .exclude(pk__in=Launch.objects.filter(closed_at=None).values("job"))
        )
        jobs = candidates.values_list("pk", "submitted_at", "name", "team", "gpus", named=True)
        free = {job.pk for job in jobs}
        by_id = self._linked_by_id(candidates)
        elsewhere = Run.objects.filter(state__in=OPEN_RUN_STATES).exclude(pool__cluster=self.cluster)
        busy = set(elsewhere.values_list("job", flat=True))
        alike = Counter((job.name, job.team, job.gpus) for job in jobs)
        by_name = {
            (job.name, job.team, job.gpus): (job.pk, instant(job.submitted_at))
            for job in jobs
            if alike[job.name, job.team, job.gpus] == 1 and job.pk not in busy
        }
        matched = {}
        for key, seen in fresh:
            namesake, submitted = by_name.get((seen.name, self._team(seen), seen.gpus), (None, 0))
            is_younger = (seen.submitted or submitted) >= submitted - CLOCK_SKEW_SECONDS
            job_id = by_id.get(key) or seen.claim or (namesake if is_younger else None)
            if job_id in free:
                free.remove(job_id)
                matched[key] = job_id
        return matched

    def _team(self, seen: ObservedJob) -> int:
        return self.teams.team_of(_account(seen))

    def _external_job(self, seen: ObservedJob) -> Job:
        wanted = None if seen.start else self.pools.get(seen.selector)
        allowed = sorted(self.nodes.keys() & (seen.request.nodes or ())) if seen.slice else ()
        pool = wanted or self.nodes[next(iter(seen.gpus_by_node or allowed or self.nodes))].rack.pool
        job = Job(
            name=job_name(seen),
            submitted_by_id=self.people.owner_id(printable(seen.user, 150)),
            project=printable(seen.project, 100),
            team_id=self._team(seen),
            kind=Kind.TRAINING,
            is_external=True,
            pinned_pool=wanted,
            gpus=min(seen.gpus, MAX_GPUS),
            gpu_share=seen.gpu_share if seen.slice else None,
            gpu_type=pool.gpu_type,
            hours=limit_hours(seen.limit_seconds),
            min_memory_gb=0,
            platform="any",
            submitted_at=min(self.now, to_datetime(seen.submitted)) if seen.submitted else self.now,
        )
        self.forecaster.apply(job, usual_hours=self.cluster.usual_hours)
        return job

    def expected_seconds(self, seen: ObservedJob, job_id: int) -> int:
        """An external job's run time as forecast, in proportion if its time limit has changed since."""
        limit, expected = self._forecasts.get(job_id, (None, None))
        present = limit_hours(seen.limit_seconds)
        if expected and limit and present:
            hours = expected / limit * present
        elif expected and not limit:
            hours = min(expected, present or expected)
        else:
            hours = present or self.cluster.usual_hours
        return max(60, round(hours * HOUR))

    def record_limit(self, seen: ObservedJob, job_id: int) -> None:
        """An operator can change the time limit of an outside job that runs."""
        present = limit_hours(seen.limit_seconds)
        if job_id in self._forecasts and self._forecasts[job_id][0] != present:
            expected = self.expected_seconds(seen, job_id) / HOUR
            Job.objects.filter(pk=job_id).update(hours=present, expected_hours=expected)

    @cached_property
    def _forecasts(self) -> dict[int, tuple[float | None, float | None]]:
        """It is read after `match`, which creates jobs."""
        rows = _open().filter(cluster=self.cluster, job__is_external=True)
        columns = rows.values_list("job", "job__hours", "job__expected_hours")
        return {pk: (limit, expected) for pk, limit, expected in columns}


def _open() -> QuerySet[SchedulerJob]:
    return SchedulerJob.objects.filter(ended_at=None)


def _is_same_job(row: SchedulerJob, seen: ObservedJob) -> bool:
    """An id can be used again. Of a job that vanished while it waited, only the submit time tells."""
    if row.their_start:
        return seen.start == row.their_start
    return bool(seen.submitted and row.ended_at and seen.submitted <= instant(row.ended_at))


def _account(seen: ObservedJob) -> str:
    return printable(seen.owner, 100)


def _raw_id(seen: ObservedJob) -> str:
    return "" if seen.raw_id == seen.key.partition(PART)[0] else seen.raw_id[:20]


def job_name(seen: ObservedJob) -> str:
    return printable(seen.name, 200) or seen.key[:200]


def printable(text: str, most: int) -> str:
    return (text if text.isprintable() else "".join(filter(str.isprintable, text)))[:most]


def _beyond_inference(
    listed: Sequence[ObservedJob], cluster: Cluster, nodes: Mapping[str, Node]
) -> Iterator[ObservedJob]:
    """The listed jobs, less the GPUs that an inference block already counts for those with its label."""
    blocks = Run.objects.filter(pool__cluster=cluster, state=RunState.RUNNING, job__kind=Kind.INFERENCE)
    covered = Counter[tuple[int | None, int]]()
    for profile_id, pool_id, gpus in blocks.values_list("job__group", "pool", "num_gpus"):
        covered[profile_id, pool_id] += gpus
    for job in listed:
        held = {}
        may_be_covered = job.claim and job.phase == Phase.RUNNING and not job.slice
        for name, gpus in job.gpus_by_node.items() if may_be_covered else ():
            taken = min(gpus, covered[place := (job.claim, nodes[name].rack.pool_id)])
            covered[place] -= taken
            held[name] = gpus - taken
        if not held:
            yield job
        elif any(held.values()):
            by_node = {name: gpus for name, gpus in held.items() if gpus}
            yield replace(job, gpus=sum(held.values()), gpus_by_node=by_node)


def limit_hours(seconds: int | None) -> float | None:
    return min(max(60, seconds) / HOUR, MAX_HOURS) if seconds else None
