"""The live scheduler on a simulated clock. This module stands in for the database, the workers and the
back ends. Every decision is made by the functions that live planning calls, after the same events.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from core.slots import FOREVER, HOUR, SLOT, Instant, day_of, round_up
from fleet.snapshot import Launcher
from planner.plans.replan_requests import GATHER
from planner.scheduling import run_events
from planner.scheduling.advance import advance, drop_runs_without_room
from planner.scheduling.construction import new_submission
from planner.scheduling.demand import HISTORY_SECONDS, Demand, PastArrival
from planner.scheduling.eligibility import blocker
from planner.scheduling.fast_path import start_ready_jobs
from planner.scheduling.placements import placement_of_runs
from planner.scheduling.replan_triggers import can_spare_plan, is_fairness_due, is_outdated
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.run_times import HISTORY_JOBS, Finished, Submission, forecast
from planner.scheduling.scenario_builder import build_problem
from planner.scheduling.search import SolveLimits, SolveResult, search
from planner.scheduling.snapshot import JobSnapshot, Placements, RunSnapshot
from planner.simulation.replay.fleets import SimulatedFleet
from planner.simulation.replay.outcome import SimulatedJob
from planner.simulation.replay.spot_reclaims import SpotReclaims
from planner.simulation.replay.workload import Arrival
from planner.states import RunState, Trust

# Limited by iterations and not by the clock, so that a replay repeats exactly.
LIMITS = SolveLimits(0, iterations=500, threads=1, needs_bound=False)
SIMULATED_BACKEND = Launcher(needs_image=False, teams=None, identity="")
SEEN = "Simulated"
# Without a start or an end for this long, the jobs that are left can never start.
LONGEST_STANDSTILL = 2 * HISTORY_SECONDS
GATHER_SECONDS = int(GATHER.total_seconds())


class _Request(NamedTuple):
    """For a new plan."""

    due: Instant
    changes_facts: bool = True
    is_submission: bool = False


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
        self.planned_at = self.stored.now
        self.published_runs: dict[int, tuple[JobSnapshot, list[RunSnapshot]]] = {}  # as the plan has them
        self.requests: list[_Request] = []
        self.histories = defaultdict[int, deque[Finished]](lambda: deque(maxlen=HISTORY_JOBS))
        self.past: dict[int, PastArrival] = {}
        self.speed = self.stored.usual_speed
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
            plans = (max(request.due, now + 1) for request in self.requests)  # at most one a second
            now = min(round_up(now + 1), arrival, *plans, *self.events.values())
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
        if self.future and self.future[0].release <= now:
            self._submit_due_jobs(now)
        if is_new_slot:
            self._tick(now)
        self._start_and_end_runs()
        if is_new_slot and self.spot.stints:
            self._review_spot()
        if any(request.due <= now for request in self.requests):
            self._plan()
            self._start_and_end_runs()

    def _tick(self, now: Instant) -> None:
        self._estimate_demand(now)
        self._store(advance(self.stored))
        snapshot = self.stored
        if day_of(now - 1, snapshot.zone) != day_of(now, snapshot.zone) or is_outdated(snapshot):
            self.requests.append(_Request(now))
        elif not self.requests and is_fairness_due(snapshot, self.planned_at):
            self.requests.append(_Request(now + GATHER_SECONDS, changes_facts=False))

    def _submit_due_jobs(self, now: Instant) -> None:
        jobs = dict(self.stored.jobs)
        while self.future and self.future[0].release <= now:
            job = self.future.popleft()
            expected = forecast(self._submission(job), self.histories[job.team_id])
            job = replace(job, work=job.num_gpus * expected.hours, spread=expected.spread, has_command=True)
            if not blocker(job, self.stored.fleet, now):  # Otherwise it is refused.
                jobs[job.id] = job
                self._record_arrival(job)
                request = _Request(now) if job.urgent else _Request(now + GATHER_SECONDS, is_submission=True)
                self.requests.append(request)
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
        for job in self.stored.jobs.values():  # An overrun has added to its work.
            self._record_arrival(job)
        self.past = {pk: each for pk, each in self.past.items() if each.at > now - HISTORY_SECONDS}
        recent = [each for each in self.past.values() if each.at < now]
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
            if self.requests and can_spare_plan(working.jobs.values(), self.considered):
                self.requests = [request for request in self.requests if not request.is_submission]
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
                working.leave_some_work(run)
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
                end = max(run.end, now + 1)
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
            self.requests.append(_Request(now))

    def _close(self, job: JobSnapshot, runs: list[RunSnapshot]) -> None:
        played = self.played[job.id]
        *earlier, last = (run for run in runs if run.start < run.end)
        played.runs.extend(
            [*earlier, replace(last, work_kept=played.true_work - sum(run.work_kept for run in earlier))]
        )
        self.histories[job.team_id].append(Finished(self._submission(job), played.true_work / job.num_gpus))
        self._record_arrival(job)

    def _plan(self) -> None:
        have_facts_changed = any(request.changes_facts for request in self.requests)
        self.requests = []
        if not any(job.is_waiting for job in self.stored.jobs.values()):
            self._publish({})
            return
        answer = self._search()
        is_kept = not (have_facts_changed or self._is_better(answer))
        self._publish(self.stored.placements if is_kept else answer.decided)
        if answer.is_held_back:  # The second search is no longer bound by a preview.
            self._store(advance(self.stored))
            if not self.requests and self._is_better(answer := self._search()):
                self._publish(answer.decided)

    def _search(self) -> SolveResult:
        snapshot = self.stored
        submitted = new_submission(snapshot, self.considered)
        return search(build_problem(snapshot), LIMITS, snapshot.placements.values(), submitted=submitted)

    def _is_better(self, answer: SolveResult) -> bool:
        return answer.improves_on(self.stored.placements, self.considered, minds_fairness=True)

    def _publish(self, decided: Placements) -> None:
        snapshot, placements, before = self.stored, {}, self.published_runs
        self.published_runs = {}
        for job in snapshot.jobs.values():
            if runs := snapshot.open_runs_of(job.id):
                self.published_runs[job.id] = job, runs
                is_same = before.get(job.id) == (job, runs)
                placements[job.id] = snapshot.placements[job.id] if is_same else placement_of_runs(job, runs)
            elif job.id in decided:
                placements[job.id] = decided[job.id]
        self.considered = {(job.id, job.revision) for job in snapshot.jobs.values()}
        self.stored, self.planned_at = replace(snapshot, placements=placements), snapshot.now
