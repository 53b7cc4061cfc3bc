"""A frozen planning problem. Time is in slots, work in reference GPU hours (see docs/optimizer.md)."""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

# How far ahead the teams' shares are guaranteed. Later hours are left to later plans.
GUARANTEE_HOURS = 6
# A transfer of up to this many minutes takes no slot.
INSTANT_MINUTES = 1

Purchase = Literal["own", "on_demand", "spot"]
Runs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Limits:
    """The largest scenario that is accepted."""

    jobs: int = 20_000
    pools: int = 500
    slots: int = 1_000


@dataclass(frozen=True)
class Site:
    """`copy_slots` come on top of the time that the data takes at `bandwidth_gbit`. None is no limit."""

    id: str
    copy_slots: int = 0
    copy_price_per_gb: float = 0.0
    bandwidth_gbit: float | None = None


@dataclass(frozen=True)
class Pool:
    """`gpus` and the prices (per GPU hour) hold one entry for each slot; None GPUs are unlimited.

    `opportunity_price` is what an own pool's GPUs are worth to jobs yet to arrive. A job whose workers depend
    on each other has at most `machine_gpus` GPUs there, or at least `spans_from`.
    """

    id: str
    site: str
    gpu_type: str
    memory_gb: float
    speed: float
    platform: str
    purchase: Purchase
    gpus: tuple[int | None, ...]
    price: tuple[float, ...]
    surcharge: float = 0.0
    instance_gpus: int = 1
    can_start: tuple[bool, ...] | None = None
    opportunity_price: tuple[float, ...] | None = None
    machine_gpus: int | None = None
    spans_from: int | None = None


@dataclass(frozen=True)
class Started:
    """The pool and runs of a job that has started. A scenario file calls this `pinned`."""

    pool: str
    runs: Runs
    gpus: int | None = None  # for a job with a choice of sizes


@dataclass(frozen=True)
class PreviousPlacement:
    """The pool and start that an earlier plan gave a job, and the price of changing either."""

    pool: str
    start: int
    move_cost: float


@dataclass(frozen=True)
class PeriodBudget:
    """A cap on rent plus copying from the end of the period before up to slot `end`."""

    end: int
    amount: float


@dataclass(frozen=True)
class Team:
    """`share` and `recent_use` are fractions of the own GPU hours."""

    id: str
    budgets: tuple[PeriodBudget, ...] = ()
    share: float | None = None
    recent_use: float | None = None


@dataclass(frozen=True)
class Job:
    """`max_pauses` is 0 without checkpoints, and `gpus` is 0 for a job that asks for a throughput.

    A job with a `wait_price` (per hour), even one of 0, is costed to its end, past the horizon if need be.
    With `gpu_choices` it gets one of those sizes, and `gpus` is the size at which it needs `work`.
    """

    id: str
    team: str
    kind: str
    release: int
    data_sites: tuple[str, ...]
    gpus: int = 0
    work: float = 0.0
    throughput: float | None = None
    gpu_step: int = 1
    deadline: int | None = None
    due: int | None = None
    priority: int = 3
    urgent: bool = False
    value: float = 0.0
    target: int | None = None
    checkpointable: bool = False
    max_pauses: int = 0
    min_memory_gb: float = 0.0
    cuda_only: bool = False
    own_only: bool = False
    sites: frozenset[str] | None = None
    gpu_types: frozenset[str] | None = None
    pools: frozenset[str] | None = None
    start_at: int | None = None
    start_by: int | None = None
    only_in: Runs | None = None
    data_gb: float = 0.0
    cost_ceiling: float | None = None
    started: Started | None = None
    promised: PreviousPlacement | None = None
    after: tuple[str, ...] = ()
    waited_hours: float | None = None
    wait_price: float | None = None
    unplaced_cost: float = 0.0
    opportunity_share: float = 1.0
    gpu_choices: tuple[int, ...] = ()
    scaling_efficiency: float = 1.0
    independent_workers: bool = False

    @property
    def sizes(self) -> tuple[int, ...]:
        """The GPU counts that it may have, the smallest first."""
        if self.started:
            return (self.started.gpus or self.gpus,)
        return self.gpu_choices or (self.gpus,)


@dataclass(frozen=True)
class Scenario:
    slots: int
    slot_minutes: float
    resume_slots: int
    sites: tuple[Site, ...]
    pools: tuple[Pool, ...]
    jobs: tuple[Job, ...]
    now: int = 0
    rent_budget: float | None = None
    period_budgets: tuple[PeriodBudget, ...] = ()
    name: str = ""
    start: str = ""
    currency: str = ""
    teams: tuple[Team, ...] = ()
    patience_hours: float | None = None

    @property
    def slot_hours(self) -> float:
        return self.slot_minutes / 60

    @cached_property
    def site_by_id(self) -> dict[str, Site]:
        return {site.id: site for site in self.sites}

    @cached_property
    def pool_by_id(self) -> dict[str, Pool]:
        return {pool.id: pool for pool in self.pools}

    @cached_property
    def job_by_id(self) -> dict[str, Job]:
        return {job.id: job for job in self.jobs}

    @property
    def is_priced(self) -> bool:
        """Whether a plan's cost may include waiting or opportunity cost."""
        has_waiting = any(job.wait_price is not None or job.unplaced_cost for job in self.jobs)
        return has_waiting or any(pool.opportunity_price for pool in self.pools)

    def in_order(self, key: Callable[[Job], Any] = lambda job: 0) -> Iterator[Job]:
        """The jobs sorted by `key`, except that each comes after those that it waits for."""
        followers: dict[str, list[int]] = {job.id: [] for job in self.jobs}
        for index, job in enumerate(self.jobs):
            for other in job.after:
                followers[other].append(index)
        blockers = [len(job.after) for job in self.jobs]
        ready = sorted((key(job), index) for index, job in enumerate(self.jobs) if not job.after)
        while ready:
            job = self.jobs[heapq.heappop(ready)[1]]
            yield job
            for index in followers[job.id]:
                blockers[index] -= 1
                if not blockers[index]:
                    heapq.heappush(ready, (key(self.jobs[index]), index))


def without_fairness(scenario: Scenario) -> Scenario:
    """The same scenario with no fair shares and no starvation limit. Budgets and `after` stay."""
    teams = tuple(Team(team.id, team.budgets) for team in scenario.teams)
    return replace(scenario, teams=teams, patience_hours=None)
