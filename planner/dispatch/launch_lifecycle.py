"""One pass over one launch that has been sent: watch it, end it in time, and see its release through."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from core.money import ZERO
from core.slots import instant, to_datetime
from core.text import duration
from fleet.backends.errors import BackendError
from fleet.backends.interface import Worker, WorkerState
from fleet.backends.runner.receipts import Outcome
from fleet.backends.storage import Store
from planner.dispatch.alarms import alarm_raise
from planner.dispatch.limits import NOTICE_SECONDS, Limit, cost_at, first_limit
from planner.dispatch.orders import is_spot
from planner.dispatch.poll import WorkerListing, changed_fields
from planner.dispatch.records import TrackedWorker, ended, tracked_workers, update
from planner.dispatch.run_results import Evidence
from planner.models import Launch, LaunchRules
from planner.states import Ending

MOST_SENDS = 3
# A runner that has been silent for this long is looked up in the durable location.
SILENCE = timedelta(seconds=45)
# A shared folder may show another machine's files this much later.
FILE_LAG = timedelta(seconds=90)
# From a runner's last receipt to the end of its machine.
SHUTDOWN = timedelta(minutes=2)
LONGEST_WAIT_FOR_STORAGE = timedelta(hours=1)
LET_GO = (WorkerState.STOPPED, WorkerState.GONE)
# For these the runner gets no time for a last checkpoint.
ABRUPT = (Ending.CANCELLED, Ending.MISMATCH, Ending.DEADLINE)


@dataclass
class LaunchReconciler:
    launch: Launch
    listing: WorkerListing
    store: Store
    rules: LaunchRules
    release: Callable[[Worker, bool], None]  # with whether to keep its disks
    now: datetime

    def reconcile(self) -> bool:
        """True if it should be sent, for the first time or again. Raises Stale."""
        launch = self.launch
        if launch.state == Launch.State.INTENDED:
            if launch.ending:
                update(launch, state=Launch.State.RELEASED, released_at=self.now)
            return not launch.ending
        if self.listing.by_key is not None:
            update(launch, **changed_fields(self.listing, launch, self.now))
        self._end_extras()
        if not launch.ending and (reason := self._reason_to_end()):
            update(launch, **ended(*reason, self.now), released_at=self._stopped_by_itself_at())
        if launch.ending and launch.state != Launch.State.RELEASING and not self._waits_for_checkpoint():
            update(launch, state=Launch.State.RELEASING)
        if launch.state == Launch.State.RELEASING:
            self._release()
        self._note_overrun()
        return not launch.ending and self._has_vanished() and self.evidence is not None

    @property
    def workers(self) -> list[TrackedWorker]:
        return [worker for worker in tracked_workers(self.launch) if not worker.is_extra]

    @property
    def limit(self) -> Limit | None:
        return first_limit(self.launch, self.launch.sent_at or self.now, self.launch.order.grace_seconds)

    @cached_property
    def evidence(self) -> Evidence | None:
        """None while the durable location cannot be read."""
        launch, order = self.launch, self.launch.order
        try:
            found = Evidence(order, self.store.receipts(order))
        except BackendError as error:
            self._alarm("storage", f"The files of {launch.job} cannot be read. {error}")
            return None
        if found.receipts:
            began = max(launch.created_at, min(self.now, to_datetime(found.receipts[0].started_at)))
            at = found.checkpoint_at and min(self.now, to_datetime(found.checkpoint_at))
            is_newer = at and found.checkpoint_at != launch.their_checkpoint
            checkpoint = {"checkpoint_at": at, "their_checkpoint": found.checkpoint_at} if is_newer else {}
            times = {"held_at": launch.held_at or began, "running_at": launch.running_at or began}
            update(launch, has_begun=True, **times, **checkpoint)
            if not launch.heard_at or launch.heard_at < self.now - SILENCE:
                percent = min((each.percent for each in found.receipts if each.percent), default=None)
                if percent != launch.percent:
                    Launch.objects.filter(pk=launch.pk).update(percent=percent)
        return found

    def _reason_to_end(self) -> tuple[Ending, str] | None:
        launch, now, limit = self.launch, instant(self.now), self.limit
        if launch.mismatch:
            return Ending.MISMATCH, launch.mismatch
        if rejected := next((each for each in self.listing.workers_of(launch) if each.is_rejected), None):
            return Ending.REJECTED, rejected.reason
        if self._has_exited():
            return Ending.EXITED, ""
        if limit and now >= limit.stop_at:
            return limit.ending, ""
        if launch.running_at:
            if self._is_mute(launch.running_at):
                return Ending.LOST, "Its machine ran, and its runner never began."
            pause_at = instant(launch.run.ends_at) - launch.order.grace_seconds - 2 * NOTICE_SECONDS
            return (Ending.PAUSED, "As planned.") if not launch.run.completes and now >= pause_at else None
        return self._reason_to_give_back()

    def _has_vanished(self) -> bool:
        """Its request made nothing, or nothing that is still listed."""
        return not self.launch.workers and self.listing.is_late_for(self.launch)

    def _is_mute(self, since: datetime) -> bool:
        """One that has begun may be at work out of earshot, so that is left to a person."""
        launch, long_ago = self.launch, self.now - timedelta(minutes=self.rules.start_minutes)
        if max(since, launch.heard_at or since) > long_ago or self.evidence is None:
            return False
        if launch.has_begun and self.evidence.last_word_at < instant(long_ago):
            self._alarm(
                "mute", f"The runner of {launch.job} has stopped reporting, but its machine still runs."
            )
        return not launch.has_begun

    def _stopped_by_itself_at(self) -> datetime | None:
        """So that the time in which gpuplan was not looking is not charged."""
        if not self.listing.is_final_for(self.launch) or any(
            each.state not in LET_GO for each in self.workers
        ):
            return None
        if not (self.evidence and self.evidence.receipts and self.launch.held_at):
            return None
        return max(self.launch.held_at, min(self.now, to_datetime(self.evidence.last_word_at) + SHUTDOWN))

    def _has_exited(self) -> bool:
        if self._has_vanished():
            return bool(self.evidence and self.evidence.receipts)
        launch, over = self.launch, [worker for worker in self.workers if worker.is_over]
        is_heard = launch.heard_at and launch.heard_at > self.now - SILENCE and not launch.reported_end
        if not self.workers or (is_heard and launch.has_begun and not over):
            return False
        if len(over) == len(self.workers):
            return True
        if (evidence := self.evidence) is None:
            return any(worker.was_reclaimed for worker in over)
        in_trouble = evidence.saying(Outcome.FAILED, Outcome.INTERRUPTED, Outcome.STOPPED)
        return bool(in_trouble) or evidence.claims_success or not all(map(evidence.is_done_with, over))

    def _reason_to_give_back(self) -> tuple[Ending, str] | None:
        """A gang gets all its GPUs or none."""
        launch, machines = self.launch, sum(worker.machines for worker in self.workers)
        if not self.listing.is_final_for(launch):
            return None
        if not machines:
            return (Ending.NO_ANSWER, launch.detail) if launch.sends >= MOST_SENDS else None
        if machines < launch.order.machines:
            return Ending.NO_CAPACITY, f"It got {machines} of its {launch.order.machines} machines."
        waited, patience = (
            self.now - (launch.sent_at or self.now),
            timedelta(minutes=self.rules.start_minutes),
        )
        if any(worker.is_partial for worker in self.listing.workers_of(launch)):
            patience /= 4  # Its part blocks GPUs that others could use.
        if waited < patience:
            return None
        reason = next((worker.reason for worker in self.workers if worker.reason), "")
        return Ending.NO_CAPACITY, f"It had not started after {duration(waited.total_seconds())}. {reason}"

    def _waits_for_checkpoint(self) -> bool:
        launch, order, limit = self.launch, self.launch.order, self.limit
        until = instant(launch.ending_at or self.now) + order.grace_seconds + NOTICE_SECONDS
        if launch.ending in ABRUPT or not launch.running_at:
            return False
        if self.evidence and self.evidence.is_uploading and not any(each.is_over for each in self.workers):
            return limit is None or instant(self.now) < limit.release_at
        if instant(self.now) >= min(until, limit.release_at if limit else until):
            return False
        if is_spot(order) and self.evidence and self.evidence.saying(Outcome.UNSAVED):
            return True  # It cannot be stopped, so it needs a moment to have its disks kept.
        if not order.checkpoints:
            return False
        final = self.evidence.final_ranks if self.evidence else set()
        ranks = (range(each.rank, each.rank + each.machines) for each in self.workers if not each.is_over)
        if all(final.issuperset(each) for each in ranks):
            return False
        if not self.rules.is_copy:
            with suppress(BackendError):  # The answer to its next report says so too.
                self.store.ask_to_stop(order)
        return True

    def _release(self) -> None:
        launch = self.launch
        has_run = launch.workers or launch.has_begun
        is_concluded = not has_run or launch.missing_output is not None or self._conclude()
        is_safe = is_concluded and launch.ending != Ending.UNSAVED
        keeps_disks = launch.tariff is not None and (
            not is_safe or (launch.order.keep_disks and launch.has_begun)
        )
        left = [worker for worker in tracked_workers(launch) if worker.state != WorkerState.GONE]
        holding = [worker for worker in left if worker.state != WorkerState.STOPPED]
        for worker in (each for each in (holding if keeps_disks else left) if not each.is_extra):
            self.release(worker.as_worker(launch.key), keeps_disks)
        if holding or not self.listing.is_final_for(launch):
            return
        update(launch, released_at=launch.released_at or self.now)
        if is_concluded and (keeps_disks or not left):
            update(launch, state=Launch.State.RELEASED, has_disks=bool(left), keeps_disks=bool(left))

    def _conclude(self) -> bool:
        """Decides how the program ended. Until that is known, no disk is deleted."""
        launch, evidence, missing = self.launch, self.evidence, None
        waited = self.now - (launch.ending_at or self.now)
        with suppress(BackendError):
            missing = self.store.missing_output(launch.order) if evidence else None
        if evidence is None or missing is None:
            if waited < LONGEST_WAIT_FOR_STORAGE:
                return False
            missing, verdict = "The durable location cannot be read.", (Ending.UNSAVED, "")
        elif not missing:
            verdict = Ending.COMPLETED, ""
        elif evidence.saying(Outcome.UNSAVED):
            verdict = Ending.UNSAVED, evidence.saying(Outcome.UNSAVED)[0].message
        elif evidence.claims_success:
            verdict = Ending.UNSAVED, missing
        elif launch.reported_end == Outcome.UNSAVED or evidence.is_uploading or self._has_shut_down_mute():
            verdict = Ending.UNSAVED, "Its runner could not finish writing there."
        elif launch.ending == Ending.EXITED:
            verdict = evidence.why_it_exited(self.workers, self.limit)
        else:
            verdict = Ending(launch.ending), launch.detail
        if verdict[0] in (Ending.UNSAVED, Ending.LOST) and waited < FILE_LAG:
            return False
        if launch.ending == Ending.CANCELLED:
            verdict = Ending.CANCELLED, ""
        update(launch, ending=verdict[0], detail=verdict[1][:500], missing_output=missing[:300])
        return True

    def _has_shut_down_mute(self) -> bool:
        """A runner that cannot write even its last receipt still stops its machine, to keep the output."""
        launch, final = self.launch, self.evidence.final_ranks if self.evidence else set()
        stopped = (each.rank for each in self.workers if each.state == WorkerState.STOPPED)
        by_itself = launch.released_at and launch.ending_at and launch.released_at <= launch.ending_at
        return bool(by_itself) and launch.has_begun and not final.issuperset(stopped)

    def _end_extras(self) -> None:
        for worker in tracked_workers(self.launch):
            if worker.is_extra and worker.state != WorkerState.GONE:
                self.release(worker.as_worker(self.launch.key), False)
                self._alarm(
                    "extra", f"{self.launch.job} had a second machine, {worker.id}. It is being ended."
                )

    def _note_overrun(self) -> None:
        launch, limit = self.launch, self.limit
        seconds = instant(launch.released_at or self.now) - limit.crossed_at if limit else 0
        is_missing = launch.released_at is None and all(each.missing_since for each in self.workers)
        if limit and launch.held_at and seconds > 0 and not (is_missing and self.listing.by_key is not None):
            over = (
                ZERO if launch.allowance is None else max(ZERO, cost_at(launch, self.now) - launch.allowance)
            )
            update(launch, overrun=over, overrun_seconds=seconds)
            what = {Ending.CEILING: "cost limit", Ending.DEADLINE: "deadline"}.get(limit.ending, "time limit")
            self._alarm(
                "overrun", f"{launch.job} is past its {what}: {launch.backend} did not release it in time."
            )

    def _alarm(self, about: str, text: str) -> None:
        alarm_raise(f"launch {self.launch.pk} {about}", text, self.launch.get_absolute_url(), now=self.now)
