"""Disks that are kept after a run: what they cost, and their deletion at the job's cost limit."""

from dataclasses import replace
from datetime import datetime, timedelta
from decimal import Decimal

from django.db import transaction

from core.models import Installation
from core.money import ZERO, to_fine, total
from core.prepared import prepared
from core.services import audit
from core.services.notifications import Message, notify
from core.slots import FOREVER, HOUR, SLOT, instant, to_datetime
from core.text import moment
from fleet.backends.interface import Order, WorkerState
from fleet.expected_charges import MONTH
from fleet.models import Backend, Quote
from fleet.tariff import Tariff
from planner.dispatch.limits import spent_on
from planner.dispatch.poll import WorkerListing
from planner.models import Launch
from planner.states import Ending

# The team is warned this long before a deletion. The only copy of an output always gets all of it.
NOTICE = timedelta(days=3)
SHORTEST_NOTICE = timedelta(days=1)
# What a run leaves of its cost limit, in hours of kept disks: the shortest notice, and time to delete them.
RESERVED_HOURS = SHORTEST_NOTICE // timedelta(hours=1) + 1
# Without a price or a size, nothing shows that they are within the cost limit.
UNPRICED_LIFETIME = timedelta(days=7)


def kept_disk_rate(order: Order, tariff: Tariff, backend: Backend) -> Decimal | None:
    """The hourly cost of the order's stopped machines. None if their size or price is not known."""
    size_gb = backend.rules.kept_disk_gb(order, backend.volume)
    if size_gb is None:
        return None
    if size_gb == 0:
        return ZERO
    quote = prepared(Quote).get(pk=tariff.offers[0].quote_id)
    price = quote.stopped_storage_per_gb_month
    if price is None:
        price = quote.storage_per_gb_month
    if price is None:
        return None
    return to_fine(price * tariff.offers[0].exchange_rate * size_gb * order.machines * HOUR / MONTH)


def track_kept_disks(backend: Backend, listing: WorkerListing) -> None:
    """Records which closed launches still have disks, and prices those.

    `keeps_disks` stays as it is: a listing may leave a machine out once, and that must not delete it.
    """
    closed = prepared(Launch).filter(backend=backend, closed_at__lt=listing.began)
    stopped = {worker.key for worker in listing.workers if worker.state == WorkerState.STOPPED}
    if stopped:
        is_back = closed.filter(key__in=stopped, keeps_disks=True, has_disks=False, sends__gt=0)
        is_back.update(has_disks=True, disks_deleted_at=None)
    for launch in closed.filter(has_disks=True):
        row = prepared(Launch).filter(pk=launch.pk)
        if launch.kept_disk_rate is None and (tariff := launch.agreed_tariff):
            rate = kept_disk_rate(launch.order, tariff, backend)
            if rate is not None:
                row.update(kept_disk_rate=rate)
        if all(worker.state == WorkerState.GONE for worker in listing.workers_of(launch)):
            gone = [worker | {"state": WorkerState.GONE.value} for worker in launch.workers]
            row.update(has_disks=False, disks_deleted_at=listing.began, workers=gone)


def expire_kept_disks(backend: Backend, now: datetime) -> None:
    """Warns of each deletion, and orders it when it is due. The next pass carries it out."""
    kept = prepared(Launch).filter(backend=backend, has_disks=True, keeps_disks=True, closed_at__lt=now)
    for launch in kept.select_related("job"):
        due = _deletion_time(launch, now)
        warned_at = None
        if due and due <= now + NOTICE:
            warned_at = launch.disks_warned_at or now
            due = max(due, warned_at + (NOTICE if launch.ending == Ending.UNSAVED else SHORTEST_NOTICE))
        if (due and due <= now) or (due, warned_at) != (launch.disks_expire_at, launch.disks_warned_at):
            _store_expiry(launch, due, warned_at, now)


def _deletion_time(launch: Launch, now: datetime) -> datetime | None:
    job = launch.job
    if job.cost_ceiling is None or launch.kept_disk_rate == 0:
        return None
    if launch.kept_disk_rate is None:
        due = (launch.released_at or now) + UNPRICED_LIFETIME
    else:
        rates = job.launches.filter(has_disks=True).values_list("kept_disk_rate", flat=True)
        rate = total(each or ZERO for each in rates)
        seconds = int(max(ZERO, job.cost_ceiling - spent_on(job, now)) * HOUR / rate)
        if (at := instant(now) + seconds) >= FOREVER:
            return None
        due = to_datetime(at - at % SLOT - SLOT)  # Early enough for the provider to finish.
    return max(due, launch.disks_kept_until or due)


@transaction.atomic
def _store_expiry(launch: Launch, due: datetime | None, warned_at: datetime | None, now: datetime) -> None:
    is_over = bool(due and due <= now)
    unchanged = Launch.objects.filter(
        pk=launch.pk,
        keeps_disks=True,
        disks_kept_until=launch.disks_kept_until,
        disks_warned_at=launch.disks_warned_at,
    )
    if not unchanged.update(disks_expire_at=due, disks_warned_at=warned_at, keeps_disks=not is_over):
        return
    cause = "More would take the job past its cost limit."
    if launch.kept_disk_rate is None:
        cause = "Their size or price is not known, so they could take the job past its cost limit."
    if is_over:
        audit.log(launch, "disks expired", by=None)
        _notify(launch, "are being deleted", cause, now)
    elif due and warned_at and not launch.disks_warned_at:
        when = moment(due, None, zone=Installation.load().zone)
        advice = "Save what you need, or keep them longer on the launch's page."
        if launch.ending == Ending.UNSAVED:
            advice = f"They may hold the only copy of its output. {advice}"
        _notify(launch, f"will be deleted {when}", f"{cause} {advice}", now)


def _notify(launch: Launch, headline: str, body: str, now: datetime) -> None:
    """Tells the team, and the planners too, since a team may have nobody who reads its notifications."""
    message = Message(f"The kept disks of {launch.job} {headline}", launch.get_absolute_url(), body)
    notify([message, replace(message, team_id=launch.job.team_id, owner_id=launch.run.owner_id)], now=now)
