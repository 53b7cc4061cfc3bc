"""Assumed runs follow the plan and the clock, in order of time, however long nobody looked."""

import heapq
from collections import defaultdict
from enum import IntEnum
from functools import cached_property

from core.slots import DAY, FOREVER, SLOT, Instant, round_up, slot_of
from fleet.snapshot import RackSnapshot
from planner.scheduling import durations, rent, run_events
from planner.scheduling.caps import CapUse
from planner.scheduling.dependencies import awaited
from planner.scheduling.eligibility import is_in_region, launches
from planner.scheduling.horizon import Horizon
from planner.scheduling.job_bundles import joined
from planner.scheduling.lost_gpus import void_stranded_placements
from planner.scheduling.observations import prolong_observed
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.scenario_pools import Subpool, gpus_usable, load_of
from planner.scheduling.snapshot import JobSnapshot, Placement, Places, RunSnapshot, Snapshot
from planner.scheduling.teams import MonthlyBudgets
from planner.states import JobState, RunState, Trust

# A start that could not be sent for this long is planned again.
LATEST_SEND_SECONDS = 600
FOLLOWS_PLAN = "Assumed from the plan"
NOT_BEGUN = frozenset({RunState.QUEUED, RunState.PROVISIONING})
PREDECESSOR_OPEN = "A job before it has not completed"


class _Due(IntEnum):
    """At the same moment, GPUs are given back before they are taken."""

    STOP = 0
    COMMIT = 1
    START = 2


def advance(snapshot: Snapshot) -> WorkingCopy:
    """Everything that has happened up to `snapshot.now`."""
    working = WorkingCopy(snapshot)
    prolong_observed(working)
    Clock(working).play()
    hold_followers(working)
    drop_runs_without_room(working)
    _close_past_deadlines(working)
    void_stranded_placements(working)
    return working


def commit(working: WorkingCopy, placement: Placement, at: Instant, cause: str) -> list[RunSnapshot]:
    """Queue a placement's runs. From here on the job counts as started."""
    job = working.jobs[placement.job_id]
    planned = durations.runs_for(placement, job, working.runs_of(job.id), working.before)
    first, *later = working.queue(planned, at, cause)
    return [working.step(first, RunState.PROVISIONING, at, cause, prepare=at), *later]


