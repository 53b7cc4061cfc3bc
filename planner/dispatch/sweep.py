"""Compares all that a back end lists with our records. It touches only what has this installation's mark."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime

from fleet.backends.interface import Capacity, Worker, mark_of
from fleet.models import Backend
from planner.dispatch.records import known_of, stored
from planner.dispatch.watching import Look
from planner.models import Launch, Rental
from planner.services.alarms import alarm_raise, alarms_clear
from planner.services.launches import is_held_after_restore

LEFT_RUNNING = "It may have been started after the backup. It is stopped when launches go on."


def sweep(
    backend: Backend, look: Look, mark: str, release: Callable[[Worker, bool], None], now: datetime
) -> None:
    """Launches are read after the look, and each is stored before it is sent, so none of ours is unknown."""
    listed = [each for group in (look.by_key or {}).values() for each in group if each.state != Capacity.GONE]
    marked = [each for each in listed if mark_of(each.key) == mark]
    if is_held_after_restore(now=now):
        strays = dict.fromkeys(_without_open_launch(marked), LEFT_RUNNING)
    else:
        strays = dict(_marked_strays(backend, marked, look, release))
    if not backend.is_scheduler:
        others = {each.id for each in listed if mark_of(each.key) != mark and each.state != Capacity.STOPPED}
        recorded = Rental.objects.filter(resource_id__in=others, released_at=None)
        for name in others - set(recorded.values_list("resource_id", flat=True)):
            strays[name] = (
                "gpuplan did not start it, and leaves it alone. If it is meant, record it as a rental."
            )
    prefix = f"backend {backend.pk} stray "
    for name, text in strays.items():
        alarm_raise(
            prefix + name, f"{backend} has a stray, {name}. {text}", backend.get_absolute_url(), now=now
        )
    # Those that were ended stay until someone has seen them.
    alarms_clear(prefix, now=now, but=frozenset(prefix + name for name in strays), only_seen=True)
    _forget_deleted_disks(backend, look)


def _without_open_launch(marked: list[Worker]) -> list[str]:
    tended = Launch.objects.filter(key__in={each.key for each in marked}, closed_at=None)
    keys = set(tended.values_list("key", flat=True))
    return [each.id for each in marked if each.key not in keys and each.state != Capacity.STOPPED]


def _marked_strays(
    backend: Backend, marked: list[Worker], look: Look, release: Callable[[Worker, bool], None]
) -> Iterator[tuple[str, str]]:
    columns = ("key", "backend", "closed_at", "keeps_disks")
    rows = Launch.objects.filter(key__in={each.key for each in marked}).values_list(*columns, named=True)
    launches = {row.key: row for row in rows}
    for worker in marked:
        launch, is_stopped = launches.get(worker.key), worker.state == Capacity.STOPPED
        if launch is None:  # After a restore, say. Its disks may hold the only copy of something.
            if not is_stopped:
                release(worker, True)
            yield worker.id, "It has our mark and no record, so it is stopped. Any disks are left to you."
        elif launch.backend == backend.pk and launch.closed_at:
            if launch.closed_at >= look.began or (is_stopped and launch.keeps_disks):
                continue
            release(worker, launch.keeps_disks)
            if not is_stopped and worker.state != Capacity.STOPPING:
                yield worker.id, "Its run is over, so it is ended."


def _forget_deleted_disks(backend: Backend, look: Look) -> None:
    for launch in Launch.objects.filter(backend=backend, has_disks=True, closed_at__lt=look.began):
        if all(worker.state == Capacity.GONE for worker in look.workers_of(launch)):
            gone = stored(replace(worker, state=Capacity.GONE.value) for worker in known_of(launch))
            Launch.objects.filter(pk=launch.pk).update(has_disks=False, keeps_disks=False, workers=gone)
