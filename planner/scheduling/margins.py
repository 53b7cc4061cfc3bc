"""How long before its deadline a job should be expected to end, given that it may overrun."""

import math
from collections import defaultdict

from core.slots import HOUR, SLOT, Instant, round_up, slots_for
from fleet.choices import Purchase
from fleet.snapshot import PoolSnapshot
from planner.scheduling import durations
from planner.scheduling.eligibility import needs_of, suits
from planner.scheduling.snapshot import JobSnapshot, Placement, Snapshot

# A margin covers this many standard deviations, and more for a job below about `SMALL_WORK` A100 hours,
# since a miss costs it much more than its rent.
DEVIATIONS, MORE_FOR_SMALL, SMALL_WORK = 1.65, 0.32, 250
# A preemptible job that is rented early can still come home, so its margin costs less.
MORE_IF_PREEMPTIBLE = 0.4
# However large its margin, a job may wait this long for own GPUs, or this share of its slack if that is less.
GRACE_SECONDS, GRACE_SHARE = HOUR, 0.25
# On GPUs that are slower by this factor, a margin that was sized for the faster ones is too small.
MUCH_SLOWER = 1.5
# A start that keeps slipping may use up the margin down to this share: for a small job, and a large one.
LEAST_SHARES = 0.75, 0.5
# A wait for GPUs that are faster than rented ones mostly ends well, so it need keep only this part of that.
FASTER_GPUS_SHARE = 0.5


