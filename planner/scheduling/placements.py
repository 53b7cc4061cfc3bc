"""Turns the optimizer's placements, which are in slots, into real times, whole jobs and exact money."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from core.slots import FOREVER, HOUR
from fleet.tariff import Tariff
from planner.engine import SlotPlacement
from planner.scheduling import durations
from planner.scheduling.eligibility import gpus_on
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.snapshot import JobSnapshot, Placement, RunSnapshot, Segment, Snapshot, Span


def to_placements(problem: PlanningProblem, slot_placements: Iterable[SlotPlacement]) -> dict[int, Placement]:
    """By job id, with every started job, and as yet without racks for the others."""
    snapshot = problem.snapshot
    started = (job for job in snapshot.jobs.values() if snapshot.open_runs_of(job.id))
    placements = {job.id: placement_of_runs(job, snapshot.open_runs_of(job.id)) for job in started}
    for placed in slot_placements:
        if int(placed.job) not in placements:
            placements |= {each.job_id: each for each in placements_of_one(problem, placed)}
    return placements


def placements_of_one(problem: PlanningProblem, placed: SlotPlacement) -> list[Placement]:
    """For a job that has not started, or for each job of a bundle in turn."""
    job = problem.job_snapshot(placed.job)
    if job.id in problem.bundles:
        return list(_as_bundle(placed, problem))
    return [_as_placed(job.at_size(placed.gpus) if placed.gpus else job, placed, problem)]


def placement_of_runs(job: JobSnapshot, runs: Sequence[RunSnapshot]) -> Placement:
    """For a started job, from its open runs."""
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
        **runs[0].allocation(),
    )


def _as_placed(job: JobSnapshot, placed: SlotPlacement, problem: PlanningProblem) -> Placement:
    horizon = problem.horizon
    spans = [(horizon.time_of(start), horizon.time_of(end)) for start, end in placed.runs]
    inside = _placement(job, placed, spans, problem)
    if inside.completes or job.window or spans[-1][1] < horizon.end:
        return inside
    whole = _placement(job, placed, [*spans[:-1], (spans[-1][0], FOREVER)], problem)
    whole = replace(whole, spans=tuple((segment.start, segment.end) for segment in whole.segments))
    if not job.checkpointable or problem.subpools[placed.pool].pool.is_own:
        return whole
    # A limit on its rent, or a quote that ends or rises, makes it stop at a checkpoint instead.
    snapshot, offers = problem.snapshot, problem.subpools[placed.pool].pool.offers
    spent = durations.spent(snapshot.runs_of(job.id))
    affordable = job.cost_ceiling is None or spent + whole.cost <= job.cost_ceiling
    tail = Tariff.covering(offers, horizon.end - 1, end := whole.spans[-1][1])
    is_steady = (
        tail and tail.lasts_until(end) and not (tail.has_price_rise or snapshot.has_monthly_budget(job))
    )
    goes_on = affordable and snapshot.rules.daily_rent_budget is None and (job.deadline or is_steady)
    return whole if goes_on else inside


def _as_bundle(placed: SlotPlacement, problem: PlanningProblem) -> Iterator[Placement]:
    """They are committed together, so that no later plan comes between them."""
    snapshot, subpool, first = problem.snapshot, problem.subpools[placed.pool], int(placed.job)
    begins, ends = map(problem.horizon.time_of, placed.runs[0])
    start, seconds = begins, 0.0
    for job in (snapshot.jobs[job_id] for job_id in problem.bundles[first]):
        seconds += job.work / (job.num_gpus * subpool.speed) * HOUR
        segment = Segment(start, start := max(start + 1, begins + round(seconds)))
        alone = _placement(job, placed, [(begins, ends)], problem)
        yield _with_cost(replace(alone, segments=(segment,), completes=True, bundle=first), snapshot)


def _placement(
    job: JobSnapshot, placed: SlotPlacement, spans: list[Span], problem: PlanningProblem
) -> Placement:
    snapshot, subpool = problem.snapshot, problem.subpools[placed.pool]
    earlier, num_gpus = snapshot.runs_of(job.id), gpus_on(job, subpool.pool)
    used, completes = spans, True
    if job.throughput is None:
        rules, work = snapshot.rules, durations.work_left(job, earlier)
        restarts = [durations.restart_seconds(earlier, rules), *[rules.resume_seconds] * len(spans)]
        used, completes = durations.lay_out(spans, work, num_gpus * subpool.speed, restarts)
    placement = Placement(
        job_id=job.id,
        revision=job.revision,
        pool_id=subpool.pool.id,
        num_gpus=num_gpus,
        prepare=spans[0][0] - durations.notice_seconds(job, earlier, subpool.pool, snapshot.fleet),
        spans=tuple(spans),
        segments=tuple(Segment(start, end) for start, end in used),
        completes=completes,
        **subpool.allocation(),
    )
    return _with_cost(placement, snapshot)


def _with_cost(placement: Placement, snapshot: Snapshot) -> Placement:
    if snapshot.fleet.pools[placement.pool_id].is_own and not snapshot.jobs[placement.job_id].data_gb:
        return placement
    return replace(placement, cost=durations.spent(durations.future_runs(placement, snapshot)))
