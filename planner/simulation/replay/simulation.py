"""A discrete-event simulation of gpuplan. It plans as each slot begins; jobs take their true time."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count

from core.slots import FOREVER, HOUR, SLOT, Instant
from planner.scheduling import durations
from planner.scheduling.job_bundles import joined
from planner.scheduling.scenario_builder import PlanningProblem, build_problem
from planner.scheduling.scenario_pools import Subpool
from planner.scheduling.search import SolveLimits, search
from planner.scheduling.snapshot import JobSnapshot, Placement, RunSnapshot, Segment
from planner.simulation.replay.fleets import SimulatedFleet, size_of
from planner.simulation.replay.outcome import SimulatedJob
from planner.simulation.replay.workload import Arrival
from planner.states import JobState, RunState

# Limited by iterations and not by the clock, so that a replay repeats exactly.
LIMITS = SolveLimits(0, iterations=500, threads=1, needs_bound=False)


def optimize(problem: PlanningProblem) -> Mapping[int, Placement]:
    return search(problem, LIMITS, problem.snapshot.placements.values()).placements


def play_live(
    simulated: SimulatedFleet,
    arrivals: Sequence[Arrival],
    *,
    until: Instant | None = None,
    on_progress: Callable[[Instant], object] = lambda now: None,
) -> list[SimulatedJob]:
    return Simulation(simulated, arrivals).play(until or FOREVER, on_progress)


class Simulation:
    def __init__(self, simulated: SimulatedFleet, arrivals: Sequence[Arrival]) -> None:
        self.simulated = simulated
        self.played = {
            pk: SimulatedJob(simulated.job(pk, each), simulated.true_work(each), [])
            for pk, each in enumerate(arrivals, start=1)
        }
        self.future = [played.job for played in reversed(self.played.values())]
        self.jobs: dict[int, JobSnapshot] = {}
        self.placements: Mapping[int, Placement] = {}
        self.queued: list[RunSnapshot] = []
        self.running: dict[int, RunSnapshot] = {}  # by job
        self.stops: list[tuple[Instant, int]] = []  # a heap of the running jobs' true ends
        self.free = Counter[tuple[int, int | None]]()  # GPUs, by pool and reservation
        pools = simulated.own_pools
        self.subpools = [Subpool(pool, quota) for pool in pools for quota in pool.reservations or [None]]
        for subpool in self.subpools:
            gpus = subpool.reservation.num_gpus if subpool.reservation else size_of(subpool.pool)
            self.free[subpool.pool.id, subpool.reservation_id] = gpus
        self.run_ids = count(1)

    def play(self, end: Instant, on_progress: Callable[[Instant], object]) -> list[SimulatedJob]:
        for now in range(self.simulated.empty.now, end, SLOT):
            self._reconcile(now)
            self._plan(now)
            self._run_slot(now)
            on_progress(now)
            if not (self.jobs or self.future):
                break
        self._reconcile(end)
        for run in self.running.values():
            self.played[run.job_id].runs.append(replace(run, end=end, completes=False))
        return list(self.played.values())

    def _reconcile(self, now: Instant) -> None:
        """Drop the queued runs that found no room, and extend the estimates of those that overrun."""
        self._process_events(now)
        stuck = {run.job_id for run in self.queued if run.start < now}
        self.queued = [run for run in self.queued if run.job_id not in stuck]
        for run in self.running.values():
            if run.completes and run.end <= now:
                run = self.running[run.job_id] = replace(run, end=durations.overrun_end(run, now))
                expected = sum(each.work_by(FOREVER) for each in (*self.played[run.job_id].runs, run))
                self.jobs[run.job_id] = replace(self.jobs[run.job_id], work=expected)

    def _plan(self, now: Instant) -> None:
        started = self._started()
        if len(started) == len(self.jobs):
            return
        jobs = self.jobs | {pk: replace(self.jobs[pk], state=JobState.RUNNING) for pk in started}
        earlier = (run for pk in jobs for run in self.played[pk].runs)
        runs = (*earlier, *self.running.values(), *self.queued)
        snapshot = replace(self.simulated.empty, now=now, jobs=jobs, runs=runs, placements=self.placements)
        planned = [each for each in optimize(build_problem(snapshot)).values() if not each.started]
        self.placements = {each.job_id: each for each in planned if each.prepare > now}
        self.queued += [run for each in planned if each.prepare <= now for run in self._runs_for(each)]

    def _run_slot(self, now: Instant) -> None:
        end = now + SLOT
        while now < end:
            self._process_events(now)
            self._start_queued(now)
            self._backfill_short_jobs(now, end)
            ahead = [run.start for run in self.queued if run.start > now]
            ahead += [at for at, _ in self.stops[:1]] + [job.release for job in self.future[-1:]]
            now = min([end, *ahead])

    def _process_events(self, now: Instant) -> None:
        """Process the arrivals and the ends of runs up to `now`."""
        while self.future and self.future[-1].release <= now:
            job = self.future.pop()
            self.jobs[job.id] = job
        while self.stops and self.stops[0][0] <= now:
            at, job_id = heapq.heappop(self.stops)
            run, played = self.running.pop(job_id), self.played[job_id]
            self.free[run.pool_id, run.reservation_id] += run.num_gpus
            is_done, left = at == self._true_end(run), self._true_left(job_id)
            state, kept = (RunState.COMPLETED, left) if is_done else (RunState.RETRYABLE, run.work_by(at))
            played.runs.append(replace(run, end=at, state=state, work_kept=kept, completes=is_done))
            if is_done:
                del self.jobs[job_id]
                self.queued = [later for later in self.queued if later.job_id != job_id]

    def _start_queued(self, now: Instant) -> None:
        for run in [run for run in self.queued if run.start <= now and run.job_id not in self.running]:
            if run.tariff or self.free[run.pool_id, run.reservation_id] >= run.num_gpus:
                self.queued.remove(run)
                self._start(run, now)

    def _backfill_short_jobs(self, now: Instant, end: Instant) -> None:
        """Under every policy, a job that should be over within the slot takes GPUs that are idle for it."""
        spare, started = self.free.copy(), self._started()
        for run in joined(run for run in self.queued if run.start < end):
            spare[run.pool_id, run.reservation_id] -= run.num_gpus
        if not any(gpus > 0 for gpus in spare.values()):
            return
        for job in [job for job in self.jobs.values() if not (job.id in started or self.played[job.id].runs)]:
            for subpool in self.subpools:
                pool, place = subpool.pool, (subpool.pool.id, subpool.reservation_id)
                seconds = job.work / job.num_gpus / pool.speed * HOUR
                is_theirs = subpool.reservation is None or subpool.reservation.team_id == job.team_id
                fits = now + seconds <= end and spare[place] >= job.num_gpus
                if fits and is_theirs and pool.site.id in job.data_sites:
                    segments = (Segment(now, now + math.ceil(seconds)),)
                    placement = Placement(job.id, 0, pool.id, job.num_gpus, now, (), segments, completes=True)
                    placement = replace(placement, reservation_id=subpool.reservation_id)
                    self._start(self._runs_for(placement)[0], now)
                    spare[place] -= job.num_gpus
                    break

    def _start(self, run: RunSnapshot, now: Instant) -> None:
        end = run.end + now - run.start if run.completes else run.end
        run = self.running[run.job_id] = replace(run, state=RunState.RUNNING, start=now, end=end)
        self.free[run.pool_id, run.reservation_id] -= run.num_gpus
        stop = min(self._true_end(run), FOREVER if run.completes else run.end)
        heapq.heappush(self.stops, (stop, run.job_id))

    def _runs_for(self, placement: Placement) -> list[RunSnapshot]:
        job, earlier = self.jobs[placement.job_id], self.played[placement.job_id].runs
        runs = durations.runs_for(placement, job, earlier, self.simulated.empty)
        return [replace(run, id=next(self.run_ids)) for run in runs]

    def _started(self) -> set[int]:
        return {*self.running, *(run.job_id for run in self.queued)}

    def _true_left(self, job_id: int) -> float:
        return self.played[job_id].true_work - sum(run.work_kept for run in self.played[job_id].runs)

    def _true_end(self, run: RunSnapshot) -> Instant:
        working_seconds = max(1, round(self._true_left(run.job_id) / run.work_per_second))
        return run.start + run.resume_seconds + working_seconds
