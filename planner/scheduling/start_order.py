"""Which waiting job gets free GPUs first between plans, and whose planned start no other may delay."""

from functools import cached_property

from core.slots import HOUR
from planner.scheduling import durations
from planner.scheduling.dependencies import in_chains
from planner.scheduling.immediate_starts import ImmediateStarts
from planner.scheduling.owners import in_owners_turns
from planner.scheduling.snapshot import JobSnapshot, Placement
from planner.scheduling.waiting import wait_price

# A job with this share of a pool's GPUs keeps its planned start, or smaller ones would pass it for ever.
LARGE_SHARE = 0.03
# In the order of starts, an A100 hour of rent that own GPUs would save counts as this much waiting cost.
SPOT_URGENCY, ON_DEMAND_URGENCY = 0.7, 1.5
# A job with a deadline counts half while its latest safe start is this far off.
HALF_URGENCY_SECONDS = 2 * HOUR


class StartOrder:
    def __init__(self, starts: ImmediateStarts) -> None:
        self.starts, self.snapshot, self.now = starts, starts.snapshot, starts.now
        self._slacks: dict[int, float] = {}

    @cached_property
    def chained(self) -> set[int]:
        return in_chains(self.snapshot.jobs.values())

    def sorted(self, jobs: list[JobSnapshot]) -> list[JobSnapshot]:
        return in_owners_turns(sorted(jobs, key=self._turn), self.snapshot)

    def _turn(self, job: JobSnapshot) -> tuple[float, ...]:
        """Urgent jobs, those that are owed GPUs, and then those that gain most from each GPU hour."""
        urgency = SPOT_URGENCY if job.checkpointable or job.own_only else ON_DEMAND_URGENCY
        if job.deadline:
            urgency /= 1 + self._slack(job) / HALF_URGENCY_SECONDS
        gain = wait_price(job, self.snapshot) / max(1e-6, self._work_left(job)) + urgency
        return not job.urgent, not self._is_owed(job), -gain, job.id

    def keeps_its_start(self, job: JobSnapshot, placement: Placement) -> bool:
        """For a job that could start now, and is planned on own GPUs for later."""
        if job.urgent or job.window or job.pinned_pool_id or placement.bundle or job.id in self.chained:
            return True
        size = self.snapshot.fleet.pools[placement.pool_id].largest_size(self.now) or 0
        if job.num_gpus >= LARGE_SHARE * size or self._is_owed(job):
            return True
        return job.deadline is not None and not (self._slack(job) > HOUR and self.starts.can_surely_rent(job))

    def _work_left(self, job: JobSnapshot) -> float:
        return durations.work_left(job, self.snapshot.runs_of(job.id))

    def _slack(self, job: JobSnapshot) -> float:
        """The seconds until its latest safe start."""
        if job.id not in self._slacks:
            seconds = self._work_left(job) / job.num_gpus / self.starts.speed * HOUR
            self._slacks[job.id] = max(0, self.starts.safe_finish(job) - seconds - self.now)
        return self._slacks[job.id]

    def _is_owed(self, job: JobSnapshot) -> bool:
        """Whether its team is under its fair share, or it has passed the starvation limit."""
        team, limit = self.snapshot.teams.get(job.team_id), self.snapshot.rules.patience_hours
        is_starved = limit and job.deadline is None and self.now - job.release >= limit * HOUR
        return bool(is_starved or (team and team.recent_use < team.share))
