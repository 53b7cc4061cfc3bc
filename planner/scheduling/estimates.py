"""What a new or changed job would get in the first plan, worked out on a copy of the snapshot."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

from core.money import ZERO, to_cents, total
from core.slots import HOUR, Instant
from planner.scheduling import durations, rent
from planner.scheduling.construction import construct
from planner.scheduling.deferred_rent import with_rent_deferred
from planner.scheduling.fast_path import start_ready_jobs
from planner.scheduling.finish_range import FinishRange, finish_range
from planner.scheduling.lateness import estimated_delay, estimated_finish
from planner.scheduling.occupancy import Rank
from planner.scheduling.placements import placement_of_runs
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.scenario_builder import build_problem
from planner.scheduling.scenario_jobs import subpool_id
from planner.scheduling.snapshot import JobSnapshot, Placement, Placements, Snapshot

# Takes from a job's cost everything that is not paid.
RENT_ALONE: dict[str, Any] = {"wait_price": 0.0, "opportunity_share": 0.0, "promised": None}


@dataclass(frozen=True)
class Estimate:
    """`cost` is the job's whole rent, and `chain_cost` what it adds to that of the jobs before it."""

    pool: str
    purchase: str
    start: Instant
    finish: Instant
    cost: Decimal
    late_seconds: int
    displaces: bool
    chain_cost: Decimal = ZERO
    finish_range: FinishRange | None = None
    preempts: int = 0  # The running jobs that would be stopped for it.
    gpus: int = 0


class Trial:
    """A submission, placed as live planning places it. `jobs` is one job, or the blocks of online inference.

    They replace the snapshot's jobs with their ids. `previous` is the plan that the next one starts from.
    """

    def __init__(self, snapshot: Snapshot, jobs: Sequence[JobSnapshot], previous: Placements) -> None:
        self.snapshot = replace(snapshot, jobs={**snapshot.jobs, **{job.id: job for job in jobs}})
        self.problem = build_problem(self.snapshot)
        self.previous = previous
        self.jobs = [job for job in jobs if self.problem.job_for(job.id)]
        self.plan = construct(self.problem, previous, [job.id for job in self.jobs])
        self.likely = self._started_at_once() or self._estimate(self._as_planned)

    def earliest(self) -> Estimate | None:
        """The soonest finish that started jobs, inference and pins leave it."""
        return self._instead(Rank.URGENT, deadline=0, due=None)

    def cheapest(self) -> Estimate | None:
        """The least rent in time, on GPUs that are free."""
        return self._instead(Rank.NOBODY, **RENT_ALONE)

    def unhurried(self) -> Estimate | None:
        """The least rent at any time, on GPUs that are free."""
        return self._instead(Rank.NOBODY, deadline=None, due=None, **RENT_ALONE)

    def _instead(self, displaces: Rank, **changes: Any) -> Estimate | None:
        job = self.problem.job_for(self.jobs[0].id)
        if job is None or job.throughput is not None:
            return None
        before = dict(self.plan.entries)
        if job.id in before:
            self.plan.remove(job.id)
        is_placed = self.plan.take(replace(job, **changes), displaces)
        found = self._estimate(self.plan.placements) if is_placed else None
        self.plan.restore(before)
        return found

    @cached_property
    def _as_planned(self) -> Placements:
        return with_rent_deferred(self.plan.problem, self.plan.placements)

    def _started_at_once(self) -> Estimate | None:
        """What the fast path gives it, on its submission or else after its first plan."""
        if len(self.jobs) != 1 or (job := self.jobs[0]).throughput is not None:
            return None
        waiting = {(each.id, each.revision) for each in self.snapshot.jobs.values() if each.is_waiting}
        passes = (self.previous, waiting - {(job.id, job.revision)}), (self._as_planned, waiting)
        for placements, considered in passes if not self.snapshot.rules.review_first else ():
            working = WorkingCopy(replace(self.snapshot, placements=placements))
            start_ready_jobs(working, considered, only=job.id)
            if runs := working.open_runs_of(job.id):
                begun = replace(placement_of_runs(job, runs), started=False)
                found = self._estimate({**placements, job.id: begun})
                stopped = {working.runs[each.run_id].job_id for each in working.steps} - {job.id}
                displaces = not stopped and bool(working.reasons_to_replan)
                return found and replace(found, displaces=found.displaces or displaces, preempts=len(stopped))
        return None

    def _estimate(self, placements: Placements) -> Estimate | None:
        snapshot = self.snapshot
        placed = [(job, placements[job.id]) for job in self.jobs if job.id in placements]
        if not placed:
            return None
        subpools = [self.problem.subpools[subpool_id(placement, snapshot)] for _, placement in placed]
        rented = [subpool for subpool in subpools if not subpool.pool.is_own]
        own_ids = {job.id for job in self.jobs}
        return Estimate(
            pool=", ".join(dict.fromkeys(subpool.name for subpool in subpools)),
            purchase=(rented or subpools)[0].pool.purchase,
            start=placed[0][1].start,
            finish=estimated_finish(*placed[-1], snapshot),
            cost=to_cents(total(rent.rent_under(job, placement, snapshot) for job, placement in placed)),
            late_seconds=sum(estimated_delay(job, placements.get(job.id), snapshot) for job in self.jobs),
            displaces=any(
                pk not in own_ids and self._is_moved(placement, placements.get(pk))
                for pk, placement in self.previous.items()
            ),
            chain_cost=self._chain_cost(placements),
            finish_range=self._finish_range(*placed[-1]),
            gpus=max(placement.num_gpus for _, placement in placed),
        )

    def _finish_range(self, job: JobSnapshot, placement: Placement) -> FinishRange | None:
        speed = durations.speed_on(self.snapshot.fleet.pools[placement.pool_id], placement)
        seconds = job.at_size(placement.num_gpus).work / placement.num_gpus / speed * HOUR
        finish = estimated_finish(job, placement, self.snapshot)
        return finish_range(placement.start, finish, seconds, job.spread, self.snapshot.now)

    def _is_moved(self, old: Placement, new: Placement | None) -> bool:
        job = self.snapshot.jobs.get(old.job_id)
        if job is None or not old.is_valid_for(job):
            return False
        return new is None or (new.pool_id, new.spans) != (old.pool_id, old.spans)

    def _chain_cost(self, placements: Placements) -> Decimal:
        job = self.problem.job_for(self.jobs[0].id)
        earlier = [self.problem.job_snapshot(link.id) for link in self.plan.chain_of(job)[:-1]] if job else []
        added = total(
            rent.rent_under(each, placements.get(each.id), self.snapshot)
            - rent.rent_under(each, self.previous.get(each.id), self.snapshot)
            for each in earlier
        )
        return to_cents(max(ZERO, added))
