"""What people and scripts report about a job. A reported fact is accepted even when it contradicts the plan.

Each function takes a timeline that has been advanced to now, and raises Conflict when the report cannot be
about this job, such as the progress of one that was cancelled.
"""

from dataclasses import replace

from core.errors import Conflict
from core.slots import DAY, FOREVER, HOUR, SLOT, Instant, round_up
from core.text import duration
from fleet.snapshot import PoolSnapshot
from fleet.tariff import Tariff
from planner.scheduling import durations
from planner.scheduling.eligibility import gpus_on
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.snapshot import JobSnapshot, Placement, RunSnapshot, Segment
from planner.states import JobState, RunState, Trust

LONGEST_RUN = 5 * 366 * DAY
# The spread of the time that is left, once the job's own pace is known.
SPREAD_OF_PACE = 0.3


def started(working: WorkingCopy, job_id: int, cause: str, at: Instant, pool_id: int | None = None) -> None:
    """Without `pool_id`, it runs where it was planned. Within a slot of its assumed start, that stands."""
    job, now = working.jobs[job_id], working.before.now
    begun = _begun_runs(working, job_id)
    run = begun[-1] if begun and begun[-1].state in (RunState.RUNNING, RunState.COMPLETED) else None
    if run is None or (run.state == RunState.COMPLETED and run.trust != Trust.ASSUMED):
        _require_open(working, job_id)
    elif pool_id in (None, run.pool_id) and (
        run.trust != Trust.ASSUMED or abs(at - run.start) < SLOT or job.throughput
    ):
        confirm(working, run, cause, with_end=False)
        return
    elif run.trust == Trust.ASSUMED:
        working.dismiss(run, now, f"{cause}: it started later or elsewhere")
        working.cancel_open_runs(job_id, now, "An earlier run started later or elsewhere")
    else:
        working.interrupt(run, max(at, run.start), f"{cause}: it has moved to another pool")
    at = max([at, *(earlier.end for earlier in _begun_runs(working, job_id))])
    ahead = working.open_runs_of(job_id)
    if not (ahead and pool_id in (None, ahead[0].pool_id)):
        working.cancel_open_runs(job_id, now, f"{cause}: it runs on another pool")
        ahead = working.queue(_unplanned_run(working, job, at, pool_id, run), at, cause)
    for each in ahead:  # Someone has started it by hand.
        working.edit_run(each, is_launched=False)
    _run_from(working, ahead[0], at, cause)


def progress(working: WorkingCopy, job_id: int, cause: str, share_done: float) -> None:
    """The work so far is this share of the whole, so the estimate of the whole changes."""
    run, now = _resumed(working, job_id, cause), working.before.now
    done = working.jobs[job_id].work - working.work_left(job_id) + replace(run, end=FOREVER).work_by(now)
    # In its first minutes a job's pace says nothing.
    if done >= run.work_per_second * 300:
        _set_work(working, run, done / share_done)
        working.edit_job(job_id, spread=min(working.jobs[job_id].spread, SPREAD_OF_PACE * (1 - share_done)))
    working.step(run, RunState.RUNNING, now, f"{cause}: {share_done:.0%} done", trust=Trust.CONFIRMED)


def estimate_changed(working: WorkingCopy, job_id: int, cause: str, work: float) -> None:
    """The started job needs that much work in all. Raises Conflict if it has done more already."""
    now, runs = working.before.now, working.open_runs_of(job_id)
    done = working.jobs[job_id].work - working.work_left(job_id) + sum(run.work_by(now) for run in runs)
    if work <= done:
        ran = duration(done / runs[0].work_per_second)
        raise Conflict(f"It has run for {ran}, so by that estimate it would be over.", code="implausible")
    _set_work(working, runs[0], work)
    working.step(runs[0], runs[0].state, now, cause)


def needs_longer(working: WorkingCopy, job_id: int, cause: str, hours: float) -> None:
    """On top of what was expected, or from now if that has passed."""
    run, now = _resumed(working, job_id, cause), working.before.now
    if run.completes:
        expected = replace(run, end=FOREVER).work_by(max(run.end, now))
        total = working.jobs[job_id].work - working.work_left(job_id) + expected
    else:
        total = working.jobs[job_id].work
    _set_work(working, run, total + hours * HOUR * run.work_per_second)
    working.step(run, RunState.RUNNING, now, f"{cause}: needs {hours:g} more hours", trust=Trust.CONFIRMED)