class Clock:
    """Starts and ends runs as time passes."""

    def __init__(self, working: WorkingCopy) -> None:
        self.working, self.snapshot = working, working.before
        self.events: list[tuple[Instant, _Due, int, int]] = []

    @cached_property
    def racks(self) -> dict[int, RackSnapshot]:
        return {rack.id: rack for pool in self.working.fleet.pools.values() for rack in pool.racks}

    @cached_property
    def budgets(self) -> MonthlyBudgets:
        return MonthlyBudgets(self.snapshot)

    @cached_property
    def caps(self) -> CapUse:
        return CapUse(self.working)

    def play(self) -> None:
        for job in self.snapshot.jobs.values():
            if placement := self.snapshot.placement_of(job):
                heapq.heappush(self.events, (placement.prepare, _Due.COMMIT, 0, job.id))
        for run in self.working.runs.values():
            self._expect(run)
        while self.events and self.events[0][0] <= self.snapshot.now:
            at, due, _, key = heapq.heappop(self.events)
            if due == _Due.COMMIT:
                self._commit(self.snapshot.placements[key], at)
            elif (run := self.working.runs[key]).is_open:
                (self._start if due == _Due.START else self._stop)(run, at)

    def begin(self, placement: Placement, cause: str) -> None:
        """Commit a placement now, for which `blocker` has found nothing."""
        (run,) = commit(self.working, placement, self.snapshot.now, cause)
        self.caps.add(self.working.jobs[run.job_id])
        if run.start <= self.snapshot.now:
            self._start(run, run.start)

    def _expect(self, run: RunSnapshot) -> None:
        if run.is_dispatched:
            return
        if run.state == RunState.RUNNING:
            failure = self._failure(run)
            heapq.heappush(self.events, (failure[0] if failure else run.end, _Due.STOP, 0, run.id))
        elif run.is_open:
            heapq.heappush(self.events, (run.start, _Due.START, -run.num_gpus, run.id))

    def _failure(self, run: RunSnapshot) -> tuple[Instant, RackSnapshot] | None:
        if run.nodes and self.working.fleet.pools[run.pool_id].is_observed:
            return None  # Its scheduler will say.
        failures = [
            (max(down.start, run.start), rack)
            for rack_id, _ in run.racks
            if (rack := self.racks.get(rack_id))
            for down in rack.downtimes
            if down.interrupts and down.start < run.end and down.end > run.start
        ]
        return min(failures, key=lambda failure: failure[0], default=None)

    def _commit(self, placement: Placement, at: Instant) -> None:
        if blocker := self.blocker(placement):
            self.working.void_placement(placement.job_id)
            self.working.reasons_to_replan.append(f"A job did not start: {blocker}")
            return
        for run in commit(self.working, placement, at, FOLLOWS_PLAN):
            self._expect(run)
        self.caps.add(self.working.jobs[placement.job_id])

    def blocker(self, placement: Placement) -> str | None:
        """What keeps the job from starting. If nothing does, its cost is taken from its team's budget."""
        job, pool = self.working.jobs[placement.job_id], self.working.fleet.pools[placement.pool_id]
        if placement.slice_key and not Subpool.holding(pool, placement).suits(job):
            return "its slice is gone"
        if not is_in_region(job, pool.site):
            return "its site is outside its regions"
        if job.is_capped and (cap := self.caps.exceeded(job, placement.num_gpus, *placement.spans[0])):
            return str(cap)
        earlier = self.working.runs_of(job.id)
        if placement.start < _ready_at(self.working, job):
            return "a job before it has not completed"
        if placement.start < pool.unavailable_until:
            return "its pool has no capacity"
        if job.hard_deadline and job.deadline and job.deadline <= placement.start:
            return "its hard deadline has passed"
        if launches(job, pool):
            if self.snapshot.rules.launches_stopped:
                return "all launches are stopped"
            if not (pool.is_own or self.snapshot.rules.has_rent_limit):
                return "an admin has yet to set a rent limit"
            if placement.start + LATEST_SEND_SECONDS <= self.snapshot.now:
                return "it was not launched in time"
        elif job.is_external or (pool.is_observed and any(run.trust == Trust.DISMISSED for run in earlier)):
            return "its scheduler has not started it"
        runs = durations.runs_for(placement, job, earlier, self.snapshot)
        if not pool.is_own and runs[0].tariff is None:
            return "its quote has ended"
        if not (cost := durations.spent(runs)):
            return None
        if not pool.is_own and self._is_unapproved(job, [*earlier, *runs]):
            return "its rent waits for approval"
        limit = job.cost_ceiling
        if limit is not None and cost > max(limit - durations.spent(earlier), placement.cost):
            return "the price has risen above its cost limit"
        if not self.budgets.allow(runs):
            return "its team's budget or its owner's is used up"
        self.budgets.spend(runs)
        return None

    def _is_unapproved(self, job: JobSnapshot, runs: list[RunSnapshot]) -> bool:
        return rent.is_unapproved(job, rent.whole_rent(job, runs, self.snapshot), self.snapshot)

    def _start(self, run: RunSnapshot, at: Instant) -> None:
        working, pool = self.working, self.working.fleet.pools[run.pool_id]
        job = working.jobs[run.job_id]
        if at < _ready_at(working, job):
            _give_up(working, run, at, PREDECESSOR_OPEN)
            return
        if job.is_capped and (cap := self.caps.exceeded(job, run.num_gpus, at, at + 1, begun=True)):
            _give_up(working, run, at, f"It waits, because {cap}")
            return
        if run.is_launched:
            if run.start + LATEST_SEND_SECONDS <= self.snapshot.now:
                _give_up(working, run, self.snapshot.now, "It was not launched in time")
            return
        if pool.is_own:
            run = working.edit_run(run, **working.find_places(run, self._planned_places(run)))
            can_start = sum(gpus for _, gpus in run.racks) == run.num_gpus
        else:
            if run.state == RunState.QUEUED:  # A run that resumes rents anew, at the price of that time.
                expected = run.cost
                run = working.edit_run(run, tariff=pool.tariff(run.start, run.end))
                if run.cost > expected and self._is_unapproved(job, working.runs_of(job.id)):
                    _give_up(working, run, at, "Its price has risen, and needs a new approval")
                    return
            can_start = run.tariff is not None
        if not can_start:
            _give_up(working, run, at)
            return
        if run.state == RunState.QUEUED:
            run = working.step(run, RunState.PROVISIONING, at, FOLLOWS_PLAN)
        self._expect(working.step(run, RunState.RUNNING, at, FOLLOWS_PLAN))

    def _planned_places(self, run: RunSnapshot) -> Places:
        placement = self.snapshot.placements.get(run.job_id)
        if placement is None or placement.pool_id != run.pool_id:
            return run.placed
        return placement.places_at(run.start, run.placed)

    def _stop(self, run: RunSnapshot, at: Instant) -> None:
        working = self.working
        if failure := self._failure(run):
            rack = failure[1]
            cause = f"Rack {rack.name} {'was removed' if rack.retired == at else 'failed'}"
            loss = working.interrupt(run, at, cause)
            working.notify(run.job_id, "was interrupted", f"{cause}. {loss} It is planned again.")
            working.reasons_to_replan.append("A job was interrupted")
        elif run.completes:
            working.complete(run, at, FOLLOWS_PLAN)
        else:
            working.pause(run, at, FOLLOWS_PLAN)
            if not working.open_runs_of(run.job_id):
                working.reasons_to_replan.append("A job stopped at a checkpoint")


