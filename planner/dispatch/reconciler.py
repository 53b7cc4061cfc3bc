"""One pass of the dispatcher. It may be run twice at once, or be killed at any point."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models import prefetch_related_objects

from core.prepared import prepared
from core.slots import instant
from fleet.backends.errors import BackendError
from fleet.backends.interface import Worker
from fleet.backends.storage import Store
from fleet.models import Backend
from fleet.services.backends import connect, durable_store
from planner.dispatch.alarms import alarm_raise, alarms_clear
from planner.dispatch.copies import detect_copy
from planner.dispatch.create import create_due_launches
from planner.dispatch.disks import expire_kept_disks, track_kept_disks
from planner.dispatch.launch_lifecycle import LaunchReconciler
from planner.dispatch.log_collection import LogCollector
from planner.dispatch.models import Stale
from planner.dispatch.orphans import clean_up_orphans, without_record
from planner.dispatch.pace import due_backends
from planner.dispatch.poll import WorkerListing
from planner.dispatch.run_sync import sync_runs
from planner.dispatch.services import RESTORED
from planner.dispatch.submit import Submitter
from planner.models import Clock, Launch, LaunchRules
from planner.runs.tick import follow_clock, is_same_slot

logger = logging.getLogger(__name__)

ALARM_AFTER = timedelta(minutes=2)
# Neither new launches nor a provider that times out may keep the next pass from a cost limit for longer.
TIME_FOR_CALLS = timedelta(seconds=20)


def reconcile(clock: Callable[[], datetime], *, is_paced: bool = False) -> None:
    """A paced pass leaves out the back ends that `due_backends` does not name, unless a run is due there."""
    backends = list(prepared(Backend).select_related("root"))
    if not backends:
        return
    rules = detect_copy(now=clock())
    if not rules.is_stopped:
        alarms_clear(RESTORED, now=clock())
    due: set[int] = set()
    with _logging_errors("Preparing launches"):
        if not is_same_slot(Clock.load().ticked_at, clock()):
            follow_clock(now=clock())  # Its own task may wait behind a slow mail server.
        due |= create_due_launches(clock())
    due |= due_backends(backends, clock())
    if not is_paced:
        due |= set(prepared(Launch).filter(closed_at=None).values_list("backend", flat=True))
    if due:
        _reconcile_backends(backends, due, rules, clock)
    sync_runs(clock())


def _reconcile_backends(
    backends: list[Backend], due: set[int], rules: LaunchRules, clock: Callable[[], datetime]
) -> None:
    store = durable_store()
    passes = [_BackendPass(each, rules, store, clock) for each in backends if each.pk in due]
    # A job that is about to be sent may be running on any back end, on a machine that has no record.
    if any(launch.state == Launch.State.INTENDED for each in passes for launch in each.launches):
        passes += [_BackendPass(each, rules, store, clock) for each in backends if each.pk not in due]
    with ThreadPoolExecutor() as threads:
        listings = list(threads.map(_BackendPass.list_workers, passes))
    for backend_pass, listing in zip(passes, listings, strict=True):
        with _logging_errors(f"Reconciling {backend_pass.backend}"):
            backend_pass.reconcile(listing)
    workers = [worker for listing in listings for worker in listing.workers]
    unrecorded = without_record(workers, rules.installation_id)
    for backend_pass in passes:
        backend_pass.send(unrecorded)


@contextmanager
def _logging_errors(what: str) -> Iterator[None]:
    """Logs an error and goes on, since one launch must not keep the others from being released."""
    try:
        yield
    except Stale:
        pass
    except Exception:
        logger.exception("%s failed", what)


@dataclass
class _BackendPass:
    backend: Backend
    rules: LaunchRules
    store: Store
    clock: Callable[[], datetime]
    error: str = ""
    time_lost: timedelta = timedelta()  # in releases that failed

    def __post_init__(self) -> None:
        self.client = connect(self.backend, self.rules.installation_id)
        self.to_send: list[Launch] = []
        rows = prepared(Launch).filter(backend=self.backend, closed_at=None)
        rows = rows.exclude(state=Launch.State.RELEASED)
        self.launches = list(rows.select_related("job", "run").order_by("pk"))
        for launch in self.launches:
            launch.backend = self.backend

    def list_workers(self) -> WorkerListing:
        began = self.clock()
        by_key = defaultdict(list)
        try:
            for worker in self.client.workers():
                by_key[worker.key].append(worker)
            for launch in (each for each in self.launches if each.key not in by_key):
                # Only when it is first missed: Slurm may have forgotten how it ended.
                if any(not (each.is_over or each.missing_since) for each in launch.tracked_workers):
                    for worker in self.client.forgotten_workers(launch.key, instant(launch.created_at)):
                        by_key[launch.key].append(worker)
        except Exception as error:
            if not isinstance(error, BackendError):
                logger.exception("Listing the workers of %s failed", self.backend)
            self.error = str(error) or type(error).__name__
            return WorkerListing(began, None)
        return WorkerListing(began, dict(by_key))

    def reconcile(self, listing: WorkerListing) -> None:
        logs = LogCollector(self.client, self.store, self.clock)
        for launch in self.launches:
            with _logging_errors(f"Reconciling {launch}"):
                step = LaunchReconciler(
                    launch, listing, self.store, self.rules, self._release, logs, self.clock()
                )
                if step.reconcile():
                    self.to_send.append(launch)
        if listing.by_key is not None:
            clean_up_orphans(self.backend, listing, self.rules, self._release, self.clock())
            self._review_disks(listing)
        self._record_health(listing)

    def _review_disks(self, listing: WorkerListing) -> None:
        """Checks the kept disks only once a minute, since they cost little and there may be many."""
        last = self.backend.looked_at
        if last is None or instant(last) // 60 != instant(listing.began) // 60:
            track_kept_disks(self.backend, listing)
            if not self.rules.is_copy:
                expire_kept_disks(self.backend, listing.began)

    def send(self, unrecorded: list[Worker]) -> None:
        submitter = Submitter(self.client, self.store, unrecorded, self.clock)
        until = self.clock() + TIME_FOR_CALLS
        prefetch_related_objects(self.to_send, "job__team", "run__pool__site", "run__pool__gpu_type")
        for launch in self.to_send:
            if self.clock() < until:
                with _logging_errors(f"Sending {launch}"):
                    submitter.send(launch)

    def _release(self, worker: Worker, keep_disks: bool) -> None:
        if self.rules.is_copy or self.time_lost >= TIME_FOR_CALLS:
            return
        began = self.clock()
        try:
            self.client.release(worker, keep_disks=keep_disks)
        except BackendError as error:
            self.time_lost += self.clock() - began
            self.error = self.error or f"{worker.id} could not be released. {error}"

    def _record_health(self, listing: WorkerListing) -> None:
        backend = self.backend
        now = self.clock()
        since = (backend.failing_since or now) if self.error else None
        Backend.objects.filter(pk=backend.pk).update(
            looked_at=listing.began, error=self.error[:500], failing_since=since
        )
        subject = f"backend {backend.pk} fails"
        if since and self.launches and now - since >= ALARM_AFTER:
            text = f"{backend} fails while it has runs, so their limits may be crossed. {self.error}"
            alarm_raise(subject, text, backend.get_absolute_url(), now=now)
        elif backend.failing_since and not since:
            alarms_clear(subject, now=now)
