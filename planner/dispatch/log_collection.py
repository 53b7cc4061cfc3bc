"""Fetches the output that runners could not post: from the durable location, or else from the back end."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta

from core.prepared import prepared
from fleet.backends.errors import BackendError
from fleet.backends.interface import Backend
from fleet.backends.runner.receipts import Receipt
from fleet.backends.runner.runner import PIECE
from fleet.backends.storage import Store
from planner.logs.services import log_close_attempt, log_hold_backend_output, log_receive
from planner.models import JobLog, Launch
from planner.states import Ending

logger = logging.getLogger(__name__)

# In one pass, since machines cost money while their release waits.
TIME_FOR_LOGS = timedelta(seconds=10)
MOST_WORKERS = 4  # What keeps the runners from starting is the same on all machines.
HAS_SECRETS = (
    "The scheduler's or provider's own log is not shown, as the job's secrets are not redacted there."
)


@dataclass
class LogCollector:
    """For one pass over one back end. Its calls never raise, so that no log holds up a release."""

    client: Backend
    store: Store
    clock: Callable[[], datetime]
    time_spent: timedelta = timedelta()

    def fetch_stored(self, launch: Launch, receipts: Sequence[Receipt], now: datetime) -> None:
        """While it runs: fetches what the receipts announce."""
        if self.time_spent < TIME_FOR_LOGS and any(each.log_stored for each in receipts):
            with self._guarded(launch):
                log = _log_of(launch)
                for receipt in receipts:
                    if receipt.log_stored > log.position(receipt.rank)[1]:
                        self._fetch_rank(launch, receipt.rank, now)

    def fetch_from_workers(self, launch: Launch, now: datetime) -> None:
        """Before the release: fetches the back end's log of the workers whose runners have sent nothing."""
        if self.time_spent >= TIME_FOR_LOGS or launch.ending == Ending.COMPLETED or _may_hold_secrets(launch):
            return
        with self._guarded(launch):
            log, order = _log_of(launch), launch.order
            if log.backend_output is not None or len(log.received) == order.runners:
                return
            outputs: dict[int, str] = {}
            note = ""
            try:
                for worker in launch.ordered_workers[:MOST_WORKERS]:
                    found = self.client.log_of(worker.as_worker(launch.key), order)
                    outputs |= {rank: output.decode(errors="replace") for rank, output in found.items()}
            except BackendError as error:
                note = f"The log on {launch.backend} cannot be read. {error}"
            log_hold_backend_output(launch, outputs, note, now=now)

    def finish(self, launch: Launch, receipts: Sequence[Receipt] | None, now: datetime) -> None:
        """After the release: fetches the rest, and records what is missing. None: no receipt can be read."""
        lengths = {each.rank: each.log_length for each in receipts or ()}
        with self._guarded(launch):
            for rank in _unfinished_ranks(launch, lengths):
                if rank in lengths:
                    self._fetch_rank(launch, rank, now)
        with self._guarded(launch):
            unfinished, log = _unfinished_ranks(launch, lengths), _log_of(launch)
            outputs, note = {}, log.note
            if not unfinished:
                note = "The program printed nothing."
            elif _may_hold_secrets(launch) or (launch.order.secrets and receipts is None):
                note = HAS_SECRETS
            else:
                outputs = {} if log.received else self._batch_log(launch)
                outputs |= {int(rank): text for rank, text in (log.backend_output or {}).items()}
            if unfinished and launch.has_begun:
                note = f"No output has reached gpuplan. {note}".strip()
            log_close_attempt(launch, unfinished=unfinished, outputs=outputs, note=note, now=now)

    def _fetch_rank(self, launch: Launch, rank: int, now: datetime) -> None:
        if part := self.store.stored_log(launch.order, rank):
            log_receive(launch, part, now=now)

    def _batch_log(self, launch: Launch) -> dict[int, str]:
        with self._guarded(launch):
            return {0: self.store.batch_log(launch.order, PIECE).decode(errors="replace")}
        return {}

    @contextmanager
    def _guarded(self, launch: Launch) -> Iterator[None]:
        began = self.clock()
        try:
            yield
        except BackendError as error:
            logger.warning("The log of %s cannot be fetched. %s", launch, error)
        except Exception:
            logger.exception("Fetching the log of %s failed", launch)
        self.time_spent += self.clock() - began


def _log_of(launch: Launch) -> JobLog:
    return prepared(JobLog).filter(job=launch.job_id, launch=launch).first() or JobLog()


def _unfinished_ranks(launch: Launch, lengths: Mapping[int, int | None]) -> list[int]:
    """The machines whose output is not known to have arrived in full."""
    log = _log_of(launch)
    ends = ((rank, lengths.get(rank)) for rank in range(launch.order.runners))
    return [rank for rank, end in ends if end is None or end > log.position(rank)[1]]


def _may_hold_secrets(launch: Launch) -> bool:
    """Only the runner knows their values, and the back end's log has them as they were printed."""
    return bool(launch.order.secrets) and launch.has_begun