def finished(working: WorkingCopy, job_id: int, cause: str, at: Instant) -> None:
    job, run = working.jobs[job_id], _latest_run(working, job_id)
    if job.state == JobState.COMPLETED and run.end_confirmed:
        return
    if job.state in (JobState.CANCELLED, JobState.FAILED):
        _require_open(working, job_id)
    run, end = _confirm_end(working, run, at)
    if job.throughput is None:
        done = job.work - working.work_left(job_id) + replace(run, end=end).work_by(end)
        working.edit_job(job_id, work=min(job.work, done))
    working.complete(run, end, cause)
    working.notify(job_id, "finished")


def failed(working: WorkingCopy, job_id: int, cause: str, at: Instant, *, retry: bool) -> None:
    job, now = working.jobs[job_id], working.before.now
    run = _latest_run(working, job_id)
    if job.state != JobState.UNKNOWN and (job.state != JobState.COMPLETED or run.end_confirmed):
        _require_open(working, job_id)
    if not (run.end_confirmed or run.work_lost) or run.state == RunState.RUNNING:
        run, end = _confirm_end(working, run, at)
        loss = working.interrupt(run, end, cause, state=RunState.RETRYABLE if retry else RunState.FAILED)
    elif retry:
        return  # The same report again.
    else:
        working.cancel_open_runs(job_id, now, cause)
        loss = ""
    if not retry:
        working.close_job(job_id, JobState.FAILED, now)
    working.notify(job_id, "failed", f"{loss} It is planned again." if retry else loss)


def paused(working: WorkingCopy, job_id: int, cause: str, at: Instant) -> None:
    job, run = working.jobs[job_id], _latest_run(working, job_id)
    if job.state != JobState.COMPLETED or run.end_confirmed:
        _require_open(working, job_id)
    if not job.checkpointable:
        raise Conflict("This job has no checkpoints, so it cannot pause.", code="no_checkpoints")
    if run.is_open or not (run.end_confirmed or run.work_lost):
        run, end = _confirm_end(working, run, at)
        working.pause(run, end, cause)
        working.refit(job_id, working.before.now)


def never_started(working: WorkingCopy, job_id: int, cause: str) -> None:
    """It is about the latest run, so sending it twice never reaches an earlier one."""
    not_begun = (RunState.QUEUED, RunState.CANCELLED)
    runs = working.runs_of(job_id)
    runs = [run for run in runs if run.state not in not_begun or run.trust == Trust.DISMISSED]
    run = max(runs, key=lambda run: (run.is_open, run.prepare)) if runs else _latest_run(working, job_id)
    if run.end_confirmed and run.trust != Trust.DISMISSED:
        raise Conflict("Its last run is confirmed to have taken place.", code="confirmed")
    dismiss(working, run, cause)


def confirm(working: WorkingCopy, run: RunSnapshot, cause: str, *, with_end: bool = True) -> None:
    """The run took place as assumed, so far. Without its end, its release is still asked for."""
    ended = run.end_confirmed or (with_end and not run.is_open)
    if run.trust != Trust.DISMISSED and (run.trust, run.end_confirmed) != (Trust.CONFIRMED, ended):
        job, now = working.jobs[run.job_id], working.before.now
        working.step(run, run.state, now, f"{cause}: confirmed", trust=Trust.CONFIRMED, end_confirmed=ended)
        working.jobs[job.id] = job


def dismiss(working: WorkingCopy, run: RunSnapshot, cause: str) -> None:
    """The run never took place, so its work is planned again."""
    job, now = working.jobs[run.job_id], working.before.now
    if run.trust == Trust.DISMISSED:
        return
    working.dismiss(run, now, f"{cause}: never started")
    if any(other.state == RunState.RUNNING for other in working.open_runs_of(job.id)):
        working.refit(job.id, now)
    else:
        working.cancel_open_runs(job.id, now, "An earlier run never started")
    seen_finished = any(other.completes and other.end_confirmed for other in working.runs_of(job.id))
    if job.state in (JobState.CANCELLED, JobState.FAILED) or seen_finished:
        working.close_job(job.id, job.state, job.closed or now)
    elif job.throughput is not None and job.deadline and job.deadline <= now:
        working.close_job(job.id, JobState.MISSED, job.deadline)


