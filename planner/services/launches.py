"""What people and runners do to launches. The dispatcher does the rest."""

from datetime import datetime
from hmac import compare_digest

from django.db import transaction
from django.urls import reverse

from core.errors import Conflict
from core.models import Installation, User
from core.services import changes
from fleet.backends.interface import KEY
from fleet.backends.runner.receipts import Outcome, Receipt
from planner.models import Alarm, Launch, LaunchRules
from planner.services.alarms import alarm_raise, alarms_clear

RESTORED = "restored from a backup"


def launch_with_token(token: str) -> Launch | None:
    """A token is good for one run, and only until it is released."""
    key = token.partition(".")[0]
    launch = Launch.objects.filter(key=key, closed_at=None).first() if KEY.fullmatch(key) else None
    return launch if launch and compare_digest(launch.token.encode(), token.encode()) else None


def launch_hear(launch: Launch, receipt: Receipt, *, now: datetime) -> bool:
    """Returns whether the runner should stop. The report only makes the dispatcher look for evidence."""
    values: dict[str, object] = {"heard_at": now}
    if receipt.outcome != Outcome.RUNNING and launch.reported_end != Outcome.UNSAVED:
        values["reported_end"] = receipt.outcome
    if receipt.rank == 0 and receipt.percent is not None:
        values["percent"] = receipt.percent
    Launch.objects.filter(pk=launch.pk).update(**values)
    return bool(launch.ending)


@transaction.atomic
def launches_switch(*, stop: bool, by: User | None) -> None:
    rules = LaunchRules.load()
    rules.is_stopped = stop
    changes.save(rules, by=by)


@transaction.atomic
def launches_hold_after_restore(*, made_at: datetime, now: datetime) -> None:
    """The back ends have moved on since the backup: a job that waits here may be running there, or done."""
    launches_switch(stop=True, by=None)
    # These may have been sent since, and their machines may hold the only copy of something.
    Launch.objects.filter(state=Launch.State.INTENDED).update(keeps_disks=True)
    alarms_clear(RESTORED, now=now)
    alarm_raise(
        RESTORED,
        f"A backup of {made_at.astimezone(Installation.load().zone):%Y-%m-%d %H:%M} was restored, so new "
        "launches are stopped. Cancel the waiting jobs that have run since, and then "
        "launch again. Until then, machines without an open launch are left running.",
        reverse("launch-list"),
        now=now,
    )


def is_held_after_restore(*, now: datetime) -> bool:
    """The hold ends for good once somebody lets launches go on."""
    if not Alarm.objects.filter(subject=RESTORED, cleared_at=None).exists():
        return False
    if not (is_held := LaunchRules.load().is_stopped):
        alarms_clear(RESTORED, now=now)
    return bool(is_held)


@transaction.atomic
def launch_discard_disks(launch: Launch, *, by: User | None) -> None:
    """The next sweep terminates its stopped machines."""
    if not Launch.objects.filter(pk=launch.pk, keeps_disks=True).update(keeps_disks=False):
        raise Conflict("It keeps no disks.", code="no_disks")
    changes.log(launch, "disks discarded", by=by)
