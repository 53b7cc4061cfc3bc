"""The state machine of one launch: watches it, ends it in time, and confirms its release."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from django.db.models import Q

from core.money import ZERO
from core.slots import FOREVER, instant, to_datetime
from core.text import duration
from fleet.backends.errors import BackendError
from fleet.backends.interface import WorkerState
from fleet.backends.runner.receipts import Outcome
from fleet.backends.storage import Store
from planner.dispatch.alarms import alarm_raise
from planner.dispatch.causes import cause_of_pause
from planner.dispatch.limits import NOTICE_SECONDS, RELEASE_SECONDS, Limit, cost_at, first_limit
from planner.dispatch.log_collection import LogCollector
from planner.dispatch.orders import is_spot
from planner.dispatch.poll import Release, WorkerListing, changed_fields
from planner.dispatch.run_results import RunResults
from planner.models import Launch, LaunchRules
from planner.states import Ending

MOST_SENDS = 3
# A runner that has been silent for this long is looked up in the durable location.
SILENCE = timedelta(seconds=45)
# A shared folder may show another machine's files this much later.
FILE_LAG = timedelta(seconds=90)
# From a runner's last receipt to the end of its machine.
SHUTDOWN = timedelta(minutes=2)
# From a runner's last report to the end of its process.
EXIT = timedelta(seconds=3)
LONGEST_WAIT_FOR_STORAGE = timedelta(hours=1)
WITHOUT_GPUS = (WorkerState.STOPPED, WorkerState.GONE)
# For these the runner gets no time for a last checkpoint.
ABRUPT = (Ending.CANCELLED, Ending.MISMATCH, Ending.DEADLINE)


@dataclass
class LaunchReconciler:
    launch: Launch
    listing: WorkerListing
    store: Store
    rules: LaunchRules
    release: Release
    logs: LogCollector
    now: datetime

    def reconcile(self) -> bool:
        """Advances the launch. Returns whether to send it, for the first time or again. Raises Stale."""
        launch = self.launch
        if launch.state == Launch.State.INTENDED:
            if launch.ending:
                launch.save_changes(state=Launch.State.RELEASED, released_at=self.now)
            return not launch.ending
        if self.listing.by_key is not None:
            launch.save_changes(**changed_fields(self.listing, launch, self.now))
        self._end_extras()
        if not launch.ending and (reason := self._reason_to_end()):
            launch.end(*reason, self.now, released_at=self._stopped_by_itself_at())
        if launch.ending and launch.state != Launch.State.RELEASING and not self._waits_for_checkpoint():
            launch.save_changes(state=Launch.State.RELEASING)
        if launch.state == Launch.State.RELEASING:
            self._release()
        self._note_overrun()
        return not launch.ending and self._has_vanished() and self.results is not None

    @property
    def limit(self) -> Limit | None:
        return first_limit(self.launch, self.launch.sent_at or self.now, self.launch.order.grace_seconds)

    @cached_property
    def results(self) -> RunResults | None:
        """Reads the receipts and records their progress. None while the durable location cannot be read."""
        launch = self.launch
        try:
            found = RunResults(launch.order, self.store.receipts(launch.order))
        except BackendError as error:
            self._alarm("storage", f"The files of {launch.job} cannot be read. {error}")
            return None
        if found.receipts:
            began = max(launch.created_at, min(self.now, to_datetime(found.receipts[0].started_at)))
            times: dict[str, object] = {
                "held_at": launch.held_at or began,
                "running_at": launch.running_at or began,
            }
            if (saved := found.checkpoint_at) and saved != launch.their_checkpoint:
                times |= {"checkpoint_at": min(self.now, to_datetime(saved)), "their_checkpoint": saved}
            launch.save_changes(has_begun=True, **times)
            self.logs.fetch_stored(launch, found.receipts, self.now)
            if not launch.heard_at or launch.heard_at < self.now - SILENCE:
                percent = min((each.percent for each in found.receipts if each.percent), default=None)
                if percent != launch.percent:
                    Launch.objects.filter(pk=launch.pk).update(percent=percent)
        return found

    def _reason_to_end(self) -> tuple[Ending, str] | None:
        launch, limit = self.launch, self.limit
        now = instant(self.now)
        if launch.mismatch:
            return Ending.MISMATCH, launch.mismatch
        if rejected := next((each for each in self.listing.workers_of(launch) if each.is_rejected), None):
            return (Ending.NEEDS_ADMIN if rejected.needs_admin else Ending.REJECTED), rejected.reason
        if self._has_exited():
            return Ending.EXITED, ""
        if limit and now >= limit.stop_at:
            return limit.ending, ""
        if launch.running_at:
            if self._runner_never_began(launch.running_at):
                return Ending.LOST, "Its machine ran, and its runner never began."
            pause_at = instant(launch.run.ends_at) - launch.order.grace_seconds - 2 * NOTICE_SECONDS
            if launch.run.completes or now < pause_at:
                return None
            return Ending.PAUSED, cause_of_pause(launch)
        return self._reason_not_to_wait()

    def _has_vanished(self) -> bool:
        """Whether its request is known to have made no worker."""
        return not self.launch.workers and self.listing.is_settled_for(self.launch)

    def _runner_never_began(self, since: datetime) -> bool:
        """Whether it missed the start timeout. One that began and fell silent only raises an alarm."""
        launch = self.launch
        long_ago = self.now - timedelta(minutes=self.rules.start_minutes)
        if max(since, launch.heard_at or since) > long_ago or self.results is None:
            return False
        if launch.has_begun and self.results.last_receipt_at < instant(long_ago):
            text = f"The runner of {launch.job} has stopped reporting, but its machine still runs."
            self._alarm("mute", text)
        return not launch.has_begun

    def _stopped_by_itself_at(self) -> datetime | None:
        """When its machines stopped by themselves, so that the time until gpuplan noticed is not charged."""
        launch = self.launch
        has_stopped = all(each.state in WITHOUT_GPUS for each in launch.ordered_workers)
        if not (has_stopped and self.listing.is_final_for(launch)):
            return None
        if not (self.results and self.results.receipts and launch.held_at):
            return None
        return max(launch.held_at, min(self.now, to_datetime(self.results.last_receipt_at) + SHUTDOWN))

    def _has_exited(self) -> bool:
        if self._has_vanished():
            return bool(self.results and self.results.receipts)
        launch, workers = self.launch, self.launch.ordered_workers
        over = [worker for worker in workers if worker.is_over]
        is_reporting = launch.heard_at and launch.heard_at > self.now - SILENCE and not launch.reported_end
        if not workers or (is_reporting and launch.has_begun and not over):
            return False
        if len(over) == len(workers):
            return True
        if (results := self.results) is None:
            return any(worker.was_reclaimed for worker in over)
        in_trouble = results.with_outcome(Outcome.FAILED, Outcome.INTERRUPTED, Outcome.STOPPED)
        return bool(in_trouble) or results.claims_success or not all(map(results.has_succeeded, over))

    def _reason_not_to_wait(self) -> tuple[Ending, str] | None:
        """Why a launch that does not run yet should be given up. A gang gets all its GPUs or none."""
        launch = self.launch
        machines = sum(worker.machines for worker in launch.ordered_workers)
        if not self.listing.is_final_for(launch):
            return None
        if not machines:
            return (Ending.NO_ANSWER, launch.detail) if launch.sends >= MOST_SENDS else None
        if machines < launch.order.machines:
            return Ending.NO_CAPACITY, f"It got {machines} of its {launch.order.machines} machines."
        waited = self.now - (launch.sent_at or self.now)
        timeout = timedelta(minutes=self.rules.start_minutes)
        if any(worker.is_partial for worker in self.listing.workers_of(launch)):
            timeout /= 4  # Its part blocks GPUs that others could use.
        if waited < timeout or waited < timeout + self._time_to_make_room():
            return None
        reason = next((worker.reason for worker in launch.ordered_workers if worker.reason), "")
        return Ending.NO_CAPACITY, f"It had not started after {duration(waited.total_seconds())}. {reason}"

    def _time_to_make_room(self) -> timedelta:
        """The time that runs on its own pool had to pause, if they still held GPUs when it was sent."""
        launch = self.launch
        pausing = Launch.objects.filter(
            Q(released_at=None) | Q(released_at__gt=launch.sent_at),
            run__pool=launch.run.pool_id,
            ending=Ending.PAUSED,
            ending_at__lte=launch.sent_at,
        )
        seconds = self.rules.grace_seconds + NOTICE_SECONDS + RELEASE_SECONDS
        return timedelta(seconds=seconds if launch.tariff is None and pausing.exists() else 0)

    def _waits_for_checkpoint(self) -> bool:
        launch, order, workers = self.launch, self.launch.order, self.launch.ordered_workers
        release_at = limit.release_at if (limit := self.limit) else FOREVER
        if launch.ending in ABRUPT or not launch.running_at:
            return False
        if self.results and self.results.is_uploading and not any(each.is_over for each in workers):
            return instant(self.now) < release_at
        grace_ends_at = instant(launch.ending_at or self.now) + order.grace_seconds + NOTICE_SECONDS
        if instant(self.now) >= min(grace_ends_at, release_at):
            return False
        if is_spot(order) and self.results and self.results.with_outcome(Outcome.UNSAVED):
            return True  # It cannot be stopped, so it needs a moment to have its disks kept.
        if not order.checkpoints:
            return False
        final = self.results.final_ranks if self.results else set()
        ranks = (range(each.rank, each.rank + each.machines) for each in workers if not each.is_over)
        if all(final.issuperset(each) for each in ranks):
            return False
        if not self.rules.is_copy:
            with suppress(BackendError):  # The answer to its next report says so too.
                self.store.ask_to_stop(order)
        return True

    def _release(self) -> None:
        launch = self.launch
        has_run = launch.workers or launch.has_begun
        is_decided = not has_run or launch.missing_output is not None or self._decide_ending()
        is_safe = is_decided and launch.ending != Ending.UNSAVED
        needs_disks = not is_safe or (launch.order.keep_disks and launch.has_begun)
        keeps_disks = needs_disks and launch.tariff is not None
        left = [worker for worker in launch.tracked_workers if worker.state != WorkerState.GONE]
        holding = [worker for worker in left if worker.state != WorkerState.STOPPED]
        if launch.held_at and not self._is_exiting:
            self.logs.fetch_from_workers(launch, self.now)
        for worker in holding if keeps_disks else left:
            if not (worker.is_extra or self._is_exiting):
                self.release(worker.as_worker(launch.key), keeps_disks)
        if holding or not self.listing.is_final_for(launch):
            return
        launch.save_changes(released_at=launch.released_at or self.now)
        if is_decided and (keeps_disks or not left):
            results = self.results if has_run else None
            if has_run:
                self.logs.finish(launch, results.receipts if results else None, self.now)
            launch.save_changes(
                state=Launch.State.RELEASED,
                has_disks=bool(left),
                keeps_disks=bool(left),
                exit_code=results.exit_code if results else None,
            )

    @property
    def _is_exiting(self) -> bool:
        """Whether its runner has just reported its end. Released now, Slurm would list it as cancelled."""
        launch = self.launch
        is_fresh = launch.heard_at is not None and self.now < launch.heard_at + EXIT
        return is_fresh and bool(launch.reported_end) and launch.tariff is None

    def _decide_ending(self) -> bool:
        """Decides how the program ended. Until that is known, no disk is deleted."""
        launch, results = self.launch, self.results
        missing = None
        waited = self.now - (launch.ending_at or self.now)
        with suppress(BackendError):
            missing = self.store.missing_output(launch.order) if results else None
        if results is None or missing is None:
            if waited < LONGEST_WAIT_FOR_STORAGE:
                return False
            missing = "The durable location cannot be read."
            ending, detail = Ending.UNSAVED, ""
        elif not missing:
            ending, detail = Ending.COMPLETED, ""
        elif unsaved := results.with_outcome(Outcome.UNSAVED):
            ending, detail = Ending.UNSAVED, unsaved[0].message
        elif results.claims_success:
            ending, detail = Ending.UNSAVED, missing
        elif (
            launch.reported_end == Outcome.UNSAVED or results.is_uploading or self._stopped_silently(results)
        ):
            ending, detail = Ending.UNSAVED, "Its runner could not finish writing there."
        elif launch.ending == Ending.EXITED:
            ending, detail = results.why_it_exited(launch.ordered_workers, self.limit)
        else:
            ending, detail = Ending(launch.ending), launch.detail
        if ending in (Ending.UNSAVED, Ending.LOST) and waited < FILE_LAG:
            return False
        if launch.ending == Ending.CANCELLED:
            ending, detail = Ending.CANCELLED, ""
        launch.save_changes(ending=ending, detail=detail[:500], missing_output=missing[:300])
        return True

    def _stopped_silently(self, results: RunResults) -> bool:
        """Whether a runner stopped its machine, to keep the output, but could write no last receipt."""
        launch = self.launch
        stopped = (each.rank for each in launch.ordered_workers if each.state == WorkerState.STOPPED)
        by_itself = launch.released_at and launch.ending_at and launch.released_at <= launch.ending_at
        return bool(by_itself) and launch.has_begun and not results.final_ranks.issuperset(stopped)

    def _end_extras(self) -> None:
        for worker in self.launch.tracked_workers:
            if worker.is_extra and worker.state != WorkerState.GONE:
                self.release(worker.as_worker(self.launch.key), False)
                text = f"{self.launch.job} had a second machine, {worker.id}. It is being ended."
                self._alarm("extra", text)

    def _note_overrun(self) -> None:
        launch, limit = self.launch, self.limit
        if not (limit and launch.held_at):
            return
        seconds = instant(launch.released_at or self.now) - limit.crossed_at
        is_missing = launch.released_at is None and all(each.missing_since for each in launch.ordered_workers)
        if seconds <= 0 or (is_missing and self.listing.by_key is not None):
            return
        over = ZERO if launch.allowance is None else max(ZERO, cost_at(launch, self.now) - launch.allowance)
        launch.save_changes(overrun=over, overrun_seconds=seconds)
        what = {Ending.CEILING: "cost limit", Ending.DEADLINE: "deadline"}.get(limit.ending, "time limit")
        text = f"{launch.job} is past its {what}: {launch.backend} did not release it in time."
        self._alarm("overrun", text)

    def _alarm(self, about: str, text: str) -> None:
        alarm_raise(f"launch {self.launch.pk} {about}", text, self.launch.get_absolute_url(), now=self.now)
