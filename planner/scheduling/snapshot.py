"""Jobs, runs and the plan as plain, frozen values. Times are instants, work is reference GPU hours."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, Self, TypeVar
from zoneinfo import ZoneInfo

from core.money import ZERO, format_money, to_cents, total
from core.slots import HOUR, Instant, to_datetime
from core.text import count, moment
from fleet.snapshot import Fleet
from fleet.tariff import Tariff
from planner.engine.rules import efficiency
from planner.scheduling.demand import Demand
from planner.states import OPEN_JOB_STATES, OPEN_RUN_STATES, JobState, RunState, Trust

T = TypeVar("T")
Span = tuple[Instant, Instant]
RackShares = tuple[tuple[int, int], ...]  # (rack id, GPUs on it)
Places = tuple[tuple[int, ...], ...]  # (node id, GPUs on it), or (node id, 1, GPU, slice of that kind)
_WAITING = JobState.WAITING  # Asked for very often, and an enum's members are slow to look up.


class SliceKey(NamedTuple):
    """Names a kind of slice."""

    shared_nodes_id: int
    name: str


@dataclass(frozen=True)
class Rules:
    resume_seconds: int = 900
    max_pauses: int = 1
    move_price: float = 0.0  # per GPU
    saving_threshold: float = 0.0  # for a new plan when no fact has changed
    overrun_allowance: float = 0.0  # a share of a job's run time
    wait_price: float = 1.0  # for each job and hour
    wait_value_share: float = 1.0  # of the value of a job's work, for each day
    min_run_seconds: int = 1800  # before a preemptible job is stopped
    daily_rent_budget: Decimal | None = None
    approval_above: Decimal | None = None
    review_first: bool = False
    launches_stopped: bool = False
    has_rent_limit: bool = True  # set by an admin; without one, nothing is launched on rented pools
    aging_per_day: float = 0.0  # a share of a waiting experiment's value
    patience_hours: float | None = None
    # The most that one plan holds.
    max_jobs: int | None = None
    max_pools: int | None = None
    max_slots: int | None = None


@dataclass(frozen=True)
class Month:
    start: Instant
    end: Instant
    limit: Decimal
    spent_earlier: Decimal  # by jobs that the snapshot does not have


@dataclass(frozen=True)
class TeamSnapshot:
    """`share` and `recent_use` are parts of the own GPU hours. `months` are this one and the next."""

    id: int
    slug: str
    share: float
    recent_use: float
    months: tuple[Month, ...]  # empty without a budget
    jobs: tuple[int, ...]  # with runs in the snapshot that it pays for


class Scaling(NamedTuple):
    """A job's choice of sizes. Its estimate is for `stated_gpus`, and `efficiency` is that of a doubling."""

    choices: tuple[int, ...]
    efficiency: float
    stated_gpus: int


class QueuedStart(NamedTuple):
    """Where and when a scheduler will likely start an outside job. None: that is not known."""

    start: Instant | None
    pool_id: int | None