def hold_followers(working: WorkingCopy) -> None:
    """Dismiss the assumed runs that start before the jobs that they come after have completed."""
    followers = [job.id for job in working.jobs.values() if job.after]
    is_settled = False
    while not is_settled:
        is_settled = True
        for job_id in followers:
            runs = working.runs_of(job_id)
            assumed = [run for run in runs if run.trust == Trust.ASSUMED and run.start < run.end]
            if assumed and assumed[0].start < _ready_at(working, working.jobs[job_id]):
                for run in assumed:
                    run_events.dismiss(working, working.runs[run.id], PREDECESSOR_OPEN)
                working.reasons_to_replan.append("A job must wait for the one before it")
                is_settled = False


def _ready_at(working: WorkingCopy, job: JobSnapshot) -> Instant:
    """When the last of the jobs that it comes after has completed, or is expected to."""
    jobs = working.jobs
    ends = [jobs[each].closed or 0 for each in job.after if each in jobs and not jobs[each].is_open]
    ends += (_expected_finish(working, each) or FOREVER for each in awaited(job, jobs))
    return max(ends, default=0)


def _expected_finish(working: WorkingCopy, job_id: int) -> Instant | None:
    if (job := working.jobs.get(job_id)) is None or not job.is_open:
        return None
    if runs := working.open_runs_of(job_id):
        return runs[-1].end if runs[-1].completes else None
    placement = working.before.placement_of(job)
    return placement.finish if placement else None


def drop_runs_without_room(working: WorkingCopy) -> None:
    """Runs that have yet to begin give way when a failure or an overrun has taken their GPUs."""
    by_pool = defaultdict(list)
    now, pools = working.before.now, working.fleet.pools
    awaited_pools = {run.pool_id for run in working.runs.values() if run.state in NOT_BEGUN}
    own = {pool_id for pool_id in awaited_pools if pools[pool_id].is_own}
    there = (run for run in working.runs.values() if run.pool_id in own)
    for run in joined(run for run in there if run.is_open and not run.is_stopping(now)):
        by_pool[run.pool_id].append(run)
    for pool_id, runs in by_pool.items():
        pool = pools[pool_id]
        ahead = sorted((run for run in runs if not _holds_gpus(run)), key=lambda run: (run.start, -run.id))
        if not ahead:
            continue
        # A month shows every clash that matters now, and keeps the arrays small for a job of years.
        until = min(max(run.end for run in ahead), now + 30 * DAY)
        horizon = Horizon(slot_of(now) * SLOT, (round_up(until),))
        free_by_kind = {
            slice_key: gpus_usable(pool, runs, horizon, slice_key)
            - load_of([run for run in runs if run.slice_key == slice_key and _holds_gpus(run)], horizon)
            for slice_key in {run.slice_key for run in ahead}
        }
        for run in ahead:
            slots, free = horizon.touching(run.start, run.end), free_by_kind[run.slice_key]
            if not working.runs[run.id].is_open:
                continue
            if (free[slots] < run.num_gpus).any():
                _give_up(working, run, now)
            else:
                free[slots] -= run.num_gpus


def _holds_gpus(run: RunSnapshot) -> bool:
    return run.state == RunState.RUNNING or run.is_dispatched


def _give_up(
    working: WorkingCopy, run: RunSnapshot, at: Instant, cause: str = "Its GPUs are no longer available"
) -> None:
    """Cancel a run that has not begun, and those that would follow it."""
    for later in working.open_runs_of(run.job_id):
        if later.start >= run.start and not later.is_dispatched:
            working.cancel_unstarted(later, at, cause)
    working.void_placement(run.job_id)
    working.reasons_to_replan.append("A job's GPUs are no longer available")


def _close_past_deadlines(working: WorkingCopy) -> None:
    for job in list(working.jobs.values()):
        if not (job.is_waiting and job.deadline and job.deadline <= working.before.now):
            continue
        if job.throughput is not None or job.hard_deadline:
            working.close_job(job.id, JobState.MISSED, job.deadline)
        if job.hard_deadline:
            working.notify(job.id, "was cancelled", "Its hard deadline has passed.")
