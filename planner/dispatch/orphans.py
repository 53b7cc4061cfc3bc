"""Finds machines that belong to no open launch. It releases only those that this database has sent."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from core.prepared import prepared
from fleet.backends.interface import Worker, WorkerState, installation_id_of
from fleet.models import Backend
from planner.dispatch.alarms import alarm_raise, alarms_clear
from planner.dispatch.poll import Release, WorkerListing
from planner.models import Launch, LaunchRules, Rental

NO_RECORD = (
    "It has this installation's id, but this database has no record of it, so it is left alone. It was "
    "started after a backup, or by a copy of this database. End it yourself when it is no longer needed."
)
NOT_OURS = "gpuplan did not start it, and leaves it alone. If it is meant, record it as a rental."


def clean_up_orphans(
    backend: Backend, listing: WorkerListing, rules: LaunchRules, release: Release, now: datetime
) -> None:
    """Releases leftovers and raises alarms. Launches are stored before sending, so ours are all known."""
    ours = [each for each in listing.workers if installation_id_of(each.key) == rules.installation_id]
    orphans = {each.id: NO_RECORD for each in without_record(ours, rules.installation_id)}
    if not rules.is_copy:
        orphans |= dict(_end_leftovers(backend, ours, listing, release))
    if not backend.is_scheduler:
        billed = (each for each in listing.workers if each.state != WorkerState.STOPPED)
        others = {each.id for each in billed if installation_id_of(each.key) != rules.installation_id}
        recorded = prepared(Rental).filter(resource_id__in=others, released_at=None)
        orphans |= dict.fromkeys(others - set(recorded.values_list("resource_id", flat=True)), NOT_OURS)
    prefix = f"backend {backend.pk} stray "
    for name, advice in orphans.items():
        text = f"{backend} has an orphaned machine, {name}. {advice}"
        alarm_raise(prefix + name, text, backend.get_absolute_url(), now=now)
    # The alarm for a machine that is gone stays until someone has acknowledged it.
    alarms_clear(prefix, now=now, but={prefix + name for name in orphans}, only_acknowledged=True)


def without_record(workers: Iterable[Worker], installation_id: str) -> list[Worker]:
    """The workers with our id that this database never sent. A backup may hold a launch sent later."""
    ours = [each for each in workers if installation_id_of(each.key) == installation_id]
    sent = prepared(Launch).filter(key__in={each.key for each in ours}, sends__gt=0)
    keys = set(sent.values_list("key", flat=True))
    return [each for each in ours if each.key not in keys]


def _end_leftovers(
    backend: Backend, ours: list[Worker], listing: WorkerListing, release: Release
) -> Iterator[tuple[str, str]]:
    """Releases the machines of launches that are closed, and yields those that deserve an alarm."""
    closed = prepared(Launch).filter(
        key__in={each.key for each in ours}, backend=backend, sends__gt=0, closed_at__lt=listing.began
    )
    keeps_disks = dict(closed.values_list("key", "keeps_disks"))
    for worker in (each for each in ours if each.key in keeps_disks):
        if not (worker.state == WorkerState.STOPPED and keeps_disks[worker.key]):
            release(worker, keeps_disks[worker.key])
        if worker.state not in (WorkerState.STOPPED, WorkerState.STOPPING):
            yield worker.id, "Its run is over, so it is ended."