def cancel(working: WorkingCopy, job_id: int, cause: str) -> None:
    now = working.before.now
    working.cancel_open_runs(job_id, now, cause)
    working.close_job(job_id, JobState.CANCELLED, now)


def keep_running(working: WorkingCopy, job_id: int, cause: str) -> None:
    """A planned pause is not taken: the run goes on until the job is done."""
    run, now = _latest_run(working, job_id), working.before.now
    _require_open(working, job_id)
    for later in working.open_runs_of(job_id):
        if later.id != run.id:
            working.cancel_unstarted(later, now, cause)
    _reopen(working, working.edit_run(run, completes=True), cause)
    working.refit(job_id, now)


def end_block(working: WorkingCopy, job_id: int, cause: str) -> None:
    """A block of inference ends with the current slot, so that another can take over."""
    now = working.before.now
    running = [run for run in working.open_runs_of(job_id) if run.state == RunState.RUNNING]
    if not running:
        cancel(working, job_id, cause)
    for run in running:
        working.edit_job(job_id, deadline=min(run.end, round_up(now + 1)))
        working.step(run, RunState.RUNNING, now, cause, end=min(run.end, round_up(now + 1)))


def _require_open(working: WorkingCopy, job_id: int) -> None:
    job = working.jobs[job_id]
    if job.state == JobState.UNKNOWN:
        raise Conflict("This job has ended. Report whether it finished or failed.", code="job_closed")
    if not job.is_open:
        raise Conflict(f"This job is {JobState(job.state).label.lower()}.", code="job_closed")


def _begun_runs(working: WorkingCopy, job_id: int) -> list[RunSnapshot]:
    not_begun = (RunState.QUEUED, RunState.PROVISIONING, RunState.CANCELLED)
    return [run for run in working.runs_of(job_id) if run.state not in not_begun]


def _confirm_end(working: WorkingCopy, run: RunSnapshot, at: Instant) -> tuple[RunSnapshot, Instant]:
    """The run, running again so that it can be ended, and its end. An assumed end gives way to the report."""
    if at < run.start:
        raise Conflict("That is before the run began. Report its real start first.", code="before_start")
    was_assumed_to_pause = not (run.is_open or run.completes)  # It may have ended before that.
    if not run.is_open and (run.end_confirmed or run.work_lost):
        at = run.end
    elif was_assumed_to_pause or working.jobs[run.job_id].throughput is not None:
        at = min(at, run.end)
    return working.edit_run(run, state=RunState.RUNNING, trust=Trust.CONFIRMED, end_confirmed=True), at


def _latest_run(working: WorkingCopy, job_id: int) -> RunSnapshot:
    """The run that is going on, or else the last that did."""
    begun = _begun_runs(working, job_id)
    if not begun:
        raise Conflict("This job has not started. Report its start first.", code="not_started")
    return begun[-1]


def _resumed(working: WorkingCopy, job_id: int, cause: str) -> RunSnapshot:
    """The running run. One that was only assumed to be complete is running after all."""
    job, run = working.jobs[job_id], _latest_run(working, job_id)
    if job.throughput is not None:
        raise Conflict("Online inference runs by the clock. Edit its profile instead.", code="runs_by_clock")
    if run.state == RunState.COMPLETED and not run.end_confirmed:
        return _reopen(working, run, cause)
    if run.state != RunState.RUNNING:
        _require_open(working, job_id)
        raise Conflict("This job is not running. Report its start first.", code="not_started")
    return run


def _reopen(working: WorkingCopy, run: RunSnapshot, cause: str) -> RunSnapshot:
    """It has kept its racks, so runs that were assumed to take them over cannot have started."""
    if run.state == RunState.RUNNING:
        return run
    now, pool = working.before.now, working.fleet.pools[run.pool_id]
    assumed = (other for other in working.running_in(run.pool_id) if other.trust == Trust.ASSUMED)
    followers = [other for other in assumed if other.start >= run.end]
    run = working.step(run, RunState.RUNNING, now, f"{cause}: still running", work_kept=0.0)
    for other in sorted(followers, key=lambda other: (-other.start, other.id)):
        if _clash(pool, run, other, working.running_in(run.pool_id)):
            dismiss(working, other, "Its racks were still in use")
            detail = "Another job overran on its racks. It is planned again."
            working.notify(other.job_id, "could not start", detail)
    return run


