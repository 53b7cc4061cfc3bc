"""What would end a waiting outside job sooner, and what that is worth. docs/advice.md has the rules."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from enum import StrEnum

from core.money import to_cents
from core.slots import HOUR, Instant, round_up
from fleet.choices import Purchase
from fleet.snapshot import PoolSnapshot
from planner.engine.rules import efficiency
from planner.scheduling import durations
from planner.scheduling.cluster_queue.forecast import LikelyStart, QueueForecast
from planner.scheduling.cluster_queue.room import REACH, Room, steps_from
from planner.scheduling.cluster_queue.simulation import Stay
from planner.scheduling.cluster_queue.state import Held, Queue, QueuedJob
from planner.scheduling.eligibility import needs_of, suits
from planner.scheduling.run_times import factor_at
from planner.scheduling.snapshot import JobSnapshot, Placement, RunSnapshot, Segment, Snapshot
from planner.scheduling.teams import MonthlyBudgets
from planner.scheduling.waiting import wait_price

# A smaller gain is within the forecast's error, and not worth anyone's trouble.
LEAST_SAVED_SECONDS, LEAST_SAVED_SHARE = 1800, 0.1
SCALING_EFFICIENCY = 0.9
# A job keeps its time limit if this share of such jobs would still end within it.
KEEPS_LIMIT_SHARE = 0.95


class MoveKind(StrEnum):
    SITE = "site"
    GPU_TYPE = "gpu_type"
    FEWER_GPUS = "fewer_gpus"
    RENT = "rent"


@dataclass(frozen=True)
class Move:
    """`saved_seconds` is None for a job that would otherwise not start."""

    kind: MoveKind
    pool_id: int
    gpus: int
    parts: tuple[int, ...]
    start: Instant
    seconds: int
    slowdown: float  # its run time as a multiple of that where it waits
    limit_seconds: int | None
    saved_seconds: int | None
    wait_price: Decimal  # for an hour
    cost: Decimal
    is_advised: bool = False

    @property
    def finish(self) -> Instant:
        return self.start + self.seconds

    @property
    def net_saving(self) -> Decimal | None:
        """What the time is worth, less the cost."""
        if self.saved_seconds is None:
            return None
        return to_cents(self.wait_price * self.saved_seconds / HOUR - self.cost)


@dataclass(frozen=True)
class TeamRules:
    may_rent: bool
    regions: frozenset[str] | None


@dataclass(frozen=True)
class _Subject:
    """`job` has what it needs of another pool. `seconds` is its run time on `pool`, where it waits."""

    job: JobSnapshot
    queue: Queue
    queued: QueuedJob
    stay: Stay | None
    pool: PoolSnapshot
    seconds: float
    start: Instant | None
    wait_price: Decimal

    @property
    def finish(self) -> float:
        return (self.start or self.queue.now + REACH) + self.seconds

    @property
    def nodes(self) -> frozenset[int]:
        return self.queue.node_sets[self.queued.node_set]


@dataclass(frozen=True)
class _Option:
    move: Move
    held: Held
    runs: list[RunSnapshot]
    worth: float


def moves_for(
    snapshot: Snapshot,
    forecasts: Sequence[tuple[Queue, QueueForecast]],
    teams: Mapping[int, TeamRules],
    moved: Collection[int] = (),
) -> dict[int, list[Move]]:
    """By job, its best move of each kind, the best first. Those that were `moved` already get none.

    Jobs choose in the order of what they stand to gain. The GPUs and money of an advised move are not offered
    to another job, so all advice can be followed at once.
    """
    adviser = _Adviser(snapshot, forecasts)
    subjects = [
        subject
        for queue, forecast in forecasts
        for each in zip(queue.waiting, forecast.starts, forecast.cautious.waiting, strict=True)
        if each[0].job_id not in moved and (subject := _subject(snapshot, teams, queue, *each))
    ]
    subjects.sort(key=lambda each: -float(each.wait_price) * (each.finish - each.seconds - snapshot.now))
    return {subject.job.id: adviser.advise(subject) for subject in subjects}


def _subject(
    snapshot: Snapshot,
    teams: Mapping[int, TeamRules],
    queue: Queue,
    queued: QueuedJob,
    likely: LikelyStart | None,
    stay: Stay | None,
) -> _Subject | None:
    job, pools = snapshot.jobs.get(queued.job_id or 0), snapshot.fleet.pools
    if not (job and job.is_external and job.is_waiting and job.team_id in teams) or queued.request.slices:
        return None
    if likely and likely.start < snapshot.now + LEAST_SAVED_SECONDS:
        return None
    nodes = queue.node_sets[queued.node_set] or range(len(queue.nodes))
    accepted = [pools[pk] for pk in sorted({queue.nodes[node].pool_id for node in nodes}) if pk in pools]
    if not accepted:
        return None
    pool = pools.get(likely.pool_id if likely else 0, accepted[0])
    needs = replace(
        job,
        sites=None,
        pinned_pool_id=None,
        own_only=not teams[job.team_id].may_rent,
        regions=teams[job.team_id].regions,
        min_memory_gb=min(each.memory_gb for each in accepted),
        platform=pool.platform,
        num_gpus=queued.traits.gpus,
    )
    seconds = job.work / job.num_gpus / job.named_speed * HOUR
    price = to_cents(Decimal(wait_price(job, snapshot)))
    return _Subject(needs, queue, queued, stay, pool, seconds, likely.start if likely else None, price)


class _Adviser:
    def __init__(self, snapshot: Snapshot, forecasts: Sequence[tuple[Queue, QueueForecast]]) -> None:
        self.snapshot, self.budgets = snapshot, MonthlyBudgets(snapshot)
        self._suiting: dict[object, list[PoolSnapshot]] = {}
        edges, planned = steps_from(snapshot.now), durations.planned_runs(snapshot)
        queued = {job.job_id for queue, _ in forecasts for job in queue.waiting}
        runs = [run for run in (*snapshot.runs, *planned) if run.is_open and run.job_id not in queued]
        unseen = [run for run in runs if not (run.nodes or run.is_dispatched)]
        self.queues = {node.pool_id: each for each in forecasts for node in each[0].nodes}
        self.rooms: dict[int, Room] = {}
        for pool in snapshot.fleet.pools.values():
            if pool.id in self.queues:
                queue, forecast = self.queues[pool.id]
                stays = (*forecast.cautious.running, *filter(None, forecast.cautious.waiting))
                self.rooms[pool.id] = Room.observed(pool, edges, queue, stays, unseen)
            elif not pool.is_observed and pool.purchase != Purchase.SPOT:  # Silent clusters get no jobs.
                self.rooms[pool.id] = Room.planned(pool, edges, runs)

    def advise(self, subject: _Subject) -> list[Move]:
        self._count_own_stay(subject, -1)
        best: dict[MoveKind, _Option] = {}
        for option in self._options(subject):
            if option.move.kind not in best or option.worth > best[option.move.kind].worth:
                best[option.move.kind] = option
        self._count_own_stay(subject, 1)
        options = sorted(best.values(), key=lambda option: -option.worth)
        moves = [option.move for option in options]
        if options and options[0].worth > 0:
            self._take(options[0])
            moves[0] = replace(moves[0], is_advised=True)
        return moves

    def _options(self, subject: _Subject) -> Iterator[_Option]:
        job, request = subject.job, subject.queued.request
        if (needs := needs_of(job)) not in self._suiting:
            pools = (self.snapshot.fleet.pools[pk] for pk in self.rooms)
            self._suiting[needs] = [pool for pool in pools if suits(job, pool, self.snapshot.now)]
        accepted = {subject.queue.nodes[node].pool_id for node in subject.nodes}
        tried: list[tuple[MoveKind, PoolSnapshot, int, tuple[int, ...]]] = []
        for pool in self._suiting[needs]:
            if pool.id not in self.queues or self.queues[pool.id][0] is not subject.queue:
                tried.append(
                    (MoveKind.SITE if pool.is_own else MoveKind.RENT, pool, job.num_gpus, request.parts)
                )
            elif pool.id not in accepted and not request.capped_by:
                tried.append((MoveKind.GPU_TYPE, pool, job.num_gpus, request.parts))
        if subject.pool.id in self.rooms and not request.capped_by:
            smaller = _smaller_sizes(job.num_gpus, request.parts)
            tried += [(MoveKind.FEWER_GPUS, subject.pool, *size) for size in smaller]
        return filter(None, (self._option(subject, *each) for each in tried))

    def _option(
        self, subject: _Subject, kind: MoveKind, pool: PoolSnapshot, gpus: int, parts: tuple[int, ...]
    ) -> _Option | None:
        job, now = subject.job, self.snapshot.now
        speedup = gpus / job.num_gpus * efficiency(gpus, job.num_gpus, SCALING_EFFICIENCY)
        slowdown = subject.pool.speed / pool.speed / speedup
        seconds, limit = math.ceil(subject.seconds * slowdown), _limit(subject, slowdown)
        is_local = pool.site.id == subject.pool.site.id
        notice = 0 if is_local else durations.notice_seconds(job, (), pool, self.snapshot.fleet)
        ready = max(now + notice, pool.unavailable_until)
        least_saved = max(LEAST_SAVED_SECONDS, LEAST_SAVED_SHARE * (subject.finish - now))
        if ready >= (latest := int(subject.finish - least_saved - seconds) + 1):
            return None
        # Slurm lets a job pass others only if its whole time limit fits.
        is_by_limit = pool.id in self.queues and self.queues[pool.id][0].reserves_nodes
        found = self.rooms[pool.id].earliest(
            gpus,
            parts,
            (limit or REACH) if is_by_limit else seconds,
            (ready if pool.id in self.queues else round_up(ready), latest),
            subject.nodes if kind == MoveKind.FEWER_GPUS else None,
        )
        if found is None:
            return None
        start, held = found
        runs = [] if pool.is_own else self._rented_runs(job, pool, start, start + seconds)
        if runs and not (runs[0].tariff and self.budgets.allow(runs)):
            return None
        saved, cost = round(subject.finish - start - seconds), to_cents(durations.spent(runs))
        known = saved if subject.start else None
        move = Move(
            kind, pool.id, gpus, parts, start, seconds, slowdown, limit, known, subject.wait_price, cost
        )
        return _Option(move, held, runs, float(subject.wait_price) * saved / HOUR - float(cost))

    def _rented_runs(
        self, job: JobSnapshot, pool: PoolSnapshot, start: Instant, end: Instant
    ) -> list[RunSnapshot]:
        span = start, round_up(end)
        placement = Placement(
            job.id, job.revision, pool.id, job.num_gpus, start, (span,), (Segment(*span),), True
        )
        return durations.runs_for(placement, job, (), self.snapshot)

    def _take(self, option: _Option) -> None:
        move, room = option.move, self.rooms[option.move.pool_id]
        if option.held:
            room.take_nodes(move.start, move.finish, option.held)
        else:
            room.take(move.start, move.finish, move.gpus)
        self.budgets.spend(option.runs)

    def _count_own_stay(self, subject: _Subject, times: int) -> None:
        if stay := subject.stay:
            now = subject.queue.now
            for pool_id in {subject.queue.nodes[node].pool_id for node, _ in stay.held} & self.rooms.keys():
                self.rooms[pool_id].take_nodes(now + stay.start, now + stay.end, stay.held, times)


def _smaller_sizes(gpus: int, parts: tuple[int, ...]) -> Iterator[tuple[int, tuple[int, ...]]]:
    """A half and a quarter: fewer nodes, or of one node fewer GPUs."""
    for divisor in (2, 4):
        if len(parts) > 1:
            if len(set(parts)) == 1 and (kept := parts[: len(parts) // divisor]):
                yield sum(kept), kept
        elif size := gpus // divisor:
            yield size, (size,) if parts else ()


def _limit(subject: _Subject, slowdown: float) -> int | None:
    """It is kept where it leaves enough room: a longer one makes the job harder to fit in."""
    limit = subject.queued.traits.limit_seconds
    cautious = subject.seconds * slowdown * factor_at(KEEPS_LIMIT_SHARE, subject.job.spread)
    if limit is None or slowdown <= 1 or cautious <= limit:
        return limit
    return math.ceil(limit * slowdown / 60) * 60
