"""A discrete-event simulation of a queue under a rule. Jobs start to the second, and are never preempted."""

import heapq
import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from core.slots import FOREVER, HOUR, Instant
from fleet.choices import Purchase
from fleet.snapshot import PoolSnapshot, ReservationSnapshot
from planner.scheduling import durations
from planner.scheduling.eligibility import suits
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.snapshot import JobSnapshot, Placement, RunSnapshot, Segment
from planner.simulation.replay.baselines import Rule
from planner.simulation.replay.fleets import SimulatedFleet, size_of
from planner.simulation.replay.outcome import SimulatedJob
from planner.simulation.replay.workload import Arrival
from planner.states import RunState

# As in Slurm, a pass looks only at the head of a long queue.
QUEUE_DEPTH = 500
UNLIMITED = 10**9


@dataclass(eq=False)
class _Partition:
    """A pool, or one team's quota in it. `running` has the runs by job, with their expected ends."""

    pool: PoolSnapshot
    quota: ReservationSnapshot | None
    used: int = 0
    running: dict[int, RunSnapshot] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.own_gpus = (self.quota.num_gpus if self.quota else size_of(self.pool)) * self.pool.is_own
        self.costs_nothing = not any(offer.price_per_gpu_hour for offer in self.pool.offers)

    def room(self, at: Instant) -> int:
        if self.own_gpus:
            return self.own_gpus - self.used
        sizes = (offer.max_gpus or UNLIMITED for offer in self.pool.offers if offer.start <= at < offer.end)
        return next(sizes, 0) - self.used

    def admits(self, job: JobSnapshot, now: Instant) -> bool:
        if self.quota and (self.quota.team_id != job.team_id or self.quota.num_gpus < job.num_gpus):
            return False
        return suits(job, self.pool, now)


class _Profile:
    """A partition's free GPUs from now on, going by the estimates."""

    def __init__(self, partition: _Partition, now: Instant) -> None:
        freed = Counter({now: partition.room(now)})
        for run in partition.running.values():
            freed[run.end if run.end > now else durations.overrun_end(run, now)] += run.num_gpus
        self.times = sorted(freed)
        self.free = list(accumulate(freed[at] for at in self.times))

    def first_start(self, gpus: int, seconds: int) -> Instant:
        start = FOREVER
        for at, free in zip(self.times, self.free, strict=True):
            if at >= start + seconds:
                break
            start = FOREVER if free < gpus else min(start, at)
        return start

    def reserve(self, start: Instant, gpus: int, seconds: int) -> None:
        last = bisect_left(self.times, start + seconds)
        if self.times[last : last + 1] != [start + seconds]:
            self.times.insert(last, start + seconds)
            self.free.insert(last, self.free[last - 1])
        for index in range(bisect_left(self.times, start), last):
            self.free[index] -= gpus


@dataclass(eq=False)
class _Queued:
    """A waiting job. `held` has the seconds for which it expects to hold each partition that is free."""

    played: SimulatedJob
    gpus: int
    held: dict[_Partition, int]
    rentals: list[_Partition]
    order: tuple[float, ...]


