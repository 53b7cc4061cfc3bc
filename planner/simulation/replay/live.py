"""The live scheduler on a simulated clock. This module stands in for the database, the workers and the
back ends. Every decision is made by the functions that live planning calls, after the same events.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

from core.slots import FOREVER, HOUR, SLOT, Instant, round_up
from fleet.snapshot import Launcher
from planner.plans.replan_requests import GATHER
from planner.scheduling import run_events
from planner.scheduling.advance import advance, drop_runs_without_room
from planner.scheduling.construction import new_submission
from planner.scheduling.demand import HISTORY_SECONDS, Demand, PastArrival
from planner.scheduling.eligibility import blocker
from planner.scheduling.fast_path import start_ready_jobs
from planner.scheduling.job_bundles import usual_speed
from planner.scheduling.replan_triggers import is_outdated, new_jobs, planned_ends
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.run_times import HISTORY_JOBS, Finished, Submission, forecast
from planner.scheduling.scenario_builder import build_problem
from planner.scheduling.search import SolveLimits, search
from planner.scheduling.snapshot import JobSnapshot, RunSnapshot
from planner.simulation.replay.fleets import SimulatedFleet
from planner.simulation.replay.outcome import SimulatedJob
from planner.simulation.replay.spot_reclaims import SpotReclaims
from planner.simulation.replay.workload import Arrival
from planner.states import RunState, Trust

# Limited by iterations and not by the clock, so that a replay repeats exactly.
LIMITS = SolveLimits(0, iterations=300, threads=1, needs_bound=False)
SIMULATED_BACKEND = Launcher(needs_image=False, teams=None, identity="")
SEEN = "Simulated"
# Without a start or an end for this long, the jobs that are left can never start.
LONGEST_STANDSTILL = 2 * HISTORY_SECONDS


def play_live(
    simulated: SimulatedFleet,
    arrivals: Sequence[Arrival],
    *,
    until: Instant | None = None,
    on_progress: Callable[[Instant], object] = lambda now: None,
) -> list[SimulatedJob]:
    """Play the arrivals, in order of submission, to `until` or else until every job has ended."""
    return _Replay(simulated, arrivals).play(until or FOREVER, on_progress)


class _Replay:
    def __init__(self, simulated: SimulatedFleet, arrivals: Sequence[Arrival]) -> None:
        self.simulated, self.arrivals = simulated, dict(enumerate(arrivals, start=1))
        self.played = {
            pk: SimulatedJob(simulated.job(pk, each), simulated.true_work(each), [])
            for pk, each in self.arrivals.items()
        }
        self.future = deque(played.job for played in self.played.values())
        fleet = simulated.empty.fleet
        pools = {pk: replace(pool, launcher=SIMULATED_BACKEND) for pk, pool in fleet.pools.items()}
        # What the database would hold: the open jobs, their runs and the plan.
        self.stored = replace(simulated.empty, fleet=replace(fleet, pools=pools))
        self.considered: set[tuple[int, int]] = set()
        self.planned_ends: dict[int, Instant] = {}
        self.plan_due = FOREVER
        self.histories = defaultdict[int, deque[Finished]](lambda: deque(maxlen=HISTORY_JOBS))
        self.past: dict[int, PastArrival] = {}
        self.speed = usual_speed(self.stored)
        self.run_ids = count(1)
        self.events: dict[int, Instant] = {}  # by open run, when its back end next acts on it
        self.last_step = self.stored.now
        self.spot = SpotReclaims(simulated)

    def play(self, until: Instant, on_progress: Callable[[Instant], object]) -> list[SimulatedJob]:
        now = self.stored.now
        while now < until and (self.future or self._can_go_on(now)):
            self._at(now)
            if now % SLOT == 0:
                on_progress(now)
            arrival = self.future[0].release if self.future else FOREVER
            now = min(round_up(now + 1), arrival, self.plan_due, *self.events.values())
        for run in self.stored.runs:
            if run.state == RunState.RUNNING:
                run = replace(run, end=until, completes=False)
            if run.start < run.end and run.state not in (RunState.QUEUED, RunState.PROVISIONING):
                self.played[run.job_id].runs.append(run)
        return list(self.played.values())

    def _can_go_on(self, now: Instant) -> bool:
        return bool(self.events or (self.stored.jobs and now - self.last_step < LONGEST_STANDSTILL))

    def _at(self, now: Instant) -> None:
        self.stored = replace(self.stored, now=now)
        is_new_slot = now % SLOT == 0
        if is_new_slot:
            self._estimate_demand(now)
        if self.future and self.future[0].release <= now:
            self._submit_due_jobs(now)
        self._start_and_end_runs()
        if is_new_slot and self.spot.stints:
            self._review_spot()
        if is_new_slot and is_outdated(self.stored, self.planned_ends):
            self.plan_due = now
        while self.plan_due <= now:
            self._plan()
            self._start_and_end_runs()
            self.plan_due = max(self.plan_due, now + 1)

    def _submit_due_jobs(self, now: Instant) -> None:
        jobs = dict(self.stored.jobs)
        while self.future and self.future[0].release <= now:
            job = self.future.popleft()
            expected = forecast(self._submission(job), self.histories[job.team_id])
            job = replace(job, work=job.num_gpus * expected.hours, spread=expected.spread, has_command=True)
            if not blocker(job, self.stored.fleet, now):  # Otherwise it is refused.
                jobs[job.id] = job
                self._record_arrival(job)
        self.stored = replace(self.stored, jobs=jobs)

    def _submission(self, job: JobSnapshot) -> Submission:
        arrival = self.arrivals[job.id]
        hours = arrival.estimate and arrival.estimate * self.simulated.speed / HOUR
        return Submission(job.name, hours, arrival.is_time_limit, job.deadline is not None)

    def _record_arrival(self, job: JobSnapshot) -> None:
        hours = job.work / job.num_gpus / self.speed
        self.past[job.id] = PastArrival(
            job.release, job.num_gpus, hours, job.checkpointable and not job.own_only
        )

    def _estimate_demand(self, now: Instant) -> None:
        recent = [each for each in self.past.values() if now - HISTORY_SECONDS < each.at < now]
        self.stored = replace(self.stored, demand=Demand.of(recent, now))

    def _review_spot(self) -> None:
        working = WorkingCopy(self.stored)
        self.spot.review(working)
        self._report_ends(working)
        self._store(working)
        if working.reasons_to_replan:
            self._start_and_end_runs()

    def _start_and_end_runs(self) -> None:
        """The fast path follows every end of a run, also one that it has caused itself."""
        has_ended = True
        while has_ended:
            working = advance(self.stored)
            self._report_ends(working)
            if self.spot.with_suspensions(self.stored) is not self.stored:
                self._store(working)  # The fast path must know of the reclaim.
                continue
            start_ready_jobs(working, self.considered)
            has_ended = self._report_ends(working)
            if working.steps:
                drop_runs_without_room(working)
            self._launch(working)
            self._store(working)

    def _report_ends(self, working: WorkingCopy) -> bool:
        now, has_ended = working.before.now, False
        due = {run_id for run_id, at in self.events.items() if at <= now} | {
            step.run_id for step in working.steps
        }
        for run in [working.runs[run_id] for run_id in sorted(due)]:
            if run.state == RunState.RUNNING and self._true_end(run, working) <= now:
                run_events.finished(working, run.job_id, SEEN, now)
            elif run.state == RunState.RUNNING and self.spot.next_loss(run, now) <= now:
                self.spot.lose(working, run)
            elif run.is_stopping(now):
                working.pause(run, now, SEEN)
                working.reasons_to_replan.append("A launched job has ended")
                has_ended = True
        return has_ended

    def _launch(self, working: WorkingCopy) -> None:
        """Start the runs that are due. On own GPUs one waits for room, as in a scheduler's queue."""
        now = working.before.now
        due = [
            run
            for run in working.runs.values()
            if run.start <= now and run.state in (RunState.QUEUED, RunState.PROVISIONING)
        ]
        for run in sorted(due, key=lambda each: (each.start, each.job_id)):
            is_next = any(each.id == run.id for each in working.open_runs_of(run.job_id)[:1])
            if not is_next or self.spot.is_refused(working, run):
                continue
            places = {} if run.tariff else working.find_places(run, run.placed)
            if run.tariff or sum(gpus for _, gpus in places["racks"]) == run.num_gpus:
                end = run.end + now - run.start if run.completes else run.end
                working.step(
                    run, RunState.RUNNING, now, SEEN, trust=Trust.CONFIRMED, start=now, end=end, **places
                )

    def _true_end(self, run: RunSnapshot, working: WorkingCopy) -> Instant:
        done = sum(each.work_kept for each in working.runs_of(run.job_id))
        seconds = round((self.played[run.job_id].true_work - done) / run.work_per_second)
        return run.start + run.resume_seconds + max(1, seconds)

    def _store(self, working: WorkingCopy) -> None:
        now, jobs, runs = working.before.now, working.jobs, working.runs
        changed = {step.run_id: runs[step.run_id] for step in working.steps}
        for run_id, run in changed.items():
            self.events.pop(run_id, None)
            if run_id < 0:
                run = runs[run_id] = replace(run, id=next(self.run_ids))
            if run.state == RunState.RUNNING:
                stop = min(self.spot.next_loss(run, now), FOREVER if run.completes else run.end)
                self.events[run.id] = min(self._true_end(run, working), stop)
            elif run.is_open and run.start > now:
                self.events[run.id] = run.start
            self.last_step = now
        for job_id in sorted({run.job_id for run in changed.values() if not jobs[run.job_id].is_open}):
            self._close(jobs.pop(job_id), working.runs_of(job_id))
        self.stored = replace(
            self.stored, jobs=jobs, runs=tuple(run for run in runs.values() if run.job_id in jobs)
        )
        self.stored = self.spot.with_suspensions(self.stored)
        if working.reasons_to_replan:
            self.plan_due = now
        elif new := new_jobs(jobs.values(), self.considered):
            delay = 0 if any(job.urgent for job in new) else int(GATHER.total_seconds())
            self.plan_due = min(self.plan_due, now + delay)
        elif self.plan_due > now:
            self.plan_due = FOREVER

    def _close(self, job: JobSnapshot, runs: list[RunSnapshot]) -> None:
        played = self.played[job.id]
        *earlier, last = (run for run in runs if run.start < run.end)
        played.runs.extend(
            [*earlier, replace(last, work_kept=played.true_work - sum(run.work_kept for run in earlier))]
        )
        self.histories[job.team_id].append(Finished(self._submission(job), played.true_work / job.num_gpus))
        self._record_arrival(job)

    def _plan(self) -> None:
        snapshot, self.plan_due = self.stored, FOREVER
        waiting = {(job.id, job.revision) for job in snapshot.jobs.values() if job.is_waiting}
        placements = {}
        if waiting:
            submitted = new_submission(snapshot, self.considered)
            answer = search(
                build_problem(snapshot), LIMITS, snapshot.placements.values(), submitted=submitted
            )
            placements = {pk: each for pk, each in answer.decided.items() if not each.started}
        self.considered = waiting
        self.planned_ends = {run.job_id: run.end for run in snapshot.runs if run.is_open} | planned_ends(
            placements
        )
        self.stored = replace(snapshot, placements=placements)
