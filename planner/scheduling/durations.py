"""How work, time and money follow from a job's runs."""

import math
from collections.abc import Iterable, Sequence
from decimal import Decimal

from core.money import ZERO, total
from core.slots import FOREVER, HOUR, SLOT, Instant, round_up, slot_of, slots_for
from fleet.snapshot import Fleet, PoolSnapshot, SiteSnapshot
from planner.engine.rules import transfer_slots
from planner.scheduling.eligibility import launches
from planner.scheduling.snapshot import (
    Allocation,
    JobSnapshot,
    Placement,
    Rules,
    RunSnapshot,
    Snapshot,
    Span,
)
from planner.states import RunState, Trust

# In slots. A little more than the engine forgives, so that what fits there fits here.
ROUNDING = 2e-6


def work_left(job: JobSnapshot, runs: Iterable[RunSnapshot], at: Instant = FOREVER) -> float:
    return max(0.0, job.work - sum(run.work_by(at) for run in runs))


def spent(runs: Iterable[RunSnapshot]) -> Decimal:
    return total(run.cost for run in runs)


def restart_seconds(runs: Iterable[RunSnapshot], rules: Rules) -> int:
    """What the job's next run needs to load a checkpoint, if there is one."""
    return rules.resume_seconds if any(run.work_kept > 0 for run in runs) else 0


def data_sites(job: JobSnapshot, runs: Iterable[RunSnapshot], fleet: Fleet) -> tuple[int, ...]:
    """Where it can start without copying. A preemptible job's checkpoint is only where it last worked."""
    runs = list(runs)
    if job.preemptible and (
        worked := [run for run in runs if run.work_kept or run.state == RunState.RUNNING]
    ):
        return (fleet.pools[max(worked, key=lambda run: run.start).pool_id].site.id,)
    arrived = (run for run in runs if run.is_open or run.end > run.start or run.copied_gb >= job.data_gb)
    copies = (fleet.pools[run.pool_id].site.id for run in arrived if run.trust != Trust.DISMISSED)
    return tuple(dict.fromkeys((*job.data_sites, *copies)))


def speed_on(pool: PoolSnapshot, held: Allocation) -> float:
    kind = pool.slice_kind(held.shared_nodes_id, held.slice)
    return pool.speed / (kind.slowdown if kind else 1)


def copy_seconds(job: JobSnapshot, runs: Iterable[RunSnapshot], site: SiteSnapshot, fleet: Fleet) -> int:
    """The time to bring its data to the site, and the site's start-up time, each in whole slots."""
    if site.id in (held := data_sites(job, runs, fleet)):
        return 0
    sources = (fleet.sites[each].bandwidth_gbit for each in held)
    transfer = transfer_slots(job.data_gb, site.bandwidth_gbit, sources, SLOT / 60) if job.data_gb else 0
    return (slots_for(site.copy_minutes) + transfer) * SLOT


def notice_seconds(job: JobSnapshot, runs: Iterable[RunSnapshot], pool: PoolSnapshot, fleet: Fleet) -> int:
    """How long before its start a run is committed: copying and the pool's lead time overlap."""
    lead_minutes = 0 if job.throughput is not None and pool.is_own else pool.lead_minutes
    return max(copy_seconds(job, runs, pool.site, fleet), slots_for(lead_minutes) * SLOT)


def finish_time(start: Instant, work: float, work_per_second: float) -> Instant:
    """Rounded up, as a partly used slot still blocks the GPUs."""
    slots = math.ceil((start + work / work_per_second) / SLOT - ROUNDING)
    return min(FOREVER, max(slots, start // SLOT + 1) * SLOT)


def overrun_end(run: RunSnapshot, now: Instant) -> Instant:
    """For a run that outlasts its estimate. The longer it has run, the longer it is likely to go on."""
    since = slot_of(now) * SLOT  # So the answer is the same, whenever in the slot it is asked for.
    return round_up(since + max(SLOT, (since - run.start) // 4))


def lay_out(
    spans: Sequence[Span], work: float, gpu_speed: float, restarts: Sequence[int]
) -> tuple[list[Span], bool]:
    """The spans cut to what `work` needs, and whether they complete it.

    `gpu_speed` is GPUs × speed, and each span begins with its entry of `restarts`, in seconds.
    """
    used: list[Span] = []
    for (start, end), restart in zip(spans, restarts, strict=False):
        finish = finish_time(start + restart, work, gpu_speed / HOUR)
        if finish <= end:
            return [*used, (start, finish)], True
        used.append((start, end))
        work -= gpu_speed / HOUR * max(0, end - start - restart)
    return used, False


def runs_for(
    placement: Placement, job: JobSnapshot, earlier: Sequence[RunSnapshot], snapshot: Snapshot
) -> list[RunSnapshot]:
    """The queued runs, not yet numbered, that carry a placement out at the snapshot's prices."""
    pool = snapshot.fleet.pools[placement.pool_id]
    copies = pool.site.id not in data_sites(job, earlier, snapshot.fleet)
    copy_cost = Decimal(str(job.data_gb)) * pool.site.copy_price_per_gb if copies else ZERO
    first_restart = restart_seconds(earlier, snapshot.rules)
    return [
        RunSnapshot(
            id=0,
            job_id=job.id,
            team_id=job.team_id,
            pool_id=pool.id,
            num_gpus=placement.num_gpus,
            speed=speed_on(pool, placement),
            prepare=segment.start if index else placement.prepare,
            start=segment.start,
            end=segment.end,
            completes=placement.completes and segment is placement.segments[-1],
            resume_seconds=snapshot.rules.resume_seconds if index else first_restart,
            racks=segment.racks,
            placed=segment.placed,
            tariff=pool.tariff(segment.start, segment.end),
            copy_cost=ZERO if index else copy_cost,
            copied_gb=job.data_gb if copies and not index else 0.0,
            is_launched=launches(job, pool),
            **placement.allocation(),
        )
        for index, segment in enumerate(placement.segments)
    ]


def future_runs(placement: Placement, snapshot: Snapshot) -> list[RunSnapshot]:
    """`runs_for` a job as the snapshot has it."""
    return runs_for(placement, snapshot.jobs[placement.job_id], snapshot.runs_of(placement.job_id), snapshot)


def planned_runs(snapshot: Snapshot) -> list[RunSnapshot]:
    """What the current plan holds for the jobs that have not started."""
    placements = filter(None, map(snapshot.placement_of, snapshot.jobs.values()))
    return [run for placement in placements for run in future_runs(placement, snapshot)]
