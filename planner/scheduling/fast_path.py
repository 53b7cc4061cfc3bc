"""Starts what can start now, between plans and to the second. docs/planning.md has the rules."""

from collections.abc import Iterator
from functools import cache, cached_property

from core.slots import DAY, FOREVER, HOUR, round_up
from planner.scheduling.advance import Clock
from planner.scheduling.caps import Cap, caps_of, precedence
from planner.scheduling.deferred_rent import may_defer
from planner.scheduling.dependencies import awaited
from planner.scheduling.durations import copy_seconds
from planner.scheduling.horizon import Horizon
from planner.scheduling.immediate_starts import ImmediateStarts
from planner.scheduling.placements import placement_of_runs
from planner.scheduling.placer import prefers_own_gpus
from planner.scheduling.preemption import Preemption
from planner.scheduling.rent_withdrawal import withdrawable_runs
from planner.scheduling.replan_triggers import Considered, new_jobs
from planner.scheduling.room import Room
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.scenario_jobs import subpool_id
from planner.scheduling.scenario_pools import LONGEST_TAIL
from planner.scheduling.snapshot import JobSnapshot, Placement, RunSnapshot
from planner.scheduling.start_order import StartOrder
from planner.scheduling.waiting import wait_price

GPUS_ARE_FREE = "Its GPUs are free"
RENTED_AT_ONCE = "The plan rents it"
RENT_WITHDRAWN = "Own GPUs came free before the rent began"
MARGIN_USED_UP = "Own GPUs have not come free, and its deadline is near"
# After this many jobs for which preempting did not pay, those behind them in the order are not weighed.
MOST_REFUSALS = 2


def start_ready_jobs(working: WorkingCopy, considered: Considered, only: int | None = None) -> None:
    """Start waiting jobs on free own GPUs, preempt for them, begin or withdraw rent, and bring jobs home.

    A preview asks about `only` one job.
    """
    jobs, now = working.jobs, working.before.now
    ready = [job for job in jobs.values() if job.is_waiting and _is_ready(job, working)]
    ready = list(filter(None, (_as_planned(job, working) for job in ready)))
    new = new_jobs(jobs.values(), considered)
    if any(job.throughput is not None or job.pinned_start for job in new):
        return  # They come first, and only a plan can say which GPUs they need.
    asked = [job for job in ready if only in (None, job.id)]
    may_come_home = only is None and any(job.preemptible for job in jobs.values())
    rented = list(withdrawable_runs(working)) if only is None else []
    if asked or rented or may_come_home:
        released = {job.id for job in new if job.release <= now}
        _FastPath(working, ready, released).run(asked, rented, may_come_home)


def _is_ready(job: JobSnapshot, working: WorkingCopy) -> bool:
    is_steered = job.throughput is not None or job.pinned_start or job.is_external or job.is_set_aside
    return job.release <= working.before.now and not (is_steered or awaited(job, working.jobs))


def _as_planned(job: JobSnapshot, working: WorkingCopy) -> JobSnapshot | None:
    """The job at its planned size. None if it has a choice, which only a plan makes, and no placement."""
    if len(job.sizes) == 1:
        return job.at_size(job.sizes[0])
    placement = working.before.placement_of(job)
    return job.at_size(placement.num_gpus) if placement else None


