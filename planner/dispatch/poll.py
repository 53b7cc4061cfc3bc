"""Compares a launch with what its provider lists: adopts workers, checks them, and accrues their cost."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from core.money import to_fine, total
from core.slots import HOUR, instant, to_datetime
from fleet.backends.interface import Worker, WorkerState
from planner.dispatch.models import TrackedWorker
from planner.models import Launch

# By then a request has either taken effect and is listed, or never will be.
SETTLE = timedelta(seconds=120)
# A list may leave a worker out for a moment.
MISSING_GRACE_SECONDS = 40
# A granted rate may include a little for disks.
RATE_SLACK = Decimal("1.01")

Release = Callable[[Worker, bool], None]  # The flag says whether to keep the worker's disks.


@dataclass(frozen=True)
class WorkerListing:
    """A back end's workers, listed after the launches were read. `by_key` is None if it did not answer."""

    began: datetime
    by_key: Mapping[str, Sequence[Worker]] | None

    @property
    def workers(self) -> list[Worker]:
        """All that still exist."""
        groups = (self.by_key or {}).values()
        return [each for group in groups for each in group if each.state != WorkerState.GONE]

    def workers_of(self, launch: Launch) -> Sequence[Worker]:
        return (self.by_key or {}).get(launch.key, ())

    def is_settled_for(self, launch: Launch) -> bool:
        return self.by_key is not None and self.began >= (launch.sent_at or launch.created_at) + SETTLE

    def is_final_for(self, launch: Launch) -> bool:
        """Whether no more of its workers can turn up."""
        workers = launch.ordered_workers
        is_whole = sum(worker.machines for worker in workers) >= launch.order.machines
        is_listed = all(worker.is_listed for worker in workers) and (launch.is_answered or is_whole)
        return self.by_key is not None and (is_listed or self.is_settled_for(launch))


def changed_fields(listing: WorkerListing, launch: Launch, now: datetime) -> dict[str, Any]:
    """The launch's fields as the listing shows them."""
    tracked = _updated_workers(listing, launch)
    values: dict[str, Any] = {"workers": [asdict(worker) for worker in tracked.values()]}
    ordered = [worker for worker in listing.workers_of(launch) if not tracked[worker.id].is_extra]
    if launch.held_at is None and tracked and (held_at := _held_since(launch, ordered, now)):
        values |= {"held_at": held_at, "accrued_at": held_at}
    if launch.state == Launch.State.REQUESTED:
        mismatches = (_mismatch(launch, worker) for worker in ordered)
        values["mismatch"] = next(filter(None, mismatches), launch.mismatch)
        running = sum(worker.machines for worker in ordered if worker.state == WorkerState.RUNNING)
        if running >= launch.order.machines:
            values |= {"state": Launch.State.RUNNING, "running_at": now}
    return values | _rate_change(launch, ordered, now)


def _updated_workers(listing: WorkerListing, launch: Launch) -> dict[str, TrackedWorker]:
    """By id. Each counts as missing, unless the listing has it or may not show it yet."""
    tracked = {worker.id: worker for worker in launch.tracked_workers}
    at = instant(listing.began)
    for worker in tracked.values():
        if worker.is_listed or listing.is_settled_for(launch):
            since = worker.missing_since or at
            is_gone = launch.state == Launch.State.RELEASING or at - since >= MISSING_GRACE_SECONDS
            state = WorkerState.GONE.value if is_gone else worker.state
            tracked[worker.id] = replace(worker, state=state, missing_since=since)
    for listed in sorted(listing.workers_of(launch), key=lambda worker: (worker.created or 0, worker.id)):
        before = tracked.get(listed.id)
        is_extra = before.is_extra if before else any(other.rank == listed.rank for other in tracked.values())
        was_reclaimed = listed.was_reclaimed or bool(before and before.was_reclaimed and before.is_listed)
        seen = TrackedWorker.of(listed, is_listed=True)
        tracked[listed.id] = replace(seen, is_extra=is_extra, was_reclaimed=was_reclaimed)
    return tracked


def _held_since(launch: Launch, listed: Sequence[Worker], now: datetime) -> datetime | None:
    """When it got GPUs. A provider bills from the request on, while a scheduler's queue holds nothing."""
    if launch.tariff is None:
        has_gpus = any(worker.state in (WorkerState.STARTING, WorkerState.RUNNING) for worker in listed)
        return now if has_gpus else None
    created = [to_datetime(worker.created) for worker in listed if worker.created]
    return max(launch.created_at, min([launch.sent_at or now, *created]))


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