@dataclass(frozen=True)
class JobSnapshot:
    """`revision` rises whenever an earlier plan's answer for the job stops being valid.

    `work` is what it needs on `num_gpus`. Both change when a job with a choice of sizes gets one.
    """

    id: int
    name: str
    team_id: int
    team: str
    kind: str
    release: Instant
    data_sites: tuple[int, ...]
    state: str = JobState.WAITING
    revision: int = 0
    parent_id: int | None = None
    postponed_seconds: int = 0  # Added to `release` by a declined start or a failed launch.
    num_gpus: int = 0
    work: float = 0.0  # as expected, which may differ from what its team has estimated
    spread: float = 0.0  # The deviation of the logarithm of its run time. 0: the run time is certain.
    throughput: float | None = None
    gpu_step: int = 1
    deadline: Instant | None = None
    priority: int = 3
    urgent: bool = False
    value: float = 0.0
    checkpointable: bool = False
    preemptible: bool = False
    checkpoint_seconds: int = 1800
    min_memory_gb: int = 0
    platform: str = ""
    own_only: bool = False
    sites: frozenset[int] | None = None
    window: str = ""  # weekly hours, outside which it does not run
    data_gb: float = 0.0
    cost_ceiling: Decimal | None = None
    pinned_pool_id: int | None = None
    pinned_start: Instant | None = None
    declined_pools: frozenset[int] = frozenset()
    approved_rent: Decimal = ZERO
    closed: Instant | None = None
    is_external: bool = False  # It was submitted straight to a scheduler.
    has_command: bool = False  # So a back end can start it.
    has_image: bool = False
    avoids_spot: bool = False
    hard_deadline: bool = False
    gpu_share: float | None = None  # of the compute of a GPU of `named_speed`
    named_speed: float = 1.0
    needs_isolation: bool = False
    is_set_aside: bool = False  # Planning failed with it.
    after: tuple[int, ...] = ()
    awaits: frozenset[int] = frozenset()  # Those of them that had not completed when it was read.
    held_by: str = ""  # About one of them that never will, and is not in the snapshot.
    scaling: Scaling | None = None
    is_sized: bool = False  # It has had one of its sizes, and keeps it.
    independent_workers: bool = False
    regions: frozenset[str] | None = None
    owner_id: int = 0
    max_gpus: int | None = None  # for all its owner's jobs in its team
    max_running: int | None = None  # of its group's jobs
    queued: QueuedStart | None = None
    checkpoint_location: str = ""  # Empty: under the storage root of the connection that launches it.
    storage_root_id: int | None = None  # Only connections with that root reach its checkpoints.

    @property
    def sizes(self) -> tuple[int, ...]:
        """The GPU counts that it may get, the smallest first."""
        if self.scaling is None or self.is_sized:
            return (self.num_gpus,)
        choices = self.scaling.choices
        return tuple(size for size in choices if size <= (self.max_gpus or size)) or choices[:1]

    def at_size(self, num_gpus: int) -> "JobSnapshot":
        """The job with that one of its sizes."""
        if self.scaling is None:
            return self
        work = self.work / efficiency(num_gpus, self.num_gpus, self.scaling.efficiency)
        return replace(self, num_gpus=num_gpus, work=work, is_sized=True)

    @property
    def is_capped(self) -> bool:
        """Whether a limit on what runs at once applies to it."""
        return bool(self.max_gpus or (self.max_running and self.parent_id))

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_JOB_STATES

    @property
    def is_waiting(self) -> bool:
        return self.state == _WAITING


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """The part of its pool that a run or a placement has: a reservation, a slice, or neither."""

    reservation_id: int | None = None
    shared_nodes_id: int | None = None
    slice: str = ""
    gpu_share: float = 1.0

    @property
    def slice_key(self) -> SliceKey | None:
        return SliceKey(self.shared_nodes_id or 0, self.slice) if self.slice else None

    @property
    def has_outside_slice(self) -> bool:
        """Such slices belong to no group. Their nodes' reports already take them out of the capacity."""
        return bool(self.slice) and self.shared_nodes_id is None

    def allocation(self) -> dict[str, Any]:
        """These fields alone, to copy between placements and runs."""
        return {name: getattr(self, name) for name in Allocation.__annotations__}