class RuleSimulator:
    """Finds once where each job may run, and then plays any number of rules."""

    def __init__(self, simulated: SimulatedFleet, arrivals: Sequence[Arrival]) -> None:
        self.simulated, self.empty = simulated, simulated.empty
        pools = self.empty.fleet.pools.values()
        self.partitions = [_Partition(pool, quota) for pool in pools for quota in pool.reservations or [None]]
        self.jobs = {pk: simulated.job(pk, each) for pk, each in enumerate(arrivals, start=1)}
        self.true_work = {pk: simulated.true_work(each) for pk, each in enumerate(arrivals, start=1)}
        self.suitable = {
            pk: [each for each in self.partitions if each.admits(job, self.empty.now)]
            for pk, job in self.jobs.items()
        }

    def play(self, rule: Rule, until: Instant) -> list[SimulatedJob]:
        """The jobs with their runs. One that is running at `until` is cut off there."""
        self.rule = rule
        self.played = {pk: SimulatedJob(job, self.true_work[pk], []) for pk, job in self.jobs.items()}
        self.queue: list[_Queued] = []
        self.waiting: dict[int, _Queued] = {}
        self.overdue: dict[int, _Queued] = {}  # to be rented as soon as something is on offer
        self.stops: list[tuple[Instant, int, int]] = []  # with the job, and the index of its partition
        self.timers = [(offer.start, 0) for each in self.partitions for offer in each.pool.offers]
        self.timers = sorted(timer for timer in self.timers if timer[0] > self.empty.now)
        for partition in self.partitions:
            partition.used, partition.running = 0, {}
        future = [(job.release, pk) for pk, job in self.jobs.items()]
        heapq.heapify(future)
        while future or self.stops or (self.waiting and self.timers):
            if (now := min(events[0][0] for events in (future, self.stops, self.timers) if events)) > until:
                break
            has_changed = False
            while self.stops and self.stops[0][0] <= now:
                _, pk, index = heapq.heappop(self.stops)
                self._stop(self.played[pk], self.partitions[index], now)
                has_changed = True
            while future and future[0][0] <= now:
                self._enqueue(self.played[heapq.heappop(future)[1]], now)
                has_changed = True
            while self.timers and self.timers[0][0] <= now:
                if queued := self.waiting.get(pk := heapq.heappop(self.timers)[1]):
                    self.overdue[pk] = queued
                has_changed |= queued is not None or not pk
            if has_changed and now < until:
                self._backfill(now)
                for queued in list(self.overdue.values()):
                    self._rent(queued, now)
        for run in (run for each in self.partitions for run in each.running.values() if run.start < until):
            self.played[run.job_id].runs.append(replace(run, end=until, completes=False))
        return list(self.played.values())

    def _enqueue(self, played: SimulatedJob, now: Instant) -> None:
        job, rule = played.job, self.rule
        free = [each for each in self.suitable[job.id] if each.costs_nothing]
        if rule.home_only:
            free = [each for each in free if each.pool.is_own and each.pool.site.id == job.data_sites[0]]
        held = {each: self._notice(played, each) + self._seconds(played, each) for each in free}
        rentals = [each for each in self.suitable[job.id] if not each.costs_nothing]
        size = job.work if rule.smallest_first else bool(rule.longest_wait and not rentals)
        soonest_done = dict(sorted(held.items(), key=lambda item: item[1]))
        queued = self.waiting[job.id] = _Queued(played, job.num_gpus, soonest_done, rentals, (size, job.id))
        if held:
            insort(self.queue, queued, key=lambda each: each.order)
        if rentals and (rent_at := self._rent_at(queued) if held else now) < FOREVER:
            heapq.heappush(self.timers, (max(now, math.ceil(rent_at)), job.id))

    def _rent_at(self, queued: _Queued) -> float:
        played, job, rule = queued.played, queued.played.job, self.rule
        gpu_hours = job.work / self.simulated.speed
        at = job.release + HOUR * (rule.timer_hours + rule.starburst_factor * gpu_hours)
        if job.deadline is None:
            return at
        needed = max(self._safe_seconds(played, each) for each in queued.rentals)
        return job.deadline - needed if rule.uses_slack else min(at, job.deadline - needed)

    def _backfill(self, now: Instant) -> None:
        rule, profiles, reserved = self.rule, dict[_Partition, _Profile](), 0
        room = {each: each.room(now) for each in self.partitions if each.costs_nothing}
        most = max(room.values())
        for queued in self.queue[:QUEUE_DEPTH]:
            looks_ahead = rule.longest_wait and queued.rentals
            if not (most or looks_ahead):
                break
            if queued.gpus > most and reserved >= rule.reservations and not looks_ahead:
                continue
            for partition, seconds in queued.held.items():
                profile = profiles.get(partition)
                if room[partition] < queued.gpus or (
                    profile and profile.first_start(queued.gpus, seconds) > now
                ):
                    continue
                if not self._is_too_slow(queued, partition, now) and self._start(queued, partition, now):
                    if profile:
                        profile.reserve(now, queued.gpus, seconds)
                    room[partition] -= queued.gpus
                    most = max(room.values())
                    break
            else:
                if looks_ahead or (reserved < rule.reservations and queued.played.job.id not in self.overdue):
                    reserved += self._reserve(queued, profiles, now)

    def _reserve(self, queued: _Queued, profiles: dict[_Partition, _Profile], now: Instant) -> bool:
        """Reserve the job's first free start, unless the rule would rather rent it."""
        profiles |= {each: _Profile(each, now) for each in queued.held if each not in profiles}
        starts = {each: profiles[each].first_start(queued.gpus, held) for each, held in queued.held.items()}
        partition = min(starts, key=starts.__getitem__)
        start, seconds = starts[partition], queued.held[partition]
        if self.rule.longest_wait and queued.rentals:
            is_late = start + seconds > (queued.played.job.deadline or FOREVER)
            if (is_late or start > now + self.rule.longest_wait) and self._rent(queued, now):
                return False
            if now < start < FOREVER and (start, 0) not in self.timers[:1]:
                heapq.heappush(self.timers, (start, 0))  # The run that it waits for may overrun.
        if start < FOREVER:
            profiles[partition].reserve(start, queued.gpus, seconds)
        return True

    def _rent(self, queued: _Queued, now: Instant) -> bool:
        """Start the job on the cheapest pool that has room. Without checkpoints, spot does not suit it."""

        def price(partition: _Partition) -> float:
            offers = (offer for offer in partition.pool.offers if offer.end > now)
            return (
                next((float(each.price_with_surcharge) for each in offers), math.inf) / partition.pool.speed
            )

        rentals = sorted(queued.rentals, key=lambda each: (self._is_too_slow(queued, each, now), price(each)))
        return any(self._start(queued, partition, now) for partition in rentals)

    def _is_too_slow(self, queued: _Queued, partition: _Partition, now: Instant) -> bool:
        """Whether the job's deadline is at risk there, and it could use faster GPUs."""
        played = queued.played
        if played.job.deadline is None or now + self._safe_seconds(played, partition) <= played.job.deadline:
            return False
        least = min(self._safe_seconds(played, each) for each in (*queued.held, *queued.rentals))
        return self._safe_seconds(played, partition) > least

    def _safe_seconds(self, played: SimulatedJob, partition: _Partition) -> float:
        return self._notice(played, partition) + self.rule.deadline_margin * self._seconds(played, partition)

    def _start(self, queued: _Queued, partition: _Partition, now: Instant) -> bool:
        played, job, pool = queued.played, queued.played.job, partition.pool
        start = now + self._notice(played, partition)
        reclaim, back = self.simulated.spot_outage(now) if pool.purchase == Purchase.SPOT else (FOREVER, 0)
        if reclaim <= now and all(each.pool.purchase == Purchase.SPOT for each in queued.rentals):
            heapq.heappush(self.timers, (back, job.id))
        if reclaim <= now or partition.room(start) < job.num_gpus:
            return False
        segments = (Segment(start, start + self._seconds(played, partition)),)
        placement = Placement(job.id, 0, pool.id, job.num_gpus, now, (), segments, completes=True)
        (run,) = durations.runs_for(placement, job, played.runs, self.empty)
        partition.running[job.id] = run
        partition.used += job.num_gpus
        stop = min(reclaim, self._true_end(played, run))
        heapq.heappush(self.stops, (stop, job.id, self.partitions.index(partition)))
        del self.waiting[job.id]
        self.overdue.pop(job.id, None)
        if queued.held:
            self.queue.remove(queued)
        return True

    def _stop(self, played: SimulatedJob, partition: _Partition, now: Instant) -> None:
        run = partition.running.pop(played.job.id)
        partition.used -= run.num_gpus
        if now == self._true_end(played, run):
            left = played.true_work - played.work_by(now)
            played.runs.append(replace(run, end=now, state=RunState.COMPLETED, work_kept=left))
            return
        if now > run.start:
            jobs = {run.job_id: replace(played.job, work=played.true_work - played.work_by(now))}
            working = WorkingCopy(replace(self.empty, jobs=jobs, runs=(run,)))
            working.interrupt(run, now, "Reclaimed")
            played.runs.append(working.runs[run.id])
        self._enqueue(played, now)

    def _notice(self, played: SimulatedJob, partition: _Partition) -> int:
        return durations.notice_seconds(played.job, played.runs, partition.pool, self.empty.fleet)

    def _seconds(self, played: SimulatedJob, partition: _Partition) -> int:
        """How long the job's next run there is estimated to take."""
        job, restart = played.job, durations.restart_seconds(played.runs, self.empty.rules)
        hours = durations.work_left(job, played.runs) / job.num_gpus / partition.pool.speed
        return restart + max(1, round(hours * HOUR))

    def _true_end(self, played: SimulatedJob, run: RunSnapshot) -> Instant:
        left = played.true_work - played.work_by(FOREVER)
        return run.start + run.resume_seconds + max(1, round(left / run.work_per_second))