def _clash(pool: PoolSnapshot, one: RunSnapshot, other: RunSnapshot, running: list[RunSnapshot]) -> bool:
    """Whether two running runs cannot both be where they are thought to be."""
    if one.slice or other.slice:
        is_same_node = {place[0] for place in one.placed} & {place[0] for place in other.placed}
        is_same_slice = (one.slice_key, one.placed) == (other.slice_key, other.placed)
        return bool(is_same_node) and (is_same_slice or one.shared_nodes_id != other.shared_nodes_id)
    by_node = one.placed and other.placed and not one.nodes
    sizes = {part.id: part.num_gpus for part in (pool.nodes.values() if by_node else pool.racks)}

    def held(run: RunSnapshot) -> dict[int, int]:
        return {} if run.slice else {place[0]: place[1] for place in (run.placed if by_node else run.racks)}

    loads = list(map(held, running))
    return any(
        sum(load.get(part, 0) for load in loads) > sizes.get(part, 0)
        for part in held(one).keys() & held(other).keys()
    )


def _set_work(working: WorkingCopy, run: RunSnapshot, total: float) -> None:
    if total / run.work_per_second > LONGEST_RUN:
        raise Conflict("At that pace the job would run for over five years.", code="implausible")
    working.edit_job(run.job_id, work=total)
    working.refit(run.job_id, working.before.now)


def _unplanned_run(
    working: WorkingCopy, job: JobSnapshot, at: Instant, pool_id: int | None, assumed: RunSnapshot | None
) -> list[RunSnapshot]:
    expected = assumed or working.before.placements.get(job.id)
    pool = working.fleet.pools.get(pool_id or (expected.pool_id if expected else 0))
    if pool is None:
        message = "The plan has no place for this job, so say on which pool it runs."
        raise Conflict(message, code="pool_needed")
    if job.throughput is not None and not job.release - SLOT <= at < (job.deadline or 0):
        raise Conflict("That time is outside this block of online inference.", code="not_due")
    job = job.at_size(expected.num_gpus) if expected and expected.num_gpus in job.sizes else job
    segment = Segment(at, job.deadline or at)  # Inference ends there. The end of other work is set below.
    placement = Placement(job.id, 0, pool.id, gpus_on(job, pool), at, (), (segment,), completes=True)
    if expected and expected.pool_id == pool.id:
        segments = (replace(segment, racks=assumed.racks, placed=assumed.placed) if assumed else segment,)
        is_gone = expected.slice_key and not pool.slice_kind(*expected.slice_key)
        placement = placement if is_gone else replace(placement, segments=segments, **expected.allocation())
    earlier = working.runs_of(job.id)
    if job.throughput is None:
        begins = at + durations.restart_seconds(earlier, working.rules)
        pace = placement.num_gpus * durations.speed_on(pool, placement) / HOUR
        end = durations.finish_time(
            begins, durations.work_left(job, (run for run in earlier if not run.is_open)), pace
        )
        placement = replace(placement, segments=(replace(placement.segments[0], end=end),))
    return durations.runs_for(placement, job, earlier, working.before)


def _run_from(working: WorkingCopy, run: RunSnapshot, at: Instant, cause: str) -> None:
    now, pool = working.before.now, working.fleet.pools[run.pool_id]
    if run.state == RunState.QUEUED:
        run = working.step(run, RunState.PROVISIONING, at, cause)
    working.edit_run(run, prepare=min(run.prepare, at), start=at)
    working.refit(run.job_id, now)
    run = working.runs[run.id]
    is_as_frozen = run.tariff and run.tariff.offers[0].start <= at < run.tariff.offers[0].end
    tariff = run.tariff if is_as_frozen else pool.tariff(at, run.end) or run.tariff
    tariff = tariff or _nearest_tariff(working, run, now)
    places = working.find_places(run, run.placed, has_started=True) if pool.is_own else {}
    working.step(run, RunState.RUNNING, at, cause, trust=Trust.CONFIRMED, tariff=tariff, **places)


def _nearest_tariff(working: WorkingCopy, run: RunSnapshot, now: Instant) -> Tariff | None:
    pool = working.fleet.pools[run.pool_id]
    if pool.is_own:
        return None
    # A quote holds from the first whole slot on, so one that was just entered counts too.
    if tariff := pool.tariff(round_up(now), max(run.end, round_up(now) + 1)):
        return tariff
    message = f"There is no quote for {pool.name} now, so the run's cost is unknown. Add one."
    raise Conflict(message, code="no_quote")