@dataclass(frozen=True)
class RunSnapshot(Allocation):
    """One unbroken stretch of a job on a pool. Until the run is over, `end` is what is expected."""

    id: int
    job_id: int
    pool_id: int
    num_gpus: int
    speed: float
    prepare: Instant  # when copying or the pool's lead time begins
    start: Instant
    end: Instant
    completes: bool
    state: str = RunState.QUEUED
    resume_seconds: int = 0
    racks: RackShares = ()
    nodes: RackShares = ()  # by node id, where a scheduler has said
    tariff: Tariff | None = None
    copy_cost: Decimal = ZERO
    copied_gb: float = 0.0
    work_kept: float = 0.0
    work_lost: float = 0.0
    trust: str = Trust.ASSUMED
    end_confirmed: bool = False
    is_launched: bool = False  # gpuplan starts and ends it, so the clock does neither.
    placed: Places = ()  # as planned
    team_id: int = 0  # Who pays. It stays when the job moves to another team.

    @property
    def has_begun(self) -> bool:
        return self.is_dispatched or self.state not in (RunState.QUEUED, RunState.PROVISIONING)

    @property
    def gpus_held(self) -> float:
        """A slice counts as its fraction."""
        return self.num_gpus * self.gpu_share if self.slice else self.num_gpus

    @property
    def is_dispatched(self) -> bool:
        """It has been handed to its back end, and only a confirmed release closes it."""
        return self.is_launched and self.is_open and self.trust == Trust.CONFIRMED

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_RUN_STATES

    @property
    def work_per_second(self) -> float:
        return self.num_gpus * self.speed / HOUR

    def is_stopping(self, now: Instant) -> bool:
        """It writes its last checkpoint, with its end kept a second ahead. Others may queue for its GPUs."""
        return self.end <= now + 1 and not self.completes and self.is_dispatched

    def work_by(self, at: Instant) -> float:
        """The work that counts towards the job by `at`; what an interruption lost does not."""
        done = self.work_per_second * max(0, min(at, self.end) - self.start - self.resume_seconds)
        if self.is_open:
            return done
        return self.work_kept if at >= self.end else min(done, self.work_kept)

    def gpu_hours(self, start: Instant, end: Instant) -> float:
        return self.gpus_held * max(0, min(end, self.end) - max(start, self.start)) / HOUR

    def rent(self, start: Instant, end: Instant) -> Decimal:
        if self.tariff is None:
            return ZERO
        rent = self.tariff.cost(self.num_gpus, max(start, self.start), min(end, self.end))
        if start <= self.start < end:
            rent += self.tariff.top_up(self.num_gpus, self.start, self.end)
        return rent

    def copying(self, start: Instant, end: Instant) -> Decimal:
        return self.copy_cost if start <= self.start < end else ZERO

    def cost_between(self, start: Instant, end: Instant) -> Decimal:
        return self.rent(start, end) + self.copying(start, end)

    @property
    def cost(self) -> Decimal:
        return self.rent(self.start, self.end) + self.copy_cost


class Revised(Protocol):
    """A job, as a database row or in a snapshot."""

    @property
    def state(self) -> str: ...

    @property
    def revision(self) -> int: ...


@dataclass(frozen=True)
class Segment:
    start: Instant
    end: Instant
    racks: RackShares = ()
    placed: Places = ()


@dataclass(frozen=True)
class Placement(Allocation):
    """A plan's answer for one job, in real time, with the part that lies past the horizon.

    `spans` is what the optimizer set aside. `segments` ends when the work does, which is sooner for a job
    that resumes on slow GPUs, since the scenario allows for its restart at the speed of the fastest.
    """

    job_id: int
    revision: int
    pool_id: int
    num_gpus: int
    prepare: Instant
    spans: tuple[Span, ...]
    segments: tuple[Segment, ...]
    completes: bool
    cost: Decimal = ZERO
    started: bool = False
    bundle: int | None = None  # The first of the short jobs that share its GPUs.
    reason: str = ""  # Why it is rented. Stored, since that cannot be worked out once it has started.
    is_pinned: bool = False  # A planner chose its start. The job forgets that once it is queued.
    whole_rent: Decimal = ZERO  # Set when the plan is stored. `cost` is only that of `segments`.

    @property
    def start(self) -> Instant:
        return self.segments[0].start

    @property
    def finish(self) -> Instant | None:
        return self.segments[-1].end if self.completes else None

    def places_at(self, start: Instant, default: Places = ()) -> Places:
        """The nodes of the segment that starts then."""
        return next((segment.placed for segment in self.segments if segment.start == start), default)

    def is_valid_for(self, job: Revised) -> bool:
        """Whether the job still waits to follow it. One made for a started job only describes its runs."""
        return job.state == JobState.WAITING and job.revision == self.revision and not self.started

    def to_json(self) -> dict[str, Any]:
        """In stored plans, segments are called "legs" and a bundle is a "lane"."""
        row: dict[str, Any] = vars(self) | {"cost": str(self.cost), "whole_rent": str(self.whole_rent)}
        row["legs"] = [[each.start, each.end, each.racks, each.placed] for each in row.pop("segments")]
        row["lane"] = row.pop("bundle")
        return row

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        fields: dict[str, Any] = row | {"spans": pairs(row["spans"]), "cost": Decimal(row["cost"])}
        fields["segments"] = tuple(
            Segment(start, end, pairs(racks), places(placed))
            for start, end, racks, placed in fields.pop("legs")
        )
        fields["bundle"] = fields.pop("lane", None)
        # Plans of the last release have no whole rent.
        fields["whole_rent"] = Decimal(row.get("whole_rent", row["cost"]))
        return cls(**fields)


