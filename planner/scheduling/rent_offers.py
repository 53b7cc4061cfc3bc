"""Offers to pause running jobs in place of a rent that has not begun. See docs/planning.md."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import islice

from core.errors import Conflict
from core.money import to_cents, total
from core.slots import HOUR, Instant
from planner.engine import SlotPlacement
from planner.scheduling import durations
from planner.scheduling.advance import commit, drop_runs_without_room
from planner.scheduling.dependencies import awaited
from planner.scheduling.eligibility import gpus_on, suits
from planner.scheduling.free_capacity import FreeCapacity
from planner.scheduling.placer import prefers_own_gpus
from planner.scheduling.proposals import PauseProposal
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.snapshot import JobSnapshot, Placement, Placements, RunSnapshot, Segment, Snapshot
from planner.scheduling.waiting import wait_price
from planner.states import JobState, RunState, Trust

# Work that is not urgent must save this many times the price of the waiting that it causes.
CLEAR_GAIN = 2
# Every plan looks for offers, so it tries only this many rents: those of urgent work, and then the largest.
MOST_RENTS = 30
CAUSE = "A planner paused it, to save another job's rent"


def offer_pauses(problem: PlanningProblem, placements: Placements) -> list[PauseProposal]:
    """No two offers name the same running job."""
    snapshot, pausable = problem.snapshot, defaultdict(list)
    for placed in problem.started:
        job = problem.job_snapshot(placed.job)
        if problem.subpools[placed.pool].pool.is_own and _can_pause(job, problem):
            pausable[placed.pool].append(placed)
    rents = sorted(_rents(snapshot, placements), key=_precedence) if pausable else []
    if not rents:
        return []
    capacity = FreeCapacity.after_fixed_jobs(problem.scenario, problem.slot_placements(placements.values()))
    offers = []
    for job, rent in islice(rents, MOST_RENTS):
        found = (_offer(problem, capacity, job, rent, name, running) for name, running in pausable.items())
        ranked = sorted(filter(None, found), key=lambda each: each.waiting_cost - (each.saving or 0))
        if best := next((each for each in ranked if _has_nodes(snapshot, each)), None):
            offers.append(best)
            for running in pausable.values():
                running[:] = [placed for placed in running if int(placed.job) not in best.pause]
    return offers


def take_offer(working: WorkingCopy, offer: PauseProposal) -> None:
    """Withdraw the rent, pause the jobs, and give this one their GPUs. Raises Conflict if it is too late."""
    run = _swap(working, offer)
    drop_runs_without_room(working)
    if run and not working.runs[run.id].is_open:
        raise _no_room()


def _swap(working: WorkingCopy, offer: PauseProposal) -> RunSnapshot | None:
    """Returns the job's new run. A block of inference that lies ahead gets none, and is pinned instead."""
    job, now = working.jobs[offer.job_id], working.before.now
    pool, rented = working.fleet.pools.get(offer.pool_id), working.open_runs_of(job.id)
    if not (job.is_waiting or _can_withdraw(rented, working.before)):
        raise Conflict("This job has begun, so nothing is paused.", code="stale")
    if pool is None or not suits(job, pool, now) or (job.throughput is None and job.release > now):
        raise Conflict("This proposal no longer stands.", code="stale")
    start = max(now, job.release)
    for run in rented:
        working.dismiss(run, now, "Other jobs were paused in place of this rent")
    for job_id in offer.pause:
        if any(run.pool_id == pool.id for run in working.open_runs_of(job_id)):
            working.stop_at(job_id, start, CAUSE)
            if start > now or not working.open_runs_of(job_id):  # Otherwise the dispatcher tells its team.
                headline = "will be paused" if start > now else "was paused"
                working.notify(job_id, headline, f"{CAUSE}. It goes on later.")
    if start > now:
        working.edit_job(job.id, pinned_pool_id=pool.id)
        working.void_placement(job.id)
        return None
    gpus = gpus_on(job, pool)
    segment = Segment(now, _end(job, working.runs_of(job.id), now, gpus * pool.speed, working.before))
    placement = Placement(job.id, job.revision, pool.id, gpus, now, (), (segment,), completes=True)
    (run,) = commit(working, placement, now, "It takes the GPUs of jobs that were paused for it")
    run = working.edit_run(run, **working.find_places(run))
    if sum(held for _, held in run.racks) < gpus:
        raise _no_room()
    return run


def _no_room() -> Conflict:
    return Conflict("Pausing these jobs would no longer make room, so nothing is paused.", code="stale")


def _has_nodes(snapshot: Snapshot, offer: PauseProposal) -> bool:
    """Enough GPUs may still be too scattered."""
    try:
        _swap(WorkingCopy(snapshot), offer)
    except Conflict:
        return False
    return True


