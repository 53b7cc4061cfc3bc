"""Turns the optimizer's placements, which are in slots, into real times, whole jobs and exact money."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from core.slots import FOREVER, HOUR
from planner.engine import SlotPlacement
from planner.scheduling import durations
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.snapshot import JobSnapshot, Placement, Segment, Snapshot, Span, holding


def to_placements(problem: PlanningProblem, slot_placements: Iterable[SlotPlacement]) -> dict[int, Placement]:
    """By job id, with every started job, and as yet without racks for the others."""
    snapshot = problem.snapshot
    placements = {
        job.id: _as_started(job, snapshot) for job in snapshot.jobs.values() if snapshot.open_runs_of(job.id)
    }
    for slot_placement in slot_placements:
        if int(slot_placement.job) not in placements:
            placements |= {
                placement.job_id: placement for placement in placements_of_one(problem, slot_placement)
            }
    return placements


def placements_of_one(problem: PlanningProblem, slot_placement: SlotPlacement) -> list[Placement]:
    """For a job that has not started, or for each job of a bundle in turn."""
    job = problem.snapshot.jobs[int(slot_placement.job)]
    return (
        list(_as_bundle(slot_placement, problem))
        if job.id in problem.bundles
        else [_as_placed(job, slot_placement, problem)]
    )


def _as_started(job: JobSnapshot, snapshot: Snapshot) -> Placement:
    runs = snapshot.open_runs_of(job.id)
    return Placement(
        job_id=job.id,
        revision=job.revision,
        pool_id=runs[0].pool_id,
        num_gpus=runs[0].num_gpus,
        prepare=runs[0].prepare,
        spans=tuple((run.start, run.end) for run in runs),
        segments=tuple(Segment(run.start, run.end, run.racks, run.placed) for run in runs),
        completes=runs[-1].completes,
        cost=durations.spent(runs),
        started=True,
        **holding(runs[0]),
    )


def _as_placed(job: JobSnapshot, slot_placement: SlotPlacement, problem: PlanningProblem) -> Placement:
    horizon = problem.horizon
    spans = [(horizon.time_of(start), horizon.time_of(end)) for start, end in slot_placement.runs]
    inside = _placement(job, slot_placement, spans, problem)
    if inside.completes or job.window or spans[-1][1] < horizon.end:
        return inside
    whole = _placement(job, slot_placement, [*spans[:-1], (spans[-1][0], FOREVER)], problem)
    whole = replace(whole, spans=tuple((segment.start, segment.end) for segment in whole.segments))
    if not job.checkpointable or problem.shares[slot_placement.pool].pool.is_own:
        return whole
    # Rent past the horizon was weighed only for a job with a deadline. The others stop at a checkpoint.
    spent = durations.spent(problem.snapshot.runs_of(job.id))
    affordable = job.cost_ceiling is None or spent + whole.cost <= job.cost_ceiling
    unbudgeted = problem.snapshot.rules.daily_rent_budget is None
    return whole if job.deadline is not None and affordable and unbudgeted else inside


def _as_bundle(slot_placement: SlotPlacement, problem: PlanningProblem) -> Iterator[Placement]:
    """They are set in motion together, so that no later plan comes between them."""
    snapshot, share, first = problem.snapshot, problem.shares[slot_placement.pool], int(slot_placement.job)
    begins, ends = map(problem.horizon.time_of, slot_placement.runs[0])
    start, seconds = begins, 0.0
    for job in (snapshot.jobs[job_id] for job_id in problem.bundles[first]):
        seconds += job.work / (job.num_gpus * share.speed) * HOUR
        segment = Segment(start, start := max(start + 1, begins + round(seconds)))
        placement = replace(
            _placement(job, slot_placement, [(begins, ends)], problem),
            segments=(segment,),
            completes=True,
            bundle=first,
        )
        yield replace(
            placement,
            cost=durations.spent(durations.runs_for(placement, job, snapshot.runs_of(job.id), snapshot)),
        )


def _placement(
    job: JobSnapshot, slot_placement: SlotPlacement, spans: list[Span], problem: PlanningProblem
) -> Placement:
    snapshot, share = problem.snapshot, problem.shares[slot_placement.pool]
    earlier, num_gpus = snapshot.runs_of(job.id), durations.gpus_on(job, share.pool)
    used, completes = spans, True
    if job.throughput is None:
        restarts = [
            durations.restart_seconds(earlier, snapshot.rules),
            *[snapshot.rules.resume_seconds] * len(spans),
        ]
        used, completes = durations.lay_out(
            spans, durations.work_left(job, earlier), num_gpus * share.speed, restarts
        )
    placement = Placement(
        job_id=job.id,
        revision=job.revision,
        pool_id=share.pool.id,
        reservation_id=share.reservation_id,
        num_gpus=num_gpus,
        prepare=spans[0][0] - durations.notice_seconds(job, earlier, share.pool, snapshot.fleet),
        spans=tuple(spans),
        segments=tuple(Segment(start, end) for start, end in used),
        completes=completes,
        shared_nodes_id=share.cut[0] if share.cut else None,
        slice=share.cut[1] if share.cut else "",
        gpu_share=share.gpu_share,
    )
    return replace(placement, cost=durations.spent(durations.runs_for(placement, job, earlier, snapshot)))
