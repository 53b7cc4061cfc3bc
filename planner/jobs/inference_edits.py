"""Updates an inference profile's blocks after an edit, keeping the GPUs that it has and still needs."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from django.db import transaction
from django.db.models import F, Q

from core.slots import instant, round_up, to_datetime
from planner.jobs import validation
from planner.jobs.fields import INHERITED
from planner.jobs.inference import block_of, demands_of
from planner.jobs.planned_fields import refresh_group
from planner.models import Job
from planner.runs import unit_of_work
from planner.scheduling import durations, run_events
from planner.scheduling.advance import commit
from planner.scheduling.eligibility import gpus_on, suits
from planner.scheduling.inference_blocks import Demand, Supply, divide
from planner.scheduling.node_allocations import racks_of
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.snapshot import (
    JobSnapshot,
    Placement,
    Places,
    RunSnapshot,
    Segment,
    Snapshot,
)
from planner.states import JobState

EDITED = "Its profile was edited"
BLOCK_BOUNDS = {"not_before", "deadline"}


@transaction.atomic
def renew_profile(profile: Job, *, now: datetime, keeps_planned: bool = True) -> None:
    """Rewrite its blocks. Without `keeps_planned`, only those that have started or are pinned stay."""
    renewal = _Renewal(profile, unit_of_work.advance_all(now))
    renewal.write_blocks(keeps_planned=keeps_planned)
    with unit_of_work.working_copy_at(now) as working:
        renewal.move_runs(working)
    refresh_group(profile, instant(now))


class _Renewal:
    def __init__(self, profile: Job, snapshot: Snapshot) -> None:
        self.profile, self.snapshot = profile, snapshot
        self.now = to_datetime(snapshot.now)
        self.needs = validation.snapshot_of(profile, validation.JobRelations.of(profile))
        members = (job for job in snapshot.jobs.values() if job.parent_id == profile.pk)
        self.blocks = {job.id: job for job in members if job.is_open}
        is_running = any(job.state == JobState.RUNNING for job in self.blocks.values())
        self.since = round_up(snapshot.now + is_running)  # A running block has its slot to the end.
        self.kept: dict[int, Demand] = {}
        self.successors: list[tuple[Job, RunSnapshot]] = []

    def write_blocks(self, *, keeps_planned: bool) -> None:
        over = Q(is_skipped=True) | Q(state__in=[JobState.COMPLETED, JobState.FAILED])
        ended = self.profile.members.filter(over, deadline__gt=self.now)
        skipped = ended.values_list("not_before", "deadline")
        served, rest = divide(
            demands_of(self.profile, since=self.since, now=self.now),
            self._supplies(keeps_planned=keeps_planned),
            [(instant(start), instant(end)) for start, end in skipped if start and end],
        )
        new = [block for job_id, parts in served.items() for block in self._serve(self.blocks[job_id], parts)]
        unplanned = {
            (max(job.release, self.since), job.deadline): job.id
            for job in self.blocks.values()
            if job.is_waiting and job.id not in served
        }
        for part in rest:
            if job_id := unplanned.pop((part.start, part.end), None):
                self._keep(self.blocks[job_id], part, is_placement_valid=False)
            else:
                new.append(block_of(self.profile, part, now=self.now))
        Job.objects.bulk_create(new)

    def move_runs(self, working: WorkingCopy) -> None:
        now = working.before.now
        for job_id in self.blocks.keys() - self.kept.keys():
            run_events.end_block(working, job_id, EDITED)
        for job_id, part in self.kept.items():
            for run in working.open_runs_of(job_id):
                if run.end > part.end:
                    working.step(run, run.state, now, EDITED, end=part.end)
        for block, run in self.successors:
            _hand_over(working, run, working.jobs[block.pk])

    def _supplies(self, *, keeps_planned: bool) -> Iterator[Supply]:
        for job in sorted(self.blocks.values(), key=lambda job: (job.is_waiting, job.id)):
            start, end = max(job.release, self.since), job.deadline or 0
            placement = self.snapshot.placement_of(job) if keeps_planned else None
            if throughput := self._usable_throughput(job, self._run_of(job) or placement):
                yield Supply(job.id, start, end, throughput)
            elif job.is_waiting and job.pinned_pool_id:
                yield Supply(job.id, start, end, job.throughput or 0)

    def _usable_throughput(self, job: JobSnapshot, held: RunSnapshot | Placement | None) -> float:
        """The throughput of the whole replicas that fit those GPUs, if the profile may still run there."""
        pool = self.snapshot.fleet.pools.get(held.pool_id) if held else None
        if not (held and pool) or (held.reservation_id and job.team_id != self.profile.team_id):
            return 0
        throughput = (held.num_gpus - held.num_gpus % self.profile.gpu_step) * pool.speed
        return throughput if suits(replace(self.needs, throughput=throughput), pool, self.snapshot.now) else 0

    def _serve(self, job: JobSnapshot, parts: list[Demand]) -> list[Job]:
        """Gives the block the first part if it can take it, and returns new blocks for the others."""
        overrides = {"pinned_pool_id": job.pinned_pool_id, "declined_pools": sorted(job.declined_pools)}
        new = [block_of(self.profile, part, now=self.now, **overrides) for part in parts]
        if not parts or parts[0].start != max(job.release, self.since):
            return new
        run, first = self._run_of(job), parts[0]
        held = run or self.snapshot.placement_of(job)
        pool = self.snapshot.fleet.pools.get(held.pool_id) if held else None
        gpus = pool and gpus_on(replace(self.needs, throughput=first.throughput), pool)
        is_same = bool(held and self._usable_throughput(job, held) and held.num_gpus == gpus)
        is_same &= job.team_id == self.profile.team_id
        if run and not is_same:
            self.successors.append((new[0], run))
            return new
        self._keep(job, first, is_placement_valid=is_same and first.end == job.deadline)
        return new[1:]

    def _keep(self, job: JobSnapshot, part: Demand, *, is_placement_valid: bool) -> None:
        if job.team_id != self.profile.team_id and self.snapshot.runs_of(job.id):
            # What has run stays with the team that it ran for.
            block_of(self.profile, part, now=self.now).save()
            return
        self.kept[job.id] = part
        Job.objects.filter(pk=job.id).update(
            **{name: getattr(self.profile, name) for name in set(INHERITED) - BLOCK_BOUNDS},
            name=block_of(self.profile, part, now=self.now).name if job.is_waiting else job.name,
            throughput=part.throughput,
            deadline=to_datetime(part.end),
            revision=F("revision") + int(not is_placement_valid),
        )

    def _run_of(self, job: JobSnapshot) -> RunSnapshot | None:
        return next(iter(self.snapshot.open_runs_of(job.id)), None)


def _hand_over(working: WorkingCopy, run: RunSnapshot, block: JobSnapshot) -> None:
    """Start the block where the run stops, on as many of its GPUs as it needs, without waiting for a plan."""
    pool = working.fleet.pools[run.pool_id]
    start = max(block.release, run.start)
    end = block.deadline or 0
    gpus = gpus_on(block, pool)
    places = _first_gpus(run.placed, gpus)
    placement = Placement(
        job_id=block.id,
        revision=block.revision,
        pool_id=pool.id,
        num_gpus=gpus,
        prepare=working.before.now,
        spans=((start, end),),
        segments=(Segment(start, end, racks_of(pool, places), places),),
        completes=True,
        **run.allocation(),
    )
    if start < end and (pool.is_own or durations.runs_for(placement, block, (), working.before)[0].tariff):
        commit(working, placement, working.before.now, EDITED)


def _first_gpus(places: Places, num_gpus: int) -> Places:
    taken = []
    for node_id, gpus in places:
        if num_gpus > 0:
            taken.append((node_id, min(gpus, num_gpus)))
        num_gpus -= gpus
    return tuple(taken)
