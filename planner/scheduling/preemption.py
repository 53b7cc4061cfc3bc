"""Stops preemptible jobs: to give their own GPUs to a job that needs them more, or to end their rent."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from core.slots import HOUR, Instant
from planner.scheduling import durations
from planner.scheduling.advance import FOLLOWS_PLAN
from planner.scheduling.deadline_risk import miss_price, miss_probability
from planner.scheduling.dependencies import reachable
from planner.scheduling.immediate_starts import ImmediateStarts
from planner.scheduling.opportunity import cheapest_rent
from planner.scheduling.room import Room
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.snapshot import JobSnapshot, Placement, Rules, RunSnapshot
from planner.scheduling.waiting import wait_price
from planner.states import RunState

# The gain must be this many times what the stopped jobs lose, since they may have to move again.
# That is left out for a job without checkpoints, whose rent would be on demand and for good.
CAUTION = 2.0
# A job that comes home can be preempted again, so it is charged this share of the opportunity price:
# without a deadline, and with one.
HOMECOMING_SHARES = 0.9, 0.6
# No move may leave a job more likely than this to miss its deadline.
LARGEST_RISK = 0.1


@dataclass(frozen=True, eq=False)
class _Victim:
    """A run on own GPUs that may be stopped. Its costs are for each second that it is away."""

    run: RunSnapshot
    seconds_left: int
    has_run_enough: bool
    if_waiting: float
    if_rented: float
    moving: float  # once, for the wait until it goes on rented

    def loss(self, seconds: float, resume: int) -> float:
        """If it gives up its GPUs for that long."""
        away = min(seconds, self.seconds_left) + resume
        return min(self.if_waiting * away, self.moving + self.if_rented * away)


def may_stop_at(run: RunSnapshot, rules: Rules) -> Instant:
    """The minimum run time counts from the end of its restart."""
    return run.start + run.resume_seconds + max(1, rules.min_run_seconds)


def _most_loss(job: JobSnapshot, gain: float) -> float:
    return gain / CAUTION if job.checkpointable or job.own_only else gain


class Preemption:
    def __init__(self, working: WorkingCopy, starts: ImmediateStarts, room: Callable[[int], Room]) -> None:
        self.working, self.starts, self.room = working, starts, room
        self.snapshot, self.now = starts.snapshot, starts.now
        self.resume = self.snapshot.rules.resume_seconds
        jobs = self.snapshot.jobs
        self.stoppable = [
            run
            for run in self.snapshot.runs
            if run.state == RunState.RUNNING and run.completes and (job := jobs.get(run.job_id))
            if job.preemptible and not job.urgent
            if run.is_launched or not run.nodes  # A run that only its scheduler can stop is left alone.
        ]

    def is_entitled(self, job: JobSnapshot) -> bool:
        """Urgent jobs and teams under their guarantee get room at any price."""
        return job.urgent or (job.team_id in self.snapshot.teams and self._spare_gpus(job.team_id) < 0)

    def may_pay(self, job: JobSnapshot, gain: float, short: int) -> bool:
        """A quick test, before any search for room: whether `gain` could pay for `short` more GPUs."""
        if self.is_entitled(job):
            return bool(self._victims)
        if gain <= 0:
            return False
        seconds = (
            durations.work_left(job, self.snapshot.runs_of(job.id)) / job.num_gpus / self._top_speed * HOUR
        )
        return self._least_loss(seconds, max(1, short)) < _most_loss(job, gain)

    def make_room(
        self, job: JobSnapshot, placement: Placement, gain: float
    ) -> tuple[Placement, list[RunSnapshot]] | None:
        """The placement on its nodes, and the runs to stop for it, which are released from the room."""
        most = math.inf if self.is_entitled(job) else _most_loss(job, gain)
        seconds, room = placement.spans[0][1] - self.now, self.room(placement.pool_id)
        short = max(1, room.shortage(placement))
        if self._least_loss(seconds, short) >= most:
            return None
        losses = {each.run.id: each.loss(seconds, self.resume) for each in self._victims_of(job, placement)}
        left = [self.working.runs[run_id] for run_id, loss in losses.items() if loss < most]
        chosen, lost = list[RunSnapshot](), Counter[int]()
        if sum(run.num_gpus for run in left) < short:
            return None
        while not (fits := room.on_nodes(placement, job)) and sum(losses[run.id] for run in chosen) < most:
            short = max(1, room.shortage(placement))
            if not (left := [run for run in left if job.urgent or self._keeps_guarantee(run, job, lost)]):
                break
            run = min(left, key=lambda each: (losses[each.id] / min(short, each.num_gpus), each.id))
            left.remove(run)
            chosen.append(run)
            lost[run.team_id] += run.num_gpus
            room.release(run)
        for run in sorted(chosen, key=lambda each: -losses[each.id]):
            room.release(run, -1)
            if fits and not room.on_nodes(placement, job):  # It is needed.
                room.release(run)
            else:
                chosen.remove(run)
        if sum(losses[run.id] for run in chosen) < most and (found := room.on_nodes(placement, job)):
            return found, chosen
        for run in chosen:
            room.release(run, -1)
        return None

    def stop_for(self, job: JobSnapshot, runs: list[RunSnapshot]) -> None:
        if job.urgent:
            reason = "urgent work"
        elif self.is_entitled(job):
            reason = "a team that is under its guarantee"
        else:
            reason = "a job that would lose more without its GPUs"
        for run in runs:
            self._stop(run, f"It was preempted for {reason}")
        self._victims[:] = [each for each in self._victims if each.run not in runs]

    def bring_home(self, idle: dict[int, int]) -> None:
        """Stop the rented runs that free own GPUs would finish for less. `idle` has those, by pool."""
        most, jobs = max(idle.values(), default=0), self.snapshot.jobs
        rented = (run for run in self.stoppable if run.tariff and run.num_gpus <= most)
        movable = [run for run in rented if self._has_run_enough(run)]
        if not movable:
            return
        for run in self.snapshot.runs:  # Those that are on their way have GPUs waiting for them.
            if run.tariff and run.is_stopping(self.now) and jobs[run.job_id].preemptible:
                self._take_gpus(run, idle)
        savings = {run.id: self._saving_at_home(run) for run in movable}
        for run in sorted(movable, key=lambda each: (-savings[each.id], each.id)):
            if savings[run.id] > 0 and self._take_gpus(run, idle):
                self._stop(run, "It moves back to own GPUs")

    def _take_gpus(self, run: RunSnapshot, idle: dict[int, int]) -> bool:
        """Take room for the rest of a rented run, on own GPUs that are no slower."""
        job = self.snapshot.jobs[run.job_id]
        for subpool in self.starts.subpools_for(job) if run.num_gpus <= max(idle.values()) else ():
            if subpool.speed < run.speed or idle[subpool.pool.id] < run.num_gpus:
                continue
            room, placement = self.room(subpool.pool.id), self.starts.placement_on(job, subpool)
            if placement and (placement := room.on_nodes(placement, job)):
                room.take(placement)
                idle[subpool.pool.id] -= run.num_gpus
                return True
        return False

    def _saving_at_home(self, run: RunSnapshot) -> float:
        job = self.snapshot.jobs[run.job_id]
        home = self.snapshot.fleet.sites[job.data_sites[0]]
        rent = float(run.rent(self.now, run.end))
        share = HOMECOMING_SHARES[job.deadline is not None]
        own = share * run.num_gpus * run.speed * self.starts.price_over(self.now, run.end)
        restart = rent * self.resume / max(1, run.end - self.now)
        delay = self.resume + durations.copy_seconds(job, [run], home, self.snapshot.fleet)
        waiting = wait_price(job, self.snapshot) * delay / HOUR + self._cost_of_risk(run, delay)
        return rent - own - restart - waiting - job.data_gb * float(home.copy_price_per_gb)

    @cached_property
    def _victims(self) -> list[_Victim]:
        notice, jobs = self.starts.margins.notice_for, self.snapshot.jobs
        delays = {run.id: notice(jobs[run.job_id]) + self.resume for run in self.stoppable}
        risks = {
            run.id: self._cost_of_risk(run, delays[run.id]) for run in self.stoppable if run.tariff is None
        }
        own = [run for run in self.stoppable if risks.get(run.id, math.inf) < math.inf]
        own_price = self.starts.price_over(self.now, self.now + 4 * HOUR) / 4 if own else 0
        victims = []
        for run in own:
            job = self.snapshot.jobs[run.job_id]
            waiting, rent = wait_price(job, self.snapshot) / HOUR, self._rent(job) or math.inf
            if_waiting = waiting + own_price * run.work_per_second if self._may_wait(run) else math.inf
            costs = if_waiting, rent * run.work_per_second, waiting * delays[run.id] + risks[run.id]
            victims.append(_Victim(run, run.end - self.now, self._has_run_enough(run), *costs))
        return victims

    def _least_loss(self, seconds: float, short: int) -> float:
        """A lower bound on what the stopped jobs lose if they give up `short` GPUs for that long."""
        gpus, seconds_left, if_waiting, if_rented, moving = self._columns
        away = np.minimum(seconds, seconds_left) + self.resume
        losses = np.minimum(if_waiting * away, moving + if_rented * away)
        return short * float((losses / np.minimum(short, gpus)).min(initial=math.inf))

    @cached_property
    def _columns(self) -> NDArray[np.float64]:
        rows = [
            (each.run.num_gpus, each.seconds_left, each.if_waiting, each.if_rented, each.moving)
            for each in self._victims
        ]
        return np.array(rows, dtype=np.float64).reshape(-1, 5).T

    @cached_property
    def _top_speed(self) -> float:
        return max(pool.speed for pool in self.snapshot.fleet.pools.values())

    def _victims_of(self, job: JobSnapshot, placement: Placement) -> list[_Victim]:
        place = (placement.pool_id, placement.reservation_id, placement.slice_key)
        spared_team = job.team_id if self.is_entitled(job) else None
        return [
            each
            for each in self._victims
            if (each.run.pool_id, each.run.reservation_id, each.run.slice_key) == place
            if job.urgent
            or (
                each.has_run_enough
                and each.seconds_left > 2 * self.resume
                and each.run.team_id != spared_team
            )
        ]

    def _has_run_enough(self, run: RunSnapshot) -> bool:
        return self.now >= may_stop_at(run, self.snapshot.rules)

    def _cost_of_risk(self, run: RunSnapshot, delay: int) -> float:
        """What a move adds to the risk of its deadline, in money. Infinite if it must not move."""
        job = self.snapshot.jobs[run.job_id]
        if job.id in self._awaited_by_deadlines:
            return math.inf
        if job.deadline is None:
            return 0.0
        allowance = self.snapshot.rules.overrun_allowance * job.work / run.work_per_second
        if run.end + delay + allowance > job.deadline or not self.starts.can_surely_rent(job):
            return math.inf
        done = job.work - durations.work_left(job, self.snapshot.runs_of(job.id), self.now)
        before, after = (miss_probability(job, done, at, run.speed) for at in (self.now, self.now + delay))
        return math.inf if after > LARGEST_RISK else (after - before) * miss_price(job, self.snapshot.rules)

    def _may_wait(self, run: RunSnapshot) -> bool:
        """Whether it would still have its margin after a stop. Otherwise it is rented at once."""
        job, margins = self.snapshot.jobs[run.job_id], self.starts.margins
        delay = margins.notice_for(job) + 2 * self.resume
        return job.deadline is None or run.end + delay + margins.seconds(job, run.speed) <= job.deadline

    def _rent(self, job: JobSnapshot) -> float:
        """For an A100 hour of the job. 0 if it cannot be rented."""
        return cheapest_rent(self.starts.rented_pools_for(job), self.now)

    def _stop(self, run: RunSnapshot, cause: str) -> None:
        # A planned run holds its GPUs to the end of a slot, which may be after its work is done.
        if not run.is_dispatched and run.work_by(self.now) >= self.working.work_left(run.job_id):
            self.working.complete(run, self.now, FOLLOWS_PLAN)
            return
        self.working.stop_at(run.job_id, self.now, cause)
        if not run.is_dispatched:  # Of the others the dispatcher tells, once the checkpoint is written.
            self.working.notify(run.job_id, "was paused", f"{cause}. It goes on from its checkpoint.")
            self.working.reasons_to_replan.append("A job stopped at a checkpoint")

    def _keeps_guarantee(self, run: RunSnapshot, job: JobSnapshot, lost: Counter[int]) -> bool:
        """A team never loses guaranteed GPUs to another, so two teams cannot take turns."""
        if run.team_id == job.team_id or run.team_id not in self.snapshot.teams:
            return True
        return self._spare_gpus(run.team_id) >= lost[run.team_id] + run.num_gpus

    def _spare_gpus(self, team_id: int) -> float:
        """The own GPUs that a team holds beyond its guarantee. Negative if it is under that."""
        runs = (run for run in self.working.runs.values() if run.team_id == team_id and run.tariff is None)
        held = sum(run.gpus_held for run in runs if run.is_open and not run.is_stopping(self.now))
        return held - self.snapshot.teams[team_id].share * self.snapshot.own_gpus

    @cached_property
    def _awaited_by_deadlines(self) -> set[int]:
        jobs = self.snapshot.jobs
        due = [job.id for job in jobs.values() if job.after and job.deadline and job.is_waiting]
        return reachable(due, lambda pk: jobs[pk].after if pk in jobs else ())
