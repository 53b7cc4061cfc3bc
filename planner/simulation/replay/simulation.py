"""Plays arrivals under one policy. It plans as each slot begins, and in between jobs take their true time."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from core.slots import FOREVER, HOUR, SLOT, Instant
from planner.engine import Scenario, SlotPlacement, backfill_plan, check, quota_plan
from planner.scheduling import durations
from planner.scheduling.job_bundles import joined
from planner.scheduling.placements import to_placements
from planner.scheduling.scenario_builder import PlanningProblem, build_problem
from planner.scheduling.scenario_pools import Subpool
from planner.scheduling.search import SolveLimits, search
from planner.scheduling.snapshot import JobSnapshot, Placement, RunSnapshot, Segment
from planner.simulation.replay.fleets import SimulatedFleet, size_of
from planner.simulation.replay.workload import Arrival
from planner.states import JobState, RunState

Policy = Callable[[PlanningProblem], Mapping[int, Placement]]
# Limited by iterations and not by the clock, so that a replay repeats exactly.
EFFORT = SolveLimits(0, iterations=500, threads=1, needs_bound=False)


def optimize(problem: PlanningProblem) -> Mapping[int, Placement]:
    return search(problem, EFFORT, problem.snapshot.placements.values()).placements


def _by_rule(plan: Callable[[Scenario], Iterable[SlotPlacement]]) -> Policy:
    def policy(problem: PlanningProblem) -> Mapping[int, Placement]:
        slot_placements = tuple(plan(problem.scenario))
        if violations := check(problem.scenario, slot_placements).violations:
            raise RuntimeError(f"The checker refuses the plan: {violations[0]}")
        return to_placements(problem, slot_placements)

    return policy


POLICIES: dict[str, Policy] = {
    "optimize": optimize,
    "quota": _by_rule(quota_plan),
    "backfill": _by_rule(backfill_plan),
}


@dataclass(frozen=True)
class Played:
    """One job as the planner first saw it, its true work, and its runs."""

    job: JobSnapshot
    true_work: float
    runs: list[RunSnapshot]


class Simulation:
    def __init__(self, world: SimulatedFleet, arrivals: Sequence[Arrival], policy: Policy) -> None:
        self.world, self.policy = world, policy
        teams = {team: pk for pk, team in enumerate(world.homes, start=1)}
        self.played = {
            pk: Played(
                world.job(pk, each, teams[each.team]), each.gpus * each.seconds * world.speed / HOUR, []
            )
            for pk, each in enumerate(arrivals, start=1)
        }
        self.to_come = [played.job for played in reversed(self.played.values())]
        self.jobs: dict[int, JobSnapshot] = {}
        self.placements: Mapping[int, Placement] = {}
        self.queued: list[RunSnapshot] = []
        self.running: dict[int, RunSnapshot] = {}  # by job
        self.stops: list[tuple[Instant, int]] = []
        self.free = Counter[tuple[int, int | None]]()
        self.subpools = [
            Subpool(pool, held) for pool in world.own_pools for held in pool.reservations or [None]
        ]
        for subpool in self.subpools:
            self.free[subpool.pool.id, subpool.reservation_id] = (
                subpool.reservation.num_gpus if subpool.reservation else size_of(subpool.pool)
            )
        self.run_ids = count(1)

    def play(self, end: Instant, on_slot: Callable[[], object]) -> list[Played]:
        for now in range(self.world.empty.now, end, SLOT):
            self._settle(now)
            self._plan(now)
            self._pass_slot(now)
            on_slot()
        self._settle(end)
        for run in self.running.values():
            self.played[run.job_id].runs.append(replace(run, end=end, completes=False))
        return list(self.played.values())

    def _settle(self, now: Instant) -> None:
        """Runs that found no room are given up, and those that outlast their estimates get longer ones."""
        self._follow(now)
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
        snapshot = replace(self.world.empty, now=now, jobs=jobs, runs=runs, placements=self.placements)
        booked = self.policy(build_problem(snapshot))
        self.placements = {
            pk: placement
            for pk, placement in booked.items()
            if placement.prepare > now and not placement.started
        }
        for placement in booked.values():
            if placement.prepare <= now and not placement.started:
                self.queued += self._runs_for(placement)

    def _pass_slot(self, now: Instant) -> None:
        end = now + SLOT
        while now < end:
            self._follow(now)
            self._start_queued(now)
            self._slip_in(now, end)
            ahead = [run.start for run in self.queued if run.start > now]
            now = min(
                [end, *ahead, *(at for at, _ in self.stops[:1]), *(job.release for job in self.to_come[-1:])]
            )

    def _follow(self, now: Instant) -> None:
        while self.to_come and self.to_come[-1].release <= now:
            self.jobs[self.to_come[-1].id] = self.to_come[-1]
            self.to_come.pop()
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

    def _slip_in(self, now: Instant, end: Instant) -> None:
        """Under every policy, a job that should be over within the slot takes GPUs that are idle for it."""
        spare, started = self.free.copy(), self._started()
        for run in joined(run for run in self.queued if run.start < end):
            spare[run.pool_id, run.reservation_id] -= run.num_gpus
        for job in [job for job in self.jobs.values() if job.id not in started] if +spare else ():
            for subpool in self.subpools:
                place, seconds = (
                    (subpool.pool.id, subpool.reservation_id),
                    job.work / job.num_gpus / subpool.pool.speed * HOUR,
                )
                is_theirs = subpool.reservation is None or subpool.reservation.team_id == job.team_id
                is_short = now + seconds <= end and not self.played[job.id].runs
                if (
                    is_short
                    and is_theirs
                    and spare[place] >= job.num_gpus
                    and subpool.pool.site.id in job.data_sites
                ):
                    segments = (Segment(now, now + math.ceil(seconds)),)
                    placement = Placement(
                        job.id,
                        0,
                        subpool.pool.id,
                        job.num_gpus,
                        now,
                        (),
                        segments,
                        True,
                        reservation_id=place[1],
                    )
                    self._start(self._runs_for(placement)[0], now)
                    spare[place] -= job.num_gpus
                    break

    def _start(self, run: RunSnapshot, now: Instant) -> None:
        end = run.end + now - run.start if run.completes else run.end
        run = self.running[run.job_id] = replace(run, state=RunState.RUNNING, start=now, end=end)
        self.free[run.pool_id, run.reservation_id] -= run.num_gpus
        heapq.heappush(
            self.stops, (min(self._true_end(run), FOREVER if run.completes else run.end), run.job_id)
        )

    def _runs_for(self, placement: Placement) -> list[RunSnapshot]:
        runs = durations.runs_for(
            placement, self.jobs[placement.job_id], self.played[placement.job_id].runs, self.world.empty
        )
        return [replace(run, id=next(self.run_ids)) for run in runs]

    def _started(self) -> set[int]:
        return {*self.running, *(run.job_id for run in self.queued)}

    def _true_left(self, job_id: int) -> float:
        return self.played[job_id].true_work - sum(run.work_kept for run in self.played[job_id].runs)

    def _true_end(self, run: RunSnapshot) -> Instant:
        return (
            run.start + run.resume_seconds + max(1, round(self._true_left(run.job_id) / run.work_per_second))
        )
