"""What a scheduler shows about a job, applied to a timeline. Showing the same twice changes nothing."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from core.slots import FOREVER, HOUR, Instant, round_up
from planner.scheduling import durations, run_events
from planner.scheduling.horizon import Horizon
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.scenario_pools import gpus_usable
from planner.scheduling.snapshot import JobSnapshot, RackShares, RunSnapshot
from planner.states import JobState, RunState, Trust

# A planned start that the scheduler has not shown after this long did not take place.
GRACE_SECONDS = 600


@dataclass(frozen=True)
class SeenGpus:
    """The GPUs that a job has. `seconds` is the estimate, for a job that has none of its own."""

    pool_id: int
    racks: RackShares
    nodes: RackShares
    start: Instant
    seconds: int | None
    is_restart: bool  # A later start means that it began anew. Otherwise only its pods were replaced.
    slice: str = ""  # It holds slices as an outside job, and each is that share of a GPU.
    gpu_share: float = 1.0

    @property
    def num_gpus(self) -> int:
        return sum(gpus for _, gpus in self.racks)


def saw_running(working: WorkingCopy, job_id: int, held: SeenGpus, cause: str) -> None:
    now, run = working.before.now, _real_run(working, job_id)
    is_same = run and (run.pool_id, run.num_gpus) == (held.pool_id, held.num_gpus)
    if run and (held.slice or run.has_outside_slice):
        is_same = is_same and (run.slice, run.gpu_share) == (held.slice, held.gpu_share)
    goes_on = run and (held.start <= run.start or not held.is_restart)
    if run and is_same and goes_on:
        _follow_limit(working, working.edit_run(run, racks=held.racks, nodes=held.nodes), held)
        return
    if run:
        at = held.start if held.start > run.start else now
        if goes_on:
            _hand_over(working, run, at, f"{cause}: it goes on, and its GPUs are counted anew")
        else:
            working.pause(run, at, f"{cause}: its GPUs have changed")
    runs = working.runs_of(job_id)
    assumed = [each for each in runs if each.is_open or (each.trust == Trust.ASSUMED and each.completes)]
    planned = next((each for each in assumed if each.pool_id == held.pool_id), None)
    for each in assumed:
        is_confirmed = each.state == RunState.RUNNING and each.trust == Trust.CONFIRMED
        if is_confirmed and not _is_observed(working, each):
            working.pause(each, now, f"{cause}: it has moved")
        elif each is not planned:
            working.dismiss(each, now, f"{cause}: it runs otherwise")
    over = [each for each in working.runs_of(job_id) if each is not planned and each.end > each.start]
    start = min(now, max([held.start, *(each.end for each in over)]))
    pool = working.fleet.pools[held.pool_id]
    speed = pool.speed
    facts: dict[str, object] = {
        "num_gpus": held.num_gpus,
        "racks": held.racks,
        "nodes": held.nodes,
        "resume_seconds": 0,
        "work_kept": 0.0,
        "is_launched": False,
        "reservation_id": _reservation_for(working, job_id, held),
    }
    if held.slice:
        facts |= {"slice": held.slice, "shared_nodes_id": None, "gpu_share": held.gpu_share, "placed": ()}
        facts |= {"speed": speed, "reservation_id": None}
    elif planned and planned.slice:
        groups = [pool.nodes[node].shared_nodes_id for node, _ in held.nodes if node in pool.nodes]
        if held.num_gpus == 1 and groups == [planned.shared_nodes_id]:
            speed, facts["reservation_id"] = planned.speed, None
        else:  # It was given whole GPUs instead.
            facts |= {"slice": "", "shared_nodes_id": None, "gpu_share": 1.0, "placed": (), "speed": speed}
    if held.seconds:
        left = max(0, held.start + held.seconds - start) * held.num_gpus * speed / HOUR
        working.edit_job(job_id, work=sum(each.work_kept for each in over) + left)
    left = durations.work_left(working.jobs[job_id], over)
    end = durations.finish_time(start, left, held.num_gpus * speed / HOUR)
    new = RunSnapshot(0, job_id, held.pool_id, held.num_gpus, speed, start, start, end, completes=True)
    run = planned or working.queue([new], start, cause)[0]
    facts |= {"prepare": min(run.prepare, start), "start": start, "end": end, "completes": True}
    _prolong(working, working.step(run, RunState.RUNNING, start, cause, trust=Trust.CONFIRMED, **facts))
    working.void_placement(job_id)


def saw_pause(working: WorkingCopy, job_id: int, cause: str) -> None:
    if run := _real_run(working, job_id):
        working.pause(working.edit_run(run, end_confirmed=True), working.before.now, cause)


def saw_queued(working: WorkingCopy, job_id: int, *, is_held: bool) -> None:
    """An outside job that is held is no demand until it is released."""
    job = working.jobs[job_id]
    if is_held and job.is_external and job.is_open:
        working.close_job(job_id, JobState.HELD, working.before.now)
    elif not is_held and job.state == JobState.HELD:
        working.edit_job(job_id, state=JobState.WAITING, closed=None)


def lost_sight(working: WorkingCopy, job_id: int, last_seen: Instant, cause: str) -> None:
    """The scheduler no longer lists the job, and has not said how or when it ended."""
    run, job = _real_run(working, job_id), working.jobs[job_id]
    if run:
        end = max(last_seen, run.start + 1)
        kept = min(run.work_by(end), working.work_left(job_id))
        working.step(run, RunState.UNKNOWN, end, cause, end=end, work_kept=kept, completes=False)
        working.cancel_open_runs(job_id, end, cause)
        working.close_job(job_id, JobState.UNKNOWN, end)
        working.notify(job_id, "has ended", f"{cause}. Report whether it finished or failed.")
    elif _is_queued_outside(job):  # It was cancelled, or it ran between two syncs.
        working.close_job(job_id, JobState.UNKNOWN, working.before.now)


def revive(working: WorkingCopy, job_id: int, cause: str) -> None:
    """Takes back an end that was only inferred."""
    if runs := [run for run in working.runs_of(job_id) if run.state == RunState.UNKNOWN]:
        run = working.edit_run(runs[-1], work_kept=0.0, completes=True)
        _prolong(working, working.step(run, RunState.RUNNING, working.before.now, cause))
    elif working.jobs[job_id].state == JobState.UNKNOWN:
        working.edit_job(job_id, state=JobState.WAITING, closed=None)


def withdraw_from_other_pools(working: WorkingCopy, job_id: int, cause: str) -> None:
    """A job that a scheduler has will run there, whatever was planned or assumed for it elsewhere."""
    for run in working.open_runs_of(job_id):
        if working.runs[run.id].is_open and run.trust == Trust.ASSUMED and not _is_observed(working, run):
            run_events.dismiss(working, run, cause)
    placement = working.before.placement_of(working.jobs[job_id])
    if placement and not working.fleet.pools[placement.pool_id].is_observed:
        working.void_placement(job_id)


def saw_stop(
    working: WorkingCopy, job_id: int, state: str, at: Instant, cause: str, *, retry: bool = False
) -> None:
    """`state` is what becomes of the job. It waits if the scheduler has queued it again."""
    run, job = _real_run(working, job_id), working.jobs[job_id]
    if run is None:
        if _is_queued_outside(job) and state != JobState.WAITING:
            working.close_job(job_id, state, at)
        return
    at = min(max(at, run.start), working.before.now)
    if state == JobState.COMPLETED:
        run_events.finished(working, job_id, cause, at)
    elif state == JobState.CANCELLED:
        working.edit_run(run, end_confirmed=True, end=max(at, run.end))
        working.cancel_open_runs(job_id, at, cause)
        working.close_job(job_id, state, at)
    else:
        run_events.failed(working, job_id, cause, at, retry=retry or state == JobState.WAITING)


def dismiss_unseen(working: WorkingCopy, pool_ids: Collection[int], since: Instant, cause: str) -> None:
    """Assumed runs that the scheduler does not have: after a grace, or at once if others have their GPUs."""
    now = working.before.now
    next_hour = Horizon(round_up(now), (round_up(now) + HOUR,))
    for pool_id in pool_ids:
        running = working.running_in(pool_id)
        usable = gpus_usable(working.fleet.pools[pool_id], running, next_hour)[0]
        excess = sum(run.num_gpus for run in running if not run.slice) - usable
        runs = (run for run in working.runs.values() if run.pool_id == pool_id)
        for run in sorted(runs, key=lambda run: -run.start):
            job, is_running = working.jobs.get(run.job_id), run.state == RunState.RUNNING
            has_begun = run.start < run.end and run.end > since and (is_running or not run.is_open)
            is_unseen = working.runs[run.id].trust == Trust.ASSUMED or (is_running and not run.nodes)
            if run.is_launched or not (job and job.throughput is None and has_begun and is_unseen):
                continue
            whole_gpus = run.num_gpus if is_running and not run.slice else 0
            if now - run.start >= GRACE_SECONDS or (whole_gpus and excess > 0):
                run_events.dismiss(working, run, cause)
                excess -= whole_gpus
                detail = "Its scheduler does not run it, so it is planned again."
                working.notify(job.id, "has not started", detail)


def prolong_observed(working: WorkingCopy) -> None:
    """A run that was seen to start, or was launched, goes on until it is seen to end."""
    now = working.before.now
    for run in (run for run in working.before.runs if run.end <= now):
        is_seen = run.nodes and run.state == RunState.RUNNING and _is_observed(working, run)
        if run.is_dispatched and not run.completes:  # It is still writing its checkpoint.
            working.edit_run(run, end=now + 1)
        elif is_seen or run.is_dispatched:
            _prolong(working, run)


def _hand_over(working: WorkingCopy, run: RunSnapshot, at: Instant, cause: str) -> None:
    """A run has one pool and size, so another takes over. The job has not stopped, and keeps all its work."""
    kept = min(replace(run, end=at).work_by(at), working.work_left(run.job_id))
    working.step(run, RunState.CHECKPOINTED, at, cause, end=at, work_kept=kept, completes=False)


def _prolong(working: WorkingCopy, run: RunSnapshot) -> None:
    if run.end <= working.before.now:
        _end_at(working, run, durations.overrun_end(run, working.before.now))


def _end_at(working: WorkingCopy, run: RunSnapshot, end: Instant) -> None:
    run = working.edit_run(run, end=end, completes=True)
    others = sum(each.work_kept for each in working.runs_of(run.job_id) if not each.is_open)
    working.edit_job(run.job_id, work=others + run.work_by(FOREVER))


def _follow_limit(working: WorkingCopy, run: RunSnapshot, held: SeenGpus) -> None:
    """Someone may have changed its time limit."""
    end = round_up(held.start + held.seconds) if held.seconds else run.end
    if working.before.now < end != run.end:
        _end_at(working, run, end)


def _reservation_for(working: WorkingCopy, job_id: int, held: SeenGpus) -> int | None:
    team_id = working.jobs[job_id].team_id
    others = [run for run in working.running_in(held.pool_id) if run.job_id != job_id]
    for each in working.fleet.pools[held.pool_id].reservations:
        used = sum(run.num_gpus for run in others if run.reservation_id == each.id)
        is_theirs = each.team_id == team_id and each.start <= working.before.now < each.end
        if is_theirs and used + held.num_gpus <= each.num_gpus:
            return each.id
    return None


def _is_queued_outside(job: JobSnapshot) -> bool:
    return job.is_external and (job.is_open or job.state == JobState.HELD)


def _is_observed(working: WorkingCopy, run: RunSnapshot) -> bool:
    return working.fleet.pools[run.pool_id].is_observed


def _real_run(working: WorkingCopy, job_id: int) -> RunSnapshot | None:
    seen = (run for run in working.open_runs_of(job_id) if run.nodes and not run.is_launched)
    return next((run for run in seen if run.state == RunState.RUNNING), None)
