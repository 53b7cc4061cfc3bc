"""What a new or changed job would get in the first plan, worked out on a copy of the snapshot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from core.money import ZERO, to_cents, total
from core.slots import HOUR, Instant
from planner.engine import Job
from planner.scheduling import durations, lateness, rent
from planner.scheduling.construction import construct
from planner.scheduling.occupancy import Rank
from planner.scheduling.scenario_builder import build_problem
from planner.scheduling.scenario_jobs import share_id
from planner.scheduling.snapshot import JobSnapshot, Placement, Snapshot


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


class Trial:
    """A submission, placed as live planning places it. `jobs` is one job, or the blocks of online inference.

    They replace the snapshot's jobs with their ids. `standing` is the plan that the next one starts from.
    """

    def __init__(
        self, snapshot: Snapshot, jobs: Sequence[JobSnapshot], standing: Mapping[int, Placement]
    ) -> None:
        self.snapshot = replace(snapshot, jobs={**snapshot.jobs, **{job.id: job for job in jobs}})
        self.problem = build_problem(self.snapshot)
        self.standing = standing
        self.jobs = [job for job in jobs if self.problem.job_for(job.id)]
        self.plan = construct(self.problem, standing, [job.id for job in self.jobs])
        self.likely = self._estimate()

    def earliest(self) -> Estimate | None:
        """The soonest finish that started jobs, inference and pins leave it."""
        return self._instead(Rank.URGENT, deadline=0, due=None)

    def cheapest(self) -> Estimate | None:
        """The least rent in time, on GPUs that are free."""
        return self._instead(Rank.NOBODY, value=0.0, promised=None)

    def unhurried(self) -> Estimate | None:
        """The least rent at any time, on GPUs that are free."""
        return self._instead(Rank.NOBODY, value=0.0, promised=None, deadline=None, due=None)

    def _instead(self, displaces: Rank, **changes: object) -> Estimate | None:
        job: Job | None = self.problem.job_for(self.jobs[0].id)
        if job is None or job.throughput is not None:
            return None
        before = dict(self.plan.entries)
        if job.id in before:
            self.plan.remove(job.id)
        is_placed = self.plan.take(replace(job, **changes), displaces)  # type: ignore[arg-type]
        found = self._estimate() if is_placed else None
        self.plan.restore(before)
        return found

    def _estimate(self) -> Estimate | None:
        snapshot, placements = self.snapshot, self.plan.placements
        placed = [(job, placements[job.id]) for job in self.jobs if job.id in placements]
        if not placed:
            return None
        shares = [self.problem.shares[share_id(placement, snapshot)] for _, placement in placed]
        rented = [share for share in shares if not share.pool.is_own]
        own_ids = {job.id for job in self.jobs}
        return Estimate(
            pool=", ".join(dict.fromkeys(share.name for share in shares)),
            purchase=(rented or shares)[0].pool.purchase,
            start=placed[0][1].start,
            finish=finish_of(*placed[-1], snapshot),
            cost=to_cents(total(rent.rent_under(job, placement, snapshot) for job, placement in placed)),
            late_seconds=sum(seconds_late(job, placements.get(job.id), snapshot) for job in self.jobs),
            displaces=any(
                pk not in own_ids and self._is_moved(placement, placements.get(pk))
                for pk, placement in self.standing.items()
            ),
            chain_cost=self._chain_cost(placements),
        )

    def _is_moved(self, old: Placement, new: Placement | None) -> bool:
        job = self.snapshot.jobs.get(old.job_id)
        if job is None or not job.is_waiting or old.started or job.revision != old.revision:
            return False
        return new is None or (new.pool_id, new.spans) != (old.pool_id, old.spans)

    def _chain_cost(self, placements: Mapping[int, Placement]) -> Decimal:
        job = self.problem.job_for(self.jobs[0].id)
        earlier = [self.snapshot.jobs[int(link.id)] for link in self.plan.chain_of(job)[:-1]] if job else []
        added = total(
            rent.rent_under(each, placements.get(each.id), self.snapshot)
            - rent.rent_under(each, self.standing.get(each.id), self.snapshot)
            for each in earlier
        )
        return to_cents(max(ZERO, added))


def finish_of(job: JobSnapshot, placement: Placement, snapshot: Snapshot) -> Instant:
    """If the placement stops unfinished, as if the job went on there."""
    if placement.finish is not None:
        return placement.finish
    earlier = snapshot.runs_of(job.id)
    runs = durations.runs_for(placement, job, earlier, snapshot)
    left = durations.work_left(job, [*earlier, *runs])
    return durations.finish_time(runs[-1].end, left, runs[-1].num_gpus * runs[-1].speed / HOUR)


def seconds_late(job: JobSnapshot, placement: Placement | None, snapshot: Snapshot) -> int:
    """Without a placement, the time for which a block of online inference goes unserved."""
    over = [run for run in snapshot.runs_of(job.id) if not run.is_open]
    if placement is None:
        return lateness.seconds_late(job, over, snapshot.now)
    return lateness.seconds_late(job, [*over, *placement.segments], finish_of(job, placement, snapshot))