class _FastPath:
    def __init__(self, working: WorkingCopy, ready: list[JobSnapshot], new: set[int]) -> None:
        self.working, self.ready, self.new = working, ready, new
        self.snapshot = snapshot = working.snapshot()
        self.now = snapshot.now
        self.starts = ImmediateStarts(snapshot)
        self.order, self.clock = StartOrder(self.starts), Clock(working)
        self.planned = {
            job.id: each for job in snapshot.jobs.values() if (each := snapshot.placement_of(job))
        }
        self.open_runs = [run for run in snapshot.runs if run.is_open and not run.is_stopping(self.now)]
        self.idle = {
            pool.id: pool.largest_size(self.now) or 0 for pool in snapshot.fleet.pools.values() if pool.is_own
        }
        for run in self.open_runs:
            if run.pool_id in self.idle and run.start <= self.now and not run.slice:
                self.idle[run.pool_id] -= run.num_gpus
        self.room = cache(self._room)
        self.preemption = Preemption(working, self.starts, self.room)
        self.refusals = 0
        self._left_of_caps: dict[tuple[Cap, int], int] = {}  # by the number of steps taken
        self.changed_pools: set[int] = set()

    def run(self, jobs: list[JobSnapshot], rented: list[RunSnapshot], may_come_home: bool) -> None:
        needs_review, are_competing = self.snapshot.rules.review_first, self._new_jobs_compete()
        is_urgent_left = False
        jobs = list(filter(self._may_start, jobs))
        for job in self.order.sorted(jobs) if len(jobs) > 1 else jobs:
            if is_urgent_left and not job.urgent:
                break  # Its plan follows at once, and may give it the GPUs that the others would take.
            planned = self.planned.get(job.id)
            is_left_to_plan = (
                are_competing and job.id in self.new and not (job.urgent or self._is_homeward(job))
            )
            if is_left_to_plan or (needs_review and planned is None) or self._waits_for_cap(job):
                continue
            if not self._start_on_own_gpus(job, planned) and planned and self._is_rent_due(job, planned):
                self._begin_rent(job, planned)
            is_urgent_left |= job.urgent and job.id in self.new and self.working.jobs[job.id].is_waiting
        for run in sorted(rented, key=lambda each: (-each.cost, each.job_id)) if not is_urgent_left else ():
            self._replace_rent(run)
        if may_come_home and not (needs_review or is_urgent_left):
            self.preemption.bring_home(self.idle)
        for pool_id in sorted(self.changed_pools):
            self._void_displaced(pool_id)

    def _waits_for_cap(self, job: JobSnapshot) -> bool:
        """Whether a limit has no room for it, beside the most pressing job that waits under it.

        As in a plan, a job that is still being prepared holds its part already.
        """
        for cap in caps_of(job):
            first, needed = self._first_under_cap.get(cap, job), cap.share_of(job.num_gpus)
            if precedence(first) < precedence(job) and self.working.jobs[first.id].is_waiting:
                needed += cap.share_of(first.num_gpus)
            if (key := (cap, len(self.working.steps))) not in self._left_of_caps:
                self._left_of_caps[key] = self.clock.caps.left(cap, job, self.now, FOREVER)
            if self._left_of_caps[key] < needed:
                return True
        return False

    @cached_property
    def _first_under_cap(self) -> dict[Cap, JobSnapshot]:
        """Only a job that is planned can be counted on to use the room."""
        planned = (job for job in self.ready if job.is_capped and job.id in self.planned)
        return {cap: job for job in sorted(planned, key=precedence, reverse=True) for cap in caps_of(job)}

    def _new_jobs_compete(self) -> bool:
        """Whether several new jobs want more than is free. The optimizer chooses better among them."""
        sizes = [job.num_gpus * (job.gpu_share or 1) for job in self.ready if job.id in self.new]
        return len(sizes) > 1 and sum(sizes) > sum(self.idle.values())

    def _is_homeward(self, job: JobSnapshot) -> bool:
        """Whether it has just left rented GPUs, most often to take free own ones."""
        runs = self.snapshot.runs_of(job.id) if job.preemptible and job.id in self.new else []
        return bool(runs and runs[-1].tariff and runs[-1].work_kept)

    def _may_fit(self, job: JobSnapshot) -> bool:
        return bool(job.gpu_share) or job.num_gpus <= max(self.idle.values(), default=0)

    def _may_start(self, job: JobSnapshot) -> bool:
        """A quick test that rules out most of a long queue on a full fleet."""
        planned = self.planned.get(job.id)
        if job.urgent or self._may_fit(job) or (planned and self._is_rent_due(job, planned)):
            return True
        if not self.preemption.stoppable:
            return False
        return self.preemption.is_entitled(job) or (
            not (job.deadline and planned) and self._may_gain(job, planned)
        )

    def _is_rent_due(self, job: JobSnapshot, planned: Placement) -> bool:
        if planned.pool_id in self.idle:
            return self._is_slipping(job, planned)
        return self._is_rented_next(planned) or not may_defer(job, self.snapshot, self.order.chained)

    def _start_on_own_gpus(self, job: JobSnapshot, planned: Placement | None) -> bool:
        can_preempt = self.preemption.stoppable and not self.snapshot.rules.review_first
        gain = self._gain(job, planned) if can_preempt and self.refusals < MOST_REFUSALS else 0.0
        short = job.num_gpus - max(self.idle.values(), default=0)
        may_preempt = can_preempt and self.preemption.may_pay(job, gain, short)
        if not (may_preempt or self._may_fit(job)):
            return False
        options = sorted(self._options(job, planned), key=lambda option: option[:-1])
        if not options:
            return False
        kept = planned if planned and planned.job_id in self._protected else None
        if kept:
            self.room(kept.pool_id).take(kept, -1)
        free = (each for *_, each in options if each.slice or each.num_gpus <= self.idle[each.pool_id])
        is_started = any(self._start(self.room(each.pool_id).on_nodes(each, job)) for each in free)
        if may_preempt and not is_started:
            is_started = any(self._preempt_for(job, each, gain) for *_, each in options)
            self.refusals += not is_started
        if kept and not is_started:
            self.room(kept.pool_id).take(kept)
        return is_started

    def _options(
        self, job: JobSnapshot, planned: Placement | None
    ) -> Iterator[tuple[float, float, Placement]]:
        """The starts on own GPUs that are no worse than its alternative, with their cost and size."""
        starts, subpools = self.starts, list(self.starts.subpools_for(job))
        is_homeward = self._is_homeward(job)
        if job.id in self.new and not (job.urgent or is_homeward):
            # Whether slower GPUs now are better than faster ones later is for the plan to say.
            fastest = max((each.pool.speed for each in subpools), default=0)
            subpools = [each for each in subpools if each.pool.speed == fastest]
        for subpool in subpools:
            is_as_planned = planned is not None and subpool_id(planned, self.snapshot) == subpool.id
            placement = starts.placement_on(job, subpool)
            if placement is None or (planned and planned.start <= placement.start and is_as_planned):
                continue
            is_decided = is_as_planned or is_homeward
            if not is_decided and (placement.start > self.now or self.snapshot.rules.review_first):
                continue  # Only a plan decides to copy data.
            if not starts.keeps_limits(job, placement, planned if is_as_planned else None):
                continue
            latest = max(starts.safe_finish(job), (planned and planned.finish) or 0)
            if is_homeward and subpool.speed >= self.snapshot.runs_of(job.id)[-1].speed:
                latest = max(latest, job.deadline or 0)  # The risk of this move has been weighed.
            if placement.spans[0][1] > latest:
                continue
            cost = starts.cost(job, placement)
            if is_decided or prefers_own_gpus(job) or cost <= self._alternative(job, planned) + 1e-9:
                yield round(cost, 6), subpool.gpu_share, placement

    def _alternative(self, job: JobSnapshot, planned: Placement | None) -> float:
        """What the job costs if it does not start now."""
        if planned and planned.completes:
            return self.starts.cost(job, planned)
        return self.starts.cost_if_rented(job)

    def _may_gain(self, job: JobSnapshot, planned: Placement | None) -> bool:
        """Whether it is time to weigh preempting for it.

        Without a plan nobody knows what it would get otherwise. A deadline may use its slack, and a job
        that is not about to be rented can wait for the plan that new jobs are about to get.
        """
        if job.id in self.new:
            return False
        is_rented_next = planned is not None and (
            self._is_slipping(job, planned) if planned.pool_id in self.idle else self._is_rented_next(planned)
        )
        return is_rented_next or not (self.new or (job.deadline and planned))

    def _gain(self, job: JobSnapshot, planned: Placement | None) -> float:
        """What GPUs now would save it: its rent, or its wait and the own GPUs that it would use later."""
        if not self._may_gain(job, planned):
            return 0.0
        if planned is None:
            return wait_price(job, self.snapshot) * DAY / HOUR
        running = wait_price(job, self.snapshot) * (planned.segments[-1].end - planned.start) / HOUR
        if planned.pool_id in self.idle and self._is_slipping(job, planned):  # It is about to be rented.
            planned = self.starts.rented_in_time(job) or planned
        return self.starts.cost(job, planned) - running

    def _is_rented_next(self, planned: Placement) -> bool:
        return planned.pool_id not in self.idle and planned.prepare <= round_up(self.now)

    def _preempt_for(self, job: JobSnapshot, placement: Placement, gain: float) -> bool:
        if placement.start > self.now:
            return False
        if found := self.preemption.make_room(job, placement, gain):
            placement, victims = found
            if self.clock.blocker(placement) is None:
                self.preemption.stop_for(job, victims)
                self.idle[placement.pool_id] += sum(run.num_gpus for run in victims if not run.slice)
                return self._begin(placement, "Preemptible jobs have made room for it")
            for run in victims:
                self.room(placement.pool_id).release(run, -1)
        return False

    def _start(self, placement: Placement | None) -> bool:
        return bool(placement and not self.clock.blocker(placement) and self._begin(placement, GPUS_ARE_FREE))

    def _begin(self, placement: Placement, cause: str) -> bool:
        self.clock.begin(placement, cause)
        self.room(placement.pool_id).take(placement)
        self.idle[placement.pool_id] -= 0 if placement.slice else placement.num_gpus
        self.changed_pools.add(placement.pool_id)
        return True

    def _begin_rent(self, job: JobSnapshot, planned: Placement) -> None:
        if planned.pool_id in self.idle:
            placement, cause = self.starts.rented_in_time(job), MARGIN_USED_UP
        else:
            placement, cause = self.starts.rented_sooner(job, planned), RENTED_AT_ONCE
        if placement and not self.clock.blocker(placement):
            self.clock.begin(placement, cause)

    def _replace_rent(self, run: RunSnapshot) -> None:
        """Start its job on free own GPUs instead, if it ends no later and costs no more there."""
        job, starts = self.snapshot.jobs[run.job_id], self.starts
        for subpool in starts.subpools_for(job) if self._may_fit(job) else ():
            placement = starts.placement_on(job, subpool)
            if placement is None or placement.start > self.now or placement.spans[0][1] > run.end:
                continue
            is_cheaper = starts.cost(job, placement) <= starts.cost(job, placement_of_runs(job, [run]))
            is_free = placement.slice or placement.num_gpus <= self.idle[placement.pool_id]
            found = self.room(placement.pool_id).on_nodes(placement, job) if is_cheaper and is_free else None
            if found and not self.clock.blocker(found):
                self.working.dismiss(run, self.now, RENT_WITHDRAWN)
                self._begin(found, GPUS_ARE_FREE)
                return

    def _is_slipping(self, job: JobSnapshot, planned: Placement) -> bool:
        """Only a job that has been ready since its release can have waited too long."""
        is_steered = job.after or job.urgent or job.pinned_pool_id or self.snapshot.rules.review_first
        has_run = any(run.start < run.end for run in self.snapshot.runs_of(job.id))
        return not (is_steered or has_run) and self.starts.margins.is_slipping(job, planned)

    @cached_property
    def _protected(self) -> dict[int, Placement]:
        """The planned starts on own GPUs that no job may delay. The others are planned again if need be."""
        ready = {job.id: job for job in self.ready}
        return {
            job_id: placement
            for job_id, placement in self.planned.items()
            if placement.pool_id in self.idle
            if job_id not in ready or self.order.keeps_its_start(ready[job_id], placement)
        }

    def _room(self, pool_id: int) -> Room:
        # An outage that has ended would hold its GPUs for the rest of its slot.
        pool = self.snapshot.fleet.pools[pool_id].without_outages_before(self.now)
        runs = [run for run in self.open_runs if run.pool_id == pool_id]
        protected = [each for each in self._protected.values() if each.pool_id == pool_id]
        slowest = pool.speed / max(
            (kind.slowdown for group in pool.sharing for kind in group.kinds), default=1
        )
        movable = (job for job in self.snapshot.jobs.values() if job.preemptible and job.is_open)
        lengths = {job.work / job.num_gpus / slowest * HOUR for job in (*self.ready, *movable)}
        with_data = (job for job in self.snapshot.jobs.values() if job.data_gb and job.is_open)
        copying = (copy_seconds(job, (), pool.site, self.snapshot.fleet) for job in with_data)
        notice = min(max([60 * pool.site.copy_minutes, 60 * pool.lead_minutes, *copying]), LONGEST_TAIL)
        end = round_up(self.now + notice + int(min(max(lengths, default=0), LONGEST_TAIL)) + 6 * HOUR)
        times = {
            self.now,
            *(at for each in protected for segment in each.segments for at in (segment.start, segment.end)),
        }
        room = Room(pool, runs, Horizon(self.starts.horizon.start, (min(end, FOREVER),)), times)
        for placement in protected:
            room.take(placement)
        return room

    def _void_displaced(self, pool_id: int) -> None:
        """Void the placements whose GPUs have been taken, so that they are planned again."""
        room, displaced = self.room(pool_id), False
        others = (each for each in self.planned.values() if each.job_id not in self._protected)
        for placement in sorted(others, key=lambda each: (each.start, each.job_id)):
            if placement.pool_id != pool_id or not self.working.jobs[placement.job_id].is_waiting:
                continue
            if room.has_gpus(placement):
                room.take(placement)
            else:
                self.working.void_placement(placement.job_id)
                displaced = True
        if displaced:
            self.working.reasons_to_replan.append("Other jobs have taken the GPUs of a planned start")