def _can_pause(job: JobSnapshot, problem: PlanningProblem) -> bool:
    if not (job.state == JobState.RUNNING and job.checkpointable) or job.urgent or job.id in problem.bundles:
        return False
    return not any(run.is_stopping(problem.snapshot.now) for run in problem.snapshot.runs_of(job.id))


def _can_withdraw(runs: Sequence[RunSnapshot], snapshot: Snapshot) -> bool:
    """Whether they are rented, and nothing but the copying of data has begun."""
    return bool(runs) and all(
        run.state != RunState.RUNNING
        and run.trust == Trust.ASSUMED
        and not snapshot.fleet.pools[run.pool_id].is_own
        for run in runs
    )


def _rents(snapshot: Snapshot, placements: Placements) -> Iterator[tuple[JobSnapshot, Decimal]]:
    """The jobs that could take own GPUs instead, with what that would spare. Begun copying is paid for."""
    for job in snapshot.jobs.values():
        if job.state == JobState.PROVISIONING:
            runs = snapshot.open_runs_of(job.id)
            rent = _can_withdraw(runs, snapshot) and total(run.cost - run.copy_cost for run in runs)
        else:
            placement = placements.get(job.id) if job.is_waiting else None
            rent = (
                placement is not None
                and not snapshot.fleet.pools[placement.pool_id].is_own
                and placement.cost
            )
        is_ready = job.throughput is not None or job.release <= snapshot.now
        if rent and is_ready and not (job.window or job.pinned_start or awaited(job, snapshot.jobs)):
            yield job, Decimal(rent)


def _precedence(rented: tuple[JobSnapshot, Decimal]) -> tuple[bool, Decimal]:
    return not prefers_own_gpus(rented[0]), -rented[1]


def _end(
    job: JobSnapshot, runs: Sequence[RunSnapshot], start: Instant, gpu_speed: float, snapshot: Snapshot
) -> Instant:
    if job.throughput is not None:
        return job.deadline or start
    over = [run for run in runs if not run.is_open]
    begins = start + durations.restart_seconds(over, snapshot.rules)
    return durations.finish_time(begins, durations.work_left(job, over), gpu_speed / HOUR)


def _offer(
    problem: PlanningProblem,
    capacity: FreeCapacity,
    job: JobSnapshot,
    rent: Decimal,
    subpool_id: str,
    running: list[SlotPlacement],
) -> PauseProposal | None:
    """Pause all that can wait for the job, then let the dearest go on again while it still fits."""
    snapshot, subpool = problem.snapshot, problem.subpools[subpool_id]
    pool, start = subpool.pool, max(snapshot.now, job.release)
    if subpool.reservation or subpool.slice_key or not suits(job, pool, snapshot.now):
        return None
    if pool.site.id not in job.data_sites or (pool.lead_minutes and job.throughput is None):
        return None  # The GPUs would stand idle until it could start.
    gpus = gpus_on(job, pool)
    end = _end(job, snapshot.runs_of(job.id), start, gpus * pool.speed, snapshot)
    slots = problem.horizon.touching(start, end)
    if slots.start >= slots.stop or end > (job.deadline or end):
        return None
    free, delay = capacity.free[subpool_id], end - start + snapshot.rules.resume_seconds
    prices = {
        placed: _price_of_pause(problem.job_snapshot(placed.job), delay, snapshot) for placed in running
    }
    costs = {placed: price for placed, price in prices.items() if price}
    for placed in costs:
        capacity.take(placed, -1)
    paused = []
    for placed in sorted(costs, key=lambda each: -sum(costs[each])):
        capacity.take(placed)
        if free[slots].min() < gpus:
            capacity.take(placed, -1)
            paused.append(placed)
    fits = free[slots].min() >= gpus
    for placed in paused:
        capacity.take(placed)
    if not (fits and paused):
        return None
    restarts, waiting = (
        to_cents(Decimal(sum(part))) for part in zip(*(costs[each] for each in paused), strict=True)
    )
    saving = to_cents(rent) - restarts
    if saving <= (0 if prefers_own_gpus(job) else CLEAR_GAIN * waiting):
        return None
    return PauseProposal(job.id, pool.id, tuple(int(each.job) for each in paused), end, saving, waiting)


def _price_of_pause(job: JobSnapshot, delay: int, snapshot: Snapshot) -> tuple[float, float] | None:
    """The value of the work that its restart takes, and the price of its wait. None if it would be late."""
    run, rules = snapshot.open_runs_of(job.id)[-1], snapshot.rules
    if job.deadline and not (run.completes and run.end + delay <= job.deadline):
        return None
    return rules.resume_seconds * run.work_per_second * job.value, delay * wait_price(job, snapshot) / HOUR
