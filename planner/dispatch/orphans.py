"""Compares all that a back end lists with our records. It touches only what this database has sent."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime

from fleet.backends.interface import Worker, WorkerState, installation_id_of
from fleet.models import Backend
from planner.dispatch.alarms import alarm_raise, alarms_clear
from planner.dispatch.poll import WorkerListing
from planner.models import Launch, LaunchRules, Rental

NO_RECORD = (
    "It has this installation's mark, but this database has no record of it, so it is left alone. It was "
    "started after a backup, or by a copy of this database. End it yourself when it is no longer needed."
)
NOT_OURS = "gpuplan did not start it, and leaves it alone. If it is meant, record it as a rental."


def clean_up_orphans(
    backend: Backend,
    listing: WorkerListing,
    rules: LaunchRules,
    release: Callable[[Worker, bool], None],
    now: datetime,
) -> None:
    """Launches are stored before they are sent and read after the listing, so none of ours is unknown."""
    mark = rules.installation_id
    marked = [each for each in listing.workers if installation_id_of(each.key) == mark]
    strays = {each.id: NO_RECORD for each in without_record(marked, mark)}
    if not rules.is_copy:
        strays |= dict(_end_leftovers(backend, marked, listing, release))
    if not backend.is_scheduler:
        others = {
            each.id
            for each in listing.workers
            if installation_id_of(each.key) != mark and each.state != WorkerState.STOPPED
        }
        recorded = Rental.objects.filter(resource_id__in=others, released_at=None)
        strays |= dict.fromkeys(others - set(recorded.values_list("resource_id", flat=True)), NOT_OURS)
    prefix = f"backend {backend.pk} stray "
    for name, text in strays.items():
        alarm_raise(
            prefix + name,
            f"{backend} has an orphaned machine, {name}. {text}",
            backend.get_absolute_url(),
            now=now,
        )
    # Those that were ended stay until someone has seen them.
    alarms_clear(prefix, now=now, but=frozenset(prefix + name for name in strays), only_seen=True)


def without_record(workers: Iterable[Worker], mark: str) -> list[Worker]:
    """Those with our mark that this database never sent. A backup may hold a launch that was sent later."""
    marked = [each for each in workers if installation_id_of(each.key) == mark]
    sent = Launch.objects.filter(key__in={each.key for each in marked}, sends__gt=0)
    keys = set(sent.values_list("key", flat=True))
    return [each for each in marked if each.key not in keys]


def _end_leftovers(
    backend: Backend, marked: list[Worker], listing: WorkerListing, release: Callable[[Worker, bool], None]
) -> Iterator[tuple[str, str]]:
    """Releases the machines of launches that are closed, and yields those that deserve an alarm."""
    closed = Launch.objects.filter(
        key__in={each.key for each in marked}, backend=backend, sends__gt=0, closed_at__lt=listing.began
    )
    keeps_disks = dict(closed.values_list("key", "keeps_disks"))
    for worker in (each for each in marked if each.key in keeps_disks):
        if not (worker.state == WorkerState.STOPPED and keeps_disks[worker.key]):
            release(worker, keeps_disks[worker.key])
        if worker.state not in (WorkerState.STOPPED, WorkerState.STOPPING):
            yield worker.id, "Its run is over, so it is ended."
