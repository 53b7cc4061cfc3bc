"""A trace's spot outages, met as the dispatcher meets them: only by losing a machine or being refused one."""

from collections import defaultdict
from dataclasses import replace

from core.slots import FOREVER, Instant
from fleet.choices import Purchase
from planner.dispatch.create import withdraw
from planner.scheduling import spot_fallback
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.snapshot import RunSnapshot, Snapshot, Span
from planner.simulation.replay.fleets import SimulatedFleet
from planner.states import Ending, RunState


class SpotReclaims:
    def __init__(self, simulated: SimulatedFleet) -> None:
        self.simulated, self.rules = simulated, simulated.launch_rules
        self.stints = defaultdict[int, list[Span]](list)  # by job
        self.suspended: dict[int, Instant] = {}  # by pool, until when

    def next_loss(self, run: RunSnapshot, now: Instant) -> Instant:
        """When a run that holds its machines from `now` on loses them."""
        is_spot = self.simulated.empty.fleet.pools[run.pool_id].purchase == Purchase.SPOT
        return max(now, self.simulated.spot_outage(now)[0]) if is_spot else FOREVER

    def is_refused(self, working: WorkingCopy, run: RunSnapshot) -> bool:
        """Withdraw a run that is due and cannot get its machines."""
        now = working.before.now
        if self.suspended.get(run.pool_id, 0) > now:
            withdraw(working, run, str(Ending.NO_CAPACITY.label))
        elif self.next_loss(run, now) <= now:
            self.lose(working, run)
        return not working.runs[run.id].is_open

    def lose(self, working: WorkingCopy, run: RunSnapshot) -> None:
        now, has_begun = working.before.now, run.state == RunState.RUNNING
        if has_begun:
            working.interrupt(run, now, str(Ending.RECLAIMED.label))
            working.reasons_to_replan.append("A launched job has ended")
        else:
            withdraw(working, run, str(Ending.NO_CAPACITY.label))
        self.stints[run.job_id].append((run.start if has_begun else now, now))
        self.suspended[run.pool_id] = now + 60 * self.rules.unavailable_minutes
        self._decide(working, run.job_id)

    def review(self, working: WorkingCopy) -> None:
        """As each slot begins."""
        for job_id in self.stints:
            if job_id in working.jobs and working.jobs[job_id].is_open:
                self._decide(working, job_id)

    def with_suspensions(self, snapshot: Snapshot) -> Snapshot:
        fleet = snapshot.fleet
        changed = {
            pk: replace(fleet.pools[pk], unavailable_until=until)
            for pk, until in self.suspended.items()
            if fleet.pools[pk].unavailable_until != until
        }
        return replace(snapshot, fleet=replace(fleet, pools=fleet.pools | changed)) if changed else snapshot

    def _decide(self, working: WorkingCopy, job_id: int) -> None:
        suspended = {pk for pk, until in self.suspended.items() if until > working.before.now}
        spot_fallback.decide(working, job_id, self.stints[job_id], suspended, self.rules.most_interruptions)