class Margins:
    """`notice` is the usual seconds from the decision to rent to the start."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, pools = snapshot, snapshot.fleet.pools.values()
        rented = [pool for pool in pools if not pool.is_own]
        self._providers = list({pool.site.id: pool.site for pool in rented}.values())
        minutes = sorted(max(pool.site.copy_minutes, pool.lead_minutes) for pool in rented) or [0]
        self.notice = slots_for(minutes[len(minutes) // 2]) * SLOT
        # No margin calls for faster GPUs than can usually be rented.
        usual = sorted(pool.speed for pool in rented or pools) or [1.0]
        self._fallback = usual[len(usual) // 2]
        self._pools_by_speed = defaultdict[float, list[PoolSnapshot]](list)
        for pool in pools:
            self._pools_by_speed[pool.speed].append(pool)
        self._slower_rentals: dict[object, PoolSnapshot | None] = {}

    def speeds_for(self, job: JobSnapshot) -> list[float]:
        """Those for which its margin may be sized, the slowest first. Only GPUs that suit it count."""
        groups = self._pools_by_speed.items()
        if len(groups) <= 1:
            return [self._fallback]
        now = self.snapshot.now
        suited = [speed for speed, pools in groups if any(suits(job, pool, now) for pool in pools)]
        fallback = max(self._fallback, min(suited, default=0))
        return sorted({fallback, *(speed for speed in suited if speed < fallback)})

    def seconds(self, job: JobSnapshot, speed: float) -> int:
        """How much longer than expected the job may well take, on GPUs of that speed."""
        if not (job.num_gpus and job.work):
            return 0
        deviations = DEVIATIONS + MORE_FOR_SMALL * math.log1p(SMALL_WORK / job.work)
        deviations += MORE_IF_PREEMPTIBLE * job.preemptible
        overrun = math.expm1(deviations * job.spread - job.spread**2 / 2)
        return int(
            max(overrun, self.snapshot.rules.overrun_allowance) * job.work / job.num_gpus / speed * HOUR
        )

    def safe_finish(self, job: JobSnapshot, deadline: Instant) -> Instant:
        """A waiting job's deadline less its margin, on the slowest GPUs that leave it one.

        There is always time left to copy its data and rent, so a margin alone never makes a plan late.
        """
        speeds = self.speeds_for(job)
        if not self.seconds(job, speeds[0]):
            return deadline
        snapshot, runs = self.snapshot, self.snapshot.runs_of(job.id)
        start = round_up(max(job.release, snapshot.now))
        job = self._smallest_with_margin(job, deadline - start, speeds[-1])
        restart = durations.restart_seconds(runs, snapshot.rules)
        left = durations.work_left(job, runs) / job.num_gpus * HOUR
        lengths = {speed: round_up(math.ceil(left / speed)) + restart for speed in speeds}
        safe = (each for each in speeds if start + lengths[each] + self.seconds(job, each) <= deadline)
        speed = next(safe, speeds[-1])
        too_slow = (start + lengths[each] - SLOT for each in speeds if each * MUCH_SLOWER <= speed)
        finish = min([deadline - self.seconds(job, speed), *too_slow])
        length = lengths[speed]
        soonest = max(start, _grace_end(job, deadline, length)) + self.notice_for(job) + length
        return min(deadline, max(finish, soonest))

    def latest_start(self, job: JobSnapshot) -> Instant | None:
        """How long a job may wait for GPUs that are faster than any that it can rent. None is no limit.

        Its safe finish alone would let it wait until only those could finish it, and they may not come free.
        """
        starts = self._start_limits(job)
        return max(starts) if starts else None

    def _start_limits(self, job: JobSnapshot) -> tuple[Instant, Instant] | None:
        """The soonest rent after its grace, and the last start that may fail and still leave time to rent."""
        is_steered = job.after or job.is_capped or job.pinned_start or job.window
        if job.deadline is None or job.throughput is not None or is_steered:
            return None
        if (pool := self._slower_rental(job)) is None:
            return None
        snapshot, runs = self.snapshot, self.snapshot.runs_of(job.id)
        largest = job.at_size(job.sizes[-1])
        kept = int(FASTER_GPUS_SHARE * _least_share(largest) * self.seconds(largest, pool.speed))
        seconds = durations.work_left(largest, runs) / largest.num_gpus / pool.speed * HOUR
        length = round_up(math.ceil(seconds)) + durations.restart_seconds(runs, snapshot.rules)
        notice = max(self.notice_for(job), durations.notice_seconds(job, runs, pool, snapshot.fleet))
        ready = round_up(max(job.release, snapshot.now))
        soonest = max(ready, _grace_end(job, job.deadline, length)) + notice
        last_rent = job.deadline - length - kept
        if not kept or soonest > last_rent:  # The faster GPUs are then its better chance.
            return None
        return soonest, last_rent - notice - SLOT

    def _slower_rental(self, job: JobSnapshot) -> PoolSnapshot | None:
        """The fastest pool without a limit on GPUs that suits it, if one with a limit is faster still."""
        if len(self._pools_by_speed) <= 1:
            return None
        if (key := (needs_of(job), job.avoids_spot)) not in self._slower_rentals:
            now, pools = self.snapshot.now, self.snapshot.fleet.pools.values()
            allowed = (pool for pool in pools if not (job.avoids_spot and pool.purchase == Purchase.SPOT))
            suited = [pool for pool in allowed if suits(job, pool, now)]
            best = max(
                (pool for pool in suited if pool.largest_size(now) is None),
                key=lambda pool: (pool.speed, -max(pool.site.copy_minutes, pool.lead_minutes)),
                default=None,
            )
            is_slower = best and any(pool.speed > best.speed for pool in suited)
            self._slower_rentals[key] = best if is_slower else None
        return self._slower_rentals[key]

    def notice_for(self, job: JobSnapshot) -> int:
        """`notice`, with the time that the job's data takes to a usual provider."""
        if not (job.data_gb and self._providers):
            return self.notice
        runs, fleet = self.snapshot.runs_of(job.id), self.snapshot.fleet
        copying = sorted(durations.copy_seconds(job, runs, site, fleet) for site in self._providers)
        return max(self.notice, copying[len(copying) // 2])

    def _smallest_with_margin(self, job: JobSnapshot, seconds: int, speed: float) -> JobSnapshot:
        """The job at its smallest size that leaves it a margin in that time, or else at its largest."""
        for sized in map(job.at_size, job.sizes[:-1]):
            if sized.work / sized.num_gpus / speed * HOUR + self.seconds(sized, speed) <= seconds:
                return sized
        return job.at_size(job.sizes[-1])

    def is_slipping(self, job: JobSnapshot, placement: Placement) -> bool:
        """Whether the job's grace is over, and its placement leaves too little of its margin.

        Plans alone would put it off for as long as the jobs ahead of it are expected to end soon.
        """
        if job.deadline is None or placement.finish is None:
            return False
        length = placement.finish - placement.start
        margin = self.seconds(job, self.snapshot.fleet.pools[placement.pool_id].speed)
        finish = placement.finish
        if self.snapshot.runs_of(
            job.id
        ):  # One start has failed already, so only renting is to be counted on.
            finish = max(finish, self.snapshot.now + SLOT + self.notice_for(job) + length)
        is_short = bool(margin) and finish + _least_share(job) * margin > job.deadline
        if starts := self._start_limits(job):
            is_short |= placement.start > starts[1]
        return is_short and self.snapshot.now >= _grace_end(job, job.deadline, length) + self.notice


def _least_share(job: JobSnapshot) -> float:
    small, large = LEAST_SHARES
    return large + (small - large) * SMALL_WORK / (SMALL_WORK + job.work)


def _grace_end(job: JobSnapshot, deadline: Instant, length: int) -> Instant:
    return round_up(job.release + min(GRACE_SECONDS, int(GRACE_SHARE * (deadline - job.release - length))))
