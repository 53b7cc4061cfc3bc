"""Compares a launch with what its provider lists: adopts workers, checks them, and accrues their cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from core.money import to_fine, total
from core.slots import HOUR, instant, to_datetime
from fleet.backends.interface import Worker, WorkerState
from planner.dispatch.records import TrackedWorker, stored, tracked_workers
from planner.models import Launch

# By then a request has either taken effect and is listed, or never will be.
SETTLE = timedelta(seconds=120)
# A list may leave a worker out for a moment.
MISSING_GRACE_SECONDS = 40
# A granted rate may include a little for disks.
RATE_SLACK = Decimal("1.01")


@dataclass(frozen=True)
class WorkerListing:
    """One list of a back end's workers, begun after the launches were read. None: it did not answer."""

    began: datetime
    by_key: Mapping[str, Sequence[Worker]] | None

    @property
    def workers(self) -> list[Worker]:
        """All that still exist."""
        return [
            each for group in (self.by_key or {}).values() for each in group if each.state != WorkerState.GONE
        ]

    def workers_of(self, launch: Launch) -> Sequence[Worker]:
        return (self.by_key or {}).get(launch.key, ())

    def is_late_for(self, launch: Launch) -> bool:
        return self.by_key is not None and self.began >= (launch.sent_at or launch.created_at) + SETTLE

    def is_final_for(self, launch: Launch) -> bool:
        """Whether no more of its workers can turn up."""
        workers = [worker for worker in tracked_workers(launch) if not worker.is_extra]
        is_whole = sum(worker.machines for worker in workers) >= launch.order.machines
        is_listed = all(worker.is_listed for worker in workers) and (launch.is_answered or is_whole)
        return self.by_key is not None and (is_listed or self.is_late_for(launch))


def changed_fields(listing: WorkerListing, launch: Launch, now: datetime) -> dict[str, Any]:
    """The launch's fields as the listing shows them."""
    listed, known = listing.workers_of(launch), {worker.id: worker for worker in tracked_workers(launch)}
    for worker in known.values():
        if worker.is_listed or listing.is_late_for(launch):
            since = worker.missing_since or instant(listing.began)
            is_gone = (
                launch.state == Launch.State.RELEASING
                or instant(listing.began) - since >= MISSING_GRACE_SECONDS
            )
            state = WorkerState.GONE.value if is_gone else worker.state
            known[worker.id] = replace(worker, state=state, missing_since=since)
    for found in sorted(listed, key=lambda worker: (worker.created or 0, worker.id)):
        before, seen = known.get(found.id), TrackedWorker.of(found, is_listed=True)
        is_extra = before.is_extra if before else any(other.rank == found.rank for other in known.values())
        was_reclaimed = seen.was_reclaimed or bool(before and before.was_reclaimed and before.is_listed)
        known[found.id] = replace(seen, is_extra=is_extra, was_reclaimed=was_reclaimed)
    values: dict[str, Any] = {"workers": stored(known.values())}
    ours = [worker for worker in listed if not known[worker.id].is_extra]
    if launch.held_at is None and (held_at := _held_since(launch, ours, bool(known), now)):
        values |= {"held_at": held_at, "accrued_at": held_at}
    if launch.state == Launch.State.REQUESTED:
        values["mismatch"] = next(
            filter(None, (_mismatch(launch, worker) for worker in ours)), launch.mismatch
        )
        if (
            sum(worker.machines for worker in ours if worker.state == WorkerState.RUNNING)
            >= launch.order.machines
        ):
            values |= {"state": Launch.State.RUNNING, "running_at": now}
    return values | _rate_change(launch, ours, now)


def _held_since(launch: Launch, listed: Sequence[Worker], exists: bool, now: datetime) -> datetime | None:
    """A provider bills from the request on. A scheduler's queue holds nothing."""
    if launch.tariff is None:
        return (
            now
            if any(worker.state in (WorkerState.STARTING, WorkerState.RUNNING) for worker in listed)
            else None
        )
    created = [to_datetime(worker.created) for worker in listed if worker.created]
    return max(launch.created_at, min([launch.sent_at or now, *created])) if exists else None


def _mismatch(launch: Launch, worker: Worker) -> str:
    ordered, granted = launch.order.product, worker.product
    for name, label in (("name", "product"), ("gpus", "GPUs"), ("purchase", "purchase option")):
        if granted and (wanted := getattr(ordered, name)) and getattr(granted, name) not in (wanted, "", 0):
            return f"Its {label}: {getattr(granted, name)}, not {wanted}."
    if granted and granted.gpu_type not in (ordered.gpu_type, ""):
        return f"Its GPUs are {granted.gpu_type}, not {ordered.gpu_type}."
    if granted and granted.location and not granted.location.lower().startswith(ordered.location.lower()):
        return f"It is in {granted.location}, not {ordered.location}."
    if launch.most_usd is not None and (worker.usd_per_hour or 0) > launch.most_usd * RATE_SLACK:
        return f"A machine costs {worker.usd_per_hour:.4f} USD an hour; {launch.most_usd:.4f} was the most."
    return ""


def _rate_change(launch: Launch, listed: Sequence[Worker], now: datetime) -> dict[str, Any]:
    granted = [worker.usd_per_hour for worker in listed if worker.usd_per_hour]
    if not (granted and launch.usd_rate) or launch.released_at:
        return {}
    rate = to_fine(total(granted) / len(granted) * launch.order.machines * launch.usd_rate + launch.disk_rate)
    if rate == launch.rate or launch.running_at is None or launch.accrued_at is None:
        return {"rate": rate}
    accrued = launch.accrued + launch.rate * (instant(now) - instant(launch.accrued_at)) / HOUR
    return {"rate": rate, "accrued": to_fine(accrued), "accrued_at": now}