def pairs(rows: list[list[int]]) -> tuple[tuple[int, int], ...]:
    return tuple((first, second) for first, second in rows)


def places(rows: list[list[int]]) -> Places:
    return tuple(map(tuple, rows))


Placements = Mapping[int, Placement]  # by job id


class Sized(Protocol):
    """A placement or a run, as a database row or in a snapshot."""

    @property
    def num_gpus(self) -> int: ...

    @property
    def slice(self) -> str: ...


def size_in_words(held: Sized) -> str:
    if held.slice and held.num_gpus > 1:
        return f"{held.num_gpus:,} × {held.slice}"
    return f"a {held.slice} slice" if held.slice else count(held.num_gpus, "GPU")


@dataclass(frozen=True)
class Approval:
    """The whole rents that are approved together, by job."""

    rents: Mapping[int, Decimal]

    @cached_property
    def amount(self) -> Decimal:
        return to_cents(total(self.rents.values()))


@dataclass(frozen=True)
class Snapshot:
    """The open jobs with all their runs, the day's other runs, and the current plan's placements by job."""

    now: Instant
    zone: ZoneInfo
    currency: str
    rules: Rules
    fleet: Fleet
    jobs: Mapping[int, JobSnapshot]
    runs: tuple[RunSnapshot, ...] = ()
    placements: Placements = field(default_factory=dict)
    teams: Mapping[int, TeamSnapshot] = field(default_factory=dict)
    late_in_plan: frozenset[int] = frozenset()  # It decides for the jobs whose finish is not known.
    demand: Demand | None = None  # of the jobs that have yet to arrive
    # By job, the rent that the plan expects past its horizon for those that it does not place.
    later_rents: Mapping[int, Decimal] = field(default_factory=dict)
    # By team and user, the members' limits on rent, for this month and the next.
    member_months: Mapping[tuple[int, int], tuple[Month, ...]] = field(default_factory=dict)

    def once(self, derive: Callable[["Snapshot"], T]) -> T:
        """What `derive` makes of the snapshot, which is worked out only the first time."""
        if derive not in self._derived:
            self._derived[derive] = derive(self)
        found: T = self._derived[derive]
        return found

    @cached_property
    def _derived(self) -> dict[object, Any]:
        return {}

    def has_monthly_budget(self, job: JobSnapshot) -> bool:
        """Whether its team's rent or its owner's is limited."""
        team = self.teams.get(job.team_id)
        return bool(team and team.months) or (job.team_id, job.owner_id) in self.member_months

    @cached_property
    def _runs_by_job(self) -> dict[int, list[RunSnapshot]]:
        by_job = defaultdict(list)
        for run in sorted(self.runs, key=attrgetter("start")):
            by_job[run.job_id].append(run)
        return by_job

    @cached_property
    def approvals_by_group(self) -> dict[int, Approval]:
        """A cache for `rent.approval_for`, since each of a sweep's jobs asks for the same sum."""
        return {}

    @cached_property
    def own_gpus(self) -> int:
        return sum(pool.largest_size(self.now) or 0 for pool in self.fleet.pools.values() if pool.is_own)

    @cached_property
    def usual_speed(self) -> float:
        """That of the largest own pool."""
        own = [pool for pool in self.fleet.pools.values() if pool.is_own]
        return max(own, key=lambda pool: pool.largest_size(self.now) or 0).speed if own else 1.0

    def runs_of(self, job_id: int) -> list[RunSnapshot]:
        return self._runs_by_job.get(job_id, [])

    def open_runs_of(self, job_id: int) -> list[RunSnapshot]:
        return [run for run in self.runs_of(job_id) if run.is_open]

    def placement_of(self, job: JobSnapshot) -> Placement | None:
        """The placement that a waiting job will follow."""
        placement = self.placements.get(job.id)
        if placement and placement.is_valid_for(job) and placement.pool_id in self.fleet.pools:
            return placement
        return None

    def when(self, at: Instant, *, with_date: bool = False) -> str:
        """A time in words, such as "today 14:15". A sentence that is stored needs it `with_date`."""
        return moment(to_datetime(at), None if with_date else to_datetime(self.now), zone=self.zone)

    def money(self, amount: Decimal | float) -> str:
        return format_money(amount, self.currency)
