"""A working copy of a snapshot, with the steps that a run can take. It keeps jobs and runs in agreement."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from core.money import ZERO, to_cents
from core.slots import FOREVER, Instant
from core.text import duration
from planner.scheduling import durations
from planner.scheduling.node_allocations import racks_of
from planner.scheduling.nodes import NodeCapacity, NodeDemand
from planner.scheduling.snapshot import Places, RunSnapshot, Snapshot
from planner.states import JobState, RunState, Trust

JOB_STATE_BY_RUN: dict[str, str] = {
    RunState.RUNNING: JobState.RUNNING,
    RunState.PROVISIONING: JobState.PROVISIONING,
    RunState.QUEUED: JobState.PAUSED,
}
LEAST_SECONDS_LEFT = 300


@dataclass(frozen=True)
class Step:
    run_id: int
    at: Instant
    state: str
    cause: str


@dataclass(frozen=True)
class JobNotice:
    """News for a job's team. `headline` follows the job's name."""

    job_id: int
    headline: str
    detail: str = ""


class WorkingCopy:
    """New runs get negative ids. `steps`, `notices` and `reasons_to_replan` collect what happened."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.before = snapshot
        self.fleet, self.rules = snapshot.fleet, snapshot.rules
        self.jobs = dict(snapshot.jobs)
        self.runs = {run.id: run for run in snapshot.runs}
        self.as_queued: dict[int, RunSnapshot] = {}
        self.steps: list[Step] = []
        self.notices: list[JobNotice] = []
        self.reasons_to_replan: list[str] = []
        self._run_ids = defaultdict(list)
        for run in snapshot.runs:
            self._run_ids[run.job_id].append(run.id)
        self._running = {run.id for run in snapshot.runs if run.state == RunState.RUNNING}

    def snapshot(self) -> Snapshot:
        return replace(self.before, jobs=dict(self.jobs), runs=tuple(self.runs.values()))

    def runs_of(self, job_id: int) -> list[RunSnapshot]:
        return sorted((self.runs[run_id] for run_id in self._run_ids[job_id]), key=lambda run: run.start)

    def open_runs_of(self, job_id: int) -> list[RunSnapshot]:
        return [run for run in self.runs_of(job_id) if run.is_open]

    def running_in(self, pool_id: int) -> list[RunSnapshot]:
        return [run for run_id in self._running if (run := self.runs[run_id]).pool_id == pool_id]

    def find_places(
        self, run: RunSnapshot, preferred: Places = (), *, has_started: bool = False
    ) -> dict[str, Any]:
        """Its `racks` and `placed`: `preferred` if that is free. They have too few GPUs if there is no room.

        A run that is known to have started takes scattered GPUs if it must.
        """
        pool = self.fleet.pools[run.pool_id]
        # It may have started before its racks were entered.
        entered = (
            rack.added
            for rack in pool.racks
            if has_started and rack.added < min(self.before.now + 1, run.end)
        )
        times = (max([run.start, *entered]), run.end)
        others = [other for other in self.running_in(run.pool_id) if other.id != run.id]
        others = [other for other in others if not other.is_stopping(self.before.now)]
        demand = NodeDemand.of(run, self.jobs[run.job_id], *times)
        racks = dict(racks_of(pool, preferred))
        # Nearly every run starts as planned, and a look at its own racks is quick.
        near = (other for other in others if any(rack in racks for rack, _ in other.racks))
        if not (preferred and NodeCapacity(pool, near, times, racks).has_free(demand, preferred)):
            nodes = NodeCapacity(pool, others, times)
            preferred = nodes.choose(demand)
            if has_started and demand.missing(preferred):
                preferred = nodes.choose(replace(demand, piece=1))
        return {"racks": racks_of(pool, preferred), "placed": preferred}

    def edit_job(self, job_id: int, **changes: Any) -> None:
        self.jobs[job_id] = replace(self.jobs[job_id], **changes)

    def edit_run(self, run: RunSnapshot, **changes: Any) -> RunSnapshot:
        run = replace(self.runs[run.id], **changes)
        if run.tariff and "end" in changes:
            run = replace(run, tariff=self.fleet.pools[run.pool_id].extend(run.tariff, run.end))
        self.runs[run.id] = run
        return run

    def notify(self, job_id: int, headline: str, detail: str = "") -> None:
        self.notices.append(JobNotice(job_id, headline, detail))

    def void_placement(self, job_id: int) -> None:
        self.edit_job(job_id, revision=self.jobs[job_id].revision + 1)

    def close_job(self, job_id: int, state: str, at: Instant) -> None:
        self.edit_job(job_id, state=state, closed=at)
        self.void_placement(job_id)

    def queue(self, runs: Iterable[RunSnapshot], at: Instant, cause: str) -> list[RunSnapshot]:
        queued = []
        for run in runs:
            run = replace(run, id=-len(self.runs) - 1, team_id=self.jobs[run.job_id].team_id)
            self.runs[run.id] = self.as_queued[run.id] = run
            self._run_ids[run.job_id].append(run.id)
            self.edit_job(run.job_id, pinned_start=None)
            self.void_placement(run.job_id)
            queued.append(self.step(run, RunState.QUEUED, at, cause))
        return queued

    def step(self, run: RunSnapshot, state: str, at: Instant, cause: str, **changes: Any) -> RunSnapshot:
        run = self.edit_run(run, state=state, **changes)
        self.steps.append(Step(run.id, at, state, cause))
        (self._running.add if state == RunState.RUNNING else self._running.discard)(run.id)
        states = {other.state for other in self.open_runs_of(run.job_id)}
        job_states = (job_state for each, job_state in JOB_STATE_BY_RUN.items() if each in states)
        self.edit_job(run.job_id, state=next(job_states, JobState.WAITING), closed=None)
        self._fit_size(run.job_id)
        return run

    def _fit_size(self, job_id: int) -> None:
        """A job with a choice of sizes has that of its runs. If none took place, it may choose again."""
        job = self.jobs[job_id]
        if job.scaling:
            held = [run.num_gpus for run in self.runs_of(job_id) if run.is_open or run.end > run.start]
            sized = job.at_size(held[-1] if held else job.scaling.stated_gpus)
            self.jobs[job_id] = replace(sized, is_sized=bool(held))

    def work_left(self, job_id: int) -> float:
        """What the runs that are over have left to do."""
        over = (run for run in self.runs_of(job_id) if not run.is_open)
        return durations.work_left(self.jobs[job_id], over)

    def complete(self, run: RunSnapshot, at: Instant, cause: str) -> None:
        kept = self.work_left(run.job_id)
        self.step(run, RunState.COMPLETED, at, cause, end=at, work_kept=kept, completes=True)
        self.cancel_open_runs(run.job_id, at, "The job was done sooner")
        self.close_job(run.job_id, JobState.COMPLETED, at)

    def pause(self, run: RunSnapshot, at: Instant, cause: str) -> None:
        """Stop at a fresh checkpoint. Runs that are queued stay."""
        kept = min(replace(run, end=at).work_by(at), self.work_left(run.job_id))
        run = self.step(run, RunState.CHECKPOINTED, at, cause, end=at, work_kept=kept, completes=False)
        self.step(run, RunState.RETRYABLE, at, "It can go on from its checkpoint")
        self.void_placement(run.job_id)

    def leave_some_work(self, run: RunSnapshot) -> None:
        """After a launched run has stopped at a checkpoint. Its job is not done, whatever was expected."""
        if (short := LEAST_SECONDS_LEFT * run.work_per_second - self.work_left(run.job_id)) > 0:
            self.edit_job(run.job_id, work=self.jobs[run.job_id].work + short)

    def stop_at(self, job_id: int, at: Instant, cause: str) -> None:
        """Have a job pause then, which may be now. A launched run closes once its checkpoint is written."""
        now = self.before.now
        for run in self.open_runs_of(job_id):
            if run.state != RunState.RUNNING and run.end > at:
                self.cancel_unstarted(run, now, cause)
            elif at <= now and not run.is_dispatched:
                self.pause(run, now, cause)
            elif run.end > at and not run.is_stopping(now):
                self.step(run, RunState.RUNNING, now, cause, end=at, completes=False)

    def interrupt(
        self,
        run: RunSnapshot,
        at: Instant,
        cause: str,
        *,
        state: str = RunState.RETRYABLE,
        saved_at: Instant | None = None,
    ) -> str:
        """Go back to the last checkpoint, or to the start. Returns what was lost, as a sentence.

        `saved_at` is that checkpoint's time, where it is known.
        """
        job = self.jobs[run.job_id]
        worked = max(0, at - run.start - run.resume_seconds) if job.throughput is None else 0
        saved = worked - worked % job.checkpoint_seconds if job.checkpointable else 0
        if saved_at is not None:
            saved = min(worked, max(0, saved_at - run.start - run.resume_seconds))
        kept = min(saved * run.work_per_second, self.work_left(job.id))
        lost = (worked - saved) * run.work_per_second
        changes = {"end": max(at, run.start), "work_kept": kept, "work_lost": lost, "completes": False}
        if saved:
            note = f"Its last checkpoint was after {duration(saved)}"
            self.step(run, RunState.CHECKPOINTED, at, note, **changes)
        self.step(run, state, at, cause, **changes)
        self.cancel_open_runs(job.id, at, "An earlier run stopped")
        self.void_placement(job.id)
        if not lost:
            return "No work is lost."
        return f"{duration(worked - saved)} of work on {run.num_gpus:,} GPUs is lost."

    def cancel_unstarted(self, run: RunSnapshot, at: Instant, cause: str) -> None:
        """Copying that is broken off is paid for as far as it got."""
        run = self.runs[run.id]
        if run.copied_gb and at < run.start:
            stopped = max(at, run.prepare)
            share = (stopped - run.prepare) / max(1, run.start - run.prepare)
            copied = {
                "copied_gb": run.copied_gb * share,
                "copy_cost": to_cents(run.copy_cost * Decimal(share)),
            }
            run = self.edit_run(run, start=stopped, **copied)
        self.step(run, RunState.CANCELLED, at, cause, end=run.start, completes=False)

    def cancel_open_runs(self, job_id: int, at: Instant, cause: str) -> None:
        for run in self.open_runs_of(job_id):
            if run.state == RunState.RUNNING:
                end = max(at, run.start)
                self.step(
                    run, RunState.CANCELLED, at, cause, end=end, work_kept=run.work_by(end), completes=False
                )
            else:
                self.cancel_unstarted(run, at, cause)

    def dismiss(self, run: RunSnapshot, at: Instant, cause: str) -> None:
        """The run never took place: it holds nothing, did nothing and cost nothing."""
        self.edit_run(run, work_kept=0.0, work_lost=0.0, copy_cost=ZERO, copied_gb=0.0, trust=Trust.DISMISSED)
        self.cancel_unstarted(run, at, cause)
        self.void_placement(run.job_id)

    def refit(self, job_id: int, at: Instant) -> None:
        """Make the open runs match the work that is left: the last one grows, or some are not needed."""
        runs = self.open_runs_of(job_id)
        if not runs or self.jobs[job_id].throughput is not None:
            return
        spans = [(run.start, run.end) for run in runs]
        if runs[-1].completes:
            spans[-1] = (spans[-1][0], FOREVER)
        restarts = [run.resume_seconds for run in runs]
        gpu_speed = runs[0].num_gpus * runs[0].speed
        used, completes = durations.lay_out(spans, self.work_left(job_id), gpu_speed, restarts)
        for index, run in enumerate(runs):
            if index < len(used):
                self.edit_run(run, end=used[index][1], completes=completes and index == len(used) - 1)
            else:
                self.cancel_unstarted(run, at, "No longer needed")
